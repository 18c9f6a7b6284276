"""64-bit integers for a kernel while JAX has none: each is two words, the low one first."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def is_split(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype != jax.dtypes.canonicalize_dtype(dtype)


def narrow(dtype: np.dtype) -> np.dtype:
    """The dtype of its words, and of the integers that JAX sees."""
    return np.dtype(f"{dtype.kind}4")


def to_words(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """It doubles the last axis."""
    low = x.astype(narrow(dtype))
    high = jnp.where(x < 0, ~jnp.zeros_like(low), 0)
    return lax.collapse(jnp.stack([low, high], -1), x.ndim - 1)


def from_words(words: jax.Array, dtype: np.dtype) -> jax.Array:
    """The inverse. An integer that does not fit saturates, so it cannot pass for another index."""
    low, high, limits = words[..., ::2], words[..., 1::2], np.iinfo(narrow(dtype))
    fits = high == (low >> 31 if dtype.kind == "i" else 0)
    least, most = np.array([limits.min, limits.max], low.dtype)
    return jnp.where(fits, low, jnp.where(high < 0, least, most))
