"""Walks a jaxpr, and applies to each equation the rule of its primitive."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal, subjaxprs

from jaxkern._fuse.code import SMALL, Array, Code, Index, Unfit, constant

# From the code, an equation and its operands to its results.
Rule = Callable[..., Sequence[Array]]
RULES: dict[str, Rule] = {}
_LOOSE_ELEMENTS = 1024  # What a thread may loop over, beside series of its scans' steps.


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def element_rule(*names: str) -> Callable[[Callable[..., str]], Any]:
    """For a function `(eqn, index, *operands)` that gives one element of the only result."""

    def register(element: Callable[..., str]) -> Any:
        def apply(code: Code, eqn: Any, *operands: Array) -> list[Array]:
            return [result(code, eqn, lambda index: element(eqn, index, *operands))]

        rule(*names)(apply)
        return element

    return register


def expansion(*names: str) -> Callable[[Callable[..., Any]], Any]:
    """For a function `(params, *operands)` that says the same in simpler JAX."""

    def register(function: Callable[..., Any]) -> Any:
        def apply(code: Code, eqn: Any, *operands: Array) -> Sequence[Array]:
            return _traced(code, eqn, functools.partial(function, eqn.params), operands)

        rule(*names)(apply)
        return function

    return register


def result(code: Code, eqn: Any, element: Callable[[Index], str], which: int = 0) -> Array:
    aval = eqn.outvars[which].aval
    return Array(code, aval.shape, aval.dtype, element)


def _traced(code: Code, eqn: Any, function: Callable[..., Any], operands: Any) -> list[Array]:
    types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
    try:
        return inline(code, jax.make_jaxpr(function)(*types), operands)
    except Unfit as unfit:
        unfit.place = ""
        raise


def most_elements(jaxpr: Any) -> int:
    """What the body of a function or a loop may loop over: a series for its own scans' steps."""
    return max(_LOOSE_ELEMENTS, SMALL * _steps(jaxpr))


@contextlib.contextmanager
def limited_to(code: Code, closed: Any) -> Iterator[None]:
    outer, code.most_elements = code.most_elements, most_elements(closed.jaxpr)
    yield
    code.most_elements = outer


@contextlib.contextmanager
def blaming(eqn: Any) -> Iterator[None]:
    try:
        yield
    except Unfit as unfit:
        # JAX traces its own functions once, so a line inside one may be an earlier caller's.
        if eqn and (not unfit.place or _calls_jaxs_own(eqn)):
            name = unfit.place.partition(" at ")[0] or eqn.primitive.name
            unfit.place = f"{name} at {source_info_util.summarize(eqn.source_info)}"
        raise


def _steps(jaxpr: Any) -> int:
    scans = [e for e in jaxpr.eqns if e.primitive.name == "scan"]
    nested = [e.params["length"] * _steps(e.params["jaxpr"].jaxpr) for e in scans]
    return max([1, *nested, *map(_steps, subjaxprs(jaxpr))])


def inline(code: Code, closed: Any, operands: Sequence[Array], consts: Any = ()) -> list[Array]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, operands, strict=True))
    for var, value in zip(jaxpr.constvars, consts or getattr(closed, "consts", ()), strict=True):
        values[var] = constant(code, value, var.aval.dtype)

    def read(var: Any) -> Array:
        dtype = var.aval.dtype
        return constant(code, var.val, dtype) if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        with blaming(eqn):
            results = _apply(code, eqn, list(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, (x.settled() for x in results), strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(code: Code, eqn: Any, operands: list[Array]) -> Sequence[Array]:
    if eqn.primitive.name in RULES:
        return RULES[eqn.primitive.name](code, eqn, *operands)
    if "call_hi_primitive" in eqn.primitive.name:  # JAX knows how to say these in simpler ones.
        return _traced(code, eqn, functools.partial(eqn.primitive.to_lojax, **eqn.params), operands)
    raise Unfit("fuse has no rule for this primitive")


def _calls_jaxs_own(eqn: Any) -> bool:
    home = os.path.dirname(jax.__file__)
    return (
        eqn.primitive.name == "jit" and home in eqn.params["jaxpr"].jaxpr.debug_info.func_src_info
    )
