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
    segment_ids: jax.Array | None = None,
    recompute: bool = False,
) -> jax.Array:
    """The states that the head reads, for `tokens [batch, steps]`. `segment_ids` may pack examples.

    With `recompute`, the gradient runs the layers again, and keeps only their inputs.
    """
    context, size = layers.Context(jnp.arange(tokens.shape[1]), segment_ids), config.period

    def of_layer(stacks: dict[str, Any], i: int) -> dict[str, Any]:
        """What layer `i` of a period has, from the stacks of that period."""
        return {
            name: jax.tree.map(operator.itemgetter(having.index(i)), stack)
            for name, stack in stacks.items()
            if i in (having := config.layers_with(name))
        }

    def period(x: jax.Array, inputs: Any) -> tuple[jax.Array, None]:
        for i, kind in enumerate(config.kinds[:size]):
            weights, factors = (of_layer(stacks, i) for stacks in inputs)
            x, _ = layers.layer(
                layers.Parts(config, weights, factors, adapter.scale), kind, context, x
            )
        return x, None

    # Like periods run in a scan, so compile time does not grow with depth.
    stacks = jax.tree.map(
        lambda x: x.reshape(config.layers // size, -1, *x.shape[1:]),
        (params["layers"], adapter.factors),
    )
    embedded = params["model.embed_tokens.weight"][tokens]
    x, _ = lax.scan(jax.checkpoint(period) if recompute else period, embedded, stacks)
    return layers.norm(config, x, params["model.norm.weight"])
