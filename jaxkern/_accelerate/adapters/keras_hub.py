"""KerasHub: the delta rule and the convolution of Qwen3.5, and top-p sampling."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._accelerate.adapters import trials
from jaxkern._accelerate.findings import Mismatch
from jaxkern._accelerate.standing_in import Adapter, Normal
from jaxkern._ops.sampling.sample import sample
from jaxkern._ops.scan.causal_conv1d import causal_conv1d
from jaxkern._ops.scan.linear_attention.ops import gated_delta_rule

_SAMPLER = "keras_hub.src.samplers.top_p_sampler"
_MODULE = "keras_hub.src.models.qwen3_5.qwen3_5_gated_delta_net"


def _delta_rule(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    chunk_size: int = 64,
    initial_state: jax.Array | None = None,
    output_final_state: bool = False,
    padding_mask: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array | None]:
    """The library ignores `padding_mask` too. The trial notices if that changes."""
    out, state = gated_delta_rule(
        query, key, value, g, beta, normalize_qk=True, initial=initial_state
    )
    return out.astype(query.dtype), state if output_final_state else None


def _try_delta_rule(function: Callable[..., Any], normal: Normal) -> Any:
    arrays = trials.delta_rule_arrays(normal)
    return function(*arrays, 4, normal(2, 2, 4, 5), True, trials.SEGMENT_IDS > 0)


def _convolution(x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    taps = jnp.asarray(weight).reshape(weight.shape[0], -1).T  # It may be a variable of Keras's.
    return causal_conv1d(x.mT, taps, None if bias is None else jnp.asarray(bias))[0].mT


def _try_convolution(function: Callable[..., Any], normal: Normal) -> Any:
    return function(normal(2, 3, 7), normal(3, 1, 4), normal(3))


def _next_token(self: Any, probabilities: jax.Array) -> jax.Array:
    if self.k is not None:
        raise Mismatch("it sorts only its top k")
    logits = jnp.log(probabilities.astype(jnp.float32))
    return sample(self.seed_generator.next(), logits, top_p=np.clip(self.p, 0, 1))


def _try_next_token(function: Callable[..., Any], normal: Normal) -> Any:
    sampler = sys.modules[_SAMPLER].TopPSampler(p=0.55, seed=0)
    return trials.kept_tokens(lambda logits, key: function(sampler, jnp.exp(logits)))


ADAPTERS = [
    Adapter(
        "scan", "gated_delta_rule", _MODULE, "_chunk_gated_delta_rule", _delta_rule, _try_delta_rule
    ),
    Adapter("scan", "causal_conv1d", _MODULE, "_causal_conv1d", _convolution, _try_convolution),
    Adapter(
        "sampling", "sample", _SAMPLER, "TopPSampler.get_next_token", _next_token, _try_next_token
    ),
]
