"""Every op under JAX's own checks and modes, and with batches that only `vmap` knows."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import kernel_calls, oracle_result, three_passes
from support.table import each_main_op

import jaxkern as jk
from jaxkern.testing._compare import assert_close, tolerance_for
from jaxkern.testing._transforms import pullback

rng = np.random.default_rng


def normal(*shape, seed=0):
    return jnp.asarray(np.float32(rng(seed).normal(size=shape)))


def mapped(entry, args):
    return jax.vmap(entry.op, tuple(0 if i in entry.batched else None for i in range(len(args))))


@pytest.mark.quick(4)
@each_main_op
@pytest.mark.parametrize("choice", ["kernel", "reference"])
def test_strict_promotion(entry, choice):
    args = entry.arguments(dtype=jnp.bfloat16, parameter_dtype=jnp.float32)
    expected = oracle_result(entry, three_passes, *args)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jk.implementation(choice),
    ):
        found = jax.jit(three_passes(entry.op))(*args)
    assert_close(found, expected, 2 * tolerance_for(args))


@pytest.mark.quick(3)
@each_main_op
@pytest.mark.parametrize("mode", ["debug_infs", "compile_time"])
def test_an_eager_gradient(entry, mode):
    args = entry.arguments()
    context = jax.debug_infs(True) if mode == "debug_infs" else jax.ensure_compile_time_eval()
    with context:
        found = pullback(entry.op)(*args)
    assert_close(found, oracle_result(entry, pullback, *args), tolerance_for(args))


def test_loops_and_sampling_pass_the_checks():
    with contextlib.ExitStack() as stack:
        for check in jax.debug_infs(True), jax.debug_nans(True), jax.numpy_rank_promotion("raise"):
            stack.enter_context(check)
        stack.enter_context(jax.numpy_dtype_promotion("strict"))
        assert jax.grad(lambda a: jk.fixed_point(lambda x: x / 2 + a, 0.0).value)(1.0) > 1.999
        assert jk.sample(jax.random.key(0), jnp.eye(3), temperature=0).tolist() == [0, 1, 2]
        assert jk.kmeans(jax.random.key(0), jnp.array([[0.0], [1], [10], [11]]), 2).inertia == 1


@pytest.mark.quick(4)
@each_main_op
def test_a_symbolic_batch_from_vmap(entry):
    args = entry.arguments((2, 3))
    (batch,) = jax.export.symbolic_shape("b")
    types = [
        jax.ShapeDtypeStruct((batch, *x.shape[1:]) if i in entry.batched else x.shape, x.dtype)
        for i, x in enumerate(args)
    ]
    with jk.implementation("auto"):
        exported = jax.export.export(jax.jit(mapped(entry, args)))(*types)
    assert_close(exported.call(*args), oracle_result(entry, three_passes, *args)[0], 1e-4)


@pytest.mark.quick(4)
@each_main_op
def test_an_empty_batch_from_vmap(entry):
    args = [x[:0] if i in entry.batched else x for i, x in enumerate(entry.arguments((2, 3)))]
    value, tangents, gradients = jax.jit(three_passes(mapped(entry, args)))(*args)
    assert all(len(x) == 0 for x in jax.tree.leaves((value, tangents)))
    assert gradients and not any(np.any(x) for x in gradients)


def test_sampling_from_an_empty_batch():
    assert jax.vmap(lambda x: jk.sample(jax.random.key(0), x))(jnp.zeros((0, 4))).shape == (0,)


ids, fixed = np.int32([2, 0, 2, 5, 1, 1]), np.float32(rng(1).uniform(0.1, 0.9, (6, 4)))
LINEAR_MAPS = {
    "segment_sum": lambda x: jk.segment_sum(x, ids, 3),
    "segment_mean": lambda x: jk.segment_mean(x, ids, 3),
    "aggregate": lambda x: jk.aggregate(jk.Graph.from_edges(ids, ids[::-1], 6), x, reduce="mean"),
    "linear_scan": lambda x: jk.linear_scan(fixed, x, axis=0, initial=x[0]),
    "selective_scan": lambda x: jk.selective_scan(x, fixed, -fixed[:4], fixed, fixed)[0],
    "causal_conv1d": lambda x: jk.causal_conv1d(x, fixed[:3])[0],
    "rms_norm": lambda x: jk.rms_norm(fixed, x[0]),
    "attention": lambda x: jk.dot_product_attention(fixed[:, None], fixed[:, None], x[:, None]),
    "fuse": lambda x: jax.vmap(jk.fuse(lambda row: 2 * row[::-1] - row))(x),
}


@pytest.mark.parametrize("name", LINEAR_MAPS)
def test_a_linear_op_transposes(name):
    f, x = LINEAR_MAPS[name], normal(6, 4)
    with jax.default_matmul_precision("highest"):
        y = jax.jit(f)(x)
        cotangent = normal(*y.shape, seed=2)
        transposed = jax.jit(lambda c: jax.linear_transpose(f, x)(c)[0])
        np.testing.assert_allclose(np.vdot(transposed(cotangent), x), np.vdot(cotangent, y), 1e-4)
        if name not in ("attention", "fuse"):
            assert f"{name}_vjp" in kernel_calls(transposed.lower(cotangent).as_text())


def test_an_op_that_is_not_linear_does_not():
    with pytest.raises((RuntimeError, AssertionError)):
        jax.linear_transpose(jk.softmax, normal(4))(normal(4))


def test_gmres_through_aggregate():
    graph = jk.Graph.from_edges(jnp.array([0, 1, 1, 2]), jnp.array([1, 0, 2, 1]), 3)
    x, _ = jax.scipy.sparse.linalg.gmres(
        lambda v: 3 * v - jk.aggregate(graph, v), jnp.arange(1.0, 4)
    )
    np.testing.assert_allclose(x, np.array([17, 30, 31]) / 21, 1e-3)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jax.vmap(jk.fuse(lambda a: 2 * a))(x),
        lambda x: jk.elementwise("__device__ float f(float x) { return x; }", "f")(x),
        jk.softmax,
        lambda x: jk.top_k(x, 2)[0],
    ],
    ids=["fuse", "elementwise", "softmax", "top_k"],
)
def test_weak_types_are_kept(f):
    half = jnp.ones(2, jnp.bfloat16)
    assert (f(jnp.full(2, 1.0)) * half).dtype == jnp.bfloat16
    assert (f(jnp.ones(2, jnp.float32)) * half).dtype == jnp.float32


def test_public_pytrees_are_serialised():
    def program(graph, x):
        fit = jk.kmeans(jax.random.key(0), x[:, None], 1)
        return jk.aggregate(graph, x), fit, jk.fixed_point(lambda y: y / 2 + 1, 0.0)

    args = jk.Graph.from_edges(jnp.array([0]), jnp.array([1]), 2), jnp.array([3.0, 5.0])
    with jk.implementation("reference"):
        stored = jax.export.export(jax.jit(program))(*args).serialize()
    sums, fit, solution = jax.export.deserialize(stored).call(*args)
    assert sums.tolist() == [0, 3] and fit.centroids == 4 and solution.converged
