"""Sums, means, maxima and minima over segments."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops.entries import Entries, shared_among
from jaxkern._primitive import Handlers, Op, Signature, apply, arguments, wide
from jaxkern._primitive.op import Call, Named, Sizes, Split
from jaxkern._primitive.sharding import inferring


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    indices_are_sorted: bool = False,
    deterministic: bool = False,
) -> jax.Array:
    """The sum of each segment's rows, as `jax.ops.segment_sum` gives it.

    Floats are summed in float32 or wider and rounded once. Integers wrap around.

    Args:
      data: `[n, ...]` floats, complex numbers or integers.
      segment_ids: `[n]` integers. Rows whose id is negative or too large are dropped.
      num_segments: the length of the result. An empty segment is 0.
      indices_are_sorted: a promise that the ids in range ascend, with any others at the two ends.
        If it is broken the result is right or, for floats on a GPU, all NaN.
      deterministic: makes unsorted sums on a GPU repeat bit for bit. All others do.

    Returns:
      `[num_segments, ...]` in the dtype of `data`.

    >>> jk.segment_sum(jnp.array([1, 2, 4, 8]), jnp.array([2, 0, 2, -1]), 3).tolist()
    [2, 0, 5]
    """
    return _checked("sum", data, segment_ids, num_segments, indices_are_sorted, deterministic)


def segment_mean(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    indices_are_sorted: bool = False,
    deterministic: bool = False,
) -> jax.Array:
    """The mean of each segment's rows, or 0 if it has none. Arguments are `segment_sum`'s.

    Integers and bools give floats, as in `jnp.mean`.

    >>> jk.segment_mean(jnp.array([1, 2, 4, 8]), jnp.array([2, 0, 2, -1]), 3).tolist()
    [2.0, 0.0, 2.5]
    """
    return _checked("mean", data, segment_ids, num_segments, indices_are_sorted, deterministic)


def segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    indices_are_sorted: bool = False,
    deterministic: bool = False,
) -> jax.Array:
    """The maximum of each segment's rows. Arguments are `segment_sum`'s, but data is real.

    An empty segment is `-inf`, or the least integer. Tied values share the gradient equally.

    >>> jk.segment_max(jnp.array([-1.0, 2.0, -4.0]), jnp.array([2, 0, 2]), 3).tolist()
    [2.0, -inf, -1.0]
    """
    return _checked("max", data, segment_ids, num_segments, indices_are_sorted, deterministic)


def segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    indices_are_sorted: bool = False,
    deterministic: bool = False,
) -> jax.Array:
    """The minimum of each segment's rows. Arguments are `segment_sum`'s, but data is real.

    An empty segment is `inf`, or the largest integer. Tied values share the gradient equally.

    >>> jk.segment_min(jnp.array([-1.0, 2.0, -4.0]), jnp.array([2, 0, 2]), 3).tolist()
    [2.0, inf, -4.0]
    """
    return _checked("min", data, segment_ids, num_segments, indices_are_sorted, deterministic)


def _checked(
    reduction: str, data: Any, ids: Any, segments: Any, is_sorted: Any, deterministic: Any
) -> jax.Array:
    op = f"segment_{reduction}"
    others = {"sum": ["complex"], "mean": ["complex", "bools"]}.get(reduction, ["bools"])
    data = arguments.floats(op, "data", data, min_rank=1, also=["integers", *others])
    ids = arguments.indices(op, "segment_ids", ids)
    arguments.with_shape(op, "segment_ids", ids, data.shape[:1])
    segments = arguments.count(op, "num_segments", segments, most=2**30)
    is_sorted = arguments.flag(op, "indices_are_sorted", is_sorted)
    deterministic = arguments.flag(op, "deterministic", deterministic)
    return _reduce(data, ids, reduction, segments, is_sorted, deterministic)


def means_and_counts(data: jax.Array, ids: jax.Array, segments: int) -> list[jax.Array]:
    """For k-means: means that repeat and are not rounded. They have no derivatives."""
    op = _op("mean", segments, 1, gives_counts=True)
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
    """Brings every dtype to one that has a kernel."""

    def reduce(data: jax.Array) -> jax.Array:
        op = _op(reduction, max(segments, 1), data.ndim - 1)
        options = {"is_sorted": is_sorted, "deterministic": deterministic}
        return apply(op, {"data": data, "ids": ids}, **options)[0][:segments]

    dtype = data.dtype
    if dtype.kind == "c":
        return lax.complex(reduce(data.real), reduce(data.imag))
    if dtype.kind not in "iub":
        return reduce(data)
    if reduction == "mean":
        return reduce(data.astype(jnp.float64 if dtype.itemsize > 4 else jnp.float32))
    if dtype == np.uint32:
        sign = np.uint32(0 if reduction == "sum" else 2**31)
        return reduce((data ^ sign).view(jnp.int32)).view(dtype) ^ sign
    if dtype.itemsize >= 4:
        return reduce(data)
    totals = reduce(data.astype(jnp.int32))
    if reduction != "sum":
        limits = (0, 1) if dtype.kind == "b" else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        totals = jnp.clip(totals, *limits)
    return totals.astype(dtype)


def _definition(
    reduction: str, segments: int, gives_counts: bool, data: jax.Array, ids: jax.Array, **_: bool
) -> Any:
    def of(reduce: Any, data: jax.Array) -> jax.Array:
        spec = (None, *jax.typeof(data).sharding.spec[1:])
        return inferring(functools.partial(reduce, num_segments=segments), spec)(data, ids)

    extremes = {"max": jax.ops.segment_max, "min": jax.ops.segment_min}
    totals = of(extremes.get(reduction, jax.ops.segment_sum), data.astype(wide(data.dtype)))
    if reduction == "mean":
        counts = of(jax.ops.segment_sum, jnp.ones_like(ids))
        totals = shared_among(totals, lax.expand_dims(counts, range(1, totals.ndim)))
    return (totals, counts) if gives_counts else totals.astype(data.dtype)


# XLA's scatter of so few ends before our launches do, unless most go to one segment.
_FEW_ROWS, _FEW_ELEMENTS = 2**16, 2**23
# A CPU's threads cannot share narrow rows with so many totals, and ours take twice the cache.
_NARROW_ROW, _MANY_TOTALS, _ROWS_FOR_A_TABLE = 16, 2**15, 64


class _Segments(Handlers):
    def __init__(self, reduction: str) -> None:
        super().__init__()
        self._reduction = reduction

    def obstacle(self, call: Call, platform: str, avals: Sequence[Any]) -> str | None:
        may_vary = not (call.needs_kernel or any(value for _, value in call.options))
        sizes = call.sizes(avals)
        shape = call.inputs[0].core_shape(sizes)
        is_small = (
            shape[0] < _FEW_ROWS and math.prod(call.batch_shape(avals) + shape) < _FEW_ELEMENTS
        )
        if platform == "cuda" and may_vary and is_small:
            return f"XLA is faster under {_FEW_ROWS} rows"
        width, k = math.prod(shape[1:]), sizes["k"]
        is_sparse = k * width >= _MANY_TOTALS and shape[0] < _ROWS_FOR_A_TABLE * k
        if platform == "cpu" and may_vary and is_sparse and width < _NARROW_ROW:
            return "XLA is faster on a CPU for narrow rows and so many segments"
        return super().obstacle(call, platform, avals)

    def invoke(
        self,
        call: Call,
        platform: str,
        split: Split,
        arrays: Named,
        types: Mapping[str, jax.ShapeDtypeStruct],
        sizes: Mapping[str, int],
    ) -> Named:
        options, result = dict(call.options), call.results[0]
        axes, ids = split["n"], arrays["ids"]
        rows = {name: x.reshape(*x.shape[:3], -1) for name, x in arrays.items()}
        entries = Entries(
            *(call.target, platform, sizes["k"], ids, None),
            *(options["is_sorted"], options["deterministic"]),
        )
        dtype = wide(result.dtype) if axes else result.dtype
        found, divisors = {}, {}
        if self._reduction == "mean":
            found["counts"] = entries.counts()
            divisors["divisors"] = lax.psum(found["counts"], axes)
        if self._reduction in ("sum", "mean"):
            found[result.slot.name] = self._linear(call.kind, entries, divisors, dtype, rows)
        else:
            found[result.slot.name] = self._extreme(call.kind, entries, axes, dtype, rows)
        return {
            name: jnp.broadcast_to(found[name], (t.shape[0], *found[name].shape[1:]))
            for name, t in types.items()
        }

    def _linear(
        self, kind: str, entries: Entries, divisors: Named, dtype: Any, rows: Named
    ) -> jax.Array:
        if kind != "vjp":
            return entries.reduce(dtype, {"values": rows.get("d_data", rows["data"]), **divisors})
        cotangents = rows["d_out"]
        if divisors:
            cotangents = shared_among(cotangents, divisors["divisors"][..., None])
        return entries.transposed({"cotangents": cotangents})

    def _extreme(
        self, kind: str, entries: Entries, axes: tuple[str, ...], dtype: Any, rows: Named
    ) -> jax.Array:
        if kind == "fwd":
            own = entries.reduce(dtype, {"values": rows["data"]}, self._reduction)
            if not axes:
                return own
            # The factory sums over devices, which also carries a NaN that pmax may lose.
            peaks = (lax.pmax if self._reduction == "max" else lax.pmin)(own, axes)
            return jnp.where(own != own, own, jnp.where(lax.axis_index(axes) == 0, peaks, 0))
        contest = {"entrants": rows["data"], "peaks": rows["out"]}
        ties = lax.psum(entries.reduce(wide(dtype), contest), axes)
        if kind == "jvp":
            return shared_among(
                entries.reduce(wide(dtype), {"values": rows["d_data"], **contest}), ties
            )
        return entries.transposed({"cotangents": shared_among(rows["d_out"], ties), **contest})


def _unsupported(dtype: np.dtype, sizes: Sizes) -> str | None:
    if dtype.kind in "iu" and dtype.itemsize > 4:
        return f"there is no kernel for {dtype}"
    width = math.prod(size for name, size in sizes.items() if name.startswith("f"))
    return f"a row has over {2**30} elements" if width > 2**30 else None


@functools.lru_cache(maxsize=1024)
def _op(reduction: str, segments: int, column_axes: int, gives_counts: bool = False) -> Op:
    f = " ".join(f"f{i}" for i in range(column_axes))
    out = f"out(k {f}){':wide, counts(k):int32' * gives_counts}"
    return Op(
        f"segment_{reduction}",
        Signature(
            f"data(n {f}), ids(n):int32 -> {out}",
            saved=out if reduction in ("max", "min") else "",
            splittable=f"n {f}",
        ),
        functools.partial(_definition, reduction, segments, gives_counts),
        _Segments(reduction),
        derived_sizes=lambda _: {"k": segments},
        unsupported=_unsupported,
        source_digest=str(segments),
    )
