"""Times a fused function in several layouts, on made-up operands."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._fuse.graph import Region, walk
from jaxkern._fuse.layout import Layout
from jaxkern._jit import tuning
from jaxkern._measure import seconds_per_call

_MAX_WHILE_STEPS = 128  # On made-up operands a loop might never end.


def fastest(
    key: str,
    function: Region,
    layouts: Sequence[Layout],
    run: Callable[..., Any],
    types: Sequence[Any],
) -> Layout | None:
    """`run(layout, *operands)` is timed. None is plain JAX, whose loops cannot be cut short."""
    candidates: list[Layout | None] = [*layouts, None]
    timed = candidates
    if any(node.name == "while" for node in walk(function)):
        timed = [dataclasses.replace(x, max_while_steps=_MAX_WHILE_STEPS) for x in layouts]

    def times() -> dict[int, float]:
        operands = tuple(map(_made_up, types))
        has_x64 = jax.dtypes.canonicalize_dtype(float).itemsize == 8

        @jax.enable_x64(has_x64)
        def compiled(layout: Layout | None) -> Any:
            return jax.jit(functools.partial(run, layout)).lower(*operands).compile()

        with ThreadPoolExecutor() as threads:
            programs = list(threads.map(compiled, timed))
        return {i: seconds_per_call(program, operands) for i, program in enumerate(programs)}

    return candidates[tuning.winner(key, lambda: times)]


def _made_up(like: Any) -> jax.Array:
    """Floats are from 0 to 1. Words that may be a key's are random, and other integers are 0."""
    generator = np.random.default_rng(0)
    if jnp.issubdtype(like.dtype, jnp.inexact):
        return jnp.asarray(generator.random(like.shape, np.float32), like.dtype)
    if like.dtype == np.uint32 and like.shape[-1:] == (2,):
        return jnp.asarray(generator.integers(2**32, size=like.shape, dtype=np.uint32))
    return jnp.zeros(like.shape, like.dtype)
