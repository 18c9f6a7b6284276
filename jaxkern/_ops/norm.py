"""RMS norm and layer norm."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._primitive import Handlers, Op, Signature, apply, arguments, wide
from jaxkern._primitive.op import Sizes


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
    y = x.astype(wide(x.dtype))
    if centered:
        y -= jnp.mean(y)
    y *= lax.rsqrt(jnp.mean(y * y) + eps)
    if weight is not None:
        y *= weight.astype(y.dtype)
    if bias is not None:
        y += bias.astype(y.dtype)
    return y.astype(x.dtype)


# The widest that the gradient keeps in registers. Wider rows are read twice, as they are by XLA.
_WIDEST_ROW = 16384


def _slow(sizes: Sizes) -> str | None:
    return f"rows are wider than {_WIDEST_ROW}" if sizes["n"] > _WIDEST_ROW else None


_RMS_NORM = Op(
    "rms_norm",
    Signature("x(n), weight(n) -> y(n)", shared=["weight"]),
    partial(_definition, centered=False),
    Handlers(leaves_small_to_xla=True),
    slow=_slow,
)
_LAYER_NORM = Op(
    "layer_norm",
    Signature("x(n), weight(n), bias(n) -> y(n)", shared=["weight", "bias"]),
    partial(_definition, centered=True),
    Handlers(leaves_small_to_xla=True),
    slow=_slow,
)
