"""Plans and calls the kernels in ffi/ops/experts/fp8. Arrays are in the handlers' layout."""

import dataclasses
import functools
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._jit.cards import Card
from jaxkern._jit.instances import Instance
from jaxkern._ops import templates
from jaxkern._ops.experts import plan
from jaxkern._ops.experts.activation import Activation, code_of
from jaxkern._ops.experts.fp8_rounding import BLOCK
from jaxkern._ops.experts.plan import Epilogue
from jaxkern._primitive import Arrays, Problem, Rejection, aligned, unsupported, with_workspace

Type = jax.ShapeDtypeStruct
TARGET = "jaxkern_round_to_fp8"
_E4M3 = np.dtype(np.uint8)


class Rounded(NamedTuple):
    """A GEMM's operand: `[groups, items, rows, inner]` and `[groups, items, inner / 128, rows]`."""

    codes: jax.Array
    scales: jax.Array


def check(problem: Problem) -> Rejection | None:
    if problem.dtype.itemsize > 4:
        return unsupported(f"tensor cores do not take {problem.dtype}")
    if rejection := templates.check_target(problem, TARGET):
        return rejection
    if any(0 < card.capability < 89 for card in templates.cards_of(problem)):
        return unsupported("the card has no FP8")
    return None


def round_tiles(
    problem: Problem,
    x: jax.Array,
    *,
    tiles: jax.Array | None = None,
    sources: jax.Array | None = None,
    keeps_rows: bool = False,
    transposes: bool = False,
    is_weight: bool = False,
    pullback: tuple[Activation, jax.Array] | None = None,
) -> tuple[Any, Any]:
    """`x` as a `Rounded` if `keeps_rows`, and `x.mT` as one if `transposes`. The other is None.

    `tiles` has the first row and the end of each block of rows, and `sources` the row of `x` that
    each row is. With `pullback`, an activation and its cotangent, what is rounded is the gradient
    at `x`.
    """
    _, items, rows, columns = x.shape
    rows = rows if sources is None else sources.shape[2]
    if tiles is None:
        starts = np.arange(0, rows, BLOCK, dtype=np.int32)
        tiles = jnp.broadcast_to(np.stack([starts, starts + BLOCK], 1), (1, items, len(starts), 2))
    batch = max(len(x), len(tiles)), items

    def types(prefix: str, rows: int, steps: int) -> dict[str, Type]:
        return {
            f"{prefix}codes": Type((*batch, rows, steps * BLOCK), _E4M3),
            f"{prefix}scales": Type((*batch, steps, rows), np.float32),
        }

    results = types("", rows, -(-columns // BLOCK)) if keeps_rows else {}
    results |= types("transposed_", columns, tiles.shape[2]) if transposes else {}
    operands = {"x": aligned(x), "tiles": tiles} | ({"u": aligned(pullback[1])} if pullback else {})
    operands |= {} if sources is None else {"sources": sources}
    settings: dict[str, Any] = {"keeps_rows": keeps_rows, "transposes": transposes}
    settings["gathers_rows"] = sources is not None
    settings |= {"is_weight": is_weight, "parts": pullback[0].arguments if pullback else 1}
    settings |= {"has_cotangent": bool(pullback), **_code(pullback[0] if pullback else None)}

    def instances(card: Card) -> dict[str, Instance]:
        kernel = Instance.of("experts/fp8/round.cuh", "round_to_fp8", card, t=x.dtype, **settings)
        return templates.by_name(kernel)

    found = templates.call_templates(problem, TARGET, instances, operands, results, {})
    straight, transposed = (
        Rounded(aligned(found[f"{x}codes"]), found[f"{x}scales"]) if f"{x}codes" in found else None
        for x in ("", "transposed_")
    )
    return straight, transposed


def round_weights(problem: Problem, weights: jax.Array, has_inner_axis_last: bool) -> Rounded:
    both = round_tiles(
        problem,
        weights,
        keeps_rows=has_inner_axis_last,
        transposes=not has_inner_axis_last,
        is_weight=True,
    )
    return both[not has_inner_axis_last]


def _code(activation: Activation | None) -> dict[str, Any]:
    return {"activation": code_of(activation)} if activation else {}


def _plan(
    form: str, operands: Arrays, result: np.dtype, epilogue: Epilogue, card: Card
) -> dict[str, Instance]:
    settings = plan.gemm_settings(form, operands, result, epilogue, card)
    kernel = Instance.of("experts/fp8/gemm.cuh", "fp8_gemm", card, **settings)
    return templates.by_name(kernel, plan.schedule(card))


def multiply(
    problem: Problem,
    form: str,
    a: Rounded,
    b: Rounded,
    others: Arrays,
    results: Mapping[str, Type],
    epilogue: Epilogue,
) -> Arrays:
    """`a @ b.mT`. The bounds divide the rows of `a` in the form "lhs", and the inner axis in "rhs".

    In the first, `a` has one item, whose rows are those of all items of the bounds. `others` has
    the bounds, and any more of the grouped GEMM's operands. The scales of `b` cover `second_b`.
    """
    groups, items, count, _ = others["bounds"].shape
    codes = a.codes.reshape(len(a.codes), items, -1, a.codes.shape[-1])
    operands = {"a": codes, "b": b.codes, "a_scales": a.scales[:, 0], **others}
    operands["b_scales"] = aligned(b.scales if form == "lhs" else b.scales[:, 0])
    target, rows = (
        f"jaxkern_fp8_gemm_{form}",
        others.get("sources", codes).shape[2 + (form == "rhs")],
    )
    sizes = {"groups": groups, "items": items, "g": count, "m": rows}
    found = templates.call_templates(
        problem,
        target,
        functools.partial(_plan, form, operands, next(iter(results.values())).dtype, epilogue),
        operands,
        with_workspace(results, target, problem.platform, sizes, np.dtype(np.int32)),
        epilogue.options(),
    )
    return {name: aligned(found[name]) for name in results}


def grouped_gemm(
    problem: Problem,
    form: str,
    operands: Mapping[str, jax.Array | None],
    results: Mapping[str, Type],
    epilogue: Epilogue,
    shared: Container[str] = (),
) -> Arrays:
    """The grouped GEMM's call, on operands that it rounds first.

    An operand that `shared` names is rounded for both orientations. Another GEMM that does the same
    makes an equal call, so XLA runs it once.
    """
    others = {name: x for name, x in operands.items() if x is not None}
    rows, sums_rows = others.get("sources", others["a"]).shape[2], form == "rhs"
    tiles, in_tiles = jax.vmap(_in_tiles, (0, None))(others["bounds"], rows)

    def rounded_rows(name: str, sources: jax.Array | None = None) -> Rounded:
        x = others.pop(name)
        return round_tiles(
            problem,
            x.reshape(len(x), 1, -1, x.shape[-1]),
            # A row's rounding does not depend on its place, so the GEMM gathers the rounded ones.
            tiles=None if "sources" in others else tiles[:, None],
            sources=sources,
            keeps_rows=name in shared or not sums_rows,
            transposes=name in shared or sums_rows,
        )[sums_rows]

    if sums_rows:
        a, b = rounded_rows("a", others.pop("sources", None)), rounded_rows("b")
        a, b = (b, a) if epilogue.transposes_result else (a, b)
        epilogue = dataclasses.replace(epilogue, transposes_result=False)
        return multiply(problem, form, a, b, {"bounds": in_tiles[:, None]}, results, epilogue)
    a = rounded_rows("a")
    b = round_weights(problem, others.pop("b"), form == "lhs")
    if "second_b" in others:
        others["second_b"], scales = round_weights(problem, others["second_b"], form == "lhs")
        axis = 3 if epilogue.gating == "halves" else 2
        b = b._replace(scales=jnp.concatenate([b.scales, scales], axis))
    if "bias" in others:
        others["bias"] = aligned(others["bias"])
    return multiply(problem, "lhs", a, b, others, results, epilogue)


def _in_tiles(bounds: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """Gives each group of each item whole tiles, with a group's items one after another.

    Returns each tile's bounds in the rows of all items, and each group's in the rows of all tiles.
    """
    items, groups, _ = bounds.shape
    joined = bounds + rows * np.arange(items, dtype=np.int32)[:, None, None]
    starts, ends = joined.swapaxes(0, 1).reshape(-1, 2).T
    counts = (ends - starts + BLOCK - 1) // BLOCK
    edges = jnp.pad(counts.cumsum(dtype=jnp.int32), (1, 0))
    most = items * ((rows + min(groups, rows) * (BLOCK - 1)) // BLOCK)
    tiles = np.arange(most, dtype=np.int32)
    spans = jnp.searchsorted(edges[1:-1], tiles, "right", method="compare_all")
    firsts = starts[spans] + (tiles - edges[spans]) * BLOCK
    limits = edges[::items] * BLOCK
    return (
        jnp.stack([firsts, jnp.minimum(firsts + BLOCK, ends[spans])], 1),
        jnp.stack([limits[:-1], limits[1:]], 1),
    )
