"""Finds each point's nearest centroid on one device, by a kernel or by blocks of XLA matmuls.

Points are `[groups or 1, 1, n, d]`, centroids `[groups or 1, 1, k, d]` and labels `[groups, 1, n]`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern import _native
from jaxkern._ops import templates
from jaxkern._ops.cluster import plan, second_look
from jaxkern._ops.cluster.centering import are_crowded, center_of
from jaxkern._primitive import (
    Arrays,
    Problem,
    Rejection,
    accum_dtype,
    arguments,
    call_target,
    check_handler,
    slower,
    unsupported,
)

TARGET = "jaxkern_nearest_centroid_fwd"
_WIDE_TARGET = "jaxkern_wide_centroid_search_fwd"
_MAX_NARROW_WIDTH = _native.CONSTANTS["centroid_max_narrow_width"]
_NARROW_MULTIPLE = _native.CONSTANTS["centroid_run"]
_TILE = _native.CONSTANTS["centroid_tile"]
_CHUNK_BYTES = _native.CONSTANTS["centroid_chunk_bytes"]
# Exponent and mantissa bits of the tensor cores' inputs. float32 is rounded to TF32.
_INPUT_BITS = {"float16": (5, 10), "bfloat16": (8, 7), "float32": (8, 10)}
_BLOCK_SCORES = {"cpu": 2**19, "cuda": 2**25}  # What fits a CPU's cache, and what fills a GPU.
_MIN_BLOCK_POINTS = 64
# XLA is faster with fewer points than this, if the centroids have more elements than this.
_IDLE_NARROW_SEARCH, _IDLE_WIDE_SEARCH = (2**16, 2**8), (2**13, 2**17)


def best_match(
    points: jax.Array, centroids: jax.Array, center: jax.Array, precision: str
) -> tuple[jax.Array, jax.Array]:
    """Each point's lowest score and its label. Scores order centroids as their distances do."""
    x = points.astype(centroids.dtype)
    width = x.shape[1]
    if isinstance(width, int) and width <= _MAX_NARROW_WIDTH:
        scores = sum((x[:, None, i] - centroids[:, i]) ** 2 for i in range(width))
    else:
        c = centroids - center
        scores = jnp.sum(c * c, -1) / 2 - jnp.matmul(x - center, c.T, precision=precision)
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    return scores.min(-1), lax.argmin(scores, 1, jnp.int32)


def check_kernel(problem: Problem) -> Rejection | None:
    return _check_support(problem) or _check_speed(problem)


def _check_speed(problem: Problem) -> Rejection | None:
    """A block takes its points through all of the centroids, so few points leave the card idle."""
    sizes = problem.sizes
    is_narrow = sizes["d"] <= _MAX_NARROW_WIDTH
    points, elements = _IDLE_NARROW_SEARCH if is_narrow else _IDLE_WIDE_SEARCH
    has_few_points = problem.elements < points * sizes["d"]
    if problem.platform == "cuda" and has_few_points and sizes["k"] * sizes["d"] > elements:
        return slower("few points do not fill the card")
    return None


def _check_support(problem: Problem) -> Rejection | None:
    points, centroids = problem.avals[:2]
    precision = problem.options["precision"]
    if problem.sizes["d"] <= _MAX_NARROW_WIDTH:
        return check_handler(problem)
    if (problem.platform, _WIDE_TARGET) not in _native.TARGETS or points.dtype == jnp.float64:
        return unsupported(f"only tensor cores take over {_MAX_NARROW_WIDTH} coordinates")
    is_exact = points.dtype.itemsize == 2 and centroids.dtype == points.dtype
    if not is_exact and not arguments.allows_tf32(precision):
        return unsupported(f"TF32 is less exact than the precision {precision!r}")
    return templates.check_target(problem, _WIDE_TARGET)


