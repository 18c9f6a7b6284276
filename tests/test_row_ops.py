"""What is particular to the norms, softmax and cross_entropy."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
import scipy.special
from helpers import assert_matches_oracle, expected_passes, run_kernels
from table import CROSS_ENTROPY, LAYER_NORM, RMS_NORM, SOFTMAX

import jaxkern as jk
from jaxkern._checks.compare import assert_close, widened

on_both_paths = pytest.mark.parametrize("choice", ["kernel", "reference"])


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


@on_both_paths
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_reductions_skip_ignored_rows(choice, reduction):
    logits, labels = CROSS_ENTROPY.arguments((4, 5))
    total = oracles.cross_entropy(np, widened(logits), np.asarray(labels)).sum()
    assert (labels == -100).sum() == 3
    with jk.implementation(choice):
        loss = jk.cross_entropy(logits, labels, reduction=reduction)
    assert_close(loss, total / (17 if reduction == "mean" else 1), 1e-6)


@on_both_paths
@pytest.mark.parametrize("rows", [0, 3])
def test_with_every_row_ignored_even_nan_logits_give_zero(choice, rows):
    def loss(logits):
        return jk.cross_entropy(logits, jnp.full(rows, 7), ignore_index=7, reduction="mean")

    with jk.implementation(choice):
        value, gradient = jax.value_and_grad(loss)(jnp.full((rows, 9), jnp.nan))
    assert value == 0
    np.testing.assert_array_equal(gradient, np.zeros((rows, 9)))


@on_both_paths
def test_a_label_out_of_range_gives_nan_in_its_row_only(choice):
    logits, _ = CROSS_ENTROPY.arguments((6,), 9)
    labels = jnp.array([-1, 9, 2**31 - 1, -(2**31), -2, 8])
    with jk.implementation(choice):
        value, pull = jax.vjp(lambda z: jk.cross_entropy(z, labels), logits)
        _, tangent = jax.jvp(lambda z: jk.cross_entropy(z, labels), (logits,), (logits,))
        for result in (value, tangent, *pull(jnp.ones(6))):
            assert np.isnan(result[:5]).all()
            assert np.isfinite(result[5]).all()


def test_labels_of_other_widths_do_not_wrap_around():
    logits, log_200 = jnp.zeros((2, 200)), np.log(200)
    assert_close(jk.cross_entropy(logits, np.uint8([156, 0])), np.full(2, log_200), 1e-6)
    assert_close(jk.cross_entropy(logits, np.int8([-100, 0])), np.array([0, log_200]), 1e-6)
    ignored = jk.cross_entropy(logits, np.uint32([2**32 - 1, 0]), ignore_index=2**32 - 1)
    assert_close(ignored, np.array([0, log_200]), 1e-6)
    assert np.isnan(jk.cross_entropy(logits, np.int32([-100, 0]), ignore_index=None)[0])
    with jax.enable_x64(True):
        assert np.isnan(jk.cross_entropy(logits, np.int64([2**32 + 1, 2**32 - 100]))).all()


@pytest.mark.parametrize("mask", [-np.inf, float(jnp.finfo(jnp.bfloat16).min)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_masked_logits_and_whole_tiles_of_them(mask, dtype):
    logits, _ = CROSS_ENTROPY.arguments((3,), 20_001, dtype)
    logits = logits.at[0, :19_000].set(mask).at[1, 5:].set(mask).at[2, 1::2].set(mask)
    labels = jnp.array([20_000, 2, 100])
    passes = run_kernels(CROSS_ENTROPY, logits, labels)
    assert all(np.isfinite(widened(x)).all() for x in jax.tree.leaves(passes))
    tolerance = 2**-7 if dtype == "bfloat16" else 1e-5
    assert_close(passes, expected_passes(CROSS_ENTROPY, logits, labels), tolerance)


@on_both_paths
@pytest.mark.parametrize("smoothing", [0.0, 0.5, 1.0])
def test_a_masked_label_has_infinite_loss(choice, smoothing):
    with jk.implementation(choice):
        loss = jk.cross_entropy(jnp.array([-jnp.inf, 1.0]), 0, label_smoothing=smoothing)
    assert loss == np.inf


def test_huge_logits_keep_their_probabilities():
    logits = jnp.array([3e38, 3e38, -3e38]), jnp.array([1e7, 1e7 + 1, 1e7 + 3])
    for z in logits:
        expected = scipy.special.softmax(widened(z)) - [1, 0, 0]
        assert_close(jax.grad(jk.cross_entropy)(z, 0), expected, 1e-6)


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
