"""A part of a linear layer's logits, and what the losses need of it, by XLA's matmul.

ffi/ops/loss/logits/problem.h defines the statistics and the coefficients, and logit_gemm.py finds
the same results without storing the logits. Arrays are `[groups or 1, tokens, ...]`.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops.loss import common
from jaxkern._ops.matmul import wide_matmul
from jaxkern._primitive import Arrays, FlatCall, accum_dtype
from jaxkern._primitive.sharded_axis import Reduction

Reduce = Callable[[jax.Array, Reduction], jax.Array]
_SUMS = "target", "total"  # The statistics that need no shift.


def weighted(weight: jax.Array, x: jax.Array) -> jax.Array:
    """`weight * x`, except that a weight of 0 also removes an infinity."""
    return weight * jnp.where(weight == 0, 0, x)


def scaled(logits: jax.Array, softcap: float, inverse_temperature: jax.Array | None) -> jax.Array:
    """From logits to the softmax's input. A `softcap` of 0 is none."""
    z = common.capped(logits, softcap) if softcap else logits
    return z if inverse_temperature is None else z * inverse_temperature.astype(z.dtype)


@dataclasses.dataclass(frozen=True)
class Logits:
    """Some tokens' logits for some classes.

    Attributes:
      arrays: the op's operands for those. The weight may have zeros after the classes.
      first: the first class's number in the whole vocabulary.
    """

    flat: FlatCall
    arrays: Arrays
    first: jax.Array | int
    classes: int
    is_teacher: bool = False

    @property
    def softcap(self) -> float:
        return self.flat.problem.options["teacher_softcap" if self.is_teacher else "softcap"]

    @property
    def teacher(self) -> Self:
        own = {name: self.arrays[f"teacher_{name}"] for name in ("hidden", "weight")}
        shared = {name: x for name, x in self.arrays.items() if name == "inverse_temperature"}
        return dataclasses.replace(self, arrays=own | shared, is_teacher=True)

    @property
    def has_teacher(self) -> bool:
        return "teacher_hidden" in self.arrays

    @property
    def averages_over_teacher(self) -> bool:
        return self.has_teacher and not self.flat.problem.options["reverse"]

    @property
    def labels(self) -> jax.Array:
        """Counted from the first class."""
        return self.arrays["labels"] - self.first

    def product(self, hidden: str = "hidden", weight: str = "weight") -> jax.Array:
        options = self.flat.problem.options
        matrix = common.as_matrix(self.arrays[weight], options["transposed"])
        found = wide_matmul(self.arrays[hidden], matrix, options["precision"])
        return found.astype(accum_dtype(self.flat.problem.dtype))

    def _raw(self) -> jax.Array:
        logits = self.product()
        logits += self.arrays["bias"][:, None] if "bias" in self.arrays else 0
        return jnp.broadcast_to(logits, (self.flat.sizes["groups"], *logits.shape[1:]))

    def _scaled(self, logits: jax.Array) -> jax.Array:
        inverse = self.arrays.get("inverse_temperature")
        inverse = None if inverse is None else inverse[:, None, None]
        return scaled(logits, self.softcap, inverse)

    def _teacher(self) -> jax.Array:
        return self.teacher._scaled(self.teacher.product())

    def statistics(self, optional: Collection[str]) -> Arrays:
        """`optional` may name "moment" and "argmax". Each result is `[groups, tokens]`."""

        def shifted(z: jax.Array) -> tuple[jax.Array, jax.Array]:
            largest = z.max(-1, initial=jnp.finfo(z.dtype).min)
            return largest, z - largest[..., None]

        z, found = self._scaled(self._raw()), {}
        other: jax.Array | int = 0
        if self.has_teacher:
            z, other = jnp.broadcast_arrays(z, self._teacher())
            z, other = (other, z) if self.averages_over_teacher else (z, other)
            found["other_max"], other = shifted(other)
            found["other_sum"] = jnp.exp(other).sum(-1)
        else:
            columns = self.labels.clip(0, self.classes - 1)
            picked = jnp.take_along_axis(z, columns[..., None], -1)[..., 0]
            found["target"] = jnp.where(columns == self.labels, picked, 0)
        found["row_max"], own = shifted(z)
        found["row_sum"] = jnp.exp(own).sum(-1)
        if "moment" in optional:
            found["moment"] = weighted(jnp.exp(own), own - other).sum(-1)
        if "argmax" in optional:  # XLA's argmax is far slower on a CPU than its minimum.
            numbers = jnp.arange(self.classes, dtype=jnp.int32)
            found["argmax"] = jnp.where(own == 0, numbers, self.classes - 1).min(-1) + self.first
        return found

    def gradient(self, coefficients: Arrays) -> jax.Array:
        """A coefficient that is missing is 0."""
        c = {name: x[..., None] for name, x in coefficients.items()}
        raw = self._raw()
        own = self._scaled(raw) - c["shift"]
        other = self._teacher() - c["other_shift"] if self.has_teacher else jnp.zeros((), own.dtype)
        d_z = jnp.exp(own) * c["scale"]
        if "tilt" in c:
            d_z += weighted(jnp.exp(own), own - other) * c["tilt"]
        if "offset" in c:
            d_z += jnp.exp(other) * c["offset"]
        if "on_label" in c:
            is_label = jnp.arange(self.classes, dtype=jnp.int32) == self.labels[..., None]
            d_z += jnp.where(is_label, c["on_label"], 0)
        return d_z * common.cap_slope(raw, self.softcap) if self.softcap else d_z


def combine(parts: Arrays, reduce: Reduce) -> dict[str, jax.Array]:
    """The statistics of a row from those of its parts. `reduce` gives what broadcasts to those."""
    total = {name: reduce(parts[name], "sum") for name in _SUMS if name in parts}
    total["row_max"] = reduce(parts["row_max"], "max")
    fall = parts["row_max"] - total["row_max"]
    row_sum = parts["row_sum"] * jnp.exp(fall)
    total["row_sum"] = reduce(row_sum, "sum")
    other_fall: jax.Array | int = 0
    if "other_max" in parts:
        total["other_max"] = reduce(parts["other_max"], "max")
        other_fall = parts["other_max"] - total["other_max"]
        total["other_sum"] = reduce(parts["other_sum"] * jnp.exp(other_fall), "sum")
    if "moment" in parts:
        moment = weighted(jnp.exp(fall), parts["moment"]) + weighted(row_sum, fall - other_fall)
        total["moment"] = reduce(moment, "sum")
    if "argmax" in parts:
        argmax = jnp.where(fall < 0, np.iinfo(np.int32).max, parts["argmax"])
        total["argmax"] = reduce(argmax, "min")
    return total


def over_first_axis(x: jax.Array, reduction: Reduction) -> jax.Array:
    return getattr(jnp, reduction)(x, 0)
