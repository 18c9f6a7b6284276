"""Softmax."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops.norm.common import check_fills_gpu
from jaxkern._primitive import (
    Op,
    Rejection,
    Signature,
    Sizes,
    accum_dtype,
    apply,
    arguments,
    every_pass,
    handler,
    slower,
)


def softmax(x: ArrayLike, *, axis: int = -1) -> jax.Array:
    """`exp(x) / sum(exp(x))` along `axis`, computed in float32 or wider and rounded once.

    Args:
      x: floats. They may be masked with `-inf`; a row with nothing else is NaN, as in `jax.nn`.
      axis: the one that sums to 1.

    Returns:
      An array with the shape and dtype of `x`.

    >>> jk.softmax(jnp.array([1000.0, 1000.0, -jnp.inf])).tolist()
    [0.5, 0.5, 0.0]
    """
    x = arguments.floats("softmax", "x", x, min_rank=1)
    return _softmax(x, arguments.axis("softmax", axis, x.ndim))


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _softmax(x: jax.Array, axis: int) -> jax.Array:
    is_contiguous = all(size == 1 for size in x.shape[axis + 1 :])
    op = _SOFTMAX if is_contiguous else _STRIDED_SOFTMAX
    (y,) = apply(op, {"x": jnp.moveaxis(x, axis, -1)})
    return jnp.moveaxis(y, -1, axis)


def _definition(x: jax.Array) -> jax.Array:
    z = x.astype(accum_dtype(x.dtype))
    exponentials = jnp.exp(z - lax.stop_gradient(z.max(initial=-jnp.inf)))
    return (exponentials / exponentials.sum()).astype(x.dtype)


# Each slice of a wide row reads the statistics of all the others, which is quadratic.
_MAX_WIDTH = 2**23


def _limits(dtype: np.dtype, sizes: Sizes) -> Rejection | None:
    return slower(f"rows are wider than {_MAX_WIDTH}") if sizes["n"] > _MAX_WIDTH else None


_SOFTMAX = Op(
    name="softmax",
    signature=Signature("x(n) -> y(n)"),
    definition=_definition,
    implementations=every_pass(handler(check=check_fills_gpu)),
    limits=_limits,
)
_STRIDED_SOFTMAX = dataclasses.replace(
    _SOFTMAX, limits=lambda dtype, sizes: slower("the kernel would need a transpose")
)