def by_kernel(problem: Problem, points: jax.Array, centroids: jax.Array) -> jax.Array:
    n, width = points.shape[2:]
    types = {"labels": jax.ShapeDtypeStruct((max(len(points), len(centroids)), 1, n), jnp.int32)}
    if width > _MAX_NARROW_WIDTH:
        prepare = functools.partial(prepare_for_tensor_cores, points.dtype)
        operands = {"points": points, **jax.vmap(jax.vmap(prepare))(centroids)}
        kernels = functools.partial(plan.wide_search, points.dtype, width)
        return templates.call_templates(problem, _WIDE_TARGET, kernels, operands, types, {})[
            "labels"
        ]
    padded_width = _MAX_NARROW_WIDTH if width > _MAX_NARROW_WIDTH // 2 else _MAX_NARROW_WIDTH // 2
    padded = _pad(centroids.astype(accum_dtype(points.dtype)), -2, _NARROW_MULTIPLE, jnp.inf)
    operands = {"points": points, "centroids": _pad(padded, -1, padded_width, 0)}
    return call_target(TARGET, operands, types, {})["labels"]


def prepare_for_tensor_cores(dtype: np.dtype, centroids: jax.Array) -> Arrays:
    """The centred, rounded and padded centroids, their biases, and what the second look needs.

    The kernel centres float32 points. 16-bit points are exact as they are, so their centre goes
    into the bias instead.
    """
    is_16_bit = dtype.itemsize == 2
    chunk_width = _CHUNK_BYTES // dtype.itemsize
    c = centroids.astype(jnp.float32)
    center = jnp.zeros_like(c[0]) if is_16_bit and centroids.dtype == dtype else center_of(c)
    exact = {"exact_centroids": c, "is_crowded": are_crowded(c - center)}
    c -= center
    if dtype == jnp.float16:
        largest = float(jnp.finfo(dtype).max)
        c = jnp.clip(c, -largest, largest)
    c = lax.reduce_precision(c, *_INPUT_BITS[dtype.name])
    bias = -jnp.sum(c * (c / 2 + center * is_16_bit), -1)
    operands = {
        "centroids": _pad(_pad(c.astype(dtype), -2, _TILE, 0), -1, chunk_width, 0),
        "bias": _pad(bias, -1, _TILE, -jnp.inf),
        **exact,
    }
    return operands if is_16_bit else operands | {"center": _pad(center, -1, chunk_width, 0)}


def _pad(x: jax.Array, axis: int, multiple: int, value: float) -> jax.Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths, constant_values=value)


def by_blocks(problem: Problem, points: jax.Array, centroids: jax.Array) -> jax.Array:
    max_scores = _BLOCK_SCORES[problem.platform] // max(len(points), len(centroids))
    if problem.platform == "cuda" and problem.sizes["d"] <= _MAX_NARROW_WIDTH:
        max_scores = points.size * centroids.size  # XLA fuses these scores, and stores none.
    search = functools.partial(_search_in_blocks, max_scores, problem.options["precision"])
    widened = centroids.astype(accum_dtype(points.dtype))
    labels = jnp.vectorize(search, signature="(n,d),(k,d)->(n)")(points, widened)
    return second_look.refined(points, widened, labels)


def _search_in_blocks(
    max_scores: int, precision: str, points: jax.Array, centroids: jax.Array
) -> jax.Array:
    n = len(points)
    center = center_of(centroids)
    block_size = min(max(max_scores // max(centroids.shape), _MIN_BLOCK_POINTS), n)
    if block_size == n:
        return best_match(points, centroids, center, precision)[1]

    def label_block(i: jax.Array, labels: jax.Array) -> jax.Array:
        start = jnp.minimum(i * block_size, n - block_size)
        block = lax.dynamic_slice_in_dim(points, start, block_size)
        _, block_labels = best_match(block, centroids, center, precision)
        return lax.dynamic_update_slice_in_dim(labels, block_labels, start, 0)

    labels = jnp.zeros_like(points[:, 0], jnp.int32)
    return lax.fori_loop(0, -(-n // block_size), label_block, labels)
