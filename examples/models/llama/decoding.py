"""Runs prompts through the model into a paged cache, and then one token at a time."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from models.llama import model
from models.llama.layers import Cache
from models.llama.model import Adapter, Config, Params

PAGE = 16
PROMPT_PIECE = 512  # A longer prompt goes in pieces, so that its activations stay small.


def new_cache(
    config: Config, lengths: Sequence[int], new_tokens: int, replies: int, dtype: Any
) -> Cache:
    """For prompts of these lengths, with room for `replies` to each.

    Each prompt ends at the end of a page, so its replies can share all of its pages.
    """
    prompts, prompt_pages, reply_pages = (
        len(lengths),
        jk.cdiv(max(lengths), PAGE),
        jk.cdiv(new_tokens, PAGE),
    )
    shared = np.arange(prompts * prompt_pages).reshape(prompts, -1)
    own = shared.size + np.arange(prompts * replies * reply_pages).reshape(prompts * replies, -1)
    pages = (shared.size + own.size) * len(config.layers_with("self_attn"))
    keys, values = (
        jnp.zeros((pages, PAGE, config.key_heads, config.head_dim), dtype) for _ in "kv"
    )
    recurrent: list[jax.Array] = []
    if layers := config.layers_with("linear_attn"):
        sizes, leading = config.kinds[layers[0]].delta_net, (len(layers), prompts)
        assert sizes is not None
        recurrent = [
            jnp.zeros((*leading, sizes.taps - 1, sizes.channels), dtype),
            jnp.zeros((*leading, sizes.heads, sizes.key_size, sizes.value_size)),
        ]
    starts = prompt_pages * PAGE - np.array(lengths, np.int32)
    table = np.hstack([shared.repeat(replies, 0), own]).astype(np.int32)
    return Cache(keys, values, recurrent, *map(jnp.array, (table, starts, starts)))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=4)
def _advance(
    config: Config,
    weights: tuple[Params, Adapter],
    tokens: jax.Array,
    counts: jax.Array,
    cache: Cache,
) -> tuple[jax.Array, Cache]:
    """The logits after each sequence's last real token."""
    hidden, cache = model.hidden_states(config, *weights, tokens, cache, counts)
    last = hidden[jnp.arange(len(hidden)), jnp.maximum(counts - 1, 0)]
    return jnp.matmul(last, model.head(weights[0]), preferred_element_type=jnp.float32), cache


def prefill(
    config: Config,
    weights: tuple[Params, Adapter],
    prompts: Sequence[Sequence[int]],
    new_tokens: int,
    replies: int = 1,
) -> tuple[jax.Array, Cache]:
    """The first logits and the cache of each reply. Those to one prompt are neighbours."""
    if not prompts or not all(prompts):
        raise ValueError("every prompt needs a token")
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    cache = new_cache(config, lengths.tolist(), new_tokens, replies, model.dtype_of(weights[0]))
    table = cache.page_table
    cache = dataclasses.replace(cache, page_table=jnp.array(table[::replies]))
    piece = min(PROMPT_PIECE, PAGE * jk.cdiv(int(lengths.max()), PAGE))
    tokens = np.zeros((len(prompts), piece * jk.cdiv(int(lengths.max()), piece)), np.int32)
    tokens[np.arange(tokens.shape[1]) < lengths[:, None]] = np.concatenate(prompts)
    logits = jnp.zeros((), jnp.float32)
    for first in range(0, tokens.shape[1], piece):
        counts = (lengths - first).clip(0, piece)
        found, cache = _advance(config, weights, tokens[:, first : first + piece], counts, cache)
        logits = jnp.where(counts[:, None] > 0, found, logits)
    return logits.repeat(replies, 0), dataclasses.replace(
        cache,
        recurrent=[x.repeat(replies, 1) for x in cache.recurrent],
        page_table=table,
        lengths=cache.lengths.repeat(replies),
        starts=cache.starts.repeat(replies),
    )


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The model as the loop of `training.generation` takes it."""

    config: Config

    def __call__(
        self, weights: tuple[Params, Adapter], tokens: jax.Array, goes_on: jax.Array, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        return _advance(self.config, weights, tokens[:, None], goes_on.astype(jnp.int32), cache)
