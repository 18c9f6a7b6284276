"""Attention that differentiates in both directions, to any order."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops.attention import blockwise, cudnn, decode, tangent
from jaxkern._primitive import (
    Arrays,
    Op,
    Signature,
    accum_dtype,
    apply,
    arguments,
    compat,
    sharding,
    with_standard_promotion,
)
from jaxkern._primitive.op import PASS_NAMES

_OP = "dot_product_attention"
_EMPTY_LOGSUMEXP = -0.7 * float(np.finfo(np.float32).max)  # What `jax.nn` gives if nothing is seen.


@with_standard_promotion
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
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """`softmax(scale * query @ key.T + bias) @ value`, as `jax.nn.dot_product_attention` has it.

    Memory is linear in the length, for every derivative. A query that sees no key gives 0, and
    has gradient 0. It changes no other result even if it holds NaN, and neither does a key that no
    query sees. `explain` says whether cuDNN, a kernel or blockwise JAX runs.

    Args:
      query: `[..., queries, heads, width]` floats.
      key: `[..., keys, key_heads, width]`, in the query's dtype. `key_heads` divides `heads`.
      value: as `key`.
      bias: numbers that broadcast to `[..., heads, queries, keys]`. `-inf` masks.
      mask: bools that broadcast to the same. True is visible.
      scale: a scalar. None is `1 / sqrt(width)`. A traced one doubles cuDNN's work.
      is_causal: whether query `i` sees only the keys up to `i`.
      query_seq_lengths: `[...]` integers. Queries from there on see nothing.
      key_value_seq_lengths: `[...]` integers. Keys from there on are not seen.
      local_window_size: `(left, right)`, or one int for both. Query `i` sees only the keys from
        `i - left` to `i + right`.
      implementation: `"xla"` runs blockwise JAX. None and `"cudnn"` run the fastest that can.
      return_residual: whether to return the logsumexp of each row of scores too.

    Returns:
      An array with the shape and dtype of `query`. With `return_residual`, that and the logsumexp
      `[..., queries, heads]`, which has the same dtype and no derivative.

    >>> x = jnp.arange(3.0).reshape(3, 1, 1)
    >>> attend = lambda v: jk.dot_product_attention(0 * x, x, v, is_causal=True)
    >>> jax.jvp(attend, (x,), (2 * x,))[1].ravel().tolist()
    [0.0, 1.0, 2.0]
    """
    arguments.one_of(_OP, "implementation", implementation, None, "xla", "cudnn")
    return_residual = arguments.flag(_OP, "return_residual", return_residual)
    given = {"query": query, "key": key, "value": value}
    arrays = [arguments.floats(_OP, name, x, min_rank=1) for name, x in given.items()]
    out_shape = arrays[0].shape
    rank = max(3, *(x.ndim for x in arrays))
    query, key, value = (lax.expand_dims(x, range(rank - x.ndim)) for x in arrays)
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
        bias = arguments.floats(_OP, "bias", bias, also=["integers", "bools"])
        inputs["bias"] = _broadcastable("bias", bias, scores_shape)
    if mask is not None:
        mask = arguments.bools(_OP, "mask", mask)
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
    static_scale, factor = arguments.scale(_OP, max(width, 1) ** -0.5 if scale is None else scale)
    if factor is not None:
        inputs["factor"] = factor.astype(accum_dtype(query.dtype))
    elif static_scale <= 0:  # The kernels take a positive scale. Neither product is rounded.
        inputs["query"] = query * (-1 if static_scale else 0)
        static_scale = -static_scale or 1.0
    options = static_scale, left, right, return_residual, implementation == "xla"
    out, logsumexp = _attend(inputs, *options)
    if rank > len(out_shape):
        out, logsumexp = jax.tree.map(
            lambda x: lax.squeeze(x, range(rank - len(out_shape))) if x.ndim else x,
            (out, logsumexp),
        )
    return (out, logsumexp) if return_residual else out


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


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5), inline=True)
def _attend(
    arrays: Arrays, scale: float, left: float, right: float, returns_logsumexp: bool, is_xla: bool
) -> tuple[jax.Array, jax.Array | None]:
    query = arrays["query"]
    key_heads = arrays["key"].shape[-2]
    inputs = {**arrays, "query": sharding.group_heads(query, -2, key_heads)}
    if "bias" in inputs and not jnp.issubdtype(inputs["bias"].dtype, jnp.floating):
        inputs["bias"] = inputs["bias"].astype(accum_dtype(query.dtype))
    core_axes = {"bias": "", "mask": ""}
    for name in sorted(core_axes.keys() & inputs.keys()):
        x = lax.expand_dims(inputs[name], range(3 - inputs[name].ndim))
        x = sharding.group_heads(x, -3, 1 if x.shape[-3] == 1 else key_heads)
        broadcast = [axis for axis in range(-4, 0) if x.shape[axis] == 1]
        inputs[name] = lax.squeeze(x, broadcast)
        varying = [blockwise.SCORE_AXES[axis] for axis in range(-4, 0) if axis not in broadcast]
        core_axes[name] = " ".join(varying)
    op = _op(core_axes["bias"], core_axes["mask"], returns_logsumexp, is_xla)
    precision = compat.matmul_precision()
    results = apply(op, inputs, scale=scale, left=left, right=right, precision=precision)
    out = lax.reshape(results[0], query.shape, out_sharding=sharding.explicit_sharding(query))
    if not returns_logsumexp:
        return out, None
    like = query.sum(-1)  # Only for its type.
    logsumexp = jnp.moveaxis(results[1], -1, -3)
    logsumexp = lax.reshape(logsumexp, like.shape, out_sharding=sharding.explicit_sharding(like))
    return out, jnp.where(logsumexp == -jnp.inf, _EMPTY_LOGSUMEXP, logsumexp).astype(query.dtype)


@functools.cache
def _op(bias_axes: str, mask_axes: str, returns_logsumexp: bool, is_xla: bool) -> Op:
    """A bias or a mask has only the axes along which it varies."""
    residuals = "out(t k g d), logsumexp(k g t):accum"
    on_gpu = {"fwd": [decode, cudnn], "jvp": [tangent], "vjp": [cudnn]}
    return Op(
        name=_OP,
        signature=Signature(
            f"query(t k g d), key(s k d), value(s k d), bias({bias_axes}), mask({mask_axes}):bool,"
            " query_length():int32, key_length():int32, factor():accum"
            f" -> {residuals if returns_logsumexp else 'out(t k g d)'}",
            residuals=residuals,
            splittable=["k", "g"],
            nondifferentiable=["logsumexp"],
        ),
        definition=functools.partial(
            blockwise.attend, bias_axes.split(), mask_axes.split(), returns_logsumexp
        ),
        implementations={
            kind: [way.IMPLEMENTATION for way in [*([] if is_xla else on_gpu[kind]), blockwise]]
            for kind in PASS_NAMES
        },
        linear_inputs=lambda options: [{"value"}],
        digest=f"{is_xla=}",
    )
