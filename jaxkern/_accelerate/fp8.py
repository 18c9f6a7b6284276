"""Decides which matmuls `accelerate(fn, precision="fp8")` converts."""

import heapq
from collections.abc import Sequence

from jaxkern import _jaxpr
from jaxkern._accelerate.graph import Node, Value

# Rounding takes time for each element of the three arrays, and FP8 saves it for each product.
_MIN_PRODUCTS_PER_ELEMENT = 950
_MATMULS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}
_CHOICES = {"top_k", "approx_top_k", "argmax", "sort", "reduce_max"}


def is_parameter(value: Value) -> bool:
    """Whether it comes from one argument alone, perhaps by a slice or a conversion."""
    while node := value.node:
        if len(floats := [x for x in node.inputs if x.is_float]) != 1:
            return False
        value = floats[0]
    return True


def reason_to_keep(node: Node, sizes: Sequence[int], converts_all: bool) -> str | None:
    """Why a layer's matmul of rows x inputs x outputs keeps its precision, if it does."""
    (rows, inputs, outputs), following = sizes, _next_of_note(node)
    if following in _CHOICES:
        return "a softmax or a choice reads it, as in a router or the output head"
    if following is None and outputs > inputs:
        return "no matmul follows it, so it may be the output head"
    return None if converts_all else _too_small(rows, inputs, outputs)


def reason_to_keep_experts(sizes: Sequence[int], precision: str, converts_all: bool) -> str | None:
    """Likewise for experts, given each one's mean number of rows."""
    if precision != "default":
        return "it asks for a high precision"
    return None if converts_all else _too_small(*sizes)


def _too_small(rows: int, inputs: int, outputs: int) -> str | None:
    if sum(1 / max(size, 1) for size in (rows, inputs, outputs)) > 1 / _MIN_PRODUCTS_PER_ELEMENT:
        return f"a matmul of {rows} x {inputs} x {outputs} is too small to gain from FP8"
    return None


def _next_of_note(node: Node) -> str | None:
    """The name of the first matmul or choice that depends on it."""
    pending, seen = [(node.position, node)], {node}
    while pending:
        for user in {x for value in heapq.heappop(pending)[1].outputs for x in value.users} - seen:
            seen.add(user)
            heapq.heappush(pending, (user.position, user))
        if pending:
            first = pending[0][1]
            inside = (eqn.primitive.name for eqn in _jaxpr.nested_equations(first.eqn))
            if name := next((x for x in (first.name, *inside) if x in _MATMULS | _CHOICES), None):
                return name
    return None
