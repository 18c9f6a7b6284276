"""What attention and the losses both read from a matmul and the steps after it."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from jaxkern._accelerate.axes import Operand
from jaxkern._accelerate.findings import Mismatch
from jaxkern._accelerate.graph import Node
from jaxkern._accelerate.softmax.states import Scale, Step, Tanh
from jaxkern._primitive import arguments


@dataclasses.dataclass(frozen=True)
class Scaling:
    """`outer * tanh(inner * x)` if it is capped, and otherwise `inner * x`."""

    inner: float = 1
    outer: float = 1
    is_capped: bool = False

    @classmethod
    def of(cls, steps: Iterable[Step]) -> "Scaling":
        own = cls()
        for step in steps:
            if isinstance(step, Tanh) and not own.is_capped:
                own = cls(own.inner, 1, True)
            elif not isinstance(step, Scale):
                raise Mismatch("its scale, cap, bias and mask are in an order that no op has")
            elif own.is_capped:
                own = cls(own.inner, own.outer * step.number, True)
            else:
                own = cls(own.inner * step.number)
        if not (0 < own.inner < math.inf and 0 < own.outer < math.inf):
            raise Mismatch("its scale is not positive")
        return own


def dtype_and_precision(
    matmuls: Sequence[Node], sources: Sequence[Operand]
) -> tuple[np.dtype, str]:
    """Operands that were only widened keep their 16 bits, unless a high precision was asked for."""
    widest = jnp.result_type(*(x.dtype for node in matmuls for x in node.inputs[:2]))
    narrowest = jnp.result_type(*(x.value.dtype for x in sources))
    precisions = [
        arguments.precision("accelerate", node.params["precision"] or "default")
        for node in matmuls
        if node.inputs[0].dtype.itemsize > 2
    ]
    for precision in precisions:
        if not isinstance(precision, str) or not arguments.allows_tf32(precision):
            return widest, "highest"
    return narrowest, "default"
