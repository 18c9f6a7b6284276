"""What the two cross-entropy ops share: their options, their labels, and one row's loss."""

import numbers
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._primitive import arguments, wide

# What the kernels get in place of `ignore_index`, and of any other label that is no class.
IGNORED, _INVALID = -1, -2


def checked_options(
    op: str, reduction: str, label_smoothing: float, z_loss: float, softcap: float | None
) -> dict[str, float]:
    arguments.one_of(op, "reduction", reduction, "none", "sum", "mean")
    return {
        "label_smoothing": arguments.number(op, "label_smoothing", label_smoothing, most=1),
        "z_loss": arguments.number(op, "z_loss", z_loss),
        "softcap": 0.0 if softcap is None else arguments.number(op, "softcap", softcap, zero=False),
    }


def checked_labels(
    op: str, labels: Any, shape: tuple[int, ...], ignore_index: int | None
) -> jax.Array:
    labels = arguments.with_shape(op, "labels", arguments.integers(op, "labels", labels), shape)
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, numbers.Integral | None):
        raise TypeError(f"{op}: ignore_index must be an int or None, got {ignore_index!r}")
    return _canonical(labels, ignore_index)


@partial(jax.jit, static_argnums=1, inline=True)
def _canonical(labels: jax.Array, ignore_index: int | None) -> jax.Array:
    """int32 labels, compared in their own dtype so that none wraps around into a class."""
    limits = jnp.iinfo(labels.dtype)
    fits = (labels >= 0) & (labels <= min(limits.max, 2**31 - 1))
    canonical = jnp.where(fits, labels.astype(jnp.int32), _INVALID)
    if ignore_index is None or not limits.min <= ignore_index <= limits.max:
        return canonical
    return jnp.where(labels == labels.dtype.type(ignore_index), IGNORED, canonical)


def of_row(
    logits: jax.Array, labels: jax.Array, *, label_smoothing: float, z_loss: float, softcap: float
) -> jax.Array:
    classes, is_ignored = logits.shape[0], labels == IGNORED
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
