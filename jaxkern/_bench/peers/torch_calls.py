"""Calls PyTorch from JAX code that runs eagerly, and records each call so that it can be timed.

A peer is thus checked under the same `jax.vjp` as jaxkern. Whatever it does in JAX, such as a
transpose to its library's layout, is not timed.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._measure import seconds_per_call

_PROFILED_CALLS = 10
_recordings: list[list["Call"]] = []


def to_torch(x: jax.Array) -> Any:
    """A copy, since some peers write to their operands."""
    import torch

    return torch.from_dlpack(x).clone()


def _to_jax(tensor: Any) -> jax.Array:
    return jnp.from_dlpack(tensor.detach().contiguous().clone())  # JAX cannot copy on a GPU.


@dataclasses.dataclass
class Call:
    function: Callable[..., Any]
    inputs: list[Any]
    cotangents: list[Any] = dataclasses.field(default_factory=list)

    def forward(self) -> Any:
        return self.function(*self.inputs)

    def backward(self, outputs: Any) -> Any:
        import torch

        leaves = jax.tree.leaves(outputs)
        return torch.autograd.grad(leaves, self.inputs, self.cotangents, retain_graph=True)

    def seconds(self, backward_only: bool) -> float:
        """The time of the passes that were recorded."""
        if not self.cotangents:
            return _seconds(self.forward)
        if not backward_only:
            return _seconds(lambda: self.backward(self.forward()))
        outputs = self.forward()
        return _seconds(lambda: self.backward(outputs))


@contextlib.contextmanager
def recording() -> Iterator[list[Call]]:
    import torch._functorch.config

    _recordings.append([])
    try:
        # With donated buffers, a compiled backward pass could run only once.
        with torch._functorch.config.patch(donated_buffer=False):
            yield _recordings[-1]
    finally:
        _recordings.pop().clear()
        torch.compiler.reset()  # After 8 shapes, torch.compile would stop compiling a function.
        torch.cuda.empty_cache()


def call(function: Callable[..., Any], *floats: jax.Array) -> Any:
    """`function` of the arrays as tensors. JAX's gradient of it is PyTorch's."""
    recorded, outputs = Call(function, []), None
    _recordings[-1].append(recorded)

    def run(floats: tuple[jax.Array, ...], requires_grad: bool) -> Any:
        nonlocal outputs
        recorded.inputs = [to_torch(x).requires_grad_(requires_grad) for x in floats]
        outputs = recorded.forward()
        return jax.tree.map(_to_jax, outputs)

    def backward(_: None, cotangents: Any) -> tuple[jax.Array, ...]:
        recorded.cotangents = list(map(to_torch, jax.tree.leaves(cotangents)))
        return tuple(map(_to_jax, recorded.backward(outputs)))

    bridged = jax.custom_vjp(lambda *floats: run(floats, False))
    bridged.defvjp(lambda *floats: (run(floats, True), None), backward)
    return bridged(*floats)


def _seconds(run: Callable[[], Any]) -> float:
    """On a GPU it sums the kernels' times, so that Python's overhead does not count."""
    import torch

    if jax.default_backend() == "cpu":
        return seconds_per_call(run, ())
    run()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_PROFILED_CALLS):
            run()
        torch.cuda.synchronize()
    microseconds = sum(event.device_time_total for event in profile.key_averages())
    if not microseconds:
        raise RuntimeError("PyTorch's profiler saw no kernel")
    return microseconds / _PROFILED_CALLS / 1e6
