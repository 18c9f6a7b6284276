"""Workloads for a language model's head: its loss, and drawing tokens."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxkern as jk
from jaxkern._bench import rows
from jaxkern._bench.workload import Function, Workload, integers, normal

bf16, f32 = jnp.bfloat16, jnp.float32
_TOP_P = 0.9


def _linear_loss(shape: tuple[int, int, int], dtype: Any) -> Workload:
    tokens, width, vocabulary = shape

    def arguments() -> tuple[jax.Array, ...]:
        weight = 0.02 * normal((width, vocabulary), dtype)
        return normal((tokens, width), dtype), weight, integers((tokens,), vocabulary)

    def plain(hidden: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
        return rows.cross_entropy(hidden @ weight, labels).mean()

    both: Function = partial(jax.value_and_grad, argnums=(0, 1))
    ours = both(partial(jk.linear_cross_entropy, reduction="mean"))
    return Workload(
        *("linear_cross_entropy", "value_and_grad", shape, dtype, ours, [both(plain)], arguments),
        flops=6 * tokens * width * vocabulary,
    )


def _top_k(shape: tuple[int, int], k: int) -> Workload:
    ours, plain = partial(jk.top_k, k=k), lambda x: tuple(lax.top_k(x, k))
    return Workload("top_k", str(k), shape, f32, ours, [plain], lambda: (normal(shape, f32),))


def _nucleus_floor(logits: jax.Array) -> jax.Array:
    ranked = -jnp.sort(-logits)
    p = jax.nn.softmax(ranked)
    return jnp.where(jnp.cumsum(p, -1) - p < _TOP_P, ranked, jnp.inf).min(-1, keepdims=True)


def _sample(shape: tuple[int, int]) -> Workload:
    def plain(key: jax.Array, z: jax.Array) -> jax.Array:
        return jax.random.categorical(key, jnp.where(z >= _nucleus_floor(z), z, -jnp.inf))

    def is_in_nucleus(tokens: jax.Array, key: jax.Array, z: jax.Array) -> jax.Array:
        return jnp.take_along_axis(z, tokens[:, None], -1) >= _nucleus_floor(z) - 1e-3

    def arguments() -> tuple[jax.Array, ...]:
        return jax.random.key(1), 3 * normal(shape, f32)

    ours = partial(jk.sample, top_p=_TOP_P)
    return Workload("sample", "top_p", shape, f32, ours, [plain], arguments, view=is_in_nucleus)


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if on_gpu:
        for shape in (16384, 576, 49152), (8192, 2304, 256000), (32768, 2560, 128256):
            yield _linear_loss(shape, bf16)
        yield from (_top_k((count, 128256), 50) for count in (1, 256))
        yield from (_top_k((2**20, 64), 8), _top_k((16384, 2048), 32), _top_k((1, 2**27), 1000))
        yield from map(_sample, [(1, 128256), (256, 128256), (256, 50257), (65536, 256)])
    else:
        yield _linear_loss((2048, 128, 16384), f32)
        yield from (_top_k((16, 128256), 50), _top_k((16384, 64), 8), _sample((8, 50257)))
