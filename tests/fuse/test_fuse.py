"""`jk.fuse` against plain JAX."""

import gc
import itertools
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
from jax import lax
from jax.extend.core import subjaxprs
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import programs
from support.fused import LAYOUTS, laid_out, run_fused
from support.helpers import ON_GPU, collectives, compiled_text, kernel_calls, needs_nvrtc

import jaxkern as jk
from jaxkern._fuse import importer
from jaxkern._fuse.kernel import Kernel
from jaxkern._fuse.lowering import RULES
from jaxkern._jit import nvrtc
from jaxkern.testing._compare import assert_close
from jaxkern.testing._transforms import pushforward

rng = np.random.default_rng


NEWER_MATH = {
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
    "tanpi": lambda x: np.tan(np.pi * x),
    "asinpi": lambda x: np.arcsin(x) / np.pi,
    "acospi": lambda x: np.arccos(x) / np.pi,
    "atanpi": lambda x: np.arctan(x) / np.pi,
    "atan2pi": lambda x: np.arctan2(x, 2 - x) / np.pi,
    "exp2m1": lambda x: 2**x - 1,
    "log2p1": lambda x: np.log2(1 + x),
    "polynomial": lambda x: 1 + 5 * x + 2 * x**3,
}


@pytest.mark.skipif(not all(hasattr(lax, name) for name in NEWER_MATH), reason="needs a newer jax")
def test_the_math_functions_of_newer_jax():
    def every(x):
        more = {"atan2pi": [2 - x], "polynomial": [[1.0, 5.0, 0.0, 2.0]]}
        return {name: getattr(lax, name)(x, *more.get(name, [])) for name in NEWER_MATH}

    x = np.linspace(-0.9, 0.9, 7)
    found = run_fused(
        lambda x: jax.jvp(jax.vmap(jk.fuse(every)), (x,), (0 * x + 1,)), np.float32(x)
    )
    values = {name: f(x) for name, f in NEWER_MATH.items()}
    slopes = {name: (f(x + 1e-6) - f(x - 1e-6)) / 2e-6 for name, f in NEWER_MATH.items()}
    assert_close(found, (values, slopes), 1e-5)


def edge_values(dtype):
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)
        values = [info.min, info.max, -1, 0, 1, 7, -7, info.bits - 1, info.bits, info.max // 3]
        return np.array([x % 2**64 for x in values], np.uint64).astype(dtype)
    values = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, 2.5, -1.5, -3.0, 300.0, 6e4, 3e9, -1e30]
    with np.errstate(over="ignore"):
        return np.array(values).astype(dtype)


def exact_operations(a, b):
    shared = [
        lax.add,
        lax.sub,
        lax.mul,
        lax.rem,
        lax.max,
        lax.min,
        lax.lt,
        lax.le,
        lax.gt,
        lax.ge,
        lax.eq,
        lax.ne,
    ]
    found = [op(a, b) for op in shared] + [
        -a,
        lax.sign(a),
        a * a,
        jnp.argmax(jnp.stack([a, b])),
        jnp.argmin(jnp.stack([a, b])),
    ]
    found += [a.astype(t) for t in (bool, "int8", "uint8", "int32", "uint32", "float32")]
    found += [
        jnp.abs(a),
        lax.bitcast_convert_type(jnp.nan_to_num(a), f"uint{8 * a.dtype.itemsize}"),
    ]
    if jnp.issubdtype(a.dtype, jnp.floating):
        return [
            *found,
            lax.round(a),
            jnp.round(a),
            jnp.isfinite(a),
            jnp.signbit(jnp.abs(b)),
            jnp.nextafter(a + 1, b),
            jnp.searchsorted(jnp.arange(-2, 3, dtype=a.dtype), a),
        ]
    shifts = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
    found += [
        op(a, b) for op in (*shifts, lax.div, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor)
    ]
    pair, table = jnp.stack([a, b]), jnp.arange(5.0)
    found += [lax.reduce_and(pair, [0]), lax.reduce_or(pair, [0]), lax.reduce_xor(pair, [0])]
    return [
        *found,
        ~a,
        a**3,
        lax.population_count(a),
        lax.clz(a),
        lax.dynamic_slice(table, [a], [2]),
    ]


