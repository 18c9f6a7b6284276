"""The CUDA kernels of segments and centroids, run by the emulator."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest

import jaxkern as jk
from jaxkern._ops import centroid_search
from jaxkern._primitive import setting

TESTS = Path(__file__).parent
module = jk.Module.from_file(
    TESTS / "kernels/segments.cu",
    [TESTS / "kernels/emulated", TESTS.parent / "ffi"],
    ["-U__CUDA_ARCH__"],
)
N, K, SPAN = 1500, 40, 512
SPANS = jk.cdiv(N, SPAN)
rng = np.random.default_rng


@pytest.fixture(autouse=True, params=["forward", "reversed"])
def between_guards(request):
    with jax.default_device(jax.devices("cpu")[0]), setting.checking(request.param):
        yield


def entries(width):
    ids = np.where(rng(0).random(N) < 0.7, 7, rng(1).integers(-2, K + 2, N))
    return np.float32(rng(2).integers(-9, 9, (N, width))), np.int32(ids)


@pytest.mark.parametrize(
    ("width", "columns", "packed"), [(1, 1, 0), (3, 1, 0), (131, 4, 0), (24, 4, 1)]
)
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


@pytest.mark.parametrize("width", [1, 3, 33])
@pytest.mark.parametrize(
    ("name", "result"), [("tables", f"totals(k,f,{SPANS})"), ("atomics", "totals(k,f)")]
)
def test_unsorted(name, result, width):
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


@pytest.mark.parametrize(
    ("width", "slots"), [(33, 2), (100, 3)], ids=["points stay", "points stream"]
)
def test_nearest_centroid(width, slots):
    points, centroids = (np.float32(1000 + rng(n).integers(-9, 9, (n, width))) for n in (131, 140))
    centroids[135], points[0] = centroids[2], centroids[2]
    kernel = module.kernel(
        "nearest",
        "x(n,d), centroids(k,p), bias(k), centre(p) -> labels(n):int32",
        grid=2,
        block=256,
        shared_bytes=(3 + slots) * 128 * 128,
        constants={"slots": slots},
        arguments="x, centroids, bias, centre, labels, n, d, k, p, slots",
    )
    prepared = centroid_search._for_tensor_cores(points.dtype, jnp.asarray(centroids))
    labels = kernel(points, *(prepared[name] for name in ("centroids", "bias", "centre")))
    np.testing.assert_array_equal(labels, oracles.nearest_centroid(np, points, centroids)[0])


def test_nearest_of_narrow_points():
    points, centroids = (np.float32(rng(n).integers(-9, 9, (n, 3))) for n in (1100, 600))
    signature = "x(n,d), centroids(k,4) -> labels(n):int32"
    kernel = module.kernel("nearest_narrow", signature, grid=2, block=128)
    labels = kernel(points, np.pad(centroids, [(0, 0), (0, 1)]))
    np.testing.assert_array_equal(labels, oracles.nearest_centroid(np, points, centroids)[0])
