"""Primitives of JAX's that one op replaces."""

from collections.abc import Iterator
from typing import Any

import jax

from jaxkern._accelerate import axes, fp8
from jaxkern._accelerate.findings import Context, Miss, Rewrite
from jaxkern._accelerate.graph import Node
from jaxkern._accelerate.matrices import MatrixMove, as_stored, in_dtype
from jaxkern._accelerate.patterns.common import dtype_and_precision
from jaxkern._ops.experts.fp8_rounding import FP8
from jaxkern._ops.experts.ragged_dot import ragged_dot
from jaxkern._ops.sampling.top_k import top_k


def match_ragged_dot(node: Node, context: Context) -> Iterator[Rewrite | Miss]:
    numbers, (lhs, rhs, sizes) = node.params["ragged_dot_dimension_numbers"], node.inputs[:3]
    (left, right), batch = numbers.dot_dimension_numbers
    ranks = len(lhs.shape), len(rhs.shape), len(sizes.shape)
    roles = *left, *numbers.lhs_ragged_dimensions, *numbers.rhs_group_dimensions
    if ranks != (2, 3, 1) or roles != (1, 0, 0) or any(batch) or node.params.get("group_offset"):
        yield Miss("experts", node, "its groups are not runs of the rows of a matrix")
        return

    if not all(isinstance(size, int) and size for size in rhs.shape):
        yield Miss("experts", node, "its weights are empty, or have a symbolic shape")
        return
    layout = axes.fresh(rhs.shape)
    weight = as_stored(axes.Operand(rhs, layout))
    matrix = MatrixMove.of(weight, layout[:1], layout[right[0]], layout[3 - right[0]])
    precision, op = node.params["precision"] or "default", "ragged_dot"
    if context.is_fp8 and lhs.is_float and isinstance(lhs.shape[0], int):
        of_group = lhs.shape[0] // rhs.shape[0], *rhs.shape[1:]
        asked = dtype_and_precision([node], [weight])[1]
        if reason := fp8.reason_to_keep_experts(of_group, asked, context.rewrites_all):
            yield Miss("FP8", node, reason)
        else:
            precision, op = FP8, "ragged_dot in FP8"

    def run(rows: jax.Array, weights: Any, sizes: jax.Array) -> list[jax.Array]:
        weights = matrix(weights)
        return [ragged_dot(rows, in_dtype(weights, rhs.dtype), sizes, precision, node.output.dtype)]

    inputs, matrices = [lhs, weight.value, sizes], {weight.value: matrix.is_input}
    yield Rewrite("experts", op, node, inputs, node.outputs, run, matrices)


def match_top_k(node: Node, context: Context) -> Iterator[Rewrite | Miss]:
    rank = len(node.inputs[0].shape)
    if node.params.get("axis", rank - 1) != rank - 1:
        yield Miss("sampling", node, "it does not select along the last axis")
    else:
        k = node.params["k"]
        yield Rewrite("sampling", "top_k", node, node.inputs, node.outputs, lambda x: top_k(x, k))