@pytest.mark.quick(4)
@pytest.mark.parametrize(
    "dtype",
    ["int8", "uint16", "int32", "uint32", "int64", "bfloat16", "float16", "float32", "float64"],
)
def test_edge_values_behave_as_in_jax(dtype):
    with jax.enable_x64("64" in dtype):
        a, b = map(
            np.array, zip(*itertools.product(edge_values(jnp.dtype(dtype)), repeat=2), strict=True)
        )
        found = run_fused(jax.vmap(jk.fuse(exact_operations)), a, b)
        expected = jax.jit(jax.vmap(exact_operations))(a, b)
    for i, (x, y) in enumerate(zip(found, expected, strict=True)):
        assert x.dtype == y.dtype
        x, y = (
            np.asarray(z, float if jnp.issubdtype(z.dtype, jnp.floating) else None) for z in (x, y)
        )
        np.testing.assert_array_equal(x, y, f"operation {i}")


def draws(key, seed):
    keys = jax.random.split(jax.random.fold_in(key, 3), 300)
    _, series = lax.scan(lambda _, key: (None, jax.random.bits(key, (2,), jnp.uint8)), None, keys)
    own = jax.random.key(seed)
    uniform = jax.random.uniform(own, (5,)), jax.random.uniform(key, (), jnp.bfloat16)
    return (
        series,
        uniform,
        jax.random.bernoulli(jax.random.PRNGKey(seed)),
        jax.random.clone(own),
        keys,
    )


@pytest.mark.parametrize("is_partitionable", [True, False])
def test_random_bits_are_jaxs_own(is_partitionable):
    with jax.threefry_partitionable(is_partitionable):
        args = jax.random.split(jax.random.key(0), 3), np.int32([0, -5, 2**31 - 1])
        found, expected = run_fused(jax.vmap(jk.fuse(draws)), *args), jax.vmap(draws)(*args)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: bool((a == b).all()), found, expected)))


def test_the_tests_use_every_rule():
    def primitives(jaxpr):
        return {e.primitive.name for e in jaxpr.eqns}.union(*map(primitives, subjaxprs(jaxpr)))

    x, used = jnp.ones(4), set()
    traced = [(programs.program(seed)[0], x, x) for seed in range(programs.SEEDS_PER_ROUND)]
    traced += [(pushforward(piece), x, x) for piece in programs.SMOOTH[-4:]]
    traced += [(pushforward(piece), x, x) for piece in programs.SMOOTH[:7]]
    traced += [
        (exact_operations, 1, 1),
        (exact_operations, 1.0, 1.0),
        (draws, jax.random.key(0), 0),
    ]
    for f, *args in traced:
        used |= primitives(jax.make_jaxpr(f)(*args).jaxpr)
    of_lax = {getattr(lax, name).name for name in dir(lax) if name.endswith("_p")}
    # These pass their operands on, or come only from other transforms and releases of JAX.
    others = {
        "device_put",
        "sharding_constraint",
        "stage",
        "reduce_precision",
        "fma",
        "fmuladd",
        "eq_to",
        "le_to",
        "lt_to",
        "one_minus_square",
    }
    assert RULES.keys() & of_lax <= used | others | NEWER_MATH.keys()


def lorenz(y, rho, steps=200):
    def slope(y):
        return jnp.stack(
            [10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]
        )

    def step(y, _):
        a = slope(y)
        b = slope(y + 1e-3 * a)
        c = slope(y + 1e-3 * b)
        return y + 2e-3 / 6 * (a + 2 * b + 2 * c + slope(y + 2e-3 * c)), y

    return lax.scan(step, y, length=steps)


