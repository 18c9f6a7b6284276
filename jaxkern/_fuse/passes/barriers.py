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
    is_own: bool  # Whether each lane touches only the elements at `lane + lanes * slot`.


def insert(kernel: ir.Kernel) -> None:
    if kernel.lanes == 1:
        return

    def uses_of(statement: ir.Statement) -> set[_Use]:
        return {
            _Use(
                access.buffer,
                isinstance(access, ir.Store),
                analysis.slot_in_lane(access.index, kernel.lanes) is not None,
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


def _conflict(earlier: set[_Use], later: set[_Use]) -> bool:
    for use in later:
        is_written_once = use.buffer.is_series or use.buffer.space == Space.OUTPUT
        kinds = [True] if not use.is_write else [False] if is_written_once else [False, True]
        owners = [False] if use.is_own else [False, True]
        if any(_Use(use.buffer, *other) in earlier for other in itertools.product(kinds, owners)):
            return True
    return False
