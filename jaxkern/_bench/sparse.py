"""Workloads for segments and graphs."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern._bench.workload import Function, Workload, bf16, f16, f32, integers, normal, uniform

_DEGREE = 16


def _tolerance(dtype: DTypeLike, is_skewed: bool) -> float:
    """XLA's scatter rounds each partial sum to the data's dtype."""
    return (0.1 if is_skewed else 0.05) if dtype != f32 else 1e-3


def _segments(
    shape: tuple[int, int, int], dtype: DTypeLike, mode: str, op: str = "sum"
) -> Workload:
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
    plains: list[Function] = [plain, widened]
    if dtype == f32 or is_skewed:
        plains = [plain if dtype == f32 else widened]
    return Workload(
        op=f"segment_{op}",
        mode=mode,
        shape=shape,
        dtype=dtype,
        ours=partial(ours, deterministic="deterministic" in mode),
        plain=plains,
        arguments=arguments,
        view=lambda totals, *_: jnp.nan_to_num(totals, neginf=0),
        tolerance=_tolerance(dtype, is_skewed),
    )


def _graph(nodes: int, width: int, dtype: DTypeLike, mode: str) -> Workload:
    """With a power law, the node of rank r has a fraction of the edges that falls as r^-0.8."""
    edges, is_skewed = _DEGREE * nodes, "power-law" in mode

    def ends() -> jax.Array:
        if not is_skewed:
            return integers((edges,), nodes)
        return (nodes * uniform((edges,)) ** 5).astype(jnp.int32) * 40503 % nodes

    def arguments() -> tuple[jax.Array, jk.Graph]:
        graph = jk.Graph.from_edges(ends(), ends(), nodes)
        return normal((nodes, width), dtype), graph

    def plain(sum_dtype: DTypeLike, x: jax.Array, graph: jk.Graph) -> jax.Array:
        messages = x.astype(sum_dtype)[graph._senders]
        sums = jax.ops.segment_sum(messages, graph._receivers, nodes, indices_are_sorted=True)
        return sums.astype(dtype)

    def ours(x: jax.Array, graph: jk.Graph) -> jax.Array:
        return jk.aggregate(graph, x)

    def gradient(f: Function) -> Function:
        return lambda x, graph: jax.vjp(lambda x: f(x, graph), x)[1](x)

    functions: list[Function] = [
        ours,
        *(
            partial(plain, sum_dtype)
            for sum_dtype in dict.fromkeys([f32 if is_skewed else dtype, f32])
        ),
    ]
    first, *others = map(gradient, functions) if "vjp" in mode else functions
    row_bytes = width * jnp.dtype(dtype).itemsize
    return Workload(
        op="aggregate",
        mode=mode,
        shape=(nodes, width),
        dtype=dtype,
        ours=first,
        plain=others,
        arguments=arguments,
        # Each edge reads a row, and two of the graph's six indices.
        extra_bytes=(edges - nodes) * row_bytes - 16 * edges,
        tolerance=_tolerance(dtype, is_skewed),
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if not on_gpu:
        yield _segments((2**22, 1, 2**16), f32, "sorted")
        yield from (_segments((2**20, 1, k), f32, "unsorted") for k in (64, 2**18))
        yield _segments((2**16, 64, 2**10), f32, "unsorted")
        yield from (_graph(2**14, 64, f32, mode) for mode in ("fwd", "vjp"))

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
