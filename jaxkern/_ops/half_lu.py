"""An approximate LU in float32, whose updates run on 16-bit tensor cores.

Each block column is factored by the platform's own LU. The inverses of the diagonal blocks are
kept, so that applying the factors is a few products, and no triangular solve.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# Wider blocks do more work in float32, and narrower ones pass over the matrix more often.
BLOCK = 1024


class Block(NamedTuple):
    order: jax.Array  # Of the rows that were left.
    lower_inverse: jax.Array
    upper_inverse: jax.Array
    below: jax.Array
    beside: jax.Array


def _exact(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


def power_of_two_under(x: jax.Array) -> jax.Array:
    """At most `x`, and over half of it. It is 1 for what is 0, subnormal or not finite."""
    info, bits = jnp.finfo(x.dtype), f"uint{8 * x.dtype.itemsize}"
    power = (x.view(bits) >> info.nmant << info.nmant).view(x.dtype)
    return jnp.where(
        (power > 0) & (power < info.max / 4), power, jnp.where(x > 1, 2.0 ** (info.maxexp - 3), 1)
    )


def factor(a: jax.Array) -> list[Block]:
    blocks, width = [], min(BLOCK, max(len(a) // 4, 1))
    while len(a):
        w = min(width, len(a))
        panel, _, order = lax.linalg.lu(a[:, :w])
        square, below, identity = panel[:w], panel[w:], jnp.eye(w, dtype=a.dtype)
        lower = lax.linalg.triangular_solve(
            square, identity, left_side=True, lower=True, unit_diagonal=True
        )
        upper = lax.linalg.triangular_solve(square, identity, left_side=True, lower=False)
        beside = _exact(lower, _rows(a[:, w:], order[:w]))
        blocks.append(Block(order, lower, upper, below, beside))
        # Pivoting keeps `below` within 1. Each column of `beside` is scaled to float16's range.
        scale = power_of_two_under(jnp.abs(beside).max(0)) / 2**13
        halves = below.astype(jnp.float16), (beside / scale).astype(jnp.float16)
        a = _rows(a[:, w:], order[w:]) - scale * jnp.matmul(*halves, preferred_element_type=a.dtype)
    return blocks


def _rows(x: jax.Array, order: jax.Array) -> jax.Array:
    return x.at[order].get(mode="promise_in_bounds", unique_indices=True)


def apply(blocks: list[Block], b: jax.Array) -> jax.Array:
    """About `inverse(a) @ b`. It is linear, so JAX can transpose it."""
    heads = []
    for block in blocks:
        b, w = _rows(b, block.order), len(block.lower_inverse)
        heads.append(_exact(block.lower_inverse, b[:w]))
        b = b[w:] - _exact(block.below, heads[-1])
    for block, head in zip(blocks[::-1], heads[::-1], strict=True):
        b = jnp.concatenate([_exact(block.upper_inverse, head - _exact(block.beside, b)), b])
    return b
