"""All three passes of attention, by the tensor-core kernels in ffi/ops/attention/flash."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._ops import templates
from jaxkern._ops.attention import (
    bias_gradient,
    dropout,
    generated,
    layout,
    mask_tiles,
    plan,
    scaling,
)
from jaxkern._ops.attention.problem import (
    MAX_HEAD_SIZE,
    MAX_SLICE_WIDTH,
    PACK_SIZE,
    TILE_ROWS,
    axes_of,
    check_tensor_cores,
    handler_options,
    has_mask,
    is_modified,
)
from jaxkern._ops.attention.scaling import Scaling
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Implementation,
    Problem,
    Rejection,
    Split,
    aligned,
    arguments,
    flattened,
    reference,
    slower,
    unsupported,
    with_workspace,
)
from jaxkern._primitive.handler import Types, flat_call

Type = jax.ShapeDtypeStruct

_WANTED_TASKS = 512  # For the gradient of the keys. Several for each multiprocessor even it out.
# Where the kernels were measured to lead cuDNN. Their gradient takes seven GEMMs to its five, which
# tells on long sequences.
_MIN_PAIRS_TO_LEAD = 2**25  # Pairs of a query and a key, counted over all heads.
_MIN_LENGTH_TO_LEAD, _MAX_GRADIENT_LENGTH_TO_LEAD = 256, 4096
_MIN_FLOAT32_QUERIES = 64  # With fewer, XLA's scores are no larger than the converted keys.
_MIN_DIFFERENTIATED_QUERIES = 4
_ROW_ARRAYS = "query", "key", "value", "out", "out_low"


def _target(problem: Problem) -> str:
    return f"jaxkern_flash_attention_{problem.call.kind}"


def _pairs(problem: Problem) -> int:
    return math.prod(problem.batch_shape) * math.prod(problem.sizes[axis] for axis in "kgts")


def _check(problem: Problem) -> Rejection | None:
    has_slices = all(card.consumers == 2 for card in templates.cards_of(problem))
    max_width = MAX_HEAD_SIZE if has_slices else MAX_SLICE_WIDTH
    if rejection := check_tensor_cores(problem, _target(problem), max_width):
        return rejection
    precision = problem.options["precision"]
    if problem.dtype == np.float32 and not arguments.allows_tf32(precision):
        return unsupported(f"tensor cores are less exact than the precision {precision!r}")
    if rejection := templates.check_target(problem, _target(problem)) or generated.check(problem):
        return rejection
    # A vmap may enlarge a derivative's batch, so only one item's sizes can decide for all passes.
    if problem.dtype == np.float32 and problem.sizes["t"] < _MIN_FLOAT32_QUERIES:
        return slower("few float32 queries do not pay for converting the keys and values")
    return check_queries(problem)


def check_queries(problem: Problem) -> Rejection | None:
    """It holds for cuDNN too. The answer is the same for all passes that share residuals."""
    is_differentiated = problem.call.kind != "fwd" or problem.wants("out_low")
    if is_differentiated and problem.sizes["t"] < _MIN_DIFFERENTIATED_QUERIES:
        return slower("the derivatives of a few queries would leave the tiles nearly empty")
    return None


def is_faster_than_cudnn(problem: Problem) -> bool:
    """On Hopper, under a causal mask, for heads that nearly fill the kernels' tiles."""
    sizes = problem.sizes
    is_hopper = all(card.has_wgmma for card in templates.cards_of(problem))
    return (
        is_hopper
        and problem.options["right"] == 0
        and (96 <= sizes["d"] <= 128 or sizes["d"] == 256)
        and (problem.call.kind == "fwd" or sizes["t"] <= _MAX_GRADIENT_LENGTH_TO_LEAD)
        and min(sizes["t"], sizes["s"]) >= _MIN_LENGTH_TO_LEAD
        and _pairs(problem) >= _MIN_PAIRS_TO_LEAD
        and not _check(problem)
    )


