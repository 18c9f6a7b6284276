"""One step of generation: appends new tokens to a cache of keys and values, and attends to it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._ops.attention import caches, paged
from jaxkern._ops.attention.caches import Cache
from jaxkern._ops.norm.norm import rms_norm
from jaxkern._primitive import accum_dtype, arguments, named, sharding, with_standard_promotion

_OP = "cached_attention"
_FLOAT8 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2)
_Pair = tuple[ArrayLike, ArrayLike | None]


@dataclasses.dataclass(frozen=True)
class _Options:
    eps: float
    value_size: int | None
    window: int | None
    softcap: float | None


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

    arrays: dict[str, Any] = {"q": q, "k": k, "v": v, "lengths": by_sequence("lengths", lengths)}
    arrays["counts"] = by_sequence("counts", tokens if counts is None else counts)
    arrays["starts"] = None if starts is None else by_sequence("starts", starts)
    for name, x, size in (
        ("query_norm", query_norm, width),
        ("key_norm", key_norm, width),
        ("sinks", sinks, heads),
    ):
        arrays[name] = arguments.optional_floats(_OP, name, x, (size,))
    arrays["rope"] = None if rope is None else _checked_rope(rope, q, width - (value_size or 0))
    static_scale, factor = arguments.scale(_OP, max(width, 1) ** -0.5 if scale is None else scale)
    options = _Options(
        arguments.number(_OP, "eps", eps),
        value_size,
        _checked_window(local_window_size),
        None if softcap is None else arguments.number(_OP, "softcap", softcap, allow_zero=False),
    )
    stored = _checked_cache(cache, page_table, cache_scales, k, v)
    return _step(arrays | {"factor": factor}, stored, static_scale, options)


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
) -> Cache:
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
        return arguments.with_shape(_OP, name, stored, (*slots, *new.shape[2:])), scale

    key_scale, value_scale = (None, None) if scales is None else _pair("cache_scales", scales)
    keys, key_scale = checked("the cache's keys", keys, k, key_scale)
    if v is None:
        return Cache(keys, None, page_table, key_scale, None)
    values, value_scale = checked("the cache's values", values, v, value_scale)
    return Cache(keys, values, page_table, key_scale, value_scale)


def _rotated(x: jax.Array, cos: jax.Array, sin: jax.Array, first: int) -> jax.Array:
    half, wide = cos.shape[-1], x.astype(accum_dtype(x.dtype))
    before, a, b, after = jnp.split(wide, [first, first + half, first + 2 * half], -1)
    cos, sin = cos[:, :, None], sin[:, :, None]
    return jnp.concatenate([before, a * cos - b * sin, b * cos + a * sin, after], -1).astype(
        x.dtype
    )


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _step(
    arrays: dict[str, Any], cache: Cache, scale: float, options: _Options
) -> tuple[jax.Array, tuple[jax.Array, jax.Array | None]]:
    def prepared(x: jax.Array, norm: jax.Array | None, rope: Any) -> jax.Array:
        x = x if norm is None else rms_norm(x, norm, eps=options.eps)
        return x if rope is None else _rotated(x, rope[0], rope[1], options.value_size or 0)

    def step(given: dict[str, Any], cache: Cache) -> tuple[jax.Array, Any]:
        q = prepared(given["q"], given["query_norm"], given["rope"])
        k = prepared(given["k"], given["key_norm"], given["rope"])
        spans = caches.Spans.of(
            cache,
            given["lengths"],
            given["counts"].clip(0, q.shape[1]),
            given["starts"],
            options.window,
        )
        cache = cache.with_tokens(k, given["v"], spans)
        rules = caches.Rules(
            scale,
            given["factor"],
            options.softcap,
            options.window,
            given["sinks"],
            options.value_size,
        )
        out = (paged.attend if paged.suits(q, cache, rules) else caches.attend)(
            q, cache, spans, rules
        )
        is_real = jnp.arange(q.shape[1], dtype=jnp.int32) < spans.counts[:, None]
        out = jnp.where((is_real & spans.failed[:, None])[..., None, None], jnp.nan, out)
        return out, (cache.keys, cache.values)

    like = arrays["q"], (cache.keys, cache.values)
    out, stored = sharding.auto_sharded_like(step, like)(arrays, cache)
    return named(_OP, out), stored
