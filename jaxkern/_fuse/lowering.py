"""Lowers a graph to the loop IR: decides which arrays are stored, and divides loops over lanes."""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxkern._fuse import arrays, ir
from jaxkern._fuse.arrays import Array
from jaxkern._fuse.builder import Builder, Indices, ravel
from jaxkern._fuse.graph import Node, Region, Shape, Value, walk
from jaxkern._fuse.ir import Buffer, Constant, Index, Scalar, Space
from jaxkern._fuse.layout import Layout

# From the lowering, a node and its operands to its outputs.
Rule = Callable[..., Sequence[Array]]
RULES: dict[str, Rule] = {}
# For some rules, a function that says why a node cannot be lowered, if there is a reason.
CHECKS: dict[str, Callable[[Node], str | None]] = {}
_KEEP_OFFSETS = {"reshape", "squeeze"}  # `element_rule` adds others.

_CHEAP = 4  # Instructions. Computing such an element again costs no more than storing it.
_BULKY_BYTES, _CHEAP_IF_BULKY = 8 << 10, 12  # Storing so much leaves room for few items at once.
_MAX_LAZY_COST = 128  # Bounds the work of arrays that use an operand twice.
_MAX_LAZY_DEPTH = 24  # Bounds Python's recursion.
_F = TypeVar("_F", bound=Callable[..., Any])


def rule(*names: str, check: Callable[[Node], str | None] | None = None) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        RULES.update(dict.fromkeys(names, function))
        if check:
            CHECKS.update(dict.fromkeys(names, check))
        return function

    return register


def element_rule(
    *names: str,
    cost: int = 0,
    keeps_offsets: bool = False,
    repeats_operands: bool = False,
    check: Callable[[Node], str | None] | None = None,
) -> Callable[[_F], _F]:
    """For a function `(builder, node, indices, *operands)` that gives an element of the output."""

    _KEEP_OFFSETS.update(names if keeps_offsets else ())

    def register(element: _F) -> _F:
        @rule(*names, check=check)
        def lower(lowering: Lowering, node: Node, *operands: Array) -> list[Array]:
            (output,) = node.outputs
            if repeats_operands and not lowering.is_small(output):
                operands = tuple(lowering.cheap(x) if x.size < output.size else x for x in operands)

            def at(indices: Indices) -> Scalar:
                return element(lowering.builder, node, indices, *operands)

            return [arrays.lazy(output, at, operands, cost, keeps_offsets)]

        return element

    return register


@dataclasses.dataclass
class _Frame:
    """The state of the region that is being lowered.

    Attributes:
      arrays: the values that later nodes or the results need.
      owned: the buffers that nothing outside the region will read as they are now.
    """

    arrays: dict[Value, Array]
    owned: set[Buffer]


