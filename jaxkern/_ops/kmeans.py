"""k-means clustering."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops.nearest_centroid import nearest_centroid
from jaxkern._ops.segments import means_and_counts
from jaxkern._primitive import arguments, wide
from jaxkern._primitive.sharding import inferring, unsharded_along


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Clustering:
    """What `kmeans` found.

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
    k = arguments.count(op, "k", k, least=1, most=n)
    max_steps = arguments.count(op, "max_steps", max_steps, most=2**31 - 1)
    tol = arguments.number(op, "tol", tol)
    initial = None
    if isinstance(init, str):
        arguments.one_of(op, "init", init, "k-means++")
    else:
        initial = arguments.floats(op, "init", init, also=["integers"])
        arguments.with_shape(op, "init", initial, (*(batch if initial.ndim > 2 else ()), k, width))
    return _fit(key, points, initial, k, max_steps, tol)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _fit(key: Any, points: Any, initial: Any, k: int, max_steps: int, tol: float) -> Clustering:
    if points.ndim > 2:
        fit = functools.partial(_fit, k=k, max_steps=max_steps, tol=tol)
        axes = 0, 0, 0 if initial is not None and initial.ndim > 2 else None
        keys = inferring(
            lambda key, x: jax.random.split(key, len(x)), jax.typeof(points).sharding.spec[:1]
        )(key, points)
        return jax.vmap(fit, axes)(keys, points, initial)

    if not jnp.issubdtype(points.dtype, jnp.floating):
        points = points.astype(jnp.float64 if points.dtype.itemsize > 4 else jnp.float32)
    if whole := unsharded_along(points, 1):
        points = jax.sharding.reshard(points, whole)
    points, initial = lax.stop_gradient((points, initial))
    dtype = wide(points.dtype)
    if initial is None:
        initial = inferring(functools.partial(_spread_out, k), ())(key, points)
    threshold = tol * jnp.var(points, 0, dtype).mean()

    def goes_on(state: Any) -> jax.Array:
        return (state[1] > threshold) & (state[2] < max_steps)

    def step(state: Any) -> Any:
        moved = lloyd_step(points, state[0])[1]
        return moved, jnp.sum((moved - state[0]) ** 2), state[2] + 1

    # Adding the threshold's zero gives the state its type under shard_map and its mesh.
    zero = jnp.zeros_like(threshold)
    first = initial.astype(dtype) + zero, zero + jnp.inf, zero.astype(jnp.int32)
    centroids, shift, steps = lax.while_loop(goes_on, step, first)
    labels, squared = nearest_centroid(points, centroids)
    return Clustering(centroids, labels, squared.sum(), steps, shift <= threshold)


def lloyd_step(points: jax.Array, centroids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The labels, and the centroids that they give."""
    labels, k = nearest_centroid(points, centroids)[0], len(centroids)
    means, counts = means_and_counts(points, labels, k)
    return labels, jnp.where(counts[:, None] > 0, means, centroids)


def _spread_out(k: int, key: jax.Array, points: jax.Array) -> jax.Array:
    """Greedy k-means++: draws a few points by their squared distance, and keeps the best."""
    (n, width), dtype = points.shape, wide(points.dtype)
    trials, places = 2 + int(math.log(k)), lax.iota(jnp.int32, n)

    def draw(key: jax.Array, weights: jax.Array, count: int) -> jax.Array:
        # The first of a race, found by two reductions, which devices can share.
        speeds = weights / jnp.maximum(jax.random.exponential(key, (count, n), dtype), 1e-30)
        first = jnp.where(speeds == speeds.max(1, keepdims=True), places, n - 1).min(1)
        return points.at[first].get(mode="promise_in_bounds").astype(dtype)

    def squared_to(point: jax.Array) -> jax.Array:
        return jnp.sum((points.astype(dtype) - point) ** 2, 1)

    (centre,) = draw(jax.random.fold_in(key, 0), jnp.ones(n, dtype), 1)
    from_centre = squared_to(centre)

    def add(i: jax.Array, state: Any) -> Any:
        centroids, nearest = state
        candidates = draw(jax.random.fold_in(key, i), nearest, trials)
        offsets = (candidates - centre).astype(points.dtype)
        products = jnp.matmul(offsets, points.T, precision="highest", preferred_element_type=dtype)
        own = jnp.sum(
            offsets.astype(dtype) * (offsets.astype(dtype) + 2 * centre), 1, keepdims=True
        )
        best = candidates[jnp.minimum(from_centre + (own - 2 * products), nearest).sum(1).argmin()]
        return centroids.at[i].set(best), jnp.minimum(nearest, squared_to(best))

    return lax.fori_loop(1, k, add, (jnp.broadcast_to(centre, (k, width)), from_centre))[0]
