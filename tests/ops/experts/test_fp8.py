"""`precision="fp8"` in `ragged_dot`, `moe` and `linear`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import emulation, fp8
from support.attention import normal
from support.emulation import each_card, each_path
from support.fp8 import assert_same_rounding
from support.helpers import ON_GPU, all_kernel_calls, compiled_text

import jaxkern as jk

HANDLERS = "fp8 experts few_rows quantized"
path = emulation.path
ragged_dot, linear = partial(jk.ragged_dot, precision="fp8"), partial(jk.linear, precision="fp8")
# Rows, inputs, outputs and the groups' sizes.
RAGGED = {
    "uneven": (300, 136, 72, [131, 0, 2, 150]),
    "odd widths": (40, 21, 261, [7, 33]),
    **({"large": (5000, 1160, 2056, [700, 0, 3000, 1, 1290])} if ON_GPU else {}),
}
DENSE = {"small": (70, 136, 128), **({"large": (2400, 1160, 1280)} if ON_GPU else {})}


def passes(fn, cotangent, *args):
    def run(cotangent, *args):
        y, pull = jax.vjp(fn, *args)
        return y, *pull(cotangent)

    return jax.jit(run)(cotangent, *args)


def varied(*shape, dtype, seed):
    """Its rows and columns differ in size, so a scale from the wrong block shows."""
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.normal(size=(shape[-2], 1))) * np.exp(rng.normal(size=shape[-1]))
    return np.asarray(rng.normal(size=shape) * sizes / 8, jnp.dtype(dtype))


def ragged_problem(name, dtype):
    m, k, n, sizes = RAGGED[name]
    shapes = (m, k), (len(sizes), k, n), (m, n)
    return *(varied(*x, dtype=dtype, seed=i) for i, x in enumerate(shapes)), np.int32(sizes)


@each_path
@pytest.mark.quick(4)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", RAGGED)
def test_every_pass_of_ragged_dot_rounds_both_operands(name, dtype, path):
    x, w, d_y, sizes = ragged_problem(name, dtype)
    x[sizes.sum() :], d_y[sizes.sum() :] = np.nan, 1e4  # Padding enters no scale.
    fn = partial(ragged_dot, group_sizes=sizes)
    expected = fp8.ragged_passes(x, w, sizes, d_y)
    assert_same_rounding(passes(fn, d_y, x, w), expected)
    tangent = jax.jit(lambda x, w: jax.jvp(fn, (x, w), (-x, 2 * w))[1])(x, w)
    assert_same_rounding([tangent], expected[:1], 1e-2)


@each_path
@pytest.mark.quick(2)
@pytest.mark.parametrize("maps_weights", [False, True])
def test_under_vmap_each_item_has_its_own_blocks(maps_weights, path):
    x, w, d_y, _ = ragged_problem("odd widths", "bfloat16")
    xs, d_ys, sizes = np.stack([x, x[::-1]]), np.stack([d_y, -d_y]), np.int32([[7, 33], [30, 5]])
    ws = np.stack([w, w[::-1] if maps_weights else w])
    y, d_x, d_w = map(np.stack, zip(*map(fp8.ragged_passes, xs, ws, sizes, d_ys), strict=True))
    mapped = jax.vmap(ragged_dot, (0, 0 if maps_weights else None, 0))
    found = passes(lambda x, w: mapped(x, w, sizes), d_ys, xs, ws if maps_weights else w)
    assert_same_rounding(found, [y, d_x, d_w if maps_weights else d_w.sum(0)])


@each_path
@pytest.mark.quick(2)
def test_an_outlier_spoils_only_its_block_and_tiny_cotangents_need_no_loss_scale(path):
    x, w, d_y = (normal(*s, dtype="bfloat16") for s in ((8, 256), (256, 16), (8, 16)))
    x[:, 0], w[:128], d_y = 1e6, 0, np.asarray(np.float32(d_y) * 1e-30, d_y.dtype)
    y, d_x, _ = passes(linear, d_y, x, w)
    x, w, d_y = map(np.float64, (x, w, d_y))
    assert_same_rounding([y, d_x], [x @ w, d_y @ w.T], 0.06)


@each_path
@pytest.mark.quick(2)
def test_a_nan_stays_in_its_row_and_zeros_stay_zeros(path):
    x, w = normal(4, 16, dtype="bfloat16"), normal(16, 8, dtype="bfloat16")
    x[1, 3], x[2] = np.nan, 0
    y = np.float32(linear(x, w))
    assert np.isnan(y[1]).all() and np.isfinite(y[[0, 3]]).all() and not y[2].any()


@each_path
@pytest.mark.quick(2)
def test_each_column_of_a_weights_gradient_is_as_exact_as_it_would_be_alone(path):
    """The first 128 columns are close enough to have one scale, and the others are not."""
    x, w, d_y = (
        normal(*s, dtype="bfloat16", seed=s[1]) for s in ((200, 16), (16, 264), (200, 264))
    )
    sizes = np.r_[2.0 ** -(np.arange(128) % 7), 10.0 ** -(np.arange(136) % 20)]
    d_y = np.asarray(d_y * sizes, d_y.dtype)
    d_y[:, 130] = np.nan
    found, expected = np.float64(passes(linear, d_y, x, w)[2]), fp8.over_rows(x, np.nan_to_num(d_y))
    errors = np.linalg.norm(np.delete(found - expected, 130, 1), axis=0) / np.delete(
        np.linalg.norm(expected, axis=0), 130
    )
    assert errors.max() < 6e-3 and np.isnan(found[:, 130]).all()


def swiglu_passes(x, gate, up, d_y):
    narrow = lambda x: np.float64(x.astype(d_y.dtype))  # noqa: E731
    a, b = narrow(fp8.times_weight(x, gate)), narrow(fp8.times_weight(x, up))
    sigmoid, u = 1 / (1 + np.exp(-a.clip(-700))), np.float64(d_y)
    d_a, d_b = narrow(u * b * sigmoid * (1 + a * (1 - sigmoid))), narrow(u * a * sigmoid)
    d_x = fp8.times_weight(d_a, gate.T) + fp8.times_weight(d_b, up.T)
    return a * sigmoid * b, d_x, fp8.over_rows(x, d_a), fp8.over_rows(x, d_b)


def dense_problem(name, dtype):
    m, k, n = DENSE[name]
    shapes = (m, k), (k, n), (k, n), (m, n)
    return [varied(*x, dtype=dtype, seed=i) for i, x in enumerate(shapes)]


@each_path
@pytest.mark.quick(3)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", DENSE)
def test_every_pass_of_a_layer_rounds_both_operands(name, transposed, dtype, path):
    x, w, _, d_y = dense_problem(name, dtype)
    w, d_y = w[:, :-3], d_y[:, :-3]

    def layer(x, w):
        y = linear(x.reshape(2, -1, len(w)), w.T if transposed else w, transposed=transposed)
        return y.reshape(d_y.shape)

    expected = fp8.times_weight(x, w), fp8.times_weight(d_y, w.T), fp8.over_rows(x, d_y)
    assert_same_rounding(passes(layer, d_y, x, w), expected)


@each_path
@pytest.mark.quick(3)
@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", DENSE)
def test_a_gated_layer(name, transposed, is_joined, path):
    *args, d_y = dense_problem(name, "bfloat16")

    def layer(x, *parts):
        parts = [jnp.hstack(parts)] if is_joined else parts
        weight = tuple(w.T if transposed else w for w in parts)
        return linear(x, weight, activation="swiglu", transposed=transposed)

    assert_same_rounding(passes(layer, d_y, *args), swiglu_passes(*args, d_y), 0.015)


@each_card
@pytest.mark.quick(1)
def test_the_gradient_rounds_each_array_once_and_reads_the_saved_one(path):
    x, w, _, _ = dense_problem("small", "bfloat16")
    loss = lambda x, w: linear(x, w, activation="gelu").sum()  # noqa: E731
    calls = all_kernel_calls(compiled_text(jax.grad(loss, (0, 1)), x, w))
    # x and the cotangent, and the weight for each direction.
    assert calls == {"round_to_fp8": 4, "fp8_gemm_lhs": 2, "fp8_gemm_rhs": 1}


@each_card
@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "transform", ["vmap", "jvp", "vmap_of_grad", "hessian", "checkpoint", "scan"]
)
def test_transforms_agree_with_the_exact_layer_to_fp8s_error(transform, path):
    args = [
        normal(*shape, dtype="bfloat16", seed=i) / 2 for i, shape in enumerate([(16, 24), (24, 32)])
    ]
    jk.testing.check(
        partial(linear, activation="silu"),
        *(np.asarray(x, "bfloat16") for x in args),
        reference=lambda x, w: jax.nn.silu(x @ w),
        transforms=[transform],
        tolerance=0.3,
    )


@pytest.mark.skipif(ON_GPU, reason="it needs several devices")
@pytest.mark.quick(2)
@pytest.mark.parametrize("path", [*emulation.CARD_NAMES[:1], "jax"], indirect=True)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("axis", "mkn")
def test_devices_may_divide_any_axis(axis, kind, path):
    mesh = jax.make_mesh((2,), ("d",), (getattr(jax.sharding.AxisType, kind),))
    x, w, d_y = (varied(256, 256, dtype="bfloat16", seed=i) for i in range(3))
    specs = {
        y: NamedSharding(mesh, P(*("d" if a == axis else None for a in y)))
        for y in ("mk", "kn", "mn")
    }
    layer = partial(linear, out_sharding=specs["mn"] if kind == "Explicit" else None)
    with jax.set_mesh(mesh):
        found = passes(layer, *jax.device_put([d_y, x, w], [specs[y] for y in ("mn", "mk", "kn")]))
    expected = fp8.times_weight(x, w), fp8.times_weight(d_y, w.T), fp8.over_rows(x, d_y)
    assert_same_rounding(found, expected)


def moe_passes(x, w_in, w_out, gates, ids, d_y):
    """One expert at a time, with its rows in the order of their slots."""
    narrow = lambda y: np.float64(np.asarray(y).astype(x.dtype))  # noqa: E731
    y, d_x, d_in, d_out, d_gates = (np.zeros(v.shape) for v in (x, x, w_in, w_out, gates))
    for e in np.unique(ids[ids >= 0]):
        tokens, choices = np.nonzero(ids == e)
        rows, cotangents, gate = x[tokens], d_y[tokens], np.float64(gates[tokens, choices, None])
        a, b = np.split(narrow(fp8.times_weight(rows, w_in[e])), 2, 1)
        sigmoid, u = (
            1 / (1 + np.exp(-a.clip(-700))),
            narrow(fp8.times_weight(cotangents, w_out[e].T)),
        )
        activated = a * sigmoid * b
        d_hidden = narrow(
            np.tile(gate * u, 2) * np.hstack([b * sigmoid * (1 + a * (1 - sigmoid)), a * sigmoid])
        )
        np.add.at(y, tokens, gate * fp8.times_weight(narrow(activated), w_out[e]))
        np.add.at(d_x, tokens, fp8.times_weight(d_hidden, w_in[e].T))
        d_in[e], d_out[e] = (
            fp8.over_rows(rows, d_hidden),
            fp8.over_rows(narrow(gate * activated), cotangents),
        )
        d_gates[tokens, choices] = (u * activated).sum(1)
    return y, d_x, d_in, d_out, d_gates


@each_path
@pytest.mark.quick(3)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("stored", ["joined", "pair", "transposed pair"])
def test_every_pass_of_moe_rounds_both_operands(stored, dtype, path):
    if (path, dtype) == ("jax", "bfloat16"):
        pytest.skip("it rounds inside the activation, which changes the next matmul's scales")
    t, d, f = (3000, 520, 384) if ON_GPU else (90, 24, 128)
    shapes = (t, d), (3, d, 2 * f), (3, f, d), (t, d)
    x, w_in, w_out, d_y = (varied(*s, dtype=dtype, seed=i) for i, s in enumerate(shapes))
    rng = np.random.default_rng(0)
    # Scaling by a power of two changes no rounding, so it does not matter where it is applied.
    gates, ids = (
        np.float32(2.0 ** rng.integers(-2, 1, (t, 2))),
        rng.choice([-1, 0, 0, 0, 0, 2], (t, 2)),
    )
    transposed = stored.startswith("transposed")

    def layer(x, w_in, w_out, gates):
        *parts, w_out = (w.mT if transposed else w for w in (*jnp.split(w_in, 2, 2), w_out))
        w_in = w_in if stored == "joined" else tuple(parts)
        return jk.moe(x, w_in, w_out, ids, gates, transposed=transposed, precision="fp8")

    found = passes(layer, d_y, x, w_in, w_out, gates)
    assert_same_rounding(found, moe_passes(x, w_in, w_out, gates, ids, d_y), 0.015)


@each_card
@pytest.mark.quick(1)
def test_moe_with_biases_and_interleaved_columns(path):
    shapes = (20, 24), (2, 24, 48), (2, 24, 24), (2, 48), (2, 24)
    x, w_in, w_out, b_in, b_out = (
        normal(*s, dtype="bfloat16", seed=i) for i, s in enumerate(shapes)
    )
    options = {"bias_in": b_in, "bias_out": b_out, "interleaved": True, "precision": "fp8"}
    y = jk.moe(
        x,
        w_in,
        w_out,
        np.ones((20, 1), int),
        np.ones((20, 1)),
        activation=lambda a, b: a * b,
        **options,
    )
    hidden = np.float64(fp8.times_weight(x, w_in[1]).astype(x.dtype) + b_in[1])
    activated = (hidden[:, ::2] * hidden[:, 1::2]).astype(x.dtype)
    assert_same_rounding([y], [fp8.times_weight(activated, w_out[1]) + np.float64(b_out[1])], 0.015)


@each_card
@pytest.mark.quick(1)
def test_a_small_weights_gradient_is_summed_in_parts(path):
    x, w, d_y = (
        varied(*s, dtype="bfloat16", seed=len(s)) for s in ((3200, 8), (8, 16), (3200, 16))
    )
    d_w = jax.jit(lambda w: jax.vjp(partial(linear, x), w)[1](d_y))(w)
    assert_same_rounding(d_w, [fp8.over_rows(x, d_y)])


def test_a_quantised_weight_is_widened_and_rounded():
    x, w, _, _ = dense_problem("small", "float32")
    weight = jk.quantize(w, "int8")
    assert_same_rounding([linear(x, weight)], [fp8.times_weight(x, weight.dequantize())])


@each_path
@pytest.mark.quick(3)
@pytest.mark.parametrize("op", ["linear", "ragged_dot"])
@pytest.mark.parametrize("rows", [5, 1600])
def test_a_weight_that_is_stored_as_fp8_is_used_as_it_is(rows, op, path):
    """No block's largest code is 448, so rounding it again would change it."""
    x, d_y = (varied(rows, n, dtype="bfloat16", seed=n) for n in (136, 256))
    codes, scales = normal(2, 136, 256, dtype="float8_e4m3fn"), np.float32([[[1, 3], [7, 0.3]]] * 2)
    exact = np.float64(codes[1]) * np.kron(scales[1], np.ones((128, 128)))[:136]
    if op == "linear":
        fn = partial(linear, weight=jk.Quantized.from_parts("fp8", codes[1], scales[1]))
    else:
        weight = jk.Quantized.from_parts("fp8", codes, scales)
        fn = partial(ragged_dot, rhs=weight, group_sizes=np.int32([0, rows]))
    expected = fp8.rounded(x, 1, 128) @ exact, fp8.rounded(d_y, 1, 128) @ exact.T
    assert_same_rounding(passes(fn, d_y, x), expected)


def test_integers_and_other_ops_refuse_it():
    with pytest.raises(TypeError, match="for FP8"):
        ragged_dot(jnp.ones((2, 2), int), jnp.ones((1, 2, 2), int), jnp.array([2]))
    with pytest.raises(ValueError, match="precision"):
        jk.accelerate(jnp.sin, precision="fp4")
