"""What a peer is."""

import dataclasses
import importlib.util
from collections.abc import Callable
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Peer:
    """Another library's way to compute a workload.

    Attributes:
      package: the name by which the library is imported.
      function: takes and returns what the workload's own function does, as JAX arrays.
      uses_torch: whether it runs through `torch_calls.call`. Otherwise it is jitted.
      tolerance: of the comparison, where the workload's own is too tight.
      to_layout: maps the workload's arguments to those of a jitted `function`. It is not timed.
      from_layout: maps its result back, and is not timed either.
    """

    name: str
    package: str
    function: Callable[..., Any]
    uses_torch: bool = True
    needs_gpu: bool = True
    tolerance: float | None = None
    to_layout: Callable[..., tuple[Any, ...]] = lambda *args: args
    from_layout: Callable[[Any], Any] = lambda result: result

    @property
    def is_available(self) -> bool:
        if self.needs_gpu and jax.default_backend() != "gpu":
            return False
        return importlib.util.find_spec(self.package) is not None

    def transformed(self, transform: Callable[..., Any]) -> "Peer":
        return dataclasses.replace(self, function=transform(self.function))
