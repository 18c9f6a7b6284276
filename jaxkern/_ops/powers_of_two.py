"""Helps to bring float32 arrays into float16's range. Exponents are floats that hold integers."""

import jax
import jax.numpy as jnp
from jax import lax


def log2_max(x: jax.Array, axis: int | tuple[int, ...] = -1) -> jax.Array:
    return jnp.log2(jnp.abs(x).max(axis))


def exponent_above(log2: jax.Array) -> jax.Array:
    """An integer above `log2`, or 0 for an array of zeros."""
    return jnp.where(jnp.isfinite(log2), jnp.floor(log2) + 1, 0)


def power_of_two(exponent: jax.Array) -> jax.Array:
    biased = exponent.clip(-126, 127).astype(jnp.int32) + 127
    return lax.bitcast_convert_type(biased << 23, jnp.float32)


def is_within(log2: jax.Array, bottom: jax.Array) -> jax.Array:
    """Whether everything that is not 0 is at least `2^bottom`."""
    return ((log2 == -jnp.inf) | (log2 >= bottom)).all()


def largest_of(arrays: list[jax.Array]) -> jax.Array:
    return jnp.stack(jnp.broadcast_arrays(*arrays)).max(0)
