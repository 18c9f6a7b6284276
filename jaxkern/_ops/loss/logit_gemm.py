"""Calls the handlers in ffi/ops/loss/logits, which reduce the logits in their GEMM's epilogue."""

import dataclasses
import functools
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _native
from jaxkern._ops import templates
from jaxkern._ops.experts.grouped_gemm import PACK_SIZE, check_kernel
from jaxkern._ops.loss import plan
from jaxkern._ops.loss.logits import Logits, combine, over_first_axis
from jaxkern._primitive import (
    Arrays,
    Problem,
    Rejection,
    aligned,
    slower,
    unsupported,
    with_workspace,
)

Type = jax.ShapeDtypeStruct

NAME = "the logits' GEMM"
TILE_CLASSES = _native.CONSTANTS["gemm_block_columns"]
_TARGET = "jaxkern_logit_gemm"
_COEFFICIENTS = "shift", "other_shift", "scale", "tilt", "offset", "on_label"
_TILE_TOKENS = 64
_MIN_TOKENS, _MIN_TOKENS_TO_TRANSPOSE = 129, 1024


def check(problem: Problem) -> Rejection | None:
    """It has one answer for all passes."""
    *token_axes, _ = problem.call.inputs[0].core_shape(problem.sizes)
    tokens = math.prod(token_axes)
    inputs = zip(problem.call.inputs, problem.avals, strict=False)
    models = [x for slot, x in inputs if slot.name.endswith("hidden")]
    for hidden in models:
        if rejection := check_kernel(problem, _TARGET, hidden.dtype):
            return rejection
        if hidden.shape[-1] % PACK_SIZE:
            return unsupported(f"the hidden states' width is not a multiple of {PACK_SIZE}")
    if tokens < _MIN_TOKENS:
        return slower("few tokens leave the GEMM's tiles empty, and have few logits to store")
    transposes = not problem.options["transposed"] and any(x.dtype == np.float32 for x in models)
    if transposes and tokens < _MIN_TOKENS_TO_TRANSPOSE:
        return slower("few float32 tokens do not pay for transposing the weight")
    return None


def in_whole_packs(weight: jax.Array, transposed: bool) -> jax.Array:
    """With zeros for more classes, so that the rows of the logits' gradient are aligned."""
    axis = weight.ndim - 1 - transposed
    widths = [(0, -size % PACK_SIZE * (i == axis)) for i, size in enumerate(weight.shape)]
    return jnp.pad(weight, widths)


def padded(logits: Logits) -> Logits:
    """With its weights in whole packs."""
    transposed = logits.flat.problem.options["transposed"]
    arrays = {
        name: in_whole_packs(x, transposed) if name.endswith("weight") else x
        for name, x in logits.arrays.items()
    }
    return dataclasses.replace(logits, arrays=arrays)


def statistics(logits: Logits, optional: Collection[str]) -> Arrays:
    """As `Logits.statistics`. `optional` may also name "total"."""
    return over_tiles(_reduce(logits, "statistics", optional), logits)


def exponentials(logits: Logits, optional: Collection[str]) -> Arrays:
    """The statistics of each tile, with its "base", and the exponentials as "result"."""
    return _reduce(logits, "exponentials", optional)


def over_tiles(found: Arrays, logits: Logits) -> dict[str, jax.Array]:
    """Combines what the kernel gave for each tile."""
    parts = {
        name: x.swapaxes(0, 1) for name, x in found.items() if name not in ("target", "result")
    }
    total = combine(parts, over_first_axis)
    if "argmax" in total:
        total["argmax"] += logits.first
    return total | {name: found[name] for name in found.keys() & {"target"}}


def gradient(logits: Logits, coefficients: Arrays) -> jax.Array:
    """As `Logits.gradient`, but rounded, and with finite numbers up to a whole pack of classes."""
    columns = jnp.broadcast_arrays(*(coefficients.get(name, 0.0) for name in _COEFFICIENTS))
    operands = {"coefficients": jnp.stack(columns, -1, dtype=np.float32)}
    return _call(logits, "gradient", set(coefficients), operands, {})["result"]


