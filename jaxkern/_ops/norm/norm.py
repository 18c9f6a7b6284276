"""RMS norm and layer norm."""

import functools

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxkern._ops.norm.common import check_fills_gpu, normalized
from jaxkern._primitive import (
    Op,
    Problem,
    Rejection,
    Signature,
    Sizes,
    apply,
    arguments,
    every_pass,
    handler,
    slower,
    with_standard_promotion,
)


def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, *, eps: float = 1e-6) -> jax.Array:
    """`x / sqrt(mean(x**2) + eps) * weight` over the last axis.

    It is computed in float32 or wider, and rounded once.

    Args:
      x: `[..., n]` floats.
      weight: `[n]` floats of any precision, or None for ones.
      eps: a number, at least 0.

    Returns:
      An array with the shape and dtype of `x`.

    >>> jk.rms_norm(jnp.array([1.0, 7.0]), jnp.array([10.0, 5.0])).round().tolist()
    [2.0, 7.0]
    """
    return _normalize(_RMS_NORM, x, eps, weight=weight)


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
) -> jax.Array:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` over the last axis.

    It is computed in float32 or wider, and rounded once. The variance is taken around the mean,
    so rows far from 0 lose no accuracy.

    Args:
      x: `[..., n]` floats.
      weight: `[n]` floats of any precision, or None for ones.
      bias: `[n]` floats of any precision, or None for zeros.
      eps: a number, at least 0.

    Returns:
      An array with the shape and dtype of `x`.

    >>> jk.layer_norm(jnp.array([10.0, 14.0]), bias=jnp.array([3.0, 3.0])).round().tolist()
    [2.0, 4.0]
    """
    return _normalize(_LAYER_NORM, x, eps, weight=weight, bias=bias)


@with_standard_promotion
def _normalize(op: Op, x: ArrayLike, eps: float, **parameters: ArrayLike | None) -> jax.Array:
    x = arguments.floats(op.name, "x", x, min_rank=1)
    checked = {
        name: arguments.optional_floats(op.name, name, value, x.shape[-1:])
        for name, value in parameters.items()
    }
    (y,) = apply(op, {"x": x, **checked}, eps=arguments.number(op.name, "eps", eps))
    return y


def _definition(
    x: jax.Array,
    weight: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    eps: float,
    centered: bool,
) -> jax.Array:
    y = normalized(x, eps, centered=centered)
    if weight is not None:
        y *= weight.astype(y.dtype)
    if bias is not None:
        y += bias.astype(y.dtype)
    return y.astype(x.dtype)


# The widest row that the gradient keeps in registers. Wider rows are read twice, as XLA does.
_MAX_WIDTH = 16384


def _limits(dtype: np.dtype, sizes: Sizes) -> Rejection | None:
    return slower(f"rows are wider than {_MAX_WIDTH}") if sizes["n"] > _MAX_WIDTH else None


def _check_speed(problem: Problem) -> Rejection | None:
    is_value = problem.platform == "cuda" and problem.call.kind == "fwd"
    if is_value and (
        problem.dtype == np.float64 or (problem.dtype == np.float32 and problem.sizes["n"] % 4)
    ):
        return slower("the kernel would read these rows one element at a time")
    return check_fills_gpu(problem)


_RMS_NORM = Op(
    name="rms_norm",
    signature=Signature("x(n), weight(n) -> y(n)", parameters=["weight"]),
    definition=functools.partial(_definition, centered=False),
    implementations=every_pass(handler(check=_check_speed)),
    linear_inputs=lambda options: [{"weight"}],
    limits=_limits,
)
_LAYER_NORM = Op(
    name="layer_norm",
    signature=Signature("x(n), weight(n), bias(n) -> y(n)", parameters=["weight", "bias"]),
    definition=functools.partial(_definition, centered=True),
    implementations=every_pass(handler(check=_check_speed)),
    linear_inputs=lambda options: [{"weight", "bias"}],
    limits=_limits,
)
