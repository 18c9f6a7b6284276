"""Repeats a step until the iterate is near its limit. ffi/ops/solve/fixed_point has the same rule.

A small change `c = max|Δx|` says little: a step that contracts by `r` is `c * r / (1 - r)`
from its limit. With `d` for the drift over the last window of steps, and `d'` for that over the
window before, a leaf's error is taken to be the least of these that applies, and no less than `c`:

    window * c        if the change has just halved. The factor covers slower modes beneath it.
    d * d' / (d' - d) at a window's end, if the drift fell by more than rounding explains.
    c                 at a window's end, if the steps cancel. The iterate then only jitters.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern import _native
from jaxkern._primitive import accum_dtype

Leaves = list[jax.Array]
_WINDOW = _native.CONSTANTS["fixed_point_window_steps"]


class State(NamedTuple):
    value: Leaves
    changes: jax.Array  # max|Δx| of the last step, for each leaf.
    sizes: jax.Array  # max|x|.
    scales: jax.Array  # What each leaf's error is compared with.
    steps: jax.Array
    converged: jax.Array


def max_norms(leaves: Leaves) -> jax.Array:
    """One for each leaf. NaN counts as infinite.

    XLA's maximum of floats may drop a NaN. As integers, magnitudes keep their order with NaN last.
    """
    magnitudes = map(jnp.abs, _widened(leaves))
    norms = jnp.stack(
        [x.view(f"int{8 * x.itemsize}").max(initial=0).view(x.dtype) for x in magnitudes]
    )
    return jnp.where(jnp.isnan(norms), jnp.inf, norms)


def iterate(
    step: Callable[[Leaves], Leaves],
    leaves: Leaves,
    tol: float,
    max_steps: int,
    is_relative: bool = False,
    is_unrolled: bool = False,
) -> State:
    """Repeats `step` until each leaf's error is at most `tol` times its scale.

    The scale is `1 + max|x|` or, if `is_relative`, the largest `max|x|` so far. The latest alone
    would never let a leaf converge to 0. If `is_unrolled`, every step of a window runs, and those
    after the last are discarded.
    """
    zeros = jnp.zeros_like(max_norms(leaves))
    epsilons = np.array([jnp.finfo(x.dtype).eps for x in leaves], zeros.dtype)

    def should_continue(state: State) -> jax.Array:
        return ~state.converged & (state.steps < max_steps) & jnp.isfinite(state.changes).all()

    def advance(state: State, _: jax.Array) -> tuple[State, jax.Array]:
        """With the leaves that are near their limits."""
        value = step(state.value)
        changes, sizes = _distances(value, state.value), max_norms(value)
        scales = jnp.maximum(state.scales, sizes) if is_relative else 1 + sizes
        is_near = (2 * changes <= state.changes) & (_WINDOW * changes <= tol * scales)
        return State(value, changes, sizes, scales, state.steps + 1, is_near.all()), is_near

    def advance_unless_done(_: int, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        choose = functools.partial(jnp.where, should_continue(carry[0]))
        # XLA would otherwise compute a step again inside the next one.
        return lax.optimization_barrier(jax.tree.map(choose, advance(*carry), carry))

    def run_window(first: State, last_drifts: jax.Array) -> tuple[State, jax.Array]:
        if is_unrolled:
            state, is_near = lax.fori_loop(
                0, _WINDOW, advance_unless_done, (first, zeros > 0), unroll=True
            )
        else:
            state, is_near = lax.while_loop(
                lambda carry: should_continue(carry[0]) & (carry[0].steps - first.steps < _WINDOW),
                lambda carry: advance(*carry),
                (first, zeros > 0),
            )
        drifts, allowed = _distances(state.value, first.value), tol * state.scales
        fall = last_drifts - drifts - _WINDOW * epsilons * state.sizes
        contracts = (fall > 0) & (drifts * (last_drifts / jnp.where(fall > 0, fall, 1)) <= allowed)
        jitters = (2 * drifts <= _WINDOW * state.changes) & (drifts <= 2 * last_drifts)
        is_small = jnp.isfinite(state.changes) & (state.changes <= allowed)
        is_near |= (state.steps % _WINDOW == 0) & is_small & (contracts | jitters)
        return state._replace(converged=is_near.all()), drifts

    changes = zeros if max_steps else zeros + jnp.inf
    first = State(leaves, changes, zeros, zeros, zeros[0].astype(jnp.int32), zeros[0] > 0)
    return lax.while_loop(
        lambda carry: should_continue(carry[0]), lambda carry: run_window(*carry), (first, zeros)
    )[0]


def _widened(leaves: Leaves) -> Leaves:
    return [x.astype(accum_dtype(x.dtype)) for x in leaves]


def _distances(a: Leaves, b: Leaves) -> jax.Array:
    return max_norms(list(map(jnp.subtract, _widened(a), _widened(b))))
