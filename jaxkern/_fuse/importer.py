"""Turns a jaxpr into a graph, or says which of its primitives cannot be fused, and where."""

import collections
import functools
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import xla

from jaxkern._fuse import constants, cpp, graph, lowering, rewrites, rules  # noqa: F401
from jaxkern._fuse.expansions import EXPANSIONS, UnsupportedOperation, complex_math, control
from jaxkern._fuse.graph import Node, Region, Value
from jaxkern._fuse.origin import Origin
from jaxkern._jaxpr import Literal, scan_counts
from jaxkern._primitive import settings

_CALLS = (
    "jit pjit closed_call core_call eval_jaxpr remat2 checkpoint custom_jvp_call custom_vjp_call"
)
_IDENTITIES = (
    "copy copy_p stop_gradient name device_put pvary stage sharding_constraint random_clone reshard"
)
_NO_RULE = "fuse has no rule for this primitive"
_MAX_NODES = 50_000  # More take minutes to compile.
_MAX_ELEMENTS = 2**30  # Indices are signed 32-bit integers, and two may be added.
_MAX_RECORDED = 256  # Elements that every item writes, in case it fails.

_Jaxpr = Any  # Open or closed.
_Equation = Any


class Unfusable(ValueError):
    """Each line of its message names a primitive, the user's line, and the reason."""


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def graph_of(closed: _Jaxpr) -> tuple[Region, list[_Equation]]:
    """The graph, and the callback's equation for each of its `fail` nodes, in the order of `walk`.

    Raises `Unfusable` with every primitive that has no rule and that a result needs.
    """
    importer = _Importer()
    function = importer.region(closed, [_value_of(aval) for aval in closed.in_avals], Origin())
    graph.prune(function)
    nodes = list(graph.walk(function))
    refusals = importer.effects + [importer.refusals[n] for n in nodes if n in importer.refusals]
    if refusals:
        lines = dict.fromkeys(f"fuse: {origin}: {why}" for origin, why in refusals)
        raise Unfusable("\n".join(lines))
    return function, [importer.callbacks[node] for node in nodes if node.name == "fail"]


def _value_of(aval: Any) -> Value:
    dtype = np.dtype(np.uint64) if is_key(aval.dtype) else aval.dtype
    return Value(tuple(aval.shape), np.dtype(bool) if dtype == jax.dtypes.float0 else dtype)


