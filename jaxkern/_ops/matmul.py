"""XLA's matmul, for ops that need its result in float32."""

import jax
import jax.numpy as jnp

from jaxkern._primitive import accum_dtype


def wide_matmul(a: jax.Array, b: jax.Array, precision: str) -> jax.Array:
    """`a @ b`, not rounded to 16 bits."""
    dtype = accum_dtype(a.dtype)
    if jax.default_backend() == "cpu":  # It lacks most matmuls from 16 bits to float32.
        a, b = a.astype(dtype), b.astype(dtype)
    return jnp.matmul(a, b, precision=precision, preferred_element_type=dtype)
