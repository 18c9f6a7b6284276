"""The short depthwise causal convolution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern import _native
from jaxkern._ops.scan import packing
from jaxkern._ops.scan.sequence_parallel import TimeShards
from jaxkern._primitive import (
    Op,
    Problem,
    Rejection,
    ShardedAxis,
    Signature,
    Sizes,
    accum_dtype,
    apply,
    arguments,
    every_pass,
    handler,
    sharding,
    slower,
    unsupported,
    with_standard_promotion,
)


@with_standard_promotion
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
    state_shape = (*x.shape[:-2], len(weight) - 1, channels)
    return _convolve(
        x,
        weight,
        arguments.optional_floats(op, "bias", bias, (channels,)),
        arguments.optional_floats(op, "initial", initial, state_shape),
        packing.checked_ids(op, segment_ids, x.shape[:-1]),
        silu=activation == "silu",
    )


@functools.partial(jax.jit, static_argnames="silu", inline=True)
def _convolve(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    initial: jax.Array | None,
    ids: jax.Array | None,
    silu: bool,
) -> tuple[jax.Array, jax.Array]:
    history, steps = len(weight) - 1, x.shape[-2]
    initial = None if initial is None or history == 0 else initial.astype(x.dtype)
    max_lag = None if ids is None or steps == 0 else _max_lag(ids, history)
    inputs = {"x": x, "weight": weight, "bias": bias, "initial": initial, "max_lag": max_lag}
    (y,) = apply(_CAUSAL_CONV1D, inputs, silu=silu)

    first = max(steps - history, 0)
    if replicated := sharding.replicated_along(x, -2):
        state = x.at[..., np.arange(first, steps), :].get(out_sharding=replicated)
    else:
        state = x[..., first:, :]
    if steps < history:
        state = _with_history(state, initial, history)[..., steps:, :]
    if max_lag is not None:
        lags = jnp.arange(history, dtype=jnp.int32)[::-1, None]
        state = jnp.where(lags <= max_lag[..., -1:, None], state, 0)
    return y, state


def _max_lag(ids: jax.Array, history: int) -> jax.Array:
    """For each step, how many of the `history` steps before it are in the same segment."""
    starts = packing.segment_starts(ids)
    max_lag = jnp.full_like(ids, history)
    for lag in reversed(range(history)):
        widths = [(0, 0)] * (ids.ndim - 1) + [(lag, 0)]
        started_at_lag = jnp.pad(starts, widths)[..., : ids.shape[-1]]
        max_lag = jnp.where(started_at_lag, lag, max_lag)
    return max_lag


def _with_history(x: jax.Array, initial: jax.Array | None, history: int) -> jax.Array:
    """`initial`, or `history` steps of zeros, followed by `x`."""

    def pad_time(array: jax.Array, before: int, after: int) -> jax.Array:
        return jnp.pad(array, [(0, 0)] * (x.ndim - 2) + [(before, after), (0, 0)])

    padded = pad_time(x, history, 0)
    # Unlike a concatenation, a sum accepts operands that are sharded differently.
    return padded if initial is None else padded + pad_time(initial, 0, x.shape[-2])


def _definition(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    initial: jax.Array | None = None,
    max_lag: jax.Array | None = None,
    *,
    silu: bool,
) -> jax.Array:
    history = len(weight) - 1
    dtype = accum_dtype(x.dtype)
    extended = _with_history(x, initial, history).astype(dtype)
    z = jnp.zeros((), dtype) if bias is None else bias.astype(dtype)
    for k in range(history + 1):
        shifted = extended[k : k + len(x)]
        if max_lag is not None:
            shifted = jnp.where(history - k <= max_lag[:, None], shifted, 0)
        z += shifted * weight[k].astype(dtype)
    return (jax.nn.silu(z) if silu else z).astype(x.dtype)


def _time_shard(
    time: ShardedAxis, *, silu: bool, initial: jax.Array | None = None, **inputs: jax.Array
) -> jax.Array:
    """Each shard takes its history from the last steps of the shards before it."""
    shards = TimeShards(time)
    x = inputs["x"]
    history = len(inputs["weight"]) - 1
    if halo := min(history, len(x)):
        tails = lax.collapse(shards.all_gather(x[-halo:]), 0, 2)
        earlier = _with_history(tails, initial, history)
        inputs["initial"] = lax.dynamic_slice_in_dim(earlier, shards.index * halo, history)
    return apply(_CAUSAL_CONV1D, inputs, silu=silu)[0]


_MAX_TAPS = _native.CONSTANTS["conv_max_taps"]
_MIN_GPU_ELEMENTS = 2**20


def _limits(dtype: np.dtype, sizes: Sizes) -> Rejection | None:
    if sizes["k"] > _MAX_TAPS:
        return unsupported(f"the weight has over {_MAX_TAPS} taps")
    if sizes["t"] == 1:
        return slower("XLA fuses a single step with its neighbours")
    return None


def _check_speed(problem: Problem) -> Rejection | None:
    is_value = problem.platform == "cuda" and problem.call.kind == "fwd"
    if is_value and problem.elements < _MIN_GPU_ELEMENTS:
        return slower(f"XLA is faster under {_MIN_GPU_ELEMENTS} elements")
    return None


_CAUSAL_CONV1D = Op(
    name="causal_conv1d",
    signature=Signature(
        "x(t, c), weight(k, c), bias(c), initial(history, c), max_lag(t):int32 -> y(t, c)",
        parameters=["weight", "bias"],
        splittable=["c", "t"],
    ),
    definition=_definition,
    implementations=every_pass(handler(check=_check_speed)),
    limits=_limits,
    shard_definitions={"t": _time_shard},
    linear_inputs=lambda options: (
        [] if options["silu"] else [{"x", "initial", "bias"}, {"weight", "bias"}]
    ),
)
