"""Workloads for steps of generation. Each runs many, since the bench donates no cache."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern._bench.workload import Function, Workload, bf16, f32, normal

STEPS = 100
_LATENT_VALUES = 512


def _repeated(step: Function, steps: int) -> Function:
    """`step(x, state, *others)` gives a result and the next state. Only the last result is kept."""

    def run(x: jax.Array, state: Any, *others: jax.Array) -> jax.Array:
        def body(_: jax.Array, carry: Any) -> Any:
            x, _, state = lax.optimization_barrier(carry)
            return x, *step(x, state, *others)

        first = jnp.zeros_like(jax.eval_shape(step, x, state, *others)[0])
        return lax.fori_loop(0, steps, body, (x, first, state))[1]

    return run


def _cache(
    mode: str,
    shape: tuple[int, int, int, int, int],
    steps: int,
    tokens: int = 1,
    page: int = 0,
    stored: DTypeLike = bf16,
) -> Workload:
    """The sequences fill from half of their cache to all of it. Plain JAX's cache is contiguous."""
    batch, room, heads, key_heads, width = shape
    value_size = _LATENT_VALUES if width > _LATENT_VALUES else None
    lengths = np.linspace(room // 2, room - tokens, batch).astype(np.int32)
    order = np.random.default_rng(0).permutation(batch * room // (page or room))

    def arguments() -> tuple[Any, ...]:
        parts = range(1 if value_size else 2)
        cache = [normal((batch, room, key_heads, width), bf16).astype(stored) for _ in parts]
        return normal((batch, tokens, heads, width), bf16), cache, jnp.array(lengths)

    def ours(q: jax.Array, cache: Any, lengths: jax.Array, table: jax.Array | None) -> Any:
        k = q[:, :, :key_heads]
        options: dict[str, Any] = {"page_table": table, "value_size": value_size}
        out, cache = jk.cached_attention(
            q,
            k,
            None if value_size else k,
            (cache[0], None if value_size else cache[1]),
            lengths,
            **options,
        )
        return out, jax.tree.leaves(cache)

    def on_pages(q: jax.Array, cache: Any, lengths: jax.Array) -> jax.Array:
        if not page:
            return _repeated(ours, steps)(q, cache, lengths, None)
        pages = [x.reshape(-1, page, key_heads, width)[np.argsort(order)] for x in cache]
        return _repeated(ours, steps)(q, pages, lengths, jnp.array(order.reshape(batch, -1)))

    def plain(q: jax.Array, cache: Any, lengths: jax.Array) -> Any:
        positions = lengths[:, None] + jnp.arange(tokens)
        new = q[:, :, :key_heads].astype(stored)
        cache = [x.at[jnp.arange(batch)[:, None], positions].set(new) for x in cache]
        keys, values = cache[0].astype(bf16), cache[-1].astype(bf16)
        grouped = q.reshape(batch, tokens, key_heads, -1, width)
        scores = jnp.einsum("btkgd,bskd->bktgs", grouped, keys, preferred_element_type=f32)
        is_seen = jnp.arange(room) <= positions[:, None, :, None, None]
        weights = jax.nn.softmax(jnp.where(is_seen, scores * width**-0.5, -1e30)).astype(bf16)
        # Slicing a latent cache would copy it, so the result is sliced instead.
        out = jnp.einsum("bktgs,bskd->btkgd", weights, values)[..., :value_size]
        return out.reshape(batch, tokens, heads, -1), cache

    slot_bytes = key_heads * width * jnp.dtype(stored).itemsize * (1 if value_size else 2)
    return Workload(
        op="cached_attention",
        mode=f"{steps} steps, {mode}",
        shape=shape,
        dtype=bf16,
        ours=on_pages,
        plain=[_repeated(plain, steps)],
        arguments=arguments,
        extra_bytes=steps * int(lengths.sum()) * slot_bytes,
        flops=2 * steps * int(lengths.sum()) * tokens * heads * (width + (value_size or width)),
    )


def _step(is_delta: bool, shape: tuple[int, int, int, int, int], steps: int) -> Workload:
    """A layer's convolution, and then the delta rule or Mamba-2."""
    batch, key_heads, heads, key_width, width = shape
    sizes = [key_heads * key_width] * 2 + [heads * width]

    def arguments() -> tuple[Any, ...]:
        state = normal((batch, 3, sum(sizes)), bf16), normal((batch, heads, key_width, width), f32)
        gates = -abs(normal((batch, 1, heads), f32))
        return normal((batch, 1, sum(sizes)), bf16), state, normal((4, sum(sizes)), bf16) / 2, gates

    def split(x: jax.Array) -> list[jax.Array]:
        parts = zip(lax.split(x, sizes, 2), (key_width, key_width, width), strict=True)
        return [y.reshape(batch, 1, -1, n) for y, n in parts]

    def ours(x: jax.Array, state: Any, weight: jax.Array, gates: jax.Array) -> Any:
        x, inputs = jk.causal_conv1d(x, weight, activation="silu", initial=state[0])
        rule = functools.partial(jk.gated_delta_rule, beta=jnp.exp(gates), normalize_qk=True)
        q, k, v = split(x)
        out, memory = (rule if is_delta else jk.linear_attention)(q, k, v, gates, initial=state[1])
        return out, (inputs, memory)

    def plain(x: jax.Array, state: Any, weight: jax.Array, gates: jax.Array) -> Any:
        inputs = jnp.concatenate([state[0], x], 1)
        mixed = jax.nn.silu((inputs.astype(f32) * weight).sum(1, keepdims=True)).astype(bf16)
        q, k, v = (y[:, 0].astype(f32) for y in split(mixed))
        if is_delta:
            q, k = (y * lax.rsqrt((y * y).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
        q, k = (y.repeat(heads // key_heads, 1)[..., None] for y in (q, k))
        decay = jnp.exp(gates[:, 0, :, None])
        memory = state[1] * decay[..., None]
        memory += k * (decay * (v - (k * memory).sum(2)) if is_delta else v)[:, :, None]
        return ((q * memory).sum(2) * key_width**-0.5)[:, None].astype(bf16), (
            inputs[:, 1:],
            memory,
        )

    return Workload(
        op="gated_delta_rule" if is_delta else "linear_attention",
        mode=f"{steps} steps with the convolution",
        shape=shape,
        dtype=bf16,
        ours=_repeated(ours, steps),
        plain=[_repeated(plain, steps)],
        arguments=arguments,
        extra_bytes=steps * 8 * batch * heads * key_width * width,
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if not on_gpu:
        yield _cache("pages of 16", (4, 512, 4, 2, 64), 4, page=16)
        return
    yield _cache("latent", (64, 8192, 16, 1, 576), STEPS)
    yield _cache("latent", (64, 8192, 128, 1, 576), STEPS)
    yield _cache("pages of 16", (64, 8192, 32, 8, 128), STEPS, page=16)
    yield _cache("float8", (64, 8192, 32, 8, 128), STEPS, stored=jnp.float8_e4m3fn)
    yield _cache("wide heads", (64, 8192, 16, 4, 256), STEPS)
    yield _cache("large groups", (64, 8192, 64, 4, 128), STEPS)
    yield _cache("4 queries", (64, 8192, 32, 8, 128), STEPS, tokens=4)
    for batch in 1, 64:
        yield _step(True, (batch, 16, 32, 128, 128), STEPS)
        yield _step(False, (batch, 1, 64, 128, 64), STEPS)
