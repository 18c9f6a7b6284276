"""Rules for loops, branches and failures."""

import collections
from collections.abc import Mapping, Sequence

from jaxkern._fuse import arrays, folding
from jaxkern._fuse.arrays import Array
from jaxkern._fuse.builder import Indices, ravel
from jaxkern._fuse.cost import elements_of
from jaxkern._fuse.graph import Node, Region, Value, walk
from jaxkern._fuse.ir import BOOL, FALSE, INT, Buffer, Constant, Index, Scalar, Space
from jaxkern._fuse.lowering import Lowering, rule
from jaxkern._fuse.rules.shapes import stacked

_MAX_UNROLLED_STEPS = 16

# What holds an array across steps or branches: a buffer, or a variable for each element.
_Slot = Buffer | list[Buffer]


def _variables(like: Value | Array) -> list[Buffer]:
    return [Buffer((), like.dtype, Space.REGISTERS) for _ in range(like.size)]


def _buffers(slots: Sequence[_Slot]) -> list[Buffer]:
    return [slot for slot in slots if isinstance(slot, Buffer)]


def _read(lowering: Lowering, slots: Sequence[_Slot], values: Sequence[Value]) -> list[Array]:
    builder = lowering.builder
    return [
        arrays.stored(builder, slot, value.shape)
        if isinstance(slot, Buffer)
        else arrays.replicated(builder, value, [builder.load(variable) for variable in slot])
        for slot, value in zip(slots, values, strict=True)
    ]


def _assign(lowering: Lowering, slots: Sequence[_Slot], sources: Sequence[Array]) -> None:
    """Writes all slots as if at once: a source may read any of them."""
    pending: dict[Buffer, Array] = {}
    for slot, x in zip(slots, sources, strict=True):
        if isinstance(slot, list):
            for variable, scalar in zip(slot, arrays.scalars_of(x), strict=True):
                lowering.builder.store(variable, scalar)
        elif x.buffer is not slot:
            pending[slot] = x if x.reads.get(slot, True) else lowering.materialize(x)

    def readers(buffer: Buffer) -> list[Buffer]:
        return [other for other, x in pending.items() if other is not buffer and buffer in x.reads]

    while pending:
        buffer = min(pending, key=lambda buffer: sum(other.size for other in readers(buffer)))
        pending |= {other: lowering.materialize(pending[other]) for other in readers(buffer)}
        lowering.store(pending.pop(buffer), buffer)


def _carries(lowering: Lowering, initial: Sequence[Array], others: Sequence[Array]) -> list[_Slot]:
    """Slots that hold `initial`, for a loop that also reads `others`."""
    slots: list[_Slot] = []
    for i, x in enumerate(initial):
        if lowering.is_small(x):
            slots.append([lowering.builder.variable(scalar) for scalar in arrays.scalars_of(x)])
        else:
            slots.append(lowering.acquire(x, [*others, *initial[i + 1 :]]))
    return slots


def _captured(lowering: Lowering, node: Node, operands: Sequence[Array]) -> dict[Value, Array]:
    """What a loop reads at every step."""
    pairs = zip(node.captures, operands[len(node.inputs) :], strict=True)
    return {value: x if x.is_replicated else lowering.cheap(x) for value, x in pairs}


def _bound(
    region: Region, arguments: Sequence[Array], captured: Mapping[Value, Array]
) -> dict[Value, Array]:
    return {**captured, **dict(zip(region.arguments, arguments, strict=True))}


@rule("scan")
def _scan(lowering: Lowering, node: Node, *operands: Array) -> list[Array]:
    builder, (body,) = lowering.builder, node.regions
    length, count = node.params["length"], node.params["carries"]
    initial, series = operands[:count], operands[count : len(node.inputs)]
    if length == 0:
        return [*initial, *map(arrays.zeros, node.outputs[count:])]
    captured = _captured(lowering, node, operands)
    if _should_unroll(lowering, body, length):
        return _unrolled_scan(lowering, node, initial, series, captured)

    # A step would otherwise select its row from among all of them.
    series = tuple(lowering.cheap(x) if x.is_replicated else x for x in series)
    slots = _carries(lowering, initial, [*series, *captured.values()])
    stacks = [lowering.allocate(value) for value in node.outputs[count:]]
    for stack in stacks:
        stack.is_series = True
    with builder.loop(length) as counter:
        step = length - 1 - counter if node.params["reverse"] else counter
        arguments = _read(lowering, slots, node.outputs[:count])
        arguments += [lowering.row_of_series(x, step) for x in series]
        results = lowering.lower(body, _bound(body, arguments, captured), _buffers(slots))
        for stack, x in zip(stacks, results[count:], strict=True):
            _store_row(lowering, x, stack, step)
        _assign(lowering, slots, results[:count])
    return _read(lowering, [*slots, *stacks], node.outputs)


def _store_row(lowering: Lowering, x: Array, stack: Buffer, step: Index) -> None:
    def offset_of(indices: Indices) -> Index:
        return ravel((step, *indices), stack.shape)

    lowering.store(x, stack, offset_of)


def _should_unroll(lowering: Lowering, body: Region, length: int) -> bool:
    """Unrolling makes the counter a constant, and so the masks and indices of a small solve."""
    if length > _MAX_UNROLLED_STEPS or not all(map(lowering.is_small, body.results)):
        return False
    has_loops = any(inner.name == "while" for inner in walk(body))
    return not has_loops and length * elements_of(body) <= 10 * lowering.layout.max_unrolled


