"""A directed graph, laid out for `aggregate` and its gradient."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern import _native
from jaxkern._primitive import (
    arguments,
    sharding,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Graph:
    """A pytree that holds a graph's edges in the two orders that `aggregate` needs.

    Build it once with `from_edges`, and pass it to jitted functions as an argument.

    >>> jk.Graph.from_edges(jnp.array([0, 1]), jnp.array([2, 2]), 3)
    Graph(num_nodes=3, num_edges=2)
    """

    num_nodes: int = dataclasses.field(metadata={"static": True})
    # Pickles store these fields by name.
    # Sorted by receiver. An edge that was dropped has `num_nodes` at both ends.
    _senders: jax.Array
    _receivers: jax.Array
    _given_order: jax.Array
    _degrees: jax.Array
    # Sorted by sender, with each edge's position in the order above.
    _back_senders: jax.Array
    _back_receivers: jax.Array
    _back_order: jax.Array

    @classmethod
    def from_edges(cls, senders: ArrayLike, receivers: ArrayLike, num_nodes: int) -> Self:
        """The graph in which `senders[e]` sends to `receivers[e]`. It works under `jit`.

        Edges may repeat, and be in any order. One with an end that is negative or too large is
        dropped, so such edges can pad a graph to a fixed size.
        """
        op = "Graph.from_edges"
        senders = arguments.indices(op, "senders", senders)
        if senders.ndim != 1:
            raise ValueError(f"{op}: senders must have 1 axis, got shape {senders.shape}")
        receivers = arguments.indices(op, "receivers", receivers)
        arguments.with_shape(op, "receivers", receivers, senders.shape)
        max_nodes = _native.CONSTANTS["max_axis_length"]
        num_nodes = arguments.count(op, "num_nodes", num_nodes, maximum=max_nodes)
        return cls(num_nodes, *_sort_edges(senders, receivers, num_nodes))

    @property
    def num_edges(self) -> int:
        """The number of edges that were given, dropped ones included."""
        return self._senders.shape[-1]

    def __repr__(self) -> str:
        edges = getattr(self._senders, "shape", ["?"])[-1]  # JAX also prints trees of non-arrays.
        return f"Graph(num_nodes={self.num_nodes}, num_edges={edges})"


@functools.partial(jax.jit, static_argnums=2)
def _sort_edges(senders: jax.Array, receivers: jax.Array, nodes: int) -> tuple[jax.Array, ...]:
    """The arrays of a `Graph`, in the order of its fields."""
    ends = sharding.gather_along(senders, 0), sharding.gather_along(receivers, 0)
    is_kept = (jnp.minimum(*ends) >= 0) & (jnp.maximum(*ends) < nodes)
    senders, receivers = (jnp.where(is_kept, x, nodes) for x in ends)

    def sort_with_order(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        positions = lax.iota(jnp.int32, len(keys))
        keys, order = lax.sort((keys.astype(jnp.uint32), positions), num_keys=1)
        return keys.astype(jnp.int32), order

    receivers, given_order = sort_with_order(receivers)
    senders = senders[given_order]
    back_senders, back_order = sort_with_order(senders)
    degrees = jnp.diff(jnp.searchsorted(receivers, lax.iota(jnp.int32, nodes + 1)))
    return senders, receivers, given_order, degrees, back_senders, receivers[back_order], back_order
