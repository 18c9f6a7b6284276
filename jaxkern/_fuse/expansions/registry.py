"""The table of expansions, and what they share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Params = Mapping[str, Any]
# From a primitive's parameters and operands to its results.
EXPANSIONS: dict[str, Callable[..., Any]] = {}
_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")


class UnsupportedOperation(Exception):
    """Why an equation cannot be fused. The importer adds where it is."""


def expansion(*names: str, core_rank: int | None = None) -> Callable[[_F], _F]:
    """With `core_rank`, the function is mapped over the first operand's other, leading axes."""

    def register(function: _F) -> _F:
        def batched(params: Params, *operands: jax.Array) -> Any:
            if any(x.size == 0 for x in operands):
                raise UnsupportedOperation("an operand is empty")
            rank = operands[0].ndim - (core_rank or 0)
            return for_each(functools.partial(function, params), rank)(*operands)

        EXPANSIONS.update(dict.fromkeys(names, function if core_rank is None else batched))
        return function

    return register


def for_each(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    return jax.vmap(for_each(function, rank - 1)) if rank else function


def positions(count: int) -> jax.Array:
    return lax.iota(jnp.int32, count)


def steps(count: int, step: Callable[[jax.Array, _T], _T], state: _T, reverse: bool = False) -> _T:
    """`lax.fori_loop`, with a counter that is a constant if the loop is unrolled."""
    return lax.scan(lambda s, k: (step(k, s), None), state, positions(count), reverse=reverse)[0]


def at(x: jax.Array, index: jax.Array, axis: int = 0) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, axis, keepdims=False, allow_negative_indices=False)


def take(x: jax.Array, indices: jax.Array, axis: int = 0) -> jax.Array:
    """For indices that are in range."""
    return jnp.take(x, indices, axis, mode="clip")
