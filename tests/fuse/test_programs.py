"""Random programs in every layout. JAXKERN_TEST_PROGRAMS sets how many are tried."""

import functools
import os

import jax
import numpy as np
import pytest
from jax import lax
from support import programs
from support.fused import LAYOUTS, laid_out, run_fused

import jaxkern as jk
from jaxkern.testing._compare import assert_close
from jaxkern.testing._transforms import pullback, pushforward

PROGRAMS = int(os.environ.get("JAXKERN_TEST_PROGRAMS", programs.SEEDS_PER_ROUND))


def passes(f, has_reverse_mode):
    return lambda *a: (f(*a), pushforward(f)(*a), has_reverse_mode and pullback(f)(*a))


@functools.cache
def problem(seed):
    """In half of them the second argument is shared, so that its gradient is a sum."""
    f, has_reverse_mode = programs.program(seed)
    x, y = np.float32(np.random.default_rng(seed).uniform(-0.9, 0.9, (2, 11, 4)))
    is_shared = seed % 4 > 1
    args = x, y[0] if is_shared else y

    def one_by_one(x, y):
        return lax.map(lambda item: f(*item), (x, jax.numpy.broadcast_to(y, x.shape)))

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(passes(one_by_one, has_reverse_mode))(*args)
    ours = passes(jax.vmap(jk.fuse(f), (0, None if is_shared else 0)), has_reverse_mode)
    return ours, args, expected


@pytest.mark.quick(3)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program(seed, layout):
    ours, args, expected = problem(seed)
    with laid_out(layout, "reversed" if seed % 2 else "forward"):
        assert_close(run_fused(ours, *args), expected, 1e-3)
