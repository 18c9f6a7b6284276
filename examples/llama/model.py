"""The Llama architecture with low-rank adapters, as functions of arrays.

Parameters keep a checkpoint's names and its `[out, in]` layout. Those of the layers are stacked.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxkern as jk

Params = dict[str, Any]
LAYER_NORMS = ("input_layernorm", "post_attention_layernorm")


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    key_heads: int
    head_dim: int
    eps: float
    frequencies: tuple[float, ...]  # Of the rotary embedding, in radians per position.
    attention: Callable[..., jax.Array] = jk.dot_product_attention

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        queries, keys = self.heads * self.head_dim, self.key_heads * self.head_dim
        return {
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "mlp.gate_proj": (self.mlp_width, self.width),
            "mlp.up_proj": (self.mlp_width, self.width),
            "mlp.down_proj": (self.width, self.mlp_width),
        }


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
        a = jax.random.normal(jax.random.fold_in(key, i), (config.layers, rank, inputs))
        factors[name] = a / math.sqrt(3 * inputs), jnp.zeros((config.layers, outputs, rank))
    return Adapter(factors, 2.0)


def head(params: Params) -> jax.Array:
    """`[width, vocabulary]`"""
    return params["lm_head.weight" if "lm_head.weight" in params else "model.embed_tokens.weight"].T


def _rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, -1).astype(x.dtype)


def hidden_states(
    config: Config,
    params: Params,
    adapter: Adapter,
    tokens: jax.Array,
    cache: jax.Array | None = None,
    start: Any = 0,
) -> tuple[jax.Array, jax.Array | None]:
    """The states that the head reads, for `tokens [batch, steps]` at the positions from `start`.

    `cache [layers, 2, batch, positions, key_heads, head_dim]` has the earlier keys and values.
    """
    positions = start + jnp.arange(tokens.shape[1])
    angles = positions[:, None] * np.array(config.frequencies, np.float32)

    def layer(carry: Any, layer_inputs: Any) -> tuple[Any, None]:
        (x, cache), (index, weights, factors) = carry, layer_inputs

        def project(name: str, x: jax.Array) -> jax.Array:
            y = x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)
            if name not in factors:
                return y
            a, b = (factor.astype(x.dtype) for factor in factors[name])
            return y + adapter.scale * (x @ a.T) @ b.T

        h = jk.rms_norm(x, weights["input_layernorm.weight"], eps=config.eps)
        q, k, v = (
            project(f"self_attn.{part}_proj", h).reshape(*tokens.shape, -1, config.head_dim)
            for part in "qkv"
        )
        q, k = _rotate(q, angles), _rotate(k, angles)
        if cache is None:
            h = config.attention(q, k, v, is_causal=True)
        else:
            cache = lax.dynamic_update_slice(
                cache, jnp.stack([k, v])[None], (index, 0, 0, start, 0, 0)
            )
            is_visible = jnp.arange(cache.shape[3]) <= positions[:, None]
            h = config.attention(q, cache[index, 0], cache[index, 1], mask=is_visible)
        x += project("self_attn.o_proj", h.reshape(*tokens.shape, -1))

        h = jk.rms_norm(x, weights["post_attention_layernorm.weight"], eps=config.eps)
        h = jax.nn.silu(project("mlp.gate_proj", h)) * project("mlp.up_proj", h)
        return (x + project("mlp.down_proj", h), cache), None

    stacks = jnp.arange(config.layers), params["layers"], adapter.factors
    (x, cache), _ = lax.scan(layer, (params["model.embed_tokens.weight"][tokens], cache), stacks)
    return jk.rms_norm(x, params["model.norm.weight"], eps=config.eps), cache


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
    shape = config.layers, 2, 1, len(prompt) + max_new_tokens, config.key_heads, config.head_dim
    cache, tokens = jnp.zeros(shape, head(params).dtype), np.array([prompt], np.int32)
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
