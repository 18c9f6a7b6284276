"""Users' functions as jaxprs that can be evaluated later, when a call is lowered."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var


@dataclasses.dataclass(frozen=True, eq=False)
class Closed:
    """A function `(consts, *args)`. `jax.closure_convert` would leave some consts inside."""

    jaxpr: Any
    out_tree: Any

    @classmethod
    def of(cls, fn: Callable[..., Any], *args: Any) -> tuple["Closed", list[Any]]:
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        return cls(traced.jaxpr, jax.tree.structure(shapes)), list(traced.consts)

    def __call__(self, consts: Any, *args: Any) -> Any:
        found = jax.core.eval_jaxpr(self.jaxpr, consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(self.out_tree, found)

    def invariant(self) -> "Closed":
        """For arguments that vary over no manual axis, as all do while a call is lowered."""
        if not jax.sharding.get_abstract_mesh().manual_axes:
            return self
        return dataclasses.replace(self, jaxpr=_invariant(self.jaxpr))


def invariant_type(aval: Any) -> Any:
    kind = getattr(aval, "manual_axis_type", None)
    return aval.update(manual_axis_type=type(kind)()) if kind and kind.varying else aval


def _invariant(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_invariant, param))
    if not isinstance(param, Jaxpr):
        is_closed = isinstance(param, ClosedJaxpr)
        return param.replace(jaxpr=_invariant(param.jaxpr)) if is_closed else param
    renamed = functools.cache(lambda var: Var(invariant_type(var.aval)))

    def each(atoms: Any) -> list[Any]:
        return [atom if isinstance(atom, Literal) else renamed(atom) for atom in atoms]

    def equation(eqn: Any) -> Any:
        eqn = eqn.replace(invars=each(eqn.invars), outvars=each(eqn.outvars))
        if eqn.primitive.name == "pvary":
            return eqn.replace(primitive=lax.copy_p, params={})
        return eqn.replace(params={name: _invariant(x) for name, x in eqn.params.items()})

    variables = {name: each(getattr(param, name)) for name in ("constvars", "invars", "outvars")}
    return param.replace(**variables, eqns=list(map(equation, param.eqns)))
