"""Primitives of JAX's that one op replaces."""

from collections.abc import Iterator

import jax

from jaxkern._accelerate.findings import Context, Miss, Rewrite
from jaxkern._accelerate.graph import Node
from jaxkern._ops.experts.ragged_dot import ragged_dot
from jaxkern._ops.sampling.top_k import top_k


def match_ragged_dot(node: Node, context: Context) -> Iterator[Rewrite | Miss]:
    numbers, (lhs, rhs, sizes) = node.params["ragged_dot_dimension_numbers"], node.inputs[:3]
    (left, right), batch = numbers.dot_dimension_numbers
    ranks = len(lhs.shape), len(rhs.shape), len(sizes.shape)
    axes = *left, *numbers.lhs_ragged_dimensions, *numbers.rhs_group_dimensions
    if ranks != (2, 3, 1) or axes != (1, 0, 0) or any(batch) or node.params.get("group_offset"):
        yield Miss("experts", node, "its groups are not runs of the rows of a matrix")
        return

    def run(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        weights = rhs if tuple(right) == (1,) else rhs.mT
        precision = node.params["precision"] or "default"
        return [ragged_dot(lhs, weights, sizes, precision, node.output.dtype)]

    yield Rewrite("experts", "ragged_dot", node, node.inputs, node.outputs, run)


def match_top_k(node: Node, context: Context) -> Iterator[Rewrite | Miss]:
    rank = len(node.inputs[0].shape)
    if node.params.get("axis", rank - 1) != rank - 1:
        yield Miss("sampling", node, "it does not select along the last axis")
    else:
        k = node.params["k"]
        yield Rewrite("sampling", "top_k", node, node.inputs, node.outputs, lambda x: top_k(x, k))
