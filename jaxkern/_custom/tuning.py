"""Times a kernel's candidates, and caches the fastest."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._custom.declaration import Constants
from jaxkern._jit import cache
from jaxkern._jit.launch import Shape
from jaxkern._measure import seconds_per_call
from jaxkern._primitive import compat

_MAX_BYTES = 2**30  # A batch of this size fills any card, and a larger may not fit one.
_LAUNCHES = 8  # In one program, so that a short kernel's time is not that of dispatch.
_winners: dict[str, int] = {}


def is_worthwhile(platform: str) -> bool:
    """The emulator's times say nothing of a GPU's, and a program may be lowered without one."""
    return platform == "cuda" and jax.default_backend() == "gpu"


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
    if key not in _winners and (entry := cache.read(key)):
        _winners[key] = entry[0]
    if key not in _winners:
        # A new thread is outside the current trace and the current mesh.
        with ThreadPoolExecutor(1) as outside:
            x64 = compat.config_value("jax_enable_x64")
            times = outside.submit(_times, list(viable()), run, types, x64).result()
        _winners[key] = candidates.index(min(times, key=times.__getitem__))
        cache.write(key, _winners[key])
    return candidates[_winners[key]]


def _times(
    candidates: Sequence[Constants],
    run: Callable[..., Any],
    types: Sequence[jax.ShapeDtypeStruct],
    x64: bool,
) -> dict[Constants, float]:
    def repeated(constants: Constants, *operands: jax.Array) -> Any:
        return [run(constants, *operands, is_timed=True) for _ in range(_LAUNCHES)][-1]

    with jax.enable_x64(x64):
        # Integers are zeros, which are valid indices. Floats are ones.
        operands = tuple(
            jnp.full(t.shape, jnp.issubdtype(t.dtype, jnp.inexact), t.dtype) for t in types
        )
        return {
            constants: seconds_per_call(jax.jit(functools.partial(repeated, constants)), operands)
            for constants in candidates
        }
