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
_LARGEST_CODE, _COLUMN_CODE, _SMALLEST_NORMAL, _SUBNORMAL_STEP = 448, 128, 2.0**-6, 2.0**-9
_MIN_MAGNITUDE = 2.0**-117  # Its factor is still finite.


def or_precision(op: str, value: Any) -> str | lax.DotAlgorithm:
    """The checked `precision` of an op that also takes "fp8"."""
    return FP8 if isinstance(value, str) and value == FP8 else arguments.precision(op, value)


def of_products(precision: Any) -> Any:
    """The precision with which JAX multiplies the operands, once they are rounded."""
    return "default" if precision == FP8 else precision


def as_operand(weight: Weight) -> Weight:
    """A weight that is stored as FP8 is used as it is. Other formats are widened, to be rounded."""
    return weight.dequantize() if isinstance(weight, Quantized) and weight.format != FP8 else weight


def rounded_rows(x: jax.Array) -> jax.Array:
    """`x` with one scale for each block of its last axis, in float32 or wider."""
    return operands("out", {"lhs": x})["lhs"]


def operands(result: str, arrays: Arrays) -> Arrays:
    """The operands of one of `ragged_dot`'s contractions, rounded, and in float32 or wider."""

    def rounded(name: str, x: jax.Array) -> jax.Array:
        x = x.astype(accum_dtype(x.dtype))
        size = lax.stop_gradient(jnp.abs(x))
        if result == "rhs":
            # A scale that is a power of two lets a kernel give neighbouring columns the same one.
            largest = jnp.maximum(_largest_in_rows(size, arrays["bounds"]), _MIN_MAGNITUDE)
            return _to_e4m3(x, _rounded_down_to_a_power(largest), _COLUMN_CODE)
        largest = _largest_along(size, -1)
        largest = _largest_along(largest, -2) if name == "rhs" else largest
        return _to_e4m3(x, jnp.maximum(largest, _MIN_MAGNITUDE), _LARGEST_CODE)

    return {
        name: x if name == "bounds" or x.size == 0 else rounded(name, x)
        for name, x in arrays.items()
    }


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _to_e4m3(x: jax.Array, unit: jax.Array, code: int) -> jax.Array:
    """`unit` becomes `code`. XLA may drop a conversion to float8 and back, so this has none."""
    x = x * (code / unit)
    codes = jnp.where(
        jnp.abs(x) < _SMALLEST_NORMAL,
        jnp.round(x / _SUBNORMAL_STEP) * _SUBNORMAL_STEP,
        lax.reduce_precision(x, exponent_bits=8, mantissa_bits=3),
    )
    return codes * (unit * (1 / code))


@_to_e4m3.defjvp
def _as_identity(code: int, primals: Any, tangents: Any) -> Any:
    rounded = _to_e4m3(primals[0], primals[1], code)
    return rounded, jnp.broadcast_to(tangents[0], rounded.shape)


def _rounded_down_to_a_power(x: jax.Array) -> jax.Array:
    bits, fraction = x.view(f"uint{8 * x.dtype.itemsize}"), jnp.finfo(x.dtype).nmant
    return (bits >> fraction << fraction).view(x.dtype)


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
