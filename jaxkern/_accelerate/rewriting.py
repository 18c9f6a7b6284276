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
from jaxkern._accelerate.patterns import PATTERNS
from jaxkern._primitive import sharding


class Rewriter:
    """`report` counts the lines that `explain` prints, for the programs that have been run."""

    def __init__(self, skip: Collection[str]) -> None:
        self.skip = skip
        self.report = collections.Counter[str]()

    def run(self, context: Context, closed: _jaxpr.ClosedJaxpr, *arguments: Any) -> list[jax.Array]:
        graph = Graph(closed)
        rewrites = list(self._rewrites(graph, context))
        arrays = dict(zip(graph.arguments, arguments, strict=True))

        def read(value: Value) -> Any:
            return arrays.get(value, value.given)

        for step in _schedule(graph, rewrites):
            operands = list(map(read, step.inputs))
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

    def _bind(self, node: Node, operands: Sequence[Any], context: Context) -> Sequence[jax.Array]:
        if not _has_candidates(node):
            return _jaxpr.bind_equation(node.eqn, operands)
        if _jaxpr.is_loop(node.eqn) or _jaxpr.is_checkpoint(node.eqn):
            context = dataclasses.replace(context, may_repeat=True)
        return _jaxpr.with_bodies(node.eqn, operands, functools.partial(self.run, context))

    def _rewrites(self, graph: Graph, context: Context) -> Iterator[Rewrite]:
        for node in graph.nodes:
            for pattern in PATTERNS.get(node.name, ()):
                for found in pattern(node, context):
                    if found.kind in self.skip:
                        continue
                    if isinstance(found, Rewrite) and (reason := _obstacle(found)):
                        found = Miss(found.kind, found.node, reason)
                    heading = f"{found.kind} at {found.node.line}"
                    if isinstance(found, Miss):
                        self.report[f"{heading} is left alone, because {found.reason}"] += 1
                    else:
                        self.report[f"{heading} becomes {found.op}"] += 1
                        yield found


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
    replaced = {value: rewrite for rewrite in rewrites for value in rewrite.outputs}
    needed = graph.needed_nodes(lambda x: replaced[x].inputs if x in replaced else None)
    changed = {*graph.nodes} - {*needed} | {node for node in needed if _has_candidates(node)}
    for rewrite in rewrites:
        changed |= {x.node for x in (*rewrite.inputs, *rewrite.outputs) if x.node}
    opened = {call for node in changed for call in node.calls}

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
