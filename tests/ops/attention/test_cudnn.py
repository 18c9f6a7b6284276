"""Attention by cuDNN. A CPU runs the code around it, with a stand-in that has its interface."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import emulation, oracles
from support.helpers import ON_GPU, compiled_text, exactly

import jaxkern as jk
from jaxkern import _gpu
from jaxkern._ops.attention import cudnn
from jaxkern.testing._compare import assert_close, tolerance_for
from jaxkern.testing._transforms import pullback

rng = np.random.default_rng
xla_attention = jax.nn.dot_product_attention


def stand_in(
    query, key, value, bias=None, mask=None, *, implementation, return_residual=False, **options
):
    """Like cuDNN, its gradient trusts the saved output and logsumexp, and refuses odd lengths."""
    arrays = {name: options.pop(name) for name in list(options) if name.endswith("lengths")}
    assert all(x is None or x.shape[2:] == (query.shape[1], key.shape[1]) for x in (bias, mask))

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

    inputs = (query, key, value, bias), {"mask": mask, **arrays}
    if return_residual:
        return tuple(x.astype(query.dtype) for x in attend(*inputs))
    f = jax.custom_vjp(lambda *args: attend(*args)[0].astype(query.dtype))
    f.defvjp(forward, backward)
    return f(*inputs)


@pytest.fixture(autouse=True)
def cudnn_or_its_stand_in(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(cudnn, "dot_product_attention", stand_in)
        monkeypatch.setattr(_gpu, "capabilities", lambda: [90])
        emulation.emulate(monkeypatch, "cudnn_repair")


def draw(*shape, seed, dtype=jnp.bfloat16):
    return jnp.asarray(np.asarray(rng(seed).normal(size=shape), dtype))


def operands(queries, keys, width=16, bias_shape=None, heads=4):
    shapes = [(2, queries, heads, width), *[(2, keys, 2, width)] * 2]
    return [
        draw(*shape, seed=i) for i, shape in enumerate(shapes + [bias_shape] * bool(bias_shape))
    ]


def mask_of(*shape):
    return (rng(5).random(shape) < 0.7) | (np.arange(shape[-1]) == 0)


def assert_right_by_cudnn(args, tolerance=None, **options):
    def passes(f):
        return lambda *args: (f(*args, **options), pullback(functools.partial(f, **options))(*args))

    ours = passes(jk.dot_product_attention)
    lines = jk.explain(ours, *args).splitlines()
    assert len(lines) >= 2 and all(": cuDNN" in line for line in lines), lines
    compiled = jax.jit(ours).lower(*args).compile()
    assert ("__cudnn$fmha" in compiled.as_text()) == ON_GPU
    expected = exactly(passes(functools.partial(oracles.dot_product_attention, jnp)), *args)
    assert_close(compiled(*args), expected, tolerance or 3 * tolerance_for(args))


def test_the_repair_recomputes_results_that_are_all_nan(monkeypatch):
    """With a row of extreme logits, a hidden key and a query that sees nothing."""
    call = cudnn._call
    monkeypatch.setattr(
        cudnn, "_call", lambda *args: {name: x * jnp.nan for name, x in call(*args).items()}
    )
    jax.clear_caches()
    *args, bias = operands(20, 46, 40, (20, 46))
    mask = mask_of(2, 1, 20, 46)
    mask[:, :, 2] = False
    assert_right_by_cudnn([*args, bias.at[4].add(-2e4).at[:, 7].set(-jnp.inf)], mask=mask)
    jax.clear_caches()


CASES = {
    "padding mask": ((66, 130), {"mask": mask_of(2, 1, 1, 130)}),
    "mask for each head, odd": ((33, 77), {"mask": mask_of(4, 33, 77), "is_causal": True}),
    "shared bias": ((64, 128, 16, (4, 64, 128)), {}),
    "bias of keys, odd": ((33, 77, 16, (2, 1, 1, 77)), {}),
    "bias and mask": ((64, 64, 16, (64, 64)), {"mask": mask_of(2, 1, 64, 64), "is_causal": True}),
    "bias and lengths": (
        (64, 200, 16, (2, 4, 64, 200)),
        {"key_value_seq_lengths": np.int32([9, 140])},
    ),
    "float32 bias": ((64, 64), {"bias": 200 + draw(4, 64, 64, seed=7, dtype=np.float32)}),
    "heads of 256": ((128, 128, 256), {"is_causal": True}),
    "one query": ((1, 301, 128, None, 32), {"key_value_seq_lengths": np.int32([301, 130])}),
    "one query with a mask": ((1, 256), {"mask": mask_of(2, 1, 1, 256)}),
}


@pytest.mark.quick(5)
@pytest.mark.parametrize("case", CASES)
def test_masks_biases_wide_heads_and_one_query(case):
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
    assert (": cuDNN" in report.splitlines()[-1]) == (card == 90), report


def test_a_traced_scale():
    def gradients(attend):
        return pullback(lambda q, k, v, scale: attend(q, k, v, scale=scale), (0, 1, 2))

    args = *operands(32, 64), jnp.float32(0.3)
    assert "gradient bfloat16[2,32,2,2,16]: cuDNN" in jk.explain(
        gradients(jk.dot_product_attention), *args
    )
    expected = exactly(gradients(functools.partial(oracles.dot_product_attention, jnp)), *args)
    assert_close(jax.jit(gradients(jk.dot_product_attention))(*args), expected, 0.05)


def test_more_sequences_than_one_call_takes(monkeypatch):
    monkeypatch.setattr(cudnn, "_MAX_ELEMENTS", 2 * 17 * 4 * 16 - 1)
    assert_right_by_cudnn(operands(8, 16, 16, (8, 16)))


def test_a_wider_bias_gets_its_gradient_from_blockwise_jax():
    args = *operands(64, 64), draw(4, 64, 64, seed=7, dtype=np.float32)
    assert "unless it has the query's dtype" in jk.explain(
        pullback(jk.dot_product_attention), *args
    )


@pytest.mark.gpu
def test_very_negative_scores_in_a_partial_tile():
    q, k, v = operands(704, 704, 64, heads=2)
    assert_right_by_cudnn([q.at[0, 5].set(-16), 1 + k / 4, v], 0.1)


@pytest.mark.gpu
def test_rows_that_a_large_finite_bias_hides():
    hidden = np.arange(128)[:, None] % 5 == 0
    bias = np.where(hidden, -2e4, 0) + np.zeros((128, 128))
    assert_right_by_cudnn([*operands(128, 128), jnp.asarray(bias, jnp.bfloat16)])


@pytest.mark.gpu
def test_rows_and_sequences_that_see_nothing():
    mask = mask_of(2, 1, 200, 200) & (np.arange(200)[:, None] % 7 != 0)
    lengths = np.int32([0, 150])
    assert_right_by_cudnn(
        operands(200, 200, 64, (4, 200, 200)), mask=mask, key_value_seq_lengths=lengths
    )


@pytest.mark.gpu
def test_a_plain_causal_call_needs_no_repair():
    gradient = pullback(functools.partial(jk.dot_product_attention, is_causal=True))
    assert not re.search(
        'custom_call_target="jaxkern', compiled_text(gradient, *operands(256, 256))
    )
