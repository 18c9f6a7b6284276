"""Llama and its descendants with low-rank adapters, as functions of arrays.

Parameters keep a checkpoint's names and its `[out, in]` layout, but experts and quantised weights
are `[in, out]`. Each is stacked over the layers that have it.
"""

import dataclasses
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxkern as jk
from models.llama import layers
from models.llama.architecture import LAYER_NORMS as LAYER_NORMS
from models.llama.architecture import Config as Config

Params = dict[str, Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapter:
    """Adds `scale * B @ A` to each projection that `factors` has an `(A, B)` for."""

    factors: dict[str, tuple[jax.Array, jax.Array]]
    scale: float = dataclasses.field(metadata={"static": True})


def new_adapter(config: Config, rank: int, key: jax.Array) -> Adapter:
    """An adapter that starts as the identity, since B is zero."""
    factors = {}
    for i, (name, (outputs, inputs)) in enumerate(config.projections.items()):
        count = len(config.layers_with(name))
        a = jax.random.normal(jax.random.fold_in(key, i), (count, rank, inputs))
        factors[name] = a / math.sqrt(3 * inputs), jnp.zeros((count, outputs, rank))
    return Adapter(factors, 2.0)


def head(params: Params) -> jax.Array:
    """`[width, vocabulary]`"""
    return params["lm_head.weight" if "lm_head.weight" in params else "model.embed_tokens.weight"].T


def new_cache(config: Config, batch: int, positions: int, dtype: Any) -> Any:
    """Keys and values, `[layers, 2, batch, positions, key_heads, head_dim]`.

    If some layers are DeltaNets, it is those, the convolutions' last inputs, and the states.
    """
    count = len(config.layers_with("self_attn"))
    cache = jnp.zeros((count, 2, batch, positions, config.key_heads, config.head_dim), dtype)
    if not (recurrent := config.layers_with("linear_attn")):
        return cache
    sizes, leading = config.kinds[recurrent[0]].delta_net, (len(recurrent), batch)
    assert sizes is not None
    return (
        cache,
        jnp.zeros((*leading, sizes.taps - 1, sizes.channels), dtype),
        jnp.zeros((*leading, sizes.heads, sizes.key_size, sizes.value_size)),
    )


def hidden_states(
    config: Config,
    params: Params,
    adapter: Adapter,
    tokens: jax.Array,
    cache: Any = None,
    start: Any = 0,
    segment_ids: jax.Array | None = None,
    recompute: bool = False,
) -> tuple[jax.Array, Any]:
    """The states that the head reads, for `tokens [batch, steps]` at the positions from `start`.

    `cache`, from `new_cache`, has what came before. Without one, `segment_ids` may pack examples.
    With `recompute`, the gradient runs the layers again, and keeps only their inputs.
    """
    if cache is not None and segment_ids is not None:
        raise ValueError("packed examples cannot use a cache")
    positions, size = start + jnp.arange(tokens.shape[1]), config.period
    periods = config.layers // size

    def of_layer(stacks: dict[str, Any], i: int) -> dict[str, Any]:
        """What layer `i` of a period has, from the stacks of that period."""
        return {
            name: jax.tree.map(operator.itemgetter(having.index(i)), stack)
            for name, stack in stacks.items()
            if i in (having := config.layers_with(name))
        }

    def period(carry: Any, inputs: Any) -> tuple[Any, None]:
        (x, caches), (index, weights, factors) = carry, inputs
        for i, kind in enumerate(config.kinds[:size]):
            parts = layers.Parts(config, of_layer(weights, i), of_layer(factors, i), adapter.scale)
            alike = config.layers_with("linear_attn" if kind.delta_net else "self_attn")
            slot = index * (len(alike) // periods) + alike.index(i)
            context = layers.Context(positions, segment_ids, slot)
            x, caches = layers.layer(parts, kind, context, x, caches)
        return (x, caches), None

    # Like periods run in a scan, so compile time does not grow with depth.
    stacks = jax.tree.map(
        lambda x: x.reshape(periods, -1, *x.shape[1:]), (params["layers"], adapter.factors)
    )
    caches, structure = jax.tree.flatten(cache)
    embedded = params["model.embed_tokens.weight"][tokens]
    (x, caches), _ = lax.scan(
        jax.checkpoint(period) if recompute else period,
        (embedded, caches),
        (jnp.arange(periods), *stacks),
    )
    return layers.norm(config, x, params["model.norm.weight"]), jax.tree.unflatten(
        structure, caches
    )


def generate(
    config: Config,
    params: Params,
    adapter: Adapter,
    prompt: list[int],
    key: jax.Array,
    *,
    max_new_tokens: int,
    stop_tokens: set[int],
    **sampling: Any,
) -> list[int]:
    cache = new_cache(config, 1, len(prompt) + max_new_tokens, head(params).dtype)
    tokens = np.array([prompt], np.int32)
    reply: list[int] = []
    for i in range(max_new_tokens):
        start = len(prompt) + i - tokens.shape[1]
        logits, cache = _next_logits(config, params, adapter, tokens, cache, start)
        token = int(jk.sample(jax.random.fold_in(key, i), logits, **sampling))
        if token in stop_tokens:
            break
        reply.append(token)
        tokens = np.array([[token]], np.int32)
    return reply


def _logits_after(config: Config, params: Params, *rest: Any) -> tuple[jax.Array, Any]:
    hidden, cache = hidden_states(config, params, *rest)
    return hidden[0, -1] @ head(params), cache


_next_logits = jax.jit(_logits_after, static_argnums=0, donate_argnums=4)
