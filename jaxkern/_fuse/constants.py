"""Evaluates a node whose operands are all constants, so that indices and masks become tables."""

import math

import numpy as np

from jaxkern._fuse import arrays, cost
from jaxkern._fuse.graph import Node
from jaxkern._fuse.ir import Constant
from jaxkern._fuse.layout import Layout
from jaxkern._fuse.lowering import RULES, Lowering

_MAX_TERMS = 512  # Each takes some microseconds of Python.
_ALL_UNROLLED = Layout(1, _MAX_TERMS, max_unrolled=_MAX_TERMS**2)


def evaluated(node: Node) -> list[np.ndarray] | None:
    """Its results, if lowering it leaves nothing but constants."""
    if math.prod(cost.extents_of(node)) > _MAX_TERMS or any(
        x.constant is None for x in node.inputs
    ):
        return None
    lowering = Lowering(_ALL_UNROLLED)
    operands = [arrays.constant(lowering.builder, np.asarray(x.constant)) for x in node.inputs]
    results = []
    for x in RULES[node.name](lowering, node, *operands):
        data = bytearray()
        for indices in np.ndindex(*x.shape):
            if not isinstance(scalar := x.element(indices), Constant):
                return None
            data += scalar.data
        results.append(np.frombuffer(bytes(data), x.dtype).reshape(x.shape))
    return results
