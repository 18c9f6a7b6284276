"""The public functions, and the declaration that they have in common."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops.norm.common import normalized
from jaxkern._ops.scan import packing
from jaxkern._ops.scan.linear_attention import chunked, definition, recurrent, step
from jaxkern._ops.scan.sequence_parallel import TimeShards
from jaxkern._primitive import (
    Arrays,
    Op,
    Rejection,
    ShardedAxis,
    Signature,
    Sizes,
    accum_dtype,
    apply,
    arguments,
    compat,
    sharding,
    slower,
    unsupported,
    with_standard_promotion,
)
from jaxkern._primitive.shortcut import with_derivatives_of


@with_standard_promotion
def linear_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`S = exp(log_decay[t]) * S + outer(k[t], v[t])` and `out[t] = scale * q[t] @ S`, by head.

    Mamba-2 is `linear_attention(C, B, dt[..., None] * x, dt * A, scale=1)`. The state `S` is
    float32 or wider, and no pass stores it for every step. float32 follows JAX's matmul precision.

    Args:
      q: `[..., T, Hk, K]` floats.
      k: as `q`.
      v: `[..., T, H, V]`. `Hk` divides `H`, and head `h` reads key head `h // (H // Hk)`.
      log_decay: `[..., T, H]`, or `[..., T, H, K]` for a decay on each key channel. None is no
        decay, and `-inf` forgets the state.
      scale: a scalar. None is `1 / sqrt(K)`.
      initial: `[..., H, K, V]`, the state before the first step, or None for zeros.
      segment_ids: `[..., T]` integers. Nothing crosses a step where the id changes. `initial`
        belongs to the first segment, and the state to the last.

    Returns:
      `out`, like `v`, and the last state `[..., H, K, V]`. Both are differentiable.

    >>> ones = jnp.ones((3, 1, 1))
    >>> out, state = jk.linear_attention(ones, ones, 4 * ones, jnp.log(jnp.full((3, 1), 0.5)))
    >>> out.round().ravel().tolist(), state.round().tolist()
    ([4.0, 6.0, 7.0], [[[7.0]]])
    """
    arrays = _checked("linear_attention", q, k, v, log_decay, initial, segment_ids)
    return _scaled("linear_attention", arrays, scale, normalize_qk=False)


