"""Trains a small language model on jaxkern's kernels, then again in plain JAX to compare.

Sizes suit the machine, and the batch is divided over all local devices.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from lm import text
from lm.mamba import MambaLM
from lm.transformer import Transformer

import jaxkern as jk

REPORTS = 5
HELD_OUT_BATCHES = 4
SAMPLE_TOKENS = 60
TEMPERATURE = 0.7


@dataclasses.dataclass(frozen=True)
class Config:
    model: Callable[..., Any]
    steps: int
    batch: int  # Sequences on each device.
    length: int
    width: int
    layers: int
    vocabulary: int
    learning_rate: float
    dtype: Any


ON_CPU = {
    "mamba": Config(MambaLM, 150, 4, 128, 128, 4, 8192, 5e-3, jnp.float32),
    "transformer": Config(Transformer, 350, 8, 64, 128, 2, 8192, 3e-3, jnp.float32),
}
ON_GPU = {
    "mamba": Config(MambaLM, 100, 8, 2048, 768, 24, 50304, 1e-3, jnp.bfloat16),
    "transformer": Config(Transformer, 300, 16, 1024, 768, 12, 32768, 6e-4, jnp.bfloat16),
}


@dataclasses.dataclass(frozen=True)
class Run:
    held_out_losses: list[float]
    step_seconds: float
    memory_bytes: int
    model: Any


def split(tokens: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out sequences of `length` + 1 tokens. Every tenth is held out."""
    count = len(tokens) // (length + 1)
    if count < 10:
        raise ValueError(
            f"the text has {len(tokens)} tokens, but sequences of {length} need "
            f"{10 * (length + 1)}; bring more text or lower --length"
        )
    sequences = tokens[: count * (length + 1)].reshape(count, length + 1)
    is_held_out = np.arange(count) % 10 == 9
    return sequences[~is_held_out], sequences[is_held_out]


def batches(sequences: np.ndarray, size: int, sharding: NamedSharding) -> Iterator[jax.Array]:
    rng = np.random.default_rng(0)
    while True:
        yield jax.device_put(sequences[rng.integers(len(sequences), size=size)], sharding)


