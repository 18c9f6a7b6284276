"""Checks the arrays of `Quantized.from_parts`, and turns them into codes and stored scales."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops.quantized.formats import FP8_BLOCK, GROUP_SIZES, INT4_OFFSET, Scheme
from jaxkern._ops.quantized.packing import Leaves
from jaxkern._primitive import arguments, compat, with_standard_promotion

_OP = "Quantized.from_parts"
_RANGES = {"int4": (-8, 7), "int8": (-128, 127), "nf4": (0, 15), "mxfp4": (0, 15)}


def require(op: str, condition: jax.Array, mistake: str) -> None:
    """Raises unless the condition holds everywhere. One that is traced cannot be checked."""
    if not compat.is_traced(condition) and not condition.all():
        raise ValueError(f"{op}: {mistake}")


@with_standard_promotion
def checked(
    format: str, values: Any, scales: Any, zero_points: Any, dtype: Any, group_size: int | None
) -> tuple[Scheme, Leaves, np.dtype]:
    scheme, dtype = Scheme.checked(_OP, format, group_size), jax.dtypes.canonicalize_dtype(dtype)
    if dtype not in arguments.FLOATS:
        raise TypeError(f"{_OP}: dtype must be a float of 16 bits or more, got {dtype}")
    values, scales = arguments.array(_OP, "values", values), arguments.array(_OP, "scales", scales)
    if scales.dtype == jnp.float8_e8m0fnu:
        scales = scales.astype(jnp.float32)
    scales = arguments.floats(_OP, "scales", scales, min_rank=2)
    if values.ndim < 2 or 0 in values.shape[-2:]:
        raise ValueError(f"{_OP}: values must be [..., inputs, outputs], got shape {values.shape}")
    *leading, inputs, outputs = values.shape
    if group_size is None and format == "int4":
        fitting = (n for n in GROUP_SIZES[format] if n and -(-inputs // n) == scales.shape[-2])
        scheme = Scheme(format, next(fitting, scheme.group_size))
    groups = -(-inputs // scheme.group_size) if scheme.group_size else 1
    columns = -(-outputs // FP8_BLOCK) if format == "fp8" else outputs
    arguments.with_shape(_OP, "scales", scales, (*leading, groups, columns))

    stored = scheme.stored_scales(
        scales, scales.dtype if scales.dtype.itemsize <= 4 else np.dtype(np.float32)
    )
    require(_OP, jnp.isfinite(scheme.factors(stored)), "scales must be finite")
    if format == "mxfp4":
        is_exact = scheme.factors(stored) == scales
        is_tiny = (scales >= 0) & (scales <= 2.0**-127)
        require(_OP, is_exact | is_tiny, "the scales of mxfp4 must be powers of two")
    if format == "fp8":
        stored = stored.astype(jnp.float32).repeat(FP8_BLOCK, -1)[..., :outputs]
    if zero_points is not None:
        if format != "int4":
            raise ValueError(f"{_OP}: only int4 has zero_points, and not {format}")
        zero_points = _integers("zero_points", zero_points, format).astype(jnp.int8)
        arguments.with_shape(_OP, "zero_points", zero_points, scales.shape)
    return scheme, Leaves(_codes(values, format), stored, zero_points), dtype


def _integers(name: str, x: Any, format: str) -> jax.Array:
    x, (low, high) = arguments.integers(_OP, name, x), _RANGES[format]
    x = x.astype(jnp.int8) if jnp.iinfo(x.dtype).bits < 8 else x
    extremes = jnp.stack([x.min(initial=0), x.max(initial=0)]).astype(jnp.float32)
    mistake = f"the {name} of {format} must be from {low} to {high}"
    require(_OP, (extremes >= low) & (extremes <= high), mistake)
    return x


def _codes(values: jax.Array, format: str) -> jax.Array:
    if format != "fp8":
        signed = _integers("values", values, format).astype(jnp.int8)
        return (signed + INT4_OFFSET if format == "int4" else signed).view(jnp.uint8)
    narrow = values.astype(jnp.float8_e4m3fn)
    is_same = narrow.astype(values.dtype) == values  # It is false for NaN.
    require(_OP, is_same, "the values of fp8 must be finite numbers of float8_e4m3fn")
    return narrow.view(jnp.uint8)
