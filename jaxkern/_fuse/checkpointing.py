"""Rewrites a jaxpr so that its gradient saves only each scan's carries."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxkern._primitive import compat


def with_checkpointed_scans(closed: compat.ClosedJaxpr) -> Callable[..., Any]:
    """The jaxpr as a function. Recomputing a step costs a kernel less than loading its values."""
    jaxpr = compat.open_jaxpr(closed)
    jaxpr = jaxpr.replace(eqns=list(map(_rewritten, jaxpr.eqns)))
    return lambda *args: compat.eval_jaxpr(jaxpr, closed.consts, *args)


def contains(closed: compat.ClosedJaxpr, primitive: str) -> bool:
    equations = compat.equations(compat.open_jaxpr(closed))
    return any(eqn.primitive.name == primitive for eqn in equations)


def _rewritten(eqn: compat.JaxprEqn) -> compat.JaxprEqn:
    name, params = eqn.primitive.name, dict(eqn.params)
    if name == "scan":
        checkpoint = functools.partial(jax.checkpoint, prevent_cse=False)
        params["jaxpr"] = _retraced(params["jaxpr"], checkpoint)
    elif name == "jit" and contains(params["jaxpr"], "scan"):
        params["jaxpr"] = _retraced(params["jaxpr"])
    elif name == "cond":
        params["branches"] = tuple(map(_retraced, params["branches"]))
    return eqn.replace(params=params)


def _retraced(closed: compat.ClosedJaxpr, wrap: Callable[..., Any] = lambda f: f) -> Any:
    return jax.make_jaxpr(wrap(with_checkpointed_scans(closed)))(*closed.in_avals)
