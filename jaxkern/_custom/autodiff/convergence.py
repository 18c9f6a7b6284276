"""Rewrites a kernel so that all of a block's threads reach every barrier together.

A thread that returns early in the kernel lives on in its gradient, to run backward. On a GPU it
cannot wait at one barrier while others of its warp wait at another. So a loop with a barrier goes
on until all threads are done with it, and those that are done skip its other statements.
"""

import functools
from collections.abc import Sequence

from jaxkern._custom.autodiff import ir, slicing
from jaxkern._custom.autodiff.builder import Builder
from jaxkern._custom.autodiff.ir import TRUE, Item, Kind, Loop, Statement, Value


def with_uniform_barriers(body: Sequence[Item]) -> list[Item]:
    """It reuses the items of `body`, and changes them."""
    rewriter = _Rewriter(slicing.varying_in(body, "block"))
    rewriter.append_all(body, TRUE)
    return rewriter.builder.body


class _Rewriter:
    def __init__(self, varying: set[Value]) -> None:
        self.builder, self._varying = Builder(), varying
        self._both = functools.cache(self.builder.both)  # Equal guards share an `if`.

    def append_all(self, items: Sequence[Item], is_running: Value) -> None:
        for item in items:
            diverges = is_running is not TRUE or item.guard in self._varying
            if is_running is not TRUE:
                item.guard = self._both(item.guard, is_running)
            if isinstance(item, Loop):
                if any(s.kind == Kind.BARRIER for s in ir.statements(item.body)):
                    self._rewrite_loop(item, diverges)
            elif item.kind == Kind.BARRIER and diverges:
                self._append_barrier(item)
                continue
            self.builder.append(item)

    def _append_barrier(self, barrier: Statement) -> None:
        self.builder.add(Kind.BARRIER, [barrier.guard])
        if barrier.result:
            barrier.operands = [self._both(barrier.guard, *barrier.operands)]
            barrier.guard = TRUE
            self.builder.append(barrier)

    def _rewrite_loop(self, loop: Loop, has_varying_guard: bool) -> None:
        builder, items = self.builder, loop.body
        builder.loop, loop.body = loop, []
        ends_unevenly = loop.repeats in self._varying
        is_running = first = loop.guard if has_varying_guard else TRUE
        if ends_unevenly:
            is_running = Value(1, loop=loop, source=loop)
        self.append_all(items, is_running)

        if is_running is not TRUE:
            repeats = builder.both(is_running, loop.repeats)
            if ends_unevenly:
                loop.carries[is_running] = first, repeats
                self._hold_results(loop, is_running)
            count = builder.add(Kind.BARRIER, [repeats], bits=32)
            loop.repeats = builder.integer("{0} > 0", ["u32", "pred"], count)
            loop.guard = TRUE if has_varying_guard else loop.guard
        builder.loop = loop.loop

    def _hold_results(self, loop: Loop, is_running: Value) -> None:
        """Carries each from a thread's own last iteration to the loop's."""
        for outer, inner in loop.results.items():
            if outer is not loop.last:
                held = Value(inner.bits, loop=loop, source=loop)
                loop.results[outer] = self.builder.select(is_running, inner, held)
                loop.carries[held] = ir.constant(inner.bits, 0), loop.results[outer]
