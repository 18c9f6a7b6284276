"""Chooses the configuration of each of attention's kernels."""

import functools
import math

import numpy as np

from jaxkern._jit.cards import Card
from jaxkern._jit.instances import Instance, Setting
from jaxkern._ops.attention import generated, layout, scaling
from jaxkern._ops.attention.problem import (
    MAX_SLICE_WIDTH,
    PACK_SIZE,
    axes_of,
    has_mask,
    is_modified,
)
from jaxkern._ops.templates import by_name
from jaxkern._primitive import Arrays, FlatCall, Problem, Sizes
from jaxkern._primitive.handler import Types

_TILE = 64
# A consumer's registers hold results of this many tiles beside 128 columns of scores.
_MAX_TILES_BESIDE_WIDE_SCORES = 2
_MAX_RESULT_TILES = 5
# A query that sees fewer keys saves less in GEMMs than its float32 sums cost in memory traffic.
_MIN_KEYS_TO_SUM_QUERIES = 768
_MIN_WAVE_HEADS, _WAVE_BYTES = 8, 2**26
_FIRST_PASSES = {"fwd": "value", "jvp": "tangent", "vjp": "query_gradient"}


def _common(problem: Problem) -> dict[str, Setting]:
    """The types and flags that pairs.cuh reads."""
    dtypes = {
        slot.name: x.dtype for slot, x in zip(problem.call.inputs, problem.avals, strict=False)
    }
    operand = np.dtype(np.float16) if problem.dtype == np.float32 else problem.dtype
    return {
        "t": operand,
        "result": problem.dtype,
        "bias": layout.bias_dtype(dtypes.get("bias", operand)),
        "has_bias_tangent": problem.has("d_bias"),
        "has_scales": scaling.is_needed(problem),
    }


def repair(
    problem: Problem, sizes: Sizes, card: Card, finds_rows: bool = True
) -> dict[str, Instance]:
    """With `finds_rows`, for results whose kernel has not flagged them."""
    rows = Instance.of(
        "attention/repair/kernels.cuh",
        "repair_rows",
        card,
        **_common(problem),
        pass_=_FIRST_PASSES[problem.call.kind],
        slices=_slices(problem),
        **generated.mask_function(problem, sizes),
        **generated.score_function(problem, sizes, with_reads=problem.call.kind == "jvp"),
    )
    flags = Instance.of("attention/repair/flags.cuh", "flag_rows", card, t=problem.dtype)
    return by_name(rows, flags) if finds_rows else by_name(rows)


def mask_tiles(flat: FlatCall, card: Card) -> dict[str, Instance]:
    function = generated.mask_function(flat.problem, flat.sizes)
    return by_name(Instance.of("attention/mask/kernels.cuh", "classify_tiles", card, **function))


def flash(flat: FlatCall, operands: Arrays, results: Types, card: Card) -> dict[str, Instance]:
    """The kernels of one handler. Each of its passes is a `Pass` of problem.h."""
    problem = flat.problem
    passes = [_FIRST_PASSES[flat.kind]]
    helpers = [Instance.of("attention/flash/schedule.cuh", "schedule_tiles", card)]
    if problem.has("query_ids"):
        helpers.append(Instance.of("attention/flash/schedule.cuh", "summarize_ids", card))
    if flat.kind == "vjp":
        settings = {key: _common(problem)[key] for key in ("t", "result", "has_scales")}
        settings["is_modified"] = is_modified(problem)
        helpers.append(Instance.of("attention/flash/stats.cuh", "query_stats", card, **settings))
        passes += ["bias_gradient"] * ("d_bias" in results)
    if "d_key" in results:
        has_room = _holds_both_key_results(problem, card)
        passes += ["key_value_gradient"] if has_room else ["key_gradient", "value_gradient"]
    if sums_queries(problem, card):
        passes.remove("query_gradient")
        settings = {key: _common(problem)[key] for key in ("t", "result", "has_scales")}
        settings["key_tiles"] = _tiles(problem, "d")
        helpers.append(
            Instance.of("attention/flash/round_sums.cuh", "round_sums", card, **settings)
        )
    kernels = {name: _pass(flat, operands, results, name, card) for name in passes}
    return kernels | by_name(*helpers) | repair(problem, flat.sizes, card, finds_rows=False)


def _holds_both_key_results(problem: Problem, card: Card) -> bool:
    """Whether a consumer has registers for the gradients of both the keys and the values."""
    if _key_tiles(problem) <= _MAX_TILES_BESIDE_WIDE_SCORES:
        return True
    is_plain = not (is_modified(problem) or problem.options["softcap"] or problem.has("seeds"))
    tiles = _key_tiles(problem) + _tiles(problem, "v")
    return is_plain and card.consumers == 2 and _slices(problem) == 1 and tiles <= _MAX_RESULT_TILES


