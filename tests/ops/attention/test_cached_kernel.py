"""The kernel of `cached_attention`, against attention over each sequence's whole text in NumPy."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import emulation, oracles
from support.attention import normal
from support.emulation import each_card
from support.helpers import ON_GPU, all_kernel_calls, exactly

import jaxkern as jk
from jaxkern._ops.attention import cached_kernel
from jaxkern.testing._compare import assert_close
from jaxkern.testing._transforms import TRANSFORMS

HANDLERS = "cached_attention attention"
path = emulation.path
ROOM = 400
# The last two fail: one passes the end of its cache, and one has a page out of range.
LENGTHS, STARTS = np.int32([300, 0, 127, 90, 64, ROOM, 70]), np.int32([0, 0, 100, 0, 66, 0, 0])


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: int = 1
    heads: tuple[int, int] = (4, 2)
    width: int = 64
    value_width: int | None = None
    is_latent: bool = False
    page: int | None = None
    dtype: str = "bfloat16"
    stored: str | None = None
    rope: int = 0
    norms: str | None = None
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False
    # With few, a share has several sequences. With many, a sequence has many shares.
    multiprocessors: int = 3
    copies: int = 1


CASES = {
    "contiguous": Case(),
    "pages, norms and rotation": Case(
        page=16, width=128, rope=64, norms="bfloat16", multiprocessors=40
    ),
    "a few tokens in a window": Case(3, (6, 1), 72, 40, page=5, rope=16, window=70, has_sinks=True),
    "float8": Case(2, page=16, width=144, stored="float8_e4m3fn", norms="float32", softcap=3.0),
    "a prompt": Case(70, (3, 1), page=400, dtype="float16", rope=32, window=100, multiprocessors=9),
    "the other float8": Case(dtype="float16", stored="float8_e5m2", multiprocessors=1),
    "many rows": Case(5, (16, 1), page=8),
    "many sequences": Case(heads=(1, 1), width=8, copies=6),
    "narrow and latent": Case(
        heads=(4, 1), width=80, value_width=48, is_latent=True, rope=16, stored="float8_e4m3fn"
    ),
    "wide": Case(width=256, multiprocessors=2),
    "latent": Case(1, (72, 1), 576, 512, is_latent=True, page=16, rope=32, norms="bfloat16"),
}
NEEDS_LARGE_CARD = "float8", "wide", "latent"


def problem(case):
    """The arguments, the options, and the exact result and cache."""
    lengths, starts = np.tile(LENGTHS, case.copies), np.tile(STARTS, case.copies)
    batch, (heads, key_heads), tokens = len(lengths), case.heads, case.tokens
    counts = np.tile(np.int32([tokens, tokens, -(-tokens // 2), 0, tokens, 1, 1]), case.copies)
    widths = [case.width, case.value_width or case.width]
    q = normal(batch, tokens, heads, case.width, dtype=case.dtype)
    new = [
        normal(batch, tokens, key_heads, n, dtype=case.dtype, seed=1 + i)
        for i, n in enumerate(widths)
    ]
    rules = {"local_window_size": case.window, "softcap": case.softcap}
    rules["sinks"] = normal(heads) if case.has_sinks else None
    options = {"counts": counts, "starts": starts, **rules}
    wide_q, *wide = (np.float64(x) for x in (q, *new))
    if case.norms:
        weights = 1 + normal(2, case.width, dtype=case.norms) / 4
        options |= {"query_norm": weights[0], "key_norm": weights[1]}
        wide_q, wide[0] = (
            oracles.rms_norm(np, x, np.float64(w))
            for x, w in zip((wide_q, wide[0]), weights, strict=True)
        )
    if case.rope:
        angles = normal(batch, tokens, case.rope)
        options["rope"] = np.cos(angles), np.sin(angles)
        wide_q, wide[0] = (
            oracles.rotated(x, angles, widths[1] * case.is_latent) for x in (wide_q, wide[0])
        )
    scales = [np.float32(1)] * 2
    if case.stored:
        scales = options["cache_scales"] = (
            np.linspace(0.5, 0.002, key_heads, dtype="f"),
            np.float32(2),
        )

    has_failed = lengths + counts > ROOM
    page = case.page or ROOM
    table = np.int32(np.random.default_rng(0).permutation(batch * ROOM // page).reshape(batch, -1))
    if case.page:
        options["page_table"] = table.copy()
        options["page_table"][-1, 0], has_failed[-1] = table.size, True
        options["page_table"][1, -(-tokens // page) :] = -5  # It does not need these.
    positions = np.arange(ROOM)[:, None, None]

    def as_cache(text, ends):
        """The slots that are not in use have NaN."""
        x = np.where(positions < ends[:, None, None, None], np.float32(text), np.nan).astype(
            text.dtype
        )
        return x.reshape(-1, page, *x.shape[2:])[np.argsort(table.ravel())] if case.page else x

    before, after, meant = [], [], []
    dtype = jnp.dtype(case.stored or case.dtype)
    largest, ends = float(jnp.finfo(dtype).max), np.where(has_failed, lengths, lengths + counts)
    for i, x in enumerate(wide[: 2 - case.is_latent]):
        scale = np.reshape(scales[i], (-1, 1))
        text = np.float64(normal(batch, ROOM, key_heads, widths[i], seed=3 + i))
        for j, length in enumerate(lengths):
            text[j, length : ends[j]] = x[j, : ends[j] - length].astype(q.dtype)
        text = (text / scale).clip(-largest, largest).astype(dtype)
        before.append(as_cache(text, lengths))
        after.append(as_cache(text, ends))
        meant.append(np.float64(text) * scale)
    if case.is_latent:
        options["value_size"], new[1] = widths[1], None
        before.append(None)
        meant.append(meant[0][..., : widths[1]])
    rules |= {"mask": np.arange(ROOM) >= starts[:, None, None, None], "query_offset": lengths}
    out = oracles.dot_product_attention(
        np, wide_q, *meant, is_causal=True, query_seq_lengths=counts, **rules
    )
    out[has_failed, 0] = np.nan
    return (q, *new, before, lengths), options, out, after


@each_card
@pytest.mark.quick(len(CASES))
@pytest.mark.parametrize("name", CASES)
def test_a_step_is_one_call(name, path, monkeypatch):
    case = CASES[name]
    monkeypatch.setattr(cached_kernel, "MULTIPROCESSORS", case.multiprocessors)
    args, options, out, cache = problem(case)
    compiled = jax.jit(partial(jk.cached_attention, **options)).lower(*args).compile()
    if name not in NEEDS_LARGE_CARD or emulation.has_large_memory(path):
        assert all_kernel_calls(compiled.as_text()) == {"cached_attention_fwd": 1}
    found, stored = compiled(*args)
    assert_close(found, out, 4e-2 if case.stored else 2e-2)
    for x, y in zip(stored, cache, strict=False):
        step = float(jnp.finfo(y.dtype).eps) * bool(case.rope or case.norms)
        np.testing.assert_allclose(np.float32(x), np.float32(y), rtol=2 * step, atol=2 * step)


@each_card
def test_sequences_may_share_pages_and_a_loop_updates_its_cache_in_place(path):
    q, k, v = (normal(6, 2, 1, n, 64, dtype="bfloat16", seed=i) for i, n in enumerate((4, 2, 2)))
    cache = [normal(600, 4, 2, 64, dtype="bfloat16", seed=seed) for seed in (4, 5)]
    table, scale = np.int32([[7, 3, 1, 9], [7, 3, 0, 2]]), jnp.float32(-0.2)

    def run(cache, scale):
        def step(cache, inputs):
            *new, length = inputs
            return jk.cached_attention(*new, cache, length, page_table=table, scale=scale)[::-1]

        return jax.lax.scan(step, tuple(cache), (q, k, v, 8 + np.arange(6, dtype=np.int32)))

    compiled = jax.jit(run, donate_argnums=0).lower(cache, scale).compile()
    if ON_GPU:  # A CPU copies the buffers that a custom call aliases in a loop.
        assert compiled.memory_analysis().temp_size_in_bytes < cache[0].nbytes
    texts = [
        np.float64(np.hstack([x[table[:, :2]].reshape(2, 8, 2, 64), new[:, :, 0].swapaxes(0, 1)]))
        for x, new in zip(cache, (k, v), strict=True)
    ]
    queries = np.float64(q[:, :, 0].swapaxes(0, 1))
    expected = oracles.dot_product_attention(
        np, queries, *texts, is_causal=True, query_offset=8, scale=-0.2
    )
    for _ in range(2):  # The second run has other buffers, so a recorded graph is updated.
        found = compiled(jax.device_put(cache), scale)
        assert_close(found[1][:, :, 0].swapaxes(0, 1), expected, 2e-2)


@each_card
@pytest.mark.quick(2)
@pytest.mark.parametrize("name", ["a few tokens in a window", "many rows"])
def test_a_value_that_is_not_finite_spoils_no_earlier_token(name, path):
    (q, k, v, *others), options, out, _ = problem(CASES[name])
    v[0, -1, :, 3], out[0, -1] = np.nan, np.nan
    assert_close(jk.cached_attention(q, k, v, *others, **options)[0], out, 2e-2)


@pytest.mark.quick(2)
@pytest.mark.parametrize("path", emulation.CARD_NAMES[:1], indirect=True)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_under_a_transform(transform, path):
    lengths = np.int32([3, 0, 5, 1])
    shapes = (4, 1, 2, 8), (4, 1, 1, 8), (4, 1, 1, 8), (4, 6, 1, 8), (4, 6, 1, 8)
    args = [normal(*shape, dtype="float16", seed=i) for i, shape in enumerate(shapes)]

    def ours(q, k, v, *cache):
        return jk.cached_attention(q, k, v, cache, lengths)

    def formula(q, k, v, *cache):
        is_new = (np.arange(6) == lengths[:, None])[..., None, None]
        cache = tuple(jnp.where(is_new, new, x) for new, x in zip((k, v), cache, strict=True))
        return oracles.dot_product_attention(
            jnp, q, *cache, is_causal=True, query_offset=lengths
        ), cache

    assert_close(ours(*args), exactly(formula, *args), 5e-3)
    jk.testing.check(ours, *args, reference=formula, transforms=[transform], tolerance=5e-3)


@pytest.mark.skipif(ON_GPU, reason="it needs several devices")
@pytest.mark.parametrize("path", ["hopper"], indirect=True)
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_devices_divide_the_heads(kind, path):
    (*args, lengths), options, out, _ = problem(Case(page=16, has_sinks=True))
    with jax.set_mesh(jax.make_mesh((2,), ("heads",), axis_types=(kind,))):
        args = *jax.device_put(args, P(None, None, "heads", None)), lengths
        compiled = jax.jit(partial(jk.cached_attention, **options)).lower(*args).compile()
        assert_close(compiled(*args)[0], out, 2e-2)
    assert all_kernel_calls(compiled.as_text()) == {"cached_attention_fwd": 1}
    assert "all-gather" not in compiled.as_text()
