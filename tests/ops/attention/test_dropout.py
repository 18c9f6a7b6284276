"""Dropout's statistics, and one mask for every pass and path."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import emulation
from support.attention import assert_passes, normal, operands, oracle
from support.emulation import each_path

import jaxkern as jk
from jaxkern._ops.attention import blockwise, plan
from jaxkern.testing._compare import assert_close
from jaxkern.testing._transforms import pullback

HANDLERS = "attention"
path = emulation.path


def kept_pairs(length, rate=0.25, seed=0, **options):
    """`[2, queries, 2, keys]`. With equal scores and one-hot values, the output is the mask."""
    zeros = jnp.zeros((2, length, 2, 1))
    one_hot = jnp.broadcast_to(jnp.eye(length)[:, None], (2, length, 2, length))
    query = zeros[:, options.get("query_offset", 0) :]
    options |= {"dropout_rate": rate, "dropout_key": jax.random.key(seed)}
    out = jk.dot_product_attention(query, zeros, one_hot, implementation="xla", **options)
    return np.asarray(out) * length * (1 - rate)


def test_dropout_has_its_rate_and_one_mask_for_a_key(monkeypatch):
    kept = kept_pairs(300)
    assert_close(kept, kept.round(), 1e-3)
    assert abs(kept.mean() - 0.75) < 4 * (0.25 * 0.75 / kept.size) ** 0.5
    neighbours = (np.roll(kept, 1, axis) for axis in range(4))
    for other in *neighbours, kept.swapaxes(1, 3), kept_pairs(300, seed=1):
        assert abs(np.corrcoef(kept.ravel(), other.ravel())[0, 1]) < 0.01
    assert_close(kept_pairs(300, query_offset=290), kept[:, 290:], 1e-3)
    monkeypatch.setattr(blockwise, "_MAX_BLOCK_QUERIES", 128)
    with jk.implementation("reference"):
        assert_close(kept_pairs(300), kept, 1e-3)


def test_rows_columns_and_rectangles_look_independent():
    signs = 2 * kept_pairs(300, 0.5).round().swapaxes(1, 2) - 1
    for axis in -1, -2:
        assert signs.sum(axis).var() == pytest.approx(300, rel=0.15)
    # Its mean square is that of a sum of independent signs, unless corners of rectangles are tied.
    overlaps = (signs @ signs.mT)[..., ~np.eye(300, dtype=bool)]
    assert np.mean(overlaps**2) == pytest.approx(300, rel=0.03)


@pytest.mark.quick(3)
@each_path
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("gemms", [5, 7])
def test_every_pass_drops_the_same_pairs(path, has_bias, gemms, monkeypatch):
    monkeypatch.setattr(plan, "_MIN_KEYS_TO_SUM_QUERIES", 0 if gemms == 5 else 999)
    kept = kept_pairs(150, query_offset=10).round().swapaxes(1, 2) / 0.75
    dropout = {"dropout_rate": 0.25, "dropout_key": jax.random.key(0)}

    def call(f, *args):
        options = {"kept": kept} if f is oracle else dropout
        return f(*args, is_causal=True, query_offset=10, **options)

    args = operands(140, 150, 2, 1, 8, 8, batch=(2,))[:3] + [normal(140, 150)] * has_bias
    assert_passes(path, call, args)


def test_a_rate_of_1_drops_everything():
    attend = partial(jk.dot_product_attention, dropout_rate=1, dropout_key=jax.random.key(0))
    args = operands(20, 20, 2, 2, 8, 8)[:3]
    assert not any(x.any() for x in (attend(*args), *jax.jit(pullback(attend))(*args)))
