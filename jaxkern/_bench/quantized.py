"""Workloads for quantised weights. Plain JAX has the same weights in bfloat16.

On the codes XLA is slower still, since it writes out a whole weight before it multiplies.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from jaxkern._bench.workload import Workload, bf16, f32, normal


def _both(shape: tuple[int, ...], format: str) -> tuple[jk.Quantized, jax.Array]:
    weight = jk.quantize(normal(shape, bf16) * shape[-2] ** -0.5, format)
    return weight, weight.dequantize()


def _dense_bytes(*shapes: tuple[int, ...]) -> int:
    return sum(math.prod(shape) for shape in shapes) * jnp.dtype(bf16).itemsize


def linear(
    format: str, rows: int, inputs: int, outputs: int, is_gradient: bool = False
) -> Workload:
    """The value, or the gradient of the input alone."""

    def arguments() -> tuple[Any, ...]:
        return normal((rows, outputs if is_gradient else inputs), bf16), *_both(
            (inputs, outputs), format
        )

    def ours(x: jax.Array, weight: jk.Quantized, dense: jax.Array) -> jax.Array:
        if not is_gradient:
            return jk.linear(x, weight)
        like = jax.ShapeDtypeStruct((rows, inputs), bf16)
        return jax.linear_transpose(lambda x: jk.linear(x, weight), like)(x)[0]

    return Workload(
        op=f"linear on {format}",
        mode="vjp" if is_gradient else "fwd",
        shape=(rows, inputs, outputs),
        dtype=bf16,
        ours=ours,
        plain=[lambda x, weight, dense: x @ (dense.T if is_gradient else dense)],
        arguments=arguments,
        extra_bytes=-_dense_bytes((inputs, outputs)),
        flops=2 * rows * inputs * outputs,
    )


def moe(format: str, tokens: int, features: int, width: int, experts: int, top: int) -> Workload:
    """The other side is `moe` in bfloat16, which is faster than any plain JAX."""

    def arguments() -> tuple[Any, ...]:
        gates, ids = jax.lax.top_k(jax.nn.softmax(normal((tokens, experts), f32)), top)
        shapes = (experts, features, 2 * width), (experts, width, features)
        quantized, dense = zip(*(_both(shape, format) for shape in shapes), strict=True)
        return normal((tokens, features), bf16), quantized, dense, ids, gates

    return Workload(
        op=f"moe on {format}",
        mode="fwd",
        shape=(tokens, features, width, experts, top),
        dtype=bf16,
        ours=lambda x, quantized, dense, *routing: jk.moe(x, *quantized, *routing),
        plain=[lambda x, quantized, dense, *routing: jk.moe(x, *dense, *routing)],
        arguments=arguments,
        has_floor=False,
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if not on_gpu:
        yield linear("int4", 16, 1024, 4096)
        return
    sizes = 4096, 24576
    for rows in 1, 16, 128, 8192:
        yield linear("int4", rows, *sizes)
    for rows in 16, 8192:
        yield linear("int4", rows, *sizes, is_gradient=True)
    for format in "nf4", "mxfp4", "int8", "fp8":
        yield linear(format, 1, *sizes)
        yield linear(format, 16, *sizes)
    for format in "int4", "mxfp4":
        yield moe(format, 8, 2048, 768, 128, 8)
