"""Trains a small language model on jaxkern's kernels, then again in plain JAX to compare.

Sizes suit the machine. The batch is divided over all devices, of one process or of many.
"""

import argparse
import contextlib
import dataclasses
import functools
import math
import statistics
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from models.hybrid import HybridLM, masked_attention
from models.mamba import Mamba2LM, MambaLM
from models.transformer import Transformer
from progress import progress, report
from training import cluster, fp8, generation, text
from training.checkpoints import Checkpoints

import jaxkern as jk

REPORTS = 5
HELD_OUT_BATCHES = 4
SAMPLE_TOKENS = 60
TEMPERATURE = 0.7
WARM_UP = 0.3  # The fraction of the steps over which the learning rate rises.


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
    precision: str | None = None
    seed: int = 0  # Of the first parameters.


# With higher rates or a shorter warm-up the loss spikes, and rounding decides where a run ends.
ON_CPU = {
    "hybrid": Config(HybridLM, 150, 4, 128, 128, 4, 8192, 2e-3, jnp.float32),
    "mamba": Config(MambaLM, 150, 4, 128, 128, 4, 8192, 3e-3, jnp.float32),
    "mamba2": Config(Mamba2LM, 150, 4, 128, 128, 4, 8192, 5e-3, jnp.float32),
    "transformer": Config(Transformer, 350, 8, 64, 128, 2, 8192, 2e-3, jnp.float32),
}
ON_GPU = {
    "hybrid": Config(HybridLM, 200, 8, 2048, 1024, 4, 32768, 4e-4, jnp.bfloat16),
    "mamba": Config(MambaLM, 100, 8, 2048, 768, 24, 50304, 3e-4, jnp.bfloat16),
    "mamba2": Config(Mamba2LM, 100, 8, 2048, 768, 24, 50304, 4e-4, jnp.bfloat16),
    "transformer": Config(Transformer, 300, 16, 1024, 768, 12, 32768, 4e-4, jnp.bfloat16),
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


def batch_at(step: int, sequences: np.ndarray, size: int, mesh: Mesh) -> jax.Array:
    """The same for any number of processes, and after a restart."""
    chosen = sequences[np.random.default_rng(step).integers(len(sequences), size=size)]
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return jax.make_array_from_callback(chosen.shape, sharding, chosen.__getitem__)


def train(
    config: Config,
    mesh: Mesh,
    training: np.ndarray,
    held_out: np.ndarray,
    checkpoints: Checkpoints | None = None,
) -> Run:
    size = config.batch * mesh.size
    held_out_batches = [batch_at(i, held_out, size, mesh) for i in range(HELD_OUT_BATCHES)]
    sizes = config.vocabulary, config.width, config.layers, config.length
    initial = config.model(*sizes, config.dtype, nnx.Rngs(config.seed))
    if config.precision == "fp8":
        fp8.convert(initial)
    graph, params = nnx.split(initial)
    warm_up = int(WARM_UP * config.steps)
    schedule = optax.warmup_cosine_decay_schedule(
        0.0, config.learning_rate, warm_up, config.steps + 1, config.learning_rate / 10
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))
    state = cluster.place((params, jax.jit(optimizer.init)(params)), mesh)

    def loss_of(params: Any, batch: jax.Array) -> tuple[jax.Array, jax.Array]:
        """What training lowers, and the part of it that is the cross-entropy."""
        model = nnx.merge(graph, cluster.gathered(params, mesh))
        head = model.embed.embedding[...].T.astype(config.dtype)
        if isinstance(model, HybridLM):
            hidden, penalty = model.hidden_and_penalty(batch[:, :-1])
        else:
            hidden, penalty = model.hidden(batch[:, :-1]), jnp.zeros(())
        loss = jk.linear_cross_entropy(hidden, head, batch[:, 1:], reduction="mean")
        return loss + penalty, loss

    def update(state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        gradients, loss = jax.grad(loss_of, has_aux=True)(state[0], batch)
        updates, moments = optimizer.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), loss

    print(jk.explain(update, state, held_out_batches[0]), end="\n\n", flush=True)
    out_shardings = jax.tree.map(lambda x: x.sharding, state), NamedSharding(mesh, PartitionSpec())
    step = (
        jax.jit(update, donate_argnums=0, out_shardings=out_shardings)
        .lower(state, held_out_batches[0])
        .compile()
    )
    evaluate = jax.jit(lambda params, batch: loss_of(params, batch)[1])

    done, seconds = 0, []
    held_out_losses: list[float] = []
    if checkpoints and (latest := checkpoints.restore(state)):
        done, state, held_out_losses = latest
        print(f"resumed after step {done}", flush=True)
    reports = report_steps(config.steps)
    stops = set(reports)
    if checkpoints:
        stops.update(range(checkpoints.every, config.steps, checkpoints.every))
    start = time.perf_counter()
    for stop in progress(range(done + 1, config.steps + 1)):
        state, loss = step(state, batch_at(stop - 1, training, size, mesh))
        if stop not in stops:
            continue
        loss.block_until_ready()
        seconds.append((time.perf_counter() - start) / (stop - done))
        if stop in reports:
            held_out_losses.append(
                statistics.mean(float(evaluate(state[0], b)) for b in held_out_batches)
            )
            report(f"step {stop:5}  loss {loss:7.4f}  held out {held_out_losses[-1]:7.4f}")
        if checkpoints and (stop % checkpoints.every == 0 or stop == config.steps):
            checkpoints.save(stop, state, held_out_losses)
        done, start = stop, time.perf_counter()

    memory = step.memory_analysis()
    return Run(
        held_out_losses,
        statistics.median(seconds or [math.nan]),
        memory.temp_size_in_bytes + memory.argument_size_in_bytes if memory else 0,
        nnx.merge(graph, cluster.local_copy(state[0], mesh)),
    )


