"""How an item is spread over threads."""

import dataclasses
import math

import jax

WARP = 32
WIDE_LOAD = 4  # Consecutive words that one instruction reads.


@dataclasses.dataclass(frozen=True)
class Layout:
    """
    Attributes:
      lanes: the threads of one item: a power of two up to 32, or a multiple of 32.
      max_replicated: the most elements of an array that every lane holds whole, in registers.
      max_unrolled: about how many instructions a loop may have when it is unrolled.
      is_for_cpu: whether each block is one thread, which takes consecutive items.
      max_row: the most elements of an array's last axes that one lane may take together.
      max_while_steps: after which a `while_loop` is cut short, for timing only.
      min_registers: how few a thread of a long kernel may get, so that more items run at once.
    """

    lanes: int
    max_replicated: int
    max_unrolled: int = 640  # Enough for a lane to hold a weight matrix's column of 128.
    is_for_cpu: bool = False
    max_row: int = 1
    max_while_steps: int | None = None
    min_registers: int = 64

    @staticmethod
    def of(lanes: int, is_for_cpu: bool = False) -> "Layout":
        # A thread has room for a few 6 x 6 matrices. Lanes that replicate also repeat the work.
        return Layout(lanes, 36 if lanes == 1 else 8, is_for_cpu=is_for_cpu)

    @staticmethod
    def by_rows(lanes: int) -> "Layout":
        """Suits vectors and matrices for each of several bodies, which then stay in registers."""
        return Layout(lanes, 4, max_row=16)

    def row_rank(self, shape: tuple[int, ...]) -> int:
        """How many of the last axes a lane takes whole. That may leave up to half of them idle."""
        size = math.prod(shape)
        for rank in reversed(range(1, len(shape)) if size and self.max_row > 1 else ()):
            row = math.prod(shape[-rank:])
            turns = math.ceil(size / row / self.lanes) * row
            if row <= self.max_row and turns <= 2 * math.ceil(size / self.lanes):
                return rank
        return 0

    def with_less_code(self) -> "Layout":
        return dataclasses.replace(
            self,
            max_replicated=max(self.max_replicated // 2, min(self.max_replicated, 4)),
            max_unrolled=self.max_unrolled // 4,
        )

    def __str__(self) -> str:
        if self.lanes > WARP:
            return f"a block of {self.lanes} threads"
        return {1: "a thread", WARP: "a warp"}.get(self.lanes, f"{self.lanes} lanes of a warp")

    @property
    def cohort_size(self) -> int:
        """The items that run side by side in one warp."""
        return 1 if self.is_for_cpu else max(WARP // self.lanes, 1)

    def lanes_per_output(self, outputs: int, terms: int) -> int:
        """How many lanes share the terms of one element of a reduction."""
        if outputs <= self.max_replicated:
            most = min(self.lanes, terms) if terms > self.max_replicated else 1
        else:
            most = min(self.lanes // outputs, terms // 2)
        return min(1 << max(most.bit_length() - 1, 0), WARP)

    def splits_over_warps(self, outputs: int, terms: int) -> bool:
        """Whether a reduction is long enough to pay for a barrier between two stages."""
        return self.lanes > WARP and outputs <= self.max_replicated and terms >= 2 * self.lanes


# For tests and tuning: a layout to use in place of the one that would be chosen.
forced = jax.make_user_context(None)
