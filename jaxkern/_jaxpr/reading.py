"""Reads jaxprs and their equations."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    jaxprs_in_params,
    subjaxprs,
)
from jax.interpreters import partial_eval


def open_jaxpr(closed: ClosedJaxpr) -> Jaxpr:
    """The jaxpr without its constants. jax 0.12 marks this attribute as legacy."""
    return closed.jaxpr


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, followed by those of nested jaxprs."""
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def nested_equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    for inner in jaxprs_in_params(eqn.params):
        yield from equations(inner)


def is_same_program(a: Jaxpr, b: Jaxpr) -> bool:
    """Whether two traces of one function agree, in their literals and in jaxkern's calls too."""

    def unprinted(jaxpr: Jaxpr) -> Iterator[object]:
        for eqn in equations(jaxpr):
            yield eqn.params.get("call")
            inner = (x.consts for x in eqn.params.values() if isinstance(x, ClosedJaxpr))
            yield [id(const) for consts in inner for const in consts]
            yield [np.asarray(x.val).tobytes() for x in eqn.invars if isinstance(x, Literal)]

    return str(a) == str(b) and list(unprinted(a)) == list(unprinted(b))


def inputs_used_by(jaxpr: Jaxpr, output: int) -> list[bool]:
    """For each input, whether the output at this position depends on it."""
    return partial_eval.dce_jaxpr(jaxpr, [i == output for i in range(len(jaxpr.outvars))])[1]


def equation_types(eqn: JaxprEqn) -> tuple[list[Any], list[Any]]:
    """The abstract values of the operands and of the results."""
    return [var.aval for var in eqn.invars], [var.aval for var in eqn.outvars]


def inlined_jaxpr(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The body of a `jax.jit` equation, or None for any other."""
    return eqn.params["jaxpr"] if eqn.primitive.name == "jit" else None


_VIEW_PRIMITIVES = {
    "broadcast_in_dim",
    "convert_element_type",
    "name",
    "pvary",
    "reshape",
    "slice",
    "squeeze",
    "stop_gradient",
    "transpose",
}


def is_view(eqn: JaxprEqn) -> bool:
    """Whether each result has the same bytes, in the same order, as the operand at its position."""
    name = eqn.primitive.name
    if name not in _VIEW_PRIMITIVES:
        return name == "optimization_barrier"
    (before, *_), (after,) = equation_types(eqn)
    order = eqn.params["dimensions"] if name == "reshape" else eqn.params.get("permutation")
    long_axes = [axis for axis in order or () if before.shape[axis] != 1]
    keeps_order = long_axes == sorted(long_axes)
    return keeps_order and before.size == after.size and before.dtype == after.dtype


_LOOPING_PRIMITIVES = {
    *("while", "scan", "cond", "sort", "ffi_call", "pure_callback", "pallas_call"),
    *(x.name for x in vars(jax.lax.linalg).values() if isinstance(x, Primitive)),
}


def may_loop(eqn: JaxprEqn) -> bool:
    """Whether it may take far longer than a pass over its arrays."""
    return eqn.primitive.name in _LOOPING_PRIMITIVES or "call" in eqn.params


def ffi_call_of(eqn: JaxprEqn) -> tuple[str, Mapping[str, Any], Mapping[int, int]] | None:
    """The target, attributes and operand-to-result aliases of an `ffi_call`, or None."""
    if eqn.primitive.name != "ffi_call":
        return None
    params = eqn.params
    return params["target_name"], dict(params["attributes"]), dict(params["input_output_aliases"])


def tag_of(eqn: JaxprEqn) -> str | None:
    return eqn.params["name"] if eqn.primitive.name == "name" else None


def computed_residuals(pullback_of: Callable[..., Any], *args: Any) -> dict[int, ShapedArray]:
    """The residuals in `pullback_of(*args)` that depend on both of the first two arguments.

    Keys are positions among the leaves of the pullback, which is a pytree. Replacing those leaves
    hands a library's gradient the results of an earlier forward pass.
    """
    jaxpr = open_jaxpr(jax.make_jaxpr(pullback_of)(*args))
    return {
        position: var.aval  # type: ignore[misc]
        for position, var in enumerate(jaxpr.outvars)
        if all(inputs_used_by(jaxpr, position)[:2])
    }
