"""One step of generation: appends new tokens to a cache of keys and values, and attends to it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._ops.attention.cached_step import step
from jaxkern._primitive import arguments, with_standard_promotion

_OP = "cached_attention"
_FLOAT8 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2)
_Pair = tuple[ArrayLike, ArrayLike | None]


@with_standard_promotion
def cached_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    cache: _Pair,
    lengths: ArrayLike,
    *,
    counts: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    page_table: ArrayLike | None = None,
    cache_scales: _Pair | None = None,
    value_size: int | None = None,
    query_norm: ArrayLike | None = None,
    key_norm: ArrayLike | None = None,
    eps: float = 1e-6,
    rope: tuple[ArrayLike, ArrayLike] | None = None,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array | None]]:
    """Normalises and rotates `q` and `k`, writes `k` and `v` to the cache, and attends causally.

    A donated cache, or a loop's carry, is updated in place. A sequence that would pass the end of
    its cache, or that needs a page out of range, writes nothing and gives NaN.

    Args:
      q: `[B, T, H, D]`, the new tokens' queries.
      k: `[B, T, Hk, D]`.
      v: `[B, T, Hk, Dv]`, or None for a latent cache.
      cache: the keys and the values, each `[B, S, Hk, width]`, or with a `page_table`
        `[pages, page, Hk, width]`. They may be float8. A latent cache has None for its values.
      lengths: `[B]`, the position at which each sequence's new tokens go.
      counts: `[B]`, how many of the `T` tokens are real. The others write nothing, and give 0.
      starts: `[B]`. The keys before it are hidden, as for left padding.
      page_table: `[B, most]`, each sequence's pages. Sequences may share pages that they only read.
      cache_scales: for the keys and the values, a scalar or `[Hk]`. The cache holds what is given,
        divided by these.
      value_size: for a latent cache, how many of a key's first channels are its value.
      query_norm, key_norm: the `[D]` weights of RMS norms.
      eps: that of the norms.
      rope: the cosines and the sines, each `[B, T, R / 2]`. Channel `i` is rotated with channel
        `i + R / 2`. For a latent cache, these count from `value_size`.
      scale, local_window_size, softcap, sinks: as for `dot_product_attention`.

    Returns:
      The `[B, T, H, Dv]` result, and the cache.

    >>> x, cache = jnp.ones((1, 1, 1, 2)), (jnp.zeros((1, 4, 1, 2)),) * 2
    >>> out, cache = jk.cached_attention(0 * x, x, 6 * x, cache, jnp.array([2]))
    >>> out.round().ravel().tolist(), cache[1][0, :, 0, 0].tolist()
    ([2.0, 2.0], [0.0, 0.0, 6.0, 0.0])
    """
    q, k = arguments.floats(_OP, "q", q), arguments.floats(_OP, "k", k)
    if q.ndim != 4 or k.ndim != 4:
        raise ValueError(f"{_OP}: q and k must be [B, T, heads, D], got {q.shape} and {k.shape}")
    (batch, tokens, heads, width), key_heads = q.shape, k.shape[2]
    arguments.with_shape(_OP, "k", k, (batch, tokens, key_heads, width))
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"{_OP}: the heads of k must divide q's {heads}, got {key_heads}")
    if (v is None) == (value_size is None):
        raise ValueError(f"{_OP}: give either v, or for a latent cache value_size")
    if v is None:
        value_size = arguments.count(_OP, "value_size", value_size, minimum=1, maximum=width)
    else:
        v = arguments.floats(_OP, "v", v, min_rank=1)
        arguments.with_shape(_OP, "v", v, (*k.shape[:3], v.shape[-1]))

    def by_sequence(name: str, x: ArrayLike) -> jax.Array:
        given = arguments.broadcastable(_OP, name, arguments.indices(_OP, name, x), (batch,))
        return jnp.broadcast_to(given, (batch,))

    arrays: dict[str, Any] = {"query": q, "key": k, "value": v}
    arrays["lengths"] = by_sequence("lengths", lengths)
    arrays["counts"] = None if counts is None else by_sequence("counts", counts)
    arrays["starts"] = None if starts is None else by_sequence("starts", starts)
    for name, x, size in (
        ("query_norm", query_norm, width),
        ("key_norm", key_norm, width),
        ("sinks", sinks, heads),
    ):
        arrays[name] = arguments.optional_floats(_OP, name, x, (size,))
    if rope is not None:
        arrays["cos"], arrays["sin"] = _checked_rope(rope, q, width - (value_size or 0))
    scale = max(width, 1) ** -0.5 if scale is None else scale
    static_scale, arrays["factor"] = arguments.scale(_OP, scale)
    options = {
        "eps": arguments.number(_OP, "eps", eps),
        "scale": static_scale,
        "softcap": None
        if softcap is None
        else arguments.number(_OP, "softcap", softcap, allow_zero=False),
        "window": _checked_window(local_window_size),
        "value_size": value_size,
    }
    arrays |= _checked_cache(cache, page_table, cache_scales, k, v)
    present = {name: x for name, x in arrays.items() if x is not None}
    out, keys, *values = step(present, tuple(options.items()))
    return out, (keys, values[0] if values else None)


def _pair(name: str, value: object) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{_OP}: {name} must be a pair, got {type(value).__name__}")
    return value[0], value[1]


def _checked_window(size: int | tuple[int, int] | None) -> int | None:
    """How many keys before its own a query sees."""
    left = _pair("local_window_size", size)[0] if isinstance(size, tuple | list) else size
    limit = arguments.INT32_MAX
    return None if left is None else arguments.count(_OP, "local_window_size", left, maximum=limit)


def _checked_rope(rope: object, q: jax.Array, channels: int) -> list[jax.Array]:
    tables = [arguments.floats(_OP, "rope", x, min_rank=1) for x in _pair("rope", rope)]
    half = tables[0].shape[-1]
    if 2 * half > channels:
        raise ValueError(f"{_OP}: rope may rotate up to {channels} channels, got {2 * half}")
    shape = *q.shape[:2], half
    return [jnp.broadcast_to(arguments.broadcastable(_OP, "rope", x, shape), shape) for x in tables]


def _checked_cache(
    cache: object, page_table: Any, scales: object, k: jax.Array, v: jax.Array | None
) -> dict[str, Any]:
    keys, values = _pair("cache", cache)
    if (values is None) != (v is None):
        raise ValueError(f"{_OP}: v and the cache's values must both be None, or both be arrays")
    keys, batch = arguments.array(_OP, "the cache's keys", keys), len(k)
    if keys.ndim != 4 or 0 in keys.shape[1:2]:
        raise ValueError(f"{_OP}: the cache must have four axes and a slot, got {keys.shape}")
    if page_table is not None:
        page_table = arguments.indices(_OP, "page_table", page_table)
        if (
            page_table.ndim != 2
            or len(page_table) != batch
            or 0 in (page_table.shape[1], len(keys))
        ):
            raise ValueError(
                f"{_OP}: page_table must have shape ({batch}, most) and the cache a page, got "
                f"{page_table.shape} and {keys.shape}"
            )
    slots = batch if page_table is None else len(keys), keys.shape[1]

    def checked(name: str, stored: Any, new: jax.Array, scale: Any) -> tuple[jax.Array, Any]:
        stored = arguments.array(_OP, name, stored)
        stored = stored if stored.dtype in _FLOAT8 else arguments.floats(_OP, name, stored)
        if scale is not None:
            scale = arguments.floats(_OP, "cache_scales", scale, also=["integers"])
            arguments.broadcastable(_OP, "cache_scales", scale, k.shape[2:3])
            scale = scale.reshape(()) if scale.size == 1 else scale
        return arguments.with_shape(_OP, name, stored, (*slots, *new.shape[2:])), scale

    key_scale, value_scale = (None, None) if scales is None else _pair("cache_scales", scales)
    keys, key_scale = checked("the cache's keys", keys, k, key_scale)
    arrays = {"keys": keys, "key_scale": key_scale, "page_table": page_table}
    if v is not None:
        arrays["values"], arrays["value_scale"] = checked(
            "the cache's values", values, v, value_scale
        )
    return arrays
