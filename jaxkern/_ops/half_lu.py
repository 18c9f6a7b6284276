"""An LU of about float32 accuracy, whose products run on 16-bit tensor cores.

Each block column is factored by the platform's own LU. The inverses of the diagonal blocks are
kept, so that applying the factors is a few products, and no triangular solve.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# Wider blocks do more work in float32. Narrower ones pass over the matrix, and compile, more often.
_WIDEST_BLOCK, _FEWEST_BLOCKS = 2048, 4
_FEW_COLUMNS = 8


class Blocks(NamedTuple):
    """Each has a leading axis of block columns."""

    orders: jax.Array  # Of the rows, from the order that the block before left them in.
    columns: jax.Array  # U over the diagonal block, and L under it.
    lower_inverses: jax.Array
    upper_inverses: jax.Array


def power_of_two_under(x: jax.Array) -> jax.Array:
    """At most `x`, and over half of it. It is 1 for what is 0, subnormal or not finite."""
    info, bits = jnp.finfo(x.dtype), f"uint{8 * x.dtype.itemsize}"
    power = (x.view(bits) >> info.nmant << info.nmant).view(x.dtype)
    return jnp.where(
        (power > 0) & (power < info.max / 4), power, jnp.where(x > 1, 2.0 ** (info.maxexp - 3), 1)
    )


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """Each factor is scaled to float16's range, and split into a rounded part and the rest.

    Three times the work of plain float16 is still little, and saves most steps of refinement.
    """

    def parts(x: jax.Array, axis: int) -> tuple[jax.Array, ...]:
        scale = power_of_two_under(jnp.abs(x).max(axis, keepdims=True)) / 2**13
        high = lax.reduce_precision(x / scale, 5, 10)
        return scale, high.astype(jnp.float16), (x / scale - high).astype(jnp.float16)

    (rows, a_high, a_low), (columns, b_high, b_low) = parts(a, 1), parts(b, 0)
    left, right = jnp.hstack([a_low, a_high, a_high]), jnp.vstack([b_high, b_low, b_high])
    return jnp.matmul(left, right, preferred_element_type=a.dtype) * rows * columns


def _rows(x: jax.Array, order: jax.Array) -> jax.Array:
    return x.at[order].get(mode="promise_in_bounds", unique_indices=True)


def factor(a: jax.Array) -> Blocks:
    n, count = len(a), max(-(-len(a) // _WIDEST_BLOCK), _FEWEST_BLOCKS)
    width = -(-n // count)
    width += -width % (128 if n > 2**12 else 1)
    size = -(-n // width) * width
    if size > n:
        a = jnp.pad(a, (0, size - n)) + jnp.diag((jnp.arange(size) >= n).astype(a.dtype))

    blocks, identity = [], jnp.eye(width, dtype=a.dtype)
    besides: list[jax.Array] = []  # What is left of U's earlier block rows.
    for done in range(0, size, width):
        panel, _, order = lax.linalg.lu(a[:, :width])
        lower, upper = (
            lax.linalg.triangular_solve(
                panel[:width], identity, left_side=True, lower=side, unit_diagonal=side
            )
            for side in (True, False)
        )
        column = jnp.vstack([*(x[:, :width] for x in besides), panel])
        blocks.append(
            Blocks(
                jnp.append(jnp.arange(done, dtype=order.dtype), done + order), column, lower, upper
            )
        )
        if done + width < size:
            beside = _product(lower, _rows(a[:, width:], order[:width]))
            besides = [*(x[:, width:] for x in besides), beside]
            a = _rows(a[:, width:], order[width:]) - _product(panel[width:], beside)
    return jax.tree.map(lambda *x: jnp.stack(x), *blocks)


def _times(matrix: jax.Array, x: jax.Array) -> jax.Array:
    """For a few columns, XLA's sums read a block where it lies, and its products copy it first."""
    if x.shape[1] > _FEW_COLUMNS:
        return jnp.matmul(matrix, x, precision="highest")
    return jnp.stack([jnp.sum(matrix * column, 1) for column in x.T], 1)


def apply(blocks: Blocks, b: jax.Array) -> jax.Array:
    """About `inverse(a) @ b`. It is linear, so JAX can transpose it."""
    count, size, width = blocks.columns.shape
    owners = jnp.arange(size)[:, None] // width

    def eliminate(
        x: jax.Array, k: jax.Array, column: jax.Array, inverse: jax.Array, rows: Any
    ) -> Any:
        own = lax.dynamic_slice_in_dim(x, k * width, width)
        solved = _times(inverse, own)
        x -= jnp.where(rows, _times(column, solved), 0)
        return lax.dynamic_update_slice_in_dim(x, solved, k * width, 0), None

    def down(x: jax.Array, step: Any) -> Any:
        k, block = step
        return eliminate(_rows(x, block.orders), k, block.columns, block.lower_inverses, owners > k)

    def up(x: jax.Array, step: Any) -> Any:
        k, block = step
        return eliminate(x, k, block.columns, block.upper_inverses, owners < k)

    steps, x = (jnp.arange(count), blocks), jnp.pad(b, ((0, size - len(b)), (0, 0)))
    return lax.scan(up, lax.scan(down, x, steps)[0], steps, reverse=True)[0][: len(b)]
