"""Calls an op: chooses its implementation and brings its operands to one layout."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax

from jaxkern._primitive import rules, setting, sharding
from jaxkern._primitive.op import Call, Op, Result

_LONGEST_AXIS = 2**30  # Kernels count along core axes in 32 bits.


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
    call = Call(op, options, slots, results, setting.chosen.value)
    operands = sharding.align(operands)

    declined = _reason_for_plain_jax(call, operands)
    if declined and call.needs_kernel and not setting.explaining.value:
        raise call.refusal(declined)
    if declined and not setting.explaining.value:
        return sharding.in_plain_jax(call, operands)
    with jax.named_scope(f"jaxkern.{op.name}"):
        return rules.bind(dataclasses.replace(call, declined=declined), *operands)


def _reason_for_plain_jax(call: Call, operands: Sequence[jax.Array]) -> str | None:
    """What can be told while tracing. The platform is known only when the call is lowered."""
    if call.choice == "reference":
        return "the implementation is 'reference'"
    if any(jax.export.is_symbolic_dim(size) for x in operands for size in x.shape):
        return "a shape is symbolic"
    sizes = call.sizes(operands)
    if max(sizes.values(), default=0) > _LONGEST_AXIS:
        return f"an axis is longer than {_LONGEST_AXIS}"
    reason = call.op.unsupported(operands[0].dtype, sizes)
    if not call.needs_kernel:
        return reason or call.op.slow(sizes) or sharding.would_gather(operands)
    return reason