def test_lorenz_agrees_with_scipy():
    starts, rhos = rng(0).normal(size=(3, 3)), np.array([10.0, 28.0, 99.0])
    with jax.enable_x64():
        ends, paths = run_fused(jax.vmap(jk.fuse(lorenz)), starts, rhos)
    for start, rho, end, path in zip(
        starts, rhos, np.asarray(ends), np.asarray(paths), strict=True
    ):
        solved = scipy.integrate.solve_ivp(
            lambda _, y, rho=rho: [
                10 * (y[1] - y[0]),
                y[0] * (rho - y[2]) - y[1],
                y[0] * y[1] - 8 / 3 * y[2],
            ],
            (0, 0.4),
            start,
            t_eval=np.linspace(0, 0.4, 201),
            rtol=1e-11,
            atol=1e-11,
        )
        assert_close(np.vstack([path, end]), solved.y.T, 1e-5)


def decay(x, rate):
    return lax.scan(lambda c, _: (jnp.sin(c * rate), c), x, length=3)[1]


@pytest.mark.parametrize(
    "transforms",
    [
        ["eager", "vmap", "nested_vmap", "scan", "cond"],
        ["jvp", "grad", "linearize", "checkpoint"],
        ["vmap_of_grad", "grad_of_vmap", "vmap_of_jvp", "shard_map", "sharded"],
        ["hessian", "grad_of_jvp", "grad_of_grad"],
    ],
    ids=lambda names: names[0],
)
def test_transforms(transforms):
    jk.testing.check(
        jk.fuse(decay),
        np.float32([0.3, 0.9]),
        np.float32(1.2),
        reference=decay,
        transforms=transforms,
    )


def test_a_gradient_is_one_launch_that_saves_only_the_carries():
    def loss(y, rho):
        return jax.vmap(jk.fuse(lambda *a: lorenz(*a, steps=500)[0]))(y, rho).sum()

    with laid_out("thread"):
        hlo = compiled_text(jax.grad(loss, (0, 1)), jnp.ones((70, 3)), jnp.ones(70))
    assert kernel_calls(hlo) == {"fuse_fwd": 1}
    assert set(re.findall(r"f32\[(\d+),(\d{3,})\]", hlo)) == {("96", "1500")}  # Three warps.


def test_pytrees_keywords_closures_and_ops_inside():
    def outer(weights, x):
        @jk.fuse
        def f(state, *, shift):
            return {
                "p": jk.softmax(state["x"] @ weights) + shift,
                "none": None,
                "n": state["n"] + 1,
            }

        return jax.vmap(lambda x: f({"x": x, "n": 2}, shift=1.0))(x)

    weights, x = np.float32(rng(0).normal(size=(2, 9, 9)))
    gradient = jax.grad(lambda *a: jnp.sum(outer(*a)["p"] ** 2))
    with jax.default_matmul_precision("highest"):
        found = run_fused(lambda *a: (outer(*a), gradient(*a)), weights, x)
        with jk.implementation("reference"):
            assert "custom_call" not in jax.jit(outer).lower(weights, x).as_text()
            assert_close(found, (outer(weights, x), gradient(weights, x)), 1e-5)


def test_a_custom_gradient_is_used():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    assert run_fused(jax.grad(jk.fuse(lambda x: 5 * clipped(3 * x))), 1.0) == 3


def test_a_while_loop_ends_for_each_item_and_has_no_reverse_mode():
    def halved(x):
        return lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)

    x = np.float32([[0.5, 3], [1e30, 6]])
    expected = [[0.5, 0.75], [1e30 / 2**100, 0.75]]
    for f in jax.vmap(jax.vmap(jk.fuse(halved))), jax.vmap(jk.fuse(jax.vmap(halved))):
        assert_close(run_fused(f, x), np.array(expected), 1e-7)
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        jax.grad(jk.fuse(halved))(3.0)


def test_nothing_to_do():
    f = jk.fuse(lambda x: (x.sum(), lax.scan(lambda c, t: (c + t, c), 1.0, x), x * 2))
    total, (last, series), twice = f(jnp.zeros(0))
    assert (total, last, series.shape, twice.shape) == (0, 1, (0,), (0,))
    assert jax.vmap(f)(jnp.zeros((0, 3)))[2].shape == (0, 3)
    assert jk.fuse(lambda: jnp.arange(3))().tolist() == [0, 1, 2]


