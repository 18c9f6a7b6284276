"""Experts that all run on every token, and whose results a router's top choices then weigh."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import _jaxpr
from jaxkern._accelerate import axes, fp8
from jaxkern._accelerate.axes import Axis, Move, Operand, leaves, size_of
from jaxkern._accelerate.findings import Context, Mismatch, Miss, Rewrite
from jaxkern._accelerate.graph import Node, Value
from jaxkern._accelerate.matrices import MatrixMove, as_stored
from jaxkern._accelerate.patterns.common import dtype_and_precision
from jaxkern._accelerate.patterns.routing import (
    WeightedSum,
    chosen_gates,
    is_cast,
    unrounded,
    weighted_sum,
)
from jaxkern._accelerate.products import Product
from jaxkern._ops.experts.fp8_rounding import FP8
from jaxkern._ops.experts.moe import moe

_MIN_SAVED_FLOPS = 2**32  # Sorting the tokens takes about as long as this many.
_SCALAR_FUNCTIONS = {
    *("add", "sub", "mul", "div", "neg", "max", "min", "clamp", "square", "integer_pow"),
    *("exp", "logistic", "tanh", "erf", "erfc", "select_n", "lt", "le", "gt", "ge"),
}
_Columns = tuple[int, int, int]  # A start, a stop and a stride.


@dataclasses.dataclass(frozen=True)
class _Layer:
    """A linear layer of every expert. `columns` is the axis of its outputs."""

    node: Node
    rows: Operand
    weight: Operand
    bias: Operand | None
    inner: Axis
    columns: Axis


def match(node: Node, context: Context) -> Iterator[Rewrite | Miss]:
    """Starts at the second matmul, which has the experts as its batch."""
    if len(node.params["dimension_numbers"][1][0]) != 1 or not node.output.is_float:
        return
    if not all(isinstance(size, int) and size > 1 for x in node.inputs for size in x.shape):
        return
    product = Product.of(node)
    experts = product.layout[0]
    if ending := weighted_sum(Operand(node.output, product.layout), experts):
        try:
            yield _rewrite(product, ending, context)
        except Mismatch as reason:
            yield Miss("experts", node, str(reason))


def _first_layer(result: Operand, columns: Axis) -> _Layer:
    own = unrounded(result)
    bias = None
    if addition := own.value.made_by("add"):
        terms = [unrounded(own.input(x)) for x in addition.inputs]
        own, bias = terms if terms[0].value.made_by("dot_general") else terms[::-1]
    if not (node := own.value.made_by("dot_general")):
        raise Mismatch(
            f"its activation has {own.value.node.name if own.value.node else 'an array'}"
        )
    contracted, batch = node.params["dimension_numbers"]
    inner = axes.fresh([node.inputs[0].shape[i] for i in contracted[0]])
    free, operands = iter(own.layout[len(batch[0]) :]), []
    for side, x in enumerate(node.inputs):
        known = dict(zip(contracted[side], inner, strict=True))
        known |= zip(batch[side], own.layout, strict=False)
        layout = tuple(known[i] if i in known else next(free) for i in range(len(x.shape)))
        operands.append(Operand(x, layout).source())
    rows, weight = operands[:: -1 if set(leaves(columns)) <= set(operands[0].factors) else 1]
    return _Layer(node, rows, weight, bias, leaves(*inner), columns)


class _Activation:
    """The scalar function that gives `hidden` from parts of the first layers' results."""

    def __init__(self, hidden: Operand, width: Axis) -> None:
        self.parts: dict[Value, tuple[_Layer, _Columns]] = {}
        self._layers: dict[Value, _Layer] = {}
        self._hidden, self._width = unrounded(hidden), width
        self._nodes: dict[Node, None] = {}
        self._follow(self._hidden.value)

    def _follow(self, value: Value) -> None:
        node = value.node
        if value.number is not None or value in self.parts or node in self._nodes:
            return
        is_scalar_function = node and (node.name in _SCALAR_FUNCTIONS or is_cast(node))
        if value.shape != self._hidden.value.shape:
            raise Mismatch("its activation reads another array")
        if node and is_scalar_function and not self._adds_bias(node):
            for x in node.inputs:
                self._follow(x)
            self._nodes[node] = None
        else:
            self.parts[value] = self._part(Operand(value, self._hidden.layout))

    def _adds_bias(self, node: Node) -> bool:
        arrays = (self._hidden.input(x).source() for x in node.inputs if x.number is None)
        return node.name == "add" and any(
            set(x.factors) < set(self._hidden.factors) for x in arrays
        )

    def _part(self, x: Operand) -> tuple[_Layer, _Columns]:
        size = size_of(self._width)
        if not (node := x.value.made_by("split", "slice")):
            return _first_layer(x, self._width), (0, size, 1)
        whole, positions = node.inputs[0], [i for i, y in enumerate(x.layout) if y == self._width]
        if [i for i, n in enumerate(whole.shape) if n != x.value.shape[i]] != positions:
            raise Mismatch("it does not split its first layer by columns")
        (at,) = positions
        if node.name == "split":
            start, stride = sum(node.params["sizes"][: node.outputs.index(x.value)]), 1
        else:
            strides = node.params["strides"]
            start, stride = node.params["start_indices"][at], strides[at] if strides else 1
        if whole not in self._layers:
            (columns,) = axes.fresh([whole.shape[at]])
            layout = *x.layout[:at], columns, *x.layout[at + 1 :]
            self._layers[whole] = _first_layer(Operand(whole, layout), columns)
        return self._layers[whole], (int(start), int(start + stride * (size - 1) + 1), int(stride))

    def __call__(self, *parts: jax.Array) -> jax.Array:
        """It computes in the dtype of `parts`, and so rounds less than the original."""
        known: dict[Value, Any] = dict(zip(self.parts, parts, strict=True))
        for node in self._nodes:
            operands = [
                known[x]
                if x in known
                else jnp.asarray(x.number, parts[0].dtype if x.is_float else x.dtype)
                for x in node.inputs
            ]
            (known[node.output],) = (
                operands if is_cast(node) else _jaxpr.bind_equation(node.eqn, operands)
            )
        return known[self._hidden.value]