def rescaled(problem: Problem, exponentials: jax.Array, **per_row: jax.Array) -> jax.Array:
    """`per_row` has the other arrays of the kernel's `Rescale`."""
    rows = exponentials.shape[:2]
    operands = {name: jnp.broadcast_to(x, rows + x.shape[2:]) for name, x in per_row.items()}
    found = templates.call_templates(
        problem,
        "jaxkern_logit_rescale",
        functools.partial(plan.rescale, exponentials.dtype),
        {name: x[:, None] for name, x in {"exponentials": exponentials, **operands}.items()},
        {"result": Type((rows[0], 1, *exponentials.shape[1:]), exponentials.dtype)},
        {},
        {"exponentials": "result"},
    )
    return found["result"][:, 0]


def _reduce(logits: Logits, task: str, optional: Collection[str]) -> Arrays:
    tokens = logits.arrays["hidden"].shape[1]
    names = ["row_max", "row_sum", *optional, *["base"] * (task == "exponentials")]
    names += ["other_max", "other_sum"] * logits.has_teacher
    shape = math.ceil(logits.classes / TILE_CLASSES), tokens
    results = {name: Type(shape, np.int32 if name == "argmax" else np.float32) for name in names}
    if not logits.has_teacher:
        results["target"] = Type((tokens,), np.float32)
    return _call(logits, task, set(optional), {}, results)


def _teachers_logits(logits: Logits) -> jax.Array:
    tokens = logits.arrays["hidden"].shape[1]
    tiles = math.ceil(tokens / _TILE_TOKENS), math.ceil(logits.classes / TILE_CLASSES)
    types = {"teacher": Type((*tiles, _TILE_TOKENS * TILE_CLASSES), np.float32)}
    return _call(logits.teacher, "teacher", set(), {}, types)["teacher"]


def _call(
    logits: Logits, task: str, optional: set[str], per_token: Arrays, types: dict[str, Type]
) -> Arrays:
    """`types` are those of one group's results. The weights must be aligned."""
    problem, arrays, groups = logits.flat.problem, logits.arrays, logits.flat.sizes["groups"]
    tokens, transposed = arrays["hidden"].shape[1], problem.options["transposed"]
    weight = arrays["weight"]
    if weight.dtype == np.float32 and not transposed:  # Tensor cores cannot transpose TF32.
        weight, transposed = weight.mT, True
    elif not transposed:
        weight = in_whole_packs(weight, transposed)
    operands = {"hidden": aligned(arrays["hidden"]), "weight": weight, **per_token}
    # Its shape tells the handler how many groups there are.
    operands["bounds"] = jnp.broadcast_to(np.array([0, tokens], np.int32), (groups, 1, 2))
    if logits.has_teacher:
        operands["teacher"] = _teachers_logits(logits)
    elif not logits.is_teacher:
        operands["labels"] = logits.labels
    if "bias" in arrays:
        padding = -logits.classes % TILE_CLASSES
        operands["bias"] = aligned(jnp.pad(arrays["bias"], [(0, 0), (0, padding)]))
    if "inverse_temperature" in arrays:
        operands["inverse_temperature"] = arrays["inverse_temperature"]
    if task in ("gradient", "exponentials"):
        columns = logits.classes + -logits.classes % PACK_SIZE
        types = {**types, "result": Type((tokens, columns), problem.dtype)}

    results = {name: Type((groups, 1, *x.shape), x.dtype) for name, x in types.items()}
    sizes = {"groups": groups, "items": 1, "g": 1, "m": tokens}
    found = templates.call_templates(
        problem,
        _TARGET,
        functools.partial(plan.logit_gemm, logits, task, optional),
        {name: x[:, None] for name, x in operands.items()},
        with_workspace(results, _TARGET, problem.platform, sizes, np.dtype(np.int32)),
        {
            "classes": logits.classes,
            "is_transposed": transposed,
            "softcap": logits.softcap,
        },
    )
    return {name: found[name][:, 0] for name in types}
