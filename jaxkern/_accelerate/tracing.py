"""Traces a user's function on any arguments, with the adapters in place."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from jaxkern import _jaxpr
from jaxkern._accelerate import nnx_graphs
from jaxkern._accelerate.adapters import ADAPTERS
from jaxkern._accelerate.standing_in import standing_in
from jaxkern._ops.quantized.quantized import Quantized, has_quantized


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arrays:
    """A pytree whose leaves are static unless they are arrays, or quantised.

    Attributes:
      others: each leaf with its type, since 1 == 1.0 == True. None stands for an array.
    """

    arrays: list[Any]
    others: tuple[tuple[type, Any] | None, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Arrays":
        leaves, structure = jax.tree.flatten(tree, is_leaf=has_quantized)
        kinds = jax.Array | np.ndarray | np.generic | Quantized
        others = tuple(None if isinstance(x, kinds) else (type(x), x) for x in leaves)
        return cls([x for x in leaves if isinstance(x, kinds)], others, structure)

    def whole(self) -> Any:
        arrays = iter(self.arrays)
        leaves = [other[1] if other else next(arrays) for other in self.others]
        return jax.tree.unflatten(self.structure, leaves)


def _call(fn: Callable[..., Any], inputs: Arrays) -> tuple[Arrays, Arrays]:
    (args, kwargs), changes = nnx_graphs.merge(inputs.whole())
    return Arrays.of(fn(*args, **kwargs)), Arrays.of(changes())


def trace(
    fn: Callable[..., Any], inputs: Arrays, skip: Collection[str]
) -> tuple[_jaxpr.ClosedJaxpr, Any]:
    """The program, whose arguments are `inputs.arrays`, and the types of its result and changes.

    `fn` sees a quantised weight as an ordinary array.
    """
    arrays = [
        jax.ShapeDtypeStruct(x.shape, x.dtype) if has_quantized(x) else x for x in inputs.arrays
    ]
    with standing_in([adapter for adapter in ADAPTERS if adapter.kind not in skip]):
        traced = jax.make_jaxpr(functools.partial(_call, fn), return_shape=True)
        return traced(dataclasses.replace(inputs, arrays=arrays))
