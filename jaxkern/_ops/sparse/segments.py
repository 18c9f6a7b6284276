"""Sums, means, maxima and minima over segments."""

import functools
import math
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxkern import _native
from jaxkern._ops.sparse.scatter import XLA_SEGMENT_OPS, Scatter, divide_by_counts
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Op,
    Problem,
    Rejection,
    ShardedAxis,
    Signature,
    Sizes,
    accum_dtype,
    apply,
    arguments,
    compat,
    every_pass,
    handler,
    sharding,
    slower,
    unsupported,
    with_standard_promotion,
)
from jaxkern._primitive.sharded_axis import Reduction

_Mode = lax.GatherScatterMode | str | None
_Sharding = NamedSharding | PartitionSpec | None


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: _Mode = None,
    out_sharding: _Sharding = None,
    *,
    deterministic: bool = False,
) -> jax.Array:
    """The sum of each segment's rows, as `jax.ops.segment_sum` gives it.

    Floats are summed in float32 or wider and rounded once. Integers wrap around.

    Args:
      data: `[n, ...]` floats, complex numbers or integers.
      segment_ids: `[n]` integers. Rows whose id is negative or too large are dropped.
      num_segments: the length of the result. An empty segment is 0. None is the largest id plus
        1, and needs ids that are not traced.
      indices_are_sorted: states that the ids in range ascend, with any others at the two ends.
        If they do not, the result is still right or, for floats on a GPU, all NaN.
      unique_indices: accepted as in `jax.ops`. It changes nothing.
      bucket_size: likewise, since the sums are accurate without it.
      mode: `"clip"` gives the rows with an id out of range to the nearest segment.
      out_sharding: the result's sharding on an Explicit mesh.
      deterministic: makes unsorted sums on a GPU repeat bit for bit. All other results do already.

    Returns:
      `[num_segments, ...]` in the dtype of `data`.

    >>> jk.segment_sum(jnp.array([1, 2, 4, 8]), jnp.array([2, 0, 2, -1]), 3).tolist()
    [2, 0, 5]
    """
    options = indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic
    return _segment_op("sum", data, segment_ids, num_segments, *options)


def segment_mean(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: _Mode = None,
    out_sharding: _Sharding = None,
    *,
    deterministic: bool = False,
) -> jax.Array:
    """The mean of each segment's rows, or 0 if it has none. Arguments are `segment_sum`'s.

    Integers and bools give floats, as in `jnp.mean`.

    >>> jk.segment_mean(jnp.array([1, 2, 4, 8]), jnp.array([2, 0, 2, -1]), 3).tolist()
    [2.0, 0.0, 2.5]
    """
    options = indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic
    return _segment_op("mean", data, segment_ids, num_segments, *options)


def segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: _Mode = None,
    out_sharding: _Sharding = None,
    *,
    deterministic: bool = False,
) -> jax.Array:
    """The maximum of each segment's rows. Arguments are `segment_sum`'s, but data is real.

    An empty segment is `-inf`, or the least integer. Tied values share the gradient equally.

    >>> jk.segment_max(jnp.array([-1.0, 2.0, -4.0]), jnp.array([2, 0, 2]), 3).tolist()
    [2.0, -inf, -1.0]
    """
    options = indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic
    return _segment_op("max", data, segment_ids, num_segments, *options)


def segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: _Mode = None,
    out_sharding: _Sharding = None,
    *,
    deterministic: bool = False,
) -> jax.Array:
    """The minimum of each segment's rows. Arguments are `segment_sum`'s, but data is real.

    An empty segment is `inf`, or the largest integer. Tied values share the gradient equally.

    >>> jk.segment_min(jnp.array([-1.0, 2.0, -4.0]), jnp.array([2, 0, 2]), 3).tolist()
    [2.0, inf, -4.0]
    """
    options = indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic
    return _segment_op("min", data, segment_ids, num_segments, *options)


