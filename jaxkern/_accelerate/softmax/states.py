"""What each value is, between a matmul and the uses of its softmax.

Let z be the product after its `Step`s, M its rows' maximum, and L their logsumexp. Code subtracts
M or L in many ways, so each value records how much of either it holds.
"""

import dataclasses
from typing import Literal

from jaxkern._accelerate.axes import Axis, Factor, Layout, Operand
from jaxkern._accelerate.graph import Value


@dataclasses.dataclass(frozen=True)
class Scale:
    number: float


@dataclasses.dataclass(frozen=True)
class TracedScale:
    scalar: Value
    divides: bool


@dataclasses.dataclass(frozen=True)
class Tanh:
    pass


@dataclasses.dataclass(frozen=True)
class Bias:
    term: Operand


@dataclasses.dataclass(frozen=True)
class Mask:
    """Where `condition` is not `shows`, the element becomes `fill`, or has it added."""

    condition: Operand
    shows: bool
    fill: float
    is_added: bool = False


@dataclasses.dataclass(frozen=True)
class Slice:
    old: Factor
    new: Axis
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class Sink:
    """One more score is joined to the end of the `old` axis, which gives the `new` one."""

    term: Operand
    old: Axis
    new: Axis


@dataclasses.dataclass(frozen=True)
class Unknown:
    """An operation that no pattern takes. It is followed only to report a near miss."""

    name: str


Step = Scale | TracedScale | Tanh | Bias | Mask | Slice | Sink | Unknown


@dataclasses.dataclass(frozen=True)
class Pick:
    """One element of each row.

    Attributes:
      outside: what a label out of range gives: "nan", "clip" or "zero".
      logsumexp: how much of L the elements have, besides z.
      shares: a number for each row, which multiplies a one-hot vector.
    """

    labels: Operand
    outside: str
    logsumexp: float
    shares: Operand | None = None


@dataclasses.dataclass(frozen=True)
class Terms:
    """A sum of these multiples of M, M under `stop_gradient`, L, the entropy and a `Pick`."""

    maximum: float = 0
    constant_maximum: float = 0
    logsumexp: float = 0
    entropy: float = 0
    picked: float = 0

    @property
    def maxima(self) -> "Terms":
        return Terms(self.maximum, self.constant_maximum)

    @property
    def has_maxima(self) -> bool:
        return self.maxima != Terms()

    def plus(self, other: "Terms", factor: float = 1) -> "Terms":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Terms(*(a + factor * b for a, b in pairs))


Kind = Literal[
    "scores",  # z + terms
    "exponentials",  # exp(z + terms)
    "probabilities",
    "weighted",  # The probabilities times z + terms.
    "one_hot",  # A one-hot vector times z + terms.
    "total",  # The picked elements times their shares, summed over the rows that the layout lacks.
    "row",  # The terms alone.
    "is_finite",  # Whether M is finite.
    "sum",  # A row's sum of exponentials.
    "inverse_sum",
    "unnormalized",  # The exponentials times the values.
    "attended",  # The probabilities times the values.
    "argmax",
]


@dataclasses.dataclass(frozen=True)
class State:
    """What one value is.

    Attributes:
      classes: the factors that the softmax runs over, once a reduction has shown them.
      is_constant: whether it is under `stop_gradient`.
      factor: a number that multiplies the probabilities.
      kept: the bools of a dropout.
      zeroed: the masks whose hidden elements have been set to 0 since the exponential.
      values: for "unnormalized" and "attended".
    """

    kind: Kind
    layout: Layout
    steps: tuple[Step, ...] = ()
    terms: Terms = Terms()
    classes: Axis = ()
    pick: Pick | None = None
    is_constant: bool = False
    factor: float = 1
    kept: Operand | None = None
    zeroed: frozenset[Mask] = frozenset()
    values: Operand | None = None

    @property
    def is_result(self) -> bool:
        """Whether an op can give it, so that any code may use it."""
        if self.kind == "row":
            return not (self.terms.has_maxima or self.is_constant)
        return self.is_final

    @property
    def is_final(self) -> bool:
        """Whether its uses are no concern of the search."""
        return self.kind in ("attended", "argmax", "total")
