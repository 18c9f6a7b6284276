"""Takes out of a function of scalars the work that a kernel would repeat for every element."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxkern._jaxpr.evaluating import bind_equation, interpret
from jaxkern._jaxpr.reading import nested_equations, open_jaxpr

# In CUDA these have branches, across which the compiler does not share a value between its uses.
_COSTLY = frozenset(["pow", "div", "sqrt", "log", "log1p", "expm1", "sin", "cos", "tan"])


def _variables(atoms: Sequence[Any]) -> list[Var]:
    return [x for x in atoms if not isinstance(x, Literal)]


def with_invariants_hoisted(closed: ClosedJaxpr) -> Callable[..., Any]:
    """The function of a jaxpr with one result. Arrays that need no argument are computed now.

    Scalars that come from literals alone stay inside, where a compiler can fold them.
    """
    jaxpr = open_jaxpr(closed)
    known = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    of_literals: set[Any] = set()
    hoisted = {}
    for eqn in jaxpr.eqns:
        variables = _variables(eqn.invars)
        if eqn.effects or not all(x in known for x in variables):
            continue
        results = bind_equation(
            eqn, [x.val if isinstance(x, Literal) else known[x] for x in eqn.invars]
        )
        known.update(zip(eqn.outvars, results, strict=True))
        if of_literals.issuperset(variables) and not any(x.ndim for x in results):
            of_literals.update(eqn.outvars)
        else:
            hoisted[id(eqn)] = results

    def evaluate(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        return hoisted[id(eqn)] if id(eqn) in hoisted else bind_equation(eqn, operands)

    return lambda *args: interpret(closed, args, evaluate)[0]


def with_tables(closed: ClosedJaxpr, position: int, indices: jax.Array) -> Callable[..., Any]:
    """The function of a jaxpr with one result, whose argument at `position` is one of `indices`.

    Those count from 0. Each costly float that needs no other argument is computed now for all of
    them, and the function looks it up.
    """
    jaxpr = open_jaxpr(closed)
    wanted = _costly_floats_of(jaxpr, jaxpr.invars[position])

    def entries(index: jax.Array) -> list[jax.Array]:
        return _values_of(closed, [index] * len(jaxpr.invars), wanted, {})

    tables = dict(zip(wanted, jax.vmap(entries)(indices), strict=True))

    def function(*args: jax.Array) -> jax.Array:
        found = {
            x: lax.dynamic_index_in_dim(table, args[position], keepdims=False)
            for x, table in tables.items()
        }
        return _values_of(closed, args, jaxpr.outvars, found)[0]

    return function


def _costly_floats_of(jaxpr: Jaxpr, argument: Var) -> list[Var]:
    """The costly floats that depend on no other argument, but are next combined with one."""
    constant, varying = set(jaxpr.constvars), {argument}
    costly: set[Var] = set()
    used = _variables(jaxpr.outvars)
    for eqn in jaxpr.eqns:
        variables = _variables(eqn.invars)
        if eqn.effects or not all(x in constant or x in varying for x in variables):
            used += variables
        elif varying.isdisjoint(variables):
            constant.update(eqn.outvars)
        else:
            varying.update(eqn.outvars)
            steps = [eqn, *nested_equations(eqn)]
            if costly.intersection(variables) or any(x.primitive.name in _COSTLY for x in steps):
                costly.update(eqn.outvars)
    types: dict[Var, Any] = {x: x.aval for x in used if x in costly}
    return [x for x, aval in types.items() if jnp.issubdtype(aval.dtype, jnp.floating)]


def _values_of(
    closed: ClosedJaxpr, args: Sequence[Any], atoms: Sequence[Any], given: dict[Var, Any]
) -> list[Any]:
    """Runs only the equations that the atoms need, when some variables are given."""
    jaxpr = open_jaxpr(closed)
    live, needed = set(_variables(atoms)), set()
    for eqn in reversed(jaxpr.eqns):
        if any(x in live and x not in given for x in eqn.outvars):
            needed.add(id(eqn))
            live.update(_variables(eqn.invars))

    def evaluate(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        results = bind_equation(eqn, operands) if id(eqn) in needed else [None] * len(eqn.outvars)
        return [given.get(x, result) for x, result in zip(eqn.outvars, results, strict=True)]

    return interpret(closed, args, evaluate, atoms)
