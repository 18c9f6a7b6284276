"""The three layers with a convolution and a state."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx
from jax.sharding import AxisType
from support import oracles

from jaxkern.nnx import GatedDeltaNet, Mamba, Mamba2
from jaxkern.testing._compare import assert_close, widened

x = np.random.default_rng(0).normal(size=(2, 21, 8)).astype(np.float32)
LAYERS = {
    Mamba: {"state_size": 5, "dt_rank": 3},
    Mamba2: {"state_size": 5, "head_size": 4, "groups": 2},
    GatedDeltaNet: {"heads": 4, "key_heads": 2, "key_size": 3, "value_size": 5},
}
each_layer = pytest.mark.parametrize("kind", LAYERS)


@pytest.fixture(autouse=True)
def float32_products():
    with jax.default_matmul_precision("highest"):
        yield


def build(kind, **options):
    layer, rng = kind(8, **LAYERS[kind], **options, rngs=nnx.Rngs(0)), np.random.default_rng(1)
    noisy = jax.tree.map(lambda p: p + np.float32(0.2 * rng.normal(size=p.shape)), nnx.state(layer))
    nnx.update(layer, noisy)
    return layer


def silu(z):
    return z * scipy.special.expit(z)


def heads(y, count):
    return y.reshape(2, 21, count, -1)


def mamba(p):
    u, gate = np.split(x @ p["in_proj"]["kernel"], 2, -1)
    u, _ = oracles.causal_conv1d(np, u, p["conv_kernel"], p["conv_bias"], activation="silu")
    dt, B, C = np.split(u @ p["x_proj"]["kernel"], [3, 8], -1)
    dt = np.logaddexp(dt @ p["dt_proj"]["kernel"] + p["dt_bias"], 0)
    y, _ = oracles.selective_scan(np, u, dt, -np.exp(p["A_log"]), B, C)
    return (y + u * p["D"]) * silu(gate)


def mamba2(p):
    gate, u, dt = np.split(x @ p["in_proj"]["kernel"], [16, 52], -1)
    u, _ = oracles.causal_conv1d(np, u, p["conv_kernel"], p["conv_bias"], activation="silu")
    u, B, C = map(heads, np.split(u, [16, 26], -1), (4, 2, 2))
    dt = np.logaddexp(dt + p["dt_bias"], 0)
    y, _ = oracles.linear_attention(np, C, B, dt[..., None] * u, -dt * np.exp(p["A_log"]), scale=1)
    y = heads(y + p["D"][:, None] * u, 2) * heads(silu(gate), 2)
    return oracles.rms_norm(np, y, eps=1e-5).reshape(gate.shape) * p["norm_scale"]


def gated_delta_net(p):
    qkv, z, b, a = (x @ p[f"in_proj_{name}"]["kernel"] for name in ("qkv", "z", "b", "a"))
    qkv, _ = oracles.causal_conv1d(np, qkv, p["conv_kernel"], activation="silu")
    q, k, v = map(heads, np.split(qkv, [6, 12], -1), (2, 2, 4))
    log_decay = -np.exp(p["A_log"]) * np.logaddexp(a + p["dt_bias"], 0)
    y, _ = oracles.gated_delta_rule(
        np, q, k, v, log_decay, scipy.special.expit(b), normalize_qk=True
    )
    return oracles.rms_norm(np, y, p["norm_scale"], eps=1e-6).reshape(z.shape) * silu(z)


@pytest.mark.parametrize(
    ("kind", "formula"), [(Mamba, mamba), (Mamba2, mamba2), (GatedDeltaNet, gated_delta_net)]
)
def test_it_is_the_published_layer(kind, formula):
    layer = build(kind)
    p = jax.tree.map(widened, nnx.to_pure_dict(nnx.state(layer)))
    assert_close(nnx.jit(kind.__call__)(layer, x), formula(p) @ p["out_proj"]["kernel"], 3e-5)


@each_layer
def test_prompts_of_unequal_length_and_then_single_steps(kind):
    lengths = np.array([1, 6])

    @nnx.jit
    def decode(layer):
        prompts = np.where(np.arange(7)[:, None] < lengths[:, None, None], x[:, :7], np.nan)
        _, cache = layer.decode(prompts, layer.init_cache((2,)), lengths=lengths)
        following = lengths + np.arange(5)[:, None]
        steps = x[[0, 1], following][:, :, None]
        _, ys = jax.lax.scan(lambda cache, x: layer.decode(x, cache)[::-1], cache, steps)
        return ys[:, :, 0], layer(x)[np.arange(2), following]

    assert_close(*decode(build(kind)), 3e-5)


@pytest.mark.slow
@pytest.mark.on_cpu
@each_layer
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_every_call_works_on_a_mesh(kind, axis_type):
    def calls(layer, x, lengths, ids):
        y, cache = layer.decode(x, layer.init_cache((2,)), lengths=lengths)
        return y[:, :3], layer.decode(x[:, :1], cache), layer(x, segment_ids=ids)

    args = x[:, :6], np.int32([3, 6]), np.int32([[0, 0, 1, 1, 1, 1], [0] * 6])
    expected = nnx.jit(calls)(build(kind), *args)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (axis_type,), devices=jax.devices("cpu"))):
        assert_close(nnx.jit(calls)(build(kind), *jax.device_put(args, jax.P("a"))), expected, 3e-5)


@each_layer
def test_packed_documents_stay_apart(kind):
    ids = np.broadcast_to(np.arange(21) >= 9, (2, 21)).astype(np.int32)
    both = nnx.jit(lambda layer: (layer(x, segment_ids=ids)[:, 9:], layer(x[:, 9:])))
    assert_close(*both(build(kind)), 3e-5)


@pytest.mark.quick(1)
@each_layer
def test_every_projection_can_be_wrapped(kind):
    layer, merged = build(kind), build(kind)
    for name, base in list(vars(layer).items()):
        if isinstance(base, nnx.Linear):
            sizes = base.in_features, 2, base.out_features
            lora = nnx.LoRA(*sizes, base_module=base, rngs=nnx.Rngs(1))
            lora.lora_b[...] += 0.3
            setattr(layer, name, lora)
            getattr(merged, name).kernel[...] += lora.lora_a[...] @ lora.lora_b[...]
    run = nnx.jit(kind.__call__)
    assert_close(run(layer, x), run(merged, x), 1e-4)


@pytest.mark.on_cpu
@pytest.mark.quick(1)
@each_layer
def test_initialisers_and_sharding(kind):
    mesh = jax.make_mesh(
        (2,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    with jax.set_mesh(mesh):
        layer = kind(
            8,
            **LAYERS[kind],
            kernel_init=nnx.with_partitioning(jax.nn.initializers.ones, (None, "a")),
            out_kernel_init=jax.nn.initializers.zeros,
            out_kernel_metadata={"out_sharding": ("a", None)},
            rngs=nnx.Rngs(0),
        )
        first = layer.in_proj_qkv if kind is GatedDeltaNet else layer.in_proj
        assert first.kernel[...].sharding.spec == jax.P(None, "a") and first.kernel[...].all()
        assert layer.out_proj.kernel[...].sharding.spec == jax.P("a", None)
        assert not nnx.jit(kind.__call__)(layer, x).any()


@each_layer
def test_activations_keep_their_dtype_and_the_state_is_wider(kind):
    layer = build(kind, dtype=jnp.bfloat16)
    y, cache = jax.eval_shape(lambda: layer.decode(x, layer.init_cache((2,))))
    assert (y.dtype, cache.conv.dtype, cache.state.dtype) == (
        jnp.bfloat16,
        jnp.bfloat16,
        jnp.float32,
    )
    assert b"jaxkern.nnx._" not in pickle.dumps((kind, layer.init_cache()))


def test_mistakes_are_named():
    layer = build(Mamba)
    with pytest.raises(ValueError, match=r"Mamba: x must have shape \(..., T, 8\), got \(8,\)"):
        layer(x[0, 0])
    with pytest.raises(ValueError, match=r"Mamba: lengths must have shape \(2,\), got \(3,\)"):
        layer.decode(x, layer.init_cache((2,)), lengths=np.arange(3))
    with pytest.raises(ValueError, match="state_size must be a positive int, got 0"):
        Mamba(8, state_size=0, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="head_size must divide the channels, 16, got 64"):
        Mamba2(8, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="key_heads must divide the heads, 3, got 2"):
        GatedDeltaNet(8, heads=3, key_heads=2, rngs=nnx.Rngs(0))
