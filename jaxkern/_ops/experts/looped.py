"""The three forms of a grouped matmul on a CPU, as a loop over the groups that have rows.

Only one group's weights are copied at a time. Arrays are in the handlers' layout, and the loops'
lengths depend on the bounds, so JAX cannot differentiate this.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._primitive import accum_dtype

_T = TypeVar("_T")

_ROWS_PER_START = 64  # Starting a matmul takes about as long as multiplying this many rows.


class _Group(NamedTuple):
    """`batch`, `item` and `number` locate it in `bounds`, which has its `start` and `end`."""

    batch: jax.Array
    item: jax.Array
    number: jax.Array
    start: jax.Array
    end: jax.Array


class _Block(NamedTuple):
    """Consecutive rows, of which it computes only those that `is_own [rows, 1]` marks."""

    group: _Group
    first: jax.Array
    is_own: jax.Array

    def _corner(self) -> tuple[jax.Array, ...]:
        return self.group.batch, self.group.item, self.first, jnp.int32(0)

    def read(self, x: jax.Array) -> jax.Array:
        return lax.dynamic_slice(x, self._corner(), (1, 1, len(self.is_own), x.shape[3]))[0, 0]

    def write(self, x: jax.Array, rows: jax.Array) -> jax.Array:
        rows = jnp.where(self.is_own, rows.astype(x.dtype), self.read(x))
        return lax.dynamic_update_slice(x, rows[None, None], self._corner())


def _for_each_group(bounds: jax.Array, step: Callable[[_Group, _T], _T], initial: _T) -> _T:
    has_rows = bounds[..., 0] < bounds[..., 1]
    places = jnp.stack(jnp.nonzero(has_rows, size=has_rows.size), -1).astype(jnp.int32)

    def visit(i: jax.Array, carry: _T) -> _T:
        place = tuple(places[i])
        return step(_Group(*place, *bounds[place]), carry)

    return lax.fori_loop(jnp.int32(0), has_rows.sum(dtype=jnp.int32), visit, initial)


def _for_each_block(
    group: _Group, rows: int, groups: int, step: Callable[[_Block, _T], _T], initial: _T
) -> _T:
    """The size of a block balances the padding of the last against the cost of starting each."""
    mean = math.ceil(rows / groups)
    size = min(rows, 2 * mean, math.isqrt(2 * _ROWS_PER_START * mean))
    size = size // 8 * 8 or size

    def visit(i: jax.Array, carry: _T) -> _T:
        start = group.start + i * size
        first = jnp.minimum(start, rows - size)
        indices = first + lax.iota(jnp.int32, size)[:, None]
        return step(_Block(group, first, (start <= indices) & (indices < group.end)), carry)

    return lax.fori_loop(jnp.int32(0), (group.end - group.start - 1) // size + 1, visit, initial)


def _matmul(a: jax.Array, b: jax.Array, axes: tuple[int, int], precision: str) -> jax.Array:
    dtype = accum_dtype(jnp.result_type(a, b))
    return jnp.tensordot(a.astype(dtype), b.astype(dtype), axes, precision=precision)


def contract(
    form: str,
    a: jax.Array,
    b: jax.Array,
    bounds: jax.Array,
    result: jax.ShapeDtypeStruct,
    precision: str,
) -> jax.Array:
    """As `grouped_gemm`. An operand that the whole batch shares has a leading axis of 1."""
    sizes = a.shape[2], bounds.shape[2]

    def times_weights(group: _Group, out: jax.Array) -> jax.Array:
        # XLA would otherwise widen all 16-bit weights before the loop.
        every, number = lax.optimization_barrier((b, group.number))
        weights = every[jnp.minimum(group.batch, len(b) - 1), number].astype(accum_dtype(b.dtype))
        weights = weights if form == "out" else weights.T

        def step(block: _Block, out: jax.Array) -> jax.Array:
            return block.write(out, _matmul(block.read(a), weights, (1, 0), precision))

        return _for_each_block(group, *sizes, step, out)

    def outer_products(group: _Group, out: jax.Array) -> jax.Array:
        def step(block: _Block, total: jax.Array) -> jax.Array:
            left, right = (jnp.where(block.is_own, block.read(x), 0) for x in (a, b))
            return total + _matmul(left, right, (0, 0), precision)

        place = group.batch, group.number
        return out.at[place].set(_for_each_block(group, *sizes, step, out[place]))

    if form == "rhs":
        totals = jnp.zeros(result.shape, accum_dtype(result.dtype))
        return _for_each_group(bounds, outer_products, totals).astype(result.dtype)
    return _for_each_group(bounds, times_weights, jnp.zeros(result.shape, result.dtype))
