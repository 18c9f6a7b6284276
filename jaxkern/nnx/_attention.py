"""Attention with the signature of Flax's own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._ops.attention.dot_product_attention import attention
from jaxkern._primitive import with_standard_promotion


@with_standard_promotion
def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    module: Any = None,
    promote_dtype: Callable[..., Any] | None = None,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    **options: Any,
) -> jax.Array:
    """`jk.dot_product_attention` as an `attention_fn` for Flax's Linen and NNX layers.

    The arguments are those of Flax's function. The softmax is always in float32 or wider. `options`
    are further arguments of `jk.dot_product_attention`, for use with `functools.partial`.

    >>> from flax import nnx
    >>> layer = nnx.MultiHeadAttention(
    ...     2, 16, attention_fn=dot_product_attention, decode=False, rngs=nnx.Rngs(0)
    ... )
    >>> x = jnp.ones((3, 5, 16))
    >>> layer(x, mask=nnx.make_causal_mask(x[..., 0])).shape
    (3, 5, 16)
    """
    hooks = module, einsum_dot_general, qk_attn_weights_einsum, attn_weights_value_einsum
    if any(hook is not None for hook in hooks):
        raise ValueError(
            "dot_product_attention: sow_weights and custom einsums need the matrix of attention "
            "weights, which is never formed; use Flax's own attention_fn for those"
        )
    arrays = query, key, value
    if promote_dtype:
        arrays = promote_dtype(arrays, dtype=dtype)
    common = jnp.result_type(*arrays) if dtype is None else dtype
    drops = dropout_rate > 0 and not deterministic
    if drops and dropout_rng is None:
        raise ValueError(
            "dot_product_attention: dropout needs a dropout_rng, or deterministic=True"
        )
    return attention(
        *(jnp.asarray(x, common) for x in arrays),
        bias=bias,
        mask=None if mask is None else jnp.asarray(mask, bool),
        is_causal=is_causal,
        dropout_rate=dropout_rate if drops else 0.0,
        dropout_key=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
        **options,
    )
