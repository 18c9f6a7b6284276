"""A matmul whose rows are in groups, each with its own matrix.

`out = lhs @ rhs[g]` is one of three contractions of the same arrays: the gradient of each operand
is the contraction of the other two. Each is an op whose derivatives are the others, at any order.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._ops.experts import blocked, fp8_kernels, fp8_rounding, looped
from jaxkern._ops.experts.batching import Batching
from jaxkern._ops.experts.fp8_rounding import FP8
from jaxkern._ops.experts.grouped_gemm import PACK_SIZE, check_kernel, check_rows, grouped_gemm
from jaxkern._ops.experts.plan import Epilogue
from jaxkern._ops.quantized.matmul import matmul
from jaxkern._ops.quantized.quantized import Quantized, Weight, checked_weight
from jaxkern._primitive import (
    Arrays,
    Implementation,
    Op,
    Problem,
    Rejection,
    Rule,
    ShardedAxis,
    Signature,
    Split,
    accum_dtype,
    apply,
    arguments,
    every_pass,
    named,
    reference,
    settings,
    sharding,
    with_standard_promotion,
)
from jaxkern._primitive.explain import note

_CORES = {"lhs": ("m", "k"), "rhs": ("g", "k", "n"), "out": ("m", "n")}
_OPERANDS = {"out": ("lhs", "rhs"), "lhs": ("out", "rhs"), "rhs": ("lhs", "out")}

# From a result's name and the other two arrays, with "bounds", to that result.
Contract = Callable[[str, Arrays], jax.Array]


@with_standard_promotion
def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """`lax.ragged_dot`: consecutive groups of the rows of `lhs`, each times its own matrix.

    Rows past the sum of `group_sizes` give 0. A negative size counts as 0, and groups are cut at
    the last row.

    Args:
      lhs: `[m, k]`.
      rhs: `[groups, k, n]`, or a `Quantized` of that shape.
      group_sizes: `[groups]` integers. With `group_offset`, the sizes of all groups.
      precision: as for `lax.dot`. 16-bit operands are always multiplied exactly, and summed in
        float32. Or "fp8", which rounds both operands to E4M3 in every pass.
      preferred_element_type: the result's dtype. The default is that of the operands.
      group_offset: the first group that `rhs` holds, which may be traced. Other groups give 0.
      out_sharding: the result's sharding, on an Explicit mesh.

    Returns:
      `[m, n]`.

    >>> lhs, rhs = jnp.ones((4, 1)), jnp.array([[[2.0]], [[3.0]]])
    >>> jk.ragged_dot(lhs, rhs, jnp.array([1, 2])).ravel().tolist()
    [2.0, 3.0, 3.0, 0.0]
    """
    op = "ragged_dot"
    lhs = arguments.array(op, "lhs", lhs)
    rhs = (checked_weight if isinstance(rhs, Quantized) else arguments.array)(op, "rhs", rhs)
    sizes = arguments.indices(op, "group_sizes", group_sizes)
    if lhs.ndim != 2:
        raise ValueError(f"{op}: lhs must have shape (m, k), got {lhs.shape}")
    if rhs.ndim != 3 or rhs.shape[1] != lhs.shape[1]:
        raise ValueError(f"{op}: rhs must have shape (groups, {lhs.shape[1]}, n), got {rhs.shape}")
    offset = None
    if group_offset is None:
        arguments.with_shape(op, "group_sizes", sizes, rhs.shape[:1])
    else:
        offset = arguments.indices(op, "group_offset", group_offset)
        if offset.size != 1 or sizes.ndim != 1:
            raise ValueError(
                f"{op}: group_offset must be a scalar and group_sizes a vector, got shapes "
                f"{offset.shape} and {sizes.shape}"
            )
    common = jnp.result_type(lhs, rhs.dtype if isinstance(rhs, Quantized) else rhs)
    dtype = jax.dtypes.canonicalize_dtype(
        common if preferred_element_type is None else preferred_element_type
    )
    out = _ragged_dot(
        lhs, rhs, sizes, offset, common, dtype, fp8_rounding.or_precision(op, precision)
    )
    return out if out_sharding is None else jax.sharding.reshard(out, out_sharding)


@functools.partial(jax.jit, static_argnums=(4, 5, 6), inline=True)
def _ragged_dot(
    lhs: jax.Array,
    rhs: Weight,
    sizes: jax.Array,
    offset: jax.Array | None,
    common: np.dtype,
    dtype: np.dtype,
    precision: lax.PrecisionLike,
) -> jax.Array:
    bounds = _bounds(sharding.gather_along(sizes, 0), offset, lhs.shape[0], rhs.shape[0])
    lhs = lhs.astype(common)
    if precision == FP8:
        lhs = arguments.floats("ragged_dot", "lhs, for FP8,", lhs)
        rhs = fp8_rounding.as_operand(rhs)
    # JAX checks the precision and the dtype, even if a kernel then has no use for them.
    one = jax.ShapeDtypeStruct((1, 1), common)
    jax.eval_shape(
        functools.partial(
            lax.dot, precision=fp8_rounding.of_products(precision), preferred_element_type=dtype
        ),
        one,
        one,
    )
    is_wide = dtype == accum_dtype(common) != common
    if isinstance(rhs, Quantized):
        lhs = lhs.astype(dtype) if dtype.itemsize > accum_dtype(common).itemsize else lhs
        out = matmul("ragged_dot", lhs, rhs, False, precision, bounds=bounds, is_wide=is_wide)
        return out.astype(dtype)
    rhs = rhs.astype(common)
    if common not in arguments.FLOATS or not isinstance(precision, str):
        out = _definition("out", dtype, lhs=lhs, rhs=rhs, bounds=bounds, precision=precision)
        lacking = "a DotAlgorithm of your own" if common in arguments.FLOATS else common
        path = f"plain JAX, because there is no kernel for {lacking}"
        return note("ragged_dot", lhs, path, named("ragged_dot", out))
    if dtype.itemsize > accum_dtype(common).itemsize:
        lhs, rhs = lhs.astype(dtype), rhs.astype(dtype)
    inputs = {"lhs": lhs, "rhs": rhs, "bounds": bounds}
    return _contract("out", is_wide, inputs, precision).astype(dtype)


def _contract(name: str, is_wide: bool, inputs: Arrays, precision: str) -> jax.Array:
    if precision == FP8 and settings.choice.value == "reference":
        with settings.choice("auto"):  # JAX's own derivatives would not round their operands.
            return apply(_op(name, is_wide, False), inputs, precision=precision)[0]
    return apply(_op(name, is_wide), inputs, precision=precision)[0]


def _bounds(sizes: jax.Array, offset: jax.Array | None, rows: int, groups: int) -> jax.Array:
    """The first row and the end of each group that `rhs` holds."""
    limit = jnp.asarray(rows, jnp.uint32)
    ends = jnp.minimum(
        jnp.minimum(sizes.clip(0).astype(jnp.uint32), limit).cumsum(dtype=jnp.uint32), limit
    )
    largest_sum = rows * sizes.size
    if jax.export.is_symbolic_dim(largest_sum) or largest_sum >= 2**32:
        ends = lax.cummax(ends)  # The sum passes the last row before it wraps around.
    edges = jnp.pad(ends.astype(jnp.int32), (1, 0))
    if offset is not None:
        first = offset.reshape(()).clip(-groups, sizes.size)
        edges = edges[(first + jnp.arange(groups + 1, dtype=jnp.int32)).clip(0, sizes.size)]
    return jnp.stack([edges[:-1], edges[1:]], -1)


def grouped_matmul(
    rows: jax.Array, weights: Weight, bounds: jax.Array, precision: str, transposed: bool = False
) -> jax.Array:
    """`ragged_dot` for `moe`, from the groups' bounds, in the dtype of the rows."""
    if isinstance(weights, Quantized):
        return matmul("moe", rows, weights, transposed, precision, bounds=bounds)
    given, result = ("out", "lhs") if transposed else ("lhs", "out")
    inputs = {given: rows, "rhs": weights.astype(rows.dtype), "bounds": bounds}
    return _contract(result, False, inputs, precision)


