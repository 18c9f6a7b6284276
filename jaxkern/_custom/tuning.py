"""Times a kernel's candidates, and caches the fastest."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._custom.declaration import Constants
from jaxkern._jit.launch import Shape
from jaxkern._jit.tuning import is_worthwhile as is_worthwhile
from jaxkern._jit.tuning import winner
from jaxkern._measure import seconds_per_call

_MAX_BYTES = 2**30  # A batch of this size fills any card, and a larger may not fit one.
_LAUNCHES = 8  # In one program, so that a short kernel's time is not that of dispatch.


def shrink_to_fit(batches: Sequence[Shape], item_bytes: int) -> list[Shape]:
    """The batch shapes, with the longest axes halved until they fit `_MAX_BYTES`."""
    shape = list(jnp.broadcast_shapes(*batches))
    while math.prod(shape) > max(_MAX_BYTES // item_bytes, 1):
        longest = shape.index(max(shape))
        shape[longest] = -(-shape[longest] // 2)
    return [tuple(map(min, batch, shape)) for batch in batches]


def fastest(
    key: str,
    candidates: list[Constants],
    viable: Callable[[], Iterable[Constants]],
    run: Callable[..., Any],
    types: Sequence[jax.ShapeDtypeStruct],
) -> Constants:
    def repeated(constants: Constants, *operands: jax.Array) -> Any:
        return [run(constants, *operands, is_timed=True) for _ in range(_LAUNCHES)][-1]

    def times(tried: Sequence[Constants]) -> dict[int, float]:
        # Integers are zeros, which are valid indices. Floats are ones.
        operands = tuple(
            jnp.full(t.shape, jnp.issubdtype(t.dtype, jnp.inexact), t.dtype) for t in types
        )
        return {
            candidates.index(x): seconds_per_call(jax.jit(functools.partial(repeated, x)), operands)
            for x in tried
        }

    return candidates[winner(key, lambda: functools.partial(times, list(viable())))]
