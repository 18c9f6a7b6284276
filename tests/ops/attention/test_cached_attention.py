"""`cached_attention`, against attention over each sequence's whole text in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import oracles
from support.attention import normal

import jaxkern as jk
from jaxkern._ops.attention import caches
from jaxkern.testing._compare import assert_close

BATCH, ROOM, PAGE, HEADS, KEY_HEADS, WIDTH = 3, 24, 4, 4, 2, 16
LENGTHS = np.int32([0, 7, 19])
TABLE = np.int32(np.random.default_rng(0).permutation(18).reshape(BATCH, -1))
each_layout = pytest.mark.parametrize("table", [None, TABLE], ids=["contiguous", "paged"])
each_dtype = pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 5e-3)])


@pytest.fixture(autouse=True)
def small_exact_pieces(monkeypatch):
    monkeypatch.setattr(caches, "_PIECE_ELEMENTS", 1)
    monkeypatch.setattr(caches, "MIN_PIECE_SLOTS", 10)
    with jax.default_matmul_precision("highest"):
        yield


def stored(text, lengths, table):
    """A cache that has the first tokens of each sequence, and NaN in the other slots."""
    is_used = (np.arange(ROOM) < lengths[:, None])[..., None, None]
    cache = np.where(is_used, text, np.nan).astype(text.dtype)
    if table is None:
        return cache
    return cache.reshape(-1, PAGE, *text.shape[2:])[np.argsort(table.ravel())]


def problem(tokens, dtype="float32"):
    """The new queries, keys and values, and the keys and values of the whole texts."""
    texts = [normal(BATCH, ROOM, KEY_HEADS, WIDTH, dtype=dtype, seed=seed) for seed in (1, 2)]
    new = np.arange(BATCH)[:, None], LENGTHS[:, None] + np.arange(tokens)
    return [normal(BATCH, tokens, HEADS, WIDTH, dtype=dtype), *(x[new] for x in texts)], texts


def exact(q, keys, values, **options):
    arrays = (np.float64(x) for x in (q, keys, values))
    return oracles.dot_product_attention(
        np, *arrays, is_causal=True, query_offset=LENGTHS, **options
    )


@each_layout
@pytest.mark.parametrize("tokens", [1, 5])
def test_it_appends_and_attends_and_unused_slots_do_not_count(table, tokens):
    new, texts = problem(tokens)
    counts, starts = np.int32([1, tokens, 0]), np.int32([0, 3, 0])
    options = {"scale": 0.4, "softcap": 3.0, "local_window_size": 5, "sinks": normal(HEADS)}
    cache = [stored(x, LENGTHS, table) for x in texts]
    out, cache = jk.cached_attention(
        *new, cache, LENGTHS, counts=counts, starts=starts, page_table=table, **options
    )
    mask = np.arange(ROOM) >= starts[:, None, None, None]
    assert_close(out, exact(new[0], *texts, mask=mask, query_seq_lengths=counts, **options), 1e-5)
    for found, text in zip(cache, texts, strict=True):
        np.testing.assert_array_equal(found, stored(text, LENGTHS + counts, table))


@pytest.mark.parametrize("value_size", [None, 8], ids=["grouped", "latent"])
def test_queries_and_keys_are_normalised_and_rotated(value_size):
    (q, k, v), (keys, values) = problem(2)
    angles, weights = normal(BATCH, 2, 3), normal(2, WIDTH)
    cache = stored(keys, LENGTHS, None), None if value_size else stored(values, LENGTHS, None)
    options = {"query_norm": weights[0], "key_norm": weights[1], "value_size": value_size}
    options["rope"] = np.cos(angles), np.sin(angles)
    out, cache = jk.cached_attention(q, k, None if value_size else v, cache, LENGTHS, **options)

    q, k = (
        oracles.rotated(oracles.rms_norm(np, np.float64(x), weight), angles, value_size or 0)
        for x, weight in zip((q, k), weights, strict=True)
    )
    keys[np.arange(BATCH)[:, None], LENGTHS[:, None] + np.arange(2)] = k
    assert_close(out, exact(q, keys, keys[..., :value_size] if value_size else values), 1e-5)
    np.testing.assert_allclose(cache[0], stored(keys, LENGTHS + 2, None), atol=1e-5)


def test_a_float8_cache_is_scaled_and_saturates():
    (q, k, v), texts = problem(1)
    v[1, 0, 0, 0] = texts[1][1, LENGTHS[1], 0, 0] = 1e6
    scales = np.float32([0.5, 2]), np.float32(0.25)
    factors = [np.reshape(x, (-1, 1)) for x in scales]
    rounded = [
        (x / factor).clip(-448, 448).astype(jnp.float8_e4m3fn)
        for x, factor in zip(texts, factors, strict=True)
    ]
    cache = [stored(np.float32(x), LENGTHS, TABLE).astype(x.dtype) for x in rounded]
    out, _ = jk.cached_attention(q, k, v, cache, LENGTHS, page_table=TABLE, cache_scales=scales)
    meant = (np.float32(x) * factor for x, factor in zip(rounded, factors, strict=True))
    assert_close(out, exact(q, *meant), 1e-5)


@pytest.mark.parametrize(
    ("length", "page"), [(ROOM - 1, 0), (-1, 0), (2**31 - 1, 0), (7, -1), (7, TABLE.size)]
)
def test_a_bad_length_or_page_gives_nan_and_writes_nothing(length, page):
    new, texts = problem(2)
    lengths, table = LENGTHS.copy(), TABLE.copy()
    lengths[1], table[1, 0], table[0, 1:] = length, page, -7  # Sequence 0 needs only one page.
    cache = [stored(x, LENGTHS, TABLE) for x in texts]
    out, cache = jk.cached_attention(*new, cache, lengths, page_table=table)
    assert np.isnan(out[1]).all()
    assert_close(out[::2], exact(new[0], *texts)[::2], 1e-5)
    np.testing.assert_array_equal(cache[0], stored(texts[0], LENGTHS + np.int32([2, 0, 2]), TABLE))


@each_layout
@each_dtype
def test_the_gradient_is_that_of_attention(table, dtype, tolerance):
    new, texts = problem(2, dtype)
    cache, weights = [stored(x, LENGTHS, table) for x in texts], normal(*new[0].shape, seed=4)
    positions = np.arange(BATCH)[:, None], LENGTHS[:, None] + np.arange(2)

    def ours(*new):
        return (weights * jk.cached_attention(*new, cache, LENGTHS, page_table=table)[0]).sum()

    def plain(q, *new):
        k, v = (jnp.asarray(x).at[positions].set(y) for x, y in zip(texts, new, strict=True))
        out = oracles.dot_product_attention(jnp, q, k, v, is_causal=True, query_offset=LENGTHS)
        return (weights * out).sum()

    assert_close(*(jax.jit(jax.grad(f, (0, 1, 2)))(*new) for f in (ours, plain)), tolerance)


@each_layout
@each_dtype
def test_it_maps_over_models(table, dtype, tolerance):
    new, texts = problem(1, dtype)
    cache = [stored(x, LENGTHS, table) for x in texts]
    queries = np.stack([new[0], -new[0]])
    attend = jax.vmap(lambda q: jk.cached_attention(q, *new[1:], cache, LENGTHS, page_table=table))
    assert_close(attend(queries)[0], np.stack([exact(q, *texts) for q in queries]), tolerance)


@pytest.mark.on_cpu
@each_layout
@each_dtype
def test_heads_stay_sharded_on_an_explicit_mesh(table, dtype, tolerance):
    new, texts = problem(1, dtype)
    with jax.set_mesh(jax.make_mesh((2,), ("heads",), axis_types=(AxisType.Explicit,))):
        spec = P(None, None, "heads", None)
        args = jax.device_put((*new, [stored(x, LENGTHS, table) for x in texts]), spec)
        out, cache = jax.jit(jk.cached_attention)(*args, LENGTHS, page_table=table)
    assert out.sharding.spec == cache[0].sharding.spec == spec
    assert_close(out, exact(new[0], *texts), tolerance)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": None}, "either v"),
        ({"cache": (np.zeros((2, 8, 2, 16)),) * 2}, "the cache's keys"),
        ({"cache": np.zeros((2, 3, 8, 2, 16))}, "cache must be a pair"),
        ({"lengths": np.ones(3)}, "lengths"),
        ({"page_table": TABLE[:2]}, "page_table must have shape"),
        ({"rope": (np.ones((3, 1, 9)),) * 2}, "up to 16 channels"),
    ],
)
def test_bad_arguments_are_named(change, message):
    new, texts = problem(1)
    arguments = dict(zip("qkv", new, strict=True)) | {"cache": texts, "lengths": LENGTHS}
    with pytest.raises((TypeError, ValueError), match=message):
        jk.cached_attention(**arguments | change)