def _in_whole_packs(width: int) -> int:
    return width + -width % PACK_SIZE


def _call(flat: FlatCall, operands: Arrays, results: Types, parts: int = 1) -> Arrays:
    """Zeros fill up each head to whole packs. A result with an operand's name adds to it."""
    problem, operands, padded = flat.problem, dict(operands), dict(results)

    def has_rows(name: str) -> bool:
        return name.removeprefix("d_") in _ROW_ARRAYS

    for name in filter(has_rows, operands):
        x = operands[name]
        operands[name] = aligned(jnp.pad(x, [(0, 0)] * 4 + [(0, -x.shape[-1] % PACK_SIZE)]))
    for name in filter(has_rows, results):
        *leading, width = results[name].shape
        padded[name] = Type((*leading, _in_whole_packs(width)), results[name].dtype)

    # Only a score function's passes read the one, and only the 16-bit gradient the other.
    if not is_modified(problem):
        operands.pop("logsumexp_low", None)
    if flat.kind != "vjp" or problem.dtype == np.float32:
        operands.pop("out_low", None)
    mask_heads = operands["mask_states"].shape[2] if has_mask(problem) else 0
    has_sums = any(plan.sums_queries(problem, card) for card in templates.cards_of(problem))
    wave = plan.heads_per_wave(problem, parts, has_sums)
    settings = {**handler_options(problem), "parts": parts, "heads_per_wave": wave}
    if rate := problem.options["dropout_rate"]:
        settings |= {"dropout_threshold": dropout.threshold(rate), "dropout_factor": 1 / (1 - rate)}
    needs = {"has_ids": problem.has("query_ids"), "is_modified": is_modified(problem)}
    sizes = {**flat.sizes, **needs, "mask_heads": mask_heads, "sums_queries": has_sums}
    found = templates.call_templates(
        problem,
        _target(problem),
        functools.partial(plan.flash, flat, operands, results),
        operands,
        with_workspace(padded, _target(problem), problem.platform, sizes, np.dtype(np.int32)),
        settings,
        aliases={name: name for name in results if name in operands},
    )
    return {name: aligned(found[name])[..., : x.shape[-1]] for name, x in results.items()}


def _value_or_tangent(flat: FlatCall, operands: Arrays) -> Arrays:
    sizes, problem = flat.sizes, flat.problem
    rows = layout.rows_type(flat, "t", sizes["k"] * sizes["g"], sizes["v"])
    unused = {"out_low": problem.dtype == np.float32, "logsumexp_low": not is_modified(problem)}
    types = {
        name: layout.logsumexp_type(flat) if "logsumexp" in name else rows
        for name in dict.fromkeys(["out" if flat.kind == "fwd" else "d_out", *flat.results])
    }
    found = _call(flat, operands, {name: x for name, x in types.items() if not unused.get(name)})
    return {name: found[name] if name in found else jnp.zeros_like(x) for name, x in types.items()}


def _parts(flat: FlatCall) -> int:
    """A few key heads would leave the card idle, so their query heads are divided into parts."""
    sizes = flat.sizes
    if "head" in axes_of(flat.problem, "mask"):  # Each head has its own tiles to visit.
        return sizes["g"]
    tasks = math.prod(flat.batch) * sizes["k"] * math.ceil(sizes["s"] / TILE_ROWS)
    divisors = [n for n in range(1, sizes["g"] + 1) if sizes["g"] % n == 0]
    return next((n for n in divisors if n * tasks >= _WANTED_TASKS), sizes["g"])


