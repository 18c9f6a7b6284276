"""Brings an approximate inverse's solutions to float64 accuracy, by flexible GMRES.

A step costs what one of plain refinement does, and gains at least as much. Vectors are `[n, r]`,
and each column is a problem of its own.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Map = Callable[[jax.Array], jax.Array]

_ROUNDING = 2.0**-53
_AIM, _ENOUGH = _ROUNDING / 4, 4 * _ROUNDING  # Backward errors. The second, once gains end.
_FIRST_VERDICT = 4  # Steps before the rate so far may end the attempt.
_PATIENCE = 2  # GMRES gathers speed, so that rate may overshoot the budget by this much.
_BASIS_COLUMNS = 1024  # Over all right-hand sides.


def _norms(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(x * x, -2))


def _over(x: jax.Array, size: jax.Array) -> jax.Array:
    return x / jnp.where(size == 0, 1, size)


def refine(
    matrix: Map,
    inverse: Map,
    error_of: Callable[[Any, Any], Any],
    b: jax.Array,
    budget: Any,
    most: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The solution, the steps taken and whether it succeeded, within `budget` <= `most` steps.

    `error_of(x, residual)` gives each column's backward error.
    """
    length = max(min(most, _BASIS_COLUMNS // b.shape[1]), 8)

    def goes_on(state: Any) -> jax.Array:
        _, _, error, previous, steps, is_hopeless = state
        return jnp.any((error > _AIM) & (error < previous / 2)) & (steps < budget) & ~is_hopeless

    def cycle(state: Any) -> Any:
        x, residual, error, _, steps, _ = state
        # The first error is 1, for x = 0. The true one is smaller, so aim short and look again.
        gain = jnp.clip(_AIM / error / 2, 1e-13, 1)
        correction, taken, is_hopeless = _cycle(
            matrix, inverse, residual, gain, length, budget - steps
        )
        x += correction
        residual = b - matrix(x)
        return x, residual, error_of(x, residual), error, steps + taken, is_hopeless

    x, error = jnp.zeros_like(b), error_of(jnp.zeros_like(b), b)
    zero = jnp.zeros_like(b[0, 0], jnp.int32)
    x, _, error, _, steps, _ = lax.while_loop(
        goes_on, cycle, (x, b, error, error + jnp.inf, zero, zero > 0)
    )
    return x, steps, jnp.all(error <= _ENOUGH)


def _cycle(
    matrix: Map, inverse: Map, residual: jax.Array, gain: jax.Array, length: int, budget: Any
) -> Any:
    """Shrinks each residual by `gain`. The Givens rotations are kept as their product."""
    size, columns = _norms(residual), residual.shape[1]
    zero = jnp.zeros_like(residual[0, 0])

    def left_of(rotation: jax.Array, j: Any) -> jax.Array:
        return jnp.where(size == 0, 0, jnp.abs(rotation[j, 0]))

    def is_hopeless(rotation: jax.Array, j: Any) -> jax.Array:
        left = left_of(rotation, j)
        is_slow = (j >= _FIRST_VERDICT) & (left > gain) & (left ** (_PATIENCE * budget / j) > gain)
        return jnp.any(is_slow | jnp.isnan(left))

    def goes_on(state: Any) -> jax.Array:
        j, rotation = state[0], state[-1]
        is_open = jnp.any(left_of(rotation, j) > gain)
        return (j < jnp.minimum(length, budget)) & is_open & ~is_hopeless(rotation, j)

    def step(state: Any) -> Any:
        j, basis, directions, triangle, rotation = state
        direction = inverse(basis[j])
        w, h = matrix(direction), zero
        for _ in range(2):  # Once would leave it short of orthogonal.
            parts = jnp.sum(basis * w, 1)
            w, h = w - jnp.sum(basis * parts[:, None], 0), h + parts
        h, tail = jnp.sum(rotation * h, 1), _norms(w)
        radius = jnp.hypot(h[j], tail)
        cosine, sine = (
            jnp.where(radius == 0, 0, _over(h[j], radius)),
            jnp.where(radius == 0, 1, _over(tail, radius)),
        )
        rows = jnp.stack(
            [
                cosine * rotation[j] + sine * rotation[j + 1],
                cosine * rotation[j + 1] - sine * rotation[j],
            ]
        )
        # A column that has reached its gain adds no direction: rounding is all that is left of it.
        is_open = left_of(rotation, j) > gain
        rows = jnp.where(is_open, rows, jnp.stack([rotation[j + 1], rotation[j]]))
        column = jnp.where(is_open, h.at[j].set(radius)[:-1], jnp.arange(length)[:, None] == j)
        return (
            j + 1,
            basis.at[j + 1].set(jnp.where(is_open, _over(w, tail), 0)),
            directions.at[j].set(jnp.where(is_open, direction, 0)),
            triangle.at[:, j].set(column),
            lax.dynamic_update_slice_in_dim(rotation, rows, j, 0),
        )

    def identity(n: int) -> jax.Array:
        return jnp.broadcast_to(jnp.eye(n)[..., None] + zero, (n, n, columns))

    basis = (
        jnp.zeros_like(residual, shape=(length + 1, *residual.shape))
        .at[0]
        .set(_over(residual, size))
    )
    first = (
        zero.astype(jnp.int32),
        basis,
        jnp.zeros_like(basis[1:]),
        identity(length),
        identity(length + 1),
    )
    j, _, directions, triangle, rotation = lax.while_loop(goes_on, step, first)
    wanted = jnp.where(jnp.arange(length)[:, None] < j, rotation[:-1, 0] * size, 0)
    weights = lax.linalg.triangular_solve(
        jnp.moveaxis(triangle, 2, 0), wanted.T[..., None], left_side=True
    )
    return jnp.sum(directions * weights[..., 0].T[:, None], 0), j, is_hopeless(rotation, j)
