"""Cross-entropy of a linear layer's logits, a chunk of tokens at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkern._ops.loss import chunked_logits, chunked_vocabulary, common, exponentials
from jaxkern._ops.loss.quantized_heads import apply_loss, widened_if_faster
from jaxkern._ops.quantized.quantized import Quantized, has_quantized
from jaxkern._primitive import (
    Implementation,
    Op,
    Problem,
    Rejection,
    Signature,
    accum_dtype,
    arguments,
    compat,
    handler,
    unsupported,
    with_standard_promotion,
)
from jaxkern._primitive.weighted_sum import weighted_sum


@with_standard_promotion
def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike | Quantized,
    labels: ArrayLike,
    *,
    token_weights: ArrayLike | None = None,
    reduction: str = "none",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    recompute: bool | None = None,
    bias: ArrayLike | None = None,
    logits_dtype: DTypeLike | None = None,
    transposed: bool = False,
) -> jax.Array:
    """`cross_entropy(hidden @ weight, labels, ...)`, holding only a chunk of the logits at a time.

    The matmuls promote as `@` does, and follow JAX's matmul precision. The weight's gradient is
    summed in float32 or wider. Options that are not listed here are those of `cross_entropy`.

    Args:
      hidden: `[..., h]` floats.
      weight: `[h, vocabulary]` floats.
      labels: `[...]` integers.
      token_weights: `[...]` weights of the tokens' losses. The mean divides by their sum over the
        tokens that are not ignored, and is 0 if that sum is 0. A token of weight 0 adds nothing,
        whatever its label and its hidden state.
      recompute: False computes a reduced loss's gradients along with its value and saves them, so
        no matmul is repeated. True forms the logits again in the backward pass and saves nothing
        of the weight's size: use it inside a `scan`. None means False except in float16, where a
        loss scale must be applied before rounding. Under `vmap`, or with no reduction, the logits
        are always recomputed.
      bias: `[vocabulary]` floats, which are added to the logits.
      logits_dtype: None or float32 keeps the logits from being rounded to 16 bits. The dtype of
        `hidden @ weight` rounds them to that.
      transposed: whether the weight is `[vocabulary, h]`, as a tied embedding is.

    Returns:
      Losses with the shape of `labels`, or a scalar, in float32 or wider.

    >>> hidden, weight, labels = jnp.ones((3, 4)), jnp.ones((4, 8)), jnp.array([5, -100, 0])
    >>> jnp.exp(jk.linear_cross_entropy(hidden, weight, labels, reduction="mean")).round().item()
    8.0
    """
    op = "linear_cross_entropy"
    hidden, weight, classes = common.checked_layer(op, hidden, weight, transposed)
    tokens, product_dtype = hidden.shape[:-1], jnp.promote_types(hidden.dtype, weight.dtype)
    bias = arguments.optional_floats(op, "bias", bias, (classes,))
    if logits_dtype is not None and jnp.dtype(logits_dtype) not in (product_dtype, jnp.float32):
        raise ValueError(
            f"{op}: logits_dtype must be float32, {product_dtype} or None, got {logits_dtype}"
        )
    is_wide = logits_dtype is None or jnp.dtype(logits_dtype).itemsize > 2
    labels = common.checked_labels(op, labels, tokens, ignore_index)
    if token_weights is not None:
        token_weights = arguments.floats(
            op, "token_weights", token_weights, also=["integers", "bools"]
        )
        arguments.with_shape(op, "token_weights", token_weights, tokens)
    options = common.checked_options(op, reduction, label_smoothing, z_loss, softcap)
    if recompute is None:
        recompute = jnp.float16 in (hidden.dtype, weight.dtype)
    recompute = arguments.flag(op, "recompute", recompute)
    transposed, [(hidden, weight)] = widened_if_faster(op, transposed, (hidden, weight))
    return _loss(
        hidden,
        weight,
        labels,
        token_weights,
        bias,
        reduction,
        recompute,
        (*options.items(), ("is_wide", is_wide), ("transposed", bool(transposed))),
    )


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def _loss(
    hidden: jax.Array,
    weight: jax.Array,
    labels: jax.Array,
    token_weights: jax.Array | None,
    bias: jax.Array | None,
    reduction: str,
    recompute: bool,
    options: tuple[tuple[str, float], ...],
) -> jax.Array:
    hidden = hidden.astype(jnp.promote_types(hidden.dtype, weight.dtype))
    dtype, transposed = accum_dtype(hidden.dtype), bool(dict(options)["transposed"])
    if token_weights is not None:
        # A token of weight 0 keeps its label if it can, as the weight's gradient is its loss.
        is_safe = jnp.all(jnp.abs(hidden) < jnp.finfo(hidden.dtype).max ** 0.5, -1)
        is_safe &= ~common.is_invalid(labels, weight.shape[not transposed])
        labels = jnp.where((token_weights == 0) & ~is_safe, common.IGNORED, labels)
    unmasked = 1 if token_weights is None else token_weights.astype(dtype)
    token_weights = jnp.where(labels == common.IGNORED, 0, unmasked).astype(dtype)
    if reduction == "mean":
        total = token_weights.sum()
        token_weights *= jnp.where(total == 0, 0, 1 / jnp.where(total == 0, 1, total))
    # The derivatives' matmuls are traced later, when the setting may have changed.
    precision = compat.matmul_precision()

    def weighted_losses(
        token_weights: jax.Array,
        hidden: jax.Array,
        weight: jax.Array,
        labels: jax.Array,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        inputs = {
            "hidden": hidden,
            "weight": weight,
            "labels": labels,
            "token_weights": token_weights,
            "bias": bias,
        }
        op = _op(labels.ndim, transposed, recompute or reduction == "none")
        return apply_loss(op, inputs, precision=precision, **dict(options))[0]

    operands = token_weights, hidden, weight, labels, *([] if bias is None else [bias])
    if reduction == "none":
        return weighted_losses(*operands)
    if recompute or has_quantized(weight):
        return weighted_losses(*operands).sum()
    return weighted_sum("linear_cross_entropy", weighted_losses, *operands)


def _definition(
    hidden: jax.Array,
    weight: jax.Array,
    labels: jax.Array,
    token_weights: jax.Array,
    bias: jax.Array | None = None,
    *,
    precision: str,
    is_wide: bool,
    transposed: bool,
    **options: Any,
) -> jax.Array:
    weight = common.as_matrix(weight, transposed)

    def of_tokens(hidden: jax.Array, labels: jax.Array) -> list[jax.Array]:
        hidden = common.without_ignored(hidden, labels)
        losses: Callable[..., jax.Array] = functools.partial(common.row_loss, **options)
        for _ in labels.shape:
            losses = jax.vmap(losses)
        return [
            losses(
                chunked_logits.logits_of(
                    "linear_cross_entropy", hidden, weight, bias, precision, is_wide
                ),
                labels,
            )
        ]

    return token_weights * chunked_logits.map_token_chunks(of_tokens, weight, hidden, labels)[0]


def _in_float32(implementation: Implementation) -> Implementation:
    def check(problem: Problem) -> Rejection | None:
        if not problem.options["is_wide"]:
            return unsupported("logits_dtype asks for rounded logits")
        return implementation.check(problem)

    return dataclasses.replace(implementation, check=check)


@functools.cache
def _op(token_axes: int, transposed: bool, saves_statistics: bool) -> Op:
    """One item has all of the tokens, so that the weight's gradient is a matmul over them.

    Without `saves_statistics`, the gradient needs nothing of the value, and finds the losses too.
    """
    axes = [f"t{i}" for i in range(token_axes)]
    t = " ".join(axes)
    by_xla, by_kernel = handler(chunked_logits.run), _in_float32(chunked_vocabulary.BY_KERNEL)
    gradient = by_kernel if saves_statistics else _in_float32(exponentials.IMPLEMENTATION)
    return Op(
        name="linear_cross_entropy",
        signature=Signature(
            f"hidden({t} h), weight({'v h' if transposed else 'h v'}), labels({t}):int32,"
            f" token_weights({t}):accum, bias(v) -> loss({t}):accum",
            residuals=f"statistics({t} 3):accum" * saves_statistics,
            parameters=["weight", "bias"],
            splittable=[*axes, "v"],
            reductions={"statistics": "max"},  # Every shard of the vocabulary has the same.
        ),
        definition=_definition,
        implementations={"fwd": [by_kernel, by_xla], "jvp": [by_xla], "vjp": [gradient, by_xla]},
        has_templates=True,
    )
