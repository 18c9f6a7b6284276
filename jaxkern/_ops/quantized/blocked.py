"""A matmul with a quantised weight in plain JAX, which widens one block of it at a time.

Here and in the kernels' calls, the leaves are in *units*. The codes are
`[units, tiles, output tiles, words]`, and the scales `[units, groups, output tiles, scales]`.
int8 has one unit of scales for all inputs.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._ops.matmul import wide_matmul
from jaxkern._ops.quantized import packing
from jaxkern._ops.quantized.formats import Scheme
from jaxkern._ops.quantized.packing import TILE_OUTPUTS, Leaves
from jaxkern._primitive import accum_dtype, compat

_BLOCK_ELEMENTS = 2**21  # On a CPU, a block stays in a cache between its widening and its matmul.
_GPU_BLOCK_ELEMENTS = 2**28
_MIN_TILE_ROWS, _MAX_TILE_ROWS = 8, 1024


@dataclasses.dataclass(frozen=True)
class Reading:
    """How a matmul reads a weight.

    Attributes:
      dtype: that of the weight's values.
      transposed: whether it contracts the weight's outputs, and not its inputs.
    """

    scheme: Scheme
    dtype: np.dtype
    transposed: bool
    precision: Any

    def reversed(self) -> "Reading":
        return dataclasses.replace(self, transposed=not self.transposed)

    def features(self, leaves: Leaves) -> int:
        """The padded width of the result."""
        units, _, tiles, _ = leaves.codes.shape[-4:]
        return units * packing.unit_size(self.scheme) if self.transposed else tiles * TILE_OUTPUTS


def widened(scheme: Scheme, leaves: Leaves, dtype: np.dtype) -> jax.Array:
    flat = jax.tree.map(lambda x: x.reshape(*x.shape[:-4], x.shape[-4] * x.shape[-3], -1), leaves)
    return packing.widened(scheme, flat, dtype)


def matmul(reading: Reading, x: jax.Array, leaves: Leaves) -> jax.Array:
    """`x @ weight` for `[..., inner]` rows, in float32 or wider."""
    axis = 0 if reading.transposed else 2
    count, features = leaves.codes.shape[axis], reading.features(leaves)
    elements = _BLOCK_ELEMENTS if compat.platform_of() == "cpu" else _GPU_BLOCK_ELEMENTS
    size = min(count, max(1, elements * count // (features * x.shape[-1])))

    @jax.checkpoint
    def of_block(start: jax.Array) -> jax.Array:
        block = jax.tree.map(
            lambda y: (
                lax.dynamic_slice_in_dim(y, start, size, axis) if y.shape[axis] == count else y
            ),
            leaves,
        )
        weight = widened(reading.scheme, block, reading.dtype).astype(x.dtype)
        return wide_matmul(x, weight.T if reading.transposed else weight, reading.precision)

    # The last block may overlap the one before it.
    starts = np.minimum(np.arange(0, count, size, dtype=np.int32), count - size)
    blocks = jnp.moveaxis(lax.map(of_block, starts), 0, -2)
    overlap = -count % size * (features // count)
    earlier = lax.collapse(blocks[..., :-1, :], blocks.ndim - 2)
    return jnp.concatenate([earlier, blocks[..., -1, overlap:]], -1)


def grouped_matmul(reading: Reading, x: jax.Array, leaves: Leaves, bounds: jax.Array) -> jax.Array:
    """Each group's rows go in tiles, so the work grows with the rows and not with the groups."""
    rows, groups = len(x), len(bounds)
    height = min(rows, int(np.clip(3 * rows // (2 * groups), _MIN_TILE_ROWS, _MAX_TILE_ROWS)))
    counts = (bounds[:, 1] - bounds[:, 0] + height - 1) // height
    ends = counts.cumsum(dtype=jnp.int32)
    zeros = jnp.zeros_like(x, accum_dtype(x.dtype), shape=(rows, reading.features(leaves)))

    @jax.checkpoint
    def product(tile: jax.Array, group: jax.Array, is_own: jax.Array) -> jax.Array:
        own = jax.tree.map(lambda y: lax.dynamic_index_in_dim(y, group, keepdims=False), leaves)
        return jnp.where(is_own, matmul(reading, jnp.where(is_own, tile, 0), own), 0)

    def add_tile(y: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        group = jnp.minimum((ends <= index).sum(dtype=jnp.int32), groups - 1)
        first = bounds[group, 0] + (index - ends[group] + counts[group]) * height
        start = jnp.minimum(first, rows - height)
        numbers = start + jnp.arange(height, dtype=jnp.int32)[:, None]
        is_own = (numbers >= first) & (numbers < bounds[group, 1])
        operands = lax.dynamic_slice_in_dim(x, start, height), group, is_own
        terms = lax.cond(index < ends[-1], product, lambda *_: zeros[:height], *operands)
        terms += lax.dynamic_slice_in_dim(y, start, height)
        return lax.dynamic_update_slice_in_dim(y, terms, start, 0), None

    tiles = min(rows, groups + rows // height)
    return lax.scan(add_tile, zeros, jnp.arange(tiles, dtype=jnp.int32))[0]
