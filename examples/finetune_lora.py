"""Fine-tunes a pretrained model with LoRA or QLoRA, and samples from it before and after.

The model is a Llama, Mistral, Qwen2, Qwen3, Qwen3-MoE or Qwen3-Next.
Each line of the data is {"text": "..."} or {"messages": [{"role": ..., "content": ...}, ...]}.
In a chat, only the assistant's replies are learned. Every tenth line is held out, from the second.
"""

import argparse
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from models.llama import checkpoint, decoding, model
from models.llama.model import Adapter, Config, Params
from progress import progress, report
from training import data, generation

import jaxkern as jk

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = "int4", "nf4", "mxfp4", "int8", "fp8"
REPORTS = 5
HELD_OUT_BATCHES = 8
SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}


def total_loss(
    config: Config,
    adapter: Adapter,
    params: Params,
    batch: jax.Array,
    loss: Callable[..., jax.Array] = jk.linear_cross_entropy,
    reduction: str = "mean",
) -> jax.Array:
    segment_ids = batch[:, 2] if batch.shape[1] > 2 else None
    # Weights are quantised to save memory, which the activations would otherwise use up.
    recompute = any(isinstance(x, jk.Quantized) for x in params["layers"].values())
    hidden = model.hidden_states(
        config, params, adapter, batch[:, 0], segment_ids=segment_ids, recompute=recompute
    )
    return loss(hidden, model.head(params), batch[:, 1], reduction=reduction)


def from_all_logits(hidden: jax.Array, head: jax.Array, labels: Any, reduction: str) -> jax.Array:
    return jk.cross_entropy(hidden @ head, labels, reduction=reduction)


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    config: Config
    optimizer: optax.GradientTransformation

    def update(self, adapter: Adapter, moments: Any, params: Params, batch: Any, **how: Any) -> Any:
        of_adapter = functools.partial(total_loss, self.config, **how)
        loss, gradients = jax.value_and_grad(of_adapter)(adapter, params, batch)
        updates, moments = self.optimizer.update(gradients, moments, adapter)
        return optax.apply_updates(adapter, updates), moments, loss

    def train(
        self, adapter: Adapter, params: Params, batches: Sequence[np.ndarray], held_out: np.ndarray
    ) -> tuple[Adapter, list[float]]:
        """The new adapter, and the held-out losses from before the first step on."""
        step = jax.jit(self.update)
        evaluate = jax.jit(functools.partial(total_loss, self.config, reduction="sum"))

        def held_out_loss() -> float:
            total = sum(float(evaluate(adapter, params, batch)) for batch in held_out)
            return total / int(np.sum(held_out[:, :, 1] != -100))

        moments, losses = self.optimizer.init(adapter), [held_out_loss()]
        print(f"step {0:5}{'':15}held out {losses[0]:6.3f}", flush=True)
        for done, batch in enumerate(progress(batches), 1):
            adapter, moments, loss = step(adapter, moments, params, batch)
            if done % jk.cdiv(len(batches), REPORTS) == 0 or done == len(batches):
                losses.append(held_out_loss())
                report(f"step {done:5}  loss {loss:6.3f}  held out {losses[-1]:6.3f}")
                if not math.isfinite(losses[-1]):
                    raise SystemExit("the loss is not finite; lower --learning-rate")
        return adapter, losses

    def compare(self, adapter: Adapter, params: Params, batch: np.ndarray) -> None:
        args = adapter, self.optimizer.init(adapter), params, batch
        print(f"\n{'':28}{'step, ms':>10}{'scratch, MiB':>14}")
        for label, choice, loss in (
            ("jaxkern", "auto", jk.linear_cross_entropy),
            ("reference", "reference", jk.linear_cross_entropy),
            ("reference, with all logits", "reference", from_all_logits),
        ):
            with jk.implementation(choice):
                found = jk.benchmark(functools.partial(self.update, loss=loss), *args)
            print(f"{label:28}{found.seconds * 1e3:10.1f}{found.scratch_bytes / 2**20:14.0f}")


def split(packed: np.ndarray, size: int, steps: int) -> tuple[list[np.ndarray], np.ndarray]:
    """The batches to train on, shuffled anew for each epoch, and those that are held out."""
    is_held_out = np.arange(len(packed)) % 10 == 1
    training, held_out = packed[~is_held_out], packed[is_held_out][: HELD_OUT_BATCHES * size]
    rows = data.fill_rows(training), data.fill_rows(held_out)
    if len(rows[0]) < len(training):  # Otherwise segment ids would only cost time.
        training, held_out = rows
    rng, epochs = np.random.default_rng(0), steps * size // len(training) + 1
    order = np.concatenate([rng.permutation(len(training)) for _ in range(epochs)])
    idle = np.zeros((-len(held_out) % size, *held_out.shape[1:]), np.int32)
    idle[:, 1] = -100
    return (
        [training[order[i * size : (i + 1) * size]] for i in range(steps)],
        np.concatenate([held_out, idle]).reshape(-1, size, *held_out.shape[1:]),
    )


