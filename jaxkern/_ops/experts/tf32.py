"""Lays out float32 operands for the grouped GEMM. Tensor cores cannot transpose TF32.

Arrays are in the handlers' layout.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern import _native
from jaxkern._ops.experts import plan
from jaxkern._ops.templates import call_templates
from jaxkern._primitive import Arrays, Problem, aligned

_STEP = _native.CONSTANTS["gemm_float32_step"]


def with_inner_axis_last(
    problem: Problem, form: str, operands: Arrays, transposes_result: bool
) -> tuple[str, Arrays]:
    """The form and the operands that give the same result, with no need to transpose it."""
    if form != "rhs":
        a, weights = operands["a"], operands.keys() & {"b", "second_b"} if form == "out" else ()
        if "sources" in operands:  # Only TMA rounds what it copies. Tensor cores would truncate.
            a = lax.reduce_precision(a, exponent_bits=8, mantissa_bits=10)
        return "lhs", {**operands, "a": a, **{name: operands[name].mT for name in weights}}
    rows, bounds = jax.vmap(jax.vmap(_in_whole_tiles, (0, None)), (0, None))(
        operands["bounds"], operands["b"].shape[-2]
    )
    rows_of_a = rows
    if "sources" in operands:
        rows_of_a = jnp.take_along_axis(operands["sources"], rows, 2, mode="fill", fill_value=-1)
    a, b = _transposed(problem, operands["a"], rows_of_a), _transposed(problem, operands["b"], rows)
    return form, {
        "a": b if transposes_result else a,
        "b": a if transposes_result else b,
        "bounds": bounds,
    }


def _transposed(problem: Problem, rows: jax.Array, sources: jax.Array) -> jax.Array:
    """`rows[sources].mT`. XLA would fuse the two, and read a column at a time."""
    batch = jnp.broadcast_shapes(rows.shape[:2], sources.shape[:2])
    result = jax.ShapeDtypeStruct((*batch, rows.shape[-1], sources.shape[-1]), rows.dtype)
    operands = {"rows": aligned(rows), "sources": sources}
    target = "jaxkern_grouped_gemm_transpose"
    return call_templates(problem, target, plan.transpose, operands, {"result": result}, {})[
        "result"
    ]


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
