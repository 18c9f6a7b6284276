"""Runs the kernels on a quantised weight. Leaves are `[sets, matrices, ...]`, and in units."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._ops import templates
from jaxkern._ops.linear import few_rows
from jaxkern._ops.quantized import packing, plan
from jaxkern._ops.quantized.blocked import Reading
from jaxkern._ops.quantized.formats import Scheme
from jaxkern._ops.quantized.packing import TILE_OUTPUTS, Leaves
from jaxkern._primitive import Arrays, Problem, Rejection, aligned, arguments, unsupported


def check(problem: Problem, dtype: np.dtype, precision: Any = None) -> Rejection | None:
    """`dtype` is the one that the weight is used in. Only few rows give their `precision`."""
    if rejection := templates.check_target(problem, few_rows.TARGET):
        return rejection
    is_enough = isinstance(precision, str) and arguments.allows_tf32(precision)
    if dtype.itemsize > (4 if is_enough else 2):
        return unsupported(
            f"the kernels take {dtype} only for few rows, at TF32's precision"
            if dtype.itemsize == 4
            else f"tensor cores do not take {dtype}"
        )
    return None


def _operands(leaves: Leaves) -> Arrays:
    present = {name: x for name, x in leaves._asdict().items() if x is not None}
    return {name: lax.collapse(x, 2, 4) for name, x in present.items()}


def _as_two_rows(x: jax.Array) -> jax.Array:
    """Each row of float32 as two of bfloat16 that add up to it, to 16 bits."""
    high = (x.view(jnp.uint32) & np.uint32(0xFFFF0000)).view(jnp.float32)  # Rounding may overflow.
    low = jnp.where(jnp.isinf(x), 0, x - high)
    return lax.collapse(jnp.stack([high, low], 3), 2, 4).astype(jnp.bfloat16)


def gemm(
    problem: Problem,
    reading: Reading,
    x: jax.Array,
    leaves: Leaves,
    bounds: jax.Array | None,
    dtype: np.dtype,
    terms: int = 1,
) -> jax.Array:
    """From `[groups or 1, items, rows, inner]`. The result has `dtype`, or is float32."""
    if x.dtype == np.float32:
        terms = 1 if reading.dtype == jnp.bfloat16 else 2
        bounds = None if bounds is None else 2 * bounds
        y = gemm(problem, reading, _as_two_rows(x), leaves, bounds, x.dtype, terms)
        return y[:, :, ::2] + y[:, :, 1::2]
    part = as_part(reading.scheme, leaves, reading.transposed, reading.features(leaves), terms)
    return few_rows.multiply(problem, x, [part], few_rows.Extras(bounds=bounds), dtype)[0]


def as_part(
    scheme: Scheme, leaves: Leaves, transposed: bool, features: int, terms: int = 1
) -> few_rows.Part:
    settings = {"is_dense": False, "transposed": transposed, **plan.settings(scheme, leaves, terms)}
    size = plan.square_bytes(scheme, leaves)
    return few_rows.Part(_operands(leaves), settings, scheme.bits, size, features)


def widen(problem: Problem, scheme: Scheme, leaves: Leaves, dtype: np.dtype) -> jax.Array:
    """`[sets, matrices, outputs, inputs]`."""
    sets, matrices, units, _, tiles, _ = leaves.codes.shape
    core = tiles * TILE_OUTPUTS, units * packing.unit_size(scheme)
    out = templates.call_templates(
        problem,
        "jaxkern_quantized_widen",
        functools.partial(plan.widen, scheme, leaves, dtype),
        _operands(leaves),
        {"out": jax.ShapeDtypeStruct((1, sets * matrices, *core), dtype)},
        {},
    )["out"]
    return aligned(out).reshape(sets, matrices, *core)
