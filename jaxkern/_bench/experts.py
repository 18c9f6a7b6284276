"""Workloads for grouped matmuls and expert layers, and their fastest forms in plain JAX.

`lax.ragged_dot` multiplies every row by every group on a GPU. So a grouped matmul's baseline is a
dense batched matmul of equal work, and a layer's pads each expert's rows to whole blocks.
"""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern._bench.peers import jax_libraries, torch_libraries
from jaxkern._bench.workload import (
    TF32_TOLERANCE,
    Function,
    Workload,
    bf16,
    f32,
    integers,
    normal,
    tensor_core_cost,
    uniform,
)


def _gated(activation: Function) -> Function:
    def gated(hidden: jax.Array) -> jax.Array:
        first, second = jnp.split(hidden, 2, -1)
        return activation(first) * second

    return gated


ACTIVATIONS: dict[str, Function] = {
    "swiglu": _gated(jax.nn.silu),
    "geglu": _gated(jax.nn.gelu),
    "gelu": jax.nn.gelu,
    "relu2": lambda h: jax.nn.relu(h) ** 2,
}


def _ragged_dot(shape: tuple[int, int, int, int], dtype: DTypeLike) -> Workload:
    """For a shape of rows, inner size, columns and groups. Each row's group is drawn at random."""
    rows, inner, columns, groups = shape

    def arguments() -> tuple[jax.Array, ...]:
        sizes = jnp.bincount(integers((rows,), groups), length=groups)
        return normal((rows, inner), dtype), normal((groups, inner, columns), dtype), sizes

    def dense(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        return (lhs.reshape(groups, -1, inner) @ rhs).reshape(rows, columns)

    def ends(result: Any, *args: jax.Array) -> Any:
        """The rows that are in the same group on both sides."""
        sure = rows // groups // 2
        return [(x[:sure], x[-sure:]) for x in jax.tree.leaves(result) if x.ndim == 2]

    return Workload(
        op="ragged_dot",
        mode="fwd",
        shape=shape,
        dtype=dtype,
        ours=jk.ragged_dot,
        plain=[dense],
        arguments=arguments,
        flops=2 * rows * inner * columns,
        view=ends,
        peers=[jax_libraries.peer(jax_libraries.ragged_dot), torch_libraries.GROUPED_MATMUL],
    )


@jax.custom_vjp
def _rows_at(x: jax.Array, indices: jax.Array, readers: jax.Array) -> jax.Array:
    """`x[indices]`. Its gradient gathers each row's `readers`, as XLA's 16-bit scatter is slow."""
    return x.at[indices].get(mode="fill", fill_value=0)


_rows_at.defvjp(
    lambda x, indices, readers: (_rows_at(x, indices, readers), readers),
    lambda readers, d_y: (d_y.at[readers].get(mode="fill", fill_value=0).sum(1), None, None),
)


@jax.custom_vjp
def _weights_at(weights: jax.Array, one_hot: jax.Array) -> jax.Array:
    """The weights of each block. Their gradient is a matmul, for the same reason."""
    return weights[one_hot.argmax(1)]


_weights_at.defvjp(
    lambda weights, one_hot: (_weights_at(weights, one_hot), one_hot),
    lambda one_hot, d_y: (jnp.tensordot(one_hot, d_y, (0, 0)), None),
)


def padded_layer(
    x: jax.Array,
    w_in: jax.Array,
    w_out: jax.Array,
    gates: jax.Array,
    ids: jax.Array,
    *,
    size: int,
    activation: str | Function = "swiglu",
    bias_in: jax.Array | None = None,
    bias_out: jax.Array | None = None,
) -> jax.Array:
    """`moe` with valid ids, by batched matmuls of blocks of `size` rows.

    An activation that is a function takes all of the columns.
    """
    experts, slots, top = len(w_in), ids.size, ids.shape[1]
    blocks, chosen = slots // size + experts, ids.ravel()
    counts = jnp.bincount(chosen, length=experts)
    padding = -counts % size
    rank = jnp.argsort(jnp.argsort(chosen))
    row_of_slot = rank + (padding.cumsum() - padding)[chosen]
    slot_of_row = (
        jnp.full(blocks * size, slots).at[row_of_slot].set(jnp.arange(slots), unique_indices=True)
    )
    expert_of_block = jnp.sum((counts + padding).cumsum() <= size * jnp.arange(blocks)[:, None], 1)
    one_hot = jax.nn.one_hot(expert_of_block, experts, dtype=x.dtype)

    rows = _rows_at(x, slot_of_row // top, row_of_slot.reshape(-1, top)).reshape(blocks, size, -1)

    def linear(rows: jax.Array, weights: jax.Array, bias: jax.Array | None) -> jax.Array:
        product = rows @ _weights_at(weights, one_hot)
        return product if bias is None else product + _weights_at(bias, one_hot)[:, None]

    function = ACTIVATIONS[activation] if isinstance(activation, str) else activation
    terms = linear(function(linear(rows, w_in, bias_in)), w_out, bias_out)
    terms = _rows_at(terms.reshape(blocks * size, -1), row_of_slot, slot_of_row[:, None])
    return jnp.sum(terms.reshape(*ids.shape, -1) * gates[..., None], 1)


def sorted_layer(
    x: jax.Array,
    w_in: jax.Array,
    w_out: jax.Array,
    gates: jax.Array,
    ids: jax.Array,
    ragged_dot: Function = jax_libraries.ragged_dot,
) -> jax.Array:
    """The same layer, around a peer's grouped matmul."""
    slot_of_row = jnp.argsort(ids.ravel())
    row_of_slot = jnp.argsort(slot_of_row)
    sizes = jnp.bincount(ids.ravel(), length=len(w_in))
    rows = _rows_at(x, slot_of_row // ids.shape[1], row_of_slot.reshape(ids.shape))
    terms = ragged_dot(ACTIVATIONS["swiglu"](ragged_dot(rows, w_in, sizes)), w_out, sizes)
    terms = _rows_at(terms, row_of_slot, slot_of_row[:, None])
    return jnp.sum(terms.reshape(*ids.shape, -1) * gates[..., None], 1)


def moe_arguments(
    shape: tuple[int, ...], dtype: DTypeLike, is_gated: bool = True, is_skewed: bool = False
) -> tuple[jax.Array, ...]:
    """For a shape of tokens, width, experts, their width, and how many each token uses."""
    tokens, features, experts, width, top = shape
    ids = integers((tokens, top), experts)
    if is_skewed:
        ids = jnp.where(uniform(ids.shape) < 0.5, experts // 2, ids)
    w_in = normal((experts, features, (1 + is_gated) * width), dtype) * features**-0.5
    w_out = normal((experts, width, features), dtype) * width**-0.5
    return normal((tokens, features), dtype), w_in, w_out, normal(ids.shape, dtype), ids


def _moe(
    shape: tuple[int, int, int, int, int],
    dtype: DTypeLike,
    sizes: tuple[int, ...],
    mode: str = "fwd",
) -> Workload:
    tokens, features, experts, width, top = shape
    # The weights of the experts that no token chose need not be read.
    idle_experts = experts * (1 - 1 / experts) ** (tokens * top)
    return Workload(
        op="moe",
        mode=mode,
        shape=shape,
        dtype=dtype,
        ours=lambda x, w_in, w_out, gates, ids: jk.moe(x, w_in, w_out, ids, gates),
        plain=[partial(padded_layer, size=size) for size in sizes],
        arguments=partial(moe_arguments, shape, dtype, is_skewed="skewed" in mode),
        tolerance=TF32_TOLERANCE if dtype == f32 else None,
        flops=6 * tokens * top * features * width * tensor_core_cost(dtype),
        extra_bytes=-int(idle_experts * 3 * features * width * jnp.dtype(dtype).itemsize),
        peers=[jax_libraries.peer(sorted_layer)],
    )


def _gpt_oss(gate: jax.Array, up: jax.Array) -> jax.Array:
    gate = jnp.minimum(gate, 7)
    return (jnp.clip(up, -7, 7) + 1) * gate * jax.nn.sigmoid(1.702 * gate)


def _as_stored(layer: Workload, size: int) -> Iterator[Workload]:
    """The same layer on weights as models store them."""

    def variant(name: str, store: Function, ours: Function, plain: Function) -> Workload:
        """`ours` and `plain` take a layer and then what `store` gave."""

        def arguments() -> tuple[jax.Array, ...]:
            x, w_in, w_out, gates, ids = layer.arguments()
            return x, gates, *store(w_in, w_out), ids

        def with_ours(x: jax.Array, gates: jax.Array, *rest: jax.Array) -> jax.Array:
            return ours(partial(jk.moe, x, expert_ids=rest[-1], gates=gates), *rest[:-1])

        def with_plain(x: jax.Array, gates: jax.Array, *rest: jax.Array) -> jax.Array:
            return plain(partial(padded_layer, x, gates=gates, ids=rest[-1], size=size), *rest[:-1])

        fields: dict[str, Any] = {"ours": with_ours, "plain": [with_plain], "arguments": arguments}
        return dataclasses.replace(layer, mode=f"fwd {name}", peers=[], **fields)

    def by_pairs(hidden: jax.Array) -> jax.Array:
        return _gpt_oss(hidden[..., ::2], hidden[..., 1::2])

    yield variant(
        "gate and up apart",
        lambda w_in, w_out: (*jnp.split(w_in, 2, -1), w_out),
        lambda f, gate, up, w_out: f((gate, up), w_out),
        lambda f, gate, up, w_out: f(jnp.concatenate([gate, up], -1), w_out),
    )
    yield variant(
        "transposed",
        lambda *weights: [w.mT for w in weights],
        lambda f, *weights: f(*weights, transposed=True),
        lambda f, *weights: f(*(w.mT for w in weights)),
    )
    yield variant(
        "as in gpt-oss",
        lambda *weights: (*weights, *(normal(w.shape[::2], w.dtype) for w in weights)),
        lambda f, *p: f(*p[:2], bias_in=p[2], bias_out=p[3], activation=_gpt_oss, interleaved=True),
        lambda f, *p: f(*p[:2], bias_in=p[2], bias_out=p[3], activation=by_pairs),
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if on_gpu:
        many = 16384, 2048, 128, 768, 8
        values = [
            _ragged_dot((131072, 2048, 1536, 128), bf16),
            _ragged_dot((32768, 4096, 7168, 8), bf16),
            _ragged_dot((65536, 2880, 2880, 32), bf16),
            _moe(many, bf16, (256, 512)),
            _moe(many, bf16, (512,), "fwd skewed"),
            *_as_stored(_moe(many, bf16, ()), 512),
            _moe((16384, 4096, 8, 3584, 2), bf16, (1024,)),
            _moe((8192, 1024, 32, 1024, 4), f32, (256, 512)),
        ]
    else:
        values = [_moe((1024, 256, 32, 128, 4), f32, (64, 128))]
    for value in values:
        yield value
        yield dataclasses.replace(value.with_gradients(), flops=3 * value.flops)
    if on_gpu:
        yield _moe((16, *many[1:]), bf16, (1,))
