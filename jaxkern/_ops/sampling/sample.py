"""Drawing tokens from filtered logits."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern import _native
from jaxkern._primitive import (
    Op,
    Rejection,
    Signature,
    Sizes,
    accum_dtype,
    apply,
    arguments,
    compat,
    handler,
    unsupported,
    with_standard_promotion,
)


@with_standard_promotion
def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    return_log_probs: bool = False,
) -> Any:
    """Draws a token from each row of `softmax(logits / temperature)`, after the filters.

    Filters apply in the order of the arguments, each to what the one before left, renormalised.
    Among equal logits the lower index ranks first. A key gives the same token on every platform and
    implementation, up to rounding.

    Each option is a scalar or broadcasts to `logits.shape[:-1]`, and may be traced. A value out of
    range raises if it is a number or a NumPy array, and otherwise acts as the nearest in range.

    Args:
      key: one JAX random key.
      logits: `[..., vocabulary]` floats. `-inf` and NaN are never drawn, and a row with nothing
        else gives 0.
      temperature: 0 or more. 0 takes the largest logit.
      top_k: keeps exactly this many. 0 or less keeps all.
      top_p: keeps the fewest whose probability reaches this, from 0 to 1.
      min_p: keeps those at least this many times as likely as the first, from 0 to 1.
      return_log_probs: whether to return each token's log-probability too, after the temperature
        and the filters. It is float32 or wider, and has no derivative. A greedy choice has 0.

    Returns:
      int32 tokens of shape `logits.shape[:-1]`, or those and their log-probabilities.

    >>> logits = jnp.log(jnp.array([[0.1, 0.7, 0.2], [0.1, 0.1, 0.8]]))
    >>> jk.sample(jax.random.key(0), logits, top_p=0.6).tolist()
    [1, 2]
    """
    op = "sample"
    key = arguments.random_key(op, key)
    logits = arguments.floats(op, "logits", logits, min_rank=1)
    *rows, vocabulary = logits.shape
    if vocabulary == 0:
        raise ValueError(f"{op}: logits must have 1 or more tokens, got shape {logits.shape}")
    if isinstance(top_k, int) and not isinstance(top_k, bool):
        top_k = min(top_k, arguments.INT32_MAX) if top_k > 0 else None
    elif arguments.is_wide_on_host(top_k):
        top_k = np.clip(top_k, 0, top_k.dtype.type(arguments.INT32_MAX))

    def checked(name: str, value: ArrayLike, minimum: float, maximum: float) -> jax.Array:
        if name == "top_k":
            x = arguments.integers(op, name, value)
        else:
            x = arguments.floats(op, name, value, also=["integers"])
        arguments.check_range(op, name, value, minimum, maximum)
        return arguments.broadcastable(op, name, x, tuple(rows))

    filters = {}
    if top_k is not None:
        filters["top_k"] = checked("top_k", top_k, -math.inf, math.inf)
    if top_p is not None:
        filters["top_p"] = checked("top_p", top_p, 0, 1)
    if min_p is not None:
        filters["min_p"] = checked("min_p", min_p, 0, 1)
    return_log_probs = arguments.flag(op, "return_log_probs", return_log_probs)
    temperature = checked("temperature", temperature, 0, math.inf)
    return _sample(key, logits, temperature, filters, return_log_probs)


@functools.partial(jax.jit, static_argnums=4)
def _sample(
    key: jax.Array,
    logits: jax.Array,
    temperature: jax.Array,
    filters: dict[str, jax.Array],
    return_log_probs: bool,
) -> Any:
    rows = logits.shape[:-1]
    dtype = accum_dtype(logits.dtype)
    tiny = jnp.finfo(dtype).tiny
    temperature = temperature.astype(dtype)
    inverse = jnp.where(temperature >= tiny, jnp.maximum(1 / temperature, tiny), jnp.inf)
    per_row = {"inverse_temperature": inverse}
    for name, x in filters.items():
        if name == "top_k":
            largest = min(jnp.iinfo(x.dtype).max, arguments.INT32_MAX)
            kept = jnp.clip(x, 0, largest).astype(jnp.int32)
            per_row[name] = jnp.where(kept == 0, arguments.INT32_MAX, kept)
        else:
            per_row[name] = jnp.clip(x.astype(dtype), 0, 1)
    seed = lax.bitcast_convert_type(jax.random.bits(key, (*rows, 2), jnp.uint32), jnp.int32)
    inputs = {"logits": logits, "seed": seed}
    inputs |= {name: jnp.broadcast_to(x, rows) for name, x in per_row.items()}
    token, log_prob = apply(_SAMPLE, lax.stop_gradient(inputs))
    return (token, log_prob) if return_log_probs else token


_GROUPS = _native.CONSTANTS["sample_token_groups"]  # Token i is in group i % _GROUPS.


class _Round(NamedTuple):
    is_rejected: jax.Array
    weights: jax.Array  # Of the tokens that rank above `token`. The next round draws from them.
    number: jax.Array
    token: jax.Array


def _definition(
    logits: jax.Array,
    seed: jax.Array,
    inverse_temperature: jax.Array,
    top_k: jax.Array | None = None,
    top_p: jax.Array | float = 1.0,
    min_p: jax.Array | float = 0.0,
) -> tuple[jax.Array, jax.Array]:
    """Rejection sampling, step for step as ffi/ops/sampling/sample/problem.h describes it."""
    z = logits.astype(accum_dtype(logits.dtype))
    z = jnp.where(jnp.isnan(z), -jnp.inf, jnp.minimum(z, jnp.finfo(z.dtype).max))
    ids = jnp.arange(len(z), dtype=jnp.int32)
    row_max = z.max()
    is_greedy = (inverse_temperature == jnp.inf) | (row_max == -jnp.inf)
    weights = jnp.where(
        is_greedy, ids == jnp.argmax(z), jnp.exp((z - row_max) * inverse_temperature)
    )

    def take(values: jax.Array, i: jax.Array) -> jax.Array:
        return jnp.where(ids == i, values, -jnp.inf).max()

    def ranks_above(token: jax.Array) -> jax.Array:
        return (z > take(z, token)) | ((z == take(z, token)) & (ids < token))

    if top_k is not None:
        order = jnp.argsort(-z, stable=True)
        last = jnp.where(ids == jnp.minimum(top_k, len(z)) - 1, order, 0).max()
        weights = jnp.where(ranks_above(last) | (ids == last), weights, 0)
    nucleus_weight = top_p * weights.sum()

    def draw_and_test(weights: jax.Array, number: jax.Array) -> _Round:
        token = _draw(weights, seed, number)
        above = jnp.where(ranks_above(token), weights, 0)
        is_in_nucleus = (top_p >= 1) | (above.sum() < nucleus_weight)
        is_accepted = (take(weights, token) >= min_p) & is_in_nucleus
        return _Round(~is_accepted & (above.sum() > 0), above, number + 1, token)

    token = lax.while_loop(
        lambda previous: previous.is_rejected,
        lambda previous: draw_and_test(previous.weights, previous.number),
        draw_and_test(weights, jnp.zeros_like(seed[0])),
    ).token
    kept = weights
    if not isinstance(top_p, float):
        ranked = jnp.sort(weights, descending=True)
        above = jnp.pad(ranked.cumsum()[:-1], (1, 0))
        kept = jnp.where((top_p >= 1) | (above < nucleus_weight) | (ids == 0), ranked, 0)
    log_prob = (take(z, token) - row_max) * inverse_temperature - jnp.log(
        kept.sum(where=kept >= min_p)
    )
    return token, jnp.where(is_greedy, 0, jnp.minimum(log_prob, 0))


def _draw(weights: jax.Array, seed: jax.Array, round_number: jax.Array) -> jax.Array:
    """A token in proportion to its weight: first a group, and then a member of it."""

    def categorical(weights: jax.Array, word: int) -> jax.Array:
        """The argmax of weight / Exponential(1), which is the Gumbel-max trick."""
        words = seed[0], seed[1], jnp.arange(len(weights), dtype=jnp.int32), round_number
        bits = compat.threefry(*(lax.bitcast_convert_type(x, jnp.uint32) for x in words))[word]
        uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        return lax.argmax(weights / -jnp.log1p(-uniform), 0, jnp.int32)

    groups = min(len(weights), _GROUPS)
    table = jnp.pad(weights, (0, -len(weights) % groups)).reshape(-1, groups)
    group = categorical(table.sum(0), 0)
    members = jnp.where(jnp.arange(groups) == group, table, 0).sum(1)
    return categorical(members, 1) * groups + group


def _limits(dtype: np.dtype, sizes: Sizes) -> Rejection | None:
    return unsupported("there is no kernel for float64") if dtype == np.float64 else None


_SAMPLE = Op(
    name="sample",
    signature=Signature(
        "logits(v), seed(2):int32, inverse_temperature():accum,"
        " top_k():int32, top_p():accum, min_p():accum -> token():int32, log_prob():accum"
    ),
    definition=_definition,
    implementations={"fwd": [handler()]},
    limits=_limits,
)
