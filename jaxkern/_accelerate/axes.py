"""Follows axes through transposes, reshapes and broadcasts.

Each axis is a product of *factors*. A reshape regroups them, and splits one where it has to. So the
heads of one array are still known as such in another, whatever was done to either.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._accelerate.graph import ANNOTATIONS, MOVES, Node, Value, fold

_ELEMENTWISE = {
    *("abs", "add", "div", "max", "min", "mul", "neg", "sub"),
    *("eq", "ge", "gt", "le", "lt", "ne", "and", "not", "or", "xor"),
    *("convert_element_type", "pvary", "select_n", "stop_gradient"),
}
_ON_CHOICES = "select_n", "convert_element_type", "stop_gradient", "mul", "div", "add", "sub"
_MAX_DEPTH = 10  # How many nodes back `varying` looks.


@dataclasses.dataclass(eq=False)
class Factor:
    """`is_filler` marks one that a broadcast added. Once it is split, it has two `parts`."""

    size: int
    is_filler: bool = False
    parts: tuple["Factor", ...] = ()


Axis = tuple[Factor, ...]  # An axis of size 1 has no factor.
Layout = tuple[Axis, ...]


def fresh(shape: Sequence[int], is_filler: bool = False) -> Layout:
    return tuple((Factor(size, is_filler),) * (size != 1) for size in shape)


def leaves(*axes: Iterable[Factor]) -> Axis:
    """The factors of these axes, as finely as they have been split so far."""
    factors = itertools.chain(*axes)
    return tuple(leaf for x in factors for leaf in (leaves(x.parts) if x.parts else [x]))


def size_of(axis: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in axis)


def reshaped(layout: Layout, shape: Sequence[int]) -> Layout | None:
    """None if an axis would end inside a factor that it does not divide."""
    remaining, axes = list(leaves(*layout)), []
    for size in shape:
        axis = []
        while size > 1:
            factor = remaining.pop(0)
            if size % factor.size:
                if factor.size % size:
                    return None
                sizes = size, factor.size // size
                factor.parts = tuple(Factor(n, factor.is_filler) for n in sizes)
                factor, remaining = factor.parts[0], [factor.parts[1], *remaining]
            axis.append(factor)
            size //= factor.size
        axes.append(tuple(axis))
    return tuple(axes)


def after(node: Node, layout: Layout) -> Layout | None:
    """The layout of the result of one of the `MOVES`, from that of its operand."""
    shape = node.output.shape
    if node.name == "transpose":
        return tuple(layout[axis] for axis in node.params["permutation"])
    if node.name != "broadcast_in_dim":
        return None if _transposes_first(node) else reshaped(layout, shape)
    kept = dict(zip(node.params["broadcast_dimensions"], layout, strict=True))
    return tuple(kept.get(i) or filler for i, filler in enumerate(fresh(shape, is_filler=True)))


def before(node: Node, layout: Layout) -> Layout | None:
    """The reverse of `after`. The factors that the node broadcasts are left out."""
    operand = node.inputs[0]
    if node.name == "transpose":
        return tuple(layout[node.params["permutation"].index(i)] for i in range(len(layout)))
    if node.name != "broadcast_in_dim":
        return None if _transposes_first(node) else reshaped(layout, operand.shape)
    return of_operand(operand, tuple(layout[i] for i in node.params["broadcast_dimensions"]))


def _transposes_first(node: Node) -> bool:
    return node.name == "reshape" and node.params["dimensions"] is not None


def of_operand(operand: Value, layout: Layout) -> Layout:
    """From the layout of an elementwise result. An operand may be a scalar, or have axes of 1."""
    return tuple(
        axis if size != 1 else () for size, axis in zip(operand.shape, layout, strict=False)
    )


@dataclasses.dataclass(frozen=True)
class Operand:
    """A value whose axes are known."""

    value: Value
    layout: Layout

    @property
    def factors(self) -> Axis:
        return leaves(*self.layout)

    def input(self, value: Value) -> "Operand":
        """One of the inputs of the elementwise node that computes this."""
        return Operand(value, of_operand(value, self.layout))

    def source(self) -> "Operand":
        """What it was before it was moved, repeated or widened."""
        node = self.value.node
        if node and node.name in MOVES and (layout := before(node, self.layout)) is not None:
            return Operand(node.inputs[0], layout).source()
        if node and (node.name == "pvary" or widens(node)):
            return Operand(node.inputs[0], self.layout).source()
        return self

    def origin(self) -> "Operand":
        """Its source, also before names and shardings. Read it, but do not compute from it."""
        own = self.source()
        node = own.value.made_by(*ANNOTATIONS)
        return own.input(node.inputs[0]).origin() if node else own

    def varying(self, depth: int = _MAX_DEPTH) -> set[Factor]:
        """The factors along which its elements may differ."""
        own = self.origin()
        node = own.value.node
        if own.value.number is not None:
            return set()
        if node and node.name == "iota":
            return set(leaves(own.layout[node.params["dimension"]]))
        if node and node.name in _ELEMENTWISE and depth:
            return set(leaves(*(own.input(x).varying(depth - 1) for x in node.inputs)))
        return set(own.factors)


def widens(node: Node) -> bool:
    operand, result = node.inputs[:1], node.output
    return (
        node.name == "convert_element_type"
        and operand[0].is_float
        and result.is_float
        and jnp.promote_types(operand[0].dtype, result.dtype) == result.dtype
    )


@dataclasses.dataclass(frozen=True)
class Move:
    """From one layout to another. It holds only numbers, so equal moves share a trace.

    Attributes:
      sizes: those of the array's factors.
      kept: the same, with 1 for each factor along which it does not vary.
      order: the transposition of those.
      expanded, broadcast: the sizes of the new layout's factors, before and after broadcasting.
    """

    sizes: tuple[int, ...]
    kept: tuple[int, ...]
    order: tuple[int, ...]
    expanded: tuple[int, ...]
    broadcast: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def between(cls, old: Layout, new: Layout, varying: Collection[Factor] | None = None) -> Self:
        """Given the `varying` factors, a new axis that has none of them gets size 1.

        The array must not vary along a factor that `new` lacks. Make a move only after the last
        reshape has split its factors.
        """
        own, axes = leaves(*old), [leaves(axis) for axis in new]
        wanted = leaves(*axes)
        kept = set(own if varying is None else leaves(varying)) & set(own) & set(wanted)
        is_full = [varying is None or not kept.isdisjoint(axis) for axis in axes]
        sizes = [
            [x.size if full else 1 for x in axis] for axis, full in zip(axes, is_full, strict=True)
        ]
        order = [own.index(x) for x in wanted if x in kept]
        return cls(
            tuple(x.size for x in own),
            tuple(x.size if x in kept else 1 for x in own),
            (*order, *(i for i in range(len(own)) if i not in order)),
            tuple(x.size if x in kept else 1 for x in wanted),
            tuple(itertools.chain(*sizes)),
            tuple(map(math.prod, sizes)),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(self.sizes)
        x = x if self.kept == self.sizes else lax.slice(x, [0] * x.ndim, self.kept)
        x = x.transpose(self.order).reshape(self.expanded)
        return jnp.broadcast_to(x, self.broadcast).reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class Choice:
    """A value that is one of two numbers, as `condition` is False or True."""

    condition: Operand
    numbers: tuple[float, float]


def as_choice(operand: Operand) -> Choice | None:
    """For a mask or a one-hot vector, however it was turned into numbers."""
    if (own := operand.source()).value.dtype == bool:
        return Choice(own, (0, 1))
    own = own.origin()
    if not (node := own.value.made_by(*_ON_CHOICES)):
        return None
    numbers = [value.number for value in node.inputs]
    if numbers.count(None) != 1 or (node.name == "select_n" and numbers[0] is not None):
        return None
    if not (inner := as_choice(own.input(node.inputs[numbers.index(None)]))):
        return None
    if node.name == "select_n" and node.inputs[0].dtype != bool:
        return None
    pairs = ([x if known is None else known for known in numbers] for x in inner.numbers)
    low, high = (fold(node, pair) for pair in pairs)
    return Choice(inner.condition, (low, high))


def counted(operand: Operand) -> Axis:
    """The axis along which its elements are 0, 1, 2 and so on, or none."""
    own = operand.origin()
    if iota := own.value.made_by("iota"):
        return leaves(own.layout[iota.params["dimension"]])
    if choice := own.value.made_by("select_n"):  # Indexing wraps negative numbers around.
        sign, numbers = choice.inputs[0].made_by("lt"), choice.inputs[1]
        if sign and sign.inputs[0] is numbers and sign.inputs[1].number == 0:
            return counted(own.input(numbers))
    return ()


def as_one_hot(operand: Operand) -> tuple[Operand, Axis] | None:
    """The integer labels and the axis of the classes."""
    choice = as_choice(operand)
    if not choice or choice.numbers != (0, 1):
        return None
    condition = choice.condition.origin()
    if not (comparison := condition.value.made_by("eq")):
        return None
    sides = [condition.input(x).source() for x in comparison.inputs]
    for numbers, labels in sides, sides[::-1]:
        classes = counted(numbers)
        is_integer = labels.value.dtype.kind in "iu"
        if len(classes) == 1 and is_integer and classes[0] not in labels.factors:
            return labels, classes
    return None