def _gradient(flat: FlatCall, operands: Arrays, scaled: Scaling | None) -> Arrays:
    sizes, parts, operands = flat.sizes, _parts(flat), dict(operands)
    batch, heads = (sizes["groups"], sizes["items"]), sizes["k"] * sizes["g"]
    operands.setdefault("d_out", jnp.zeros(operands["out"].shape, operands["query"].dtype))
    halves = 2 * math.ceil(sizes["t"] / TILE_ROWS)
    types = {
        "d_query": layout.rows_type(flat, "t", heads, sizes["d"]),
        "stats": Type((*batch, heads, halves, 2, TILE_ROWS // 2), np.float32),
    }
    by_key = {"d_key": "d", "d_value": "v"} if flat.results.keys() & {"d_key", "d_value"} else {}
    for name, width in by_key.items():
        types[name] = layout.rows_type(flat, "s", sizes["k"] * parts, sizes[width])
    if "d_bias" in flat.results:
        types["d_bias"], operands["d_bias_items"] = bias_gradient.planned(flat)
    for name in (name for name in flat.results if name.startswith("d_score_input")):
        operands |= layout.as_slices(
            name, jnp.zeros(flat.results[name].shape, np.float32), flat.batch
        )
        types[name] = Type(operands[name].shape, np.float32)

    results = dict(_call(flat, operands, types, parts))
    for name in by_key if parts > 1 else ():
        by_part = results[name].reshape(*batch, sizes["s"], sizes["k"], parts, -1)
        results[name] = by_part.sum(-2, jnp.float32)
    if "d_bias" in results:
        results["d_bias"] = bias_gradient.finished(flat, results["d_bias"])

    def by_key_head(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x, (*flat.batch, sizes["k"])).reshape(*batch, sizes["k"])

    if "d_sinks" in flat.results:
        delta = results["stats"][..., 1, :].reshape(*batch, sizes["k"], sizes["g"], -1)
        delta *= by_key_head(scaled.weights)[..., None, None] if scaled else 1
        sinks = flat.operands["sinks"][..., None]
        weights = jnp.exp(sinks - flat.operands["logsumexp"] - flat.operands["logsumexp_low"])
        terms = weights * delta[..., : sizes["t"]]
        results["d_sinks"] = -jnp.where(sinks == -jnp.inf, 0, terms).sum(-1)
    if scaled and "d_factor" in flat.results:
        query = flat.operands["query"].astype(jnp.float32)
        d_query = results["d_query"].reshape(*batch, *query.shape[2:]).astype(jnp.float32)
        sums = jnp.where(d_query == 0, 0, query * d_query).sum((2, 4, 5))
        results["d_factor"] = jnp.sum(sums * by_key_head(scaled.query_unit), -1)
        results["d_query"] = d_query * lax.expand_dims(flat.operands["factor"], range(2, 6))
    return results


def _run_flat(scaled: Scaling | None, tiles: Arrays, flat: FlatCall) -> Arrays:
    operands = {**layout.operands(flat, scaled.table if scaled else None), **tiles}
    if flat.kind == "vjp":
        return _gradient(flat, operands, scaled)
    return _value_or_tangent(flat, operands)


def implementation(fallback: Implementation) -> Implementation:
    """`fallback` runs float32 operands that float16 cannot hold."""

    def run(problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
        call = problem.call
        arrays = {slot.name: x for slot, x in zip(call.operands, operands, strict=True)}
        scaled = scaling.scaling_of(problem, arrays) if scaling.is_needed(problem) else None
        tiles: Arrays = {}
        if has_mask(problem):  # Outside of the condition below, XLA lets layers share this.
            tiles = mask_tiles.classified(flat_call(problem, split, operands, layout.is_sliced)[0])
        on_kernels = flattened(
            functools.partial(_run_flat, scaled, tiles), keeps_batch=layout.is_sliced
        )
        if not scaled or problem.dtype != np.float32:
            return on_kernels(problem, split, *operands)
        return reference.usually(
            scaled.fits,
            lambda: reference.finalize(call, on_kernels(problem, split, *scaled.arrays.values())),
            lambda arrays: reference.finalize(call, fallback.run(problem, split, *arrays)),
            list(operands),
        )

    return Implementation(run, _check, "the attention kernels")
