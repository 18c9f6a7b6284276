"""Passes Flax's NNX objects to a traced function, and brings back what it changes in them.

As pytrees, a variable that two layers share would become two. So they travel as one NNX graph.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands in the arguments for one of the graph's objects."""

    index: int


def split(tree: Any) -> tuple[list[Any], Any]:
    """The NNX objects in a pytree, and a pytree with none that `merge` takes."""
    nnx, nodes = sys.modules.get("flax.nnx"), []

    def is_node(x: Any) -> bool:
        return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)

    def taken(x: Any) -> Any:
        if not is_node(x):
            return x
        nodes.append(x)
        return _Slot(len(nodes) - 1)

    rest = jax.tree.map(taken, tree, is_leaf=is_node)
    return nodes, (rest, nnx.split(nodes) if nnx and nodes else None)


def merge(parts: Any) -> tuple[Any, Callable[[], Any]]:
    """The pytree again, and a function that gives the state that has changed or is new since."""
    rest, graph = parts
    if graph is None:
        return rest, lambda: None
    nnx = sys.modules["flax.nnx"]
    nodes = nnx.merge(*graph)
    before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(graph[1])}

    def is_changed(path: Any, x: Any) -> bool:
        return path not in before or [*map(id, before[path])] != [*map(id, jax.tree.leaves(x))]

    tree = jax.tree.map(lambda x: nodes[x.index] if isinstance(x, _Slot) else x, rest)
    return tree, lambda: nnx.state(nodes, is_changed)


def update(nodes: list[Any], changes: Any) -> None:
    if changes:
        sys.modules["flax.nnx"].update(nodes, changes)
