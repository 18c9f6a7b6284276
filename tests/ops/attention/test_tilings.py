"""The gradient in five GEMMs, and heads that are cut into slices. Both need two consumers."""

from functools import partial

import jax
import numpy as np
import pytest
from support import emulation
from support.attention import assert_passes, documents, normal, operands, oracle
from support.helpers import ON_GPU, exactly, three_passes

import jaxkern as jk
from jaxkern._jit import cards
from jaxkern._ops.attention import flash, plan
from jaxkern.testing._compare import assert_close, tolerance_for
from jaxkern.testing._transforms import pullback

HANDLERS = "attention"
path = emulation.path
on_hopper = pytest.mark.parametrize("path", ["gpu" if ON_GPU else "hopper"], indirect=True)
pytestmark = pytest.mark.skipif(
    ON_GPU and cards.wanted() != [cards.HOPPER], reason="needs a Hopper card"
)


def assert_runs(kernel, call, args):
    assert kernel in jk.explain(three_passes(partial(call, jk.dot_product_attention)), *args)


def modified(f, q, k, v, bias, table):
    return f(
        *(q, k, v, bias),
        mask_mod=lambda b, h, i, j: (i // 64 + j // 128) % 3 != 1,
        score_mod=lambda x, b, h, i, j: x * table[h, abs(i - j) % 3],
    )


# The keys' and the values' widths, the dtype, and the options.
SUMS = {
    "causal": (128, 128, "bfloat16", {"is_causal": True}),
    "narrow values": (72, 40, "float16", {"local_window_size": (100, 150), "softcap": 3.0}),
    "documents": (
        64,
        16,
        "float16",
        {"mask": documents(270, 9, 128, 140)[:, None] == documents(270, 9, 128, 140)},
    ),
    "queries that see nothing": (96, 96, "float16", {"query_offset": -140, "is_causal": True}),
    "float32": (8, 8, "float32", {"key_value_seq_lengths": np.int32(130), "is_causal": True}),
}


@pytest.fixture
def short_sums(monkeypatch):
    monkeypatch.setattr(plan, "_MIN_KEYS_TO_SUM_QUERIES", 0)
    monkeypatch.setattr(flash, "_WANTED_TASKS", 1)  # So a task has several query heads.


@pytest.mark.quick(2)
@on_hopper
@pytest.mark.parametrize("name", SUMS)
def test_the_pass_over_the_keys_sums_the_queries_gradient(path, short_sums, name):
    *widths, dtype, options = SUMS[name]
    args = operands(270, 270, 2, 1, *widths, dtype)

    def call(f, q, k, v, sinks):
        return f(q, k, v, sinks=sinks, **options)

    assert_runs("round_sums", call, args)
    assert_passes(path, call, args, 3e-3 if dtype == "float32" else None)


@on_hopper
@pytest.mark.parametrize(
    ("width", "kernel"), [(8, "round_sums"), pytest.param(264, "slices=2", marks=pytest.mark.slow)]
)
def test_a_mask_a_bias_and_a_score_function(path, short_sums, width, kernel):
    args = (
        *operands(140, 272, 2, 1, width, width)[:3],
        normal(140, 272, dtype="float16"),
        normal(2, 3),
    )
    assert_runs(kernel, modified, args)
    assert_passes(path, modified, args)


@pytest.mark.slow
@pytest.mark.quick(1)
@on_hopper
@pytest.mark.parametrize("width", [8, 72])
@pytest.mark.parametrize("shape", [(2, 1, 2, 70, 136), (70, 136)], ids=str)
def test_a_bias_that_comes_through_shared_memory(path, width, shape):
    def call(f, *args):
        return f(*args, score_mod=lambda x, b, h, i, j: 2 * x + 0.01 * h * (i - j))

    bias = normal(*shape, dtype="bfloat16")
    bias[..., 9:, 64:70] = -np.inf
    args = *operands(70, 136, 2, 1, width, width, "bfloat16", (2, 2))[:3], bias
    assert_runs("stages_bias", call, args)
    assert_passes(path, call, args)


@pytest.mark.quick(1)
@on_hopper
@pytest.mark.parametrize("widths", [(512, 512), (576, 512), (264, 8), (40, 392)], ids=str)
def test_wide_heads(path, widths):
    def call(f, q, k, v, sinks):
        return f(q, k, v, sinks=sinks, is_causal=True, query_offset=40)

    args = operands(70, 130, 1, 1, *widths)
    assert_runs(f"slices={2 + (576 in widths)}", call, args)
    assert_passes(path, call, args)


@pytest.mark.quick(1)
@on_hopper
@pytest.mark.parametrize(("width", "channel"), [(16, 0), (264, 263), (520, 0), (520, 519)])
def test_hidden_nans_and_huge_scores_are_repaired(path, short_sums, width, channel):
    q, k, v, _ = operands(40, 40, 1, 1, width, width, "bfloat16")
    q[3] *= 2**20
    ours, exact = (
        partial(f, is_causal=True, key_value_seq_lengths=np.int32(30), softcap=2.0**30)
        for f in (jk.dot_product_attention, oracle)
    )
    expected = exactly(pullback(exact, (0, 2)), q, k, v)
    k[35, 0, channel] = v[36, 0, channel] = np.nan
    d_query, d_value = jax.jit(pullback(ours, (0, 2)))(q, k, v)
    # The gradient of the huge row is 0, less what rounding leaves.
    found, wanted = (np.delete(x, 3, 0) for x in (d_query, expected[0]))
    assert_close((found, d_value), (wanted, expected[1]), 3 * tolerance_for([q]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "options"),
    [(128, {"is_causal": True}), (64, {"local_window_size": 400}), (512, {"is_causal": True})],
    ids=str,
)
def test_long_sequences_agree_with_blockwise_jax_and_repeat_bit_for_bit(width, options):
    args = operands(4500, 4500, 4, 2, width, width, "bfloat16", (2,))
    ours, blockwise = (
        jax.jit(pullback(lambda *x, f=f: f(*x[:3], sinks=x[3], **options)))
        for f in (jk.dot_product_attention, partial(jk.dot_product_attention, implementation="xla"))
    )
    first = ours(*args)
    assert_close(first, blockwise(*map(np.float32, args)), 3 * tolerance_for(args))
    for _ in range(20):
        assert all(map(np.array_equal, ours(*args), first))
