"""Rows that are hard to rank, and the check of a ranking."""

import jax
import jax.numpy as jnp
import numpy as np

_SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1.0, -1.0]
KINDS = [
    lambda rng, n: rng.normal(size=n),
    lambda rng, n: np.linspace(-1, 1, n),
    lambda rng, n: np.full(n, -2.0),
    lambda rng, n: rng.choice(_SPECIAL, n),
    lambda rng, n: rng.choice([0.0, -0.0, -1.0], n, p=[0.001, 0.01, 0.989]),
    lambda rng, n: np.where(rng.random(n) < 0.002, rng.normal(size=n), -np.inf),
    # Few threads hold all of the largest.
    lambda rng, n: rng.random(n) + 10 * (np.arange(n) % 2048 < 160),
]


def hard_rows(n, dtype="float32"):
    rng = np.random.default_rng(n)
    return np.stack([kind(rng, n) for kind in KINDS]).astype(jnp.dtype(dtype))


def assert_ranks_as_lax(x, values, indices):
    _, expected = jax.lax.top_k(jax.device_put(x, jax.devices("cpu")[0]), indices.shape[-1])
    assert (values.dtype, indices.dtype) == (x.dtype, np.int32)
    np.testing.assert_array_equal(indices, expected)
    assert np.asarray(values).tobytes() == np.take_along_axis(x, np.asarray(expected), -1).tobytes()
