"""Workloads for gradients derived from a user's kernel, each after the kernel's own row."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import lax

import jaxkern as jk
from jaxkern._bench.workload import Function, Workload, f32, normal, uniform

_THREADS = 256


def _plain_bilinear(image: jax.Array, points: jax.Array) -> jax.Array:
    corner = jnp.clip(jnp.floor(points).astype(int), 0, len(image) - 2)
    (row, column), (down, right) = corner.T, (points - corner).T

    def along(row: jax.Array) -> jax.Array:
        return (1 - right) * image[row, column] + right * image[row, column + 1]

    return (1 - down) * along(row) + down * along(row + 1)


def _plain_layer_norm(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5) * weight + bias


def _plain_forces(bodies: jax.Array) -> jax.Array:
    @jax.checkpoint
    def on(own: jax.Array) -> jax.Array:
        offsets = [bodies[:, axis] - own[axis] for axis in range(3)]
        pull = bodies[:, 3] * lax.rsqrt(sum(x * x for x in offsets) + 0.01) ** 3
        return jnp.stack([jnp.sum(pull * x) for x in offsets])

    return lax.map(on, bodies, batch_size=min(len(bodies), 4096))


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if not on_gpu:  # The emulator's times say nothing.
        return
    module = jk.Module.from_file(Path(__file__).with_suffix(".cu"))
    per_element = {"grid": lambda d: jk.cdiv(d.n, _THREADS), "block": _THREADS}

    def rows(
        kernel: Function, shape: tuple[int, ...], plain: Function, arguments: Function
    ) -> list[Workload]:
        mode = kernel.__name__
        value = Workload(
            "derived",
            f"{mode} fwd",
            shape,
            f32,
            kernel,
            [plain],
            arguments,
            tolerance=1e-3,
            has_floor=False,
        )
        return [value, dataclasses.replace(value.vjp(), mode=f"{mode} vjp")]

    yield from rows(
        module.kernel("bilinear", "image(h,w), points(n,2) -> samples(n)", **per_element),  # type: ignore[arg-type]
        (4096, 4096, 2**24),
        _plain_bilinear,
        lambda: (normal((4096, 4096), f32), 4095 * uniform((2**24, 2))),
    )
    signature = "x(m,n), weight(n), bias(n) -> y(m,n)"
    yield from rows(
        module.kernel(
            "layer_norm",
            signature,
            grid=lambda d: d.m,
            block=_THREADS,
            arguments="x, weight, bias, y, n",
        ),
        (32768, 1024),
        _plain_layer_norm,
        lambda: (normal((32768, 1024), f32), normal((1024,), f32), normal((1024,), f32)),
    )
    yield from rows(
        module.kernel("forces", "bodies(n,4) -> a(n,3)", shared_bytes=16 * _THREADS, **per_element),  # type: ignore[arg-type]
        (32768,),
        _plain_forces,
        lambda: (uniform((32768, 4)),),
    )
