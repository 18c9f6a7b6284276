"""Random calls of `nearest_centroid`, and random steps of `kmeans`."""

import jax
import jax.numpy as jnp

from jaxkern._bench import cluster
from jaxkern._bench.sweep.call import Call
from jaxkern._bench.sweep.draw import Draw
from jaxkern._bench.workload import accumulator, normal, widened
from jaxkern._ops.cluster.kmeans import lloyd_step


def _sizes(draw: Draw) -> tuple[int, int, int]:
    """The points, their width and the centroids."""
    width, k = draw.width(2, 3, 8, 32, 64, 128, 256, 768), draw.width(8, 64, 256, 1024, 8192)
    most = min(
        4 * draw.elements / k, draw.elements / max(width, 16), draw.multiplications / k / width
    )
    return draw.count(most, least=64), width, k


def _nearest_centroid(draw: Draw) -> Call:
    (n, width, k), dtype = _sizes(draw), draw.dtype()

    def plain(x: jax.Array, centroids: jax.Array) -> tuple[jax.Array, jax.Array]:
        labels = cluster.nearest(x, widened(centroids))
        return labels, jnp.sum((widened(x) - centroids[labels]) ** 2, -1)

    return Call(
        op="nearest_centroid",
        shape=(n, width, k),
        dtype=dtype,
        arrays=lambda: (normal((n, width), dtype), normal((k, width), dtype)),
        plain=[plain],
        is_differentiable=False,  # A near tie may go either way, and its gradient with it.
        flops=2 * n * width * k,
        view=lambda results, *_: results[1],
        tolerance=0.03,
    )


def _kmeans_step(draw: Draw) -> Call:
    (n, width, k), dtype = _sizes(draw), draw.dtype()
    n = max(n, 4 * k)

    def arrays() -> tuple[jax.Array, ...]:
        return normal((n, width), dtype), normal((k, width), dtype).astype(accumulator(dtype))

    return Call(
        op="kmeans",
        shape=(n, width, k),
        dtype=dtype,
        arrays=arrays,
        plain=[cluster.plain_step],
        ours=lloyd_step,
        is_differentiable=False,
        flops=2 * n * width * k,
        view=cluster.distances,
        tolerance=0.05,
    )


DRAWS = [_nearest_centroid, _kmeans_step]
