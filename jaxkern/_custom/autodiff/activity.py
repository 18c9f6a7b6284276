"""Finds what is *active*: it depends on a differentiated input, and a wanted output depends on it.

The nodes of the data flow are the slots of values, and for each object the four slots of its
8-byte words. Those that are active tell how densely an object holds floats.
"""

import collections
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import jax.numpy as jnp

from jaxkern._custom.autodiff import ir
from jaxkern._custom.autodiff.arithmetic import is_float
from jaxkern._custom.autodiff.ir import Access, Item, Kind, Loop, Statement, Term, Value
from jaxkern._custom.autodiff.objects import MemoryObject

Node = tuple[Value | MemoryObject, int]
_Graph = Mapping[Node, list[Node]]
_BIT_TRICK = "uses the bits of a float as an integer"


class Activity:
    """
    Attributes:
      granules: for each active object, the bytes that have one derivative.
      real: the C++ type of derivatives in registers and on the chip.
    """

    def __init__(
        self,
        body: Sequence[Item],
        inputs: Collection[MemoryObject],
        outputs: Collection[MemoryObject],
    ) -> None:
        successors, predecessors = collections.defaultdict(list), collections.defaultdict(list)
        for source, target in _flows(body):
            successors[source].append(target)
            predecessors[target].append(source)
        sources = [node for x in inputs for node in _nodes_of(x)]
        self._varied = _reachable(sources, successors)
        self._useful = _reachable([node for x in outputs for node in _nodes_of(x)], predecessors)
        self._active = self._varied & self._useful
        statements = ir.statements(body)

        # What is loaded from an object that also holds integers is checked while running.
        mixed = {s.target for s in statements if s.kind in ir.WRITES and self._stores_integers(s)}
        self._surely_float = _reachable(sources, successors, mixed)
        has_doubles = any("f64" in s.types and self.terms(s) for s in statements) or any(
            isinstance(x, MemoryObject) and x.dtype == jnp.float64 for x, _ in self._active
        )
        self.real, self.real_bytes = ("double", 8) if has_doubles else ("float", 4)
        self.granules: dict[MemoryObject, int] = {}
        for x, slot in self._active:
            if isinstance(x, MemoryObject):
                size = x.dtype.itemsize if x.dtype else min([2, 4, 2, 8][slot], self.real_bytes)
                self.granules[x] = min(self.granules.get(x, size), size)
        self._read_back = {
            s.target for s in statements if s.kind == Kind.LOAD and self._is_useful(s.result)
        }
        for statement in statements:
            self._check(statement)

    def slots(self, x: Value) -> list[int]:
        return [slot for slot in x.slots if (x, slot) in self._active]

    def terms(self, statement: Statement) -> list[Term]:
        return [
            term
            for term in statement.terms
            if (statement.result, term.slot) in self._active
            and (statement.operands[term.operand], term.operand_slot) in self._active
        ]

    def accessed_slots(self, statement: Statement) -> list[int]:
        """Of a load's result or a store's value. A store also clears what was there."""
        if not statement.access or statement.target not in self.granules:
            return []
        width, granule = statement.access.width, self.granules[statement.target]
        slots = [slot for slot in range(width // 2) if (2 * slot + 2) % granule == 0]
        if statement.kind == Kind.STORE:
            return slots or [0]
        value = statement.result or statement.operands[1]
        return [slot for slot in self.slots(value) if slot in slots or width == 1]

    def is_active(self, item: Item) -> bool:
        if isinstance(item, Loop):
            return any(map(self.slots, [*item.carries, *item.results]))
        return bool(self.terms(item) or self.accessed_slots(item))

    def _stores_integers(self, store: Statement) -> bool:
        value = store.operands[1]
        is_varied = any((value, slot) in self._varied for slot in value.slots)
        is_typed = is_float(store.types[1])
        return store.target.is_on_chip and not (is_typed or is_varied or value.constant is not None)

    def _check(self, statement: Statement) -> None:
        result, operands, access = statement.result, statement.operands, statement.access
        is_useful = self._is_useful(result)
        if statement.kind == Kind.UNKNOWN and is_useful:
            raise statement.refusal("has no derivative")
        for term in self.terms(statement):
            if term.is_opaque and (operands[term.operand], term.operand_slot) in self._surely_float:
                raise statement.refusal(_BIT_TRICK)
        makes_a_float = list(map(is_float, statement.types)) == [False, True]
        if (
            statement.kind == Kind.PURE
            and makes_a_float
            and is_useful
            and self._holds_a_float(operands[0])
        ):
            raise statement.refusal(_BIT_TRICK)
        if not access:
            return
        value, target = result or operands[1], access.target
        if not result and target in self._read_back:
            kept = {slot for (_, slot), _ in _pairs(value, access)}
            if any((value, slot) in self._surely_float for slot in set(value.slots) - kept):
                raise statement.refusal(
                    "keeps a float in a variable, or in an array of another dtype"
                )
        if statement.kind == Kind.ATOMIC and any(
            node in self._useful for node in _nodes_of(target)
        ):
            if self._holds_a_float(value) or (target in self.granules and not target.is_on_chip):
                raise statement.refusal("has no derivative")
        elif self.slots(value) and target in self.granules and access.width < self.granules[target]:
            if target.is_on_chip and access.width > 1:
                self.granules[target] = access.width
            elif not target.is_on_chip or self._holds_a_float(value):
                raise statement.refusal("accesses only a part of a float")

    def _is_useful(self, x: Value | None) -> bool:
        return x is not None and any((x, slot) in self._useful for slot in x.slots)

    def _holds_a_float(self, x: Value) -> bool:
        return any((x, slot) in self._surely_float for slot in x.slots)


def _nodes_of(x: MemoryObject) -> list[Node]:
    if x.dtype and jnp.issubdtype(x.dtype, jnp.floating):
        return [(x, slot) for slot in range(4) if (2 * slot + 2) % x.dtype.itemsize == 0]
    return [(x, slot) for slot in range(4)] if x.is_on_chip else []


def _flows(body: Sequence[Item]) -> Iterator[tuple[Node, Node]]:
    for item in ir.walk(body):
        if isinstance(item, Loop):
            copies = [(x, carry) for carry, given in item.carries.items() for x in given]
            for source, target in copies + [
                (inner, outer) for outer, inner in item.results.items()
            ]:
                yield from (((source, slot), (target, slot)) for slot in source.slots)
        elif item.access:
            for in_value, in_memory in _pairs(item.result or item.operands[1], item.access):
                yield (in_memory, in_value) if item.kind == Kind.LOAD else (in_value, in_memory)
        elif item.result:
            for term in item.terms:
                yield (item.operands[term.operand], term.operand_slot), (item.result, term.slot)


def _pairs(value: Value, access: Access) -> Iterator[tuple[Node, Node]]:
    """An access is aligned to its width, which is all that is known of its place in a word."""
    slots = max(access.width // 2, 1)
    return (((value, node[1] % slots), node) for node in _nodes_of(access.target))


def _reachable(
    start: Iterable[Node], graph: _Graph, blocked: Collection[MemoryObject] = ()
) -> set[Node]:
    found, pending = set[Node](), list(start)
    while pending:
        if (node := pending.pop()) not in found and node[0] not in blocked:
            found.add(node)
            pending += graph.get(node, ())
    return found
