"""Workloads for linear attention and the delta rule, and their fastest forms in plain JAX.

The baselines do all that needs no state for every chunk at once, with 16-bit matmul operands.
Inside them, arrays are `[chunks, batch, heads, steps, width]`.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern._bench.peers import jax_libraries, torch_libraries
from jaxkern._bench.workload import TF32_TOLERANCE, Function, Workload, bf16, f32, normal

_matmul = partial(jnp.matmul, preferred_element_type=f32)
# For transposed operands: the gradient of a matmul with `.mT` makes transposed copies.
_einsum = partial(jnp.einsum, preferred_element_type=f32)


def _to_chunks(x: jax.Array, size: int) -> jax.Array:
    batch, steps, heads = x.shape[:3]
    return x.reshape(batch, steps // size, size, heads, -1).transpose(1, 0, 3, 2, 4)


def _from_chunks(x: jax.Array) -> jax.Array:
    return lax.collapse(x.transpose(1, 0, 3, 2, 4), 1, 3)


def _decayed_products(rows: jax.Array, keys: jax.Array, cumulative: jax.Array) -> jax.Array:
    """`rows_i . keys_j`, decayed from step j to step i, for j <= i."""
    is_causal = jnp.tri(keys.shape[-2], dtype=bool)
    if cumulative.shape[-1] == 1:
        exponents = jnp.where(is_causal, cumulative - cumulative.mT, -jnp.inf)
        return _einsum("...ik,...jk->...ij", rows, keys) * jnp.exp(exponents)

    @jax.checkpoint
    def by_channel(rows: jax.Array, keys: jax.Array, cumulative: jax.Array) -> jax.Array:
        exponents = cumulative[..., None, :] - cumulative[..., None, :, :]
        decays = jnp.exp(jnp.where(is_causal[..., None], exponents, -jnp.inf))
        return jnp.sum(rows[..., None, :] * keys[..., None, :, :] * decays, -1)

    return by_channel(rows.astype(f32), keys.astype(f32), cumulative)


def chunked_delta_rule(*args: jax.Array, size: int = 64, by_series: bool = True) -> jax.Array:
    """`gated_delta_rule(q, k, v, log_decay, beta, scale=1)[0]`, with one key head for each head.

    `by_series` inverts by repeated squaring instead of a solve. It is unstable for repeated keys.
    """
    q, k, v, log_decay, beta = (_to_chunks(x, size) for x in args)
    dtype, identity = v.dtype, jnp.eye(size)
    cumulative = log_decay.cumsum(-2)
    total = cumulative[..., -1:, :]
    power = -jnp.tril(beta * _decayed_products(k, k, cumulative), -1)
    if by_series:
        inverse = identity + power
        for _ in range(size.bit_length() - 2):
            power = power @ power
            inverse += inverse @ power
    else:
        right = jnp.broadcast_to(identity, power.shape)
        inverse = lax.linalg.triangular_solve(
            identity - power, right, left_side=True, lower=True, unit_diagonal=True
        )
    inverse = (inverse * beta.mT).astype(dtype)

    def advance(state: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
        values, read_keys, update_keys, decay = chunk
        rounded = state.astype(dtype)
        update = (values - _matmul(read_keys, rounded)).astype(dtype)
        return decay * state + _einsum("bhtk,bhtv->bhkv", update_keys, update), (rounded, update)

    def decayed(x: jax.Array, exponents: jax.Array) -> jax.Array:
        return (x * jnp.exp(exponents)).astype(dtype)

    chunks = inverse @ v, inverse @ decayed(k, cumulative), decayed(k, total - cumulative)
    zeros = jnp.zeros((*k.shape[1:3], k.shape[-1], v.shape[-1]), f32)
    _, (states, updates) = lax.scan(advance, zeros, (*chunks, jnp.exp(total).mT), unroll=4)
    scores = _decayed_products(q, k, cumulative).astype(dtype)
    out = _matmul(decayed(q, cumulative), states) + _matmul(scores, updates)
    return _from_chunks(out.astype(dtype))


def chunked_mamba2(*args: jax.Array, size: int = 128) -> jax.Array:
    """`linear_attention(q, k, v, log_decay, scale=1)[0]` with one key head, and no loop."""
    q, k, v, log_decay = (_to_chunks(x, size) for x in args)
    dtype, cumulative = v.dtype, log_decay.cumsum(-2)
    total = cumulative[..., -1:, :]
    within = _matmul(_decayed_products(q, k, cumulative).astype(dtype), v)
    decayed_values = (v * jnp.exp(total - cumulative)).astype(dtype)
    increments = _einsum("cbtk,cbhtv->cbhkv", k[:, :, 0], decayed_values).astype(dtype)
    at_end = total[..., 0, 0].cumsum(0)
    exponents = (at_end - total[..., 0, 0])[:, None] - at_end
    is_earlier = jnp.tri(len(v), k=-1, dtype=bool)[..., None, None]
    carried = jnp.exp(jnp.where(is_earlier, exponents, -jnp.inf)).astype(dtype)
    states = jnp.einsum("cebh,ebhkv->cbhkv", carried, increments)
    across = _einsum("cbtk,cbhkv->cbhtv", q[:, :, 0], states) * jnp.exp(cumulative)
    return _from_chunks((within + across).astype(dtype))


def arguments(
    shape: tuple[int, ...], dtype: DTypeLike, key_heads: int = 0, by_channel: bool = False
) -> tuple[jax.Array, ...]:
    """For a shape of batch, steps, heads, key width and value width."""
    *leading, heads, key_width, value_width = shape
    q, k = (normal((*leading, key_heads or heads, key_width), f32) for _ in range(2))
    q, k = ((x / jnp.linalg.norm(x, axis=-1, keepdims=True)).astype(dtype) for x in (q, k))
    log_decay = jax.nn.log_sigmoid(normal(shape[: 3 + by_channel], f32) + 3)
    beta = jax.nn.sigmoid(normal(shape[:3], f32))
    return q, k, normal((*leading, heads, value_width), dtype), log_decay, beta


def _delta_rule(
    shape: tuple[int, ...], dtype: DTypeLike, size: int, by_channel: bool = False
) -> Workload:
    # On a CPU, a solve of this many matrices can deadlock XLA's thread pool.
    by_series = [True] if jax.default_backend() == "cpu" else [True, False]
    return Workload(
        op="gated_delta_rule",
        mode="fwd by channel" if by_channel else "fwd",
        shape=shape,
        dtype=dtype,
        ours=lambda *args: jk.gated_delta_rule(*args, scale=1)[0],
        plain=[partial(chunked_delta_rule, size=size, by_series=flag) for flag in by_series],
        arguments=partial(arguments, shape, dtype, by_channel=by_channel),
        tolerance=TF32_TOLERANCE if dtype == f32 else None,
        peers=[jax_libraries.peer(jax_libraries.delta_rule), torch_libraries.DELTA_RULE],
    )


def _mamba2(shape: tuple[int, ...], dtype: DTypeLike) -> Workload:
    return Workload(
        op="linear_attention",
        mode="fwd",
        shape=shape,
        dtype=dtype,
        ours=lambda *args: jk.linear_attention(*args, scale=1)[0],
        plain=[partial(chunked_mamba2, size=size) for size in (128, 256)],
        arguments=lambda: arguments(shape, dtype, key_heads=1)[:4],
        tolerance=TF32_TOLERANCE if dtype == f32 else None,
        peers=[jax_libraries.peer(jax_libraries.mamba2), torch_libraries.MAMBA2],
    )


def _with_tangent(value: Workload) -> Workload:
    def transform(f: Function) -> Function:
        return lambda primals, tangents: jax.jvp(f, primals, tangents)

    return value.derived("jvp", transform, lambda: (value.arguments(), value.arguments()))


def _decoding(batch: int, heads: int, width: int, steps: int = 32) -> Workload:
    """Steps in a loop, which updates its state in place as a donating call does."""

    def plain(*args: jax.Array, initial: jax.Array, scale: float) -> tuple[jax.Array, jax.Array]:
        q, k, v, log_decay, beta = (x[:, 0, ..., None].astype(f32) for x in args)
        state = jnp.exp(log_decay)[..., None] * initial
        state += k * (beta[..., None] * (v.mT - jnp.sum(k * state, -2, keepdims=True)))
        return scale * jnp.sum(q * state, -2)[:, None].astype(bf16), state

    def loop(rule: Function, *args: jax.Array) -> jax.Array:
        def step(_: int, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            out, state = carry
            return rule(*args[:2], out, *args[3:], initial=state, scale=1)

        zeros = jnp.zeros((batch, heads, width, width), f32)
        return lax.fori_loop(0, steps, step, (args[2], zeros), unroll=True)[1]

    shape = batch, 1, heads, width, width
    return Workload(
        op="gated_delta_rule",
        mode=f"{steps} decoding steps",
        shape=shape,
        dtype=bf16,
        ours=partial(loop, jk.gated_delta_rule),
        plain=[partial(loop, plain)],
        arguments=partial(arguments, shape, bf16),
        extra_bytes=2 * steps * 4 * batch * heads * width**2,
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if on_gpu:
        shape = 4, 4096, 32, 128, 128
        values = [
            _delta_rule(shape, bf16, 64),
            _delta_rule((1, 32768, 16, 128, 128), bf16, 128),
            _delta_rule(shape, bf16, 32, by_channel=True),
            _mamba2((4, 4096, 64, 128, 64), bf16),
            _mamba2((4, 2048, 32, 256, 64), bf16),
            _mamba2((4, 2048, 32, 128, 64), f32),
            _delta_rule((4, 2048, 16, 128, 128), f32, 64),
            _delta_rule((4, 2048, 8, 256, 512), bf16, 64),
        ]
    else:
        shape = 1, 1024, 4, 64, 64
        values = [
            _delta_rule(shape, f32, 64),
            _delta_rule(shape, f32, 32, by_channel=True),
            _mamba2((1, 1024, 8, 128, 64), f32),
        ]
    for value in values:
        yield value
        yield value.with_gradients()
    if on_gpu:
        yield _with_tangent(values[0])
        yield _decoding(64, 32, 128)
