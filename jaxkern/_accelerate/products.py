"""A matmul whose axes are known."""

import dataclasses

from jaxkern._accelerate import axes
from jaxkern._accelerate.axes import Axis, Layout, Operand, leaves
from jaxkern._accelerate.graph import Node


@dataclasses.dataclass(frozen=True)
class Product:
    """`inner` is the contracted axis, and `layout` that of the result."""

    node: Node
    operands: tuple[Operand, Operand]
    inner: Axis
    layout: Layout

    @classmethod
    def of(cls, node: Node, known: Layout | None = None, side: int = 0) -> "Product":
        """`known` is the layout of the operand on that side."""
        contracted, batch = node.params["dimension_numbers"]
        layouts = [list(axes.fresh(x.shape)) for x in node.inputs]
        layouts[side] = layouts[side] if known is None else list(known)
        for pair in contracted, batch:
            for own, other in zip(pair[side], pair[1 - side], strict=True):
                layouts[1 - side][other] = layouts[side][own]
        free = [
            axis
            for i, layout in enumerate(layouts)
            for position, axis in enumerate(layout)
            if position not in (*contracted[i], *batch[i])
        ]
        left, right = (Operand(x, tuple(y)) for x, y in zip(node.inputs, layouts, strict=True))
        inner = leaves(*(layouts[0][i] for i in contracted[0]))
        return cls(node, (left, right), inner, (*(layouts[0][i] for i in batch[0]), *free))
