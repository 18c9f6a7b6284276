"""Runs jaxprs one equation at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxkern._jaxpr.reading import open_jaxpr


def interpret(
    closed: ClosedJaxpr,
    operands: Sequence[Any],
    evaluate: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
) -> list[Any]:
    """Runs a jaxpr on values of any kind, with `evaluate(equation, operands)` for each step."""
    jaxpr = open_jaxpr(closed)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*closed.consts, *operands], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, evaluate(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def bind_equation(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[jax.Array]:
    """Evaluates one equation on new operands."""
    bound = eqn.primitive.get_bind_params(eqn.params)
    functions, params = bound if isinstance(bound, tuple) else ((), bound)
    results = eqn.primitive.bind(*functions, *operands, **params)
    return results if eqn.primitive.multiple_results else [results]


def with_invariants_hoisted(closed: ClosedJaxpr) -> Callable[..., Any]:
    """The function of a jaxpr with one result. Arrays that need no argument are computed now.

    Scalars that come from literals alone stay inside, where a compiler can fold them.
    """
    jaxpr = open_jaxpr(closed)
    known = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    of_literals: set[Any] = set()
    hoisted = {}
    for eqn in jaxpr.eqns:
        variables = [x for x in eqn.invars if not isinstance(x, Literal)]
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
