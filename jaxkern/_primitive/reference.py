"""Evaluates any call in JAX, from the op's definition or from a rule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._primitive import compat, settings
from jaxkern._primitive.op import Arrays, Call, Implementation, Problem, Rejection, unsupported
from jaxkern._primitive.sharded_axis import Split
from jaxkern._primitive.signature import accum_dtype

# From one item's inputs and tangents to the results of a derivative pass.
Derivative = Callable[[Arrays, Arrays], Arrays]
_Tree = TypeVar("_Tree")


def evaluate(
    call: Call, *operands: jax.Array, derivative: Derivative | None = None
) -> list[jax.Array]:
    """The results of `call`. Only a `derivative` is given its residuals."""
    return finalize(call, per_item(call, *operands, derivative=derivative))


def run_on_shard(problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
    """An `Implementation.run` that evaluates the definition on each device's shard."""
    return per_item(problem.call, *operands)


def as_implementation(name: str, if_finite: Callable[..., Any] | None = None) -> Implementation:
    """For a definition that is the op's own way to run on a CPU or a GPU, and not a fallback.

    `if_finite` is a faster form of it, which is tried first and is right if its results are finite.
    """

    def run(problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
        def results_of(definition: Callable[..., Any] | None) -> list[jax.Array]:
            results = per_item(problem.call, *operands, definition=definition)
            return sum_over_batch(problem.call, results)  # There is then less to check.

        return finite_or(results_of(if_finite), lambda: results_of(None))

    def check(problem: Problem) -> Rejection | None:
        if problem.platform not in ("cpu", "cuda"):
            return unsupported("there is no kernel for this platform")
        return None

    return Implementation(run if if_finite else run_on_shard, check, name)


def usually(
    is_usual: jax.Array, usual: Callable[[], _Tree], rare: Callable[[_Tree], _Tree], operands: _Tree
) -> _Tree:
    """`usual()`, or else `rare(operands)`, which has no say in the layouts of either's arrays.

    XLA would otherwise transpose them to suit the rare branch, whichever runs.
    """
    return lax.cond(is_usual, usual, lambda: compat.row_major(rare(compat.row_major(operands))))


def finite_or(results: _Tree, compute_again: Callable[[], _Tree]) -> _Tree:
    is_finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(results)]).all()
    return lax.cond(is_finite, lambda: results, compute_again)


def run_as_rule(problem: Problem, inputs: Arrays, tangents: Arrays) -> Arrays:
    """A `Rule.run` that differentiates the definition."""
    return differentiate_definition(problem.call, inputs, tangents)


def per_item(
    call: Call,
    *operands: jax.Array,
    derivative: Derivative | None = None,
    definition: Callable[..., Any] | None = None,
) -> list[jax.Array]:
    """The results for each item. Sums over batch axes may be left undone.

    A `definition` takes the place of the op's own.
    """
    if call.op.differentiates_batch and (derivative or call.kind == "vjp"):
        on_batch = derivative or functools.partial(_batch_gradient, call)
        return _one_item(call, on_batch, definition, *operands)
    # Parameters are widened before they are broadcast, so their gradients are rounded once.
    widened = [
        x.astype(accum_dtype(x.dtype)) if slot.is_parameter else x
        for slot, x in zip(call.operands, operands, strict=True)
    ]
    one_item = functools.partial(_one_item, call, derivative, definition)
    return map_over_batch(one_item, call.batch_shapes(operands), *widened)


def finalize(call: Call, results: Sequence[jax.Array]) -> list[jax.Array]:
    """Sums over the batch axes that the call asks for, and rounds to the results' dtypes."""
    summed = sum_over_batch(call, results)
    return [x.astype(result.dtype) for result, x in zip(call.results, summed, strict=True)]


def sum_over_batch(call: Call, results: Sequence[jax.Array]) -> list[jax.Array]:
    summed = []
    for result, x in zip(call.results, results, strict=True):
        axes = [axis - len(result.slot.core) for axis in result.summed_axes]
        summed.append(x.sum(axes, accum_dtype(x.dtype), keepdims=True) if axes else x)
    return summed


