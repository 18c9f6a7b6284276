"""An expert layer's value for few tokens, with no sort. Each choice reads its expert's weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._ops.experts.activation import Activation
from jaxkern._ops.linear import few_rows, weights
from jaxkern._ops.quantized.quantized import Weight
from jaxkern._primitive import Problem
from jaxkern._primitive.shortcut import Shortcut, may_take_shortcut

_ROWS = "x", "ids", "gates"


@functools.partial(jax.jit, static_argnums=(0, 5, 6, 7), inline=True)
def layer(
    general: Callable[..., jax.Array],
    given: dict[str, Any],
    parts: list[Weight],
    biases: list[jax.Array],
    consts: list[jax.Array],
    activation: Activation,
    transposed: bool,
    precision: str,
) -> jax.Array:
    """`general` of the other arguments."""
    x, w_out, options = given["x"], given["w_out"], (activation, transposed, precision)
    if (
        may_take_shortcut(given, parts, biases)
        and not consts
        and (len(parts) == 1 or activation.gating == "halves")
        and x.size // x.shape[-1] <= (most := _max_tokens(w_out.shape[0], given["ids"].shape[-1]))
        and weights.suit(parts, transposed, activation, x.dtype)
        and weights.suit([w_out], transposed, None, x.dtype)
    ):
        rows = {name: given[name] for name in _ROWS}
        others = parts, biases, w_out, given["bias_out"]
        result = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return _SHORTCUT(rows, others, (general, *options), result, most)
    return general(given, parts, biases, consts, *options)


def _max_tokens(experts: int, top: int) -> int:
    """With more, an expert is chosen twice so often that sorting pays."""
    return max(1, experts // (2 * top))


def _general(rows: Any, others: Any, general: Callable[..., jax.Array], *options: Any) -> jax.Array:
    parts, biases, w_out, bias_out = others
    return general(rows | {"w_out": w_out, "bias_out": bias_out}, parts, biases, [], *options)


def _by_choice(
    problem: Problem,
    rows: Any,
    others: Any,
    _: Any,
    activation: Activation,
    transposed: bool,
    __: str,
) -> list[jax.Array]:
    (x, ids, gates), (parts, biases, w_out, bias_out) = (rows[name] for name in _ROWS), others

    def product(x: jax.Array, parts: Any, biases: Any, dtype: Any, **extras: Any) -> jax.Array:
        biases = [b.astype(x.dtype) for b in weights.matching_biases(biases, parts, transposed)]
        own = weights.as_parts(parts, biases, transposed)
        return few_rows.multiply(problem, x, own, few_rows.Extras(**extras), dtype)[0]

    hidden = product(
        x[None, None], parts, biases, x.dtype, activation=activation, ids=ids[None, None]
    )
    biases = jax.tree.leaves(bias_out)
    terms = product(hidden, [w_out], biases, jnp.float32, ids=ids.reshape(1, 1, -1, 1))
    is_used = (ids >= 0) & (ids < w_out.shape[0]) & (gates != 0)
    terms = terms.reshape(*ids.shape, -1) * gates[..., None].astype(jnp.float32)
    return [jnp.where(is_used[..., None], terms, 0).sum(1).astype(x.dtype)]


_SHORTCUT = Shortcut("moe", _general, _by_choice, weights.check)
