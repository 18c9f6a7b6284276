"""XLA's simplifications that keep a result finite. Programs rely on them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxkern._fuse.graph import Node, Value

# Appends a node, from its name, parameters, inputs and a value like its result.
Add = Callable[[str, Any, list[Value], Value], Value]


def simplified(node: Node, producers: Mapping[Value, Node], add: Add) -> Value | None:
    """What replaces the node's result, if anything does."""
    if node.name not in ("mul", "div", "log") or node.outputs[0].dtype.kind in "biu":
        return None
    (result,) = node.outputs
    if any((x.shape, x.dtype) != (result.shape, result.dtype) for x in node.inputs):
        return None
    sources = [producers.get(x) for x in node.inputs]

    # log(exp(a)) is a, and a product or quotient of exponentials is one exponential.
    exponents = [source.inputs[0] for source in sources if source and source.name == "exp"]
    if len(exponents) == len(sources) and result.dtype.kind != "c":
        if node.name == "log":
            return exponents[0]
        exponent = add("add" if node.name == "mul" else "sub", {}, exponents, result)
        return add("exp", {}, [exponent], result)

    # A product with a mask selects, so it is 0 even where the other factor is NaN.
    for mask, other in (node.inputs, node.inputs[::-1]) if node.name == "mul" else ():
        if _is_mask(mask, producers):
            chosen = add("convert_element_type", {}, [mask], Value(mask.shape, np.dtype(bool)))
            zero = Value((), result.dtype, np.zeros((), result.dtype))
            zeros = add("broadcast_in_dim", {"broadcast_dimensions": ()}, [zero], result)
            return add("select_n", {}, [chosen, zeros, other], result)
    return None


def _is_mask(x: Value, producers: Mapping[Value, Node]) -> bool:
    while (source := producers.get(x)) and source.name in ("convert_element_type", "reshape"):
        x = source.inputs[0]
    return x.dtype == bool
