"""What is particular to cross_entropy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from support import oracles
from support.helpers import expected_passes, run_kernels
from support.table import CROSS_ENTROPY

import jaxkern as jk
from jaxkern.testing._compare import assert_close, widened

on_both_paths = pytest.mark.parametrize("choice", ["kernel", "reference"])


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
