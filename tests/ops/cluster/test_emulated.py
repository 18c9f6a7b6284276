"""This family's CUDA kernels, run by the emulator so that they are tested with no GPU."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import oracles
from support.emulation import each_thread_order, load_kernels

from jaxkern._ops.cluster import search

module = load_kernels(__file__)
pytestmark = pytest.mark.on_cpu
rng = np.random.default_rng


@pytest.mark.parametrize(
    ("width", "slots"), [(33, 2), (100, 3)], ids=["points stay", "points stream"]
)
@each_thread_order
def test_nearest_centroid(width, slots):
    points, centroids = (np.float32(1000 + rng(n).integers(-9, 9, (n, width))) for n in (131, 140))
    centroids[135], points[0] = centroids[2], centroids[2]
    kernel = module.kernel(
        "nearest",
        "x(n,d), centroids(k,p), bias(k), centre(p) -> labels(n):int32",
        grid=2,
        block=256,
        shared_bytes=(3 + slots) * 128 * 128,
        constants={"slots": slots},
        arguments="x, centroids, bias, centre, labels, n, d, k, p, slots",
    )
    prepared = search.prepare_for_tensor_cores(points.dtype, jnp.asarray(centroids))
    labels = kernel(points, *(prepared[name] for name in ("centroids", "bias", "center")))
    np.testing.assert_array_equal(labels, oracles.nearest_centroid(np, points, centroids)[0])


@pytest.mark.quick(1)
@pytest.mark.parametrize("point_stages", [1, 2])
@each_thread_order
def test_the_pipelined_search(point_stages):
    points, centroids = (np.float16(rng(n).integers(-9, 9, (n, 72))) for n in (531, 140))
    centroids[135], points[0] = centroids[2], centroids[2]
    kernel = module.kernel(
        "pipelined",
        "x(n,d), centroids(k,128), bias(k):float32 -> labels(n):int32",
        grid=2,
        block=384,
        shared_bytes=(8 * point_stages + 2 * 3) * 8192 + 256,
        arguments=f"x, centroids, bias, labels, n, d, k, {point_stages}, 3",
    )
    prepared = search.prepare_for_tensor_cores(points.dtype, jnp.asarray(centroids))
    labels = kernel(points, prepared["centroids"], prepared["bias"])
    expected, _ = oracles.nearest_centroid(np, np.float32(points), np.float32(centroids))
    np.testing.assert_array_equal(labels, expected)


@each_thread_order
def test_nearest_of_narrow_points():
    points, centroids = (np.float32(rng(n).integers(-9, 9, (n, 3))) for n in (1100, 600))
    signature = "x(n,d), centroids(k,4) -> labels(n):int32"
    kernel = module.kernel("nearest_narrow", signature, grid=2, block=128)
    labels = kernel(points, np.pad(centroids, [(0, 0), (0, 1)]))
    np.testing.assert_array_equal(labels, oracles.nearest_centroid(np, points, centroids)[0])


def test_second_look():
    kernel = module.kernel(
        "second_look",
        "x(n,d), centroids(k,d), is_crowded(k):bool, first(n):int32 -> labels(n):int32",
        grid=2,
        block=256,
        arguments="x, centroids, is_crowded, labels, n, d, k",
        in_place={"labels": "first"},
    )
    rng = np.random.default_rng(0)
    is_far = np.arange(70) >= 30
    centroids = np.float32(rng.normal(size=(70, 9)) + 1e4 * is_far[:, None])
    own = np.arange(300, dtype=np.int32) % 70
    points = np.float32(centroids[own] + rng.normal(0, 0.01, (300, 9)))
    np.testing.assert_array_equal(kernel(points, centroids, is_far, np.minimum(own, 30)), own)
