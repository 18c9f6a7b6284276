"""`moe` on weights as models store them, with biases and activations of one's own."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import emulation, oracles
from support.emulation import each_card, each_path
from support.helpers import all_kernel_calls, compiled_text, exactly, three_passes

import jaxkern as jk
from jaxkern._primitive import rules
from jaxkern.testing._compare import assert_close, tolerance_for
from jaxkern.testing._transforms import pullback

HANDLERS = "experts"
path = emulation.path


def clamped(gate, up):
    """As gpt-oss has it, with a limit that these inputs reach."""
    gate, up = jnp.minimum(gate, 2.9), jnp.clip(up, -2.9, 2.9)
    return (up + 1) * gate * jax.nn.sigmoid(1.702 * gate)


def smooth(gate, up):
    return jnp.tanh(gate) * (up + 1)


LAYOUTS = {
    "a pair": {"parts": 2},
    "transposed": {"transposed": True},
    "a transposed pair": {"parts": 2, "transposed": True, "activation": smooth},
    "interleaved": {"interleaved": True, "activation": smooth},
    "interleaved and transposed": {"interleaved": True, "transposed": True},
    "four parts": {"parts": 4},
    "no gate": {"activation": lambda x: x * jnp.sin(x), "transposed": True},
}


def operands(tokens, d, f, experts, top, dtype, activation="swiglu", **layout):
    """x, w_in, w_out, both biases, the gates and the ids, in the plainest layout."""
    rng = np.random.default_rng(0)
    columns = f * (2 if isinstance(activation, str) else activation.__code__.co_argcount)
    shapes = (tokens, d), (experts, d, columns), (experts, f, d), (experts, columns), (experts, d)
    scales = 1, d**-0.5, f**-0.5, 0.5, 1, 1
    floats = zip([*shapes, (tokens, top)], scales, strict=True)
    ids = rng.integers(-1, experts + 1, (tokens, top), np.int32)
    return [*(np.asarray(rng.normal(0, s, shape), jnp.dtype(dtype)) for shape, s in floats), ids]


def stored(w_in, w_out, parts=1, transposed=False, **_):
    w_in = tuple(w.mT if transposed else w for w in jnp.split(w_in, parts, -1))
    return w_in if parts > 1 else w_in[0], w_out.mT if transposed else w_out


def layers(parts=1, transposed=False, **options):
    def ours(x, w_in, w_out, bias_in, bias_out, gates, ids):
        biases = {"bias_in": tuple(jnp.split(bias_in, parts, -1)), "bias_out": bias_out}
        weights = stored(w_in, w_out, parts, transposed)
        return jk.moe(x, *weights, ids, gates, transposed=transposed, **biases, **options)

    def oracle(x, w_in, w_out, bias_in, bias_out, gates, ids):
        biases = {"bias_in": bias_in, "bias_out": bias_out}
        return oracles.moe(jnp, x, w_in, w_out, ids, gates, **biases, **options)

    return ours, oracle


def value_and_gradients(f):
    return lambda *args: (f(*args), pullback(f)(*args))


@pytest.mark.quick(4)
@each_card
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "width"), [("float16", 136), ("float32", 40)])
def test_each_layout_runs_on_the_kernels(path, layout, dtype, width):
    args = operands(40, 72, width, 2, 3, dtype, **LAYOUTS[layout])
    ours, oracle = map(value_and_gradients, layers(**LAYOUTS[layout]))
    compiled = jax.jit(ours).lower(*args).compile()
    assert all_kernel_calls(compiled.as_text())["moe_activation_gradient"] == 1
    assert_close(compiled(*args), exactly(oracle, *args), 2 * tolerance_for([np.float16(0)]))


@pytest.mark.on_cpu
@pytest.mark.quick(3)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("choice", ["kernel", "reference"])
def test_each_layout_on_a_cpu(layout, choice):
    args = operands(9, 5, 6, 3, 2, "float32", **LAYOUTS[layout])
    ours, oracle = map(three_passes, layers(**LAYOUTS[layout]))
    with jk.implementation(choice):
        assert_close(jax.jit(ours)(*args), exactly(oracle, *args), 3e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_at_a_size_that_fills_a_card(layout):
    args = operands(1500, 328, 392, 5, 3, "bfloat16", **LAYOUTS[layout])
    ours, oracle = map(value_and_gradients, layers(**LAYOUTS[layout]))
    run = jax.jit(ours)
    first = jax.device_get(run(*args))
    assert_close(first, exactly(oracle, *args), 2 * tolerance_for(args))
    assert_close(run(*args), first, 0)


@pytest.mark.quick(1)
@each_path
def test_a_clamp_has_no_slope_where_it_holds(path):
    """Eighths of small integers need no rounding, so both sides clamp the same elements."""
    args = operands(20, 8, 8, 2, 2, "float16")
    args[:2], args[3] = [(2 * args[0]).round(), (8 * args[1]).round() / 8], args[3].round()
    ours, oracle = map(three_passes, layers(interleaved=True, activation=clamped))
    assert_close(jax.jit(ours)(*args), exactly(oracle, *args), 2 * tolerance_for(args))


@pytest.mark.quick(2)
@each_card
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "four parts"])
def test_no_weight_is_copied(path, layout):
    options = LAYOUTS[layout]
    x, w_in, w_out, _, _, gates, ids = operands(4, 24, 40, 7, 2, "bfloat16", **options)
    options = {name: value for name, value in options.items() if name != "parts"}

    def loss(weights, x):
        return jk.moe(x, *weights, ids, gates, **options).sum()

    weights = stored(w_in, w_out, **LAYOUTS[layout])
    text = jax.jit(jax.grad(loss, (0, 1))).lower(weights, x).as_text()
    moves = re.findall(r"stablehlo\.(?:concatenate|transpose|slice|pad) .*", text)
    assert all_kernel_calls(text) and not [line for line in moves if "7x" in line]


@pytest.mark.quick(1)
@each_path
def test_garbage_in_a_bias_or_a_token_that_does_not_count_changes_nothing(path):
    x, _, _, bias_in, bias_out, gates, ids = args = operands(6, 8, 8, 4, 2, "float16")
    ids[ids == 3], ids[1], ids[2, 0], gates[2, 0] = 0, -1, 3, 0
    ours, oracle = map(value_and_gradients, layers())
    value, (*gradients, d_gates) = exactly(oracle, *args)
    x[1], bias_in[3], bias_out[3] = np.nan, np.nan, np.inf
    expected = value, (*gradients, np.where(ids == 3, 0, d_gates))
    assert_close(jax.jit(ours)(*args), expected, 2 * tolerance_for(args))


@pytest.mark.quick(1)
@each_card
def test_an_activation_that_closes_over_a_parameter_gets_its_derivatives(path):
    args = [*operands(9, 8, 8, 3, 2, "float16")]

    def with_slope(f):
        return lambda slope, *x: f(activation=lambda g, u: jnp.tanh(slope * g) * u)(*x)

    ours, oracle = (with_slope(lambda i=i, **options: layers(**options)[i]) for i in range(2))
    args = np.float16(0.75), *args
    assert_close(jax.jit(three_passes(ours))(*args), exactly(three_passes(oracle), *args), 2**-7)
    assert "a number that is traced" in jk.explain(ours, *args)
    known = partial(ours, jnp.float32(0.75))
    assert "the expert kernels" in jk.explain(known, *args[1:])


@pytest.mark.quick(1)
@each_card
def test_an_activation_keeps_its_custom_gradient(path):
    @jax.custom_vjp
    def sign(x):
        return jnp.sign(x)

    sign.defvjp(lambda x: (jnp.sign(x), None), lambda _, g: (g,))
    args = operands(9, 8, 8, 3, 2, "float16", activation=lambda x: x)
    args[:2], args[3] = [args[0].round(), (8 * args[1]).round() / 8], args[3].round() + 0.0625
    ours, oracle = map(value_and_gradients, layers(activation=lambda x: sign(x)))
    assert_close(jax.jit(ours)(*args), exactly(oracle, *args), 2 * tolerance_for(args))


def test_a_new_lambda_is_the_same_call_unless_it_computes_something_else():
    x, w_in, w_out, _, _, gates, ids = operands(3, 4, 4, 2, 2, "float32")

    def call(factor):
        layer = partial(jk.moe, activation=lambda g, u: factor * g * u)
        return next(rules.calls_in(jax.make_jaxpr(layer)(x, w_in, w_out, ids, gates).jaxpr))[0]

    assert call(2.0) == call(2.0) != call(3.0)


@pytest.mark.on_cpu
@pytest.mark.quick(3)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("layout", ["a transposed pair", "interleaved", "transposed"])
@pytest.mark.parametrize("experts", [None, "a"])
def test_a_sharded_width_counts_each_bias_once(axis_type, layout, experts, monkeypatch):
    emulation.emulate(monkeypatch, HANDLERS)
    options = dict(LAYOUTS[layout])
    args = x, w_in, w_out, bias_in, bias_out, gates, ids = operands(12, 24, 16, 4, 2, "float16")
    expected = exactly(value_and_gradients(layers(**options)[1]), *args)
    weights = stored(w_in, w_out, **options)
    gradients = (
        expected[1][0],
        stored(*map(np.float32, expected[1][1:3]), **options),
        *expected[1][3:],
    )
    options.pop("parts", None)

    def layer(x, weights, bias_in, bias_out, gates, ids):
        return jk.moe(x, *weights, ids, gates, bias_in=bias_in, bias_out=bias_out, **options)

    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    columns, rows = P(experts, None, "b"), P(experts, "b")
    specs = (rows, columns) if options.get("transposed") else (columns, rows)
    specs = P(), specs, P(experts, "b"), P(experts), P(), P()
    shardings = jax.tree.map(partial(NamedSharding, mesh), specs)
    placed = jax.device_put((x, weights, bias_in, bias_out, gates, ids), shardings)

    def run(*args):
        y, pull = jax.vjp(lambda *floats: layer(*floats, args[-1]), *args[:-1])
        cotangent = pullback(lambda y: y)(y)[0]
        return y, pull(cotangent)

    with jax.set_mesh(mesh):
        found, text = jax.jit(run)(*placed), compiled_text(run, *placed)
    assert_close(jax.tree.leaves(found), jax.tree.leaves((expected[0], gradients)), 2**-7)
    assert bool(all_kernel_calls(text)["moe_combine"]) == (layout != "transposed")
