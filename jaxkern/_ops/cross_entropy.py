"""Softmax cross-entropy with integer labels."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._ops import losses
from jaxkern._primitive import Handlers, Op, Signature, apply, arguments
from jaxkern._primitive.op import Sizes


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
    labels = losses.checked_labels(op, labels, logits.shape[:-1], ignore_index)
    options = losses.checked_options(op, reduction, label_smoothing, z_loss, softcap)
    if logits.shape[-1] == 0:
        raise ValueError(f"{op}: logits must have 1 or more classes, got shape {logits.shape}")

    (each,) = apply(_CROSS_ENTROPY, {"logits": logits, "labels": labels}, **options)
    if reduction == "none":
        return each
    if reduction == "sum":
        return each.sum()
    return each.sum() / jnp.maximum(jnp.sum(labels != losses.IGNORED, dtype=each.dtype), 1)


# One block or thread takes a whole row, while XLA can spread a very wide one over the device.
_MOST_CLASSES = 2**20


def _slow(sizes: Sizes) -> str | None:
    return f"there are over {_MOST_CLASSES} classes" if sizes["v"] > _MOST_CLASSES else None


_CROSS_ENTROPY = Op(
    "cross_entropy",
    Signature("logits(v), labels():int32 -> loss():wide", saved="logsumexp(2):wide"),
    losses.of_row,
    Handlers(),
    slow=_slow,
)
