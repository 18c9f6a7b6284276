"""A kernel in static single assignment form, with loops and no jumps.

Each statement has a guard, and a value whose statement did not run is 0. Values are untyped bits,
as in PTX. A float's derivative belongs to the *slot*, or 16 bits, that holds its sign and exponent.
So it follows the float through packing, shuffles and copies of any width.
"""

import dataclasses
import enum
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxkern._custom.autodiff.objects import MemoryObject

_numbers = itertools.count()


class NotDifferentiable(Exception):
    """The message completes a sentence after "because"."""


@dataclasses.dataclass(eq=False)
class Value:
    """
    Attributes:
      constant: its bits, if they are known.
      text: its C++, if it needs no statement, as a thread's index does not.
      loop: the innermost one that it is defined in.
      source: what defines it.
      zeros: the bits that are known to be 0.
    """

    bits: int
    constant: int | None = None
    text: str | None = None
    loop: "Loop | None" = None
    source: "Statement | Loop | None" = None
    zeros: int = 0
    number: int = dataclasses.field(default_factory=lambda: next(_numbers))

    @property
    def slots(self) -> range:
        return range(self.bits // 16)


def constant(bits: int, value: int) -> Value:
    return Value(bits, value % 2**bits, zeros=~value)


TRUE, FALSE = constant(1, 1), constant(1, 0)


class Term(NamedTuple):
    """One entry of a statement's Jacobian. The texts have the placeholders of its template.

    Attributes:
      factor: the partial derivative, or None for 1.
      condition: when the term applies, or None for always.
      is_opaque: the operand's bits are used as an integer, so there is no derivative.
    """

    slot: int
    operand: int
    operand_slot: int
    factor: str | None = None
    condition: str | None = None
    is_opaque: bool = False


class Kind(enum.Enum):
    PURE = enum.auto()
    LOAD = enum.auto()  # Its operand is an address.
    STORE = enum.auto()  # An address and a value, as for the next two.
    ATOMIC_ADD = enum.auto()  # Of floats.
    ATOMIC = enum.auto()
    # Its result, if any, counts the threads whose operand is true. An operand without a result says
    # whether the thread reaches the barrier in the original kernel.
    BARRIER = enum.auto()
    WARP = enum.auto()  # A vote or a barrier. Its last operand is the mask, as for the next.
    SHUFFLE = enum.auto()
    UNKNOWN = enum.auto()


WRITES = Kind.STORE, Kind.ATOMIC_ADD, Kind.ATOMIC


class Access(NamedTuple):
    """`width` bytes, `offset` past an address that, with `lead` more, has this `alignment`."""

    target: MemoryObject
    offset: int
    width: int
    lead: int = 0
    alignment: int = 0


@dataclasses.dataclass(eq=False)
class Statement:
    """
    Attributes:
      template: its C++, in which `{0}` is the first operand. Terms may also use `{r}`, the result.
      types: how the template sees each operand, and last its result, as in "f32" or "s64".
      what: how a message names it.
    """

    kind: Kind
    result: Value | None
    operands: Sequence[Value]
    guard: Value
    template: str = ""
    types: Sequence[str] = ()
    terms: Sequence[Term] = ()
    access: Access | None = None
    loop: "Loop | None" = None
    what: str = ""
    location: str = ""

    @property
    def target(self) -> MemoryObject:
        assert self.access
        return self.access.target

    def refusal(self, why: str) -> NotDifferentiable:
        return NotDifferentiable(f"at {self.location or 'an unknown line'}, {self.what} {why}")


@dataclasses.dataclass(eq=False)
class Loop:
    """Runs its body, and again while `repeats`.

    Attributes:
      counter: the number of the iteration. Induction variables are computed from it.
      carries: for each value that an iteration passes on, its first value and its next.
      results: for each value after the loop, the one in the last iteration.
      last: the counter's result.
    """

    guard: Value
    loop: "Loop | None"
    body: list["Statement | Loop"] = dataclasses.field(default_factory=list)
    repeats: Value = FALSE
    counter: Value = dataclasses.field(default_factory=lambda: Value(32))
    last: Value = dataclasses.field(default_factory=lambda: Value(32))
    carries: dict[Value, tuple[Value, Value]] = dataclasses.field(default_factory=dict)
    results: dict[Value, Value] = dataclasses.field(default_factory=dict)


Item = Statement | Loop


def enclosing(loop: Loop | None) -> list[Loop]:
    """The loop and those around it, from the inside out."""
    return [loop, *enclosing(loop.loop)] if loop else []


def walk(body: Sequence[Item]) -> Iterator[Item]:
    for item in body:
        yield item
        if isinstance(item, Loop):
            yield from walk(item.body)


def statements(body: Sequence[Item]) -> list[Statement]:
    return [item for item in walk(body) if isinstance(item, Statement)]
