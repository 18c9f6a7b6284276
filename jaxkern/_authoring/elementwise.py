"""`jk.elementwise`: a CUDA function of scalars as a broadcasting JAX function.

Any partial derivative of such a function is another one, computed on nested dual numbers.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._authoring import checks, launch
from jaxkern._authoring.compiler import CompileError, Program, Unsupported
from jaxkern._authoring.source import Source
from jaxkern._primitive import Op, Signature, apply, setting, wide
from jaxkern._primitive.op import Call, Kernels, Named, OnDevice, Rule, Split

_THREADS = 256
_PACK_BYTES = 16


def elementwise(
    source: str,
    name: str,
    *,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    options: Iterable[str] = (),
    reference: Callable[..., Any] | None = None,
) -> Callable[..., jax.Array]:
    """Makes the `__device__` function `name` a JAX function of arrays that broadcast.

    If it is a template on its type, it has derivatives of every order. Operands promote as in
    `jax.numpy`, and 16-bit floats are computed in float32 and rounded once.

    Args:
      source: CUDA C++. It is native code, and runs with no sandbox.
      name: a function in it, from one or more scalars to one.
      include_dirs: folders of headers that it includes.
      options: flags for NVRTC. The emulator takes those that start with `-D` or `-U`.
      reference: the same function in plain JAX, for wherever the source cannot run.

    >>> cube = jk.elementwise("template <class T> __device__ T f(T x) { return x * x * x; }", "f")
    >>> jax.grad(jax.grad(cube))(2.0).item()
    12.0
    """
    text = checks.text("elementwise", "source", source)
    read = Source.of_text(text, *checks.compiler_flags("elementwise", include_dirs, options))
    checks.function(read, checks.text("elementwise", "name", name), is_kernel=False)
    function = _Function(read, name, checks.optional_callable(name, "reference", reference))

    def call(*operands: Any) -> jax.Array:
        arrays = [checks.operand(name, f"operand {i}", x) for i, x in enumerate(operands)]
        if not arrays:
            raise TypeError(f"{name}: expected one or more operands")
        dtype = jnp.result_type(*arrays)
        if dtype.kind == "c":
            raise TypeError(f"{name}: operands must be real, got {dtype}")
        try:
            jnp.broadcast_shapes(*(x.shape for x in arrays))
        except (TypeError, ValueError):
            shapes = ", ".join(str(x.shape) for x in arrays)
            raise ValueError(f"{name}: operands must broadcast together, got {shapes}") from None
        return _Partial(function, len(arrays), dtype, (), setting.checking.value)(*arrays)

    call.__name__ = call.__qualname__ = name
    return call


@dataclasses.dataclass(frozen=True, eq=False)
class _Function:
    source: Source
    name: str
    reference: Callable[..., Any] | None


@dataclasses.dataclass(frozen=True)
class _Partial(Kernels):
    """The function, differentiated once by each of the operands `by`."""

    function: _Function
    arity: int
    dtype: np.dtype
    by: tuple[int, ...]
    check: str

    takes_empty_operands = True

    def __call__(self, *operands: jax.Array) -> jax.Array:
        return apply(_op(self), {f"x{i}": x for i, x in enumerate(operands)})[0]

    def obstacle(self, call: Call, platform: str, avals: Sequence[Any]) -> str | None:
        try:
            launch.compiler_for(platform).compile(self._launch(call, avals).program)
        except Unsupported as reason:
            return str(reason)
        except (CompileError, TypeError) as error:
            if not self.by and call.kind == "fwd":
                raise
            if not self.function.reference:
                raise type(error)(
                    f"{error}\nFor derivatives, compute in the template's type throughout, or pass "
                    "reference=."
                ) from None
            return "it does not compile for dual numbers"
        return None

    def runner(self, call: Call, platform: str, avals: Sequence[Any]) -> OnDevice:
        def run(split: Split, *operands: jax.Array) -> list[jax.Array]:
            shape = call.batch_shape(operands)
            types = [jax.ShapeDtypeStruct(shape, dtype) for dtype in _result_dtypes(call)]
            if 0 in shape:
                return [jnp.zeros_like(t) for t in types]
            return self._launch(call, operands)(
                call.target,
                launch.compiler_for(platform),
                [(slot.name, x) for slot, x in zip(call.operands, operands, strict=True)],
                [(result.slot.name, t) for result, t in zip(call.results, types, strict=True)],
                check=self.check,
            )

        return run

    def higher_rule(self, call: Call, platform: str, avals: Sequence[Any]) -> Rule | None:
        if self.function.reference and self.obstacle(call, platform, avals):
            return None

        def chain(inputs: Named, directions: Named) -> Named:
            def slope(name: str) -> jax.Array:
                by = tuple(sorted((*self.by, _position(name))))
                return dataclasses.replace(self, dtype=wide(self.dtype), by=by)(*inputs.values())

            if call.kind == "jvp":
                terms = [slope(name) * tangent for name, tangent in directions.items()]
                return {"y": functools.reduce(jnp.add, terms)}
            names = [result.slot.primal_name for result in call.results]
            return {name: slope(name) * directions["y"] for name in names}

        return Rule("dual numbers", chain)

    def _launch(self, call: Call, avals: Sequence[Any]) -> launch.Launch:
        shape = call.batch_shape(avals)
        total, width = math.prod(shape), _PACK_BYTES // max(self.dtype.itemsize, 2)
        extents, strides = launch.collapse(shape, [aval.shape for aval in avals])
        numbers, loads, rank = [total, *extents], [], 0
        for slot, aval, own in zip(call.operands, avals, strides, strict=True):
            if all(own):
                load = f"dense({slot.name})"
            elif not any(own):
                load = f"single({slot.name})"
            else:
                step, rank = -1 if extents[-1] % width else own[-1], len(extents)
                load = f"strided<{step}>({slot.name}, numbers.at + {len(numbers)})"
                numbers += own
            loads.append((launch.cpp_type(aval.dtype), slot.name, load))
        numbers = numbers if rank else [total]
        index = "unsigned" if total < 2**31 else "unsigned long long"
        place = f"jaxkern::Place<{index}, {rank}, {width}>"
        program = self._program(call, place, width, loads, len(numbers))
        blocks = -(-total // (width * _THREADS))
        return launch.Launch(program, (blocks, 1, 1), (_THREADS, 1, 1), numbers)

    def _program(
        self, call: Call, place: str, width: int, loads: list[tuple[str, str, str]], numbers: int
    ) -> Program:
        name = self.function.name
        symbol = f"jaxkern_{name.replace('::', '_')}_{call.kind}"
        results = [
            (launch.cpp_type(dtype), result.slot.name, formula)
            for dtype, result, formula in zip(
                _result_dtypes(call), call.results, self._formulas(call), strict=True
            )
        ]
        parameters = [f"const {cpp}* __restrict__ {slot}" for cpp, slot, _ in loads]
        parameters += [f"{cpp}* __restrict__ {slot}" for cpp, slot, _ in results]
        lines = [
            "#include <jaxkern/elementwise.h>",
            '#include "0.cuh"',
            f"JAXKERN_ENTRY({_THREADS}) {symbol}({', '.join(parameters)},",
            f"    const jaxkern::Numbers<{numbers}> numbers) {{",
            f"  using C = {launch.cpp_type(self.computed_in)};",
            f"  const auto f = [](auto... x) -> decltype(::{name}(x...)) {{",
            f"    return ::{name}(x...);",
            "  };",
            f"  const {place} place(numbers.at);",
            "  if (!place.count) return;",
            *(f"  const auto {slot}s = place.{load};" for _, slot, load in loads),
            *(f"  jaxkern::Pack<{cpp}, {width}> {slot}s;" for cpp, slot, _ in results),
            "#pragma unroll",
            f"  for (int i = 0; i < {width}; ++i) {{",
            *(f"    {slot}s.at[i] = {cpp}({formula});" for cpp, slot, formula in results),
            "  }",
            *(f"  place.store({slot}, {slot}s);" for _, slot, _ in results),
            "}",
        ]
        prologue = "#define JAXKERN_DUAL" if self.by or call.kind != "fwd" else ""
        return Program(
            self.function.source, name, prologue, "\n".join(lines), symbol, len(parameters), numbers
        )

    @property
    def computed_in(self) -> np.dtype:
        return wide(self.dtype) if jnp.issubdtype(self.dtype, jnp.floating) else self.dtype

    def _formulas(self, call: Call) -> list[str]:
        """The C++ for each result's element `i`."""

        def derivative(*more: str) -> str:
            by = [*self.by, *map(_position, more)]
            levels = [
                sum(1 << level for level, moving in enumerate(by) if moving == operand)
                for operand in range(self.arity)
            ]
            operands = "".join(f", jaxkern::read<C>({s.name}s.at[i])" for s in call.inputs)
            return f"jaxkern::partial<C, {len(by)}, {', '.join(map(str, levels))}>(f{operands})"

        if call.kind == "fwd":
            return [derivative()]
        if call.kind == "jvp":
            terms = (
                f"{derivative(d.primal_name)} * jaxkern::read<C>({d.name}s.at[i])"
                for d in call.directions
            )
            return [" + ".join(terms)]
        return [
            f"{derivative(r.slot.primal_name)} * jaxkern::read<C>(d_ys.at[i])" for r in call.results
        ]


def _position(operand_name: str) -> int:
    return int(operand_name.removeprefix("x"))


def _result_dtypes(call: Call) -> list[np.dtype]:
    """What is still to be summed is not rounded yet."""
    return [wide(result.dtype) if result.summed else result.dtype for result in call.results]


@functools.lru_cache(maxsize=1024)
def _op(kernels: _Partial) -> Op:
    function, names = kernels.function, [f"x{i}" for i in range(kernels.arity)]

    def definition(**inputs: jax.Array) -> jax.Array:
        assert function.reference
        plain = function.reference
        for operand in kernels.by:
            plain = jax.grad(plain, operand)
        operands = (inputs[name] for name in names)
        widened = (
            x.astype(kernels.computed_in) if jnp.issubdtype(x.dtype, jnp.floating) else x
            for x in operands
        )
        return jnp.asarray(plain(*widened), kernels.dtype)

    return Op(
        function.name,
        Signature(f"{', '.join(f'{name}()' for name in names)} -> y():{kernels.dtype.name}"),
        definition if function.reference else None,
        kernels,
        family="elementwise",
        source_digest=f"{function.source.digest}{kernels.by}",
    )