def _definition(
    name: str, dtype: DTypeLike, *, precision: lax.PrecisionLike, **arrays: jax.Array
) -> jax.Array:
    is_fp8, precision = precision == FP8, fp8_rounding.of_products(precision)

    def contract(x: Arrays) -> jax.Array:
        x = fp8_rounding.operands(name, x) if is_fp8 else x
        if name == "out":
            return blocked.times_weights(x["lhs"], x["rhs"], x["bounds"], 1, precision, dtype)
        if name == "lhs":
            return blocked.times_weights(x["out"], x["rhs"], x["bounds"], 2, precision, dtype)
        return blocked.outer_products(x["lhs"], x["out"], x["bounds"], precision)

    return sharding.auto_sharded(contract, ())(arrays).astype(dtype)


def _pass(problem: Problem, contract: Contract, inputs: Arrays, tangents: Arrays) -> Arrays:
    """Any pass as contractions. Tangents and results go by the names of their primal values."""
    call = problem.call
    wanted = [result.slot.primal_name for result in call.results]

    def of_others(name: str, arrays: Arrays) -> jax.Array:
        return contract(name, {other: x for other, x in arrays.items() if other != name})

    if call.kind == "jvp":
        terms = [of_others(wanted[0], {**inputs, name: x}) for name, x in tangents.items()]
        return {wanted[0]: functools.reduce(jnp.add, terms)}
    return {name: of_others(name, {**inputs, **tangents}) for name in wanted}


