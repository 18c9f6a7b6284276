"""Workloads for segments, graphs and k-means."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from jaxkern._bench.workload import Workload, integers, normal, uniform
from jaxkern._ops.kmeans import lloyd_step

bf16, f16, f32 = jnp.bfloat16, jnp.float16, jnp.float32
_DEGREE = 16


def _tolerance(dtype: Any, is_skewed: bool) -> float:
    """XLA's scatter rounds each partial sum to the data's dtype."""
    return (0.1 if is_skewed else 0.05) if dtype != f32 else 1e-3


def _segments(shape: tuple[int, int, int], dtype: Any, mode: str, op: str = "sum") -> Workload:
    """`mode` has any of the words sorted, skewed (one segment has half) and deterministic."""
    n, width, k = shape
    is_sorted, is_skewed = "sorted" in mode.split(), "skewed" in mode

    def arguments() -> tuple[jax.Array, ...]:
        ids = integers((n,), k)
        ids = jnp.where(uniform((n,)) < 0.5, k // 3, ids) if is_skewed else ids
        return normal((n, width), dtype), jnp.sort(ids) if is_sorted else ids

    ours, plain = (
        partial(getattr(module, f"segment_{op}"), num_segments=k, indices_are_sorted=is_sorted)
        for module in (jk, jax.ops)
    )

    def widened(data: jax.Array, ids: jax.Array) -> jax.Array:
        return plain(data.astype(f32), ids).astype(dtype)

    # In 16 bits XLA's sum of a large segment is simply wrong.
    plains: list[Any] = [plain] if dtype == f32 else [widened] if is_skewed else [plain, widened]
    return Workload(
        *(f"segment_{op}", mode, shape, dtype),
        *(partial(ours, deterministic="deterministic" in mode), plains, arguments),
        view=lambda totals, *_: jnp.nan_to_num(totals, neginf=0),
        tolerance=_tolerance(dtype, is_skewed),
    )


def _graph(nodes: int, width: int, dtype: Any, mode: str) -> Workload:
    """With a power law, the node of rank r has a share of the edges that falls as r^-0.8."""
    edges, is_skewed = _DEGREE * nodes, "power-law" in mode

    def ends() -> jax.Array:
        if not is_skewed:
            return integers((edges,), nodes)
        return (nodes * uniform((edges,)) ** 5).astype(jnp.int32) * 40503 % nodes

    def arguments() -> tuple[Any, ...]:
        graph = jk.Graph.from_edges(ends(), ends(), nodes)
        return normal((nodes, width), dtype), graph

    def plain(kept: Any, x: jax.Array, graph: jk.Graph) -> jax.Array:
        messages = x.astype(kept)[graph._senders]
        sums = jax.ops.segment_sum(messages, graph._receivers, nodes, indices_are_sorted=True)
        return sums.astype(dtype)

    def ours(x: jax.Array, graph: jk.Graph) -> jax.Array:
        return jk.aggregate(graph, x)

    def gradient(f: Any) -> Any:
        return lambda x, graph: jax.vjp(lambda x: f(x, graph), x)[1](x)

    functions: Any = [
        ours,
        *(partial(plain, kept) for kept in dict.fromkeys([f32 if is_skewed else dtype, f32])),
    ]
    first, *others = map(gradient, functions) if "vjp" in mode else functions
    row_bytes = width * jnp.dtype(dtype).itemsize
    return Workload(
        *("aggregate", mode, (nodes, width), dtype, first, others, arguments),
        # Each edge reads a row, and two of the graph's six indices.
        extra_bytes=(edges - nodes) * row_bytes - 16 * edges,
        tolerance=_tolerance(dtype, is_skewed),
    )


def _kmeans_step(shape: tuple[int, int, int], dtype: Any) -> Workload:
    n, width, k = shape

    def plain(x: jax.Array, centroids: jax.Array) -> tuple[jax.Array, jax.Array]:
        products = jnp.dot(x, centroids.astype(dtype).T, preferred_element_type=f32)
        labels = jnp.argmin(jnp.sum(centroids**2, -1) - 2 * products, -1)
        counts = jax.ops.segment_sum(jnp.ones(n), labels, k)[:, None]
        sums = jax.ops.segment_sum(x.astype(f32), labels, k)
        return labels, jnp.where(counts > 0, sums / jnp.maximum(counts, 1), centroids)

    def arguments() -> tuple[jax.Array, ...]:
        return normal((n, width), dtype), normal((k, width), dtype).astype(f32)

    def view(step: Any, x: jax.Array, centroids: jax.Array) -> Any:
        """Near ties may go either way, so distances are compared in place of labels."""
        return [jnp.sum((x - c[step[0]]) ** 2, -1) for c in (centroids, step[1])]

    return Workload(
        *("kmeans", "step", shape, dtype, lloyd_step, [plain], arguments),
        flops=2 * n * width * k * (jnp.dtype(dtype).itemsize // 2),
        view=view,
        tolerance=0.03,
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if not on_gpu:
        yield _segments((2**22, 1, 2**16), f32, "sorted")
        yield from (_segments((2**20, 1, k), f32, "unsorted") for k in (64, 2**18))
        yield _segments((2**16, 64, 2**10), f32, "unsorted")
        yield from (_graph(2**14, 64, f32, mode) for mode in ("fwd", "vjp"))
        yield from (_kmeans_step(shape, f32) for shape in ((2**18, 3, 64), (2**15, 64, 256)))
        return
    scalars, scattered, rows = (2**26, 1, 2**20), (2**24, 1, 2**20), (2**22, 128, 2**16)
    yield from (_segments(scalars, dtype, "sorted") for dtype in (f32, f16))
    yield _segments(scalars, f32, "sorted skewed")
    yield from (_segments((2**24, 1, k), f32, "unsorted") for k in (64, 1024))
    for mode in "unsorted", "unsorted skewed", "deterministic":
        yield _segments(scattered, f32, mode)
    yield _segments((2**22, 8, 2**16), f32, "unsorted")
    for mode in "sorted", "unsorted", "unsorted skewed":
        yield _segments(rows, bf16, mode)
    yield _segments(rows, f32, "unsorted")
    yield _segments((2**22, 127, 2**16), bf16, "sorted")
    yield _segments((2**18, 64, 2**14), f32, "unsorted")
    yield _segments(rows, bf16, "unsorted", "max")
    for dtype in f32, bf16:
        yield from (_graph(2**20, 128, dtype, mode) for mode in ("fwd", "vjp"))
    yield _graph(2**20, 128, bf16, "fwd power-law")
    yield from (_kmeans_step((2**20, 128, 1024), dtype) for dtype in (bf16, f32))
    yield _kmeans_step((2**24, 3, 64), f32)
