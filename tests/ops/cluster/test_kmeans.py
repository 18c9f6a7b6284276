"""`nearest_centroid` on wide points, and `kmeans`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial
import sklearn.cluster
import sklearn.datasets
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.helpers import ON_GPU, collectives, kernel_calls

import jaxkern as jk
from jaxkern.testing._compare import assert_close, widened

rng = np.random.default_rng


def key(seed=0):
    return jax.random.key(seed)


def blobs(n, width, k, spread=0.05):
    truth = np.arange(n) % k
    centres = rng(0).normal(size=(k, width))
    return np.float32(centres[truth] + spread * rng(1).normal(size=(n, width))), truth


def same_partition(a, b):
    return len(set(zip(np.asarray(a), b, strict=True))) == len(set(np.asarray(a))) == len(set(b))


@pytest.mark.parametrize(
    ("n", "width", "k"), [(1, 9, 1), (129, 33, 130), (1000, 128, 300), (300, 777, 257)]
)
@pytest.mark.parametrize(
    "dtypes", [("float16",) * 2, ("bfloat16",) * 2, ("bfloat16", "float32"), ("float32",) * 2]
)
def test_wide_points_get_a_nearest_centroid(n, width, k, dtypes):
    points, centroids = (
        jnp.asarray(rng(i).normal(2, 1, (count, width)), dtypes[i])
        for i, count in enumerate((n, k))
    )
    compiled = jax.jit(jk.nearest_centroid).lower(points, centroids).compile()
    assert bool(kernel_calls(compiled.as_text())) == ON_GPU
    labels, squared = compiled(points, centroids)
    exact = scipy.spatial.distance.cdist(widened(points), widened(centroids), "sqeuclidean")
    assert_close(squared, exact[np.arange(n), labels], 1e-5)
    slack = 1e-5 if dtypes[1] != "float32" else 1e-3 if dtypes[0] == "float32" else 5e-3
    assert (squared <= exact.min(1) * (1 + slack)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)])
@pytest.mark.parametrize(
    ("width", "k", "dtype"),
    [(24, 5, "float16"), (128, 700, "bfloat16"), (136, 129, "bfloat16"), (256, 300, "float16")],
)
def test_enough_16_bit_points_to_fill_a_card(width, k, dtype, in_axes):
    """Small integers have exact scores, and ties."""
    points, centroids = (rng(n).integers(-2, 3, (2, n, width)) for n in (40_001, k))
    args = [x if axis == 0 else x[0] for x, axis in zip((points, centroids), in_axes, strict=True)]
    operands = [jnp.asarray(x, dtype) for x in args]
    compiled = jax.jit(jax.vmap(jk.nearest_centroid, in_axes)).lower(*operands).compile()
    assert kernel_calls(compiled.as_text())
    labels, _ = compiled(*operands)
    x, c = map(np.float32, args)
    np.testing.assert_array_equal(labels, ((c * c).sum(-1)[..., None, :] - 2 * x @ c.mT).argmin(-1))


@pytest.mark.parametrize("choice", ["kernel", "reference"])
def test_the_highest_precision_resolves_close_centroids(choice):
    direction = rng(0).normal(size=64)
    centroids = np.float32([-direction] * 3 + [direction + 0.01 * e for e in np.eye(64)[:2]])
    with jax.default_matmul_precision("highest"), jk.implementation(choice):
        assert jk.nearest_centroid(centroids[3:], centroids)[0].tolist() == [3, 4]


@pytest.mark.parametrize("width", [2, 64])
@pytest.mark.parametrize("choice", ["kernel", "reference"])
def test_ties_nan_and_an_outlier(width, choice):
    centroids = np.float32(rng(0).integers(-99, 99, (200, width)))
    centroids[150], centroids[0], centroids[14] = centroids[9], np.nan, 1e9
    points = np.stack([centroids[9], centroids[199], np.full(width, np.nan, np.float32)])
    with jk.implementation(choice):
        labels, squared = jk.nearest_centroid(points, centroids)
    assert labels.tolist() == [9, 199, 0]
    np.testing.assert_array_equal(squared, [0, 0, np.nan])


@pytest.mark.parametrize("choice", ["kernel", "reference"])
def test_many_points_are_searched_in_pieces(choice):
    points, centroids = (np.float32(rng(n).normal(size=(n, 9))) for n in (70_001, 1001))
    with jax.default_matmul_precision("highest"), jk.implementation(choice):
        compiled = jax.jit(jk.nearest_centroid).lower(points, centroids).compile()
    assert not re.search(r"70001,1001|1001,70001", compiled.as_text())
    distances, _ = scipy.spatial.KDTree(centroids).query(points)
    assert_close(compiled(points, centroids)[1], distances**2, 1e-5)


def test_derivatives_of_wide_points():
    points, centroids = blobs(40, 20, 5)[0], np.float32(rng(0).normal(size=(5, 20)))

    def reference(x, c):
        return jnp.sum((x[:, None] - c) ** 2, -1).min(1)

    jk.testing.check(
        lambda x, c: jk.nearest_centroid(x, c)[1],
        *(points, centroids),
        reference=reference,
        transforms=["grad", "jvp", "hessian"],
    )


@pytest.mark.parametrize(("name", "k"), [("digits", 10), ("iris", 3)])
@pytest.mark.parametrize("tol", [1e-4, 0.1])
def test_scikit_learns_fit_from_the_same_centroids(name, k, tol):
    points = getattr(sklearn.datasets, f"load_{name}")().data
    initial = points[:: len(points) // k][:k] + rng(0).normal(0, 0.01, (k, points.shape[1]))
    expected = sklearn.cluster.KMeans(k, init=initial, n_init=1, tol=tol).fit(points)
    with jax.default_matmul_precision("highest"):
        fit = jk.kmeans(key(), points, k, init=initial, tol=tol)
    np.testing.assert_array_equal(fit.labels, expected.labels_)
    assert_close((fit.centroids, fit.inertia), (expected.cluster_centers_, expected.inertia_), 1e-5)
    assert (fit.steps, fit.converged) == (expected.n_iter_, True)


@pytest.mark.parametrize("width", [3, 64])
@pytest.mark.parametrize(("dtype", "offset"), [("float32", 0), ("float32", 1e4), ("float16", 50)])
def test_blobs_are_found_however_far_from_the_origin(width, dtype, offset):
    points, truth = blobs(3000, width, 6, 0.02)
    fit = jk.kmeans(key(), jnp.asarray(points + offset, dtype), 6)
    assert fit.converged and same_partition(fit.labels, truth)
    assert fit.centroids.dtype == jnp.float32
    assert_close(np.asarray(fit.centroids)[fit.labels] - offset, points, 0.1)


def test_seeding_is_as_good_as_scikit_learns():
    points = sklearn.datasets.load_digits().data
    seed = jax.vmap(lambda key: jk.kmeans(key, points, 30, max_steps=0))
    fits = seed(jax.random.split(key(), 20))
    theirs = [sklearn.cluster.kmeans_plusplus(points, 30, random_state=i)[0] for i in range(20)]
    inertias = [scipy.spatial.distance.cdist(points, c, "sqeuclidean").min(1).sum() for c in theirs]
    assert fits.inertia.mean() == pytest.approx(np.mean(inertias), rel=0.02)
    assert not fits.converged.any()


def test_restarts_and_leading_axes_equal_separate_fits():
    points, keys = np.float32(rng(0).normal(size=(3, 500, 2))), jax.random.split(key(), 3)
    for together, data in (
        (jax.vmap(lambda key: jk.kmeans(key, points[0], 7))(keys), [points[0]] * 3),
        (jk.kmeans(key(), points, 7), points),
    ):
        alone = [jk.kmeans(key, x, 7) for key, x in zip(keys, data, strict=True)]
        assert len({int(fit.steps) for fit in alone}) > 1
        assert_close(together, jax.tree.map(lambda *x: np.stack(x), *alone), 1e-5)


def test_an_empty_cluster_keeps_its_centroid():
    fit = jk.kmeans(key(), np.array([[0], [2]], np.uint8), 2, init=np.array([[3], [50]]))
    assert fit.centroids.tolist() == [[1], [50]]


def test_fewer_distinct_points_than_clusters():
    fit = jk.kmeans(key(), np.float32([[1, 1], [5, 5]] * 4), 4)
    assert (fit.inertia, fit.converged) == (0, True)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_point_that_is_not_finite_is_reported(poison):
    points = blobs(50, 2, 3)[0]
    points[7, 1] = poison
    fit = jk.kmeans(key(), points, 3)
    assert not fit.converged and not np.isfinite(fit.inertia)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("width", [3, 20])
def test_sharded_points_exchange_only_sums(kind, width):
    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu"))
    points, truth = blobs(1004, width, 5)
    placed = jax.device_put(points, NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda x: jk.kmeans(key(), x, 5)).lower(placed).compile()
        fit = jax.device_get(compiled(placed))
    assert same_partition(fit.labels, truth)
    assert set(collectives(compiled.as_text())) == {"all-reduce"}
    assert not re.search(r"\b(1004|251)\b[^=]* all-reduce", compiled.as_text())
