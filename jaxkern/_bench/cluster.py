"""Workloads for k-means."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._bench.peers import torch_libraries
from jaxkern._bench.workload import Workload, bf16, f32, normal, tensor_core_cost, widened
from jaxkern._ops.cluster.kmeans import lloyd_step


def nearest(x: jax.Array, centroids: jax.Array) -> jax.Array:
    dots = jnp.dot(x, centroids.astype(x.dtype).T, preferred_element_type=centroids.dtype)
    return jax.lax.argmin(jnp.sum(centroids**2, -1) - 2 * dots, 1, jnp.int32)


def plain_step(x: jax.Array, centroids: jax.Array) -> tuple[jax.Array, jax.Array]:
    labels, k = nearest(x, centroids), len(centroids)
    counts = jax.ops.segment_sum(jnp.ones(len(x), centroids.dtype), labels, k)[:, None]
    sums = jax.ops.segment_sum(widened(x), labels, k)
    return labels, jnp.where(counts > 0, sums / jnp.maximum(counts, 1), centroids)


def distances(step: tuple[jax.Array, jax.Array], x: jax.Array, before: jax.Array) -> object:
    """Near ties may go either way, so distances are compared in place of labels."""
    labels, after = step
    return [jnp.sum((x - centroids[labels]) ** 2, -1) for centroids in (before, after)]


def _kmeans_step(shape: tuple[int, int, int], dtype: DTypeLike) -> Workload:
    n, width, k = shape

    def arguments() -> tuple[jax.Array, ...]:
        return normal((n, width), dtype), normal((k, width), dtype).astype(f32)

    return Workload(
        op="kmeans",
        mode="step",
        shape=shape,
        dtype=dtype,
        ours=lloyd_step,
        plain=[plain_step],
        arguments=arguments,
        flops=2 * n * width * k * tensor_core_cost(dtype),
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
