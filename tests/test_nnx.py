import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx
from support import oracles
from support.helpers import compiled_text, kernel_calls, run_python

import jaxkern.nnx
from jaxkern.testing._compare import assert_close, widened

x = np.random.default_rng(0).normal(size=(2, 21, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def float32_products():
    with jax.default_matmul_precision("highest"):
        yield


def perturbed(module):
    rng = np.random.default_rng(1)
    nnx.update(
        module, jax.tree.map(lambda p: p + 0.2 * rng.normal(size=p.shape), nnx.state(module))
    )
    return module


@pytest.mark.parametrize(
    ("name", "options"),
    [("RMSNorm", {}), ("LayerNorm", {"epsilon": 0.1}), ("LayerNorm", {"use_scale": False})],
)
def test_flaxs_checkpoints_carry_over(name, options):
    theirs = perturbed(getattr(nnx, name)(8, rngs=nnx.Rngs(0), **options))
    ours = getattr(jaxkern.nnx, name)(8, rngs=nnx.Rngs(0), **options)
    assert jax.tree.structure(nnx.state(ours)) == jax.tree.structure(nnx.state(theirs))
    nnx.update(ours, nnx.state(theirs))
    assert_close(ours(x), theirs(x), 1e-5)
    assert kernel_calls(compiled_text(lambda x: ours(x), x))


def test_norms_return_the_dtype_asked_for_or_the_inputs():
    half = jnp.asarray(x, jnp.bfloat16)
    assert jaxkern.nnx.RMSNorm(8, rngs=nnx.Rngs(0))(half).dtype == jnp.bfloat16
    widening = jaxkern.nnx.LayerNorm(8, dtype=jnp.float32, rngs=nnx.Rngs(0))
    assert_close(widening(half), oracles.layer_norm(np, widened(half), eps=1e-6), 1e-5)


@pytest.fixture
def block():
    return perturbed(jaxkern.nnx.Mamba(8, state_size=5, dt_rank=3, rngs=nnx.Rngs(0)))


def test_mamba_is_the_published_block(block):
    p = jax.tree.map(widened, nnx.to_pure_dict(nnx.state(block)))
    u, gate = np.split(x @ p["in_proj"]["kernel"], 2, -1)
    u, _ = oracles.causal_conv1d(np, u, p["conv_kernel"], p["conv_bias"], activation="silu")
    dt, B, C = np.split(u @ p["x_proj"]["kernel"], [3, 8], -1)
    dt = np.logaddexp(dt @ p["dt_proj"]["kernel"] + p["dt_bias"], 0)
    y, _ = oracles.selective_scan(np, u, dt, -np.exp(p["A_log"]), B, C)
    expected = ((y + u * p["D"]) * gate * scipy.special.expit(gate)) @ p["out_proj"]["kernel"]
    assert_close(nnx.jit(type(block).__call__)(block, x), expected, 3e-5)


def test_mamba_decodes_a_prompt_and_then_single_steps(block):
    @nnx.jit
    def decode(block, x):
        prompt, cache = block.decode(x[:, :2], block.init_cache((2,)))
        step = lambda cache, x: block.decode(x, cache)[::-1]  # noqa: E731
        _, rest = jax.lax.scan(step, cache, x[:, 2:, None].swapaxes(0, 1))
        return jnp.concatenate([prompt, rest[:, :, 0].swapaxes(0, 1)], 1), block(x)

    assert_close(*decode(block, x), 1e-5)


def test_mamba_keeps_packed_documents_apart(block):
    ids = np.broadcast_to(np.arange(21) >= 9, (2, 21)).astype(np.int32)
    both = nnx.jit(lambda block: (block(x, segment_ids=ids)[:, 9:], block(x[:, 9:])))
    assert_close(*both(block), 1e-5)


def test_mamba_names_a_mistake(block):
    with pytest.raises(ValueError, match=r"Mamba: x must have shape \(..., T, 8\), got \(8,\)"):
        block(x[0, 0])
    with pytest.raises(ValueError, match="state_size must be a positive int, got 0"):
        jaxkern.nnx.Mamba(8, state_size=0, rngs=nnx.Rngs(0))


def test_flax_is_optional():
    script = (
        "import sys; sys.modules['flax'] = None; import jaxkern; print('ok'); import jaxkern.nnx"
    )
    result = run_python("-c", script)
    assert result.stdout == "ok\n"
    assert "jaxkern.nnx needs Flax" in result.stderr


@pytest.mark.parametrize("name", ["in_proj", "x_proj", "dt_proj", "out_proj"])
def test_a_replaced_sublayer_is_called(name):
    block, x = (
        jaxkern.nnx.Mamba(8, rngs=nnx.Rngs(0)),
        jax.random.normal(jax.random.key(0), (1, 4, 8)),
    )
    base = getattr(block, name)
    before = block(x)
    lora = nnx.LoRA(base.in_features, 2, base.out_features, base_module=base, rngs=nnx.Rngs(1))
    setattr(block, name, lora)
    lora.lora_b[...] += 3
    adapted = block(x)
    base.kernel[...] += lora.lora_a[...] @ lora.lora_b[...]
    setattr(block, name, base)
    assert jnp.abs(adapted - before).max() > 1e-5
    assert jnp.allclose(adapted, block(x), rtol=1e-2, atol=1e-2 * jnp.abs(adapted - before).max())
