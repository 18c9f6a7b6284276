"""An op as it is declared, and one call of it as the primitives see it."""

import abc
import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._primitive.signature import Signature, Slot

Sizes = Mapping[str, int]
Pass = Literal["fwd", "jvp", "vjp"]
Named = Mapping[str, jax.Array]
Split = Mapping[str, tuple[str, ...]]  # The mesh axes that divide each splittable size.
# From a Split and one device's operands to its results. They may be wider than asked for, and
# their sums may be left to do.
OnDevice = Callable[..., Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Rule:
    """A derivative pass of one item, written in JAX.

    `apply` maps the inputs and the directions to the results, each under its primal's name.
    """

    name: str
    apply: Callable[[Named, Named], Named]


class Kernels(abc.ABC):
    """Runs an op's three passes. `avals` are the operands' types, before they are divided."""

    takes_empty_operands = False

    @abc.abstractmethod
    def obstacle(self, call: "Call", platform: str, avals: Sequence[Any]) -> str | None:
        """Why `call` cannot run on `platform`, if it cannot."""

    @abc.abstractmethod
    def runner(self, call: "Call", platform: str, avals: Sequence[Any]) -> OnDevice:
        """What each device runs."""

    def path(self, call: "Call", platform: str, avals: Sequence[Any]) -> str:
        """What `runner` runs, in words."""
        return f"{call.target} on {platform}"

    def rule(self, call: "Call", platform: str) -> Rule | None:
        """What runs in place of a derivative kernel, if anything does."""
        return None

    def higher_rule(self, call: "Call", platform: str, avals: Sequence[Any]) -> Rule | None:
        """What higher orders differentiate in place of the definition, if anything."""
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """All that the factory needs to know.

    Attributes:
      definition: the op on one item in plain JAX, called with inputs and options by name. It is
        the specification, the fallback, and the source of higher derivatives. A user's op may
        have none.
      derived_sizes: the sizes that no input has.
      unsupported: why no kernel takes this dtype and these sizes, if none does.
      slow: why plain JAX is faster at these sizes, if it is.
      family: the name in its XLA targets, if that is not its own.
      source_digest: tells apart ops of one name.
    """

    name: str
    signature: Signature
    definition: Callable[..., Any] | None
    kernels: Kernels
    derived_sizes: Callable[[Sizes], Sizes] = lambda sizes: {}
    unsupported: Callable[[np.dtype, Sizes], str | None] = lambda dtype, sizes: None
    slow: Callable[[Sizes], str | None] = lambda sizes: None
    family: str = ""
    source_digest: str = ""


@dataclasses.dataclass(frozen=True)
class Result:
    slot: Slot
    dtype: np.dtype
    summed: tuple[int, ...] = ()  # Batch axes that are summed to size 1, counted back from -1.


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """The parameter of the primitives.

    Operands are `inputs + saved + directions`. All have the same number of batch axes, and one of
    size 1 broadcasts. Derivative passes are linear in `directions`: the tangent pass takes those
    of inputs to those of outputs, and the gradient pass is its transpose.
    """

    op: Op
    options: tuple[tuple[str, Any], ...]
    inputs: tuple[Slot, ...]
    results: tuple[Result, ...]
    choice: str = "auto"  # The implementation when the op was called.
    declined: str | None = None  # Why plain JAX was chosen. Only `explain` binds such a call.
    kind: Pass = "fwd"
    saved: tuple[Slot, ...] = ()
    directions: tuple[Slot, ...] = ()

    def __repr__(self) -> str:
        return self.op.name

    @property
    def target(self) -> str:
        return f"jaxkern_{self.op.family or self.op.name}_{self.kind}"

    @property
    def fingerprint(self) -> str:
        """The same in every process for calls that compute the same, and only for them."""
        described = repr((self.op.source_digest, self.options, self.operands, self.results))
        return f"{self.op.name}:{self.kind}:{hashlib.sha256(described.encode()).hexdigest()[:16]}"

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.inputs + self.saved + self.directions

    @property
    def needs_kernel(self) -> bool:
        return self.choice == "kernel" or self.op.definition is None

    def rule(self, platform: str) -> Rule | None:
        return None if self.declined or self.kind == "fwd" else self.op.kernels.rule(self, platform)

    def obstacle(self, platform: str, avals: Sequence[Any]) -> str | None:
        return self.declined or self.op.kernels.obstacle(self, platform, avals)

    def refusal(self, reason: str) -> Exception:
        if self.op.definition is None:
            return ValueError(f"{self.op.name} needs a reference= here, because {reason}")
        return ValueError(
            f"{self.op.name}: the implementation is 'kernel', but none can run, because {reason}"
        )

    def batch_shape(self, operands: Sequence[Any]) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*map(Slot.batch_shape, self.operands, operands))

    def sizes(self, operands: Sequence[Any]) -> Sizes:
        sizes = {
            axis: size
            for slot, operand in zip(self.inputs, operands, strict=False)
            for axis, size in zip(slot.core[::-1], operand.shape[::-1], strict=False)
        }
        return {**sizes, **self.op.derived_sizes(sizes)}

    def result_shapes(self, operands: Sequence[Any]) -> list[tuple[int, ...]]:
        batch, sizes = self.batch_shape(operands), self.sizes(operands)
        return [
            tuple(1 if axis in result.summed else batch[axis] for axis in range(-len(batch), 0))
            + result.slot.core_shape(sizes)
            for result in self.results
        ]
