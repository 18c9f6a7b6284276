"""The forward sweeps of reverse mode, which save values: the first, and those from checkpoints.

If the stack's size depends on how often loops run, an earlier kernel runs them and counts.
"""

from collections.abc import Callable, Collection, Iterator, Sequence

from jaxkern._custom.autodiff import ir, sweep
from jaxkern._custom.autodiff.checkpoints import StackSizes
from jaxkern._custom.autodiff.ir import Item, Kind, Loop, Statement, Value
from jaxkern._custom.autodiff.recomputation import Plan
from jaxkern._custom.autodiff.sweep import Lines, Sweep, block, name


class Saver:
    def __init__(self, plan: Plan, threads: int) -> None:
        self._plan, self.sizes = plan, StackSizes(plan.saved, plan.checkpointed, threads)

    def first_sweep(
        self,
        body: Sequence[Item],
        checked: Collection[Statement],
        check: Callable[[list[Statement]], Lines],
    ) -> Iterator[str]:
        """`check` gives the code for statements, with that for those which are `checked`."""
        yield from self._undo_variables(None)
        yield from self._sweep(self._plan.forward | set(checked), check, None, "").lines(body)

    def primal(self, statement: Statement) -> Iterator[str]:
        if old := self._plan.overwritten.get(statement):
            yield f"{name(old)} = peek({sweep.element(statement)});"
        if statement in self._plan.forward:
            yield sweep.primal(statement)

    def last_segment(self, loop: Loop, begin: str, end: str, held: str) -> Iterator[str]:
        """Saves the values of the last segment before `end`, and sets `begin` to its start.

        `held` counts the loop's checkpoints that are on the stack.
        """
        state, counter = self._plan.checkpointed[loop], name(loop.counter)
        replay = self._sweep(self._plan.forward, self._again, loop, "if (saves) ")
        free = f"{self.sizes.checkpoints(loop)} - {held}"
        length = f"until_checkpoint<{self.sizes.segment(loop)}>({end} - {begin}, {free})"
        barriers = ["__syncthreads();"] * state.meets
        run = [
            f"const u32 stop = {begin} + {length};",
            f"const bool saves = stop == {end};",
            *block("if (!saves)", [*state.push(begin), f"++{held};"]),
            *block(
                f"for (u32 {counter} = {begin}; {counter} < stop; ++{counter})",
                replay.iteration(loop, may_end=False),
            ),
            "if (saves) break;",
            f"{begin} = stop;",
        ]
        yield from sweep.declarations((sweep.type_of(x), name(x)) for x in state.carries)
        yield from [*barriers, *state.pop(begin), f"--{held};", *block("for (;;)", run), *barriers]

    def count(self, body: Sequence[Item]) -> Iterator[str]:
        """The kernel that raises `*stack_words` to what a thread needs."""
        plan, sizes = self._plan, self.sizes
        numbers = {loop: i for i, loop in enumerate(plan.checkpointed)}

        def entering(loop: Loop) -> Iterator[str]:
            if loop in numbers:
                words = plan.checkpointed[loop].words(sizes.threads)
                yield f"start{numbers[loop]} = stack.size += {words};"

        def after(loop: Loop) -> Iterator[str]:
            yield from self._pushes(loop)
            if (i := numbers.get(loop)) is not None:
                yield f"most{i} = max(most{i}, stack.size - start{i}), stack.size = start{i};"

        def run(statements: list[Statement]) -> Iterator[str]:
            return (_without_checks(statement) for statement in statements)

        yield "Tally stack;"
        yield from (f"u64 start{i} = 0, most{i} = 0;" for i in numbers.values())
        variables = sweep.primal_variables(plan.forward)
        yield from Sweep(plan.forward, variables, run, self._undo_variables, after, entering).lines(
            body
        )
        for loop, i in numbers.items():
            yield f"stack.size += {sizes.of_checkpoints(loop)} + {sizes.segment(loop)} * most{i};"
        yield "const int words = min(stack.size, u64{1} << 30);"
        yield "if (words > *(volatile int*)stack_words) atomicMax(stack_words, words);"

    def _sweep(
        self,
        kept: Collection[Value | Item],
        run: Callable[[list[Statement]], Lines],
        replayed: Loop | None,
        condition: str,
    ) -> Sweep:
        """Inside another checkpointed loop it saves nothing, and elsewhere only on `condition`."""
        checkpointed = self._plan.checkpointed

        def saves_in(loop: Loop | None) -> bool:
            return next((x for x in ir.enclosing(loop) if x in checkpointed), None) is replayed

        def after(loop: Loop) -> Lines:
            return [condition + line for line in self._pushes(loop) if saves_in(loop)]

        def entering(loop: Loop) -> Lines:
            is_saved = loop in checkpointed and saves_in(loop.loop)
            return block(condition.strip(), checkpointed[loop].push("0")) if is_saved else ()

        variables = sweep.primal_variables(self._plan.forward)
        return Sweep(kept, variables, run, self._undo_variables, after, entering)

    def _again(self, statements: list[Statement]) -> Iterator[str]:
        """Global memory has had its writes already."""
        for statement in statements:
            if statement.kind == Kind.BARRIER:
                yield _without_checks(statement)
            elif statement.kind not in ir.WRITES or statement.target.is_on_chip:
                yield from self.primal(statement)

    def _undo_variables(self, loop: Loop | None) -> Iterator[str]:
        own = (x for x in self._plan.overwritten.values() if x.loop is loop)
        return sweep.declarations((sweep.type_of(x), name(x)) for x in own)

    def _pushes(self, loop: Loop) -> list[str]:
        saved = self._plan.saved[loop]
        return [f"stack.push({', '.join(map(name, saved))});"] if saved else []


def _without_checks(statement: Statement) -> str:
    is_plain_barrier = statement.kind == Kind.BARRIER and not statement.result
    return "__syncthreads();" if is_plain_barrier else sweep.primal(statement)
