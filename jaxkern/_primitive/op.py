"""How an op is declared, and how the primitives describe one call of it."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._primitive.compat import Shaped, tag
from jaxkern._primitive.signature import Signature, Slot

_T = TypeVar("_T")
Sizes = Mapping[str, int]
Arrays = Mapping[str, jax.Array]
Option = bool | int | float | str
Pass = Literal["fwd", "jvp", "vjp"]
PASS_NAMES: Mapping[Pass, str] = {"fwd": "value", "jvp": "tangent", "vjp": "gradient"}


@dataclasses.dataclass(frozen=True)
class Rejection:
    """Why something does not run. The reason completes a sentence after "because"."""

    reason: str
    is_only_slower: bool


def unsupported(reason: str) -> Rejection:
    """It cannot run."""
    return Rejection(reason, is_only_slower=False)


def slower(reason: str) -> Rejection:
    """It can run, but what follows it is faster. `implementation("kernel")` overrides this."""
    return Rejection(reason, is_only_slower=True)


Check = Callable[["Problem"], Rejection | None]


def accept(problem: "Problem") -> None:
    """The check that rejects nothing."""


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One way to run a pass on one device. The factory batches and shards it.

    Attributes:
      run: `run(problem, split, *operands)` gives the results for one device's operands. They may
        have more precision than was asked for, and sums over batch axes may be left undone.
      check: why it cannot or should not run, if there is a reason.
      name: what `explain` prints. The default is the XLA target and the platform.
      accepts_empty: whether operands may have no elements. If not, the definition runs on those.
      detail: what `explain` adds to the name, for a kernel that is made to suit the problem.
    """

    run: Callable[..., Sequence[jax.Array]]
    check: Check = accept
    name: str | None = None
    accepts_empty: bool = False
    detail: Callable[["Problem"], str] | None = None


@dataclasses.dataclass(frozen=True)
class Rule:
    """A derivative pass for one item, written in JAX. It may call other ops.

    Attributes:
      run: `run(problem, inputs, tangents)` gives the results. All three mappings are keyed by the
        names of the primal values, and `inputs` has any residuals too.
      check: why it cannot or should not run, if there is a reason.
      name: what `explain` prints.
    """

    run: Callable[["Problem", Arrays, Arrays], Arrays]
    check: Check = accept
    name: str = "a rule"


Implementations = Mapping[Pass, Sequence[Implementation | Rule]]


def every_pass(*implementations: Implementation) -> Implementations:
    return dict.fromkeys(PASS_NAMES, implementations)


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """Everything that the factory needs to know about an op.

    Attributes:
      definition: the op for one item in plain JAX, called with inputs and options by name. It is
        the specification, the last fallback, and the source of higher derivatives. A user's op may
        have none.
      implementations: for each pass, the candidates in order of preference. The definition saves
        only outputs, so an op with other residuals must accept or reject all of its passes alike.
      limits: rejects every implementation by one item's dtype and sizes. These are known while
        tracing, so JAX then differentiates the definition itself and recomputes nothing.
      derived_sizes: the core sizes that no input has.
      shard_definitions: for a splittable size whose shards depend on each other, such as time,
        a function that replaces the pass on each shard. It takes the `ShardedAxis` and then the
        definition's arguments, may call the op itself, and is differentiated by JAX.
      linear_inputs: from the options to the sets of inputs in which the op is jointly linear. The
        value is transposed in those by its gradient pass, and in others by the definition.
      higher_order: rules that higher orders differentiate in place of the definition.
      differentiates_batch: whether its rules, and the gradient of its definition, take all items
        at once. Then an operand that `vmap` shares needs no gradient for each item.
      has_templates: whether its kernels are compiled while a call is lowered.
      target_name: the name in its XLA targets, if that is not `name`.
      function_name: the name of its results for checkpoint policies, if that is not `name`.
      digest: tells apart different ops of the same name.
    """

    name: str
    signature: Signature
    definition: Callable[..., Any] | None
    implementations: Implementations
    limits: Callable[[np.dtype, Sizes], Rejection | None] = lambda dtype, sizes: None
    derived_sizes: Callable[[Sizes], Sizes] = lambda sizes: {}
    shard_definitions: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    linear_inputs: Callable[[Mapping[str, Any]], Sequence[set[str]]] = lambda options: ()
    higher_order: Sequence[Rule] = ()
    differentiates_batch: bool = False
    has_templates: bool = False
    target_name: str = ""
    function_name: str = ""
    digest: str = ""

    def named(self, arrays: _T) -> _T:
        return named(self.function_name or self.name, arrays)


