"""Workloads for linear layers."""

from collections.abc import Iterator

import jax
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern._bench.norm import rms_norm
from jaxkern._bench.workload import Workload, bf16, f32, normal


def _gated_layer(shape: tuple[int, int, int], dtype: DTypeLike) -> Workload:
    """The first half of a transformer's feed-forward block."""
    rows, inputs, outputs = shape

    def arguments() -> tuple[jax.Array, ...]:
        weights = (normal((inputs, outputs), dtype) * inputs**-0.5 for _ in range(2))
        return normal((rows, inputs), dtype), normal((inputs,), dtype), *weights

    def plain(x: jax.Array, norm: jax.Array, gate: jax.Array, up: jax.Array) -> jax.Array:
        x = rms_norm(x, norm)
        return jax.nn.silu(x @ gate) * (x @ up)

    return Workload(
        op="linear",
        mode="fwd norm and swiglu",
        shape=shape,
        dtype=dtype,
        ours=lambda x, norm, *weights: jk.linear(x, weights, norm=norm, activation="swiglu"),
        plain=[plain],
        arguments=arguments,
        flops=4 * rows * inputs * outputs,
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    yield (
        _gated_layer((16384, 4096, 14336), bf16) if on_gpu else _gated_layer((512, 256, 1024), f32)
    )