def main(argv: Sequence[str] | None = None) -> list[float]:
    on_gpu = jax.default_backend() != "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--model", default=DEFAULT_MODEL, help="a hub name or a folder")
    option("--data", type=Path, metavar="FILE", help="JSONL; default: made-up orders")
    option("--encoding", help="of FILE, if it is not UTF-8 and has no byte-order mark")
    option("--output", type=Path, default=Path("adapter"), help="a new folder for the adapter")
    option("--adapter", type=Path, metavar="FOLDER", help="start from this one, and keep its rank")
    option("--prompt", help="to sample from; default: one that is held out")
    option("--steps", type=int, default=100 if on_gpu else 15, help="0 only samples")
    option("--batch", type=int, default=32 if on_gpu else 4, help="rows of packed examples")
    option("--length", type=int, default=1024, help="longer examples are cut")
    option("--quantize", choices=FORMATS, help="hold the frozen weights in this format: QLoRA")
    option("--rank", type=int, default=8)
    option("--learning-rate", type=float, default=1e-3)
    option("--tokens", type=int, default=40, help="the most to sample")
    option("--no-comparison", action="store_true", help="skip the timing against plain JAX")
    args = parser.parse_args(argv)
    for name in ("steps", "batch", "length", "rank", "learning_rate", "tokens"):
        if not getattr(args, name) > 0 and (name, args.steps) != ("steps", 0):
            parser.error(f"--{name.replace('_', '-')} must be positive, got {getattr(args, name)}")
    if args.steps and os.path.lexists(args.output):
        parser.error(f"{args.output} exists; remove it, or choose another --output")
    if args.steps and not (args.output.parent.is_dir() and os.access(args.output.parent, os.W_OK)):
        parser.error(f"{args.output.parent} is no folder that --output can be made in")

    try:
        folder = checkpoint.locate(args.model)
        config, tokenizer = checkpoint.read_config(folder), data.Tokenizer(folder)
        if args.data:
            examples = data.read(args.data, args.encoding, tokenizer, args.length)
        else:
            examples = list(data.default(tokenizer))
        packed = data.pack(examples, args.length)
        if not (packed[:, 1] != -100).any(-1).all():
            raise ValueError(f"some examples have nothing to learn within --length {args.length}")
        if packed.max() >= config.vocabulary:
            raise ValueError(f"{folder} has a tokenizer with more tokens than its model")
        prompt = tokenizer.prompt(args.prompt) if args.prompt else examples[1].prompt
        if args.adapter:
            adapter = checkpoint.load_adapter(args.adapter, config)
        else:
            adapter = model.new_adapter(config, args.rank, jax.random.key(0))
        params = checkpoint.read_params(
            folder, config, jnp.bfloat16 if on_gpu else jnp.float32, args.quantize
        )
    except ValueError as error:
        parser.error(str(error))
    cut = sum(len(example.tokens) > args.length + 1 for example in examples)
    print(f"{args.model}: {len(examples)} examples, {cut} of them cut to {args.length} tokens")
    print(f"\n--- prompt\n{tokenizer.decode(prompt)}", flush=True)

    def show_sample(title: str) -> None:
        limits = jax.random.key(1), args.tokens, tokenizer.stop_tokens
        with decoding.unstacked(config, params, adapter) as weights:
            start = decoding.prefill(config, weights, [prompt], args.tokens)
            drawn = generation.sample(
                decoding.Decoder(config), weights, *start, *limits, **SAMPLING
            )
        reply = [x for x in drawn.tokens[drawn.is_real].tolist() if x not in tokenizer.stop_tokens]
        print(f"\n--- {title}\n{tokenizer.decode(reply)}\n", flush=True)

    show_sample("before" if args.steps else "sample")
    if not args.steps:
        return []
    schedule = optax.cosine_decay_schedule(args.learning_rate, args.steps, alpha=0.1)
    trainer = Trainer(config, optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule)))
    batches, held_out = split(packed, args.batch, args.steps)
    adapter, losses = trainer.train(adapter, params, batches, held_out)
    checkpoint.save_adapter(adapter, args.output, args.model, config)
    show_sample("after")
    print(f"saved {args.output}; sample from it with --adapter {args.output} --steps 0")
    if not args.no_comparison:
        trainer.compare(adapter, params, batches[0])
    return losses


if __name__ == "__main__":
    main()
