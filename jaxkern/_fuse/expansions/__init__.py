"""Primitives that are written in simpler JAX. Importing a module registers its expansions."""

from jaxkern._fuse.expansions import control, linalg, math, random, sorting, spectral
from jaxkern._fuse.expansions.registry import EXPANSIONS, UnsupportedOperation

__all__ = [
    "EXPANSIONS",
    "UnsupportedOperation",
    "control",
    "linalg",
    "math",
    "random",
    "sorting",
    "spectral",
]
