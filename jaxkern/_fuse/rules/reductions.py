"""Rules that combine elements: reductions, running ones, matrix products and convolutions.

A lane computes whole elements of the output if there are enough of them. Otherwise up to 32
neighbouring lanes share each element's terms, and combine their parts with shuffles.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkern._fuse import arrays, cpp
from jaxkern._fuse.arrays import Array
from jaxkern._fuse.builder import Builder, Indices, ravel
from jaxkern._fuse.graph import Node, Shape, Value
from jaxkern._fuse.ir import Buffer, Constant, Index, Scalar
from jaxkern._fuse.layout import WARP, WIDE_LOAD
from jaxkern._fuse.lowering import Lowering, rule
from jaxkern._fuse.rules.shapes import dilated_element_or
from jaxkern._primitive import accum_dtype

_OPS = {
    "sum": "add",
    "prod": "mul",
    "logsumexp": "logaddexp",
    **{name: name for name in ("max", "min", "and", "or", "xor")},
}
_ACCUMULATORS = 4  # Independent chains of additions, which hide the latency of each.
_MAX_FLOAT32_TERMS = 256  # In one chain. Longer ones lose digits, so they are kept in float64.


@dataclasses.dataclass(frozen=True)
class _Reduction:
    """`output[i] = op(term(i, j) for j in extents)`, where a term takes `cost` instructions."""

    op: str
    output: Value
    extents: Shape
    term: Callable[[Indices, Indices], Scalar]
    cost: int

    @property
    def count(self) -> int:
        return math.prod(self.extents)


def _working_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(accum_dtype(dtype)) if cpp.kind_of(dtype) == "f" else dtype


def _on(op: str, dtype: np.dtype) -> str:
    return {"add": "or", "mul": "and"}.get(op, op) if cpp.kind_of(dtype) == "b" else op


def _identity(op: str, dtype: np.dtype) -> Constant:
    value: Any = op == "mul"
    if op == "and" or (op == "min" and cpp.kind_of(dtype) == "b"):
        value = ~np.zeros((), dtype)
    elif op in ("max", "min") and cpp.kind_of(dtype) == "i":
        value = jnp.iinfo(dtype).max if op == "min" else jnp.iinfo(dtype).min
    elif op in ("max", "min", "logaddexp") and cpp.kind_of(dtype) == "f":
        value = np.inf if op == "min" else -np.inf
    return Constant.of(value, dtype)


def _reduce(lowering: Lowering, reduction: _Reduction) -> Array:
    builder, layout, output = lowering.builder, lowering.layout, reduction.output
    if reduction.count == 0:
        return arrays.full(output, _identity(reduction.op, output.dtype))
    # The lanes' products of complex numbers could differ in their last bits.
    can_split = reduction.op != "mul" or cpp.kind_of(output.dtype) != "c"
    if can_split and layout.splits_over_warps(output.size, reduction.count):
        return _reduce(lowering, _within_each_warp(lowering, reduction))
    split = layout.lanes_per_output(output.size, reduction.count) if can_split else 1
    worker, part = builder.divmod(builder.lane, split)
    work = -(-reduction.count // split) * (reduction.cost + 1)

    def partial_result(indices: Indices) -> Scalar:
        return _accumulate(lowering, reduction, indices, part, split)

    def finished(total: Scalar) -> Scalar:
        return builder.convert(_butterfly(builder, reduction.op, total, split), output.dtype)

    is_short = split > 1 or output.size == 1 or output.size * work <= 2 * layout.max_unrolled
    if lowering.is_small(output) and is_short:
        with builder.parallel():
            scalars = [finished(partial_result(indices)) for indices in np.ndindex(*output.shape)]
        return arrays.replicated(builder, output, scalars)

    buffer = lowering.allocate(output)
    if split == 1:
        for indices in lowering.distribute(output.shape, work):
            builder.store(buffer, finished(partial_result(indices)), ravel(indices, output.shape))
    else:
        with builder.parallel():
            # Lanes with no element must take part in the shuffles too.
            total = builder.variable(Constant.of(0, _sum_dtype(reduction, split)))
            with builder.if_below(worker, output.size) as offset:
                builder.store(total, partial_result(builder.unravel(offset, output.shape)))
            result = finished(builder.load(total))
            with builder.if_below(worker, output.size) as offset, builder.if_below(part, 1):
                builder.store(buffer, result, offset)
    return arrays.stored(builder, buffer, output.shape)


def _within_each_warp(lowering: Lowering, reduction: _Reduction) -> _Reduction:
    """Has each warp of a block combine its share of the terms, and returns what is left to do."""
    builder, lanes, output = lowering.builder, lowering.layout.lanes, reduction.output
    warp, lane_in_warp = builder.divmod(builder.lane, WARP)
    parts = lowering.allocate(Value((*output.shape, lanes // WARP), _sum_dtype(reduction, lanes)))
    with builder.parallel():
        for indices in np.ndindex(*output.shape):
            total = _accumulate(lowering, reduction, indices, builder.lane, lanes)
            total = _butterfly(builder, reduction.op, total, WARP)
            with builder.if_below(lane_in_warp, 1):
                builder.store(parts, total, ravel((*indices, warp), parts.shape))

    def term(indices: Indices, position: Indices) -> Scalar:
        return builder.load(parts, ravel(indices + position, parts.shape))

    return _Reduction(reduction.op, output, parts.shape[-1:], term, cost=1)


def _butterfly(builder: Builder, op: str, total: Scalar, lanes: int) -> Scalar:
    """Combines the totals of neighbouring lanes. All get the same bits, so they branch alike."""
    op = "add_unfused" if op == "add" else op
    for level in range(lanes.bit_length() - 1):
        total = builder.compute(op, total.dtype, total, builder.shuffle_xor(total, 1 << level))
    return total


def _sum_dtype(reduction: _Reduction, split: int) -> np.dtype:
    return _chain_dtype(
        reduction.op, reduction.output.dtype, reduction.count / (split * _ACCUMULATORS)
    )


def _chain_dtype(op: str, dtype: np.dtype, terms: float) -> np.dtype:
    """For combining this many terms one after another."""
    dtype = _working_dtype(dtype)
    is_long = op in ("add", "mul", "logaddexp") and terms > _MAX_FLOAT32_TERMS
    return np.promote_types(dtype, np.float64) if is_long and dtype.kind in "fc" else dtype


def _accumulate(
    lowering: Lowering, reduction: _Reduction, indices: Indices, first: Index, step: int
) -> Scalar:
    """Combines the share of an element's terms that falls to the lane `first` of `step` lanes."""
    builder, dtype = lowering.builder, _sum_dtype(reduction, step)
    combine = functools.partial(builder.compute, reduction.op, dtype)
    count, rest = divmod(reduction.count, step)
    # Lanes take turns. If all of them share an element, each already holds its single terms.
    run = WIDE_LOAD if step < lowering.layout.lanes and count % WIDE_LOAD == 0 else 1

    def offset_of(i: Index) -> Index:
        turn, within = builder.divmod(i, run)
        return (first + turn * step) * run + within

    def term(offset: Index) -> Scalar:
        position = builder.unravel(offset, reduction.extents)
        return builder.convert(reduction.term(indices, position), dtype)

    def update(variable: Buffer, offset: Index) -> None:
        builder.store(variable, combine(builder.load(variable), term(offset)))

    chains = _ACCUMULATORS if count >= 4 * _ACCUMULATORS else 1
    totals: list[Scalar] = []
    done = 0
    if count > chains and count * (reduction.cost + 1) > lowering.layout.max_unrolled:
        variables = [builder.variable(_identity(reduction.op, dtype)) for _ in range(chains)]
        with builder.loop(count // chains) as i:
            for chain, variable in enumerate(variables):
                update(variable, offset_of(i * chains + chain))
        totals = [builder.load(variable) for variable in variables]
        done = count - count % chains
    for i in range(done, count):
        if len(totals) < chains:
            totals.append(term(offset_of(i)))
        else:
            totals[i % chains] = combine(totals[i % chains], term(offset_of(i)))
    total = functools.reduce(combine, totals)
    if not rest:
        return total
    variable = builder.variable(total)
    with builder.if_below(first, rest) as last:
        update(variable, last + count * step)
    return builder.load(variable)


def _merged(axes: Sequence[int], entries: Sequence[Index], others: Sequence[Index]) -> list[Index]:
    """Indices with `entries` at `axes`, and `others` at the axes that are left."""
    placed, rest = dict(zip(axes, entries, strict=True)), iter(others)
    return [placed[a] if a in placed else next(rest) for a in range(len(axes) + len(others))]


def _op_of(node: Node) -> str:
    name = node.name.removeprefix("reduce_").removeprefix("cum")
    return _on(_OPS[name], node.outputs[0].dtype)


def _check_op(node: Node) -> str | None:
    dtype = node.outputs[0].dtype
    return None if cpp.formula(_op_of(node), dtype) else f"fuse has no rule for it on {dtype}"


@rule(*(f"reduce_{name}" for name in _OPS if name != "logsumexp"), check=_check_op)
def _reduce_axes(lowering: Lowering, node: Node, x: Array) -> list[Array]:
    axes = sorted(map(int, node.params["axes"]))

    def term(indices: Indices, position: Indices) -> Scalar:
        return x[_merged(axes, position, indices)]

    extents = tuple(x.shape[axis] for axis in axes)
    cost = 0 if x.is_replicated else x.cost
    return [_reduce(lowering, _Reduction(_op_of(node), node.outputs[0], extents, term, cost))]


def _sum_of_products(
    lowering: Lowering,
    output: Value,
    extents: Shape,
    operands: Sequence[Array],
    factors: Callable[..., Sequence[Scalar]],
) -> Array:
    """`factors(indices, position, a, b)` gives the two elements of each term."""
    builder, dtype = lowering.builder, _working_dtype(output.dtype)
    terms = output.size * math.prod(extents)
    is_unrolled = lowering.is_small(output) and terms <= lowering.layout.max_unrolled
    operands = [
        x if x.size >= terms or (x.is_replicated and is_unrolled) else lowering.cheap(x)
        for x in operands
    ]

    def term(indices: Indices, position: Indices) -> Scalar:
        a, b = (builder.convert(x, dtype) for x in factors(indices, position, *operands))
        return builder.compute(_on("mul", dtype), dtype, a, b)

    def only_term(indices: Indices) -> Scalar:
        return builder.convert(term(indices, (0,) * len(extents)), output.dtype)

    if math.prod(extents) == 1:
        return arrays.lazy(output, only_term, operands, cost=1)
    cost = sum(0 if x.is_replicated else x.cost for x in operands)
    return _reduce(lowering, _Reduction(_on("add", dtype), output, extents, term, cost))


@rule("dot_general")
def _dot(lowering: Lowering, node: Node, *operands: Array) -> list[Array]:
    summed, batch = node.params["dimension_numbers"]
    shared, end = len(batch[0]), len(operands[0].shape) - len(summed[0])

    def factors(indices: Indices, position: Indices, a: Array, b: Array) -> list[Scalar]:
        common = *position, *indices[:shared]
        return [
            a[_merged((*summed[0], *batch[0]), common, indices[shared:end])],
            b[_merged((*summed[1], *batch[1]), common, indices[end:])],
        ]

    extents = tuple(operands[0].shape[axis] for axis in summed[0])
    return [_sum_of_products(lowering, node.outputs[0], extents, operands, factors)]


@rule("conv_general_dilated")
def _convolution(lowering: Lowering, node: Node, *operands: Array) -> list[Array]:
    builder, params, (output,) = lowering.builder, node.params, node.outputs
    # Each has its batch or output features first, then its input features, and then space.
    image_axes, filter_axes, output_axes = params["dimension_numbers"]
    features, *extents = (operands[1].shape[axis] for axis in filter_axes)
    feature_groups, batch_groups = params["feature_group_count"], params["batch_group_count"]
    dilations = _merged(image_axes, [1, 1, *map(int, params["lhs_dilation"])], ())

    def factors(indices: Indices, position: Indices, image: Array, filters: Array) -> list[Scalar]:
        example, feature, *point = (indices[axis] for axis in output_axes)
        channel, *taps = position
        group = builder.divmod(feature, features // (feature_groups * batch_groups))[0]
        if batch_groups > 1:
            example += group * output.shape[output_axes[0]]
        else:
            channel += group * extents[0]
        strides, padding, gaps = (params[n] for n in ("window_strides", "padding", "rhs_dilation"))
        source = [
            i * int(stride) + tap * int(gap) - int(low)
            for i, tap, stride, gap, (low, _) in zip(
                point, taps, strides, gaps, padding, strict=True
            )
        ]
        place = _merged(image_axes, [example, channel, *source], ())
        zero = Constant.of(0, image.dtype)
        return [
            dilated_element_or(builder, image, place, dilations, zero),  # type: ignore[arg-type]
            filters[_merged(filter_axes, [feature, *position], ())],
        ]

    return [_sum_of_products(lowering, output, tuple(extents), operands, factors)]


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", check=_check_op)
def _cumulative(lowering: Lowering, node: Node, x: Array) -> list[Array]:
    builder, axis, op = lowering.builder, node.params["axis"], _op_of(node)
    length = x.shape[axis]
    dtype = _chain_dtype(op, x.dtype, length)
    buffer = lowering.allocate(x)
    others = x.shape[:axis] + x.shape[axis + 1 :]
    cost = 2 + (0 if x.is_replicated else x.cost)
    for rest in lowering.distribute(others, length * cost):
        total = builder.variable(_identity(op, dtype))
        for i in lowering.iterate(length, cost):
            indices = _merged([axis], [length - 1 - i if node.params["reverse"] else i], rest)
            value = builder.convert(x[indices], dtype)
            value = builder.compute(op, dtype, builder.load(total), value)
            builder.store(total, value)
            builder.store(buffer, builder.convert(value, x.dtype), ravel(indices, x.shape))
    return [arrays.stored(builder, buffer, x.shape)]
