"""An op's operands and results for one item, as in `logits(v), labels():int32 -> loss():accum`."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkern._primitive.compat import Shaped
from jaxkern._primitive.sharded_axis import Reduction

_SLOT = re.compile(r"\s*(\w+)\(([\w\s,]*)\)(?::(\w+))?\s*(?:,|$)")


def accum_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which sums of `dtype` are accumulated."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


@dataclasses.dataclass(frozen=True)
class Slot:
    """An operand or a result. Its array has shape `[batch..., core...]`.

    Attributes:
      core: the names of its core sizes. A numeral is a fixed size.
      dtype: None for the first input's dtype, and "accum" for `accum_dtype` of that.
      is_parameter: many items use one copy, such as a weight, and its gradient sums over them.
      reduction: how devices combine a result when they split a size that it lacks.
      is_differentiable: False for an output whose tangent is always zero.
    """

    name: str
    core: tuple[str, ...]
    dtype: str | None = None
    is_parameter: bool = False
    reduction: Reduction = "sum"
    is_differentiable: bool = True

    @property
    def derivative(self) -> Self:
        """The slot of its tangent or cotangent."""
        return dataclasses.replace(self, name=f"d_{self.name}", reduction="sum")

    @property
    def primal_name(self) -> str:
        return self.name.removeprefix("d_")

    def batch_shape(self, array: Shaped) -> tuple[int, ...]:
        return tuple(array.shape[: len(array.shape) - len(self.core)])

    def core_shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(int(axis) if axis.isdigit() else sizes[axis] for axis in self.core)

    def resolve_dtype(self, first_input: np.dtype) -> np.dtype:
        if self.dtype == "accum":
            return accum_dtype(first_input)
        return jnp.dtype(self.dtype or first_input)


def parse_slots(text: str) -> tuple[Slot, ...]:
    slots = []
    position = 0
    while text[position:].strip():
        match = _SLOT.match(text, position)
        if not match:
            raise ValueError(f"expected name(size, ...) at {text[position:].strip()!r}")
        name, axes, dtype = match.groups()
        slots.append(Slot(name, tuple(axes.replace(",", " ").split()), dtype))
        position = match.end()
    return tuple(slots)


class Signature:
    """The layout of an op's operands, and how devices may divide them.

    Args:
      text: `inputs -> outputs` for one item.
      residuals: what the value pass saves for the derivative passes. It may list outputs.
      parameters: the inputs that many items have in common.
      splittable: the core sizes that devices may split, as they do batch axes.
      stationary: the splittable sizes whose sharding is kept, if other operands must move for it.
      reductions: for an output that lacks a split size, how the devices' results are combined.
        The default, and the rule for every derivative, is "sum".
      nondifferentiable: the float outputs that are under `stop_gradient`.
    """

    def __init__(
        self,
        text: str,
        *,
        residuals: str = "",
        parameters: Iterable[str] = (),
        splittable: Iterable[str] = (),
        stationary: Iterable[str] = (),
        reductions: Mapping[str, Reduction] | None = None,
        nondifferentiable: Iterable[str] = (),
    ) -> None:
        def declared(text: str) -> tuple[Slot, ...]:
            return tuple(
                dataclasses.replace(
                    slot,
                    is_parameter=slot.name in parameters,
                    reduction=(reductions or {}).get(slot.name, "sum"),
                    is_differentiable=slot.name not in nondifferentiable,
                )
                for slot in parse_slots(text)
            )

        inputs, _, outputs = text.partition("->")
        self.inputs = declared(inputs)
        self.outputs = declared(outputs)
        self.residuals = declared(residuals)
        self.splittable = frozenset(splittable)
        self.stationary = frozenset(stationary)


def signature_for(
    inputs: Iterable[Shaped], outputs: Iterable[Shaped]
) -> tuple[Signature, dict[str, int]]:
    """The signature `x0, x1, ... -> y0, y1, ...` for items of exactly these types, and its sizes.

    Each axis gets its own name, since a sharding rule may not repeat a name within an array.
    """
    sizes: dict[str, int] = {}

    def slots(prefix: str, arrays: Iterable[Shaped]) -> str:
        texts = []
        for i, x in enumerate(arrays):
            axes = {f"{prefix}{i}_{axis}": size for axis, size in enumerate(x.shape)}
            sizes.update(axes)
            texts.append(f"{prefix}{i}({', '.join(axes)}):{x.dtype.name}")
        return ", ".join(texts)

    return Signature(f"{slots('x', inputs)} -> {slots('y', outputs)}"), sizes
