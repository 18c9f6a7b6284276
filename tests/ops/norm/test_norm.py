"""What is particular to the norms and softmax."""

from functools import partial

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from support import emulation, oracles
from support.helpers import ON_GPU, assert_matches_oracle, exactly, kernel_calls, three_passes
from support.table import ADD_RMS_NORM, CROSS_ENTROPY, LAYER_NORM, RMS_NORM, SOFTMAX

import jaxkern as jk
from jaxkern.testing._compare import assert_close, widened


@hypothesis.given(
    entry=st.sampled_from([RMS_NORM, LAYER_NORM, CROSS_ENTROPY, SOFTMAX]),
    batch=st.lists(st.integers(1, 40), max_size=2).map(tuple),
    width=st.integers(8, 3000),
    dtype=st.sampled_from(["float16", "float32"]),
)
def test_any_shape(entry, batch, width, dtype):
    assert_matches_oracle(entry, *entry.arguments(batch, width, dtype))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_every_16_bit_value_is_read_and_written_exactly(dtype):
    """With rows of ones, the result is the weight."""
    every = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(16, -1)
    with np.errstate(invalid="ignore"):
        is_subnormal_float32 = np.abs(every.astype(np.float32)) < 2.0**-126
    every = np.where(is_subnormal_float32, dtype(0), every)
    y = jax.vmap(lambda w: jk.rms_norm(jnp.ones_like(w), w, eps=0))(every)
    np.testing.assert_array_equal(np.asarray(y, np.float32), every.astype(np.float32))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_results_round_to_nearest_even(dtype):
    rng = np.random.default_rng(0)
    weight = np.ldexp(rng.integers(-8192, 8192, 4096), rng.integers(-40, 8, 4096)).astype(
        np.float32
    )
    with np.errstate(over="ignore"):
        expected = weight.astype(dtype)
    np.testing.assert_array_equal(jk.rms_norm(jnp.ones(4096, dtype), weight, eps=0), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_layer_norm_of_constant_rows_and_of_leading_outliers(dtype):
    x, weight, bias = LAYER_NORM.arguments((3,), 4096, dtype)
    x = x.at[0].set(1000.0).at[1, 0].set(3e4).at[2, :8].set(-3e4)
    y = jk.layer_norm(x, weight, bias)
    np.testing.assert_array_equal(y[0], bias)
    expected = oracles.layer_norm(np, *map(widened, (x, weight, bias)))
    assert_close(y, expected, 2 * float(jnp.finfo(dtype).eps) + 1e-6)


def test_layer_norm_with_a_bias_and_no_weight():
    x, _, bias = LAYER_NORM.arguments()
    jk.testing.check(
        lambda x, bias: jk.layer_norm(x, bias=bias),
        x,
        bias,
        reference=lambda x, bias: oracles.layer_norm(jnp, x, bias=bias),
        transforms=["jvp", "grad"],
    )


@pytest.mark.parametrize("width", [20, 40_000, 140_000])
def test_softmax_of_masked_rows(width):
    (x,) = SOFTMAX.arguments((3,), width)
    x = x.at[0, : width - 3].set(-np.inf).at[1, 2:].set(-np.inf).at[2].set(-np.inf)
    y, _, _ = assert_matches_oracle(SOFTMAX, x)
    assert np.isnan(y).any(-1).tolist() == [False, False, True]


@pytest.mark.parametrize("choice", ["kernel", "auto"])
def test_softmax_along_any_axis(choice):
    (x,) = SOFTMAX.arguments((4, 5), 6)
    with jk.implementation(choice):
        for axis in (0, -2):
            assert_close(jk.softmax(x, axis=axis), scipy.special.softmax(widened(x), axis), 1e-6)


FUSED_NORMS = {
    "add": (jk.add_rms_norm, oracles.add_rms_norm, {}),
    "gate after": (jk.gated_rms_norm, oracles.gated_rms_norm, {}),
    "gate first": (jk.gated_rms_norm, oracles.gated_rms_norm, {"gate_first": True}),
}


@pytest.mark.quick(3)
@pytest.mark.parametrize("name", FUSED_NORMS)
@pytest.mark.parametrize("width", [33, 4100])
def test_fused_norms_at_widths_that_have_no_kernel(name, width):
    ours, oracle, options = FUSED_NORMS[name]
    args = ADD_RMS_NORM.arguments((3, 2), width)[: 3 - (width > 99)]
    compiled = jax.jit(three_passes(partial(ours, **options))).lower(*args).compile()
    assert set(kernel_calls(compiled.as_text())) == RMS_NORM.targets("fwd", "jvp", "vjp")
    assert_close(
        compiled(*args), exactly(three_passes(partial(oracle, jnp, **options)), *args), 3e-5
    )


@pytest.mark.parametrize("output", [0, 1])
def test_add_rms_norm_with_a_wide_residual_and_one_cotangent(output, monkeypatch):
    if not ON_GPU:
        emulation.emulate(monkeypatch, "fused_norm")
    x, residual, weight = ADD_RMS_NORM.arguments()
    args = x.astype(jnp.bfloat16), residual, weight
    assert jk.add_rms_norm(*args)[output].dtype == args[output].dtype
    ours, oracle = (
        three_passes(lambda *x, f=f: f(*x)[output])
        for f in (jk.add_rms_norm, ADD_RMS_NORM.reference)
    )
    assert_close(jax.jit(ours)(*args), exactly(oracle, *args), 2**-6)
