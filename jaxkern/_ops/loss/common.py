"""What the cross-entropy ops have in common: options, labels, and the loss of one row."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern import _native
from jaxkern._ops.matmul import wide_matmul
from jaxkern._ops.quantized.quantized import checked_weight, swapped
from jaxkern._primitive import accum_dtype, arguments

# The kernels get these in place of `ignore_index`, and of any other label that is not a class.
IGNORED = _native.CONSTANTS["ignored_label"]
_INVALID = IGNORED - 1


def checked_options(
    op: str, reduction: str, label_smoothing: float, z_loss: float, softcap: float | None
) -> dict[str, float]:
    """The options of `row_loss`, in which a `softcap` of 0 is none."""
    arguments.one_of(op, "reduction", reduction, "none", "sum", "mean")
    options = {
        "label_smoothing": arguments.number(op, "label_smoothing", label_smoothing, maximum=1),
        "z_loss": arguments.number(op, "z_loss", z_loss),
        "softcap": 0.0,
    }
    if softcap is not None:
        options["softcap"] = arguments.number(op, "softcap", softcap, allow_zero=False)
    return options


def checked_layer(
    op: str, hidden: object, weight: object, transposed: bool, prefix: str = ""
) -> tuple[jax.Array, Any, int]:
    """The hidden states, the weight and the number of classes."""
    transposed = arguments.flag(op, "transposed", transposed)
    hidden = arguments.floats(op, f"{prefix}hidden", hidden, min_rank=1)
    weight, width = checked_weight(op, f"{prefix}weight", weight), hidden.shape[-1]
    if weight.ndim != 2 or weight.shape[transposed] != width or 0 in weight.shape:
        sizes = f"vocabulary, {width}" if transposed else f"{width}, vocabulary"
        raise ValueError(
            f"{op}: {prefix}weight must have shape ({sizes}), with neither 0, got {weight.shape}"
        )
    return hidden, weight, weight.shape[not transposed]


def as_matrix(weight: Any, transposed: bool) -> Any:
    """`[..., width, classes]`. XLA folds the transposition into a matmul."""
    return swapped(weight) if transposed else weight


def weight_gradient(
    hidden: jax.Array, d_logits: jax.Array, transposed: bool, precision: str, dtype: np.dtype
) -> jax.Array:
    """In the weight's own layout."""
    a, b = (d_logits, hidden) if transposed else (hidden, d_logits)
    if dtype == hidden.dtype:
        return jnp.matmul(a.mT, b, precision=precision)
    return wide_matmul(a.mT, b, precision).astype(dtype)


def checked_labels(
    op: str, value: object, shape: tuple[int, ...], ignore_index: int | None
) -> jax.Array:
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, numbers.Integral | None):
        raise TypeError(f"{op}: ignore_index must be an int or None, got {ignore_index!r}")
    if arguments.is_wide_on_host(value):  # JAX would wrap them to 32 bits.
        classes = np.where(
            (value >= 0) & (value <= arguments.INT32_MAX), value.astype(np.int32), _INVALID
        )
        value, ignore_index = np.where(value == ignore_index, IGNORED, classes), IGNORED
    labels = arguments.with_shape(op, "labels", arguments.integers(op, "labels", value), shape)
    return _canonicalize(labels, ignore_index)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _canonicalize(labels: jax.Array, ignore_index: int | None) -> jax.Array:
    """int32 labels. They are compared in their own dtype, so none wraps around into a class."""
    limits = jnp.iinfo(labels.dtype)
    fits = (labels >= 0) & (labels <= min(limits.max, arguments.INT32_MAX))
    canonical = jnp.where(fits, labels.astype(jnp.int32), _INVALID)
    if ignore_index is None or not limits.min <= ignore_index <= limits.max:
        return canonical
    return jnp.where(labels == labels.dtype.type(ignore_index), IGNORED, canonical)


def is_invalid(labels: jax.Array, classes: int) -> jax.Array:
    return (labels == _INVALID) | (labels >= classes)


def without_ignored(hidden: jax.Array, labels: jax.Array) -> jax.Array:
    """With zeros for the ignored tokens, whose hidden states may be NaN."""
    return jnp.where((labels == IGNORED)[..., None], 0, hidden)


def capped(logits: jax.Array, softcap: float) -> jax.Array:
    """A logit of -inf rules its class out, so the cap leaves it alone."""
    return jnp.where(
        jnp.isneginf(logits), lax.stop_gradient(logits), softcap * jnp.tanh(logits / softcap)
    )


def cap_slope(logits: jax.Array, softcap: float) -> jax.Array:
    return 1 - jnp.tanh(logits / softcap) ** 2


def row_loss(
    logits: jax.Array,
    labels: jax.Array,
    where: jax.Array | None = None,
    *,
    label_smoothing: float,
    z_loss: float,
    softcap: float,
) -> jax.Array:
    """The definition of the loss, for one row of logits and its label.

    Only the classes that `where` selects are in the logsumexp and in the smoothed target.
    """
    classes = logits.shape[0]
    is_ignored = labels == IGNORED
    is_label = jnp.arange(classes, dtype=jnp.int32) == labels
    is_unread = is_ignored
    if where is not None:
        is_ignored |= ~where.any()
        where |= is_ignored
        is_unread = is_ignored | ~(where | is_label)
    z = jnp.where(is_unread, 0, logits).astype(accum_dtype(logits.dtype))
    if softcap:
        z = capped(z, softcap)
    row_max = lax.stop_gradient(z.max(where=where, initial=-jnp.inf))
    z -= row_max
    log_sum = jnp.log(jnp.exp(z if where is None else jnp.where(where, z, -jnp.inf)).sum())
    loss = log_sum
    # A term with weight 0 is left out, since it may be infinite.
    if label_smoothing < 1:
        loss -= (1 - label_smoothing) * jnp.where(is_label, z, 0).sum()
    if label_smoothing > 0:
        loss -= label_smoothing * z.mean(where=where)
    if z_loss:
        loss += z_loss * (row_max + log_sum) ** 2
    # Multiplying by NaN, unlike selecting it, makes the derivatives NaN too.
    return jnp.where(is_ignored, 0, loss * jnp.where(is_invalid(labels, classes), jnp.nan, 1.0))
