"""Data of several scales, and the same accuracy and meaning on every path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxkern as jk

rng = np.random.default_rng
WIDE = np.int64(1) << 32


@pytest.mark.parametrize("choice", ["kernel", "reference"])
@pytest.mark.parametrize("far", [32, 2], ids=["half", "two"])
def test_two_distant_groups_of_centroids(choice, far):
    centroids = np.float32(rng(0).normal(size=(64, 32)) + 1e4 * (np.arange(64) < far)[:, None])
    points = np.float32(centroids[np.arange(1000) % 64] + rng(1).normal(0, 0.5, (1000, 32)))
    with jk.implementation(choice):
        labels, _ = jk.nearest_centroid(points, centroids)
    np.testing.assert_array_equal(labels, cdist(points, centroids).argmin(1))


@pytest.mark.parametrize("by_kernels", [False, True])
def test_each_leaf_converges_on_its_own_scale(by_kernels):
    axpy = (
        (lambda a, x, y: a * x + y)
        if not by_kernels
        else jk.elementwise(
            "template <class T> __device__ T f(T a, T x, T y) { return a * x + y; }", "f"
        )
    )

    def small(p):
        def step(x):
            return axpy(0.5, x[0], 1e6 * p), axpy(0.9, x[1], 0.1 * p)

        return jk.fixed_point(step, (2e6, 0.0)).value[1]

    found = jax.jit(lambda p: (small(p), jax.jacfwd(small)(p), jax.grad(small)(p)))(1.0)
    np.testing.assert_allclose(found, 1, 1e-4)


def test_a_leaf_that_the_parameter_does_not_reach_directly():
    def first(a):
        return jk.fixed_point(lambda u: (u[1] / 2 + a, u[0] / 2), (0.0, 0.0)).value[0]

    np.testing.assert_allclose([jax.grad(first)(1.0), jax.jacfwd(first)(1.0)], 4 / 3, 1e-5)


def test_a_long_segment_among_many():
    with jk.implementation("auto"):
        mean = jk.segment_mean(jnp.full(2**21, 0.1), jnp.zeros(2**21, jnp.int32), 2**16)[0]
    np.testing.assert_allclose(mean, 0.1, 1e-4)


def test_numpys_wide_integers_do_not_wrap():
    ids = np.array([1, 1, 2, 2]) * WIDE
    ones = jnp.ones((4, 1))
    assert jk.causal_conv1d(ones, ones[:2], segment_ids=ids)[0].ravel().tolist() == [1, 2, 1, 2]
    y, _ = jk.selective_scan(ones, ones, 0 * ones[:1], ones, ones, segment_ids=ids)
    assert y.ravel().tolist() == [1, 2, 1, 2]
    assert jk.segment_sum(ones[:, 0], np.array([0, WIDE, 1, -WIDE]), 2).tolist() == [1, 1]
    labels = np.array([WIDE + 1, WIDE - 100, -100, 0])
    losses = jk.cross_entropy(jnp.zeros((4, 2)), labels)
    np.testing.assert_allclose(losses, [np.nan, np.nan, 0, np.log(2)], 1e-6)
    assert jk.cross_entropy(jnp.zeros((4, 2)), labels, ignore_index=int(WIDE + 1))[0] == 0
    tokens = jk.sample(jax.random.key(0), jnp.zeros((64, 4)), top_k=np.full(64, WIDE + 1))
    assert set(tokens.tolist()) == {0, 1, 2, 3}
    with pytest.raises(ValueError, match="x has values that do not fit int32"):
        jk.top_k(ids, 1)


@pytest.mark.parametrize("form", ["array", "traced"])
def test_a_scale_means_the_same_in_any_form(form):
    q, k, v = (jnp.asarray(3 * rng(i).normal(size=(1, 64, 2, 64)), jnp.bfloat16) for i in range(3))

    def passes(attend, scale, *args):
        out, pull = jax.vjp(lambda *x: attend(*x[:3], scale=x[3] if x[3:] else scale), *args)
        return out, *pull(out / out)

    def errors(found):
        pairs = zip(found, exact, strict=False)
        return np.array([np.linalg.norm(np.float32(a) - b) / np.linalg.norm(b) for a, b in pairs])

    with jax.default_matmul_precision("highest"):
        exact = passes(jax.nn.dot_product_attention, None, *map(np.float32, (q, k, v, 0.17)))
    as_number = errors(passes(jk.dot_product_attention, 0.17, q, k, v))
    if form == "array":
        found = errors(passes(jk.dot_product_attention, jnp.array(0.17), q, k, v))
    else:
        found = errors(passes(jk.dot_product_attention, None, q, k, v, jnp.array(0.17)))
        assert found[4] < 0.1
    assert (found[:4] < 2 * as_number).all()
