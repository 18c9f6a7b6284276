"""Workloads for k-means."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._bench.peers import torch_libraries
from jaxkern._bench.workload import Workload, bf16, f32, normal
from jaxkern._ops.cluster.kmeans import lloyd_step


def _kmeans_step(shape: tuple[int, int, int], dtype: DTypeLike) -> Workload:
    n, width, k = shape

    def plain(x: jax.Array, centroids: jax.Array) -> tuple[jax.Array, jax.Array]:
        dots = jnp.dot(x, centroids.astype(dtype).T, preferred_element_type=f32)
        labels = jnp.argmin(jnp.sum(centroids**2, -1) - 2 * dots, -1)
        counts = jax.ops.segment_sum(jnp.ones(n), labels, k)[:, None]
        sums = jax.ops.segment_sum(x.astype(f32), labels, k)
        return labels, jnp.where(counts > 0, sums / jnp.maximum(counts, 1), centroids)

    def arguments() -> tuple[jax.Array, ...]:
        return normal((n, width), dtype), normal((k, width), dtype).astype(f32)

    def distances(step: tuple[jax.Array, jax.Array], x: jax.Array, before: jax.Array) -> object:
        """Near ties may go either way, so distances are compared in place of labels."""
        labels, after = step
        return [jnp.sum((x - centroids[labels]) ** 2, -1) for centroids in (before, after)]

    return Workload(
        op="kmeans",
        mode="step",
        shape=shape,
        dtype=dtype,
        ours=lloyd_step,
        plain=[plain],
        arguments=arguments,
        flops=2 * n * width * k * (jnp.dtype(dtype).itemsize // 2),  # TF32 has half the rate.
        view=distances,
        tolerance=0.03,
        peers=[torch_libraries.KMEANS_STEP],
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if not on_gpu:
        yield from (_kmeans_step(shape, f32) for shape in ((2**18, 3, 64), (2**15, 64, 256)))
        return
    yield from (_kmeans_step((2**20, 128, 1024), dtype) for dtype in (bf16, f32))
    yield _kmeans_step((2**24, 3, 64), f32)
