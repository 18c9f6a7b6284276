"""Brings a call's operands to the layout that ffi/ops/attention/read.h reads."""

import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._ops.attention import dropout
from jaxkern._ops.attention.problem import SCORE_AXES, TILE_ROWS
from jaxkern._primitive import FlatCall, aligned
from jaxkern._primitive.signature import Slot

Shape = tuple[int, ...]
Type = jax.ShapeDtypeStruct

_PAIR_ARRAYS = "bias", "mask"
_BIAS_DTYPES = "bfloat16", "float16", "float32"


def is_sliced(slot: Slot) -> bool:
    """Whether it keeps its own batch axes, so that it is never copied along the others."""
    return slot.primal_name.startswith((*_PAIR_ARRAYS, "score_input"))


def padded_length(length: int) -> int:
    return length + -length % TILE_ROWS


def bias_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.name in _BIAS_DTYPES else np.dtype(np.float32)


def as_slices(name: str, x: jax.Array, batch: Shape) -> dict[str, jax.Array]:
    """`x`, whose first axes broadcast to `batch`, with an index of each item's slice if needed."""
    own = x.shape[: len(batch)]
    arrays = {name: x.reshape(1, math.prod(own), *x.shape[len(batch) :])}
    if 1 < math.prod(own) < math.prod(batch):
        index = jnp.arange(math.prod(own), dtype=jnp.int32).reshape(own)
        arrays[f"{name}_index"] = jnp.broadcast_to(index, batch).reshape(1, -1)
    return arrays


def pair_shape(flat: FlatCall, slot: Slot) -> Shape:
    """The heads, queries and keys of a bias or a mask, with 1 where it broadcasts."""
    k, g, t, s = (flat.sizes[axis] if axis in slot.core else 1 for axis in SCORE_AXES)
    return k * g, t, s


def sliced_operands(flat: FlatCall, slots: Iterable[Slot], batch: Shape) -> dict[str, jax.Array]:
    arrays: dict[str, jax.Array] = {}
    for slot in slots:
        x = flat.operands[slot.name]
        if slot.primal_name in _PAIR_ARRAYS:
            x = x.reshape(*x.shape[: len(batch)], *pair_shape(flat, slot))
        if slot.primal_name == "bias":
            x = aligned(x.astype(bias_dtype(x.dtype)))
        elif slot.name.startswith("d_"):
            x = x.astype(jnp.float32)
        arrays |= as_slices(slot.name, x, batch)
    return arrays


def operands(flat: FlatCall, scales: jax.Array | None) -> dict[str, jax.Array]:
    """The handlers' arrays have one axis of query heads. `scales` is `[batch..., key heads, n]`."""
    slots, arrays = flat.problem.call.operands, {}
    for slot in slots:
        if is_sliced(slot) or slot.primal_name in ("seeds", "factor"):
            continue
        x = flat.operands[slot.name]
        axis = 2 + slot.core.index("k") if "g" in slot.core else None
        arrays[slot.name] = lax.collapse(x, axis, axis + 2) if axis else x
    if all(len(x) < flat.sizes["groups"] for x in arrays.values()):  # A handler counts them so.
        arrays["groups"] = jnp.zeros(flat.sizes["groups"], jnp.int32)
    arrays |= sliced_operands(flat, filter(is_sliced, slots), flat.batch)
    if scales is not None:
        whole = jnp.broadcast_to(scales, flat.batch + scales.shape[-2:])
        arrays["scales"] = whole.reshape(1, -1, *scales.shape[-2:])
    return arrays | (_dropout_words(flat) if "seeds" in flat.operands else {})


def _dropout_words(flat: FlatCall) -> dict[str, jax.Array]:
    sizes, seeds = flat.sizes, lax.collapse(flat.operands["seeds"], 2, 4)
    offset = flat.operands["offset"][..., None, None] if "offset" in flat.operands else 0

    def words(length: int, first: jax.Array | int, are_keys: bool) -> jax.Array:
        found = dropout.words(seeds, first + lax.iota(jnp.int32, padded_length(length)), are_keys)
        found = jnp.broadcast_to(found, (sizes["groups"], *found.shape[1:]))
        return aligned(found.view(jnp.int32).reshape(1, -1, *found.shape[2:]))

    return {
        "query_words": words(sizes["t"], offset, False),
        "key_words": words(sizes["s"], 0, True),
    }


def rows_type(flat: FlatCall, positions: str, heads: int, width: int) -> Type:
    sizes = flat.sizes
    return Type(
        (sizes["groups"], sizes["items"], sizes[positions], heads, width), flat.problem.dtype
    )


def logsumexp_type(flat: FlatCall) -> Type:
    sizes = flat.sizes
    return Type((sizes["groups"], sizes["items"], sizes["k"] * sizes["g"], sizes["t"]), np.float32)
