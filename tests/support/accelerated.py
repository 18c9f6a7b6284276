"""Compares a function with its accelerated self."""

import re

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from jaxkern.testing._compare import assert_close


def rewrites(fn, *args, **options):
    """The ops that `explain` says are put in."""
    return re.findall(r"becomes (\w+)", jk.explain(jk.accelerate(fn, **options), *args))


def with_gradients(fn):
    def run(*args):
        value, pull = jax.vjp(fn, *args)
        waves = jax.tree.map(lambda x: np.cos(np.arange(x.size)).reshape(x.shape), value)
        gradients = pull(jax.tree.map(lambda x, y: x.astype(y.dtype), waves, value))
        # Together, since a gradient that is 0 but for rounding has no scale of its own.
        return value, jnp.concatenate([x.ravel() for x in jax.tree.leaves(gradients)])

    return jax.jit(run)


def assert_same(fn, *args, tolerance=1e-4):
    with jax.default_matmul_precision("highest"), jk.implementation("reference"):
        expected = with_gradients(fn)(*args)
    with jax.default_matmul_precision("highest"):
        assert_close(with_gradients(jk.accelerate(fn))(*args), expected, tolerance)
