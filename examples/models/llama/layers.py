"""Attention, the gated delta rule, MLPs and experts, on weights with a checkpoint's names."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxkern as jk
from models.llama.architecture import Config, DeltaNet, Experts, Layer

# What a layer remembers while decoding: attention's pages of keys and of values, or a DeltaNet's
# last inputs and its state.
Memory = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Parts:
    """One layer's weights, and its adapter's factors and scale."""

    config: Config
    weights: dict[str, jax.Array]
    factors: dict[str, tuple[jax.Array, jax.Array]]
    scale: float

    def project(
        self, x: jax.Array, *names: str, norm: str = "", is_gated: bool = False, onto: Any = None
    ) -> jax.Array:
        """Side by side, after the norm of that name. SwiGLU and a residual may follow."""
        weights = tuple(self.weights[f"{name}.weight"] for name in names)
        biases = tuple(b for name in names if (b := self.weights.get(f"{name}.bias")) is not None)
        are_dense = {not isinstance(weight, jk.Quantized) for weight in weights}
        if (
            len(are_dense) == 1
            and len(biases) in (0, len(names))
            and not self.factors.keys() & names
        ):
            return jk.linear(
                x,
                weights,
                biases or None,
                norm=_norm_weight(self.config, self.weights[f"{norm}.weight"]) if norm else None,
                eps=self.config.eps,
                activation="swiglu" if is_gated else None,
                residual=onto,
                transposed=are_dense.pop(),
            )
        x = self.norm(norm, x) if norm else x
        products = [self._adapted(name, x) for name in names]
        y = jax.nn.silu(products[0]) * products[1] if is_gated else jnp.concatenate(products, -1)
        return y if onto is None else onto + y

    def _adapted(self, name: str, x: jax.Array) -> jax.Array:
        y = dataclasses.replace(self, factors={}).project(x, name)
        if name not in self.factors:
            return y
        a, b = (factor.astype(x.dtype) for factor in self.factors[name])
        return y + self.scale * (x @ a.T) @ b.T

    def norm(self, name: str, x: jax.Array) -> jax.Array:
        return norm(self.config, x, self.weights[f"{name}.weight"])


@dataclasses.dataclass(frozen=True)
class Context:
    """While decoding, `cached` has the options of `jk.cached_attention` that all layers share."""

    positions: jax.Array
    segment_ids: jax.Array | None = None
    cached: dict[str, jax.Array] | None = None


def _norm_weight(config: Config, stored: jax.Array) -> jax.Array:
    return stored.astype(jnp.float32) + config.norm_offset if config.norm_offset else stored


def norm(config: Config, x: jax.Array, weight: jax.Array) -> jax.Array:
    return jk.rms_norm(x, _norm_weight(config, weight), eps=config.eps)


def layer(
    parts: Parts, kind: Layer, context: Context, x: jax.Array, memory: Memory | None = None
) -> tuple[jax.Array, Memory | None]:
    if kind.delta_net:
        x, memory = _delta_net(parts, kind.delta_net, context, x, memory)
    else:
        x, memory = _attention(parts, kind.window, context, x, memory)
    if kind.experts:
        return x + _experts(parts, kind.experts, parts.norm("post_attention_layernorm", x)), memory
    return _mlp(parts, "mlp", x, "post_attention_layernorm", x), memory


def _heads(x: jax.Array, count: int) -> jax.Array:
    return x.reshape(*x.shape[:2], count, -1)


def _rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    first, second, rest = jnp.split(x, [angles.shape[1], 2 * angles.shape[1]], -1)
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    rotated = [first * cos - second * sin, second * cos + first * sin, rest]
    return jnp.concatenate(rotated, -1).astype(x.dtype)


def _attention(
    parts: Parts, window: int | None, context: Context, x: jax.Array, memory: Memory | None
) -> tuple[jax.Array, Memory | None]:
    config, positions = parts.config, context.positions
    qkv = parts.project(x, *(f"self_attn.{p}_proj" for p in "qkv"), norm="input_layernorm")
    width = config.key_heads * config.head_dim
    q, k, v = lax.split(qkv, [qkv.shape[2] - 2 * width, width, width], 2)
    q, gate = jnp.split(_heads(q, config.heads), [config.head_dim], -1)
    k, v = _heads(k, config.key_heads), _heads(v, config.key_heads)
    angles = positions[..., None] * np.array(config.frequencies, np.float32)
    norms = {
        f"{name}_norm": _norm_weight(config, parts.weights[f"self_attn.{name[0]}_norm.weight"])
        for name in ("query", "key")
        if config.normalizes_qk
    }
    options: dict[str, Any] = {}
    if window and (memory or window < len(positions)):
        options["local_window_size"] = window - 1, 0
    if memory and context.cached:
        options |= {"rope": (jnp.cos(angles), jnp.sin(angles)), **norms, **context.cached}
        h, (keys, values) = jk.cached_attention(q, k, v, memory, eps=config.eps, **options)
        assert values is not None
        memory = keys, values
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
    return parts.project(lax.collapse(h, 2), "self_attn.o_proj", onto=x), memory


def _delta_net(
    parts: Parts, sizes: DeltaNet, context: Context, x: jax.Array, memory: Memory | None
) -> tuple[jax.Array, Memory | None]:
    normalized = parts.norm("input_layernorm", x)
    counts = context.cached["counts"] if context.cached else None

    def projected(name: str, widths: list[int]) -> list[jax.Array]:
        """The checkpoint has the parts of each key head next to each other."""
        y = _heads(parts.project(normalized, f"linear_attn.{name}"), sizes.key_heads)
        return [lax.collapse(part, 2) for part in lax.split(y, widths, 3)]

    group, weights = sizes.heads // sizes.key_heads, parts.weights
    *qkv, z = projected("in_proj_qkvz", [sizes.key_size] * 2 + [group * sizes.value_size] * 2)
    b, a = (y.astype(jnp.float32) for y in projected("in_proj_ba", [group, group]))
    inputs, state = memory or (None, None)
    decay = -jnp.exp(weights["linear_attn.A_log"]) * jax.nn.softplus(
        a + weights["linear_attn.dt_bias"]
    )
    joined, beta = jnp.concatenate(qkv, -1), jax.nn.sigmoid(b)
    if counts is not None:  # Padding neither decays the state nor writes to it.
        is_real = (jnp.arange(x.shape[1]) < counts[:, None])[..., None]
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
    if inputs is not None and counts is not None:
        last = counts[:, None, None] + jnp.arange(sizes.taps - 1)[:, None]
        memory = jnp.take_along_axis(jnp.concatenate([inputs, joined], 1), last, 1), state
    scale = weights["linear_attn.norm.weight"]
    h = jk.gated_rms_norm(h, _heads(z, sizes.heads), scale, eps=parts.config.eps)
    return parts.project(lax.collapse(h, 2), "linear_attn.out_proj", onto=x), memory


def _mlp(parts: Parts, module: str, x: jax.Array, norm: str = "", onto: Any = None) -> jax.Array:
    h = parts.project(x, f"{module}.gate_proj", f"{module}.up_proj", norm=norm, is_gated=True)
    return parts.project(h, f"{module}.down_proj", onto=onto)


def _experts(parts: Parts, sizes: Experts, x: jax.Array) -> jax.Array:
    scores = parts.project(x, "mlp.gate")
    if sizes.normalizes_gates:
        best, ids = jk.top_k(scores, sizes.top)
        gates = jax.nn.softmax(best.astype(jnp.float32))
    else:
        gates, ids = jk.top_k(jax.nn.softmax(scores.astype(jnp.float32)), sizes.top)
    w_in, w_out = (parts.weights[f"mlp.experts.{name}_proj"] for name in ("gate_up", "down"))
    y = jk.moe(x, w_in, w_out, ids, gates)
    if sizes.shared_width:
        gate = jax.nn.sigmoid(parts.project(x, "mlp.shared_expert_gate"))
        y += gate * _mlp(parts, "mlp.shared_expert", x)
    return y
