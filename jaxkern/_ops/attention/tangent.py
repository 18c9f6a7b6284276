"""Attention's tangent, by the tensor-core kernel in ffi/ops/attention/tangent."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern import _native
from jaxkern._ops.attention.problem import check_tensor_cores, integer_window
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Implementation,
    Problem,
    Rejection,
    call_target,
    check_handler,
    flattened,
    unsupported,
)

_MAX_HEAD_SIZE = _native.CONSTANTS["attention_max_head_size"]


def _check(problem: Problem) -> Rejection | None:
    if rejection := check_tensor_cores(problem, _MAX_HEAD_SIZE):
        return rejection
    if problem.has("bias", "mask"):
        return unsupported("there is a bias or a mask")
    if problem.has("factor"):
        return unsupported("the scale is traced")
    return check_handler(problem)


def _run(flat: FlatCall) -> Arrays:
    window = integer_window(flat.problem)
    operands = {
        name: lax.collapse(x, 3, 5) if name.endswith(("query", "out")) else x
        for name, x in flat.operands.items()
        if name != "logsumexp"  # The kernel's online softmax finds it again.
    }
    operands = _without_unseen(flat, operands, **window)
    query = operands["query"]
    shape = flat.sizes["groups"], flat.sizes["items"], *query.shape[2:]
    results = {"d_out": jax.ShapeDtypeStruct(shape, query.dtype)}
    attributes = {"scale": flat.problem.options["scale"], **window}
    return call_target(flat.target, operands, results, attributes)


def _without_unseen(
    flat: FlatCall, operands: dict[str, jax.Array], left: int, right: int
) -> dict[str, jax.Array]:
    """Hides the positions that the window pairs with nothing, since they may hold NaN.

    The kernel reads nothing past a length, so only those at the start need to be zeroed.
    """
    queries, keys = flat.sizes["t"], flat.sizes["s"]
    if flat.problem.has("query_length", "key_length") or not -left <= keys - queries <= right:
        full = jnp.ones((1, flat.sizes["items"]), jnp.int32)
        query_length = jnp.clip(operands.get("query_length", full * queries), 0, queries)
        key_length = jnp.clip(operands.get("key_length", full * keys), 0, keys)
        operands["query_length"] = jnp.minimum(query_length, key_length + left)
        operands["key_length"] = jnp.minimum(key_length, query_length + right)
    for name, x in operands.items():
        side = right if name.endswith("query") else left if name.endswith(("key", "value")) else 0
        if side < 0 or (left + right < 0 and x.ndim > 2):
            is_paired = (lax.broadcasted_iota(jnp.int32, x.shape, 2) >= -side) & (left + right >= 0)
            operands[name] = jnp.where(is_paired, x, 0)
    return operands


IMPLEMENTATION = Implementation(flattened(_run), _check)
