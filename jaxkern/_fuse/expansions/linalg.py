"""Factorisations and solves, with LAPACK's conventions.

Most steps update a whole matrix under a mask. If the steps are unrolled the masks are constants,
and only the usual arithmetic is left. If not, the lanes share each step.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._fuse.expansions.registry import (
    Params,
    UnsupportedOperation,
    at,
    expansion,
    positions,
    steps,
)

Arrays = tuple[jax.Array, ...]


def squared_magnitude(x: jax.Array) -> jax.Array:
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


def _magnitude(x: jax.Array) -> jax.Array:
    """What LAPACK compares pivots by."""
    return abs(x.real) + abs(x.imag) if jnp.iscomplexobj(x) else abs(x)


def _swapped(x: jax.Array, k: jax.Array, other: jax.Array) -> jax.Array:
    """`x` with row `k` and a row that is not before it exchanged."""
    rows = lax.broadcasted_iota(jnp.int32, x.shape, 0)
    moved_down = jnp.where((rows > k) & (rows == other), at(x, k), x)
    return jnp.where(rows == k, at(x, other), moved_down)


@expansion("lu", core_rank=2)
def _lu(params: Params, a: jax.Array) -> Arrays:
    rows, columns, count = positions(a.shape[0]), positions(a.shape[1]), min(a.shape)

    def eliminate(k: jax.Array, state: Arrays) -> Arrays:
        a, pivots, permutation = state
        sizes = jnp.where(rows >= k, _magnitude(at(a, k, 1)), 0)
        is_largest = (rows >= k) & ~(sizes < sizes.max())  # A NaN leaves the rows in place.
        pivot_row = jnp.min(jnp.where(is_largest, rows, len(rows) - 1))
        a = _swapped(a, k, pivot_row)
        row = at(a, k)
        pivot = at(row, k)
        factors = (at(a, k, 1) / jnp.where(pivot == 0, 1, pivot))[:, None]
        below = jnp.where(columns > k, a - factors * row, jnp.where(columns == k, factors, a))
        return (
            jnp.where(rows[:, None] > k, below, a),
            jnp.where(positions(count) == k, pivot_row, pivots),
            _swapped(permutation, k, pivot_row),
        )

    return steps(count, eliminate, (a, positions(count), rows))


@expansion("lu_pivots_to_permutation", core_rank=1)
def _permutation(params: Params, pivots: jax.Array) -> jax.Array:
    index = positions(params["permutation_size"])

    def swap(k: jax.Array, order: jax.Array) -> jax.Array:
        other = at(pivots, k)
        return jnp.where(
            index == k, at(order, other), jnp.where(index == other, at(order, k), order)
        )

    return steps(len(pivots), swap, index)


@expansion("cholesky", core_rank=2)
def _cholesky(params: Params, a: jax.Array) -> jax.Array:
    """Reads the lower triangle. It is all NaN if the matrix is not positive definite."""
    index = positions(len(a))
    is_lower = index[:, None] >= index

    def add_column(k: jax.Array, state: Arrays) -> Arrays:
        factor, is_definite = state
        column = at(a, k, 1) - (factor * at(factor, k).conj()).sum(1)
        pivot = at(column, k).real
        root = jnp.sqrt(pivot).astype(a.dtype)
        column = jnp.where(index > k, column / root, jnp.where(index == k, root, 0))
        factor = lax.dynamic_update_index_in_dim(factor, column, k, 1, allow_negative_indices=False)
        return factor, is_definite & (pivot > 0)

    initial: Arrays = jnp.zeros_like(a), jnp.bool_(True)
    factor, is_definite = steps(len(a), add_column, initial)
    return jnp.where(is_lower, jnp.where(is_definite, factor, jnp.nan), 0)


@expansion("triangular_solve", core_rank=2)
def _triangular_solve(params: Params, a: jax.Array, b: jax.Array) -> jax.Array:
    is_left, is_lower = params["left_side"], params["lower"]
    a = a.conj() if params["conjugate_a"] else a
    if params["transpose_a"] == is_left:  # x a = b is a' x' = b'.
        a, is_lower = a.T, not is_lower
    rows = positions(len(a))[:, None]

    def substitute(k: jax.Array, b: jax.Array) -> jax.Array:
        column = at(a, k, 1)
        solved = at(b, k) if params["unit_diagonal"] else at(b, k) / at(column, k)
        is_open = rows > k if is_lower else rows < k
        return jnp.where(is_open, b - column[:, None] * solved, jnp.where(rows == k, solved, b))

    x = steps(len(a), substitute, b if is_left else b.T, reverse=not is_lower)
    return x if is_left else x.T


@expansion("tridiagonal_solve", core_rank=1)
def _tridiagonal_solve(
    params: Params, lower: jax.Array, diagonal: jax.Array, upper: jax.Array, b: jax.Array
) -> jax.Array:
    """Elimination with partial pivoting. A row is its three entries from the diagonal, and `b`."""
    if params.get("perturb_singular"):
        raise UnsupportedOperation("fuse has no rule for perturb_singular")
    upper = jnp.where(positions(len(upper)) < len(upper) - 1, upper, 0)
    zero = jnp.zeros((), b.dtype)

    def eliminate(row: Arrays, next_row: Arrays) -> tuple[Arrays, Arrays]:
        swaps = _magnitude(next_row[0]) > _magnitude(row[0])
        pairs = list(zip(row, next_row, strict=True))
        pivot = tuple(jnp.where(swaps, y, x) for x, y in pairs)
        other = tuple(jnp.where(swaps, x, y) for x, y in pairs)
        factor = other[0] / pivot[0]
        _, first, second, side = (y - factor * x for x, y in zip(pivot, other, strict=True))
        return (first, second, zero, side), pivot

    def substitute(later: Arrays, row: Arrays) -> tuple[Arrays, jax.Array]:
        x = (row[3] - row[1] * later[0] - row[2] * later[1]) / row[0]
        return (x, later[0]), x

    first_row: Arrays = diagonal[0], upper[0], zero, b[0]
    last_row, rows = lax.scan(eliminate, first_row, (lower[1:], diagonal[1:], upper[1:], b[1:]))
    last = last_row[3] / last_row[0]
    known: Arrays = last, jnp.zeros_like(last)
    return jnp.concatenate([lax.scan(substitute, known, rows, reverse=True)[1], last[None]])


def _reflected(x: jax.Array, vector: jax.Array, tau: jax.Array, k: jax.Array) -> jax.Array:
    """`(I - tau v v^H) x`, on the rows from `k` on. `v` is 1 at `k`, and `vector` after it."""
    rows = positions(len(x))[:, None]
    v = jnp.where(rows == k, 1, vector[:, None])
    projection = jnp.where(rows >= k, v.conj() * x, 0).sum(0)
    return jnp.where(rows >= k, x - v * (tau * projection), x)


@expansion("geqrf", core_rank=2)
def householder_factors(params: Params, a: jax.Array) -> Arrays:
    """R on and above the diagonal, with the reflectors below it; and their factors, tau."""
    rows, columns, count = positions(a.shape[0]), positions(a.shape[1]), min(a.shape)

    def reflect(k: jax.Array, state: Arrays) -> Arrays:
        a, taus = state
        column = at(a, k, 1)
        head = at(column, k)
        # Scaled, so that the squares neither overflow nor underflow.
        scale = jnp.where(rows >= k, _magnitude(column), 0).max()
        norm = scale * jnp.sqrt(jnp.where(rows >= k, squared_magnitude(column / scale), 0).sum())
        is_done = ~((rows > k) & (column != 0)).any() & (head.imag == 0)
        beta = jnp.where(is_done, head, -jnp.copysign(norm, head.real))
        tau = jnp.where(is_done, 0, (beta - head) / beta)
        vector = column / jnp.where(is_done, 1, head - beta)
        finished = jnp.where(rows > k, vector, jnp.where(rows == k, beta, column))
        others = jnp.where(columns > k, _reflected(a, vector, tau.conj(), k), a)
        taus = jnp.where(positions(count) == k, tau, taus)
        return jnp.where(columns == k, finished[:, None], others), taus

    return steps(count, reflect, (a, jnp.zeros(count, a.dtype)))


def orthonormal_factor(reflectors: jax.Array, taus: jax.Array, width: int) -> jax.Array:
    """The first `width` columns of Q."""

    def apply(k: jax.Array, q: jax.Array) -> jax.Array:
        return jnp.where(
            positions(width) >= k, _reflected(q, at(reflectors, k, 1), at(taus, k), k), q
        )

    identity = jnp.eye(len(reflectors), width, dtype=reflectors.dtype)
    return steps(len(taus), apply, identity, reverse=True)


@expansion("householder_product", core_rank=2)
def _householder_product(params: Params, a: jax.Array, taus: jax.Array) -> jax.Array:
    return orthonormal_factor(a, taus, a.shape[1])


@expansion("ormqr", core_rank=2)
def _times_q(params: Params, a: jax.Array, taus: jax.Array, c: jax.Array) -> jax.Array:
    """`c Q` is the adjoint of `Q^H c^H`."""
    is_left = params["left"]
    is_adjoint = params["transpose"] == is_left
    taus = taus.conj() if is_adjoint else taus

    def apply(k: jax.Array, x: jax.Array) -> jax.Array:
        return _reflected(x, at(a, k, 1), at(taus, k), k)

    x = steps(len(taus), apply, c if is_left else c.T.conj(), reverse=not is_adjoint)
    return x if is_left else x.T.conj()


@expansion("qr", core_rank=2)
def _qr(params: Params, a: jax.Array) -> Arrays:
    if params["pivoting"]:
        raise UnsupportedOperation("fuse has no rule for QR with column pivoting")
    factors, taus = householder_factors(params, a)
    width = len(a) if params["full_matrices"] else min(a.shape)
    return orthonormal_factor(factors, taus, width), jnp.triu(factors[:width])
