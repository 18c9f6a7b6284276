"""Random quantised weights, and their values from each format's definition in NumPy."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

import jaxkern as jk

FORMATS = "int4", "nf4", "mxfp4", "int8", "fp8"
GROUP_SIZES = {"int4": 128, "nf4": 64, "mxfp4": 32, "fp8": 128}


def _normal_floats():
    """The QLoRA paper's construction: quantiles on either side of 0, scaled to end at 1."""
    negative, positive = (scipy.stats.norm.ppf(np.linspace(0.9677083, 0.5, n)) for n in (8, 9))
    return np.concatenate([-negative[:-1], positive[::-1]]) / positive[0]


def _two_bit_exponents():
    sign, exponent, mantissa = np.unravel_index(np.arange(16), (2, 4, 2))
    return (-1) ** sign * np.where(
        exponent, 2.0 ** (exponent - 1) * (1 + mantissa / 2), mantissa / 2
    )


LEVELS = {"nf4": _normal_floats(), "mxfp4": _two_bit_exponents()}


class Weight(NamedTuple):
    quantized: jk.Quantized
    values: np.ndarray


@functools.cache
def drawn(format, shape, dtype="float32", group_size=None, has_zero_points=False, seed=0):
    """Every code occurs. The values are in float64, after their rounding to `dtype`."""
    rng, (*leading, inputs, outputs) = np.random.default_rng(seed), shape
    height, width = group_size or GROUP_SIZES.get(format, inputs), 128 if format == "fp8" else 1
    grid = *leading, jk.cdiv(inputs, height), jk.cdiv(outputs, width)
    low, high = {"int4": (-8, 8), "int8": (-127, 128), "fp8": (0, 127)}.get(format, (0, 16))
    codes = rng.integers(low, high, shape)
    if format == "fp8":
        codes = np.uint8(codes + 128 * rng.integers(2, size=shape)).view(jnp.float8_e4m3fn)
    levels = LEVELS[format][codes] if format in LEVELS else np.float64(codes)
    size = 2 ** np.round(-np.log2(inputs**0.5 * max(abs(levels).max() / 2, 1e-3)))
    scales = size * (
        2.0 ** rng.integers(-1, 2, grid) if format == "mxfp4" else rng.uniform(0.5, 2, grid)
    )
    scales = scales.astype(jnp.bfloat16)
    zero_points = rng.integers(-8, 8, grid) if has_zero_points else None

    def spread(x):
        return np.float64(x).repeat(height, -2).repeat(width, -1)[..., :inputs, :outputs]

    def on_host():
        parts = format, codes, scales, zero_points
        return jax.device_get(jk.Quantized.from_parts(*parts, dtype=dtype, group_size=group_size))

    values = (levels - (spread(zero_points) if has_zero_points else 0)) * spread(scales)
    with ThreadPoolExecutor(1) as thread:  # It is outside the caller's trace and mesh.
        return Weight(thread.submit(on_host).result(), np.float64(values.astype(jnp.dtype(dtype))))
