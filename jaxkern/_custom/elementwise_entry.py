"""Writes the kernel that applies a user's scalar function to arrays that broadcast.

Each thread computes one 16-byte pack of consecutive results, with include/jaxkern/elementwise.h.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxkern._jit import launch
from jaxkern._jit.compiler import Program
from jaxkern._jit.source import Source
from jaxkern._primitive import accum_dtype
from jaxkern._primitive.compat import Shaped
from jaxkern._primitive.op import Call

_THREADS = 256
_PACK_BYTES = 16


@dataclasses.dataclass(frozen=True)
class _Array:
    """An operand with the expression that loads it, or a result with the one that computes it."""

    cpp_type: str
    name: str
    expression: str


def position_of(operand_name: str) -> int:
    return int(operand_name.removeprefix("x"))


def compute_dtype(dtype: np.dtype) -> np.dtype:
    return accum_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype


def result_dtypes(call: Call) -> list[np.dtype]:
    """A result that is still to be summed is not rounded yet."""
    return [accum_dtype(r.dtype) if r.summed_axes else r.dtype for r in call.results]


def plan(
    source: Source,
    function: str,
    dtype: np.dtype,
    argnums: tuple[int, ...],
    call: Call,
    operands: Sequence[Shaped],
) -> launch.Launch:
    """One pass of `function`, after it is differentiated once by each operand in `argnums`."""
    shape = call.batch_shape(operands)
    total = math.prod(shape)
    pack_size = _PACK_BYTES // max(dtype.itemsize, 2)
    extents, strides = launch.collapse(shape, [x.shape for x in operands])
    numbers = [total, *extents]
    rank = 0  # Only an operand that is partly broadcast needs the axes.
    loads = []
    for slot, x, own_strides in zip(call.operands, operands, strides, strict=True):
        if all(own_strides):
            load = f"dense({slot.name})"
        elif not any(own_strides):
            load = f"scalar({slot.name})"
        else:
            rank = len(extents)
            last_stride = -1 if extents[-1] % pack_size else own_strides[-1]
            load = f"strided<{last_stride}>({slot.name}, numbers.at + {len(numbers)})"
            numbers += own_strides
        loads.append(_Array(launch.cpp_type(x.dtype), slot.name, load))
    if not rank:
        numbers = [total]

    stores = [
        _Array(launch.cpp_type(result_dtype), result.slot.name, expression)
        for result_dtype, result, expression in zip(
            result_dtypes(call), call.results, _expressions(argnums, call), strict=True
        )
    ]
    symbol = f"jaxkern_{function.replace('::', '_')}_{call.kind}"
    index_type = "unsigned" if total < 2**31 else "unsigned long long"
    parameters = [f"const {x.cpp_type}* __restrict__ {x.name}" for x in loads]
    parameters += [f"{x.cpp_type}* __restrict__ {x.name}" for x in stores]
    lines = [
        "#include <jaxkern/elementwise.h>",
        '#include "0.cuh"',
        f"JAXKERN_ENTRY({_THREADS}) {symbol}({', '.join(parameters)},",
        f"    const jaxkern::Numbers<{len(numbers)}> numbers) {{",
        f"  using C = {launch.cpp_type(compute_dtype(dtype))};",
        f"  const auto f = [](auto... x) -> decltype(::{function}(x...)) {{",
        f"    return ::{function}(x...);",
        "  };",
        f"  const jaxkern::PackIndex<{index_type}, {rank}, {pack_size}> index(numbers.at);",
        "  if (!index.count) return;",
        *(f"  const auto {x.name}s = index.{x.expression};" for x in loads),
        *(f"  jaxkern::Pack<{x.cpp_type}, {pack_size}> {x.name}s;" for x in stores),
        "#pragma unroll",
        f"  for (int i = 0; i < {pack_size}; ++i) {{",
        *(f"    {x.name}s.at[i] = {x.cpp_type}({x.expression});" for x in stores),
        "  }",
        *(f"  index.store({x.name}, {x.name}s);" for x in stores),
        "}",
    ]
    prologue = "#define JAXKERN_DUAL" if argnums or call.kind != "fwd" else ""
    program = Program(
        source, function, prologue, "\n".join(lines), symbol, len(parameters), len(numbers)
    )
    blocks = -(-total // (pack_size * _THREADS))
    return launch.Launch(program, (blocks, 1, 1), (_THREADS, 1, 1), numbers)


def _expressions(argnums: tuple[int, ...], call: Call) -> list[str]:
    """The C++ for element `i` of each result."""

    def read(name: str) -> str:
        return f"jaxkern::read<C>({name}s.at[i])"

    def partial_derivative(*also_by: str) -> str:
        # Each derivative is one level of dual numbers. An operand's mask has its levels' bits.
        levels = [*argnums, *map(position_of, also_by)]
        masks = [
            sum(1 << level for level, argnum in enumerate(levels) if argnum == position)
            for position in range(len(call.inputs))
        ]
        operands = ", ".join(read(slot.name) for slot in call.inputs)
        return f"jaxkern::partial<C, {len(levels)}, {', '.join(map(str, masks))}>(f, {operands})"

    if call.kind == "fwd":
        return [partial_derivative()]
    if call.kind == "jvp":
        terms = [f"{partial_derivative(t.primal_name)} * {read(t.name)}" for t in call.tangents]
        return [" + ".join(terms)]
    return [f"{partial_derivative(r.slot.primal_name)} * {read('d_y')}" for r in call.results]
