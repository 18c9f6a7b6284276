"""Finds the parameters that a function uses only as the weights of matmuls, and quantises them."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _jaxpr
from jaxkern._accelerate import nnx_graphs
from jaxkern._accelerate.findings import Context, Rewrite
from jaxkern._accelerate.graph import Graph
from jaxkern._accelerate.rewriting import Rewriter, inside
from jaxkern._accelerate.tracing import Arrays, trace
from jaxkern._ops.quantized.arrangement import Arrangement
from jaxkern._ops.quantized.quantize import checked_scheme, quantize_as
from jaxkern._ops.quantized.quantized import has_quantized
from jaxkern._primitive import arguments, compat

_T = TypeVar("_T")
_OP = "quantize_weights"
_MIN_ELEMENTS = 2**20
# Which of its last axes each use of an array contracts. None stands for any other kind of use.
_Uses = set[tuple[bool, ...] | None]


def quantize_weights(
    fn: Callable[..., Any],
    params: _T,
    *args: Any,
    format: str = "int4",
    group_size: int | None = None,
    zero_point: bool = False,
) -> _T:
    """`params` with its large weights quantised, for `accelerate(fn)`.

    It traces `fn(params, *args)`, and quantises the leaves of 2^20 elements or more that are used
    only as the weights of matmuls. So an embedding that is also looked up stays as it is. Leaves
    may be NumPy arrays, which go to the device one at a time. The options are those of `quantize`.

    >>> params = {"weight": jnp.eye(1024), "bias": jnp.ones(1024)}
    >>> def layer(params, x):
    ...     return x @ params["weight"] + params["bias"]
    >>> small = jk.quantize_weights(layer, params, jnp.ones(1024), format="nf4")
    >>> small["weight"].format, jk.accelerate(layer)(small, jnp.ones(1024))[0].item()
    ('nf4', 2.0)
    """
    if not callable(fn):
        raise TypeError(f"{_OP}: fn must be a function, got {type(fn).__name__}")
    scheme = checked_scheme(_OP, format, group_size, zero_point)
    inputs = Arrays.of(nnx_graphs.split(((params, *args), {}))[1])
    own = {id(x) for x in jax.tree.leaves(params, is_leaf=has_quantized) if _is_large(x)}
    candidates = [i for i, x in enumerate(inputs.arrays) if id(x) in own]
    uses: dict[int, _Uses] = {key: set() for key in own}
    closed, context = trace(fn, inputs, ())[0], Context(compat.platform_of(), rewrites_all=False)
    for i, found in _uses(closed, candidates, context).items():
        uses[id(inputs.arrays[i])] |= found

    def quantized(path: Any, x: Any) -> Any:
        found = uses.get(id(x), set())
        if len(found) != 1 or not (is_input := next(iter(found))):
            return x
        name, arrangement = f"params{jax.tree_util.keystr(path)}", Arrangement.of(is_input, x.shape)
        return quantize_as(_OP, name, jnp.asarray(x), scheme, zero_point, arrangement)

    return jax.tree.map_with_path(quantized, params, is_leaf=has_quantized)


def _is_large(x: Any) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray)
    return is_array and x.dtype in arguments.FLOATS and x.size >= _MIN_ELEMENTS


def _uses(
    closed: _jaxpr.ClosedJaxpr, weights: Collection[int], context: Context
) -> dict[int, _Uses]:
    """By the position of each of these arguments."""
    graph = Graph(closed, weights)
    uses: dict[int, _Uses] = {i: set() for i in weights}
    of_value = {graph.arguments[i]: uses[i] for i in weights}
    for step in Rewriter(()).steps(graph, context):
        read = {i: of_value[x] for i, x in enumerate(step.inputs) if x in of_value}
        if isinstance(step, Rewrite):
            for i, own in read.items():
                own.add(step.matrices.get(step.inputs[i]))
            continue
        if step.keeps_weight:
            of_value[step.output] = read[0]
            continue
        bodies: dict[Any, tuple[_jaxpr.ClosedJaxpr, dict[int, _Uses]]] = {}
        for i, own in read.items():
            if not (readers := _jaxpr.bodies_reading(step.eqn, i)):
                own.add(None)
            for k, (body, position) in enumerate(readers):
                bodies.setdefault(k, (body, {}))[1][position] = own
        for body, passed in bodies.values():
            for position, found in _uses(body, passed, inside(step, context)).items():
                passed[position] |= found
    for value in filter(of_value.__contains__, graph.results):
        of_value[value].add(None)
    return uses
