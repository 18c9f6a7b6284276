"""Simplifies an operation whose result follows from constants, or from the bounds of integers.

Its purpose is to make indices and masks constant, so that arrays stay in registers. It also drops a
sum with zero, which the C++ compiler must keep for the sign of a zero, and XLA does not.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxkern._fuse.cpp import kind_of
from jaxkern._fuse.ir import FALSE, TRUE, Bounds, Compute, Constant, Load, Scalar

_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
# Each is correctly rounded, or exact.
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **{name: _ON_INTEGERS[name] for name in ("add", "sub", "mul", "neg", "abs")},
    "div": np.divide,
    "sqrt": np.sqrt,
    "square": np.square,
}
_ON_NATURAL_NUMBERS = {"div": operator.floordiv, "rem": operator.mod}


def fold(op: str, dtype: np.dtype, *operands: Scalar) -> Scalar | None:
    """A constant or an operand that equals the result, if there is one."""
    values = [x.value for x in operands if isinstance(x, Constant)]
    if len(values) == len(operands):
        return _evaluate(op, dtype, values)
    if op in _COMPARISONS:
        return _compare_bounds(op, *operands)
    if op in ("add", "mul", "and", "or") and values:
        other = next(x for x in operands if not isinstance(x, Constant))
        if op in ("add", "mul"):
            return other if values[0] == (op == "mul") else None
        if kind_of(dtype) == "b":
            return other if values[0] == (op == "and") else Constant.of(values[0], dtype)
    return None


def bounds_of(x: Scalar) -> Bounds | None:
    if isinstance(x, Constant) and kind_of(x.dtype) == "i":
        return int(x.value), int(x.value)
    if isinstance(x, Load):
        return x.buffer.bounds
    return x.bounds if isinstance(x, Compute) else None


def result_bounds(op: str, dtype: np.dtype, *operands: Scalar) -> Bounds | None:
    """For arithmetic, and the operations that choose an operand, as the search for a pivot does."""
    if op not in ("select", "min", "max", "convert", "add", "sub", "mul") or kind_of(dtype) != "i":
        return None
    choices = operands[1:] if op == "select" else operands
    known = [bounds for bounds in map(bounds_of, choices) if bounds]
    if len(known) < len(choices):
        return None
    if op in ("add", "sub", "mul"):
        corners = list(itertools.starmap(getattr(operator, op), itertools.product(*known)))
        low, high = min(corners), max(corners)
    else:
        lows, highs = zip(*known, strict=True)
        low = max(lows) if op == "max" else min(lows)
        high = min(highs) if op == "min" else max(highs)
    return (low, high) if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max else None


def _evaluate(op: str, dtype: np.dtype, values: list[Any]) -> Constant | None:
    is_exact = kind_of(values[0].dtype) in "bi"
    with np.errstate(all="ignore"):
        if op in _COMPARISONS:
            return Constant.of(_COMPARISONS[op](*values), dtype)
        if op == "convert" and (is_exact or kind_of(values[0].dtype) == kind_of(dtype) == "f"):
            return Constant.of(np.asarray(values[0]).astype(dtype), dtype)
        if op in _ON_INTEGERS and is_exact:
            return Constant.of(_ON_INTEGERS[op](*values), dtype)
        if op in _ON_NATURAL_NUMBERS and is_exact and values[0] >= 0 and values[1] > 0:
            return Constant.of(_ON_NATURAL_NUMBERS[op](*values), dtype)
        if op in _ON_FLOATS and kind_of(values[0].dtype) == "f":
            return Constant.of(_ON_FLOATS[op](*values), dtype)
    return None


def _compare_bounds(op: str, a: Scalar, b: Scalar) -> Constant | None:
    first, second = bounds_of(a), bounds_of(b)
    if not first or not second:
        return None
    low, high = first[0] - second[1], first[1] - second[0]  # Of a - b.
    outcomes = {_COMPARISONS[op](x, 0) for x in (low, high, min(max(0, low), high))}
    return None if len(outcomes) > 1 else TRUE if outcomes.pop() else FALSE
