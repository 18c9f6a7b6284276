"""Attention's value for a few queries, by the kernel in ffi/ops/attention/decode."""

import functools

import jax
import numpy as np

from jaxkern._ops import templates
from jaxkern._ops.attention import generated, layout, plan, scaling
from jaxkern._ops.attention.problem import check_tensor_cores, handler_options, has_packed_halves
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Implementation,
    Problem,
    Rejection,
    Split,
    aligned,
    flattened,
    unsupported,
    with_workspace,
)

_TARGET = "jaxkern_decode_attention_fwd"
# Each eight rows read the keys again, mostly from L2. With more queries, tiles of 64 rows win.
_MAX_QUERIES = 8


def _check(problem: Problem) -> Rejection | None:
    if problem.sizes["t"] > _MAX_QUERIES:
        return unsupported(f"the decoding kernel takes up to {_MAX_QUERIES} queries")
    if rejection := check_tensor_cores(problem, _TARGET):
        return rejection
    if not has_packed_halves(problem):
        return unsupported("the decoding kernel takes 16-bit heads, in multiples of 8 channels")
    if problem.has("seeds") or problem.wants("out_low"):
        return unsupported("the decoding kernel has no dropout, and saves nothing for derivatives")
    return templates.check_target(problem, _TARGET) or generated.check(problem)


def _decode(scales: jax.Array | None, flat: FlatCall) -> Arrays:
    sizes = flat.sizes
    results = {"out": layout.rows_type(flat, "t", sizes["k"] * sizes["g"], sizes["v"])}
    if "logsumexp" in flat.results:
        results["logsumexp"] = layout.logsumexp_type(flat)
    found = templates.call_templates(
        flat.problem,
        _TARGET,
        functools.partial(plan.decode, flat),
        layout.operands(flat, scales),
        with_workspace(results, _TARGET, flat.problem.platform, sizes, np.dtype(np.int32)),
        handler_options(flat.problem),
    )
    # The repair stores whole packs.
    return {name: aligned(found[name]) for name in results}


def _run(problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
    arrays = {slot.name: x for slot, x in zip(problem.call.operands, operands, strict=True)}
    scales = scaling.scaling_of(problem, arrays).table if scaling.is_needed(problem) else None
    run = flattened(functools.partial(_decode, scales), keeps_batch=layout.is_sliced)
    return run(problem, split, *operands)


IMPLEMENTATION = Implementation(_run, _check, "the decoding kernel")
