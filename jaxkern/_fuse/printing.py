"""Moves `jax.debug.print` and `debug.callback` out of a function, to be called after its kernel.

Their operands become further results. One in a `cond` or a `while_loop` stays where it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from jaxkern import _jaxpr

_PRINTS = ("debug_print", "debug_callback")


def has_prints(closed: _jaxpr.ClosedJaxpr) -> bool:
    return any(map(_is_moved, _jaxpr.open_jaxpr(closed).eqns))


def _is_moved(eqn: _jaxpr.JaxprEqn) -> bool:
    name = eqn.primitive.name
    return name in _PRINTS or (name in ("jit", "scan") and has_prints(eqn.params["jaxpr"]))


def with_records(closed: _jaxpr.ClosedJaxpr, *args: Any) -> tuple[Sequence[Any], list[Any]]:
    """The jaxpr's results, and for each equation that is moved, what it would have printed."""
    records: list[Any] = []

    def evaluate(eqn: _jaxpr.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if not _is_moved(eqn):
            return _jaxpr.bind_equation(eqn, operands)
        if eqn.primitive.name in _PRINTS:
            records.append(lax.stop_gradient(operands))
            return []
        run = _scan if eqn.primitive.name == "scan" else _call
        results, own = run(eqn, operands)
        records.append(own)
        return results

    return _jaxpr.interpret(closed, args, evaluate), records


def _call(eqn: _jaxpr.JaxprEqn, operands: list[Any]) -> tuple[Sequence[Any], list[Any]]:
    return with_records(eqn.params["jaxpr"], *operands)


def _scan(eqn: _jaxpr.JaxprEqn, operands: list[Any]) -> tuple[Sequence[Any], list[Any]]:
    consts, carries = _jaxpr.scan_counts(eqn)

    def step(state: list[Any], rows: list[Any]) -> tuple[list[Any], Any]:
        results, records = _call(eqn, [*operands[:consts], *state, *rows])
        return list(results[:carries]), (results[carries:], records)

    first, series = operands[consts : consts + carries], operands[consts + carries :]
    last, (stacks, records) = _like(eqn, step, first, series)
    return [*last, *stacks], records


def _like(scan: _jaxpr.JaxprEqn, step: Callable[..., Any], first: Any, series: Any) -> Any:
    return lax.scan(step, first, series, scan.params["length"], scan.params["reverse"])


def replay(closed: _jaxpr.ClosedJaxpr, records: Sequence[Any]) -> None:
    moved = filter(_is_moved, _jaxpr.open_jaxpr(closed).eqns)
    for eqn, own in zip(moved, records, strict=True):
        if eqn.primitive.name in _PRINTS:
            _jaxpr.bind_equation(eqn, own)
        elif eqn.primitive.name == "jit":
            replay(eqn.params["jaxpr"], own)
        else:
            _like(eqn, functools.partial(_replay_step, eqn.params["jaxpr"]), None, own)


def _replay_step(body: _jaxpr.ClosedJaxpr, _: None, records: Sequence[Any]) -> tuple[None, None]:
    replay(body, records)
    return None, None
