"""A decoder-only transformer with float32 parameters and activations of any precision."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jaxkern as jk

_HEAD_SIZE = 64
_INIT = nnx.initializers.normal(0.02)


class LayerNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.scale, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        return jk.layer_norm(x, self.scale[...], self.bias[...])


class Block(nnx.Module):
    def __init__(self, width: int, dtype: Any, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(
                inputs, outputs, use_bias=False, dtype=dtype, kernel_init=_INIT, rngs=rngs
            )

        self.attention_norm, self.mlp_norm = LayerNorm(width), LayerNorm(width)
        self.query, self.key, self.value, self.out = (linear(width, width) for _ in range(4))
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.attention_norm(x)
        heads = (*x.shape[:-1], -1, min(_HEAD_SIZE, x.shape[-1]))
        q, k, v = (project(h).reshape(heads) for project in (self.query, self.key, self.value))
        on_cudnn = jax.default_backend() == "gpu" and x.dtype == jnp.bfloat16
        attended = jax.nn.dot_product_attention(
            jk.rms_norm(q),  # Normalised queries and keys allow a high learning rate.
            jk.rms_norm(k),
            v,
            is_causal=True,
            implementation="cudnn" if on_cudnn else "xla",
        )
        x += self.out(attended.reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(
        self, vocabulary: int, width: int, layers: int, length: int, dtype: Any, rngs: nnx.Rngs
    ) -> None:
        self.embed = nnx.Embed(vocabulary, width, dtype=dtype, embedding_init=_INIT, rngs=rngs)
        self.positions = nnx.Param(_INIT(rngs.params(), (length, width)))
        self.blocks = nnx.List(Block(width, dtype, rngs) for _ in range(layers))
        self.norm = LayerNorm(width)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Logits `[batch, time, vocabulary]` for the token after each of `[batch, time]`."""
        x = self.embed(tokens)
        x += self.positions[: tokens.shape[1]].astype(x.dtype)
        for block in self.blocks:
            x = block(x)
        return self.embed.attend(self.norm(x))
