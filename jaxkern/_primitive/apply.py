"""Calls an op: brings its operands to one layout, and binds the value primitive."""

import functools
from collections.abc import Mapping, Sequence

import jax
from jax import lax

from jaxkern._primitive import rules, selection, settings, sharding
from jaxkern._primitive.op import Arrays, Call, Op, Option, Result


@settings.with_standard_promotion
def apply(op: Op, inputs: Mapping[str, jax.Array | None], **options: Option) -> list[jax.Array]:
    """The outputs of `op`. Batch axes broadcast, and an input that is None is left out."""
    present = {name: x for name, x in inputs.items() if x is not None}
    return _apply(op, tuple(sorted(options.items())), (), present)


@settings.with_standard_promotion
def apply_and_sum(
    op: Op, inputs: Arrays, summed_axes: Sequence[tuple[int, ...]]
) -> list[jax.Array]:
    """The outputs of `op`, of which the first are summed over these batch axes, counted from -1."""
    return _apply(op, (), tuple(summed_axes), inputs)


# Under jit an eager call is one dispatch, and the settings are part of its cache key.
@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _apply(
    op: Op,
    options: tuple[tuple[str, Option], ...],
    summed_axes: tuple[tuple[int, ...], ...],
    inputs: Arrays,
) -> list[jax.Array]:
    slots = tuple(slot for slot in op.signature.inputs if slot.name in inputs)
    batch_ranks = [inputs[slot.name].ndim - len(slot.core) for slot in slots]
    operands = [
        lax.expand_dims(inputs[slot.name], range(max(batch_ranks) - rank))
        for slot, rank in zip(slots, batch_ranks, strict=True)
    ]
    operands = sharding.vary_together(operands)
    dtype = operands[0].dtype
    results = tuple(
        Result(slot, slot.resolve_dtype(dtype), *summed_axes[i : i + 1])
        for i, slot in enumerate(op.signature.outputs)
    )
    call = Call(op, options, slots, results, settings.choice.value)

    # `explain` finds a call by its primitive, so it needs one even for plain JAX.
    fallback = selection.select_early(call, [jax.typeof(x) for x in operands])
    if fallback and not settings.explaining.value:
        fallback.raise_if_error(call)
        return op.named(sharding.run_in_plain_jax(call, operands))
    with jax.named_scope(f"jaxkern.{op.name}"):
        outputs = rules.bind(call, *operands)
    # The JVP rule names the residuals. An output that had two names would be saved twice.
    return [
        x if result.slot in op.signature.residuals else op.named(x)
        for result, x in zip(results, outputs, strict=True)
    ]
