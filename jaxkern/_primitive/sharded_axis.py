"""Collectives over one of an op's sizes. Ops name sizes, and never mesh axes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

Reduction = Literal["sum", "max", "min"]


@dataclasses.dataclass(frozen=True)
class ShardedAxis:
    """A size as one device sees it. With no mesh axes, the device has all of it."""

    mesh_axes: tuple[str, ...] = ()

    @property
    def is_split(self) -> bool:
        return bool(self.mesh_axes)

    @property
    def num_shards(self) -> int:
        return lax.axis_size(self.mesh_axes)

    @property
    def index(self) -> jax.Array:
        """Which shard this device has."""
        return lax.axis_index(self.mesh_axes)

    def permute(self, x: jax.Array, pairs: Sequence[tuple[int, int]]) -> jax.Array:
        """Sends `x` from the first shard of each pair to the second. Other shards get zeros."""
        return lax.ppermute(x, self.mesh_axes, pairs)

    def sum_and_scatter(self, x: jax.Array, axis: int) -> jax.Array:
        """This shard's part, along `axis`, of the sum of every shard's `x`."""
        return lax.psum_scatter(x, self.mesh_axes, scatter_dimension=axis, tiled=True)

    def all_reduce(self, x: jax.Array, reduction: Reduction = "sum") -> jax.Array:
        """Combines every shard's `x`. A NaN on any shard reaches the result."""
        if not self.is_split:
            return x
        if reduction == "sum":
            return lax.psum(x, self.mesh_axes)
        extreme = (lax.pmax if reduction == "max" else lax.pmin)(x, self.mesh_axes)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return extreme
        # pmax and pmin may drop a NaN, but a sum keeps it.
        return extreme + lax.psum(jnp.where(jnp.isnan(x), x, -0.0), self.mesh_axes)


Split = Mapping[str, ShardedAxis]  # For each of a signature's splittable sizes.
