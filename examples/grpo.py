"""Teaches a pretrained model to give the result of a sum in a few tokens, by GRPO on an adapter.

Each step samples several replies to each prompt from the weights that it trains. A reply that is
better than the others of its group is made likelier.
"""

import argparse
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import files
import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import optax
from finetune_lora import DEFAULT_MODEL, FORMATS
from models.llama import checkpoint, decoding, model
from models.llama.model import Adapter, Config, Params
from progress import progress, report
from training import data, generation

import jaxkern as jk

REPLY_TOKENS = 8
MAX_RATIO = 2.0  # A token that the sampler found far less likely than the trainer counts this much.


class Batch(NamedTuple):
    """A row is a prompt and a reply. `labels` and `log_probs` are those of the next token."""

    tokens: np.ndarray
    labels: np.ndarray
    log_probs: np.ndarray
    advantages: np.ndarray


def draw_task(rng: np.random.Generator) -> tuple[str, int]:
    a, b = rng.integers(1, 10, 2).tolist()
    return f"What is {a} + {b}? Be brief.", a + b


def reward(reply: str, answer: int) -> float:
    """Whether the last number of the reply is the answer."""
    return float(re.findall(r"\d+", reply)[-1:] == [str(answer)])


def batch_of(prompts: list[list[int]], drawn: generation.Drawn, rewards: np.ndarray) -> Batch:
    """`rewards` are `[prompts, replies]`."""
    length = decoding.PAGE * jk.cdiv(max(map(len, prompts)) + REPLY_TOKENS, decoding.PAGE)
    tokens = np.zeros((rewards.size, length + 1), np.int32)
    labels, log_probs = np.full_like(tokens, -100), np.zeros(tokens.shape, np.float32)
    for row, is_real in enumerate(drawn.is_real):
        prompt = prompts[row // rewards.shape[1]]
        reply = slice(len(prompt), len(prompt) + is_real.sum())
        tokens[row, : len(prompt)] = prompt
        tokens[row, reply] = labels[row, reply] = drawn.tokens[row, is_real]
        log_probs[row, reply] = drawn.log_probs[row, is_real]
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
    advantages = advantages.reshape(-1, 1).astype(np.float32)
    return Batch(tokens[:, :-1], labels[:, 1:], log_probs[:, 1:], advantages)


def policy_loss(
    config: Config, adapter: Adapter, params: Params, batch: Batch
) -> tuple[jax.Array, jax.Array]:
    """The loss, and how far the sampler's log-probabilities are from the trainer's on average."""
    hidden = model.hidden_states(config, params, adapter, jnp.asarray(batch.tokens))
    log_probs = jk.linear_log_probs(hidden, model.head(params), batch.labels).log_probs
    gaps, count = jax.lax.stop_gradient(log_probs - batch.log_probs), (batch.labels != -100).sum()
    weights = jnp.minimum(jnp.exp(gaps), MAX_RATIO) * batch.advantages
    return -(weights * log_probs).sum() / count, abs(gaps).sum() / count


def main(argv: Sequence[str] | None = None) -> tuple[list[float], list[float]]:
    on_gpu = jax.default_backend() != "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--model", default=DEFAULT_MODEL, help="a hub name or a folder")
    option("--quantize", choices=FORMATS)
    option("--steps", type=int, default=60 if on_gpu else 20)
    option("--prompts", type=int, default=32 if on_gpu else 4, help="for each step")
    option("--replies", type=int, default=8, help="to each prompt")
    option("--learning-rate", type=float, default=5e-4)
    option("--output", type=Path, default=Path("reward.png"), help="a new picture")
    option("--save", type=Path, metavar="FOLDER", help="a new folder for the adapter")
    args = parser.parse_args(argv)
    if not (args.steps > 0 and args.prompts > 0 and args.replies > 1 and args.learning_rate > 0):
        parser.error(
            "--steps, --prompts and --learning-rate must be positive, and --replies over 1"
        )
    try:
        files.check_new_picture(args.output)
        if args.save and (os.path.lexists(args.save) or not args.save.parent.is_dir()):
            raise ValueError(f"--save must be a new folder in one that exists, got {args.save}")
        folder = checkpoint.locate(args.model)
        config, tokenizer = checkpoint.read_config(folder), data.Tokenizer(folder)
        dtype = jnp.bfloat16 if on_gpu else jnp.float32
        params = checkpoint.read_params(folder, config, dtype, args.quantize)
    except ValueError as error:
        parser.error(str(error))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))

    @jax.jit
    def update(adapter: Adapter, moments: Any, params: Params, batch: Batch) -> Any:
        loss = functools.partial(policy_loss, config)
        gradients, gap = jax.grad(loss, has_aux=True)(adapter, params, batch)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(adapter, updates), moments, gap

    adapter, rng = model.new_adapter(config, 8, jax.random.key(0)), np.random.default_rng(0)
    moments, means, gaps = optimizer.init(adapter), [], []
    for step in progress(range(1, args.steps + 1)):
        questions, answers = zip(*(draw_task(rng) for _ in range(args.prompts)), strict=True)
        prompts = list(map(tokenizer.prompt, questions))
        limits = jax.random.key(step), REPLY_TOKENS, tokenizer.stop_tokens
        with decoding.unstacked(config, params, adapter) as weights:
            start = decoding.prefill(config, weights, prompts, REPLY_TOKENS, args.replies)
            drawn = generation.sample(decoding.Decoder(config), weights, *start, *limits)
        replies = [
            tokenizer.decode(x[real].tolist())
            for x, real in zip(drawn.tokens, drawn.is_real, strict=True)
        ]
        rewards = np.reshape(
            list(map(reward, replies, np.repeat(answers, args.replies))), (args.prompts, -1)
        )
        adapter, moments, gap = update(adapter, moments, params, batch_of(prompts, drawn, rewards))
        means.append(float(rewards.mean()))
        gaps.append(float(gap))
        report(
            f"step {step:4}  reward {means[-1]:.2f}  log-probability gap {gap:.1e}  {replies[0]!r}"
        )

    figure = matplotlib.figure.Figure(figsize=(6, 3.5), layout="constrained")
    figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "mean reward"}).plot(
        range(1, args.steps + 1), means
    )
    figure.savefig(args.output)
    print(f"saved {args.output}")
    if args.save:
        checkpoint.save_adapter(adapter, args.save, args.model, config)
    return means, gaps


if __name__ == "__main__":
    main()
