"""An activation between two matmuls is recomputed for the gradient, and not saved.

XLA seldom computes a `tanh` twice: it writes that array in the value and reads it in the gradient.
Both passes are bound by memory, and the gradient reads the activation's input anyway.
"""

import math
from collections.abc import Iterator, Sequence

import jax

from jaxkern import _jaxpr
from jaxkern._accelerate.findings import Context, Rewrite
from jaxkern._accelerate.graph import MOVES, Node, Value

FUNCTIONS = "erf", "erfc", "tanh"  # XLA does recompute `logistic`.
_ARITHMETIC = (
    "add",
    "copy",
    "convert_element_type",
    "div",
    "integer_pow",
    "mul",
    "neg",
    "square",
    "sub",
)
_FUSED = *FUNCTIONS, *_ARITHMETIC, *MOVES
_MIN_ELEMENTS = 2**23  # A smaller array may still be in the L2 cache when it is read.


def match(node: Node, context: Context) -> Iterator[Rewrite]:
    shape = node.output.shape
    # A checkpoint has its own policy for what is saved.
    if context.may_repeat or not all(isinstance(size, int) for size in shape):
        return
    gains = context.platform == "cuda" and math.prod(shape) >= _MIN_ELEMENTS
    if not (gains or context.rewrites_all):
        return
    result = node.output
    while (user := result.only_user) and user.name in _ARITHMETIC:
        result = user.output
    if result is node.output or result.is_result or not _feeds_matmuls(result):
        return
    nodes = _computed_only_for(result)
    made = {value for own in nodes for value in own.outputs}
    read = dict.fromkeys(x for own in nodes for x in own.inputs if x not in made)
    inputs = [x for x in read if x.node or x.number is None]  # Constants stay visible to XLA.
    # Anything else would have to be written out for the gradient, or be part of another pattern.
    stacked = {x: matmul for x in inputs if (matmul := _stacked_matmul(x, nodes))}
    if node is not next(own for own in nodes if own.name in FUNCTIONS) or not all(
        x.made_by("dot_general") or x in stacked or _is_small_parameter(x, shape) for x in inputs
    ):
        return
    sources = [
        *dict.fromkeys(y for x in inputs for y in (stacked[x].inputs if x in stacked else [x]))
    ]

    @jax.checkpoint
    def activate(*operands: jax.Array) -> Sequence[jax.Array]:
        arrays = dict(zip(inputs, operands, strict=True))
        for own in nodes:
            found = _jaxpr.bind_equation(own.eqn, [arrays.get(x, x.given) for x in own.inputs])
            arrays.update(zip(own.outputs, found, strict=True))
        return [arrays[result]]

    def run(*operands: jax.Array) -> Sequence[jax.Array]:
        arrays = dict(zip(sources, operands, strict=True))
        for x, matmul in stacked.items():
            assert x.node is not None
            rows, weights = map(arrays.__getitem__, matmul.inputs)
            index = x.node.params["start_indices"][_stack_axis(matmul)]
            (arrays[x],) = _jaxpr.bind_equation(matmul.eqn, [rows, weights[index : index + 1]])
        return activate(*map(arrays.__getitem__, inputs))

    yield Rewrite("activation", "checkpoint", node, sources, [result], run)


def _stack_axis(matmul: Node) -> int:
    """That of the result which is the first axis of the right operand."""
    return len(matmul.inputs[0].shape) - len(matmul.params["dimension_numbers"][0][0])


def _stacked_matmul(value: Value, nodes: Sequence[Node]) -> Node | None:
    """The matmul, if the value is its product with one matrix of a stack that only `nodes` need.

    Each matrix then gets a matmul of its own, since XLA writes the `tanh` of a slice out anyway.
    """
    piece = value.made_by("slice")
    if not piece or not (matmul := piece.inputs[0].made_by("dot_general")):
        return None
    (_, contracted), (batch, _) = matmul.params["dimension_numbers"]
    whole, axis = matmul.output, _stack_axis(matmul)
    is_one = value.shape == (*whole.shape[:axis], 1, *whole.shape[axis + 1 :])
    is_private = not whole.is_result and all(
        user.name == "slice" and {*user.output.users} <= {*nodes} for user in whole.users
    )
    is_stack = not batch and 0 not in contracted and len(matmul.inputs[1].shape) > 2
    return matmul if is_stack and is_one and is_private else None


def _feeds_matmuls(value: Value) -> bool:
    return all(
        user.name == "dot_general" or (user.name == "reshape" and _feeds_matmuls(user.output))
        for user in value.users
    )


def _is_small_parameter(value: Value, shape: tuple[int, ...]) -> bool:
    return not value.shape or (value.node is None and math.prod(value.shape) < math.prod(shape))


def _computed_only_for(result: Value) -> list[Node]:
    """The elementwise steps that lead to it and that nothing else needs, in order."""
    assert result.node is not None
    nodes, pending = {result.node}, [result.node]
    while pending:
        for value in pending.pop().inputs:
            own = value.made_by(*_FUSED)
            if own and own not in nodes and not value.is_result and nodes >= {*value.users}:
                nodes.add(own)
                pending.append(own)
    return sorted(nodes, key=lambda own: own.position)
