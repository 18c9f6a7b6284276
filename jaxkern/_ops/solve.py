"""Linear systems to float64 accuracy, from a 16-bit factorisation where that is faster."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxkern import _native
from jaxkern._ops import half_lu, refinement
from jaxkern._ops.solution import Solution
from jaxkern._primitive import arguments, setting, sharding
from jaxkern._primitive.explain import note

_SMALLEST_MIXED = 12288  # Under this, pivoting takes most of either factorisation's time.
_ROWS_FOR_A_COLUMN = 256  # With more right-hand sides, refining costs more than it saves.
_ROWS_FOR_A_STEP, _FEWEST_STEPS = 512, 24  # So many steps cost what a float64 LU does.
# Random right-hand sides, whose solutions are huge only if the matrix is singular.
_PROBES, _SINGULAR = 3, 0.05 / np.finfo(np.float64).eps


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
    if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise ValueError(f'{op}: it needs float64; call jax.config.update("jax_enable_x64", True)')
    a = arguments.floats(op, "a", a, min_rank=2, also=["integers"])
    b = arguments.floats(op, "b", b, also=["integers"])
    arguments.with_shape(op, "a", a, (*a.shape[:-1], a.shape[-2]))
    if a.shape[:-1] not in (b.shape, b.shape[:-1]):
        raise ValueError(f"{op}: b must have shape {a.shape[:-1]}, or one more axis, got {b.shape}")
    return _solve(a, b, _native.platform_of([a, b]))


@functools.partial(jax.jit, static_argnums=2)
def _solve(a: jax.Array, b: jax.Array, platform: str) -> Solution:
    if a.ndim > 2:
        return jax.vmap(functools.partial(_solve, platform=platform))(a, b)
    a, columns = sharding.align([a.astype(float), (b if b.ndim == 2 else b[:, None]).astype(float)])
    if len(a) == 0:
        return Solution(
            b.astype(float), jnp.zeros(()), jnp.zeros((), jnp.int32), jnp.ones((), bool)
        )
    reason = _reason_for_float64(platform, *columns.shape)
    x, *outcome = sharding.inferring(functools.partial(_of_one, not reason), ())(a, columns)
    path = f"a float64 LU, because {reason}" if reason else "a 16-bit LU, refined in float64"
    return Solution(note("solve", a, path, x).reshape(b.shape), *outcome)


def _reason_for_float64(platform: str, n: int, columns: int) -> str | None:
    if setting.chosen.value != "auto":
        return None if setting.chosen.value == "kernel" else "the implementation is 'reference'"
    if platform != "cuda":
        return "this is no GPU"
    if n < _SMALLEST_MIXED:
        return f"it is faster under {_SMALLEST_MIXED} rows"
    return "there are many right-hand sides" if columns > n // _ROWS_FOR_A_COLUMN else None


class _Factors(NamedTuple):
    """Those of `a / rows / columns`, where the scales are powers of two."""

    rows: jax.Array
    columns: jax.Array
    half: half_lu.Blocks | None
    full: tuple[jax.Array, jax.Array]  # The float64 LU and its order, if `has_full`.
    has_full: jax.Array


def _of_one(is_mixed: bool, a: jax.Array, b: jax.Array) -> Any:
    matrix, given = lax.stop_gradient((a, b))
    n, size = len(a), jnp.abs(matrix)
    rows = half_lu.power_of_two_under(size.max(1, keepdims=True))
    columns = half_lu.power_of_two_under((size / rows).max(0))[:, None]
    scaled, zero = matrix / rows / columns.T, jnp.zeros_like(matrix[0, 0], jnp.int32)
    if is_mixed:
        unset = jnp.zeros_like(matrix), jnp.zeros_like(zero, shape=n)
        factors = _Factors(
            rows, columns, half_lu.factor(scaled.astype(jnp.float32)), unset, zero > 0
        )
    else:
        factors = _Factors(rows, columns, None, lax.linalg.lu(scaled)[::2], zero == 0)

    probes = rows * np.random.default_rng(0).normal(size=(n, _PROBES))
    found, steps, factors = _with_factors(
        matrix, factors, jnp.concatenate([given, probes], 1), False
    )
    x, inverse_size = found[:, :-_PROBES], jnp.sum((found[:, -_PROBES:] * columns) ** 2) / _PROBES
    condition = jnp.sqrt(inverse_size * jnp.sum(scaled**2) / n)

    bound = size.sum(1).max() * jnp.abs(x).max(0) + jnp.abs(given).max(0)
    errors = jnp.abs(given - matrix @ x) / jnp.where(bound == 0, 1, bound)
    residual = jnp.nan_to_num(errors, nan=jnp.inf, posinf=jnp.inf).max(initial=0)
    converged = (condition < _SINGULAR) & (residual <= max(n, 64) * np.finfo(np.float64).eps)
    return _implicit(a, b, x, factors), residual, steps, converged


def _when(
    condition: jax.Array, make: Callable[[jax.Array], Any], a: jax.Array, otherwise: Any
) -> Any:
    """`make(a)` or `otherwise`. Under `vmap`, `lax.cond` would run both for every item."""

    def once(state: Any) -> Any:
        # The barrier keeps XLA from moving the work out of the loop.
        return jnp.zeros_like(state[0]), make(lax.optimization_barrier((a, state[0]))[0])

    return lax.while_loop(lambda state: state[0], once, (condition, otherwise))[1]


def _with_factors(a: jax.Array, factors: _Factors, b: jax.Array, is_transposed: bool) -> Any:
    """The solution, the steps of refinement, and the factors, with any full ones now made."""
    rows, columns = (factors.columns, factors.rows) if is_transposed else factors[:2]
    size = half_lu.power_of_two_under(jnp.abs(b / rows).max(0))
    b, steps = b / rows / size, jnp.zeros_like(b[0, :1].sum(), jnp.int32)

    def directly(lu: jax.Array, order: jax.Array) -> jax.Array:
        def substitute(x: jax.Array, lower: bool) -> jax.Array:
            return lax.linalg.triangular_solve(
                lu, x, left_side=True, lower=lower, unit_diagonal=lower, transpose_a=is_transposed
            )

        if is_transposed:
            return substitute(substitute(b, False), True)[jnp.argsort(order)]
        return substitute(substitute(b[order], True), False)

    if factors.half is None:
        return directly(*factors.full) * size / columns, steps, factors

    matrix, half = a.T if is_transposed else a, factors.half
    inverse: Any = functools.partial(half_lu.apply, half)
    if is_transposed:
        _, transposed = jax.vjp(inverse, jnp.zeros_like(b, jnp.float32))
        inverse = lambda v: transposed(v)[0]  # noqa: E731
    sums = (
        (jnp.abs(matrix) / rows).sum(1, keepdims=True),
        (jnp.abs(matrix) / rows / columns.T).sum(1, keepdims=True),
    )

    def error_of(x: jax.Array, residual: jax.Array) -> jax.Array:
        """Row by row, and for both the given and the scaled unknowns."""
        bound = jnp.minimum(
            sums[0] * jnp.abs(x / columns).max(0), sums[1] * jnp.abs(x).max(0)
        ) + jnp.abs(b)
        return jnp.nan_to_num(jnp.abs(residual) / jnp.where(bound == 0, 1, bound), nan=jnp.inf).max(
            0
        )

    most = max(len(a) // _ROWS_FOR_A_STEP, _FEWEST_STEPS)
    x, steps, succeeded = refinement.refine(
        lambda v: matrix @ (v / columns) / rows,
        lambda v: inverse(v.astype(jnp.float32)).astype(float),
        *(error_of, b, jnp.where(factors.has_full, 0, most), most),
    )

    def factor(a: jax.Array) -> Any:
        return tuple(lax.linalg.lu(a / factors.rows / factors.columns.T)[::2])

    full = _when(~succeeded & ~factors.has_full, factor, a, factors.full)
    x = _when(~succeeded, lambda lu: directly(lu, full[1]), full[0], x)
    return (
        x * size / columns,
        steps,
        factors._replace(full=full, has_full=factors.has_full | ~succeeded),
    )


@jax.custom_jvp
def _implicit(a: jax.Array, b: jax.Array, x: jax.Array, factors: _Factors) -> jax.Array:
    return x


@functools.partial(_implicit.defjvp, symbolic_zeros=True)
def _implicit_jvp(primals: Any, tangents: Any) -> Any:
    """a dx = db - da x"""
    (a, _, _, factors), (d_a, d_b, _, _), x = primals, tangents, _implicit(*primals)
    terms = [] if isinstance(d_b, SymbolicZero) else [d_b]
    terms += [] if isinstance(d_a, SymbolicZero) else [-(d_a @ x)]

    def solver(is_transposed: bool) -> Callable[..., jax.Array]:
        return lambda _, b: _with_factors(lax.stop_gradient(a), factors, b, is_transposed)[0]

    moved = functools.reduce(jnp.add, terms or [jnp.zeros_like(x)])
    return x, lax.custom_linear_solve(lambda v: a @ v, moved, solver(False), solver(True))
