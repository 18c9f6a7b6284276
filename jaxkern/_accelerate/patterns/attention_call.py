"""The call of `dot_product_attention` that replaces a match."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._accelerate.axes import Move
from jaxkern._accelerate.patterns.common import Scaling
from jaxkern._ops.attention.dot_product_attention import attention
from jaxkern._primitive import accum_dtype


@dataclasses.dataclass(frozen=True)
class Attention:
    """A call, without its arrays.

    Attributes:
      moves: for the query, the key and the value, and then each bias and each mask.
      sinks: for those, if there are any.
      shows: for each mask, the value that shows a pair.
      fill: what a hidden score became. It decides what a query that sees no key gets.
      empty_is_zero: whether that is 0 whatever the fill, by a second mask or a sink.
      traced_scale: whether a scalar multiplies the scores (1), divides them (-1) or neither.
    """

    moves: tuple[Move, ...]
    sinks: Move | None
    result: Move
    dtype: np.dtype
    precision: str
    scaling: Scaling
    traced_scale: int
    shows: tuple[bool, ...]
    fill: float
    is_fill_added: bool
    empty_is_zero: bool
    dropout_rate: float
    broadcast_dropout: bool
    factor: float
    is_causal: bool
    window: int | None


@functools.partial(jax.jit, static_argnums=0)
def attend(call: Attention, *arrays: jax.Array) -> list[jax.Array]:
    moved = [move(x) for move, x in zip(call.moves, arrays, strict=False)]
    query, key, value = (x.astype(call.dtype) for x in moved[:3])
    biases, masks = moved[3 : len(moved) - len(call.shows)], moved[len(moved) - len(call.shows) :]
    scaling, rest = call.scaling, list(arrays[len(moved) :])
    options: dict[str, Any] = {"scale": scaling.inner * scaling.outer, "precision": call.precision}
    if call.is_causal:
        window = None if call.window is None else (call.window, 0)
        options |= {"is_causal": True, "local_window_size": window}
    if scaling.is_capped:
        options["softcap"] = scaling.outer
    if call.traced_scale:
        options["scale"] *= (
            rest.pop(0).reshape(()).astype(accum_dtype(call.dtype)) ** call.traced_scale
        )
    if call.sinks:
        options["sinks"] = call.sinks(rest.pop(0))
    if call.dropout_rate:
        options |= {"dropout_rate": call.dropout_rate, "dropout_key": rest.pop()}
        options["broadcast_dropout"] = call.broadcast_dropout
    if biases:
        options["bias"] = functools.reduce(jnp.add, biases)
    factor: Any = call.factor
    if masks:
        shown = (mask if shows else ~mask for mask, shows in zip(masks, call.shows, strict=True))
        options["mask"] = mask = functools.reduce(jnp.logical_and, shown)
        is_empty = ~(mask & _band(call, query.shape[-3], key.shape[-3])).any(-1, keepdims=True)
        if call.empty_is_zero:
            pass
        elif call.fill == -math.inf:
            factor = jnp.where(is_empty.swapaxes(-2, -3), jnp.nan, factor)
        else:
            options["mask"] = mask | is_empty
            query = _for_empty_rows(call, is_empty, query, options)
    out = attention(query, key, value, **options)
    # A rate of dropout and its factor cancel, up to their rounding.
    is_one = isinstance(factor, float | int) and abs(factor - 1) <= jnp.finfo(call.dtype).eps
    return [call.result(out if is_one else out * factor)]


def _band(call: Attention, queries: int, keys: int) -> jax.Array | bool:
    if not call.is_causal:
        return True
    earlier = jnp.tri(queries, keys, dtype=bool)
    return earlier if call.window is None else jnp.triu(earlier, -call.window)


def _for_empty_rows(
    call: Attention, is_empty: jax.Array, query: jax.Array, options: dict[str, Any]
) -> jax.Array:
    """A query that sees no key sees them all, with the scores that a finite fill gave them.

    It returns the queries, and may add to the options.
    """
    fill = jnp.asarray(max(call.fill, float(jnp.finfo(np.float32).min)), accum_dtype(call.dtype))
    if "bias" in options:  # Joining it with the rows' term would broadcast both.
        *batch, queries, heads, _ = query.shape
        table = lax.collapse(
            jnp.broadcast_to(is_empty[..., 0], (1, *batch, heads, queries)), 0, len(batch) + 1
        )

        def score_mod(score: jax.Array, item: Any, head: Any, row: Any, _: Any) -> jax.Array:
            return jnp.where(
                table[item, head, row], score + fill if call.is_fill_added else 0, score
            )

        options["score_mod"] = score_mod
    elif call.is_fill_added:
        options["bias"] = jnp.where(is_empty, fill, 0)
    else:
        return jnp.where(is_empty.swapaxes(-2, -3), 0, query)
    return query
