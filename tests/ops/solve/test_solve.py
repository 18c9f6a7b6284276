"""Linear systems by mixed-precision refinement."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax
from support.helpers import ON_GPU, compiled_text

import jaxkern as jk
from jaxkern.testing._compare import assert_close

rng = np.random.default_rng


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


N = 1500 if ON_GPU else 200


def conditioned(condition, seed=0, n=N, spacing=np.geomspace):
    left, right = (np.linalg.qr(rng(seed + i).normal(size=(n, n)))[0] for i in (0, 1000))
    return left * spacing(1, 1 / condition, n) @ right.T


def backward_error(a, x, b):
    a, x = a.astype(np.longdouble), np.asarray(x).astype(np.longdouble)
    return np.max(
        np.abs(b - a @ x).max(0) / (np.abs(a).sum(1).max() * np.abs(x).max(0) + np.abs(b).max(0))
    )


def assert_as_good_as_lapack(a, b):
    solution = jk.solve(a, b)
    lapack = scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b)
    assert solution.converged and solution.residual < 1e-14
    assert backward_error(a, solution.value, b) <= 10 * backward_error(a, lapack, b)
    return solution


@pytest.mark.quick(6)
@pytest.mark.parametrize("condition", [1e2, 1e4, 1e6, 1e10, 1e14])
@pytest.mark.parametrize("spacing", [np.geomspace, np.linspace])
@pytest.mark.parametrize("choice", ["kernel", "reference"])
def test_backward_error(x64, condition, spacing, choice):
    with jk.implementation(choice):
        solution = assert_as_good_as_lapack(
            conditioned(condition, spacing=spacing),
            rng(2).normal(size=(N, 2 if spacing is np.geomspace else 9)),
        )
    assert (solution.steps > 0) == (choice == "kernel")
    if condition == 1e10 and spacing is np.geomspace and choice == "kernel":
        assert solution.steps == 4  # It gives up at the first verdict.


def test_refinement_alone_solves_a_well_conditioned_system(x64, monkeypatch):
    lu = lax.linalg.lu
    monkeypatch.setattr(lax.linalg, "lu", lambda a: lu(a * (np.nan if a.dtype == float else 1)))
    scales = 10.0 ** rng(0).uniform(-100, 100, (2, N + 1))
    a = conditioned(1e2, n=N + 1)
    for rows, columns in (1, 1), (1e-30, 1), (scales[0][:, None], 1), (1e20, scales[1] ** 0.1):
        assert_as_good_as_lapack(rows * a * columns, (rows * rng(1).normal(size=(N + 1, 1)))[:, 0])


@pytest.mark.parametrize("choice", ["kernel", "reference"])
def test_singular_and_broken_matrices_do_not_converge(x64, choice):
    low_rank = rng(0).normal(size=(N, N - 1)) @ rng(1).normal(size=(N - 1, N))
    repeated, poisoned = conditioned(10), conditioned(10)
    repeated[5], poisoned[3, 3] = repeated[6], np.nan
    with jk.implementation(choice):
        for a in low_rank, repeated, poisoned, np.zeros((N, N)):
            assert not jk.solve(a, np.stack([np.ones(N), a @ np.ones(N)], 1)).converged
            assert not jk.solve(a, np.zeros((N, 2))).converged


def test_a_large_system_whose_right_hand_sides_join_its_lu(x64):
    n = 1030
    rows = 10.0 ** rng(0).uniform(-100, 100, (n, 1))
    a, b = rows * conditioned(1e6, n=n), rows * rng(1).normal(size=(n, 2))
    assert_as_good_as_lapack(a, b)
    gradient = jax.grad(lambda b: jk.solve(a, b).value.sum())(b)
    assert_close(gradient * rows, np.linalg.solve((a / rows).T, np.ones((n, 2))), 1e-8)
    b[3, 1] = np.nan
    assert_close(jk.solve(a, b).value[:, 0], np.linalg.solve(a / rows, (b / rows)[:, 0]), 1e-8)
    a[5] = a[6]
    assert not jk.solve(a, b[:, 0]).converged


def test_a_zero_right_hand_side_a_batch_and_no_rows(x64):
    a, b = np.stack([np.eye(5), conditioned(1e12, n=5)]), np.stack([np.zeros(5), np.ones(5)])
    solution = jk.solve(a, b)
    assert solution.converged.all() and not solution.value[0].any()
    assert_close(solution.value[1], np.linalg.solve(a[1], b[1]), 1e-3)
    assert jk.solve(np.zeros((0, 0)), np.zeros(0)).converged


@pytest.mark.parametrize(
    ("choice", "condition"), [("kernel", 10), ("kernel", 1e7), ("reference", 10)]
)
def test_derivatives_of_solve(x64, choice, condition):
    args = conditioned(condition, n=64), rng(0).normal(size=64)

    def derivatives(solve):
        def of(a, b):
            loss = lambda a, b: jnp.sum(solve(a, b) ** 2)  # noqa: E731
            return jax.jvp(jax.grad(loss, (0, 1)), (a, b), (a.T, b))

        return jax.jit(of)

    with jk.implementation(choice):
        found = derivatives(lambda a, b: jk.solve(a, b).value)(*args)
    assert_close(found, derivatives(jnp.linalg.solve)(*args), 1e-12 * condition)


def test_the_gradient_reuses_the_factors(x64):
    value = lambda a, b: jk.solve(a, b).value.sum()  # noqa: E731
    with jk.implementation("reference"):
        assert compiled_text(jax.grad(value), jnp.eye(8), jnp.ones(8)).count('getrf_ffi"') == 1
    hlo = compiled_text(jax.grad(value), jnp.eye(8), jnp.ones(8))
    assert len([line for line in hlo.splitlines() if 'getrf_ffi"' in line and "(f32" in line]) == 4


def test_explain_names_the_factorisation(x64):
    args = jax.ShapeDtypeStruct((20_000, 20_000), float), jax.ShapeDtypeStruct((20_000,), float)
    with jk.implementation("auto"):
        assert (
            "a 16-bit LU, refined" if ON_GPU else "because a 16-bit LU needs a GPU"
        ) in jk.explain(jk.solve, *args)
        assert "a float64 LU" in jk.explain(jk.solve, jnp.eye(3), jnp.ones(3))
