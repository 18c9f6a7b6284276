"""`eigh` and `svd`, by Jacobi rotations.

A sweep is a round-robin tournament of the columns. The pairs of one round are disjoint, so they are
rotated together. A matrix is scaled to a largest entry of 1 first, so that no square overflows.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._fuse.expansions.linalg import (
    Arrays,
    householder_factors,
    orthonormal_factor,
    squared_magnitude,
)
from jaxkern._fuse.expansions.registry import Params, expansion, positions, steps, take
from jaxkern._fuse.expansions.sorting import sorting_order

_MAX_SWEEPS = 40  # Convergence is quadratic, and takes about log2(n) + 3.


class _Round(NamedTuple):
    """For each column, its partner and the lower and higher of the two. One may be its own."""

    partner: jax.Array
    low: jax.Array
    high: jax.Array

    @staticmethod
    def of(number: jax.Array, count: int) -> "_Round":
        index, rounds = positions(count), count - 1 + count % 2
        partner = lax.rem(2 * number + rounds - index, jnp.int32(rounds))
        if count % 2 == 0:  # The last column meets the one that would have sat out.
            partner = jnp.where(
                index == number, rounds, jnp.where(index == rounds, number, partner)
            )
        return _Round(partner, jnp.minimum(index, partner), jnp.maximum(index, partner))


class _Rotation(NamedTuple):
    """Diagonalises each pair's `[[first, between], [conj(between), second]]`."""

    pairs: _Round
    cosine: jax.Array
    sine: jax.Array
    shift: jax.Array  # What each diagonal entry gains.

    @staticmethod
    def of(pairs: _Round, first: jax.Array, second: jax.Array, between: jax.Array) -> "_Rotation":
        half_gap, square = (second - first) / 2, squared_magnitude(between)
        denominator = abs(half_gap) + jnp.sqrt(half_gap**2 + square)
        is_turned = square >= jnp.finfo(square.dtype).tiny
        ratio = jnp.where(is_turned, jnp.where(half_gap < 0, -1, 1) / denominator, 0)
        tangent = ratio * between
        cosine = 1 / jnp.sqrt(1 + squared_magnitude(tangent))
        sine, shift = cosine * tangent, ratio * square
        is_low = pairs.partner > pairs.low
        sine, shift = jnp.where(is_low, -sine.conj(), sine), jnp.where(is_low, -shift, shift)
        return _Rotation(pairs, cosine, sine, jnp.where(pairs.low != pairs.high, shift, 0))

    def columns_of(self, x: jax.Array) -> jax.Array:
        rotated = self.cosine * x + self.sine * take(x, self.pairs.partner, 1)
        return jnp.where(self.pairs.low != self.pairs.high, rotated, x)


def _sweeps(
    rotate: Callable[[_Round, Arrays], Arrays],
    is_unfinished: Callable[[Arrays], jax.Array],
    state: Arrays,
    count: int,
    start: Callable[[Arrays], Arrays] = lambda state: state,
) -> Arrays:
    """Sweeps while `is_unfinished`, which a NaN makes false."""

    def sweep(counted: tuple[int, Arrays]) -> tuple[int, Arrays]:
        rounds = count - 1 + count % 2
        swept = steps(rounds, lambda i, s: rotate(_Round.of(i, count), s), start(counted[1]))
        return counted[0] + 1, swept

    return lax.while_loop(lambda s: (s[0] < _MAX_SWEEPS) & is_unfinished(s[1]), sweep, (0, state))[
        1
    ]


