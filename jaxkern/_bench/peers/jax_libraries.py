"""jax-linear-attention's Hopper kernels."""

from collections.abc import Callable
from typing import Any

import jax

from jaxkern._bench.peers.peer import Peer


def peer(function: Callable[..., Any]) -> Peer:
    return Peer("jax-linear-attention", "jla", function, uses_torch=False)


def _linear_attention(kind: str, q: jax.Array, k: jax.Array, v: jax.Array, **gates: Any) -> Any:
    from jla.ops import linear_attention

    return linear_attention(kind, q, k, v, impl="mosaic_gpu", scale=1.0, **gates)[0]


def delta_rule(q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, beta: jax.Array) -> Any:
    return _linear_attention("kda" if g.ndim == 4 else "gated_deltanet", q, k, v, g=g, beta=beta)


def mamba2(q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array) -> Any:
    return _linear_attention("simple_gla", q, k, v, g=log_decay)


def packed_attention(q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array) -> Any:
    from jla.ops.mosaic_gpu.attention import flash_attention

    return flash_attention(q, k, v, segment_ids=ids)


def ragged_dot(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> Any:
    from jla.ops.mosaic_gpu.ragged_dot import ragged_dot

    return ragged_dot(lhs, rhs, sizes)
