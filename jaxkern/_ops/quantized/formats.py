"""The formats of a quantised weight, and the numbers that their codes stand for."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._primitive import arguments

# The quantiles of a normal distribution from the QLoRA paper, as bitsandbytes has them in float32.
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
E2M1_LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)  # The fourth bit is the sign.
INT4_OFFSET = 8  # A code is its value plus this.
FP8_BLOCK = 128

# The first is the default. None means that all of an output's inputs are one group.
GROUP_SIZES: dict[str, tuple[int | None, ...]] = {
    "int4": (128, 64, 32),
    "nf4": (64,),
    "mxfp4": (32,),
    "int8": (None,),
    "fp8": (FP8_BLOCK,),
}


@dataclasses.dataclass(frozen=True)
class Scheme:
    """A format, and how many inputs share a scale."""

    format: str
    group_size: int | None

    @classmethod
    def checked(cls, op: str, format: str, group_size: int | None = None) -> Self:
        arguments.one_of(op, "format", format, *GROUP_SIZES)
        sizes = GROUP_SIZES[format]
        if group_size is not None and group_size not in sizes:
            raise ValueError(
                f"{op}: the group_size of {format} must be one of {sizes}, got {group_size!r}"
            )
        return cls(format, sizes[0] if group_size is None else int(group_size))

    @property
    def bits(self) -> int:
        return 8 if self.format in ("int8", "fp8") else 4

    def levels(self, codes: jax.Array) -> jax.Array:
        """From uint8 codes to float32, before zero points and scales."""
        if self.format == "int4":
            return codes.astype(jnp.float32) - INT4_OFFSET
        if self.bits == 8:
            stored = jnp.int8 if self.format == "int8" else jnp.float8_e4m3fn
            return lax.bitcast_convert_type(codes, stored).astype(jnp.float32)
        table = NF4_LEVELS if self.format == "nf4" else np.concatenate([E2M1_LEVELS, -E2M1_LEVELS])
        return jnp.asarray(table).at[codes].get(mode="promise_in_bounds")

    def nearest_codes(self, x: jax.Array) -> jax.Array:
        """The inverse of `levels`, for any finite floats."""
        if self.format == "int4":
            return (x.round() + INT4_OFFSET).clip(0, 15).astype(jnp.uint8)
        if self.format == "int8":
            return lax.bitcast_convert_type(x.round().clip(-127, 127).astype(jnp.int8), jnp.uint8)
        if self.format == "fp8":
            return lax.bitcast_convert_type(x.clip(-448, 448).astype(jnp.float8_e4m3fn), jnp.uint8)
        if self.format == "nf4":
            return _nearest(x, NF4_LEVELS)
        return _nearest(abs(x), E2M1_LEVELS) + jnp.uint8(8) * (x < 0)

    def factors(self, scales: jax.Array) -> jax.Array:
        """Stored scales as float32. Those of mxfp4 are biased exponents."""
        if self.format != "mxfp4":
            return scales.astype(jnp.float32)
        return lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)

    def stored_scales(self, factors: jax.Array, dtype: np.dtype) -> jax.Array:
        """The inverse of `factors`. For mxfp4 it rounds down to a power of two."""
        if self.format != "mxfp4":
            return factors.astype(dtype)
        bits = lax.bitcast_convert_type(factors.astype(jnp.float32), jnp.uint32)
        return (bits >> 23 & 255).astype(jnp.uint8)


def _nearest(x: jax.Array, levels: np.ndarray) -> jax.Array:
    return sum(
        ((x > edge).astype(jnp.uint8) for edge in (levels[1:] + levels[:-1]) / 2), jnp.uint8(0)
    )
