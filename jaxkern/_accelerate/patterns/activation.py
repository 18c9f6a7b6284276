"""An activation between two matmuls is recomputed for the gradient, and not saved.

XLA seldom computes a `tanh` twice: it writes that array in the value and reads it in the gradient.
Both passes are bound by memory, and the gradient reads the activation's input anyway.
"""

import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from jaxkern import _jaxpr
from jaxkern._accelerate.findings import Context, Rewrite
from jaxkern._accelerate.graph import MOVES, Node, Value
from jaxkern._primitive import accum_dtype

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
_FUSED = *FUNCTIONS, *_ARITHMETIC, *MOVES, "slice"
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

    has_slices = any(own.name == "slice" for own in nodes)
    if has_slices and not (node.name == "tanh" and all(x.is_float for x in (*read, *made))):
        return

    @jax.checkpoint
    def run(*operands: jax.Array) -> Sequence[jax.Array]:
        arrays = dict(zip(inputs, operands, strict=True))
        step = _step_for_slices if has_slices else _jaxpr.bind_equation
        for own in nodes:
            found = step(own.eqn, [arrays.get(x, x.given) for x in own.inputs])
            arrays.update(zip(own.outputs, found, strict=True))
        return [arrays[result].astype(result.dtype)]

    yield Rewrite("activation", "checkpoint", node, inputs, [result], run)


def _step_for_slices(eqn: _jaxpr.JaxprEqn, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """For gate and up in one array, XLA's gradient is one kernel only in float32 with no `tanh`."""
    wide = [jnp.asarray(x, accum_dtype(jnp.result_type(x))) for x in operands]
    if eqn.primitive.name == "tanh":
        return [2 * jax.nn.sigmoid(2 * wide[0]) - 1]
    return wide if eqn.primitive.name == "convert_element_type" else _jaxpr.bind_equation(eqn, wide)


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
