"""Plans and calls the kernels in ffi/ops/attention/cached, which do a whole step of generation."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._jit.cards import MULTIPROCESSORS, Card
from jaxkern._jit.instances import Instance
from jaxkern._ops import templates
from jaxkern._primitive import (
    Implementation,
    Problem,
    Rejection,
    Sizes,
    Split,
    aligned,
    arguments,
    slower,
    unsupported,
)

TARGET = "jaxkern_cached_attention_fwd"
_TILE, _TILE_BYTES, _HANDOVER_BYTES = 64, 8 << 10, 11 << 10
_FLOAT8 = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_MAX_TILES = 2**22  # Times the number of shares, it fits in 32 bits.
_MAX_WARPGROUP_TILES = 4  # Tiles of values. More would not fit in its registers.
_MAX_FUSED_TOKENS = 16  # More are written by a kernel of their own, since many blocks read each.
_MAX_CONTIGUOUS_TOKENS = 32  # For more, the kernels of training are faster.
_PACKED = "query", "key", "value", "query_norm", "key_norm", "cos", "sin"


def _tiles(size: int) -> int:
    return -(-size // _TILE)


def _dtypes(problem: Problem) -> dict[str, np.dtype]:
    return {slot.name: x.dtype for slot, x in zip(problem.call.inputs, problem.avals, strict=True)}


@dataclasses.dataclass(frozen=True)
class Tiling:
    """`resident` blocks share a multiprocessor. It is 0 if the card has too little memory."""

    warpgroups: int
    stages: int
    resident: int

    @classmethod
    def of(cls, problem: Problem, card: Card) -> Self:
        key_tiles, value_tiles = (_tiles(problem.sizes[axis]) for axis in "dv")
        stored = [key_tiles, value_tiles * problem.has("values")]
        fixed, stage = key_tiles, sum(stored)
        if _dtypes(problem)["keys"].itemsize == 1:
            fixed, stage = fixed + stage, sum(-(-n // 2) for n in stored)
        is_narrow, warpgroups = (
            _dtypes(problem)["keys"].itemsize == 1,
            1 + (value_tiles > _MAX_WARPGROUP_TILES),
        )
        # Float8 is widened into a stage of its own, so one more is loading while that is in use.
        stages = 1 if is_narrow else 2
        size = (fixed + stages * stage) * _TILE_BYTES + _HANDOVER_BYTES * (warpgroups - 1)
        by_registers = {1: 4, 2: 3}.get(value_tiles, 2 // warpgroups)
        return cls(
            warpgroups, stages, min((card.shared_bytes + 1024) // (size + 1024), by_registers)
        )


def _check(problem: Problem) -> Rejection | None:
    if rejection := templates.check_target(problem, TARGET):
        return rejection
    sizes, dtypes, cards = problem.sizes, _dtypes(problem), templates.cards_of(problem)
    stored, room = dtypes["keys"], sizes["s"] * sizes.get("m", 1)
    if math.prod(problem.batch_shape) > 1:
        return unsupported("it is mapped")
    if any(dtypes.get(name, problem.dtype) != problem.dtype for name in ("key", "value")):
        return unsupported("q, k and v differ in dtype")
    if dtypes.get("values", stored) != stored or stored.name not in (problem.dtype.name, *_FLOAT8):
        return unsupported("the cache is neither float8 nor of q's dtype")
    if stored.itemsize == 1 and any(0 < card.capability < 89 for card in cards):
        return unsupported("the card has no float8")
    value_tiles, pack = _tiles(sizes["v"]), 16 // stored.itemsize
    rope = sizes.get("r", 0) | (0 if problem.has("values") else sizes["v"])
    if sizes["d"] % pack or sizes["v"] % pack or rope % 8:
        return unsupported("the heads, or the halves of the rotation, are not whole packs")
    if value_tiles not in (1, 2, 3, 4, 6, 8) or not all(
        Tiling.of(problem, x).resident for x in cards
    ):
        return unsupported("the heads are too wide")
    if max(sizes["b"] * _tiles(room), sizes["t"] * sizes["g"]) > _MAX_TILES:
        return unsupported("the cache is too long")
    if problem.is_partitioned and sizes["k"] == 1:
        return slower("devices could not divide its query heads")
    is_plain = problem.has("values") and not problem.has("page_table", "key_scale", "value_scale")
    if is_plain and stored == problem.dtype and sizes["t"] > _MAX_CONTIGUOUS_TOKENS:
        return slower("attention's own kernels are faster for a prompt")
    return None


def _plan(
    problem: Problem, sizes: Sizes, norm: np.dtype, shares: int, card: Card
) -> dict[str, Instance]:
    stored, is_latent = _dtypes(problem)["keys"], not problem.has("values")
    common: dict[str, Any] = {
        "t": problem.dtype,
        "sequences": sizes["b"],
        "tokens": sizes["t"],
        "key_heads": sizes["k"],
        "shares": shares,
        "group": sizes["g"],
        "value_width": sizes["v"],
    }
    tokens: dict[str, Any] = common | {
        "key_width": sizes["d"],
        "is_latent": is_latent,
        "stored": _FLOAT8.get(stored.name, "as_query"),
        "stored_bytes": stored.itemsize,
        "is_scaled": problem.has("key_scale", "value_scale"),
        "page_size": sizes["s"] * problem.has("page_table"),
        "rope_half": sizes.get("r", 0),
        "rope_first": sizes["v"] * is_latent,
        "has_query_norm": problem.has("query_norm"),
        "has_key_norm": problem.has("key_norm"),
        "norm": norm,
        "norm_bytes": norm.itemsize,
    }
    template = functools.partial(Instance.of, "attention/cached/kernels.cuh", card=card)
    appends = sizes["t"] <= _MAX_FUSED_TOKENS
    kernels = [
        template(
            "cached_attention",
            **tokens,
            **dataclasses.asdict(Tiling.of(problem, card)),
            has_softcap=bool(problem.options["softcap"]),
            appends=appends,
        )
    ]
    if not appends:
        kernels.append(template("append_tokens", **tokens))
    if shares > 1:
        kernels.append(
            template("merge_shares", **common, lanes=8 if shares > 4 * sizes["b"] else 1)
        )
    return templates.by_name(*kernels)


def _shares(problem: Problem, sizes: Sizes) -> int:
    """As many as fill the card once, or a few less if sequences of equal length then stay whole."""
    room = MULTIPROCESSORS * Tiling.of(problem, templates.cards_of(problem)[0]).resident
    batch, tiles = sizes["b"], _tiles(sizes["s"] * sizes.get("m", 1))
    most = max(1, min(room // (sizes["k"] * _tiles(sizes["t"] * sizes["g"])), batch * tiles))
    counts = range(most, most * 15 // 16 - 1, -1)
    return next((n for n in counts if n and not (n % batch and batch % n)), most)


def _run(problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
    call, options = problem.call, problem.options
    sizes, shapes = call.sizes(operands), call.result_shapes(operands)
    pairs = zip(call.operands, operands, strict=True)
    arrays = {slot.name: x.reshape(1, *slot.core_shape(sizes)) for slot, x in pairs}
    norms = [name for name in ("query_norm", "key_norm") if name in arrays]
    is_narrow = all(arrays[name].dtype == problem.dtype for name in norms)
    norm = problem.dtype if is_narrow else np.dtype(np.float32)
    for name in arrays.keys() & {
        "cos",
        "sin",
        "sinks",
        "factor",
        "key_scale",
        "value_scale",
        *norms,
    }:
        arrays[name] = arrays[name].astype(norm if name in norms else jnp.float32)

    shares = _shares(problem, sizes)
    partials = 1, 2 * shares - 1, sizes["k"], sizes["t"] * sizes["g"]
    types = {
        x.slot.name: jax.ShapeDtypeStruct((1, *x.slot.core_shape(sizes)), x.dtype)
        for x in call.results
    }
    scratch = {
        "partial_outs": jax.ShapeDtypeStruct((*partials, sizes["v"]), np.float32),
        "partial_stats": jax.ShapeDtypeStruct((*partials, 2), np.float32),
    }
    window = options["window"]
    results = templates.call_templates(
        problem,
        TARGET,
        functools.partial(_plan, problem, sizes, norm, shares),
        {name: aligned(x) if name in _PACKED else x for name, x in arrays.items()},
        types | scratch,
        {
            "eps": options["eps"],
            "scale": options["scale"],
            "softcap": options["softcap"] or 0.0,
            "window": arguments.INT32_MAX if window is None else window,
        },
        {name: f"new_{name}" for name in ("keys", "values") if name in arrays},
    )
    return [results[name].reshape(shape) for name, shape in zip(types, shapes, strict=True)]


IMPLEMENTATION = Implementation(_run, _check, "the kernel for a cache")
