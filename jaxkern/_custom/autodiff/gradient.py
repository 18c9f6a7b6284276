"""Reverse mode: a forward sweep, and then the statements backward, as `recomputation` plans.

A load becomes an atomic add to the derivative of what it read. A store takes that derivative and
clears it. A shuffle is transposed, and barriers stay, in reverse order.
"""

import itertools
from collections.abc import Iterator, Sequence

from jaxkern._custom.autodiff import ir, slicing, sweep
from jaxkern._custom.autodiff.accumulation import DECLARATIONS, Accumulation
from jaxkern._custom.autodiff.activity import Activity
from jaxkern._custom.autodiff.ir import TRUE, Item, Kind, Loop, Statement, Value
from jaxkern._custom.autodiff.recomputation import Plan
from jaxkern._custom.autodiff.saving import Saver
from jaxkern._custom.autodiff.slicing import Slice
from jaxkern._custom.autodiff.sweep import Sweep, block, derivative, guarded, name, shadow
from jaxkern._custom.autodiff.tangent import accumulation, meeting_check, opaque_check

_WARP = 32
_MEETING_OF_ALL_LANES = "if (!meet_at(0, kAllLanes)) return fail_on_lanes(failed);"
_Addition = tuple[Statement, int]  # A load, and the slot whose derivative goes to memory.


def lines_of(
    body: Sequence[Item], activity: Activity, plan: Plan, saver: Saver, sums: Accumulation
) -> tuple[list[str], Slice]:
    """The code, and what it runs of the kernel itself. It expects any `stack` to be declared."""
    kept = plan.forward.union(*plan.recomputed.values())
    return list(_Writer(body, activity, plan, saver, sums).lines()), kept


def _after_threads_may_end(collectives: Sequence[Statement], varying: set[Value]) -> set[Statement]:
    """The warp operations whose masks may name lanes that have returned, and the barriers there.

    Those lanes live on in the gradient, so the operation would wait for them forever.
    """
    later: list[Statement] = []
    for s in collectives:
        is_reached_by_all = (
            s.kind == Kind.BARRIER and s.guard is TRUE and not (s.loop or s.operands)
        )
        later = [] if is_reached_by_all else [*later, s]

    def diverges(statement: Statement) -> bool:
        of_loops = (x for loop in ir.enclosing(statement.loop) for x in (loop.guard, loop.repeats))
        return not varying.isdisjoint([statement.guard, *of_loops])

    divergent = set(filter(diverges, later))
    barriers = {s for s in later if s.kind == Kind.BARRIER}
    return divergent | barriers if divergent else set()


def _repeat(statements: list[Statement]) -> Iterator[str]:
    """On the way back, where a barrier only waits."""
    return ("__syncthreads();" if s.kind == Kind.BARRIER else sweep.primal(s) for s in statements)


