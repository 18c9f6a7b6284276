"""The first-order linear recurrence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops.scan.sequence_parallel import TimeShards
from jaxkern._primitive import (
    Op,
    Rejection,
    ShardedAxis,
    Signature,
    Sizes,
    accum_dtype,
    apply,
    arguments,
    every_pass,
    finite_if,
    handler,
    slower,
    unsupported,
    with_standard_promotion,
)


@with_standard_promotion
def linear_scan(
    a: ArrayLike,
    b: ArrayLike,
    *,
    axis: int,
    initial: ArrayLike | None = None,
    reverse: bool = False,
) -> jax.Array:
    """`h[t] = a[t] * h[t-1] + b[t]` along `axis`, with the state in float32 or wider.

    Args:
      a: real or complex decays that broadcast to `b`'s shape. One that is constant in time is not
        expanded in memory. 0 restarts the recurrence, even after a NaN.
      b: real or complex inputs.
      axis: the time axis of `b`.
      initial: `h[-1]`, with `b`'s shape without `axis`, or None for zeros.
      reverse: runs from the last step to the first, so that `h[t] = a[t] * h[t+1] + b[t]`.

    Returns:
      `h`, with the shape and dtype of `b`, or complex if `a` or `initial` is.

    >>> rewards = jnp.array([0.0, 0.0, 8.0])
    >>> jk.linear_scan(0.5, rewards, axis=0, reverse=True).tolist()
    [2.0, 4.0, 8.0]
    """
    op = "linear_scan"
    b = arguments.floats(op, "b", b, min_rank=1, also=["complex"])
    a = arguments.floats(op, "a", float(a) if isinstance(a, int) else a, also=["complex"])
    axis, reverse = arguments.axis(op, axis, b.ndim), arguments.flag(op, "reverse", reverse)
    arguments.broadcastable(op, "a", a, b.shape)
    if initial is not None:
        initial = arguments.floats(op, "initial", initial, also=["complex"])
        arguments.with_shape(op, "initial", initial, b.shape[:axis] + b.shape[axis + 1 :])
    return _scan(a, b, initial, axis, reverse)


@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def _scan(
    a: jax.Array, b: jax.Array, initial: jax.Array | None, axis: int, reverse: bool
) -> jax.Array:
    if any(x is not None and x.dtype.kind == "c" for x in (a, initial)):
        b = b.astype(jnp.promote_types(b.dtype, jnp.complex64))
    a = lax.expand_dims(a, range(b.ndim - a.ndim))
    a = jnp.broadcast_to(a, a.shape[: axis + 1] + b.shape[axis + 1 :])
    is_constant = a.shape[axis] == 1
    # Decays near 1 need the precision that they came with.
    dtype = b.dtype if is_constant or a.dtype == b.dtype else accum_dtype(b.dtype)
    inputs = {
        "b": b.astype(dtype),
        "a": None if is_constant else a.astype(dtype),
        "decay": a.squeeze(axis).astype(accum_dtype(dtype)) if is_constant else None,
        "initial": None if initial is None else initial.astype(accum_dtype(dtype)),
    }
    (h,) = apply(_op(b.ndim - axis - 1), inputs, reverse=reverse)
    return h.astype(b.dtype)


_Affine = tuple[jax.Array, jax.Array, jax.Array]  # h -> scale * h + shift, and whether it resets.


def _definition(
    b: jax.Array,
    a: jax.Array | None = None,
    decay: jax.Array | None = None,
    initial: jax.Array | None = None,
    *,
    reverse: bool,
) -> jax.Array:
    """The decay is `a`, with a value for each step, or `decay`, which is constant in time."""

    def compose(first: _Affine, second: _Affine) -> _Affine:
        scale, shift, resets = second
        earlier_scale, earlier_shift = (finite_if(resets, x) for x in first[:2])
        return scale * earlier_scale, scale * earlier_shift + shift, first[2] | resets

    shift = b.astype(accum_dtype(b.dtype))
    scale = jnp.ones_like(shift) * jnp.asarray(decay if a is None else a, shift.dtype)
    scale, h, resets = lax.associative_scan(compose, (scale, shift, scale == 0), reverse)
    return (h if initial is None else h + scale * finite_if(resets, initial)).astype(b.dtype)


def _time_shard(
    time: ShardedAxis,
    b: jax.Array,
    a: jax.Array | None = None,
    decay: jax.Array | None = None,
    initial: jax.Array | None = None,
    *,
    reverse: bool,
) -> jax.Array:
    """Scans the shard from a zero state, exchanges the result, and scans it again."""
    op = _op(b.ndim - 1)
    dtype = accum_dtype(b.dtype)  # The exchanged state must not be rounded to 16 bits.
    decays = jnp.broadcast_to(jnp.asarray(decay if a is None else a, dtype), b.shape)
    inputs = {"b": b.astype(dtype), "a": None if a is None else decays, "decay": decay}
    (from_zero,) = apply(op, inputs, reverse=reverse)
    increment = from_zero[0 if reverse else -1]
    decays = finite_if((decays == 0).any(0), decays)
    total_decay = lax.integer_pow(decays[0], len(b)) if a is None else decays.prod(0)
    shards = TimeShards(time, reverse)
    resets = shards.all_gather((decays == 0).any(0).astype(jnp.int32)) != 0
    inputs["initial"] = shards.incoming_state(initial, total_decay, increment, resets)
    return apply(op, inputs, reverse=reverse)[0].astype(b.dtype)


def _limits(dtype: np.dtype, sizes: Sizes) -> Rejection | None:
    if dtype == np.complex128:
        return unsupported("there is no kernel for complex128")
    return slower("XLA fuses a single step with its neighbours") if sizes["t"] == 1 else None


@functools.cache
def _op(channel_axes: int) -> Op:
    """The axes after time are merged only on each device, so that any of them may be sharded."""
    axes = [f"c{i}" for i in range(channel_axes)]
    c = ", ".join(axes)
    return Op(
        name="linear_scan",
        signature=Signature(
            f"b(t, {c}), a(t, {c}), decay({c}):accum, initial({c}):accum -> h(t, {c})",
            residuals=f"h(t, {c})",
            splittable=[*axes, "t"],
        ),
        definition=_definition,
        implementations=every_pass(handler(merged_axes=("c", axes))),
        limits=_limits,
        shard_definitions={"t": _time_shard},
        linear_inputs=lambda options: [{"b", "initial"}],
    )