def _by_ops(problem: Problem, inputs: Arrays, tangents: Arrays) -> Arrays:
    is_wide = any(slot.dtype == "accum" for slot in _slots(problem.call.op))
    has_kernel = _KERNEL in problem.call.op.implementations["fwd"]

    def contract(name: str, arrays: Arrays) -> jax.Array:
        # A rule's weights come widened.
        narrowed = {
            n: x.astype(problem.dtype) if n in ("lhs", "rhs") else x for n, x in arrays.items()
        }
        return apply(_op(name, is_wide, has_kernel), narrowed, **problem.options)[0]

    return _pass(problem, contract, inputs, tangents)


def _slots(op: Op) -> tuple[Any, ...]:
    return op.signature.inputs + op.signature.outputs


def _run(
    backend: Callable[[Problem, str, Arrays, tuple[int, ...], jax.ShapeDtypeStruct], jax.Array],
    problem: Problem,
    split: Split,
    *operands: jax.Array,
) -> list[jax.Array]:
    call = problem.call
    arrays = {slot.name: x for slot, x in zip(call.operands, operands, strict=True)}
    inputs = {slot.name: arrays[slot.name] for slot in call.inputs}
    inputs["bounds"] = _on_shard(inputs["bounds"], split["m"], call.sizes(operands)["m"])
    tangents = {slot.primal_name: arrays[slot.name] for slot in call.tangents}
    types = {
        result.slot.primal_name: jax.ShapeDtypeStruct(shape, result.dtype)
        for result, shape in zip(call.results, call.result_shapes(operands), strict=True)
    }

    def contract(name: str, others: Arrays) -> jax.Array:
        return backend(problem, name, others, call.batch_shape(operands), types[name])

    return list(_pass(problem, contract, inputs, tangents).values())


def _on_shard(bounds: jax.Array, axis: ShardedAxis, rows: int) -> jax.Array:
    return (bounds - axis.index * rows).clip(0, rows) if axis.is_split else bounds


def _by_blocks(
    problem: Problem,
    name: str,
    arrays: Arrays,
    batch: tuple[int, ...],
    result: jax.ShapeDtypeStruct,
) -> jax.Array:
    dtype = accum_dtype(problem.dtype)
    arrays = {
        **arrays,
        "bounds": jnp.broadcast_to(arrays["bounds"], batch + arrays["bounds"].shape[-2:]),
    }

    def one_item(*values: jax.Array) -> list[jax.Array]:
        item = dict(zip(arrays, values, strict=True))
        return [_definition(name, dtype, precision=problem.options["precision"], **item)]

    shapes = [x.shape[: len(batch)] for x in arrays.values()]
    with settings.choice(problem.call.choice):
        return reference.map_over_batch(one_item, shapes, *arrays.values())[0]


def _by_loop(
    problem: Problem,
    name: str,
    arrays: Arrays,
    batch: tuple[int, ...],
    result: jax.ShapeDtypeStruct,
) -> jax.Array:
    batching = Batching.of(batch, [arrays.get("rhs", result).shape])
    if (precision := problem.options["precision"]) == FP8:
        arrays = fp8_rounding.operands(name, arrays)
    a, b, bounds, leading = _flattened(batching, name, arrays)
    core = result.shape[len(batch) :]
    flat = jax.ShapeDtypeStruct(leading + core, result.dtype)
    found = looped.contract(name, a, b, bounds, flat, fp8_rounding.of_products(precision))
    return _restored(batching, name, found, core)


def _flattened(
    batching: Batching, name: str, arrays: Arrays
) -> tuple[jax.Array, jax.Array, jax.Array, tuple[int, ...]]:
    """Both operands and the bounds in the handlers' layout, and the result's leading axes there."""
    a, b = (
        batching.flatten_weights(arrays[x])
        if x == "rhs"
        else batching.flatten_rows(arrays[x], True)
        for x in _OPERANDS[name]
    )
    bounds = batching.flatten_rows(arrays["bounds"])
    return a, b, bounds, bounds.shape[: 1 if name == "rhs" else 2]


