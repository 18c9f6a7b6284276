"""A function whose value and derivatives come from different code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern._primitive.shortcut import with_derivatives_of


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (1, 2)], ids=str)
def test_the_two_may_map_their_results_differently(in_axes):
    def general(args):
        return args[0] @ args[1], 2 * args[1]

    def fast(args):
        zero = 0 * (args[0].sum() + args[1].sum())
        return tuple(x + zero for x in general(args))

    def loss(function, *args):
        product, doubled = jax.jit(jax.vmap(jax.jit(lambda *xs: function(xs)), in_axes))(*args)
        return (product * jnp.arange(27.0).reshape(3, 3, 3)).sum() + jnp.sin(doubled[0]).sum()

    rng = np.random.default_rng(0)
    args = [rng.standard_normal((3,) * (2 + (axis is not None)), "float32") for axis in in_axes]
    found = jax.grad(loss, (1, 2))(lambda xs: with_derivatives_of(general, fast, xs), *args)
    for x, expected in zip(found, jax.grad(loss, (1, 2))(general, *args), strict=True):
        np.testing.assert_allclose(x, expected, rtol=1e-3)
