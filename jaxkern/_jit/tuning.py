"""Remembers which of a kernel's candidates was fastest."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax

from jaxkern._jit import cache

_winners: dict[str, int] = {}


def is_worthwhile(platform: str) -> bool:
    """The emulator's times say nothing of a GPU's, and a program may be lowered without one."""
    return platform == "cuda" and jax.default_backend() == "gpu"


def winner(key: str, prepare: Callable[[], Callable[[], Mapping[int, float]]]) -> int:
    """The number of the fastest. If that is not known, `prepare()` gives what times each."""
    if key not in _winners and (entry := cache.read(key)):
        _winners[key] = entry[0]
    if key not in _winners:
        has_x64, measure = jax.dtypes.canonicalize_dtype(float).itemsize == 8, prepare()
        # A new thread is outside the current trace and the current mesh.
        with ThreadPoolExecutor(1) as outside:
            times = outside.submit(jax.enable_x64(has_x64)(measure)).result()
        _winners[key] = min(times, key=times.__getitem__)
        cache.write(key, _winners[key])
    return _winners[key]
