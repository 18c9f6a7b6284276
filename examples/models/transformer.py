"""A decoder-only transformer with float32 parameters and activations of any precision."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jaxkern as jk
from jaxkern.nnx import LayerNorm

_HEAD_SIZE = 64
_CAUSAL = functools.partial(jk.dot_product_attention, is_causal=True)
_INIT = nnx.initializers.normal(0.02)


class Block(nnx.Module):
    def __init__(self, width: int, dtype: Any, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(
                inputs, outputs, use_bias=False, dtype=dtype, kernel_init=_INIT, rngs=rngs
            )

        self.attention_norm, self.mlp_norm = (
            LayerNorm(width, rngs=rngs),
            LayerNorm(width, rngs=rngs),
        )
        self.query, self.key, self.value, self.out = (linear(width, width) for _ in range(4))
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)

    def __call__(self, x: jax.Array, attend: Callable[..., jax.Array] = _CAUSAL) -> jax.Array:
        h = self.attention_norm(x)
        heads = (*x.shape[:-1], -1, min(_HEAD_SIZE, x.shape[-1]))
        q, k, v = (project(h).reshape(heads) for project in (self.query, self.key, self.value))
        # Normalised queries and keys allow a high learning rate.
        attended = attend(jk.rms_norm(q), jk.rms_norm(k), v)
        x += self.out(attended.reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class WindowedLM(nnx.Module):
    """A model that decodes by running again on its latest `length` tokens."""

    embed: nnx.Embed
    length: int

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Logits `[batch, time, vocabulary]` for the token after each of `[batch, time]`."""
        return self.embed.attend(self.hidden(tokens))

    def hidden(self, tokens: jax.Array) -> jax.Array:
        raise NotImplementedError

    def init_cache(self, batch: int) -> tuple[jax.Array, jax.Array]:
        """The latest tokens, padded on the right, and how many there are."""
        return jnp.zeros((batch, self.length), jnp.int32), jnp.zeros((), jnp.int32)

    def decode(self, token: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        """Logits `[batch, vocabulary]` for the token after `[batch]`, and the new cache."""
        window, count = cache
        last = jnp.minimum(count, window.shape[1] - 1)
        window = jnp.roll(window, last - count, 1).at[:, last].set(token)
        return self(window)[:, last], (window, last + 1)


class Transformer(WindowedLM):
    def __init__(
        self, vocabulary: int, width: int, layers: int, length: int, dtype: Any, rngs: nnx.Rngs
    ) -> None:
        self.length = length
        self.embed = nnx.Embed(vocabulary, width, dtype=dtype, embedding_init=_INIT, rngs=rngs)
        self.positions = nnx.Param(_INIT(rngs.params(), (length, width)))
        self.blocks = nnx.List(Block(width, dtype, rngs) for _ in range(layers))
        self.norm = LayerNorm(width, rngs=rngs)

    def hidden(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        x += self.positions[: tokens.shape[1]].astype(x.dtype)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)
