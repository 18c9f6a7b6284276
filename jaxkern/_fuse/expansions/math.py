"""Elementwise functions that follow from others."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._fuse.expansions.registry import Params, expansion


@expansion("nextafter")
def _next_after(params: Params, x: jax.Array, toward: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    moves_outward = (toward > x) == (x > 0)
    moved = lax.bitcast_convert_type(jnp.where(moves_outward, bits + 1, bits - 1), x.dtype)
    least = jnp.finfo(x.dtype).smallest_subnormal
    moved = jnp.where(x == 0, jnp.where(toward > 0, least, -least), moved)
    moved = jnp.where(x == toward, toward, moved)
    return jnp.where(jnp.isnan(x) | jnp.isnan(toward), jnp.nan, moved)


@expansion("polynomial")
def _by_horners_rule(params: Params, x: jax.Array, *coefficients: jax.Array) -> jax.Array:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


@expansion("exp2m1")
def _exp2m1(params: Params, x: jax.Array) -> jax.Array:
    return jnp.where(abs(x) < 1, lax.expm1(x * math.log(2)), lax.exp2(x) - 1)


expansion("fma", "fmuladd")(lambda params, a, b, c: a * b + c)
expansion("asinpi")(lambda params, x: lax.asin(x) / math.pi)
expansion("acospi")(lambda params, x: lax.acos(x) / math.pi)
expansion("atanpi")(lambda params, x: lax.atan(x) / math.pi)
expansion("atan2pi")(lambda params, y, x: lax.atan2(y, x) / math.pi)
expansion("log2p1")(lambda params, x: lax.log1p(x) / math.log(2))
