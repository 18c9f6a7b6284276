"""Tells the kernels how a quantised weight is stored."""

import numpy as np

from jaxkern._jit.cards import Card
from jaxkern._jit.instances import Instance, Setting
from jaxkern._ops.quantized import packing
from jaxkern._ops.quantized.formats import Scheme
from jaxkern._ops.quantized.packing import TILE_INPUTS, TILE_OUTPUTS, Leaves
from jaxkern._ops.templates import by_name

_SHUFFLED_TURNS = 2  # In these turns nf4's levels come from shuffles, in others from byte permutes.


def _tile_bytes(scheme: Scheme, leaves: Leaves) -> tuple[int, int]:
    """The bytes of its codes, and of one group's scales."""
    scales = packing.tile_scales(scheme) * leaves.scales.dtype.itemsize
    return 4 * packing.tile_words(scheme), scales


def square_bytes(scheme: Scheme, leaves: Leaves) -> int:
    """What 64 inputs and 64 outputs take in shared memory."""
    groups, (codes, scales) = 2 if scheme.group_size == 32 else 1, _tile_bytes(scheme, leaves)
    return TILE_INPUTS // TILE_OUTPUTS * (codes + groups * scales) + groups * TILE_INPUTS


def settings(scheme: Scheme, leaves: Leaves, terms: int = 1) -> dict[str, Setting]:
    """A weight is widened to a sum of `terms` numbers."""
    return {
        "shuffled": _SHUFFLED_TURNS,
        "terms": terms,
        "format": scheme.format,
        "group_size": scheme.group_size or 0,
        "scale": leaves.scales.dtype,
        "has_zero_points": leaves.zero_points is not None,
        **dict(zip(("tile_bytes", "scale_bytes"), _tile_bytes(scheme, leaves), strict=True)),
    }


def widen(scheme: Scheme, leaves: Leaves, dtype: np.dtype, card: Card) -> dict[str, Instance]:
    own = settings(scheme, leaves)
    return by_name(Instance.of("quantized/matmul/widen.cuh", "widen_weights", card, t=dtype, **own))
