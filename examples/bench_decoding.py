"""Milliseconds for each token of greedy decoding, on models with public shapes and random weights.

It times the model of generate.py, the fastest plain JAX that we found, and the memory's limit.
Every sequence has 1024 tokens in its cache.
"""

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from models.llama import decoding
from models.llama.architecture import Config, Experts, Layer
from timing import copy_rate

import jaxkern as jk

CACHED, ROOM, STEPS = 1024, 1280, 32
DTYPE = jnp.bfloat16


def _config(
    vocabulary: int, layers: int, width: int, hidden: int, heads: int, key_heads: int, size: int
) -> Config:
    frequencies = tuple(1e6 ** (-2 * i / size) for i in range(size // 2))
    sizes = vocabulary, width, hidden, layers, heads, key_heads, size
    return Config(*sizes, 1e-6, frequencies, normalizes_qk=True)


MODELS = {
    "qwen3-0.6b": _config(151_936, 28, 1024, 3072, 16, 8, 128),
    "llama-1b": _config(128_256, 16, 2048, 8192, 32, 8, 64),
    "qwen3-8b": _config(151_936, 36, 4096, 12288, 32, 8, 128),
    "qwen3-30b-quarter": dataclasses.replace(
        _config(151_936, 12, 2048, 0, 32, 4, 128),
        layout=(Layer(experts=Experts(128, 8, 768, True, 0)),) * 12,
    ),
    "tiny": _config(512, 2, 64, 128, 2, 1, 32),
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _new_layer(config: Config, format: str | None, key: jax.Array) -> dict[str, Any]:
    """As checkpoint.py loads it."""
    weights: dict[str, Any] = {}
    for i, (name, shape) in enumerate(config.shapes.items()):
        w = 0.02 * jax.random.normal(jax.random.fold_in(key, i), shape, DTYPE) + (len(shape) == 1)
        is_quantized = format and "_proj" in name
        w = w.mT if is_quantized or ".experts." in name else w
        weights[name] = jk.quantize(w, format) if format and is_quantized else w
    return weights


def new_weights(config: Config, format: str | None = None) -> decoding.Weights:
    embedding = jax.random.normal(jax.random.key(0), (config.vocabulary, config.width), DTYPE)
    outer = {
        "model.embed_tokens.weight": embedding,
        "model.norm.weight": jnp.ones(config.width, DTYPE),
    }
    layers = [_new_layer(config, format, jax.random.key(1 + i)) for i in range(config.layers)]
    return decoding.Weights(outer, layers, [{} for _ in layers], 0.0)


def _memories(config: Config, *slots: int) -> list[Any]:
    shape = *slots, config.key_heads, config.head_dim
    return [
        tuple(jax.random.normal(jax.random.key(2 * i + j), shape, DTYPE) for j in range(2))
        for i in range(config.layers)
    ]


@dataclasses.dataclass(frozen=True)
class Ours:
    config: Config
    batch: int
    format: str | None = None

    def operands(self) -> tuple[Any, Any]:
        pages = self.batch * ROOM // decoding.PAGE
        table = jnp.arange(pages).reshape(self.batch, -1)
        memories = _memories(self.config, pages, decoding.PAGE)
        cache = decoding.Cache(
            memories, table, jnp.full(self.batch, CACHED), jnp.zeros(self.batch, int)
        )
        return new_weights(self.config, self.format), cache

    def rewound(self, cache: Any) -> Any:
        return dataclasses.replace(cache, lengths=cache.lengths - STEPS)

    def step(self, weights: Any, tokens: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        return decoding.Decoder(self.config)(weights, tokens, jnp.ones(self.batch, bool), cache)


@dataclasses.dataclass(frozen=True)
class Plain:
    """Unrolled layers with joined weights, cuDNN's attention, and caches updated in place."""

    config: Config
    batch: int

    def operands(self) -> tuple[Any, Any]:
        weights = new_weights(self.config)
        for own in weights.layers:
            for name, *parts in (
                ("qkv", *(f"self_attn.{x}" for x in "qkv")),
                ("out", "self_attn.o"),
                ("up", "mlp.gate", "mlp.up"),
                ("down", "mlp.down"),
            ):
                if f"{parts[0]}_proj.weight" in own:
                    own[name] = jnp.vstack([own.pop(f"{part}_proj.weight") for part in parts]).T
        return weights, (_memories(self.config, self.batch, ROOM), jnp.full(self.batch, CACHED))

    def rewound(self, cache: Any) -> Any:
        return cache[0], cache[1] - STEPS

    def step(self, weights: Any, tokens: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        (memories, lengths), embedding = cache, weights.outer["model.embed_tokens.weight"]
        x, memories = embedding[tokens], list(memories)
        for i, own in enumerate(weights.layers):
            h, memories[i] = self._attention(
                own, _norm(x, own["input_layernorm.weight"]), memories[i], lengths
            )
            x += h
            x += self._mlp(own, _norm(x, own["post_attention_layernorm.weight"]))
        return _norm(x, weights.outer["model.norm.weight"]) @ embedding.T, (memories, lengths + 1)

    def _attention(self, own: Any, x: jax.Array, memory: Any, lengths: jax.Array) -> Any:
        config = self.config
        angles = lengths[:, None, None] * jnp.array(config.frequencies)

        def rotated(x: jax.Array, name: str) -> jax.Array:
            a, b = jnp.split(_norm(x, own[f"self_attn.{name}_norm.weight"]), 2, -1)
            cos, sin = jnp.cos(angles), jnp.sin(angles)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(DTYPE)

        heads = (x @ own["qkv"]).reshape(self.batch, -1, config.head_dim)
        q, k, v = lax.split(heads, [config.heads, config.key_heads, config.key_heads], 1)
        keys, values = (
            stored.at[jnp.arange(self.batch), lengths].set(
                new, unique_indices=True, mode="promise_in_bounds"
            )
            for stored, new in zip(memory, (rotated(k, "k"), v), strict=True)
        )
        h = jax.nn.dot_product_attention(
            rotated(q, "q")[:, None],
            keys,
            values,
            key_value_seq_lengths=lengths + 1,
            implementation="xla" if jax.default_backend() == "cpu" else "cudnn",
        )
        return h.reshape(self.batch, -1) @ own["out"], (keys, values)

    def _mlp(self, own: Any, x: jax.Array) -> jax.Array:
        if not (experts := self.config.kinds[0].experts):
            return _swiglu(x @ own["up"]) @ own["down"]
        scores, ids = lax.top_k((x @ own["mlp.gate.weight"].T).astype(jnp.float32), experts.top)
        h = _swiglu(jnp.einsum("bd,bjdf->bjf", x, own["mlp.experts.gate_up_proj"][ids]))
        h *= jax.nn.softmax(scores).astype(DTYPE)[..., None]
        return jnp.einsum("bjf,bjfd->bd", h, own["mlp.experts.down_proj"][ids])


def _norm(x: jax.Array, weight: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(DTYPE) * weight


def _swiglu(h: jax.Array) -> jax.Array:
    gate, up = jnp.split(h, 2, -1)
    return jax.nn.silu(gate) * up


def compiled(side: Ours | Plain) -> Callable[..., Any]:
    def run(weights: Any, cache: Any) -> Any:
        def step(state: Any, _: None) -> Any:
            logits, cache = side.step(weights, *state)
            return (logits.argmax(-1), cache), None

        tokens, cache = lax.scan(step, (jnp.arange(side.batch), cache), length=STEPS)[0]
        return tokens, side.rewound(cache)

    return jax.jit(run, donate_argnums=1).lower(*jax.eval_shape(side.operands)).compile()


def seconds_of_a_step(run: Callable[..., Any], weights: Any, cache: Any) -> float:
    """The best of three runs, after one that warms up."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        _, cache = jax.block_until_ready(run(weights, cache))
        times.append(time.perf_counter() - start)
    return min(times[1:]) / STEPS


def main(argv: Sequence[str] | None = None) -> list[float]:
    on_gpu = jax.default_backend() != "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen3-0.6b" if on_gpu else "tiny")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument(
        "--quantize", choices=["int4", "int8", "fp8"], help="plain JAX stays bfloat16"
    )
    args = parser.parse_args(argv)
    if args.batch < 1:
        parser.error("--batch must be positive")
    config, times = MODELS[args.model], []
    for label, side in (
        ("plain JAX", Plain(config, args.batch)),
        ("jaxkern", Ours(config, args.batch, args.quantize)),
    ):
        weights = cache = None  # It frees the other side's.
        weights, cache = side.operands()
        times.append(seconds_of_a_step(compiled(side), weights, cache))
        print(f"{label:10}{times[-1] * 1e3:8.3f} ms", flush=True)
    if on_gpu and weights:
        size = decoding.bytes_of_a_step(config, weights, args.batch, args.batch * CACHED)
        print(f"{'the limit':10}{size / copy_rate() * 1e3:8.3f} ms")
    return times


if __name__ == "__main__":
    main()
