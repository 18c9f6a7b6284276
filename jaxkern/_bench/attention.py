"""Workloads for attention. Plain is cuDNN wherever that can run, and XLA's elsewhere."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern._bench.workload import Function, Workload, normal


def _passes(
    shape: tuple[int, ...], dtype: DTypeLike, is_causal: bool, modes: str
) -> Iterator[Workload]:
    batch, length, heads, width = shape
    matmul_flops = 2 * batch * length**2 * heads * width // (1 + is_causal)
    ours = partial(jk.dot_product_attention, is_causal=is_causal)
    xla, cudnn = (
        partial(jax.nn.dot_product_attention, is_causal=is_causal, implementation=name)
        for name in ("xla", "cudnn")
    )
    best = cudnn if dtype == jnp.bfloat16 else xla

    def arguments(count: int) -> Function:
        return lambda: tuple(normal(shape, dtype) for _ in range(count))

    def gradient(f: Function) -> Function:
        return lambda *x: jax.vjp(f, *x[:3])[1](x[3])

    def with_gradient(f: Function) -> Function:
        return jax.value_and_grad(lambda *x: jnp.sum(f(*x).astype(jnp.float32) ** 2), (0, 1, 2))

    def with_tangent(f: Function) -> Function:
        return lambda *x: jax.jvp(f, x[:3], x[3:])

    # For each mode: its transform, the plain side, and its numbers of arguments and matmuls.
    table: dict[str, tuple[Function, Function, int, int]] = {
        "fwd": (lambda f: f, best, 3, 2),
        "vjp": (gradient, best, 4, 7),
        "value_and_grad": (with_gradient, best, 3, 7),
        "jvp": (with_tangent, xla, 6, 6),
    }
    for mode in modes.split():
        transform, plain, count, matmuls = table[mode]
        yield Workload(
            op="attention",
            mode=f"{mode} causal" if is_causal else mode,
            shape=shape,
            dtype=dtype,
            ours=transform(ours),
            plain=[transform(plain)],
            arguments=arguments(count),
            flops=matmuls * matmul_flops,
            tolerance=5e-3 if dtype == jnp.float32 else None,
        )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if not on_gpu:
        yield from _passes((1, 2048, 4, 64), jnp.float32, True, "fwd vjp jvp")
        return
    yield from _passes((4, 4096, 16, 128), jnp.bfloat16, True, "fwd vjp value_and_grad jvp")
    yield from _passes((4, 4096, 16, 64), jnp.bfloat16, False, "jvp")
    yield from _passes((256, 256, 12, 64), jnp.bfloat16, False, "jvp")
    yield from _passes((4, 4096, 16, 64), jnp.float32, True, "fwd vjp")
