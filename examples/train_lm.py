"""Trains a small language model on jaxkern's kernels, then again in plain JAX to compare.

Sizes suit the machine, and the batch is divided over all local devices.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from lm import text
from lm.transformer import Transformer

import jaxkern as jk

REPORTS = 5
HELD_OUT_BATCHES = 4
SAMPLE_TOKENS = 60


@dataclasses.dataclass(frozen=True)
class Config:
    steps: int
    batch: int  # Sequences on each device.
    length: int
    width: int
    layers: int
    vocabulary: int
    learning_rate: float
    dtype: Any


ON_CPU = Config(350, 8, 64, 128, 2, 8192, 3e-3, jnp.float32)
ON_GPU = Config(300, 16, 1024, 768, 12, 32768, 6e-4, jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class Run:
    held_out_losses: list[float]
    step_seconds: float
    memory_bytes: int
    predict: Callable[[jax.Array], jax.Array]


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
    graph, params = nnx.split(Transformer(*sizes, config.dtype, nnx.Rngs(0)))
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, config.learning_rate, config.steps // 10, config.steps + 1, config.learning_rate / 10
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))
    params, moments = jax.device_put((params, jax.jit(optimizer.init)(params)), replicated)

    def logits_of(params: Any, tokens: jax.Array) -> jax.Array:
        return nnx.merge(graph, params)(tokens)

    def loss_of(params: Any, batch: jax.Array) -> jax.Array:
        return jk.cross_entropy(logits_of(params, batch[:, :-1]), batch[:, 1:], reduction="mean")

    def update(params: Any, moments: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(params, batch)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    example = params, moments, held_out_batches[0]
    print(jk.explain(update, *example), end="\n\n", flush=True)
    step = jax.jit(update, donate_argnums=(0, 1), out_shardings=replicated).lower(*example).compile()
    evaluate = jax.jit(loss_of)

    held_out_losses, seconds, done = [], [], 0
    for stop in report_steps(config.steps):
        start = time.perf_counter()
        for _ in range(done, stop):
            params, moments, loss = step(params, moments, next(feed))
        loss.block_until_ready()
        seconds.append((time.perf_counter() - start) / (stop - done))
        held_out_losses.append(statistics.mean(float(evaluate(params, b)) for b in held_out_batches))
        print(f"step {stop:5}  loss {loss:6.3f}  held out {held_out_losses[-1]:6.3f}", flush=True)
        done = stop

    memory = step.memory_analysis()
    return Run(
        held_out_losses,
        statistics.median(seconds),
        memory.temp_size_in_bytes + memory.argument_size_in_bytes if memory else 0,
        jax.tree_util.Partial(jax.jit(logits_of), params),
    )


def report_steps(steps: int) -> list[int]:
    return sorted({1, *(max(steps * i // REPORTS, 1) for i in range(1, REPORTS + 1))})


def generate(run: Run, prompt: np.ndarray, length: int, known_tokens: int) -> list[int]:
    """Continues `prompt`. The window is padded to one length, so that it compiles once."""
    rng, tokens = np.random.default_rng(0), prompt.tolist()
    for _ in range(SAMPLE_TOKENS):
        window = tokens[-length:]
        logits = run.predict(jnp.asarray(np.pad(window, (0, length - len(window)))[None]))
        scores = np.asarray(logits[0, len(window) - 1], np.float32)[:known_tokens] / 0.7
        tokens.append(int(np.argmax(scores + rng.gumbel(size=known_tokens))))
    return tokens


def compare(config: Config, ours: Run, plain: Run) -> None:
    tokens = config.batch * config.length * jax.local_device_count()
    print(f"\n{'':24}{'jaxkern':>12}{'plain JAX':>12}")
    for step, a, b in zip(
        report_steps(config.steps), ours.held_out_losses, plain.held_out_losses, strict=True
    ):
        print(f"{f'held-out loss, step {step}':24}{a:12.3f}{b:12.3f}")
    print(f"{'step time, ms':24}{ours.step_seconds * 1e3:12.1f}{plain.step_seconds * 1e3:12.1f}")
    print(f"{'tokens a second':24}{tokens / ours.step_seconds:12,.0f}{tokens / plain.step_seconds:12,.0f}")
    print(f"{'memory a device, MiB':24}{ours.memory_bytes / 2**20:12,.0f}{plain.memory_bytes / 2**20:12,.0f}")
    print(f"speed-up {plain.step_seconds / ours.step_seconds:.2f}x")


def positive(value: str) -> int:
    if int(value) < 1:
        raise ValueError(value)
    return int(value)


def main(argv: Sequence[str] | None = None) -> tuple[Run, Run]:
    on_gpu = jax.default_backend() != "cpu"
    defaults = ON_GPU if on_gpu else ON_CPU
    sizes = ("steps", "batch", "length", "width", "layers", "vocabulary")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: text from Python")
    parser.add_argument("--encoding", help="of FILE, if it is not UTF-8 and has no byte-order mark")
    for size in sizes:
        default = getattr(defaults, size)
        parser.add_argument(f"--{size}", type=positive, default=default, help=f"default: {default}")
    args = parser.parse_args(argv)
    config = dataclasses.replace(defaults, **{size: getattr(args, size) for size in sizes})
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
        f"{config.layers} layers of width {config.width}, vocabulary {config.vocabulary}, "
        f"{training.size:,} training tokens, on {jax.local_device_count()} x "
        f"{jax.devices()[0].device_kind}\n\n--- jaxkern"
    )
    ours = train(config, training, held_out)
    sample = generate(ours, held_out[0, :8], config.length, len(tokenizer.pieces))
    print(f"\n--- sample\n{tokenizer.decode(sample)}\n\n--- plain JAX")
    with jk.implementation("reference"):
        plain = train(config, training, held_out)
    compare(config, ours, plain)
    return ours, plain


if __name__ == "__main__":
    main()
