"""Linear systems to float64 accuracy, from a 16-bit factorisation where that is faster."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxkern._ops.solve import half_lu, refinement
from jaxkern._ops.solve.solution import Solution
from jaxkern._primitive import (
    arguments,
    compat,
    named,
    settings,
    sharding,
    with_standard_promotion,
)
from jaxkern._primitive.explain import note

# Under this size, pivoting takes most of either factorisation's time.
_MIN_MIXED_PRECISION_ROWS = 12288
# From here on, right-hand sides join the matrix in its LU. A batch of smaller matrices has a fast
# LU only if they are square.
_MIN_AUGMENTED_ROWS = 1024
_ROWS_PER_COLUMN = 256  # With more right-hand sides, refining costs more than it saves.
_ROWS_PER_STEP = 512  # With more steps, refining costs more than a float64 LU.
_MIN_STEPS = 24
_PROBES = 3  # Random right-hand sides, whose solutions estimate the condition number.
_MAX_CONDITION_NUMBER = 0.05 / np.finfo(np.float64).eps

_T = TypeVar("_T")


@with_standard_promotion
def solve(a: ArrayLike, b: ArrayLike) -> Solution:
    """Solves `a @ x = b` with the backward error of a float64 LU. It needs `jax_enable_x64`.

    A large system on a GPU is factored on 16-bit tensor cores and refined in float64. If refinement
    is seen to fail, or the system is small, a float64 LU solves it. Derivatives reuse the factors.

    Args:
      a: `[..., n, n]` floats or integers.
      b: `[..., n]`, or `[..., n, columns]`.

    Returns:
      A `Solution`. Its `value` is float64, with the shape of `b`. `residual` is the largest
      `|b - a x| / (|a| |x| + |b|)` of the columns, in the maximum norm. `steps` counts those of
      refinement. `converged` is False if `a` is singular to working precision, or not finite.

    >>> with jax.enable_x64():
    ...     jk.solve(jnp.array([[2, 0], [1, 4]]), jnp.array([2, 9])).value.tolist()
    [1.0, 2.0]
    """
    op = "solve"
    if not compat.config_value("jax_enable_x64"):
        raise ValueError(f'{op}: it needs float64; call jax.config.update("jax_enable_x64", True)')
    a = arguments.floats(op, "a", a, min_rank=2, also=["integers"])
    b = arguments.floats(op, "b", b, also=["integers"])
    arguments.with_shape(op, "a", a, (*a.shape[:-1], a.shape[-2]))
    if a.shape[:-1] not in (b.shape, b.shape[:-1]):
        raise ValueError(f"{op}: b must have shape {a.shape[:-1]}, or one more axis, got {b.shape}")
    return _solve(a, b, compat.platform_of([a, b]))


@functools.partial(jax.jit, static_argnums=2)
def _solve(a: jax.Array, b: jax.Array, platform: str) -> Solution:
    if a.ndim > 2:
        return jax.vmap(functools.partial(_solve, platform=platform))(a, b)
    columns = b if b.ndim == 2 else b[:, None]
    a, columns = sharding.vary_together([a.astype(float), columns.astype(float)])
    if len(a) == 0:
        no_steps = jnp.zeros((), jnp.int32)
        return Solution(b.astype(float), jnp.zeros(()), no_steps, jnp.ones((), bool))
    reason = _reason_for_float64(platform, *columns.shape)
    solve_one = functools.partial(_solve_one, is_mixed_precision=reason is None)
    solution = sharding.auto_sharded(solve_one, ())(a, columns)
    path = f"a float64 LU, because {reason}" if reason else "a 16-bit LU, refined in float64"
    value = note("solve", a, path, solution.value)
    return dataclasses.replace(solution, value=value.reshape(b.shape))


def _reason_for_float64(platform: str, n: int, columns: int) -> str | None:
    if settings.choice.value == "kernel":
        return None
    if settings.choice.value == "reference":
        return "the implementation is 'reference'"
    if platform != "cuda":
        return "a 16-bit LU needs a GPU"
    if n < _MIN_MIXED_PRECISION_ROWS:
        return f"that is faster under {_MIN_MIXED_PRECISION_ROWS} rows"
    return "there are many right-hand sides" if columns > n // _ROWS_PER_COLUMN else None


_FullLU = tuple[jax.Array, jax.Array]  # A float64 LU, and its permutation of the rows.


class _Factors(NamedTuple):
    """The factors of `a / row_scales / column_scales.T`. The scales are powers of two."""

    row_scales: jax.Array
    column_scales: jax.Array
    half: half_lu.Blocks | None
    full: _FullLU  # Zeros, unless `has_full`.
    has_full: jax.Array


def _full_lu(a: jax.Array) -> _FullLU:
    lu, _, permutation = lax.linalg.lu(a)
    return lu, permutation


def _factor_and_solve(a: jax.Array, b: jax.Array) -> tuple[_FullLU, jax.Array]:
    n = len(a)
    if n < _MIN_AUGMENTED_ROWS:
        factors = _full_lu(a)
        return factors, _substitute(*factors, b, is_transposed=False)
    # The elimination does the forward substitution, which is slow by itself.
    augmented, order = _full_lu(jnp.concatenate([a, b], 1))
    lu, eliminated = augmented[:, :n], augmented[:, n:]
    return (lu, order), lax.linalg.triangular_solve(lu, eliminated, left_side=True, lower=False)


def _normalized(b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Columns near 1, and the powers of two that they were divided by."""
    scales = half_lu.floor_power_of_two(jnp.abs(b).max(0))
    return b / scales, scales


