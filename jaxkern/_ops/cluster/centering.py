"""The centre about which dot products are taken, and the centroids that they cannot tell apart."""

import jax
import jax.numpy as jnp
from jax import lax

_CENTER_SAMPLES = 15
# Centroids are crowded if their gap is under this fraction of their distance from the centre.
# TF32 moves one by 2^-11 of that distance.
_CROWDED_GAP = 1 / 64
_MAX_TESTED = 2048  # The test is quadratic, so it takes only the centroids farthest out.


def center_of(centroids: jax.Array) -> jax.Array:
    """The coordinate-wise median of a few centroids. One outlier would move their mean."""
    k = len(centroids) if isinstance(centroids.shape[0], int) else 1
    samples = centroids[: k : -(-k // _CENTER_SAMPLES)]
    samples = jnp.where(jnp.isfinite(samples), samples, 0)
    reaches_half = 2 * (samples[:, None] >= samples).sum(1) >= samples.shape[0]
    return jnp.where(reaches_half, samples, jnp.inf).min(0)


def are_crowded(centered: jax.Array) -> jax.Array:
    """For each centred centroid, whether another is much closer to it than the centre is."""
    # TF32 holds these exactly, so the matmul agrees with the squares at any precision.
    c = lax.reduce_precision(centered, jnp.finfo(centered.dtype).nexp, 10)
    squares = jnp.sum(c * c, -1)
    tested = jnp.arange(len(c)) if len(c) <= _MAX_TESTED else lax.top_k(squares, _MAX_TESTED)[1]
    x, x_squares = (c, squares) if len(c) <= _MAX_TESTED else (c[tested], squares[tested])
    gaps = squares[:, None] + x_squares - 2 * jnp.matmul(c, x.T, precision="high")
    is_other = jnp.arange(len(c))[:, None] != tested
    return jnp.any(is_other & (gaps < _CROWDED_GAP**2 * x_squares), 1)
