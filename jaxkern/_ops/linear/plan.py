"""Chooses the configuration of the kernel in ffi/ops/linear/few_rows."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np

from jaxkern._jit.cards import MULTIPROCESSORS, Card
from jaxkern._jit.instances import Instance, Setting
from jaxkern._ops.templates import by_name

TILE = 64
_MAX_CLUSTER = 8
_MIN_STAGES, _MAX_STAGES = 3, 5
_BYTES_IN_FLIGHT = 48 << 10  # For a multiprocessor. More of them only delay its first step.
_MAX_MMA_SYNC_ROWS = 8  # So few leave wgmma mostly idle, and its fence costs more than it gains.
_MIN_PARTIAL_INNER = 1024  # A shorter split does not pay for the sum of partial results.


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


@dataclasses.dataclass(frozen=True)
class Shape:
    """A matmul's sizes.

    Attributes:
      groups: 0 unless its rows are in groups, each with its own matrix.
      features: the outputs of each part of the weight.
      square_bytes: those of 64 inputs and 64 outputs of the weight, with any scales.
      has_halves: whether the two parts are the arguments of a gated activation.
    """

    items: int
    rows: int
    groups: int
    inner: int
    features: tuple[int, ...]
    bits: int
    square_bytes: int
    has_halves: bool = False


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The terms are those of kernel.cuh. `resident` blocks share a multiprocessor."""

    rows: int
    feature_tiles: int
    slices: int
    resident: int
    steps: int = 2  # One is widened while the tensor cores have the other.
    splits: int = 1
    stages: int = 0
    prefetched: int = -1

    @classmethod
    def of(cls, shape: Shape, card: Card) -> Self:
        tiling = cls._of_a_block(shape, card)
        if shape.has_halves:
            resident = max(1, tiling.resident * tiling.slices * tiling.feature_tiles // 2)
            tiling = cls(tiling.rows, 2, 1, resident, tiling.steps)
        room = MULTIPROCESSORS * tiling.resident // tiling.blocks(shape)
        if card.has_clusters:
            most = min(_MAX_CLUSTER, shape.inner // (tiling.slices * tiling.steps * TILE))
        else:
            most = shape.inner // _MIN_PARTIAL_INNER
        return dataclasses.replace(tiling, splits=max(1, min(room, most)))

    @classmethod
    def _of_a_block(cls, shape: Shape, card: Card) -> Self:
        wanted = _ceil(3 * shape.rows, 2 * shape.groups) if shape.groups else shape.rows
        rows = int(np.clip(1 << (wanted - 1).bit_length(), 8, 128 if card.has_wgmma else 64))
        is_large = card.shared_bytes > 200 << 10
        if shape.bits == 16:
            return cls(rows, 1, 1, 3 if is_large and rows <= 16 else 1 + is_large, 1 + is_large)
        if rows <= 16:
            # With several waves of blocks, small ones hide each other's start and end.
            if (small := cls(rows, 1, 1, 6 if is_large else 3)).waves(shape) > 1:
                return small
            # Wide codes take little work for their bytes, so one warpgroup keeps up with them.
            if is_large and shape.bits == 8 and small.blocks(shape) > 2 * MULTIPROCESSORS:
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
        return _ceil(self.blocks(shape), MULTIPROCESSORS * self.resident)

    def blocks(self, shape: Shape) -> int:
        """With one split."""
        row_tiles = max(_ceil(shape.rows, self.rows), min(shape.groups, shape.rows))
        width = self.feature_tiles * TILE
        return shape.items * row_tiles * sum(_ceil(n, width) for n in shape.features)


def few_rows(
    shape: Shape, partials: int, settings: Mapping[str, Setting], card: Card
) -> dict[str, Instance]:
    """Unless the result has `partials`, only a cluster's blocks can split the inner axis."""
    tiling = Tiling.of(shape, card)
    weights = tiling.steps * tiling.slices * tiling.feature_tiles * shape.square_bytes
    stage = weights + tiling.steps * tiling.slices * tiling.rows * TILE * 2
    room = card.shared_bytes // tiling.resident - 2048  # Each block has a reserve, and is aligned.
    wanted = 1 + _ceil(_BYTES_IN_FLIGHT, weights * tiling.resident)
    stages = tiling.stages or min(room // stage, max(wanted, _MIN_STAGES), _MAX_STAGES)
    card = dataclasses.replace(card, has_wgmma=card.has_wgmma and tiling.rows > _MAX_MMA_SYNC_ROWS)
    return by_name(
        Instance.of(
            "linear/few_rows/kernel.cuh",
            "few_rows",
            card,
            **settings,
            rows=tiling.rows,
            feature_tiles=tiling.feature_tiles,
            slices=tiling.slices,
            steps=tiling.steps,
            resident=tiling.resident,
            stages=stages,
            prefetched=stages - 1 if tiling.prefetched < 0 else tiling.prefetched,
            cluster=tiling.splits if card.has_clusters and partials == 1 else 1,
        )
    )