def _solve_one(a: jax.Array, b: jax.Array, *, is_mixed_precision: bool) -> Solution:
    matrix, right_side = lax.stop_gradient((a, b))
    n = len(a)
    magnitudes = jnp.abs(matrix)
    row_scales = half_lu.floor_power_of_two(magnitudes.max(1, keepdims=True))
    column_scales = half_lu.floor_power_of_two((magnitudes / row_scales).max(0))[:, None]
    scaled = matrix / row_scales / column_scales.T
    zero = jnp.zeros_like(matrix[0, 0], jnp.int32)
    probes = row_scales * np.random.default_rng(0).normal(size=(n, _PROBES))
    sides = jnp.concatenate([right_side, probes], 1)
    if is_mixed_precision:
        half = half_lu.factor(scaled.astype(jnp.float32))
        unset = jnp.zeros_like(matrix), jnp.zeros_like(zero, shape=n)
        factors = _Factors(row_scales, column_scales, half, unset, zero > 0)
        solutions, steps, factors = _solve_with_factors(matrix, factors, sides, is_transposed=False)
    else:
        sides, side_scales = _normalized(sides / row_scales)
        full, solutions = _factor_and_solve(scaled, sides)
        factors = _Factors(row_scales, column_scales, None, full, zero == 0)
        solutions, steps = solutions * side_scales / column_scales, zero

    solutions, steps, factors = named("solve", (solutions, steps, factors))
    x = solutions[:, :-_PROBES]
    inverse_norm_squared = jnp.sum((solutions[:, -_PROBES:] * column_scales) ** 2) / _PROBES
    condition_number = jnp.sqrt(inverse_norm_squared * jnp.sum(scaled**2) / n)

    bound = magnitudes.sum(1).max() * jnp.abs(x).max(0) + jnp.abs(right_side).max(0)
    errors = jnp.abs(right_side - matrix @ x) / jnp.where(bound == 0, 1, bound)
    residual = jnp.nan_to_num(errors, nan=jnp.inf, posinf=jnp.inf).max(initial=0)
    is_accurate = residual <= max(n, 64) * np.finfo(np.float64).eps
    converged = (condition_number < _MAX_CONDITION_NUMBER) & is_accurate
    return Solution(_implicit(a, b, x, factors), residual, steps, converged)


def _lazy_select(
    condition: jax.Array, compute: Callable[[jax.Array], _T], operand: jax.Array, otherwise: _T
) -> _T:
    """`compute(operand)` or `otherwise`. Under `vmap`, `lax.cond` would always run both."""

    def run_once(state: tuple[jax.Array, _T]) -> tuple[jax.Array, _T]:
        # The barrier keeps XLA from hoisting the work out of the loop.
        pinned_operand, _ = lax.optimization_barrier((operand, state[0]))
        return jnp.zeros_like(state[0]), compute(pinned_operand)

    return lax.while_loop(lambda state: state[0], run_once, (condition, otherwise))[1]


