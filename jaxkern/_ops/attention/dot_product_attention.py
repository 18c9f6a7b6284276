"""Attention that differentiates in both directions, to any order."""

import functools
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxkern._ops.attention import blockwise, cudnn, tangent
from jaxkern._primitive import (
    Arrays,
    Op,
    Signature,
    accum_dtype,
    apply,
    arguments,
    compat,
    sharding,
)

_OP = "dot_product_attention"


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
) -> jax.Array:
    """`softmax(scale * query @ key.T + bias) @ value`, as `jax.nn.dot_product_attention` has it.

    Memory is linear in the length, for every derivative. A query that sees no key gives 0, and
    has gradient 0. `explain` says whether cuDNN, the tangent kernel or blockwise JAX runs.

    Args:
      query: `[..., queries, heads, width]` floats.
      key: `[..., keys, key_heads, width]`, in the query's dtype. `key_heads` divides `heads`.
      value: as `key`.
      bias: floats that broadcast to `[..., heads, queries, keys]`. `-inf` masks.
      mask: bools that broadcast to the same. True is visible.
      scale: a scalar. None is `1 / sqrt(width)`.
      is_causal: whether query `i` sees only the keys up to `i`.
      query_seq_lengths: `[...]` integers. Queries from there on see nothing.
      key_value_seq_lengths: `[...]` integers. Keys from there on are not seen.
      local_window_size: `(left, right)`, or one int for both. Query `i` sees only the keys from
        `i - left` to `i + right`.

    Returns:
      An array with the shape and dtype of `query`.

    >>> x = jnp.arange(3.0).reshape(3, 1, 1)
    >>> attend = lambda v: jk.dot_product_attention(0 * x, x, v, is_causal=True)
    >>> jax.jvp(attend, (x,), (2 * x,))[1].ravel().tolist()
    [0.0, 1.0, 2.0]
    """
    query, key, value = (
        arguments.floats(_OP, name, x, min_rank=3)
        for name, x in (("query", query), ("key", key), ("value", value))
    )
    *batch, queries, heads, width = query.shape
    keys, key_heads = key.shape[-3:-1]
    arguments.with_shape(_OP, "key", key, (*batch, keys, key_heads, width))
    arguments.with_shape(_OP, "value", value, key.shape)
    if not query.dtype == key.dtype == value.dtype:
        dtypes = f"{query.dtype}, {key.dtype} and {value.dtype}"
        raise TypeError(f"{_OP}: query, key and value must have one dtype, got {dtypes}")
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"{_OP}: the key's heads must divide the query's {heads}, got {key_heads}")

    inputs = {"query": query, "key": key, "value": value}
    scores_shape = (*batch, heads, queries, keys)
    if bias is not None:
        bias = arguments.floats(_OP, "bias", bias, also=["integers"])
        inputs["bias"] = _broadcastable("bias", bias, scores_shape)
    if mask is not None:
        mask = arguments.array(_OP, "mask", mask)
        if mask.dtype != bool:
            raise TypeError(f"{_OP}: mask must be bools, got {mask.dtype}")
        inputs["mask"] = _broadcastable("mask", mask, scores_shape)
    for slot, name, lengths in (
        ("query_length", "query_seq_lengths", query_seq_lengths),
        ("key_length", "key_value_seq_lengths", key_value_seq_lengths),
    ):
        if lengths is not None:
            inputs[slot] = _broadcastable(name, arguments.indices(_OP, name, lengths), (*batch,))

    left, right = _window(local_window_size)
    if arguments.flag(_OP, "is_causal", is_causal):
        right = min(right, 0)
    if scale is None:
        static_scale = max(width, 1) ** -0.5
    elif isinstance(scale, numbers.Real) and 0 < float(scale) < math.inf:
        static_scale = float(scale)
    else:
        factor = arguments.floats(_OP, "scale", scale, also=["integers"])
        factor = arguments.with_shape(_OP, "scale", factor, ()).astype(accum_dtype(query.dtype))
        inputs["query"] = (query * factor).astype(query.dtype)
        static_scale = 1.0
    return _attend(inputs, static_scale, left, right)


