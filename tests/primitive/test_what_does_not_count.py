"""NaN or infinity in whatever is masked, ignored, padded, of weight 0 or before a reset."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import ON_GPU

import jaxkern as jk
from jaxkern.testing._compare import assert_close, tolerance_for
from jaxkern.testing._transforms import pullback, pushforward

rng = np.random.default_rng
HALF = jnp.bfloat16 if ON_GPU else jnp.float32  # The GPU's attention needs 16 bits.


def normal(*shape, seed=0, dtype=jnp.float32):
    return jnp.asarray(np.asarray(rng(seed).normal(size=shape), dtype))


def attention(hidden_queries, hidden_keys, dtype=HALF, queries=70, **options):
    shapes = [(2, queries, 4, 16), (2, 150, 2, 16), (2, 150, 2, 16)]
    args = [normal(*shape, seed=i, dtype=dtype) for i, shape in enumerate(shapes)]

    def attend(*args):
        return jk.dot_product_attention(*args, **options)

    return attend, args, [np.s_[:, hidden_queries], *[np.s_[:, hidden_keys]] * 2]


def loss(labels, **options):
    def f(hidden, weight):
        return jk.linear_cross_entropy(hidden, weight, np.int32(labels), **options)

    return f, [normal(3, 4), normal(4, 8)], [1, NOTHING]


NOTHING = np.s_[:0]
decay = np.float32(rng(0).uniform(0.5, 1, (5000, 3)))
decay[2100] = 0
segments = np.int32(np.arange(40) >= 17)
visible = (np.arange(70)[:, None] >= 9) & (np.arange(150) >= 40)
graph = (np.int32([0, 1, 2, 1]), np.int32([1, 0, 0, 2]), 3)

# Each gives a function, its arguments, and the part of each that must not count.
CASES = {
    "attention lengths": lambda: attention(
        np.s_[50:],
        np.s_[48:],
        query_seq_lengths=np.int32([50, 3]),
        key_value_seq_lengths=np.int32([48, 0]),
    ),
    "attention mask": lambda: attention(np.s_[:9], np.s_[:40], mask=visible),
    "attention mask float16": lambda: attention(np.s_[:9], np.s_[:40], jnp.float16, mask=visible),
    "attention bias": lambda: attention(np.s_[:9], np.s_[:40], bias=np.where(visible, 0, -np.inf)),
    "attention causal": lambda: attention(NOTHING, np.s_[70:], is_causal=True),
    "attention window": lambda: attention(np.s_[:3], np.s_[67:], local_window_size=(9, -3)),
    "attention one query": lambda: attention(
        NOTHING, np.s_[48:], queries=1, key_value_seq_lengths=np.int32([48, 7])
    ),
    "cross_entropy ignored": lambda: (
        lambda x: jk.cross_entropy(x, np.int32([1, -100, 2])),
        [normal(3, 9)],
        [1],
    ),
    "cross_entropy where": lambda: (
        lambda x: jk.cross_entropy(
            x, np.int32([1, 0]), -1, np.arange(9)[None] < 5, softcap=3.0, label_smoothing=0.1
        ),
        [normal(2, 9)],
        [np.s_[:, 5:]],
    ),
    "cross_entropy capped": lambda: (
        lambda x: jk.cross_entropy(
            jnp.where(np.arange(9) < 5, x, -np.inf), np.int32([1, 0]), softcap=3.0
        ),
        [normal(2, 9)],
        [np.s_[:, 5:]],
    ),
    "softmax where": lambda: (
        lambda x: jk.softmax(x, where=np.tri(4, 4, -1, bool)),
        [normal(4, 4)],
        [np.triu_indices(4)],
    ),
    "linear_cross_entropy ignored": lambda: loss([1, -100, 2], reduction="mean"),
    "linear_cross_entropy weight 0": lambda: loss([1, 3, 2], token_weights=np.float32([1, 0, 2])),
    "linear_cross_entropy padding": lambda: loss(
        [1, -1, 2], token_weights=np.float32([1, 0, 2]), reduction="mean"
    ),
    "linear_scan": lambda: (
        lambda a, b, h: jk.linear_scan(
            jnp.concatenate([decay[:2100], a * (decay[2100:] != 0)]), b, axis=0, initial=h
        )[2100:],
        [jnp.asarray(decay[2100:]), normal(5000, 3), normal(3)],
        [NOTHING, np.s_[:2100], np.s_[:]],
    ),
    "selective_scan": lambda: (
        lambda x: jk.selective_scan(
            x, decay[:40], -decay[:3], decay[:40], decay[:40], segment_ids=segments
        )[0][17:],
        [normal(40, 3)],
        [np.s_[:17]],
    ),
    "causal_conv1d": lambda: (
        lambda x: jk.causal_conv1d(x, decay[:4], segment_ids=segments)[0][17:],
        [normal(40, 3)],
        [np.s_[:17]],
    ),
    "segment_sum": lambda: (
        lambda x: jk.segment_sum(x, np.int32([0, -1, 1, 2]), 2),
        [normal(4, 3)],
        [np.s_[1::2]],
    ),
    "segment_max": lambda: (
        lambda x: jk.segment_max(x, np.int32([0, -1, 1, 2]), 2),
        [normal(4, 3)],
        [np.s_[1::2]],
    ),
    "aggregate": lambda: (
        lambda x, w: jk.aggregate(
            jk.Graph.from_edges(*graph), x, edge_weights=w * np.float32([1, 0, 1, 0])
        ),
        [normal(3, 5), normal(4)],
        [1, NOTHING],
    ),
}


@pytest.mark.quick(len(CASES) + 4)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("choice", ["kernel", "reference"])
def test_no_result_or_derivative_changes(case, choice):
    f, args, unused = CASES[case]()
    run = jax.jit(lambda *args: (f(*args), pushforward(f)(*args), pullback(f)(*args)))
    with jk.implementation(choice):
        expected = run(*args)
        assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(expected))
        for garbage in np.nan, -np.inf, 6e4:
            spoiled = [np.array(x) for x in args]
            for x, part in zip(spoiled, unused, strict=True):
                x[part] = garbage
            assert_close(run(*spoiled), expected, 2 * tolerance_for(args), str(garbage))


@pytest.mark.parametrize("choice", ["kernel", "reference"])
def test_a_nan_outlives_a_decay_that_only_underflows(choice):
    with jk.implementation(choice):
        h = jk.linear_scan(
            jnp.full((9000, 2), 0.01), jnp.ones((9000, 2)).at[3, 0].set(jnp.nan), axis=0
        )
    assert np.isnan(h[3:, 0]).all() and np.isfinite(h[:, 1]).all()
