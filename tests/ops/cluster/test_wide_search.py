"""The centroid search on tensor cores. With no GPU its handler runs in the emulator."""

import jax
import numpy as np
import pytest
from support import emulation, oracles
from support.emulation import each_card

import jaxkern as jk

HANDLERS = "wide_search"
path = emulation.path
rng = np.random.default_rng


@pytest.mark.quick(4)
@each_card
@pytest.mark.parametrize(
    ("n", "width", "dtype"),
    [(131, 33, "float32"), (131, 164, "float32"), (800, 72, "float16"), (40, 300, "bfloat16")],
    ids=["points stay", "points stream", "pipelined", "unaligned"],
)
def test_small_integers_have_exact_scores_and_ties(path, n, width, dtype):
    offset = 1000 * (dtype == "float32")
    points, centroids = (np.float32(offset + rng(i).integers(-9, 9, (i, width))) for i in (n, 140))
    centroids[135], points[0] = centroids[2], centroids[2]
    labels, _ = jk.nearest_centroid(*(jax.numpy.asarray(x, dtype) for x in (points, centroids)))
    np.testing.assert_array_equal(labels, oracles.nearest_centroid(np, points, centroids)[0])


@pytest.mark.quick(1)
@each_card
def test_a_second_look_tells_apart_centroids_far_from_the_centre(path):
    centroids = np.float32(rng(0).normal(size=(70, 9)) + 1e4 * (np.arange(70) >= 30)[:, None])
    own = np.arange(300) % 70
    points = np.float32(centroids[own] + rng(1).normal(0, 0.01, (300, 9)))
    np.testing.assert_array_equal(jk.nearest_centroid(points, centroids)[0], own)
