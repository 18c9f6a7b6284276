"""An activation between two matmuls is recomputed for the gradient, and not saved.

XLA seldom computes a `tanh` twice: it writes that array in the value and reads it in the gradient.
Both passes are bound by memory, and the gradient reads the activation's input anyway.
"""

import math
from collections.abc import Iterator, Sequence

import jax

from jaxkern import _jaxpr
from jaxkern._accelerate.elementwise import Elementwise
from jaxkern._accelerate.findings import Context, Rewrite
from jaxkern._accelerate.graph import MOVES, Node, Value
from jaxkern._ops.experts.activation import Activation
from jaxkern._ops.experts.gated import gated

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
# Not slices, which `match_halves` takes.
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
    if node is not next(own for own in nodes if own.name in FUNCTIONS) or not all(
        x.made_by("dot_general") or _is_small_parameter(x, shape) for x in inputs
    ):
        return

    @jax.checkpoint
    def run(*operands: jax.Array) -> Sequence[jax.Array]:
        arrays = dict(zip(inputs, operands, strict=True))
        for own in nodes:
            found = _jaxpr.bind_equation(own.eqn, [arrays.get(x, x.given) for x in own.inputs])
            arrays.update(zip(own.outputs, found, strict=True))
        return [arrays[result]]

    yield Rewrite("activation", "checkpoint", node, inputs, [result], run)


def match_halves(node: Node, context: Context) -> Iterator[Rewrite]:
    """A matmul whose result has both arguments of a gated activation."""
    hidden = node.output
    if not (hidden.is_float and all(isinstance(size, int) for size in hidden.shape)):
        return
    gains = context.platform == "cuda" and math.prod(hidden.shape) >= 2 * _MIN_ELEMENTS
    halves = _halves(hidden) if gains or context.rewrites_all else None
    if not (halves and (found := Elementwise.after(halves))):
        return
    function, result = found
    if result.dtype != hidden.dtype or not any(step[0] in FUNCTIONS for step in function.steps):
        return

    def run(x: jax.Array) -> Sequence[jax.Array]:
        if x.shape[-1] != result.shape[-1]:
            x = x.reshape(*x.shape[:-1], 2, -1)
        activation, _ = Activation.of("accelerate", lambda a, b: function(a, b), False, x)
        return [gated(x, activation).reshape(result.shape)]

    yield Rewrite("activation", "gated", node, [hidden], [result], run)


def _halves(value: Value) -> list[Value] | None:
    """The halves of its last axis, or of an axis of 2 before that, if only they are used."""
    shape, users = (
        value.shape,
        sorted({*value.users}, key=lambda x: x.params.get("start_indices", ())),
    )
    pieces = [x for user in users for x in user.outputs]
    if value.is_result or len(pieces) != 2 or len(shape) < 2:
        return None
    axis = len(shape) - (2 if pieces[0].shape[-1:] == shape[-1:] else 1)
    size = 1 if axis == len(shape) - 2 else shape[axis] // 2
    half = (*shape[:axis], size, *shape[axis + 1 :])
    are_slices = all(x.name == "slice" and not x.params["strides"] for x in users) and [
        x.params["start_indices"][axis] for x in users
    ] == [0, size]
    is_split = users[0].name == "split"
    if not (
        (are_slices or is_split)
        and shape[axis] == 2 * size
        and all(x.shape == half for x in pieces)
    ):
        return None
    squeezed = [x.only_user.output for x in pieces if x.only_user and x.only_user.name == "squeeze"]
    is_stacked = [x.shape for x in squeezed] == [shape[:-2] + shape[-1:]] * 2
    return squeezed if is_stacked else pieces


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
