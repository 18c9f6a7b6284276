"""Times a kernel against plain JAX, for the examples."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk

ON_GPU = jax.default_backend() == "gpu"


@functools.cache
def copy_rate() -> float:
    """The memory bandwidth in bytes per second, as XLA's float32 add reaches it."""
    return jk.benchmark(jnp.add, jnp.ones(2**29), jnp.zeros(2**29)).bytes_per_second


def normal(*shape: int, dtype: Any = jnp.float32, seed: int = 0) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def compare(
    label: str,
    ours: Callable[..., Any],
    plain: Sequence[Callable[..., Any]],
    *args: Any,
    tolerance: float = 1e-5,
) -> None:
    """Checks that all the functions agree, and prints our time beside the fastest plain one."""
    ours, plain = jax.jit(ours), [jax.jit(function) for function in plain]
    results = jax.tree.leaves(ours(*args))
    for function in plain:
        for got, expected in zip(results, jax.tree.leaves(function(*args)), strict=True):
            got, expected = got.astype(jnp.float32), expected.astype(jnp.float32)
            if not jnp.abs(got - expected).max() <= tolerance * jnp.abs(expected).max():
                raise AssertionError(f"{label} differs from plain JAX")
    measured = jk.benchmark(ours, *args)
    best = min(jk.benchmark(function, *args).seconds for function in plain)
    where = (
        f"{measured.bytes_per_second / copy_rate():.0%} of the copy rate" if ON_GPU else "emulated"
    )
    print(
        f"{label}: {measured.seconds * 1e3:.3f} ms, plain JAX {best * 1e3:.3f} ms "
        f"({best / measured.seconds:.2f}x), {where}",
        flush=True,
    )


def print_times(
    label: str, ours: Callable[..., Any], plain: Callable[..., Any], *args: Any
) -> None:
    """Prints both times, for functions whose results need not agree to the last digits."""
    our_ms, plain_ms = (1e3 * jk.benchmark(function, *args).seconds for function in (ours, plain))
    print(f"{label}: {our_ms:.3f} ms, plain JAX {plain_ms:.3f} ms ({plain_ms / our_ms:.2f}x)")
