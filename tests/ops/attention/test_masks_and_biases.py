"""Masks and biases as arrays, in every shape that broadcasts."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import emulation
from support.attention import assert_passes, documents, normal, operands, oracle, rng
from support.emulation import each_card, each_path
from support.helpers import exactly

import jaxkern as jk
from jaxkern._ops.attention import bias_gradient, mask_tiles
from jaxkern.testing._compare import assert_close, tolerance_for

HANDLERS = "attention"
path = emulation.path


def patchwork(*shape):
    """Tiles that are empty, full and mixed, and rows that see nothing."""
    tiles = *shape[:-2], *(-(-n // 64) for n in shape[-2:])
    chance = rng(4).choice([0, 0.6, 0.6, 1], tiles).repeat(64, -1).repeat(64, -2)
    return rng(5).random(shape) < chance[..., : shape[-2], : shape[-1]]


@pytest.mark.quick(2)
@each_path
@pytest.mark.parametrize(
    "shape",
    [(2, 2, 2, 130, 140), (130, 140), (2, 1, 1, 1, 140), (2, 1, 130, 1), (2, 1, 1), (1, 1)],
    ids=str,
)
def test_a_mask_of_each_shape(path, shape):
    args, mask = operands(130, 140, 2, 1, 8, 8, batch=(2, 2))[:3], patchwork(*shape)
    assert_passes(path, lambda f, *x: f(*x, mask=mask), args)


@pytest.mark.quick(1)
@each_card
@pytest.mark.parametrize("keeps_bits", [True, False])
def test_a_mask_with_a_function_a_window_and_documents(path, keeps_bits, monkeypatch):
    monkeypatch.setattr(mask_tiles, "_MAX_BITS_BYTES", 2**28 * keeps_bits)
    options = {
        "mask": patchwork(1, 300),
        "mask_mod": lambda b, h, q, k: (q + k + h) % 5 != 0,
        "local_window_size": (150, 20),
        "segment_ids": documents(300, 40),
        "query_seq_lengths": np.int32(290),
    }
    assert_passes(path, lambda f, *x: f(*x, **options), operands(300, 300, 2, 1, 8, 8)[:3])


@pytest.mark.quick(2)
@each_path
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 2, 2, 140, 150), "float16"),
        ((2, 1, 2, 140, 150), "float32"),
        ((140, 150), "float16"),
        ((2, 1, 1, 150), "bfloat16"),
        ((2, 140, 1), "float32"),
        ((140, 149), "float16"),
    ],
    ids=str,
)
def test_a_bias_of_each_shape_has_its_derivatives(path, shape, dtype):
    q, k, v, sinks = operands(140, 150 if shape[-1] == 1 else shape[-1], 2, 1, 8, 8, batch=(2, 2))
    bias = normal(*shape, dtype=dtype)
    bias[..., 3::7] = -np.inf
    # Without the sinks, a bias that is the same for all keys would have no gradient.
    assert_passes(path, lambda f, *x: f(*x, sinks=sinks, is_causal=True), [q, k, v, bias])


@pytest.mark.quick(1)
@each_card
@pytest.mark.parametrize("wanted_tiles", [1, 20])
def test_a_shared_bias_under_a_mask_of_keys(path, wanted_tiles, monkeypatch):
    """As in AlphaFold. One block sums the whole batch, or several share it."""
    monkeypatch.setattr(bias_gradient, "_WANTED_TILES", wanted_tiles)
    args = *operands(70, 130, 2, 2, 8, 8, batch=(5,))[:3], normal(2, 70, 130, dtype="float16")
    mask = np.arange(130) < np.array([130, 0, 64, 9, 129]).reshape(5, 1, 1, 1)
    assert_passes(path, lambda f, *x: f(*x, mask=mask, softcap=3.0), args)


@pytest.mark.quick(2)
@each_path
def test_a_large_bias_that_a_whole_row_shares_changes_nothing(path):
    """-2^30 rounds each score to itself, as `jax.nn`'s masks do, so the row is a mean."""
    q, k, v, _ = operands(20, 70, 1, 1, 8, 8)
    bias = np.float32(np.where(np.arange(20) % 3 == 0, -(2**30), 0))[:, None]
    flat = q * (bias == 0)[..., None]

    def passes(f, v):
        out, pull = jax.vjp(f, v)
        return out, pull(out), jax.jvp(f, (v,), (v,))[1]

    found = jax.jit(partial(passes, partial(jk.dot_product_attention, q, k, bias=bias)))(v)
    assert_close(found, exactly(partial(passes, partial(oracle, flat, k)), v), tolerance_for([v]))


SEES = np.tri(150, dtype=bool)
WAYS_TO_HIDE = {
    "is_causal": {"is_causal": True},
    "mask": {"mask": SEES},
    "bias": {"bias": np.float32(np.where(SEES, 0, -np.inf))},
    "mask_mod": {"mask_mod": lambda b, h, q, k: q >= k},
    "score_mod": {"score_mod": lambda x, b, h, q, k: jnp.where(q >= k, x, -jnp.inf)},
}


@pytest.mark.slow
@pytest.mark.quick(2)
@each_path
@pytest.mark.parametrize("way", WAYS_TO_HIDE)
def test_a_hidden_nan_reaches_no_pass(path, way):
    """Queries before 100 do not see a later key, and keys from 100 on are hidden from them."""
    args = operands(150, 150, 1, 1, 8, 8)[:3]
    args = [*args, *(np.roll(x, 1, -1) for x in args), args[0][::-1].copy()]

    def passes(f, *x):
        out, pull = jax.vjp(f, *x[:3])
        d_query, d_key, d_value = pull(x[6])
        return [out, jax.jvp(f, x[:3], x[3:6])[1], d_query], [d_key, d_value]

    expected = exactly(partial(passes, partial(oracle, is_causal=True)), *args)
    run = jax.jit(partial(passes, partial(jk.dot_product_attention, **WAYS_TO_HIDE[way])))
    for i in range(len(args)):
        is_by_key = i in (1, 2, 4, 5)
        spoiled = [x.copy() for x in args]
        spoiled[i][100 if is_by_key else 99] = np.nan if i % 2 else np.inf
        side, kept = (0, slice(100)) if is_by_key else (1, slice(100, None))
        found = run(*spoiled)
        assert not all(np.isfinite(x).all() for x in jax.tree.leaves(found))
        pairs = ([x[kept] for x in results[side]] for results in (found, expected))
        assert_close(*pairs, 3 * tolerance_for(args), f"operand {i}")
