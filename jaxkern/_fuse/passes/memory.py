"""Decides where each buffer is, and how it is laid out there."""

import collections
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxkern._fuse import ir
from jaxkern._fuse.ir import Buffer, Space
from jaxkern._fuse.layout import WARP, WIDE_LOAD
from jaxkern._fuse.passes import analysis

_MAX_REGISTERS = 256  # Elements of one buffer in one lane.
# For one thread. The driver reserves this for every thread that a card can hold.
_MAX_LOCAL_BYTES = 2 << 10
_MAX_SERIES_ON_CHIP = 4 << 10  # Bytes. Longer series would cost occupancy and save little.
# Of a block's shared memory. With the most padding, which adds a quarter, it stays within the
# 99 KiB that every supported card gives.
_MAX_SHARED_BYTES = 76 << 10
_BANKS = 32
_PADDINGS = (0, 4, 8, 16, 1, 2)  # Multiples of four come first, since they allow wide loads.


def promote_to_registers(kernel: ir.Kernel) -> None:
    """For each temporary of which every lane touches only its own elements, at fixed indices."""
    for buffer, accesses in analysis.accesses_by_buffer(kernel.body).items():
        length = -(-buffer.size // kernel.lanes)
        if buffer.space != Space.UNPLACED or length > _MAX_REGISTERS:
            continue
        slots = [analysis.slot_in_lane(access.index, kernel.lanes) for access in accesses]
        if all(isinstance(slot, int) for slot in slots):
            buffer.space, buffer.shape = Space.REGISTERS, (length,)
            for access, slot in zip(accesses, slots, strict=True):
                access.index = slot or 0


def reuse_buffers(kernel: ir.Kernel) -> None:
    """Lets temporaries of one type share memory if their lifetimes do not overlap."""
    lifetimes = _lifetimes(kernel.body)
    accesses = analysis.accesses_by_buffer(kernel.body)
    ends: dict[tuple[object, ...], dict[Buffer, int]] = collections.defaultdict(dict)
    for buffer, (start, end) in sorted(lifetimes.items(), key=lambda item: item[1]):
        if buffer.space == Space.UNPLACED:
            alike = ends[buffer.size, buffer.dtype, buffer.is_series]
            reused = next((other for other, own_end in alike.items() if own_end < start), buffer)
            alike[reused] = end
            for access in accesses[buffer]:
                access.buffer = reused


def _lifetimes(body: ir.Block) -> dict[Buffer, tuple[int, int]]:
    """The first and the last position at which each buffer's contents matter."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    spans: list[tuple[int, int, bool]] = []

    def visit(block: ir.Block, position: int) -> int:
        for statement in block:
            start = position = position + 1
            if isinstance(statement, ir.Access) and statement.buffer.space == Space.UNPLACED:
                lifetimes[statement.buffer] = lifetimes.get(statement.buffer, (start,))[0], start
            elif isinstance(statement, ir.Nested):
                position = visit(statement.body, position)
                if not isinstance(statement, ir.If):
                    spans.append((start, position, isinstance(statement, ir.Parallel)))
        return position

    visit(body, 0)
    for buffer, (first, last) in lifetimes.items():
        for start, end, is_parallel in spans:
            ends_inside = (start <= first <= end) + (start <= last <= end)
            # Lanes are in no order within a parallel statement, and a loop comes round again.
            if ends_inside == 1 or (ends_inside and is_parallel):
                first, last = min(first, start), max(last, end)
        lifetimes[buffer] = first, last
    return lifetimes


def place(kernel: ir.Kernel, cohort_size: int) -> None:
    """Keeps on chip the temporaries with the most accesses for their size, as far as they fit."""
    uses = _uses(kernel, Space.UNPLACED)
    space, room = Space.SHARED, _MAX_SHARED_BYTES // cohort_size
    if kernel.lanes == 1:
        space, room = Space.LOCAL, _MAX_LOCAL_BYTES
    for buffer in sorted(uses, key=lambda buffer: buffer.bytes / uses[buffer]):
        is_long_series = buffer.is_series and buffer.bytes > _MAX_SERIES_ON_CHIP
        if buffer.bytes <= room and not is_long_series:
            buffer.space = space
            room -= buffer.bytes
        else:
            buffer.space = Space.SCRATCH


def stage_inputs(kernel: ir.Kernel, shared_inputs: Collection[Buffer], cohort_size: int) -> None:
    """Has each block copy to shared memory the weights that an item reads many times over."""
    uses = _uses(kernel, Space.INPUT)
    room = _MAX_SHARED_BYTES - cohort_size * sum(x.bytes for x in _uses(kernel, Space.SHARED))
    for buffer in sorted(shared_inputs, key=lambda buffer: buffer.bytes):
        is_read_often = uses[buffer] * kernel.lanes >= 4 * buffer.size > 4 * kernel.lanes
        if is_read_often and buffer.bytes <= room:
            buffer.space = Space.STAGED
            room -= buffer.bytes


def _uses(kernel: ir.Kernel, space: Space) -> collections.Counter[Buffer]:
    uses: collections.Counter[Buffer] = collections.Counter()
    for statement, count in analysis.with_counts(kernel.body):
        if isinstance(statement, ir.Access) and statement.buffer.space == space:
            uses[statement.buffer] += count
    return uses


def pad_rows(kernel: ir.Kernel) -> None:
    """Pads the rows of each matrix in shared memory so that its accesses have fewest conflicts."""
    values = _lane_values(kernel)
    accessed = {(access.buffer, access.index) for access in ir.accesses(kernel.body)}
    patterns: dict[Buffer, collections.Counter[_Pattern]] = {}
    for access, count in analysis.with_counts(kernel.body):
        if isinstance(access, ir.Access) and access.buffer.space in (Space.SHARED, Space.STAGED):
            terms = (values[x] * n for x, n in ir.terms_of(access.index) if x in values)
            offsets = tuple(np.unique(sum(terms)).tolist())
            whole, within = ir.split(access.index, WIDE_LOAD)
            neighbours = ((access.buffer, whole * WIDE_LOAD + i) for i in range(WIDE_LOAD))
            pattern = _Pattern(offsets, isinstance(within, int) and accessed.issuperset(neighbours))
            patterns.setdefault(access.buffer, collections.Counter())[pattern] += count

    for buffer, counts in patterns.items():
        if len(buffer.shape) > 1:
            row = buffer.shape[-1]
            conflicts = {
                padding: sum(n * pattern.cycles(row, padding) for pattern, n in counts.items())
                for padding in _PADDINGS
                if 4 * padding <= row
            }
            buffer.row_padding = min(conflicts, key=conflicts.__getitem__)


class _Pattern(NamedTuple):
    """The offsets of a warp's access, and whether the compiler can join it with its neighbours."""

    offsets: tuple[int, ...]
    is_wide: bool

    def cycles(self, row: int, padding: int) -> float:
        banks = collections.Counter((i + i // row * padding) % _BANKS for i in self.offsets)
        is_aligned = (row + padding) % WIDE_LOAD == 0
        return max(banks.values()) / (WIDE_LOAD if self.is_wide and is_aligned else 1)


def _lane_values(kernel: ir.Kernel) -> dict[ir.Compute, np.ndarray]:
    """The indices of the prologue, in each lane of the first warp."""
    values = {lane: np.arange(min(kernel.lanes, WARP)) for lane, _ in ir.terms_of(kernel.lane)}
    for statement in kernel.prologue:
        assert isinstance(statement, ir.Compute)
        source, *others = statement.operands
        if statement.bounds and isinstance(source, ir.Affine):
            value = np.asarray(source.offset + sum(values[x] * n for x, n in source.terms))
            if statement.op in ("quotient", "remainder") and isinstance(others[0], int):
                value = divmod(value, others[0])[statement.op == "remainder"]
            values[statement] = np.clip(value, *statement.bounds)
    return values
