"""Plans how the reverse sweep gets the values that it needs.

A value outside all loops stays in its variable. For each iteration of a loop, the reverse sweep
pops what was saved, recomputes the rest, and then goes backward through the body. Saved are only
carries, the results of collectives, and loads of what has changed since.

Shared and local memory are put back as they were, so that loads from them can be recomputed. A
tile that every iteration fills anew is filled again. Any other store saves what it overwrites.

A loop that can run again from its state at any iteration is checkpointed; see `checkpoints`.
"""

import collections
from collections.abc import Sequence

from jaxkern._custom.autodiff import ir, slicing
from jaxkern._custom.autodiff.activity import Activity
from jaxkern._custom.autodiff.checkpoints import State, words_of
from jaxkern._custom.autodiff.ir import TRUE, Item, Kind, Loop, Statement, Value
from jaxkern._custom.autodiff.objects import MemoryObject
from jaxkern._custom.autodiff.slicing import Slice

_MAX_STATE_PER_SAVED = 64  # A loop that saves much less than its state gains only if it is long.


class Plan:
    """
    Attributes:
      forward: what the forward sweep runs.
      backward: the statements and loops that the reverse sweep visits.
      saved: for a loop, what each iteration pushes.
      recomputed: for a loop, what is run again before an iteration is reversed.
      overwritten: for a store that is undone, the value that was there.
      refilled: for a tile, the loop that fills it anew in each iteration.
      waits: the loops in which a block must meet before it recomputes.
      checkpointed: the state of each loop that is run again.
    """

    def __init__(self, body: Sequence[Item], activity: Activity, threads: int) -> None:
        self._threads, self._varying_in_warp = threads, slicing.varying_in(body, "warp")
        self.backward: set[Item] = set()
        self.saved = collections.defaultdict[Loop, list[Value]](list)
        self.recomputed = collections.defaultdict[Loop, Slice](set)
        self.overwritten: dict[Statement, Value] = {}
        self.waits: set[Loop] = set()
        self._statements = ir.statements(body)
        self._position = {statement: i for i, statement in enumerate(self._statements)}
        self._writers = slicing.writers_of(body)
        self._varying = slicing.varying_in(body, "block")
        self.refilled = {x: loop for x in list(self._writers) if (loop := self._refilling_loop(x))}
        self._wanted: list[Value | Item] = []
        self._required: set[Value] = set()
        self._pending: list[Value] = []

        for item in ir.walk(body):
            if isinstance(item, Loop):
                if activity.is_active(item):
                    self._visit(item, [])
            elif slicing.is_barrier(item):
                mask = item.operands if item.kind == Kind.WARP else ()
                self._visit(item, [item.guard, *mask])
            elif activity.is_active(item):
                self._visit(item, slicing.derivative_needs(item, activity))
                if item.kind == Kind.SHUFFLE:  # The forward sweep checks that its lanes all come.
                    self._wanted += [item.guard, item.operands[-1], *ir.enclosing(item.loop)]
        # Running a loop again needs more values, which may make other loops save some.
        known = None
        while known != (count := (len(self._required), len({*self._wanted, *self._pending}))):
            known = count
            while self._pending:
                if (value := self._pending.pop()) not in self._required:
                    self._required.add(value)
                    self._provide(value)
            self.forward = slicing.forward_slice(body, self._wanted)
            loops = (item for item in ir.walk(body) if isinstance(item, Loop))
            self.checkpointed = {x: state for x in loops if (state := self._state_of(x))}
            for loop, state in self.checkpointed.items():
                self._prepare_replay(loop, state)

    def _state_of(self, loop: Loop) -> State | None:
        """None unless the loop saves values, and running it again gives the same ones."""
        inner = [x for x in ir.walk(loop.body) if isinstance(x, Loop) and self.saved[x]]
        if not (inner or self.saved[loop]):
            return None
        own = [s for s in ir.statements(loop.body) if s in self.forward]
        meets = any(s.kind == Kind.BARRIER for s in own)
        for s in own:
            if s.kind in (Kind.WARP, Kind.SHUFFLE):
                ends_together = meets or loop.repeats not in self._varying_in_warp
                if not ends_together or s.operands[-1].constant == 0:
                    return None
            elif s.access and s.target.is_on_chip:
                if any(writer.kind != Kind.STORE for writer in self._writers[s.target]):
                    return None
                if s.kind == Kind.STORE and s.target.space == "shared" and not meets:
                    return None
            elif s.kind == Kind.LOAD and self._writers[s.target]:
                return None
        written = dict.fromkeys(
            s.target for s in own if s.kind == Kind.STORE and s.target.is_on_chip
        )
        arrays = [x for x in written if loop not in ir.enclosing(self.refilled.get(x))]
        state = State([x for x in loop.carries if x in self.forward], arrays, meets)
        is_large = state.words(self._threads) > _MAX_STATE_PER_SAVED * words_of(self.saved[loop])
        return None if is_large and not inner else state

    def _prepare_replay(self, loop: Loop, state: State) -> None:
        """Provides what the loop reads from outside it."""
        needs: list[Value | Item] = [loop.carries[x][1] for x in state.carries]
        for item in (item for item in ir.walk(loop.body) if item in self.forward):
            needs += slicing.needs_of(item)
            if isinstance(item, Loop):
                kept = (x for x in (*item.carries, *item.results) if x in self.forward)
                needs += [need for x in kept for need in slicing.needs_of(x)]
            elif item.kind == Kind.LOAD and self._writers[item.target]:
                is_refilled_inside = loop in ir.enclosing(self.refilled.get(item.target))
                if not (is_refilled_inside or item.target in state.arrays):
                    self._restore(item, loop)
        outer = (x for x in needs if isinstance(x, Value) and loop not in ir.enclosing(x.loop))
        self._pending += [x for x in outer if x not in self._required]

    def _visit(self, item: Item, needs: Sequence[Value]) -> None:
        loops = ir.enclosing(item if isinstance(item, Loop) else item.loop)
        self.backward.update([item, *loops])
        self._pending += [*needs, *(x for loop in loops for x in (loop.guard, loop.last))]

    def _provide(self, value: Value) -> None:
        loop = value.loop
        if not loop:
            self._wanted.append(value)
        elif value is loop.counter:
            pass
        elif parts := self._to_recompute(value, loop):
            self._recompute(parts, loop)
        else:
            self.saved[loop].append(value)
            self._wanted.append(value)

    def _to_recompute(self, value: Value, loop: Loop) -> Slice | None:
        """Its statement, or the part of an inner loop that gives it, if those can run again."""
        if value in loop.carries or not value.source:
            return None
        parts, pending = Slice(), list[Value | Item]([value])
        while pending:
            part = pending.pop()
            is_input = (
                isinstance(part, Value)
                and part is not value
                and loop not in ir.enclosing(part.loop)[1:]
            )
            if part in parts or is_input:
                continue
            if isinstance(part, Statement) and not self._can_repeat(part, loop):
                return None
            parts.add(part)
            pending += slicing.needs_of(part)
        return parts

    def _can_repeat(self, statement: Statement, loop: Loop) -> bool:
        """In the memory that the end of the loop's iteration has."""
        if statement.kind != Kind.LOAD:
            return statement.kind == Kind.PURE
        target, writers = statement.target, self._writers[statement.target]
        if not writers or self.refilled.get(target) is loop:
            return True
        if not target.is_on_chip or any(writer.kind != Kind.STORE for writer in writers):
            return False
        inside = [writer for writer in writers if loop in ir.enclosing(writer.loop)]
        if inside and (
            statement.loop is not loop or self._position[inside[-1]] > self._position[statement]
        ):
            return False
        return (
            not inside
            or target.space == "local"
            or not self._barriers(loop)
            or self._is_uniform(loop)
        )

    def _recompute(self, parts: Slice, loop: Loop) -> None:
        for part in parts - self.recomputed[loop]:
            self.recomputed[loop].add(part)
            needs = (x for x in slicing.needs_of(part) if isinstance(x, Value))
            self._pending += [x for x in needs if loop not in ir.enclosing(x.loop)[1:]]
            if (
                isinstance(part, Statement)
                and part.kind == Kind.LOAD
                and self._writers[part.target]
            ):
                self._restore(part, loop)

    def _restore(self, load: Statement, loop: Loop) -> None:
        stores = self._writers[load.target]
        if refilling := self.refilled.get(load.target):
            barriers = (b for b in self._barriers(refilling) if not b.result)
            self._recompute({*stores, *barriers}, refilling)
            return
        self._wanted += stores
        outermost = ir.enclosing(loop)[-1]
        for store in stores:
            if (
                loop in ir.enclosing(store.loop)
                and load.target.space == "shared"
                and self._is_uniform(loop)
            ):
                self.waits.add(loop)
            may_follow = self._position[store] > self._position[load] or outermost in ir.enclosing(
                store.loop
            )
            if may_follow and store not in self.overwritten:
                old = self.overwritten[store] = Value(store.operands[1].bits, loop=store.loop)
                self._visit(store, [old, store.guard, *store.operands])

    def _refilling_loop(self, target: MemoryObject) -> Loop | None:
        """A loop that has all accesses of `target`, and first writes the same places each time."""
        stores = self._writers[target]
        loop, last = stores[0].loop, self._position[stores[-1]]
        if loop and self._may_leave_between_barriers(loop):
            return None
        if (
            not loop
            or target.space != "shared"
            or any(b.loop is not loop for b in self._barriers(loop))
        ):
            return None
        is_same = (
            s.kind == Kind.STORE and s.loop is loop and not s.guard.loop and not s.operands[0].loop
            for s in stores
        )
        loads = [s for s in self._statements if s.kind == Kind.LOAD and s.target is target]
        is_later = (loop in ir.enclosing(s.loop) and self._position[s] > last for s in loads)
        end = max(map(self._position.__getitem__, [*stores, *loads]))
        counts_between = any(b.result and self._position[b] < end for b in self._barriers(loop))
        return loop if all(is_same) and all(is_later) and not counts_between else None

    def _barriers(self, loop: Loop) -> list[Statement]:
        return list(filter(slicing.is_barrier, ir.statements(loop.body)))

    def _may_leave_between_barriers(self, loop: Loop) -> bool:
        """Such a lane starts its way back in the middle of the others' iteration."""
        conditions = [barrier.guard for barrier in self._barriers(loop)]
        for barrier in self._barriers(loop):
            inner = ir.enclosing(barrier.loop)[: -len(ir.enclosing(loop))]
            conditions += [x for own in inner for x in (own.guard, own.repeats)]
        return not self._varying.isdisjoint(conditions)

    def _is_uniform(self, loop: Loop) -> bool:
        """Whether the block's threads go through each iteration together."""
        own = (b for b in self._barriers(loop) if b.kind == Kind.BARRIER and b.loop is loop)
        return any(b.guard is TRUE for b in own) and not self._may_leave_between_barriers(loop)
