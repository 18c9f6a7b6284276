"""Sequence parallelism: time is split across devices, which exchange only their boundary states.

Each op declares a function that computes one shard with its own kernels, and JAX differentiates it.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._primitive import ShardedAxis, finite_if


@dataclasses.dataclass(frozen=True)
class TimeShards:
    """The shards of the time axis, in the order in which the op visits them."""

    axis: ShardedAxis
    reverse: bool = False

    @property
    def count(self) -> int:
        return self.axis.num_shards

    @property
    def index(self) -> jax.Array:
        """This device's position in that order."""
        return self.count - 1 - self.axis.index if self.reverse else self.axis.index

    def all_gather(self, x: jax.Array) -> jax.Array:
        """Every shard's `x`, stacked in that order."""
        is_local = lax.expand_dims(jnp.arange(self.count) == self.index, range(1, x.ndim + 1))
        return self.axis.all_reduce(jnp.where(is_local, x, 0))

    def incoming_state(
        self,
        initial: jax.Array | None,
        decay: jax.Array,
        increment: jax.Array,
        resets: jax.Array | None = None,
        multiply: Callable[[jax.Array, jax.Array], jax.Array] = jnp.multiply,
    ) -> jax.Array:
        """The state before this shard, given that each maps `h` to `decay * h + increment`.

        `resets` has flags for every shard: where its decay is 0 by design and not by underflow.
        `multiply` is a matmul if the decay is a matrix.
        """

        def step(
            h: jax.Array, shard: tuple[jax.Array, jax.Array, jax.Array | None]
        ) -> tuple[jax.Array, jax.Array]:
            decay, increment, resets = shard
            kept = h if resets is None else finite_if(resets, h)
            return multiply(decay, kept) + increment, h

        first = jnp.zeros_like(increment) if initial is None else initial
        shards = self.all_gather(decay), self.all_gather(increment), resets
        _, incoming = lax.scan(step, first, shards)
        return incoming[self.index]