def train(config: Config, training: np.ndarray, held_out: np.ndarray) -> Run:
    devices = jax.local_devices()
    mesh = jax.make_mesh((len(devices),), ("data",), (AxisType.Auto,), devices=devices)
    replicated, divided = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("data",)))
    feed = batches(training, config.batch * len(devices), divided)
    held_out_feed = batches(held_out, config.batch * len(devices), divided)
    held_out_batches = [next(held_out_feed) for _ in range(HELD_OUT_BATCHES)]

    sizes = config.vocabulary, config.width, config.layers, config.length
    graph, params = nnx.split(config.model(*sizes, config.dtype, nnx.Rngs(0)))
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, config.learning_rate, config.steps // 10, config.steps + 1, config.learning_rate / 10
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))
    params, moments = jax.device_put((params, jax.jit(optimizer.init)(params)), replicated)

    def loss_of(params: Any, batch: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, params)(batch[:, :-1])
        return jk.cross_entropy(logits, batch[:, 1:], reduction="mean")

    def update(params: Any, moments: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(params, batch)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    example = params, moments, held_out_batches[0]
    print(jk.explain(update, *example), end="\n\n", flush=True)
    step = (
        jax.jit(update, donate_argnums=(0, 1), out_shardings=replicated).lower(*example).compile()
    )
    evaluate = jax.jit(loss_of)

    held_out_losses, seconds, done = [], [], 0
    for stop in report_steps(config.steps):
        start = time.perf_counter()
        for _ in range(done, stop):
            params, moments, loss = step(params, moments, next(feed))
        loss.block_until_ready()
        seconds.append((time.perf_counter() - start) / (stop - done))
        held_out_losses.append(
            statistics.mean(float(evaluate(params, b)) for b in held_out_batches)
        )
        print(f"step {stop:5}  loss {loss:6.3f}  held out {held_out_losses[-1]:6.3f}", flush=True)
        done = stop

    memory = step.memory_analysis()
    return Run(
        held_out_losses,
        statistics.median(seconds),
        memory.temp_size_in_bytes + memory.argument_size_in_bytes if memory else 0,
        nnx.merge(graph, params),
    )


def report_steps(steps: int) -> list[int]:
    return sorted({1, *(max(steps * i // REPORTS, 1) for i in range(1, REPORTS + 1))})


def generate(model: Any, prompt: np.ndarray, known_tokens: int) -> list[int]:
    decode, cache = nnx.jit(type(model).decode), model.init_cache(1)
    rng, tokens = np.random.default_rng(0), prompt.tolist()
    for position in range(len(prompt) + SAMPLE_TOKENS):
        logits, cache = decode(model, jnp.array([tokens[position]]), cache)
        if position + 1 == len(tokens):
            scores = np.asarray(logits[0], np.float32)[:known_tokens] / TEMPERATURE
            tokens.append(int(np.argmax(scores + rng.gumbel(size=known_tokens))))
    return tokens


def compare(config: Config, ours: Run, plain: Run) -> None:
    def row(label: str, digits: int, values: Iterable[float]) -> None:
        print(f"{label:24}", *(f"{value:11,.{digits}f}" for value in values))

    runs, tokens = (ours, plain), config.batch * config.length * jax.local_device_count()
    print(f"\n{'':24}{'jaxkern':>12}{'plain JAX':>12}")
    for i, step in enumerate(report_steps(config.steps)):
        row(f"held-out loss, step {step}", 3, (run.held_out_losses[i] for run in runs))
    row("step time, ms", 1, (run.step_seconds * 1e3 for run in runs))
    row("tokens a second", 0, (tokens / run.step_seconds for run in runs))
    row("memory a device, MiB", 0, (run.memory_bytes / 2**20 for run in runs))
    print(f"speed-up {plain.step_seconds / ours.step_seconds:.2f}x")


def positive(value: str) -> int:
    if int(value) < 1:
        raise ValueError(value)
    return int(value)


def main(argv: Sequence[str] | None = None) -> tuple[Run, Run]:
    on_gpu = jax.default_backend() != "cpu"
    sizes = ("steps", "batch", "length", "width", "layers", "vocabulary")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(ON_CPU), default="mamba")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: text from Python")
    parser.add_argument("--encoding", help="of FILE, if it is not UTF-8 and has no byte-order mark")
    for size in sizes:
        parser.add_argument(f"--{size}", type=positive, help="default: to suit the machine")
    args = parser.parse_args(argv)
    given = {size: getattr(args, size) for size in sizes if getattr(args, size)}
    config = dataclasses.replace((ON_GPU if on_gpu else ON_CPU)[args.model], **given)
    if config.vocabulary < 256:
        parser.error("--vocabulary must be 256 or more, to hold every byte")
    if config.width % 64:
        parser.error("--width must be a multiple of 64")

    try:
        corpus = text.read(args.text, args.encoding) if args.text else text.bundled(on_gpu)
        tokenizer = text.Tokenizer(corpus, config.vocabulary)
        training, held_out = split(tokenizer.encode(corpus), config.length)
    except ValueError as error:
        parser.error(str(error))
    print(
        f"{args.model}: {config.layers} layers of width {config.width}, "
        f"vocabulary {config.vocabulary}, "
        f"{training.size:,} training tokens, on {jax.local_device_count()} x "
        f"{jax.devices()[0].device_kind}\n\n--- jaxkern"
    )
    ours = train(config, training, held_out)
    sample = generate(ours.model, held_out[0, :8], len(tokenizer.pieces))
    print(f"\n--- sample\n{tokenizer.decode(sample)}\n\n--- plain JAX")
    with jk.implementation("reference"):
        plain = train(config, training, held_out)
    compare(config, ours, plain)
    return ours, plain


if __name__ == "__main__":
    main()
