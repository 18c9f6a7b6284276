"""A layer becomes one call of `linear`: for few rows, as in a step of decoding, or in FP8.

It takes in the RMS norm before it, the other matmuls of the same rows, and what follows: a bias, an
activation and a residual.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxkern._accelerate import fp8
from jaxkern._accelerate.axes import Axis, Move, Operand, leaves, of_operand, size_of
from jaxkern._accelerate.elementwise import Elementwise
from jaxkern._accelerate.findings import Context, Mismatch, Miss, Rewrite
from jaxkern._accelerate.graph import Node, Value
from jaxkern._accelerate.matrices import MatrixMove, as_stored, in_dtype
from jaxkern._accelerate.patterns.common import dtype_and_precision
from jaxkern._accelerate.patterns.norm import rms_norm_of
from jaxkern._accelerate.products import Product
from jaxkern._ops.experts.fp8_rounding import FP8
from jaxkern._ops.linear.linear import MAX_ROWS, linear
from jaxkern._ops.linear.weights import MAX_PARTS

_MIN_WEIGHT_ELEMENTS = 2**18


@dataclasses.dataclass(frozen=True)
class _Matmul:
    """Rows times a stored weight, and any bias.

    Attributes:
      moves: of the rows and the result to matrices, and of the result back.
    """

    node: Node
    x: Value
    weight: Value
    matrix: MatrixMove
    moves: tuple[Move, Move, Move]
    bias: tuple[Value, Move] | None
    result: Value
    is_fp8: bool


@dataclasses.dataclass(frozen=True)
class _Layer:
    """The static part of a match. Its inputs are x, the weights, and then any others."""

    dtype: np.dtype
    matrices: tuple[MatrixMove, ...]
    moves: tuple[tuple[Move, Move, Move], ...]
    biases: tuple[Move, ...]
    norm: tuple[Move, float] | None
    activation: Elementwise | None
    has_residual: bool
    is_fp8: bool
    halved: tuple[int, ...] | None  # The result's shape, if one weight has both gate and up.


def _factors(product: Product, x: Operand, weight: Operand) -> tuple[Axis, Axis, Axis] | None:
    """The factors of the rows, the inputs and the outputs, if each row has the same matrix."""
    inner = tuple(f for f in weight.factors if f in leaves(product.inner))
    outputs = tuple(f for f in weight.factors if f not in inner)
    tokens = tuple(f for f in x.factors if f not in inner)
    is_plain = set(inner) == set(leaves(product.inner)) <= set(x.factors)
    return (tokens, inner, outputs) if is_plain and set(outputs).isdisjoint(tokens) else None


def _has_layer_types(node: Node) -> bool:
    sizes = [size for x in node.inputs for size in x.shape]
    is_known = all(isinstance(size, int) and size for size in sizes)
    return node.name == "dot_general" and node.output.is_float and is_known


def _for_few_rows(node: Node, context: Context) -> _Matmul | None:
    if not (context.platform == "cuda" or context.rewrites_all) or node.output.dtype.itemsize != 2:
        return None
    product = Product.of(node)
    rows, matrix_operand = sorted(product.operands, key=lambda x: math.prod(x.value.shape))
    x, weight = rows.source(), as_stored(matrix_operand)
    if weight.value.node is not None or x.value.dtype != node.output.dtype:
        return None
    if not (factors := _factors(product, x, weight)):
        return None
    tokens, inner, outputs = factors
    # XLA would copy a weight that had to be converted or reordered.
    is_in_place = weight.value.is_weight or (
        weight.value.dtype == x.value.dtype
        and weight.factors in ((*inner, *outputs), (*outputs, *inner))
    )
    is_large = context.rewrites_all or math.prod(weight.value.shape) >= _MIN_WEIGHT_ELEMENTS
    if not (is_in_place and is_large and size_of(tokens) <= MAX_ROWS):
        return None
    return _with_bias(node, product, x, weight, factors, is_fp8=False)


def _for_fp8(node: Node, context: Context) -> _Matmul | None:
    product = Product.of(node)
    rows, matrix = sorted(product.operands, key=lambda y: fp8.is_parameter(y.value))
    x, weight = rows.source(), as_stored(matrix)
    if not (fp8.is_parameter(weight.value) and (factors := _factors(product, x, weight))):
        raise Mismatch("it does not multiply rows by one weight")
    if dtype_and_precision([node], [x, weight])[1] != "default":
        raise Mismatch("it asks for a high precision")
    if x.value.dtype != node.output.dtype or x.value.dtype.itemsize > 4:
        raise Mismatch(f"its result is {node.output.dtype}, and its rows are {x.value.dtype}")
    if reason := fp8.reason_to_keep(node, [*map(size_of, factors)], context.rewrites_all):
        raise Mismatch(reason)
    return _with_bias(node, product, x, weight, factors, is_fp8=True)


def _matmul(node: Node, context: Context) -> _Matmul | None:
    if not _has_layer_types(node):
        return None
    with contextlib.suppress(Mismatch):
        if context.is_fp8 and (found := _for_fp8(node, context)):
            return found
    return _for_few_rows(node, context)


def kept_from_fp8(node: Node, context: Context) -> Iterator[Miss]:
    try:
        if context.is_fp8 and _has_layer_types(node):
            _for_fp8(node, context)
    except Mismatch as reason:
        yield Miss("FP8", node, str(reason))


def _with_bias(
    node: Node,
    product: Product,
    x: Operand,
    weight: Operand,
    factors: tuple[Axis, Axis, Axis],
    is_fp8: bool,
) -> _Matmul | None:
    tokens, inner, outputs = factors
    transposed = weight.factors != (*inner, *outputs)
    matrix = MatrixMove.of(weight, (), inner, outputs, transposed)
    if weight.value.is_weight and not matrix.is_input:
        return None

    result, bias = node.output, None
    if (user := result.only_user) and user.name == "add":
        other = user.other_input(result)
        term = Operand(other, of_operand(other, product.layout)).source()
        if term.value.node is None and term.value.dtype == result.dtype and term.factors == outputs:
            result, bias = user.output, (term.value, Move.between(term.layout, (outputs,)))
    moves = (
        Move.between(x.layout, (tokens, inner)),
        Move.between(product.layout, (tokens, outputs)),
        Move.between((tokens, outputs), product.layout),
    )
    is_whole = result.shape == node.output.shape
    return (
        _Matmul(node, x.value, weight.value, matrix, moves, bias, result, is_fp8)
        if is_whole
        else None
    )


def _joined(own: _Matmul, context: Context) -> list[_Matmul]:
    """The matmuls that one launch does together with this one, in order."""
    if own.node not in own.x.users:
        return [own]

    def kind(matmul: _Matmul) -> Any:
        return (
            matmul.x,
            matmul.moves[0],
            matmul.matrix.transposes,
            matmul.bias is None,
            matmul.is_fp8,
        )

    others = (
        own if node is own.node else _matmul(node, context) for node in dict.fromkeys(own.x.users)
    )
    alike = [x for x in others if x and kind(x) == kind(own)]
    first = alike.index(own) // MAX_PARTS * MAX_PARTS
    return alike[first : first + MAX_PARTS]


def _halves(own: _Matmul) -> list[Value] | None:
    """The halves of its columns, if the result is only split in two."""
    split, (_, to_matrix, _) = own.result.only_user, own.moves
    is_in_order = to_matrix.order == tuple(range(len(to_matrix.order)))
    if not (split and split.name == "split" and is_in_order):
        return None
    is_last = split.params["axis"] == len(own.result.shape) - 1
    are_halves = [2 * size for size in split.params["sizes"]] == [to_matrix.shape[1]] * 2
    return split.outputs if is_last and are_halves else None


def match(node: Node, context: Context) -> list[Rewrite] | None:
    """None if the node is no such matmul. A layer is reported at its first one."""
    if not (own := _matmul(node, context)):
        return None
    parts = _joined(own, context)
    if parts[0] is not own:
        return []
    x, outputs, dtype = own.x, [part.result for part in parts], own.x.dtype
    others = [part.bias[0] for part in parts if part.bias]

    norm = None
    is_last_axis = own.moves[0].shape[1] == x.shape[-1] and own.moves[0].order == tuple(
        range(len(own.moves[0].order))
    )
    is_only_ours = not x.is_result and {*x.users} <= {part.node for part in parts}
    if is_last_axis and is_only_ours and (found := rms_norm_of(x)) and found[0].dtype == dtype:
        x, weight, eps = found
        if size_of(weight.factors) == x.shape[-1]:
            norm = Move.between(weight.layout, (weight.factors,)), eps
            others.append(weight.value)
        else:
            x = own.x

    activation = None
    are_alike = len({(part.moves, part.result.shape) for part in parts}) == 1
    halves = _halves(own) if len(parts) == 1 else None
    if (
        len(parts) <= 2
        and are_alike
        and (after := Elementwise.after(halves or outputs))
        and after[1].dtype == dtype
    ):
        activation, outputs = after[0], [after[1]]
    user = outputs[0].only_user if len(outputs) == 1 else None
    residual = user.other_input(outputs[0]) if user and user.name == "add" else None
    if user and residual and residual is not outputs[0] and residual.shape == outputs[0].shape:
        others.append(residual)
        outputs = [user.output]

    layer = _Layer(
        dtype,
        tuple(part.matrix for part in parts),
        tuple(part.moves for part in parts),
        tuple(part.bias[1] for part in parts if part.bias),
        norm,
        activation,
        has_residual=bool(user and outputs == [user.output]),
        is_fp8=own.is_fp8,
        halved=outputs[0].shape if halves and activation else None,
    )
    inputs = [x, *(part.weight for part in parts), *others]
    matrices = {part.weight: part.matrix.is_input for part in parts}
    run = functools.partial(_run, layer)
    return [
        Rewrite("linear", "linear" + " in FP8" * own.is_fp8, node, inputs, outputs, run, matrices)
    ]


@functools.partial(jax.jit, static_argnums=0)
def _run(layer: _Layer, x: jax.Array, *arrays: Any) -> Sequence[jax.Array]:
    given, activation = iter(arrays), layer.activation
    weights = tuple(in_dtype(matrix(next(given)), layer.dtype) for matrix in layer.matrices)
    options: dict[str, Any] = {"transposed": layer.matrices[0].transposes}
    options["bias"] = tuple(move(next(given)) for move in layer.biases) or None
    if layer.norm:
        options |= {"norm": layer.norm[0](next(given)), "eps": layer.norm[1]}
    if activation:
        is_gated = len(weights) == 2 or layer.halved
        options["activation"] = (
            (lambda a, b: activation(a, b)) if is_gated else lambda a: activation(a)
        )
    if layer.has_residual:
        residual = next(given)
        options["residual"] = (
            lax.collapse(residual[None], 0, -1) if layer.halved else layer.moves[0][1](residual)
        )
    y = linear(layer.moves[0][0](x), weights, precision=FP8 if layer.is_fp8 else None, **options)
    if layer.halved:
        return [y.reshape(layer.halved)]
    moves = layer.moves[:1] if activation else layer.moves
    blocks = lax.split(y, [to_matrix.shape[1] for _, to_matrix, _ in moves], 1)
    return [back(block) for (*_, back), block in zip(moves, blocks, strict=True)]
