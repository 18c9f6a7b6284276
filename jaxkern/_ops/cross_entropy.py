"""Softmax cross-entropy with integer labels."""

import numbers
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._primitive import Handlers, Op, Signature, apply, arguments, wide
from jaxkern._primitive.op import Sizes

# What the kernels get in place of `ignore_index`, and of any other label that is no class.
_IGNORED, _INVALID = -1, -2


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: str = "none",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> jax.Array:
    """`logsumexp(logits) - logits[label]` over the last axis, in float32 or wider.

    Args:
      logits: `[..., classes]` floats. They may be masked with `-inf`.
      labels: `[...]` integers. One that is no class gives its row a NaN loss and gradient.
      reduction: `"none"`, `"sum"`, or `"mean"` over the rows that are not ignored (0 if none).
      ignore_index: the label of rows whose loss and gradient are 0, or None.
      label_smoothing: the share of the target that is spread evenly over all classes.
      z_loss: adds `z_loss * logsumexp(logits)**2`.
      softcap: `c` replaces the logits with `c * tanh(logits / c)`.

    Returns:
      Losses with the shape of `labels`, or a scalar. They are float64 if `logits` is, else float32.

    >>> loss = jk.cross_entropy(jnp.zeros((3, 8)), jnp.array([5, -100, 0]))
    >>> jnp.exp(loss).round().tolist()
    [8.0, 1.0, 8.0]
    """
    op = "cross_entropy"
    logits = arguments.floats(op, "logits", logits, min_rank=1)
    labels = arguments.integers(op, "labels", labels)
    arguments.with_shape(op, "labels", labels, logits.shape[:-1])
    arguments.one_of(op, "reduction", reduction, "none", "sum", "mean")
    if logits.shape[-1] == 0:
        raise ValueError(f"{op}: logits must have 1 or more classes, got shape {logits.shape}")
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, numbers.Integral | None):
        raise TypeError(f"{op}: ignore_index must be an int or None, got {ignore_index!r}")

    canonical = _canonical_labels(labels, ignore_index)
    (losses,) = apply(
        _CROSS_ENTROPY,
        {"logits": logits, "labels": canonical},
        label_smoothing=arguments.number(op, "label_smoothing", label_smoothing, most=1),
        z_loss=arguments.number(op, "z_loss", z_loss),
        softcap=0.0 if softcap is None else arguments.number(op, "softcap", softcap, zero=False),
    )
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / jnp.maximum(jnp.sum(canonical != _IGNORED, dtype=losses.dtype), 1)


@partial(jax.jit, static_argnums=1, inline=True)
def _canonical_labels(labels: jax.Array, ignore_index: int | None) -> jax.Array:
    """int32 labels, compared in their own dtype so that none wraps around into a class."""
    limits = jnp.iinfo(labels.dtype)
    fits = (labels >= 0) & (labels <= min(limits.max, 2**31 - 1))
    canonical = jnp.where(fits, labels.astype(jnp.int32), _INVALID)
    if ignore_index is None or not limits.min <= ignore_index <= limits.max:
        return canonical
    return jnp.where(labels == labels.dtype.type(ignore_index), _IGNORED, canonical)


def _definition(
    logits: jax.Array, labels: jax.Array, *, label_smoothing: float, z_loss: float, softcap: float
) -> jax.Array:
    classes, is_ignored = logits.shape[0], labels == _IGNORED
    z = jnp.where(is_ignored, 0, logits).astype(wide(logits.dtype))
    if softcap:
        z = softcap * jnp.tanh(z / softcap)
    peak = lax.stop_gradient(z.max())
    z -= peak
    loss = remainder = jnp.log(jnp.exp(z).sum())
    # A term with no weight is left out, since it may be infinite.
    if label_smoothing < 1:
        is_label = jnp.arange(classes, dtype=jnp.int32) == labels
        loss -= (1 - label_smoothing) * jnp.where(is_label, z, 0).sum()
    if label_smoothing > 0:
        loss -= label_smoothing * z.mean()
    if z_loss:
        loss += z_loss * (peak + remainder) ** 2
    # As a factor, the NaN reaches the derivatives too.
    is_invalid = (labels == _INVALID) | (labels >= classes)
    return jnp.where(is_ignored, 0, loss * jnp.where(is_invalid, jnp.nan, 1.0))


# One block or thread takes a whole row, while XLA can spread a very wide one over the device.
_MOST_CLASSES = 2**20


def _slow(sizes: Sizes) -> str | None:
    return f"there are over {_MOST_CLASSES} classes" if sizes["v"] > _MOST_CLASSES else None


_CROSS_ENTROPY = Op(
    "cross_entropy",
    Signature("logits(v), labels():int32 -> loss():wide", saved="logsumexp(2):wide"),
    _definition,
    Handlers(),
    slow=_slow,
)
