"""Chooses the configuration of each of attention's kernels."""

import functools
import math

from jaxkern._jit.cards import Card
from jaxkern._jit.instances import Instance
from jaxkern._ops.templates import by_name
from jaxkern._primitive import Problem

_TILE = 64
# A consumer's registers hold results of this many tiles beside 128 columns of scores.
_MAX_TILES_BESIDE_WIDE_SCORES = 2


def flash(problem: Problem, passes: list[str], card: Card) -> dict[str, Instance]:
    """The kernels of one handler. Each of `passes` is a `Pass` of flash/problem.h."""
    helpers = [Instance.of("attention/flash/schedule.cuh", "schedule_tiles", card)]
    if problem.has("query_ids"):
        helpers.append(Instance.of("attention/flash/schedule.cuh", "summarize_ids", card))
    typed = functools.partial(Instance.of, card=card, t=problem.dtype)
    helpers.append(typed("attention/flash/repair.cuh", "repair_rows"))
    if problem.call.kind == "vjp":
        helpers.append(typed("attention/flash/gradient.cuh", "query_stats"))
    return {name: _pass(problem, name, card) for name in passes} | by_name(*helpers)


def passes_of_key_gradients(problem: Problem) -> list[str]:
    """Wide heads have no registers for both gradients at once."""
    is_narrow = _key_tiles(problem) <= _MAX_TILES_BESIDE_WIDE_SCORES
    return ["key_value_gradient"] if is_narrow else ["key_gradient", "value_gradient"]


def _key_tiles(problem: Problem) -> int:
    """A stage is as wide as the keys, and must hold the values too."""
    return math.ceil(max(problem.sizes["d"], problem.sizes["v"]) / _TILE)


def _pass(problem: Problem, name: str, card: Card) -> Instance:
    key_tiles, value_tiles = _key_tiles(problem), math.ceil(problem.sizes["v"] / _TILE)
    result_tiles = key_tiles + value_tiles * (name == "key_value_gradient")
    columns = 2 * _TILE if result_tiles <= _MAX_TILES_BESIDE_WIDE_SCORES else _TILE
    rows_are_keys = name not in ("value", "tangent", "query_gradient")
    # With large stages, what comes with each must fit in the 3 KiB that whole tiles leave over.
    max_stages = 6 if key_tiles * columns <= 2 * _TILE else 3 if rows_are_keys else 5
    kind = name.rpartition("_")[2]
    return Instance.of(
        f"attention/flash/{kind}.cuh",
        f"flash_{kind}",
        card,
        t=problem.dtype,
        pass_=name,
        key_tiles=key_tiles,
        value_tiles=value_tiles,
        columns=columns,
        consumers=card.consumers,
        max_stages=max_stages,
        has_softcap=problem.options["softcap"] != 0,
        has_ids=problem.has("query_ids"),
    )


def decode(problem: Problem, card: Card) -> dict[str, Instance]:
    """Only the handler can see whether XLA has passed it an unaligned slice."""
    template = functools.partial(
        Instance.of, "attention/decode/kernels.cuh", card=card, t=problem.dtype
    )
    tiles = _key_tiles(problem)
    return {
        "aligned": template("decode_attention", column_tiles=tiles, is_aligned=True),
        "unaligned": template("decode_attention", column_tiles=tiles, is_aligned=False),
        "merge_splits": template("merge_splits"),
    }
