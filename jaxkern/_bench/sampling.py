"""Workloads for `top_k` and `sample`."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

import jaxkern as jk
from jaxkern._bench.workload import Workload, f32, normal

_TOP_P = 0.9


def _top_k(shape: tuple[int, int], k: int) -> Workload:
    ours, plain = partial(jk.top_k, k=k), lambda x: tuple(lax.top_k(x, k))
    return Workload("top_k", str(k), shape, f32, ours, [plain], lambda: (normal(shape, f32),))


def nucleus_threshold(logits: jax.Array, top_p: float = _TOP_P) -> jax.Array:
    ranked = -jnp.sort(-logits)
    p = jax.nn.softmax(ranked)
    return jnp.where(jnp.cumsum(p, -1) - p < top_p, ranked, jnp.inf).min(-1, keepdims=True)


def _sample(shape: tuple[int, int]) -> Workload:
    def plain(key: jax.Array, z: jax.Array) -> jax.Array:
        return jax.random.categorical(key, jnp.where(z >= nucleus_threshold(z), z, -jnp.inf))

    def is_in_nucleus(tokens: jax.Array, key: jax.Array, z: jax.Array) -> jax.Array:
        return jnp.take_along_axis(z, tokens[:, None], -1) >= nucleus_threshold(z) - 1e-3

    def arguments() -> tuple[jax.Array, ...]:
        return jax.random.key(1), 3 * normal(shape, f32)

    ours = partial(jk.sample, top_p=_TOP_P)
    return Workload("sample", "top_p", shape, f32, ours, [plain], arguments, view=is_in_nucleus)


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if on_gpu:
        yield from (_top_k((count, 128256), 50) for count in (1, 256))
        yield from (_top_k((2**20, 64), 8), _top_k((16384, 2048), 32), _top_k((1, 2**27), 1000))
        yield from map(_sample, [(1, 128256), (256, 128256), (256, 50257), (65536, 256)])
    else:
        yield from (_top_k((16, 128256), 50), _top_k((16384, 64), 8), _sample((8, 50257)))
