"""`jk.elementwise`: a CUDA function of scalars as a broadcasting JAX function.

Any partial derivative of such a function is another one, computed on nested dual numbers.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._custom import checks, duals, elementwise_entry, elementwise_kernel
from jaxkern._jit import launch
from jaxkern._jit.compiler import CompileError, Unsupported
from jaxkern._jit.cpp import outline
from jaxkern._jit.cpp.source import Source
from jaxkern._primitive import (
    Arrays,
    Implementation,
    Op,
    Problem,
    Rejection,
    Rule,
    Signature,
    Split,
    accum_dtype,
    apply,
    compat,
    every_pass,
    settings,
    unsupported,
)
from jaxkern._primitive.compat import Shaped
from jaxkern._primitive.op import Call
from jaxkern._primitive.reference import differentiate_definition


def elementwise(
    source: str,
    name: str,
    *,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    options: Iterable[str] = (),
    reference: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Makes the `__device__` function `name` a JAX function of arrays that broadcast.

    If it is a template on its type, it has derivatives of every order. Operands promote as in
    `jax.numpy`, and 16-bit floats are computed in float32 and rounded once.

    Args:
      source: CUDA C++. It is native code, and runs with no sandbox.
      name: a function in it, of one or more scalars. For a tuple of results it returns a pair, a
        tuple, a vector or a struct, or writes to pointers or references after its operands.
      include_dirs: folders of headers that it includes.
      options: flags for NVRTC. The emulator applies macros, and refuses what it cannot follow.
      reference: the same function in plain JAX, for wherever the source cannot run.

    >>> cube = jk.elementwise("template <class T> __device__ T f(T x) { return x * x * x; }", "f")
    >>> jax.grad(jax.grad(cube))(2.0).item()
    12.0
    """
    text = checks.text("elementwise", "source", source)
    parsed = Source.of_text(text, *checks.compiler_flags("elementwise", include_dirs, options))
    in_source = checks.function(parsed, checks.text("elementwise", "name", name), "device")
    reference = checks.optional_callable(name, "reference", reference)
    function = _Function(parsed.needed_by(name), name, in_source, reference)

    def call(*operands: Any) -> Any:
        arrays = [checks.operand(name, f"operand {i}", x) for i, x in enumerate(operands)]
        if not arrays:
            raise TypeError(f"{name}: expected one or more operands")
        dtype, is_weak = jax.dtypes.result_type(*arrays, return_weak_type_flag=True)
        if dtype.kind == "c":
            raise TypeError(f"{name}: operands must be real, got {dtype}")
        try:
            jnp.broadcast_shapes(*(x.shape for x in arrays))
        except (TypeError, ValueError):
            shapes = ", ".join(str(x.shape) for x in arrays)
            raise ValueError(f"{name}: operands must broadcast together, got {shapes}") from None
        check = settings.emulator_check.value
        results = _PartialDerivative(function, len(arrays), dtype, (), check)(*arrays)
        results = [compat.with_weak_type(result, is_weak) for result in results]
        return results[0] if len(results) == 1 else tuple(results)

    call.__name__ = call.__qualname__ = name
    return call


@dataclasses.dataclass(frozen=True, eq=False)
class _Function:
    source: Source
    name: str
    in_source: outline.Declaration | None
    reference: Callable[..., Any] | None


