"""A fused function as an op. Its derivative is JAX's derivative of its jaxpr, fused in turn."""

import contextlib
import dataclasses
import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import _jaxpr
from jaxkern._fuse import checkpointing, cost, cpu_cost, failures, graph, importer, layout, tuning
from jaxkern._fuse.graph import Shape
from jaxkern._fuse.kernel import Kernel
from jaxkern._fuse.layout import Layout
from jaxkern._jit import cache, launch
from jaxkern._jit.compiler import Unsupported
from jaxkern._jit.tuning import is_worthwhile
from jaxkern._primitive import (
    Arrays,
    Implementation,
    Op,
    Problem,
    Rejection,
    Rule,
    Split,
    apply_and_sum,
    compat,
    reference,
    settings,
    sharding,
    slower,
    unsupported,
)
from jaxkern._primitive.closure import TracedFunction
from jaxkern._primitive.op import Call
from jaxkern._primitive.signature import Slot, signature_for

_MAX_BUILT_IN_FLOATS, _MAX_TABLE = 100, 2**10  # Elements of one closed-over array.


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A function of one item's pytrees, as an op on flat arrays in which keys are words."""

    function: TracedFunction
    consts: Sequence[jax.Array]
    program: "_Program | None"  # None if the function has no results.

    @staticmethod
    def of(name: str, fn: Callable[..., Any], *args: Any, tune: bool) -> "Traced":
        with in_plain_jax():
            function, consts = TracedFunction.of(fn, *args)
        function = function.for_lowering()
        built_in = [x if _is_worth_building_in(x) else None for x in consts]
        consts = [x for x, own in zip(consts, built_in, strict=True) if own is None]
        leaves, tree = jax.tree.flatten((consts, args))
        types = [_unplaced(jax.typeof(x)) for x in leaves]

        def on_words(*words: jax.Array) -> list[jax.Array]:
            arrays = map(_from_words, words, types)
            consts, args = jax.tree.unflatten(tree, arrays)
            operands = iter(consts)
            consts = [next(operands) if x is None else x for x in built_in]
            return [_to_words(x) for x in jax.tree.leaves(function(consts, *args))]

        words = [_unplaced(jax.eval_shape(_to_words, x)) if _is_key(x) else x for x in types]
        jaxpr = jax.make_jaxpr(on_words)(*words or [jax.ShapeDtypeStruct((), bool)])
        program = _Program(name, jaxpr, *importer.graph_of(jaxpr), tune)  # It refuses effects.
        return Traced(function, consts, program if jaxpr.out_avals else None)

    def __call__(self, *args: Any, summed_axes: Sequence[Shape] = ()) -> Any:
        """The arguments may have batch axes, over which each result's `summed_axes` are summed."""
        if not (program := self.program):
            return jax.tree.unflatten(self.function.out_tree, [])
        leaves = [_to_words(jnp.asarray(x)) for x in jax.tree.leaves((self.consts, args))]
        operands = {f"x{i}": x for i, x in enumerate(leaves or [jnp.zeros((), bool)])}
        outputs = apply_and_sum(program.op, operands, summed_axes)
        avals: list[Any] = [var.aval for var in self.function.jaxpr.outvars]
        outputs, records = outputs[: len(avals)], outputs[len(avals) :]
        if records:
            outputs = failures.raise_first(program.callbacks, records, outputs)
        results = [
            compat.with_weak_type(_from_words(x, aval), aval.weak_type)
            for x, aval in zip(outputs, avals, strict=True)
        ]
        return jax.tree.unflatten(self.function.out_tree, results)


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    """A jaxpr of flat arrays, and how to run it."""

    name: str
    jaxpr: Any
    function: graph.Region
    callbacks: Sequence[_jaxpr.JaxprEqn]
    tune: bool
    forced_layout: Layout | None = dataclasses.field(default_factory=lambda: layout.forced.value)
    emulator_check: str = dataclasses.field(default_factory=lambda: settings.emulator_check.value)

    @functools.cached_property
    def op(self) -> Op:
        records = failures.record_types(self.callbacks)
        signature, sizes = signature_for(self.jaxpr.in_avals, [*self.jaxpr.out_avals, *records])

        def definition(**inputs: jax.Array) -> list[jax.Array]:
            """It makes its own callbacks, so it records none."""
            operands = [inputs[slot.name] for slot in signature.inputs]  # JAX sorts x10 before x2.
            outputs = checkpointing.with_checkpointed_scans(self.jaxpr)(*operands)
            return [*outputs, *(jnp.zeros(x.shape, x.dtype) for x in records)]

        kernel = Implementation(self._run, self._check, accepts_empty=True, detail=self._explain)
        rule = Rule(self._fused_derivative, self._check_derivative, "fusing JAX's derivative")
        return Op(
            name=self.name,
            signature=signature,
            definition=definition,
            implementations={"fwd": [kernel], "jvp": [rule], "vjp": [rule]},
            higher_order=[Rule(self._fused_derivative)],
            differentiates_batch=True,
            derived_sizes=lambda _: sizes,
            target_name="fuse",
            function_name="fuse",
            digest=cache.digest(graph.describe(self.function), self.forced_layout, self.tune),
        )

    def _choose(self, problem: Problem) -> cost.Choice:
        items = math.prod(problem.batch_shape)
        if self.forced_layout:
            return cost.Choice(self.forced_layout, "that layout was asked for")
        if problem.platform == "cpu":
            return cost.Choice(Layout.of(1, is_for_cpu=True), "a CPU's cores share the items")
        estimated = cost.choose_layout(self.function, items)
        if not (self.tune and is_worthwhile(problem.platform)):
            return estimated
        if fastest := self._tuned(problem):
            return cost.Choice(fastest, "it was the fastest when timed")
        return dataclasses.replace(estimated, loses="plain JAX was the fastest when timed")

    def _tuned(self, problem: Problem) -> Layout | None:
        def run(layout: Layout | None, *operands: jax.Array) -> list[jax.Array]:
            if layout:
                return self._launch(problem, layout, operands)
            return sharding.run_in_plain_jax(problem.call, operands, None)

        layouts = cost.candidates(self.function, math.prod(problem.batch_shape))
        shapes = [(aval.shape, aval.dtype.name) for aval in problem.avals]
        sums = [result.summed_axes for result in problem.call.results]
        compiler = launch.compiler_for(problem.platform)
        key = cache.digest(
            self.op.digest, shapes, sums, layouts, compiler.device, compiler.version()
        )
        return tuning.fastest(key, self.function, layouts, run, problem.avals)

    def _explain(self, problem: Problem) -> str:
        choice = self._choose(problem)
        return f"with {choice.layout} for each item, because {choice.reason}"

    def _check(self, problem: Problem, is_mapped: Sequence[bool] = ()) -> Rejection | None:
        try:
            launch.compiler_for(problem.platform)
        except Unsupported as reason:
            return unsupported(str(reason))
        if problem.platform == "cuda":
            why = self._choose(problem).loses
        else:
            items, is_gradient = math.prod(problem.batch_shape), self.name.endswith("_vjp")
            is_mapped = is_mapped or _mapped(problem)
            why = cpu_cost.why_xla_is_faster(
                self.jaxpr, self.function, items, is_mapped, is_gradient
            )
        return slower(why) if why else None

    def _run(self, problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
        return self._launch(problem, self._choose(problem).layout, operands)

    def _launch(
        self, problem: Problem, chosen: Layout, operands: Sequence[jax.Array]
    ) -> list[jax.Array]:
        call = problem.call
        batches, batch = call.batch_shapes(operands), call.batch_shape(operands)
        items, rank = math.prod(batch), len(batch)
        shared = tuple(i for i, own in enumerate(batches) if math.prod(own) == 1 < items)
        # The kernel sums over all items or over none. The factory does any other sum.
        summed = tuple(
            i
            for i, result in enumerate(call.results)
            if math.prod(batch[axis] for axis in result.summed_axes) == items > 1
        )
        name = re.sub(r"\W", "", self.name, flags=re.ASCII)
        kernel = Kernel.of(name, self.function, chosen, shared, summed)
        outputs = kernel(
            problem.platform, self.emulator_check, operands, batches, problem.is_export
        )
        sizes = call.sizes(operands)
        return [
            x.reshape(((1,) * rank if i in summed else batch) + result.slot.core_shape(sizes))
            for i, (x, result) in enumerate(zip(outputs, call.results, strict=True))
        ]

    def _check_derivative(self, problem: Problem) -> Rejection | None:
        try:
            launch.compiler_for(problem.platform)
        except Unsupported as reason:
            return unsupported(str(reason))
        try:
            program = self._derivative(problem.call).program
        except importer.Unfusable as refusal:
            if not problem.call.requires_kernel:
                warn_of(refusal)
            return unsupported(str(refusal))
        assert program
        if program.tune and is_worthwhile(problem.platform):
            return None  # Its own call is timed.
        call, traced = problem.call, self._derivative(problem.call)
        flags = dict(zip(call.operands, _mapped(problem), strict=True))
        slots = [{x.primal_name: flags[x] for x in own} for own in (call.inputs, call.tangents)]
        return program._check(problem, [False] * len(traced.consts) + jax.tree.leaves(slots))

    def _fused_derivative(self, problem: Problem, inputs: Arrays, tangents: Arrays) -> Arrays:
        call = problem.call
        names = [result.slot.primal_name for result in call.results]
        summed_axes = [result.summed_axes for result in call.results]
        results = self._derivative(call)(inputs, tangents, summed_axes=summed_axes)
        return dict(zip(names, results, strict=True))

    @functools.cached_property
    def _derivative(self) -> Callable[[Call], Traced]:
        @functools.cache
        def trace(call: Call) -> Traced:
            def derivative(inputs: Arrays, tangents: Arrays) -> list[jax.Array]:
                results = reference.differentiate_definition(call, inputs, tangents)
                return [results[result.slot.primal_name] for result in call.results]

            def types_of(slots: Sequence[Slot]) -> dict[str, jax.ShapeDtypeStruct]:
                sizes = call.op.derived_sizes({})
                return {
                    slot.primal_name: jax.ShapeDtypeStruct(slot.core_shape(sizes), slot.dtype)
                    for slot in slots
                }

            inputs, tangents = types_of(call.inputs), types_of(call.tangents)
            with layout.forced(self.forced_layout), settings.emulator_check(self.emulator_check):
                return Traced.of(
                    f"{self.name}_{call.kind}", derivative, inputs, tangents, tune=self.tune
                )

        return trace


def _mapped(problem: Problem) -> list[bool]:
    """For each operand, whether it differs from item to item."""
    return [math.prod(batch) > 1 for batch in problem.call.batch_shapes(problem.avals)]


@contextlib.contextmanager
def in_plain_jax() -> Iterator[None]:
    """jaxkern's own ops are traced as their definitions."""
    with settings.choice("reference"), settings.explaining(False):
        yield


def warn_of(refusal: importer.Unfusable) -> None:
    warnings.warn(f"{refusal}\nfuse: so plain JAX runs", RuntimeWarning, stacklevel=1)


def _is_worth_building_in(x: Any) -> bool:
    """A model's indices and small parameters. Weights are operands, so new ones compile nothing."""
    if compat.is_traced(x) or _is_key(x) or not getattr(x, "is_fully_addressable", True):
        return False
    return x.size <= (_MAX_BUILT_IN_FLOATS if jnp.issubdtype(x.dtype, jnp.inexact) else _MAX_TABLE)


def _is_key(x: Any) -> bool:
    return importer.is_key(x.dtype)


def _unplaced(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _to_words(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(jax.typeof(x)) else x


def _from_words(x: jax.Array, like: Any) -> jax.Array:
    if not _is_key(like):
        return x
    if str(like.dtype) != "key<fry>":
        raise ValueError(f"fuse: only Threefry keys are translated, not {like.dtype}")
    return jax.random.wrap_key_data(x, impl="threefry2x32")
