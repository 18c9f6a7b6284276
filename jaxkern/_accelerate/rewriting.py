"""Runs a jaxpr with the patterns' rewrites in place of what they match."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax

from jaxkern import _jaxpr
from jaxkern._accelerate.findings import Context, Miss, Rewrite
from jaxkern._accelerate.graph import Graph, Node, Value, depends_on
from jaxkern._accelerate.matrices import in_dtype, suits
from jaxkern._accelerate.patterns import PATTERNS
from jaxkern._ops.quantized.quantized import Quantized, has_quantized
from jaxkern._primitive import sharding


class Rewriter:
    """`report` counts the lines that `explain` prints, for the programs that have been run."""

    def __init__(self, skip: Collection[str]) -> None:
        self.skip = skip
        self.report = collections.Counter[str]()

    def run(self, context: Context, closed: _jaxpr.ClosedJaxpr, *arguments: Any) -> list[Any]:
        """An argument may be a `Quantized`, and so may a result that is one of those."""
        graph = Graph(closed, {i for i, x in enumerate(arguments) if isinstance(x, Quantized)})
        arrays = dict(zip(graph.arguments, arguments, strict=True))

        def read(value: Value) -> Any:
            return arrays.get(value, value.given)

        for step in self.steps(graph, context):
            operands = [self._operand(step, i, read(x)) for i, x in enumerate(step.inputs)]
            node = step.node if isinstance(step, Rewrite) else step
            with _jaxpr.in_place_of(*node.nesting), node.eqn.ctx.manager:
                if isinstance(step, Rewrite):
                    results = _conformed(step, *operands)
                else:
                    results = self._bind(step, operands, context)
            # A call may return one of its arguments, or a value that is replaced.
            arrays.update(
                {x: y for x, y in zip(step.outputs, results, strict=True) if x not in arrays}
            )
        return list(map(read, graph.results))

    def steps(self, graph: Graph, context: Context) -> list[Node | Rewrite]:
        findings = list(self._findings(graph, context))
        steps = _schedule(graph, [x for x in findings if isinstance(x, Rewrite)])
        made = set(steps)  # A matmul that is part of a larger match is not.
        for found in findings:
            heading = f"{found.kind} at {found.node.line}"
            if isinstance(found, Miss):
                self.report[f"{heading} is left alone, because {found.reason}"] += 1
            elif found in made:
                self.report[f"{heading} becomes {found.op}"] += 1
        return steps

    def _operand(self, step: Node | Rewrite, position: int, x: Any) -> Any:
        """Widens a quantised weight that the step cannot take."""
        if not isinstance(x, Quantized):
            return x
        if isinstance(step, Rewrite):
            node, is_taken = step.node, suits(x, step.matrices.get(step.inputs[position]))
        else:
            node, is_taken = (
                step,
                step.keeps_weight or bool(_jaxpr.bodies_reading(step.eqn, position)),
            )
        if is_taken:
            return x
        self.report[f"a quantised weight is written out for {node.name} at {node.line}"] += 1
        return _widened(x, step.inputs[position].aval)

    def _bind(self, node: Node, operands: Sequence[Any], context: Context) -> Sequence[Any]:
        if node.keeps_weight and has_quantized(*operands):
            return [in_dtype(operands[0], node.output.dtype)]
        if not (_has_candidates(node) or has_quantized(*operands)):
            return _jaxpr.bind_equation(node.eqn, operands)
        context = inside(node, context)

        def evaluate(body: _jaxpr.ClosedJaxpr, *arguments: Any) -> list[jax.Array]:
            return list(map(_widened, self.run(context, body, *arguments), body.out_avals))

        rebind = _jaxpr.with_pytrees if has_quantized(*operands) else _jaxpr.with_bodies
        return rebind(node.eqn, operands, evaluate)

    def _findings(self, graph: Graph, context: Context) -> Iterator[Rewrite | Miss]:
        for node in graph.nodes:
            for pattern in PATTERNS.get(node.name, ()):
                for found in pattern(node, context):
                    if found.kind in self.skip:
                        continue
                    reason = _obstacle(found) if isinstance(found, Rewrite) else None
                    yield Miss(found.kind, found.node, reason) if reason else found


def inside(node: Node, context: Context) -> Context:
    """The context of a node's bodies."""
    repeats = _jaxpr.is_loop(node.eqn) or _jaxpr.is_checkpoint(node.eqn)
    return dataclasses.replace(context, may_repeat=context.may_repeat or repeats)


def _widened(x: Any, aval: Any) -> jax.Array:
    if not isinstance(x, Quantized):
        return x
    return sharding.vary_as(sharding.conform(x.dequantize().astype(aval.dtype), aval), aval)


def _conformed(rewrite: Rewrite, *operands: Any) -> Sequence[jax.Array]:
    """Its results, with the types of the values that they replace."""
    results = []
    for x, value in zip(rewrite.run(*operands), rewrite.outputs, strict=True):
        x = sharding.conform(x.astype(value.dtype), value.aval)
        results.append(sharding.vary_as(x, value.aval))
    return results


def _obstacle(rewrite: Rewrite) -> str | None:
    if any(depends_on(rewrite.inputs, value.node) for value in rewrite.outputs if value.node):
        return "one of its results decides another"
    try:
        with rewrite.node.eqn.ctx.manager:
            jax.make_jaxpr(functools.partial(_conformed, rewrite))(
                *(x.aval for x in rewrite.inputs)
            )
    except Exception as error:  # Such as a reshape that an Explicit mesh cannot follow.
        return f"{rewrite.op} cannot take it: {str(error).partition(chr(10))[0]}"
    return None


def _has_candidates(node: Node) -> bool:
    """Whether a pattern might match in its body. An inlined call was searched already."""
    if not _jaxpr.has_body(node.eqn) or _jaxpr.is_plain_call(node.eqn):
        return False
    return any(eqn.primitive.name in PATTERNS for eqn in _jaxpr.nested_equations(node.eqn))


def _schedule(graph: Graph, rewrites: Sequence[Rewrite]) -> list[Node | Rewrite]:
    """The steps in an order to run them. A `jit` in which nothing changes stays one step.

    JAX then need not differentiate and lower it again for each call.
    """
    # Where two replace the same value, the later one wins. A layer may be part of a larger match.
    ranks = {"activation": 0, "linear": 1}
    rewrites = sorted(rewrites, key=lambda rewrite: ranks.get(rewrite.kind, 2))
    replaced = {value: rewrite for rewrite in rewrites for value in rewrite.outputs}
    needed = graph.needed_nodes(lambda x: replaced[x].inputs if x in replaced else None)
    changed = {*graph.nodes} - {*needed} | {node for node in needed if _has_candidates(node)}
    for rewrite in rewrites:
        changed |= {x.node for x in (*rewrite.inputs, *rewrite.outputs) if x.node}
    opened = {call for node in changed for call in node.calls}
    opened |= {
        call for node in needed for call in node.calls if any(x.is_weight for x in call.inputs)
    }

    def step_of(node: Node) -> Node:
        return next((call for call in node.calls if call not in opened), node)

    def maker(value: Value) -> Node | Rewrite | None:
        return replaced.get(value) or (value.node and step_of(value.node))

    # Each step comes as early as in the program, unless a rewrite needs it before that.
    steps: dict[Node | Rewrite, None] = {}
    last = filter(None, map(maker, graph.results))
    pending = [*map(step_of, needed), *last][::-1]
    while pending:
        makers = filter(None, map(maker, pending[-1].inputs))
        if missing := [step for step in makers if step not in steps]:
            pending += missing
        else:
            steps[pending.pop()] = None
    return list(steps)
