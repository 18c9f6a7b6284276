"""Brings a weight to `[..., inputs, outputs]`, and keeps it quantised if it is."""

import dataclasses
from typing import Any, Self

import numpy as np

from jaxkern._accelerate.axes import Axis, Layout, Move, Operand, leaves
from jaxkern._ops.quantized.arrangement import Arrangement
from jaxkern._ops.quantized.quantized import (
    Quantized,
    Weight,
    arrangement_of,
    rearranged,
    retyped,
    swapped,
)


def as_stored(operand: Operand) -> Operand:
    """The weight that it was moved and converted from, if any. Otherwise it is its source."""
    source = own = operand.source()
    while not own.value.is_weight and (node := own.value.node) and node.is_copy:
        own = own.input(node.inputs[0]).source()
    return own if own.value.is_weight else source


def suits(weight: Quantized, is_input: tuple[bool, ...] | None) -> bool:
    """Whether a matmul that contracts these of its last axes can read it as it is stored."""
    own = arrangement_of(weight).is_input
    return is_input == own or (len(own) == 2 and is_input == own[::-1])


def in_dtype(weight: Weight, dtype: Any) -> Weight:
    if not isinstance(weight, Quantized):
        return weight.astype(dtype)
    return (
        retyped(weight, np.dtype(dtype))
        if np.dtype(dtype).itemsize < weight.dtype.itemsize
        else weight
    )


@dataclasses.dataclass(frozen=True)
class MatrixMove:
    """A `Move` that takes a `Quantized` too, if that `suits` its `is_input`.

    Attributes:
      transposes: whether the result is `[..., outputs, inputs]`.
      is_input: for each axis after the leading ones. None if the move splits or reorders any.
    """

    move: Move
    is_input: tuple[bool, ...] | None
    transposes: bool

    @classmethod
    def of(
        cls, weight: Operand, leading: Layout, inputs: Axis, outputs: Axis, transposes: bool = False
    ) -> Self:
        first, core = weight.layout[: len(leading)], weight.layout[len(leading) :]
        is_input = tuple(bool(axis) and set(leaves(axis)) <= set(leaves(inputs)) for axis in core)

        def joined(kind: bool) -> Axis:
            return leaves(*(axis for axis, x in zip(core, is_input, strict=True) if x == kind))

        is_whole = [*map(leaves, first), joined(True), joined(False)] == [
            *map(leaves, (*leading, inputs, outputs))
        ]
        move = Move.between(
            weight.layout, (*leading, *(inputs, outputs)[:: -1 if transposes else 1])
        )
        return cls(move, is_input if is_whole and len(set(is_input)) == 2 else None, transposes)

    def __call__(self, weight: Any) -> Any:
        if not isinstance(weight, Quantized):
            return self.move(weight)
        matrices = rearranged(weight, Arrangement())
        is_as_stored = arrangement_of(weight).is_input == self.is_input
        return swapped(matrices) if is_as_stored == self.transposes else matrices
