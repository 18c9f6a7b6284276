"""Corrects the labels of points whose centroids are close together but far from the centre.

Dot products about one centre cannot tell such centroids apart, though they do find the right group.
Scores are then taken again about each point's first answer w, where r = x - w is small:

    (|x - c|^2 - |r|^2) / 2 = |c - w|^2 / 2 - r . c + r . w

The first term comes from differences, and the last is the same for every c. This is the form in
plain JAX. The tensor-core search has its own, in second_look.cuh, which needs no `cond`.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern import _native
from jaxkern._ops.cluster.centering import are_crowded, center_of

_MAX_NARROW_WIDTH = _native.CONSTANTS["centroid_max_narrow_width"]
_MAX_CHUNK_SCORES = 2**24


def refined(points: jax.Array, centroids: jax.Array, labels: jax.Array) -> jax.Array:
    """Better `labels [..., n]`, for `points [..., n, d]` and `centroids [..., k, d]`."""
    sizes = *points.shape, *centroids.shape
    if any(map(jax.export.is_symbolic_dim, sizes[-2:])) or 0 in sizes:
        return labels
    if points.shape[-1] <= _MAX_NARROW_WIDTH:  # These were compared by differences.
        return labels
    test = jnp.vectorize(lambda c: are_crowded(c - center_of(c)), signature="(k,d)->(k)")
    is_crowded = test(centroids).any()
    search_again = jnp.vectorize(_search_about, signature="(n,d),(k,d),(n)->(n)")
    return lax.cond(is_crowded, search_again, lambda *_: labels, points, centroids, labels)


def _search_about(points: jax.Array, centroids: jax.Array, labels: jax.Array) -> jax.Array:
    k, width = centroids.shape
    offsets = points.astype(centroids.dtype) - centroids[labels]
    center = center_of(centroids)
    rows = k if jax.export.is_symbolic_dim(points.shape[0]) else max(len(points), k)
    chunk_size = min(max(_MAX_CHUNK_SCORES // rows, 16), k)
    chunks = jnp.pad(centroids, ((0, -k % chunk_size), (0, 0)), constant_values=jnp.nan)

    def improve(
        best: tuple[jax.Array, jax.Array], step: tuple[jax.Array, jax.Array]
    ) -> tuple[tuple[jax.Array, jax.Array], None]:
        (best_scores, best_labels), (first, chunk) = best, step
        half_gaps = jnp.sum((centroids[:, None] - chunk) ** 2, -1) / 2
        scores = half_gaps[labels] - jnp.matmul(offsets, (chunk - center).T, precision="highest")
        scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
        lowest, found = scores.min(1), first + lax.argmin(scores, 1, jnp.int32)
        is_better = lowest < best_scores
        return (jnp.minimum(lowest, best_scores), jnp.where(is_better, found, best_labels)), None

    steps = jnp.arange(0, k, chunk_size, jnp.int32), chunks.reshape(-1, chunk_size, width)
    return lax.scan(improve, (jnp.full_like(offsets[:, 0], jnp.inf), labels), steps)[0][1]
