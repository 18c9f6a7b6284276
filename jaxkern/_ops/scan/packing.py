"""Packed documents. A segment is a run of steps with the same id."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._primitive import arguments, sharding


def checked_ids(op: str, value: object, shape: tuple[int, ...]) -> jax.Array | None:
    """int32 segment ids that change wherever `value` does."""
    if value is None:
        return None
    if arguments.is_wide_on_host(value):  # JAX would wrap them to 32 bits.
        value = np.unique(value, return_inverse=True)[1].reshape(value.shape).astype(np.int32)
    ids = arguments.integers(op, "segment_ids", value)
    ids = sharding.gather_along(arguments.with_shape(op, "segment_ids", ids, shape), -1)
    if ids.dtype.itemsize > 4:  # Narrowing could make neighbouring ids equal.
        return jnp.cumsum(segment_starts(ids), axis=-1, dtype=jnp.int32)
    return ids.astype(jnp.int32)


def segment_starts(ids: jax.Array) -> jax.Array:
    """Whether each step begins a segment. The first does not: it continues the initial state."""
    return ids != jnp.concatenate([ids[..., :1], ids[..., :-1]], -1)
