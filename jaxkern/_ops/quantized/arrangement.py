"""How the axes of a weight, such as an einsum's, make up matrices."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """Which of a weight's last axes make up a matrix's inputs. The others make up its outputs.

    Attributes:
      sizes: those of these axes. The first of each kind is -1, since the stored arrays decide it,
        so that a shard of a weight is a weight too.
    """

    is_input: tuple[bool, ...] = (True, False)
    sizes: tuple[int, ...] = (-1, -1)

    @classmethod
    def of(cls, is_input: Sequence[bool], shape: Sequence[int]) -> Self:
        firsts = is_input.index(True), is_input.index(False)
        sizes = shape[len(shape) - len(is_input) :]
        return cls(tuple(is_input), tuple(-1 if i in firsts else n for i, n in enumerate(sizes)))

    def core_shape(self, inputs: int, outputs: int) -> tuple[int, ...]:
        def first(kind: bool) -> int:
            own = (n for n, x in zip(self.sizes, self.is_input, strict=True) if x == kind)
            return (inputs if kind else outputs) // -math.prod(own)

        return tuple(
            first(x) if n < 0 else n for n, x in zip(self.sizes, self.is_input, strict=True)
        )

    def _order(self, rank: int) -> list[int]:
        leading = rank - len(self.is_input)
        return [
            *range(leading),
            *(leading + np.argsort(np.logical_not(self.is_input), stable=True)).tolist(),
        ]

    def to_matrices(self, weight: jax.Array) -> jax.Array:
        leading = weight.ndim - len(self.is_input)
        x = lax.collapse(weight.transpose(self._order(weight.ndim)), leading + sum(self.is_input))
        return lax.collapse(x, leading, x.ndim - 1)

    def from_matrices(self, x: jax.Array) -> jax.Array:
        shape = x.shape[:-2] + self.core_shape(*x.shape[-2:])
        order = self._order(len(shape))
        return x.reshape([shape[i] for i in order]).transpose(np.argsort(order).tolist())
