"""This family's CUDA kernels, run by the emulator so that they are tested with no GPU."""

import itertools

import numpy as np
import pytest
from support import oracles
from support.emulation import each_thread_order, load_kernels

import jaxkern as jk

module = load_kernels(__file__)
pytestmark = pytest.mark.on_cpu
N, K, SPAN = 1500, 40, 512
SPANS = jk.cdiv(N, SPAN)
rng = np.random.default_rng


def entries(width):
    ids = np.where(rng(0).random(N) < 0.7, 7, rng(1).integers(-2, K + 2, N))
    return np.float32(rng(2).integers(-9, 9, (N, width))), np.int32(ids)


@pytest.mark.parametrize(
    ("width", "columns", "packed"), [(1, 1, 0), (3, 1, 0), (131, 4, 0), (24, 4, 1)]
)
@each_thread_order
def test_runs(width, columns, packed):
    kernel = module.kernel(
        "runs<COLUMNS, PACKED>",
        "values(n,f), ids(n):int32 -> totals(k,f), carried(c,f), carried_ids(c):int32,"
        " is_written(k):uint8, ascents(1):int32",
        grid=2,
        block=128,
        constants={"COLUMNS": columns, "PACKED": packed, "span": SPAN},
        arguments="values, ids, totals, carried, carried_ids, is_written, ascents, n, f, k, span",
        zeroed=("totals", "is_written", "ascents"),
    )
    values, ids = entries(width)
    totals, carried, carried_ids, is_written, ascents = kernel(
        values, np.sort(ids), k=K, c=2 * SPANS
    )
    rest = oracles.segment(np, np.asarray(carried), np.asarray(carried_ids), K)
    np.testing.assert_array_equal(totals + rest, oracles.segment(np, values, np.sort(ids), K))
    assert set(np.flatnonzero(is_written)) == set(ids) & set(range(K)) - set(carried_ids.tolist())
    assert ascents == 1


@pytest.mark.parametrize(
    ("name", "width"),
    [
        *itertools.product(["tables", "atomics<OneColumn>"], [1, 3, 33]),
        *itertools.product(["atomics<FourColumns>"], [4, 20]),
    ],
)
@each_thread_order
def test_unsorted(name, width):
    result = f"totals(k,f,{SPANS})" if name == "tables" else "totals(k,f)"
    kernel = module.kernel(
        name,
        f"values(n,f), ids(n):int32 -> {result}",
        grid=SPANS * jk.cdiv(width, 32),
        block=128,
        shared_bytes=(K + 1) * 128 * 4,
        constants={"span": SPAN},
        arguments="values, ids, totals, n, f, k, span",
        zeroed=("totals",),
    )
    values, ids = entries(width)
    totals = kernel(values, ids, k=K).reshape(K, width, -1).sum(-1)
    np.testing.assert_array_equal(totals, oracles.segment(np, values, ids, K))
