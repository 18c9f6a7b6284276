"""Calls the handler in ffi/ops/experts/grouped_gemm."""

from collections.abc import Mapping

import jax
import numpy as np

from jaxkern._primitive import (
    Arrays,
    Problem,
    Rejection,
    aligned,
    call_target,
    check_handler,
    unsupported,
    with_workspace,
)

PACK_SIZE = 8  # Elements in 16 bytes. The kernels copy whole packs.


def check_kernel(problem: Problem) -> Rejection | None:
    if problem.dtype.itemsize != 2:
        return unsupported(f"the dtype is {problem.dtype}")
    return check_handler(problem)


def grouped_gemm(
    problem: Problem,
    form: str,
    operands: Mapping[str, jax.Array | None],
    results: Mapping[str, jax.ShapeDtypeStruct],
    activation: str = "none",
    fill_gaps: bool = False,
    transpose_result: bool = False,
) -> Arrays:
    """`operands` has "a", "b" and "bounds", and may have "sources" and "destinations"."""
    present = {name: x for name, x in operands.items() if x is not None}
    groups, items, experts, _ = present["bounds"].shape
    rows = present.get("sources", present["a"]).shape[2]
    sizes = {"groups": groups, "items": items, "g": experts, "m": rows}
    target = problem.call.target
    found = call_target(
        target,
        {**present, "a": aligned(present["a"]), "b": aligned(present["b"])},
        with_workspace(results, target, problem.platform, sizes, np.dtype(np.int32)),
        {
            "form": form,
            "activation": activation,
            "fill_gaps": fill_gaps,
            "transpose_result": transpose_result,
        },
    )
    return {name: aligned(found[name]) for name in results}
