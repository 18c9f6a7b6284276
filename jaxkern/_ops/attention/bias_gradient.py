"""Divides the sums of the bias's gradient between its kernel and XLA.

BiasGradient in ffi/ops/attention/flash/schedule.h describes the kernel's result.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops.attention import layout
from jaxkern._ops.attention.problem import TILE_ROWS
from jaxkern._primitive import FlatCall
from jaxkern._primitive.op import Result

_WANTED_TILES = 1024  # Of the result. Several for each multiprocessor even the work out.


def _result(flat: FlatCall) -> Result:
    return next(result for result in flat.problem.call.results if result.slot.name == "d_bias")


def planned(flat: FlatCall) -> tuple[jax.ShapeDtypeStruct, jax.Array]:
    """The type of the kernel's result, and the items that add to each of its slices."""
    sizes, result = flat.sizes, _result(flat)
    own_batch = flat.results["d_bias"].shape[: len(flat.batch)]
    axes = sorted(range(len(own_batch)), key=lambda axis: own_batch[axis] == 1)
    items = jnp.arange(math.prod(flat.batch), dtype=jnp.int32).reshape(flat.batch).transpose(axes)

    heads, queries, keys = layout.pair_shape(flat, result.slot)
    rows, columns = max(queries, min(sizes["t"], TILE_ROWS)), max(keys, min(sizes["s"], TILE_ROWS))

    def tiles(*lengths: int) -> int:
        return math.prod(math.ceil(length / TILE_ROWS) for length in lengths)

    kept = math.prod(own_batch) * heads * tiles(rows, columns)
    every = items.size * sizes["k"] * sizes["g"] * tiles(sizes["t"], sizes["s"])
    parts = min(math.ceil(_WANTED_TILES / kept), every // kept)
    is_final = parts == 1 and (rows, columns) == (queries, keys)
    dtype = layout.bias_dtype(result.dtype) if is_final else np.float32
    shape = 1, parts, math.prod(own_batch), heads, rows, columns
    return jax.ShapeDtypeStruct(shape, dtype), items.reshape(1, math.prod(own_batch), -1)


def finished(flat: FlatCall, partial_sums: jax.Array) -> jax.Array:
    _, queries, keys = layout.pair_shape(flat, _result(flat).slot)
    return partial_sums.sum([1, *[4] * (queries == 1), *[5] * (keys == 1)])
