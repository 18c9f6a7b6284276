import jax
import jax.numpy as jnp
import numpy as np
import pytest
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


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize(
    "options",
    [
        {"scale_metadata": {"note": 1}, "use_fast_variance": False, "param_dtype": jnp.float16},
        {"reduction_axes": (1, 2)},
        {"reduction_axes": 1},
    ],
    ids=lambda options: str(list(options)),
)
@pytest.mark.parametrize("mask", [None, np.arange(8) < 5], ids=["all", "masked"])
def test_norms_take_flaxs_arguments(name, options, mask):
    ours, theirs = (getattr(m, name)(8, rngs=nnx.Rngs(0), **options) for m in (jaxkern.nnx, nnx))
    assert ours.scale.get_metadata() == theirs.scale.get_metadata()
    assert_close(ours(x, mask=mask), theirs(x, mask=mask), 1e-5)


def test_flax_is_optional():
    script = (
        "import sys; sys.modules['flax'] = None; import jaxkern; print('ok'); import jaxkern.nnx"
    )
    result = run_python("-c", script)
    assert result.stdout == "ok\n"
    assert "jaxkern.nnx needs Flax" in result.stderr
