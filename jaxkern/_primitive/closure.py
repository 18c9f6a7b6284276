"""A user's function as a jaxpr, which can be evaluated later when a call is lowered."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax

from jaxkern import _jaxpr


@dataclasses.dataclass(frozen=True, eq=False)
class TracedFunction:
    """A function of `(consts, *args)`. `jax.closure_convert` would leave some consts inside."""

    jaxpr: _jaxpr.Jaxpr
    out_tree: jax.tree_util.PyTreeDef

    @classmethod
    def of(cls, fn: Callable[..., Any], *args: Any) -> tuple[Self, list[jax.Array]]:
        """The traced function, and the values that it closes over."""
        closed, out_shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        return cls(_jaxpr.open_jaxpr(closed), jax.tree.structure(out_shapes)), list(closed.consts)

    def __call__(self, consts: Sequence[jax.Array], *args: Any) -> Any:
        results = _jaxpr.eval_jaxpr(self.jaxpr, consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(self.out_tree, results)

    def for_lowering(self) -> Self:
        """The function for arguments that vary over no manual axis, as is so during lowering."""
        if not jax.sharding.get_abstract_mesh().manual_axes:
            return self
        return dataclasses.replace(self, jaxpr=_jaxpr.without_varying_types(self.jaxpr))
