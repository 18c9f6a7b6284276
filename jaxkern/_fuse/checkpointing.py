"""Rewrites a jaxpr so that its gradient saves only each scan's carries."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxkern import _jaxpr


def with_checkpointed_scans(closed: _jaxpr.ClosedJaxpr) -> Callable[..., Any]:
    """The jaxpr as a function. Recomputing a step costs a kernel less than loading its values."""
    jaxpr = _jaxpr.open_jaxpr(closed)
    jaxpr = jaxpr.replace(eqns=list(map(_rewritten, jaxpr.eqns)))
    return lambda *args: _jaxpr.eval_jaxpr(jaxpr, closed.consts, *args)


def contains(closed: _jaxpr.ClosedJaxpr, primitive: str) -> bool:
    equations = _jaxpr.equations(_jaxpr.open_jaxpr(closed))
    return any(eqn.primitive.name == primitive for eqn in equations)


def _rewritten(eqn: _jaxpr.JaxprEqn) -> _jaxpr.JaxprEqn:
    name, params = eqn.primitive.name, dict(eqn.params)
    if name == "scan":
        checkpoint = functools.partial(jax.checkpoint, prevent_cse=False)
        params["jaxpr"] = _retraced(params["jaxpr"], checkpoint)
    elif name == "jit" and contains(params["jaxpr"], "scan"):
        params["jaxpr"] = _retraced(params["jaxpr"])
    elif name == "cond":
        params["branches"] = tuple(map(_retraced, params["branches"]))
    return eqn.replace(params=params)


def _retraced(closed: _jaxpr.ClosedJaxpr, wrap: Callable[..., Any] = lambda f: f) -> Any:
    return jax.make_jaxpr(wrap(with_checkpointed_scans(closed)))(*closed.in_avals)
