"""Finds the user's own line for an equation, which may be deep inside a library."""

import os
import sysconfig
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util

from jaxkern._jaxpr import JaxprEqn

_JAX_FOLDER = os.path.dirname(jax.__file__)
_LIBRARY_FOLDERS = (
    _JAX_FOLDER,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(sysconfig.get_path(kind) for kind in ("purelib", "platlib", "stdlib")),
)


class Origin(NamedTuple):
    """The equations that lead to a node, outermost first.

    Attributes:
      is_final: whether what lies further in is jaxkern's own expansion of the last equation.
    """

    equations: tuple[JaxprEqn, ...] = ()
    is_final: bool = False

    def enter(self, eqn: JaxprEqn) -> "Origin":
        return self if self.is_final else Origin((*self.equations, eqn))

    def is_inside(self, primitive: str) -> bool:
        return any(eqn.primitive.name == primitive for eqn in self.equations[:-1])

    def __str__(self) -> str:
        line = None
        for eqn in self.equations:
            line = _own_line(eqn) or line
            # A library traces its functions once, so a line inside one may be an earlier caller's.
            if eqn.primitive.name == "jit" and _is_from_a_library(eqn):
                break
        line = line or source_info_util.summarize(self.equations[0].source_info)
        return f"{self.equations[-1].primitive.name} at {line}"


def _own_line(eqn: JaxprEqn) -> str | None:
    traceback: Any = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if not frame.file_name.startswith(_LIBRARY_FOLDERS):
            return f"{frame.file_name}:{frame.line_num} ({frame.function_name})"
    return None


def _is_from_a_library(jit: JaxprEqn) -> bool:
    where = jit.params["jaxpr"].jaxpr.debug_info.func_src_info
    return where.partition(" at ")[2].startswith(_LIBRARY_FOLDERS)
