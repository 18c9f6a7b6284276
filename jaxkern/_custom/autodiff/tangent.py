"""Forward mode: one sweep, in which each active value has a tangent beside it."""

from collections.abc import Iterator, Sequence

from jaxkern._custom.autodiff import ir, slicing, sweep
from jaxkern._custom.autodiff.activity import Activity
from jaxkern._custom.autodiff.ir import Item, Kind, Loop, Statement, Term, Value
from jaxkern._custom.autodiff.slicing import Slice
from jaxkern._custom.autodiff.sweep import Sweep, derivative, filled, shadow


def lines_of(body: Sequence[Item], activity: Activity) -> tuple[list[str], Slice]:
    """The code, and what it runs of the kernel itself."""
    active = [item for item in ir.walk(body) if activity.is_active(item)]
    wanted: list[Value | Item] = []
    for item in active:
        if isinstance(item, Loop):
            wanted.append(item)
        else:
            wanted += [*slicing.derivative_needs(item, activity), *ir.enclosing(item.loop)]
    checked = _shuffles_that_lanes_may_split_over(body)
    for shuffle in checked:
        wanted += [shuffle.guard, shuffle.operands[-1], *ir.enclosing(shuffle.loop)]
    kept = slicing.forward_slice(body, wanted)
    primal_variables = sweep.primal_variables(kept)

    def variables(x: Value) -> list[tuple[str, str]]:
        return primal_variables(x) + [("Real", derivative(x, slot)) for slot in activity.slots(x)]

    def run(statements: list[Statement]) -> Iterator[str]:
        for statement in statements:
            if statement in checked:
                yield from meeting_check(statement)
            if statement in kept:
                yield sweep.primal(statement)
            yield from _tangents(statement, activity)

    return list(Sweep(kept | checked | set(active), variables, run).lines(body)), kept


def accumulation(total: str, given: str, term: Term, statement: Statement) -> str:
    """Adds a term to `total`, in either mode."""
    if term.is_opaque:
        return opaque_check(given, statement)
    if term.factor:
        line = f"accumulate({total}, {given}, {filled(term.factor, statement)});"
    else:
        line = f"{total} += {given};"
    return f"if ({filled(term.condition, statement)}) {line}" if term.condition else line


def meeting_check(statement: Statement) -> Iterator[str]:
    """For a warp operation that not all threads are sure to reach."""
    if (mask := statement.operands[-1]).constant != 0:
        yield f"if (!meet_at(__LINE__, {sweep.name(mask)})) return fail_on_lanes(failed);"


def _shuffles_that_lanes_may_split_over(body: Sequence[Item]) -> set[Statement]:
    varying = slicing.varying_in(body, "warp")
    conditions = {
        s: frozenset(
            varying.intersection([s.guard, *(loop.guard for loop in ir.enclosing(s.loop))])
        )
        for s in ir.statements(body)
        if s.kind == Kind.SHUFFLE
    }
    return set(conditions) if len(set(filter(None, conditions.values()))) > 1 else set()


def opaque_check(given: str, statement: Statement) -> str:
    """For bits that come from memory which holds both floats and integers."""
    where = "".join(c if c.isascii() and c not in '"\\%' else "_" for c in statement.location)
    return f'if ({given} != 0) fail_on_bits(failed, "{where}");'


def _tangents(statement: Statement, activity: Activity) -> Iterator[str]:
    result, operands = statement.result, statement.operands
    for term in activity.terms(statement):
        assert result
        total, given = (
            derivative(result, term.slot),
            derivative(operands[term.operand], term.operand_slot),
        )
        if statement.kind == Kind.SHUFFLE:
            rest = ", ".join(map(sweep.name, operands[1:]))
            yield f"{total} = shuffle<{statement.template}>({given}, {rest});"
        else:
            yield accumulation(total, given, term, statement)
    for slot in activity.accessed_slots(statement):
        assert statement.access
        place, is_byte = shadow(statement, slot, activity), statement.access.width == 1
        if result:
            yield (
                opaque_check(place, statement)
                if is_byte
                else f"{derivative(result, slot)} = {place};"
            )
            continue
        is_active = slot in activity.slots(operands[1]) and not is_byte
        given = derivative(operands[1], slot) if is_active else "0"
        yield (
            f"{place} = {given};"
            if statement.kind == Kind.STORE
            else f"add_atomically({place}, {given});"
        )
