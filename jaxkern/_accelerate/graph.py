"""A jaxpr as a graph for patterns to read, with its `jit`s inlined and its constants folded."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkern import _jaxpr
from jaxkern._primitive import compat

_OPAQUE_CALLS = ("_bernoulli",)  # Patterns know these by name.
# Each result has the elements of the first operand, though perhaps more often or in another order.
MOVES = ("broadcast_in_dim", "reshape", "squeeze", "transpose")
ANNOTATIONS = ("copy", "name", "reshard", "sharding_constraint")  # They change no element.
_COPIES = ("convert_element_type", "stop_gradient", "pvary", *ANNOTATIONS)
_FOLDED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*MOVES, *_COPIES), lambda x: x),
    **{name: getattr(np, name) for name in ("add", "sqrt", "square", "log", "exp")},
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative, "pow": np.power},
    **{"max": np.maximum, "min": np.minimum, "lt": np.less, "gt": np.greater},
    "div": np.divide,
    "rsqrt": lambda x: x**-0.5,
    "select_n": lambda which, *cases: cases[int(which)],
}


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the program.

    Attributes:
      node: what computes it. None for an argument or a constant.
      given: a constant's array.
      number: the value of all of its elements, if that is known.
      users: the nodes that read it, and that the program's results or effects need.
      is_weight: whether it may be a `Quantized` when the program runs.
    """

    aval: Any
    node: "Node | None" = None
    given: Any = None
    number: float | None = None
    users: list["Node"] = dataclasses.field(default_factory=list)
    is_result: bool = False
    is_weight: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating) and self.dtype.itemsize >= 2

    def made_by(self, *names: str) -> "Node | None":
        return self.node if self.node and self.node.name in names else None

    @property
    def only_user(self) -> "Node | None":
        return self.users[0] if len(set(self.users)) == 1 and not self.is_result else None


@dataclasses.dataclass(eq=False)
class Node:
    """An equation.

    Attributes:
      name: that of its primitive, or of the function for a call that is not inlined.
      position: its place in the program's order.
      calls: the inlined `jit`s around it, from the outermost.
    """

    eqn: _jaxpr.JaxprEqn
    name: str
    position: int
    calls: tuple["Node", ...]
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def nesting(self) -> list[_jaxpr.JaxprEqn]:
        return [*(call.eqn for call in self.calls), self.eqn]

    @property
    def line(self) -> str:
        """The user's own. A `jit` of JAX's was traced once, so its lines may be another call's."""
        lines = map(_jaxpr.line_of, reversed(self.nesting))
        return next(filter(None, lines), "an unknown line")

    @property
    def is_copy(self) -> bool:
        """Whether its value is that of its input, up to rounding."""
        return self.name in _COPIES and self.inputs[0].is_float and self.output.is_float

    @property
    def keeps_weight(self) -> bool:
        return self.is_copy and self.inputs[0].is_weight

    def other_input(self, value: Value) -> Value:
        """The input that is not `value`, for a node that has two."""
        return self.inputs[self.inputs[0] is value]


class Graph:
    """`nodes` are those that the results or the effects need, in the program's order.

    `weights` are the positions of the arguments that may be quantised.
    """

    def __init__(self, closed: _jaxpr.ClosedJaxpr, weights: Collection[int] = ()) -> None:
        self.nodes: list[Node] = []
        self.arguments = [Value(x, is_weight=i in weights) for i, x in enumerate(closed.in_avals)]
        self.results = self._add(closed, self.arguments, ())
        self.nodes = self.needed_nodes(lambda value: None)
        for node in self.nodes:
            for value in node.inputs:
                value.users.append(node)
            if node.keeps_weight:
                node.output.is_weight = True
        for value in self.results:
            value.is_result = True

    def needed_nodes(self, sources: Callable[[Value], Iterable[Value] | None]) -> list[Node]:
        """`sources` may give what a value is computed from, in place of its node's inputs."""
        needed = {node for node in self.nodes if node.eqn.effects}
        pending, seen = [*self.results, *(x for node in needed for x in node.inputs)], set()
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            if (others := sources(value)) is not None:
                pending += others
            elif value.node and value.node not in needed:
                needed.add(value.node)
                pending += value.node.inputs
        return [node for node in self.nodes if node in needed]

    def _add(
        self, closed: _jaxpr.ClosedJaxpr, arguments: Sequence[Value], calls: tuple[Node, ...]
    ) -> list[Value]:
        jaxpr = _jaxpr.open_jaxpr(closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, array in zip(jaxpr.constvars, closed.consts, strict=True):
            values[variable] = _constant(variable.aval, array)

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, _jaxpr.Literal)
            return _constant(atom.aval, atom.val) if is_literal else values[atom]

        for eqn in jaxpr.eqns:
            is_call = _jaxpr.is_plain_call(eqn)
            is_opaque = is_call and eqn.params["name"] in _OPAQUE_CALLS
            name = eqn.params["name"] if is_opaque else eqn.primitive.name
            node = Node(eqn, name, len(self.nodes), calls, list(map(read, eqn.invars)))
            if is_call and not is_opaque:
                node.outputs = self._add(eqn.params["jaxpr"], node.inputs, (*calls, node))
            else:
                node.outputs = [Value(x.aval, node, number=_folded(node)) for x in eqn.outvars]
                self.nodes.append(node)
            values.update(zip(eqn.outvars, node.outputs, strict=True))
        return list(map(read, jaxpr.outvars))


def depends_on(values: Iterable[Value], node: Node) -> bool:
    pending, seen = [value.node for value in values], set()
    while pending:
        if (own := pending.pop()) and own.position >= node.position and own not in seen:
            seen.add(own)
            pending += (value.node for value in own.inputs)
    return node in seen


def _is_real(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    kinds = jnp.floating, jnp.integer, jnp.bool
    return dtype is not None and any(jnp.issubdtype(dtype, kind) for kind in kinds)


def _constant(aval: Any, array: Any) -> Value:
    is_known = _is_real(aval) and aval.size == 1 and not compat.is_traced(array)
    return Value(aval, given=array, number=float(np.asarray(array).item()) if is_known else None)


def fold(node: Node, numbers: Sequence[float]) -> float:
    """The node's result for these numbers, rounded to its dtype."""
    aval: Any = node.eqn.outvars[0].aval
    with np.errstate(all="ignore"):
        exact = _FOLDED[node.name](*np.array(numbers, np.float64))
        return float(np.asarray(exact).astype(aval.dtype))


def _folded(node: Node) -> float | None:
    numbers = [value.number for value in node.inputs if value.number is not None]
    is_known = node.name in _FOLDED and len(numbers) == len(node.inputs)
    return fold(node, numbers) if is_known and _is_real(node.eqn.outvars[0].aval) else None
