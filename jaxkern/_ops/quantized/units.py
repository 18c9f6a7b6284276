"""Reshapes a weight's leaves and its operands into the units that blocked.py describes."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.experts.batching import Batching
from jaxkern._ops.quantized import packing
from jaxkern._ops.quantized.formats import Scheme
from jaxkern._ops.quantized.packing import TILE_INPUTS, Leaves
from jaxkern._ops.quantized.quantized import Quantized, leaves_of, scheme_of
from jaxkern._primitive import Arrays, sharding

_T = TypeVar("_T")


def split(x: jax.Array, axis: int, size: int) -> jax.Array:
    """`x` with `axis` as `[-1, size]`, padded with zeros."""
    if x.shape[axis] % (size * sharding.num_shards(x, axis)):
        padding = [(0, -n % size * (i == axis)) for i, n in enumerate(x.shape)]
        x = jnp.pad(sharding.gather_along(x, axis), padding)
    return sharding.split_axis(x, axis, size)


def joined(x: jax.Array, axis: int, length: int) -> jax.Array:
    """The inverse of `split`."""
    if x.shape[axis] * x.shape[axis + 1] == length:
        return sharding.ungroup_heads(x, axis)
    whole = sharding.ungroup_heads(sharding.gather_along(x, axis), axis)
    return lax.slice_in_dim(whole, 0, length, axis=axis)


def in_units(weight: Quantized) -> Leaves:
    """The leaves as `slots` names their axes."""
    scheme, (codes, *by_group) = scheme_of(weight), leaves_of(weight)
    axis, unit = codes.ndim - 2, packing.unit_size(scheme)

    def of_groups(x: jax.Array) -> jax.Array:
        x = split(x, axis + 1, packing.tile_scales(scheme))
        return split(x, axis, unit // scheme.group_size) if scheme.group_size else x.squeeze(axis)

    codes = split(split(codes, axis + 1, packing.tile_words(scheme)), axis, unit // TILE_INPUTS)
    return Leaves(codes, *jax.tree.map(of_groups, by_group))


def as_one_set(weight: Quantized) -> Leaves:
    """The leaves of a matrix or a stack of them, as `[1, matrices, ...]`."""
    leaves = from_slots(scheme_of(weight), in_units(weight)._asdict())
    return jax.tree.map(lambda x: x.reshape(1, -1, *x.shape[-4:]), leaves)


def slots(scheme: Scheme, leading: str) -> str:
    """For a signature in which `i` counts the units of the inputs, and `o` the output tiles."""
    by_group = f"{leading} {'i groups' if scheme.group_size else ''} o scales"
    return f"codes({leading} i tiles o words), scales({by_group}), zero_points({by_group})"


def from_slots(scheme: Scheme, arrays: Arrays) -> Leaves:
    scales = arrays["scales"] if scheme.group_size else arrays["scales"][..., None, None, :, :]
    return Leaves(arrays["codes"], scales, arrays.get("zero_points"))


def flattened(batching: Batching, leaves: Leaves, is_grouped: bool) -> Leaves:
    """To `[sets, matrices, ...]`."""
    flat = jax.tree.map(batching.flatten_weights, leaves)
    sets = max(map(len, jax.tree.leaves(flat)))
    flat = jax.tree.map(lambda x: jnp.broadcast_to(x, (sets, *x.shape[1:])), flat)
    return flat if is_grouped else jax.tree.map(lambda x: x[:, None], flat)


def not_before(x: jax.Array, weight: _T) -> tuple[jax.Array, _T]:
    """Keeps XLA from widening a weight long before `x` is known, or once for two passes."""
    return lax.optimization_barrier((x, weight))
