"""The loop IR: typed scalars in static single assignment form, inside structured control flow.

All lanes of an item run the same statements. Outside a `Parallel` they compute the same values.
"""

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

BOOL = np.dtype(bool)
INT = np.dtype(np.int32)
Bounds = tuple[int, int]  # The least and the greatest value.

_serial_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class Constant:
    dtype: np.dtype
    data: bytes  # Unlike numbers, bytes tell 0.0 from -0.0, and make a NaN equal to itself.

    @staticmethod
    def of(value: Any, dtype: np.dtype) -> "Constant":
        return Constant(dtype, np.asarray(value, dtype).tobytes())

    @property
    def value(self) -> Any:
        return np.frombuffer(self.data, self.dtype)[0]


TRUE = Constant.of(True, BOOL)
FALSE = Constant.of(False, BOOL)


@dataclasses.dataclass(eq=False, slots=True)
class Compute:
    """The result of one of `cpp.FORMULAS`, the lane's number, or a loop's counter."""

    op: str
    dtype: np.dtype
    operands: tuple["Operand", ...] = ()
    bounds: Bounds | None = None
    serial_number: int = dataclasses.field(default_factory=_serial_numbers.__next__)


@dataclasses.dataclass(frozen=True)
class Affine:
    """An index that is known only when the kernel runs: `offset + sum(variable * factor)`."""

    terms: tuple[tuple[Compute, int], ...]
    offset: int = 0

    def __add__(self, other: "Index") -> "Index":
        if not isinstance(other, Affine):
            return Affine(self.terms, self.offset + other)
        factors = dict(self.terms)
        for variable, factor in other.terms:
            factors[variable] = factors.get(variable, 0) + factor
        return affine(factors, self.offset + other.offset)

    def __mul__(self, scale: int) -> "Index":
        if scale == 0:
            return 0
        return Affine(tuple((x, factor * scale) for x, factor in self.terms), self.offset * scale)

    def __sub__(self, other: "Index") -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__


Index = int | Affine


def affine(factors: Mapping[Compute, int], offset: int = 0) -> Index:
    """The sum, with each `n * (x // n) + x % n` in it replaced by `x`."""
    for variable, factor in factors.items():
        if variable.op == "remainder" and factor:
            whole, divisor, quotient = variable.operands
            assert isinstance(whole, Affine) and isinstance(divisor, int)
            assert isinstance(quotient, Compute)
            if factors.get(quotient) == factor * divisor:
                return affine({**factors, variable: 0, quotient: 0}, offset) + whole * factor
    terms = [term for term in factors.items() if term[1]]
    terms.sort(key=lambda term: term[0].serial_number)
    return Affine(tuple(terms), offset) if terms else offset


def terms_of(index: Index) -> tuple[tuple[Compute, int], ...]:
    return index.terms if isinstance(index, Affine) else ()


