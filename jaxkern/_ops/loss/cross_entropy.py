"""Softmax cross-entropy with integer labels."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._ops.loss import common, vocabulary_parallel
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Implementation,
    Op,
    Problem,
    Rejection,
    Signature,
    Sizes,
    apply,
    arguments,
    call_handler,
    every_pass,
    handler,
    reference,
    slower,
    with_standard_promotion,
)


@with_standard_promotion
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    *,
    reduction: str = "none",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> jax.Array:
    """`logsumexp(logits) - logits[label]` over `axis`, in float32 or wider.

    Args:
      logits: `[..., classes]` floats. They may be masked with `-inf`.
      labels: `[...]` integers. One that is not a class gives its row a NaN loss and gradient.
      axis: the axis of classes, or several that are flattened into one, as in optax.
      where: bools with the rank of `logits`, for the classes to include, or of `labels`, for the
        rows. A row with no class is ignored.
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
    axes = arguments.axes(op, axis, logits.ndim)
    rows = tuple(size for i, size in enumerate(logits.shape) if i not in axes)
    labels = common.checked_labels(op, labels, rows, ignore_index)
    options = common.checked_options(op, reduction, label_smoothing, z_loss, softcap)
    classes = math.prod(logits.shape[i] for i in axes)
    if classes == 0:
        raise ValueError(f"{op}: logits must have 1 or more classes, got shape {logits.shape}")

    def as_rows(x: jax.Array) -> jax.Array:
        if axes == (x.ndim - 1,):
            return x
        return jnp.moveaxis(x, axes, range(-len(axes), 0)).reshape(*rows, classes)

    inputs = {"logits": as_rows(logits)}
    if where is not None:
        where = arguments.bools(op, "where", where)
        if where.ndim == logits.ndim:
            arguments.broadcastable(op, "where", where, logits.shape)
            inputs["where"] = as_rows(jnp.broadcast_to(where, logits.shape))
            where = inputs["where"].any(-1)
        labels = jnp.where(
            arguments.broadcastable(op, "where", where, rows), labels, common.IGNORED
        )

    declared = _MASKED_CROSS_ENTROPY if "where" in inputs else _CROSS_ENTROPY
    (losses,) = apply(declared, inputs | {"labels": labels}, **options)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / jnp.maximum(jnp.sum(labels != common.IGNORED, dtype=losses.dtype), 1)


# The kernel gives a row to one block, while XLA can spread a very wide row over the device.
_MAX_CLASSES = 2**20
_MIN_GPU_CLASSES = 33
_MIN_GPU_FLOAT64_ROWS = 16


def _limits(dtype: np.dtype, sizes: Sizes) -> Rejection | None:
    return slower(f"there are over {_MAX_CLASSES} classes") if sizes["v"] > _MAX_CLASSES else None


def _check_speed(problem: Problem) -> Rejection | None:
    if problem.platform != "cuda":
        return None
    if problem.sizes["v"] < _MIN_GPU_CLASSES:
        return slower("XLA fuses the loss of so few classes with its neighbours")
    # Under a vmap, a derivative may have more rows than the value that saved its residual.
    is_value_alone = problem.call.kind == "fwd" and not problem.wants("logsumexp")
    has_few_rows = problem.elements < _MIN_GPU_FLOAT64_ROWS * problem.sizes["v"]
    if is_value_alone and has_few_rows and problem.dtype == np.float64:
        return slower("XLA spreads a few float64 rows over the card")
    return None


def _run(flat: FlatCall) -> Arrays:
    vocabulary, operands = flat.split["v"], flat.operands
    if not vocabulary.is_split:
        return call_handler(flat)
    tangent = operands.get("d_logits", operands.get("d_loss"))
    logits, labels, options = operands["logits"], operands["labels"], flat.problem.options
    results = vocabulary_parallel.loss_pass(
        flat.kind, vocabulary, logits, labels, tangent, **options
    )
    # These passes read no residual, so zeros stand in for it.
    return {
        name: jnp.broadcast_to(results.get(name, 0), wanted.shape).astype(wanted.dtype)
        for name, wanted in flat.results.items()
    }


_MASKED_CROSS_ENTROPY = Op(
    name="cross_entropy",
    signature=Signature("logits(v), labels():int32, where(v):bool -> loss():accum"),
    definition=common.row_loss,
    implementations=every_pass(
        Implementation(reference.run_on_shard, name="plain JAX, into which XLA fuses the mask")
    ),
    limits=lambda dtype, sizes: slower("XLA fuses the mask into its own loss"),
)
_CROSS_ENTROPY = Op(
    name="cross_entropy",
    signature=Signature(
        "logits(v), labels():int32 -> loss():accum",
        residuals="logsumexp(2):accum",
        splittable=["v"],
    ),
    definition=common.row_loss,
    implementations=every_pass(handler(_run, check=_check_speed)),
    limits=_limits,
)
