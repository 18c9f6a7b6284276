"""An expert layer in JAX, for one item's inputs as the op's signature lays them out."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._ops.experts.activation import Activation
from jaxkern._ops.experts.ragged_dot import grouped_matmul
from jaxkern._primitive import ShardedAxis, finite_if

CONST_PREFIX = "activation_input"  # It starts the name of each array an activation closes over.
_MAX_COMPARED_PAIRS = 2**16  # Comparing each id with each expert takes one launch, and not four.


@dataclasses.dataclass(frozen=True)
class Experts:
    """The layer's parameters in one dtype, with each matrix's columns on one axis.

    Attributes:
      w_in: one array, or a gated activation's two.
      bias_in: `[experts, columns]`, in the order of the columns of `w_in`.
    """

    w_in: list[Any]
    w_out: Any
    bias_in: jax.Array | None
    bias_out: jax.Array | None
    consts: list[jax.Array]
    activation: Activation
    transposed: bool
    precision: str

    @classmethod
    def of(cls, inputs: dict[str, Any], dtype: jnp.dtype) -> Self:
        """From the op's inputs and options. The arrays may have leading axes."""
        activation, transposed = inputs["activation"], inputs["transposed"]
        names = "w_in", "w_second", "w_out", "bias_in", "bias_out"
        arrays = {name: inputs[name].astype(dtype) for name in names if name in inputs}
        first = arrays["w_in"].ndim - 2 - transposed
        w_in = [lax.collapse(arrays[x], first, first + 2) for x in names[:2] if x in arrays]
        if (bias_in := arrays.get("bias_in")) is not None:
            bias_in = bias_in.mT if activation.is_interleaved else bias_in
            bias_in = lax.collapse(bias_in, bias_in.ndim - 2)
        count = sum(name.startswith(CONST_PREFIX) for name in inputs)
        consts = [inputs[f"{CONST_PREFIX}{i}"] for i in range(count)]
        options = activation, transposed, inputs["precision"]
        return cls(w_in, arrays["w_out"], bias_in, arrays.get("bias_out"), consts, *options)


def sorted_layer(
    x: jax.Array, ids: jax.Array, gates: jax.Array, width_axis: ShardedAxis, **others: Any
) -> jax.Array:
    return by_grouped_matmuls(x, ids, gates, Experts.of(others, x.dtype), width_axis)


def by_grouped_matmuls(
    x: jax.Array, ids: jax.Array, gates: jax.Array, layer: Experts, width_axis: ShardedAxis
) -> jax.Array:
    """Rows are permuted, so no gradient needs atomics. The weights may be quantised."""
    (tokens, top), experts, dtype = ids.shape, layer.w_out.shape[0], x.dtype
    is_kept = (ids >= 0) & (ids < experts)
    buckets, gates = jnp.where(is_kept, ids, experts).ravel(), jnp.where(is_kept, gates, 0)
    slots = lax.iota(jnp.int32, buckets.size)
    in_order, order = lax.sort_key_val(buckets, slots)
    bounds = _bounds(in_order, experts)

    def permuted(by_slot: jax.Array, permutation: jax.Array) -> jax.Array:
        return by_slot.at[permutation].get(mode="promise_in_bounds", unique_indices=True)

    def matmul(rows: jax.Array, weights: jax.Array) -> jax.Array:
        return grouped_matmul(rows, weights, bounds, layer.precision, layer.transposed)

    def for_each_row(bias: jax.Array) -> jax.Array:
        ones = jnp.ones_like(bias, shape=(slots.size, 1))
        return grouped_matmul(ones, bias[:, None], bounds, "highest")

    # A choice with gate 0 adds nothing to any pass, even if its expert overflows or holds NaN.
    weights = permuted(gates.ravel(), order)[:, None]
    confined = functools.partial(finite_if, weights == 0)
    copies = jnp.broadcast_to(x.astype(gates.dtype)[:, None], (tokens, top, x.shape[1]))
    rows = confined(permuted(lax.collapse(copies.astype(dtype), 0, 2), order))
    hidden = jnp.concatenate([matmul(rows, w) for w in layer.w_in], -1)
    if width_axis.is_split and layer.activation.gating == "halves" and len(layer.w_in) == 1:
        hidden = _pair_halves(hidden, width_axis)
    if layer.bias_in is not None:
        hidden += for_each_row(layer.bias_in)
    activated = layer.activation.of_columns(confined(hidden), layer.consts)
    # With the gates applied here, their gradient does not need the second matmul's result.
    weighted = confined(activated) * confined(weights)
    terms = confined(matmul(weighted.astype(dtype), layer.w_out))
    if layer.bias_out is not None:
        terms += confined(for_each_row(layer.bias_out)) * confined(weights)
    by_slot = permuted(terms, jnp.argsort(order)).reshape(tokens, top, x.shape[1])
    return by_slot.sum(1, gates.dtype).astype(dtype)


def _bounds(ids: jax.Array, experts: int) -> jax.Array:
    """The first row and the end of each expert, from ids that are in order."""
    pairs = ids.size * experts
    if isinstance(pairs, int) and pairs <= _MAX_COMPARED_PAIRS:
        edges = np.arange(experts, dtype=np.int32)[:, None] + np.arange(2, dtype=np.int32)
        return (ids < edges[..., None]).sum(-1, jnp.int32)
    is_last = ids != jnp.pad(ids, (0, 1), constant_values=experts)[1:]
    ends = lax.iota(jnp.int32, ids.size) + 1
    limits = jnp.zeros(experts + 1, jnp.int32)
    limits = lax.cummax(limits.at[jnp.where(is_last, ids, experts) + 1].set(ends, mode="drop"))
    return jnp.stack([limits[:-1], limits[1:]], -1)


def gathered_layer(x: jax.Array, ids: jax.Array, gates: jax.Array, **others: Any) -> jax.Array:
    """The value for few tokens, with no sort. A GPU reads each choice's weights where they are."""
    layer = Experts.of(others, x.dtype)

    def chosen(parameter: jax.Array | None) -> Any:
        return 0 if parameter is None else parameter.at[ids].get(mode="clip")

    def matmul(rows: jax.Array, weights: jax.Array) -> jax.Array:
        spec = f"{'tjk' if rows.ndim == 3 else 'tk'},tj{'nk' if layer.transposed else 'kn'}->tjn"
        return jnp.einsum(spec, rows, chosen(weights), precision=layer.precision)

    hidden = jnp.concatenate([matmul(x, w) for w in layer.w_in], -1) + chosen(layer.bias_in)
    activated = layer.activation.of_columns(hidden, layer.consts)
    terms = (matmul(activated, layer.w_out) + chosen(layer.bias_out)) * gates[..., None]
    is_used = (ids >= 0) & (ids < len(layer.w_out)) & (gates != 0)
    return jnp.where(is_used[..., None], terms, 0).sum(1)


def _pair_halves(hidden: jax.Array, axis: ShardedAxis) -> jax.Array:
    """Shard i of n has the column blocks 2i and 2i + 1, and needs the blocks i and n + i."""
    n, blocks = axis.num_shards, jnp.split(hidden, 2, -1)

    def received(half: int, own: int) -> jax.Array:
        pairs = [(i, (2 * i + own) % n) for i in range(n) if (2 * i + own) // n == half]
        return axis.permute(blocks[own], pairs)

    return jnp.concatenate([received(half, 0) + received(half, 1) for half in (0, 1)], -1)
