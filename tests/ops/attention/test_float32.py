"""float32 on the kernels: TF32's accuracy, over float32's whole range."""

from functools import partial

import jax
import numpy as np
import pytest
from support import emulation
from support.attention import assert_passes, normal, operands, oracle
from support.emulation import each_card
from support.helpers import exactly, three_passes

import jaxkern as jk
from jaxkern._ops.attention import blockwise
from jaxkern.testing._compare import assert_close

HANDLERS = "attention"
TOLERANCE = 3 * 2**-8  # That of float16, which has as many digits as TF32.
path = emulation.path


def passes(f, args, tangents, d_out):
    out, pull = jax.vjp(f, *args)
    return out, jax.jvp(f, args, tangents)[1], pull(d_out)


@pytest.mark.quick(2)
@each_card
@pytest.mark.parametrize("widths", [(64, 64), (20, 130)], ids=str)
def test_three_passes(path, widths):
    def call(f, q, k, v, sinks):
        return f(q, k, v, sinks=sinks, is_causal=True, return_residual=True)

    assert_passes(path, call, operands(70, 140, 4, 2, *widths, "float32"), TOLERANCE)


@pytest.mark.quick(1)
@each_card
def test_a_bias_a_traced_scale_and_a_table(path):
    def call(f, q, k, v, bias, scale, slopes):
        return f(q, k, v, bias, scale=scale, score_mod=lambda x, b, h, i, j: x * slopes[h])

    args = *operands(70, 70, 2, 1, 8, 8, "float32")[:3], normal(70, 70), np.float32(0.3), normal(2)
    assert_passes(path, call, args, TOLERANCE)


@pytest.mark.quick(1)
@each_card
def test_operands_and_heads_of_any_size_stay_on_the_kernels(path, monkeypatch):
    """The fallback would hide a wrong scale, so it is made to give NaN."""
    monkeypatch.setattr(blockwise, "_scores", lambda _, products, *__: products + np.nan)
    q, k, v, _ = operands(70, 70, 2, 2, 8, 8, "float32")
    heads = np.float32([1, 1e-9])[:, None]
    run = jax.jit(partial(passes, partial(jk.dot_product_attention, local_window_size=30)))
    for of_query, of_value, of_tangents, of_d_out in (1e12, 1e9, 1e-9, 1e-12), (1e-9, 1e-6, 1e9, 1):
        args = q * of_query, k / of_query, v * of_value * heads
        inputs = args, tuple(x[::-1] * of_tangents for x in args), q[::-1] * of_d_out
        expected = exactly(partial(passes, partial(oracle, local_window_size=30)), *inputs)
        for head in range(2):
            pairs = jax.tree.map(lambda x, h=head: x[:, h], (run(*inputs), expected))
            assert_close(*pairs, TOLERANCE)


@pytest.mark.quick(1)
@each_card
def test_rows_that_float16_cannot_span_keep_their_digits(path):
    q, k, v, _ = operands(70, 70, 1, 1, 8, 8, "float32")
    v[35:] *= 1e15
    ours, exact = (partial(f, is_causal=True) for f in (jk.dot_product_attention, oracle))
    assert_close(jax.jit(ours)(q, k, v)[:35], exactly(exact, q, k, v)[:35], TOLERANCE)


@pytest.mark.on_cpu
def test_a_higher_precision_is_honoured(monkeypatch):
    emulation.emulate(monkeypatch, HANDLERS)
    args = operands(70, 70, 1, 1, 8, 8, "float32")[:3]
    with jax.default_matmul_precision("highest"), jk.implementation("auto"):
        assert "less exact than the precision" in jk.explain(jk.dot_product_attention, *args)
        found = jax.jit(three_passes(jk.dot_product_attention))(*args)
    assert_close(found, exactly(three_passes(oracle), *args), 3e-5)
