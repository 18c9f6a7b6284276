"""Chooses the configuration of each kernel of the centroid search on tensor cores."""

import math

import numpy as np

from jaxkern import _native
from jaxkern._jit.cards import Card
from jaxkern._jit.instances import Instance
from jaxkern._ops.templates import by_name

_CHUNK_BYTES = _native.CONSTANTS["centroid_chunk_bytes"]
_TILE_BYTES = _CHUNK_BYTES * _native.CONSTANTS["centroid_tile"]
_STAGES = _native.CONSTANTS["centroid_stages"]
_MAX_PIPELINED_CHUNKS = 4  # With more, the points would leave the centroids no room.


def wide_search(dtype: np.dtype, width: int, card: Card) -> dict[str, Instance]:
    def template(header: str, name: str, **settings: int) -> Instance:
        return Instance.of(
            f"cluster/nearest_centroid/{header}.cuh", name, card, t=dtype, **settings
        )

    chunks = math.ceil(width * dtype.itemsize / _CHUNK_BYTES)
    # One block's search runs beside another's GEMMs, so two must fit.
    free_slots = card.shared_bytes // 2 // _TILE_BYTES - _STAGES
    point_slots = chunks if chunks <= max(free_slots, _STAGES) else _STAGES
    kernels = [
        template("wide", "wide_search", point_slots=point_slots),
        template("second_look", "second_look"),
    ]
    # The pipelined kernel gains only where GEMMs run beside the search, with two consumers.
    if card.consumers > 1 and dtype.itemsize == 2 and chunks <= _MAX_PIPELINED_CHUNKS:
        kernels.append(
            template("pipelined", "pipelined_search", chunks=chunks, consumers=card.consumers)
        )
    return by_name(*kernels)
