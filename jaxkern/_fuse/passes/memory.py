"""Decides where each buffer is, and how it is laid out there."""

import collections
from collections.abc import Collection, Iterable, Mapping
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
ALIGNMENT = 16  # Bytes.
_BANKS = 32
_PADDINGS = (0, 4, 8, 16, 1, 2)  # Multiples of four come first, since they allow wide loads.


def promote_to_registers(kernel: ir.Kernel) -> None:
    """For each temporary of which every lane touches only its own elements, at fixed indices."""
    for buffer, accesses in analysis.accesses_by_buffer(kernel.body).items():
        if buffer.space != Space.UNPLACED:
            continue
        found = (analysis.ownership(access.index, kernel.lanes) for access in accesses)
        owned = [own for own in found if own and isinstance(own.slot, int)]
        if len(owned) < len(accesses) or any(own.run != owned[0].run for own in owned):
            continue
        length = -(-buffer.size // (owned[0].run * kernel.lanes)) * owned[0].run
        if length <= _MAX_REGISTERS:
            buffer.space, buffer.shape = Space.REGISTERS, (length,)
            for access, own in zip(accesses, owned, strict=True):
                access.index = own.slot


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
    starts, ends, are_parallel = np.array(spans, int).reshape(-1, 3).T
    for buffer, (first, last) in lifetimes.items():
        has_first, has_last = ((starts <= at) & (at <= ends) for at in (first, last))
        # Lanes are in no order within a parallel statement, and a loop comes round again.
        widens = (has_first != has_last) | (has_first & (are_parallel == 1))
        lifetimes[buffer] = starts[widens].min(initial=first), ends[widens].max(initial=last)
    return lifetimes


def place(kernel: ir.Kernel, cohort_size: int) -> None:
    """Keeps on chip the temporaries with the most accesses for their size, as far as they fit."""
    if kernel.lanes == 1:
        reuse_buffers(kernel)
    uses = _uses(kernel, Space.UNPLACED)
    short = (x for x in uses if not (x.is_series and x.bytes > _MAX_SERIES_ON_CHIP))
    wanted = sorted(short, key=lambda buffer: buffer.bytes / uses[buffer])
    if kernel.lanes == 1:
        room = _MAX_LOCAL_BYTES
        for buffer in wanted:
            if buffer.bytes <= room:
                buffer.space, room = Space.LOCAL, room - buffer.bytes
    else:
        pad_rows(kernel, wanted)
        _pack(wanted, _lifetimes(kernel.body), _MAX_SHARED_BYTES // cohort_size)
        reuse_buffers(kernel)
    for buffer in _uses(kernel, Space.UNPLACED):
        buffer.space, buffer.row_padding = Space.SCRATCH, 0


def _pack(wanted: list[Buffer], lifetimes: Mapping[Buffer, tuple[int, int]], room: int) -> None:
    """Gives offsets in shared memory, at which only buffers that are never live together overlap.

    The less an item takes, the more run at once. Taking the largest first leaves fewest gaps.
    """
    sizes = {x: -(-x.bytes // ALIGNMENT) * ALIGNMENT for x in wanted}
    in_use = np.zeros(max((last for _, last in lifetimes.values()), default=0) + 1, int)
    fitting = []
    for buffer in wanted:
        span = in_use[lifetimes[buffer][0] : lifetimes[buffer][1] + 1]
        if span.max() + sizes[buffer] <= room:
            span += sizes[buffer]
            fitting.append(buffer)

    # For each that has its place: its first and last position, and its first byte and its end.
    placed, count = np.zeros((len(fitting), 4), int), 0
    for buffer in sorted(fitting, key=lambda x: -sizes[x]):
        (first, last), earlier, offset = lifetimes[buffer], placed[:count], 0
        taken = earlier[(earlier[:, 0] <= last) & (earlier[:, 1] >= first), 2:]
        for start, end in sorted(taken.tolist()):
            if start - offset >= sizes[buffer]:
                break
            offset = max(offset, end)
        if offset + sizes[buffer] <= room:
            buffer.space, buffer.offset = Space.SHARED, offset
            placed[count], count = (first, last, offset, offset + sizes[buffer]), count + 1


def shared_bytes(buffers: Iterable[Buffer]) -> int:
    """What one item takes."""
    end = max((x.offset + x.bytes for x in buffers if x.space == Space.SHARED), default=0)
    return -(-end // ALIGNMENT) * ALIGNMENT


def stage_inputs(kernel: ir.Kernel, shared_inputs: Collection[Buffer], cohort_size: int) -> None:
    """Has each block copy to shared memory the weights that an item reads many times over."""
    uses = _uses(kernel, Space.INPUT)
    room = _MAX_SHARED_BYTES - cohort_size * shared_bytes(_uses(kernel, Space.SHARED))
    for buffer in sorted(shared_inputs, key=lambda buffer: buffer.bytes):
        is_read_often = uses[buffer] * kernel.lanes >= 4 * buffer.size > 4 * kernel.lanes
        if is_read_often and buffer.bytes <= room:
            buffer.space = Space.STAGED
            room -= buffer.bytes
    pad_rows(kernel, [x for x in shared_inputs if x.space == Space.STAGED])


def _uses(kernel: ir.Kernel, space: Space) -> collections.Counter[Buffer]:
    uses: collections.Counter[Buffer] = collections.Counter()
    for statement, count in analysis.with_counts(kernel.body):
        if isinstance(statement, ir.Access) and statement.buffer.space == space:
            uses[statement.buffer] += count
    return uses


def pad_rows(kernel: ir.Kernel, buffers: Iterable[Buffer]) -> None:
    """Pads each matrix's rows so that its accesses have fewest conflicts in shared memory."""
    if not (matrices := {x for x in buffers if len(x.shape) > 1 and x.shape[-1] >= 4}):
        return
    values = _lane_values(kernel)
    accessed = {(access.buffer, access.index) for access in ir.accesses(kernel.body)}
    patterns: dict[Buffer, collections.Counter[_Pattern]] = {}
    for access, count in analysis.with_counts(kernel.body):
        if isinstance(access, ir.Access) and access.buffer in matrices:
            terms = (values[x] * n for x, n in ir.terms_of(access.index) if x in values)
            offsets = tuple(np.unique(sum(terms)).tolist())
            whole, within = ir.split(access.index, WIDE_LOAD)
            neighbours = ((access.buffer, whole * WIDE_LOAD + i) for i in range(WIDE_LOAD))
            pattern = _Pattern(offsets, isinstance(within, int) and accessed.issuperset(neighbours))
            patterns.setdefault(access.buffer, collections.Counter())[pattern] += count

    for buffer, counts in patterns.items():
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
