"""An array during lowering: a function that emits the code for its element at an index.

There are three kinds. A *replicated* array is small, and every lane holds all of it in registers.
A *stored* array is in a buffer. Any other is *lazy*: an element is computed wherever it is needed.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxkern._fuse import ir
from jaxkern._fuse.builder import Builder, Indices, ravel
from jaxkern._fuse.graph import Shape, Value
from jaxkern._fuse.ir import Buffer, Constant, Index, Scalar, Space

Element = Callable[[Indices], Scalar]


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """
    Attributes:
      cost: about how many instructions an element takes, at an index that is not a constant.
      depth: the length of its longest chain of lazy arrays.
      reads: each buffer that it reads, and whether an element reads only its own offset there.
      buffer: the buffer, if the array is stored.
    """

    shape: Shape
    dtype: np.dtype
    element: Element
    cost: int = 0
    depth: int = 0
    reads: Mapping[Buffer, bool] = dataclasses.field(default_factory=dict)
    buffer: Buffer | None = None
    is_replicated: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, indices: Sequence[Index]) -> Scalar:
        """An axis of size 1 broadcasts."""
        pairs = zip(indices, self.shape, strict=True)
        return self.element(tuple(0 if size == 1 else index for index, size in pairs))


def lazy(
    like: Array | Value,
    element: Element,
    operands: Sequence[Array],
    cost: int = 0,
    keeps_offsets: bool = False,
) -> Array:
    """If it `keeps_offsets`, an element reads operands of its size only at its own offset."""
    reads: dict[Buffer, bool] = {}
    for x in operands:
        is_aligned = keeps_offsets and x.size == like.size
        for buffer, only_own in x.reads.items():
            reads[buffer] = reads.get(buffer, True) and only_own and is_aligned
    cost += sum(x.cost for x in operands)
    depth = 1 + max((x.depth for x in operands), default=0)
    return Array(like.shape, like.dtype, element, cost, depth, reads)


def stored(builder: Builder, buffer: Buffer, shape: Shape) -> Array:
    def element(indices: Indices) -> Scalar:
        return builder.load(buffer, ravel(indices, shape))

    return Array(shape, buffer.dtype, element, cost=1, reads={buffer: True}, buffer=buffer)


def replicated(builder: Builder, like: Array | Value, scalars: Sequence[Scalar]) -> Array:
    """An array of `scalars`, in row-major order."""

    def element(indices: Indices, start: int = 0) -> Scalar:
        if all(isinstance(index, int) for index in indices):
            return scalars[start + ravel(indices, like.shape[len(like.shape) - len(indices) :])]  # type: ignore[index]
        index, *rest = indices
        stride = math.prod(like.shape[len(like.shape) - len(rest) :])
        low, high = ir.bounds_of(index)
        chosen = element(tuple(rest), start + high * stride)
        for i in range(low, high):
            is_chosen = builder.in_range(index - i, 1)
            chosen = builder.select(is_chosen, element(tuple(rest), start + i * stride), chosen)
        return chosen

    return Array(like.shape, like.dtype, element, len(set(scalars)) // 2, is_replicated=True)


def replicate(builder: Builder, x: Array) -> Array:
    return x if x.is_replicated else replicated(builder, x, scalars_of(x))


def scalars_of(x: Array) -> list[Scalar]:
    return [x.element(indices) for indices in np.ndindex(*x.shape)]


def full(like: Array | Value, scalar: Scalar) -> Array:
    return Array(like.shape, like.dtype, lambda _: scalar)


def zeros(like: Array | Value) -> Array:
    return full(like, Constant.of(0, like.dtype))


def constant(builder: Builder, values: np.ndarray) -> Array:
    like = Value(values.shape, values.dtype)
    if values.size == 0:
        return zeros(like)
    first = Constant.of(values.flat[0], values.dtype)
    if values.tobytes() == first.data * values.size:
        return full(like, first)
    table = Buffer(values.shape, values.dtype, Space.TABLE, values)
    if values.dtype.kind in "iu":
        table.bounds = int(values.min()), int(values.max())
    return stored(builder, table, values.shape)


def shared(builder: Builder, x: Array, users: int) -> Array:
    """`x` for users that all read the same element in one loop, so that they split its cost."""

    def element(indices: Indices) -> Scalar:
        return builder.once((x, indices), x.reads, lambda: x.element(indices))

    return dataclasses.replace(x, element=element, cost=-(-x.cost // users))


def row(x: Array, index: Index) -> Array:
    return lazy(Value(x.shape[1:], x.dtype), lambda rest: x[index, *rest], [x])
