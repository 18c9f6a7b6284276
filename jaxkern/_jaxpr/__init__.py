"""Walks, evaluates and rewrites jaxprs. JAX does not promise that their interface is stable."""

from jax.core import eval_jaxpr
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

from jaxkern._jaxpr.evaluating import bind_equation, interpret
from jaxkern._jaxpr.hoisting import with_invariants_hoisted, with_tables
from jaxkern._jaxpr.reading import (
    computed_residuals,
    equation_types,
    equations,
    ffi_call_of,
    inlined_jaxpr,
    inputs_used_by,
    is_same_program,
    is_view,
    may_loop,
    nested_equations,
    open_jaxpr,
    tag_of,
)
from jaxkern._jaxpr.rebinding import (
    bodies_reading,
    has_body,
    in_place_of,
    is_checkpoint,
    is_loop,
    is_plain_call,
    is_transposed,
    line_of,
    scan_counts,
    with_bodies,
    with_pytrees,
)
from jaxkern._jaxpr.rewriting import (
    on_current_mesh,
    without_dead_code,
    without_varying_axes,
    without_varying_types,
)

__all__ = [
    "ClosedJaxpr",
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "bind_equation",
    "bodies_reading",
    "computed_residuals",
    "equation_types",
    "equations",
    "eval_jaxpr",
    "ffi_call_of",
    "has_body",
    "in_place_of",
    "inlined_jaxpr",
    "inputs_used_by",
    "interpret",
    "is_checkpoint",
    "is_loop",
    "is_plain_call",
    "is_same_program",
    "is_transposed",
    "is_view",
    "jaxpr_as_fun",
    "line_of",
    "may_loop",
    "nested_equations",
    "on_current_mesh",
    "open_jaxpr",
    "scan_counts",
    "tag_of",
    "with_bodies",
    "with_invariants_hoisted",
    "with_pytrees",
    "with_tables",
    "without_dead_code",
    "without_varying_axes",
    "without_varying_types",
]