@with_standard_promotion
def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike | None,
    beta: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    normalize_qk: bool = False,
    initial: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`linear_attention`, with each step replacing what the state holds for its key.

    With `P = exp(log_decay[t]) * S`, a step is `S = P + beta[t] * outer(k[t], v[t] - k[t] @ P)`.
    It is stable if `beta * |k|^2` is between 0 and 2. The other arguments and the results are those
    of `linear_attention`.

    Args:
      beta: `[..., T, H]`, how strongly each step writes.
      normalize_qk: whether to multiply `q` and `k` by `rsqrt(sum of squares + 1e-6)` first.

    >>> ones, values = jnp.ones((3, 1, 1)), jnp.array([5.0, 7.0, 2.0]).reshape(3, 1, 1)
    >>> out, state = jk.gated_delta_rule(ones, ones, values, None, jnp.ones((3, 1)))
    >>> out.round().ravel().tolist()
    [5.0, 7.0, 2.0]
    """
    op = "gated_delta_rule"
    arrays = _checked(op, q, k, v, log_decay, initial, segment_ids)
    beta = arguments.with_shape(
        op, "beta", arguments.floats(op, "beta", beta), arrays["value"].shape[:-1]
    )
    normalize_qk = arguments.flag(op, "normalize_qk", normalize_qk)
    return _scaled(op, {**arrays, "beta": beta}, scale, normalize_qk)


def _checked(
    op: str, q: object, k: object, v: object, log_decay: object, initial: object, ids: object
) -> Arrays:
    query = arguments.floats(op, "q", q, min_rank=3)
    key = arguments.with_shape(op, "k", arguments.floats(op, "k", k), query.shape)
    value = arguments.floats(op, "v", v, min_rank=3)
    *leading, key_heads, width = query.shape
    heads, value_width = value.shape[-2:]
    arguments.with_shape(op, "v", value, (*leading, heads, value_width))
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"{op}: the heads of q and k must divide v's {heads}, got {key_heads}")
    decay = None if log_decay is None else arguments.floats(op, "log_decay", log_decay)
    shapes = (*leading, heads), (*leading, heads, width)
    if decay is not None and decay.shape not in shapes:
        raise ValueError(
            f"{op}: log_decay must have shape {shapes[0]} or {shapes[1]}, got {decay.shape}"
        )
    state_shape = *leading[:-1], heads, width, value_width
    arrays = {
        "query": query,
        "key": key,
        "value": value,
        "log_decay": decay,
        "initial": arguments.optional_floats(op, "initial", initial, state_shape),
        "segment_ids": packing.checked_ids(op, ids, (*leading,)),
    }
    return {name: x for name, x in arrays.items() if x is not None}


def _scaled(op: str, arrays: Arrays, scale: Any, normalize_qk: bool) -> tuple[jax.Array, jax.Array]:
    """The kernels take a finite constant. Any other scale multiplies the output."""
    if scale is None:
        width = arrays["query"].shape[-1]
        scale = max(width, 1) ** -0.5 if isinstance(width, int) else lax.rsqrt(jnp.float32(width))
    static_scale, factor = arguments.scale(op, scale)
    out, state = _run(
        op, arrays, static_scale, normalize_qk, arguments.allows_tf32(compat.matmul_precision())
    )
    if factor is None:
        return out, state
    return (out.astype(state.dtype) * factor.astype(state.dtype)).astype(out.dtype), state


@functools.partial(jax.jit, static_argnums=(0, 2, 3, 4), inline=True)
def _run(
    op: str, arrays: Arrays, scale: float, normalize_qk: bool, allows_tf32: bool
) -> tuple[jax.Array, jax.Array]:
    general = functools.partial(_apply, op, scale, normalize_qk, allows_tf32, False)
    if not step.suits(arrays):
        return general(arrays)
    fast = functools.partial(_apply, op, scale, normalize_qk, allows_tf32, True)
    return with_derivatives_of(general, fast, arrays)


def _apply(
    op: str, scale: float, normalize_qk: bool, allows_tf32: bool, is_step: bool, arrays: Arrays
) -> tuple[jax.Array, jax.Array]:
    query, key, value = arrays["query"], arrays["key"], arrays["value"]
    # If the dtypes differ, all are widened so that none loses precision.
    dtype = value.dtype if query.dtype == key.dtype == value.dtype else accum_dtype(value.dtype)
    wide = accum_dtype(dtype)
    if normalize_qk and not is_step:
        query, key = (normalized(x, 1e-6, jnp.sum).astype(wide) for x in (query, key))

    log_decay = arrays.get("log_decay", jnp.zeros_like(value.sum(-1))).astype(wide)
    has_channel_decay = log_decay.ndim == value.ndim
    if "segment_ids" in arrays:
        starts = packing.segment_starts(arrays["segment_ids"])
        starts = lax.expand_dims(starts, range(starts.ndim, log_decay.ndim))
        log_decay = jnp.where(starts, definition.reset_marker(wide), log_decay)

    def grouped(x: jax.Array | None, axis: int, dtype: np.dtype) -> jax.Array | None:
        return None if x is None else sharding.group_heads(x.astype(dtype), axis, key.shape[-2])

    heads_axis = value.ndim - 2
    inputs = {
        "query": query.astype(dtype),
        "key": key.astype(dtype),
        "value": grouped(value, heads_axis, dtype),
        "log_decay": grouped(log_decay, heads_axis, wide),
        "beta": grouped(arrays.get("beta"), heads_axis, wide),
        "initial": grouped(arrays.get("initial"), heads_axis - 1, wide),
    }
    if is_step:
        out, state = apply(step.op(op), inputs, scale=scale, normalizes=normalize_qk)
    else:
        out, state = apply(_op(op, has_channel_decay), inputs, scale=scale, allows_tf32=allows_tf32)
    return (
        sharding.ungroup_heads(out, heads_axis).astype(value.dtype),
        sharding.ungroup_heads(state, heads_axis - 1),
    )


def _time_shard(
    time: ShardedAxis,
    initial: jax.Array | None = None,
    *,
    scale: float,
    allows_tf32: bool,
    **inputs: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Finds what the shard does to a state, exchanges that, and then runs from the right state."""
    log_decay = inputs["log_decay"]
    op = _op("gated_delta_rule" if "beta" in inputs else "linear_attention", log_decay.ndim == 4)
    run = functools.partial(apply, op, scale=scale, allows_tf32=allows_tf32)
    shards = TimeShards(time)
    _, increment = run(inputs)
    by_channel = log_decay if log_decay.ndim == 4 else log_decay[..., None]
    has_reset = (by_channel <= definition.reset_marker(by_channel.dtype)).all(-1).any(0)
    multiply: Callable[[jax.Array, jax.Array], jax.Array]
    if "beta" in inputs:
        # With no values, the identity becomes the matrix that multiplies the state.
        *heads, width, _ = increment.shape
        identity = jnp.broadcast_to(jnp.eye(width, dtype=increment.dtype), (*heads, width, width))
        no_values = jnp.zeros_like(inputs["value"], shape=(len(log_decay), *heads, width))
        _, transition = run({**inputs, "value": no_values, "initial": identity})
        multiply = functools.partial(jnp.matmul, precision="highest")
    else:
        total = jnp.where(
            has_reset[..., None], definition.reset_marker(by_channel.dtype), by_channel.sum(0)
        )
        transition, multiply = jnp.exp(total)[..., None], jnp.multiply
    resets = shards.all_gather(has_reset.astype(jnp.int32))[..., None, None] != 0
    incoming = shards.incoming_state(initial, transition, increment, resets, multiply)
    out, state = run({**inputs, "initial": incoming})
    # The state has no time axis, so the factory sums it over the shards.
    return out, jnp.where(shards.index == shards.count - 1, state, 0)


def _limits(dtype: np.dtype, sizes: Sizes) -> Rejection | None:
    if dtype == np.float64:
        return unsupported("there is no kernel for float64")
    return slower("XLA fuses a single step with its neighbours") if sizes["t"] == 1 else None


@functools.cache
def _op(name: str, has_channel_decay: bool) -> Op:
    """Each of the `k` key heads has `g` heads. No pass saves anything for another."""
    linear_inputs = [{"value", "initial"}, {"query"}]
    return Op(
        name=name,
        signature=Signature(
            f"query(t k d), key(t k d), value(t k g v), log_decay(t k g {'d' * has_channel_decay})"
            ":accum, beta(t k g):accum, initial(k g d v):accum"
            " -> out(t k g v), state(k g d v):accum",
            splittable=["k", "g", "t"],
        ),
        definition=definition.chunked,
        implementations={
            "fwd": [chunked.VALUE, recurrent.VALUE, definition.IMPLEMENTATION],
            "jvp": [chunked.TANGENT, recurrent.TANGENT, definition.IMPLEMENTATION],
            "vjp": [chunked.GRADIENT, recurrent.GRADIENT, definition.IMPLEMENTATION],
        },
        limits=_limits,
        shard_definitions={"t": _time_shard},
        linear_inputs=lambda options: (
            linear_inputs + [{"key", "initial"}] * (name == "linear_attention")
        ),
        has_templates=True,
    )
