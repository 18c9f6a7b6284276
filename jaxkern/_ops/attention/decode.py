"""Attention's value for one query, by the kernel in ffi/ops/attention/decode."""

import functools

import jax
import numpy as np

from jaxkern import _native
from jaxkern._ops import templates
from jaxkern._ops.attention import plan
from jaxkern._ops.attention.problem import check_tensor_cores, integer_window
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Implementation,
    Problem,
    Rejection,
    flattened,
    unsupported,
    with_workspace,
)

_TARGET = "jaxkern_decode_attention_fwd"
_MAX_HEAD_SIZE = _native.CONSTANTS["attention_max_decode_head_size"]
_MAX_GROUP = _native.CONSTANTS["attention_max_decode_group"]


def _check(problem: Problem) -> Rejection | None:
    if problem.sizes["t"] != 1 or problem.wants("logsumexp"):
        return unsupported("the decoding kernel takes one query, and gives no logsumexp")
    if rejection := check_tensor_cores(problem, _MAX_HEAD_SIZE, _TARGET):
        return rejection
    if problem.has("bias", "mask", "factor", "query_ids", "seeds"):
        return unsupported(
            "the decoding kernel takes no bias, mask, traced scale, documents or dropout"
        )
    if problem.sizes["d"] != problem.sizes["v"]:
        return unsupported("the decoding kernel needs keys and values of one width")
    if problem.sizes["g"] > _MAX_GROUP:
        return unsupported(f"a key head has over {_MAX_GROUP} query heads")
    return templates.check_target(problem, _TARGET)


def _run(flat: FlatCall) -> Arrays:
    sizes, query = flat.sizes, flat.operands["query"]
    core = sizes["items"], sizes["k"] * sizes["g"], sizes["d"]
    out = jax.ShapeDtypeStruct((sizes["groups"], *core), query.dtype)
    operands = {**flat.operands, "query": query.reshape(-1, *core)}
    if "sinks" in operands:
        operands["sinks"] = operands["sinks"].reshape(-1, *core[:2])
    options = {name: flat.problem.options[name] for name in ("scale", "softcap")}
    return templates.call_templates(
        flat.problem,
        _TARGET,
        functools.partial(plan.decode, flat.problem),
        operands,
        with_workspace({"out": out}, _TARGET, flat.problem.platform, sizes, np.dtype(np.float32)),
        options | integer_window(flat.problem),
    )


IMPLEMENTATION = Implementation(flattened(_run), _check, "the decoding kernel")
