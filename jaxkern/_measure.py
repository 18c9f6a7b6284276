"""Times a function on the device."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxkern._native import platform_of

_SAMPLES = 7
_SAMPLE_SECONDS = 0.02  # Long enough to hide the wait at the end of a sample.
_DISPATCH_SECONDS = 100e-6  # Under this, Python's dispatch may be what is timed.
_CHAIN = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Measurement:
    """What `benchmark` found.

    Attributes:
      seconds: the median time of a call.
      scratch_bytes: the temporary memory that XLA reserves, beyond arguments and results.
      bytes_per_second: the size of the arguments and results, over `seconds`.
    """

    seconds: float
    scratch_bytes: int
    bytes_per_second: float


def benchmark(fn: Callable[..., Any], *args: Any) -> Measurement:
    """Compiles `fn(*args)` with `jax.jit` and times calls that follow each other closely.

    Compilation and transfers are not timed. A call so short that dispatch would hide it is timed
    inside one program that repeats it.

    >>> jk.benchmark(jk.rms_norm, jnp.ones((64, 64))).seconds > 0
    True
    """
    args = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), args)
    compiled = (fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)).lower(*args).compile()
    moved = size_in_bytes((args, compiled(*args)))
    seconds = _seconds_per_call(compiled, args)
    if seconds < _DISPATCH_SECONDS:
        seconds = min(seconds, _seconds_per_call(jax.jit(_chained(fn)), args) / _CHAIN)
    memory = compiled.memory_analysis()
    return Measurement(seconds, memory.temp_size_in_bytes if memory else 0, moved / seconds)


def size_in_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _chained(fn: Callable[..., Any]) -> Callable[..., list[Any]]:
    def chain(*args: Any) -> list[Any]:
        results = []
        for _ in range(_CHAIN):
            # The barrier keeps XLA from merging the calls, or running them side by side.
            args, result = lax.optimization_barrier((args, fn(*args)))
            results.append(result)
        return results

    return chain


def _seconds_per_call(compiled: Callable[..., Any], args: tuple[Any, ...]) -> float:
    # On a CPU, each queued call would get fresh memory, and page faults would be what is timed.
    wait = jax.block_until_ready if platform_of(jax.tree.leaves(args)) == "cpu" else id

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            wait(compiled(*args))
        jax.block_until_ready(compiled(*args))
        return (time.perf_counter() - start) / calls

    sample(1)
    once = sample(1)
    calls = max(1, min(int(_SAMPLE_SECONDS / once), 100))
    return statistics.median(sample(calls) for _ in range(_SAMPLES if once < 0.2 else 3))
