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
    results: Sequence[Any] | None = None,
) -> list[Any]:
    """Runs a jaxpr on values of any kind, with `evaluate(equation, operands)` for each step.

    `results` are variables to return in place of the jaxpr's own.
    """
    jaxpr = open_jaxpr(closed)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*closed.consts, *operands], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, evaluate(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars if results is None else results)


def bind_equation(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[jax.Array]:
    """Evaluates one equation on new operands."""
    bound = eqn.primitive.get_bind_params(eqn.params)
    functions, params = bound if isinstance(bound, tuple) else ((), bound)
    results = eqn.primitive.bind(*functions, *operands, **params)
    return results if eqn.primitive.multiple_results else [results]
