"""Keeps NaN and infinity out of products with zero."""

import jax
import jax.numpy as jnp


def finite_if(condition: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, with 0 for each element that is not finite where `condition` holds.

    For an `x` that is about to be multiplied by 0. Replacing finite elements too would change the
    derivative in that factor.
    """
    return jnp.where(condition & ~jnp.isfinite(x), 0, x)
