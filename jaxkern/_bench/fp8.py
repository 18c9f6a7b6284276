"""Workloads in FP8, with their gradients. Plain JAX is bfloat16, which is faster than its FP8."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from jaxkern._bench.experts import moe_arguments
from jaxkern._bench.peers import torch_libraries
from jaxkern._bench.workload import Function, Workload, bf16, normal

_TOLERANCE = 0.15


def _with_gradients(fn: Function) -> Function:
    def passes(cotangent: jax.Array, *args: jax.Array) -> Any:
        y, pullback = jax.vjp(fn, *args)
        return y, pullback(cotangent)

    return passes


def _workload(
    op: str, mode: str, ours: Function, plain: Function, rows: int, *weights: tuple[int, ...]
) -> Workload:
    def arguments() -> tuple[Any, ...]:
        matrices = [normal(shape, bf16) * shape[-2] ** -0.5 for shape in weights]
        return (
            normal((rows, weights[-1][-1]), bf16),
            normal((rows, weights[0][-2]), bf16),
            *matrices,
        )

    return Workload(
        op,
        f"{mode}FP8 fwd+bwd",
        (rows, *weights[0]),
        bf16,
        _with_gradients(ours),
        [_with_gradients(plain)],
        arguments,
        tolerance=_TOLERANCE,
        has_floor=False,
    )


def _linear(rows: int, inputs: int, outputs: int) -> Workload:
    def ours(x: jax.Array, w: jax.Array) -> jax.Array:
        return jk.linear(x, w, precision="fp8")

    workload = _workload("linear", "", ours, jnp.dot, rows, (inputs, outputs))
    peers = [peer.transformed(_with_gradients) for peer in torch_libraries.SCALED_MATMULS]
    return dataclasses.replace(workload, peers=peers)


def _swiglu(rows: int, width: int, hidden: int) -> Workload:
    def ours(x: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        activated = jk.linear(x, up, activation="swiglu", precision="fp8")
        return jk.linear(activated, down, precision="fp8")

    def plain(x: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        gate, value = jnp.split(x @ up, 2, -1)
        return (jax.nn.silu(gate) * value) @ down

    weights = (width, 2 * hidden), (hidden, width)
    return _workload("linear", "SwiGLU block, ", ours, plain, rows, *weights)


def _ragged(rows: int, groups: int, inputs: int, outputs: int) -> Workload:
    def ours(x: jax.Array, w: jax.Array) -> jax.Array:
        return jk.ragged_dot(x, w, jnp.full(groups, rows // groups), precision="fp8")

    def plain(x: jax.Array, w: jax.Array) -> jax.Array:
        return (x.reshape(groups, -1, inputs) @ w).reshape(rows, outputs)

    return _workload("ragged_dot", "", ours, plain, rows, (groups, inputs, outputs))


def _moe(*shape: int) -> Workload:
    """Plain JAX is far slower than either, so this is against `moe` in bfloat16."""

    def layer(precision: str | None) -> Function:
        return lambda x, w_in, w_out, gates, ids: jk.moe(
            x, w_in, w_out, ids, gates, precision=precision
        )

    return Workload(
        "moe",
        "FP8 against moe in bf16, fwd",
        shape,
        bf16,
        layer("fp8"),
        [layer(None)],
        lambda: moe_arguments(shape, bf16),
        tolerance=_TOLERANCE,
        has_floor=False,
    ).with_gradients()


def workloads(on_gpu: bool) -> Iterator[Workload]:
    """A CPU has no FP8, so it could only be slower."""
    if on_gpu:
        yield _linear(16384, 4096, 12288)
        yield _swiglu(16384, 4096, 14336)
        yield _ragged(32768, 8, 4096, 7168)
        yield _moe(16384, 2048, 128, 768, 8)
        yield _moe(16384, 4096, 8, 14336, 2)
