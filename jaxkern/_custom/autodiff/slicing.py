"""What a sweep through the kernel must run, to compute some of its values."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from jaxkern._custom.autodiff import ir
from jaxkern._custom.autodiff.activity import Activity
from jaxkern._custom.autodiff.ir import Item, Kind, Loop, Statement, Value
from jaxkern._custom.autodiff.objects import MemoryObject

Slice = set[Value | Item]


def needs_of(part: Value | Item) -> list[Value | Item]:
    """What it directly depends on, apart from what is in memory and the loop around it."""
    if isinstance(part, Statement):
        return [*part.operands, part.guard]
    if isinstance(part, Loop):
        return [part.guard, part.repeats]
    source = part.source
    if isinstance(source, Loop):
        inner = [source.results[part]] if part in source.results else []
        return [source, *source.carries.get(part, inner)]
    return [source] if source else []


def derivative_needs(statement: Statement, activity: Activity) -> list[Value]:
    """The values that its derivative is computed from."""
    if statement.access:
        return [statement.guard, statement.operands[0]]
    if statement.kind == Kind.SHUFFLE:
        return [statement.guard, *statement.operands[1:]]
    texts = " ".join(
        f"{t.factor} {t.condition}" for t in activity.terms(statement) if not t.is_opaque
    )
    used = re.findall(r"\{(\w)\}", texts)
    values = [statement.result if name == "r" else statement.operands[int(name)] for name in used]
    return [statement.guard, *filter(None, values)]


def writers_of(body: Sequence[Item]) -> dict[MemoryObject, list[Statement]]:
    writers = collections.defaultdict(list)
    for statement in ir.statements(body):
        if statement.kind in ir.WRITES:
            writers[statement.target].append(statement)
    return writers


def is_barrier(statement: Statement) -> bool:
    return statement.kind == Kind.BARRIER or (statement.kind == Kind.WARP and not statement.result)


def forward_slice(body: Sequence[Item], wanted: Iterable[Value | Item]) -> Slice:
    """With every barrier, and all that writes what it loads."""
    writers, kept = writers_of(body), Slice()
    pending = [*wanted, *filter(is_barrier, ir.statements(body))]
    while pending:
        if (part := pending.pop()) in kept:
            continue
        kept.add(part)
        pending += [*needs_of(part), *ir.enclosing(part.loop)[:1]]
        if isinstance(part, Statement) and part.kind == Kind.LOAD:
            pending += writers[part.target]
    for statement in ir.statements(body):
        if statement not in kept:
            continue
        if statement.kind == Kind.UNKNOWN or (
            statement.kind == Kind.ATOMIC and not statement.template
        ):
            raise statement.refusal("cannot be repeated for the derivative, which depends on it")
        if statement.kind in ir.WRITES and statement.target.space == "table":
            raise statement.refusal("writes a __device__ variable; use scratch= and symbols=")
    return kept


def varying_in(body: Sequence[Item], group: Literal["warp", "block"]) -> set[Value]:
    """The values that may differ between its threads. For a warp it is a guess."""
    varying: set[Value] = set()
    index = re.compile(r"threadIdx\.x|lane" if group == "warp" else "thread|lane")

    def varies(x: Value) -> bool:
        return x in varying or bool(index.search(x.text or ""))

    def is_own(statement: Statement) -> bool:
        if statement.kind in (Kind.WARP, Kind.SHUFFLE):
            return group == "block"
        return statement.kind == Kind.LOAD and statement.target.space == "local"

    known = -1
    while known < len(varying):
        known = len(varying)
        for item in ir.walk(body):
            if isinstance(item, Loop):
                varying |= {x for x, given in item.carries.items() if any(map(varies, given))}
                varying |= {
                    x for x, inner in item.results.items() if varies(inner) or varies(item.repeats)
                }
            elif (
                item.result
                and item.kind != Kind.BARRIER
                and (is_own(item) or any(map(varies, item.operands)))
            ):
                varying.add(item.result)
    return varying
