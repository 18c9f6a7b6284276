"""Calls an op: chooses its implementation and brings its operands to one layout."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax import lax

from jaxkern._primitive import plain, rules, setting, sharding
from jaxkern._primitive.op import Call, Op, Result


def apply(op: Op, inputs: Mapping[str, jax.Array | None], **options: Any) -> list[jax.Array]:
    """The outputs of `op`. Batch axes broadcast, and an input that is None is left out."""
    given = {name: x for name, x in inputs.items() if x is not None}
    return _apply(op, tuple(sorted(options.items())), given)


# Under jit an eager call is one dispatch, and the settings are part of its cache key.
@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _apply(
    op: Op, options: tuple[tuple[str, Any], ...], given: Mapping[str, jax.Array]
) -> list[jax.Array]:
    slots = tuple(slot for slot in op.signature.inputs if slot.name in given)
    ranks = [given[slot.name].ndim - len(slot.core) for slot in slots]
    operands = [
        lax.expand_dims(given[slot.name], range(max(ranks) - rank))
        for slot, rank in zip(slots, ranks, strict=True)
    ]
    results = tuple(Result(s, s.resolve_dtype(operands[0].dtype)) for s in op.signature.outputs)
    choice = setting.chosen.value
    call = Call(op, options, slots, results, needs_kernel=choice == "kernel")
    operands = sharding.align(call, operands)

    declined = None
    if choice == "reference":
        declined = "the implementation is 'reference'"
    elif choice == "auto":
        declined = op.slow(call.sizes(operands)) or sharding.would_gather(operands)
    if declined and not setting.explaining.value:
        return plain.evaluate(call, *operands)
    return rules.bind(dataclasses.replace(call, declined=declined), *operands)