@dataclasses.dataclass(frozen=True)
class _PartialDerivative:
    """The function, differentiated once by each of the operands in `argnums`."""

    function: _Function
    arity: int
    dtype: np.dtype
    argnums: tuple[int, ...]
    emulator_check: str

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        return apply(_op(self), {f"x{i}": x for i, x in enumerate(operands)})

    @property
    def _results(self) -> elementwise_entry.Results:
        function = self.function
        return elementwise_entry.Results.of(function.source, function.in_source, self.arity)

    def declare(self) -> Op:
        inputs = ", ".join(f"x{i}()" for i in range(self.arity))
        outputs = ", ".join(f"y{i}():{self.dtype.name}" for i in range(self._results.count))
        kernel = Implementation(self._run, self._check, accepts_empty=True)
        passes, rule = every_pass(kernel), Rule(self._chain_rule, self._check_chain_rule)
        if distrust := duals.why_unsafe(self.function.source):
            check = functools.partial(self._check_derived_kernel, distrust)
            rule = Rule(self._by_derived_kernel, check, f"a derived kernel, because {distrust}")
            passes = {"fwd": [kernel], "jvp": [rule], "vjp": [rule]}
        return Op(
            name=self.function.name,
            signature=Signature(f"{inputs} -> {outputs}"),
            definition=self._definition if self.function.reference else None,
            implementations=passes,
            higher_order=[rule],
            differentiates_batch=bool(distrust),
            target_name="elementwise",
            digest=f"{self.function.source.digest}{self.argnums}",
        )

    def _definition(self, **inputs: jax.Array) -> list[jax.Array]:
        def all_results(*operands: jax.Array) -> list[jax.Array]:
            assert self.function.reference
            results, count = (
                jax.tree.leaves(self.function.reference(*operands)),
                self._results.count,
            )
            if len(results) != count:
                name = self.function.name
                raise TypeError(f"{name}: reference must give {count} results, got {len(results)}")
            return results

        function = all_results
        for argnum in self.argnums:
            function = jax.jacrev(function, argnum)
        dtype = elementwise_entry.compute_dtype(self.dtype)
        operands = [inputs[f"x{i}"] for i in range(self.arity)]
        widened = [
            x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in operands
        ]
        return [jnp.asarray(result, self.dtype) for result in function(*widened)]

    def _plan(self, call: Call, operands: Sequence[Shaped]) -> launch.Launch:
        source, name = self.function.source, self.function.name
        return elementwise_entry.plan(
            source, name, self._results, self.dtype, self.argnums, call, operands
        )

    def _check(self, problem: Problem) -> Rejection | None:
        try:
            compiler = launch.compiler_for(problem.platform)
            compiler.compile(self._plan(problem.call, problem.avals).program)
        except Unsupported as reason:
            return unsupported(str(reason))
        except (CompileError, TypeError) as error:
            if not self.argnums and problem.call.kind == "fwd":
                raise
            if not self.function.reference:
                raise type(error)(
                    f"{error}\nFor derivatives, compute in the template's type throughout, or pass "
                    "reference=."
                ) from None
            return unsupported("it does not compile for dual numbers")
        return None

    def _run(self, problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
        call = problem.call
        shape = call.batch_shape(operands)
        dtypes = elementwise_entry.result_dtypes(call)
        if 0 in shape:
            return [jnp.zeros(shape, dtype) for dtype in dtypes]
        return self._plan(call, operands)(
            call.target,
            launch.compiler_for(problem.platform),
            [(slot.name, x) for slot, x in zip(call.operands, operands, strict=True)],
            [
                (result.slot.name, jax.ShapeDtypeStruct(shape, dtype))
                for result, dtype in zip(call.results, dtypes, strict=True)
            ],
            check=self.emulator_check,
        )

    def _check_derived_kernel(self, distrust: str, problem: Problem) -> Rejection | None:
        return unsupported(distrust) if self.function.reference else None

    def _by_derived_kernel(self, problem: Problem, inputs: Arrays, tangents: Arrays) -> Arrays:
        """For all items at once."""
        function, dtype = self.function, elementwise_entry.compute_dtype(self.dtype)
        shape = jnp.broadcast_shapes(*(x.shape for x in (*inputs.values(), *tangents.values())))

        def spread(x: jax.Array) -> jax.Array:
            return jnp.broadcast_to(
                x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, shape
            )

        def definition(**arrays: jax.Array) -> list[jax.Array]:
            operands = [arrays[f"x{i}"] for i in range(self.arity)]
            return elementwise_kernel.apply(
                function.source, function.name, self._results, dtype, operands
            )

        inputs, tangents = jax.tree.map(spread, (inputs, tangents))
        with settings.emulator_check(self.emulator_check):
            return differentiate_definition(problem.call, inputs, tangents, definition)

    def _check_chain_rule(self, problem: Problem) -> Rejection | None:
        return self._check(problem) if self.function.reference else None

    def _chain_rule(self, problem: Problem, inputs: Arrays, tangents: Arrays) -> Arrays:
        """A derivative pass in terms of partial derivatives, each of which is an op like this."""

        @functools.cache
        def derivatives_by(x: str) -> list[jax.Array]:
            argnums = tuple(sorted((*self.argnums, elementwise_entry.position_of(x))))
            op = dataclasses.replace(self, dtype=accum_dtype(self.dtype), argnums=argnums)
            return op(*(inputs[f"x{i}"] for i in range(self.arity)))

        def term(result: str, tangent: str) -> jax.Array:
            y, x = (result, tangent) if problem.call.kind == "jvp" else (tangent, result)
            return derivatives_by(x)[elementwise_entry.position_of(y)] * tangents[tangent]

        names = [result.slot.primal_name for result in problem.call.results]
        return {
            name: functools.reduce(jnp.add, [term(name, t) for t in tangents]) for name in names
        }


_op = functools.lru_cache(maxsize=1024)(_PartialDerivative.declare)
