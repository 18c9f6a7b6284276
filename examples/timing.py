"""Times a kernel beside plain JAX, for the examples."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk

ON_GPU = jax.default_backend() == "gpu"


@functools.cache
def copy_rate() -> float:
    """Bytes a second of XLA's float32 add, which is all that the memory can give."""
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
    for function in plain:
        for got, expected in zip(
            *(jax.tree.leaves(f(*args)) for f in (ours, function)), strict=True
        ):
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


def race(label: str, ours: Callable[..., Any], plain: Callable[..., Any], *args: Any) -> None:
    """Prints both times, for functions whose results need not agree to the last digits."""
    mine, theirs = (jk.benchmark(function, *args).seconds for function in (ours, plain))
    print(f"{label}: {mine * 1e3:.3f} ms, plain JAX {theirs * 1e3:.3f} ms ({theirs / mine:.2f}x)")
