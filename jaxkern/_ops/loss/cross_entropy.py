"""Softmax cross-entropy with integer labels."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._ops.loss import common
from jaxkern._primitive import (
    Op,
    Rejection,
    Signature,
    Sizes,
    apply,
    arguments,
    every_pass,
    handler,
    slower,
)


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
      labels: `[...]` integers. One that is not a class gives its row a NaN loss and gradient.
      reduction: `"none"`, `"sum"`, or `"mean"` over the rows that are not ignored (0 if none).
      ignore_index: the label of rows whose loss and gradient are 0, or None.
      label_smoothing: the fraction of the target that is spread evenly over all classes.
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
    labels = common.checked_labels(op, labels, logits.shape[:-1], ignore_index)
    options = common.checked_options(op, reduction, label_smoothing, z_loss, softcap)
    if logits.shape[-1] == 0:
        raise ValueError(f"{op}: logits must have 1 or more classes, got shape {logits.shape}")

    (losses,) = apply(_CROSS_ENTROPY, {"logits": logits, "labels": labels}, **options)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / jnp.maximum(jnp.sum(labels != common.IGNORED, dtype=losses.dtype), 1)


# The kernel gives a row to one block, while XLA can spread a very wide row over the device.
_MAX_CLASSES = 2**20


def _limits(dtype: np.dtype, sizes: Sizes) -> Rejection | None:
    return slower(f"there are over {_MAX_CLASSES} classes") if sizes["v"] > _MAX_CLASSES else None


_CROSS_ENTROPY = Op(
    name="cross_entropy",
    signature=Signature(
        "logits(v), labels():int32 -> loss():accum", residuals="logsumexp(2):accum"
    ),
    definition=common.row_loss,
    implementations=every_pass(handler()),
    limits=_limits,
)
