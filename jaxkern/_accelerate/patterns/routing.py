"""The sum of all experts' results, with weights that are 0 but for each token's few choices."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxkern._accelerate import axes
from jaxkern._accelerate.axes import Axis, Layout, Operand, leaves
from jaxkern._accelerate.graph import ANNOTATIONS, MOVES, Node
from jaxkern._accelerate.products import Product


@dataclasses.dataclass(frozen=True)
class Routing:
    """`gates` has a number for each of the `choices`, or if it `is_dense` for each expert."""

    ids: Operand
    gates: Operand
    choices: Axis
    is_dense: bool


@dataclasses.dataclass(frozen=True)
class WeightedSum:
    """`bias` is added to each expert's result before that is weighted."""

    result: Operand
    bias: Operand | None
    routing: Routing


def is_cast(node: Node) -> bool:
    """Whether it gives the same floats, up to rounding."""
    is_copy = node.name in ("convert_element_type", *ANNOTATIONS)
    return is_copy and node.inputs[0].is_float and node.output.is_float


def unrounded(operand: Operand) -> Operand:
    """Its origin, also before conversions to a narrower float."""
    own = operand.origin()
    node = own.value.node
    return unrounded(own.input(node.inputs[0])) if node and is_cast(node) else own


def weighted_sum(x: Operand, experts: Axis) -> WeightedSum | None:
    """The sum over the experts that `x` goes into."""
    bias = weights = None
    while node := x.value.only_user:
        other = node.other_input(x.value) if len(node.inputs) == 2 else x.value
        is_pair = other is not x.value and node.output.shape == x.value.shape
        layout: Layout | None = x.layout
        summed = None
        if node.name == "reduce_sum" and weights:
            summed = leaves(*(x.layout[i] for i in node.params["axes"]))
            layout = tuple(axis for i, axis in enumerate(x.layout) if i not in node.params["axes"])
        elif node.name == "dot_general" and other is not x.value and not weights:
            side = node.inputs.index(x.value)
            product = Product.of(node, x.layout, side)
            weights, summed, layout = product.operands[1 - side], product.inner, product.layout
            if not set(weights.factors) <= set(x.factors):
                return None
        elif node.name in MOVES:
            layout = axes.after(node, x.layout)
        elif node.name == "add" and is_pair and not (bias or weights):
            bias = x.input(other)
        elif node.name == "mul" and is_pair and not weights:
            weights = x.input(other)
        elif not is_cast(node):
            return None
        if layout is None or any(factor.is_filler for factor in leaves(*layout)):
            return None
        x = Operand(node.output, layout)
        if weights and summed is not None:
            routing = _from_one_hots(weights, experts) or _from_scatter(weights, experts)
            return WeightedSum(x, bias, routing) if routing and summed == leaves(experts) else None
    return None


def _from_one_hots(weights: Operand, experts: Axis) -> Routing | None:
    """For a sum of gated one-hot vectors."""
    total = unrounded(weights)
    if not (reduction := total.value.made_by("reduce_sum")) or len(reduction.params["axes"]) != 1:
        return None
    (at,), (terms,) = reduction.params["axes"], reduction.inputs
    (choices,) = axes.fresh([terms.shape[at]])
    gated = unrounded(Operand(terms, (*total.layout[:at], choices, *total.layout[at:])))
    if not (product := gated.value.made_by("mul")):
        return None
    for one_hot, gates in product.inputs, product.inputs[::-1]:
        found = axes.as_one_hot(unrounded(gated.input(one_hot)))
        if found and found[1] == leaves(experts):
            return Routing(found[0], gated.input(gates).source(), choices, is_dense=False)
    return None


def _from_scatter(weights: Operand, experts: Axis) -> Routing | None:
    """For gates that are written or added into zeros, each in its own token's row."""
    total = unrounded(weights)
    scatter = total.value.made_by("scatter", "scatter-add")
    if not scatter or scatter.inputs[0].number != 0 or experts not in total.layout:
        return None
    indices, numbers = scatter.inputs[1], scatter.params["dimension_numbers"]
    at, indexed = total.layout.index(experts), list(numbers.scatter_dims_to_operand_dims)
    joined = indices.made_by("concatenate")
    columns = joined.inputs if joined and len(indexed) > 1 else [indices]
    if numbers.update_window_dims or at not in indexed or len(columns) != len(indexed):
        return None

    # Each axis of the indices runs over one axis of the tokens, or else over the choices.
    own = axes.fresh(columns[0].shape)
    mapped = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for column, axis in zip(columns, indexed, strict=True):
        if axis != at and total.layout[axis]:
            counted = axes.counted(Operand(column, own))
            if not counted or counted not in own or own.index(counted) in mapped:
                return None
            mapped[own.index(counted)] = axis
    if any(indices.shape[i] != total.value.shape[axis] for i, axis in mapped.items()):
        return None
    layout = tuple(total.layout[mapped[i]] if i in mapped else axis for i, axis in enumerate(own))
    choices = leaves(*(axis for i, axis in enumerate(own) if i not in mapped))
    ids = Operand(columns[indexed.index(at)], layout)
    return Routing(ids, weights.source(), choices, True) if own[-1] == () else None


def chosen_gates(ids: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The ids and their gates, from a weight for each expert. An id that repeats counts once."""
    ids = ids.clip(0, weights.shape[-1] - 1)
    repeats = jnp.tril(ids[..., None] == ids[..., None, :], -1).any(-1)
    return jnp.where(repeats, -1, ids.astype(jnp.int32)), jnp.take_along_axis(weights, ids, -1)
