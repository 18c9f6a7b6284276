"""Any call in plain JAX, from the op's definition."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._primitive.op import Call
from jaxkern._primitive.signature import wide


def evaluate(call: Call, *operands: jax.Array) -> list[jax.Array]:
    """The results of `call`. They do not depend on its saved operands."""
    return finish(call, run(call, *operands))


def run(call: Call, *operands: jax.Array) -> list[jax.Array]:
    """The results for each item, as `Kernels.run` gives them."""
    # Widened before they are repeated, parameters get gradients that are rounded once.
    widened = [
        operand.astype(wide(operand.dtype)) if slot.shared else operand
        for slot, operand in zip(call.operands, operands, strict=True)
    ]
    batches = [slot.batch_shape(x) for slot, x in zip(call.operands, operands, strict=True)]
    return _over_batch(partial(_one_item, call), batches, *widened)


def finish(call: Call, results: Sequence[jax.Array]) -> list[jax.Array]:
    """Does the sums over batch axes that are left, and rounds."""
    return [x.astype(r.dtype) for r, x in zip(call.results, sum_batch(call, results), strict=True)]


def sum_batch(call: Call, results: Sequence[jax.Array]) -> list[jax.Array]:
    summed = []
    for result, x in zip(call.results, results, strict=True):
        axes = [axis - len(result.slot.core) for axis in result.summed]
        summed.append(x.sum(axes, wide(x.dtype), keepdims=True) if axes else x)
    return summed


def _over_batch(
    function: Callable[..., list[jax.Array]], batches: Sequence[tuple[int, ...]], *arrays: jax.Array
) -> list[jax.Array]:
    """Maps `function` over batch axes, of which those of size 1 broadcast."""
    if not batches[0]:
        return function(*arrays)
    inner = partial(_over_batch, function, [batch[1:] for batch in batches])
    in_axes = [None if batch[0] == 1 else 0 for batch in batches]
    arrays = tuple(
        x if a == 0 else lax.squeeze(x, [0]) for x, a in zip(arrays, in_axes, strict=True)
    )
    if 0 not in in_axes:
        return [lax.expand_dims(result, [0]) for result in inner(*arrays)]
    return jax.vmap(inner, tuple(in_axes))(*arrays)


def _one_item(call: Call, *operands: jax.Array) -> list[jax.Array]:
    signature = call.op.signature
    given = {slot.name: x for slot, x in zip(call.operands, operands, strict=True)}
    inputs = {slot.name: given[slot.name] for slot in call.inputs}
    wanted = [result.slot.name for result in call.results]

    def outputs_of(varied: dict[str, jax.Array]) -> dict[str, jax.Array]:
        outputs = call.op.definition(**inputs | varied, **dict(call.options))
        names = [slot.name for slot in signature.outputs]
        return dict(zip(names, jax.tree.leaves(outputs), strict=True))

    if call.kind == "fwd":
        outputs, sizes = outputs_of({}), call.sizes(operands)
        # Derivatives in plain JAX read nothing saved, so zeros stand in.
        return [
            outputs[r.slot.name]
            if r.slot in signature.outputs
            else jnp.zeros(r.slot.core_shape(sizes), r.dtype)
            for r in call.results
        ]

    def primal(name: str) -> str:
        return name.removeprefix("d_")

    directions = {primal(slot.name): given[slot.name] for slot in call.directions}
    derivatives: Any
    if call.kind == "jvp":
        point = {name: inputs[name] for name in directions}
        _, derivatives = jax.jvp(outputs_of, (point,), (directions,))
    else:
        point = {primal(name): inputs[primal(name)] for name in wanted}
        _, pullback = jax.vjp(lambda at: list(map(outputs_of(at).get, directions)), point)
        (derivatives,) = pullback(list(directions.values()))
    return [derivatives[primal(name)] for name in wanted]
