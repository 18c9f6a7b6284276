"""How a gradient adds into an array's derivatives without losing digits.

An element gets a term each time that the kernel reads it. A float32 total drifts after some
thousands of terms, and stalls after 2^24. So a small array has several copies of its derivatives,
which the blocks share out and JAX sums. A load that may still give one total many terms uses
atomics that make up for their own rounding. Those wait for the old total, so an array that the
kernel only reads gets them for a sample of its terms. The header autodiff/sums.h has each kind.

If every block of a large grid reads a small array, fewer blocks run. Each takes the place of many,
and sums that array's derivatives in shared memory.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Self

from jaxkern._custom.autodiff import ir
from jaxkern._custom.autodiff.builder import SELECT
from jaxkern._custom.autodiff.ir import Item, Kind, Loop, Statement, Value
from jaxkern._custom.autodiff.objects import MemoryObject
from jaxkern._custom.instance import Geometry

DECLARATIONS = ("PlainSum add_plainly;", "CorrectedSum add_corrected;", "SampledSum add_sampled;")
_MAX_PLAIN_TERMS = 1024
_LAUNCH_PER_COPY = 64  # All copies together are this much smaller than the launch.
_RESIDENT_THREADS, _MIN_THREADS = 2**18, 64  # About what a large card holds.
_MAX_ON_CHIP = 4096  # Elements. More would leave room for fewer blocks.
_MIN_BLOCKS_EACH = 4  # That one block stands for.
_MAPS_MANY_TO_ONE = re.compile(r"[/%&?]|shift_right|high_product|extract")

# The indices and the loops that a value is a polynomial in, or None if it is no polynomial.
_Variables = frozenset[str | Loop] | None


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """
    Attributes:
      copies: of the derivatives of each array that has several.
      plain: the loads that give any one total few terms.
      read_only: the arrays whose derivatives may be added to late.
      on_chip: the arrays whose derivatives are summed in shared memory.
      blocks: how many run, if there are such arrays.
      marked: the outputs that are only stored to. A bit says that a store has taken a cotangent.
    """

    copies: Mapping[MemoryObject, int]
    plain: Collection[Statement]
    read_only: Collection[MemoryObject]
    on_chip: Sequence[MemoryObject]
    blocks: int
    marked: Collection[MemoryObject]

    def sum_for(self, loads: Sequence[Statement]) -> str:
        """The name of what adds these loads' terms, which all go to one array."""
        if all(load in self.plain for load in loads):
            return "add_plainly"
        return "add_sampled" if loads[0].target in self.read_only else "add_corrected"

    @classmethod
    def plan(
        cls,
        body: Sequence[Item],
        geometry: Geometry,
        sizes: Mapping[MemoryObject, int],
        inputs: Collection[MemoryObject],
        outputs: Collection[MemoryObject],
        refilled: Mapping[MemoryObject, Loop],
    ) -> Self:
        """`sizes` has the elements of each operand, and `refilled` each tile's loop."""
        accesses = [s for s in ir.statements(body) if s.access]
        written = {*outputs, *(s.target for s in accesses if s.kind != Kind.LOAD)}
        blocks = math.prod(geometry.grid)
        launch = max(blocks * math.prod(geometry.block), *sizes.values())
        copies = {
            x: count
            for x, size in sizes.items()
            if x not in written
            and (count := min(launch // _LAUNCH_PER_COPY // max(size, 1), blocks)) > 1
        }
        variables = _Polynomials(body)

        def has_few_terms(load: Statement) -> bool:
            own = variables.of(load.operands[0])
            # A tile's totals start again whenever it is filled.
            loops = {*ir.enclosing(load.loop)} - {*ir.enclosing(refilled.get(load.target))}
            if own is None or not own >= loops:
                return False
            if load.target not in sizes:  # A block has at most 1,024 threads.
                return load.target.space == "shared"
            threads, blocks = (
                math.prod(
                    n for axis, n in zip("xyz", shape, strict=True) if f"{name}.{axis}" not in own
                )
                for name, shape in [("threadIdx", geometry.block), ("blockIdx", geometry.grid)]
            )
            return threads * math.ceil(blocks / copies.get(load.target, 1)) <= _MAX_PLAIN_TERMS

        plain = {s for s in accesses if s.kind == Kind.LOAD and has_few_terms(s)}

        def is_read_by_all(x: MemoryObject) -> bool:
            own = [variables.of(s.operands[0]) for s in accesses if s.target is x]
            return all(
                v is not None and not any(isinstance(i, str) and "blockIdx" in i for i in v)
                for v in own
            )

        running = _RESIDENT_THREADS // max(math.prod(geometry.block), _MIN_THREADS)
        small = sorted(
            (x for x in copies if x in inputs and is_read_by_all(x)), key=sizes.__getitem__
        )
        totals = itertools.accumulate(sizes[x] for x in small)
        fitting = [x for x, total in zip(small, totals, strict=True) if total <= _MAX_ON_CHIP]
        on_chip = fitting if blocks >= _MIN_BLOCKS_EACH * running else []
        read = {s.target for s in accesses if s.kind != Kind.STORE}
        marked = [x for x in outputs if x not in inputs and x not in read]
        return cls(copies, plain, sizes.keys() - written, on_chip, running, marked)


class _Polynomials:
    def __init__(self, body: Sequence[Item]) -> None:
        self._found: dict[Value, _Variables] = {}
        for statement in ir.statements(body):
            if statement.kind == Kind.PURE and statement.result:
                self._found[statement.result] = self._of_statement(statement)

    def of(self, x: Value) -> _Variables:
        loop = x.source
        if not isinstance(loop, Loop):
            return (
                self._found.get(x) if loop else frozenset(re.findall(r"\w+Idx\.\w", x.text or ""))
            )
        if x is loop.counter:
            return frozenset([loop])
        inner = self.of(loop.results[x]) if x in loop.results else None
        return inner and inner - {loop}

    def _of_statement(self, statement: Statement) -> _Variables:
        is_select = statement.template == SELECT
        parts = [self.of(x) for x in statement.operands[is_select:]]
        known = [part for part in parts if part is not None]
        if len(known) < len(parts):
            return None
        if is_select:
            return frozenset.intersection(*known)
        joined = frozenset[str | Loop]().union(*known)
        return None if joined and _MAPS_MANY_TO_ONE.search(statement.template) else joined
