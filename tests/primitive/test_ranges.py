"""Where the operands and the result fit their dtype, no intermediate overflows or loses digits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import emulation, oracles
from support.helpers import exactly, three_passes

import jaxkern as jk
from jaxkern.testing._compare import assert_close, tolerance_for

HANDLERS = "linear_attention"
path = emulation.path
rng = np.random.default_rng
each_choice = pytest.mark.parametrize("choice", ["auto", "reference"])


def assert_rows_are_close(found, expected, tolerance):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        for i, (row, right) in enumerate(zip(np.float64(a), b, strict=True)):
            size = np.abs(right).max() or 1
            assert_close(row / size, right / size, tolerance, f"row {i}")


@pytest.mark.quick(8)
@each_choice
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "add_rms_norm", "gated_rms_norm"])
@pytest.mark.parametrize("width", [24, 4096, 70_001])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_norms_of_huge_and_tiny_rows(choice, name, width, dtype):
    scales = np.array([1, 3e17, 1e30, 1e-25])[:, None]
    x = np.asarray(scales * rng(0).normal(1, 1, (4, width)), jnp.dtype(dtype))
    other = {"add_rms_norm": [0 * x], "gated_rms_norm": [np.ones_like(x)]}.get(name, [])

    def passes(f, x):
        def normed(x):
            return jax.tree.leaves(f(x, *other, eps=0.0))[0]

        turned = jnp.flip(x, -1)
        y, pull = jax.vjp(normed, x)
        return y, jax.jvp(normed, (x,), (turned,))[1], pull((turned / scales).astype(y.dtype))

    with jk.implementation(choice):
        found = jax.jit(partial(passes, getattr(jk, name)))(x)
    expected = exactly(partial(passes, partial(getattr(oracles, name), jnp)), x)
    assert_rows_are_close(found, expected, 2 * tolerance_for([x]))


@emulation.each_path
def test_a_float16_state_beyond_its_range(path):
    q, k = np.full((256, 1, 16), 1e-3, np.float16), np.full((256, 1, 16), 20, np.float16)

    def loss(q):
        return 0.01 * jk.linear_attention(q, k, k)[0].astype(jnp.float32).sum()

    assert_close(jax.jit(jax.grad(loss))(q)[:, 0, 0], 16.0 * np.arange(1, 257), 0.02)


@emulation.each_path
def test_huge_queries_and_keys_are_normalized(path):
    q, k, v = np.asarray(rng(0).normal(size=(3, 70, 1, 16)), jnp.bfloat16)
    gates = np.full((70, 1), 0.5, np.float32)

    def rule(factor, v):
        return jk.gated_delta_rule(factor * q, factor * k, v, -gates, gates, normalize_qk=True)[0]

    huge, usual = (jax.jit(three_passes(partial(rule, f)))(v) for f in (2.0**70, 1.0))
    assert_close(huge, usual, tolerance_for([v]))
