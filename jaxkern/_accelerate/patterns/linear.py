"""A matmul of few rows, or with a weight that is quantised."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

from jaxkern._accelerate.axes import Move, leaves
from jaxkern._accelerate.findings import Context, Rewrite
from jaxkern._accelerate.graph import Node
from jaxkern._accelerate.matrices import MatrixMove, as_stored, in_dtype
from jaxkern._accelerate.patterns import layer
from jaxkern._accelerate.patterns.common import dtype_and_precision
from jaxkern._accelerate.products import Product
from jaxkern._ops.matmul import wide_matmul
from jaxkern._ops.quantized.matmul import matmul
from jaxkern._ops.quantized.quantized import Quantized


def match(node: Node, context: Context) -> Iterator[Rewrite]:
    if (rewrites := layer.match(node, context)) is not None:
        yield from rewrites
        return
    sizes = [size for x in node.inputs for size in x.shape]
    if not (node.output.is_float and all(isinstance(size, int) and size for size in sizes)):
        return
    product = Product.of(node)
    rows, weight = map(as_stored, product.operands)
    x = product.operands[0 if weight.value.is_weight else 1].source()
    weight = weight if weight.value.is_weight else rows
    if not (weight.value.is_weight and x.value.is_float):
        return

    inner = tuple(f for f in weight.factors if f in leaves(product.inner))
    batch = tuple((f,) for f in weight.factors if f in x.factors and f not in inner)
    outputs = tuple(f for f in weight.factors if f not in leaves(inner, *batch))
    tokens = tuple((f,) for f in x.factors if f not in weight.factors)
    if set(inner) != set(leaves(product.inner)):
        return
    matrix = MatrixMove.of(weight, batch, inner, outputs)
    moves = (
        Move.between(x.layout, (*batch, *tokens, inner)),
        Move.between((*batch, *tokens, outputs), product.layout),
    )
    options = (
        len(batch),
        *dtype_and_precision([node], [y.source() for y in product.operands]),
        node.output.dtype.itemsize > 2,
    )
    run = functools.partial(_run, matrix, moves, *options)
    inputs, matrices = [x.value, weight.value], {weight.value: matrix.is_input}
    if matrix.is_input:
        yield Rewrite("linear", "linear", node, inputs, node.outputs, run, matrices)


@functools.partial(jax.jit, static_argnums=range(6))
def _run(
    matrix: MatrixMove,
    moves: tuple[Move, Move],
    batch_rank: int,
    dtype: Any,
    precision: str,
    is_wide: bool,
    x: jax.Array,
    weight: Any,
) -> list[jax.Array]:
    def product(x: jax.Array, weight: Any) -> jax.Array:
        if isinstance(weight, Quantized):
            return matmul("linear", x, weight, False, precision, is_wide=is_wide)
        return wide_matmul(x, weight, precision)

    for _ in range(batch_rank):
        product = jax.vmap(product)
    return [moves[1](product(moves[0](x).astype(dtype), in_dtype(matrix(weight), dtype)))]
