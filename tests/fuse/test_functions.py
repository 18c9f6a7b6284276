"""Special functions, sorting, sampling and convolutions in `jk.fuse`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from support.fused import laid_out, run_fused

import jaxkern as jk
from jaxkern._fuse import importer, ir
from jaxkern._fuse.kernel import Kernel
from jaxkern._fuse.layout import Layout
from jaxkern.testing._compare import assert_close
from jaxkern.testing._transforms import pullback

POSITIVE = [1e-3, 0.3, 1.0, 2.0, 7.5, 19.9, 20.1, 150.0, 2000.0]
SIGNED = [*POSITIVE, 0.0, -0.4, -6.5, -30.25]


def slope_in_a(a, x):
    """Of whichever tail is smaller, which has its digits."""
    step = 1e-5 * np.minimum(a, a**0.5)
    slopes = [(f(a + step, x) - f(a - step, x)) / (2 * step) for f in TAILS]
    return np.where(x < a, slopes[0], -slopes[1])


TAILS = scipy.special.gammainc, scipy.special.gammaincc
SPECIAL = {
    "igamma": (scipy.special.gammainc, POSITIVE, [0.0, *POSITIVE, np.inf]),
    "igammac": (scipy.special.gammaincc, POSITIVE, [0.0, *POSITIVE, np.inf]),
    "igamma_grad_a": (slope_in_a, POSITIVE, POSITIVE),
    "betainc": (scipy.special.betainc, POSITIVE, POSITIVE, [0, 1e-4, 0.3, 0.5, 0.99, 1]),
    "polygamma": (scipy.special.polygamma, [0, 1, 2, 5], [*POSITIVE, -0.4, -6.3]),
    "zeta": (scipy.special.zeta, [1.01, 2.0, 3.5, 11.0], POSITIVE),
    "bessel_i0e": (scipy.special.i0e, SIGNED),
    "bessel_i1e": (scipy.special.i1e, SIGNED),
}


@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_functions_agree_with_scipy(dtype):
    grids = {
        name: np.array(list(itertools.product(*axes)), dtype).T
        for name, (_, *axes) in SPECIAL.items()
    }

    def every(grids):
        return {name: jax.vmap(jk.fuse(getattr(lax, name)))(*x) for name, x in grids.items()}

    with jax.enable_x64(dtype == "float64"):
        found = run_fused(every, grids)
    for name, (exact, *_) in SPECIAL.items():
        tolerance = 1e-6 if dtype == "float32" or "grad" in name else 1e-10
        expected = exact(*np.float64(grids[name]))
        np.testing.assert_allclose(found[name], expected, tolerance, 1e-37, err_msg=name)


def test_special_functions_outside_their_domains_are_jaxs():
    def every(a, x):
        return lax.igamma(a, x), lax.igammac(a, x), lax.betainc(a, 2.0, x), lax.bessel_i1e(x)

    a, x = np.float32(list(itertools.product([-1, 0, 1, np.nan], [-1, 0, 1, 2, np.inf, np.nan]))).T
    found = run_fused(jax.vmap(jk.fuse(every)), a, x)
    np.testing.assert_allclose(found, jax.jit(every)(a, x), 1e-5)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("layout", "length", "dtype"),
    [
        ("thread", 1, "int32"),
        ("thread", 7, "float32"),
        ("lanes", 21, "bfloat16"),
        ("warp", 100, "uint8"),
        ("block", 129, "float32"),
    ],
)
def test_sorting_is_stable_and_orders_nan_as_jax_does(layout, length, dtype):
    values = [0, 1, 2, 255] if "int" in dtype else [np.nan, -np.inf, np.inf, -0.0, 0.0, -2, 1]
    x = np.random.default_rng(0).choice(values, (2, 5, length, 2)).astype(jnp.dtype(dtype))

    def orders(x, y):
        index = lax.broadcasted_iota(jnp.int32, x.shape, 0)
        tops = [lax.top_k(x.T, min(k, length)) for k in (3, 9)]
        return lax.sort((x, y, index), 0, num_keys=2), jnp.argsort(x, 0, descending=True), tops

    with laid_out(layout):
        found = run_fused(jax.vmap(jk.fuse(orders)), *x)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(jax.vmap(orders))(*x)
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_array_equal(np.float32(a), np.float32(b))


@pytest.mark.slow
def test_samples_built_on_gamma_are_jaxs():
    def samples(key, a):
        return (
            jax.random.loggamma(key, a),
            jax.random.dirichlet(key, jnp.stack([a, 1.0, 3.0])),
            jax.random.t(key, 4 + a),
            jax.random.poisson(key, 9 * a),
        )

    args = jax.random.split(jax.random.key(0), 5), np.float32([0.05, 0.5, 1, 2, 30])
    assert_close(run_fused(jax.vmap(jk.fuse(samples)), *args), jax.vmap(samples)(*args), 1e-4)


@pytest.mark.quick(1)
@pytest.mark.parametrize("layout", ["thread", "warp"])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_and_its_gradients(layout, groups):
    def convolve(image, filters):
        axes = "NHWC", "HWIO", "NCHW"
        return lax.conv_general_dilated(
            image, filters, (2, 1), [(2, -1), (1, 1)], (1, 2), (2, 1), axes, groups
        )

    def passes(f):
        batched = jax.vmap(f, (0, None))
        return lambda *args: (batched(*args), pullback(batched)(*args))

    rng = np.random.default_rng(0)
    args = [np.float32(rng.normal(size=s)) for s in [(3, 2, 7, 4, 4), (2, 3, 4 // groups, 6)]]
    with laid_out(layout):
        assert_close(run_fused(passes(jk.fuse(convolve)), *args), passes(convolve)(*args), 1e-5)


def test_more_than_ten_operands_and_results_keep_their_order():
    def f(*xs):
        return [(i + 1) * x * x for i, x in enumerate(xs)]

    def derivatives(*xs):
        return jax.jvp(jk.fuse(f), xs, xs)[1], jax.vjp(jk.fuse(f), *xs)[1](list(xs))

    x = np.arange(1, 13, dtype=np.float32)
    np.testing.assert_array_equal(run_fused(derivatives, *x), [2 * x**3] * 2)


@pytest.mark.quick(1)
@pytest.mark.parametrize("layout", ["thread", "lanes", "block"])
def test_a_short_counted_while_loop_has_a_copy_for_each_step(layout):
    def stages(x):
        def step(state):
            i, values = state
            return i + 1, values.at[i].set(values.sum() + jnp.arange(5.0)[i])

        def goes_on(state):
            return (state[0] < 5) & (state[1].sum() < 40)

        return lax.while_loop(goes_on, step, (jnp.where(x > 1, 2, 0), jnp.full(5, x)))

    x = np.float32([0, 0.5, 1.5, 3, 9])
    with laid_out(layout):
        assert_close(run_fused(jax.vmap(jk.fuse(stages)), x), jax.vmap(stages)(x), 1e-6)
    function, _ = importer.graph_of(jax.make_jaxpr(stages)(x[0]))
    body = Kernel.of("stages", function, Layout.of(1)).code.body
    assert not any(isinstance(statement, ir.Loop) for statement in ir.walk(body))


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: (x > 0) * jnp.log(x), [0, 0, np.log(2)]),
        (lambda x: jnp.sqrt(x) * (x >= 0).astype(x.dtype), [0, 0, 2**0.5]),
        (lambda x: jnp.log(jnp.exp(100 * x)), [-100, 0, 200]),
        (lambda x: jnp.exp(100 * x) / jnp.exp(99 * x), np.exp([-1, 0, 2])),
    ],
    ids=["mask", "cast mask", "log of exp", "quotient of exps"],
)
def test_what_xla_may_keep_finite_stays_finite(f, expected):
    assert_close(run_fused(jk.fuse(f), np.float32([-1, 0, 2])), np.float64(expected), 1e-4)


@pytest.mark.parametrize("layout", ["chosen", "thread", "warp"])
def test_long_sums_do_not_drift(layout):
    n = 2**18
    with laid_out(layout):
        sums = run_fused(jk.fuse(lambda x: (jnp.cumsum(x)[-1], x.sum())), np.full(n, 0.1, "f4"))
    np.testing.assert_allclose(sums, 0.1 * n, 1e-5)


@pytest.mark.quick(2)
@pytest.mark.parametrize("layout", ["chosen", "rows", "block"])
def test_pooling_and_its_gradient(layout):
    def pooled(x):
        largest = lax.reduce_window(x, -np.inf, lax.max, (2, 3), (2, 1), "SAME")
        least = lax.reduce_window(x, np.inf, lax.min, (2, 2), (1, 2), "VALID")
        return largest, least, lax.reduce_window(x, 0.0, lax.add, (3, 2), (1, 2), "SAME", (1, 2))

    def results(f):
        return lambda x: (f(x), pullback(f)(x))

    x = np.float32(np.random.default_rng(0).integers(-9, 0, (5, 6)))  # It has ties.
    with laid_out(layout):
        assert_close(run_fused(results(jk.fuse(pooled)), x), jax.jit(results(pooled))(x), 1e-6)


@pytest.mark.quick(2)
@pytest.mark.parametrize("shape", [(3, 12), (2, 7), (1, 1), (2, 256)])
def test_fourier_transforms(shape):
    def transforms(fft, x):
        z = x + 1j * x[::-1]
        return fft.fft(z), fft.ifft2(z), fft.rfft2(x), fft.irfft2(fft.rfft2(x), shape)

    x = np.float32(np.random.default_rng(0).normal(size=shape))
    found = run_fused(jk.fuse(lambda x: transforms(jnp.fft, x)), x)
    for own, expected in zip(found, transforms(np.fft, x), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-5 * abs(expected).max())


def test_functions_of_complex_numbers_agree_with_numpy_on_their_branch_cuts_too():
    names = (
        "sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh expm1 log1p"
    )
    parts = [-30, -2, -0.3, -0.0, 0.0, 1e-4, 0.7, 3]
    z = np.complex64([complex(*pair) for pair in itertools.product(parts, parts)])
    fused = jk.fuse(lambda z: {name: getattr(jnp, name)(z) for name in names.split()})
    for name, found in run_fused(jax.vmap(fused), z).items():
        np.testing.assert_allclose(found, getattr(np, name)(np.complex128(z)), 1e-5, err_msg=name)


def test_approximate_top_k_is_exact():
    x = np.float32(np.random.default_rng(0).normal(size=(9, 2)))
    most, least = run_fused(
        jk.fuse(lambda x: (lax.approx_max_k(x, 3, 0), lax.approx_min_k(x, 5, 0))), x
    )
    np.testing.assert_array_equal(most[1], np.argsort(-x, 0)[:3])
    np.testing.assert_array_equal(least[0], np.sort(x, 0)[:5])
