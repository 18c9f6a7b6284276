"""Workloads for the norms and softmax."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

import jaxkern as jk
from jaxkern._bench.peers.torch_libraries import row_op
from jaxkern._bench.workload import Function, Workload, bf16, f32, normal, widened


def rms_norm(x: jax.Array, weight: ArrayLike = 1, eps: float = 1e-6) -> jax.Array:
    y = widened(x)
    return (y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + eps) * weight).astype(x.dtype)


def layer_norm(x: jax.Array, weight: ArrayLike = 1, bias: ArrayLike = 0) -> jax.Array:
    y = widened(x)
    return (rms_norm(y - y.mean(-1, keepdims=True), weight, 1e-5) + bias).astype(x.dtype)


def _norm(op: str, rows: int, width: int, dtype: DTypeLike) -> Workload:
    plain, parameters = (rms_norm, 1) if op == "rms_norm" else (layer_norm, 2)

    def arguments() -> tuple[jax.Array, ...]:
        return normal((rows, width), dtype), *(normal((width,), dtype) for _ in range(parameters))

    ours = getattr(jk, op)
    return Workload(op, "fwd", (rows, width), dtype, ours, [plain], arguments, peers=row_op(op))


def _fused(op: str, shape: tuple[int, int], dtype: DTypeLike) -> list[Workload]:
    """The value, and the value with gradients. Both terms of a sum have the same gradient."""
    is_add = op == "add_rms_norm"

    def plain(x: jax.Array, other: jax.Array, weight: jax.Array) -> Any:
        if is_add:
            return rms_norm(x + other, weight), x + other
        return (rms_norm(x.astype(f32), weight) * jax.nn.silu(other.astype(f32))).astype(x.dtype)

    def arguments() -> tuple[jax.Array, ...]:
        return normal(shape, dtype), normal(shape, dtype), normal(shape[1:], dtype)

    def with_cotangents() -> tuple[Any, ...]:
        cotangent = normal(shape, dtype)
        return arguments(), (cotangent, normal(shape, dtype)) if is_add else cotangent

    def both(f: Function) -> Function:
        def run(inputs: tuple[jax.Array, ...], cotangents: Any) -> Any:
            results, pullback = jax.vjp(f, *inputs)
            # In a model, other layers run between the two passes.
            results, pullback, cotangents = lax.optimization_barrier(
                (results, pullback, cotangents)
            )
            return results, pullback(cotangents)[is_add:]

        return run

    value = Workload(op, "fwd", shape, dtype, getattr(jk, op), [plain], arguments, peers=row_op(op))
    read_again = (1 if is_add else 2) * shape[0] * shape[1] * jnp.dtype(dtype).itemsize
    return [
        value,
        dataclasses.replace(
            value.derived("value_and_grad", both, with_cotangents), extra_bytes=read_again
        ),
    ]


def _softmax(rows: int, width: int, dtype: DTypeLike) -> Workload:
    def plain(x: jax.Array) -> jax.Array:
        return jax.nn.softmax(x.astype(f32)).astype(x.dtype)

    def arguments() -> tuple[jax.Array, ...]:
        return (normal((rows, width), dtype),)

    op = "softmax"
    return Workload(
        op, "fwd", (rows, width), dtype, jk.softmax, [plain], arguments, peers=row_op(op)
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    """Common model shapes first, then an odd width, a small batch and float32."""
    if on_gpu:
        nearby = [(32768, 4095, bf16), (2048, 4096, bf16), (16384, 4096, f32)]
        common = [(2**20, 128, bf16), (131072, 768, bf16), (32768, 4096, bf16), (8192, 16384, bf16)]
        norms = {"rms_norm": common + nearby, "layer_norm": common[1:3] + nearby}
        softmaxes = [(32768, 4096), (4096, 32768), (4096, 131072), (4096, 50257), (2**20, 128)]
    else:
        common = [(16384, 128, f32), (4096, 768, f32), (4096, 768, bf16)]
        norms = {"rms_norm": common, "layer_norm": common[1:]}
        softmaxes = [(16384, 128), (64, 50257)]

    for op, shapes in norms.items():
        for shape in shapes:
            value = _norm(op, *shape)
            yield from (value, value.vjp())
        yield _norm(op, *common[2]).jvp()
    for op in "add_rms_norm", "gated_rms_norm":
        yield from _fused(op, (16384, 4096), bf16) if on_gpu else _fused(op, (4096, 768), f32)
    for rows, width in softmaxes:
        value = _softmax(rows, width, bf16 if on_gpu else f32)
        yield from (value, value.vjp())
