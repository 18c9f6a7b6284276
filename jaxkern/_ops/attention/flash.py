"""All three passes of attention, by the tensor-core kernels in ffi/ops/attention/flash."""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern import _native
from jaxkern._ops import templates
from jaxkern._ops.attention import plan
from jaxkern._ops.attention.problem import MAX_HEAD_SIZE, check_tensor_cores, integer_window
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Implementation,
    Problem,
    Rejection,
    aligned,
    flattened,
    unsupported,
    with_workspace,
)

Type = jax.ShapeDtypeStruct

_TILE_ROWS = _native.CONSTANTS["attention_tile_rows"]
_WANTED_TASKS = 512  # For the gradient of the keys. Several for each multiprocessor even it out.
# Where the kernels were measured to lead cuDNN. Their gradient takes seven GEMMs to its five, which
# tells on long sequences.
_MIN_PAIRS_TO_LEAD = 2**25  # Pairs of a query and a key, counted over all heads.
_MIN_LENGTH_TO_LEAD, _MAX_GRADIENT_LENGTH_TO_LEAD = 256, 4096


def _target(problem: Problem) -> str:
    return f"jaxkern_flash_attention_{problem.call.kind}"


def _check(problem: Problem) -> Rejection | None:
    if rejection := check_tensor_cores(problem, MAX_HEAD_SIZE, _target(problem)):
        return rejection
    if problem.has("bias", "mask"):
        return unsupported("the attention kernels do not take a bias or a mask")
    if problem.has("factor"):
        return unsupported("the attention kernels do not take a traced scale")
    if problem.has("seeds"):
        return unsupported("the attention kernels do not take dropout")
    return templates.check_target(problem, _target(problem))


def is_faster_than_cudnn(problem: Problem) -> bool:
    """On Hopper, under a causal mask, for heads that nearly fill the kernels' tiles."""
    sizes = problem.sizes
    is_hopper = all(card.has_wgmma for card in templates.cards_of(problem))
    pairs = math.prod(problem.batch_shape) * math.prod(sizes[axis] for axis in "kgts")
    return (
        is_hopper
        and problem.options["right"] == 0
        and (96 <= sizes["d"] <= 128 or sizes["d"] == 256)
        and (problem.call.kind == "fwd" or sizes["t"] <= _MAX_GRADIENT_LENGTH_TO_LEAD)
        and min(sizes["t"], sizes["s"]) >= _MIN_LENGTH_TO_LEAD
        and pairs >= _MIN_PAIRS_TO_LEAD
        and not _check(problem)
    )


def _call(flat: FlatCall, passes: list[str], results: Mapping[str, Type], **options: int) -> Arrays:
    """The handlers' arrays have one axis of query heads."""
    problem, operands = flat.problem, {}
    for slot in problem.call.operands:
        x = flat.operands[slot.name]
        if "g" in slot.core:
            axis = 2 + slot.core.index("k")
            x = lax.collapse(x, axis, axis + 2)
        operands[slot.name] = aligned(x) if x.dtype == problem.dtype else x
    target, sizes = _target(problem), {**flat.sizes, "has_ids": problem.has("query_ids")}
    found = templates.call_templates(
        problem,
        target,
        functools.partial(plan.flash, problem, passes),
        operands,
        with_workspace(results, target, problem.platform, sizes, np.dtype(np.int32)),
        {
            "scale": problem.options["scale"],
            "softcap": problem.options["softcap"],
            **integer_window(problem),
            **options,
        },
    )
    return {name: aligned(found[name]) for name in results}


def _narrow(flat: FlatCall, positions: str, heads: int, width: str) -> Type:
    sizes = flat.sizes
    return Type(
        (sizes["groups"], sizes["items"], sizes[positions], heads, sizes[width]), flat.problem.dtype
    )


def _value_or_tangent(flat: FlatCall) -> Arrays:
    sizes = flat.sizes
    heads = sizes["k"] * sizes["g"]
    results = {"out" if flat.kind == "fwd" else "d_out": _narrow(flat, "t", heads, "v")}
    if "logsumexp" in flat.results:
        results["logsumexp"] = Type(
            (sizes["groups"], sizes["items"], heads, sizes["t"]), np.float32
        )
    return _call(flat, ["value" if flat.kind == "fwd" else "tangent"], results)


def _gradient(flat: FlatCall) -> Arrays:
    sizes = flat.sizes
    batch, group_size = (sizes["groups"], sizes["items"]), sizes["g"]
    # A few key heads would leave the card idle, so their query heads are divided into parts.
    tasks = math.prod(batch) * sizes["k"] * math.ceil(sizes["s"] / _TILE_ROWS)
    divisors = [n for n in range(1, group_size + 1) if group_size % n == 0]
    parts = next((n for n in divisors if n * tasks >= _WANTED_TASKS), group_size)

    heads, halves = sizes["k"] * group_size, 2 * math.ceil(sizes["t"] / _TILE_ROWS)
    types = {
        "d_query": _narrow(flat, "t", heads, "d"),
        "stats": Type((*batch, heads, halves, 2, _TILE_ROWS // 2), np.float32),
    }
    by_key = {"d_key": "d", "d_value": "v"} if flat.results.keys() & {"d_key", "d_value"} else {}
    types |= {name: _narrow(flat, "s", sizes["k"] * parts, width) for name, width in by_key.items()}
    passes = ["query_gradient", *(plan.passes_of_key_gradients(flat.problem) if by_key else [])]
    results = dict(_call(flat, passes, types, parts=parts))
    for name in by_key if parts > 1 else ():
        results[name] = (
            results[name].reshape(*batch, sizes["s"], sizes["k"], parts, -1).sum(-2, jnp.float32)
        )
    if "d_sinks" in flat.results:
        delta = results["stats"][..., 1, :].reshape(*batch, sizes["k"], group_size, -1)[
            ..., : sizes["t"]
        ]
        sinks = flat.operands["sinks"][..., None]
        terms = jnp.exp(sinks - flat.operands["logsumexp"]) * delta
        results["d_sinks"] = -jnp.where(sinks == -jnp.inf, 0, terms).sum(-1)
    return results


def _run(flat: FlatCall) -> Arrays:
    return _gradient(flat) if flat.kind == "vjp" else _value_or_tangent(flat)


IMPLEMENTATION = Implementation(flattened(_run), _check, "the attention kernels")
