"""Finds labels on one device: by a kernel, or by XLA's products on a block of points at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._primitive import wide
from jaxkern._primitive.handlers import call_target

_TARGET = "jaxkern_nearest_centroid_fwd"
# ffi/nearest_centroid/problem.h has the same four.
_NARROW, _RUN, _TILE, _CHUNK_BYTES = 8, 8, 128, 128
_TENSOR_CORE_PRECISIONS = ("default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32")
_BLOCK_SCORES = {"cpu": 2**19, "cuda": 2**25}  # What a cache holds, and what fills a card.
_CENTRE_SAMPLES = 15


def centre_of(centroids: jax.Array) -> jax.Array:
    """A point among them. It is the median of a few, since one outlier would move their mean."""
    k = len(centroids) if isinstance(centroids.shape[0], int) else 1
    few = centroids[: k : -(-k // _CENTRE_SAMPLES)]
    few = jnp.where(jnp.isfinite(few), few, 0)
    reaches_half = 2 * (few[:, None] >= few).sum(1) >= few.shape[0]
    return jnp.where(reaches_half, few, jnp.inf).min(0)


def best_of(points: jax.Array, centroids: jax.Array, centre: jax.Array, precision: str) -> Any:
    """Each point's least score, which orders centroids as their distances do, and its label."""
    x = points.astype(centroids.dtype)
    if isinstance(x.shape[1], int) and x.shape[1] <= _NARROW:
        scores = sum((x[:, None, i] - centroids[:, i]) ** 2 for i in range(x.shape[1]))
    else:
        c = centroids - centre
        scores = jnp.sum(c * c, -1) / 2 - jnp.matmul(x - centre, c.T, precision=precision)
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    return scores.min(-1), lax.argmin(scores, 1, jnp.int32)


def reason_for_blocks(platform: str, points: Any, centroids: Any, precision: str) -> str | None:
    if points.shape[-1] <= _NARROW:
        return None
    if platform != "cuda" or points.dtype == jnp.float64:
        return f"only tensor cores take over {_NARROW} coordinates"
    is_exact = points.dtype.itemsize == 2 and centroids.dtype == points.dtype
    if is_exact or precision in _TENSOR_CORE_PRECISIONS:
        return None
    return f"the matmul precision is {precision!r}"


def search(platform: str, points: jax.Array, centroids: jax.Array, precision: str) -> jax.Array:
    """Labels `[groups, 1, n]` of `[groups or 1, 1, n, d]` among `[groups or 1, 1, k, d]`."""
    groups, (n, d), dtype = max(len(points), len(centroids)), points.shape[2:], points.dtype
    if reason_for_blocks(platform, points, centroids, precision):
        in_blocks = functools.partial(_in_blocks, _BLOCK_SCORES[platform] // groups, precision)
        return jnp.vectorize(in_blocks, signature="(n,d),(k,d)->(n)")(
            points, centroids.astype(wide(dtype))
        )
    if d <= _NARROW:
        multiples = [(_RUN, jnp.inf), (_NARROW if d > 4 else 4, 0)]
        operands = {"centroids": _padded(centroids.astype(wide(dtype)), multiples)}
    else:
        operands = jax.vmap(jax.vmap(functools.partial(_for_tensor_cores, dtype)))(centroids)
    labels = jax.ShapeDtypeStruct((groups, 1, n), jnp.int32)
    return call_target(_TARGET, {"points": points, **operands}, {"labels": labels}, {})["labels"]


def _padded(x: jax.Array, last_axes: list[tuple[int, float]]) -> jax.Array:
    """Pads each of the last axes to a multiple, with a value."""
    for axis, (multiple, value) in enumerate(last_axes, x.ndim - len(last_axes)):
        widths = [(0, -size % multiple * (i == axis)) for i, size in enumerate(x.shape)]
        x = jnp.pad(x, widths, constant_values=value)
    return x


def _for_tensor_cores(dtype: Any, centroids: jax.Array) -> dict[str, jax.Array]:
    """16-bit points are exact as they are, so their centre goes into the bias."""
    c, columns = centroids.astype(jnp.float32), _CHUNK_BYTES // dtype.itemsize
    is_half = dtype.itemsize == 2
    centre = jnp.zeros_like(c[0]) if is_half and centroids.dtype == dtype else centre_of(c)
    c -= centre
    if dtype == jnp.float16:
        c = jnp.clip(c, -65504, 65504)
    c = lax.reduce_precision(c, *((5, 10) if dtype == jnp.float16 else (8, 7 if is_half else 10)))
    bias = -jnp.sum(c * (c / 2 + centre * is_half), -1)
    return {
        "centroids": _padded(c.astype(dtype), [(_TILE, 0), (columns, 0)]),
        "bias": _padded(bias, [(_TILE, -jnp.inf)]),
    } | ({} if is_half else {"centre": _padded(centre, [(columns, 0)])})


def _in_blocks(scores: int, precision: str, points: jax.Array, centroids: jax.Array) -> jax.Array:
    n, centre = len(points), centre_of(centroids)
    each = min(max(scores // max(centroids.shape), 64), n)

    def block(i: jax.Array, labels: jax.Array) -> jax.Array:
        first = jnp.minimum(i * each, n - each)
        x = lax.dynamic_slice_in_dim(points, first, each)
        found = best_of(x, centroids, centre, precision)[1]
        return lax.dynamic_update_slice_in_dim(labels, found, first, 0)

    if each == n:
        return best_of(points, centroids, centre, precision)[1]
    return lax.fori_loop(0, -(-n // each), block, jnp.zeros_like(points[:, 0], jnp.int32))
