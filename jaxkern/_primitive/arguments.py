"""Checks that the public functions share. Each error names the op, what it got and expects."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOATS = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))
_OTHER_KINDS = {"c": "complex", "i": "integers", "u": "integers", "b": "bools"}


def array(op: str, name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ndarray | np.generic | numbers.Number) or hasattr(
        value, "__jax_array__"
    ):
        return jnp.asarray(value)
    if hasattr(value, "__dlpack__"):
        return jnp.from_dlpack(value)
    raise TypeError(f"{op}: {name} must be an array, got {type(value).__name__}")


def floats(
    op: str, name: str, value: Any, *, min_rank: int = 0, also: Sequence[str] = ()
) -> jax.Array:
    """`also` may hold "complex", "integers" and "bools"."""
    x = array(op, name, value)
    if x.dtype not in FLOATS and _OTHER_KINDS.get(x.dtype.kind) not in also:
        *first, last = *(dtype.name for dtype in FLOATS), *also
        raise TypeError(f"{op}: {name} must be {', '.join(first)} or {last}, got {x.dtype}")
    if x.ndim < min_rank:
        raise ValueError(f"{op}: {name} must have {min_rank} or more axes, got shape {x.shape}")
    return x


def integers(op: str, name: str, value: Any) -> jax.Array:
    x = array(op, name, value)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} must be integers, got {x.dtype}")
    return x


def indices(op: str, name: str, value: Any) -> jax.Array:
    """int32 indices, of which those that were too large for it are still out of range."""
    is_on_host = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu"
    x = value if is_on_host else integers(op, name, value)  # JAX would wrap an int64 around.
    if (limits := jnp.iinfo(x.dtype)).max >= 2**31:
        x = x.clip(max(limits.min, -1), x.dtype.type(2**31 - 1))
    return jnp.asarray(x.astype(np.int32))


def with_shape(op: str, name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if x.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {shape}, got {x.shape}")
    return x


def broadcastable(op: str, name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.ndim > len(shape) or any(own not in (1, size) for own, size in pairs):
        raise ValueError(f"{op}: {name} must broadcast to shape {shape}, got {x.shape}")
    return x


def optional_floats(op: str, name: str, value: Any, shape: tuple[int, ...]) -> jax.Array | None:
    return None if value is None else with_shape(op, name, floats(op, name, value), shape)


def number(op: str, name: str, value: Any, *, most: float = math.inf, zero: bool = True) -> float:
    """A finite option from 0 to `most`."""
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        value = value.item() if value.shape == () else value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(
            f"{op}: {name} must be a number that is known while tracing, got {type(value).__name__}"
        )
    result = float(value)
    if not (math.isfinite(result) and 0 <= result <= most and (zero or result > 0)):
        interval = f"{'[' if zero else '('}0, {most}{')' if most == math.inf else ']'}"
        raise ValueError(f"{op}: {name} must be in {interval}, got {value}")
    return result


def within(op: str, name: str, value: Any, least: float, most: float) -> None:
    """Checks values that are on the host. Looking at others would wait for the device."""
    if isinstance(value, np.ndarray | np.generic | numbers.Real):
        values = np.asarray(value, float).ravel()
        if (outside := values[~((least <= values) & (values <= most))]).size:
            raise ValueError(f"{op}: {name} must be in [{least}, {most}], got {outside[0]:g}")


def count(op: str, name: str, value: Any, *, most: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{op}: {name} must be an int that is known while tracing, got {value!r}")
    if value < least or (isinstance(most, int) and value > most):
        raise ValueError(f"{op}: {name} must be in [{least}, {most}], got {value}")
    return int(value)


def random_key(op: str, value: Any) -> jax.Array:
    key = array(op, "key", value)
    if key.dtype == np.uint32 and key.ndim:  # The older kind.
        key = jax.random.wrap_key_data(key)
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        raise TypeError(
            f"{op}: key must come from jax.random.key, got {key.dtype}{list(key.shape)}"
        )
    if key.ndim:
        raise ValueError(f"{op}: key must be one key, got shape {key.shape}; use vmap for several")
    return key


def one_of(op: str, name: str, value: Any, *choices: str | None) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{op}: {name} must be one of {choices}, got {value!r}")


def flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{op}: {name} must be True or False, got {value!r}")
    return bool(value)


def axis(op: str, value: Any, rank: int) -> int:
    """An axis, counted from 0."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{op}: axis must be an int, got {value!r}")
    if not -rank <= value < rank:
        raise ValueError(f"{op}: axis must be in [{-rank}, {rank}), got {value}")
    return int(value) % rank
