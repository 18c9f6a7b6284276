"""Chooses the configuration of the kernel in ffi/ops/linear/few_rows."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jaxkern._jit.cards import MULTIPROCESSORS, Card
from jaxkern._jit.instances import Instance, Setting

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
    """The terms are those of tiled.cuh. `resident` blocks share a multiprocessor."""

    rows: int
    feature_tiles: int
    slices: int
    resident: int
    steps: int = 2  # One is widened while the tensor cores have the other.
    splits: int = 1
    stages: int = 0

    @classmethod
    def of(cls, shape: Shape, card: Card) -> Self:
        tiling = cls._of_a_block(shape, card)
        if shape.has_halves and tiling.feature_tiles != 2:
            resident = max(1, tiling.resident * tiling.slices * tiling.feature_tiles // 2)
            tiling = cls(tiling.rows, 2, 1, resident, tiling.steps)
        room, blocks = MULTIPROCESSORS * tiling.resident, tiling.blocks(shape)
        if card.has_clusters:
            # A cluster must fit in one part of the card, so those of over two cannot fill it.
            most = min(_MAX_CLUSTER, max(2, room * 7 // 8 // blocks))
            most = min(most, shape.inner // (tiling.slices * tiling.steps * TILE))
            most = most if most == _MAX_CLUSTER else min(most, _MAX_CLUSTER // 2)
        else:
            most = shape.inner // _MIN_PARTIAL_INNER
        return dataclasses.replace(tiling, splits=max(1, min(room // blocks, most)))

    @classmethod
    def _of_a_block(cls, shape: Shape, card: Card) -> Self:
        wanted = _ceil(3 * shape.rows, 2 * shape.groups) if shape.groups else shape.rows
        rows = int(np.clip(1 << (wanted - 1).bit_length(), 8, 128 if card.has_wgmma else 64))
        is_large = card.shared_bytes > 200 << 10
        if shape.bits == 16 and rows >= 64 and is_large:
            return cls(rows, 2, 1, 1, stages=4)
        if shape.bits == 16:
            return cls(rows, 1, 1, 3 if is_large and rows <= 16 else 1 + is_large, 1 + is_large)
        if rows <= 16:
            # With several waves of blocks, small ones hide each other's start and end.
            if (small := cls(rows, 1, 1, 6 if is_large else 3)).waves(shape) > 1:
                return small
            # With few, each has a multiprocessor to itself, and needs many warps to keep it busy.
            if is_large and not shape.has_halves and small.blocks(shape) <= MULTIPROCESSORS:
                return cls(
                    rows,
                    1,
                    4,
                    1,
                    4 if shape.bits == 4 and 2 * small.blocks(shape) > MULTIPROCESSORS else 2,
                )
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


@dataclasses.dataclass(frozen=True)
class Direct:
    """The terms are those of direct.cuh."""

    warps: int
    loads: int
    bands: int

    @classmethod
    def of(cls, shape: Shape, is_gated: bool) -> Self | None:
        """None if there are too many rows, since each block reads all of x."""
        rows = 1 if shape.groups else shape.rows
        if rows > (16 if shape.inner <= 2048 else 8):
            return None
        if is_gated:
            return cls(4, 4, 2)
        # If each block has a multiprocessor to itself, it starts all of its loads at once.
        blocks = max(shape.groups, 1) * sum(shape.features) // 8
        if blocks <= MULTIPROCESSORS and shape.inner > 1024:
            return cls(16, min(_ceil(shape.inner, 16 * 32), 8), 1)
        return cls(8, 4, 1 if blocks <= 4 * MULTIPROCESSORS else 2)


def few_rows(
    shape: Shape, partials: int, settings: Mapping[str, Setting], card: Card
) -> dict[str, Instance]:
    """Only the handler can see whether XLA has passed it an unaligned slice of a 16-bit weight."""
    is_gated = settings["gating"] != "none"
    may_be_direct = settings["is_dense"] and settings["transposed"] and not settings["has_bounds"]
    direct = Direct.of(shape, is_gated) if may_be_direct and partials == 1 else None
    name, card, own = (
        _direct(shape, direct, is_gated, card) if direct else _tiled(shape, partials, card)
    )
    own |= {"inner": shape.inner, "results": len(shape.features) - shape.has_halves}
    own["is_one_tile"] = shape.items == 1 and not shape.groups and shape.rows <= own["rows"]
    template = functools.partial(
        Instance.of, f"linear/few_rows/{name}.cuh", f"{name}_rows", card, **settings, **own
    )
    if not settings["is_dense"]:
        return {"aligned": template()}
    return {"aligned": template(is_aligned=True), "unaligned": template(is_aligned=False)}


def _direct(
    shape: Shape, direct: Direct, is_gated: bool, card: Card
) -> tuple[str, Card, dict[str, Any]]:
    own = dataclasses.asdict(direct) | {"splits": 1, "cluster": 1}
    own["resident"] = max(1, 16 // direct.warps)  # With fewer registers, ptxas delays the loads.
    own["rows"] = 1 if shape.groups else 8 * _ceil(shape.rows, 8)
    own["block_features"] = 8 if shape.has_halves else 8 * direct.bands
    return "direct", dataclasses.replace(card, has_wgmma=False), own


def _tiled(shape: Shape, partials: int, card: Card) -> tuple[str, Card, dict[str, Any]]:
    """Unless the result has `partials`, only a cluster's blocks can split the inner axis."""
    tiling = Tiling.of(shape, card)
    weights = tiling.steps * tiling.slices * tiling.feature_tiles * shape.square_bytes
    stage = weights + tiling.steps * tiling.slices * tiling.rows * TILE * 2
    room = card.shared_bytes // tiling.resident - 2048  # Each block has a reserve, and is aligned.
    wanted = 1 + _ceil(_BYTES_IN_FLIGHT, weights * tiling.resident)
    own = dataclasses.asdict(tiling)
    own["stages"] = tiling.stages or min(room // stage, max(wanted, _MIN_STAGES), _MAX_STAGES)
    own["cluster"] = tiling.splits if card.has_clusters and partials == 1 else 1
    own["splits"] = own["cluster"] * partials
    own["block_features"] = width = TILE * (1 if shape.has_halves else tiling.feature_tiles)
    own["is_whole"] = not (
        shape.inner % (tiling.steps * tiling.slices * TILE)
        or any(n % width for n in shape.features)
    )
    has_wgmma = card.has_wgmma and tiling.rows > _MAX_MMA_SYNC_ROWS
    return "tiled", dataclasses.replace(card, has_wgmma=has_wgmma), own