class Lowering:
    """What the rules share.

    Attributes:
      failure: a variable that is 0, or the number of the `fail` node that the item reached first.
      failure_records: for each `fail` node, the outputs that get its operands.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.builder = Builder(layout.lanes)
        self.failure: Buffer | None = None
        self.failure_records: dict[Node, list[Buffer]] = {}
        self._frame = _Frame({}, set())
        self._constants: dict[Value, Array] = {}

    def lower(
        self, region: Region, bound: Mapping[Value, Array], owned: Collection[Buffer] = ()
    ) -> list[Array]:
        """The results of a region, which may overwrite the buffers that it is told it owns."""
        users = collections.Counter(x for node in region.nodes for x in set(node.operands))
        users.update(region.results)
        outer, self._frame = self._frame, _Frame({}, set(owned))
        live, together = self._frame.arrays, _read_in_one_loop(region)

        def bind(pairs: Iterable[tuple[Value, Array]]) -> None:
            live.update({x: self._placed(y, users[x], x in together) for x, y in pairs if users[x]})

        bind(bound.items())
        for node in region.nodes:
            operands = list(map(self._array_of, node.operands))
            for value in set(node.operands):
                users[value] -= 1
                if not users[value]:
                    live.pop(value, None)
            bind(zip(node.outputs, RULES[node.name](self, node, *operands), strict=True))
        results = list(map(self._array_of, region.results))
        self._frame = outer
        return results

    # What is stored

    def is_small(self, x: Array | Value) -> bool:
        return x.size <= self.layout.max_replicated

    def allocate(self, like: Array | Value) -> Buffer:
        buffer = Buffer(like.shape, like.dtype)
        self._frame.owned.add(buffer)
        return buffer

    def copy(self, x: Array) -> Buffer:
        buffer = self.allocate(x)
        self.store(x, buffer)
        return buffer

    def materialize(self, x: Array) -> Array:
        return arrays.stored(self.builder, self.copy(x), x.shape)

    def cheap(self, x: Array) -> Array:
        """`x`, in a form whose elements may be read many times."""
        return self.materialize(x) if x.cost > _CHEAP and x.size else x

    def row_of_series(self, x: Array, step: Index) -> Array:
        """It comes from global memory, so lanes that each need all of it copy it together first."""
        row = arrays.row(x, step)
        is_shared = self.layout.lanes > 1 and x.buffer
        return dataclasses.replace(row, cost=_CHEAP + 1) if is_shared else row

    def acquire(self, x: Array, others: Iterable[Array] = ()) -> Buffer:
        """A buffer that holds `x`, and that may be overwritten while `others` are read."""
        buffer, live = x.buffer, self._frame.arrays
        if buffer and buffer in self._frame.owned and not any(buffer in y.reads for y in others):
            readers = [value for value, array in live.items() if buffer in array.reads]
            if sum(value.size for value in readers) < x.size:
                live.update({value: self.materialize(live[value]) for value in readers})
                buffer.is_series = False
                return buffer
        return self.copy(x)

    def unneeded_buffers(self, operands: Iterable[Array]) -> set[Buffer]:
        """The buffers of a node's operands that nothing reads after it."""
        buffers = {x.buffer for x in operands if x.buffer and x.buffer in self._frame.owned}
        return buffers.difference(*(x.reads for x in self._frame.arrays.values()))

    def _placed(self, x: Array, users: int, is_read_in_one_loop: bool) -> Array:
        if x.size == 0:
            return arrays.zeros(x)
        if self.is_small(x):
            return arrays.replicate(self.builder, x)
        if x.cost > _MAX_LAZY_COST or x.depth > _MAX_LAZY_DEPTH:
            return self.materialize(x)
        if users == 1 or x.buffer:
            return x
        if is_read_in_one_loop:
            return arrays.shared(self.builder, x, users)
        is_bulky = x.size * x.dtype.itemsize * self.layout.cohort_size > _BULKY_BYTES
        return (
            x if is_bulky and self.layout.lanes > 1 and x.cost <= _CHEAP_IF_BULKY else self.cheap(x)
        )

    def _array_of(self, value: Value) -> Array:
        if value.constant is None:
            return self._frame.arrays[value]
        if value not in self._constants:
            self._constants[value] = arrays.constant(self.builder, value.constant)
        return self._constants[value]

    # Loops. Each is a generator that must be run to its end.

    def iterate(self, count: int, cost: int) -> Iterator[Index]:
        """Counts in every lane. It is unrolled if steps of this cost make little code."""
        if count <= 1 or count * (cost + 1) <= self.layout.max_unrolled:
            yield from range(count)
        else:
            with self.builder.loop(count) as counter:
                yield counter

    def distribute(self, shape: Shape, cost: int) -> Iterator[Indices]:
        """Gives the element or the row at offset `i` to lane `i % lanes`."""
        builder, lanes = self.builder, self.layout.lanes
        if lanes == 1:
            with builder.parallel():
                yield from self.iterate_over(shape, cost)
            return
        rank = len(shape) - self.layout.row_rank(shape)
        rows, row = shape[:rank], shape[rank:]
        passes, rest = divmod(math.prod(rows), lanes)

        def in_row(offset: Index) -> Iterator[Indices]:
            first = builder.unravel(offset, rows)
            return ((*first, *last) for last in np.ndindex(*row))

        with builder.parallel():
            for i in self.iterate(passes, cost * math.prod(row)):
                yield from in_row(builder.lane + i * lanes)
            if rest:
                with builder.if_below(builder.lane, rest) as lane:
                    yield from in_row(lane + passes * lanes)

    def iterate_over(self, shape: Shape, cost: int) -> Iterator[Indices]:
        """Visits every element in every lane, with a loop for each axis."""
        if not shape:
            yield ()
        elif 0 not in shape:
            for index in self.iterate(shape[0], cost * math.prod(shape[1:])):
                yield from ((index, *rest) for rest in self.iterate_over(shape[1:], cost))

    def store(
        self, x: Array, buffer: Buffer, offset_of: Callable[[Indices], Index] | None = None
    ) -> None:
        """Writes each element of `x` to its own offset, or to `offset_of` its indices."""
        cost = 0 if x.is_replicated else x.cost + 1
        for indices in self.distribute(x.shape, cost):
            offset = offset_of(indices) if offset_of else ravel(indices, x.shape)
            self.builder.store(buffer, x[indices], offset)


def _read_in_one_loop(region: Region) -> set[Value]:
    """The values that flow only into one later value, each element into that at its own offset."""
    ends = {x: x for x in region.results}
    for node in reversed(region.nodes):
        output = node.outputs[0]
        for x in node.operands:
            is_aligned = node.name in _KEEP_OFFSETS and x.size == output.size
            end = ends.get(output, output) if is_aligned else x
            ends[x] = end if ends.get(x, end) is end else x
    return {x for x, end in ends.items() if end is not x}


def lower(function: Region, layout: Layout, summed: Collection[int]) -> ir.Kernel:
    """The kernel for a function, whose results at the positions `summed` are summed over items.

    If it has `fail` nodes, the outputs go on with the number of the one that was reached, counted
    from 1, and then the operands of each.
    """
    failures = [node for node in walk(function) if node.name == "fail"]
    lowering = Lowering(layout)
    builder = lowering.builder
    inputs = [Buffer(x.shape, x.dtype, Space.INPUT) for x in function.arguments]
    if failures:
        lowering.failure = builder.variable(Constant.of(0, ir.INT))
    for node in failures:
        zeros = map(arrays.zeros, node.inputs)
        lowering.failure_records[node] = [_write_output(lowering, x) for x in zeros]

    arguments = [arrays.stored(builder, buffer, buffer.shape) for buffer in inputs]
    results = lowering.lower(function, dict(zip(function.arguments, arguments, strict=True)))
    outputs = [
        _write_output(lowering, x, Space.SUM if i in summed else Space.OUTPUT)
        for i, x in enumerate(results)
    ]
    if lowering.failure:
        status = arrays.full(Value((), ir.INT), builder.load(lowering.failure))
        outputs.append(_write_output(lowering, status))
        outputs += [record for own in lowering.failure_records.values() for record in own]
    return ir.Kernel(layout.lanes, builder.lane, inputs, outputs, builder.prologue, builder.body)


def _write_output(lowering: Lowering, x: Array, space: Space = Space.OUTPUT) -> Buffer:
    if space == Space.OUTPUT and x.buffer and x.buffer.is_series:
        x.buffer.is_series = False  # The scan writes straight to the output, but only to one.
        x.buffer.space = space
        return x.buffer
    buffer = Buffer(x.shape, x.dtype, space)
    lowering.store(x, buffer)
    return buffer
