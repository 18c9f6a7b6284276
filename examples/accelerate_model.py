"""Trains a Flax language model that has no jaxkern in it, as it is and through `jk.accelerate`."""

import argparse
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from training import text

import jaxkern as jk


class LanguageModel(nn.Module):
    vocabulary: int
    width: int
    layers: int
    dtype: Any

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.width, dtype=self.dtype)
        positions = nn.Embed(tokens.shape[1], self.width, dtype=self.dtype)
        x, mask = (
            embed(tokens) + positions(jnp.arange(tokens.shape[1])),
            nn.make_causal_mask(tokens),
        )
        for _ in range(self.layers):
            attention = nn.MultiHeadDotProductAttention(self.width // 64, dtype=self.dtype)
            x += attention(nn.RMSNorm(dtype=self.dtype)(x), mask=mask)
            hidden = nn.Dense(4 * self.width, dtype=self.dtype)(nn.RMSNorm(dtype=self.dtype)(x))
            x += nn.Dense(self.width, dtype=self.dtype)(nn.gelu(hidden))
        return embed.attend(nn.RMSNorm(dtype=self.dtype)(x))


@dataclasses.dataclass(frozen=True)
class Run:
    losses: list[float]
    step_seconds: float
    scratch_bytes: int


def train(loss: Callable[..., jax.Array], params: Any, batches: np.ndarray) -> Run:
    optimizer = optax.adamw(1e-3, b2=0.95)

    def update(state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(state[0], batch)
        updates, moments = optimizer.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), value

    state = jax.tree.map(jnp.copy, (params, optimizer.init(params)))
    step = jax.jit(update, donate_argnums=0).lower(state, batches[0]).compile()
    state, first = jax.block_until_ready(step(state, batches[0]))
    losses, start = [first], time.perf_counter()
    for batch in batches[1:]:
        state, value = step(state, batch)
        losses.append(value)
    jax.block_until_ready(state)
    seconds, memory = (time.perf_counter() - start) / (len(batches) - 1), step.memory_analysis()
    return Run([float(x) for x in losses], seconds, memory.temp_size_in_bytes if memory else 0)


def main(argv: Sequence[str] | None = None) -> tuple[Run, Run]:
    on_gpu = jax.default_backend() != "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30 if on_gpu else 10)
    steps = parser.parse_args(argv).steps
    if steps < 2:
        parser.error("--steps must be 2 or more, since the first is not timed")
    batch, length = (4, 2048) if on_gpu else (2, 1024)
    sizes = (32768, 768, 6, jnp.bfloat16) if on_gpu else (8192, 64, 2, jnp.float32)
    model = LanguageModel(*sizes)

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        logits = jnp.asarray(model.apply(params, tokens[:, :-1]), jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    fast = jk.accelerate(loss)  # The only line that a user adds.

    corpus = text.bundled(on_gpu)
    tokens = text.Tokenizer(corpus, model.vocabulary).encode(corpus)
    starts = np.random.default_rng(0).integers(len(tokens) - length, size=(steps, batch, 1))
    batches = tokens[starts + np.arange(length + 1)]
    params = jax.jit(model.init)(jax.random.key(0), batches[0, :, :-1])
    print(f"{model.layers} layers of width {model.width}, on {jax.devices()[0].device_kind}")
    print(jk.explain(jax.grad(fast), params, batches[0]), end="\n\n", flush=True)
    ours, plain = runs = train(fast, params, batches), train(loss, params, batches)

    print(f"{'':20}{'accelerated':>12}{'unchanged':>12}")
    for step in 1, steps:
        print(f"{f'loss, step {step}':20}", *(f"{x.losses[step - 1]:11.4f}" for x in runs))
    print(f"{'step time, ms':20}", *(f"{x.step_seconds * 1e3:11.1f}" for x in runs))
    print(f"{'scratch, MiB':20}", *(f"{x.scratch_bytes / 2**20:11.0f}" for x in runs))
    print(f"speed-up {plain.step_seconds / ours.step_seconds:.2f}x")
    return runs


if __name__ == "__main__":
    main()
