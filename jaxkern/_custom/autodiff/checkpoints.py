"""Keeps the stack of a long loop small, by running its iterations again from checkpoints.

The forward sweep then saves only the loop's state at its start. The reverse sweep takes segments
from the last to the first. It runs each again, this time saving values, and then reverses it.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxkern._custom.autodiff import sweep
from jaxkern._custom.autodiff.ir import Item, Loop, Value
from jaxkern._custom.autodiff.objects import MemoryObject

# A thread's budget for one loop. Fewer checkpoints cost more passes.
_SEGMENT_WORDS, _CHECKPOINT_WORDS = 512, 2048
_MAX_SEGMENT, _MIN_CHECKPOINTS, _MAX_CHECKPOINTS = 256, 8, 32


def words_of(values: Iterable[Value]) -> int:
    return sum(math.ceil(x.bits / 32) for x in values)


@dataclasses.dataclass(frozen=True)
class State:
    """What one iteration of a loop passes to the next.

    Attributes:
      arrays: the shared and local memory that it writes. A block's threads share out the former.
      meets: whether the block's threads go through the loop together.
    """

    carries: Sequence[Value]
    arrays: Sequence[MemoryObject]
    meets: bool

    def words(self, threads: int) -> int:
        """For one thread, with the iteration's number."""
        parts = (x.size / 4 / (threads if x.space == "shared" else 1) for x in self.arrays)
        return 1 + words_of(self.carries) + sum(map(math.ceil, parts))

    def push(self, iteration: str) -> Iterator[str]:
        yield from self._copies("push", self.arrays)
        yield f"stack.push({', '.join([iteration, *map(sweep.name, self.carries)])});"

    def pop(self, iteration: str) -> Iterator[str]:
        yield f"stack.pop({', '.join([iteration, *map(sweep.name, self.carries)])});"
        yield from self._copies("pop", self.arrays[::-1])

    def _copies(self, verb: str, arrays: Sequence[MemoryObject]) -> Iterator[str]:
        barriers = ["__syncthreads();"] * any(x.space == "shared" for x in arrays)
        yield from barriers
        for x in arrays:
            part = "thread(), threads()" if x.space == "shared" else "0, 1"
            yield f"stack.{verb}_array({x.name}, {math.ceil(x.size / 4)}, {part});"
        yield from barriers


@dataclasses.dataclass(frozen=True)
class StackSizes:
    """In words for each thread. None stands for what depends on how often a loop runs."""

    saved: Mapping[Loop, Sequence[Value]]
    states: Mapping[Loop, State]
    threads: int

    def segment(self, loop: Loop) -> int:
        """How many iterations are saved at a time."""
        return min(
            max(_SEGMENT_WORDS // (self.of_iteration(loop) or _SEGMENT_WORDS), 1), _MAX_SEGMENT
        )

    def checkpoints(self, loop: Loop) -> int:
        count = _CHECKPOINT_WORDS // self.states[loop].words(self.threads)
        return min(max(count, _MIN_CHECKPOINTS), _MAX_CHECKPOINTS)

    def of_checkpoints(self, loop: Loop) -> int:
        return self.checkpoints(loop) * self.states[loop].words(self.threads)

    def of_iteration(self, loop: Loop) -> int | None:
        inner = self._left_by(loop.body)
        return None if inner is None else inner + words_of(self.saved.get(loop, ()))

    def of_kernel(self, body: Sequence[Item]) -> int | None:
        total = self._left_by(body)
        for loop in self.states:
            if total is None or (each := self.of_iteration(loop)) is None:
                return None
            total += self.of_checkpoints(loop) + self.segment(loop) * each
        return total

    def _left_by(self, body: Sequence[Item]) -> int | None:
        """What its loops leave on the stack."""
        total = 0
        for loop in (item for item in body if isinstance(item, Loop)):
            if loop in self.states:
                total += self.states[loop].words(self.threads)
            elif self.of_iteration(loop) != 0:
                return None
        return total
