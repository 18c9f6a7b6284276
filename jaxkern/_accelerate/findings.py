"""What a pattern is given, and what it reports."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax

from jaxkern._accelerate.graph import Node, Value


@dataclasses.dataclass(frozen=True)
class Context:
    """Where a program runs.

    Attributes:
      rewrites_all: whether a rewrite that gains nothing is made too, as under `"kernel"`.
      may_repeat: whether the program is in a loop or a checkpoint, which multiplies what it saves.
      is_fp8: whether layers are to run in FP8.
    """

    platform: str
    rewrites_all: bool
    may_repeat: bool = False
    is_fp8: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Rewrite:
    """`run(*inputs)` gives the `outputs`, up to rounding and in any float dtype.

    Attributes:
      kind: the name that `skip` knows it by.
      op: the function of jaxkern that it calls.
      node: the one whose line is reported.
      matrices: the inputs that `run` takes as a `Quantized`, if their input axes are these.
    """

    kind: str
    op: str
    node: Node
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    run: Callable[..., Sequence[jax.Array]]
    matrices: Mapping[Value, tuple[bool, ...] | None] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Miss:
    """Code that is left alone. The reason completes a sentence after "because"."""

    kind: str
    node: Node
    reason: str


class Mismatch(Exception):
    """A pattern raises it with the reason for a `Miss`."""


Pattern = Callable[[Node, Context], Iterator[Rewrite | Miss]]
