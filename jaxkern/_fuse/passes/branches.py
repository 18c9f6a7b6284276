"""Joins neighbouring branches on one condition, so that the compiler can interleave them."""

from collections.abc import Iterator

from jaxkern._fuse import ir


def merge(kernel: ir.Kernel) -> None:
    """It dissolves every `Parallel`, so barriers must be in place."""
    for block in ir.blocks(kernel.body):
        merged: ir.Block = []
        for statement in _flattened(block):
            match merged[-1:], statement:
                case [ir.If() as last], ir.If() if last.condition == statement.condition:
                    last.body += statement.body
                case _:
                    merged.append(statement)
        block[:] = merged


def _flattened(block: ir.Block) -> Iterator[ir.Statement]:
    for statement in block:
        if isinstance(statement, ir.Parallel):
            yield from _flattened(statement.body)
        else:
            yield statement