def _unrolled_scan(
    lowering: Lowering,
    node: Node,
    carries: Sequence[Array],
    series: Sequence[Array],
    captured: Mapping[Value, Array],
) -> list[Array]:
    (body,), count, steps = node.regions, len(carries), range(node.params["length"])
    rows = {}
    for step in reversed(steps) if node.params["reverse"] else steps:
        arguments = [*carries, *(arrays.row(x, step) for x in series)]
        results = lowering.lower(body, _bound(body, arguments, captured))
        carries, rows[step] = results[:count], results[count:]
    stacks = [
        stacked(lowering, output, [rows[step][i] for step in steps], axis=0)
        for i, output in enumerate(node.outputs[count:])
    ]
    return [*carries, *stacks]


@rule("while")
def _while(lowering: Lowering, node: Node, *operands: Array) -> list[Array]:
    builder, (condition, body) = lowering.builder, node.regions
    captured = _captured(lowering, node, operands)
    counter = _short_counter(lowering, node, operands)
    slots = _carries(lowering, operands[: len(node.inputs)], list(captured.values()))

    def goes_on(carries: Sequence[Array]) -> Scalar:
        (result,) = lowering.lower(condition, _bound(body, carries, captured))
        # After a failure the values mean nothing, and might never end the loop.
        return builder.all([result[()], _has_not_failed(lowering)])

    def step(carries: Sequence[Array]) -> None:
        _assign(
            lowering, slots, lowering.lower(body, _bound(body, carries, captured), _buffers(slots))
        )

    if counter:
        position, values = counter
        for value in values:
            carries = _read(lowering, slots, node.outputs)
            constant = Constant.of(value, carries[position].dtype)
            is_due = builder.compute("eq", BOOL, carries[position][()], constant)
            carries[position] = arrays.replicated(builder, carries[position], [constant])
            with builder.branch(builder.all([is_due, goes_on(carries)])):
                step(carries)
    else:
        with builder.loop(lowering.layout.max_while_steps):
            carries = _read(lowering, slots, node.outputs)
            builder.break_unless(goes_on(carries))
            step(carries)
    return _read(lowering, slots, node.outputs)


def _short_counter(
    lowering: Lowering, node: Node, initial: Sequence[Array]
) -> tuple[int, range] | None:
    """A carry that counts up to a small limit, as a Runge-Kutta stage does, and its values.

    With a copy of the body for each value, what it indexes is constant.
    """
    condition, body = node.regions
    producers = {
        x: inner for region in node.regions for inner in region.nodes for x in inner.outputs
    }
    limits, pending = {}, list(condition.results)
    while pending:
        if not (test := producers.get(pending.pop())) or any(x.shape for x in test.inputs):
            continue
        if (
            test.name in ("and", "reduce_or", "convert_element_type")
            and test.inputs[0].dtype == BOOL
        ):
            pending += test.inputs
        elif test.name == "lt" and test.inputs[1].constant is not None:
            limits[test.inputs[0]] = test.inputs[1].constant
    uses = collections.Counter(x for inner in walk(body) for x in inner.inputs)
    for position, carry in sorted(enumerate(body.arguments), key=lambda pair: -uses[pair[1]]):
        update = producers.get(body.results[position])
        if (
            carry not in limits
            or not update
            or update.name != "add"
            or update.inputs[0] is not carry
        ):
            continue
        bounds = folding.bounds_of(initial[position][()])
        if bounds and update.inputs[1].constant == 1 and carry.dtype.kind == "i":
            values = range(bounds[0], int(limits[carry]))
            return (position, values) if _should_unroll(lowering, body, len(values)) else None
    return None


@rule("cond")
def _cond(lowering: Lowering, node: Node, which: Array, *operands: Array) -> list[Array]:
    builder = lowering.builder
    captured = dict(zip(node.captures, operands, strict=True))
    unneeded = lowering.unneeded_buffers(operands)
    number = builder.clamp(which[()], len(node.regions) - 1)
    branches = []
    for i, region in enumerate(node.regions):
        if (is_taken := builder.in_range(number - i, 1)) != FALSE:
            with builder.branch(is_taken) as scope:
                branches.append((scope, lowering.lower(region, captured, unneeded)))

    slots: list[_Slot] = []
    for i, output in enumerate(node.outputs):
        # An array that a branch passes on, or updates in place, stays where it is.
        kept = next((own[i].buffer for _, own in branches if own[i].buffer in unneeded), None)
        if lowering.is_small(output):
            slots.append(_variables(output))
        elif kept:
            kept.is_series = False
            slots.append(kept)
            unneeded.remove(kept)
        else:
            slots.append(lowering.allocate(output))
    for scope, results in branches:
        with builder.inside(scope):
            _assign(lowering, slots, results)
    return _read(lowering, slots, node.outputs)


@rule("fail")
def _fail(lowering: Lowering, node: Node, *operands: Array) -> list[Array]:
    """Records the first failure, with what its callback would have been given."""
    builder, records = lowering.builder, lowering.failure_records
    assert lowering.failure
    with builder.branch(_has_not_failed(lowering)):
        builder.store(lowering.failure, Constant.of(list(records).index(node) + 1, INT))
        for x, record in zip(operands, records[node], strict=True):
            lowering.store(x, record)
    return list(map(arrays.zeros, node.outputs))


@rule("after_failure")
def _after_failure(lowering: Lowering, node: Node, *operands: Array) -> list[Array]:
    return list(map(arrays.zeros, node.outputs))


def _has_not_failed(lowering: Lowering) -> Scalar:
    zero = Constant.of(0, INT)
    failure = lowering.builder.load(lowering.failure) if lowering.failure else zero
    return lowering.builder.compute("eq", BOOL, failure, zero)
