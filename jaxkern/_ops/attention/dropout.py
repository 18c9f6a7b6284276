"""Which pairs dropout keeps.

Threefry for each pair would cost more than the attention itself. So it gives each query and each
key of a head a random odd word, and a pair is kept if the product of its two words, modulo 2^32,
reaches a threshold. That product is uniform over the odd words, as in multiplicative hashing.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._primitive import compat


def words(seeds: jax.Array, positions: jax.Array, are_keys: bool) -> jax.Array:
    """`[..., positions]`, from `seeds [..., 2]`."""
    counters = positions.astype(jnp.uint32), jnp.uint32(are_keys)
    return compat.threefry(seeds[..., :1], seeds[..., 1:], *counters)[0] | np.uint32(1)


def threshold(rate: float) -> int:
    return int(min(rate * 2**32, 2**32 - 1))


def dropped(
    probabilities: jax.Array, seeds: jax.Array, queries: jax.Array, keys: jax.Array, rate: float
) -> jax.Array:
    products = words(seeds, queries, False)[..., None] * words(seeds, keys, True)[..., None, :]
    return jnp.where(products >= np.uint32(threshold(rate)), probabilities, 0) * (1 / (1 - rate))
