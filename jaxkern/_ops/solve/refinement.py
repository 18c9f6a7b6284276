"""Iterative refinement to float64 accuracy by flexible GMRES, given an approximate inverse.

A step costs as much as one of classical refinement, and gains at least as much. Vectors are
`[n, r]`, and each column is a separate problem.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

LinearMap = Callable[[jax.Array], jax.Array]

_UNIT_ROUNDOFF = 2.0**-53
_TARGET_ERROR = _UNIT_ROUNDOFF / 4  # The backward error to aim for.
_ACCEPTED_ERROR = 4 * _UNIT_ROUNDOFF  # The one that counts as success once progress has stopped.
_MIN_STEPS_TO_GIVE_UP = 4  # Before this, the rate of convergence says too little.
_BUDGET_SLACK = 2  # GMRES accelerates, so the extrapolated steps may exceed the budget this much.
_MAX_BASIS_COLUMNS = 1024  # Over all right-hand sides.
_MIN_RESTART = 8


class _RestartState(NamedTuple):
    x: jax.Array
    residual: jax.Array
    error: jax.Array
    previous_error: jax.Array
    steps: jax.Array
    gave_up: jax.Array


class _ArnoldiState(NamedTuple):
    j: jax.Array
    basis: jax.Array
    preconditioned: jax.Array  # The approximate inverse of each basis vector.
    triangle: jax.Array  # The Hessenberg matrix after the rotations.
    rotation: jax.Array  # The product of the Givens rotations so far.


def refine(
    matrix: LinearMap,
    inverse: LinearMap,
    backward_error: Callable[[jax.Array, jax.Array], jax.Array],
    b: jax.Array,
    budget: jax.Array,
    max_budget: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The solution, the steps taken and whether it succeeded, in at most `budget` steps.

    `backward_error(x, residual)` gives one error for each column.
    """
    restart = max(min(max_budget, _MAX_BASIS_COLUMNS // b.shape[1]), _MIN_RESTART)

    def should_continue(state: _RestartState) -> jax.Array:
        is_improving = (state.error > _TARGET_ERROR) & (state.error < state.previous_error / 2)
        return jnp.any(is_improving) & (state.steps < budget) & ~state.gave_up

    def cycle(state: _RestartState) -> _RestartState:
        # The error of x = 0 is 1, which overstates the work left, so aim short and check again.
        reduction = jnp.clip(_TARGET_ERROR / state.error / 2, 1e-13, 1)
        correction, steps, gave_up = _gmres_cycle(
            matrix, inverse, state.residual, reduction, restart, budget - state.steps
        )
        x = state.x + correction
        residual = b - matrix(x)
        error = backward_error(x, residual)
        return _RestartState(x, residual, error, state.error, state.steps + steps, gave_up)

    x = jnp.zeros_like(b)
    error = backward_error(x, b)
    zero = jnp.zeros_like(b[0, 0], jnp.int32)
    first = _RestartState(x, b, error, error + jnp.inf, zero, zero > 0)
    last = lax.while_loop(should_continue, cycle, first)
    return last.x, last.steps, jnp.all(last.error <= _ACCEPTED_ERROR)


def _norms(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(x * x, -2))


def _safe_divide(x: jax.Array, divisor: jax.Array) -> jax.Array:
    return x / jnp.where(divisor == 0, 1, divisor)


def _gmres_cycle(
    matrix: LinearMap,
    inverse: LinearMap,
    residual: jax.Array,
    reduction: jax.Array,
    restart: int,
    budget: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A correction that shrinks each residual by `reduction`, its steps, and whether it gave up."""
    residual_norm = _norms(residual)
    columns = residual.shape[1]
    zero = jnp.zeros_like(residual[0, 0])

    def relative_residual(state: _ArnoldiState) -> jax.Array:
        return jnp.where(residual_norm == 0, 0, jnp.abs(state.rotation[state.j, 0]))

    def should_give_up(state: _ArnoldiState) -> jax.Array:
        remaining = relative_residual(state)
        extrapolated = remaining ** (_BUDGET_SLACK * budget / state.j)
        is_slow = (state.j >= _MIN_STEPS_TO_GIVE_UP) & (remaining > reduction)
        return jnp.any((is_slow & (extrapolated > reduction)) | jnp.isnan(remaining))

    def should_continue(state: _ArnoldiState) -> jax.Array:
        is_active = jnp.any(relative_residual(state) > reduction)
        return (state.j < jnp.minimum(restart, budget)) & is_active & ~should_give_up(state)

    def step(state: _ArnoldiState) -> _ArnoldiState:
        j, basis, preconditioned, triangle, rotation = state
        z = inverse(basis[j])
        w = matrix(z)
        h = zero
        for _ in range(2):  # One pass of Gram-Schmidt does not leave it orthogonal enough.
            projections = jnp.sum(basis * w, 1)
            w -= jnp.sum(basis * projections[:, None], 0)
            h += projections
        h = jnp.sum(rotation * h, 1)
        w_norm = _norms(w)
        radius = jnp.hypot(h[j], w_norm)
        cosine = jnp.where(radius == 0, 0, _safe_divide(h[j], radius))
        sine = jnp.where(radius == 0, 1, _safe_divide(w_norm, radius))
        upper, lower = rotation[j], rotation[j + 1]
        rows = jnp.stack([cosine * upper + sine * lower, cosine * lower - sine * upper])
        # A column that has converged adds no vector, since only rounding errors are left of it.
        is_active = relative_residual(state) > reduction
        rows = jnp.where(is_active, rows, jnp.stack([lower, upper]))
        column = jnp.where(is_active, h.at[j].set(radius)[:-1], jnp.arange(restart)[:, None] == j)
        return _ArnoldiState(
            j + 1,
            basis.at[j + 1].set(jnp.where(is_active, _safe_divide(w, w_norm), 0)),
            preconditioned.at[j].set(jnp.where(is_active, z, 0)),
            triangle.at[:, j].set(column),
            lax.dynamic_update_slice_in_dim(rotation, rows, j, 0),
        )

    def identity(n: int) -> jax.Array:
        return jnp.broadcast_to(jnp.eye(n)[..., None] + zero, (n, n, columns))

    basis = jnp.zeros_like(residual, shape=(restart + 1, *residual.shape))
    first = _ArnoldiState(
        j=zero.astype(jnp.int32),
        basis=basis.at[0].set(_safe_divide(residual, residual_norm)),
        preconditioned=jnp.zeros_like(basis[1:]),
        triangle=identity(restart),
        rotation=identity(restart + 1),
    )
    last = lax.while_loop(should_continue, step, first)
    is_used = jnp.arange(restart)[:, None] < last.j
    right_side = jnp.where(is_used, last.rotation[:-1, 0] * residual_norm, 0)
    coefficients = lax.linalg.triangular_solve(
        jnp.moveaxis(last.triangle, 2, 0), right_side.T[..., None], left_side=True
    )
    correction = jnp.sum(last.preconditioned * coefficients[..., 0].T[:, None], 0)
    return correction, last.j, should_give_up(last)