def sums_queries(problem: Problem, card: Card) -> bool:
    """Whether the pass over the keys gives the queries' gradient too, as in query_sums.cuh."""
    sizes, left, right = problem.sizes, problem.options["left"], problem.options["right"]
    is_triangular = min(left, right) < sizes["s"]
    visible = min(sizes["s"] - is_triangular * min(sizes["t"], sizes["s"]) // 2, left + right + 1)
    return (
        problem.call.kind == "vjp"
        and (problem.wants("d_key") or problem.wants("d_value"))
        and not problem.has("query_ids")  # Packed documents are short.
        and card.consumers == 2
        and _key_tiles(problem) == _tiles(problem, "d") <= _MAX_TILES_BESIDE_WIDE_SCORES
        and visible >= _MIN_KEYS_TO_SUM_QUERIES
    )


def heads_per_wave(problem: Problem, parts: int, has_sums: bool) -> int:
    """How many heads run together. With more, tasks that add to the same sums wait less."""
    # A query's two operands and its sums take 8 bytes for each channel.
    head_bytes = 8 * problem.sizes["t"] * problem.sizes["g"] // parts * _key_tiles(problem) * _TILE
    return max(_MIN_WAVE_HEADS, has_sums * _WAVE_BYTES // head_bytes)


def _slices(problem: Problem) -> int:
    return math.ceil(max(problem.sizes["d"], problem.sizes["v"]) / MAX_SLICE_WIDTH)


def _tiles(problem: Problem, width: str) -> int:
    """In each slice."""
    return math.ceil(problem.sizes[width] / _TILE / _slices(problem))


def _key_tiles(problem: Problem) -> int:
    """A stage is as wide as the keys, and must hold the values too."""
    return max(_tiles(problem, "d"), _tiles(problem, "v"))


def _stages_bias(flat: FlatCall, operands: Arrays, card: Card) -> bool:
    """Whether the bias comes through shared memory: in 16-bit tiles, if there is room for them."""
    return (
        {"query", "key"} <= axes_of(flat.problem, "bias")
        and operands["bias"].dtype.itemsize == 2
        and flat.sizes["s"] % PACK_SIZE == 0
        and card.consumers == 2
        and _key_tiles(flat.problem) <= _MAX_TILES_BESIDE_WIDE_SCORES
    )


def _pass(flat: FlatCall, operands: Arrays, results: Types, name: str, card: Card) -> Instance:
    problem = flat.problem
    key_tiles, value_tiles, slices = _key_tiles(problem), _tiles(problem, "v"), _slices(problem)
    has_sums = name == "key_value_gradient" and sums_queries(problem, card)
    with_reads = has_sums or name in ("tangent", "query_gradient")
    has_d_scores = name in ("query_gradient", "key_gradient", "key_value_gradient")
    needs_slopes = has_d_scores and generated.needs_slopes(problem, flat.sizes, with_reads)
    stages_bias = _stages_bias(flat, operands, card)

    # Registers hold the results, and in some passes more of each pair than a score and its
    # derivative. Wide steps of a bias also take too much shared memory beside the queries' sums.
    result_tiles = key_tiles + value_tiles * (name == "key_value_gradient")
    is_crowded = needs_slopes or name == "bias_gradient" or (stages_bias and has_sums)
    is_crowded |= name != "value" and problem.has("bias") and not (stages_bias and key_tiles == 1)
    is_crowded |= name == "tangent" and (is_modified(problem) or problem.has("seeds"))
    is_wide = result_tiles + is_crowded <= _MAX_TILES_BESIDE_WIDE_SCORES
    columns = 2 * _TILE if is_wide else _TILE

    # With large stages, what comes with each must fit in the 3 KiB that whole tiles leave over.
    if key_tiles * columns <= 2 * _TILE:
        max_stages = 6
    elif name in ("key_gradient", "value_gradient"):
        max_stages = 3 + (slices > 1 and name == "value_gradient")
    else:
        max_stages = max(5, 2 * slices)

    bias_axes, reads_bits = axes_of(problem, "bias"), "mask_bits" in operands
    settings = {
        **_common(problem),
        "pass_": name,
        "key_tiles": key_tiles,
        "value_tiles": value_tiles,
        "slices": slices,
        "columns": columns,
        "sums_queries": has_sums,
        "consumers": card.consumers,
        "max_stages": max_stages,
        "has_softcap": problem.options["softcap"] != 0 and not is_modified(problem),
        "has_ids": problem.has("query_ids"),
        "has_dropout": problem.has("seeds"),
        "has_mask": has_mask(problem),
        "reads_mask_bits": reads_bits,
        "has_bias": problem.has("bias"),
        "stages_bias": stages_bias,
        "needs_slopes": needs_slopes,
        "bias_has_queries": "query" in bias_axes,
        "bias_has_keys": "key" in bias_axes,
        "bias_has_even_keys": "key" in bias_axes and flat.sizes["s"] % 2 == 0,
        "saves_out_low": "out_low" in results,
        **({} if reads_bits else generated.mask_function(problem, flat.sizes)),
        **generated.score_function(problem, flat.sizes, with_reads),
    }
    kind = name.rpartition("_")[2]
    if name == "bias_gradient":
        kind, settings["bias_result"] = name, results["d_bias"].dtype
    return Instance.of(f"attention/flash/{kind}.cuh", f"flash_{kind}", card, **settings)


def decode(flat: FlatCall, card: Card) -> dict[str, Instance]:
    """Only the handler can see whether XLA has passed it an unaligned slice."""
    problem = flat.problem
    rows_differ = flat.sizes["t"] > 1 or "head" in axes_of(problem, "mask")
    template = functools.partial(
        Instance.of,
        "attention/decode/kernels.cuh",
        card=card,
        value_tiles=_tiles(problem, "v"),
        is_striped=has_mask(problem),
    )
    main = functools.partial(
        template,
        "decode_attention",
        **_common(problem),
        key_tiles=_tiles(problem, "d"),
        is_masked=rows_differ or has_mask(problem) or problem.has("query_ids"),
        rows_differ=rows_differ,
        **generated.mask_function(problem, flat.sizes),
        **generated.score_function(problem, flat.sizes),
    )
    kernels = {
        "aligned": main(is_aligned=True),
        "unaligned": main(is_aligned=False),
        "merge_splits": template("merge_splits", t=problem.dtype),
    }
    # It reads a key that one row sees for all rows, and one whose score is -inf too.
    reads_hidden_keys = rows_differ or problem.has("bias") or problem.options["score_mod"]
    return kernels | (repair(problem, flat.sizes, card) if reads_hidden_keys else {})
