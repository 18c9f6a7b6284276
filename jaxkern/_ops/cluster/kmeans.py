"""k-means clustering."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops.cluster.nearest_centroid import nearest_centroid
from jaxkern._ops.sparse.segments import means_and_counts
from jaxkern._primitive import (
    accum_dtype,
    arguments,
    named,
    sharding,
    with_standard_promotion,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Clustering:
    """The result of `kmeans`.

    Attributes:
      centroids: `[..., k, width]`, in float32 or wider.
      labels: `[..., n]`, each point's nearest centroid.
      inertia: the sum of the squared distances to them.
      steps: how many updates were made.
      converged: whether the last one was within `tol`.
    """

    centroids: jax.Array
    labels: jax.Array
    inertia: jax.Array
    steps: jax.Array
    converged: jax.Array


@with_standard_promotion
def kmeans(
    key: ArrayLike,
    points: ArrayLike,
    k: int,
    *,
    init: str | ArrayLike = "k-means++",
    max_steps: int = 300,
    tol: float = 1e-4,
) -> Clustering:
    """Clusters points by Lloyd's algorithm. A `vmap` over keys runs several restarts at once.

    A cluster that has no points keeps its centroid. A point that is not finite makes the inertia
    NaN or infinite, and `converged` False. The result is not differentiable: for gradients, give
    its centroids to `nearest_centroid`.

    Args:
      key: one JAX random key.
      points: `[..., n, width]` floats or integers. Leading axes are separate problems.
      k: the number of clusters, from 1 to `n`.
      init: `"k-means++"`, or the first centroids `[k, width]`.
      max_steps: the most updates to make.
      tol: it stops once the centroids' squared moves sum to no more than this times the mean
        variance of the coordinates, as scikit-learn does.

    Returns:
      A pytree with `centroids`, `labels`, `inertia`, `steps` and `converged`.

    >>> fit = jk.kmeans(jax.random.key(0), jnp.array([[0.0], [1.0], [10.0], [11.0]]), 2)
    >>> sorted(fit.centroids.ravel().tolist()), float(fit.inertia)
    ([0.5, 10.5], 1.0)
    """
    op = "kmeans"
    key = arguments.random_key(op, key)
    points = arguments.floats(op, "points", points, min_rank=2, also=["integers", "bools"])
    *batch, n, width = points.shape
    if n == 0 or width == 0:
        raise ValueError(f"{op}: points must have a row and a column, got shape {points.shape}")
    k = arguments.count(op, "k", k, minimum=1, maximum=n)
    max_steps = arguments.count(op, "max_steps", max_steps, maximum=arguments.INT32_MAX)
    tol = arguments.number(op, "tol", tol)
    initial = None
    if isinstance(init, str):
        arguments.one_of(op, "init", init, "k-means++")
    else:
        initial = arguments.floats(op, "init", init, also=["integers"])
        arguments.with_shape(op, "init", initial, (*(batch if initial.ndim > 2 else ()), k, width))
    return named(op, _fit(key, points, initial, k, max_steps, tol))


class _State(NamedTuple):
    centroids: jax.Array
    shift: jax.Array  # The sum of the squared moves in the last step.
    steps: jax.Array


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _fit(
    key: jax.Array, points: jax.Array, initial: jax.Array | None, k: int, max_steps: int, tol: float
) -> Clustering:
    if points.ndim > 2:
        fit = functools.partial(_fit, k=k, max_steps=max_steps, tol=tol)
        split = sharding.auto_sharded(
            lambda key, x: jax.random.split(key, len(x)), jax.typeof(points).sharding.spec[:1]
        )
        initial_axis = 0 if initial is not None and initial.ndim > 2 else None
        return jax.vmap(fit, (0, 0, initial_axis))(split(key, points), points, initial)

    if not jnp.issubdtype(points.dtype, jnp.floating):
        points = points.astype(jnp.float64 if points.dtype.itemsize > 4 else jnp.float32)
    points, initial = lax.stop_gradient((sharding.gather_along(points, 1), initial))
    dtype = accum_dtype(points.dtype)
    if initial is None:
        initial = sharding.auto_sharded(functools.partial(_kmeans_plus_plus, k), ())(key, points)
    threshold = tol * jnp.var(points, 0, dtype).mean()

    def should_continue(state: _State) -> jax.Array:
        return (state.shift > threshold) & (state.steps < max_steps)

    def step(state: _State) -> _State:
        _, centroids = lloyd_step(points, state.centroids)
        return _State(centroids, jnp.sum((centroids - state.centroids) ** 2), state.steps + 1)

    # Adding a zero made from the data gives the state the data's mesh and varying axes.
    zero = jnp.zeros_like(threshold)
    first = _State(initial.astype(dtype) + zero, zero + jnp.inf, zero.astype(jnp.int32))
    last = lax.while_loop(should_continue, step, first)
    labels, squared = nearest_centroid(points, last.centroids)
    return Clustering(last.centroids, labels, squared.sum(), last.steps, last.shift <= threshold)


def lloyd_step(points: jax.Array, centroids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The points' labels, and the centroids that those give."""
    labels, _ = nearest_centroid(points, centroids)
    means, counts = means_and_counts(points, labels, len(centroids))
    return labels, jnp.where(counts[:, None] > 0, means, centroids)


def _kmeans_plus_plus(k: int, key: jax.Array, points: jax.Array) -> jax.Array:
    """Greedy k-means++: draws a few candidates by squared distance, and keeps the best."""
    n, width = points.shape
    dtype = accum_dtype(points.dtype)
    num_candidates = 2 + int(math.log(k))
    indices = lax.iota(jnp.int32, n)

    def draw(key: jax.Array, weights: jax.Array, count: int) -> jax.Array:
        # The argmax of weight / Exponential(1), as two reductions that XLA can shard.
        scores = weights / jnp.maximum(jax.random.exponential(key, (count, n), dtype), 1e-30)
        chosen = jnp.where(scores == scores.max(1, keepdims=True), indices, n - 1).min(1)
        return points.at[chosen].get(mode="promise_in_bounds").astype(dtype)

    def squared_distances(point: jax.Array) -> jax.Array:
        return jnp.sum((points.astype(dtype) - point) ** 2, 1)

    (first,) = draw(jax.random.fold_in(key, 0), jnp.ones(n, dtype), 1)
    to_first = squared_distances(first)

    def add_centroid(
        i: jax.Array, state: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        centroids, to_nearest = state
        candidates = draw(jax.random.fold_in(key, i), to_nearest, num_candidates)
        # |x - c|^2 = |x - first|^2 + o . (o + 2 first) - 2 o . x, where o = c - first.
        offsets = (candidates - first).astype(points.dtype)
        dots = jnp.matmul(offsets, points.T, precision="highest", preferred_element_type=dtype)
        offsets = offsets.astype(dtype)
        constant = jnp.sum(offsets * (offsets + 2 * first), 1, keepdims=True)
        inertias = jnp.minimum(to_first + (constant - 2 * dots), to_nearest).sum(1)
        best = candidates[inertias.argmin()]
        return centroids.at[i].set(best), jnp.minimum(to_nearest, squared_distances(best))

    return lax.fori_loop(1, k, add_centroid, (jnp.broadcast_to(first, (k, width)), to_first))[0]