_OTHER_KINDS: dict[str, list[arguments.Kind]] = {
    "sum": ["integers", "complex"],
    "mean": ["integers", "complex", "bools"],
    "max": ["integers", "bools"],
    "min": ["integers", "bools"],
}
_MAX_SIZE = _native.CONSTANTS["max_axis_length"]
_MAX_MASKED_PAIRS = 2**22


@with_standard_promotion
def _segment_op(
    reduction: str,
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None,
    indices_are_sorted: bool,
    unique_indices: bool,
    bucket_size: int | None,
    mode: _Mode,
    out_sharding: _Sharding,
    deterministic: bool,
) -> jax.Array:
    op = f"segment_{reduction}"
    data = arguments.floats(op, "data", data, also=_OTHER_KINDS[reduction])
    ids = arguments.indices(op, "segment_ids", segment_ids)
    if num_segments is None:
        if isinstance(segment_ids, jax.Array) and not compat.is_concrete(segment_ids):
            raise TypeError(f"{op}: num_segments must be given if segment_ids is traced")
        num_segments = int(np.max(np.asarray(segment_ids), initial=0)) + 1
    segments = arguments.count(op, "num_segments", num_segments, maximum=_MAX_SIZE)
    is_sorted = arguments.flag(op, "indices_are_sorted", indices_are_sorted)
    arguments.flag(op, "unique_indices", unique_indices)
    if bucket_size is not None:
        arguments.count(op, "bucket_size", bucket_size, minimum=1, maximum=sys.maxsize)
    deterministic = arguments.flag(op, "deterministic", deterministic)
    if mode is not None and lax.GatherScatterMode.from_any(mode) == lax.GatherScatterMode.CLIP:
        ids = jnp.clip(ids, 0, segments - 1)

    if ids.shape != data.shape[:1] or data.ndim == 0:
        # As in `jax.ops`, data broadcasts to the ids' shape followed by its own other axes.
        shape = ids.shape + data.shape[1:]
        if data.shape[:1] not in ((), (1,), ids.shape[-1:]) or (data.ndim and not ids.ndim):
            arguments.with_shape(op, "segment_ids", ids, data.shape[:1])
        data, ids = jnp.broadcast_to(data, shape).reshape(ids.size, *data.shape[1:]), ids.ravel()
    out = _reduce(data, ids, reduction, segments, is_sorted, deterministic)
    return out if out_sharding is None else jax.sharding.reshard(out, out_sharding)


def means_and_counts(data: jax.Array, ids: jax.Array, segments: int) -> list[jax.Array]:
    """For k-means: deterministic means that are not rounded. They have no derivatives."""
    op = _op("mean", segments, 1, is_rounded=False)
    return apply(op, {"data": data, "ids": ids}, is_sorted=False, deterministic=True)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5), inline=True)
def _reduce(
    data: jax.Array,
    ids: jax.Array,
    reduction: str,
    segments: int,
    is_sorted: bool,
    deterministic: bool,
) -> jax.Array:
    """Converts each dtype to one that has a kernel."""

    def reduce(data: jax.Array) -> jax.Array:
        op = _op(reduction, max(segments, 1), data.ndim - 1)
        inputs = {"data": data, "ids": ids}
        return apply(op, inputs, is_sorted=is_sorted, deterministic=deterministic)[0][:segments]

    dtype = data.dtype
    if dtype.kind == "c":
        return lax.complex(reduce(data.real), reduce(data.imag))
    if dtype.kind not in "iub":
        return reduce(data)
    if reduction == "mean":
        return reduce(data.astype(jnp.float64 if dtype.itemsize > 4 else jnp.float32))
    if dtype == np.uint32:  # Flipping the top bit turns unsigned order into signed order.
        sign = np.uint32(0 if reduction == "sum" else 2**31)
        return reduce((data ^ sign).view(jnp.int32)).view(dtype) ^ sign
    if dtype.itemsize >= 4:
        return reduce(data)
    out = reduce(data.astype(jnp.int32))
    if reduction != "sum":  # An empty segment gets the narrow type's own identity.
        limits = (0, 1) if dtype.kind == "b" else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        out = jnp.clip(out, *limits)
    return out.astype(dtype)


