"""Which objects each pointer in a kernel's PTX may point into, whatever path a thread takes.

An object is one of the entry's parameters, or a variable.
"""

import collections
from collections.abc import Iterable

from jaxkern._custom import ptx
from jaxkern._custom.ptx import Address, Instruction

_ONLY_READ = ("ld", "ldu", "ldmatrix", "prefetch", "prefetchu", "tex", "tld4")
_HARMLESS_CALLS = ("vprintf", "__assertfail")


class Provenance:
    """
    Attributes:
      read: the objects that the kernel may read.
      written: those that it may write.
    """

    def __init__(self, module: ptx.Module, arrays: int) -> None:
        """The entry's first parameters are `arrays` pointers."""
        self.read: set[str] = set()
        self.written: set[str] = set()
        self._parameters = set(module.parameters[:arrays])
        self._origins = collections.defaultdict[str, set[str]](set)
        self._contents = collections.defaultdict[str, set[str]](set)
        for name in [*self._parameters, *module.variables]:
            self._origins[name].add(name)
        for instruction in module.others:
            names = {name for operand in instruction.operands for name in ptx.names_in(operand)}
            self._escape(names & module.variables.keys())
        known = -1
        while known < (count := sum(map(len, [*self._origins.values(), *self._contents.values()]))):
            known = count
            for instruction in module.instructions:
                self._visit(instruction)
        # An access through a pointer of unknown origin may be to anything in its space.
        for instruction in filter(self._has_lost_track, module.instructions):
            spaces = {"global", "shared", "local"}
            spaces = spaces & {word.partition("::")[0] for word in instruction.modifiers} or spaces
            found = {
                name for name, variable in module.variables.items() if variable.space in spaces
            }
            found |= self._parameters if "global" in spaces else set()
            self.read |= found
            self.written |= found if _writes(instruction) else set()

    def of(self, *operands: ptx.Operand) -> set[str]:
        names = (name for operand in operands for name in ptx.names_in(operand))
        return set().union(*(self._origins.get(name, ()) for name in names))

    def _escape(self, objects: Iterable[str]) -> None:
        """Code that is not read here gets these pointers, and may keep any in any of them."""
        reached, pending = set[str](), list(objects)
        while pending:
            if (name := pending.pop()) not in reached:
                reached.add(name)
                pending += self._contents[name]
        self.read |= reached
        self.written |= reached
        for name in reached:
            self._contents[name] |= reached

    def _has_lost_track(self, instruction: Instruction) -> bool:
        addresses = [operand for operand in instruction.operands if isinstance(operand, Address)]
        return (
            bool(addresses) and "param" not in instruction.modifiers and not self.of(addresses[0])
        )

    def _visit(self, instruction: Instruction) -> None:
        op, operands = instruction.op, instruction.operands
        if not operands or op in ("setp", "set", "bra"):
            return
        addresses = [operand for operand in operands if isinstance(operand, Address)]
        if op == "call":
            flowing = self.of(*operands)
            if not any(name in operands for name in _HARMLESS_CALLS):
                self._escape(flowing)
                flowing = flowing.union(*(self._contents[name] for name in flowing))
        elif addresses and "param" not in instruction.modifiers:
            objects = self.of(addresses[0])
            if _writes(instruction):
                self.written |= objects
                stored = self.of(*operands[operands.index(addresses[0]) + 1 :])
                for name in objects:
                    self._contents[name] |= stored
            self.read |= self.of(*addresses[op == "st" :])
            if isinstance(operands[0], Address):
                return
            flowing = set().union(*(self._contents[name] for name in objects))
        else:
            flowing = self.of(*operands[1:])
        for name in ptx.names_in(operands[0]) if flowing else ():
            self._origins[name] |= flowing


def _writes(access: Instruction) -> bool:
    return access.op not in _ONLY_READ and "load" not in access.modifiers