def map_over_batch(
    function: Callable[..., list[jax.Array]],
    batch_shapes: Sequence[tuple[int, ...]],
    *arrays: jax.Array,
) -> list[jax.Array]:
    """Maps `function` over batch axes. Those of size 1 broadcast."""
    if not batch_shapes[0]:
        return function(*arrays)
    inner = functools.partial(map_over_batch, function, [shape[1:] for shape in batch_shapes])
    in_axes = tuple(None if shape[0] == 1 else 0 for shape in batch_shapes)
    squeezed = [
        lax.squeeze(x, [0]) if axis is None else x for x, axis in zip(arrays, in_axes, strict=True)
    ]
    if 0 not in in_axes:
        return [lax.expand_dims(result, [0]) for result in inner(*squeezed)]
    return jax.vmap(inner, in_axes)(*squeezed)


def differentiate_definition(
    call: Call, inputs: Arrays, tangents: Arrays, definition: Callable[..., Any] | None = None
) -> Arrays:
    """One item of a derivative pass, by JAX's own derivative of a definition, or of the op's."""

    def outputs_at(point: Arrays) -> Arrays:
        return _outputs(call, {**inputs, **point}, definition)

    if call.kind == "jvp":
        point = {name: inputs[name] for name in tangents}
        return jax.jvp(outputs_at, (point,), (tangents,))[1]

    def outputs_with_cotangents(point: Arrays) -> list[jax.Array]:
        outputs = outputs_at(point)
        return [outputs[name] for name in tangents]

    wanted = [result.slot.primal_name for result in call.results]
    _, pullback = jax.vjp(outputs_with_cotangents, {name: inputs[name] for name in wanted})
    return pullback(list(tangents.values()))[0]


def _batch_gradient(call: Call, inputs: Arrays, cotangents: Arrays) -> Arrays:
    """JAX's gradient of the definition under `vmap`, for an op that has no residuals."""
    operands = [*inputs.values(), *cotangents.values()]
    batch, sizes = call.batch_shape(operands), call.sizes(operands)

    def one_item(*item: jax.Array) -> list[jax.Array]:
        outputs = _outputs(call, dict(zip(inputs, item, strict=True)))
        return [outputs[name] for name in cotangents]

    def over_batch(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        pairs = zip(call.tangents, arrays, strict=True)
        return [jnp.broadcast_to(x, batch + slot.core_shape(sizes)) for slot, x in pairs]

    def outputs_at(point: Arrays) -> list[jax.Array]:
        arrays = [point.get(name, x) for name, x in inputs.items()]
        shapes = [slot.batch_shape(x) for slot, x in zip(call.inputs, arrays, strict=True)]
        return over_batch(map_over_batch(one_item, shapes, *arrays))

    # An input is broadcast along the axes on which each item wants a gradient of its own.
    point = {}
    for result, shape in zip(call.results, call.result_shapes(operands), strict=True):
        x = inputs[result.slot.primal_name]
        point[result.slot.primal_name] = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, shape))
    return jax.vjp(outputs_at, point)[1](over_batch(list(cotangents.values())))[0]


def _one_item(
    call: Call,
    derivative: Derivative | None,
    definition: Callable[..., Any] | None,
    *operands: jax.Array,
) -> list[jax.Array]:
    by_name = {slot.name: x for slot, x in zip(call.operands, operands, strict=True)}
    inputs = {slot.name: by_name[slot.name] for slot in call.inputs}
    if call.kind == "fwd":
        outputs = _outputs(call, inputs, definition)
        sizes = call.sizes(operands)
        # Derivatives of the definition read no residuals, so zeros stand in for them.
        return [
            outputs[result.slot.name]
            if result.slot.name in outputs
            else jnp.zeros(result.slot.core_shape(sizes), result.dtype)
            for result in call.results
        ]
    tangents = {slot.primal_name: by_name[slot.name] for slot in call.tangents}
    if derivative:
        inputs |= {slot.name: by_name[slot.name] for slot in call.residuals}
    derivative = derivative or functools.partial(
        differentiate_definition, call, definition=definition
    )
    with settings.choice(call.choice):  # A rule may call ops long after its own op was called.
        results = derivative(inputs, tangents)
    return [results[result.slot.primal_name] for result in call.results]


def _outputs(call: Call, inputs: Arrays, definition: Callable[..., Any] | None = None) -> Arrays:
    definition = definition or call.op.definition
    assert definition
    outputs = definition(**inputs, **dict(call.options))
    names = [slot.name for slot in call.op.signature.outputs]
    return dict(zip(names, jax.tree.leaves(outputs), strict=True))
