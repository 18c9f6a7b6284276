"""Compares results with float64 ones."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._measure import jitted

# By bits of mantissa: a few roundings in 16 bits, where sums are wider; else a long computation's.
_TOLERANCES = {7: 2**-5, 10: 2**-8, 23: 3e-5, 52: 1e-11}


def tolerance_for(arrays: Iterable[Any]) -> float:
    bits = [jnp.finfo(x.dtype).nmant for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]
    return max((_TOLERANCES.get(n, 2.0 ** (2 - n)) for n in bits), default=0.0)


def widened(x: Any) -> np.ndarray:
    """A NumPy copy, in double precision if it is inexact."""
    x = np.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return x.astype(np.complex128)
    return x.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x


def in_float64(fn: Callable[..., Any], *args: Any) -> Any:
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        device = jax.local_devices()[0]
    with jax.enable_x64(True), jax.default_device(device):
        return jax.device_get(jitted(fn)(*jax.tree.map(widened, args)))


def assert_close(actual: Any, expected: Any, tolerance: float, context: str = "") -> None:
    """Compares two pytrees in norm and element by element. Infinities and NaNs must match.

    An element may be off by `tolerance` times its own size plus the array's typical size, so the
    test is as strict for a tiny gradient as for a large one.
    """
    trees = [jax.tree.structure(actual), jax.tree.structure(expected)]
    if len(set(trees)) > 1:
        raise AssertionError(f"{context}: got {trees[0]}, expected {trees[1]}")
    leaves = jax.tree.leaves_with_path(actual)
    for (path, got), wanted in zip(leaves, jax.tree.leaves(expected), strict=True):
        if problem := _difference(widened(got), widened(wanted), tolerance):
            raise AssertionError(f"{context}: result{jax.tree_util.keystr(path)} {problem}")


def _difference(got: np.ndarray, wanted: np.ndarray, tolerance: float) -> str | None:
    if got.shape != wanted.shape:
        return f"has shape {got.shape}, expected {wanted.shape}"
    if got.size == 0:
        return None
    wrong = got != wanted
    error = size = np.zeros(())
    if wanted.dtype.kind in "fc":
        both_finite = np.isfinite(got) & np.isfinite(wanted)
        error = np.abs(np.where(both_finite, got, 0) - np.where(both_finite, wanted, 0))
        size = np.abs(np.where(both_finite, wanted, 0))
        too_far = error > tolerance * (size + np.sqrt(np.mean(size**2)))
        wrong = np.where(both_finite, too_far, wrong & ~(np.isnan(got) & np.isnan(wanted)))
    if wrong.any():
        index = tuple(map(int, np.argwhere(wrong)[0]))
        return (
            f"is {got[index]} at {index}, expected {wanted[index]}; {wrong.sum()} of {wrong.size} "
            f"elements are outside the tolerance {tolerance:.1e}"
        )
    if np.linalg.norm(error) > tolerance * np.linalg.norm(size):
        relative = np.linalg.norm(error) / np.linalg.norm(size)
        return f"has a relative error of {relative:.1e} in norm, over the tolerance {tolerance:.1e}"
    return None
