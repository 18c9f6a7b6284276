"""Primitives that are written in simpler JAX. Importing a module registers its expansions."""

from jaxkern._fuse.expansions import (
    complex_math,
    control,
    fourier,
    linalg,
    math,
    random,
    sorting,
    spectral,
    windows,
)
from jaxkern._fuse.expansions.registry import EXPANSIONS, UnsupportedOperation

__all__ = [
    "EXPANSIONS",
    "UnsupportedOperation",
    "complex_math",
    "control",
    "fourier",
    "linalg",
    "math",
    "random",
    "sorting",
    "spectral",
    "windows",
]