def _is_few_pairs(pairs: int) -> bool:
    """Whether this many pairs of a segment and an element take less time than a few launches."""
    return not jax.export.is_symbolic_dim(pairs) and pairs <= _MAX_MASKED_PAIRS


def _masked_sum(data: jax.Array, ids: jax.Array, num_segments: int) -> jax.Array:
    """Each segment looks at every row. Unlike XLA's scatter, this repeats bit for bit."""
    is_member = ids == lax.iota(jnp.int32, num_segments)[:, None]
    is_member = lax.expand_dims(is_member, range(2, data.ndim + 1))
    return jnp.where(is_member, data[None], 0).sum(1, data.dtype)


def _definition(
    reduction: str,
    segments: int,
    is_rounded: bool,
    data: jax.Array,
    ids: jax.Array,
    **options: bool,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    def scatter(reduce: Callable[..., jax.Array], data: jax.Array) -> jax.Array:
        spec = (None, *jax.typeof(data).sharding.spec[1:])
        return sharding.auto_sharded(functools.partial(reduce, num_segments=segments), spec)(
            data, ids
        )

    reducers: dict[str, Callable[..., jax.Array]] = dict(XLA_SEGMENT_OPS)
    if any(options.values()) and _is_few_pairs(data.size * segments):
        reducers["sum"] = _masked_sum
    out = scatter(reducers[_REDUCTIONS[reduction]], data.astype(accum_dtype(data.dtype)))
    if reduction != "mean":
        return out.astype(data.dtype)
    counts = scatter(reducers["sum"], jnp.ones_like(ids))
    out = divide_by_counts(out, lax.expand_dims(counts, range(1, out.ndim)))
    return out.astype(data.dtype) if is_rounded else out, counts


def _run(reduction: str, flat: FlatCall) -> Arrays:
    options = flat.problem.options
    scatter = Scatter(
        flat.target,
        flat.problem.platform,
        flat.sizes["k"],
        flat.operands["ids"],
        is_sorted=options["is_sorted"],
        is_deterministic=options["deterministic"],
    )
    operands = {name: x.reshape(*x.shape[:3], -1) for name, x in flat.operands.items()}
    result = flat.problem.call.results[0]
    rows = flat.split["n"]
    # A result that is still to be combined across devices is not rounded yet.
    dtype = accum_dtype(result.dtype) if rows.is_split else result.dtype

    results = {}
    if reduction == "sum":
        out = _sum_pass(flat.kind, scatter, operands, dtype, None)
    elif reduction == "mean" and flat.kind != "fwd":
        out = _sum_pass(flat.kind, scatter, operands, dtype, flat.operands["counts"])
    elif reduction == "mean":
        counts = scatter.counts()
        out = _sum_pass(flat.kind, scatter, operands, dtype, rows.all_reduce(counts))
        # The devices that share rows have the same counts, which would be summed.
        columns = [axis for name, axis in flat.split.items() if name != "n" and axis.is_split]
        results["counts"] = jnp.where(sum(axis.index for axis in columns) == 0, counts, 0)
    elif flat.kind == "fwd":
        out = scatter.reduce(dtype, {"values": operands["data"]}, _REDUCTIONS[reduction])
    else:
        out = _extremum_derivative(flat.kind, scatter, operands, accum_dtype(dtype), rows)
    results[result.slot.name] = out
    return {
        name: jnp.broadcast_to(results[name], (wanted.shape[0], *results[name].shape[1:]))
        for name, wanted in flat.results.items()
    }


def _sum_pass(
    kind: str, scatter: Scatter, operands: Arrays, dtype: np.dtype, divisors: jax.Array | None
) -> jax.Array:
    """Any pass of a sum or, with `divisors`, of a mean. Both are linear."""
    if kind == "vjp":
        cotangents = operands["d_out"]
        if divisors is not None:
            cotangents = divide_by_counts(cotangents, divisors[..., None])
        return scatter.transpose({"cotangents": cotangents})
    values = {"values": operands["d_data" if kind == "jvp" else "data"]}
    return scatter.reduce(dtype, values if divisors is None else values | {"divisors": divisors})


def _extremum_derivative(
    kind: str, scatter: Scatter, operands: Arrays, dtype: np.dtype, rows: ShardedAxis
) -> jax.Array:
    """The elements that equal their segment's maximum or minimum divide its derivative equally."""
    mask = {"mask_inputs": operands["data"], "mask_extrema": operands["out"]}
    ties = rows.all_reduce(scatter.reduce(dtype, mask))
    if kind == "jvp":
        return divide_by_counts(scatter.reduce(dtype, {"values": operands["d_data"], **mask}), ties)
    return scatter.transpose({"cotangents": divide_by_counts(operands["d_out"], ties), **mask})


# XLA's scatter of fewer rows ends before our launches do, unless most go to one segment.
_MIN_GPU_ROWS = 2**16
_MIN_GPU_SUM_ELEMENTS = 2**23
_MIN_GPU_EXTREMUM_ELEMENTS = 2**19


def _check_speed(reduction: str, problem: Problem) -> Rejection | None:
    is_sum = _REDUCTIONS[reduction] == "sum"
    if is_sum and any(problem.options.values()):  # With either, sums must repeat bit for bit.
        is_small = problem.platform == "cuda" and _is_few_pairs(
            problem.elements * problem.sizes["k"]
        )
        return slower("XLA is faster for so few rows and segments") if is_small else None
    least = _MIN_GPU_SUM_ELEMENTS if is_sum else _MIN_GPU_EXTREMUM_ELEMENTS
    if (
        problem.platform == "cuda"
        and problem.sizes["n"] < _MIN_GPU_ROWS
        and problem.elements < least
    ):
        return slower(f"XLA is faster under {_MIN_GPU_ROWS} rows")
    return None


def _row_width(sizes: Sizes) -> int:
    return math.prod(size for name, size in sizes.items() if name.startswith("f"))


def _limits(dtype: np.dtype, sizes: Sizes) -> Rejection | None:
    if dtype.kind in "iu" and dtype.itemsize > 4:
        return unsupported(f"there is no kernel for {dtype}")
    if _row_width(sizes) > _MAX_SIZE:
        return unsupported(f"a row has over {_MAX_SIZE} elements")
    return None


_REDUCTIONS: dict[str, Reduction] = {"sum": "sum", "mean": "sum", "max": "max", "min": "min"}


@functools.lru_cache(maxsize=1024)
def _op(reduction: str, segments: int, feature_axes: int, is_rounded: bool = True) -> Op:
    axes = [f"f{i}" for i in range(feature_axes)]
    f = " ".join(axes)
    out, counts = f"out(k {f}){'' if is_rounded else ':accum'}", "counts(k):int32"
    outputs = f"{out}, {counts}" if reduction == "mean" else out
    return Op(
        name=f"segment_{reduction}",
        signature=Signature(
            f"data(n {f}), ids(n):int32 -> {outputs}",
            residuals={"sum": "", "mean": counts}.get(reduction, out),
            splittable=["n", *axes],
            reductions={"out": _REDUCTIONS[reduction]},
        ),
        definition=functools.partial(_definition, reduction, segments, is_rounded),
        implementations=every_pass(
            handler(
                functools.partial(_run, reduction), check=functools.partial(_check_speed, reduction)
            )
        ),
        limits=_limits,
        derived_sizes=lambda _: {"k": segments},
        linear_inputs=lambda options: [{"data"}] if reduction in ("sum", "mean") else [],
        digest=str(segments),
    )
