"""Workloads for the ops that reduce rows: norms, softmax and losses."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxkern as jk
from jaxkern._bench.workload import Workload, integers, normal

bf16, f32 = jnp.bfloat16, jnp.float32


def rms_norm(x: jax.Array, weight: jax.Array, eps: float = 1e-6) -> jax.Array:
    y = x.astype(f32)
    return (y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + eps) * weight).astype(x.dtype)


def _layer_norm(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    y = x.astype(f32)
    return (rms_norm(y - y.mean(-1, keepdims=True), weight, 1e-5) + bias).astype(x.dtype)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    z = logits.astype(f32)
    return jax.nn.logsumexp(z, -1) - jnp.take_along_axis(z, labels[:, None], -1)[:, 0]


def _norm(op: str, rows: int, width: int, dtype: Any) -> Workload:
    plain, parameters = (rms_norm, 1) if op == "rms_norm" else (_layer_norm, 2)

    def arguments() -> tuple[jax.Array, ...]:
        return normal((rows, width), dtype), *(normal((width,), dtype) for _ in range(parameters))

    return Workload(op, "fwd", (rows, width), dtype, getattr(jk, op), [plain], arguments)


def _softmax(rows: int, width: int, dtype: Any) -> Workload:
    def plain(x: jax.Array) -> jax.Array:
        return jax.nn.softmax(x.astype(f32)).astype(x.dtype)

    shape = (rows, width)
    return Workload(
        "softmax", "fwd", shape, dtype, jk.softmax, [plain], lambda: (normal(shape, dtype),)
    )


def _loss(rows: int, classes: int, dtype: Any) -> Workload:
    def arguments() -> tuple[jax.Array, ...]:
        return normal((rows, classes), dtype), integers((rows,), classes)

    shape = (rows, classes)
    return Workload(
        "cross_entropy", "fwd", shape, dtype, jk.cross_entropy, [cross_entropy], arguments
    )


def _with_gradient(loss: Workload) -> Workload:
    both = loss.derived(
        "value_and_grad", lambda f: jax.value_and_grad(lambda *a: f(*a).mean()), loss.arguments
    )
    second_read = loss.shape[0] * loss.shape[1] * jnp.dtype(loss.dtype).itemsize
    return dataclasses.replace(both, extra_bytes=second_read)


def workloads(on_gpu: bool) -> Iterator[Workload]:
    """Common model shapes first, then an odd width, a small batch and float32."""
    if on_gpu:
        near = [(32768, 4095, bf16), (2048, 4096, bf16), (16384, 4096, f32)]
        rms = [(2**20, 128, bf16), (131072, 768, bf16), (32768, 4096, bf16), (8192, 16384, bf16)]
        norms = {"rms_norm": rms + near, "layer_norm": rms[1:3] + near}
        softmaxes = [(32768, 4096), (4096, 32768), (4096, 131072), (4096, 50257), (2**20, 128)]
        losses = [
            (16384, 50257, bf16),
            (8192, 128256, bf16),
            (64, 128256, bf16),
            (8192, 32000, f32),
        ]
    else:
        shapes = [(16384, 128, f32), (4096, 768, f32), (4096, 768, bf16)]
        norms = {"rms_norm": shapes, "layer_norm": shapes[1:]}
        softmaxes = [(16384, 128), (64, 50257)]
        losses = [(256, 50257, f32), (256, 50257, bf16)]

    for op, shapes in norms.items():
        for shape in shapes:
            value = _norm(op, *shape)
            yield from (value, value.vjp())
        yield _norm(op, *rms[2] if on_gpu else shapes[-1]).jvp()
    for rows, width in softmaxes:
        value = _softmax(rows, width, bf16 if on_gpu else f32)
        yield from (value, value.vjp())
    for shape in losses:
        value = _loss(*shape)
        yield from (value, _with_gradient(value))
    yield _loss(*losses[0]).jvp()
