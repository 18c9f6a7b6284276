"""Brings any batch axes to the handlers' groups and items, with no copy of the weights."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Batching:
    """The axes along which any weights vary are the groups, and all others are the items."""

    shape: tuple[int, ...]
    group_axes: list[int]
    item_axes: list[int]

    @classmethod
    def of(cls, shape: tuple[int, ...], weights: Iterable[Sequence[int]]) -> Self:
        """`weights` are the shapes of the arrays of weights, results included."""
        varies = {i for sizes in weights for i in range(len(shape)) if sizes[i] != 1}
        return cls(shape, sorted(varies), [i for i in range(len(shape)) if i not in varies])

    @property
    def groups(self) -> int:
        return math.prod(self.shape[i] for i in self.group_axes)

    def flatten_rows(self, x: jax.Array, may_broadcast: bool = False) -> jax.Array:
        """To `[groups, items, ...]`. With `may_broadcast`, an `x` that all groups share has one."""
        rank = len(self.shape)
        is_shared = may_broadcast and all(x.shape[i] == 1 for i in self.group_axes)
        leading = [1 if is_shared and i in self.group_axes else self.shape[i] for i in range(rank)]
        x = jnp.broadcast_to(x, (*leading, *x.shape[rank:]))
        x = x.transpose(*self.group_axes, *self.item_axes, *range(rank, x.ndim))
        return x.reshape(1 if is_shared else self.groups, -1, *x.shape[rank:])

    def flatten_weights(self, x: jax.Array) -> jax.Array:
        """To `[groups or 1, ...]`."""
        core = x.shape[len(self.shape) :]
        if x.size != math.prod(core):
            x = jnp.broadcast_to(x, self._weights_shape + core)
        return x.reshape(-1, *core)

    def restore_rows(self, x: jax.Array, core: Sequence[int]) -> jax.Array:
        order = self.group_axes + self.item_axes
        x = x.reshape(*(self.shape[i] for i in order), *core)
        return x.transpose(*np.argsort(order).tolist(), *range(len(order), x.ndim))

    def restore_weights(self, x: jax.Array, core: Sequence[int]) -> jax.Array:
        return x.reshape(*self._weights_shape, *core)

    @property
    def _weights_shape(self) -> tuple[int, ...]:
        return tuple(size if i in self.group_axes else 1 for i, size in enumerate(self.shape))
