"""Rules that move elements by a fixed pattern. Most map an index of the output to an operand's."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from jaxkern._fuse import arrays
from jaxkern._fuse.arrays import Array
from jaxkern._fuse.builder import Builder, Indices, ravel
from jaxkern._fuse.graph import Node, Value
from jaxkern._fuse.ir import FALSE, TRUE, Index, Scalar
from jaxkern._fuse.lowering import Lowering, element_rule, rule

_MAX_LAZY_PARTS = 3  # An element of a lazy concatenation reads all of its parts.


def replaced(indices: Indices, axis: int, *entries: Index) -> Indices:
    return *indices[:axis], *entries, *indices[axis + 1 :]


def element_or(
    builder: Builder, x: Array, indices: Sequence[Index], otherwise: Scalar, exists: Scalar = TRUE
) -> Scalar:
    """`x[indices]` if it `exists` and is in range."""
    pairs = list(zip(indices, x.shape, strict=True))
    exists = builder.all([exists, *itertools.starmap(builder.in_range, pairs)])
    if exists == FALSE:
        return otherwise
    return builder.select(exists, x[[builder.clamp(i, size - 1) for i, size in pairs]], otherwise)


def dilated_element_or(
    builder: Builder, x: Array, indices: Sequence[Index], steps: Sequence[int], otherwise: Scalar
) -> Scalar:
    """The same for `x` with its elements spread `steps` apart."""
    divided = [builder.divmod(i, step) for i, step in zip(indices, steps, strict=True)]
    is_on_element = builder.all(builder.in_range(remainder, 1) for _, remainder in divided)
    return element_or(builder, x, [quotient for quotient, _ in divided], otherwise, is_on_element)


@rule("optimization_barrier")
def _barrier(lowering: Lowering, node: Node, *operands: Array) -> list[Array]:
    return [x if x.is_replicated or x.buffer else lowering.materialize(x) for x in operands]


@element_rule("iota")
def _iota(builder: Builder, node: Node, indices: Indices) -> Scalar:
    index = builder.to_scalar(indices[node.params["dimension"]])
    return builder.convert(index, node.outputs[0].dtype)


@element_rule("broadcast_in_dim", keeps_offsets=True, repeats_operands=True)
def _broadcast(builder: Builder, node: Node, indices: Indices, x: Array) -> Scalar:
    return x[[indices[axis] for axis in node.params["broadcast_dimensions"]]]


@rule("reshape", "squeeze")
def _reshape(lowering: Lowering, node: Node, x: Array) -> list[Array]:
    builder, (output,) = lowering.builder, node.outputs
    if node.name == "reshape" and node.params["dimensions"]:
        x = _transposed(x, node.params["dimensions"])
    if x.buffer:
        return [arrays.stored(builder, x.buffer, output.shape)]

    def element(indices: Indices) -> Scalar:
        return x[builder.unravel(ravel(indices, output.shape), x.shape)]

    return [arrays.lazy(output, element, [x], keeps_offsets=True)]


@rule("transpose")
def _transpose(lowering: Lowering, node: Node, x: Array) -> list[Array]:
    return [_transposed(x, node.params["permutation"])]


def _transposed(x: Array, permutation: Sequence[int]) -> Array:
    inverse = np.argsort(permutation).tolist()
    like = Value(tuple(x.shape[axis] for axis in permutation), x.dtype)
    return arrays.lazy(like, lambda indices: x[[indices[axis] for axis in inverse]], [x])


@element_rule("rev")
def _reverse(builder: Builder, node: Node, indices: Indices, x: Array) -> Scalar:
    axes = node.params["dimensions"]
    return x[[x.shape[axis] - 1 - i if axis in axes else i for axis, i in enumerate(indices)]]


@element_rule("tile", cost=1, repeats_operands=True)
def _tile(builder: Builder, node: Node, indices: Indices, x: Array) -> Scalar:
    return x[[builder.divmod(i, size)[1] for i, size in zip(indices, x.shape, strict=True)]]


@element_rule("slice")
def _slice(builder: Builder, node: Node, indices: Indices, x: Array) -> Scalar:
    steps = node.params["strides"] or [1] * len(indices)
    triples = zip(indices, node.params["start_indices"], steps, strict=True)
    return x[[i * int(step) + int(start) for i, start, step in triples]]


@rule("split", "unstack")
def _split(lowering: Lowering, node: Node, x: Array) -> list[Array]:
    axis, sizes = node.params["axis"], node.params.get("sizes")

    def element(part: int, indices: Indices) -> Scalar:
        if sizes is None:
            return x[*indices[:axis], part, *indices[axis:]]
        return x[replaced(indices, axis, indices[axis] + int(sum(sizes[:part])))]

    return [
        arrays.lazy(output, functools.partial(element, part), [x])
        for part, output in enumerate(node.outputs)
    ]


@rule("concatenate")
def _concatenate(lowering: Lowering, node: Node, *parts: Array) -> list[Array]:
    return [_concatenated(lowering, node.outputs[0], parts, node.params["dimension"])]


@rule("stack")
def _stack(lowering: Lowering, node: Node, *parts: Array) -> list[Array]:
    return [stacked(lowering, node.outputs[0], parts, node.params["axis"])]


def stacked(lowering: Lowering, output: Value, parts: Sequence[Array], axis: int) -> Array:
    like = Value((*output.shape[:axis], 1, *output.shape[axis + 1 :]), output.dtype)

    def with_axis(x: Array) -> Array:
        return arrays.lazy(like, lambda indices: x[replaced(indices, axis)], [x])

    return _concatenated(lowering, output, list(map(with_axis, parts)), axis)


def _concatenated(lowering: Lowering, output: Value, parts: Sequence[Array], axis: int) -> Array:
    builder = lowering.builder
    starts = itertools.accumulate((x.shape[axis] for x in parts), initial=0)
    placed = [(x, start) for x, start in zip(parts, starts, strict=False) if x.size]

    def element(indices: Indices) -> Scalar:
        chosen = None
        for x, start in placed:
            own = indices[axis] - start
            is_inside = builder.in_range(own, x.shape[axis])
            if is_inside != FALSE:
                scalar = x[replaced(indices, axis, builder.clamp(own, x.shape[axis] - 1))]
                chosen = builder.select(is_inside, scalar, chosen or scalar)
        assert chosen
        return chosen

    def offset_of(start: int, indices: Indices) -> Index:
        return ravel(replaced(indices, axis, indices[axis] + start), output.shape)

    if lowering.is_small(output) or len(placed) <= _MAX_LAZY_PARTS:
        return arrays.lazy(output, element, parts, cost=len(placed))
    buffer = lowering.allocate(output)
    with builder.parallel():
        for x, start in placed:
            lowering.store(x, buffer, functools.partial(offset_of, start))
    return arrays.stored(builder, buffer, output.shape)


@element_rule("pad", cost=2)
def _pad(builder: Builder, node: Node, indices: Indices, x: Array, padding: Array) -> Scalar:
    config = node.params["padding_config"]
    shifted = [i - int(low) for i, (low, _, _) in zip(indices, config, strict=True)]
    steps = [int(interior) + 1 for _, _, interior in config]
    return dilated_element_or(builder, x, shifted, steps, padding[()])
