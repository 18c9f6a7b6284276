"""Calls the handler in ffi/ops/experts/grouped_gemm."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import numpy as np

from jaxkern._ops import templates
from jaxkern._ops.experts import plan, tf32
from jaxkern._primitive import (
    Arrays,
    Problem,
    Rejection,
    aligned,
    arguments,
    slower,
    unsupported,
    with_workspace,
)

PACK_SIZE = 8  # Elements in 16 bytes. The kernels copy whole packs.
_MIN_FLOAT32_ROWS = 2  # For each group. With fewer, many groups are empty and need not be read.


def check_kernel(
    problem: Problem, target: str = "jaxkern_grouped_gemm_out", dtype: np.dtype | None = None
) -> Rejection | None:
    """`dtype` is that of the operands, if it is not the problem's."""
    dtype, precision = problem.dtype if dtype is None else dtype, problem.options["precision"]
    if dtype.itemsize > 4:
        return unsupported(f"tensor cores do not take {dtype}")
    if dtype.itemsize == 4 and not arguments.allows_tf32(precision):
        return unsupported(f"TF32 is less exact than the precision {precision!r}")
    return templates.check_target(problem, target)


def check_rows(problem: Problem, rows: int, groups: int) -> Rejection | None:
    if problem.dtype == np.float32 and rows < _MIN_FLOAT32_ROWS * groups:
        return slower("few rows do not pay for transposing the weights")
    return None


def grouped_gemm(
    problem: Problem,
    form: str,
    operands: Mapping[str, jax.Array | None],
    results: Mapping[str, jax.ShapeDtypeStruct],
    epilogue: plan.Epilogue,
) -> Arrays:
    """The operands and the results have the names that the handler gives them."""
    present: Arrays = {name: x for name, x in operands.items() if x is not None}
    if present["a"].dtype == np.float32:
        form, present = tf32.with_inner_axis_last(
            problem, form, present, epilogue.transposes_result
        )
        epilogue = dataclasses.replace(epilogue, transposes_result=False)
    groups, items, experts, _ = present["bounds"].shape
    is_transposed = form == "rhs" and present["a"].dtype == np.float32
    rows = present.get("sources", present["a"]).shape[3 if is_transposed else 2]
    sizes = {"groups": groups, "items": items, "g": experts, "m": rows}
    target, dtype = f"jaxkern_grouped_gemm_{form}", next(iter(results.values())).dtype
    found = templates.call_templates(
        problem,
        target,
        functools.partial(plan.grouped_gemm, form, present, dtype, epilogue),
        {name: x if x.dtype == np.int32 else aligned(x) for name, x in present.items()},
        with_workspace(results, target, problem.platform, sizes, np.dtype(np.int32)),
        epilogue.options(),
    )
    return {name: aligned(found[name]) for name in results}
