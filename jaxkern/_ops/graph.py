"""A directed graph, laid out for `aggregate` and its gradient."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._primitive import arguments
from jaxkern._primitive.sharding import unsharded_along


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Graph:
    """A pytree that holds a graph's edges in the two orders that `aggregate` needs.

    Build it once with `from_edges`, and pass it to jitted functions as an argument.

    >>> jk.Graph.from_edges(jnp.array([0, 1]), jnp.array([2, 2]), 3)
    Graph(num_nodes=3, num_edges=2)
    """

    num_nodes: int = dataclasses.field(metadata={"static": True})
    # Sorted by receiver. An edge that was dropped has `num_nodes` at both ends.
    _senders: jax.Array
    _receivers: jax.Array
    _given_order: jax.Array
    _degrees: jax.Array
    # Sorted by sender, with each edge's place in the first order.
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
        num_nodes = arguments.count(op, "num_nodes", num_nodes, most=2**30)
        return cls(num_nodes, *_lay_out(senders, receivers, num_nodes))

    @property
    def num_edges(self) -> int:
        """As many as were given."""
        return self._senders.shape[-1]

    def __repr__(self) -> str:
        edges = getattr(self._senders, "shape", ["?"])[-1]  # JAX prints trees of other leaves too.
        return f"Graph(num_nodes={self.num_nodes}, num_edges={edges})"


@functools.partial(jax.jit, static_argnums=2)
def _lay_out(senders: jax.Array, receivers: jax.Array, nodes: int) -> tuple[Any, ...]:
    ends = [
        jax.sharding.reshard(x, whole) if (whole := unsharded_along(x, 0)) else x
        for x in (senders, receivers)
    ]
    is_kept = (jnp.minimum(*ends) >= 0) & (jnp.maximum(*ends) < nodes)
    senders, receivers = (jnp.where(is_kept, x, nodes) for x in ends)

    def sort(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        places = lax.iota(jnp.int32, len(keys))
        keys, order = lax.sort((keys.astype(jnp.uint32), places), num_keys=1)
        return keys.astype(jnp.int32), order

    receivers, given_order = sort(receivers)
    senders = senders[given_order]
    back_senders, back_order = sort(senders)
    degrees = jnp.diff(jnp.searchsorted(receivers, lax.iota(jnp.int32, nodes + 1)))
    return senders, receivers, given_order, degrees, back_senders, receivers[back_order], back_order
