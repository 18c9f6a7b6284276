"""`linear` and `moe` on the kernel for few rows, against their formulas in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import emulation, oracles
from support.attention import normal
from support.emulation import each_card
from support.helpers import ON_GPU, all_kernel_calls, exactly, three_passes

import jaxkern as jk
from jaxkern.testing._compare import assert_close
from jaxkern.testing._transforms import TRANSFORMS

HANDLERS = "few_rows"
path = emulation.path

ALL = "norm bias residual"
# The rows, the inputs, each part's outputs, the parts that the layer has, and its options.
LAYERS = {
    "bare": (1, 1096, [72], "", {}),
    "three parts": (5, 520, [136, 8, 64], "norm bias", {"transposed": True}),
    "a gated pair": (3, 264, [72, 72], ALL, {"activation": "swiglu", "transposed": True}),
    "halves": (16, 200, [256], ALL, {"activation": lambda x, y: jnp.sin(x) * y}),
    "interleaved": (20, 72, [80], ALL, {"activation": "geglu", "interleaved": True}),
    "transposed and interleaved": (
        8,
        2056,
        [48],
        ALL,
        {"activation": "geglu", "interleaved": True, "transposed": True},
    ),
    "transposed halves": (30, 256, [256], "bias", {"activation": "swiglu", "transposed": True}),
    "many rows": (64, 1024, [200], ALL, {"activation": "silu"}),
    "many gated rows": (50, 1096, [128, 128], ALL, {"activation": "swiglu"}),
    "parts and a residual": (2, 64, [8, 16], "residual", {"activation": "relu"}),
}
if ON_GPU:
    LAYERS["wide"] = 1, 4096, [12288, 12288], "norm", {"activation": "swiglu", "transposed": True}


def drawn(format, shape, dtype, transposed, seed=0):
    """A weight as it is stored, and its `[..., inputs, outputs]` values."""
    weight = normal(*shape, dtype=dtype, seed=seed + 10) * np.array(shape[-2] ** -0.5, dtype)
    weight = np.swapaxes(weight, -1, -2) if transposed else weight
    stored = jk.quantize(weight, format, transposed=transposed) if format else jnp.asarray(weight)
    values = np.float64(stored.dequantize() if format else stored)
    return stored, np.swapaxes(values, -1, -2) if transposed else values


def layer(name, format=None, dtype="bfloat16", wide="bfloat16"):
    """Our function, its formula, and their arguments. `wide` is the norm's and the residual's."""
    rows, inputs, widths, present, options = LAYERS[name]
    transposed, activation = options.get("transposed", False), options.get("activation")
    parts, values = zip(
        *(drawn(format, (inputs, n), dtype, transposed, i) for i, n in enumerate(widths)),
        strict=True,
    )

    def formula(x, extras):
        x = oracles.rms_norm(jnp, x, extras["norm"], eps=0.5) if "norm" in extras else x
        y = x @ np.hstack(values) + extras.get("bias", 0)
        y = oracles.activate(jnp, y, activation, "interleaved" in options) if activation else y
        return y + extras.get("residual", 0)

    x = normal(rows, inputs, dtype=dtype) * np.linspace(1.5, 0.1, rows).astype(dtype)[:, None]
    extras = {
        "norm": 1 + normal(inputs, dtype=wide, seed=1) / 2,
        "bias": normal(sum(widths), dtype=dtype, seed=2),
        "residual": normal(*jax.eval_shape(formula, x, {}).shape, dtype=wide, seed=3),
    }
    extras = {key: extras[key].astype(dtype if key == "bias" else wide) for key in present.split()}
    return lambda x, extras: jk.linear(x, parts, eps=0.5, **extras, **options), formula, (x, extras)


def check(ours, formula, args, launches=1):
    compiled = jax.jit(ours).lower(*args).compile()
    assert all_kernel_calls(compiled.as_text())["few_rows"] == launches
    assert_close(compiled(*args), exactly(formula, *args), 2**-5)


@each_card
@pytest.mark.quick(8)
@pytest.mark.parametrize("format", [None, "int4", "fp8"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_one_launch(name, format, path):
    check(*layer(name, format))


@each_card
@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_norms_weight_and_the_residual_may_be_float32(dtype, path):
    ours, formula, args = layer("a gated pair", dtype=dtype, wide="float32")
    assert jax.eval_shape(ours, *args).dtype == np.float32
    check(ours, formula, args)


@each_card
def test_float16_rows_may_be_large_before_their_norm(path):
    x, norm = np.full((1, 64), 6e4, np.float16), np.full(64, 4, np.float16)
    assert jk.linear(x, np.eye(64, dtype=np.float16), norm=norm).tolist() == [[4] * 64]


@each_card
@pytest.mark.parametrize("transposed", [False, True])
def test_a_weight_may_be_an_unaligned_slice(transposed, path):
    def weight(flat):
        return flat[3:].reshape(72, 72)

    check(
        lambda x, flat: jk.linear(x, weight(flat), transposed=transposed),
        lambda x, flat: x @ (weight(flat).T if transposed else weight(flat)),
        (normal(2, 72, dtype="bfloat16"), normal(3 + 72 * 72, dtype="bfloat16", seed=1)),
    )


@each_card
def test_vmap_adds_rows_and_derivatives_take_the_general_path(path):
    ours, formula, (x, extras) = layer("three parts")
    check(jax.vmap(ours, (0, None)), formula, (x, extras))
    many = np.tile(x, (20, 1))
    assert_close(jax.vmap(ours, (0, None))(many, extras), exactly(formula, many, extras), 2**-6)
    passes = [three_passes(lambda x, f=f: f(x, extras)) for f in (ours, formula)]
    assert_close(jax.jit(passes[0])(x), exactly(passes[1], x), 2**-5)


@pytest.mark.quick(2)
@pytest.mark.parametrize("path", emulation.CARD_NAMES[:1], indirect=True)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_under_a_transform(transform, path):
    shapes = (4, 16), (16, 16), (16,), (4, 8)
    args = [normal(*shape, dtype="float16", seed=i) / 2 for i, shape in enumerate(shapes)]

    def ours(x, weight, bias, residual):
        return jk.linear(x, weight, bias, activation="swiglu", residual=residual)

    def formula(x, weight, bias, residual):
        return oracles.activate(jnp, x @ weight + bias, "swiglu") + residual

    check(ours, formula, args)
    jk.testing.check(ours, *args, reference=formula, transforms=[transform], tolerance=5e-3)


@pytest.mark.skipif(ON_GPU, reason="it needs several devices")
@pytest.mark.parametrize("path", ["hopper"], indirect=True)
def test_xla_divides_a_sharded_weight_and_shard_map_runs_the_kernel(path):
    x, weight = normal(2, 64, dtype="bfloat16"), normal(64, 128, dtype="bfloat16", seed=1)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), axis_types=(AxisType.Auto,))):
        args = jax.device_put((x, weight), (P(), P(None, "a")))
        text = jax.jit(jk.linear).lower(*args).compile().as_text()
        assert not all_kernel_calls(text) and "all-gather" not in text
        on_shards = jax.shard_map(jk.linear, in_specs=(P(), P(None, "a")), out_specs=P(None, "a"))
        check(on_shards, jnp.matmul, args)


@each_card
@pytest.mark.quick(3)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_a_few_tokens_read_only_their_experts(format, transposed, path):
    (w_in, in_values), (w_out, out_values) = (
        drawn(format, shape, "bfloat16", transposed) for shape in ((12, 136, 128), (12, 64, 136))
    )
    if not format:
        w_in, w_out = (w.at[::4].set(jnp.nan) for w in (w_in, w_out))
    ids, gates = np.int32([[3, 3, 12], [-1, 4, 11]]), np.float32([[0.5, 1, 1], [1, 0, -2]])
    biases = {"bias_in": normal(12, 128, seed=4), "bias_out": normal(12, 136, seed=5)}
    check(
        lambda x: jk.moe(x, w_in, w_out, ids, gates, transposed=transposed, **biases),
        lambda x: oracles.moe(jnp, x, in_values, out_values, ids, gates, **biases),
        (normal(2, 136, dtype="bfloat16"),),
        launches=2,
    )
