"""An LU of about float32 accuracy, whose matmuls run on 16-bit tensor cores.

Each block column is factored by the platform's own LU. The inverses of the diagonal blocks are
kept, so that applying the factors takes a few matmuls and no triangular solve.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# Wider blocks do more work in float32. Narrower ones read the matrix more often and compile slowly.
_MAX_BLOCK_WIDTH = 2048
_MIN_BLOCKS = 4
_MAX_REDUCED_COLUMNS = 8


class Blocks(NamedTuple):
    """The factors. Each array has a leading axis of block columns."""

    permutations: jax.Array  # Of the rows, relative to their order after the previous block.
    columns: jax.Array  # U above the diagonal block, and L below it.
    lower_inverses: jax.Array
    upper_inverses: jax.Array


def floor_power_of_two(x: jax.Array) -> jax.Array:
    """The largest power of two up to `x`. It is 1 for 0, subnormals and NaN, and never infinite."""
    info = jnp.finfo(x.dtype)
    bits = x.view(f"uint{8 * x.dtype.itemsize}")
    power = (bits >> info.nmant << info.nmant).view(x.dtype)
    is_ordinary = (power > 0) & (power < info.max / 4)
    return jnp.where(is_ordinary, power, jnp.where(x > 1, 2.0 ** (info.maxexp - 3), 1))


def _split_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`, with each scaled to float16's range and split into a high and a low part.

    Three float16 matmuls are still cheap, and they save most steps of refinement.
    """

    def split(x: jax.Array, axis: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        scale = floor_power_of_two(jnp.abs(x).max(axis, keepdims=True)) / 2**13
        high = lax.reduce_precision(x / scale, 5, 10)
        return scale, high.astype(jnp.float16), (x / scale - high).astype(jnp.float16)

    row_scales, a_high, a_low = split(a, 1)
    column_scales, b_high, b_low = split(b, 0)
    left = jnp.hstack([a_low, a_high, a_high])
    right = jnp.vstack([b_high, b_low, b_high])
    return jnp.matmul(left, right, preferred_element_type=a.dtype) * row_scales * column_scales


def _permute_rows(x: jax.Array, order: jax.Array) -> jax.Array:
    return x.at[order].get(mode="promise_in_bounds", unique_indices=True)


def factor(a: jax.Array) -> Blocks:
    """A right-looking blocked LU with partial pivoting."""
    n = len(a)
    width = -(-n // max(-(-n // _MAX_BLOCK_WIDTH), _MIN_BLOCKS))
    if n > 2**12:
        width += -width % 128  # Whole matmul tiles.
    size = -(-n // width) * width
    if size > n:
        a = jnp.pad(a, (0, size - n)) + jnp.diag((jnp.arange(size) >= n).astype(a.dtype))

    def inverse(triangle: jax.Array, lower: bool) -> jax.Array:
        identity = jnp.eye(width, dtype=a.dtype)
        return lax.linalg.triangular_solve(
            triangle, identity, left_side=True, lower=lower, unit_diagonal=lower
        )

    blocks = []
    upper_rows: list[jax.Array] = []  # The columns still to come of U's earlier block rows.
    for start in range(0, size, width):
        panel, _, order = lax.linalg.lu(a[:, :width])
        lower_inverse = inverse(panel[:width], lower=True)
        blocks.append(
            Blocks(
                permutations=jnp.append(jnp.arange(start, dtype=order.dtype), start + order),
                columns=jnp.vstack([*(row[:, :width] for row in upper_rows), panel]),
                lower_inverses=lower_inverse,
                upper_inverses=inverse(panel[:width], lower=False),
            )
        )
        if start + width < size:
            upper_row = _split_matmul(lower_inverse, _permute_rows(a[:, width:], order[:width]))
            upper_rows = [*(row[:, width:] for row in upper_rows), upper_row]
            a = _permute_rows(a[:, width:], order[width:]) - _split_matmul(panel[width:], upper_row)
    return jax.tree.map(lambda *x: jnp.stack(x), *blocks)


def _thin_matmul(matrix: jax.Array, x: jax.Array) -> jax.Array:
    """XLA's reductions read a block in place, where its matmuls would copy it first."""
    if x.shape[1] > _MAX_REDUCED_COLUMNS:
        return jnp.matmul(matrix, x, precision="highest")
    return jnp.stack([jnp.sum(matrix * column, 1) for column in x.T], 1)


def solve(blocks: Blocks, b: jax.Array) -> jax.Array:
    """Approximately `inverse(a) @ b`. It is linear in `b`, so JAX can transpose it."""
    count, size, width = blocks.columns.shape
    block_of_row = jnp.arange(size)[:, None] // width

    def eliminate(
        x: jax.Array, k: jax.Array, column: jax.Array, inverse: jax.Array, is_updated: jax.Array
    ) -> jax.Array:
        solved = _thin_matmul(inverse, lax.dynamic_slice_in_dim(x, k * width, width))
        x -= jnp.where(is_updated, _thin_matmul(column, solved), 0)
        return lax.dynamic_update_slice_in_dim(x, solved, k * width, 0)

    def forward(x: jax.Array, step: tuple[jax.Array, Blocks]) -> tuple[jax.Array, None]:
        k, block = step
        x = _permute_rows(x, block.permutations)
        return eliminate(x, k, block.columns, block.lower_inverses, block_of_row > k), None

    def backward(x: jax.Array, step: tuple[jax.Array, Blocks]) -> tuple[jax.Array, None]:
        k, block = step
        return eliminate(x, k, block.columns, block.upper_inverses, block_of_row < k), None

    steps = jnp.arange(count), blocks
    x, _ = lax.scan(forward, jnp.pad(b, ((0, size - len(b)), (0, 0))), steps)
    x, _ = lax.scan(backward, x, steps, reverse=True)
    return x[: len(b)]
