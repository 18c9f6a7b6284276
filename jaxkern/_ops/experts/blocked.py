"""The three forms of a grouped matmul in plain JAX, as one batched matmul of padded blocks.

`bounds [groups, 2]` has each group's first row and its end. A block's rows are all in one group, so
the matmul has at most twice the rows, however many groups there are.
"""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._ops.sparse.segments import segment_sum
from jaxkern._primitive import accum_dtype

_ROWS_PER_COPY = 512  # Copying a block's weights takes about as long as multiplying this many rows.
_SYMBOLIC_BLOCK_ROWS = 64


def _block_shape(rows: int, groups: int) -> tuple[int, int]:
    """How many blocks there may be, and their rows. Padding is balanced against the copies."""
    if jax.export.is_symbolic_dim(rows) or jax.export.is_symbolic_dim(groups):
        return rows // _SYMBOLIC_BLOCK_ROWS + groups, _SYMBOLIC_BLOCK_ROWS
    mean = math.ceil(rows / groups)
    size = min(mean, math.isqrt(_ROWS_PER_COPY * mean))
    size = size // 8 * 8 or size
    return (rows + min(groups, rows) * (size - 1)) // size, size


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """Each block's group, and its rows. Padding has indices past the last row."""

    groups: jax.Array
    rows: jax.Array

    @classmethod
    def of(cls, bounds: jax.Array, rows: int) -> Self:
        count, size = _block_shape(rows, bounds.shape[0])
        start, end = bounds.T
        needed = (end - start + size - 1) // size
        firsts = needed.cumsum(dtype=jnp.int32) - needed
        at_firsts = jnp.zeros(count, jnp.int32).at[jnp.where(needed > 0, firsts, count)]
        groups = lax.cummax(at_firsts.set(lax.iota(jnp.int32, bounds.shape[0]), mode="drop"))
        index_in_group = jnp.arange(count, dtype=jnp.int32) - firsts[groups]
        offsets = index_in_group[:, None] * size + jnp.arange(size, dtype=jnp.int32)[None]
        is_row = offsets < (end - start)[groups, None]
        return cls(groups, jnp.where(is_row, start[groups, None] + offsets, rows))

    def gather(self, x: jax.Array) -> jax.Array:
        return x.at[self.rows].get(mode="fill", fill_value=0)

    def ungather(self, blocks: jax.Array, rows: int) -> jax.Array:
        flat = self.rows.ravel()
        positions = jnp.full(rows, flat.size, jnp.int32)
        positions = positions.at[flat].set(jnp.arange(flat.size, dtype=jnp.int32), mode="drop")
        return lax.collapse(blocks, 0, 2).at[positions].get(mode="fill", fill_value=0)


def _matmul(
    a: jax.Array,
    b: jax.Array,
    axes: tuple[int, int],
    precision: lax.PrecisionLike,
    dtype: DTypeLike,
) -> jax.Array:
    dimensions = ([axes[0]], [axes[1]]), ([0], [0])
    common = jnp.result_type(a, b)
    return lax.dot_general(a.astype(common), b.astype(common), dimensions, precision, dtype)


def times_weights(
    x: jax.Array,
    weights: jax.Array,
    bounds: jax.Array,
    inner_axis: int,
    precision: lax.PrecisionLike,
    dtype: DTypeLike,
) -> jax.Array:
    """Each row of `x` times its group's matrix, summed over that axis of `weights`."""
    rows = x.shape[0]
    if 0 in (rows, *weights.shape):
        return jnp.zeros((rows, weights.shape[3 - inner_axis]), dtype)
    blocks = _Blocks.of(bounds, rows)
    products = _matmul(blocks.gather(x), weights[blocks.groups], (2, inner_axis), precision, dtype)
    return blocks.ungather(products, rows)


def outer_products(
    a: jax.Array, b: jax.Array, bounds: jax.Array, precision: lax.PrecisionLike
) -> jax.Array:
    """`a.T @ b` over each group's rows, in float32 or wider."""
    shape, dtype = (bounds.shape[0], a.shape[1], b.shape[1]), accum_dtype(a.dtype)
    if 0 in (a.shape[0], *shape):
        return jnp.zeros(shape, dtype)
    blocks = _Blocks.of(bounds, a.shape[0])
    terms = _matmul(blocks.gather(a), blocks.gather(b), (1, 1), precision, dtype)
    # Unlike XLA's scatter, this adds in a fixed order.
    return segment_sum(terms, blocks.groups, shape[0], indices_are_sorted=True, deterministic=True)
