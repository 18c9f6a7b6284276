"""A graph as a CUDA kernel: its entry, the arrays that it is given, and its launch.

The launch has *slots*, each with the lanes for one item. The slots of a warp form a *cohort*. A
kernel that has scratch, sums or staged weights is persistent: its slots are few, and each cohort
runs consecutive items in rounds. So these take memory for each slot or cohort, not for each item.

    inputs, outputs    [items, elements]
    sums               [cohorts, elements], and XLA adds the rows
    scratch            [slots, elements]
    shared memory      the staged weights, then each slot's temporaries or small outputs

Where an item is one thread of a GPU, a warp's accesses must still coalesce. So a cohort's scratch
is interleaved, large outputs are transposed, and small outputs pass through shared memory.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._fuse import cost, cpp, ir, lowering, outlining, passes
from jaxkern._fuse.graph import Region, Shape, walk
from jaxkern._fuse.ir import Buffer, Space
from jaxkern._fuse.layout import WARP, Layout
from jaxkern._fuse.passes import dead_code, memory
from jaxkern._fuse.render import Renderer
from jaxkern._jit import launch, nvrtc
from jaxkern._jit.compiler import Program
from jaxkern._jit.cpp.source import File, Source
from jaxkern._primitive import accum_dtype

# XLA divides floats this way too: to within two ulps, and with no branch.
_NO_SOURCE = Source(File("<fuse>", 1, ""), None, (), ("--prec-div=false",), is_generated=True)

# Unrolling stops at a budget of statements, so compile time is in proportion to the program.
_MIN_BUDGET, _STATEMENTS_PER_NODE = 12_000, 12
_MAX_SHARED_BYTES = 99 << 10  # What every supported card gives a block.
_BLOCK_THREADS = 128
_FILLS_A_CARD = 2**15  # Threads. Fewer are spread over the multiprocessors a warp at a time.
_PERSISTENT_THREADS = 2**17  # About as many as a large card holds.
_PERSISTENT_CPU_SLOTS = 256  # Enough to balance the cores.
_MAX_UNTRANSPOSED = 64  # Elements of an output. L2 merges the partial writes of so few.
_MAX_BUFFERED_BYTES = 256  # Of one thread's outputs. More would cost occupancy.
_BANK_ROW = 128  # Bytes.
_RESERVED_BYTES = 1 << 10  # The shared memory that the driver takes for each block.


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    layout: Layout
    code: ir.Kernel
    buffers: Sequence[Buffer]

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(
        name: str, function: Region, layout: Layout, shared: Shape = (), summed: Shape = ()
    ) -> "Kernel":
        """All items have the same inputs at `shared`, and the outputs at `summed` are summed."""
        budget = max(_MIN_BUDGET, _STATEMENTS_PER_NODE * sum(1 for _ in walk(function)))
        while True:
            code = lowering.lower(function, layout, summed)
            dead_code.eliminate(code)
            if layout.max_unrolled <= 16 or sum(1 for _ in ir.walk(code.body)) <= budget:
                break
            layout = layout.with_less_code()
        shared_inputs = [] if layout.is_for_cpu else [code.inputs[i] for i in shared]
        passes.optimize(code, shared_inputs, layout.cohort_size)
        used = (access.buffer for access in ir.accesses(code.body))
        return Kernel(name, layout, code, list(dict.fromkeys([*code.inputs, *code.outputs, *used])))

    def _in(self, *spaces: Space) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.space in spaces]

    @functools.cached_property
    def _names(self) -> dict[Buffer, str]:
        names = {x: f"in{i}" for i, x in enumerate(self.code.inputs)}
        names |= {x: f"out{i}" for i, x in enumerate(self.code.outputs)}
        for space in Space.TABLE, Space.SHARED, Space.SCRATCH:
            names |= {x: f"{space.name.lower()}{i}" for i, x in enumerate(self._in(space))}
        return names

    @property
    def _results(self) -> list[Buffer]:
        return self.code.outputs + self._in(Space.SCRATCH)

    @property
    def _is_persistent(self) -> bool:
        return self.layout.is_for_cpu or bool(self._in(Space.SCRATCH, Space.SUM, Space.STAGED))

    @functools.cached_property
    def _functions(self) -> dict[outlining.Function, str]:
        return outlining.names_for(self.code.body)

    def _blocks_at_once(self, slots: int) -> int:
        """How many share a multiprocessor. The compiler uses few enough registers for that many."""
        if not self.code.spares_registers:
            return 1
        threads = self._max_threads
        blocks = math.ceil(slots * self.layout.lanes / threads / cost.MULTIPROCESSORS)
        fitting = min(
            cost.SHARED_BYTES // (self._shared_bytes(threads) + _RESERVED_BYTES),
            cost.REGISTERS // (self.layout.min_registers * threads),
        )
        # Equal waves need fewest at once.
        return math.ceil(blocks / math.ceil(blocks / max(fitting, 1)))

    def _is_transposed(self, x: Buffer) -> bool:
        is_large = x.space == Space.OUTPUT and x.size > _MAX_UNTRANSPOSED
        return self.layout.cohort_size == WARP and is_large

    @functools.cached_property
    def _buffered(self) -> dict[Buffer, Buffer]:
        """The outputs that a warp collects in shared memory, each with one thread's row there."""
        rows: dict[Buffer, Buffer] = {}
        if self.layout.cohort_size == WARP and not self._in(Space.STAGED):
            read = {x.buffer for x in ir.accesses(self.code.body) if not isinstance(x, ir.Store)}
            for x in self._in(Space.OUTPUT):
                row = Buffer((x.size | 1,), x.dtype)  # An odd length has no bank conflicts.
                fits = sum(own.bytes for own in [*rows.values(), row]) <= _MAX_BUFFERED_BYTES
                if 1 < x.size <= _MAX_UNTRANSPOSED and fits and x not in read:
                    rows[x] = row
        return rows

    def _interleaving(self, items: int) -> int:
        """How many slots interleave their scratch. As a constant, it makes offsets immediates."""
        return min(1 << (items - 1).bit_length(), WARP) if self.layout.cohort_size == WARP else 1

    # The launch

    def __call__(
        self,
        platform: str,
        check: str,
        operands: Sequence[jax.Array],
        batches: Sequence[Shape],
        is_export: bool = False,
    ) -> list[jax.Array]:
        """Each output as `[items, elements]`, or as `[1, elements]` if it is summed."""
        items = math.prod(jnp.broadcast_shapes(*batches))
        cohorts, _ = self._cohorts_and_rounds(items)
        slots = _rounded_up(self._slots(items), self._interleaving(items))
        rows = {Space.OUTPUT: items, Space.SUM: cohorts, Space.SCRATCH: slots}

        def type_of(x: Buffer) -> jax.ShapeDtypeStruct:
            shape = (x.size, rows[x.space]) if self._is_transposed(x) else (rows[x.space], x.size)
            return jax.ShapeDtypeStruct(shape, _stored_dtype(x))

        def array_type(x: Buffer) -> jax.ShapeDtypeStruct:
            """Scratch is opaque to JAX, which may have its 64-bit types turned off."""
            own = type_of(x)
            if x.space == Space.SCRATCH and own.dtype.itemsize > 4:
                return jax.ShapeDtypeStruct((*own.shape, own.dtype.itemsize // 4), jnp.uint32)
            return own

        results = self.plan(batches, is_export)(
            "jaxkern_fuse_fwd",
            launch.compiler_for(platform),
            [
                (self._names[x], operand)
                for x, operand in zip(self.code.inputs, operands, strict=True)
            ],
            [(self._names[x], array_type(x)) for x in self._results],
            check=check,
        )
        return [
            y.sum(0, keepdims=True)
            if x.space == Space.SUM
            else y.T
            if self._is_transposed(x)
            else y
            for x, y in zip(self.code.outputs, results, strict=False)
        ]

    def plan(self, batches: Sequence[Shape], is_export: bool = False) -> launch.Launch:
        """For inputs with these batch shapes."""
        batch = jnp.broadcast_shapes(*batches)
        extents, strides = launch.collapse(batch, batches)
        items, lanes = math.prod(batch), self.layout.lanes
        slots, (_, rounds) = self._slots(items), self._cohorts_and_rounds(items)
        numbers = [items, slots, rounds, *extents, *(stride for own in strides for stride in own)]
        symbol = f"jaxkern_fuse_{self.name}"
        moves = [[stride != 0 for stride in own] for own in strides]
        entry = "\n".join(self._source(symbol, moves, len(numbers), items))
        arrays = len(self.code.inputs) + len(self._results)
        program = Program(
            _NO_SOURCE,
            symbol,
            "",
            entry,
            symbol,
            arrays,
            len(numbers),
            keeps_subnormals=False,
            is_portable=is_export or nvrtc.has_mixed_cards(),
        )

        threads = self._max_threads
        if lanes == 1 and slots < _FILLS_A_CARD and not self._in(Space.STAGED):
            threads = min(threads, WARP)
        grid = -(-slots * lanes // threads), 1, 1
        shared_bytes = self._shared_bytes(threads)
        return launch.Launch(program, grid, (threads, 1, 1), numbers, shared_bytes=shared_bytes)

    def _cohorts_and_rounds(self, items: int) -> tuple[int, int]:
        layout = self.layout
        needed = -(-items // layout.cohort_size)
        most = _PERSISTENT_THREADS // max(layout.lanes, WARP)
        most = _PERSISTENT_CPU_SLOTS if layout.is_for_cpu else most
        rounds = -(-needed // most) if self._is_persistent else 1
        return -(-needed // rounds), rounds

    def _slots(self, items: int) -> int:
        return min(self._cohorts_and_rounds(items)[0] * self.layout.cohort_size, items)

    @property
    def _max_threads(self) -> int:
        if self.layout.is_for_cpu or self.layout.lanes > WARP:
            return self.layout.lanes
        threads = _BLOCK_THREADS
        while threads > WARP and self._shared_bytes(threads) > _MAX_SHARED_BYTES:
            threads //= 2
        return threads

    def _shared_bytes(self, threads: int) -> int:
        slots = threads // self.layout.lanes * self._slot_bytes
        buffered = threads * sum(row.bytes for row in self._buffered.values())
        return _offsets(self._in(Space.STAGED))[-1] + slots + buffered

    @property
    def _slot_bytes(self) -> int:
        """Neighbouring slots of a warp start on different banks."""
        used, lanes = memory.shared_bytes(self.buffers), self.layout.lanes
        if not used or lanes >= WARP:
            return used
        return _rounded_up(used, _BANK_ROW) + max(4 * lanes, memory.ALIGNMENT)

    # The source

    def _source(
        self, symbol: str, moves: Sequence[Sequence[bool]], numbers: int, items: int
    ) -> Iterator[str]:
        """`moves` says, for each input and each batch axis, whether the input varies along it."""
        yield "#include <jaxkern/fuse/lanes.h>"
        yield "#include <jaxkern/fuse/special.h>"
        for table in self._in(Space.TABLE):
            yield cpp.table(self._names[table], table.contents, table.dtype)
        yield from outlining.definitions(self._functions)
        blocks = self._blocks_at_once(self._slots(items))
        yield f"JAXKERN_ENTRY({self._max_threads}, {blocks}) {symbol}("
        for x in self.code.inputs + self._results:
            yield f"    {self._pointer_type(x)} all_{self._names[x]},"
        yield f"    const jaxkern::Numbers<{numbers}> numbers) {{"
        yield from (f"  {line}" for line in self._statements(moves, self._interleaving(items)))
        yield "}"

    def _pointer_type(self, x: Buffer) -> str:
        """`__restrict__` would let the compiler move one lane's access across a barrier."""
        pointer = f"{'const ' * x.is_read_only}{cpp.stored_type(_stored_dtype(x))}*"
        return f"{pointer} __restrict__" if x.is_read_only or self.layout.lanes == 1 else pointer

    def _statements(self, moves: Sequence[Sequence[bool]], interleaving: int) -> Iterator[str]:
        lanes, width = self.layout.lanes, self.layout.cohort_size
        # The count fits 32 bits, so an offset takes one wide multiplication.
        strides = {x: "(long long)int(items)" for x in self._results if self._is_transposed(x)}
        strides |= {x: f"{interleaving}ll" for x in self._in(Space.SCRATCH) if interleaving > 1}
        renderer = Renderer(self.code, self._names, strides, self._functions)

        for position, name in enumerate(["items", "slots", "rounds"]):
            yield f"const long long {name} = numbers.at[{position}];"
        yield f"const long long slot = fuse::slot<{lanes}>();"
        yield f"int lane = threadIdx.x % {lanes};"
        if 1 < lanes < WARP:
            yield f"const unsigned own_lanes = fuse::own_lanes<{lanes}>();"
        yield from self._shared_memory()
        yield from renderer.prologue()
        yield "if (slot >= slots) return;"
        if self._is_persistent:
            yield "for (long long turn = 0; turn < rounds; ++turn) {"
            yield f"  const fuse::Cohort<{lanes}, {width}> cohort(slot, turn, rounds, items);"
            yield "  const long long item = cohort.item;"
            yield "  if (item >= items) return;"
        else:
            yield "{"
            yield "  const long long item = slot;"
        yield from (f"  {line}" for line in self._pointers(moves, interleaving))
        yield from (f"  {line}" for line in renderer.lines(self.code.body))
        for x, row in self._buffered.items():
            name = self._names[x]
            yield f"  fuse::write_rows<{x.size}, {row.size}>(all_{name}, {name}, item, items);"
        yield "}"

    def _shared_memory(self) -> Iterator[str]:
        staged, own = self._in(Space.STAGED), self._in(Space.SHARED)
        *offsets, staged_bytes = _offsets(staged)
        for x, offset in zip(staged, offsets, strict=True):
            name, row = self._names[x], x.shape[-1]
            sizes = f"{x.size}, {row}, {x.row_padding}"
            yield f"const auto* {name} = fuse::stage<{sizes}>(all_{name}, {offset});"
        if staged:
            yield "__syncthreads();"
        start = f"{staged_bytes} + threadIdx.x / {self.layout.lanes} * {self._slot_bytes}"
        for x in own:
            element = cpp.stored_type(x.dtype)
            yield f"auto* {self._names[x]} = fuse::shared<{element}>({start} + {x.offset});"
        offset = 0
        for x, own_row in self._buffered.items():
            start = f"blockDim.x * {offset} + threadIdx.x * {own_row.bytes}"
            yield f"auto* {self._names[x]} = fuse::shared<{cpp.stored_type(x.dtype)}>({start});"
            offset += own_row.bytes

    def _pointers(self, moves: Sequence[Sequence[bool]], interleaving: int) -> Iterator[str]:
        rank = len(moves[0])
        yield "long long rest = item;"
        for axis in reversed(range(1, rank)):
            yield f"const long long at{axis} = rest % numbers.at[{3 + axis}];"
            yield f"rest /= numbers.at[{3 + axis}];"
        yield "const long long at0 = rest;"
        rows = {}
        for i, (x, own) in enumerate(zip(self.code.inputs, moves, strict=True)):
            terms = [f"at{a} * numbers.at[{3 + rank * (i + 1) + a}]" for a in range(rank) if own[a]]
            if x.space == Space.INPUT:
                rows[x] = f"({' + '.join(terms) or 0})"
        row_of = {Space.OUTPUT: "item", Space.SUM: "cohort.index", Space.SCRATCH: "slot"}
        rows |= {x: row_of[x.space] for x in self._results if x not in self._buffered}
        for x, row in rows.items():
            start = f"{row} * {1 if self._is_transposed(x) else x.size}"
            if x.space == Space.SCRATCH and interleaving > 1:
                start = f"(slot - cohort.position) * {x.size} + cohort.position"
            yield f"auto* {self._names[x]} = all_{self._names[x]} + {start};"


def _stored_dtype(x: Buffer) -> np.dtype:
    return accum_dtype(x.dtype) if x.space == Space.SUM else x.dtype


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _offsets(buffers: Sequence[Buffer]) -> list[int]:
    """Where each starts if they are packed together, and then where the last ends."""
    return np.cumsum([0, *(_rounded_up(x.bytes, memory.ALIGNMENT) for x in buffers)]).tolist()
