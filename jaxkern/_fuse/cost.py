"""Estimates a graph's time on a GPU for each layout, and in XLA.

The figures are rough. They only have to rank choices that differ by large factors.
"""

import dataclasses
import math
from collections.abc import Container

import numpy as np
from jax import lax

from jaxkern._fuse import cpp
from jaxkern._fuse.graph import Node, Region, Value, walk
from jaxkern._fuse.layout import WARP, Layout

_LANES = (2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
_THREAD_PREFERENCE = 1.3  # Lanes must gain this much: a thread's time is the surer estimate.
_MAX_TIMED, _MAX_TIMED_RATIO = 6, 5  # How many layouts are tuned, and how slow each may seem.
_MANY_OPERATIONS = 2000  # As in a physics step, whose arrays have a row for each body.
_WHILE_STEPS = 32  # A guess, for a loop whose length depends on the data.

MULTIPROCESSORS = 132  # A large card has this many.
SHARED_BYTES, REGISTERS = 228 << 10, 2**16  # Each multiprocessor has these.
_SCHEDULERS = 4 * MULTIPROCESSORS  # Each issues an instruction for one warp in a cycle.
_CYCLES_PER_INSTRUCTION = 2.5  # For a warp that has a scheduler to itself.
_CYCLES_PER_BARRIER = 60  # With the trip through shared memory that it guards.
_CYCLES_PER_SHUFFLE = 25
_INSTRUCTIONS_PER_EXCHANGE = 16  # The addresses, stores and barrier by which lanes share a result.
_MAX_REGISTERS = 96  # Elements of one array that a lane can keep in registers.
_MAX_SHARED_BYTES = 64 << 10  # Of one array, for one warp or block.
_MEMORY_PENALTY = 4  # For an instruction whose operands come from global or local memory.

_CYCLES_PER_LAUNCH = 3500
_BYTES_PER_CYCLE = 1500
_MATMUL_TERMS_PER_CYCLE = 50_000  # On tensor cores.

_PRODUCTS = ("dot_general", "conv_general_dilated")
_UPDATES = ("scatter", "dynamic_update_slice")  # Their results are always stored.
_MOVES = (
    "broadcast_in_dim reshape squeeze transpose rev slice split unstack iota stack concatenate"
    " reduce_precision optimization_barrier bitcast_convert_type random_wrap random_unwrap"
)
_SINGLE = (
    "add sub mul neg abs max min and or xor not lt le gt ge eq ne square real imag conj complex"
    " select_n convert_element_type integer_pow is_finite floor ceil round sign clamp"
    " shift_left shift_right_logical shift_right_arithmetic pad tile gather dynamic_slice"
)
_INSTRUCTIONS = {
    **dict.fromkeys(_MOVES.split(), 0),
    **dict.fromkeys(_SINGLE.split(), 1),
    **dict.fromkeys(("sin", "cos", "tan", "pow", "atan2", "log", "log1p", "tanh"), 20),
    **dict.fromkeys(cpp.SPECIAL_FUNCTIONS, 100),
    "threefry2x32": 80,
}
_OTHER_INSTRUCTIONS = 8


def instructions_of(name: str) -> int:
    """For one element of an elementwise primitive."""
    return _INSTRUCTIONS.get(name, _OTHER_INSTRUCTIONS)


def elements_of(region: Region, among: Container[Value] | None = None) -> int:
    """How many scalar operations a region has once all of its loops are unrolled."""
    return sum(
        node.params.get("length", 1) * sum(elements_of(inner, among) for inner in node.regions)
        if node.regions
        else math.prod(extents_of(node)) * (instructions_of(node.name) > 0)
        for node in region.nodes
        if among is None or any(x in among for x in node.outputs)
    )


def largest_matmul(function: Region) -> int:
    """In multiplications."""
    products = (node for node in walk(function) if node.name in _PRODUCTS)
    return max((math.prod(extents_of(node)) for node in products), default=0)


@dataclasses.dataclass(frozen=True)
class Choice:
    """`reason` completes a sentence after "because". So does `loses`, if XLA is faster still."""

    layout: Layout
    reason: str
    loses: str | None = None


def _estimates(function: Region, items: int) -> dict[Layout, float]:
    """In cycles, from the least."""
    widest = max((math.prod(extents_of(node)) for node in walk(function)), default=1)
    layouts = [Layout.of(lanes) for lanes in (1, *_LANES) if lanes <= max(widest, 1)]
    if sum(1 for _ in walk(function)) > _MANY_OPERATIONS:
        layouts += [Layout.by_rows(x.lanes) for x in layouts[1:]]
    cycles = {layout: fused_cycles(function, layout, items) for layout in layouts}
    return dict(sorted(cycles.items(), key=lambda pair: pair[1]))


def choose_layout(function: Region, items: int) -> Choice:
    thread, cycles = Layout.of(1), _estimates(function, items)
    best = next(iter(cycles))
    reason = f"a single thread would take about {cycles[thread] / cycles[best]:.2g} times as long"
    if cycles[thread] <= _THREAD_PREFERENCE * cycles[best]:
        best, reason = thread, "more threads would have too little to share"
    if cycles[best] <= xla_cycles(function, items):
        return Choice(best, reason)
    return Choice(
        best, reason, "an item is so large that XLA's kernels, on the whole card, are faster"
    )


def candidates(function: Region, items: int) -> list[Layout]:
    """The layouts that are worth timing."""
    cycles = _estimates(function, items)
    likely = [x for x in cycles if cycles[x] <= _MAX_TIMED_RATIO * min(cycles.values())]
    return likely[:_MAX_TIMED]


def fused_cycles(function: Region, layout: Layout, items: int) -> float:
    instructions, waits = _lane_cost(function, layout)
    warps = math.ceil(items * layout.lanes / WARP)
    one_warp = instructions * _CYCLES_PER_INSTRUCTION + waits
    all_warps = instructions * warps / _SCHEDULERS
    return _CYCLES_PER_LAUNCH + math.hypot(one_warp * _waves(function, layout, items), all_warps)


def _waves(function: Region, layout: Layout, items: int) -> float:
    """How many times over the items fill the card's shared memory. What overflows it is slower."""
    updated = [_bytes(x.outputs) for x in walk(function) if x.name.startswith(_UPDATES)]
    each = 2 * max(updated, default=0) * (layout.lanes > 1)
    if each > (room := _MAX_SHARED_BYTES // layout.cohort_size):
        each = room * _MEMORY_PENALTY
    return max(items * each / (MULTIPROCESSORS * SHARED_BYTES), 1)


def xla_cycles(region: Region, items: int) -> float:
    """A kernel for each reduction, product, gather or scatter, and one for all the rest."""
    cycles = float(_CYCLES_PER_LAUNCH)
    for node in region.nodes:
        outputs, terms = extents_of(node)
        if node.regions:
            cycles += _steps(node) * sum(xla_cycles(inner, items) for inner in node.regions)
        elif node.name in _PRODUCTS:
            cycles += _CYCLES_PER_LAUNCH + items * outputs * terms / _MATMUL_TERMS_PER_CYCLE
            cycles += items * _bytes(node.outputs) / _BYTES_PER_CYCLE
        elif node.name.startswith(("scatter", "gather")):
            cycles += _CYCLES_PER_LAUNCH + 2 * items * _bytes(node.outputs) / _BYTES_PER_CYCLE
        else:
            cycles += _CYCLES_PER_LAUNCH * (terms > 1)
            cycles += items * outputs * terms * instructions_of(node.name) / (WARP * _SCHEDULERS)
    return cycles + 2 * items * _bytes(_carried(region)) / _BYTES_PER_CYCLE


def _carried(region: Region) -> list[Value]:
    return [result for result in region.results if result.constant is None]


def _bytes(values: list[Value]) -> int:
    return sum(x.size * x.dtype.itemsize for x in values)


def _steps(node: Node) -> int:
    return _WHILE_STEPS if node.name == "while" else node.params.get("length", 1)


def extents_of(node: Node) -> tuple[int, int]:
    """How many elements a node computes side by side, and the terms in sequence of each."""
    outputs = max(x.size for x in node.outputs)
    if node.regions or not outputs:
        return 1, 1
    if node.name == "dot_general":
        summed = node.params["dimension_numbers"][0][0]
        return outputs, math.prod(node.inputs[0].shape[axis] for axis in summed)
    if node.name == "conv_general_dilated":
        filters, axes = node.inputs[1], node.params["dimension_numbers"][1]
        return outputs, filters.size // filters.shape[axes[0]]
    if node.name.startswith("reduce_"):
        return outputs, node.inputs[0].size // outputs
    if node.name.startswith("cum"):
        length = node.inputs[0].shape[node.params["axis"]]
        return outputs // length, length
    if node.name == "dynamic_update_slice":
        return node.inputs[1].size, 1
    if node.name.startswith("scatter"):
        updates = node.inputs[2]
        window = math.prod(updates.shape[axis] for axis in node.params["dimension_numbers"][0])
        return (
            (updates.size, 1)
            if has_distinct_targets(node)
            else (window, updates.size // max(window, 1))
        )
    return outputs, 1


def has_distinct_targets(scatter: Node) -> bool:
    """Whether no two of its updates can go to one element."""
    if scatter.params["mode"] == lax.GatherScatterMode.CLIP:
        return False
    starts, (_, collapsed, indexed, *_) = (
        scatter.inputs[1].constant,
        scatter.params["dimension_numbers"],
    )
    if starts is not None and starts.size and set(indexed) <= set(collapsed):
        rows = starts.reshape(-1, starts.shape[-1])
        return len(np.unique(rows, axis=0)) == len(rows)
    return scatter.params["unique_indices"]


def _lane_cost(region: Region, layout: Layout) -> tuple[float, float]:
    """The instructions of one lane, and the cycles for which it waits on others."""
    instructions = waits = 0.0
    for node in region.nodes:
        for inner in node.regions:
            own_instructions, own_waits = _lane_cost(inner, layout)
            instructions += _steps(node) * own_instructions
            waits += _steps(node) * own_waits
        if not node.regions:
            own_instructions, own_waits = _node_cost(node, layout)
            instructions += own_instructions
            waits += own_waits
    stored = sum(_elements_per_lane(x.size, layout) for x in region.results)
    return instructions + stored / 2, waits


def _elements_per_lane(size: int, layout: Layout) -> int:
    return size if size <= layout.max_replicated else -(-size // layout.lanes)


def _node_cost(node: Node, layout: Layout) -> tuple[float, float]:
    outputs, terms = extents_of(node)
    is_elementwise = node.name in cpp.PRIMITIVES or node.name in _INSTRUCTIONS
    is_serial = node.name.startswith(("cum", "scatter"))
    is_small = all(x.size <= layout.max_replicated for x in node.outputs)
    split = 1 if is_serial else layout.lanes_per_output(outputs, terms)
    rounds = outputs if is_small else -(-outputs // layout.lanes)
    shape = node.outputs[0].shape
    if (rank := layout.row_rank(shape)) and not is_small and not is_serial:
        width = math.prod(shape[-rank:])
        rounds = -(-outputs // (width * layout.lanes)) * width
    own_terms = -(-terms // (layout.lanes if layout.splits_over_warps(outputs, terms) else split))
    instructions: float = rounds * own_terms * (instructions_of(node.name) if is_elementwise else 1)

    largest = max(x.size for x in node.inputs + node.outputs)
    if node.name in ("gather", "dynamic_slice", "dynamic_update_slice"):
        largest = outputs
    if layout.lanes == 1:
        return instructions * (_MEMORY_PENALTY if largest > _MAX_REGISTERS else 1), 0
    if largest <= layout.max_replicated:
        return instructions, 0
    if 4 * outputs * layout.cohort_size > _MAX_SHARED_BYTES:
        instructions *= _MEMORY_PENALTY
    elif rounds * own_terms > _MAX_REGISTERS:
        instructions *= 3  # Operands come from shared memory, where a warp's load takes 4 issues.
    elif not is_elementwise:
        instructions *= 1.5
    row = shape[-1] if len(shape) > 1 and not rank else 1
    if row % layout.lanes and layout.lanes % row:
        instructions *= 2  # A lane's column differs from one of its elements to the next.
    if is_elementwise and node.name not in ("gather", "dynamic_slice"):
        return instructions, 0
    shuffles = split.bit_length() - 1
    waits = shuffles * _CYCLES_PER_SHUFFLE + _CYCLES_PER_BARRIER * (not is_small)
    return instructions + 4 * rounds * shuffles + _INSTRUCTIONS_PER_EXCHANGE, waits
