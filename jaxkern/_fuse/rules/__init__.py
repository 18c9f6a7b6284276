"""The rules that lower each kind of node. Importing a module registers its rules."""

from jaxkern._fuse.rules import control, elementwise, indexing, reductions, shapes

__all__ = ["control", "elementwise", "indexing", "reductions", "shapes"]
