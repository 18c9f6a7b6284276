"""Attention of a few queries to a paged cache, which the decoding kernel reads where it is.

An item is one query, so all rows of a block see the same keys, and none reads a later token.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.attention import caches, decode
from jaxkern._ops.attention.caches import Cache, Rules, Spans
from jaxkern._ops.attention.problem import MAX_LENGTH
from jaxkern._primitive import Op, Signature, accum_dtype, apply, reference


def suits(q: jax.Array, cache: Cache, rules: Rules) -> bool:
    return (
        cache.page_table is not None
        and cache.holds(q.dtype)
        and q.dtype.itemsize == 2
        and q.shape[1] <= decode.MAX_QUERIES
        and cache.room <= MAX_LENGTH
        and rules.factor is None
        and rules.scale > 0
    )


def attend(q: jax.Array, cache: Cache, spans: Spans, rules: Rules) -> jax.Array:
    assert cache.page_table is not None and cache.values is not None
    (batch, tokens, _, width), key_heads = q.shape, cache.keys.shape[2]
    positions = spans.lengths[:, None] + jnp.arange(tokens, dtype=jnp.int32)
    reach = positions - spans.firsts[:, None]
    heads = key_heads, q.shape[2] // key_heads
    sinks = rules.sinks
    inputs = {
        "query": q.reshape(batch, tokens, 1, *heads, width),
        "key": lax.collapse(cache.keys, 0, 2),
        "value": lax.collapse(cache.values, 0, 2),
        "page_table": cache.page_table[:, None],
        "key_length": jnp.where(positions < spans.ends[:, None], positions + 1, 0),
        "offset": positions,
        "window_left": reach if rules.window is None else jnp.minimum(reach, rules.window),
        "sinks": None if sinks is None else sinks.reshape(heads).astype(accum_dtype(q.dtype)),
    }
    options = {
        "page_size": cache.keys.shape[1],
        "scale": rules.scale,
        "softcap": rules.softcap or 0.0,
    }
    (out,) = apply(_OP, inputs, **options, **_NO_OTHER_RULES)
    return out.reshape(*q.shape[:3], out.shape[-1])


# The kernel's plan reads attention's options.
_NO_OTHER_RULES: dict[str, Any] = {
    "left": math.inf,
    "right": math.inf,
    "mask_mod": None,
    "score_mod": None,
}


def _definition(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    page_table: jax.Array,
    key_length: jax.Array,
    offset: jax.Array,
    window_left: jax.Array,
    sinks: jax.Array | None = None,
    *,
    page_size: int,
    scale: float,
    softcap: float,
    **_: Any,
) -> list[jax.Array]:
    keys, values = (x.reshape(-1, page_size, *x.shape[1:]) for x in (key, value))
    cache = Cache(keys, values, page_table[None], None, None)
    counts, starts = jnp.minimum(key_length, 1)[None], (offset - window_left)[None]
    spans = Spans.of(cache, offset[None], counts, starts, None)
    rules = Rules(scale, None, softcap or None, None, None if sinks is None else sinks.ravel())
    q = lax.collapse(query, 1, 3)[None]
    out = caches.attend_in_pieces(q, cache, spans, rules, caches.MIN_PIECE_SLOTS)
    return [out.reshape(*query.shape[:3], out.shape[-1])]


_IN_PIECES = reference.as_implementation("attention to a piece at a time")
_OP = Op(
    name="cached_attention",
    signature=Signature(
        "query(t k g d), key(s k d), value(s k v), page_table(m):int32, key_length():int32,"
        " offset():int32, window_left():int32, sinks(k g):accum -> out(t k g v)",
        parameters=["key", "value"],
        splittable=["k", "g"],
    ),
    definition=_definition,
    implementations={
        "fwd": [decode.IMPLEMENTATION, _IN_PIECES],
        "jvp": [_IN_PIECES],
        "vjp": [_IN_PIECES],
    },
    has_templates=True,
)