def named(function: str, arrays: _T) -> _T:
    """A public function's results or residuals, under the name that checkpoint policies save."""
    return tag(arrays, f"jaxkern.{function}")


@dataclasses.dataclass(frozen=True)
class Result:
    slot: Slot
    dtype: np.dtype
    summed_axes: tuple[int, ...] = ()  # Batch axes that are summed to size 1, counted from -1.


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """The parameter of the primitives: one pass of one op, with its options.

    The operands are `inputs + residuals + tangents`. All have the same number of batch axes, and
    an axis of size 1 broadcasts.

    Attributes:
      choice: the value of `jk.implementation` when the op was called.
      tangents: the operands in which a derivative pass is linear. They are the inputs' tangents
        in the tangent pass, and the outputs' cotangents in its transpose, the gradient pass.
    """

    op: Op
    options: tuple[tuple[str, Option], ...]
    inputs: tuple[Slot, ...]
    results: tuple[Result, ...]
    choice: str = "auto"
    kind: Pass = "fwd"
    residuals: tuple[Slot, ...] = ()
    tangents: tuple[Slot, ...] = ()

    def __repr__(self) -> str:
        return self.op.name

    @property
    def target(self) -> str:
        return f"jaxkern_{self.op.target_name or self.op.name}_{self.kind}"

    @property
    def fingerprint(self) -> str:
        """Equal in every process for calls that compute the same thing, and only for those."""
        described = repr((self.op.digest, self.options, self.operands, self.results))
        return f"{self.op.name}:{self.kind}:{hashlib.sha256(described.encode()).hexdigest()[:16]}"

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.inputs + self.residuals + self.tangents

    @property
    def requires_kernel(self) -> bool:
        """Whether falling back to the definition is an error."""
        return self.choice == "kernel" or self.op.definition is None

    def batch_shapes(self, operands: Sequence[Shaped]) -> list[tuple[int, ...]]:
        return [slot.batch_shape(x) for slot, x in zip(self.operands, operands, strict=True)]

    def batch_shape(self, operands: Sequence[Shaped]) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*self.batch_shapes(operands))

    def sizes(self, operands: Sequence[Shaped]) -> Sizes:
        sizes: dict[str, int] = {}
        for slot, x in zip(self.inputs, operands, strict=False):
            sizes.update(zip(reversed(slot.core), reversed(x.shape), strict=False))
        return {**sizes, **self.op.derived_sizes(sizes)}

    def result_shapes(self, operands: Sequence[Shaped]) -> list[tuple[int, ...]]:
        batch = self.batch_shape(operands)
        sizes = self.sizes(operands)
        shapes = []
        for result in self.results:
            axes = range(-len(batch), 0)
            leading = [1 if axis in result.summed_axes else batch[axis] for axis in axes]
            shapes.append((*leading, *result.slot.core_shape(sizes)))
        return shapes


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """A call at its final shapes, on its platform. Shapes are those before sharding.

    Attributes:
      is_export: whether `jax.export` is lowering it, so that it may run on another machine.
      is_partitioned: whether XLA is to divide the program among several devices.
    """

    call: Call
    avals: Sequence[Shaped]
    platform: str
    is_export: bool = False
    is_partitioned: bool = False

    @property
    def dtype(self) -> np.dtype:
        return self.avals[0].dtype

    @property
    def sizes(self) -> Sizes:
        return self.call.sizes(self.avals)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.call.options)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.call.batch_shape(self.avals)

    @property
    def elements(self) -> int:
        """How many the first input has, over the whole batch."""
        return math.prod(self.batch_shape + self.call.inputs[0].core_shape(self.sizes))

    def has(self, *names: str) -> bool:
        """Whether any of these operands was given."""
        return any(slot.name in names for slot in self.call.operands)

    def wants(self, name: str) -> bool:
        """Whether this result is needed."""
        return any(result.slot.name == name for result in self.call.results)
