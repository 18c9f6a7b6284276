"""Assigns points to centroids."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern import _native
from jaxkern._ops.cluster import centering, search, second_look
from jaxkern._ops.sparse.scatter import Scatter
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Implementation,
    Op,
    Problem,
    Rejection,
    Signature,
    accum_dtype,
    apply,
    arguments,
    compat,
    flattened,
    handler,
    sharding,
    unsupported,
    with_standard_promotion,
)


@with_standard_promotion
def nearest_centroid(points: ArrayLike, centroids: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The centroid that is nearest to each point, found with no matrix of points by centroids.

    Points of up to 8 coordinates are compared by their differences. Wider ones are centred and
    compared by dot products, at JAX's matmul precision, and compared again if centroids are much
    closer to each other than to the centre. The distance to the winner is always found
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
    inputs = {"points": points, "centroids": centroids}
    labels, squared = apply(_NEAREST_CENTROID, inputs, precision=compat.matmul_precision())
    return labels, squared


_MAX_CHUNK_SCORES = 2**25
_MIN_CHUNK_CENTROIDS = 16

_Match = tuple[jax.Array, jax.Array]  # Each point's best score so far, and its label.


def _definition(
    points: jax.Array, centroids: jax.Array, *, precision: str
) -> tuple[jax.Array, jax.Array]:
    def assign(points: jax.Array, centroids: jax.Array) -> tuple[jax.Array, jax.Array]:
        constants = lax.stop_gradient((points, centroids))
        labels = second_look.refined(*constants, _labels(*constants, precision))
        return labels, jnp.sum((points.astype(centroids.dtype) - centroids[labels]) ** 2, -1)

    run = sharding.auto_sharded(assign, jax.typeof(points).sharding.spec[:1])
    return run(points, centroids.astype(accum_dtype(points.dtype)))


def _labels(points: jax.Array, centroids: jax.Array, precision: str) -> jax.Array:
    """Searches a chunk of centroids at a time. Chunks of points would cross their shards."""
    center = centering.center_of(centroids)
    if any(map(jax.export.is_symbolic_dim, points.shape + centroids.shape)):
        return search.best_match(points, centroids, center, precision)[1]
    k, width = centroids.shape
    chunk_size = min(max(_MAX_CHUNK_SCORES // max(len(points), 1), _MIN_CHUNK_CENTROIDS), k)
    chunks = jnp.pad(centroids, ((0, -k % chunk_size), (0, 0)), constant_values=jnp.nan)
    chunks = chunks.reshape(-1, chunk_size, width)

    def improve(best: _Match, i: jax.Array) -> tuple[_Match, None]:
        best_scores, best_labels = best
        scores, labels = search.best_match(points, chunks[i], center, precision)
        labels = jnp.where(scores < best_scores, labels + i * chunk_size, best_labels)
        return (jnp.minimum(scores, best_scores), labels), None

    best = search.best_match(points, chunks[0], center, precision)
    if len(chunks) > 1:
        best, _ = lax.scan(improve, best, jnp.arange(1, len(chunks), dtype=jnp.int32))
    return best[1]


# Given the labels, every pass is a gather that XLA fuses, or a sum over segments.


def _as_one_item(flat: FlatCall) -> dict[str, jax.Array]:
    """The operands as `[groups or 1, 1, points or centroids, ...]`."""
    return {
        name: x[:, None] if name.endswith("centroids") else x.reshape(len(x), 1, -1, *x.shape[3:])
        for name, x in flat.operands.items()
    }


def _gather(table: jax.Array, labels: jax.Array, dtype: np.dtype) -> jax.Array:
    groups = max(len(table), len(labels))
    table = jnp.broadcast_to(table, (groups, *table.shape[1:]))
    labels = jnp.broadcast_to(labels, (groups, *labels.shape[1:]))
    gather = jax.vmap(jax.vmap(lambda rows, i: rows.at[i].get(mode="promise_in_bounds")))
    return gather(table, labels).astype(dtype)


def _offsets(operands: Arrays, labels: jax.Array) -> jax.Array:
    """Each point minus its centroid."""
    dtype = accum_dtype(operands["points"].dtype)
    return operands["points"].astype(dtype) - _gather(operands["centroids"], labels, dtype)


def _value(find_labels: Callable[..., jax.Array], flat: FlatCall) -> Arrays:
    operands = _as_one_item(flat)
    labels = find_labels(flat.problem, operands["points"], operands["centroids"])
    return {"labels": labels, "squared": jnp.sum(_offsets(operands, labels) ** 2, -1)}


def _tangent(flat: FlatCall) -> Arrays:
    operands = _as_one_item(flat)
    offsets = _offsets(operands, operands["labels"])
    d_offsets = operands["d_points"].astype(offsets.dtype) if "d_points" in operands else 0
    if "d_centroids" in operands:
        d_offsets -= _gather(operands["d_centroids"], operands["labels"], offsets.dtype)
    return {"d_squared": 2 * jnp.sum(offsets * d_offsets, -1)}


def _gradient(flat: FlatCall) -> Arrays:
    operands = _as_one_item(flat)
    labels = operands["labels"]
    d_points = 2 * _offsets(operands, labels) * operands["d_squared"][..., None]
    if "d_centroids" not in flat.results:
        return {"d_points": d_points}
    platform, k = flat.problem.platform, flat.sizes["k"]
    scatter = Scatter(flat.target, platform, k, labels, is_deterministic=True)
    d_centroids = -scatter.reduce(d_points.dtype, {"values": d_points})
    return {"d_points": d_points, "d_centroids": d_centroids}


def _check_build(problem: Problem) -> Rejection | None:
    """Without the search's handler, every pass is left to the definition."""
    reason = _native.missing_reason(search.TARGET, problem.platform)
    return unsupported(reason) if reason else None


def _check_wants_centroids(problem: Problem) -> Rejection | None:
    return None if problem.wants("d_centroids") else unsupported("the centroids need no gradient")


_GATHER = "a gather by the saved labels"
_NEAREST_CENTROID = Op(
    name="nearest_centroid",
    signature=Signature(
        "points(n, d), centroids(k, d) -> labels(n):int32, squared(n):accum",
        residuals="labels(n):int32",
        parameters=["centroids"],
        splittable=["n"],
    ),
    definition=_definition,
    implementations={
        "fwd": [
            Implementation(
                flattened(functools.partial(_value, search.by_kernel)),
                search.check_kernel,
                "the search kernels",
            ),
            Implementation(
                flattened(functools.partial(_value, search.by_blocks)),
                _check_build,
                "blockwise JAX",
            ),
        ],
        "jvp": [Implementation(flattened(_tangent), _check_build, _GATHER)],
        "vjp": [
            handler(_gradient, check=_check_wants_centroids),
            Implementation(flattened(_gradient), _check_build, _GATHER),
        ],
    },
    has_templates=True,
)
