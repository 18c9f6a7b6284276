"""KerasHub's Qwen3.5: its delta rule, which is unrolled in Python, and its convolution."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._accelerate.standing_in import Adapter
from jaxkern._ops.scan.causal_conv1d import causal_conv1d
from jaxkern._ops.scan.linear_attention.ops import gated_delta_rule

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


def _try_delta_rule(function: Callable[..., Any], normal: Callable[..., np.ndarray]) -> Any:
    arrays = normal(2, 7, 3, 4), normal(2, 7, 3, 4), normal(2, 7, 3, 5)
    gates = -abs(normal(2, 7, 3)), 1 / (1 + normal(2, 7, 3) ** 2)
    return function(*arrays, *gates, 4, normal(2, 3, 4, 5), True, normal(2, 7) > 0)


def _convolution(x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    taps = jnp.asarray(weight).reshape(weight.shape[0], -1).T  # It may be a variable of Keras's.
    return causal_conv1d(x.mT, taps, None if bias is None else jnp.asarray(bias))[0].mT


def _try_convolution(function: Callable[..., Any], normal: Callable[..., np.ndarray]) -> Any:
    return function(normal(2, 3, 7), normal(3, 1, 4), normal(3))


ADAPTERS = [
    Adapter(
        "scan", "gated_delta_rule", _MODULE, "_chunk_gated_delta_rule", _delta_rule, _try_delta_rule
    ),
    Adapter("scan", "causal_conv1d", _MODULE, "_causal_conv1d", _convolution, _try_convolution),
]
