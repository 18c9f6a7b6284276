"""Lays out float32 operands for the grouped GEMM. Tensor cores cannot transpose TF32.

Arrays are in the handlers' layout.
"""

import jax
import jax.numpy as jnp

from jaxkern import _native
from jaxkern._primitive import Arrays

_STEP = _native.CONSTANTS["gemm_float32_step"]


def with_inner_axis_last(form: str, operands: Arrays) -> tuple[str, Arrays]:
    """The form and the operands that give the same result."""
    if form == "lhs":
        return form, operands
    if form == "out":
        return "lhs", {**operands, "b": operands["b"].mT}
    sources, bounds = jax.vmap(jax.vmap(_in_whole_tiles, (0, None)), (0, None))(
        operands["bounds"], operands["a"].shape[-2]
    )

    def transposed(rows: jax.Array) -> jax.Array:
        return jnp.take_along_axis(rows, sources[..., None], 2, mode="fill", fill_value=0).mT

    return form, {"a": transposed(operands["a"]), "b": transposed(operands["b"]), "bounds": bounds}


def _in_whole_tiles(bounds: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """Gives each group whole tiles. Returns the row for each place in them, and the new bounds.

    A place that is only padding has a row that is out of range.
    """
    starts, ends = bounds[:, 0], bounds[:, 1]
    sizes = -((starts - ends) // _STEP) * _STEP
    new_ends = sizes.cumsum(dtype=jnp.int32)
    tiles = jnp.arange(0, rows + len(bounds) * (_STEP - 1), _STEP, jnp.int32)
    groups = jnp.searchsorted(new_ends[:-1], tiles, "right", method="compare_all")
    first_rows = tiles + (starts - new_ends + sizes)[groups]
    sources = first_rows[:, None] + jnp.arange(_STEP, dtype=jnp.int32)
    sources = jnp.where(sources < ends[groups, None], sources, rows)
    return sources.ravel(), jnp.stack([new_ends - sizes, new_ends], -1)
