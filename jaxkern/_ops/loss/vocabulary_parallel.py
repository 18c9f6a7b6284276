"""Cross-entropy with the vocabulary split across devices, which exchange two numbers a row."""

import jax
import jax.numpy as jnp

from jaxkern._ops.loss import common
from jaxkern._primitive import Arrays, ShardedAxis, accum_dtype


def loss_pass(
    kind: str,
    vocabulary: ShardedAxis,
    logits: jax.Array,
    labels: jax.Array,
    tangent: jax.Array | None,
    *,
    label_smoothing: float,
    z_loss: float,
    softcap: float,
) -> Arrays:
    """From a shard's logits and a tangent or cotangent, to "loss" and "d_loss" or "d_logits".

    The losses and their tangents are partial sums, which the factory adds up over devices.
    """
    width = logits.shape[-1]
    shard = vocabulary.index
    classes = width * vocabulary.num_shards
    labels = labels[..., None]
    is_ignored = labels == common.IGNORED
    z = jnp.where(is_ignored, 0, logits).astype(accum_dtype(logits.dtype))
    cap_derivative: jax.Array | float = 1.0
    if softcap:
        z, cap_derivative = common.capped(z, softcap), common.cap_slope(z, softcap)
    row_max = vocabulary.all_reduce(z.max(-1, keepdims=True), "max")
    z -= row_max
    log_sum = jnp.log(vocabulary.all_reduce(jnp.exp(z).sum(-1, keepdims=True)))
    logsumexp = row_max + log_sum
    is_label = shard * width + jnp.arange(width, dtype=jnp.int32) == labels
    target = ((1 - label_smoothing) * is_label + label_smoothing / classes).astype(z.dtype)

    # Terms that every shard knows are counted once, on the first.
    loss = jnp.where(shard == 0, log_sum + z_loss * logsumexp**2, 0)
    loss -= jnp.where(target > 0, target * z, 0).sum(-1, keepdims=True)
    gradient = (jnp.exp(z - log_sum) * (1 + 2 * z_loss * logsumexp) - target) * cap_derivative
    is_invalid = (labels < 0) | (labels >= classes)
    scale = jnp.where(is_ignored, 0, jnp.where(is_invalid, jnp.nan, 1))
    gradient *= scale
    results = {"loss": (scale * loss)[..., 0]}
    if tangent is None:
        return results
    if kind == "jvp":
        return results | {"d_loss": jnp.where(is_ignored, 0, gradient * tangent).sum(-1)}
    return results | {
        "d_logits": jnp.where(is_ignored, 0, gradient * tangent[..., None]).astype(logits.dtype)
    }
