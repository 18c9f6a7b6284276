"""Attention by cuDNN. A CPU runs the code around it, with a stand-in that has its interface."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import attention, emulation, oracles
from support.helpers import ON_GPU, compiled_text, exactly

import jaxkern as jk
from jaxkern import _gpu
from jaxkern._ops.attention import cudnn
from jaxkern.testing._compare import assert_close, tolerance_for
from jaxkern.testing._transforms import pullback

xla_attention = jax.nn.dot_product_attention


def stand_in(query, key, value, *, implementation, **options):
    """Like cuDNN, its gradient trusts the saved output and logsumexp, and refuses odd lengths."""
    arrays = {name: options.pop(name) for name in list(options) if name.endswith("lengths")}

    def attend(primals, fixed):
        wide = jax.tree.map(lambda x: x.astype(jnp.float32), primals)
        return xla_attention(*wide, **fixed, **options, return_residual=True)

    def forward(primals, fixed):
        assert query.shape[1] % 2 == key.shape[1] % 2 == 0
        out, logsumexp = attend(primals, fixed)
        return out.astype(query.dtype), (primals, fixed, logsumexp.mT, out.astype(query.dtype))

    def backward(saved, d_out):
        primals, fixed, saved_logsumexp, _ = saved
        (_, logsumexp), pull = jax.vjp(lambda x: attend(x, fixed), primals)
        rescaled = d_out * jnp.exp(logsumexp - saved_logsumexp.mT)[..., None]
        return pull((rescaled, jnp.zeros_like(logsumexp)))[0], None

    f = jax.custom_vjp(lambda *args: attend(*args)[0].astype(query.dtype))
    f.defvjp(forward, backward)
    return f((query, key, value), arrays)


@pytest.fixture(autouse=True)
def cudnn_or_its_stand_in(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(cudnn, "dot_product_attention", stand_in)
        monkeypatch.setattr(_gpu, "capabilities", lambda: [90])
        emulation.emulate(monkeypatch, "cudnn_repair")


def operands(queries, keys, width=16, heads=4):
    arrays = attention.operands(queries, keys, heads, 2, width, width, "bfloat16", (2,))
    return list(map(jnp.asarray, arrays[:3]))


def assert_right_by_cudnn(args, tolerance=None, **options):
    def passes(f):
        return lambda *args: (f(*args, **options), pullback(partial(f, **options))(*args))

    ours = passes(jk.dot_product_attention)
    lines = re.findall("^dot_product_attention.*", jk.explain(ours, *args), re.MULTILINE)
    assert len(lines) >= 2 and all(": cuDNN" in line for line in lines), lines
    compiled = jax.jit(ours).lower(*args).compile()
    assert ("__cudnn$fmha" in compiled.as_text()) == ON_GPU
    expected = exactly(passes(partial(oracles.dot_product_attention, jnp)), *args)
    assert_close(compiled(*args), expected, tolerance or 3 * tolerance_for(args))


def test_the_repair_recomputes_results_that_are_all_nan(monkeypatch):
    """With a row of extreme logits, a hidden key and a query that sees nothing."""
    call = cudnn._call
    monkeypatch.setattr(
        cudnn, "_call", lambda *args: {name: x * jnp.nan for name, x in call(*args).items()}
    )
    jax.clear_caches()
    q, k, v = operands(20, 46, 40)
    lengths = {"query_seq_lengths": np.int32([20, 17]), "key_value_seq_lengths": np.int32([9, 46])}
    assert_right_by_cudnn([q.at[0, 4].multiply(2**12), k, v], **lengths)
    jax.clear_caches()


CASES = {
    "odd lengths": ((33, 77), {}),
    "odd lengths, causal": ((33, 77), {"is_causal": True}),
    "a window": ((64, 128), {"is_causal": True, "local_window_size": (9, 0)}),
    "lengths": ((64, 200), {"key_value_seq_lengths": np.int32([9, 140])}),
    "heads of 256": ((128, 128, 256), {"is_causal": True}),
    "one query": ((1, 301, 128, 32), {"key_value_seq_lengths": np.int32([301, 130])}),
}


@pytest.mark.quick(3)
@pytest.mark.parametrize("case", CASES)
def test_lengths_windows_wide_heads_and_one_query(case):
    sizes, options = CASES[case]
    if ON_GPU and 256 in sizes[2:] and _gpu.capabilities() != [90]:
        pytest.skip("cuDNN has the gradient of these heads only on Hopper")
    assert_right_by_cudnn(operands(*sizes), **options)


@pytest.mark.parametrize("card", [90, 100, 120])
def test_only_hopper_has_the_gradient_of_wide_heads(card, monkeypatch):
    monkeypatch.setattr(_gpu, "capabilities", lambda: [card])
    jax.clear_caches()
    with jk.implementation("auto"):
        report = jk.explain(pullback(jk.dot_product_attention), *operands(128, 128, 256))
    assert (": cuDNN" in report.partition(" gradient ")[2]) == (card == 90), report


def test_more_sequences_than_one_call_takes(monkeypatch):
    monkeypatch.setattr(cudnn, "_MAX_ELEMENTS", 2 * 17 * 4 * 16 - 1)
    assert_right_by_cudnn(operands(9, 16))


def test_a_later_nan_does_not_reach_earlier_queries():
    q, k, v = operands(128, 128)
    attend = partial(jk.dot_product_attention, is_causal=True)
    assert ": cuDNN" in jk.explain(attend, q, k, v)
    found = attend(q, k, v.at[:, 100].set(jnp.nan))
    expected = exactly(partial(attention.oracle, is_causal=True), q, k, v)
    assert_close(found[:, :100], expected[:, :100], tolerance_for([q]))
    assert np.isnan(found[:, 100:]).all()


@pytest.mark.gpu
def test_very_negative_scores_in_a_partial_tile():
    q, k, v = operands(704, 704, 64, heads=2)
    assert_right_by_cudnn([q.at[0, 5].set(-16), 1 + k / 4, v], 0.1)


@pytest.mark.gpu
def test_sequences_that_see_nothing():
    assert_right_by_cudnn(operands(200, 200, 64), key_value_seq_lengths=np.int32([0, 150]))


@pytest.mark.gpu
def test_a_call_that_hides_nothing_needs_no_repair():
    text = compiled_text(pullback(jk.dot_product_attention), *operands(256, 256))
    assert not re.search('custom_call_target="jaxkern', text)
