"""Workloads for the sequence ops. The plain side is the best that JAX offers for each."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

import jaxkern as jk
from jaxkern._bench.peers import jax_libraries, torch_libraries
from jaxkern._bench.workload import Function, Workload, bf16, f32, normal, widened


def tree_scan(a: jax.Array, b: jax.Array) -> jax.Array:
    return lax.associative_scan(lambda f, g: (f[0] * g[0], g[0] * f[1] + g[1]), (a, b), axis=1)[1]


def loop_scan(a: jax.Array, b: jax.Array) -> jax.Array:
    series = a.swapaxes(0, 1), b.swapaxes(0, 1)
    _, h = lax.scan(lambda h, ab: (ab[0] * h + ab[1],) * 2, 0 * b[:, 0], series, unroll=16)
    return h.swapaxes(0, 1)


def tree_selective_scan(*args: jax.Array) -> jax.Array:
    x, dt, A, B, C = (array.astype(f32) for array in args)
    h = tree_scan(jnp.exp(dt[..., None] * A), (dt * x)[..., None] * B[:, :, None])
    return (h * C[:, :, None]).sum(-1).astype(args[0].dtype)


def loop_selective_scan(
    x: jax.Array, dt: jax.Array, A: jax.Array, B: jax.Array, C: jax.Array, unroll: int = 8
) -> jax.Array:
    def step(h: jax.Array, inputs: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        u, dt, B, C = (array.astype(f32) for array in inputs)
        h = jnp.exp(dt[..., None] * A) * h + (dt * u)[..., None] * B[:, None]
        return h, (h * C[:, None]).sum(-1).astype(x.dtype)

    series = [array.swapaxes(0, 1) for array in (x, dt, B, C)]
    _, y = lax.scan(step, jnp.zeros((len(x), *A.shape), f32), series, unroll=unroll)
    return y.swapaxes(0, 1)


ON_CPU: list[Function] = [
    tree_selective_scan,
    loop_selective_scan,
    partial(loop_selective_scan, unroll=1),
]


def _chunked_selective_scan(*args: jax.Array) -> jax.Array:
    with jk.implementation("reference"):
        return jk.selective_scan(*args)[0]


def shifted_convolution(
    x: jax.Array, weight: jax.Array, bias: ArrayLike = 0, activation: str | None = "silu"
) -> jax.Array:
    padded = jnp.pad(x, ((0, 0), (len(weight) - 1, 0), (0, 0)))
    taps = [widened(padded[:, k : k + x.shape[1]]) * weight[k] for k in range(len(weight))]
    y = sum(taps[1:], taps[0]) + bias
    return (jax.nn.silu(y) if activation else y).astype(x.dtype)


def _grouped_convolution(x: jax.Array, weight: jax.Array) -> jax.Array:
    z = lax.conv_general_dilated(
        x,
        weight[:, None],
        window_strides=[1],
        padding=[(len(weight) - 1, 0)],
        dimension_numbers=("NWC", "WIO", "NWC"),
        feature_group_count=x.shape[-1],
    )
    return jax.nn.silu(z)


def _linear_scan(shape: tuple[int, int, int], has_loop: bool) -> Iterator[Workload]:
    def arguments() -> tuple[jax.Array, ...]:
        return jax.nn.sigmoid(normal(shape, f32)), normal(shape, f32)

    def ours(a: jax.Array, b: jax.Array) -> jax.Array:
        return jk.linear_scan(a, b, axis=1)

    plain = [tree_scan, loop_scan] if has_loop else [tree_scan]
    value = Workload("linear_scan", "fwd", shape, f32, ours, plain, arguments)
    yield value
    # The gradient writes h, and reads it back along with a.
    yield dataclasses.replace(value.vjp(), extra_bytes=3 * 4 * math.prod(shape))


def selective_scan_arguments(
    shape: tuple[int, int, int, int], dtype: DTypeLike
) -> tuple[jax.Array, ...]:
    batch, steps, channels, states = shape
    x, dt = (normal((batch, steps, channels), dtype) for _ in range(2))
    B, C = (normal((batch, steps, states), dtype) for _ in range(2))
    return x, jax.nn.softplus(dt), -jnp.exp(normal((channels, states), f32)), B, C


def _selective_scan(
    shape: tuple[int, int, int, int], dtype: DTypeLike, plain: Sequence[Function]
) -> Iterator[Workload]:
    def ours(*args: jax.Array) -> jax.Array:
        return jk.selective_scan(*args)[0]

    arguments = partial(selective_scan_arguments, shape, dtype)
    peers = [jax_libraries.peer(jax_libraries.selective_scan), torch_libraries.SELECTIVE_SCAN]
    value = Workload("selective_scan", "fwd", shape, dtype, ours, plain, arguments, peers=peers)
    yield dataclasses.replace(value, exponentials=math.prod(shape))
    yield dataclasses.replace(value.vjp(), exponentials=3 * math.prod(shape))


def _decoding_step(batch: int, channels: int, states: int) -> Workload:
    def arguments() -> tuple[jax.Array, ...]:
        shape = batch, 1, channels, states
        return normal((batch, channels, states), f32), *selective_scan_arguments(shape, bf16)

    def ours(h: jax.Array, *args: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jk.selective_scan(*args, initial=h)

    def plain(h: jax.Array, *args: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, dt, A, B, C = (array.astype(f32) for array in args)
        h = jnp.exp(dt.mT * A) * h + (dt * x).mT * B
        return (h * C).sum(-1)[:, None].astype(bf16), h

    shape = batch, channels, states
    return Workload("selective_scan", "decode", shape, bf16, ours, [plain], arguments)


def _convolution(
    shape: tuple[int, int, int], dtype: DTypeLike, plain: Sequence[Function]
) -> Iterator[Workload]:
    def arguments() -> tuple[jax.Array, ...]:
        return normal(shape, dtype), normal((4, shape[-1]), dtype)

    def ours(x: jax.Array, weight: jax.Array) -> jax.Array:
        return jk.causal_conv1d(x, weight, activation="silu")[0]

    peers = [jax_libraries.peer(jax_libraries.convolution)]
    value = Workload("causal_conv1d", "fwd", shape, dtype, ours, plain, arguments, peers=peers)
    yield from (value, value.vjp())


def workloads(on_gpu: bool) -> Iterator[Workload]:
    tree_and_loop = tree_selective_scan, loop_selective_scan
    if not on_gpu:
        yield from _linear_scan((4, 1024, 512), has_loop=True)
        yield from _linear_scan((1, 32768, 64), has_loop=True)
        yield from _selective_scan((2, 512, 256, 16), f32, ON_CPU)
        yield from _convolution((4, 512, 1024), f32, [shifted_convolution])
        return
    yield from _linear_scan((8, 8192, 1536), has_loop=True)
    yield from _linear_scan((1, 2**20, 64), has_loop=False)
    yield from _selective_scan((8, 2048, 1536, 16), bf16, tree_and_loop)
    yield from _selective_scan((1, 16384, 1536, 16), bf16, [tree_selective_scan])
    yield from _selective_scan((1024, 16, 1536, 16), bf16, tree_and_loop)
    yield from _selective_scan((8, 2048, 1536, 64), bf16, [_chunked_selective_scan])
    yield _decoding_step(64, 1536, 16)
    # Ten times the length: only a chunked scan fits in memory.
    yield from _selective_scan((8, 20480, 1536, 16), bf16, [_chunked_selective_scan])
    yield from _convolution((8, 4096, 4096), bf16, [shifted_convolution, _grouped_convolution])
    yield from _convolution((8, 2048, 1535), bf16, [shifted_convolution])
