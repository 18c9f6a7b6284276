"""A function of one item as a graph of array operations.

It is a jaxpr without calls. The body of a loop or a branch may use the values around it.

    scan   inputs     carries, series       outputs  carries, series
           region     carries, rows      -> carries, rows
    while  inputs     carries               outputs  carries
           regions    carries -> whether to go on;  carries -> carries
    cond   inputs     the branch's number   outputs  the results of that region
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

Shape = tuple[int, ...]
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array. A random key is one uint64."""

    shape: Shape
    dtype: np.dtype
    constant: np.ndarray | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False)
class Node:
    """One primitive.

    Attributes:
      captures: the values from outside that its regions use. `prune` fills them in.
    """

    name: str
    params: Mapping[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    regions: list["Region"] = dataclasses.field(default_factory=list)
    captures: list[Value] = dataclasses.field(default_factory=list)

    @property
    def operands(self) -> list[Value]:
        return self.inputs + self.captures


@dataclasses.dataclass(eq=False)
class Region:
    arguments: list[Value]
    nodes: list[Node] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)


def walk(region: Region) -> Iterator[Node]:
    """Every node, each before those of its regions."""
    for node in region.nodes:
        yield node
        for inner in node.regions:
            yield from walk(inner)


def describe(function: Region) -> list[object]:
    """Plain data that is equal in every process for equal graphs, and only for those."""
    numbers: dict[Value, int] = {}

    def named(values: Sequence[Value]) -> list[object]:
        return [
            (x.shape, x.dtype.name, numbers.setdefault(x, len(numbers)))
            if x.constant is None
            else (x.shape, x.dtype.name, x.constant.tobytes())
            for x in values
        ]

    def of_region(region: Region) -> list[object]:
        return [named(region.arguments), *map(of_node, region.nodes), named(region.results)]

    def of_node(node: Node) -> list[object]:
        operation = node.name, repr(node.params), named(node.inputs), named(node.outputs)
        return [operation, *map(of_region, node.regions)]

    return of_region(function)


def prune(function: Region) -> None:
    """Removes the nodes, carries and series that no result needs, and finds the captures."""
    _sweep(function, _reached(_dependencies(function), function.results))


def depending_on(function: Region, sources: Iterable[Value]) -> set[Value]:
    users = collections.defaultdict[Value, list[Value]](list)
    for value, needs in _dependencies(function).items():
        for need in needs:
            users[need].append(value)
    return _reached(users, sources)


def _reached(edges: Mapping[Value, list[Value]], start: Iterable[Value]) -> set[Value]:
    reached, pending = set[Value](), list(start)
    while pending:
        if (value := pending.pop()) not in reached:
            reached.add(value)
            pending += edges[value]
    return reached


def _dependencies(function: Region) -> Mapping[Value, list[Value]]:
    needs: dict[Value, list[Value]] = collections.defaultdict(list)
    for node in walk(function):
        if node.name in ("scan", "while"):
            *conditions, body = node.regions
            carries = node.params.get("carries", len(node.inputs))
            for i, (argument, initial) in enumerate(zip(body.arguments, node.inputs, strict=True)):
                needs[argument] += [initial, body.results[i]] if i < carries else [initial]
            for i, output in enumerate(node.outputs):
                needs[output].append(body.arguments[i] if i < carries else body.results[i])
                needs[output] += [condition.results[0] for condition in conditions]
        else:
            for i, output in enumerate(node.outputs):
                needs[output] += node.inputs + [branch.results[i] for branch in node.regions]
    return needs


def _sweep(region: Region, live: set[Value]) -> list[Value]:
    """Returns the values that the region uses and does not define."""
    region.nodes = [node for node in region.nodes if not live.isdisjoint(node.outputs)]
    defined = set(region.arguments)
    used = []
    for node in region.nodes:
        if node.name in ("scan", "while"):
            _sweep_loop(node, live)
        elif node.name == "cond":
            is_live = [output in live for output in node.outputs]
            node.outputs = _kept(node.outputs, is_live)
            for branch in node.regions:
                branch.results = _kept(branch.results, is_live)
        captures = [value for inner in node.regions for value in _sweep(inner, live)]
        node.captures = list(dict.fromkeys(captures))
        used += node.operands
        defined.update(node.outputs)
    return [x for x in used + region.results if x not in defined and x.constant is None]


def _sweep_loop(node: Node, live: set[Value]) -> None:
    body = node.regions[-1]
    carries = node.params.get("carries", len(node.inputs))
    live_inputs = [argument in live for argument in body.arguments]
    live_outputs = live_inputs[:carries] + [output in live for output in node.outputs[carries:]]
    node.inputs = _kept(node.inputs, live_inputs)
    node.outputs = _kept(node.outputs, live_outputs)
    body.results = _kept(body.results, live_outputs)
    for region in node.regions:
        region.arguments = _kept(region.arguments, live_inputs)
    if node.name == "scan":
        node.params = {**node.params, "carries": sum(live_inputs[:carries])}


def _kept(items: Sequence[_T], is_kept: Sequence[bool]) -> list[_T]:
    return [item for item, keep in zip(items, is_kept, strict=True) if keep]
