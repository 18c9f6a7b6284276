"""Packed documents: a segment is a run of steps with the same id."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._primitive import arguments
from jaxkern._primitive.sharding import unsharded_along


def checked_ids(op: str, value: Any, shape: tuple[int, ...]) -> jax.Array | None:
    """int32 ids that change where `value` does."""
    if value is None:
        return None
    ids = arguments.with_shape(
        op, "segment_ids", arguments.integers(op, "segment_ids", value), shape
    )
    if whole := unsharded_along(ids, -1):
        ids = jax.sharding.reshard(ids, whole)
    if ids.dtype.itemsize > 4:  # Narrowing could make neighbours equal.
        return jnp.cumsum(starts(ids), axis=-1, dtype=jnp.int32)
    return ids.astype(jnp.int32)


def starts(ids: jax.Array) -> jax.Array:
    """Whether each step begins a segment. The first does not: it continues the initial state."""
    return ids != jnp.concatenate([ids[..., :1], ids[..., :-1]], -1)
