"""Turns a kernel's blocks and jumps into guarded statements and loops.

Blocks are visited in order. An edge carries the condition under which it is taken and the values
of the registers, and where edges meet, those conditions select among the values.
"""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from jaxkern._custom import ptx
from jaxkern._custom.autodiff import control_flow, ir
from jaxkern._custom.autodiff.builder import ADD, SUBTRACT, raw
from jaxkern._custom.autodiff.control_flow import Block
from jaxkern._custom.autodiff.instructions import Registers, Translator
from jaxkern._custom.autodiff.ir import TRUE, Item, Kind, Loop, Statement, Value
from jaxkern._custom.autodiff.objects import MemoryObject
from jaxkern._custom.provenance import Provenance


@dataclasses.dataclass(frozen=True, eq=False)
class _Visit:
    """`share` is how often a block runs if every branch is a fair draw.

    A block with the share of its `dominator` runs exactly when that does, and takes its guard.
    """

    guard: Value
    share: Fraction
    dominator: "_Visit | None" = None

    def dominators(self) -> list["_Visit"]:
        chain = [self]
        while chain[-1].dominator:
            chain.append(chain[-1].dominator)
        return chain


class _Edge(NamedTuple):
    target: Block
    guard: Value
    share: Fraction
    source: _Visit
    registers: Registers


def body_of(
    module: ptx.Module, objects: Mapping[str, MemoryObject], provenance: Provenance
) -> list[Item]:
    importer = _Importer(Translator(module, objects, provenance), control_flow.blocks_of(module))
    importer.region(importer.blocks, {})
    return importer.builder.body


class _Importer:
    def __init__(self, translator: Translator, blocks: list[Block]) -> None:
        self.translator, self.builder, self.blocks = translator, translator.builder, blocks

    def region(self, blocks: Sequence[Block], registers: Registers) -> list[_Edge]:
        """Returns the edges that leave these blocks, or go back to the first."""
        start, leaving = _Visit(TRUE, Fraction(1)), list[_Edge]()
        inside, incoming = set(blocks[1:]), collections.defaultdict[Block, list[_Edge]](list)
        incoming[blocks[0]].append(_Edge(blocks[0], TRUE, start.share, start, registers))
        for block in blocks:
            if edges := incoming.pop(block, None):  # The blocks of inner loops get none.
                visit, registers = self._visit(edges), self._merge(edges, block)
                is_inner_loop = block.loop and block is not blocks[0]
                for edge in (self._loop if is_inner_loop else self._block)(block, visit, registers):
                    (incoming[edge.target] if edge.target in inside else leaving).append(edge)
        return leaving

    def _visit(self, edges: Sequence[_Edge]) -> _Visit:
        others = [set(edge.source.dominators()) for edge in edges[1:]]
        dominator = next(v for v in edges[0].source.dominators() if all(v in own for own in others))
        share = sum((edge.share for edge in edges), Fraction())
        is_equivalent = share == dominator.share
        guard = dominator.guard if is_equivalent else self.builder.any([e.guard for e in edges])
        return _Visit(guard, share, dominator)

    def _merge(self, edges: Sequence[_Edge], target: Block) -> Registers:
        merged = Registers()
        for edge in edges:
            for name in sorted(target.live & edge.registers.keys()):
                value = edge.registers[name]
                merged[name] = self.builder.select(edge.guard, value, merged.get(name, value))
        return merged

    def _block(self, block: Block, visit: _Visit, registers: Registers) -> list[_Edge]:
        builder, read, branch = self.builder, self.translator.read, block.branch
        builder.guard, self.translator.registers = visit.guard, registers
        for instruction in block.instructions:
            self.translator.translate(instruction)
        guards = [visit.guard]
        if branch and branch.guard:
            taken = read(branch.guard, "pred")
            guards = [builder.both(visit.guard, x) for x in (taken, builder.negation(taken))]
        if branch and branch.op == "brx":
            index, cases = read(branch.operands[0], "u32"), len(block.successors) - len(guards) + 1
            matches = (
                builder.integer(f"{{0}} == {i}", ["u32", "pred"], index) for i in range(cases)
            )
            guards[:1] = [builder.both(guards[0], match) for match in matches]
        share = visit.share / len(guards)
        return [
            _Edge(b, g, share, visit, registers)
            for b, g in zip(block.successors, guards, strict=False)
        ]

    def _loop(self, header: Block, visit: _Visit, registers: Registers) -> list[_Edge]:
        builder = self.builder
        loop = builder.loop = Loop(visit.guard, builder.loop)
        loop.counter.loop, loop.last.loop = loop, loop.loop
        loop.counter.source = loop.last.source = loop
        loop.results[loop.last] = loop.counter
        carried = Registers()
        for name in sorted(header.live & set().union(*(block.assigned for block in header.loop))):
            bits = registers[name].bits if name in registers else self.translator.bits_of(name)
            carried[name] = Value(bits, loop=loop, source=loop)

        edges = self.region([b for b in self.blocks if b in header.loop], registers | carried)
        back = [edge for edge in edges if edge.target is header]
        loop.repeats, following = builder.any([e.guard for e in back]), self._merge(back, header)
        for name, value in carried.items():
            loop.carries[value] = registers.get(name, ir.constant(value.bits, 0)), following[name]
        self._replace_inductions(loop)
        builder.loop = loop.loop
        builder.append(loop)

        @functools.cache
        def result(inner: Value) -> Value:
            if inner.loop is not loop:
                return inner
            outer = Value(inner.bits, loop=loop.loop, source=loop, zeros=inner.zeros)
            loop.results[outer] = inner
            return outer

        exits = [edge for edge in edges if edge.target is not header]
        return [
            _Edge(
                edge.target,
                builder.both(visit.guard, result(edge.guard)) if exits[1:] else visit.guard,
                visit.share / len(exits),
                visit,
                {
                    name: result(edge.registers[name])
                    for name in sorted(edge.target.live & edge.registers.keys())
                },
            )
            for edge in exits
        ]

    def _replace_inductions(self, loop: Loop) -> None:
        """One that the counter gives need not be saved for the way back."""
        for value, (first, following) in list(loop.carries.items()):
            steps, signs = [], []
            while (source := following.source) and _is_step(source, loop):
                assert isinstance(source, Statement)
                following, step = sorted(source.operands, key=lambda x: x.loop is not loop)
                steps.append(step)
                signs.append("+" if source.template == ADD else "-")
            if following is value and steps:
                del loop.carries[value]
                total = " ".join(f"{sign} {{{i + 2}}}" for i, sign in enumerate(signs))
                operands = [first, loop.counter, *steps]
                made = self.builder.integer(
                    f"{{0}} + {{1}} * (0 {total})", [raw(value)] * (len(operands) + 1), *operands
                )
                statement = made.source
                assert isinstance(statement, Statement)
                statement.result, value.source = value, statement
                loop.body.insert(0, loop.body.pop())


def _is_step(source: Item, loop: Loop) -> bool:
    """Whether it adds something that is the same in every iteration."""
    if not isinstance(source, Statement) or source.kind != Kind.PURE or source.loop is not loop:
        return False
    varies = [x.loop is loop for x in source.operands]
    return (source.template, varies) in (
        (ADD, [True, False]),
        (ADD, [False, True]),
        (SUBTRACT, [True, False]),
    )
