"""What the norms have in common: their definition, and when their kernels are faster than XLA's."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._primitive import Problem, Rejection, accum_dtype, slower

# About what stays in L2. XLA's kernels make better use of the cache, and fuse with neighbours.
_MIN_GPU_ELEMENTS = 2**23
_MAX_FUSED_WIDTH = 16384  # XLA makes one kernel of a pass over rows up to about this wide.
_MIN_SINGLE_ROW = 1024


def check_fills_gpu(problem: Problem) -> Rejection | None:
    width = problem.sizes["n"]
    # XLA takes several kernels for a single row too.
    is_one_row = problem.call.kind == "fwd" and problem.elements == width >= _MIN_SINGLE_ROW
    is_one_kernel = width <= _MAX_FUSED_WIDTH and not is_one_row
    if problem.platform == "cuda" and problem.elements < _MIN_GPU_ELEMENTS and is_one_kernel:
        return slower(f"XLA is faster under {_MIN_GPU_ELEMENTS} elements")
    return None


def normalized(
    x: jax.Array, eps: float, reduce: Callable[..., jax.Array] = jnp.mean, centered: bool = False
) -> jax.Array:
    """`x / sqrt(reduce(x**2) + eps)` over the last axis, in float32 or wider.

    Each row is first scaled, so that neither its squares nor their derivatives leave the range of
    floats. Rows for which `eps` matters all get the same factor. So `eps` stays a constant, which
    XLA needs to make one kernel of all this.
    """
    y = x.astype(accum_dtype(x.dtype))
    if x.dtype != jnp.float16:
        row, limits = lax.stop_gradient(y), jnp.finfo(y.dtype)
        if centered:  # A row on one side of 0 moves to it, so that its spread sets the scale.
            low, high = (
                row.min(-1, keepdims=True, initial=jnp.inf),
                row.max(-1, keepdims=True, initial=-jnp.inf),
            )
            shift = jnp.clip(0, low, high)
            y, size = y - shift, jnp.maximum(high - shift, shift - low)
        else:
            size = jnp.abs(row).max(-1, keepdims=True, initial=0)
        # Beside a row of this size, eps is far under the rounding of the sum.
        top = 2.0 ** (limits.bits // 3) if eps else 1.0
        least = max(eps**0.5 * top**2, top * float(limits.tiny))
        factor = top / jnp.clip(size, least, max(least, float(limits.max) / 64))
        # This rounds nothing, but keeps XLA from squaring a constant `x` before it is scaled.
        y = lax.reduce_precision(y * factor, limits.nexp, limits.nmant)
        eps = (eps**0.5 * top / least) ** 2
    if centered:
        y -= jnp.mean(y, -1, keepdims=True)
    return y * lax.rsqrt(reduce(y * y, -1, keepdims=True) + eps)
