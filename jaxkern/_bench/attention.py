"""Workloads for attention. Plain is cuDNN wherever that can run, and XLA's elsewhere."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern._bench.peers import jax_libraries, torch_libraries
from jaxkern._bench.workload import TF32_TOLERANCE, Function, Workload, bf16, integers, normal

_CUDNN = partial(jax.nn.dot_product_attention, implementation="cudnn")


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
        has_peer = is_causal and dtype == bf16 and mode != "jvp"
        yield Workload(
            op="attention",
            mode=f"{mode} causal" if is_causal else mode,
            shape=shape,
            dtype=dtype,
            ours=transform(ours),
            plain=[transform(plain)],
            arguments=arguments(count),
            flops=matmuls * matmul_flops,
            tolerance=TF32_TOLERANCE if dtype == jnp.float32 else None,
            peers=[jax_libraries.CAUSAL_ATTENTION.transformed(transform)] * has_peer,
        )


def _against_cudnn(
    mode: str, shape: tuple[int, ...], option: str, draw: Function, **options: bool
) -> Workload:
    """The value and gradients, with one more array as `option`. A bias gets a gradient too."""

    def with_gradients(attend: Function, *x: jax.Array) -> Any:
        def f(*varied: jax.Array) -> jax.Array:
            extra = {option: (*varied, x[4])[3]} if option else {}
            return attend(*varied[:3], **extra, **options)

        out, pullback = jax.vjp(f, *x[:3], *x[4:] * (option == "bias"))
        return out, pullback(x[3])

    return Workload(
        op="attention",
        mode=mode,
        shape=shape,
        dtype=bf16,
        ours=partial(with_gradients, jk.dot_product_attention),
        plain=[partial(with_gradients, _CUDNN)],
        arguments=lambda: (*(normal(shape, bf16) for _ in range(4)), draw()),
        has_floor=False,
    )


def _packed(shape: tuple[int, ...]) -> Workload:
    """Causal documents with a mean length of 1024. cuDNN takes them as a mask."""

    def arguments() -> tuple[jax.Array, ...]:
        # The work depends much on the draw, so it is the same in every run.
        starts = jax.random.randint(jax.random.key(0), shape[:2], 0, 1024) == 0
        return *(normal(shape, bf16) for _ in range(3)), starts.cumsum(1)

    def masked(*x: jax.Array) -> jax.Array:
        return _CUDNN(*x[:3], mask=x[3][:, None, :, None] == x[3][:, None, None], is_causal=True)

    return Workload(
        op="attention",
        mode="fwd packed",
        shape=shape,
        dtype=bf16,
        ours=lambda *x: jk.dot_product_attention(*x[:3], segment_ids=x[3], is_causal=True),
        plain=[masked],
        arguments=arguments,
        has_floor=False,
        peers=[
            jax_libraries.peer(jax_libraries.packed_attention),
            torch_libraries.causal_attention(),
        ],
    )


def _capped(shape: tuple[int, ...]) -> Workload:
    """cuDNN has neither option. These values hardly change the result, but cost as much as any."""

    def capped(*x: jax.Array) -> jax.Array:
        return jk.dot_product_attention(
            *x, softcap=50, sinks=jnp.full(shape[2], -9.0), is_causal=True
        )

    return Workload(
        op="attention",
        mode="fwd softcap and sinks",
        shape=shape,
        dtype=bf16,
        ours=capped,
        plain=[partial(_CUDNN, is_causal=True)],
        arguments=lambda: tuple(normal(shape, bf16) for _ in range(3)),
        has_floor=False,
        peers=[torch_libraries.causal_attention(softcap=50)],
    )


def _one_query(batch: int, length: int) -> Workload:
    """A step of decoding with 32 heads on 8, and caches filled to random lengths."""

    def decode(attend: Function, *x: jax.Array) -> jax.Array:
        return attend(*x[:3], key_value_seq_lengths=x[3])

    def arguments() -> tuple[jax.Array, ...]:
        key, value = (normal((batch, length, 8, 128), bf16) for _ in range(2))
        return normal((batch, 1, 32, 128), bf16), key, value, 1 + integers((batch,), length)

    return Workload(
        op="attention",
        mode="one query",
        shape=(batch, length, 32, 128),
        dtype=bf16,
        ours=partial(decode, jk.dot_product_attention),
        plain=[partial(decode, _CUDNN)],
        arguments=arguments,
        has_floor=False,
    )


def _padding_mask(batch: int, length: int) -> jax.Array:
    """Hides up to half of the keys. `jax.nn` needs it as a whole matrix."""
    is_visible = jnp.arange(length) < length - integers((batch, 1, 1, 1), length // 2)
    return jnp.broadcast_to(is_visible, (batch, 1, length, length))


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if not on_gpu:
        yield from _passes((1, 2048, 4, 64), jnp.float32, True, "fwd vjp jvp")
        return
    yield from _passes((4, 4096, 16, 128), jnp.bfloat16, True, "fwd vjp value_and_grad jvp")
    yield from _passes((4, 4096, 16, 64), jnp.bfloat16, False, "jvp")
    yield from _passes((256, 256, 12, 64), jnp.bfloat16, False, "jvp")
    yield from _passes((4, 4096, 16, 64), jnp.float32, True, "fwd vjp")
    shape = 2, 4096, 16, 128
    yield _against_cudnn("padding mask", shape, "mask", partial(_padding_mask, 2, 4096))
    yield _against_cudnn("bias", shape, "bias", partial(normal, (1, 16, 4096, 4096), bf16))
    yield _against_cudnn(
        "wide heads", (2, 4096, 8, 256), "", partial(normal, (), bf16), is_causal=True
    )
    for value in (
        _packed((2, 8192, 16, 128)),
        _packed((2, 8192, 8, 256)),
        _capped((2, 8192, 16, 128)),
    ):
        yield value
        yield value.with_gradients()
    yield _one_query(64, 8192)
    yield _one_query(16, 8192)
