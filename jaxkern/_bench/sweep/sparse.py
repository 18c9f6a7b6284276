"""Random calls of the segment reductions and `aggregate`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from jaxkern._bench.sweep.call import Call
from jaxkern._bench.sweep.draw import Draw
from jaxkern._bench.workload import integers, normal, uniform, widened

_WIDTHS = 1, 1, 3, 16, 64, 128, 256, 1024


def _reduced(reduction: str, data: jax.Array, ids: jax.Array, **options: Any) -> jax.Array:
    """Sums are float32 or wider, as jaxkern's are."""
    if reduction in ("max", "min"):
        return getattr(jax.ops, f"segment_{reduction}")(data, ids, **options)
    sums = jax.ops.segment_sum(widened(data), ids, **options)
    if reduction == "mean":
        sums /= jnp.maximum(jax.ops.segment_sum(jnp.ones_like(ids), ids, **options), 1)[:, None]
    return sums.astype(data.dtype)


def _ids(count: int, segments: int, is_skewed: bool) -> jax.Array:
    """Skewed ids follow a power law, as words and the nodes of real graphs do."""
    if is_skewed:
        return (segments * uniform((count,)) ** 4).astype(jnp.int32) % segments
    return integers((count,), segments).astype(jnp.int32)


def _segments(reduction: str, draw: Draw) -> Call:
    width, dtype = draw.width(*_WIDTHS), draw.dtype()
    rows = draw.count(draw.elements / max(width, 8), least=16)
    segments = max(1, rows // draw.one_of(2, 16, 16, 256, 4096))
    is_skewed, options = draw.chance(0.3), draw.some(indices_are_sorted=True)

    def arrays() -> tuple[jax.Array, ...]:
        ids = _ids(rows, segments, is_skewed)
        return normal((rows, width), dtype), jnp.sort(ids) if options else ids

    return Call(
        op=f"segment_{reduction}",
        shape=(rows, width, segments),
        dtype=dtype,
        arrays=arrays,
        plain=[partial(_reduced, reduction)],
        options={"num_segments": segments} | options,
        remarks=["skewed"] * is_skewed,
        view=lambda totals, *_: jnp.nan_to_num(totals, posinf=0, neginf=0),
        tolerance=1e-3 if jnp.dtype(dtype).itemsize == 4 else None,  # XLA's long sums drift.
    )


def _aggregate(draw: Draw) -> Call:
    width, degree, dtype = draw.width(*_WIDTHS[2:]), draw.one_of(4, 16, 64), draw.dtype()
    nodes = draw.count(draw.elements / max(width, 32) / degree, least=32)
    edges, is_skewed = degree * nodes, draw.chance(0.3)

    def arrays() -> tuple[Any, ...]:
        ends = _ids(edges, nodes, False), jnp.sort(_ids(edges, nodes, is_skewed))
        return jk.Graph.from_edges(*ends, nodes), normal((nodes, width), dtype), ends

    def plain(
        _: jk.Graph,
        x: jax.Array,
        ends: tuple[jax.Array, jax.Array],
        reduce: str,
        edge_weights: jax.Array | None = None,
    ) -> jax.Array:
        messages = widened(x)[ends[0]]
        if edge_weights is not None:
            messages *= edge_weights[:, None]
        out = _reduced(reduce, messages, ends[1], num_segments=nodes, indices_are_sorted=True)
        return jnp.where(out == -jnp.inf, 0, out).astype(dtype)

    optional = draw.some(edge_weights=partial(normal, (edges,), dtype))
    reduce, itemsize = draw.one_of("sum", "sum", "mean", "max"), jnp.dtype(dtype).itemsize
    # In 16 bits, weighted messages that round alike share the gradient of their maximum.
    has_ties = optional and reduce == "max" and itemsize == 2
    return Call(
        op="aggregate",
        shape=(nodes, edges, width),
        dtype=dtype,
        arrays=arrays,
        plain=[plain],
        optional=optional,
        options={"reduce": reduce},
        remarks=["skewed"] * is_skewed,
        ours=lambda graph, x, _, **options: jk.aggregate(graph, x, **options),
        tolerance=0.1 if has_ties else 1e-3 if itemsize == 4 else None,
    )


DRAWS = [*(partial(_segments, name) for name in ("sum", "mean", "max", "min")), _aggregate]
