"""The CUDA handlers of the ops that have CPU handlers too, run in the emulator.

On a GPU the table's own tests run these handlers.
"""

import jax
import numpy as np
import pytest
from support import emulation, table
from support.helpers import ON_GPU, expected_passes, run_kernels
from support.rankings import assert_ranks_as_lax, hard_rows

import jaxkern as jk
from jaxkern._ops.sparse.scatter import Scatter
from jaxkern.testing._compare import assert_close, tolerance_for

pytestmark = pytest.mark.skipif(ON_GPU, reason="the other tests run these handlers on the GPU")
each_card = pytest.mark.parametrize("card", emulation.CARDS)

HANDLERS = {
    "aggregate": "scatter",
    "causal_conv1d": "causal_conv1d",
    "cross_entropy": "cross_entropy",
    "layer_norm": "norm",
    "linear_cross_entropy": "cross_entropy",
    "linear_scan": "linear_scan",
    "nearest_centroid": "narrow_search scatter",
    "rms_norm": "norm",
    "segment_max": "scatter",
    "segment_sum": "scatter",
    "selective_scan": "selective_scan",
    "softmax": "softmax",
    "top_k": "top_k",
}
MAX_ELEMENTS = 150_000  # The emulator takes seconds for more.


@pytest.fixture
def emulate(monkeypatch):
    def start(handlers, card):
        jax.clear_caches()
        monkeypatch.setattr(Scatter, "has_cuda_kernels", True)
        emulation.emulate(monkeypatch, handlers, card)

    yield start
    jax.clear_caches()


def ran_emulated(f, *args):
    return emulation.SUFFIX in jax.jit(lambda *x: f(*x)).lower(*args).as_text()


def cases():
    for entry in table.OPS:
        for turn, core in enumerate(entry.ragged if entry.name in HANDLERS else ()):
            if entry.is_main or turn % 3 == 1:
                name = f"{entry.name}-{entry.variant}-{core}".replace(" ", "")
                yield pytest.param(HANDLERS[entry.name], entry, core, turn, id=name)


@pytest.mark.quick(20)
@pytest.mark.parametrize(("handlers", "entry", "core", "turn"), list(cases()))
def test_every_pass_on_sizes_off_the_tile(emulate, handlers, entry, core, turn):
    emulate(handlers, list(emulation.CARDS)[turn // 2 % 2])
    args = entry.arguments((2,), core, ("bfloat16", "float32")[turn % 2])
    if core == 1 or args[0].size > MAX_ELEMENTS:
        args = entry.arguments((1,), entry.core if core == 1 else core, args[0].dtype)
    assert ran_emulated(entry.op, *args)
    # The emulated card is small, so a scan splits time less, and its rounding builds up longer.
    assert_close(run_kernels(entry, *args), expected_passes(entry, *args), 4 * tolerance_for(args))


@pytest.mark.quick(3)
@each_card
@pytest.mark.parametrize(
    ("n", "k"), [(61, 8), (700, 8), (150_001, 50), (14_001, 100), (14_001, 4100)]
)
def test_top_k_with_ties_and_masks(emulate, card, n, k):
    emulate("top_k", card)
    x = hard_rows(n)
    assert ran_emulated(lambda x: jk.top_k(x, k), x)
    assert_ranks_as_lax(x, *jk.top_k(x, k))


@pytest.mark.quick(2)
@each_card
@pytest.mark.parametrize("n", [7, 20_001])
def test_sample_draws_what_plain_jax_draws(emulate, card, n):
    emulate("sample", card)
    key, x = jax.random.key(0), hard_rows(n)
    assert ran_emulated(lambda x: jk.sample(key, x, top_k=5), x)
    for top_k, top_p in (n, 0.2), (5, 1.0), (5000, 0.9):
        with jk.implementation("reference"):
            expected = jk.sample(key, x, top_k=top_k, top_p=top_p, return_log_probs=True)
        np.testing.assert_array_equal(jk.sample(key, x, top_k=top_k, top_p=top_p), expected[0])
        found = jk.sample(key, x, top_k=top_k, top_p=top_p, return_log_probs=True)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.quick(4)
@each_card
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("width", "segments"), [(1, 40), (3, 900), (20, 900), (131, 40)])
def test_skewed_segments(emulate, card, is_sorted, width, segments):
    """Few segments take private tables, and many take atomics. Small integers sum exactly."""
    emulate("scatter", card)
    rng = np.random.default_rng(0)
    ids = np.int32(np.where(rng.random(1500) < 0.7, 7, rng.integers(-2, segments + 2, 1500)))
    ids = np.sort(ids) if is_sorted else ids
    values = np.float32(rng.integers(-9, 9, (1500, width)))
    expected = np.zeros((segments, width))
    is_kept = (ids >= 0) & (ids < segments)
    np.add.at(expected, ids[is_kept], values[is_kept])

    def total(values):
        return jk.segment_sum(values, ids, segments, indices_are_sorted=is_sorted)

    assert ran_emulated(total, values)
    np.testing.assert_array_equal(total(values), expected)
