"""Streams a pretrained model's replies to a batch of prompts, and gives its speed and the limit.

It takes the models and the adapters of finetune_lora.py. The first reply appears as it is drawn.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from finetune_lora import DEFAULT_MODEL, FORMATS
from models.llama import checkpoint, decoding
from models.llama.model import Adapter, Config
from timing import copy_rate
from training import data, generation

PROMPTS = "Why is the sky blue?", "Write a short poem about a graphics card that dreams of rest."


def reply_to(
    prompts: list[list[int]],
    args: argparse.Namespace,
    config: Config,
    weights: decoding.Weights,
    tokenizer: data.Tokenizer,
) -> list[list[int]]:
    logits, cache = decoding.prefill(config, weights, prompts, args.tokens)
    replies: list[list[int]] = [[] for _ in prompts]
    shown, times = "", []
    print(f"--- {args.prompts[0]}", flush=True)
    decode, key, stops = decoding.Decoder(config), jax.random.key(args.seed), tokenizer.stop_tokens
    sampling = {"temperature": args.temperature, "top_p": args.top_p}
    for drawn in generation.stream(
        decode, weights, logits, cache, key, args.tokens, stops, **sampling
    ):
        times.append(time.perf_counter())
        for reply, tokens, is_real in zip(replies, drawn.tokens, drawn.is_real, strict=True):
            reply += [token for token in tokens[is_real].tolist() if token not in stops]
        text = tokenizer.decode(replies[0]).rstrip("\ufffd")  # A character may be incomplete.
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print()
    for prompt, reply in zip(args.prompts[1:], replies[1:], strict=True):
        print(f"\n--- {prompt}\n{tokenizer.decode(reply)}")

    if len(times) > 1:  # The first burst waits for the compiler.
        rate = len(prompts) * generation.BURST / np.median(np.diff(times))
        print(f"\n{rate:,.0f} tokens a second, with a batch of {len(prompts)}")
        if jax.default_backend() != "cpu":
            cached = sum(map(len, prompts)) + sum(map(len, replies)) / 2
            seconds = decoding.bytes_of_a_step(config, weights, len(prompts), cached) / copy_rate()
            print(f"the memory's bandwidth allows {len(prompts) / seconds:,.0f}")
    return replies


def main(argv: Sequence[str] | None = None) -> list[list[int]]:
    on_gpu = jax.default_backend() != "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    option("--model", default=DEFAULT_MODEL, help="a hub name or a folder")
    option("--adapter", type=Path, metavar="FOLDER")
    option("--quantize", choices=FORMATS)
    option("--tokens", type=int, default=256 if on_gpu else 48, help="the most in a reply")
    option("--temperature", type=float, default=0.7, help="0 takes the likeliest token")
    option("--top-p", type=float, default=0.9)
    option("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if not (args.tokens > 0 and args.temperature >= 0 and 0 <= args.top_p <= 1):
        parser.error("--tokens must be positive, --temperature 0 or more, and --top-p from 0 to 1")
    try:
        folder = checkpoint.locate(args.model)
        config, tokenizer = checkpoint.read_config(folder), data.Tokenizer(folder)
        prompts = list(map(tokenizer.prompt, args.prompts))
        if not all(prompts):
            raise ValueError("every prompt needs a token")
        adapter = checkpoint.load_adapter(args.adapter, config) if args.adapter else Adapter({}, 0)
        dtype = jnp.bfloat16 if on_gpu else jnp.float32
        params = checkpoint.read_params(folder, config, dtype, args.quantize)
    except ValueError as error:
        parser.error(str(error))

    with decoding.unstacked(config, params, adapter) as weights:
        return reply_to(prompts, args, config, weights, tokenizer)


if __name__ == "__main__":
    main()
