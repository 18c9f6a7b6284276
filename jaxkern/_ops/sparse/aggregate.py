"""Gathers each node's neighbours and reduces them."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._ops.sparse.graph import Graph
from jaxkern._ops.sparse.scatter import XLA_SEGMENT_OPS, Scatter, divide_by_counts
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Op,
    Problem,
    Rejection,
    Signature,
    accum_dtype,
    apply,
    arguments,
    finite_if,
    handler,
    sharding,
    slower,
    with_standard_promotion,
)

_MIN_GPU_MAX_ELEMENTS = 2**22


@with_standard_promotion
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
      edge_weights: `[..., edges]` floats, in the order that `from_edges` was given. A weight of
        0 gives a message of 0, even from features that are not finite.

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
def _aggregate(
    graph: Graph, features: jax.Array, weights: jax.Array | None, reduce: str
) -> jax.Array:
    if features.ndim == 1:
        return _aggregate(graph, features[:, None], weights, reduce)[:, 0]
    if weights is not None:
        weights = sharding.gather_along(weights, -1).astype(accum_dtype(features.dtype))
        weights = weights.at[..., graph._given_order].get(
            mode="promise_in_bounds",
            unique_indices=True,
            out_sharding=sharding.explicit_sharding(weights),
        )
    inputs = {
        "features": features,
        "weights": weights,
        "senders": graph._senders,
        "receivers": graph._receivers,
        "degrees": graph._degrees,
        "back_senders": graph._back_senders,
        "back_receivers": graph._back_receivers,
        "back_order": graph._back_order,
    }
    return apply(_op(saves_output=reduce == "max"), inputs, reduce=reduce)[0]


def _definition(
    features: jax.Array,
    senders: jax.Array,
    receivers: jax.Array,
    degrees: jax.Array,
    weights: jax.Array | None = None,
    *,
    reduce: str,
    **reversed_edges: jax.Array,
) -> jax.Array:
    def gather_and_scatter(
        x: jax.Array,
        weights: jax.Array | None,
        senders: jax.Array,
        receivers: jax.Array,
        degrees: jax.Array,
    ) -> jax.Array:
        nodes = len(x)
        if nodes == 0:
            return x
        messages = x.at[senders].get(mode="fill", fill_value=0)
        if weights is not None:
            messages = weights[:, None] * finite_if(weights[:, None] == 0, messages)
        if reduce == "max":
            messages = messages.astype(features.dtype).astype(x.dtype)
            maxima = XLA_SEGMENT_OPS["max"](messages, receivers, nodes)
            return jnp.where(degrees[:, None] > 0, maxima, 0)
        sums = XLA_SEGMENT_OPS["sum"](messages, receivers, nodes)
        return divide_by_counts(sums, degrees[:, None]) if reduce == "mean" else sums

    x = features.astype(accum_dtype(features.dtype))
    run = sharding.auto_sharded(gather_and_scatter, jax.typeof(x).sharding.spec)
    return run(x, weights, senders, receivers, degrees).astype(features.dtype)


def _edges(flat: FlatCall, targets: str, sources: str) -> Scatter:
    ids, rows = flat.operands[targets], flat.operands[sources]
    return Scatter(flat.target, flat.problem.platform, flat.sizes["v"], ids, rows, is_sorted=True)


def _optional_operands(flat: FlatCall) -> tuple[Arrays, Arrays]:
    """The edges' weights and a mean's divisors, each in a mapping that may be empty."""
    operands = flat.operands
    weights = {"weights": operands["weights"]} if "weights" in operands else {}
    is_mean = flat.problem.options["reduce"] == "mean"
    return weights, {"divisors": operands["degrees"]} if is_mean else {}


def _argmax_mask(flat: FlatCall) -> Arrays:
    """For a maximum, the operands that select the messages which attained it."""
    if flat.problem.options["reduce"] != "max":
        return {}
    mask = {"mask_inputs": flat.operands["features"], "mask_extrema": flat.operands["out"]}
    if "weights" in flat.operands:
        mask["mask_weights"] = flat.operands["weights"]
    return mask


def _value(flat: FlatCall) -> Arrays:
    x = flat.operands["features"]
    weights, divisors = _optional_operands(flat)
    is_max = flat.problem.options["reduce"] == "max"
    out = _edges(flat, "receivers", "senders").reduce(
        x.dtype,
        {"values": x, **weights, **divisors},
        "max" if is_max else "sum",
        empty_is_zero=True,
    )
    return {"out": out}


def _tangent(flat: FlatCall) -> Arrays:
    operands = flat.operands
    x = operands["features"]
    edges = _edges(flat, "receivers", "senders")
    weights, divisors = _optional_operands(flat)
    mask = _argmax_mask(flat)
    terms = []
    if "d_features" in operands:
        terms.append({"values": operands["d_features"], **weights})
    if "d_weights" in operands:
        terms.append({"values": x, "weights": operands["d_weights"]})
    dtype = accum_dtype(x.dtype) if mask or len(terms) > 1 else x.dtype
    sums = [edges.reduce(dtype, {**term, **divisors, **mask}) for term in terms]
    d_out = sum(sums[1:], sums[0])
    if mask:
        d_out = divide_by_counts(d_out, edges.reduce(dtype, mask))
    return {"d_out": jnp.broadcast_to(d_out, flat.results["d_out"].shape)}


def _gradient(flat: FlatCall) -> Arrays:
    operands = flat.operands
    x, d_out = operands["features"], operands["d_out"]
    edges = _edges(flat, "receivers", "senders")
    weights, divisors = _optional_operands(flat)
    mask = _argmax_mask(flat)
    if mask:
        d_out = divide_by_counts(d_out, edges.reduce(accum_dtype(x.dtype), mask))
    elif divisors:
        d_out = divide_by_counts(d_out, divisors["divisors"][..., None])

    gradients = {}
    if "d_weights" in flat.results:
        d_weights = edges.transpose({"cotangents": d_out, "values": x, **mask})
        gradients["d_weights"] = finite_if(operands["weights"] == 0, d_weights)
    if "d_features" in flat.results:  # The same reduction along the reversed edges.
        back = {"values": d_out, **weights, **mask}
        for name in sorted(back.keys() & {"weights", "mask_weights"}):
            back[name] = jnp.take_along_axis(
                back[name], operands["back_order"], -1, mode="promise_in_bounds"
            )
        reversed_edges = _edges(flat, "back_senders", "back_receivers")
        gradients["d_features"] = reversed_edges.reduce(x.dtype, back, is_reversed=True)
    return {name: jnp.broadcast_to(gradients[name], t.shape) for name, t in flat.results.items()}


def _check_value(problem: Problem) -> Rejection | None:
    """Only a maximum may run as XLA's scatter, since its sums do not repeat bit for bit."""
    messages = math.prod(problem.batch_shape) * problem.sizes["e"] * problem.sizes["f"]
    is_max = problem.options["reduce"] == "max"
    if problem.platform == "cuda" and is_max and messages < _MIN_GPU_MAX_ELEMENTS:
        return slower(f"XLA is faster if the messages have under {_MIN_GPU_MAX_ELEMENTS} elements")
    return None


@functools.cache
def _op(saves_output: bool) -> Op:
    return Op(
        name="aggregate",
        signature=Signature(
            "features(v, f), weights(e):accum, senders(e):int32, receivers(e):int32,"
            " degrees(v):int32, back_senders(e):int32, back_receivers(e):int32,"
            " back_order(e):int32 -> out(v, f)",
            residuals="out(v, f)" if saves_output else "",
            splittable=["f"],
        ),
        definition=_definition,
        linear_inputs=lambda options: [] if saves_output else [{"features"}, {"weights"}],
        implementations={
            "fwd": [handler(_value, check=_check_value)],
            "jvp": [handler(_tangent)],
            "vjp": [handler(_gradient)],
        },
    )
