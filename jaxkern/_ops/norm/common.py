"""What the norms have in common: their definition, and when their kernels are faster than XLA's."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._primitive import Problem, Rejection, accum_dtype, slower

# About what stays in L2. XLA's kernels make better use of the cache, and fuse with neighbours.
_MIN_GPU_ELEMENTS = 2**23


def check_fills_gpu(problem: Problem) -> Rejection | None:
    if problem.platform == "cuda" and problem.elements < _MIN_GPU_ELEMENTS:
        return slower(f"XLA is faster under {_MIN_GPU_ELEMENTS} elements")
    return None


def normalized(
    x: jax.Array, eps: float, reduce: Callable[..., jax.Array] = jnp.mean, centered: bool = False
) -> jax.Array:
    """`x / sqrt(reduce(x**2) + eps)` over the last axis, in float32 or wider.

    Each row is first scaled to about 1, so that neither its squares nor their derivatives leave the
    range of floats.
    """
    y = x.astype(accum_dtype(x.dtype))
    factor: jax.Array | float = 1.0
    if x.dtype != jnp.float16:
        row = lax.stop_gradient(y)
        if centered:  # A row on one side of 0 moves to it, so that its spread sets the scale.
            low, high = (
                row.min(-1, keepdims=True, initial=jnp.inf),
                row.max(-1, keepdims=True, initial=-jnp.inf),
            )
            shift = jnp.clip(0, low, high)
            y, size = y - shift, jnp.maximum(high - shift, shift - low)
        else:
            size = jnp.abs(row).max(-1, keepdims=True, initial=0)
        limits = jnp.finfo(y.dtype)
        factor = 1 / jnp.clip(size, max(eps**0.5, float(limits.tiny)), float(limits.max) / 64)
        # This rounds nothing, but keeps XLA from squaring a constant `x` before it is scaled.
        y = lax.reduce_precision(y * factor, limits.nexp, limits.nmant)
    if centered:
        y -= jnp.mean(y, -1, keepdims=True)
    return y * lax.rsqrt(reduce(y * y, -1, keepdims=True) + (eps**0.5 * factor) ** 2)