class _Importer:
    def __init__(self) -> None:
        self.refusals: dict[Node, tuple[Origin, str]] = {}
        self.effects: list[tuple[Origin, str]] = []
        self.callbacks: dict[Node, _Equation] = {}
        self._nodes: list[Node] = []
        self._known: collections.ChainMap[Hashable, list[Value]] = collections.ChainMap()
        self._constants: dict[Hashable, Value] = {}
        self._producers: dict[Value, Node] = {}
        self._expanded: MutableMapping[Hashable, _Jaxpr] = {}

    def region(
        self, closed: _Jaxpr, arguments: list[Value], origin: Origin, outer: Sequence[Value] = ()
    ) -> Region:
        """The jaxpr's inputs are the values `outer`, and then the region's own `arguments`."""
        region, enclosing = Region(arguments), self._nodes
        self._nodes, self._known = region.nodes, self._known.new_child()
        region.results = self._inline(closed, [*outer, *arguments], origin)
        self._nodes, self._known = enclosing, self._known.parents
        return region

    def _inline(self, closed: _Jaxpr, operands: Sequence[Value], origin: Origin) -> list[Value]:
        jaxpr: _Jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, operands, strict=True))
        for var, data in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[var] = self._constant(data, var.aval)

        def read(atom: Any) -> Value:
            return (
                self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]
            )

        for eqn in jaxpr.eqns:
            outputs = self._equation(eqn, list(map(read, eqn.invars)), origin.enter(eqn))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _constant(self, data: Any, aval: Any) -> Value:
        like = _value_of(aval)
        if is_key(aval.dtype):
            with jax.ensure_compile_time_eval():
                words = np.asarray(jax.random.key_data(data), np.uint64)
            data = words[..., 0] << np.uint64(32) | words[..., 1]
        elif aval.dtype == jax.dtypes.float0:
            data = np.zeros(like.shape)
        return self._interned(np.asarray(data).astype(like.dtype))

    def _interned(self, array: np.ndarray) -> Value:
        key = array.shape, array.dtype, array.tobytes()
        return self._constants.setdefault(key, Value(array.shape, array.dtype, array))

    def _zeros(self, like: Value) -> Value:
        zero = Value((), like.dtype, np.zeros((), like.dtype))
        return self._add("broadcast_in_dim", {"broadcast_dimensions": ()}, [zero], like)

    def _equation(self, eqn: _Equation, inputs: list[Value], origin: Origin) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS.split():
            return self._inline(params.get("jaxpr") or params["call_jaxpr"], inputs, origin)
        if name in _IDENTITIES.split():
            return inputs
        if len(self._producers) > _MAX_NODES:
            raise Unfusable(f"fuse: {origin}: the function has over {_MAX_NODES} operations")
        key = name, tuple(inputs), tuple(params.items()), *(var.aval for var in eqn.outvars)
        if outputs := self._known.get(key):
            return outputs
        try:
            outputs = self._translate(eqn, inputs, origin)
        except UnsupportedOperation as reason:
            node = Node(name, {}, inputs, [_value_of(var.aval) for var in eqn.outvars])
            self._nodes.append(node)
            self.refusals[node] = origin, str(reason)
            if eqn.effects:
                self.effects.append(self.refusals[node])
            return node.outputs
        self._known[key] = outputs
        return outputs

    def _translate(self, eqn: _Equation, inputs: list[Value], origin: Origin) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        for atom in (*eqn.invars, *eqn.outvars):
            _check_type(atom.aval)
        outputs = [_value_of(var.aval) for var in eqn.outvars]
        if not eqn.effects and not any(x.size for x in outputs):
            return list(map(self._zeros, outputs))
        match name:
            case "scan":
                return self._scan(eqn, inputs, outputs, origin)
            case "while" if params["cond_jaxpr"].out_avals[0].shape:
                return self._expand(
                    eqn, functools.partial(control.batched_while, params), inputs, origin
                )
            case "while":
                return self._while(params, inputs, outputs, origin)
            case "cond":
                return self._cond(params, inputs, outputs, origin)
            case "pure_callback":
                return self._callback(eqn, inputs, outputs, origin)
            case "custom_linear_solve":
                start = sum(params["const_lengths"][:2])
                consts = inputs[start : start + params["const_lengths"].solve]
                right_side = inputs[sum(params["const_lengths"]) :]
                return self._inline(params["jaxprs"].solve, consts + right_side, origin)
            case "platform_index" | "empty" | "empty2":
                return list(map(self._zeros, outputs))
            case "add_any":
                return [self._accumulate(*inputs)]
        if name in complex_math.FUNCTIONS and outputs[0].dtype.kind == "c":
            return self._expand(
                eqn, complex_math.FUNCTIONS[name], inputs, origin._replace(is_final=True)
            )
        if name in lowering.RULES:
            node = Node(name, params, inputs, outputs)
            if reason := name in lowering.CHECKS and lowering.CHECKS[name](node):
                raise UnsupportedOperation(reason)
            if results := constants.evaluated(node):
                return list(map(self._interned, results))
            simplified = rewrites.simplified(node, self._producers, self._add)
            return [simplified] if simplified else self._append(node)
        if name in EXPANSIONS:
            expansion = functools.partial(EXPANSIONS[name], params)
            return self._expand(eqn, expansion, inputs, origin._replace(is_final=True))
        if "call_hi_primitive" in name:  # JAX knows how to say these in simpler ones.
            return self._expand(
                eqn, functools.partial(eqn.primitive.to_lojax, **params), inputs, origin
            )
        if any(o.primitive is eqn.primitive and o.params == params for o in origin.equations[:-1]):
            raise UnsupportedOperation(_NO_RULE)  # Its eager rule only bound it again.
        return self._expand(eqn, functools.partial(_by_eager_rule, eqn), inputs, origin)

    def _expand(
        self, eqn: _Equation, function: Callable[..., Any], inputs: list[Value], origin: Origin
    ) -> list[Value]:
        types = tuple(jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars)
        key = eqn.primitive, tuple(eqn.params.items()), types
        if key not in self._expanded:
            self._expanded[key] = jax.make_jaxpr(settings.with_standard_promotion(function))(*types)
        return self._inline(self._expanded[key], inputs, origin)

    def _append(self, node: Node) -> list[Value]:
        self._nodes.append(node)
        self._producers.update(dict.fromkeys(node.outputs, node))
        return node.outputs

    def _add(self, name: str, params: Any, inputs: list[Value], like: Value) -> Value:
        return self._append(Node(name, params, inputs, [Value(like.shape, like.dtype)]))[0]

    def _accumulate(self, a: Value, b: Value) -> Value:
        """The gradient of a lookup is an update of zeros. Added to a total, it updates that."""
        for total, term in (a, b), (b, a):
            update = self._producers.get(term)
            if not update or not update.inputs or not self._is_zero(update.inputs[0]):
                continue
            if update.name in ("scatter-add", "scatter_add"):
                return self._add(update.name, update.params, [total, *update.inputs[1:]], total)
            if update.name == "dynamic_update_slice":
                _, window, *starts = update.inputs
                before = self._add("dynamic_slice", {}, [total, *starts], window)
                after = self._add("add", {}, [before, window], window)
                return self._add(update.name, {}, [total, after, *starts], total)
        return self._add("add", {}, [a, b], a)

    def _is_zero(self, x: Value) -> bool:
        producer = self._producers.get(x)
        if producer and producer.name == "broadcast_in_dim":
            x = producer.inputs[0]
        return x.constant is not None and not x.constant.any()

    def _scan(
        self, eqn: _Equation, inputs: list[Value], outputs: list[Value], origin: Origin
    ) -> list[Value]:
        step = eqn.params["jaxpr"]
        consts, carries = scan_counts(eqn)
        arguments = list(map(_value_of, step.in_avals[consts:]))
        body = self.region(step, arguments, origin, inputs[:consts])
        params = {
            "length": eqn.params["length"],
            "reverse": eqn.params["reverse"],
            "carries": carries,
        }
        return self._append(Node("scan", params, inputs[consts:], outputs, [body]))

    def _while(
        self, params: Any, inputs: list[Value], outputs: list[Value], origin: Origin
    ) -> list[Value]:
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]
        arguments = [Value(x.shape, x.dtype) for x in outputs]
        condition = self.region(params["cond_jaxpr"], arguments, origin, inputs[:first])
        body = self.region(params["body_jaxpr"], arguments, origin, inputs[first:second])
        return self._append(Node("while", {}, inputs[second:], outputs, [condition, body]))

    def _cond(
        self, params: Any, inputs: list[Value], outputs: list[Value], origin: Origin
    ) -> list[Value]:
        which, *operands = inputs
        if platforms := params.get("branches_platforms"):
            if None not in platforms:
                raise UnsupportedOperation("platform_dependent needs a default here")
            return self._inline(params["branches"][platforms.index(None)], operands, origin)
        regions = [self.region(branch, [], origin, operands) for branch in params["branches"]]
        return self._append(Node("cond", {}, [which], outputs, regions))

    def _callback(
        self, eqn: _Equation, inputs: list[Value], outputs: list[Value], origin: Origin
    ) -> list[Value]:
        """A callback in a branch is how a library raises an error, as `equinox.error_if` does."""
        if not origin.is_inside("cond"):
            raise UnsupportedOperation("a callback can only raise an error, in a branch of a cond")
        if any(self._producers.get(x) in self.callbacks for x in inputs):
            # It would run only if the one before it returned.
            return [self._add("after_failure", {}, inputs, x) for x in outputs]
        if sum(x.size for x in inputs) > _MAX_RECORDED or any(
            is_key(x.aval.dtype) for x in eqn.invars
        ):
            raise UnsupportedOperation(f"a callback can take {_MAX_RECORDED} numbers, and no keys")
        node = Node("fail", {}, inputs, outputs)
        self.callbacks[node] = eqn
        return self._append(node)


def _check_type(aval: Any) -> None:
    if is_key(aval.dtype):
        if str(aval.dtype) != "key<fry>":
            raise UnsupportedOperation(f"only Threefry keys are translated, not {aval.dtype}")
    elif aval.dtype != jax.dtypes.float0:
        try:
            cpp.stored_type(jnp.dtype(aval.dtype))
        except TypeError:
            raise UnsupportedOperation(f"it has the dtype {aval.dtype}") from None
    if aval.size > _MAX_ELEMENTS:
        raise UnsupportedOperation(f"an array of shape {aval.shape} is too large for one item")


def _by_eager_rule(eqn: _Equation, *operands: jax.Array) -> Any:
    """A library's primitive is often defined in JAX, by the function that runs it eagerly."""
    rule = eqn.primitive.impl
    if eqn.effects:
        raise UnsupportedOperation("a fused function cannot have side effects")
    if getattr(rule, "func", None) is xla.apply_primitive:
        raise UnsupportedOperation(_NO_RULE)
    try:
        return rule(*operands, **eqn.params)
    except Exception as error:  # It may need concrete arrays, or not exist.
        raise UnsupportedOperation(_NO_RULE) from error
