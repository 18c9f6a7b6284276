"""Attention's tangent, by the tensor-core kernel in ffi/ops/attention."""

import jax

from jaxkern._ops.attention.problem import MAX_LENGTH, check_tensor_cores, merge_heads
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Implementation,
    Problem,
    Rejection,
    call_target,
    check_handler,
    flattened,
)


def _check(problem: Problem) -> Rejection | None:
    return check_tensor_cores(problem) or check_handler(problem)


def _run(flat: FlatCall) -> Arrays:
    operands = merge_heads(flat.operands)
    del operands["logsumexp"]  # The kernel's online softmax finds it again.
    query = operands["query"]
    shape = flat.sizes["groups"], flat.sizes["items"], *query.shape[2:]
    options = flat.problem.options
    attributes = {"scale": options["scale"]}
    for side in "left", "right":
        attributes[side] = int(min(max(options[side], -MAX_LENGTH), MAX_LENGTH))
    results = {"d_out": jax.ShapeDtypeStruct(shape, query.dtype)}
    return call_target(flat.target, operands, results, attributes)


IMPLEMENTATION = Implementation(flattened(_run), _check)
