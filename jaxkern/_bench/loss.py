"""Workloads for the losses."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern._bench.workload import Workload, bf16, f32, integers, normal


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    z = logits.astype(f32)
    return jax.nn.logsumexp(z, -1) - jnp.take_along_axis(z, labels[:, None], -1)[:, 0]


def _loss(rows: int, classes: int, dtype: DTypeLike) -> Workload:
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


def _linear_loss(shape: tuple[int, int, int], dtype: DTypeLike) -> Workload:
    tokens, width, vocabulary = shape

    def arguments() -> tuple[jax.Array, ...]:
        weight = 0.02 * normal((width, vocabulary), dtype)
        return normal((tokens, width), dtype), weight, integers((tokens,), vocabulary)

    def plain(hidden: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
        return cross_entropy(hidden @ weight, labels).mean()

    return Workload(
        op="linear_cross_entropy",
        mode="value_and_grad",
        shape=shape,
        dtype=dtype,
        ours=jax.value_and_grad(partial(jk.linear_cross_entropy, reduction="mean"), (0, 1)),
        plain=[jax.value_and_grad(plain, (0, 1))],
        arguments=arguments,
        flops=6 * tokens * width * vocabulary,
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if on_gpu:
        losses = [
            (16384, 50257, bf16),
            (8192, 128256, bf16),
            (64, 128256, bf16),
            (8192, 32000, f32),
        ]
        linear_losses = [(16384, 576, 49152), (8192, 2304, 256000), (32768, 2560, 128256)]
    else:
        losses = [(256, 50257, f32), (256, 50257, bf16)]
        linear_losses = [(2048, 128, 16384)]
    for loss in losses:
        value = _loss(*loss)
        yield from (value, _with_gradient(value))
    yield _loss(*losses[0]).jvp()
    for shape in linear_losses:
        yield _linear_loss(shape, bf16 if on_gpu else f32)
