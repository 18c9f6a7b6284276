"""The Hopper kernels of jax-linear-attention and of FlashAttention-3."""

from collections.abc import Callable
from typing import Any

import jax

from jaxkern._bench.peers.peer import Peer


def peer(function: Callable[..., Any], **options: Any) -> Peer:
    return Peer("jax-linear-attention", "jla", function, uses_torch=False, **options)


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


def _flash_attention_3(q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
    from flash_attn3_jax import flash_mha

    return flash_mha(q, k, v, is_causal=True)


CAUSAL_ATTENTION = Peer("FlashAttention-3", "flash_attn3_jax", _flash_attention_3, uses_torch=False)


def ragged_dot(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> Any:
    from jla.ops.mosaic_gpu.ragged_dot import ragged_dot

    return ragged_dot(lhs, rhs, sizes)


def selective_scan(x: jax.Array, dt: jax.Array, A: jax.Array, B: jax.Array, C: jax.Array) -> Any:
    from jla.ops.mosaic_gpu.mamba1 import mamba1

    return mamba1(C, B, x, dt, A)[0]


def convolution(x: jax.Array, weight: jax.Array) -> Any:
    from jla.ops.mosaic_gpu.short_conv import short_conv

    return short_conv(x, weight.T)


def _linear_loss(hidden: jax.Array, embedding: jax.Array, labels: jax.Array) -> Any:
    from jla.ops.cross_entropy import linear_cross_entropy_objective

    sums = linear_cross_entropy_objective(hidden, embedding, labels, impl="mosaic_gpu")
    return sums.objective_sum / len(labels)


LINEAR_LOSS_WITH_GRADIENTS = peer(
    jax.value_and_grad(_linear_loss, (0, 1)),
    to_layout=lambda hidden, weight, labels: (hidden, weight.T, labels),
    from_layout=lambda result: (result[0], (result[1][0], result[1][1].T)),
)
