"""Any call in JAX, from the op's definition or from a rule."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._primitive import setting
from jaxkern._primitive.op import Call, Named, Rule
from jaxkern._primitive.signature import wide


def evaluate(call: Call, *operands: jax.Array, rule: Rule | None = None) -> list[jax.Array]:
    """The results of `call`. They do not depend on its saved operands."""
    return finish(call, run(call, *operands, rule=rule))


def run(call: Call, *operands: jax.Array, rule: Rule | None = None) -> list[jax.Array]:
    """The results for each item, as a device gives them."""
    # Widened before they are repeated, parameters get gradients that are rounded once.
    widened = [
        operand.astype(wide(operand.dtype)) if slot.shared else operand
        for slot, operand in zip(call.operands, operands, strict=True)
    ]
    batches = [slot.batch_shape(x) for slot, x in zip(call.operands, operands, strict=True)]
    return over_batch(partial(_one_item, call, rule), batches, *widened)


def finish(call: Call, results: Sequence[jax.Array]) -> list[jax.Array]:
    """Does the sums over batch axes that are left, and rounds."""
    return [x.astype(r.dtype) for r, x in zip(call.results, sum_batch(call, results), strict=True)]


def sum_batch(call: Call, results: Sequence[jax.Array]) -> list[jax.Array]:
    summed = []
    for result, x in zip(call.results, results, strict=True):
        axes = [axis - len(result.slot.core) for axis in result.summed]
        summed.append(x.sum(axes, wide(x.dtype), keepdims=True) if axes else x)
    return summed


def over_batch(
    function: Callable[..., list[jax.Array]], batches: Sequence[tuple[int, ...]], *arrays: jax.Array
) -> list[jax.Array]:
    """Maps `function` over batch axes, of which those of size 1 broadcast."""
    if not batches[0]:
        return function(*arrays)
    inner = partial(over_batch, function, [batch[1:] for batch in batches])
    in_axes = [None if batch[0] == 1 else 0 for batch in batches]
    arrays = tuple(
        x if a == 0 else lax.squeeze(x, [0]) for x, a in zip(arrays, in_axes, strict=True)
    )
    if 0 not in in_axes:
        return [lax.expand_dims(result, [0]) for result in inner(*arrays)]
    return jax.vmap(inner, tuple(in_axes))(*arrays)


def _one_item(call: Call, rule: Rule | None, *operands: jax.Array) -> list[jax.Array]:
    given = {slot.name: x for slot, x in zip(call.operands, operands, strict=True)}
    inputs = {slot.name: given[slot.name] for slot in call.inputs}
    if call.kind == "fwd":
        outputs, sizes = _outputs(call, inputs), call.sizes(operands)
        # Derivatives in plain JAX read nothing saved, so zeros stand in.
        return [
            outputs[r.slot.name]
            if r.slot.name in outputs
            else jnp.zeros(r.slot.core_shape(sizes), r.dtype)
            for r in call.results
        ]
    directions = {slot.primal_name: given[slot.name] for slot in call.directions}
    with setting.chosen(call.choice):  # A rule may call ops, long after its own op was called.
        derivatives = (rule or from_definition(call)).apply(inputs, directions)
    return [derivatives[result.slot.primal_name] for result in call.results]


def _outputs(call: Call, inputs: Named) -> Named:
    assert call.op.definition
    outputs = call.op.definition(**inputs, **dict(call.options))
    names = [slot.name for slot in call.op.signature.outputs]
    return dict(zip(names, jax.tree.leaves(outputs), strict=True))


def from_definition(call: Call) -> Rule:
    def tangents(inputs: Named, directions: Named) -> Named:
        point = {name: inputs[name] for name in directions}
        return jax.jvp(lambda at: _outputs(call, {**inputs, **at}), (point,), (directions,))[1]

    def gradients(inputs: Named, directions: Named) -> Named:
        point = {r.slot.primal_name: inputs[r.slot.primal_name] for r in call.results}
        _, pullback = jax.vjp(
            lambda at: list(map(_outputs(call, {**inputs, **at}).get, directions)), point
        )
        return pullback(list(directions.values()))[0]

    return Rule("plain JAX", tangents if call.kind == "jvp" else gradients)
