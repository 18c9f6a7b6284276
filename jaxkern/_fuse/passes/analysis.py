"""What several passes need to know about a kernel."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from jaxkern._fuse import ir

_WHILE_STEPS = 32  # A guess, for a loop whose length depends on the data.


def accesses_by_buffer(block: ir.Block) -> dict[ir.Buffer, list[ir.Access]]:
    found = collections.defaultdict(list)
    for access in ir.accesses(block):
        found[access.buffer].append(access)
    return found


def with_counts(block: ir.Block, count: int = 1) -> Iterator[tuple[ir.Statement, int]]:
    """Each statement, and about how often a lane runs it."""
    for statement in block:
        yield statement, count
        if isinstance(statement, ir.Loop):
            yield from with_counts(statement.body, count * (statement.count or _WHILE_STEPS))
        elif isinstance(statement, ir.Nested):
            yield from with_counts(statement.body, count)


def written_in(block: ir.Block) -> set[ir.Buffer]:
    return {access.buffer for access in ir.accesses(block) if isinstance(access, ir.Store)}


def lane_variables(kernel: ir.Kernel) -> set[ir.Statement]:
    """The lane's number, and all that the prologue derives from it."""
    return {*kernel.prologue, *(lane for lane, _ in ir.terms_of(kernel.lane))}


class Ownership(NamedTuple):
    """Lanes take turns with `run` consecutive elements, and this is a lane's `slot`-th."""

    run: int
    slot: ir.Index


def ownership(index: ir.Index, lanes: int) -> Ownership | None:
    """No two lanes reach the same element through indices that have the same `run`."""
    if lanes == 1:
        return Ownership(1, index)
    for variable, run in ir.terms_of(index):
        if run > 0 and _is_lane(variable):
            turn, within = ir.split(index - ir.affine({variable: run}), run * lanes)
            return Ownership(run, turn * run + within) if ir.bounds_of(within)[1] < run else None
    return None


def _is_lane(variable: ir.Compute) -> bool:
    if variable.op != "narrow":
        return variable.op == "lane"
    (source,) = variable.operands
    assert isinstance(source, ir.Affine)
    return source.offset == 0 and [(_is_lane(x), n) for x, n in source.terms] == [(True, 1)]
