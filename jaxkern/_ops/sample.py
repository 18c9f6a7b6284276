"""Drawing tokens from filtered logits."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p
from jax.typing import ArrayLike

from jaxkern._primitive import Handlers, Op, Signature, apply, arguments, wide
from jaxkern._primitive.op import Sizes


def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
) -> jax.Array:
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
      top_k: keeps exactly this many, 1 or more.
      top_p: keeps the fewest whose probability reaches this, from 0 to 1.
      min_p: keeps those at least this many times as likely as the first, from 0 to 1.

    Returns:
      int32 tokens of shape `logits.shape[:-1]`.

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
        top_k = min(top_k, 2**31 - 1)

    def checked(name: str, value: Any, most: float) -> jax.Array:
        is_count = name == "top_k"
        x = (
            arguments.integers(op, name, value)
            if is_count
            else arguments.floats(op, name, value, also=["integers"])
        )
        arguments.within(op, name, value, int(is_count), most)
        return arguments.broadcastable(op, name, x, tuple(rows))

    given = {"top_k": (top_k, math.inf), "top_p": (top_p, 1), "min_p": (min_p, 1)}
    filters = {name: checked(name, x, most) for name, (x, most) in given.items() if x is not None}
    return _sample(key, logits, checked("temperature", temperature, math.inf), filters)


@jax.jit
def _sample(
    key: jax.Array, logits: jax.Array, temperature: jax.Array, filters: dict[str, jax.Array]
) -> jax.Array:
    rows, dtype = logits.shape[:-1], wide(logits.dtype)
    tiny, temperature = jnp.finfo(dtype).tiny, temperature.astype(dtype)
    sharpness = jnp.where(temperature >= tiny, jnp.maximum(1 / temperature, tiny), jnp.inf)
    options = {"sharpness": sharpness}
    for name, x in filters.items():
        if name == "top_k":
            options[name] = jnp.clip(x, 1, min(jnp.iinfo(x.dtype).max, 2**31 - 1)).astype(jnp.int32)
        else:
            options[name] = jnp.clip(x.astype(dtype), 0, 1)
    seed = lax.bitcast_convert_type(jax.random.bits(key, (*rows, 2), jnp.uint32), jnp.int32)
    inputs = {"logits": logits, "seed": seed}
    inputs |= {name: jnp.broadcast_to(x, rows) for name, x in options.items()}
    return apply(_SAMPLE, lax.stop_gradient(inputs))[0]


# Token i is in group i % _GROUPS. ffi/sample/problem.h has the same number, and the method.
_GROUPS = 1024


def _definition(
    logits: jax.Array,
    seed: jax.Array,
    sharpness: jax.Array,
    top_k: jax.Array | None = None,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
) -> jax.Array:
    z = logits.astype(wide(logits.dtype))
    z = jnp.where(jnp.isnan(z), -jnp.inf, jnp.minimum(z, jnp.finfo(z.dtype).max))
    ids, peak = jnp.arange(len(z), dtype=jnp.int32), z.max()
    is_decided = (sharpness == jnp.inf) | (peak == -jnp.inf)
    weights = jnp.where(is_decided, ids == jnp.argmax(z), jnp.exp((z - peak) * sharpness))

    def pick(values: jax.Array, i: jax.Array) -> jax.Array:
        return jnp.where(ids == i, values, -jnp.inf).max()

    def ranks_over(token: jax.Array) -> jax.Array:
        return (z > pick(z, token)) | ((z == pick(z, token)) & (ids < token))

    if top_k is not None:
        order = jnp.argsort(-z, stable=True)
        last = jnp.where(ids == jnp.minimum(top_k, len(z)) - 1, order, 0).max()
        weights = jnp.where(ranks_over(last) | (ids == last), weights, 0)
    nucleus = top_p * weights.sum()

    def judge(weights: jax.Array, turn: jax.Array) -> tuple[jax.Array, ...]:
        token = _race(weights, seed, turn)
        over = jnp.where(ranks_over(token), weights, 0)
        passes = (pick(weights, token) >= min_p) & ((top_p >= 1) | (over.sum() < nucleus))
        return ~passes & (over.sum() > 0), over, turn + 1, token

    first = judge(weights, jnp.zeros_like(seed[0]))
    return lax.while_loop(lambda state: state[0], lambda state: judge(*state[1:3]), first)[-1]


def _race(weights: jax.Array, seed: jax.Array, turn: jax.Array) -> jax.Array:
    """A token, drawn in proportion to its weight."""

    def winner(weights: jax.Array, stage: int) -> jax.Array:
        words = seed[0], seed[1], jnp.arange(len(weights), dtype=jnp.int32), turn
        unsigned = (lax.bitcast_convert_type(word, jnp.uint32) for word in words)
        bits = threefry2x32_p.bind(*jnp.broadcast_arrays(*unsigned))[stage]
        uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        return lax.argmax(weights / -jnp.log1p(-uniform), 0, jnp.int32)

    groups = min(len(weights), _GROUPS)
    table = jnp.pad(weights, (0, -len(weights) % groups)).reshape(-1, groups)
    group = winner(table.sum(0), 0)
    members = jnp.where(jnp.arange(groups) == group, table, 0).sum(1)
    return winner(members, 1) * groups + group


def _unsupported(dtype: np.dtype, sizes: Sizes) -> str | None:
    return "there is no kernel for float64" if dtype == np.float64 else None


_SAMPLE = Op(
    "sample",
    Signature(
        "logits(v), seed(2):int32, sharpness():wide, top_k():int32, top_p():wide, min_p():wide"
        " -> token():int32"
    ),
    _definition,
    Handlers(),
    unsupported=_unsupported,
)
