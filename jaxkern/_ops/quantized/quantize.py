"""Rounds a weight to a format, with the scales that give each group the least squared error."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops.quantized.arrangement import Arrangement
from jaxkern._ops.quantized.formats import FP8_BLOCK, Scheme
from jaxkern._ops.quantized.packing import Leaves
from jaxkern._ops.quantized.parts import require
from jaxkern._ops.quantized.quantized import Quantized, from_codes
from jaxkern._primitive import arguments, sharding, with_standard_promotion

_OP = "quantize"
# The levels to which a group's element of largest magnitude is tried, with its sign. The first
# clips nothing. Clipping more than these do lowers the squared error further, but raises a model's
# perplexity. mxfp4's scale is then rounded down to a power of two.
_TARGETS = {
    "int4": (7, 7.3, -7, -7.25, -7.5, -7.75, -8, -8.25, -8.5),
    "nf4": (1, 1.03, 1.06, -1, -1.03, -1.06),
    "mxfp4": (3, 4),
    "int8": (126, 127, 128, 130),
    "fp8": (448, 420, 392, 364),
}
_SPANS = 14, 14.5, 15, 15.25, 15.5, 16  # With a zero point, the levels that a group's range covers.


def quantize(
    weight: ArrayLike,
    format: str,
    *,
    group_size: int | None = None,
    transposed: bool = False,
    zero_point: bool = False,
) -> Quantized:
    """A weight in 4 or 8 bits, for `linear`, `ragged_dot`, `moe` and the linear losses.

    It runs on the weight's device. A weight that is not finite is an error, or under `jit` leaves
    nothing finite in its group.

    Args:
      weight: `[..., inputs, outputs]` floats.
      format: "int4", "nf4", "mxfp4", "int8" or "fp8".
      group_size: how many inputs of an output share a scale. "int4" takes 32, 64 or the default of
        128. Each other format has one size.
      transposed: whether the weight is `[..., outputs, inputs]`.
      zero_point: whether each group of "int4" gets a zero point too.

    >>> w = jk.quantize(jnp.array([[7.0, 0.0], [-3.0, 0.0]]), "int4")
    >>> jk.linear(jnp.ones(2), w).tolist()
    [4.0, 0.0]
    """
    weight = arguments.floats(_OP, "weight", weight, min_rank=2)
    is_input = (False, True) if arguments.flag(_OP, "transposed", transposed) else (True, False)
    scheme = checked_scheme(_OP, format, group_size, zero_point)
    return quantize_as(_OP, "weight", weight, scheme, zero_point, Arrangement(is_input))


def checked_scheme(op: str, format: str, group_size: int | None, zero_point: bool) -> Scheme:
    scheme = Scheme.checked(op, format, group_size)
    if arguments.flag(op, "zero_point", zero_point) and format != "int4":
        raise ValueError(f"{op}: only int4 has a zero_point, and not {format}")
    return scheme


def quantize_as(
    op: str,
    name: str,
    weight: jax.Array,
    scheme: Scheme,
    zero_point: bool,
    arrangement: Arrangement,
) -> Quantized:
    if 0 in weight.shape[-len(arrangement.is_input) :]:
        raise ValueError(f"{op}: {name} must have inputs and outputs, got shape {weight.shape}")
    result, is_finite = _quantize(weight, scheme, bool(zero_point), arrangement)
    require(op, is_finite, f"{name} must be finite, and within the range of float32")
    return result


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
@with_standard_promotion
def _quantize(
    weight: jax.Array, scheme: Scheme, zero_point: bool, arrangement: Arrangement
) -> tuple[Quantized, jax.Array]:
    def rounded(weight: jax.Array) -> tuple[Leaves, jax.Array]:
        matrices = arrangement.to_matrices(lax.stop_gradient(weight))
        leaves = _rounded(matrices, scheme, zero_point)
        return leaves, jnp.isfinite(scheme.factors(leaves.scales)).all()

    leaves, is_finite = sharding.auto_sharded(rounded, ())(weight)
    return from_codes(scheme, leaves, weight.dtype, arrangement), is_finite


def _quotient(a: jax.Array, b: jax.Array) -> jax.Array:
    """XLA multiplies by the reciprocal of `b`, which is flushed to 0 if `b` is near the largest."""
    shrink = jnp.where(abs(b) > 2.0**100, jnp.float32(1 / 16), 1)
    return a * shrink / (b * shrink)


def _rounded(weight: jax.Array, scheme: Scheme, zero_point: bool) -> Leaves:
    *leading, inputs, outputs = weight.shape
    height, width = scheme.group_size or inputs, FP8_BLOCK if scheme.format == "fp8" else 1
    padded = jnp.pad(
        weight, [*[(0, 0)] * len(leading), (0, -inputs % height), (0, -outputs % width)]
    )
    rows, columns = padded.shape[-2] // height, padded.shape[-1] // width
    groups, axes = padded.reshape(*leading, rows, height, columns, width), (-3, -1)
    low = groups.min(axes, keepdims=True, initial=0).astype(jnp.float32)
    high = groups.max(axes, keepdims=True, initial=0).astype(jnp.float32)
    largest = jnp.maximum(high, -low)
    # A kernel reads a scale in the weight's own 16 bits exactly, but float16 lacks the range.
    dtype = weight.dtype if weight.dtype == jnp.bfloat16 and width == 1 else np.dtype(np.float32)
    is_signed = scheme.format in ("int4", "nf4")
    extreme = jnp.where(high >= -low, high, low) if is_signed else largest

    def candidate(target: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The codes, the stored scales and the zero points."""
        exact = high / target - low / target if zero_point else extreme / target
        scales = scheme.stored_scales(exact, dtype)
        factors = scheme.factors(scales)
        divisors = jnp.where(factors == 0, jnp.inf, factors)
        middle = (-0.5 - _quotient(high / 2 + low / 2, divisors)).round().clip(-8, 7)
        zeros = middle if zero_point else jnp.zeros_like(middle)
        return (
            scheme.nearest_codes(_quotient(groups.astype(jnp.float32), divisors) + zeros),
            scales,
            zeros,
        )

    def error_of(target: jax.Array) -> jax.Array:
        codes, scales, zeros = candidate(target)
        values = ((scheme.levels(codes) - zeros) * scheme.factors(scales)).astype(weight.dtype)
        errors = values.astype(jnp.float32) - groups.astype(jnp.float32)
        return jnp.square(_quotient(errors, jnp.where(largest == 0, 1, largest))).sum(
            axes, keepdims=True
        )

    def keep_better(best: tuple[jax.Array, jax.Array], target: jax.Array) -> tuple[Any, None]:
        error = error_of(target)
        return (jnp.where(error < best[1], target, best[0]), jnp.fmin(error, best[1])), None

    targets = np.array(_SPANS if zero_point else _TARGETS[scheme.format], np.float32)
    first = jnp.full_like(largest, targets[0]), jnp.full_like(largest, jnp.inf)
    codes, scales, zeros = candidate(lax.scan(keep_better, first, jnp.asarray(targets))[0][0])
    is_finite = jnp.isfinite(groups.astype(jnp.float32)).all(axes, keepdims=True)
    scales = jnp.where(is_finite, scales, scheme.stored_scales(jnp.float32(jnp.nan), dtype))

    def by_output(x: jax.Array) -> jax.Array:
        return x.reshape(*leading, rows, columns).repeat(width, -1)[..., :outputs]

    codes = codes.reshape(padded.shape)[..., :inputs, :outputs]
    return Leaves(
        codes, by_output(scales), by_output(zeros.astype(jnp.int8)) if zero_point else None
    )
