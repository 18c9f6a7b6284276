"""Removes the scalars and the buffers that no output depends on."""

import collections

from jaxkern._fuse import ir


def eliminate(kernel: ir.Kernel) -> None:
    stores = collections.defaultdict(list)
    pending: list[ir.Statement] = []
    for statement in ir.walk(kernel.body):
        if isinstance(statement, ir.Store):
            stores[statement.buffer].append(statement)
        elif isinstance(statement, ir.If | ir.Break):
            pending.append(statement)
    for output in kernel.outputs:
        pending += stores.pop(output, ())

    live = set()
    while pending:
        statement = pending.pop()
        if statement not in live:
            live.add(statement)
            pending += ir.used_by(statement)
            if isinstance(statement, ir.Load):
                pending += stores.pop(statement.buffer, ())
    _sweep(kernel.prologue, live)
    _sweep(kernel.body, live)


def _sweep(block: ir.Block, live: set[ir.Statement]) -> None:
    for statement in block:
        if isinstance(statement, ir.Nested):
            _sweep(statement.body, live)
    block[:] = [s for s in block if (s.body if isinstance(s, ir.Nested) else s in live)]
