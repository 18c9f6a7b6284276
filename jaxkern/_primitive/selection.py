"""The one place that chooses what runs a call. Lowering and `explain` both ask here."""

import dataclasses
from collections.abc import Sequence

import jax

from jaxkern import _native
from jaxkern._primitive.compat import Shaped
from jaxkern._primitive.op import (
    Call,
    Implementation,
    Problem,
    Rejection,
    Rule,
    unsupported,
)

_MAX_AXIS_LENGTH = _native.CONSTANTS["max_axis_length"]


@dataclasses.dataclass(frozen=True)
class Selection:
    """What runs a call.

    Attributes:
      implementation: None if the op's definition runs.
      reason: why the candidate before it was rejected, if there was one.
      is_error: whether nothing may run, because a kernel is required.
    """

    implementation: Implementation | Rule | None
    reason: str | None = None
    is_error: bool = False

    def raise_if_error(self, call: Call) -> None:
        if not self.is_error:
            return
        name = call.op.name
        if call.op.definition is None:
            raise ValueError(f"{name} needs a reference= here, because {self.reason}")
        raise ValueError(
            f"{name}: the implementation is 'kernel', but none can run, because {self.reason}"
        )


def select(problem: Problem) -> Selection:
    """The first of the pass's implementations that accepts the problem, or else the definition."""
    call = problem.call
    if fallback := select_early(call, problem.avals):
        return fallback
    reason = "there is no kernel for this pass"
    for position, candidate in enumerate(call.op.implementations.get(call.kind, ())):
        rejection = candidate.check(problem)
        if rejection and _applies(rejection, call):
            reason = rejection.reason
            continue
        is_empty = any(aval.size == 0 for aval in problem.avals)
        if is_empty and isinstance(candidate, Implementation) and not candidate.accepts_empty:
            return Selection(None, "an operand is empty")
        return Selection(candidate, reason if position else None)
    return Selection(None, reason, call.requires_kernel)


def select_early(call: Call, avals: Sequence[Shaped]) -> Selection | None:
    """The fallback to the definition, if neither the platform nor a `vmap` could change that."""
    rejection = _general_rejection(call, avals)
    if rejection and _applies(rejection, call):
        return Selection(None, rejection.reason, call.requires_kernel)
    return None


def select_higher_order(problem: Problem) -> Rule | None:
    """What to differentiate for the derivative of a derivative pass. None is the definition."""
    if select_early(problem.call, problem.avals):
        return None
    return next((rule for rule in problem.call.op.higher_order if not rule.check(problem)), None)


def _general_rejection(call: Call, avals: Sequence[Shaped]) -> Rejection | None:
    if call.choice == "reference":
        return unsupported("the implementation is 'reference'")
    if any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape):
        return unsupported("a shape is symbolic")
    sizes = call.sizes(avals)
    if max(sizes.values(), default=0) > _MAX_AXIS_LENGTH:
        return unsupported(f"an axis is longer than {_MAX_AXIS_LENGTH}")
    return call.op.limits(avals[0].dtype, sizes)


def _applies(rejection: Rejection, call: Call) -> bool:
    return not (rejection.is_only_slower and call.requires_kernel)
