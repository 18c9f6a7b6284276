"""Attention, the gated delta rule, MLPs and experts, on weights with a checkpoint's names."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxkern as jk
from models.llama.architecture import Config, DeltaNet, Experts, Layer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """What decoding remembers. The terms are those of `jk.cached_attention`.

    Attributes:
      keys, values: the pages of all attention layers, one layer's after another's.
      recurrent: for DeltaNets, the convolutions' last inputs and the states, stacked by layer.
    """

    keys: jax.Array
    values: jax.Array
    recurrent: list[jax.Array]
    page_table: jax.Array
    lengths: jax.Array
    starts: jax.Array


@dataclasses.dataclass(frozen=True)
class Parts:
    """One layer's weights, and its adapter's factors and scale."""

    config: Config
    weights: dict[str, jax.Array]
    factors: dict[str, tuple[jax.Array, jax.Array]]
    scale: float

    def project(self, name: str, x: jax.Array) -> jax.Array:
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        y = jk.linear(x, weight, bias, transposed=not isinstance(weight, jk.Quantized))
        if name not in self.factors:
            return y
        a, b = (factor.astype(x.dtype) for factor in self.factors[name])
        return y + self.scale * (x @ a.T) @ b.T

    def norm(self, name: str, x: jax.Array) -> jax.Array:
        return norm(self.config, x, self.weights[f"{name}.weight"])


@dataclasses.dataclass(frozen=True)
class Context:
    positions: jax.Array
    segment_ids: jax.Array | None
    counts: jax.Array | None  # With a cache, how many of each sequence's tokens are real.
    slot: jax.Array  # The layer's index among those of its kind.


def _norm_weight(config: Config, stored: jax.Array) -> jax.Array:
    return stored.astype(jnp.float32) + config.norm_offset if config.norm_offset else stored


def norm(config: Config, x: jax.Array, weight: jax.Array) -> jax.Array:
    return jk.rms_norm(x, _norm_weight(config, weight), eps=config.eps)


def layer(
    parts: Parts, kind: Layer, context: Context, x: jax.Array, cache: Cache | None
) -> tuple[jax.Array, Cache | None]:
    h = parts.norm("input_layernorm", x)
    if kind.delta_net:
        h, cache = _delta_net(parts, kind.delta_net, context, h, cache)
    else:
        h, cache = _attention(parts, kind.window, context, h, cache)
    x += h
    h = parts.norm("post_attention_layernorm", x)
    return x + (_experts(parts, kind.experts, h) if kind.experts else _mlp(parts, "mlp", h)), cache


def _heads(x: jax.Array, count: int) -> jax.Array:
    return x.reshape(*x.shape[:2], count, -1)


def _rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    first, second, rest = jnp.split(x, [angles.shape[1], 2 * angles.shape[1]], -1)
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    rotated = [first * cos - second * sin, second * cos + first * sin, rest]
    return jnp.concatenate(rotated, -1).astype(x.dtype)


def _attention(
    parts: Parts, window: int | None, context: Context, x: jax.Array, cache: Cache | None
) -> tuple[jax.Array, Cache | None]:
    config, positions = parts.config, context.positions
    q, gate = jnp.split(
        _heads(parts.project("self_attn.q_proj", x), config.heads), [config.head_dim], -1
    )
    k, v = (_heads(parts.project(f"self_attn.{p}_proj", x), config.key_heads) for p in "kv")
    angles = positions[..., None] * np.array(config.frequencies, np.float32)
    norms = {
        f"{name}_norm": _norm_weight(config, parts.weights[f"self_attn.{name[0]}_norm.weight"])
        for name in ("query", "key")
        if config.normalizes_qk
    }
    options: dict[str, Any] = {}
    if window and (cache or window < len(positions)):
        options["local_window_size"] = window - 1, 0
    if cache:
        pages = len(cache.keys) // len(config.layers_with("self_attn"))
        options |= {"page_table": cache.page_table + context.slot * pages, "starts": cache.starts}
        options |= {"counts": context.counts, "rope": (jnp.cos(angles), jnp.sin(angles)), **norms}
        stored = cache.keys, cache.values
        h, (keys, values) = jk.cached_attention(
            q, k, v, stored, cache.lengths, eps=config.eps, **options
        )
        assert values is not None
        cache = dataclasses.replace(cache, keys=keys, values=values)
    else:
        if norms:
            q, k = (
                jk.rms_norm(x, w, eps=config.eps)
                for x, w in zip((q, k), norms.values(), strict=True)
            )
        if context.segment_ids is not None:
            options["segment_ids"] = context.segment_ids
        h = config.attention(_rotate(q, angles), _rotate(k, angles), v, is_causal=True, **options)
    if config.gates_attention:
        h *= jax.nn.sigmoid(gate)
    return parts.project("self_attn.o_proj", lax.collapse(h, 2)), cache


def _delta_net(
    parts: Parts, sizes: DeltaNet, context: Context, x: jax.Array, cache: Cache | None
) -> tuple[jax.Array, Cache | None]:
    def projected(name: str, widths: list[int]) -> list[jax.Array]:
        """The checkpoint has the parts of each key head next to each other."""
        y = _heads(parts.project(f"linear_attn.{name}", x), sizes.key_heads)
        return [lax.collapse(part, 2) for part in lax.split(y, widths, 3)]

    group, weights = sizes.heads // sizes.key_heads, parts.weights
    *qkv, z = projected("in_proj_qkvz", [sizes.key_size] * 2 + [group * sizes.value_size] * 2)
    b, a = (y.astype(jnp.float32) for y in projected("in_proj_ba", [group, group]))
    inputs, state = (x[context.slot] for x in cache.recurrent) if cache else (None, None)
    decay = -jnp.exp(weights["linear_attn.A_log"]) * jax.nn.softplus(
        a + weights["linear_attn.dt_bias"]
    )
    joined, beta = jnp.concatenate(qkv, -1), jax.nn.sigmoid(b)
    if context.counts is not None:  # Padding neither decays the state nor writes to it.
        is_real = (jnp.arange(x.shape[1]) < context.counts[:, None])[..., None]
        decay, beta = jnp.where(is_real, decay, 0), jnp.where(is_real, beta, 0)
    mixed, _ = jk.causal_conv1d(
        joined,
        weights["linear_attn.conv1d.weight"][:, 0].T,
        activation="silu",
        initial=inputs,
        segment_ids=context.segment_ids,
    )
    q, k, v = lax.split(mixed, [y.shape[2] for y in qkv], 2)
    h, state = jk.gated_delta_rule(
        _heads(q, sizes.key_heads),
        _heads(k, sizes.key_heads),
        _heads(v, sizes.heads),
        decay,
        beta,
        normalize_qk=True,
        initial=state,
        segment_ids=context.segment_ids,
    )
    if cache and inputs is not None and context.counts is not None:
        last = context.counts[:, None, None] + jnp.arange(sizes.taps - 1)[:, None]
        inputs = jnp.take_along_axis(jnp.concatenate([inputs, joined], 1), last, 1)
        pairs = zip(cache.recurrent, (inputs, state), strict=True)
        cache = dataclasses.replace(cache, recurrent=[x.at[context.slot].set(y) for x, y in pairs])
    scale = weights["linear_attn.norm.weight"]
    h = jk.gated_rms_norm(h, _heads(z, sizes.heads), scale, eps=parts.config.eps)
    return parts.project("linear_attn.out_proj", lax.collapse(h, 2)), cache


def _mlp(parts: Parts, module: str, x: jax.Array) -> jax.Array:
    gate, up = (parts.project(f"{module}.{name}_proj", x) for name in ("gate", "up"))
    return parts.project(f"{module}.down_proj", jax.nn.silu(gate) * up)


def _experts(parts: Parts, sizes: Experts, x: jax.Array) -> jax.Array:
    scores = parts.project("mlp.gate", x).astype(jnp.float32)
    gates, ids = jk.top_k(jax.nn.softmax(scores), sizes.top)
    if sizes.normalizes_gates:
        gates /= gates.sum(-1, keepdims=True)
    w_in, w_out = (parts.weights[f"mlp.experts.{name}_proj"] for name in ("gate_up", "down"))
    y = jk.moe(x, w_in, w_out, ids, gates)
    if sizes.shared_width:
        gate = jax.nn.sigmoid(parts.project("mlp.shared_expert_gate", x))
        y += gate * _mlp(parts, "mlp.shared_expert", x)
    return y
