"""Assigns points to centroids."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops import centroid_search
from jaxkern._ops.entries import Entries
from jaxkern._primitive import Handlers, Op, Signature, apply, arguments, wide
from jaxkern._primitive.op import Call, Named, Split
from jaxkern._primitive.sharding import inferring


def nearest_centroid(points: ArrayLike, centroids: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The centroid that is nearest to each point, found with no matrix of points by centroids.

    Points of up to 8 coordinates are compared by their differences. Wider ones are centred and
    compared by products, at JAX's matmul precision. The distance to the winner is always found
    from differences, in float32 or wider. The lower index wins a tie, and NaN never wins.

    Args:
      points: `[..., width]` floats.
      centroids: `[k, width]` floats.

    Returns:
      int32 labels `[...]`, and the squared distances `[...]`, which are differentiable.

    >>> labels, squared = jk.nearest_centroid(jnp.array([[1.0], [8.0]]), jnp.array([[9.0], [3.0]]))
    >>> labels.tolist(), squared.tolist()
    ([1, 0], [4.0, 1.0])
    """
    op = "nearest_centroid"
    points = arguments.floats(op, "points", points, min_rank=1)
    centroids = arguments.floats(op, "centroids", centroids)
    if centroids.shape[1:] != points.shape[-1:] or 0 in centroids.shape:
        raise ValueError(
            f"{op}: centroids must have shape (k, {points.shape[-1]}), with neither 0, "
            f"got {centroids.shape}"
        )
    return _nearest(points, centroids)


@functools.partial(jax.jit, inline=True)
def _nearest(points: jax.Array, centroids: jax.Array) -> tuple[jax.Array, jax.Array]:
    if points.ndim == 1:
        labels, squared = _nearest(points[None], centroids)
        return labels[0], squared[0]
    if centroids.dtype == jnp.float64:
        points = points.astype(centroids.dtype)
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    inputs = {"points": points, "centroids": centroids}
    labels, squared = apply(_NEAREST, inputs, precision=precision or "default")
    return labels, squared


_MOST_SCORES = 2**25


def _definition(points: jax.Array, centroids: jax.Array, *, precision: str) -> Any:
    def of(points: jax.Array, centroids: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, c = lax.stop_gradient((points, centroids))
        centre, k = centroid_search.centre_of(c), len(c)
        if any(map(jax.export.is_symbolic_dim, x.shape + c.shape)):
            labels = centroid_search.best_of(x, c, centre, precision)[1]
        else:
            # Chunks are of centroids, since the points may be sharded.
            each = min(max(_MOST_SCORES // max(x.shape[0], 1), 16), k)
            chunks = jnp.pad(c, ((0, -k % each), (0, 0)), constant_values=jnp.nan)
            chunks = chunks.reshape(-1, each, c.shape[1])

            def better(best: Any, i: jax.Array) -> tuple[Any, None]:
                score, label = centroid_search.best_of(x, chunks[i], centre, precision)
                is_better = score < best[0]
                return (
                    jnp.minimum(score, best[0]),
                    jnp.where(is_better, label + i * each, best[1]),
                ), None

            best = centroid_search.best_of(x, chunks[0], centre, precision)
            if len(chunks) > 1:
                best, _ = lax.scan(better, best, jnp.arange(1, len(chunks), dtype=jnp.int32))
            labels = best[1]
        return labels, jnp.sum((points.astype(centroids.dtype) - centroids[labels]) ** 2, -1)

    spec = jax.typeof(points).sharding.spec[:1]
    return inferring(of, spec)(points, centroids.astype(wide(points.dtype)))


class _Centroids(Handlers):
    """Given the labels, all else is a gather that XLA fuses, or a sum over segments."""

    def obstacle(self, call: Call, platform: str, avals: Any) -> str | None:
        return super().obstacle(dataclasses.replace(call, kind="fwd"), platform, avals)

    def path(self, call: Call, platform: str, avals: Any) -> str:
        if call.kind == "fwd":
            precision = dict(call.options)["precision"]
            if reason := centroid_search.reason_for_blocks(platform, avals[0], avals[1], precision):
                return f"blockwise JAX, because {reason}"
        elif not any(result.slot.name == "d_centroids" for result in call.results):
            return "a gather by the saved labels"
        return super().path(call, platform, avals)

    def invoke(
        self,
        call: Call,
        platform: str,
        split: Split,
        arrays: Named,
        types: Mapping[str, jax.ShapeDtypeStruct],
        sizes: Mapping[str, int],
    ) -> Named:
        # [groups or 1, 1, points or centroids, ...]
        x = {
            name: a[:, None]
            if name.endswith("centroids")
            else a.reshape(len(a), 1, -1, *a.shape[3:])
            for name, a in arrays.items()
        }
        points, dtype = x["points"], wide(x["points"].dtype)
        labels = x.get("labels")
        if labels is None:
            precision = dict(call.options)["precision"]
            labels = centroid_search.search(platform, points, x["centroids"], precision)

        def of_label(table: jax.Array) -> jax.Array:
            table = jnp.broadcast_to(table, (max(len(table), len(labels)), *table.shape[1:]))
            rows = jnp.broadcast_to(labels, (len(table), *labels.shape[1:]))
            return jax.vmap(jax.vmap(lambda t, i: t.at[i].get(mode="promise_in_bounds")))(
                table, rows
            ).astype(dtype)

        offsets = points.astype(dtype) - of_label(x["centroids"])
        if call.kind == "fwd":
            found = {"labels": labels, "squared": jnp.sum(offsets**2, -1)}
        elif call.kind == "jvp":
            moved = x["d_points"].astype(dtype) if "d_points" in x else 0
            moved -= of_label(x["d_centroids"]) if "d_centroids" in x else 0
            found = {"d_squared": 2 * jnp.sum(offsets * moved, -1)}
        else:
            found = {"d_points": 2 * offsets * x["d_squared"][..., None]}
            if "d_centroids" in types:
                entries = Entries(call.target, platform, sizes["k"], labels, is_repeatable=True)
                found["d_centroids"] = -entries.reduce(dtype, {"values": found["d_points"]})
        return {name: found[name] for name in types}


_NEAREST = Op(
    "nearest_centroid",
    Signature(
        "points(n, d), centroids(k, d) -> labels(n):int32, squared(n):wide",
        saved="labels(n):int32",
        shared=["centroids"],
        splittable="n",
    ),
    _definition,
    _Centroids(),
)
