"""Makes new jaxprs from old ones."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def without_varying_axes(aval: Any) -> Any:
    axis_type = getattr(aval, "manual_axis_type", None)
    if axis_type and axis_type.varying:
        return aval.update(manual_axis_type=type(axis_type)())
    return aval


def without_varying_types(param: Any) -> Any:
    """A jaxpr that was traced inside `shard_map`, retyped for operands that do not vary.

    Other parameters of equations are returned as they are.
    """
    if type(param) is tuple:
        return tuple(map(without_varying_types, param))
    if not isinstance(param, Jaxpr):
        if isinstance(param, ClosedJaxpr):
            return param.replace(jaxpr=without_varying_types(param.jaxpr))
        return param
    retyped = functools.cache(lambda var: Var(without_varying_axes(var.aval)))

    def retype(atoms: Sequence[Any]) -> list[Any]:
        return [atom if isinstance(atom, Literal) else retyped(atom) for atom in atoms]

    def rewrite(eqn: JaxprEqn) -> JaxprEqn:
        eqn = eqn.replace(invars=retype(eqn.invars), outvars=retype(eqn.outvars))
        if eqn.primitive.name == "pvary":
            return eqn.replace(primitive=lax.copy_p, params={})
        return eqn.replace(params={k: without_varying_types(v) for k, v in eqn.params.items()})

    return param.replace(
        constvars=retype(param.constvars),
        invars=retype(param.invars),
        outvars=retype(param.outvars),
        eqns=[rewrite(eqn) for eqn in param.eqns],
    )
