"""What one item of an op takes and gives, as in `logits(v), labels():int32 -> loss():wide`."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

_SLOT = re.compile(r"\s*(\w+)\(([\w\s,]*)\)(?::(\w+))?\s*(?:,|$)")


def wide(dtype: Any) -> np.dtype:
    """The dtype that sums of `dtype` are kept in."""
    return np.dtype(jnp.float32 if np.dtype(dtype).itemsize < 4 else dtype)


@dataclasses.dataclass(frozen=True)
class Slot:
    """An operand or a result. Its array is `[batch..., core...]`."""

    name: str
    core: tuple[str, ...]  # The names of its sizes; a numeral is that size.
    dtype: str | None = None  # None is the first input's, and "wide" is `wide` of that.
    shared: bool = False  # A parameter: many items use one, and its gradient sums over them.

    @property
    def derivative(self) -> Self:
        """The slot of its tangent or cotangent."""
        return dataclasses.replace(self, name=f"d_{self.name}")

    @property
    def primal_name(self) -> str:
        return self.name.removeprefix("d_")

    def batch_shape(self, array: Any) -> tuple[int, ...]:
        return tuple(array.shape[: array.ndim - len(self.core)])

    def core_shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(int(axis) if axis.isdigit() else sizes[axis] for axis in self.core)

    def resolve_dtype(self, first: np.dtype) -> np.dtype:
        return wide(first) if self.dtype == "wide" else jnp.dtype(self.dtype or first)


def parse_slots(text: str, shared: Iterable[str] = ()) -> tuple[Slot, ...]:
    slots, position = [], 0
    while text[position:].strip():
        match = _SLOT.match(text, position)
        if not match:
            raise ValueError(f"expected name(size, ...) at {text[position:].strip()!r}")
        name, axes, dtype = match.groups()
        slots.append(Slot(name, tuple(axes.replace(",", " ").split()), dtype, name in shared))
        position = match.end()
    return tuple(slots)


class Signature:
    """An op's operand layout.

    Args:
      text: `inputs -> outputs` for one item.
      saved: what the value kernel stores for the derivative kernels. It may list outputs.
      shared: the inputs that are parameters.
      splittable: sizes that devices may divide, as they do batch axes. A result that lacks such
        a size must be a sum over it.
    """

    def __init__(
        self, text: str, *, saved: str = "", shared: Iterable[str] = (), splittable: str = ""
    ) -> None:
        inputs, _, outputs = text.partition("->")
        self.inputs = parse_slots(inputs, tuple(shared))
        self.outputs = parse_slots(outputs)
        self.saved = parse_slots(saved)
        self.splittable = frozenset(splittable.split())


def for_arrays(inputs: Iterable[Any], outputs: Iterable[Any]) -> tuple[Signature, dict[str, int]]:
    """The signature `x0, x1... -> y0, y1...` of items of exactly these types, and its sizes.

    Each axis gets a name of its own, since a sharding rule may not repeat one in an array.
    """
    sizes: dict[str, int] = {}

    def slot(name: str, x: Any) -> str:
        axes = {f"{name}_{i}": size for i, size in enumerate(x.shape)}
        sizes.update(axes)
        return f"{name}({', '.join(axes)}):{x.dtype.name}"

    sides = (
        ", ".join(slot(f"{p}{i}", x) for i, x in enumerate(xs))
        for p, xs in (("x", inputs), ("y", outputs))
    )
    return Signature(" -> ".join(sides)), sizes
