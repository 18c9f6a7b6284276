"""`precision="fp8"` with a weight that is stored as "fp8": tensor cores take its own codes."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops.experts import fp8_kernels
from jaxkern._ops.experts.fp8_kernels import Rounded
from jaxkern._ops.experts.fp8_rounding import BLOCK
from jaxkern._ops.experts.plan import Epilogue
from jaxkern._ops.quantized import packing
from jaxkern._ops.quantized.blocked import Reading
from jaxkern._ops.quantized.packing import TILE_OUTPUTS, Leaves
from jaxkern._primitive import Problem, aligned


def suits(problem: Problem, leaves: Leaves) -> bool:
    """A shard's outputs must start a block, since a step has one scale."""
    return leaves.codes.shape[-2] * TILE_OUTPUTS % BLOCK == 0 and not fp8_kernels.check(problem)


def gemm(
    problem: Problem,
    reading: Reading,
    x: jax.Array,
    leaves: Leaves,
    bounds: jax.Array | None,
    dtype: np.dtype,
) -> jax.Array:
    """For rows `[sets or 1, items, rows, inner]`, and leaves in units, `[sets, matrices, ...]`."""
    sets, matrices, units, tiles = leaves.codes.shape[:4]
    codes = packing.unpack(reading.scheme, leaves.codes.reshape(sets, matrices, units * tiles, -1))
    scales = reading.scheme.factors(leaves.scales).reshape(sets, matrices, units, -1)
    if reading.transposed:
        weight = Rounded(codes, scales[..., :: BLOCK // TILE_OUTPUTS].mT.repeat(BLOCK, -1))
    else:
        weight = Rounded(codes.mT, scales.repeat(TILE_OUTPUTS, -1))
    if bounds is None:
        bounds = jnp.broadcast_to(np.array([0, x.shape[2]], np.int32), (max(len(x), sets), 1, 1, 2))
    rows, _ = fp8_kernels.round_tiles(
        problem, x.reshape(len(x), 1, -1, x.shape[-1]), keeps_rows=True
    )
    types = {
        "result": jax.ShapeDtypeStruct(
            (*bounds.shape[:2], x.shape[2], reading.features(leaves)), dtype
        )
    }
    weight, epilogue = weight._replace(codes=aligned(weight.codes)), Epilogue(fills_gaps=True)
    return fp8_kernels.multiply(problem, "lhs", rows, weight, {"bounds": bounds}, types, epilogue)[
        "result"
    ]
