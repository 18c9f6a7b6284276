"""The loop that samples text from a model, for every example."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

# From weights, a token for each sequence, which sequences go on, and a cache, to the next logits
# and the new cache. It must be hashable, since it is part of a compiled program's key.
Decode = Callable[[Any, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]

BURST = 8  # The steps of one program. The host sees the tokens, and may stop, only between them.


class Drawn(NamedTuple):
    """Each is `[sequences, steps]`. A stop token is the last one that `is_real`."""

    tokens: np.ndarray
    log_probs: np.ndarray
    is_real: np.ndarray


def stream(
    decode: Decode,
    weights: Any,
    logits: jax.Array,
    cache: Any,
    key: jax.Array,
    max_tokens: int,
    stop_tokens: Collection[int] = (),
    **sampling: float | None,
) -> Iterator[Drawn]:
    """Continues from the logits after each prompt, a few steps at a time. It uses up the cache."""
    state = logits, jnp.ones(len(logits), bool), cache
    stops, options = np.array(list(stop_tokens), np.int32), tuple(sampling.items())
    for first in range(0, max_tokens, BURST):
        state, drawn = _burst(decode, options, weights, state, key, stops, first, max_tokens)
        yield Drawn(*(np.asarray(x).T[:, : max_tokens - first] for x in drawn))
        if not state[1].any():
            return


def sample(*args: Any, **kwargs: Any) -> Drawn:
    """All of `stream` at once."""
    return Drawn(*map(np.hstack, zip(*stream(*args, **kwargs), strict=True)))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _burst(
    decode: Decode,
    options: tuple[tuple[str, Any], ...],
    weights: Any,
    state: Any,
    key: jax.Array,
    stops: jax.Array,
    first: int,
    max_tokens: int,
) -> Any:
    def step(state: Any, index: jax.Array) -> Any:
        logits, is_real, cache = state
        own_key = jax.random.fold_in(key, index)
        tokens, log_probs = jk.sample(own_key, logits, return_log_probs=True, **dict(options))
        goes_on = is_real & ~jnp.isin(tokens, stops) & (index + 1 < max_tokens)
        logits, cache = decode(weights, tokens, goes_on, cache)
        return (logits, goes_on, cache), (tokens, log_probs, is_real)

    return jax.lax.scan(step, state, first + jnp.arange(BURST))
