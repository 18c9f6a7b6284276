"""MaxText: the delta rule of Qwen3-Next, the loss, and nucleus sampling."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._accelerate.adapters import trials
from jaxkern._accelerate.findings import Mismatch
from jaxkern._accelerate.standing_in import Adapter, Normal
from jaxkern._ops.sampling.sample import sample
from jaxkern._ops.scan.linear_attention.ops import gated_delta_rule


def _delta_rule(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    chunk_size: int = 64,
    initial_state: jax.Array | None = None,
    use_qk_norm_in_gdn: bool = False,
    cp_axis: Any = None,
    compute_dtype: Any = jnp.bfloat16,
    segment_ids: jax.Array | None = None,
    init_seg: jax.Array | None = None,
    has_initial_state: bool | None = None,
    chunk_inverse: str = "block_doubling",
) -> tuple[jax.Array, jax.Array | None]:
    if cp_axis is not None or init_seg is not None:
        raise Mismatch("its sequences continue on other devices")
    options: dict[str, Any] = {"initial": initial_state, "normalize_qk": use_qk_norm_in_gdn}
    arrays = [*(x.astype(compute_dtype) for x in (query, key, value)), g, beta]
    if segment_ids is not None:
        ids = jnp.broadcast_to(segment_ids, g.shape[:2])
        # A step of padding reads and writes nothing, and belongs to the document before it.
        arrays = [jnp.where(jnp.expand_dims(ids > 0, range(2, x.ndim)), x, 0) for x in arrays]
        options["segment_ids"] = _documents(ids)
        if has_initial_state is not None and not has_initial_state:
            options["initial"] = None
    out, state = gated_delta_rule(*arrays, **options)
    return out.astype(query.dtype), None if initial_state is None else state.astype(compute_dtype)


def _documents(ids: jax.Array) -> jax.Array:
    """Each step's id, or for padding the last positive id. Before any, it is the first."""
    last = lax.cummax(jnp.where(ids > 0, jnp.arange(ids.shape[1]), 0), axis=1)
    return jnp.take_along_axis(ids, jnp.maximum(last, (ids > 0).argmax(1, keepdims=True)), 1)


def _try_delta_rule(function: Callable[..., Any], normal: Normal) -> Any:
    arguments = *trials.delta_rule_arrays(normal, key_heads=1), 4, normal(2, 2, 4, 5)
    one_document = np.sign(trials.SEGMENT_IDS)
    cases = (False, None, None), (True, trials.SEGMENT_IDS, True), (True, one_document, False)
    return [
        function(*arguments, normalizes, None, jnp.float32, ids, None, has_initial)
        for normalizes, ids, has_initial in cases
    ]


def _loss(
    logits: jax.Array, targets: jax.Array, z_loss: float = 0.0, residual_dtype: Any = None
) -> tuple[jax.Array, jax.Array]:
    """The same loss with no custom derivative, so that a pattern can follow the logits into it."""
    losses = -(lax.stop_gradient(targets) * jax.nn.log_softmax(logits)).sum(-1)
    if isinstance(z_loss, int | float) and z_loss == 0:
        return losses, jnp.zeros(losses.shape, logits.dtype)
    penalties = lax.stop_gradient(z_loss) * jax.nn.logsumexp(logits, -1) ** 2
    return losses + penalties, lax.stop_gradient(penalties)


def _try_loss(function: Callable[..., Any], normal: Normal) -> Any:
    targets = np.eye(5, dtype=np.float32)[:3]
    results, pullback = jax.vjp(lambda logits: function(logits, targets, 0.1), normal(3, 5))
    return results, pullback(results)


def _sample(logits: jax.Array, nucleus_topp: float, temperature: Any, rng: jax.Array) -> jax.Array:
    if not (isinstance(temperature, int | float) and temperature == 1 and 0 <= nucleus_topp <= 1):
        raise Mismatch("it filters before it applies a temperature")
    return sample(rng, logits, top_p=nucleus_topp).astype(int)


def _try_sample(function: Callable[..., Any], normal: Normal) -> Any:
    return trials.kept_tokens(lambda logits, key: function(logits, 0.55, 1.0, key))


ADAPTERS = [
    Adapter(
        "scan",
        "gated_delta_rule",
        "maxtext.models.qwen3",
        "jax_chunk_gated_delta_rule",
        _delta_rule,
        _try_delta_rule,
    ),
    Adapter(
        "loss",
        "log_softmax",
        "maxtext.utils.max_utils",
        "cross_entropy_with_logits",
        _loss,
        _try_loss,
    ),
    Adapter(
        "sampling",
        "sample",
        "maxtext.inference.inference_utils",
        "sample_nucleus_topp_logits",
        _sample,
        _try_sample,
    ),
]
