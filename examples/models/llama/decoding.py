"""Runs prompts through the model into a paged cache, and then one token at a time.

A step is only microseconds of work for each layer. So the layers are unrolled, and each has arrays
of its own: a scan over stacked weights would launch more, and slice them at every step.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from models.llama import layers, model
from models.llama.architecture import Layer
from models.llama.model import Adapter, Config, Params

PAGE = 16
PROMPT_PIECE = 512  # A longer prompt goes in pieces, so that its activations stay small.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """`outer` has the parameters that are in no layer. The lists have an entry for each layer."""

    outer: Params
    layers: list[Params]
    factors: list[Params]
    scale: float = dataclasses.field(metadata={"static": True})


@contextlib.contextmanager
def unstacked(config: Config, params: Params, adapter: Adapter) -> Iterator[Weights]:
    """It moves the arrays out of `params` and back, so the card never holds the model twice."""
    stacks = params["layers"]
    names, outer = list(stacks), {name: x for name, x in params.items() if name != "layers"}
    own = _by_layer(config, stacks)
    try:
        yield Weights(outer, own, _by_layer(config, dict(adapter.factors)), adapter.scale)
    finally:
        for name in names:
            having = [layer.pop(name) for layer in own if name in layer]
            stacks[name] = jax.tree.map(lambda *x: jnp.stack(x), *having)


def _by_layer(config: Config, stacks: Params) -> list[Params]:
    """It empties `stacks`."""
    found: list[Params] = [{} for _ in range(config.layers)]
    while stacks:
        name, stack = stacks.popitem()
        leaves, tree = jax.tree.flatten(stack)
        for i, *own in zip(config.layers_with(name), *map(jnp.unstack, leaves), strict=True):
            found[i][name] = jax.tree.unflatten(tree, own)
    return found


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """Each layer's memory. The other terms are those of `jk.cached_attention`."""

    memories: list[Any]
    page_table: jax.Array
    lengths: jax.Array
    starts: jax.Array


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

    def memory(kind: Layer) -> layers.Memory:
        if sizes := kind.delta_net:
            inputs = jnp.zeros((prompts, sizes.taps - 1, sizes.channels), dtype)
            return inputs, jnp.zeros((prompts, sizes.heads, sizes.key_size, sizes.value_size))
        shape = shared.size + own.size, PAGE, config.key_heads, config.head_dim
        return jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)

    starts = prompt_pages * PAGE - np.array(lengths, np.int32)
    table = np.hstack([shared.repeat(replies, 0), own]).astype(np.int32)
    return Cache(list(map(memory, config.kinds)), *map(jnp.array, (table, starts, starts)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _layer(config: Config, kind: Layer, scale: float, own: Any, context: Any, *state: Any) -> Any:
    """Like layers are traced once."""
    positions, cached = context
    return layers.layer(
        layers.Parts(config, own[0], own[1], scale),
        kind,
        layers.Context(positions, None, cached),
        *state,
    )


@functools.partial(jax.jit, static_argnums=0, donate_argnums=4)
def _advance(
    config: Config, weights: Weights, tokens: jax.Array, counts: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    """The logits after each sequence's last real token. It has `counts` of them."""
    positions = (cache.lengths - cache.starts)[:, None] + jnp.arange(tokens.shape[1])
    cached = {"page_table": cache.page_table, "lengths": cache.lengths, "starts": cache.starts}
    x, memories = weights.outer["model.embed_tokens.weight"][tokens], list(cache.memories)
    for i, kind in enumerate(config.kinds):
        own, context = (
            (weights.layers[i], weights.factors[i]),
            (positions, cached | {"counts": counts}),
        )
        x, memories[i] = _layer(config, kind, weights.scale, own, context, x, memories[i])
    last = x[jnp.arange(len(x)), jnp.maximum(counts - 1, 0)] if x.shape[1] > 1 else x[:, 0]
    last = layers.norm(config, last, weights.outer["model.norm.weight"])
    logits = jnp.matmul(last, model.head(weights.outer), preferred_element_type=jnp.float32)
    return logits, dataclasses.replace(cache, memories=memories, lengths=cache.lengths + counts)


def prefill(
    config: Config,
    weights: Weights,
    prompts: Sequence[Sequence[int]],
    new_tokens: int,
    replies: int = 1,
) -> tuple[jax.Array, Cache]:
    """The first logits and the cache of each reply. Those to one prompt are neighbours."""
    if not prompts or not all(prompts):
        raise ValueError("every prompt needs a token")
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    cache = new_cache(config, lengths.tolist(), new_tokens, replies, model.dtype_of(weights.outer))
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
    memories = [
        tuple(x.repeat(replies, 0) for x in memory) if kind.delta_net else memory
        for kind, memory in zip(config.kinds, cache.memories, strict=True)
    ]
    logits, *others = (x.repeat(replies, 0) for x in (logits, cache.lengths, cache.starts))
    return logits, Cache(memories, table, *others)


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The model as the loop of `training.generation` takes it."""

    config: Config

    def __call__(
        self, weights: Weights, tokens: jax.Array, goes_on: jax.Array, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        return _advance(self.config, weights, tokens[:, None], goes_on.astype(jnp.int32), cache)


def bytes_of_a_step(
    config: Config, weights: Weights, sequences: int, cached_tokens: float
) -> float:
    """What a step must read: the weights that it uses, and the keys and values."""
    head = jax.eval_shape(model.head, weights.outer)
    slot = 2 * config.key_heads * config.head_dim * head.dtype.itemsize
    total = head.size * head.dtype.itemsize + cached_tokens * slot * len(
        config.layers_with("self_attn")
    )
    for kind, own in zip(config.kinds, weights.layers, strict=True):
        unused = (1 - kind.experts.top / kind.experts.count) ** sequences if kind.experts else 0
        total += sum(w.nbytes * (1 - unused * (".experts." in name)) for name, w in own.items())
    return total
