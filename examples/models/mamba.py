"""Mamba and Mamba-2 language models, with float32 parameters and activations of any precision."""

from typing import Any

import jax
from flax import nnx

from jaxkern.nnx import Mamba, Mamba2, RMSNorm


class MambaLM(nnx.Module):
    block_type: type[Mamba | Mamba2] = Mamba

    def __init__(
        self, vocabulary: int, width: int, layers: int, length: int, dtype: Any, rngs: nnx.Rngs
    ) -> None:
        del length  # The state has the same size after any number of tokens.
        init = nnx.initializers.normal(0.02)
        self.embed = nnx.Embed(vocabulary, width, dtype=dtype, embedding_init=init, rngs=rngs)
        self.norm = RMSNorm(width, rngs=rngs)

        # Stacked layers run in a scan, so compile time does not grow with depth.
        @nnx.split_rngs(splits=layers)
        @nnx.vmap
        def stack(rngs: nnx.Rngs) -> tuple[RMSNorm, Mamba | Mamba2]:
            block = self.block_type(width, dtype=dtype, rngs=rngs)
            block.out_proj.kernel[...] /= layers**0.5  # Keeps the residual stream's size in check.
            return RMSNorm(width, rngs=rngs), block

        self.norms, self.blocks = stack(rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Logits `[batch, time, vocabulary]` for the token after each of `[batch, time]`."""
        return self.embed.attend(self.hidden(tokens))

    def hidden(self, tokens: jax.Array) -> jax.Array:
        @nnx.scan(out_axes=nnx.Carry, in_axes=(nnx.Carry, 0, 0))
        def layer(x: jax.Array, norm: RMSNorm, block: Mamba | Mamba2) -> jax.Array:
            return x + block(norm(x))

        return self.norm(layer(self.embed(tokens), self.norms, self.blocks))

    def init_cache(self, batch: int) -> Any:
        return nnx.vmap(lambda block: block.init_cache((batch,)))(self.blocks)

    def decode(self, token: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        """Logits `[batch, vocabulary]` for the token after `[batch]`, and the new cache."""

        @nnx.scan(in_axes=(nnx.Carry, 0, 0, 0))
        def layer(
            x: jax.Array, norm: RMSNorm, block: Mamba | Mamba2, cache: Any
        ) -> tuple[jax.Array, Any]:
            y, cache = block.decode(norm(x), cache)
            return x + y, cache

        x, cache = layer(self.embed(token[:, None]), self.norms, self.blocks, cache)
        return self.embed.attend(self.norm(x[:, 0])), cache


class Mamba2LM(MambaLM):
    block_type = Mamba2
