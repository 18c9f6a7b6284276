"""Calls a long math function, where a kernel would otherwise inline it many times.

Each copy has branches and loops, and the compiler's time grows with the square of their number.
"""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxkern._fuse import cost, cpp, ir

_MAX_COPIES = 24
_LONG = 20  # Instructions.


class Function(NamedTuple):
    op: str
    result: np.dtype
    operands: tuple[np.dtype, ...]

    @staticmethod
    def of(compute: ir.Compute) -> "Function":
        types = (ir.INT if isinstance(x, ir.Index) else x.dtype for x in compute.operands)
        return Function(compute.op, compute.dtype, tuple(types))

    @property
    def is_long(self) -> bool:
        if self.op not in cpp.PRIMITIVES:
            return self.op == "threefry"
        instructions = cost.instructions_of(self.op)
        return instructions >= _LONG or (instructions > 1 and self.result == np.float64)


def names_for(body: ir.Block) -> dict[Function, str]:
    """The functions to call, each with its name."""
    counts = collections.Counter(Function.of(x) for x in ir.walk(body) if isinstance(x, ir.Compute))
    chosen = (x for x, count in counts.items() if count > _MAX_COPIES and x.is_long)
    return {function: f"{function.op}_{i}" for i, function in enumerate(chosen)}


def definitions(names: Mapping[Function, str]) -> Iterator[str]:
    for (op, result, operands), name in names.items():
        arguments, kind = [f"x{i}" for i in range(len(operands))], cpp.scalar_type(result)
        parameters = (f"{cpp.scalar_type(t)} {x}" for t, x in zip(operands, arguments, strict=True))
        body = str(cpp.formula(op, operands[0])).format(*arguments, type=kind)
        head = f"static __attribute__((noinline)) {kind} {name}({', '.join(parameters)})"
        yield f"{head} {{ return {body}; }}"
