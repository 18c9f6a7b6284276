"""The short depthwise causal convolution."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._ops import documents
from jaxkern._ops.time_shares import AlongTime, Shares
from jaxkern._primitive import Op, Signature, apply, arguments, wide
from jaxkern._primitive.op import Sizes
from jaxkern._primitive.sharding import unsharded_along


def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    initial: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`y[t] = activation(bias + sum_k weight[k] * x[t - (K - 1) + k])`, for each channel.

    It is computed in float32 or wider, and rounded once.

    Args:
      x: `[..., T, C]` floats.
      weight: `[K, C]` floats of any precision. `weight[-1]` meets the current step.
      bias: `[C]` floats, or None.
      activation: None or `"silu"`.
      initial: `[..., K - 1, C]`, the inputs before the first, or None for zeros.
      segment_ids: `[..., T]` integers. Nothing crosses a step where the id changes. `initial`
        belongs to the first segment, and the state to the last.

    Returns:
      `y`, like `x`, and the state to pass as `initial` with the steps that follow.

    >>> y, state = jk.causal_conv1d(jnp.array([[1.0], [2.0], [3.0]]), jnp.array([[10.0], [1.0]]))
    >>> y.tolist(), state.tolist()
    ([[1.0], [12.0], [23.0]], [[3.0]])
    """
    op = "causal_conv1d"
    x = arguments.floats(op, "x", x, min_rank=2)
    weight = arguments.floats(op, "weight", weight)
    channels = x.shape[-1]
    if weight.shape[1:] != (channels,) or weight.shape[0] == 0:
        raise ValueError(f"{op}: weight must have shape (K, {channels}), K > 0, got {weight.shape}")
    arguments.one_of(op, "activation", activation, None, "silu")
    return _convolve(
        x,
        weight,
        arguments.optional_floats(op, "bias", bias, (channels,)),
        arguments.optional_floats(
            op, "initial", initial, (*x.shape[:-2], len(weight) - 1, channels)
        ),
        documents.checked_ids(op, segment_ids, x.shape[:-1]),
        silu=activation == "silu",
    )


@partial(jax.jit, static_argnames="silu", inline=True)
def _convolve(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    initial: jax.Array | None,
    ids: jax.Array | None,
    silu: bool,
) -> tuple[jax.Array, jax.Array]:
    past, steps = len(weight) - 1, x.shape[-2]
    initial = None if initial is None or past == 0 else initial.astype(x.dtype)
    reach = None if ids is None or steps == 0 else _reach(ids, past)
    inputs = {"x": x, "weight": weight, "bias": bias, "initial": initial, "reach": reach}
    (y,) = apply(_CAUSAL_CONV1D, inputs, silu=silu)

    first = max(steps - past, 0)
    if whole := unsharded_along(x, -2):
        recent = x.at[..., np.arange(first, steps), :].get(out_sharding=whole)
    else:
        recent = x[..., first:, :]
    state = recent if steps >= past else _extended(recent, initial, past)[..., steps:, :]
    if reach is not None:
        lags = jnp.arange(past, dtype=jnp.int32)[::-1, None]
        state = jnp.where(lags <= reach[..., -1:, None], state, 0)
    return y, state


def _reach(ids: jax.Array, most: int) -> jax.Array:
    """How many earlier steps, up to `most`, share each step's segment."""
    starts, reach = documents.starts(ids), jnp.full_like(ids, most)
    for lag in reversed(range(most)):
        started = jnp.pad(starts, [(0, 0)] * (ids.ndim - 1) + [(lag, 0)])[..., : ids.shape[-1]]
        reach = jnp.where(started, lag, reach)
    return reach


def _extended(x: jax.Array, initial: jax.Array | None, past: int) -> jax.Array:
    """`x` after the `past` inputs that precede it."""
    before, after = (
        [(0, 0)] * (x.ndim - 2) + [pad, (0, 0)] for pad in ((past, 0), (0, x.shape[-2]))
    )
    # Unlike a concatenation, a sum accepts operands that are sharded differently.
    return jnp.pad(x, before) if initial is None else jnp.pad(x, before) + jnp.pad(initial, after)


def _definition(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    initial: jax.Array | None = None,
    reach: jax.Array | None = None,
    *,
    silu: bool,
) -> jax.Array:
    past, dtype = len(weight) - 1, wide(x.dtype)
    extended = _extended(x, initial, past).astype(dtype)
    z = jnp.zeros((), dtype) if bias is None else bias.astype(dtype)
    for k in range(past + 1):
        shifted = extended[k : k + len(x)]
        if reach is not None:
            shifted = jnp.where(past - k <= reach[:, None], shifted, 0)
        z += shifted * weight[k].astype(dtype)
    return (jax.nn.silu(z) if silu else z).astype(x.dtype)


def _of_share(shares: Shares, silu: bool, initial: Any = None, **inputs: jax.Array) -> jax.Array:
    x, past = inputs["x"], len(inputs["weight"]) - 1
    if recent := min(past, len(x)):
        tails = jax.lax.collapse(shares.of_all(x[-recent:]), 0, 2)
        earlier = _extended(tails, initial, past)
        inputs["initial"] = jax.lax.dynamic_slice_in_dim(earlier, shares.own * recent, past)
    return apply(_CAUSAL_CONV1D, inputs, silu=silu)[0]


_MOST_TAPS = 16  # A GPU thread holds the window in registers.


def _unsupported(dtype: np.dtype, sizes: Sizes) -> str | None:
    return f"the weight has over {_MOST_TAPS} taps" if sizes["k"] > _MOST_TAPS else None


def _slow(sizes: Sizes) -> str | None:
    return "XLA fuses a single step with its neighbours" if sizes["t"] == 1 else None


_CAUSAL_CONV1D = Op(
    "causal_conv1d",
    Signature(
        "x(t, c), weight(k, c), bias(c), initial(past, c), reach(t):int32 -> y(t, c)",
        shared=["weight", "bias"],
        splittable="c t",
    ),
    _definition,
    AlongTime(_of_share),
    unsupported=_unsupported,
    slow=_slow,
)
