"""Argument checks for the public functions. Errors name the op, and what it expects and got."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._primitive import compat

FLOATS = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))
INT32_MAX = 2**31 - 1

Kind = Literal["complex", "integers", "bools"]
_KINDS = {"c": "complex", "i": "integers", "u": "integers", "b": "bools"}


def array(op: str, name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if is_wide_on_host(value) and value.size:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
        if value.min() < limits.min or value.max() > limits.max:
            raise ValueError(
                f"{op}: {name} has values that do not fit {limits.dtype}; turn on jax_enable_x64"
            )
    is_numpy_or_number = isinstance(value, np.ndarray | np.generic | numbers.Number)
    if is_numpy_or_number or hasattr(value, "__jax_array__"):
        return jnp.asarray(value)
    if hasattr(value, "__dlpack__"):
        return jnp.from_dlpack(value)
    raise TypeError(f"{op}: {name} must be an array, got {type(value).__name__}")


def is_wide_on_host(value: object) -> TypeGuard[np.ndarray]:
    """Whether `value` holds NumPy's 64-bit integers, which JAX by default wraps to 32 bits."""
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return is_numpy and value.dtype.kind in "iu" and value.dtype.itemsize > 4  # type: ignore[attr-defined]


def floats(
    op: str, name: str, value: object, *, min_rank: int = 0, also: Sequence[Kind] = ()
) -> jax.Array:
    """An array of floats, or of one of the kinds in `also`."""
    x = array(op, name, value)
    if x.dtype not in FLOATS and _KINDS.get(x.dtype.kind) not in also:
        *first, last = [dtype.name for dtype in FLOATS] + list(also)
        raise TypeError(f"{op}: {name} must be {', '.join(first)} or {last}, got {x.dtype}")
    if x.ndim < min_rank:
        raise ValueError(f"{op}: {name} must have {min_rank} or more axes, got shape {x.shape}")
    return x


def optional_floats(op: str, name: str, value: object, shape: tuple[int, ...]) -> jax.Array | None:
    return None if value is None else with_shape(op, name, floats(op, name, value), shape)