def _rewrite(second: Product, ending: WeightedSum, context: Context) -> Rewrite:
    result, bias, routing = ending.result, ending.bias, ending.routing
    ids, gates, choices = routing.ids, routing.gates, routing.choices
    experts, width = second.layout[0], second.inner
    by_token = set(ids.factors) - set(leaves(choices))
    hidden, weight = second.operands[:: 1 if by_token <= set(second.operands[0].factors) else -1]
    weight = weight.source()
    tokens = tuple((x,) for x in hidden.factors if x not in leaves(experts, width))
    features = tuple(x for x in result.factors if x not in hidden.factors)
    activation = _Activation(hidden, width)
    parts = sorted(activation.parts.items(), key=lambda part: part[1][1])
    activation.parts = dict(parts)
    layers = list(dict.fromkeys(layer for layer, _ in activation.parts.values()))
    columns, size = [bounds for _, bounds in activation.parts.values()], size_of(width)
    interleaved = columns == [(0, 2 * size - 1, 2), (1, 2 * size, 2)]
    in_order = [(0, size, 1), (size, 2 * size, 1) if len(layers) == 1 else (0, size, 1)]
    is_whole = sum(size_of(layer.columns) for layer in layers) == len(parts) * size
    if not (parts and is_whole and (interleaved or columns == in_order[: len(parts)])):
        raise Mismatch("its activation is not a function of one or two equal parts of a layer")

    x = layers[0].rows
    placed = {
        "x": (x, (*tokens, layers[0].inner)),
        "w_out": (as_stored(weight), (experts, width, features)),
    }
    placed |= {
        "ids": (ids, (*tokens, choices)),
        "gates": (gates, (*tokens, experts if routing.is_dense else choices)),
    }
    if bias:
        placed["bias_out"] = bias.source(), (experts, features)
    for i, layer in enumerate(layers):
        move = Move.between(layer.rows.layout, (*tokens, layer.inner))
        if layer.rows.value is not x.value or move != Move.between(x.layout, placed["x"][1]):
            raise Mismatch("its two first layers read different arrays")
        placed[f"w_in{i}"] = as_stored(layer.weight), (experts, layer.inner, layer.columns)
        if layer.bias:
            placed[f"bias_in{i}"] = layer.bias, (experts, layer.columns)
    if not all(y.varying() <= set(leaves(*layout)) for y, layout in placed.values()):
        raise Mismatch("its experts read different tokens, or its weights vary with the token")
    if size_of(features) != size_of(layers[0].inner) or len({bool(y.bias) for y in layers}) > 1:
        raise Mismatch("its experts change the width, or only one first layer has a bias")
    spared = size_of(experts) - 2 * size_of(choices)  # Sparse matmuls are about half as efficient.
    flops = 2 * (len(parts) + 1) * size_of(leaves(*tokens, features, width)) * spared
    weights = {name: y for name, (y, _) in placed.items() if name.startswith("w_")}
    may_be_quantized = any(y.value.is_weight for y in weights.values())
    if not (context.rewrites_all or may_be_quantized) and flops < _MIN_SAVED_FLOPS:
        raise Mismatch("XLA is faster for so few tokens or experts")

    matrices = [x, weight, *(layer.weight for layer in layers)]
    dtype, precision = dtype_and_precision([second.node, *(y.node for y in layers)], matrices)
    rows = size_of(leaves(*tokens, choices)) // size_of(experts)
    sizes = rows, size_of(features), size
    if context.is_fp8 and not fp8.reason_to_keep_experts(sizes, precision, context.rewrites_all):
        precision = FP8
    function = (lambda a: activation(a)) if len(parts) == 1 else lambda a, b: activation(a, b)
    moves: dict[str, Any] = {
        name: MatrixMove.of(y, layout[:1], layout[1], layout[2])
        if name in weights
        else Move.between(y.layout, layout)
        for name, (y, layout) in placed.items()
    }
    back = Move.between((*tokens, features), result.layout)
    options = {"activation": function, "interleaved": interleaved, "precision": precision}
    run = functools.partial(_run, moves, back, dtype, routing.is_dense, options)
    inputs = [y.value for y, _ in placed.values()]
    is_input = {y.value: moves[name].is_input for name, y in weights.items()}
    op = "moe in FP8" if precision == FP8 else "moe"
    return Rewrite("experts", op, second.node, inputs, [result.value], run, is_input)


def _run(
    moves: dict[str, Any],
    back: Move,
    dtype: Any,
    is_dense: bool,
    options: dict[str, Any],
    *given: jax.Array,
) -> Sequence[jax.Array]:
    arrays = {name: move(x) for (name, move), x in zip(moves.items(), given, strict=True)}

    def parts(prefix: str) -> tuple[jax.Array, ...]:
        return tuple(x for name, x in arrays.items() if name.startswith(prefix))

    x, w_out, ids, gates = (arrays[name] for name in ("x", "w_out", "ids", "gates"))
    if is_dense:
        ids, gates = chosen_gates(ids, gates)
    options = options | {"bias_in": parts("bias_in") or None, "bias_out": arrays.get("bias_out")}
    return [back(moe(x.astype(dtype), parts("w_in"), w_out, ids, gates, **options))]
