"""A training step of a Llama-3.2-1B-shaped model with random weights, with and without jaxkern.

Prints the time and the peak memory at one batch size, and the largest batch that the card runs.
"""

import argparse
import bisect
import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from models.llama import model
from progress import progress

import jaxkern as jk

FREQUENCIES = tuple(5e5 ** (-i / 32) for i in range(32))
LLAMA_1B = model.Config(128_256, 2048, 8192, 16, 32, 8, 64, 1e-5, FREQUENCIES)
SMALL = model.Config(8192, 128, 256, 2, 2, 1, 64, 1e-5, FREQUENCIES)
OPTIMIZER = optax.adamw(1e-6)
TIMED_STEPS = 3


def plain_loss(hidden: jax.Array, head: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (hidden @ head).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@dataclasses.dataclass(frozen=True)
class Step:
    config: model.Config
    length: int
    choice: str

    def initial_state(self) -> tuple[model.Params, Any]:
        config, keys = self.config, iter(jax.random.split(jax.random.key(0), 16))

        def weight(*shape: int) -> jax.Array:
            return 0.02 * jax.random.normal(next(keys), shape, jnp.bfloat16)

        layers = {f"{n}.weight": weight(config.layers, *s) for n, s in config.projections.items()}
        layers |= {
            f"{n}.weight": 1 + weight(config.layers, config.width) for n in model.LAYER_NORMS
        }
        params = {
            "model.embed_tokens.weight": weight(config.vocabulary, config.width),
            "model.norm.weight": 1 + weight(config.width),
            "layers": layers,
        }
        return params, OPTIMIZER.init(params)

    def update(self, state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        def loss_of(params: model.Params) -> jax.Array:
            hidden = model.hidden_states(self.config, params, model.Adapter({}, 0.0), tokens)
            args = hidden, model.head(params), jnp.roll(tokens, -1, 1)
            if self.choice == "reference":
                return plain_loss(*args)
            return jk.linear_cross_entropy(*args, reduction="mean")

        loss, gradients = jax.value_and_grad(loss_of)(state[0])
        updates, moments = OPTIMIZER.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), loss

    def compile(self, batch: int, **options: Any) -> Any:
        types = jax.eval_shape(self.initial_state), jax.ShapeDtypeStruct((batch, self.length), "i")
        with jk.implementation(self.choice):
            return jax.jit(self.update, donate_argnums=0).lower(*types).compile(options or None)

    def run(self, compiled: Any, batch: int, steps: int = TIMED_STEPS) -> tuple[float, float]:
        """The seconds of a step, and the first one's loss."""
        tokens = jax.random.randint(
            jax.random.key(1), (batch, self.length), 0, self.config.vocabulary
        )
        state, first = jax.block_until_ready(compiled(jax.jit(self.initial_state)(), tokens))
        start = time.perf_counter()
        for _ in progress(range(steps)):
            state, _ = compiled(state, tokens)
        jax.block_until_ready(state)
        return (time.perf_counter() - start) / max(steps, 1), float(first)


def peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes


def largest_batch(step: Step, batch: int, compiled: Any, limit: int) -> int:
    """Guesses from the memory of a smaller batch, brackets the answer, and bisects."""

    @functools.cache
    def fits(size: int) -> bool:
        try:
            step.run(step.compile(size, xla_gpu_autotune_level=0), size, 0)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return False
        return True

    memory = compiled.memory_analysis()
    size = max(batch * (limit - memory.argument_size_in_bytes) // memory.temp_size_in_bytes, batch)
    low, high, stride = size, size + 1, 1
    while not fits(low):
        low, high, stride = max(low - stride, batch), low, 2 * stride
    while fits(high):
        low, high, stride = high, high + stride, 2 * stride
    return low + bisect.bisect(range(low + 1, high), False, key=lambda size: not fits(size))


def main(argv: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--search", action="store_true", help="find the largest batch; takes minutes"
    )
    args, device = parser.parse_args(argv), jax.devices()[0]
    config, batch, length = (SMALL, 4, 256) if device.platform == "cpu" else (LLAMA_1B, 8, 2048)
    limit = (device.memory_stats() or {}).get("bytes_limit")
    print(f"width {config.width}, {batch} x {length} tokens, on {device.device_kind}")
    losses = []
    for label, choice in ("jaxkern", "auto"), ("plain JAX", "reference"):
        if choice == "reference":
            fastest = "xla" if device.platform == "cpu" else "cudnn"
            attention = functools.partial(jax.nn.dot_product_attention, implementation=fastest)
            config = dataclasses.replace(config, attention=attention)
        step = Step(config, length, choice)
        compiled = step.compile(batch)
        (seconds, loss), peak = step.run(compiled, batch), peak_bytes(compiled) / 2**30
        losses.append(loss)
        print(f"{label:10}{seconds * 1e3:8.1f} ms{peak:7.2f} GiB, loss {loss:.3f}", flush=True)
        if args.search and limit:
            most = largest_batch(step, batch, compiled, limit)
            print(f"{'':10}{limit / 2**30:.0f} GiB hold a batch of {most}", flush=True)
    return losses


if __name__ == "__main__":
    main()