def float_parts(
    op: str, name: str, value: object, rank: int, axis: int, read: Callable[..., Any] = floats
) -> list[Any]:
    """An array of floats with `rank` axes, or a tuple of them that could be joined along `axis`."""
    parts = [read(op, name, x) for x in (value if isinstance(value, tuple) else [value])]
    shapes = [x.shape for x in parts]
    if not parts or any(len(shape) != rank for shape in shapes):
        found = shapes if isinstance(value, tuple) else shapes[0]
        raise ValueError(f"{op}: {name} must have {rank} axes, got shape {found}")
    if len({(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"{op}: the parts of {name} may differ only in axis {axis}, got {shapes}")
    return parts


def joined_shape(parts: Sequence[compat.Shaped], axis: int) -> tuple[int, ...]:
    shape = parts[0].shape
    return *shape[:axis], sum(x.shape[axis] for x in parts), *shape[axis + 1 :]


def integers(op: str, name: str, value: object) -> jax.Array:
    x = array(op, name, value)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} must be integers, got {x.dtype}")
    return x


def bools(op: str, name: str, value: object) -> jax.Array:
    x = array(op, name, value)
    if x.dtype != bool:
        raise TypeError(f"{op}: {name} must be bools, got {x.dtype}")
    return x


def indices(op: str, name: str, value: Any) -> jax.Array:
    """int32 indices. Values that do not fit int32 are clipped, so they stay out of range."""
    # NumPy's int64 is clipped on the host, since JAX would wrap it to 32 bits.
    x = value if is_wide_on_host(value) else integers(op, name, value)
    limits = jnp.iinfo(x.dtype)
    if limits.max > INT32_MAX:
        x = x.clip(max(limits.min, -1), x.dtype.type(INT32_MAX))
    return jnp.asarray(x.astype(np.int32))


def with_shape(op: str, name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if x.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {shape}, got {x.shape}")
    return x


def broadcastable(op: str, name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(actual not in (1, expected) for actual, expected in pairs):
        raise ValueError(f"{op}: {name} must broadcast to shape {shape}, got {x.shape}")
    return x


def number(
    op: str, name: str, value: Any, *, maximum: float = math.inf, allow_zero: bool = True
) -> float:
    """A finite option from 0 to `maximum`."""
    if (isinstance(value, np.ndarray) or compat.is_concrete(value)) and value.shape == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(
            f"{op}: {name} must be a number that is known while tracing, got {type(value).__name__}"
        )
    result = float(value)
    if not (math.isfinite(result) and 0 <= result <= maximum and (allow_zero or result > 0)):
        opening = "[" if allow_zero else "("
        closing = ")" if maximum == math.inf else "]"
        raise ValueError(f"{op}: {name} must be in {opening}0, {maximum}{closing}, got {value}")
    return result


def scale(op: str, value: Any) -> tuple[float, jax.Array | None]:
    """A scalar as a Python number, times a factor if it is traced or not finite."""
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value), None
    factor = with_shape(op, "scale", floats(op, "scale", value, also=["integers"]), ())
    if (isinstance(value, np.ndarray) or compat.is_concrete(value)) and math.isfinite(value):
        return float(value), None
    return 1.0, factor


def check_range(op: str, name: str, value: object, minimum: float, maximum: float) -> None:
    """Checks values that are on the host. Reading a JAX array would wait for the device."""
    if isinstance(value, np.ndarray | np.generic | numbers.Real):
        values = np.asarray(value, float).ravel()
        outside = values[~((minimum <= values) & (values <= maximum))]
        if outside.size:
            raise ValueError(f"{op}: {name} must be in [{minimum}, {maximum}], got {outside[0]:g}")


def count(op: str, name: str, value: object, *, maximum: int, minimum: int = 0) -> int:
    """A static integer. A symbolic `maximum` is not checked."""
    if (isinstance(value, np.ndarray) or compat.is_concrete(value)) and value.shape == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{op}: {name} must be an int that is known while tracing, got {value!r}")
    if value < minimum or (isinstance(maximum, int) and value > maximum):
        raise ValueError(f"{op}: {name} must be in [{minimum}, {maximum}], got {value}")
    return int(value)


def random_key(op: str, value: object) -> jax.Array:
    key = array(op, "key", value)
    if key.dtype == np.uint32 and key.ndim:  # From `jax.random.PRNGKey`.
        key = jax.random.wrap_key_data(key)
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        raise TypeError(
            f"{op}: key must come from jax.random.key, got {key.dtype}{list(key.shape)}"
        )
    if key.ndim:
        raise ValueError(f"{op}: key must be one key, got shape {key.shape}; use vmap for several")
    return key


def one_of(op: str, name: str, value: object, *choices: str | None) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{op}: {name} must be one of {choices}, got {value!r}")


def allows_tf32(precision: str) -> bool:
    """Whether XLA may round float32 operands to TF32's 11 bits at this precision, on a GPU."""
    return precision in ("default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32")


def precision(op: str, value: lax.PrecisionLike) -> str | lax.DotAlgorithm:
    """One spelling of a matmul's precision. Of a pair, one for each operand, it is the higher."""
    if value is None:
        return compat.matmul_precision()
    if isinstance(value, lax.DotAlgorithm):
        return value
    if isinstance(value, lax.DotAlgorithmPreset):
        return "default" if value == lax.DotAlgorithmPreset.DEFAULT else value.name
    if isinstance(value, str) and value in lax.DotAlgorithmPreset.__members__:
        return precision(op, lax.DotAlgorithmPreset[value])
    pair = value if isinstance(value, tuple | list) and len(value) == 2 else [value]
    try:
        return max(map(lax.Precision, pair), key=lambda level: level.value).name.lower()
    except (TypeError, ValueError):
        raise ValueError(f"{op}: precision must be one that lax.dot takes, got {value!r}") from None


def flag(op: str, name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{op}: {name} must be True or False, got {value!r}")
    return bool(value)


def axes(op: str, value: object, rank: int) -> tuple[int, ...]:
    """An axis, several, or None for all of them. They are counted from 0."""
    if value is None:
        return tuple(range(rank))
    result = tuple(
        axis(op, x, rank) for x in (value if isinstance(value, tuple | list) else [value])
    )
    if len(set(result)) < len(result):
        raise ValueError(f"{op}: axis must not repeat, got {value}")
    return result


def axis(op: str, value: object, rank: int) -> int:
    """An axis, counted from 0."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{op}: axis must be an int, got {value!r}")
    if not -rank <= value < rank:
        raise ValueError(f"{op}: axis must be in [{-rank}, {rank}), got {value}")
    return int(value) % rank