def report_steps(steps: int) -> list[int]:
    return sorted({1, *(max(steps * i // REPORTS, 1) for i in range(1, REPORTS + 1))})


def generate(model: Any, prompt: np.ndarray, known_tokens: int) -> list[int]:
    graph, weights = nnx.split(model)

    @jax.jit
    def decode(weights: Any, tokens: jax.Array, _: Any, cache: Any) -> tuple[jax.Array, Any]:
        logits, cache = nnx.merge(graph, weights).decode(tokens, cache)
        return logits[:, :known_tokens], cache

    cache = model.init_cache(1)
    for token in prompt:
        logits, cache = decode(weights, token[None], None, cache)
    limits = jax.random.key(0), SAMPLE_TOKENS
    drawn = generation.sample(decode, weights, logits, cache, *limits, temperature=TEMPERATURE)
    return [*prompt.tolist(), *drawn.tokens[0].tolist()]


def compare(config: Config, ours: Run, plain: Run) -> None:
    def row(label: str, digits: int, values: Iterable[float]) -> None:
        print(f"{label:24}", *(f"{value:11,.{digits}f}" for value in values))

    runs, tokens = (ours, plain), config.batch * config.length * jax.device_count()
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


def main(argv: Sequence[str] | None = None) -> tuple[Run, ...]:
    sizes = ("steps", "batch", "length", "width", "layers", "vocabulary")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(ON_CPU), default="mamba")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: text from Python")
    parser.add_argument("--encoding", help="of FILE, if it is not UTF-8 and has no byte-order mark")
    for size in sizes:
        parser.add_argument(f"--{size}", type=positive, help="default: to suit the machine")
    parser.add_argument("--precision", choices=["fp8"], help="of the layers' matmuls")
    parser.add_argument("--seed", type=int, default=0, help="of the first parameters")
    parser.add_argument(
        "--checkpoints", type=Path, metavar="FOLDER", help="to save in, and resume from"
    )
    parser.add_argument("--save-every", type=positive, default=100, metavar="STEPS")
    parser.add_argument("--no-comparison", action="store_true", help="skip the run in plain JAX")
    cluster.add_options(parser)
    args = parser.parse_args(argv)
    try:
        mesh = cluster.join(args)
    except ValueError as error:
        parser.error(str(error))
    on_gpu = jax.default_backend() != "cpu"
    given = {size: getattr(args, size) for size in sizes if getattr(args, size)}
    given |= {"precision": args.precision, "seed": args.seed}
    config = dataclasses.replace((ON_GPU if on_gpu else ON_CPU)[args.model], **given)
    if config.vocabulary < 256:
        parser.error("--vocabulary must be 256 or more, to hold every byte")
    if config.width % 64:
        parser.error("--width must be a multiple of 64")

    try:
        corpus = text.read(args.text, args.encoding) if args.text else text.bundled(on_gpu)
        tokenizer = text.Tokenizer(corpus, config.vocabulary)
        encode = tokenizer.encode_documents if args.model == "hybrid" else tokenizer.encode
        training, held_out = split(encode(corpus), config.length)
        checkpoints = None
        if args.checkpoints:
            identifying = training
            if args.model == "hybrid":  # The format's checksum takes only empty lines for blank.
                identifying, _ = split(tokenizer.encode_documents(corpus, r"\n{3,}"), config.length)
            run = {size: getattr(config, size) for size in sizes} | {"model": args.model}
            run |= {"batch": config.batch * mesh.size, "text": zlib.crc32(identifying.tobytes())}
            checkpoints = Checkpoints(args.checkpoints, args.save_every, run)
    except ValueError as error:
        parser.error(str(error))

    with contextlib.redirect_stdout(sys.stdout if jax.process_index() == 0 else None):
        print(
            f"{args.model}: {config.layers} layers of width {config.width}, "
            f"vocabulary {config.vocabulary}, {training.size:,} training tokens, "
            f"on {mesh.size} x {jax.devices()[0].device_kind}\n\n--- jaxkern"
        )
        ours = train(config, mesh, training, held_out, checkpoints)
        sample = generate(ours.model, held_out[0, :8], len(tokenizer.pieces))
        print(f"\n--- sample\n{tokenizer.decode(sample)}")
        if args.no_comparison:
            return (ours,)
        print("\n--- plain JAX" + ", without FP8" * bool(config.precision))
        config = dataclasses.replace(config, precision=None)
        if args.model == "hybrid":
            model = functools.partial(HybridLM, attend=masked_attention)
            config = dataclasses.replace(config, model=model)
        with jk.implementation("reference"):
            plain = train(config, mesh, training, held_out)
        compare(config, ours, plain)
    return ours, plain


if __name__ == "__main__":
    main()
