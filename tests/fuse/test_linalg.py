"""Linear algebra in `jk.fuse`, against SciPy in float64, and beside the errors of LAPACK."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax
from support.fused import laid_out, run_fused

import jaxkern as jk

CASES = [
    ("thread", 1, "float32"),
    ("thread", 3, "float32"),
    ("thread", 4, "complex64"),
    ("chosen", 5, "float64"),
    ("lanes", 7, "complex64"),
    ("warp", 12, "float32"),
    ("block", 9, "float64"),
    ("chosen", 33, "float32"),
]
cases = pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))


def normal(shape, dtype, seed=0):
    parts = np.random.default_rng(seed).normal(size=(2, *shape))
    return (parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def run(f, case, *args):
    layout, _, dtype = case
    with laid_out(layout), jax.enable_x64(dtype == "float64"):
        return run_fused(jax.vmap(jk.fuse(f)), *args)


def assert_within_ulps(found, expected, case, scale=None):
    """LAPACK's own tests allow 30 times the size, in units of the matrix's norm."""
    _, size, dtype = case
    for i, (x, y) in enumerate(zip(found, expected, strict=True)):
        unit = np.finfo(dtype).eps * (abs(y).max() if scale is None else scale[i])
        assert abs(x - y).max() <= 6 * (size + 1) * unit, f"item {i}"


def hard_matrices(rows, columns, dtype):
    """Random; graded; of rank one; with equal singular values; zero; huge; and tiny."""
    a = normal((7, rows, columns), dtype)
    a[1] *= np.logspace(0, -12, columns)
    a[2] = np.outer(a[2, :, 0], a[2, 0])
    a[3] = np.eye(rows, columns)[::-1]
    a[4] = 0
    a[5] *= 1e30
    a[6] *= 1e-30
    return a


def wide(a):
    return a.astype(np.result_type(a, np.float64))


@pytest.mark.quick(2)
@cases
def test_lu_has_lapacks_pivots(case):
    _, n, dtype = case
    matrices = [normal((5, *shape), dtype) for shape in [(n, n), (n + 2, n), (n, n + 1)]]
    matrices[0][0, 0, 0] = 0

    def factor(*matrices):
        results = [lax.linalg.lu(a) for a in matrices]
        return results, lax.linalg.lu_pivots_to_permutation(results[1][1], n + 2)

    results, permutation = run(factor, case, *matrices)
    np.testing.assert_array_equal(permutation, results[1][2])
    for a, (lu, pivots, order) in zip(matrices, results, strict=True):
        expected = [scipy.linalg.lapack.get_lapack_funcs("getrf", [x])(x)[1] for x in wide(a)]
        np.testing.assert_array_equal(pivots, expected)
        lower = np.tril(wide(lu), -1)[:, :, :n] + np.eye(len(a[0]), n)
        product = lower @ np.triu(lu)[:, :n]
        assert_within_ulps(product, np.take_along_axis(a, order[:, :, None], 1), case)


@pytest.mark.slow
@pytest.mark.quick(2)
@cases
def test_solves_and_what_is_built_on_them(case):
    _, n, dtype = case
    a, b = (
        normal((4, n, n), dtype) + 3 * n**0.5 * np.eye(n, dtype=dtype)[::-1],
        normal((4, n), dtype),
    )
    definite = a @ adjoint(a)

    def solves(a, definite, b):
        junk = definite + 9 * jnp.triu(a, 1)
        return (
            jnp.linalg.solve(a, b),
            jnp.linalg.inv(a),
            jnp.stack(jnp.linalg.slogdet(a)),
            lax.linalg.cholesky(junk, symmetrize_input=False),
            jax.scipy.linalg.expm(a / n),
        )

    expected = (
        np.linalg.solve(wide(a), b[..., None])[..., 0],
        np.linalg.inv(wide(a)),
        np.stack(np.linalg.slogdet(wide(a)), 1),
        np.linalg.cholesky(wide(definite)),
        scipy.linalg.expm(wide(a) / n),
    )
    for x, y in zip(run(solves, case, a, definite, b), expected, strict=True):
        assert_within_ulps(x, y, case)


@pytest.mark.quick(1)
@pytest.mark.parametrize("case", [CASES[2], CASES[4]], ids=["thread", "lanes"])
def test_every_kind_of_triangular_solve(case):
    _, n, dtype = case
    a, b = normal((3, n, n), dtype) / 4 + 2 * np.eye(n, dtype=dtype), normal((3, n, 2), dtype, 1)
    names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
    options = [dict(zip(names, x, strict=True)) for x in itertools.product([False, True], repeat=5)]

    def solves(a, b):
        return [lax.linalg.triangular_solve(a, b if o["left_side"] else b.T, **o) for o in options]

    for x, o in zip(run(solves, case, a, b), options, strict=True):
        m = np.tril(wide(a)) if o["lower"] else np.triu(wide(a))
        m = np.where(np.eye(n, dtype=bool) & o["unit_diagonal"], 1, m)
        m = m.conj() if o["conjugate_a"] else m
        m = m.swapaxes(1, 2) if o["transpose_a"] else m
        assert_within_ulps(m @ x if o["left_side"] else (x @ m).swapaxes(1, 2), b, case)


@pytest.mark.quick(2)
@cases
def test_a_tridiagonal_solve_pivots(case):
    _, n, dtype = case
    n += n % 2
    (lower, diagonal, upper), b = normal((3, 4, n), dtype), normal((4, n, 2), dtype, 1)
    diagonal[0] = 0
    x = run(lax.linalg.tridiagonal_solve, case, lower, diagonal, upper, b)
    rows = zip(lower, diagonal, upper, strict=True)
    dense = np.stack([np.diag(a[1:], -1) + np.diag(d) + np.diag(c[:-1], 1) for a, d, c in rows])
    assert_within_ulps(wide(dense) @ x, b, case, scale=abs(x).max((1, 2)) * abs(dense).max((1, 2)))


@pytest.mark.quick(2)
@cases
def test_qr_has_lapacks_signs(case):
    _, n, dtype = case
    for shape, mode in [((n + 2, n), "complete"), ((n, n + 1), "reduced")]:
        a = hard_matrices(*shape, dtype)
        q, r = run(lambda a, mode=mode: tuple(jnp.linalg.qr(a, mode)), case, a)
        assert (np.tril(r, -1) == 0).all()
        assert_within_ulps(wide(q) @ r, a, case)
        assert_within_ulps(adjoint(q) @ wide(q), [np.eye(q.shape[2])] * len(a), case)
        np.testing.assert_allclose(r[0], np.linalg.qr(wide(a[0]), mode)[1], atol=1e-4)


@pytest.mark.quick(1)
@pytest.mark.parametrize("case", [CASES[2], CASES[5]], ids=["thread", "warp"])
def test_products_with_reflectors(case):
    _, n, dtype = case
    a, c = normal((2, n, n - 1), dtype), normal((2, n, n), dtype, 1)

    def products(a, c):
        reflectors, taus = jnp.linalg.qr(a, "raw")
        sides = itertools.product([True, False], repeat=2)
        found = [lax.linalg.ormqr(reflectors.T, taus, c, left=s, transpose=t) for s, t in sides]
        return *found, lax.linalg.householder_product(reflectors.T, taus)

    q = np.linalg.qr(wide(a), "complete")[0]
    expected = adjoint(q) @ c, q @ c, c @ adjoint(q), c @ q, q[..., :-1]
    for x, y in zip(run(products, case, a, c), expected, strict=True):
        assert_within_ulps(x, y, case)


@pytest.mark.quick(2)
@cases
def test_eigh(case):
    _, n, dtype = case
    a = hard_matrices(n, n, dtype)
    a += adjoint(a)
    junk = np.triu(a) + np.tril(a[0], -1)
    vectors, values = run(
        lambda a: lax.linalg.eigh(a, lower=False, symmetrize_input=False), case, junk
    )
    assert_within_ulps(values, np.linalg.eigvalsh(wide(a)), case)
    assert_within_ulps((wide(vectors) * values[:, None]) @ adjoint(vectors), a, case)
    assert_within_ulps(adjoint(vectors) @ wide(vectors), [np.eye(n)] * len(a), case)


@pytest.mark.quick(2)
@cases
def test_svd(case):
    _, n, dtype = case
    for shape, is_full in [((n + 2, n), True), ((n, n + 1), False)]:
        a = hard_matrices(*shape, dtype)

        def both(a, is_full=is_full):
            return *jnp.linalg.svd(a, is_full), jnp.linalg.svd(a, compute_uv=False)

        left, values, right, alone = run(both, case, a)
        assert_within_ulps(alone, scipy.linalg.svdvals(wide(a)), case)
        assert_within_ulps(values, scipy.linalg.svdvals(wide(a)), case)
        assert_within_ulps((wide(left[:, :, :n]) * values[:, None]) @ right, a, case)
        for x in left, adjoint(right):
            assert_within_ulps(adjoint(x) @ wide(x), [np.eye(x.shape[2])] * len(a), case)


@pytest.mark.quick(1)
@pytest.mark.parametrize("case", [CASES[1], CASES[4], CASES[6]], ids=["thread", "lanes", "block"])
def test_a_bad_matrix_spoils_only_itself(case):
    _, n, dtype = case
    a = normal((6, n, n), dtype)
    a = a @ adjoint(a) + np.eye(n, dtype=dtype)
    bad = a.copy()
    bad[1], bad[2, -1, 0], bad[4, -1, -1] = 0, np.nan, -np.inf

    def everything(a):
        decompositions = *jnp.linalg.eigh(a), *jnp.linalg.svd(a), jnp.linalg.qr(a)[1]
        return jnp.linalg.inv(a), jnp.linalg.cholesky(a), *decompositions

    results = run(everything, case, np.concatenate([a, bad]))
    for i, (good, x) in enumerate(np.split(x, 2) for x in results):
        np.testing.assert_array_equal(x[[0, 3, 5]], good[[0, 3, 5]])
        assert np.isfinite(good).all() and np.isnan(x[2]).any()
        assert np.isfinite(x[1]).all() == (i > 1)


@pytest.mark.slow
def test_matrices_batched_inside_the_function():
    a = normal((2, 3, 3, 3), "float32")
    a += adjoint(a)
    values, inverse = run(lambda a: (jnp.linalg.eigvalsh(a), jnp.linalg.inv(a)), CASES[1], a)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(wide(a)), atol=1e-5)
    np.testing.assert_allclose(inverse, np.linalg.inv(wide(a)), rtol=1e-3)
