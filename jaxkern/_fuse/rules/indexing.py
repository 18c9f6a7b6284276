"""Rules for indices that are data. An update of a large array is made in place where it can be."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxkern._fuse import arrays, cpp
from jaxkern._fuse.arrays import Array
from jaxkern._fuse.builder import Builder, Indices, ravel
from jaxkern._fuse.cost import has_distinct_targets
from jaxkern._fuse.graph import Node, Shape
from jaxkern._fuse.ir import TRUE, Buffer, Constant, Index, Scalar
from jaxkern._fuse.lowering import Lowering, element_rule, rule
from jaxkern._fuse.rules.shapes import element_or

_COMBINERS = {
    f"scatter{dash}{op}": op for dash in "-_" for op in ("add", "sub", "mul", "min", "max")
}
_MAX_COMPARISONS = 1024  # A scatter in registers compares each update with each element.


@element_rule("dynamic_slice")
def _dynamic_slice(builder: Builder, node: Node, at: Indices, x: Array, *starts: Array) -> Scalar:
    corner = _corner(builder, starts, x.shape, node.outputs[0].shape)
    return x[[i + start for i, start in zip(at, corner, strict=True)]]


@rule("dynamic_update_slice")
def _dynamic_update_slice(
    lowering: Lowering, node: Node, x: Array, update: Array, *starts: Array
) -> list[Array]:
    builder = lowering.builder
    if update.size == 0:
        return [x]
    corner = _corner(builder, starts, x.shape, update.shape)

    def element(indices: Indices) -> Scalar:
        inside = [i - start for i, start in zip(indices, corner, strict=True)]
        return element_or(builder, update, inside, x[indices])

    def offset_of(indices: Indices) -> Index:
        return ravel([i + start for i, start in zip(indices, corner, strict=True)], x.shape)

    if lowering.is_small(x):
        return [arrays.lazy(x, element, [x, update])]
    buffer, (update,) = _to_update(lowering, x, update)
    lowering.store(update, buffer, offset_of)
    return [arrays.stored(builder, buffer, x.shape)]


def _corner(builder: Builder, starts: Sequence[Array], shape: Shape, window: Shape) -> list[Index]:
    triples = zip(starts, shape, window, strict=True)
    return [builder.clamp(start[()], size - width) for start, size, width in triples]


def _to_update(lowering: Lowering, x: Array, *others: Array) -> tuple[Buffer, list[Array]]:
    """A buffer with `x` to overwrite, and `others` in a form that this does not change."""
    detached = [lowering.materialize(y) if x.buffer in y.reads else y for y in others]
    return lowering.acquire(x), detached


class _Dimensions(NamedTuple):
    """The dimension numbers of a gather or a scatter, which have the same order."""

    window: Sequence[int]  # Of the gather's output or the scatter's updates.
    collapsed: Sequence[int]
    indexed: Sequence[int]
    batch: Sequence[int]
    batch_of_indices: Sequence[int]

    def spanned(self, rank: int) -> list[int]:
        """The operand's axes that correspond to `window`."""
        return [axis for axis in range(rank) if axis not in (*self.collapsed, *self.batch)]


def _locate(
    builder: Builder, node: Node, sizes: Sequence[int], starts: Array, indices: Indices
) -> tuple[Indices, Scalar]:
    """Where an element of a window is in the operand, and whether the window was in range."""
    dimensions, shape = _Dimensions(*node.params["dimension_numbers"]), node.inputs[0].shape
    which = [i for axis, i in enumerate(indices) if axis not in dimensions.window]
    place: list[Index] = [0] * len(shape)
    for axis, own in zip(dimensions.spanned(len(shape)), dimensions.window, strict=True):
        place[axis] = indices[own]
    for axis, own in zip(dimensions.batch, dimensions.batch_of_indices, strict=True):
        place[axis] = which[own]
    fits = []
    for i, axis in enumerate(dimensions.indexed):
        start, last = starts[*which, i], shape[axis] - int(sizes[axis])
        place[axis] += builder.clamp(start, last)
        fits.append(builder.in_range(start, last + 1))
    return tuple(place), builder.all(fits)


@element_rule("gather", cost=2, repeats_operands=True)
def _gather(builder: Builder, node: Node, indices: Indices, x: Array, starts: Array) -> Scalar:
    place, fits = _locate(builder, node, node.params["slice_sizes"], starts, indices)
    if node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return x[place]
    fill = node.params["fill_value"]
    return builder.select(fits, x[place], Constant.of(0 if fill is None else fill, x.dtype))


def _combiner(node: Node) -> str | None:
    op = _COMBINERS.get(node.name)
    is_bool = cpp.kind_of(node.outputs[0].dtype) == "b"
    return {"add": "or", "mul": "and"}.get(op, op) if op and is_bool else op


def _check_scatter(node: Node) -> str | None:
    op, dtype = _combiner(node), node.outputs[0].dtype
    if op:
        return None if cpp.formula(op, dtype) else f"fuse has no rule for it on {dtype}"
    return "fuse has no rule for .at[].apply" if node.params["update_jaxpr"] else None


@rule("scatter", *_COMBINERS, check=_check_scatter)
def _scatter(
    lowering: Lowering, node: Node, x: Array, starts: Array, updates: Array
) -> list[Array]:
    if updates.size == 0:
        return [x]
    builder, op = lowering.builder, _combiner(node)
    dimensions = _Dimensions(*node.params["dimension_numbers"])
    windows = dict(zip(dimensions.spanned(len(x.shape)), dimensions.window, strict=True))
    sizes = [updates.shape[windows[axis]] if axis in windows else 1 for axis in range(len(x.shape))]

    def locate(source: Indices) -> tuple[Indices, Scalar]:
        place, fits = _locate(builder, node, sizes, starts, source)
        return place, TRUE if node.params["mode"] == lax.GatherScatterMode.CLIP else fits

    def combine(old: Scalar, source: Indices) -> Scalar:
        return builder.compute(op, x.dtype, old, updates[source]) if op else updates[source]

    if lowering.is_small(x) and x.size * updates.size <= _MAX_COMPARISONS:
        scalars = arrays.scalars_of(x)
        for source in np.ndindex(*updates.shape):
            place, fits = locate(source)
            for position, target in enumerate(np.ndindex(*x.shape)):
                matches = (builder.in_range(i - j, 1) for i, j in zip(place, target, strict=True))
                is_hit, old = builder.all([fits, *matches]), scalars[position]
                scalars[position] = builder.select(is_hit, combine(old, source), old)
        return [arrays.replicated(builder, x, scalars)]

    buffer, (starts, updates) = _to_update(lowering, x, starts, updates)
    # Lanes take the axes along which two updates cannot meet, and each walks the others in order.
    if has_distinct_targets(node):
        independent = set(range(len(updates.shape)))
    else:
        independent = {own for axis, own in windows.items() if axis not in dimensions.indexed}
    parallel = tuple(size if a in independent else 1 for a, size in enumerate(updates.shape))
    serial = tuple(1 if a in independent else size for a, size in enumerate(updates.shape))
    cost = starts.cost + updates.cost + 6
    for outer in lowering.distribute(parallel, cost * int(np.prod(serial))):
        for inner in lowering.iterate_over(serial, cost):
            source = tuple(i + j for i, j in zip(outer, inner, strict=True))
            place, fits = locate(source)
            offset = ravel(place, x.shape)
            with builder.branch(fits):
                builder.store(buffer, combine(builder.load(buffer, offset), source), offset)
    return [arrays.stored(builder, buffer, x.shape)]
