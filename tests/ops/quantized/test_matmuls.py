"""The ops on quantised weights, against the weights' values in float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import emulation, oracles, weights
from support.emulation import each_card, each_path
from support.helpers import ON_GPU, compiled_text, exactly, three_passes
from support.weights import FORMATS

import jaxkern as jk
from jaxkern._ops.quantized import blocked, matmul, widen
from jaxkern.testing._compare import assert_close

path = emulation.path
HANDLERS = "few_rows quantized experts logits scatter"
TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 1e-5}


def normal(*shape, dtype="bfloat16", seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def check(ours, oracle, *args, factor=1):
    expected = exactly(three_passes(oracle), *args)
    assert_close(
        jax.jit(three_passes(ours))(*args), expected, factor * TOLERANCES[args[0].dtype.name]
    )


@pytest.fixture(params=["few rows", "many rows"])
def route(request, monkeypatch):
    if request.param == "many rows":
        for module in matmul, widen:
            monkeypatch.setattr(module, "MAX_FEW_ROWS", 0)
    return request.param


@each_card
@pytest.mark.quick(8)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("format", [*FORMATS, "zero points"])
def test_each_weight_is_widened_to_its_value(format, dtype, route, path, lowered_targets):
    options = {"group_size": 32, "has_zero_points": True} if format == "zero points" else {}
    quantized, values = weights.drawn("int4" if options else format, (130, 70), dtype, **options)
    rows, pull = jax.vjp(lambda x: jk.linear(x, quantized), jnp.eye(130, dtype=dtype)[::9])
    (columns,) = pull(jnp.eye(70, dtype=dtype)[-15:])
    # Only nf4's levels are not exact in 16 bits.
    close = {
        "rtol": 2 * float(jnp.finfo(dtype).eps) * (format == "nf4"),
        "atol": 2**-23 * (dtype == "float16"),
    }
    np.testing.assert_allclose(np.float64(rows), values[::9], **close)
    np.testing.assert_allclose(np.float64(columns), values.T[-15:], **close)
    assert lowered_targets == {"few_rows" if route == "few rows" else "quantized_widen"}


@each_card
@pytest.mark.quick(4)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 2200, 17), (13, 700, 130), (20, 64, 2100), (50, 1500, 200), (140, 300, 200)]
    + [
        (3, 300, 51_000),
        (9, 300, 24_000),
        (30, 300, 24_000),
        (100, 300, 24_000),
        (100, 300, 16_000),
    ]
    * ON_GPU,
)
@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_each_tiling(format, rows, inputs, outputs, path):
    quantized, values = weights.drawn(format, (inputs, outputs), "bfloat16")
    check(lambda x: jk.linear(x, quantized), lambda x: x @ values, normal(rows, inputs))


@each_card
@pytest.mark.quick(4)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("format", ["int4", "nf4", "mxfp4", "int8", "fp8"])
def test_float32_rows_keep_more_than_tf32s_bits_and_all_of_its_range(format, dtype, path):
    quantized = jk.quantize(normal(2, 130, 40, dtype=dtype), format)
    values, sizes = np.float64(quantized.dequantize()), np.int32([1, 2])
    scales = np.float32([[1e-25], [1], [1e25]])
    check(
        lambda x: jk.ragged_dot(x * scales, quantized, sizes) / scales,
        lambda x: oracles.ragged_dot(jnp, x, values, sizes),
        normal(3, 130, dtype="float32"),
        # Levels and scales that bfloat16 lacks are rounded before their product is.
        factor=1500 if dtype == "bfloat16" and format in ("nf4", "fp8") else 20,
    )


@each_path
def test_a_layer_of_transposed_parts(path):
    gate = jk.quantize(normal(24, 70) / 8, "nf4", transposed=True)
    up, dense = jk.quantize(normal(24, 70, seed=1) / 8, "int8"), normal(48, 70, seed=2) / 8

    def layer(parts):
        return lambda x, bias: jk.linear(x, parts, bias, activation="swiglu", transposed=True)

    joined = np.concatenate([np.float64(x) for x in (gate.dequantize(), up.dequantize(), dense)])

    def formula(x, bias):
        first, second = jnp.split(x @ joined.T + bias, 2, -1)
        return jax.nn.silu(first) * second

    check(layer((gate, up, dense)), formula, normal(2, 3, 70), normal(96), factor=2)


@each_path
@pytest.mark.parametrize("sizes", [[0, 19, 1, 0], [3, 0, 0, 2], [0, 0, 0, 0]], ids=str)
def test_ragged_dot(sizes, route, path):
    quantized, values = weights.drawn("mxfp4", (4, 70, 20), "bfloat16")
    sizes, x = np.int32(sizes), normal(21, 70)
    check(
        lambda x: jk.ragged_dot(x, quantized, sizes),
        lambda x: oracles.ragged_dot(jnp, x, values, sizes),
        x,
    )
    poisoned = jk.ragged_dot(x.at[sizes.sum() :].set(jnp.nan), quantized, sizes)
    assert not np.float32(poisoned)[sizes.sum() :].any()


@each_path
def test_ragged_dot_with_an_offset_and_a_wide_result(path):
    quantized, values = weights.drawn("int8", (2, 64, 16), "bfloat16")
    x = normal(9, 64)
    found = jk.ragged_dot(x, quantized, np.int32([2, 3, 1, 3]), None, jnp.float32, 1)
    expected = np.zeros((9, 16))
    expected[2:5], expected[5] = np.float64(x[2:5]) @ values[0], np.float64(x[5]) @ values[1]
    assert_close(found, expected, 1e-5)


@each_path
@pytest.mark.parametrize("transposed", [False, True])
def test_moe(transposed, route, path):
    shapes = [(3, 72, 24), (3, 72, 24), (3, 24, 72)]
    drawn = [
        weights.drawn("int4", x[:1] + x[:0:-1] if transposed else x, "bfloat16", seed=i)
        for i, x in enumerate(shapes)
    ]
    gate, up, down = (x.values.mT if transposed else x.values for x in drawn)
    ids = np.random.default_rng(0).integers(-1, 4, (2, 5, 2), np.int32)

    def ours(x, gates, bias_in, bias_out):
        *w_in, w_out = (x.quantized for x in drawn)
        options = {"bias_in": bias_in, "bias_out": bias_out, "transposed": transposed}
        return jk.moe(x, (*w_in,), w_out, ids, gates, **options)

    def formula(x, gates, bias_in, bias_out):
        hidden = jnp.einsum("btd,edf->btef", x, np.concatenate([gate, up], -1)) + bias_in
        y = jnp.einsum("btef,efd->bted", jax.nn.silu(hidden[..., :24]) * hidden[..., 24:], down)
        return jnp.einsum("bted,btje,btj->btd", y + bias_out, jax.nn.one_hot(ids, 3), gates)

    check(ours, formula, normal(2, 5, 72), normal(2, 5, 2), normal(3, 48), normal(3, 72), factor=4)


LABELS = np.int32([[3, 0, 36], [20, -100, 7]])
LOSSES = {
    "mean": lambda x, w, **o: jk.linear_cross_entropy(
        x, w, LABELS, reduction="mean", z_loss=0.1, **o
    ),
    "log_probs": lambda x, w, **o: jk.linear_log_probs(x, w, LABELS, temperature=0.7, **o).entropy,
    "divergence": lambda x, w, **o: jk.linear_kl_divergence(
        x, w, normal(2, 3, 72, seed=1).astype(x.dtype), w, **o
    ),
}


@each_path
@pytest.mark.quick(6)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_the_losses(name, transposed, route, path):
    quantized, values = weights.drawn("int4", (37, 72) if transposed else (72, 37), "bfloat16")

    def of_values(x):
        with jk.implementation("reference"):
            return LOSSES[name](x, values, transposed=transposed)

    check(
        lambda x: LOSSES[name](x, quantized, transposed=transposed),
        of_values,
        normal(2, 3, 72),
        factor=2,
    )


@each_path
def test_weights_are_stacked_for_scan_and_vmap(path):
    stack, values = weights.drawn("int4", (2, 40, 40), "bfloat16")

    def ours(x):
        scanned = lax.scan(lambda x, w: (jk.linear(x, w), None), x, stack)[0]
        return scanned, jax.vmap(jk.linear, (None, 0))(x, stack)

    check(ours, lambda x: (x @ values[0] @ values[1], x @ values), normal(3, 40), factor=2)


@pytest.mark.on_cpu
def test_a_cpu_widens_a_block_at_a_time(monkeypatch):
    monkeypatch.setattr(blocked, "_BLOCK_ELEMENTS", 2**15)
    quantized, values = weights.drawn("nf4", (700, 1000))
    x, passes = normal(2, 700, dtype="float32"), three_passes(lambda x: jk.linear(x, quantized))
    check(lambda x: jk.linear(x, quantized), lambda x: x @ values, x)
    for choice in "auto", "reference":
        with jk.implementation(choice):
            assert (
                jax.jit(passes).lower(x).compile().memory_analysis().temp_size_in_bytes
                < values.size
            )


@pytest.mark.on_cpu
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P(None, "model"), P("model"), P("model", None, None)], ids=str)
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_a_sharded_weight_is_not_gathered(format, spec, axis_type, monkeypatch):
    emulation.emulate(monkeypatch, "few_rows quantized")
    mesh = jax.make_mesh((4,), ["model"], (axis_type,), devices=jax.devices("cpu"))
    quantized, values = weights.drawn(format, (4, 512, 64)[-max(len(spec), 2) :], "bfloat16")
    sizes, x = np.int32([1, 0, 3, 2]), normal(6, 512)

    def ours(x, w):
        return jk.ragged_dot(x, w, sizes) if w.ndim == 3 else jk.linear(x, w)

    def formula(x):
        return oracles.ragged_dot(jnp, x, values, sizes) if values.ndim == 3 else x @ values

    expected = exactly(three_passes(formula), x)
    with jax.set_mesh(mesh):
        placed = jax.device_put(quantized, quantized.shardings(NamedSharding(mesh, spec)))
        run = jax.jit(lambda x, w: three_passes(lambda x: ours(x, w))(x))
        assert_close(run(np.asarray(x), placed), expected, 2**-6)
        text = compiled_text(run, np.asarray(x), placed)
    assert not [line for line in text.splitlines() if re.search(r"u32\[\d+,.* all-gather\(", line)]


@pytest.mark.on_cpu
def test_a_shard_is_a_weight_inside_shard_map():
    mesh = jax.make_mesh((4,), ["model"], devices=jax.devices("cpu"))
    quantized, values = weights.drawn("nf4", (256, 20))
    specs = P(None, "model"), quantized.shardings(P("model"))

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P())
    def layer(x, w):
        return lax.psum(jk.linear(x, w), "model")

    x = normal(3, 256, dtype="float32")
    with jax.set_mesh(mesh):
        assert_close(
            layer(*jax.device_put((np.asarray(x), quantized), specs)), np.float64(x) @ values, 1e-5
        )
