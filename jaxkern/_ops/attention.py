"""Attention that differentiates in both directions, to any order."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxkern._ops import attention_blocks
from jaxkern._ops.attention_paths import Paths
from jaxkern._primitive import Op, Signature, apply, arguments, wide
from jaxkern._primitive.sharding import shards_along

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

    inputs, scores = {"query": query, "key": key, "value": value}, (*batch, heads, queries, keys)
    if bias is not None:
        bias = arguments.floats(_OP, "bias", bias, also=["integers"])
        inputs["bias"] = arguments.broadcastable(_OP, "bias", _unbatched(bias, scores), scores)
    if mask is not None:
        if (mask := arguments.array(_OP, "mask", mask)).dtype != bool:
            raise TypeError(f"{_OP}: mask must be bools, got {mask.dtype}")
        inputs["mask"] = arguments.broadcastable(_OP, "mask", _unbatched(mask, scores), scores)
    for slot, name, given in (
        ("query_length", "query_seq_lengths", query_seq_lengths),
        ("key_length", "key_value_seq_lengths", key_value_seq_lengths),
    ):
        if given is not None:
            lengths = _unbatched(arguments.indices(_OP, name, given), batch)
            inputs[slot] = arguments.broadcastable(_OP, name, lengths, tuple(batch))

    left, right = _window(local_window_size)
    right = min(right, 0) if arguments.flag(_OP, "is_causal", is_causal) else right
    if scale is None:
        scale = max(width, 1) ** -0.5
    if not (isinstance(scale, numbers.Real) and 0 < float(scale) < math.inf):
        factor = arguments.floats(_OP, "scale", scale, also=["integers"])
        factor = arguments.with_shape(_OP, "scale", factor, ()).astype(wide(query.dtype))
        inputs["query"], scale = (query * factor).astype(query.dtype), 1.0
    return _attend(inputs, float(scale), left, right)  # type: ignore[arg-type]


def _unbatched(x: jax.Array, shape: Any) -> jax.Array:
    """`jax.nn` gives operands with no batch axis one of size 1, so it accepts that beside them."""
    return x[0] if x.ndim == len(shape) + 1 and x.shape[0] == 1 else x


def _window(size: Any) -> tuple[float, float]:
    if size is None:
        return math.inf, math.inf
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) for side in sides):
        raise TypeError(f"{_OP}: local_window_size must be an int or two, got {size!r}")
    return int(sides[0]), int(sides[1])


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _attend(given: dict[str, jax.Array], scale: float, left: float, right: float) -> jax.Array:
    query, key_heads = given["query"], given["key"].shape[-2]
    inputs, cores = {**given, "query": _grouped(query, -2, key_heads)}, {}
    if "bias" in given and not jnp.issubdtype(given["bias"].dtype, jnp.floating):
        inputs["bias"] = given["bias"].astype(wide(query.dtype))
    for name in sorted({"bias", "mask"} & given.keys()):
        x = lax.expand_dims(inputs[name], range(3 - inputs[name].ndim))
        x = _grouped(x, -3, 1 if x.shape[-3] == 1 else key_heads)
        repeated = [axis for axis in range(-4, 0) if x.shape[axis] == 1]
        inputs[name] = lax.squeeze(x, repeated)
        cores[name] = " ".join("kgts"[axis] for axis in range(-4, 0) if axis not in repeated)
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    op = _op(cores.get("bias", ""), cores.get("mask", ""))
    (out,) = apply(
        op, inputs, scale=scale, left=left, right=right, precision=precision or "default"
    )
    placed = jax.typeof(query).sharding
    return lax.reshape(out, query.shape, out_sharding=placed if placed.mesh.explicit_axes else None)


def _grouped(x: jax.Array, axis: int, key_heads: int) -> jax.Array:
    """Splits the heads into key heads and the queries of each. Either may take their sharding."""
    shape = *x.shape[:axis], key_heads, x.shape[axis] // key_heads, *x.shape[axis + 1 :]
    placed, shards = jax.typeof(x).sharding, shards_along(x, axis)
    if not placed.mesh.explicit_axes:
        return x.reshape(shape)
    spec = list(placed.spec)
    first, second = key_heads % shards == 0, shape[axis] % shards == 0
    spec[axis : axis + 1] = (
        spec[axis] if first else None,
        spec[axis] if second and not first else None,
    )
    return lax.reshape(x, shape, out_sharding=NamedSharding(placed.mesh, PartitionSpec(*spec)))


@functools.cache
def _op(bias_axes: str, mask_axes: str) -> Op:
    """A bias or a mask has only the axes that it varies along."""
    return Op(
        _OP,
        Signature(
            f"query(t k g d), key(s k d), value(s k d), bias({bias_axes}), mask({mask_axes}):bool,"
            " query_length():int32, key_length():int32 -> out(t k g d)",
            saved="out(t k g d), logsumexp(k g t):wide",
            splittable="k g",
        ),
        functools.partial(attention_blocks.attend, bias_axes.split(), mask_axes.split()),
        Paths(),
    )
