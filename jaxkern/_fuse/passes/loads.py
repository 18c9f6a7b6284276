"""Moves loads earlier, so that a loop's steps do not wait for memory."""

import collections
import itertools
from collections.abc import Iterator, Sequence

from jaxkern._fuse import ir
from jaxkern._fuse.ir import Buffer, Space
from jaxkern._fuse.passes import analysis

_REGISTERS_PER_BLOCK = 2**16
_MAX_REGISTERS = 255  # Of one thread.
_WORKING_REGISTERS = 72  # Left for a step's own values.
_MIN_STEPS = 8  # A shorter loop does not repay the registers.
_LONG_KERNEL = 3000  # Statements.
_MIN_SAVED_SHARE = 0.02  # A long kernel hoists only if a step gets this much shorter.
_MAX_PIPELINED = 24  # Loads in flight in one loop. Each holds a register.
_STATEMENTS_PER_LOAD = 800  # A warp runs about so many in the time of a load from L2.
_MAX_PREFETCHED = 128
_SECTOR_ELEMENTS = 8  # Memory arrives in sectors of 32 bytes.
_STEPS_AHEAD = 16  # Enough of the shortest steps to cover a trip to DRAM.


def hoist_invariant(kernel: ir.Kernel) -> None:
    """Keeps in registers the weights that a lane reads at every step, as far as they fit.

    The C++ compiler cannot move a load across a barrier.
    """
    of_lane = analysis.lane_variables(kernel)
    is_long = kernel.lanes > 1 and sum(1 for _ in ir.walk(kernel.body)) > _LONG_KERNEL
    kernel.spares_registers = is_long
    registers = min(_MAX_REGISTERS, _REGISTERS_PER_BLOCK // kernel.lanes) - _WORKING_REGISTERS
    for block, loop in list(_long_loops(kernel.body, nested=False)):
        accesses = analysis.accesses_by_buffer(loop.body)
        in_use = sum(buffer.size for buffer in accesses if buffer.space == Space.REGISTERS)
        room, written = min(registers - in_use, 128), analysis.written_in(loop.body)
        copies = collections.defaultdict(list)
        uses: collections.Counter[tuple[Buffer, ir.Index]] = collections.Counter()
        counted = list(analysis.with_counts(loop.body))
        for load, count in counted:
            if not isinstance(load, ir.Load) or load.buffer.space == Space.REGISTERS:
                continue
            is_wanted = load.buffer.space == Space.INPUT or not is_long
            if is_wanted and load.buffer not in written and of_lane.issuperset(ir.used_by(load)):
                copies[load.buffer, load.index].append(load)
                uses[load.buffer, load.index] += count

        saved = sum(count for _, count in uses.most_common(max(room, 0)))
        if is_long and saved < _MIN_SAVED_SHARE * sum(count for _, count in counted):
            continue
        kernel.spares_registers = False

        hoisted: ir.Block = []
        replacements: dict[ir.Statement, ir.Load] = {}
        for (buffer, index), _ in uses.most_common():
            room -= max(buffer.dtype.itemsize // 4, 1)
            if room < 0:
                break
            # Before the loop it runs in all lanes, and not only in those that have an element.
            load = ir.Load(buffer, index)
            if isinstance(index, ir.Affine):
                load.guard = ir.Compute("in_range", ir.BOOL, (index, buffer.size))
                hoisted.append(load.guard)
            hoisted.append(load)
            replacements.update(dict.fromkeys(copies[buffer, index], load))
        ir.replace_loads(loop.body, replacements)
        for inner in ir.blocks(loop.body):
            inner[:] = [statement for statement in inner if statement not in replacements]
        _insert_before(block, loop, hoisted)


def pipeline(kernel: ir.Kernel) -> None:
    """Loads a scan's rows from global memory some steps early, and into L2 earlier still."""
    of_lane = analysis.lane_variables(kernel)
    for block, loop in list(_long_loops(kernel.body, nested=True)):
        written = analysis.written_in(loop.body)
        rows = [
            (load, guard)
            for load, guard in _loads_of_every_step(loop.body, of_lane, ir.TRUE)
            if load.buffer.space in (Space.INPUT, Space.OUTPUT, Space.SCRATCH)
            and load.buffer not in written
            and set(ir.used_by(load)) - of_lane == {loop.counter}
        ]
        if rows:
            _insert_before(block, loop, _load_early(loop, rows))


def _load_early(loop: ir.Loop, rows: Sequence[tuple[ir.Load, ir.Scalar]]) -> ir.Block:
    """Rewrites the loop, and returns the loads for its first steps."""
    last, inner = (loop.count or 1) - 1, list(ir.walk(loop.body))
    depth = 1
    if not any(isinstance(statement, ir.Loop) for statement in inner):
        most = min(_STATEMENTS_PER_LOAD // len(inner), _MAX_PIPELINED // len(rows))
        depth = 4 if most >= 4 else 2 if most >= 2 else 1
    # Unrolled that far, each queue turns with no moves, which would wait for their loads.
    loop.unroll = depth if depth > 1 else None
    following, distant = (
        ir.Compute("clamp_index_of", ir.INT, (ir.affine({loop.counter: 1}, n), last), (0, last))
        for n in (depth, _STEPS_AHEAD)
    )
    before_loop: ir.Block = []
    # The new values are assigned last, since an assignment waits for its load.
    start: ir.Block = [following, distant]
    end: ir.Block = []
    sectors: set[object] = set()
    for position, (load, guard) in enumerate(rows):
        buffer, stride = load.buffer, dict(ir.terms_of(load.index))[loop.counter]
        base = load.index - ir.affine({loop.counter: stride})
        is_contiguous = buffer.space == Space.INPUT and isinstance(base, int)
        sector = buffer, stride, ir.split(base, _SECTOR_ELEMENTS)[0] if is_contiguous else base
        if sector not in sectors and len(sectors) < _MAX_PREFETCHED:
            sectors.add(sector)
            start.append(ir.Prefetch(buffer, base + ir.affine({distant: stride}), guard))
        if position < _MAX_PIPELINED:
            queue = [Buffer((), buffer.dtype, Space.REGISTERS) for _ in range(depth)]
            for step, variable in enumerate(queue):
                first = ir.Load(buffer, base + step * stride, guard)
                before_loop += [first, ir.Store(variable, 0, first)]
            early = ir.Load(buffer, base + ir.affine({following: stride}), guard)
            start.append(early)
            for variable, later in itertools.pairwise(queue):
                end += [moved := ir.Load(later, 0), ir.Store(variable, 0, moved)]
            end.append(ir.Store(queue[-1], 0, early))
            load.buffer, load.index = queue[0], 0
    loop.body[:] = [ir.Parallel(start), *loop.body, *end]
    return before_loop


def _long_loops(block: ir.Block, nested: bool) -> Iterator[tuple[ir.Block, ir.Loop]]:
    """The scans and while loops, each with the block that holds it."""
    for statement in block:
        is_long = isinstance(statement, ir.Loop) and (statement.count or _MIN_STEPS) >= _MIN_STEPS
        if is_long and isinstance(statement, ir.Loop):
            yield block, statement
        if isinstance(statement, ir.Loop | ir.If) and (nested or not is_long):
            yield from _long_loops(statement.body, nested)


def _loads_of_every_step(
    block: ir.Block, of_lane: set[ir.Statement], guard: ir.Scalar
) -> Iterator[tuple[ir.Load, ir.Scalar]]:
    """The loads that run once in each step, with the condition for the lanes that run them."""
    for statement in block:
        match statement:
            case ir.Load():
                yield statement, guard
            case ir.Parallel():
                yield from _loads_of_every_step(statement.body, of_lane, guard)
            case ir.If() if statement.condition in of_lane and guard == ir.TRUE:
                yield from _loads_of_every_step(statement.body, of_lane, statement.condition)


def _insert_before(block: ir.Block, loop: ir.Loop, statements: ir.Block) -> None:
    if statements:
        block.insert(block.index(loop), ir.Parallel(statements))
