"""Cross-entropy of a linear layer's logits, a chunk of tokens at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops import losses
from jaxkern._ops.logit_chunks import LogitChunks, count_chunks
from jaxkern._primitive import Op, Signature, apply, arguments, wide
from jaxkern._primitive.sharding import shards_along
from jaxkern._primitive.total import total


def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    token_weights: ArrayLike | None = None,
    reduction: str = "none",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    recompute: bool | None = None,
) -> jax.Array:
    """`cross_entropy(hidden @ weight, labels, ...)`, holding only a chunk of the logits at a time.

    The products promote as `@` does, and follow JAX's matmul precision. The weight's gradient is
    summed in float32 or wider. Options that are not listed here are those of `cross_entropy`.

    Args:
      hidden: `[..., h]` floats.
      weight: `[h, vocabulary]` floats.
      labels: `[...]` integers.
      token_weights: `[...]` factors of the tokens' losses. The mean divides by their sum over the
        tokens that are not ignored, and is 0 if that is.
      recompute: False finds a reduced loss's gradients along with its value and saves them, which
        repeats no product. True forms the logits again going backward and saves nothing of the
        weight's size: use it inside a `scan`. None is False but in float16, where a loss scale must
        come before the rounding. Under `vmap`, or with no reduction, it is always True.

    Returns:
      Losses with the shape of `labels`, or a scalar, in float32 or wider.

    >>> hidden, weight, labels = jnp.ones((3, 4)), jnp.ones((4, 8)), jnp.array([5, -100, 0])
    >>> jnp.exp(jk.linear_cross_entropy(hidden, weight, labels, reduction="mean")).round().item()
    8.0
    """
    op = "linear_cross_entropy"
    hidden = arguments.floats(op, "hidden", hidden, min_rank=1)
    weight = arguments.floats(op, "weight", weight)
    tokens, features = hidden.shape[:-1], hidden.shape[-1]
    if weight.ndim != 2 or weight.shape[0] != features or 0 in weight.shape:
        raise ValueError(
            f"{op}: weight must have shape ({features}, vocabulary), with neither 0, "
            f"got {weight.shape}"
        )
    labels = losses.checked_labels(op, labels, tokens, ignore_index)
    if token_weights is not None:
        token_weights = arguments.floats(
            op, "token_weights", token_weights, also=["integers", "bools"]
        )
        arguments.with_shape(op, "token_weights", token_weights, tokens)
    options = losses.checked_options(op, reduction, label_smoothing, z_loss, softcap)
    if recompute is None:
        recompute = jnp.float16 in (hidden.dtype, weight.dtype)
    recompute = arguments.flag(op, "recompute", recompute)
    return _loss(hidden, weight, labels, token_weights, reduction, recompute, (*options.items(),))


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _loss(
    hidden: jax.Array,
    weight: jax.Array,
    labels: jax.Array,
    token_weights: jax.Array | None,
    reduction: str,
    recompute: bool,
    options: tuple[tuple[str, float], ...],
) -> jax.Array:
    hidden = hidden.astype(jnp.promote_types(hidden.dtype, weight.dtype))
    dtype = wide(hidden.dtype)
    given = 1 if token_weights is None else token_weights.astype(dtype)
    factors = jnp.where(labels == losses.IGNORED, 0, given).astype(dtype)
    if reduction == "mean":
        count = factors.sum()
        factors *= jnp.where(count == 0, 0, 1 / jnp.where(count == 0, 1, count))
    # The products of the derivatives are traced later, when the setting may have changed.
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]

    def terms(factors: jax.Array, hidden: Any, weight: Any, labels: Any) -> jax.Array:
        inputs = {"hidden": hidden, "weight": weight, "labels": labels, "factors": factors}
        return apply(_op(labels.ndim), inputs, precision=precision or "default", **dict(options))[0]

    operands = factors, hidden, weight, labels
    if reduction == "none":
        return terms(*operands)
    return terms(*operands).sum() if recompute else total(terms, *operands)


def _definition(
    hidden: jax.Array,
    weight: jax.Array,
    labels: jax.Array,
    factors: jax.Array,
    *,
    precision: str,
    **options: Any,
) -> jax.Array:
    def of_tokens(tokens: tuple[jax.Array, jax.Array]) -> jax.Array:
        of_rows: Any = functools.partial(losses.of_row, **options)
        for _ in tokens[1].shape:
            of_rows = jax.vmap(of_rows)
        logits = jnp.matmul(tokens[0], weight.astype(hidden.dtype), precision=precision)
        return of_rows(logits, tokens[1])

    is_symbolic = any(map(jax.export.is_symbolic_dim, hidden.shape + weight.shape))
    row_bytes = weight.shape[1] * wide(hidden.dtype).itemsize
    chunks = 1 if is_symbolic else count_chunks(labels.size, row_bytes, jax.default_backend())
    if chunks == 1:
        return factors * of_tokens((hidden, labels))

    # Chunks interleave along the longest axis, so that each is spread over the same devices.
    axis = max(range(labels.ndim), key=labels.shape.__getitem__)
    length, shards = labels.shape[axis], shards_along(hidden, axis)
    chunks = min(chunks, length // shards)
    padding = -length % (chunks * shards)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, padding * (i == axis)) for i in range(x.ndim)])
        return jnp.moveaxis(
            x.reshape(*x.shape[:axis], -1, chunks, *x.shape[axis + 1 :]), axis + 1, 0
        )

    found = jnp.moveaxis(
        lax.map(jax.checkpoint(of_tokens), (split(hidden), split(labels))), 0, axis + 1
    )
    found = found.reshape(*labels.shape[:axis], length + padding, *labels.shape[axis + 1 :])
    return factors * lax.slice_in_dim(found, 0, length, axis=axis)


@functools.cache
def _op(token_axes: int) -> Op:
    """An item is all of the tokens, so that the weight's gradient is a product over them."""
    axes = [f"t{i}" for i in range(token_axes)]
    t = ", ".join(axes)
    signature = Signature(
        f"hidden({t}, h), weight(h, v), labels({t}):int32, factors({t}):wide -> loss({t}):wide",
        shared=["weight"],
        splittable=" ".join([*axes, "v"]),
    )
    return Op("linear_cross_entropy", signature, _definition, LogitChunks())
