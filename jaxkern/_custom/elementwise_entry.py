"""Writes the kernel that applies a user's scalar function to arrays that broadcast.

Each thread computes one 16-byte pack of consecutive results, with include/jaxkern/elementwise.h.
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from jaxkern._jit import launch
from jaxkern._jit.compiler import Program
from jaxkern._jit.cpp import outline, preprocessor, syntax
from jaxkern._jit.cpp.source import Source
from jaxkern._primitive import accum_dtype
from jaxkern._primitive.compat import Shaped
from jaxkern._primitive.op import Call
from jaxkern._primitive.signature import Slot

_THREADS = 256
_PACK_BYTES = 16


@dataclasses.dataclass(frozen=True)
class _Array:
    """An operand with the expression that loads it, or a result with the one that computes it."""

    cpp_type: str
    name: str
    expression: str


@dataclasses.dataclass(frozen=True)
class Results:
    """How a function gives several results, if it does.

    Attributes:
      fields: how many the pair, tuple, vector or struct that it returns has.
      parameters: for each that it writes after its operands, "&" for a pointer or else "".
      returns: whether it also returns a result, which comes first.
    """

    fields: int = 0
    parameters: tuple[str, ...] = ()
    returns: bool = True

    @staticmethod
    def of(source: Source, function: outline.Declaration | None, arity: int) -> "Results":
        if not function:
            return Results()
        returned = re.split(rf"\b{function.names[0]}\s*\(", function.head)[0]
        extra = [p for p in (function.parameters or ())[arity:] if "=" not in p]
        if extra and all(re.search("[*&]", p) and not re.search(r"\bconst\b", p) for p in extra):
            parameters = tuple("&" * ("*" in p) for p in extra)
            return Results(0, parameters, not re.search(r"\bvoid\s*$", returned))
        return Results(_fields_of(source, returned))

    @property
    def count(self) -> int:
        return self.fields or self.returns + len(self.parameters)


def _fields_of(source: Source, returned: str) -> int:
    if listed := re.search(r"\b(?:pair|tuple)\s*<(.*)>\s*$", returned):
        return len(preprocessor.split_at_commas(listed[1]))
    if vector := re.search(r"\b(?:float|double|u?int)([234])\s*$", returned):
        return int(vector[1])
    name = re.search(r"(\w+)\s*(<[^<>]*>)?\s*$", returned)
    for struct in source.declarations:
        if name and name[1] in struct.names and struct.node and "operator" not in struct.code:
            members = (n for n in syntax.descendants(struct.node) if n.type == "field_declaration")
            return sum(len(member.children_by_field_name("declarator")) for member in members)
    return 0


def position_of(operand_name: str) -> int:
    return int(operand_name.lstrip("xy"))


def compute_dtype(dtype: np.dtype) -> np.dtype:
    return accum_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype


def result_dtypes(call: Call) -> list[np.dtype]:
    """A result that is still to be summed is not rounded yet."""
    return [accum_dtype(r.dtype) if r.summed_axes else r.dtype for r in call.results]


def plan(
    source: Source,
    function: str,
    results: Results,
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
        *selectors(function, results),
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


def selectors(function: str, results: Results) -> Iterator[str]:
    """A function for each result: f0, f1 and so on. The compiler shares their common work."""
    names = [f"y{i}" for i in range(results.count)]
    written = names[len(names) - len(results.parameters) :]
    call = f"::{function}({', '.join(['x...', *map(str.__add__, results.parameters, written)])})"
    declared = [f"typename jaxkern::ResultOf<C, decltype(x)...>::Type {y}" for y in written]
    targets = f"[{', '.join(names)}]" if results.fields else "y0"
    for i, name in enumerate(names):
        yield f"  const auto f{i} = [](auto... x)"
        yield f"      requires requires({', '.join(declared)}) {{ {call}; }} {{"
        if results == Results():
            yield f"    return {call};"
        else:
            yield from (f"    {variable}{{}};" for variable in declared)
            yield f"    {f'auto {targets} = ' * results.returns}{call};"
            yield f"    return {name};"
        yield "  };"


def _expressions(argnums: tuple[int, ...], call: Call) -> list[str]:
    """The C++ for element `i` of each result."""

    def read(name: str) -> str:
        return f"jaxkern::read<C>({name}s.at[i])"

    def partial_derivative(result: str, *also_by: str) -> str:
        # Each derivative is one level of dual numbers. An operand's mask has its levels' bits.
        levels = [*argnums, *map(position_of, also_by)]
        masks = [
            sum(1 << level for level, argnum in enumerate(levels) if argnum == position)
            for position in range(len(call.inputs))
        ]
        operands = ", ".join(read(slot.name) for slot in call.inputs)
        template_arguments = ", ".join(map(str, ["C", len(levels), *masks]))
        return f"jaxkern::partial<{template_arguments}>(f{position_of(result)}, {operands})"

    names = [result.slot.primal_name for result in call.results]
    if call.kind == "fwd":
        return list(map(partial_derivative, names))

    def term(name: str, tangent: Slot) -> str:
        y, x = (name, tangent.primal_name) if call.kind == "jvp" else (tangent.primal_name, name)
        return f"{partial_derivative(y, x)} * {read(tangent.name)}"

    return [" + ".join(term(name, tangent) for tangent in call.tangents) for name in names]
