"""Reads elementwise steps of a graph as a function of scalars, such as an activation."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._accelerate.graph import Node, Value

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in ("add", "sub", "mul", "div", "max", "min", "neg")},
    **{name: getattr(lax, name) for name in ("logistic", "tanh", "erf", "erfc", "exp", "square")},
    **dict.fromkeys(("convert_element_type", "copy"), lambda x: x),
    "integer_pow": lambda x, y: x**y,
}


def _name_of(node: Node) -> str | None:
    return node.name if node.name in _FUNCTIONS and node.output.is_float else None


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """Equal functions are equal, so like layers share one kernel.

    Attributes:
      steps: each has a name, its operands and any exponent. An operand is a number, or the index of
        an argument or of an earlier step's result, which follow the arguments.
    """

    steps: tuple[tuple[str, tuple[int | float, ...], tuple[int, ...]], ...]

    @classmethod
    def after(cls, arguments: Sequence[Value]) -> tuple[Self, Value] | None:
        """The steps that need only these values, if all else needs only one value of theirs."""
        indices, steps, nodes = {x: i for i, x in enumerate(arguments)}, [], set()
        pending = [node for x in arguments for node in x.users]
        while pending:
            node = min(pending, key=lambda own: own.position)
            pending = [own for own in pending if own is not node]
            operands = tuple(indices.get(x, x.number) for x in node.inputs)
            known = tuple(x for x in operands if x is not None)
            if (
                (name := _name_of(node))
                and known == operands
                and node.output.shape == arguments[0].shape
            ):
                steps.append((name, known, (node.params["y"],) if name == "integer_pow" else ()))
                indices[node.output] = len(indices)
                nodes.add(node)
                pending += node.output.users
        exits = [x for x in indices if x.is_result or not nodes.issuperset(x.users)]
        return (cls(tuple(steps)), exits[0]) if steps and exits == [*indices][-1:] else None

    def __call__(self, *arguments: jax.Array) -> jax.Array:
        values = list(arguments)
        for name, operands, exponent in self.steps:
            inputs = (
                values[x] if isinstance(x, int) else jnp.array(x, values[0].dtype) for x in operands
            )
            values.append(_FUNCTIONS[name](*inputs, *exponent))
        return values[-1]
