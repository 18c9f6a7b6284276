"""Sorting, and finding the greatest elements."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._fuse.expansions.registry import (
    Params,
    UnsupportedOperation,
    at,
    expansion,
    for_each,
    positions,
    steps,
    take,
)

_MAX_SELECTIONS = 4  # For a larger k, sorting costs less than k searches.


def _first_where(mask: jax.Array, axis: int) -> jax.Array:
    length = mask.shape[axis]
    index = lax.broadcasted_iota(jnp.int32, mask.shape, axis)
    return jnp.min(jnp.where(mask, index, length - 1), axis)


def _best_index(best: str, params: Params, x: jax.Array) -> jax.Array:
    """The first NaN, or else the first of the best."""
    (axis,) = params["axes"]
    is_best = (x == getattr(jnp, best)(x, axis, keepdims=True)) | jnp.isnan(x)
    return _first_where(is_best, axis).astype(params["index_dtype"])


expansion("argmax")(functools.partial(_best_index, "max"))
expansion("argmin")(functools.partial(_best_index, "min"))


def _in_total_order(x: jax.Array) -> jax.Array:
    """Integers that compare as floats do in IEEE's total order."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _sort_keys(x: jax.Array) -> list[jax.Array]:
    """`lax.sort` takes both zeros as equal, and puts every NaN last."""
    if jnp.iscomplexobj(x):
        return _sort_keys(x.real) + _sort_keys(x.imag)
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = jnp.where(x == 0, 0, jnp.where(jnp.isnan(x), jnp.nan, x))
    return [_in_total_order(x)]


def sorting_order(*keys: jax.Array) -> jax.Array:
    """The stable `argsort` of vectors, by a bitonic network whose comparators all ascend.

    Such a network needs no padding: a comparator that reaches past the end is left out.
    """
    length = len(keys[0])
    index = positions(length)
    masks = [
        mask
        for level in range((length - 1).bit_length())
        for mask in ((2 << level) - 1, *(1 << lower for lower in reversed(range(level))))
    ]

    def stage(i: jax.Array, columns: list[jax.Array]) -> list[jax.Array]:
        partner = index ^ at(jnp.asarray(masks, jnp.int32), i)
        partner = jnp.where(partner < length, partner, index)
        low, high = jnp.minimum(index, partner), jnp.maximum(index, partner)
        pairs = [(take(x, low), take(x, high)) for x in columns]
        swaps = pairs[-1][0] > pairs[-1][1]
        for first, second in reversed(pairs[:-1]):
            swaps = (first > second) | ((first == second) & swaps)
        swaps &= low != high
        return [jnp.where(swaps, take(x, partner), x) for x in columns]

    return steps(len(masks), stage, [*keys, index])[-1] if masks else index


@expansion("sort")
def _sort(params: Params, *operands: jax.Array) -> list[jax.Array]:
    def sort(*vectors: jax.Array) -> Sequence[jax.Array]:
        order = sorting_order(
            *(key for x in vectors[: params["num_keys"]] for key in _sort_keys(x))
        )
        return [take(x, order) for x in vectors]

    axis = params["dimension"]
    rows = for_each(sort, operands[0].ndim - 1)(*(jnp.moveaxis(x, axis, -1) for x in operands))
    return [jnp.moveaxis(x, -1, axis) for x in rows]


@expansion("top_k")
def _top_k(params: Params, x: jax.Array) -> list[jax.Array]:
    k, axis = params["k"], params.get("axis", -1)

    def top(vector: jax.Array) -> Sequence[jax.Array]:
        keys = _in_total_order(vector.astype(jnp.int8) if vector.dtype == bool else vector)
        if k > _MAX_SELECTIONS:
            order = sorting_order(~keys)[:k]
            return take(vector, order), order
        chosen, is_left = [], jnp.ones(len(keys), bool)
        for _ in range(k):
            best = jnp.max(keys, where=is_left, initial=jnp.iinfo(keys.dtype).min)
            chosen.append(_first_where(is_left & (keys == best), 0))
            is_left &= positions(len(keys)) != chosen[-1]
        return take(vector, jnp.stack(chosen)), jnp.stack(chosen)

    rows = for_each(top, x.ndim - 1)(jnp.moveaxis(x, axis, -1))
    return [jnp.moveaxis(y, -1, axis) for y in rows]


@expansion("approx_top_k")
def _approximate_top_k(params: Params, x: jax.Array) -> list[jax.Array]:
    """It is exact, as XLA's is on all but a TPU."""
    if not params["aggregate_to_topk"]:
        raise UnsupportedOperation("fuse has no rule for aggregate_to_topk=False")
    sign = 1 if params["is_max_k"] else -1
    values, indices = _top_k({"k": params["k"], "axis": params["reduction_dimension"]}, sign * x)
    return [sign * values, indices]