def _broadcastable(name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    # `jax.nn` adds a batch axis to unbatched queries, so it accepts one of size 1 here.
    if x.ndim == len(shape) + 1 and x.shape[0] == 1:
        x = x[0]
    return arguments.broadcastable(_OP, name, x, shape)


def _window(size: int | tuple[int, int] | None) -> tuple[float, float]:
    if size is None:
        return math.inf, math.inf
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) for side in sides):
        raise TypeError(f"{_OP}: local_window_size must be an int or two, got {size!r}")
    return int(sides[0]), int(sides[1])


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _attend(arrays: Arrays, scale: float, left: float, right: float) -> jax.Array:
    query = arrays["query"]
    key_heads = arrays["key"].shape[-2]
    inputs = {**arrays, "query": _group_heads(query, -2, key_heads)}
    if "bias" in inputs and not jnp.issubdtype(inputs["bias"].dtype, jnp.floating):
        inputs["bias"] = inputs["bias"].astype(accum_dtype(query.dtype))
    core_axes = {"bias": "", "mask": ""}
    for name in sorted(core_axes.keys() & inputs.keys()):
        x = lax.expand_dims(inputs[name], range(3 - inputs[name].ndim))
        x = _group_heads(x, -3, 1 if x.shape[-3] == 1 else key_heads)
        broadcast = [axis for axis in range(-4, 0) if x.shape[axis] == 1]
        inputs[name] = lax.squeeze(x, broadcast)
        varying = [blockwise.SCORE_AXES[axis] for axis in range(-4, 0) if axis not in broadcast]
        core_axes[name] = " ".join(varying)
    op = _op(core_axes["bias"], core_axes["mask"])
    precision = compat.matmul_precision()
    (out,) = apply(op, inputs, scale=scale, left=left, right=right, precision=precision)
    return lax.reshape(out, query.shape, out_sharding=sharding.explicit_sharding(query))


def _group_heads(x: jax.Array, axis: int, key_heads: int) -> jax.Array:
    """Splits an axis of heads into key heads and the query heads of each.

    Whichever of the two the shards divide takes over the sharding.
    """
    group_size = x.shape[axis] // key_heads
    shape = *x.shape[:axis], key_heads, group_size, *x.shape[axis + 1 :]
    current = sharding.explicit_sharding(x)
    if current is None:
        return x.reshape(shape)
    spec = list(current.spec)
    shards = sharding.num_shards(x, axis)
    if key_heads % shards == 0:
        spec[axis : axis + 1] = spec[axis], None
    else:
        spec[axis : axis + 1] = None, spec[axis] if group_size % shards == 0 else None
    return lax.reshape(x, shape, out_sharding=NamedSharding(current.mesh, PartitionSpec(*spec)))


@functools.cache
def _op(bias_axes: str, mask_axes: str) -> Op:
    """A bias or a mask has only the axes along which it varies."""
    return Op(
        name=_OP,
        signature=Signature(
            f"query(t k g d), key(s k d), value(s k d), bias({bias_axes}), mask({mask_axes}):bool,"
            " query_length():int32, key_length():int32 -> out(t k g d)",
            residuals="out(t k g d), logsumexp(k g t):accum",
            splittable=["k", "g"],
        ),
        definition=functools.partial(blockwise.attend, bias_axes.split(), mask_axes.split()),
        implementations={
            "fwd": [cudnn.IMPLEMENTATION, blockwise.IMPLEMENTATION],
            "jvp": [tangent.IMPLEMENTATION, blockwise.IMPLEMENTATION],
            "vjp": [cudnn.IMPLEMENTATION, blockwise.IMPLEMENTATION],
        },
    )
