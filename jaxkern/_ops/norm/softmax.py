"""Softmax."""

import dataclasses
import functools
import math
from collections.abc import Sequence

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
    compat,
    every_pass,
    handler,
    slower,
    with_standard_promotion,
)


@with_standard_promotion
def softmax(
    x: ArrayLike, axis: int | Sequence[int] | None = -1, where: ArrayLike | None = None
) -> jax.Array:
    """`exp(x) / sum(exp(x))` along `axis`, computed in float32 or wider and rounded once.

    Args:
      x: floats or integers. They may be masked with `-inf`; a row with nothing else is NaN, as in
        `jax.nn`.
      axis: the axis or axes over which the result sums to 1. None is all of them.
      where: bools that broadcast with `x`. Where they are False, `x` is not read and gives 0.

    Returns:
      An array with the shape and dtype of `x`. Integers give floats.

    >>> jk.softmax(jnp.array([1000.0, 1000.0, -jnp.inf])).tolist()
    [0.5, 0.5, 0.0]
    """
    x = arguments.floats("softmax", "x", x, also=["integers", "bools"])
    if where is not None:
        where = arguments.bools("softmax", "where", where)
        if where.ndim > x.ndim or where.shape != x.shape[x.ndim - where.ndim :]:
            x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, where.shape))
    return _softmax(x, where, tuple(sorted(arguments.axes("softmax", axis, x.ndim))))


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _softmax(x: jax.Array, where: jax.Array | None, axes: tuple[int, ...]) -> jax.Array:
    is_weak = x.weak_type and x.dtype.kind == "f"
    x = x.astype(jax.eval_shape(jnp.exp, x).dtype)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    is_contiguous = all(x.shape[axis] == 1 for axis in kept if axes and axis > axes[0])
    op = _SOFTMAX if is_contiguous else _STRIDED_SOFTMAX
    if where is not None:
        op = _MASKED_SOFTMAX
        where = jnp.broadcast_to(where, x.shape)
        # A row with nothing left gets finite values, so that its derivatives are 0 and not NaN.
        x = jnp.where(where, x, jnp.where(where.any(axes, keepdims=True), -jnp.inf, 0))
    moved = x.transpose(*kept, *axes)
    rows = moved.reshape(*moved.shape[: len(kept)], math.prod(moved.shape[len(kept) :]))
    (y,) = apply(op, {"x": rows})
    y = y.reshape(moved.shape).transpose(np.argsort([*kept, *axes]).tolist())
    return compat.with_weak_type(y if where is None else jnp.where(where, y, 0), is_weak)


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
_MASKED_SOFTMAX = dataclasses.replace(
    _SOFTMAX, limits=lambda dtype, sizes: slower("XLA fuses the mask into its own softmax")
)
_STRIDED_SOFTMAX = dataclasses.replace(
    _SOFTMAX, limits=lambda dtype, sizes: slower("the kernel would need a transpose")
)