def _substitute(lu: jax.Array, order: jax.Array, b: jax.Array, is_transposed: bool) -> jax.Array:
    def triangular(x: jax.Array, lower: bool) -> jax.Array:
        return lax.linalg.triangular_solve(
            lu, x, left_side=True, lower=lower, unit_diagonal=lower, transpose_a=is_transposed
        )

    if is_transposed:
        return triangular(triangular(b, lower=False), lower=True)[jnp.argsort(order)]
    return triangular(triangular(b[order], lower=True), lower=False)


def _solve_with_factors(
    a: jax.Array, factors: _Factors, b: jax.Array, *, is_transposed: bool
) -> tuple[jax.Array, jax.Array, _Factors]:
    """The solution, the steps of refinement, and the factors with any float64 LU that it made."""
    rows, columns = factors.row_scales, factors.column_scales
    if is_transposed:
        rows, columns = columns, rows
    b, b_scales = _normalized(b / rows)
    if factors.half is None:
        x = _substitute(*factors.full, b, is_transposed)
        return x * b_scales / columns, jnp.zeros_like(b[0, :1].sum(), jnp.int32), factors

    matrix = a.T if is_transposed else a
    half_solve = functools.partial(half_lu.solve, factors.half)

    def approximate_inverse(v: jax.Array) -> jax.Array:
        v = v.astype(jnp.float32)
        if is_transposed:
            return jax.vjp(half_solve, jnp.zeros_like(v))[1](v)[0].astype(float)
        return half_solve(v).astype(float)

    row_sums = (jnp.abs(matrix) / rows).sum(1, keepdims=True)
    scaled_row_sums = (jnp.abs(matrix) / rows / columns.T).sum(1, keepdims=True)

    def backward_error(x: jax.Array, residual: jax.Array) -> jax.Array:
        """Measured row by row, for both the original and the scaled unknowns."""
        original = row_sums * jnp.abs(x / columns).max(0)
        bound = jnp.minimum(original, scaled_row_sums * jnp.abs(x).max(0)) + jnp.abs(b)
        errors = jnp.abs(residual) / jnp.where(bound == 0, 1, bound)
        return jnp.nan_to_num(errors, nan=jnp.inf).max(0)

    max_steps = max(len(a) // _ROWS_PER_STEP, _MIN_STEPS)
    x, steps, succeeded = refinement.refine(
        lambda v: matrix @ (v / columns) / rows,
        approximate_inverse,
        backward_error,
        b,
        budget=jnp.where(factors.has_full, 0, max_steps),
        max_budget=max_steps,
    )

    def factor(a: jax.Array) -> _FullLU:
        return _full_lu(a / factors.row_scales / factors.column_scales.T)

    lu, order = _lazy_select(~succeeded & ~factors.has_full, factor, a, factors.full)
    x = _lazy_select(~succeeded, lambda lu: _substitute(lu, order, b, is_transposed), lu, x)
    factors = factors._replace(full=(lu, order), has_full=factors.has_full | ~succeeded)
    return x * b_scales / columns, steps, factors


@jax.custom_jvp
def _implicit(a: jax.Array, b: jax.Array, x: jax.Array, factors: _Factors) -> jax.Array:
    """`x`, with the derivative that `a @ x = b` implies."""
    return x


@functools.partial(_implicit.defjvp, symbolic_zeros=True)
@with_standard_promotion
def _implicit_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    """a dx = db - da x"""
    a, _, _, factors = primals
    d_a, d_b, _, _ = tangents
    x = _implicit(*primals)
    terms = [] if isinstance(d_b, SymbolicZero) else [d_b]
    if not isinstance(d_a, SymbolicZero):
        terms.append(-(d_a @ x))
    right_side = functools.reduce(jnp.add, terms or [jnp.zeros_like(x)])

    def solve(matvec: object, b: jax.Array, is_transposed: bool = False) -> jax.Array:
        return _solve_with_factors(lax.stop_gradient(a), factors, b, is_transposed=is_transposed)[0]

    transpose_solve = functools.partial(solve, is_transposed=True)
    return x, lax.custom_linear_solve(lambda v: a @ v, right_side, solve, transpose_solve)
