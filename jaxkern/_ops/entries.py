"""Calls the handler of ffi/segments/, which the segment ops, `aggregate` and centroids share.

Arrays are `[groups or 1, items, ...]`, and have the names that problem.h gives them.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern import _native
from jaxkern._primitive import wide
from jaxkern._primitive.handlers import call_target
from jaxkern._primitive.op import Named

_REDUCTIONS = ("sum", "max", "min")
_TABLE_BYTES = 512  # Of totals, that a thread can have for itself.
_WIDE_ROW = 32
_WORTH_SORTING = 2**26  # Elements of wide rows, whose atomics would take longer than the sort.


@dataclasses.dataclass(frozen=True)
class Entries:
    """Pairs of a segment and a row."""

    target: str
    platform: str
    segments: int
    ids: jax.Array
    rows: jax.Array | None = None
    is_sorted: bool = False
    is_repeatable: bool = False

    def counts(self) -> jax.Array:
        return self.reduce(jnp.int32, {})[..., 0]

    def reduce(
        self, dtype: Any, operands: Named, reduction: str = "sum", **flags: bool
    ) -> jax.Array:
        """The totals `[groups, items, segments, width]`, in the values' dtype or a wide one."""
        typed = operands.get("values", operands.get("entrants"))
        width, dtype = 1 if typed is None else typed.shape[-1], np.dtype(dtype)
        is_exact = typed is None or reduction != "sum" or dtype.kind == "i"
        is_repeatable = self.is_repeatable and not is_exact and "values" in operands
        entries = dataclasses.replace(self, is_repeatable=is_repeatable)
        if self.platform == "cuda":
            if dtype.kind == "i" and self.rows is None:  # They have no NaN for a broken promise.
                entries = dataclasses.replace(entries, is_sorted=False)
            if not entries.is_sorted and entries._needs_sort(dtype, width, reduction, operands):
                entries = entries._sorted()

        operands = entries._beside(operands)
        batch = self._batch(operands)
        options = {"is_sorted": entries.is_sorted, "is_repeatable": is_repeatable}
        types = {"totals": jax.ShapeDtypeStruct((*batch, self.segments, width), dtype)}
        facts = options | {"items": math.prod(batch), "n": self.ids.shape[-1], "k": self.segments}
        facts |= {"f": width, "wide_bytes": wide(dtype).itemsize, "is_wide": dtype == wide(dtype)}
        if scratch := _native.TARGETS[self.platform, self.target](
            {name: int(fact) for name, fact in facts.items()}
        ):
            types["workspace"] = jax.ShapeDtypeStruct((scratch,), wide(dtype))
        options |= {"empty_is_zero": False, "is_reversed": False} | flags
        return call_target(
            self.target, operands, types, {"reduction": _REDUCTIONS.index(reduction), **options}
        )["totals"]

    def transposed(self, operands: Named) -> jax.Array:
        """Each entry's row of the cotangents or, given values, its product with the entry's."""
        cotangents, operands = operands["cotangents"], self._beside(operands)
        shape = *self._batch(operands), self.ids.shape[-1]
        if "values" in operands:
            out = jax.ShapeDtypeStruct(shape, wide(cotangents.dtype))
        else:
            out = jax.ShapeDtypeStruct((*shape, cotangents.shape[-1]), cotangents.dtype)
        return call_target(self.target, operands, {"out": out}, {"is_reversed": False})["out"]

    def _beside(self, operands: Named) -> Named:
        return {**operands, "ids": self.ids} | ({} if self.rows is None else {"rows": self.rows})

    def _batch(self, operands: Named) -> tuple[int, int]:
        return max(map(len, [self.ids, *operands.values()])), self.ids.shape[1]

    def _needs_sort(self, dtype: np.dtype, width: int, reduction: str, operands: Named) -> bool:
        elements = math.prod(self._batch(operands)) * self.ids.shape[-1] * width
        if width >= _WIDE_ROW and elements >= _WORTH_SORTING:
            return True
        if self.segments * wide(dtype).itemsize <= _TABLE_BYTES:
            return False
        if dtype == np.float64:
            return self.is_repeatable or reduction != "sum"
        return self.is_repeatable and (width >= _WIDE_ROW or "peaks" in operands)

    def _sorted(self) -> "Entries":
        """A dropped entry joins a segment without a row, so that keys need no more bits."""
        ids, k, shape = self.ids, self.segments, self.ids.shape
        is_kept = (ids >= 0) & (ids < k)
        rows = jnp.where(is_kept, lax.broadcasted_iota(jnp.int32, shape, 2), -1)
        keys, items = jnp.where(is_kept, ids, k - 1), math.prod(shape[:2])
        if max(items * k, ids.size) >= 2**31:
            ids, rows = lax.sort((keys, rows), num_keys=1)
        else:  # XLA sorts one long array far faster than a few.
            offsets = k * jnp.arange(items, dtype=jnp.int32).reshape(*shape[:2], 1)
            keys = (keys + offsets).astype(np.min_scalar_type(items * k - 1))
            keys, rows = lax.sort((keys.ravel(), rows.ravel()), num_keys=1)
            ids, rows = keys.astype(jnp.int32).reshape(shape) - offsets, rows.reshape(shape)
        return dataclasses.replace(self, ids=ids, rows=rows, is_sorted=True)


def shared_among(x: jax.Array, counts: jax.Array) -> jax.Array:
    return (x.astype(wide(x.dtype)) / jnp.maximum(counts, 1).astype(wide(x.dtype))).astype(x.dtype)
