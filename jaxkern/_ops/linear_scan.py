"""The first-order linear recurrence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops.time_shares import AlongTime, Shares
from jaxkern._primitive import Op, Signature, apply, arguments, wide
from jaxkern._primitive.op import Sizes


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
        expanded in memory. 0 restarts the recurrence.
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
    dtype = b.dtype if is_constant or a.dtype == b.dtype else wide(b.dtype)
    inputs = {
        "b": b.astype(dtype),
        "a": None if is_constant else a.astype(dtype),
        "decay": a.squeeze(axis).astype(wide(dtype)) if is_constant else None,
        "initial": None if initial is None else initial.astype(wide(dtype)),
    }
    (h,) = apply(_linear_scan(b.ndim - axis - 1), inputs, reverse=reverse)
    return h.astype(b.dtype)


def _definition(
    b: jax.Array,
    a: jax.Array | None = None,
    decay: jax.Array | None = None,
    initial: jax.Array | None = None,
    *,
    reverse: bool,
) -> jax.Array:
    shift = b.astype(wide(b.dtype))
    scale = jnp.ones_like(shift) * jnp.asarray(decay if a is None else a, shift.dtype)
    scale, h = lax.associative_scan(
        lambda f, g: (f[0] * g[0], g[0] * f[1] + g[1]), (scale, shift), reverse
    )
    return (h if initial is None else h + scale * initial).astype(b.dtype)


def _of_share(
    shares: Shares,
    b: jax.Array,
    a: jax.Array | None = None,
    decay: jax.Array | None = None,
    initial: jax.Array | None = None,
    *,
    reverse: bool,
) -> jax.Array:
    # The state that is handed on must not be rounded to 16 bits.
    dtype, op = wide(b.dtype), _linear_scan(b.ndim - 1)
    factors = jnp.broadcast_to(jnp.asarray(decay if a is None else a, dtype), b.shape)
    inputs = {"b": b.astype(dtype), "a": None if a is None else factors, "decay": decay}
    added = apply(op, inputs, reverse=reverse)[0][0 if reverse else -1]
    passed = lax.integer_pow(factors[0], len(b)) if a is None else factors.prod(0)
    inputs["initial"] = shares.entering(initial, passed, added)
    return apply(op, inputs, reverse=reverse)[0].astype(b.dtype)


def _unsupported(dtype: np.dtype, sizes: Sizes) -> str | None:
    return "there is no kernel for complex128" if dtype == np.complex128 else None


@functools.cache
def _linear_scan(channel_axes: int) -> Op:
    """The axes after time stay apart until each device has its share, so any may be sharded."""
    axes = [f"c{i}" for i in range(channel_axes)]
    c = ", ".join(axes)
    signature = Signature(
        f"b(t, {c}), a(t, {c}), decay({c}):wide, initial({c}):wide -> h(t, {c})",
        saved=f"h(t, {c})",
        splittable=" ".join([*axes, "t"]),
    )
    return Op(
        "linear_scan",
        signature,
        _definition,
        AlongTime(_of_share, ("c", axes)),
        unsupported=_unsupported,
    )
