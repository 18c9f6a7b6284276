"""The small inputs on which adapters of the same kind are compared with their originals."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._accelerate.standing_in import Normal

# Padding comes first, between two documents, inside one and last. An id is used twice.
SEGMENT_IDS = np.array([[1, 1, 2, 2, 0, 2, 1], [0, 3, 3, 0, 4, 4, 0]], np.int32)

_PROBABILITIES = np.array([0.1, 0.27, 0.06, 0.2, 0.08, 0.16, 0.13], np.float32)
_DRAWS = 512


def delta_rule_arrays(normal: Normal, key_heads: int = 2) -> list[np.ndarray]:
    """The query, key, value, log decay and beta, for two sequences of 7 steps and two heads."""
    query, key = normal(2, 2, 7, key_heads, 4) / 2
    return [query, key, normal(2, 7, 2, 5), -abs(normal(2, 7, 2)), 1 / (1 + normal(2, 7, 2) ** 2)]


def kept_tokens(sample: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
    """Which tokens `sample(logits, key)` ever draws. Two samplers need not draw the same ones."""
    tokens = sample(jnp.log(jnp.tile(_PROBABILITIES, (_DRAWS, 1))), jax.random.key(0))
    return (tokens[:, None] == np.arange(len(_PROBABILITIES))).any(0)
