"""Appends statements to the loop IR, and simplifies and deduplicates them as it goes."""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxkern._fuse import folding, ir
from jaxkern._fuse.ir import BOOL, FALSE, INT, TRUE, Buffer, Compute, Constant, Index, Scalar, Space

Indices = tuple[Index, ...]  # One for each axis.


def ravel(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    offset: Index = 0
    for index, size in zip(indices, shape, strict=True):
        offset = offset * size + index
    return offset


class Scope(NamedTuple):
    """A block, and the scalars that it has defined, by what they compute."""

    block: ir.Block
    known: dict[Hashable, Any]


class Builder:
    def __init__(self, lanes: int) -> None:
        self.prologue: ir.Block = []
        self.body: ir.Block = []
        self._scopes = [Scope(self.body, {})]
        lane = Compute("lane", INT, bounds=(0, lanes - 1))
        self.lane: Index = ir.affine({lane: 1}) if lanes > 1 else 0
        self._of_lane_alone = {lane}
        self._stores: collections.Counter[Buffer] = collections.Counter()
        self._epoch = 0  # A load of what may be written is not reused in a later epoch.

    # Scalars

    def compute(self, op: str, dtype: np.dtype, *operands: Scalar) -> Scalar:
        if folded := folding.fold(op, dtype, *operands):
            return folded
        return self._define(op, dtype, operands, folding.result_bounds(op, dtype, *operands))

    def convert(self, x: Scalar, dtype: np.dtype) -> Scalar:
        return x if x.dtype == dtype else self.compute("convert", dtype, x)

    def select(self, condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
        if condition == TRUE or if_true == if_false:
            return if_true
        if condition == FALSE:
            return if_false
        return self.compute("select", if_true.dtype, condition, if_true, if_false)

    def all(self, conditions: Iterable[Scalar]) -> Scalar:
        every: Scalar = TRUE
        return functools.reduce(functools.partial(self.compute, "and", BOOL), conditions, every)

    def shuffle_xor(self, x: Scalar, bit: int) -> Scalar:
        """The value of `x` in the lane whose number differs in `bit`."""
        return x if isinstance(x, Constant) else self._define("shuffle_xor", x.dtype, (x, bit))

    def once(self, key: Hashable, reads: Iterable[Buffer], build: Callable[[], Scalar]) -> Scalar:
        """`build()`, or what it gave for `key` before, unless what it reads has changed."""
        key = key, self._epoch, *(self._stores[buffer] for buffer in reads)
        if not (scalar := self._find(key)):
            scalar = self._scopes[-1].known[key] = build()
        return scalar

    # Indices

    def divmod(self, index: Index, divisor: int) -> tuple[Index, Index]:
        multiple, rest = ir.split(index, divisor)
        high = ir.bounds_of(rest)[1]
        if high < divisor:
            return multiple, rest
        quotient = self._define("quotient", INT, (rest, divisor), (0, high // divisor))
        remainder = self._define("remainder", INT, (rest, divisor, quotient), (0, divisor - 1))
        return multiple + ir.affine({quotient: 1}), ir.affine({remainder: 1})

    def unravel(self, offset: Index, shape: Sequence[int]) -> Indices:
        indices: list[Index] = []
        for size in reversed(shape[1:]):
            offset, index = self.divmod(offset, size)
            indices.append(index)
        return (offset, *reversed(indices)) if shape else ()

    def clamp(self, index: Index | Scalar, last: int) -> Index:
        """The nearest index from 0 to `last`."""
        if isinstance(index, Constant):
            index = int(index.value)
        elif isinstance(index, Compute) and index.op == "index":
            index = index.operands[0]
        known = ir.bounds_of(index) if isinstance(index, Index) else folding.bounds_of(index)
        low, high = (min(max(end, 0), last) for end in known or (0, last))
        if low == high:
            return low
        if isinstance(index, Index) and known == (low, high):
            return index
        op = "index" if known == (low, high) else "clamp_index"
        return ir.affine({self._define(f"{op}_of", INT, (index, last), (low, high)): 1})

    def in_range(self, index: Index | Scalar, size: int) -> Scalar:
        """Whether `0 <= index < size`."""
        known = ir.bounds_of(index) if isinstance(index, Index) else folding.bounds_of(index)
        if size <= 0 or (known and (known[1] < 0 or known[0] >= size)):
            return FALSE
        if known and known[0] >= 0 and known[1] < size:
            return TRUE
        return self._define("in_range", BOOL, (index, size))

    def to_scalar(self, index: Index) -> Scalar:
        if isinstance(index, int):
            return Constant.of(index, INT)
        return self._define("index", INT, (index,), ir.bounds_of(index))

    # Memory

    def load(self, buffer: Buffer, index: Index = 0) -> Scalar:
        if buffer.contents is not None and isinstance(index, int):
            return Constant.of(buffer.contents.flat[index], buffer.dtype)
        version = None if buffer.is_read_only else (self._stores[buffer], self._epoch)
        key = buffer, index, version
        if not (load := self._find(key)):
            load = self._scopes[-1].known[key] = ir.Load(buffer, index)
            self._append(load)
        return load

    def store(self, buffer: Buffer, value: Scalar, index: Index = 0) -> None:
        self._stores[buffer] += 1
        self._append(ir.Store(buffer, index, value))

    def variable(self, initial: Scalar) -> Buffer:
        """A scalar that may be assigned again."""
        buffer = Buffer((), initial.dtype, Space.REGISTERS)
        self.store(buffer, initial)
        return buffer

    # Control flow

    @contextlib.contextmanager
    def loop(self, count: int | None) -> Iterator[Index]:
        self._epoch += 1  # A store that is built later may have run already.
        loop = ir.Loop(Compute("counter", INT, bounds=(0, (count or 1) - 1)), count, [])
        self._append(loop)
        with self.inside(Scope(loop.body, {})):
            yield ir.affine({loop.counter: 1})

    def break_unless(self, condition: Scalar) -> None:
        self._append(ir.Break(condition))

    @contextlib.contextmanager
    def branch(self, condition: Scalar) -> Iterator[Scope]:
        """Statements that run if `condition` holds. `inside` adds to them later."""
        scope = Scope([], {})
        self._append(ir.If(condition, scope.block))
        with self.inside(scope):
            yield scope

    @contextlib.contextmanager
    def if_below(self, index: Index, limit: int) -> Iterator[Index]:
        """Statements for the lanes whose `index` is below `limit`. It has those bounds there."""
        if ir.bounds_of(index)[1] < limit:
            yield index
            return
        with self.branch(self.in_range(index, limit)):
            yield ir.affine({self._define("narrow", INT, (index,), (0, limit - 1)): 1})

    @contextlib.contextmanager
    def parallel(self) -> Iterator[None]:
        if self.lane != 0:  # A vector that stayed in every lane's registers would displace weights.
            self._epoch += 1
        statement = ir.Parallel([])
        self._append(statement)
        with self.inside(Scope(statement.body, self._scopes[-1].known)):
            yield

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        self._scopes.append(scope)
        yield
        self._scopes.pop()

    def _append(self, statement: ir.Statement) -> None:
        self._scopes[-1].block.append(statement)

    def _find(self, key: Hashable) -> Any:
        for scope in reversed(self._scopes):
            if found := scope.known.get(key):
                return found
        return None

    def _define(
        self,
        op: str,
        dtype: np.dtype,
        operands: tuple[ir.Operand, ...],
        bounds: ir.Bounds | None = None,
    ) -> Compute:
        key = op, dtype, operands, bounds
        if found := self._find(key):
            return found
        result = Compute(op, dtype, operands, bounds)
        scope = self._scopes[-1]
        if isinstance(operands[0], ir.Affine) and self._of_lane_alone.issuperset(
            ir.used_by(result)
        ):
            self._of_lane_alone.add(result)
            scope = Scope(self.prologue, self._scopes[0].known)
        scope.block.append(result)
        scope.known[key] = result
        return result
