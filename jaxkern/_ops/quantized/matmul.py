"""Rows times a quantised weight, or groups of rows times their own matrices of one.

The op is linear in the rows, so its tangent is itself, and its gradient is itself transposed. Its
operands have each axis of the weight in units and tiles, so that no shard can cut one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._ops.experts.batching import Batching
from jaxkern._ops.experts.fp8_rounding import FP8, of_products, rounded_rows
from jaxkern._ops.experts.grouped_gemm import grouped_gemm
from jaxkern._ops.experts.plan import Epilogue
from jaxkern._ops.quantized import as_stored, blocked, kernels, packing, units
from jaxkern._ops.quantized.blocked import Reading
from jaxkern._ops.quantized.formats import Scheme
from jaxkern._ops.quantized.packing import TILE_OUTPUTS, Leaves
from jaxkern._ops.quantized.quantized import Quantized, arrangement_of, matrix_shape, scheme_of
from jaxkern._primitive import (
    Arrays,
    Implementation,
    Op,
    Problem,
    Rejection,
    Rule,
    Signature,
    Split,
    accum_dtype,
    apply,
    every_pass,
    reference,
    settings,
    sharding,
)

# With more rows for each matrix, it is faster to widen the weight once, and multiply that.
MAX_FEW_ROWS = 768

# From rows `[groups or 1, items, rows, inner]`, flat leaves, any bounds and the least dtype.
_Backend = Callable[[Problem, Reading, jax.Array, Leaves, jax.Array | None, np.dtype], jax.Array]


def matmul(
    function: str,
    x: jax.Array,
    weight: Quantized,
    transposed: bool,
    precision: Any,
    *,
    bounds: jax.Array | None = None,
    is_wide: bool = False,
) -> jax.Array:
    """`x @ weight`, or `x @ weight.mT`, for the public `function`.

    With `bounds`, the weight has a matrix for each group of the rows of `x`. If `is_wide`, the
    result is float32 or wider.
    """
    scheme = scheme_of(weight)
    transposed = transposed == arrangement_of(weight).is_input[0]  # Now of the stored matrix.
    reading = Reading(scheme, weight.dtype, transposed, precision)
    leaves = units.in_units(weight)
    rows = units.split(x, x.ndim - 1, _widths(scheme, transposed)[0])
    inputs = {"x": rows, **leaves._asdict(), "bounds": bounds}
    y = _apply(function, reading, is_wide, inputs)
    return units.joined(y, y.ndim - 2, matrix_shape(weight)[not transposed])


def _apply(function: str, reading: Reading, is_wide: bool, inputs: Any) -> jax.Array:
    is_grouped = inputs.get("bounds") is not None
    kind = function, reading.scheme, reading.transposed, is_grouped, is_wide
    options: dict[str, Any] = {"reading": reading}
    if reading.precision == FP8 and settings.choice.value == "reference":
        with settings.choice("auto"):  # JAX's own derivatives would not round their operands.
            return apply(_op(*kind, has_kernel=False), inputs, **options)[0]
    return apply(_op(*kind), inputs, **options)[0]


def _widths(scheme: Scheme, transposed: bool) -> tuple[int, int]:
    """Of the last axes of the rows and the result."""
    unit = packing.unit_size(scheme)
    return (TILE_OUTPUTS, unit) if transposed else (unit, TILE_OUTPUTS)


def _in_jax(reading: Reading, x: jax.Array, leaves: Leaves, bounds: jax.Array | None) -> jax.Array:
    if reading.precision == FP8:
        x = rounded_rows(x)
        reading = dataclasses.replace(reading, dtype=x.dtype, precision="default")
    if bounds is None:
        return blocked.matmul(reading, x, leaves)
    return blocked.grouped_matmul(reading, x, leaves, bounds)


def _definition(is_wide: bool, *, reading: Reading, **inputs: jax.Array) -> jax.Array:
    def product(inputs: Arrays) -> jax.Array:
        x, width = inputs["x"], _widths(reading.scheme, reading.transposed)[1]
        leaves = units.from_slots(reading.scheme, inputs)
        y = _in_jax(reading, lax.collapse(x, x.ndim - 2), leaves, inputs.get("bounds"))
        y = y.reshape(*y.shape[:-1], y.shape[-1] // width, width)
        return y if is_wide else y.astype(x.dtype)

    return sharding.auto_sharded(product, ())(inputs)


def _operand_of(problem: Problem, inputs: Arrays, tangents: Arrays) -> tuple[Reading, jax.Array]:
    """What a pass multiplies, and in which direction."""
    reading = problem.options["reading"]
    x = next(iter(tangents.values()), inputs["x"]).astype(problem.dtype)
    return reading.reversed() if problem.call.kind == "vjp" else reading, x


def _by_op(problem: Problem, inputs: Arrays, tangents: Arrays) -> Arrays:
    (result,), (reading, x) = problem.call.results, _operand_of(problem, inputs, tangents)
    y = _apply(problem.call.op.name, reading, result.dtype != x.dtype, {**inputs, "x": x})
    return {result.slot.primal_name: y}


def _run(
    backend: _Backend, problem: Problem, split: Split, *operands: jax.Array
) -> list[jax.Array]:
    call = problem.call
    arrays = {slot.name: x for slot, x in zip(call.operands, operands, strict=True)}
    reading, x = _operand_of(problem, arrays, {x.name: arrays[x.name] for x in call.tangents})
    leaves, bounds = units.from_slots(reading.scheme, arrays), arrays.get("bounds")
    batching = Batching.of(call.batch_shape(operands), [y.shape for y in jax.tree.leaves(leaves)])
    leaves = units.flattened(batching, leaves, is_grouped=bounds is not None)
    x = batching.flatten_rows(lax.collapse(x, x.ndim - 2), may_broadcast=True)
    if bounds is None:
        x = x[:, None]  # The items are the rows of one matmul.
    else:
        rows = x.shape[2]
        bounds = (bounds - split["m"].index * rows).clip(0, rows) if split["m"].is_split else bounds
        bounds = batching.flatten_rows(bounds)
    (result,) = call.results
    is_partial = split["o" if reading.transposed else "i"].is_split
    y = backend(
        problem, reading, x, leaves, bounds, accum_dtype(x.dtype) if is_partial else result.dtype
    )
    return [batching.restore_rows(y, result.slot.core_shape(call.sizes(operands)))]


def _by_blocks(
    problem: Problem,
    reading: Reading,
    x: jax.Array,
    leaves: Leaves,
    bounds: jax.Array | None,
    dtype: np.dtype,
) -> jax.Array:
    # Dense leaves have one matrix, whose axis stands for the items here.
    by_item = leaves if bounds is None else jax.tree.map(lambda y: y[:, None], leaves)
    arrays, structure = jax.tree.flatten((x, by_item, bounds))

    def of_item(*item: jax.Array) -> list[jax.Array]:
        return [_in_jax(reading, *jax.tree.unflatten(structure, item))]

    return reference.map_over_batch(of_item, [y.shape[:2] for y in arrays], *arrays)[0]


def _by_kernel(
    problem: Problem,
    reading: Reading,
    x: jax.Array,
    leaves: Leaves,
    bounds: jax.Array | None,
    dtype: np.dtype,
) -> jax.Array:
    are_few = math.prod(x.shape[1:3]) <= MAX_FEW_ROWS * leaves.codes.shape[1]
    if reading.precision == FP8:
        if not are_few and as_stored.suits(problem, leaves):
            x, leaves = units.not_before(x, leaves)
            return as_stored.gemm(problem, reading, x, leaves, bounds, dtype)
        x = rounded_rows(x).astype(x.dtype)
        reading = dataclasses.replace(reading, precision="default")
    if are_few or x.dtype.itemsize > 2:
        return kernels.gemm(problem, reading, x, leaves, bounds, dtype)
    x, leaves = units.not_before(x, leaves)
    weight = kernels.widen(problem, reading.scheme, leaves, x.dtype)
    if bounds is None:
        return jnp.matmul(
            x, weight if reading.transposed else weight.mT, preferred_element_type=dtype
        )
    result = jax.ShapeDtypeStruct((*bounds.shape[:2], x.shape[2], reading.features(leaves)), dtype)
    form, operands = "out" if reading.transposed else "lhs", {"a": x, "b": weight, "bounds": bounds}
    return grouped_gemm(problem, form, operands, {"result": result}, Epilogue(fills_gaps=True))[
        "result"
    ]


def _check_kernel(problem: Problem) -> Rejection | None:
    rows = math.prod(problem.batch_shape) * problem.sizes.get("m", 1)
    are_few = rows <= MAX_FEW_ROWS * problem.sizes.get("g", 1)
    precision = of_products(problem.options["reading"].precision)
    return kernels.check(problem, problem.dtype, precision if are_few else None)


def _describe(problem: Problem) -> str:
    return f"on {problem.options['reading'].scheme.format}"


_KERNEL = Implementation(
    functools.partial(_run, _by_kernel), _check_kernel, "the quantised GEMM", detail=_describe
)
_BLOCKED = Implementation(functools.partial(_run, _by_blocks), name="blocked JAX", detail=_describe)


@functools.cache
def _op(
    function: str,
    scheme: Scheme,
    transposed: bool,
    is_grouped: bool,
    is_wide: bool,
    has_kernel: bool = True,
) -> Op:
    """`i` counts the units of the weight's inputs, and `o` the tiles of its outputs."""
    by_input, by_output = f"i {packing.unit_size(scheme)}", f"o {TILE_OUTPUTS}"
    x, y = (by_output, by_input) if transposed else (by_input, by_output)
    rows, bounds = ("m", ", bounds(g 2):int32") if is_grouped else ("", "")
    weight = units.slots(scheme, "g" * is_grouped)
    return Op(
        name=function,
        signature=Signature(
            f"x({rows} {x}), {weight}{bounds} -> y({rows} {y}){':accum' * is_wide}",
            parameters=["codes"],
            splittable=["i", "o", *("gm" if is_grouped else "")],
            stationary=["g"] if is_grouped else [],
        ),
        definition=functools.partial(_definition, is_wide),
        implementations=every_pass(*[_KERNEL] * has_kernel, _BLOCKED),
        linear_inputs=lambda options: [{"x"}],
        higher_order=[Rule(_by_op)],
        has_templates=True,
        digest=f"quantized {is_grouped} {has_kernel}",
    )
