"""Puts adapters in place of libraries' functions, only for a function that is being traced."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxkern._accelerate.findings import Mismatch
from jaxkern._primitive import settings
from jaxkern._primitive.explain import remark

_Function = Callable[..., Any]
Normal = Callable[..., np.ndarray]


@dataclasses.dataclass(frozen=True)
class Adapter:
    """`replacement` stands in for the function `name` of `module`, if that has been imported.

    Attributes:
      kind, op: as in a `Rewrite`.
      name: "Class.method" for a method.
      replacement: raises `Mismatch` for a call that it cannot take.
      trial: calls either function on small arrays, which its second argument draws from a shape.
    """

    kind: str
    op: str
    module: str
    name: str
    replacement: _Function
    trial: Callable[[_Function, Normal], Any]

    @property
    def place(self) -> tuple[Any, str]:
        """The module or class that holds the function, or None, and its name there."""
        *classes, name = self.name.split(".")
        owner = sys.modules.get(self.module)
        for part in classes:
            owner = getattr(owner, part, None)
        return (owner if name in getattr(owner, "__dict__", ()) else None), name


# It is local to a thread and part of jit's cache key, so no other caller gets an adapter.
_active = jax.make_user_context(())
_lock = threading.Lock()
_users = collections.Counter[Adapter]()


@contextlib.contextmanager
def standing_in(adapters: Sequence[Adapter]) -> Iterator[None]:
    present = tuple(x for x in adapters if x.place[0])
    with contextlib.ExitStack() as stack:
        for adapter in present:
            stack.enter_context(_installed(adapter))
        stack.enter_context(_active(present))
        yield


@contextlib.contextmanager
def _installed(adapter: Adapter) -> Iterator[None]:
    owner, name = adapter.place
    with _lock:
        if not _users[adapter]:
            setattr(owner, name, _switch(adapter, vars(owner)[name]))
        _users[adapter] += 1
    try:
        yield
    finally:
        with _lock:
            _users[adapter] -= 1
            if not _users[adapter]:
                setattr(owner, name, vars(owner)[name].__wrapped__)


def _switch(adapter: Adapter, original: _Function) -> _Function:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        if adapter not in _active.value:
            return original(*args, **kwargs)
        try:
            if difference := _difference(adapter, original):
                raise Mismatch(difference)
            result, outcome = adapter.replacement(*args, **kwargs), f"becomes {adapter.op}"
        except Mismatch as reason:
            result, outcome = original(*args, **kwargs), f"is left alone, because {reason}"
        leaves, structure = jax.tree.flatten(result)
        line = f"accelerate: {adapter.kind} at {adapter.module}.{adapter.name} {outcome}"
        return jax.tree.unflatten(structure, [remark(line, leaves[0]), *leaves[1:]])

    return function


@functools.cache
def _difference(adapter: Adapter, original: _Function) -> str | None:
    """Libraries change, so an adapter must first give what the installed function gives."""

    def parameters(function: _Function) -> list[tuple[str, Any]]:
        return [(x.name, x.default) for x in inspect.signature(function).parameters.values()]

    def results(function: _Function) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        with jax.default_matmul_precision("highest"), settings.implementation("reference"):
            run = jax.jit(
                lambda: adapter.trial(
                    function, lambda *shape: rng.standard_normal(shape, np.float32)
                )
            )
            return jax.tree.leaves(jax.device_get(run()))

    if parameters(original) != parameters(adapter.replacement):
        return "this release of it has other parameters"
    with ThreadPoolExecutor(1) as thread:  # It is outside this trace, and has no mesh.
        try:
            pairs = zip(*thread.map(results, [original, adapter.replacement]), strict=True)
            for expected, found in pairs:
                np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)
        except Exception:
            return "this release of it gives other results"
    return None
