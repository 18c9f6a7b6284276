"""The basic blocks of a kernel's PTX, their loops, and the registers that are live in them."""

import dataclasses
from collections.abc import Iterator

from jaxkern._custom import ptx
from jaxkern._custom.autodiff.ir import NotDifferentiable
from jaxkern._custom.ptx import Instruction

_ENDS = ("ret", "exit", "trap")
_WITHOUT_RESULTS = ("bra", "brx", "bar", "barrier", "nanosleep", "call")


@dataclasses.dataclass(eq=False)
class Block:
    """
    Attributes:
      branch: its last instruction, if that jumps. It falls through to the last of `successors`.
      loop: the blocks of the loop that it is the header of, if any.
    """

    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    branch: Instruction | None = None
    successors: list["Block"] = dataclasses.field(default_factory=list)
    live: set[str] = dataclasses.field(default_factory=set)
    assigned: set[str] = dataclasses.field(default_factory=set)
    loop: set["Block"] = dataclasses.field(default_factory=set)


def blocks_of(module: ptx.Module) -> list[Block]:
    """Each block comes after all that lead to it, apart from those that jump back."""
    blocks, labels = [Block(), Block()], dict[str, Block]()
    for statement in module.body:
        if isinstance(statement, str):
            blocks.append(labels.setdefault(statement, new := Block()))
            if blocks[-1] is not new:
                raise NotDifferentiable(f"its inline PTX has the label {statement} twice")
        elif statement.op in ("bra", "brx", *_ENDS):
            blocks[-1].branch = statement
            blocks.append(Block())
        else:
            blocks[-1].instructions.append(statement)
    end = Block()
    for block, following in zip(blocks, [*blocks[1:], end], strict=True):
        if branch := block.branch:
            target = str(branch.operands[-1]) if branch.operands else ""
            names = module.branch_targets.get(target, [target])
            block.successors += [end] if branch.op in _ENDS else [labels[name] for name in names]
        if not branch or branch.guard:
            block.successors.append(following)
    order = list(_postorder(blocks[0]))[::-1]
    _find_loops(order)
    _find_live_registers(order)
    return order


def results_of(instruction: Instruction) -> list[str]:
    operands = instruction.operands
    if instruction.op == "call":
        return ptx.names_in(operands[0]) if isinstance(operands[0], tuple) else []
    if instruction.op == "st" and "param" in instruction.modifiers:
        return ptx.names_in(operands[0])
    if instruction.op in _WITHOUT_RESULTS and "red" not in instruction.modifiers:
        return []
    return (
        ptx.names_in(operands[0]) if operands and not isinstance(operands[0], ptx.Address) else []
    )


def _postorder(start: Block) -> Iterator[Block]:
    seen, path = {start}, [(start, iter(start.successors))]
    while path:
        _, rest = path[-1]
        if following := next((b for b in rest if b not in seen), None):
            seen.add(following)
            path.append((following, iter(following.successors)))
        else:
            yield path.pop()[0]


def _find_loops(order: list[Block]) -> None:
    position = {block: i for i, block in enumerate(order)}
    predecessors: dict[Block, list[Block]] = {block: [] for block in order}
    for block in order:
        for successor in block.successors:
            predecessors[successor].append(block)
    for header in order:
        pending = [block for block in predecessors[header] if position[block] >= position[header]]
        header.loop = {header} if pending else set()
        while pending:
            if (block := pending.pop()) not in header.loop:
                if position[block] < position[header]:
                    line = next((f"at {i.location}, " for i in header.instructions), "")
                    raise NotDifferentiable(f"{line}a goto enters the middle of a loop")
                header.loop.add(block)
                pending += predecessors[block]


def _find_live_registers(order: list[Block]) -> None:
    overwritten: dict[Block, set[str]] = {}
    for block in order:
        overwritten[block] = set()
        for instruction in [*block.instructions, *filter(None, [block.branch])]:
            results = results_of(instruction)
            sources = instruction.operands[bool(results) and not instruction.guard :]
            used = {name for x in (*sources, instruction.guard or "") for name in ptx.names_in(x)}
            block.live |= used - overwritten[block]
            block.assigned.update(results)
            overwritten[block].update(() if instruction.guard else results)
    known = -1
    while known < (count := sum(len(block.live) for block in order)):
        known = count
        for block in reversed(order):
            for successor in block.successors:
                block.live |= successor.live - overwritten[block]
