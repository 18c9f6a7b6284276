"""Attention, the gated delta rule, MLPs and experts, on weights with a checkpoint's names."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxkern as jk
from models.llama.architecture import Config, DeltaNet, Experts, Layer

Caches = list[jax.Array]  # The arrays of `model.new_cache`, or none.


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
    slot: jax.Array  # The layer's index in the caches.


def norm(config: Config, x: jax.Array, weight: jax.Array) -> jax.Array:
    if config.norm_offset:
        weight = weight.astype(jnp.float32) + config.norm_offset
    return jk.rms_norm(x, weight, eps=config.eps)


def layer(
    parts: Parts, kind: Layer, context: Context, x: jax.Array, caches: Caches
) -> tuple[jax.Array, Caches]:
    h = parts.norm("input_layernorm", x)
    if kind.delta_net:
        h, caches = _delta_net(parts, kind.delta_net, context, h, caches)
    else:
        h, caches = _attention(parts, kind.window, context, h, caches)
    x += h
    h = parts.norm("post_attention_layernorm", x)
    return x + (_experts(parts, kind.experts, h) if kind.experts else _mlp(parts, "mlp", h)), caches


def _heads(x: jax.Array, count: int) -> jax.Array:
    return x.reshape(*x.shape[:2], count, -1)


def _rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    first, second, rest = jnp.split(x, [angles.shape[1], 2 * angles.shape[1]], -1)
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    rotated = [first * cos - second * sin, second * cos + first * sin, rest]
    return jnp.concatenate(rotated, -1).astype(x.dtype)


def _attention(
    parts: Parts, window: int | None, context: Context, x: jax.Array, caches: Caches
) -> tuple[jax.Array, Caches]:
    config, positions = parts.config, context.positions
    q, gate = jnp.split(
        _heads(parts.project("self_attn.q_proj", x), config.heads), [config.head_dim], -1
    )
    k, v = (_heads(parts.project(f"self_attn.{p}_proj", x), config.key_heads) for p in "kv")
    if config.normalizes_qk:
        q, k = parts.norm("self_attn.q_norm", q), parts.norm("self_attn.k_norm", k)
    angles = positions[:, None] * np.array(config.frequencies, np.float32)
    q, k = _rotate(q, angles), _rotate(k, angles)

    options: dict[str, Any] = {}
    if caches:
        place = context.slot, 0, 0, positions[0], 0, 0
        caches = [lax.dynamic_update_slice(caches[0], jnp.stack([k, v])[None], place), *caches[1:]]
        k, v = caches[0][context.slot]
        distances = positions[:, None] - jnp.arange(k.shape[1])
        options["mask"] = (distances >= 0) & (distances < (window or k.shape[1]))
    else:
        options["is_causal"] = True
        if window and window < len(positions):
            options["local_window_size"] = window - 1, 0
        if context.segment_ids is not None:
            options["segment_ids"] = context.segment_ids
    h = config.attention(q, k, v, **options)
    if config.gates_attention:
        h *= jax.nn.sigmoid(gate)
    return parts.project("self_attn.o_proj", lax.collapse(h, 2)), caches


def _delta_net(
    parts: Parts, sizes: DeltaNet, context: Context, x: jax.Array, caches: Caches
) -> tuple[jax.Array, Caches]:
    def projected(name: str, widths: list[int]) -> list[jax.Array]:
        """The checkpoint has the parts of each key head next to each other."""
        y = _heads(parts.project(f"linear_attn.{name}", x), sizes.key_heads)
        return [lax.collapse(part, 2) for part in lax.split(y, widths, 3)]

    group, weights = sizes.heads // sizes.key_heads, parts.weights
    *qkv, z = projected("in_proj_qkvz", [sizes.key_size] * 2 + [group * sizes.value_size] * 2)
    b, a = (y.astype(jnp.float32) for y in projected("in_proj_ba", [group, group]))
    inputs, state = (cache[context.slot] for cache in caches[1:]) if caches else (None, None)
    mixed, inputs = jk.causal_conv1d(
        jnp.concatenate(qkv, -1),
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
        -jnp.exp(weights["linear_attn.A_log"])
        * jax.nn.softplus(a + weights["linear_attn.dt_bias"]),
        jax.nn.sigmoid(b),
        normalize_qk=True,
        initial=state,
        segment_ids=context.segment_ids,
    )
    if caches:
        caches = [
            caches[0],
            caches[1].at[context.slot].set(inputs),
            caches[2].at[context.slot].set(state),
        ]
    scale = weights["linear_attn.norm.weight"]
    h = jk.gated_rms_norm(h, _heads(z, sizes.heads), scale, eps=parts.config.eps)
    return parts.project("linear_attn.out_proj", lax.collapse(h, 2)), caches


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
