"""Puts a barrier between any two accesses by which one lane could race with another."""

import itertools
from typing import NamedTuple

from jaxkern._fuse import ir
from jaxkern._fuse.ir import Space
from jaxkern._fuse.passes import analysis

_SEEN_BY_ALL_LANES = (Space.SHARED, Space.SCRATCH, Space.OUTPUT)


class _Use(NamedTuple):
    buffer: ir.Buffer
    is_write: bool
    run: int  # The run of `analysis.ownership`, or 0 if a lane may touch any element.


def insert(kernel: ir.Kernel) -> None:
    if kernel.lanes == 1:
        return

    def uses_of(statement: ir.Statement) -> set[_Use]:
        return {
            _Use(
                access.buffer,
                isinstance(access, ir.Store),
                own.run if (own := analysis.ownership(access.index, kernel.lanes)) else 0,
            )
            for access in ir.accesses([statement])
            if access.buffer.space in _SEEN_BY_ALL_LANES and not isinstance(access, ir.Prefetch)
        }

    def protect(block: ir.Block, pending: set[_Use]) -> set[_Use]:
        """`pending` is what has happened since the last barrier. Returns that for the end."""
        protected: ir.Block = []
        for statement in block:
            uses = uses_of(statement)
            if not isinstance(statement, ir.If) and _conflict(pending, uses):
                protected.append(ir.Barrier())
                pending = set()
            protected.append(statement)
            match statement:
                case ir.Barrier():
                    pending = set()
                case ir.If():
                    pending = pending | protect(statement.body, pending)
                case ir.Loop():
                    protect(statement.body, protect(statement.body, set()))
                    pending = pending | uses
                case _:
                    pending = pending | uses
        block[:] = protected
        return pending

    # The next item that these lanes run has the same temporaries.
    if any(use.buffer.space != Space.OUTPUT for use in protect(kernel.body, set())):
        kernel.body.append(ir.Barrier())


def _overlap(a: ir.Buffer, b: ir.Buffer) -> bool:
    is_shared = a.space == b.space == Space.SHARED
    return is_shared and a.offset < b.offset + b.bytes and b.offset < a.offset + a.bytes


def _conflict(earlier: set[_Use], later: set[_Use]) -> bool:
    return any(itertools.starmap(_may_race, itertools.product(earlier, later)))


def _may_race(first: _Use, second: _Use) -> bool:
    if first.buffer is not second.buffer:
        return second.is_write and _overlap(first.buffer, second.buffer)
    is_written_once = first.buffer.is_series or first.buffer.space == Space.OUTPUT
    if first.is_write and second.is_write and is_written_once:
        return False
    return (first.is_write or second.is_write) and not first.run == second.run > 0
