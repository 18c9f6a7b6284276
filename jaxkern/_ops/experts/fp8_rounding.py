"""The rounding of `precision="fp8"`, in plain JAX. Arrays may have leading axes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.quantized.quantized import Quantized, Weight
from jaxkern._primitive import Arrays, accum_dtype, arguments

FP8 = "fp8"
BLOCK = 128  # How many contracted elements have one scale.
_LARGEST_CODE, _SMALLEST_NORMAL, _SUBNORMAL_STEP = 448, 2.0**-6, 2.0**-9
_MIN_MAGNITUDE = 2.0**-117  # Its factor is still finite.


def or_precision(op: str, value: Any) -> str | lax.DotAlgorithm:
    """The checked `precision` of an op that also takes "fp8"."""
    return FP8 if isinstance(value, str) and value == FP8 else arguments.precision(op, value)


def of_products(precision: Any) -> Any:
    """The precision with which JAX multiplies the operands, once they are rounded."""
    return "default" if precision == FP8 else precision


def as_array(op: str, weight: Weight) -> jax.Array:
    if not isinstance(weight, Quantized):
        return weight
    if weight.format == FP8:
        raise NotImplementedError(
            f'{op}: precision="fp8" does not take a weight that is stored as "fp8", since it would '
            "round it again. Leave out precision"
        )
    return weight.dequantize()


def operands(result: str, arrays: Arrays) -> Arrays:
    """The operands of one of `ragged_dot`'s contractions, rounded, and in float32 or wider."""

    def rounded(name: str, x: jax.Array) -> jax.Array:
        x = x.astype(accum_dtype(x.dtype))
        size = lax.stop_gradient(jnp.abs(x))
        if result == "rhs":
            return _to_e4m3(x, _largest_in_rows(size, arrays["bounds"]))
        largest = _largest_along(size, -1)
        return _to_e4m3(x, _largest_along(largest, -2) if name == "rhs" else largest)

    return {
        name: x if name == "bounds" or x.size == 0 else rounded(name, x)
        for name, x in arrays.items()
    }


@jax.custom_jvp
def _to_e4m3(x: jax.Array, largest: jax.Array) -> jax.Array:
    """XLA may drop a conversion to float8 and back, so this rounds by arithmetic."""
    largest = jnp.maximum(largest, _MIN_MAGNITUDE)
    x = x * (_LARGEST_CODE / largest)
    codes = jnp.where(
        jnp.abs(x) < _SMALLEST_NORMAL,
        jnp.round(x / _SUBNORMAL_STEP) * _SUBNORMAL_STEP,
        lax.reduce_precision(x, exponent_bits=8, mantissa_bits=3),
    )
    return codes * (largest * (1 / _LARGEST_CODE))


@_to_e4m3.defjvp
def _as_identity(primals: Any, tangents: Any) -> Any:
    rounded = _to_e4m3(*primals)
    return rounded, jnp.broadcast_to(tangents[0], rounded.shape)


def _largest_along(size: jax.Array, axis: int) -> jax.Array:
    """For each element, the largest in its block."""
    size = jnp.moveaxis(size, axis, -1)
    *leading, length = size.shape
    blocks = (length + BLOCK - 1) // BLOCK
    padded = jnp.pad(size, [*[(0, 0)] * len(leading), (0, blocks * BLOCK - length)])
    largest = padded.reshape(*leading, blocks, BLOCK).max(-1)
    return jnp.moveaxis(largest[..., lax.iota(jnp.int32, length) // BLOCK], -1, axis)


@functools.partial(jnp.vectorize, signature="(m,k),(g,2)->(m,k)")
def _largest_in_rows(size: jax.Array, bounds: jax.Array) -> jax.Array:
    """Likewise down each column. A group starts a block, and rows in no group are in none."""
    rows, (starts, ends) = lax.iota(jnp.int32, size.shape[0]), bounds.T
    groups = jnp.searchsorted(ends[:-1], rows, "right")
    first_rows = rows - (rows - starts[groups]) % BLOCK
    is_in_group = (starts[groups] <= rows) & (rows < ends[groups])
    blocks = jnp.where(is_in_group, first_rows, rows)
    return jnp.zeros_like(size).at[blocks].max(size)[blocks]
