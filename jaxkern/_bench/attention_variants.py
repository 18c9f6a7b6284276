"""Workloads for attention as models call it: with masks, biases, dropout and other widths."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from jaxkern._bench.peers import torch_libraries
from jaxkern._bench.workload import TF32_TOLERANCE, Function, Workload, bf16, f32, integers, normal

_OURS = jk.dot_product_attention
_XLA = jax.nn.dot_product_attention
_CUDNN = partial(_XLA, implementation="cudnn")
_LONG = 2, 8192, 16, 128


# These four use only operators, so that FlexAttention can take them too.
def _causal(b: Any, head: Any, i: Any, j: Any) -> Any:
    return i >= j


def _prefix(b: Any, head: Any, i: Any, j: Any) -> Any:
    return (i >= j) | (j < 1024)


def _neighbours(b: Any, head: Any, i: Any, j: Any) -> Any:
    """17 x 17 of them, in an image 128 wide. On a GPU, jax 0.11.2 miscompiles `abs` here."""
    down, across = i // 128 - j // 128, i % 128 - j % 128
    return (down * down <= 64) & (across * across <= 64)


def _alibi(score: Any, b: Any, head: Any, i: Any, j: Any) -> Any:
    return score + (j - i) * 2.0 ** (-0.5 * (head + 1))


def _as_array(function: Function, shape: tuple[int, ...]) -> jax.Array:
    """`function` of every head, query and key, as `[1, heads or 1, queries, keys]`."""
    heads, i, j = jnp.ix_(*map(jnp.arange, (shape[2], shape[1], shape[1])))
    return function(0, heads, i, j)[None]


def _row(
    name: str,
    shape: tuple[int, ...],
    ours: Function,
    plain: Function,
    *more: Function,
    **fields: Any,
) -> Workload:
    """With the gradients of all floats. `more` make the arguments after the first three."""
    dtype = fields.pop("dtype", bf16)
    makers: list[Function] = [*[partial(normal, shape, dtype)] * 3, *more]
    return Workload(
        op="attention",
        mode=f"fwd {name}",
        shape=shape,
        dtype=dtype,
        ours=ours,
        plain=[plain],
        arguments=lambda: tuple(make() for make in makers),
        has_floor=False,
        **fields,
    ).with_gradients()


def _masks() -> Iterator[Workload]:
    def masked(attend: Function) -> Function:
        return lambda q, k, v, mask: attend(q, k, v, mask=mask)

    for name, mask_mod in ("causal", _causal), ("prefix", _prefix), ("neighbours", _neighbours):
        mask = partial(_as_array, mask_mod, _LONG)
        row = partial(_row, peers=[torch_libraries.flex_attention(mask_mod)])
        yield row(f"{name} as an array", _LONG, masked(_OURS), masked(_CUDNN), mask)
        if mask_mod is not _causal:
            ours = masked(lambda *x, mask, f=mask_mod: _OURS(*x, mask_mod=f))
            yield row(f"{name} as mask_mod", _LONG, ours, masked(_CUDNN), mask)


def _biases() -> Iterator[Workload]:
    def with_alibi(attend: Function) -> Function:
        bias = partial(_as_array, partial(_alibi, 0), _LONG)
        return lambda *x: attend(*x, bias().astype(bf16), is_causal=True)

    row = partial(_row, peers=[torch_libraries.flex_attention(_causal, _alibi)])
    compiled = partial(_OURS, score_mod=_alibi, is_causal=True)
    yield row("ALiBi as score_mod", _LONG, compiled, with_alibi(_CUDNN))
    yield row("ALiBi as a bias", _LONG, with_alibi(_OURS), with_alibi(_CUDNN))

    # AlphaFold's triangle attention: all rows share a bias, and each has its own mask of keys.
    bias = partial(normal, (1, 4, 768, 768), bf16)
    yield _row(
        "triangle", (768, 768, 4, 32), _OURS, _XLA, bias, lambda: integers((768, 1, 1, 768), 16) > 0
    )


def _dtypes_and_widths() -> Iterator[Workload]:
    ours, xla, cudnn = (partial(f, is_causal=True) for f in (_OURS, _XLA, _CUDNN))
    in_float32 = partial(_row, dtype=f32, tolerance=TF32_TOLERANCE)
    yield in_float32("causal", (4, 4096, 16, 64), ours, xla)
    yield in_float32("of patches", (256, 197, 12, 64), _OURS, _XLA)
    yield _row("causal", (1, 4096, 8, 512), ours, xla)

    def padded(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return cudnn(q, k, jnp.pad(v, [(0, 0)] * 3 + [(0, 64)]))[..., :128]

    yield dataclasses.replace(
        _row("causal, values of 128", (2, 4096, 32, 192), ours, padded),
        arguments=lambda: tuple(normal((2, 4096, 32, n), bf16) for n in (192, 192, 128)),
    )


def _dropout() -> Workload:
    """`jax.nn` has none. This rate hardly changes the result, but costs as much as any."""

    def dropping(*x: jax.Array) -> jax.Array:
        return _OURS(*x, dropout_rate=1e-9, dropout_key=jax.random.key(0))

    return _row("dropout", (32, 512, 12, 64), dropping, _CUDNN)


def _second_derivative(shape: tuple[int, ...]) -> Workload:
    def tangent(attend: Function) -> Function:
        return lambda *x: jax.jvp(attend, x[:3], x[3:])[1]

    tangents = [partial(normal, shape, bf16)] * 3
    return _row("of a jvp", shape, tangent(_OURS), tangent(_XLA), *tangents)


def _padded_cache(batch: int, length: int) -> Workload:
    """A step of decoding with 32 heads on 8. A mask hides both ends of each cache."""

    def arguments() -> tuple[jax.Array, ...]:
        key, value = (normal((batch, length, 8, 128), bf16) for _ in range(2))
        first, extra = integers((2, batch, 1, 1, 1), length // 4)
        mask = (jnp.arange(length) >= first) & (jnp.arange(length) < length // 2 + extra)
        return normal((batch, 1, 32, 128), bf16), key, value, mask

    def masked(attend: Function) -> Function:
        return lambda *x: attend(*x[:3], mask=x[3])

    return Workload(
        op="attention",
        mode="one query, half masked",
        shape=(batch, length, 32, 128),
        dtype=bf16,
        ours=masked(_OURS),
        plain=[masked(_CUDNN), masked(_XLA)],
        arguments=arguments,
        has_floor=False,
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if on_gpu:
        yield from (*_masks(), *_biases(), *_dtypes_and_widths())
        yield from (_dropout(), _second_derivative((16, 1024, 12, 64)), _padded_cache(64, 8192))