def _restored(batching: Batching, name: str, x: jax.Array, core: tuple[int, ...]) -> jax.Array:
    return (batching.restore_weights if name == "rhs" else batching.restore_rows)(x, core)


def _by_kernel(
    problem: Problem,
    name: str,
    arrays: Arrays,
    batch: tuple[int, ...],
    result: jax.ShapeDtypeStruct,
) -> jax.Array:
    # A float32 cotangent might not fit float16, but TF32 holds both.
    has_float32 = any(x.dtype == jnp.float32 for x in arrays.values())
    is_fp8 = problem.options["precision"] == FP8
    needs_range = problem.dtype == jnp.float16 and has_float32 and not is_fp8
    if needs_range and not arguments.allows_tf32(problem.options["precision"]):
        return _by_blocks(problem, name, arrays, batch, result)
    dtype = np.dtype(np.float32) if needs_range else problem.dtype
    batching = Batching.of(batch, [arrays.get("rhs", result).shape])
    core = result.shape[len(batch) :]

    def padded(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        axes = 2 if name == "rhs" else 1
        return *shape[:-axes], *(size + -size % PACK_SIZE for size in shape[-axes:])

    def operand(name: str) -> jax.Array:
        x = arrays[name] if is_fp8 else arrays[name].astype(dtype)
        widths = zip(padded(name, x.shape), x.shape, strict=True)
        return jnp.pad(x, [(0, new - old) for new, old in widths])

    operands = {x: operand(x) for x in _OPERANDS[name]}
    a, b, bounds, leading = _flattened(batching, name, {**arrays, **operands})
    result_dtype = dtype if dtype == jnp.float32 else result.dtype
    flat = jax.ShapeDtypeStruct(leading + padded(name, core), result_dtype)
    given, epilogue = {"a": a, "b": b, "bounds": bounds}, Epilogue(fills_gaps=True)
    if is_fp8:
        call = problem.call
        has_both = call.kind == "vjp" and len(call.results) == 2 and not problem.has("d_rhs")
        pairs = zip("ab", operands, strict=True)
        shared = [role for role, own in pairs if has_both and problem.has(f"d_{own}")]
        found = fp8_kernels.grouped_gemm(problem, name, given, {"result": flat}, epilogue, shared)[
            "result"
        ]
    else:
        found = grouped_gemm(problem, name, given, {"result": flat}, epilogue)["result"]
    found = lax.slice(found, [0] * found.ndim, leading + core)
    return _restored(batching, name, found, core)


def _check_kernel(problem: Problem) -> Rejection | None:
    if problem.options["precision"] == FP8:
        return fp8_kernels.check(problem)
    rows = problem.sizes["m"] * math.prod(problem.batch_shape)
    return check_kernel(problem) or check_rows(problem, rows, problem.sizes["g"])


def _run_in_jax(problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
    return _run(_by_loop if problem.platform == "cpu" else _by_blocks, problem, split, *operands)


def _run_as_reference(problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
    with settings.choice("reference"):
        return _run_in_jax(problem, split, *operands)


_REFERENCE = Implementation(_run_as_reference, name="blocked JAX")
_KERNEL = Implementation(functools.partial(_run, _by_kernel), _check_kernel, "the grouped GEMM")
_BLOCKED = Implementation(_run_in_jax, name="blocked JAX")


@functools.cache
def _op(name: str, is_wide: bool, has_kernel: bool = True) -> Op:
    """The contraction that gives `name`. If `is_wide`, "out" is float32 and the others are not."""

    def slot(array: str) -> str:
        return f"{array}({', '.join(_CORES[array])})" + ":accum" * (is_wide and array == "out")

    def definition(**inputs: Any) -> jax.Array:
        dtype = inputs[first].dtype
        if "rhs" in inputs:  # A parameter comes widened.
            inputs["rhs"] = inputs["rhs"].astype(dtype)
        return _definition(
            name, accum_dtype(dtype) if is_wide and name == "out" else dtype, **inputs
        )

    first, second = (array for array in _CORES if array != name)
    return Op(
        name="ragged_dot",
        signature=Signature(
            f"{slot(first)}, {slot(second)}, bounds(g, 2):int32 -> {slot(name)}",
            parameters=["rhs"] if name == "out" else [],
            splittable=["g", "k", "m", "n"],
            stationary=["g"],
        ),
        definition=definition,
        implementations=every_pass(_KERNEL, _BLOCKED) if has_kernel else every_pass(_REFERENCE),
        linear_inputs=lambda options: [{first}, {second}],
        higher_order=[Rule(_by_ops)],
        has_templates=True,
        digest=name if has_kernel else f"{name} in JAX",
    )
