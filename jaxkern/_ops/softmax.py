"""Softmax."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._primitive import Handlers, Op, Signature, apply, arguments, wide
from jaxkern._primitive.op import Sizes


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
    return _along(x, arguments.axis("softmax", axis, x.ndim))


@partial(jax.jit, static_argnums=1, inline=True)
def _along(x: jax.Array, axis: int) -> jax.Array:
    op = _SOFTMAX if all(size == 1 for size in x.shape[axis + 1 :]) else _ACROSS_ROWS
    return jnp.moveaxis(apply(op, {"x": jnp.moveaxis(x, axis, -1)})[0], -1, axis)


def _definition(x: jax.Array) -> jax.Array:
    z = x.astype(wide(x.dtype))
    e = jnp.exp(z - lax.stop_gradient(z.max(initial=-jnp.inf)))
    return (e / e.sum()).astype(x.dtype)


# Each slice of a row adds up the masses of all the others.
_WIDEST_ROW = 2**23


def _slow(sizes: Sizes) -> str | None:
    return f"rows are wider than {_WIDEST_ROW}" if sizes["n"] > _WIDEST_ROW else None


_SOFTMAX = Op(
    "softmax",
    Signature("x(n) -> y(n)"),
    _definition,
    Handlers(leaves_small_to_xla=True),
    slow=_slow,
)
_ACROSS_ROWS = dataclasses.replace(_SOFTMAX, slow=lambda _: "the kernel would need a transpose")
