"""Plans and calls the kernels in ffi/ops/experts/fp8. Arrays are in the handlers' layout."""

import functools
from collections.abc import Mapping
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
    keeps_rows: bool = False,
    transposes: bool = False,
    is_weight: bool = False,
    pullback: tuple[Activation, jax.Array] | None = None,
) -> tuple[Any, Any]:
    """`x` as a `Rounded` if `keeps_rows`, and `x.mT` as one if `transposes`. The other is None.

    `tiles` has the first row and the end of each block of rows. With `pullback`, an activation and
    its cotangent, what is rounded is the gradient at `x`.
    """
    _, items, rows, columns = x.shape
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
    settings: dict[str, Any] = {"keeps_rows": keeps_rows, "transposes": transposes}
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


def _plan(form: str, dtype: np.dtype, settings: dict[str, Any], card: Card) -> dict[str, Instance]:
    """It has none of the grouped GEMM's other options."""
    kernel = Instance.of(
        "experts/fp8/gemm.cuh",
        "fp8_gemm",
        card,
        t=_E4M3,
        result=dtype,
        form=form,
        consumers=card.consumers,
        **dict.fromkeys(("gathers_rows", "scatters_rows", "has_bias", "transposes_result"), False),
        **dict.fromkeys(("joined", "parted"), "no"),
        **settings,
    )
    return templates.by_name(kernel, plan.schedule(card))


def multiply(
    problem: Problem,
    form: str,
    a: Rounded,
    b: Rounded,
    bounds: jax.Array,
    results: Mapping[str, Type],
    activation: Activation | None = None,
) -> Arrays:
    """`a @ b.mT`. The bounds divide the rows of `a` in the form "lhs", and the inner axis in "rhs".

    In the first, `a` has one item, whose rows are those of all items of `bounds`.
    """
    groups, items, count, _ = bounds.shape
    codes = a.codes.reshape(len(a.codes), items, -1, a.codes.shape[-1])
    operands = {"a": codes, "b": b.codes, "a_scales": a.scales[:, 0], "bounds": bounds}
    operands["b_scales"] = b.scales if form == "lhs" else b.scales[:, 0]
    target, gating = f"jaxkern_fp8_gemm_{form}", activation.gating if activation else "none"
    sizes = {"groups": groups, "items": items, "g": count, "m": codes.shape[2 + (form == "rhs")]}
    settings = {"gating": gating, "is_gated": gating != "none", **_code(activation)}
    found = templates.call_templates(
        problem,
        target,
        functools.partial(_plan, form, next(iter(results.values())).dtype, settings),
        operands,
        with_workspace(results, target, problem.platform, sizes, np.dtype(np.int32)),
        {},
    )
    return {name: aligned(found[name]) for name in results}


def contract(
    problem: Problem, name: str, operands: Arrays, bounds: jax.Array, result: Type
) -> jax.Array:
    """The contraction of `ragged_dot` that gives `name` from the other two arrays."""
    call, rows = problem.call, next(iter(operands.values())).shape[2]
    tiles, in_tiles = jax.vmap(_in_tiles, (0, None))(bounds, rows)
    # Both gradients make the same call for their cotangent, so XLA runs it once.
    has_both = call.kind == "vjp" and len(call.results) == 2 and not problem.has("d_rhs")

    def rounded(own: str, x: jax.Array) -> Rounded:
        if own == "rhs":
            return round_weights(problem, x, name == "lhs")
        is_shared, transposes = has_both and problem.has(f"d_{own}"), name == "rhs"
        return round_tiles(
            problem,
            x.reshape(len(x), 1, -1, x.shape[-1]),
            tiles=tiles[:, None] if transposes or is_shared else None,
            keeps_rows=is_shared or not transposes,
            transposes=is_shared or transposes,
        )[transposes]

    a, b = map(rounded, operands, operands.values())
    form, bounds = ("rhs", in_tiles[:, None]) if name == "rhs" else ("lhs", bounds)
    return multiply(problem, form, a, b, bounds, {"result": result})["result"]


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
