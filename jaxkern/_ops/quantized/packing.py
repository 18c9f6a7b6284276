"""Version 1 of the stored layout. It is the same on every card, and must never change.

The inputs are padded to whole *units*, of 64 or of one group if that is larger, and the outputs to
a multiple of 16. The codes are in *tiles* of 64 inputs and 16 outputs, and are
`[..., inputs / 64, outputs / 16 * words]` uint32. In a tile, the bits of an index are

    input = (step: 2, half: 1, quad: 2, parity: 1)        output = (upper: 1, row: 3)

from the highest, and the codes run from the low bits of the first word in the order

    4 bits: row, quad, step, parity, half, upper
    8 bits: step // 2, row, quad, step % 2, half, parity, upper

So each 16 bytes are what one lane gives to the tensor cores. The scales and the zero points are
`[..., groups, outputs]`, but fp8 has one scale for each 16 outputs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops.quantized.formats import Scheme

VERSION = 1
TILE_INPUTS, TILE_OUTPUTS = 64, 16

# The letters are: a tile's row and column, step // 2, step % 2, half, quad, parity, upper and row.
_SIZES = {"s": 2, "t": 2, "h": 2, "q": 4, "p": 2, "u": 2, "r": 8}
_NATURAL, _STORED = "IsthqpOur", {4: "IOrqstphu", 8: "IOsrqthpu"}


class Leaves(NamedTuple):
    codes: jax.Array
    scales: jax.Array
    zero_points: jax.Array | None = None


def unit_size(scheme: Scheme) -> int:
    return max(TILE_INPUTS, scheme.group_size or 0)


def tile_words(scheme: Scheme) -> int:
    return TILE_INPUTS * TILE_OUTPUTS * scheme.bits // 32


def tile_scales(scheme: Scheme) -> int:
    """How many a tile has for each group."""
    return 1 if scheme.format == "fp8" else TILE_OUTPUTS


def _reordered(
    x: jax.Array, leading: tuple[int, ...], tiles: tuple[int, int], order: str
) -> jax.Array:
    sizes = _SIZES | dict(zip("IO", tiles, strict=True))
    old, new = order.split("->")
    x = x.reshape(*leading, *(sizes[letter] for letter in old))
    return x.transpose(*range(len(leading)), *(len(leading) + old.index(letter) for letter in new))


def _shifts(scheme: Scheme) -> np.ndarray:
    return np.arange(0, 32, scheme.bits, dtype=np.uint32)


def pack(scheme: Scheme, codes: jax.Array) -> jax.Array:
    """From `[..., inputs, outputs]` uint8, which are padded already."""
    *leading, inputs, outputs = codes.shape
    tiles, shifts = (inputs // TILE_INPUTS, outputs // TILE_OUTPUTS), _shifts(scheme)
    stored = _reordered(codes, (*leading,), tiles, f"{_NATURAL}->{_STORED[scheme.bits]}")
    words = stored.reshape(*leading, tiles[0], tiles[1] * tile_words(scheme), len(shifts))
    return (words.astype(jnp.uint32) << shifts).sum(-1, jnp.uint32)


def unpack(scheme: Scheme, words: jax.Array) -> jax.Array:
    leading, tiles = words.shape[:-2], (words.shape[-2], words.shape[-1] // tile_words(scheme))
    codes = (words[..., None] >> _shifts(scheme) & 2**scheme.bits - 1).astype(jnp.uint8)
    natural = _reordered(codes, leading, tiles, f"{_STORED[scheme.bits]}->{_NATURAL}")
    return natural.reshape(*leading, tiles[0] * TILE_INPUTS, tiles[1] * TILE_OUTPUTS)


def widened(scheme: Scheme, leaves: Leaves, dtype: np.dtype) -> jax.Array:
    """The `[..., inputs, outputs]` weight, with its padding."""
    levels = scheme.levels(unpack(scheme, leaves.codes))
    *leading, inputs, outputs = levels.shape
    groups = leaves.scales.shape[-2]
    grouped = levels.reshape(*leading, groups, inputs // groups, outputs)
    if leaves.zero_points is not None:
        grouped -= leaves.zero_points[..., None, :]
    factors = scheme.factors(leaves.scales).repeat(TILE_OUTPUTS // tile_scales(scheme), -1)
    return (grouped * factors[..., None, :]).reshape(levels.shape).astype(dtype)
