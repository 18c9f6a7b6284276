"""diffrax, optimistix and lineax in `jk.fuse`, unchanged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.fused import laid_out, run_fused
from support.helpers import kernel_calls

import jaxkern as jk
from jaxkern.testing._compare import assert_close

diffrax = pytest.importorskip("diffrax")
equinox = pytest.importorskip("equinox")
lineax = pytest.importorskip("lineax")
optimistix = pytest.importorskip("optimistix")

TIMES = np.linspace(0, 2, 21)
STARTS = np.array([[2.0, 0.0], [0.5, 1.0], [-1.0, 0.3]])


def oscillator(t, y, mu):
    return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]


def solver_of(method, **options):
    def path(start, mu):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda *args: jnp.stack(oscillator(*args))),
            getattr(diffrax, method)(),
            0.0,
            2.0,
            None,
            start,
            mu,
            saveat=diffrax.SaveAt(ts=TIMES),
            stepsize_controller=diffrax.PIDController(1e-8, 1e-8),
            **options,
        ).ys

    return path


def exact_paths(mu):
    options = {"t_eval": TIMES, "args": (mu,), "rtol": 1e-12, "atol": 1e-12}
    solved = [scipy.integrate.solve_ivp(oscillator, (0, 2), y, "DOP853", **options) for y in STARTS]
    return np.stack([solution.y.T for solution in solved])


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("method", "layout"),
    [("Tsit5", "chosen"), ("Dopri8", "lanes"), ("Kvaerno5", "thread"), ("Kvaerno3", "warp")],
)
def test_an_ode_is_solved_and_saved(method, layout):
    with laid_out(layout), jax.enable_x64():
        found = run_fused(jax.vmap(jk.fuse(solver_of(method)), (0, None)), STARTS, 9.0)
    assert_close(found, exact_paths(9.0), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["Tsit5", "Kvaerno5"])
@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_an_odes_derivative(method, mode):
    options = {"adjoint": diffrax.ForwardMode()} if mode == "forward" else {}
    paths = jax.vmap(jk.fuse(solver_of(method, **options)), (0, None))
    derivative = jax.jacfwd if mode == "forward" else jax.grad
    with jax.enable_x64():
        found = run_fused(derivative(lambda mu: (paths(STARTS, mu) ** 2).sum()), 3.0)
    ends = [(exact_paths(3.0 + step) ** 2).sum() for step in (1e-4, -1e-4)]
    assert found == pytest.approx((ends[0] - ends[1]) / 2e-4, rel=1e-4)


@pytest.mark.slow
def test_an_ode_that_takes_too_many_steps():
    mu = np.array([0.0, 5000.0, 1.0])
    with jax.enable_x64():
        with pytest.raises(jax.errors.JaxRuntimeError, match="maximum number of solver steps"):
            run_fused(jax.vmap(jk.fuse(solver_of("Tsit5", max_steps=200))), STARTS, mu)
        quiet = solver_of("Tsit5", max_steps=200, throw=False)
        found = run_fused(jax.vmap(jk.fuse(quiet)), STARTS, mu)
    assert np.isfinite(found).all((1, 2)).tolist() == [True, False, True]


@pytest.mark.quick(1)
@pytest.mark.parametrize("method", ["Newton", "LevenbergMarquardt", "BFGS", "Dogleg"])
def test_a_root_and_its_gradient(method):
    def residual(y, a, xp=jnp):
        return xp.stack([y[0] + y[0] ** 3 + y[1] - a, y[1] - xp.sin(y[0]) / 2])

    def root(a):
        solver = getattr(optimistix, method)(1e-10, 1e-10)
        if method == "BFGS":
            return optimistix.least_squares(residual, solver, jnp.zeros(2), a).value[0]
        return optimistix.root_find(residual, solver, jnp.zeros(2), a).value[0]

    def exact(a):
        return scipy.optimize.fsolve(residual, [0, 0], (a, np), xtol=1e-12)[0]

    a = np.array([0.5, 1.0, 3.0])
    with jax.enable_x64():
        found = run_fused(jax.vmap(jax.value_and_grad(jk.fuse(root))), a)
    slopes = [(exact(x + 1e-5) - exact(x - 1e-5)) / 2e-5 for x in a]
    assert_close(found, (np.array([exact(x) for x in a]), np.array(slopes)), 1e-6)


@pytest.mark.quick(1)
@pytest.mark.parametrize("method", ["LU", "QR", "SVD", "Cholesky", "CG", "GMRES", "BiCGStab"])
def test_a_linear_solve(method):
    def solve(a, b):
        tolerances = (1e-6, 1e-6) if method in ("CG", "GMRES", "BiCGStab") else ()
        operator = lineax.MatrixLinearOperator(a, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, b, getattr(lineax, method)(*tolerances)).value

    x = np.float32(np.random.default_rng(0).normal(size=(3, 5, 5)))
    a = x @ x.swapaxes(1, 2) + 5 * np.eye(5, dtype="f4")
    found = run_fused(jax.vmap(jk.fuse(solve)), a, x[:, 0])
    assert_close(found, np.linalg.solve(np.float64(a), x[:, 0, :, None])[..., 0], 1e-5)


def checked_root(x):
    x = equinox.branched_error_if(x, x < 0, (x < -5).astype(int), ["below zero", "far below zero"])
    # The zero that stands in for a failed item's x would never end this loop.
    return jnp.sqrt(lax.while_loop(lambda x: x < 10, lambda x: 4 * x, x))


@pytest.mark.parametrize("layout", ["chosen", "lanes"])
def test_the_first_failed_item_raises_its_own_error(layout):
    f = jax.vmap(jax.vmap(jk.fuse(checked_root)))
    gradient = jax.grad(
        lambda x: jax.vmap(jk.fuse(lambda x: equinox.error_if(x, x < 0, "odd") ** 2))(x).sum()
    )
    with laid_out(layout):
        assert run_fused(f, np.float32([[1, 25], [4, 9]])).tolist() == [[4, 5], [4, 6]]
        with pytest.raises(jax.errors.JaxRuntimeError, match="far below zero"):
            run_fused(f, np.float32([[1, -9], [-1, 9]]))
        assert run_fused(gradient, np.float32([1, 2])).tolist() == [2, 4]
        with pytest.raises(jax.errors.JaxRuntimeError, match="odd"):
            run_fused(gradient, np.float32([1, -2]))


def test_a_callback_that_returns_is_an_error():
    f = jk.fuse(lambda x: lax.cond(x > 0, lambda: jax.pure_callback(np.sqrt, x, x), lambda: x))
    assert run_fused(f, -1.0) == -1
    with pytest.raises(jax.errors.JaxRuntimeError, match="fuse: a callback returned"):
        run_fused(f, 4.0)


@pytest.mark.slow
@pytest.mark.on_cpu
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_checks_leave_the_items_sharded(kind):
    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu"))
    x = jax.device_put(np.float32([1, 25, 4, 9]), NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.vmap(jk.fuse(checked_root))).lower(x).compile()
        assert compiled(x).tolist() == [4, 5, 4, 6]
    assert kernel_calls(compiled.as_text()) and "all-gather" not in compiled.as_text()