MISTAKES = {
    "fft at .* prime factor": lambda x: jnp.fft.fft(x[:67]),
    "qr at .* pivoting": lambda x: jax.scipy.linalg.qr(x[:4].reshape(2, 2), pivoting=True),
    "pure_callback at .* can only raise": lambda x: jax.pure_callback(np.sin, x[0], x[0]),
    "scatter at .* .at...apply": lambda x: x.at[0].apply(jnp.sin),
    "max at .* on complex64": lambda x: lax.max(x[0] * 1j, 1j),
    "random_seed at .* only Threefry": lambda x: jax.random.bits(jax.random.key(0, impl="rbg")),
    "debug_.* at": lambda x: lax.cond(x[0] > 0, lambda: jax.debug.print("a"), lambda: None),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_what_cannot_be_fused_is_named_with_its_line(message):
    f = MISTAKES[message]
    jnp.fft.fft(jnp.ones(67))  # Traced first from another line.
    with pytest.raises(ValueError, match=f"fuse: {message}") as raised:
        jk.fuse(f)(jnp.ones(5000))
    line = int(re.search(r"test_fuse\.py:(\d+)", str(raised.value))[1])
    assert line - f.__code__.co_firstlineno in (0, 1)


def test_auto_runs_what_cannot_be_fused_as_plain_jax_with_one_warning(capfd):
    def f(x):
        lax.cond(x > 0, lambda: jax.debug.print("at {}", x), lambda: None)
        return 2 * x

    with jk.implementation("auto"), pytest.warns(RuntimeWarning, match="plain JAX runs") as warned:
        assert [jk.fuse(f)(x) for x in (1.0, 2.0)] == [2, 4]
    jax.effects_barrier()
    assert len(warned) == 1 and capfd.readouterr().out == "at 1.0\nat 2.0\n"


def test_prints_come_once_after_the_kernel_with_derivatives_and_batches(capfd):
    def f(x):
        def step(total, i):
            jax.jit(lambda: jax.debug.print("{}: {t:.1f}", i, t=total))()
            return total * x, None

        jax.debug.print("start")
        return lax.scan(step, x, jnp.arange(2), reverse=True)[0]

    slopes = jax.jit(jax.vmap(jax.grad(jk.fuse(f))))
    compiled = slopes.lower(x := np.float32([2, 3])).compile()
    assert compiled(x).tolist() == [12, 27] and "fuse_fwd" in kernel_calls(compiled.as_text())
    jax.effects_barrier()
    lines = sorted(capfd.readouterr().out.splitlines())
    assert lines == ["0: 4.0", "0: 9.0", "1: 2.0", "1: 3.0", "start"]


def test_leaves_that_are_not_arrays_are_static():
    def f(layer, x):
        return layer["name"], layer["activation"](layer["scale"] * x) if layer["is_on"] else x

    layer = {"name": "first", "activation": jnp.tanh, "scale": 2.0, "is_on": True}
    assert jk.fuse(f)(layer, 0.5) == ("first", pytest.approx(np.tanh(1)))
    assert run_fused(lambda x: jk.fuse(f)(layer | {"is_on": False}, x)[1], 0.5) == 0.5


def test_small_closed_over_arrays_are_built_in_and_weights_are_operands():
    order, weights = jnp.array([2, 0, -1]), jnp.arange(600.0).reshape(3, 200)
    f = jk.fuse(lambda x: x[order] @ weights)
    x = np.float32([1, 2, 4])
    assert_close(run_fused(f, x), x[[2, 0, 2]] @ np.asarray(weights), 1e-6)
    assert 'operands = "in0 in1"' in jax.jit(f).lower(x).as_text()


@pytest.mark.skipif(not ON_GPU, reason="only a GPU is tuned for")
@pytest.mark.parametrize("has_loop", [False, True])
def test_tuning_times_once_and_cuts_endless_loops_short(has_loop, monkeypatch):
    def f(x):
        x = jnp.tanh(jnp.outer(x, x)).sum(0) + x
        return lax.while_loop(lambda x: x[0] < 100, lambda x: x * (x[0] > 50), x) if has_loop else x

    x = np.float32(rng(0).random((99, 24)) + 200)
    assert_close(run_fused(jax.vmap(jk.fuse(f, tune=True)), x), x + 24, 1e-6)
    monkeypatch.delattr("jaxkern._fuse.tuning.seconds_per_call")
    with jk.implementation("auto"):
        assert "when timed" in jk.explain(jax.vmap(jk.fuse(lambda x: f(x), tune=True)), x)


def test_a_refusal_lists_all_that_a_result_needs():
    def f(x):
        jnp.linalg.eigvals(jnp.outer(x, x))
        spectrum = jnp.fft.fft(x)
        return lax.fori_loop(0, 3, lambda _, z: lax.max(z, -z), spectrum)

    with pytest.raises(ValueError) as raised:
        jk.fuse(f)(jnp.ones(67))
    first = f.__code__.co_firstlineno
    found = re.findall(r"^fuse: (\w+) at \S+test_fuse\.py:(\d+)", str(raised.value), re.M)
    assert found == [("fft", str(first + 2)), ("max", str(first + 3))]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_items_are_sharded(kind):
    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu"))
    x = np.float32(rng(0).random((8, 2)))

    def gradients(f):
        return jax.jit(jax.grad(lambda *a: jnp.sum(jax.vmap(f, (0, None))(*a) ** 2), (0, 1)))

    expected = gradients(decay)(x, 1.5)
    placed = jax.device_put(x, NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        compiled = gradients(jk.fuse(decay)).lower(placed, 1.5).compile()
        assert_close(compiled(placed, 1.5), expected, 1e-5)
    assert kernel_calls(compiled.as_text()) and set(collectives(compiled.as_text())) == {
        "all-reduce"
    }


def test_auto_leaves_many_plain_items_to_xla_on_a_cpu():
    with jk.implementation("auto"):
        text = jk.explain(jax.vmap(jk.fuse(decay)), jnp.ones((99, 2)), jnp.ones(99))
    assert ("jaxkern_fuse_fwd on cuda" if ON_GPU else "XLA runs many items at once") in text


@pytest.mark.slow
@needs_nvrtc
@pytest.mark.parametrize("lanes", ["thread", "lanes", "block"])
def test_the_code_compiles_for_a_gpu(lanes):
    def everything(x, key):
        found = (
            [piece(x, x[::-1]) for piece in programs.SMOOTH],
            draws(jax.random.wrap_key_data(key), 1)[:3],
        )
        kinds = ("int8", "uint32", "bfloat16", "float16", "float32")
        return found, [exact_operations(*x[:2].astype(t)) for t in kinds], lax.digamma(x)

    function, _ = importer.graph_of(jax.make_jaxpr(everything)(jnp.ones(4), jnp.ones(2, "uint32")))
    kernel = Kernel.of("everything", function, LAYOUTS[lanes], shared=(1,), summed=(0,))
    assert nvrtc.local_compiler().compile(kernel.plan([(5,), (1,)]).program).ptx


@pytest.mark.huge
def test_offsets_past_2_to_the_32():
    def last_of_series(x):
        return lax.scan(lambda c, _: (c + 1, c), x, length=300)[1].max()

    x = jnp.zeros(2**24 + 5, jnp.int16).at[-1].set(7)
    found = jax.jit(jax.vmap(jk.fuse(last_of_series)))(x)
    assert (found[0], found[-2], found[-1]) == (299, 299, 306)


def test_a_function_lives_as_long_as_its_fused_form():
    def double(x):
        return 2 * x

    fused, alive = jk.fuse(double), weakref.ref(double)
    del double
    gc.collect()
    assert fused(2.0) == 4
    del fused
    gc.collect()
    assert alive() is None
