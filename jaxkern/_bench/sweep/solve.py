"""Random calls of `fixed_point` and `solve`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxkern as jk
from jaxkern._bench.sweep.call import Call
from jaxkern._bench.sweep.draw import Draw
from jaxkern._bench.workload import f32, f64, normal


def _smoothed(x: jax.Array, b: jax.Array) -> jax.Array:
    return (b + sum(jnp.roll(x, shift, axis) for shift in (1, -1) for axis in (0, 1))) / 4.001


def _fixed_point(draw: Draw) -> Call:
    """A step in plain JAX. Both sides stop at `max_steps`, so they do the same work."""
    n, dtype = draw.width(32, 128, 512, 2048, most=draw.elements**0.5 / 8), draw.one_of(f32, f64)

    def plain(b: jax.Array, max_steps: int) -> jax.Array:
        def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
            x = _smoothed(state[0], b)
            is_moving = jnp.abs(x - state[0]).max() > 1e-6 * (1 + jnp.abs(x).max())
            return x, is_moving, state[2] + 1

        return lax.while_loop(lambda s: s[1] & (s[2] < max_steps), step, (b, True, 0))[0]

    return Call(
        op="fixed_point",
        shape=(n, n),
        dtype=dtype,
        arrays=lambda: (normal((n, n), dtype),),
        plain=[plain],
        options={"max_steps": draw.one_of(20, 100)},
        ours=lambda b, max_steps: jk.fixed_point(_smoothed, b, b, max_steps=max_steps).value,
        is_differentiable=False,
    )


def _solve(draw: Draw) -> Call:
    n = draw.width(16, 128, 512, 2048, 4096, 12288, most=(4 * draw.multiplications) ** (1 / 3))
    columns = draw.one_of(1, 1, 8, 64)
    return Call(
        op="solve",
        shape=(n, n, columns),
        dtype=f64,
        arrays=lambda: (normal((n, n), f64) + 2 * n**0.5 * jnp.eye(n), normal((n, columns), f64)),
        plain=[jnp.linalg.solve],
        ours=lambda a, b: jk.solve(a, b).value,
        tolerance=1e-7,
    )


DRAWS = [_fixed_point, _solve]
