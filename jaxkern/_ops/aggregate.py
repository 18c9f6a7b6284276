"""Gathers each node's neighbours and reduces them."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._ops.entries import Entries, shared_among
from jaxkern._ops.graph import Graph
from jaxkern._primitive import Handlers, Op, Signature, apply, arguments, wide
from jaxkern._primitive.op import Call, Named, Split
from jaxkern._primitive.sharding import inferring, unsharded_along


def aggregate(
    graph: Graph, features: ArrayLike, *, reduce: str = "sum", edge_weights: ArrayLike | None = None
) -> jax.Array:
    """Reduces the messages `edge_weights[e] * features[senders[e]]` at each edge's receiver.

    No pass holds an array of edges by features. Sums are float32 or wider, and repeat bit for bit.

    Args:
      graph: from `Graph.from_edges`.
      features: `[..., nodes, width]` or `[nodes]` floats.
      reduce: `"sum"`, `"mean"` over the edges that a node receives, or `"max"`. A node that
        receives none gets 0. Messages that tie, in the features' dtype, share the gradient equally.
      edge_weights: `[..., edges]` floats, in the order that `from_edges` was given.

    Returns:
      An array with the shape and dtype of `features`.

    >>> graph = jk.Graph.from_edges(jnp.array([0, 1, 2]), jnp.array([2, 2, 0]), 3)
    >>> jk.aggregate(graph, jnp.array([[1.0], [2.0], [4.0]]), reduce="mean").tolist()
    [[4.0], [0.0], [1.5]]
    """
    op = "aggregate"
    if not isinstance(graph, Graph):
        raise TypeError(f"{op}: graph must come from Graph.from_edges, got {type(graph).__name__}")
    features = arguments.floats(op, "features", features, min_rank=1)
    if features.shape[-2:][0] != graph.num_nodes:
        raise ValueError(
            f"{op}: features must have shape (..., {graph.num_nodes}, width), got {features.shape}"
        )
    arguments.one_of(op, "reduce", reduce, "sum", "mean", "max")
    if edge_weights is not None:
        edge_weights = arguments.floats(
            op, "edge_weights", edge_weights, also=["integers", "bools"]
        )
        if edge_weights.shape[-1:] != (graph.num_edges,):
            raise ValueError(
                f"{op}: edge_weights must have shape (..., {graph.num_edges}), "
                f"got {edge_weights.shape}"
            )
        shape = *features.shape[:-2], graph.num_edges
        arguments.broadcastable(op, "edge_weights", edge_weights, shape)
    return _aggregate(graph, features, edge_weights, reduce)


@functools.partial(jax.jit, static_argnums=3, inline=True)
def _aggregate(graph: Graph, features: jax.Array, weights: Any, reduce: str) -> jax.Array:
    if features.ndim == 1:
        return _aggregate(graph, features[:, None], weights, reduce)[:, 0]
    if weights is not None:
        if whole := unsharded_along(weights, -1):
            weights = jax.sharding.reshard(weights, whole)
        placed = jax.typeof(weights).sharding
        weights = (
            weights.astype(wide(features.dtype))
            .at[..., graph._given_order]
            .get(
                mode="promise_in_bounds",
                unique_indices=True,
                out_sharding=placed if placed.mesh.explicit_axes else None,
            )
        )
    op = _MAX if reduce == "max" else _LINEAR
    edges = {slot.name: getattr(graph, f"_{slot.name}") for slot in op.signature.inputs[2:]}
    return apply(op, {"features": features, "weights": weights, **edges}, reduce=reduce)[0]


def _definition(
    features: jax.Array,
    senders: jax.Array,
    receivers: jax.Array,
    degrees: jax.Array,
    weights: jax.Array | None = None,
    *,
    reduce: str,
    **_: jax.Array,
) -> jax.Array:
    def of(x: jax.Array, weights: Any, senders: Any, receivers: Any, degrees: Any) -> jax.Array:
        messages = x.at[senders].get(mode="fill", fill_value=0) if len(x) else x
        if weights is not None and len(x):
            messages *= weights[:, None]
        receivers = receivers[: len(messages)]
        if reduce == "max":
            messages = messages.astype(features.dtype).astype(x.dtype)
            peaks = jax.ops.segment_max(messages, receivers, len(x))
            return jnp.where(degrees[:, None] > 0, peaks, 0)
        sums = jax.ops.segment_sum(messages, receivers, len(x))
        return shared_among(sums, degrees[:, None]) if reduce == "mean" else sums

    x = features.astype(wide(features.dtype))
    found = inferring(of, jax.typeof(x).sharding.spec)(x, weights, senders, receivers, degrees)
    return found.astype(features.dtype)


class _Edges(Handlers):
    def invoke(
        self,
        call: Call,
        platform: str,
        split: Split,
        arrays: Named,
        types: Mapping[str, jax.ShapeDtypeStruct],
        sizes: Mapping[str, int],
    ) -> Named:
        reduce, x = dict(call.options)["reduce"], arrays["features"]
        sorted_by = functools.partial(Entries, call.target, platform, sizes["v"], is_sorted=True)
        edges = sorted_by(arrays["receivers"], arrays["senders"])
        weights = {"weights": arrays["weights"]} if "weights" in arrays else {}
        extra = {"divisors": arrays["degrees"]} if reduce == "mean" else {}
        if call.kind == "fwd":
            operands, is_max = {"values": x, **weights, **extra}, reduce == "max"
            return {
                "out": edges.reduce(
                    x.dtype, operands, "max" if is_max else "sum", empty_is_zero=True
                )
            }

        counts = arrays["degrees"][..., None] if reduce == "mean" else None
        contest = {}
        if reduce == "max":
            contest = {"entrants": x, "peaks": arrays["out"]}
            contest |= {f"entrant_{name}": w for name, w in weights.items()}
            counts = edges.reduce(wide(x.dtype), contest)

        if call.kind == "jvp":
            terms = [{"values": arrays["d_features"], **weights}] if "d_features" in arrays else []
            terms += (
                [{"values": x, "weights": arrays["d_weights"]}] if "d_weights" in arrays else []
            )
            dtype = wide(x.dtype) if contest or len(terms) > 1 else x.dtype
            d_out = functools.reduce(
                jnp.add, (edges.reduce(dtype, t | extra | contest) for t in terms)
            )
            found = {
                "d_out": shared_among(d_out, counts) if contest and counts is not None else d_out
            }
        else:
            d_out = arrays["d_out"] if counts is None else shared_among(arrays["d_out"], counts)
            found = {}
            if "d_weights" in types:
                found["d_weights"] = edges.transposed({"cotangents": d_out, "values": x, **contest})
            if "d_features" in types:
                back = sorted_by(arrays["back_senders"], arrays["back_receivers"])
                operands = {"values": d_out, **weights, **contest}
                for name in [name for name in operands if name.endswith("weights")]:
                    operands[name] = jnp.take_along_axis(
                        operands[name], arrays["back_order"], -1, mode="promise_in_bounds"
                    )
                found["d_features"] = back.reduce(x.dtype, operands, is_reversed=True)
        return {name: jnp.broadcast_to(found[name], t.shape) for name, t in types.items()}


_SIGNATURE = (
    "features(v, f), weights(e):wide, senders(e):int32, receivers(e):int32, degrees(v):int32,"
    " back_senders(e):int32, back_receivers(e):int32, back_order(e):int32 -> out(v, f)"
)
_LINEAR, _MAX = (
    Op("aggregate", Signature(_SIGNATURE, saved=saved, splittable="f"), _definition, _Edges())
    for saved in ("", "out(v, f)")
)