class _Writer:
    def __init__(
        self, body: Sequence[Item], activity: Activity, plan: Plan, saver: Saver, sums: Accumulation
    ) -> None:
        self._saver, self._sums = saver, sums
        self.plan, self._body, self._activity = plan, body, activity
        self._varies = slicing.varying_in(body, "warp")
        self._collectives = [
            s
            for s in ir.statements(body)
            if s.kind in (Kind.BARRIER, Kind.WARP, Kind.SHUFFLE)
            and (s in self.plan.forward or s in self.plan.backward)
        ]
        self._checked = _after_threads_may_end(self._collectives, slicing.varying_in(body, "block"))

    def lines(self) -> Iterator[str]:
        if any(s.kind == Kind.BARRIER and s.operands and not s.result for s in self._collectives):
            yield "bool has_ended = false;"
        yield from self._saver.first_sweep(self._body, self._checked, self._forward)
        yield ""
        if self._checked:
            yield _MEETING_OF_ALL_LANES
        yield from self._overflow_check(bool(self._collectives))
        yield from DECLARATIONS
        yield from self._derivative_variables(sweep.defined_in(self._body))
        yield from self._backward(self._body)

    def _overflow_check(self, is_for_all: bool) -> Iterator[str]:
        if self._saver.sizes.of_kernel(self._body) is None:
            overflowed = "stack.has_overflowed(failed)"
            yield f"if ({f'__syncthreads_or({overflowed})' if is_for_all else overflowed}) return;"

    def _forward(self, statements: list[Statement]) -> Iterator[str]:
        announced = set()
        for statement in statements:
            if statement in self._checked:
                if statement.kind == Kind.BARRIER:
                    yield _MEETING_OF_ALL_LANES
                elif (mask := name(statement.operands[-1])) not in announced:
                    announced.add(mask)
                    yield from meeting_check(statement)
            yield from self._saver.primal(statement)

    # Backward

    def _derivative_variables(self, values: Iterator[Value] | Sequence[Value]) -> Iterator[str]:
        return sweep.declarations(
            ("Real", derivative(x, s)) for x in values for s in self._activity.slots(x)
        )

    def _backward(self, body: Sequence[Item]) -> Iterator[str]:
        visited = (item for item in reversed(body) if item in self.plan.backward)
        for guard, items in itertools.groupby(visited, lambda item: item.guard):
            yield from guarded(guard, self._reversed_run(list(items)))

    def _reversed_run(self, items: list[Item]) -> Iterator[str]:
        """Additions to addresses that a warp shares are put off, and then summed together."""
        additions: list[_Addition] = []
        for item in items:
            if isinstance(item, Loop) or item.kind not in (Kind.PURE, Kind.LOAD):
                yield from self._sum_in_warp(additions)
            if isinstance(item, Loop):
                yield from block("", self._reversed_loop(item))
            elif item.kind == Kind.LOAD and self._is_shared_by_a_warp(item):
                additions += [(item, slot) for slot in self._activity.accessed_slots(item)]
                if len(additions) >= _WARP:
                    yield from self._sum_in_warp(additions)
            else:
                yield from self._adjoints(item)
        yield from self._sum_in_warp(additions)

    def _reversed_loop(self, loop: Loop) -> Iterator[str]:
        plan, slots, counter = self.plan, self._activity.slots, name(loop.counter)
        carried = [(x, s, f"c{x.number}_{s}") for x in loop.carries for s in slots(x)]

        def passed(to: Value, slot: int, given: str) -> list[str]:
            return [f"{derivative(to, slot)} += {given};"] * (slot in slots(to))

        def iteration(first: str) -> Iterator[str]:
            if saved := plan.saved[loop]:
                yield from sweep.declarations((sweep.type_of(x), name(x)) for x in saved)
                yield f"stack.pop({', '.join(map(name, saved))});"
            if loop in plan.waits:
                yield "__syncthreads();"
            recomputed = plan.recomputed[loop]
            again = Sweep(recomputed, sweep.primal_variables(recomputed), _repeat)
            yield from again.lines(loop.body)
            yield from self._derivative_variables([*loop.carries, *sweep.defined_in(loop.body)])
            for outer, inner in loop.results.items():
                for slot in slots(outer):
                    yield from passed(inner, slot, derivative(outer, slot))
                    yield f"{derivative(outer, slot)} = 0;"
            for x, slot, variable in carried:
                yield from passed(loop.carries[x][1], slot, variable)
            yield from self._backward(loop.body)
            yield from (f"{variable} = {derivative(x, slot)};" for x, slot, variable in carried)
            yield f"if ({counter} == {first}) break;"

        def backward(last: str, first: str) -> Iterator[str]:
            return block(f"for (u32 {counter} = {last};; --{counter})", iteration(first))

        yield from sweep.declarations(("Real", variable) for _, _, variable in carried)
        if state := plan.checkpointed.get(loop):
            begin, end, held = (f"{counter}_{word}" for word in ("begin", "end", "held"))
            segment = [
                *block("", self._saver.last_segment(loop, begin, end, held)),
                *self._overflow_check(state.meets),
                *backward(f"{end} - 1", begin),
            ]
            start = f"u32 {begin}, {end} = {name(loop.last)} + 1, {held} = 1"
            yield from block(f"for ({start}; {end}; {end} = {begin})", segment)
        else:
            yield from backward(name(loop.last), "0")
        for x, slot, variable in carried:
            yield from passed(loop.carries[x][0], slot, variable)

    def _adjoints(self, statement: Statement) -> Iterator[str]:
        activity, result, operands = self._activity, statement.result, statement.operands
        if slicing.is_barrier(statement):
            yield from _repeat([statement])
        for term in activity.terms(statement):
            assert result
            total, given = (
                derivative(operands[term.operand], term.operand_slot),
                derivative(result, term.slot),
            )
            if statement.kind == Kind.SHUFFLE:
                is_constant = str(all(x.constant is not None for x in operands[1:3])).lower()
                rest = ", ".join(map(name, operands[1:]))
                given = f"transposed_shuffle<{statement.template}, {is_constant}>({given}, {rest})"
            yield accumulation(total, given, term, statement)
        for slot in activity.accessed_slots(statement):
            yield self._memory_adjoint(statement, slot)
        if old := self.plan.overwritten.get(statement):
            # Of threads that stored one value in one place, only the first saw what was there.
            stored = sweep.typed(operands[1], f"u{8 * statement.access.width}")  # type: ignore[union-attr]
            yield f"if ({name(old)} != {stored}) {sweep.element(statement)} = {name(old)};"

    def _memory_adjoint(self, statement: Statement, slot: int) -> str:
        assert statement.access
        place, is_local = shadow(statement, slot, self._activity), statement.target.space == "local"
        if statement.result:
            given = derivative(statement.result, slot)
            if statement.access.width == 1:
                return opaque_check(given, statement)
            add = self._sums.sum_for([statement])
            return f"{place} += {given};" if is_local else f"{add}({place}, {given});"
        if statement.kind == Kind.STORE and statement.target in self._sums.marked:
            target = statement.target
            place = (
                f"take_once({sweep.shadow_of(target)}, {place}, {sweep.marks_of(target)}, __LINE__)"
            )
        elif statement.kind == Kind.STORE:
            place = f"take({place})" if is_local else f"take_atomically({place})"
        is_active = (
            slot in self._activity.slots(statement.operands[1]) and statement.access.width > 1
        )
        return (
            f"{derivative(statement.operands[1], slot)} += {place};" if is_active else f"{place};"
        )

    def _is_shared_by_a_warp(self, load: Statement) -> bool:
        """Probably so. The addresses are compared while running."""
        assert load.access
        is_whole = load.access.width > 1
        return is_whole and load.target.space != "local" and load.operands[0] not in self._varies

    def _sum_in_warp(self, additions: list[_Addition]) -> Iterator[str]:
        """Empties the list."""
        for target in dict.fromkeys(load.target for load, _ in additions):
            found = [pair for pair in additions if pair[0].target is target]
            for own in (found[i : i + _WARP] for i in range(0, len(found), _WARP)):
                index = "s32" if target.is_on_chip else "s64"
                bases = [
                    x for x in dict.fromkeys(s.operands[0] for s, _ in own) if x.constant is None
                ]
                keys = "".join(f", {index}({name(x)})" for x in bases)
                offsets = ", ".join(
                    f"{index}({sweep.shadow_offset(*pair, self._activity)})" for pair in own
                )
                terms = ", ".join(
                    derivative(load.result, slot) for load, slot in own if load.result
                )
                granule, array = self._activity.granules[target], sweep.shadow_of(target)
                add = self._sums.sum_for([load for load, _ in own])
                yield f"add_across_warp<{granule}, {index}, Real, {len(own)}>({add}, {array},"
                yield f"    {{{offsets}}},"
                yield f"    {{{terms}}},"
                yield f"    is_same_in_warp(__LINE__{keys}));"
        additions.clear()
