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
from jax import lax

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


def dtype_of(params: Params) -> Any:
    return params["model.embed_tokens.weight"].dtype


def hidden_states(
    config: Config,
    params: Params,
    adapter: Adapter,
    tokens: jax.Array,
    cache: Any = None,
    counts: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
    recompute: bool = False,
) -> tuple[jax.Array, Any]:
    """The states that the head reads, for `tokens [batch, steps]`, and the new cache.

    A `layers.Cache` has what came before, and `counts` then says how many of each sequence's tokens
    are real. Without one, `segment_ids` may pack examples.
    With `recompute`, the gradient runs the layers again, and keeps only their inputs.
    """
    if cache is not None and segment_ids is not None:
        raise ValueError("packed examples cannot use a cache")
    positions, size = jnp.arange(tokens.shape[1]), config.period
    if cache:
        positions += (cache.lengths - cache.starts)[:, None]
    periods = config.layers // size

    def of_layer(stacks: dict[str, Any], i: int) -> dict[str, Any]:
        """What layer `i` of a period has, from the stacks of that period."""
        return {
            name: jax.tree.map(operator.itemgetter(having.index(i)), stack)
            for name, stack in stacks.items()
            if i in (having := config.layers_with(name))
        }

    def period(carry: Any, inputs: Any) -> tuple[Any, None]:
        (x, cache), (index, weights, factors) = carry, inputs
        for i, kind in enumerate(config.kinds[:size]):
            parts = layers.Parts(config, of_layer(weights, i), of_layer(factors, i), adapter.scale)
            alike = config.layers_with("linear_attn" if kind.delta_net else "self_attn")
            slot = index * (len(alike) // periods) + alike.index(i)
            context = layers.Context(positions, segment_ids, counts, slot)
            x, cache = layers.layer(parts, kind, context, x, cache)
        return (x, cache), None

    # Like periods run in a scan, so compile time does not grow with depth.
    stacks = jax.tree.map(
        lambda x: x.reshape(periods, -1, *x.shape[1:]), (params["layers"], adapter.factors)
    )
    embedded = params["model.embed_tokens.weight"][tokens]
    (x, cache), _ = lax.scan(
        jax.checkpoint(period) if recompute else period,
        (embedded, cache),
        (jnp.arange(periods), *stacks),
    )
    if cache:
        cache = dataclasses.replace(cache, lengths=cache.lengths + counts)
    return layers.norm(config, x, params["model.norm.weight"]), cache
