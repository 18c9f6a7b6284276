"""Chooses the configuration of the kernels in ffi/ops/quantized."""

import dataclasses
from typing import Self

import numpy as np

from jaxkern._jit.cards import Card
from jaxkern._jit.instances import Instance, Setting
from jaxkern._ops.quantized import packing
from jaxkern._ops.quantized.formats import Scheme
from jaxkern._ops.quantized.packing import Leaves
from jaxkern._ops.templates import by_name

_MULTIPROCESSORS = 132  # An H100 has these. Another card's waves are filled a little less evenly.
_TILE = 64
_MIN_STAGES, _MAX_STAGES = 3, 5
_BYTES_IN_FLIGHT = 48 << 10  # For a multiprocessor. More of them only delay its first step.
_MAX_MMA_SYNC_ROWS = 8  # So few leave wgmma mostly idle, and its fence costs more than it gains.
_MIN_SPLIT_INNER = 1024  # A shorter split does not pay for the sum of the splits.
_SHUFFLED_TURNS = 2  # In these turns nf4's levels come from shuffles, in others from byte permutes.


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


@dataclasses.dataclass(frozen=True)
class Shape:
    """A matmul's sizes. `groups` is 0 unless its rows are in groups, each with its own matrix."""

    items: int
    rows: int
    groups: int
    inner: int
    features: int
    code_bits: int


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The terms are those of gemm.cuh. `resident` blocks share a multiprocessor."""

    rows: int
    feature_tiles: int
    slices: int
    resident: int
    steps: int = 2  # One is widened while the tensor cores have the other.

    @classmethod
    def of(cls, shape: Shape, card: Card) -> Self:
        wanted = _ceil(3 * shape.rows, 2 * shape.groups) if shape.groups else shape.rows
        rows = int(np.clip(1 << (wanted - 1).bit_length(), 8, 128 if card.has_wgmma else 64))
        is_large = card.shared_bytes > 200 << 10
        if rows <= 16:
            # With several waves of blocks, small ones hide each other's start and end.
            if (small := cls(rows, 1, 1, 6 if is_large else 3)).waves(shape) > 1:
                return small
            # Wide codes take little work for their bytes, so one warpgroup keeps up with them.
            if is_large and shape.code_bits == 8 and small.blocks(shape) > 2 * _MULTIPROCESSORS:
                return cls(rows, 1, 1, 3)
            return cls(rows, 1, 2, 3 if is_large else 1)
        if not card.has_wgmma:
            return cls(rows, 2, 1, 1)
        if (narrow := cls(min(rows, 64), 1, 2, 1)).waves(shape) == 1:
            return narrow
        # Wider blocks read x less often, but may leave the last wave emptier.
        options = cls(rows, 3, 1, 1), cls(rows, 2, 1, 1)
        return min(options, key=lambda x: x.waves(shape) * (x.feature_tiles + 0.5))

    def waves(self, shape: Shape) -> int:
        return _ceil(self.blocks(shape), _MULTIPROCESSORS * self.resident)

    def blocks(self, shape: Shape) -> int:
        row_tiles = max(_ceil(shape.rows, self.rows), min(shape.groups, shape.rows))
        return shape.items * row_tiles * _ceil(shape.features, self.feature_tiles * _TILE)


def splits(shape: Shape, card: Card) -> int:
    """Into how many parts blocks divide the inner axis, so that they fill the card."""
    tiling = Tiling.of(shape, card)
    room = _MULTIPROCESSORS * tiling.resident // tiling.blocks(shape)
    return max(1, min(room, shape.inner // _MIN_SPLIT_INNER))


def _tile_bytes(scheme: Scheme, leaves: Leaves) -> tuple[int, int]:
    """The bytes of its codes, and of one group's scales."""
    return 4 * packing.tile_words(scheme), packing.tile_scales(
        scheme
    ) * leaves.scales.dtype.itemsize


def _format(scheme: Scheme, leaves: Leaves, dtype: np.dtype, terms: int = 1) -> dict[str, Setting]:
    return {
        "t": dtype,
        "shuffled": _SHUFFLED_TURNS,
        "terms": terms,
        "format": scheme.format,
        "group_size": scheme.group_size or 0,
        "scale": leaves.scales.dtype,
        "has_zero_points": leaves.zero_points is not None,
        **dict(zip(("tile_bytes", "scale_bytes"), _tile_bytes(scheme, leaves), strict=True)),
    }


def gemm(
    scheme: Scheme,
    leaves: Leaves,
    transposed: bool,
    shape: Shape,
    dtypes: tuple[np.dtype, np.dtype],
    terms: int,
    card: Card,
) -> dict[str, Instance]:
    """`dtypes` are those of x and the result. A weight is widened to a sum of `terms` numbers."""
    tiling = Tiling.of(shape, card)
    groups = 2 if scheme.group_size == 32 else 1
    tile, scales = _tile_bytes(scheme, leaves)
    square = _TILE // packing.TILE_OUTPUTS * (tile + groups * scales) + groups * _TILE
    weights = tiling.steps * tiling.slices * tiling.feature_tiles * square
    stage = weights + tiling.steps * tiling.slices * tiling.rows * _TILE * 2
    room = card.shared_bytes // tiling.resident - 2048  # Each block has a reserve, and is aligned.
    wanted = 1 + _ceil(_BYTES_IN_FLIGHT, weights * tiling.resident)
    card = dataclasses.replace(card, has_wgmma=card.has_wgmma and tiling.rows > _MAX_MMA_SYNC_ROWS)
    return by_name(
        Instance.of(
            "quantized/matmul/gemm.cuh",
            "quantized_gemm",
            card,
            **_format(scheme, leaves, dtypes[0], terms),
            result=dtypes[1],
            transposed=transposed,
            is_grouped=bool(shape.groups),
            stages=min(room // stage, max(wanted, _MIN_STAGES), _MAX_STAGES),
            **dataclasses.asdict(tiling),
        )
    )


def widen(scheme: Scheme, leaves: Leaves, dtype: np.dtype, card: Card) -> dict[str, Instance]:
    settings = _format(scheme, leaves, dtype)
    return by_name(Instance.of("quantized/matmul/widen.cuh", "widen_weights", card, **settings))