def split(index: Index, divisor: int) -> tuple[Index, Index]:
    """`(a, b)` such that `index == a * divisor + b`, and the least `b` is in `range(divisor)`."""
    multiple = affine({x: n // divisor for x, n in terms_of(index) if n % divisor == 0})
    multiple += bounds_of(index - multiple * divisor)[0] // divisor
    return multiple, index - multiple * divisor


def bounds_of(index: Index) -> Bounds:
    if not isinstance(index, Affine):
        return index, index
    low = high = index.offset
    for variable, factor in index.terms:
        assert variable.bounds
        ends = [end * factor for end in variable.bounds]
        low += min(ends)
        high += max(ends)
    return low, high


class Space(enum.Enum):
    """Where a buffer is."""

    INPUT = enum.auto()
    TABLE = enum.auto()  # Constants in the kernel's source.
    OUTPUT = enum.auto()
    SUM = enum.auto()  # An output to which every item adds what it stores.
    UNPLACED = enum.auto()  # A temporary, until a pass moves it to one of the spaces below.
    REGISTERS = enum.auto()  # Each lane has its own, and every index is a constant.
    LOCAL = enum.auto()  # Each lane has its own.
    SHARED = enum.auto()  # The item's part of shared memory.
    SCRATCH = enum.auto()  # Global memory.
    STAGED = enum.auto()  # The block's copy, in shared memory, of an input that all items share.


@dataclasses.dataclass(eq=False)
class Buffer:
    """Memory for one item, in row-major order.

    Attributes:
      is_series: whether a scan writes it a row at a time, and nothing else writes to it.
      row_padding: unused elements after each row, which keep a column off a single bank.
      bounds: of its elements, if it is a table of integers.
      offset: where it starts in the item's shared memory, in bytes.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    space: Space = Space.UNPLACED
    contents: np.ndarray | None = None
    is_series: bool = False
    row_padding: int = 0
    bounds: Bounds | None = None
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        padding = self.row_padding * math.prod(self.shape[:-1])
        return (self.size + padding) * self.dtype.itemsize

    @property
    def is_read_only(self) -> bool:
        return self.space in (Space.INPUT, Space.TABLE, Space.STAGED)


@dataclasses.dataclass(eq=False, slots=True)
class Load:
    buffer: Buffer
    index: Index
    guard: "Scalar" = TRUE  # If it is false, nothing is read and the result is zero.

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype


Scalar = Constant | Compute | Load
Operand = Scalar | Index


@dataclasses.dataclass(eq=False, slots=True)
class Store:
    buffer: Buffer
    index: Index
    value: Scalar


@dataclasses.dataclass(eq=False)
class Prefetch:
    """Asks for an element to be brought into L2."""

    buffer: Buffer
    index: Index
    guard: Scalar


@dataclasses.dataclass(eq=False)
class Loop:
    """Runs `count` times, or until a `Break` if that is None. `unroll` is its number of copies."""

    counter: Compute
    count: int | None
    body: "Block"
    unroll: int | None = None


@dataclasses.dataclass(eq=False)
class Break:
    unless: Scalar


@dataclasses.dataclass(eq=False)
class If:
    condition: Scalar
    body: "Block"


@dataclasses.dataclass(eq=False)
class Parallel:
    """Work that the lanes divide, and in which none reads what another writes. It is no scope."""

    body: "Block"


@dataclasses.dataclass(eq=False)
class Barrier:
    """Waits for the item's other lanes."""


Access = Load | Store | Prefetch
Nested = Loop | If | Parallel
Statement = Compute | Access | Nested | Break | Barrier
Block = list[Statement]


@dataclasses.dataclass(eq=False)
class Kernel:
    """What the lanes of one item run.

    Attributes:
      prologue: the indices that depend on nothing but `lane`, which is 0 if there is only one.
      spares_registers: whether it gains more from many warps than from many registers.
    """

    lanes: int
    lane: Index
    inputs: list[Buffer]
    outputs: list[Buffer]
    prologue: Block
    body: Block
    spares_registers: bool = False


def walk(block: Block) -> Iterator[Statement]:
    """Every statement, in the order of the source."""
    for statement in block:
        yield statement
        if isinstance(statement, Nested):
            yield from walk(statement.body)


def accesses(block: Block) -> Iterator[Access]:
    return (statement for statement in walk(block) if isinstance(statement, Access))


def blocks(block: Block) -> Iterator[Block]:
    """The block and all that are inside it. A caller may edit each as it comes."""
    yield block
    for statement in block:
        if isinstance(statement, Nested):
            yield from blocks(statement.body)


def used_by(statement: Statement) -> Iterator[Compute | Load]:
    """The scalars that the statement itself reads."""
    operands: tuple[Operand, ...] = ()
    match statement:
        case Compute():
            operands = statement.operands
        case Store():
            operands = statement.index, statement.value
        case Load() | Prefetch():
            operands = statement.index, statement.guard
        case If():
            operands = (statement.condition,)
        case Break():
            operands = (statement.unless,)
    for operand in operands:
        if isinstance(operand, Affine):
            yield from (variable for variable, _ in operand.terms)
        elif isinstance(operand, Compute | Load):
            yield operand


def replace_loads(block: Block, replacements: Mapping[Any, Load]) -> None:
    """Makes the users of some loads use others."""
    for statement in walk(block):
        match statement:
            case Compute():
                statement.operands = tuple(replacements.get(x, x) for x in statement.operands)
            case Store():
                statement.value = replacements.get(statement.value, statement.value)
            case If():
                statement.condition = replacements.get(statement.condition, statement.condition)
            case Break():
                statement.unless = replacements.get(statement.unless, statement.unless)
