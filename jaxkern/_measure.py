"""Times a function on the device."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxkern._primitive.compat import platform_of

_SAMPLES = 7
_SAMPLE_SECONDS = 0.02
_SLOW_SECONDS = 0.2  # A call this long gets three samples.
# Starting a program takes up to 0.1 ms of the host and 0.02 ms of a GPU, which would show here.
_SHORT_SECONDS = 500e-6
_CHAIN = 16  # Calls in a row in one program.
_LOOPS = 32  # Of such a chain, if even that is short.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Measurement:
    """The result of `benchmark`.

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

    Compilation and transfers are not timed. On an accelerator, a call under 0.5 ms is also timed
    inside one program that repeats it, where dispatch does not add to it.

    >>> jk.benchmark(jk.rms_norm, jnp.ones((64, 64))).seconds > 0
    True
    """
    return timer(fn, *args)()


def timer(fn: Callable[..., Any], *args: Any) -> Callable[[], Measurement]:
    """`benchmark`, to be run several times with the same programs."""
    args = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), args)
    lowered = jitted(fn).lower(*args)
    compiled, moved = lowered.compile(), size_in_bytes((args, lowered.out_info))
    memory = compiled.memory_analysis()
    repeated = {loops: jax.jit(_repeated(fn, loops)) for loops in (1, _LOOPS)}

    def measure() -> Measurement:
        seconds = seconds_per_call(compiled, args)
        for loops, program in repeated.items() if _is_accelerated(args) else ():
            if seconds * (_CHAIN if loops > 1 else 1) < _SHORT_SECONDS:
                seconds = min(seconds, seconds_per_call(program, args) / (loops * _CHAIN))
        return Measurement(seconds, memory.temp_size_in_bytes if memory else 0, moved / seconds)

    return measure


def jitted(fn: Callable[..., Any]) -> jax.stages.Wrapped:
    """`jax.jit(fn)`, unless it is jitted already and so has its own options and programs."""
    return fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)


def size_in_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _is_accelerated(args: tuple[Any, ...]) -> bool:
    return platform_of(jax.tree.leaves(args)) != "cpu"


def _repeated(fn: Callable[..., Any], loops: int) -> Callable[..., list[Any]]:
    def chain(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Any]]:
        results = []
        for _ in range(_CHAIN):
            # The barrier keeps XLA from merging the calls, or running them side by side.
            args, result = lax.optimization_barrier((args, fn(*args)))
            results.append(result)
        return args, results

    def loop(*args: Any) -> list[Any]:
        return lax.fori_loop(0, loops - 1, lambda _, state: chain(state[0]), chain(args))[1]

    return loop


def seconds_per_call(compiled: Callable[..., Any], args: tuple[Any, ...]) -> float:
    def waited_for(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(compiled(*args))
        return (time.perf_counter() - start) / calls

    waited_for(1)
    once = waited_for(1)
    if once >= _SLOW_SECONDS:
        return statistics.median([once, waited_for(1), waited_for(1)])
    calls = max(1, min(int(_SAMPLE_SECONDS / once), 100))
    if _is_accelerated(args):
        return statistics.median(_queued_samples(compiled, args, calls))
    # On a CPU, each queued call would get fresh memory, and page faults would be what is timed.
    return statistics.median(waited_for(calls) for _ in range(_SAMPLES))


# A scalar that is ready once its argument is, and that does not keep the argument's memory.
_after = jax.jit(lambda result: 0, keep_unused=True)


def _queued_samples(compiled: Callable[..., Any], args: tuple[Any, ...], calls: int) -> list[float]:
    """The time per call in each sample. A sample is the time between the ends of two batches.

    The device always has a batch queued. So the time that the host takes to wake from a wait,
    over a millisecond on some virtual machines, delays both ends of a sample and cancels.
    """

    def queue_batch() -> jax.Array:
        for _ in range(calls - 1):
            compiled(*args)
        return _after(compiled(*args))

    queued, ends = queue_batch(), []
    for _ in range(_SAMPLES + 1):
        running, queued = queued, queue_batch()
        jax.block_until_ready(running)
        ends.append(time.perf_counter())
    jax.block_until_ready(queued)
    return [(end - start) / calls for start, end in itertools.pairwise(ends)]
