"""Scatter-reduce and its transposes: the handler behind segments, `aggregate` and centroids.

Arrays are `[groups or 1, items, ...]`, with the names that ffi/ops/sparse/scatter/problem.h gives.
"""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxkern import _native
from jaxkern._primitive import Arrays, accum_dtype, call_target, with_workspace
from jaxkern._primitive.sharded_axis import Reduction

# Bound now, as users may replace them in `jax.ops` with jaxkern's.
XLA_SEGMENT_OPS = {
    "sum": jax.ops.segment_sum,
    "max": jax.ops.segment_max,
    "min": jax.ops.segment_min,
}

_TABLE_BYTES = _native.CONSTANTS["scatter_table_bytes"]
_WIDE_ROW = 32  # A warp's width.
_MIN_SORTED_ELEMENTS = 2**26  # From here on, wide rows' atomics take longer than a sort.


@dataclasses.dataclass(frozen=True)
class Scatter:
    """Entry j sends the row `rows[j]`, or else row j, to the segment `ids[j]`."""

    target: str
    platform: str
    segments: int
    ids: jax.Array
    rows: jax.Array | None = None
    is_sorted: bool = False
    is_deterministic: bool = False

    def counts(self) -> jax.Array:
        """The number of entries in each segment."""
        return self.reduce(jnp.int32, {})[..., 0]

    def reduce(
        self,
        dtype: DTypeLike,
        operands: Arrays,
        reduction: Reduction = "sum",
        *,
        empty_is_zero: bool = False,
        is_reversed: bool = False,
    ) -> jax.Array:
        """The results `[groups, items, segments, width]`, in the values' dtype or a wider one."""
        dtype = np.dtype(dtype)
        rows = operands.get("values", operands.get("mask_inputs"))
        width = 1 if rows is None else rows.shape[-1]
        # Only a sum of floats depends on the order of its terms.
        is_float_sum = "values" in operands and reduction == "sum" and dtype.kind != "i"
        scatter = dataclasses.replace(self, is_deterministic=self.is_deterministic and is_float_sum)
        if self.has_cuda_kernels:
            # Integers cannot flag unsorted ids with NaN, so they take the unsorted path.
            if dtype.kind == "i" and self.rows is None:
                scatter = dataclasses.replace(scatter, is_sorted=False)
            if not scatter.is_sorted and scatter._needs_sort(dtype, width, reduction, operands):
                scatter = scatter._sorted()

        operands = scatter._with_indices(operands)
        batch = self._batch_shape(operands)
        flags = {"is_sorted": scatter.is_sorted, "is_deterministic": scatter.is_deterministic}
        sizes = {
            "items": math.prod(batch),
            "n": self.ids.shape[-1],
            "k": self.segments,
            "f": width,
            "is_accum_type": int(dtype == accum_dtype(dtype)),
            **{name: int(flag) for name, flag in flags.items()},
        }
        totals = {"totals": jax.ShapeDtypeStruct((*batch, self.segments, width), dtype)}
        results = with_workspace(totals, self.target, self.platform, sizes, accum_dtype(dtype))
        flags |= {"empty_is_zero": empty_is_zero, "is_reversed": is_reversed}
        options: dict[str, bool | str] = {"reduction": reduction, **flags}
        return call_target(self.target, operands, results, options)["totals"]

    def transpose(self, operands: Arrays) -> jax.Array:
        """Each entry's row of the cotangents or, given values, its dot product with their row."""
        cotangents = operands["cotangents"]
        operands = self._with_indices(operands)
        shape = *self._batch_shape(operands), self.ids.shape[-1]
        if "values" in operands:
            out = jax.ShapeDtypeStruct(shape, accum_dtype(cotangents.dtype))
        else:
            out = jax.ShapeDtypeStruct((*shape, cotangents.shape[-1]), cotangents.dtype)
        return call_target(self.target, operands, {"out": out}, {"is_reversed": False})["out"]

    def _with_indices(self, operands: Arrays) -> Arrays:
        rows = {} if self.rows is None else {"rows": self.rows}
        return {**operands, "ids": self.ids, **rows}

    def _batch_shape(self, operands: Arrays) -> tuple[int, int]:
        return max(map(len, [self.ids, *operands.values()])), self.ids.shape[1]

    @property
    def has_cuda_kernels(self) -> bool:
        return self.platform == "cuda"

    def _needs_sort(self, dtype: np.dtype, width: int, reduction: str, operands: Arrays) -> bool:
        elements = math.prod(self._batch_shape(operands)) * self.ids.shape[-1] * width
        if width >= _WIDE_ROW and elements >= _MIN_SORTED_ELEMENTS:
            return True
        if self.segments * accum_dtype(dtype).itemsize <= _TABLE_BYTES:
            return False
        if dtype == np.float64:  # The atomic kernels do only unordered sums of it.
            return self.is_deterministic or reduction != "sum"
        return self.is_deterministic and (width >= _WIDE_ROW or "mask_extrema" in operands)

    def _sorted(self) -> Self:
        """A dropped entry joins the last segment with no row, so the keys need no extra bit."""
        shape = self.ids.shape
        items = math.prod(shape[:2])
        is_kept = (self.ids >= 0) & (self.ids < self.segments)
        rows = jnp.where(is_kept, lax.broadcasted_iota(jnp.int32, shape, 2), -1)
        keys = jnp.where(is_kept, self.ids, self.segments - 1)
        if max(items * self.segments, self.ids.size) >= 2**31:
            ids, rows = lax.sort((keys, rows), num_keys=1)
        else:  # XLA sorts one long array far faster than several.
            offsets = self.segments * jnp.arange(items, dtype=jnp.int32).reshape(*shape[:2], 1)
            keys = (keys + offsets).astype(np.min_scalar_type(items * self.segments - 1))
            keys, rows = lax.sort((keys.ravel(), rows.ravel()), num_keys=1)
            ids = keys.astype(jnp.int32).reshape(shape) - offsets
            rows = rows.reshape(shape)
        return dataclasses.replace(self, ids=ids, rows=rows, is_sorted=True)


def divide_by_counts(x: jax.Array, counts: jax.Array) -> jax.Array:
    """`x / counts`, rounded once. A count of 0 divides by 1."""
    dtype = accum_dtype(x.dtype)
    return (x.astype(dtype) / jnp.maximum(counts, 1).astype(dtype)).astype(x.dtype)
