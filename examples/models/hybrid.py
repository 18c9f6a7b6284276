"""A language model laid out as Qwen3-Next, for packed documents.

Three Gated DeltaNet layers alternate with one of gated attention, and experts follow each.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from training.text import DOCUMENT_START

import jaxkern as jk
from jaxkern.nnx import GatedDeltaNet, MoE, RMSNorm
from models.transformer import WindowedLM

_PERIOD = 4
_BALANCE_WEIGHT = 0.01
_INIT = nnx.initializers.normal(0.02)
_PACKED_ATTENTION = functools.partial(jk.dot_product_attention, is_causal=True)


def masked_attention(q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array) -> jax.Array:
    """The fastest that plain JAX has for packed documents."""
    mask = segment_ids[:, None, :, None] == segment_ids[:, None, None]
    suits_cudnn = q.dtype == jnp.bfloat16 and q.shape[1] % 2 == 0
    implementation: Any = "cudnn" if suits_cudnn else "xla"
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=True, implementation=implementation
    )


def _rotate(x: jax.Array) -> jax.Array:
    """Rotary positions in the first quarter of each head. Only distances matter to the scores."""
    pairs = x.shape[-1] // 8
    angles = jnp.arange(x.shape[1])[:, None, None] * np.float32(1e4 ** -(np.arange(pairs) / pairs))
    first, second, rest = jnp.split(x, [pairs, 2 * pairs], -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    rotated = [first * cos - second * sin, second * cos + first * sin, rest]
    return jnp.concatenate(rotated, -1).astype(x.dtype)


class GatedAttention(nnx.Module):
    """Two heads of queries share each of keys and values."""

    def __init__(
        self,
        width: int,
        head_size: int,
        attend: Callable[..., jax.Array],
        dtype: Any,
        rngs: nnx.Rngs,
    ) -> None:
        linear = functools.partial(
            nnx.Linear, width, use_bias=False, dtype=dtype, kernel_init=_INIT, rngs=rngs
        )
        self.head_size, self.attend = head_size, attend
        self.query, self.gate, self.out = (linear(width) for _ in range(3))
        self.key, self.value = linear(width // 2), linear(width // 2)
        self.query_norm, self.key_norm = (RMSNorm(head_size, rngs=rngs) for _ in range(2))

    def __call__(self, x: jax.Array, *, segment_ids: jax.Array) -> jax.Array:
        heads = *x.shape[:2], -1, self.head_size
        q, k, v = (project(x).reshape(heads) for project in (self.query, self.key, self.value))
        q, k = _rotate(self.query_norm(q)), _rotate(self.key_norm(k))
        attended = self.attend(q, k, v, segment_ids=segment_ids)
        return self.out(lax.collapse(attended, 2) * jax.nn.sigmoid(self.gate(x)))


class Block(nnx.Module):
    def __init__(self, mixer: Any, width: int, dtype: Any, rngs: nnx.Rngs) -> None:
        self.mixer, self.mixer_norm = mixer, RMSNorm(width, rngs=rngs)
        self.experts_scale = nnx.Param(jnp.ones(width))
        experts = min(max(width // 32, 4), 64)
        self.experts = MoE(
            width,
            experts=experts,
            top=max(experts // 8, 2),
            hidden_size=width // 2,
            shared_size=width // 2,
            gate_shared=True,
            dtype=dtype,
            kernel_init=_INIT,
            rngs=rngs,
        )

    def __call__(self, x: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        mixed = self.mixer(self.mixer_norm(x), segment_ids=segment_ids)
        normed, x = jk.add_rms_norm(mixed, x, self.experts_scale[...])
        y, imbalance = self.experts(normed, return_aux_loss=True)
        return x + y, imbalance / self.experts.top


class HybridLM(WindowedLM):
    def __init__(
        self,
        vocabulary: int,
        width: int,
        layers: int,
        length: int,
        dtype: Any,
        rngs: nnx.Rngs,
        attend: Callable[..., jax.Array] = _PACKED_ATTENTION,
    ) -> None:
        size = 128 if width % 256 == 0 else 32

        def mixer(index: int) -> nnx.Module:
            if (index + 1) % _PERIOD == 0:
                return GatedAttention(width, size, attend, dtype, rngs)
            return GatedDeltaNet(
                width,
                heads=2 * width // size,
                key_heads=width // size,
                key_size=size,
                value_size=size,
                dtype=dtype,
                kernel_init=_INIT,
                rngs=rngs,
            )

        self.length = length
        self.embed = nnx.Embed(vocabulary, width, dtype=dtype, embedding_init=_INIT, rngs=rngs)
        self.blocks = nnx.List(Block(mixer(i), width, dtype, rngs) for i in range(layers))
        self.norm = RMSNorm(width, rngs=rngs)

    def hidden(self, tokens: jax.Array) -> jax.Array:
        return self.hidden_and_penalty(tokens)[0]

    def hidden_and_penalty(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The penalty, added to the training loss, spreads the tokens over the experts."""
        segment_ids = jnp.cumsum(tokens == DOCUMENT_START, 1)
        x, imbalances = self.embed(tokens), []
        for block in self.blocks:
            x, imbalance = block(x, segment_ids)
            imbalances.append(imbalance)
        return self.norm(x), _BALANCE_WEIGHT * jnp.stack(imbalances).mean()
