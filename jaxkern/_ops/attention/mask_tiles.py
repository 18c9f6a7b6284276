"""Classifies a mask's tiles, by the handler in ffi/ops/attention/mask."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops import templates
from jaxkern._ops.attention import layout, plan
from jaxkern._ops.attention.problem import axes_of
from jaxkern._primitive import Arrays, FlatCall

_TILE = 64
_TILE_WORDS = 2 * _TILE**2 // 32  # A bit for each pair, in both orientations.
# Bits may take this much, or as much as a mask's array does. Beyond that, the kernels evaluate the
# mask again in mixed tiles, so that a long mask_mod needs only a word for each tile.
_MAX_BITS_BYTES = 2**28


def classified(flat: FlatCall) -> Arrays:
    """The operands "mask_states" and "mask_bits" of the attention kernels."""
    problem, sizes = flat.problem, flat.sizes
    slots = [slot for slot in problem.call.inputs if slot.name.startswith("mask")]
    shapes = [slot.batch_shape(flat.operands[slot.name]) for slot in slots]
    batch = jnp.broadcast_shapes((1,) * len(flat.batch), *shapes)
    axes = axes_of(problem, "mask")
    heads = sizes["k"] * sizes["g"] if "head" in axes else 1
    queries, keys = (
        sizes[size] if axis in axes else 1 for axis, size in (("query", "t"), ("key", "s"))
    )
    tiles = [layout.padded_length(n) // _TILE if n > 1 else 1 for n in (queries, keys)]
    shape = 1, math.prod(batch), heads, *tiles

    results = {"states": jax.ShapeDtypeStruct(shape, np.int32)}
    array_bytes = flat.operands["mask"].size if problem.has("mask") else 0
    if 4 * _TILE_WORDS * math.prod(shape) <= max(_MAX_BITS_BYTES, array_bytes):
        results["bits"] = jax.ShapeDtypeStruct((*shape, _TILE_WORDS), np.int32)
    found = templates.call_templates(
        problem,
        "jaxkern_attention_mask_tiles",
        functools.partial(plan.mask_tiles, flat),
        layout.sliced_operands(flat, slots, batch) or {"groups": jnp.zeros((1, 1), jnp.int32)},
        results,
        {"queries": queries, "keys": keys},
    )
    operands: dict[str, jax.Array] = {}
    for name, x in found.items():
        operands |= layout.as_slices(f"mask_{name}", x.reshape(*batch, *x.shape[2:]), flat.batch)
    return operands
