"""Makes new jaxprs from old ones."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval
from jax.sharding import NamedSharding, PartitionSpec

_LAZY_RULES = "jvp_jaxpr_fun", "fwd_jaxpr_thunk"  # Custom derivatives are traced when first needed.


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def without_varying_axes(aval: Any) -> Any:
    axis_type = getattr(aval, "manual_axis_type", None)
    if axis_type and axis_type.varying:
        return aval.update(manual_axis_type=type(axis_type)())
    return aval


def without_varying_types(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr that was traced inside `shard_map`, retyped for operands that do not vary."""
    return _retyped(without_varying_axes, lambda eqn: _copy_in_place_of(eqn, "pvary"), jaxpr)


def on_current_mesh(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr that was traced under any mesh, retyped for operands that are not sharded."""
    mesh = jax.sharding.get_abstract_mesh()
    context = jax.make_jaxpr(lambda x: lax.neg(x))(0).eqns[0].ctx

    def retype(aval: Any) -> Any:
        if not isinstance(aval, jax.core.ShapedArray):
            return aval
        return aval.update(sharding=NamedSharding(mesh, PartitionSpec()))

    def edit(eqn: JaxprEqn) -> JaxprEqn:
        eqn = _copy_in_place_of(eqn, "reshard", "sharding_constraint")
        params = {k: None if isinstance(v, NamedSharding) else v for k, v in eqn.params.items()}
        return eqn.replace(params=params, ctx=context)

    return _retyped(retype, edit, jaxpr)


def _copy_in_place_of(eqn: JaxprEqn, *names: str) -> JaxprEqn:
    return eqn.replace(primitive=lax.copy_p, params={}) if eqn.primitive.name in names else eqn


def _retyped(retype: Callable[[Any], Any], edit: Callable[[JaxprEqn], JaxprEqn], param: Any) -> Any:
    """Changes every type and equation in a jaxpr. Other parameters are returned as they are."""
    inner = functools.partial(_retyped, retype, edit)
    if type(param) is tuple:
        return tuple(map(inner, param))
    if not isinstance(param, Jaxpr):
        return param.replace(jaxpr=inner(param.jaxpr)) if isinstance(param, ClosedJaxpr) else param
    new_variable = functools.cache(lambda var: Var(retype(var.aval)))

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [atom if isinstance(atom, Literal) else new_variable(atom) for atom in atoms]

    def lazily(eqn: JaxprEqn, rule: linear_util.WrappedFun) -> linear_util.WrappedFun:
        def traced(*args: Any) -> Any:
            with eqn.ctx.manager:
                results = rule.call_wrapped(*args)
            return inner(results)

        return linear_util.wrap_init(traced, debug_info=rule.debug_info)

    def rewrite(eqn: JaxprEqn) -> JaxprEqn:
        params = {
            name: lazily(eqn, value) if name in _LAZY_RULES else inner(value)
            for name, value in eqn.params.items()
        }
        invars, outvars = renamed(eqn.invars), renamed(eqn.outvars)
        return edit(eqn.replace(invars=invars, outvars=outvars, params=params))

    return param.replace(
        constvars=renamed(param.constvars),
        invars=renamed(param.invars),
        outvars=renamed(param.outvars),
        eqns=[rewrite(eqn) for eqn in param.eqns],
    )