def _scaled(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The factor is NaN unless the matrix is finite."""
    largest = abs(a).max()
    scale = jnp.where(largest == 0, 1, jnp.where(jnp.isfinite(largest), largest, jnp.nan))
    return a / scale, scale


def _normalized(x: jax.Array, scale: jax.Array) -> jax.Array:
    """With columns of length 1, from which rounding in the rotations has moved them."""
    return jnp.where(jnp.isnan(scale), jnp.nan, x / jnp.sqrt(squared_magnitude(x).sum(0)))


def _entries(a: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    return a.at[rows, columns].get(mode="clip", wrap_negative_indices=False)


@expansion("eigh", core_rank=2)
def _eigh(params: Params, a: jax.Array) -> Arrays:
    count, index = len(a), positions(len(a))
    a = a if params["lower"] else a.T.conj()
    is_lower, is_diagonal = index[:, None] > index, index[:, None] == index

    def hermitian(lower: jax.Array, diagonal: jax.Array) -> jax.Array:
        return jnp.where(is_diagonal, diagonal, jnp.where(is_lower, lower, lower.T.conj()))

    def diagonal_of(a: jax.Array) -> jax.Array:
        return _entries(a, index, index).real

    def rotate(pairs: _Round, state: Arrays) -> Arrays:
        a, vectors = state
        diagonal, between = diagonal_of(a), _entries(a, pairs.low, pairs.high)
        rotation = _Rotation.of(
            pairs, take(diagonal, pairs.low), take(diagonal, pairs.high), between
        )
        rotated = rotation.columns_of(rotation.columns_of(a).T.conj())
        rotated = jnp.where(index[:, None] == pairs.partner, 0, rotated)
        return hermitian(rotated, diagonal + rotation.shift), rotation.columns_of(vectors)

    def is_unfinished(state: Arrays) -> jax.Array:
        off_diagonal = jnp.where(is_lower, squared_magnitude(state[0]), 0).sum()
        return off_diagonal > (jnp.finfo(a.dtype).eps / 4) ** 2

    a, scale = _scaled(hermitian(a, diagonal_of(a)))
    a, vectors = _sweeps(rotate, is_unfinished, (a, jnp.eye(count, dtype=a.dtype)), count)
    values = diagonal_of(a)
    order = sorting_order(values)[slice(*params.get("subset_by_index") or (0, count))]
    return _normalized(take(vectors, order, 1), scale), take(values, order) * scale


@expansion("svd", core_rank=2)
def _svd(params: Params, a: jax.Array) -> Arrays:
    """Rotates the columns until they are orthogonal. Their lengths are the singular values."""
    if a.shape[0] < a.shape[1]:
        values, *bases = _svd(params, a.T.conj())
        return values, *(x.T.conj() for x in reversed(bases))
    (height, count), eps = a.shape, jnp.finfo(a.dtype).eps

    def rotate(pairs: _Round, state: Arrays) -> Arrays:
        a, vectors, was_skewed = state
        low, high = take(a, pairs.low, 1), take(a, pairs.high, 1)
        first, second = squared_magnitude(low).sum(0), squared_magnitude(high).sum(0)
        between = (low.conj() * high).sum(0)
        # Above rounding in the products. Columns shorter than eps count as orthogonal already.
        is_skewed = squared_magnitude(between) > 4 * height * eps**2 * first * second + eps**4
        is_skewed &= pairs.low != pairs.high
        rotation = _Rotation.of(pairs, first, second, between)
        return rotation.columns_of(a), rotation.columns_of(vectors), was_skewed | is_skewed.any()

    a, scale = _scaled(a)
    initial = a, jnp.eye(count, dtype=a.dtype), jnp.bool_(True)
    a, vectors, _ = _sweeps(
        rotate, lambda s: s[2], initial, count, lambda s: (*s[:2], jnp.bool_(False))
    )
    lengths = jnp.sqrt(squared_magnitude(a).sum(0) / squared_magnitude(vectors).sum(0))
    order = sorting_order(-lengths)
    subset = slice(*params.get("subset_by_index") or (None,))
    values = (take(lengths, order) * scale)[subset]
    if not params["compute_uv"]:
        return (values,)

    # QR gives unit vectors for columns of length 0 too, and completes the basis.
    factors, taus = householder_factors(params, take(a, order, 1))
    width = height if params["full_matrices"] else count
    is_negative = _entries(factors, positions(count), positions(count)).real < 0
    left = orthonormal_factor(factors, taus, width)
    left = jnp.where(jnp.pad(is_negative, (0, width - count)), -left, left)
    left = jnp.where(jnp.isnan(scale), jnp.nan, left)
    right = _normalized(take(vectors, order, 1), scale)[:, subset]
    return values, left if params["full_matrices"] else left[:, subset], right.T.conj()
