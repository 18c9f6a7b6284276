"""Passes the leaves of a pytree that are not arrays through JAX's transformations."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Any
    kind: type  # Tells True from 1.


def wrapped(tree: Any, is_data: Callable[[Any], bool]) -> Any:
    return jax.tree.map(lambda x: x if is_data(x) else _Static(x, type(x)), tree)


def unwrapped(tree: Any) -> Any:
    def is_static(x: Any) -> bool:
        return isinstance(x, _Static)

    return jax.tree.map(lambda x: x.value if is_static(x) else x, tree, is_leaf=is_static)
