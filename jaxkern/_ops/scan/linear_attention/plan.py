"""Chooses the configuration of each of linear attention's kernels.

Each function takes a call's operands and results by name, since which of them are present decides
what its kernel does.
"""

import functools
import math
from collections.abc import Callable, Mapping

from jaxkern import _native
from jaxkern._jit.cards import Card
from jaxkern._jit.instances import Instance, Setting
from jaxkern._ops.templates import by_name
from jaxkern._primitive.compat import Shaped

Types = Mapping[str, Shaped]

NARROW_KEY_WIDTH = _native.CONSTANTS["linear_attention_narrow_key_width"]
_MAX_KEY_WIDTH = _native.CONSTANTS["linear_attention_max_chunked_key_width"]
_LANE_ELEMENTS = _native.CONSTANTS["linear_attention_lane_elements"]
_MIN_LANES = 4  # Each finishes one of a thread's lines.
_TILE = 64
_WIDE_KEY_SHARED_BYTES = 227 << 10  # The tangent's kernels take up to 200 KiB.


def max_key_width(has_channel_decay: bool, card: Card) -> int:
    """The widest keys that the chunked kernels take."""
    has_room = card.shared_bytes >= _WIDE_KEY_SHARED_BYTES and not has_channel_decay
    return _MAX_KEY_WIDTH if has_room else NARROW_KEY_WIDTH


def _template(header: str, name: str, card: Card, **settings: Setting) -> dict[str, Instance]:
    return by_name(Instance.of(f"scan/linear_attention/{header}.cuh", name, card, **settings))


def _tiles(x: Shaped) -> int:
    return math.ceil(x.shape[-1] / _TILE)


def _lanes(x: Shaped) -> int:
    """The fewest lanes that hold a row of `x`. They must be a power of two."""
    return max(_MIN_LANES, 1 << (math.ceil(x.shape[-1] / _LANE_ELEMENTS) - 1).bit_length())


def _has_channel_decay(operands: Types) -> bool:
    return operands["log_decay"].shape[-1] > 1


def _chunk_prepare(operands: Types, results: Types, card: Card) -> dict[str, Instance]:
    dtype = operands["key"].dtype
    if not _has_channel_decay(operands):
        return _template("chunk_prepare", "prepare_gates", card, t=dtype)
    is_delta = "beta" in operands
    return _template("chunk_prepare", "prepare_channel_decay", card, t=dtype, is_delta=is_delta)


def _chunk_scan(operands: Types, results: Types, card: Card, reverse: bool) -> dict[str, Instance]:
    key, has_channel_decay = operands["key"], _has_channel_decay(operands)
    consumers = 1 if key.shape[-1] > NARROW_KEY_WIDTH else card.consumers
    has_own_keys = key.shape[-2] == operands["log_decay"].shape[-2]
    return _template(
        "chunk_scan",
        "chunk_scan",
        card,
        t=key.dtype,
        key_tiles=_tiles(key),
        consumers=consumers,
        shares_head=_tiles(results["state"]) > 1 or has_channel_decay or has_own_keys,
        is_delta="beta" in operands,
        is_reverse=reverse,
        has_channel_decay=has_channel_decay,
        has_query="query" in operands,
        stores_out="out" in results,
        saves_checkpoints="checkpoints" in results,
        loads_solves="solves" in operands,
        saves_solves="saved_solves" in results,
        adds_states="added_states" in operands,
    )


def _chunk_join(operands: Types, results: Types, card: Card, reverse: bool) -> dict[str, Instance]:
    return _template("join_segments", "join_segments", card)


def _chunk_tangent(operands: Types, results: Types, card: Card) -> dict[str, Instance]:
    key, is_delta = operands["key"], "beta" in operands
    name = "chunk_tangent"
    return _template(name, name, card, t=key.dtype, key_tiles=_tiles(key), is_delta=is_delta)


def _chunk_gradient(operands: Types, results: Types, card: Card) -> dict[str, Instance]:
    key, is_delta = operands["key"], "beta" in operands
    if _has_channel_decay(operands):
        header = "chunk_channel_gradient"
        return _template(header, "channel_gradient", card, t=key.dtype, is_delta=is_delta)
    return _template(
        "chunk_gradient",
        "chunk_gradient",
        card,
        t=key.dtype,
        key_tiles=_tiles(key),
        consumers=card.consumers,
        is_delta=is_delta,
    )


def _recurrent_scan(
    operands: Types, results: Types, card: Card, reverse: bool = False
) -> dict[str, Instance]:
    key = operands["key"]
    return _template(
        "recurrent_scan",
        "recurrent_scan",
        card,
        t=key.dtype,
        lanes=_lanes(key),
        is_reverse=reverse,
        is_tangent="d_state" in results,
    )


def _recurrent_gradient(operands: Types, results: Types, card: Card) -> dict[str, Instance]:
    name, d_out = "recurrent_gradient", operands["d_out"]
    return _template(name, name, card, t=d_out.dtype, lanes=_lanes(d_out))


BY_HANDLER: Mapping[str, Callable[..., dict[str, Instance]]] = {
    "chunked_attention_prepare": _chunk_prepare,
    "chunked_attention_scan": _chunk_scan,
    "chunked_attention_join": _chunk_join,
    "chunked_attention_tangent": _chunk_tangent,
    "chunked_attention_gradient": _chunk_gradient,
    "recurrent_attention_fwd": _recurrent_scan,
    "recurrent_attention_reverse": functools.partial(_recurrent_scan, reverse=True),
    "recurrent_attention_jvp": _recurrent_scan,
    "recurrent_attention_vjp": _recurrent_gradient,
}
