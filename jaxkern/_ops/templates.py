"""Calls the handlers whose kernels are templates, which are compiled for the problem at hand.

A family's plan.py chooses the instances. Their binaries travel in the call's attributes, as
ffi/runtime/instances.h describes, so a program from an export or a cache needs no compiler.
"""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np

from jaxkern import _gpu, _native
from jaxkern._jit import cards, instances, nvrtc
from jaxkern._jit.cards import Card
from jaxkern._jit.compiler import Unsupported
from jaxkern._jit.instances import Compiled, Instance
from jaxkern._primitive import (
    Arrays,
    Problem,
    Rejection,
    call_target,
    compat,
    rehearsal,
    unsupported,
)
from jaxkern._primitive.handler import Attribute, Types

# The instances of one call on one card, by the roles that their handler knows them by.
Plan = Callable[[Card], Mapping[str, Instance]]

_ANY_LATER_CARD = 2**31 - 1


def cards_of(problem: Problem) -> list[Card]:
    return cards.wanted(problem.is_export)


def missing_reason(target: str, platform: str) -> str | None:
    """Why the kernels of `target` cannot be compiled or run here, or None if they can."""
    if (platform, target) not in _native.TARGETS:
        return "there is no kernel for this platform"
    if platform != "cuda":
        return None
    if reason := _gpu.too_old_reason():
        _native.warn_once(f"jaxkern runs plain JAX on this GPU, because {reason}")
        return reason
    try:
        for card in cards.wanted():
            nvrtc.check_usable(card.capability)
    except Unsupported as error:
        _native.warn_once(
            "jaxkern runs attention, experts, the linear losses, linear attention, quantised "
            f"weights and the centroid search without their kernels, because {error}"
        )
        return str(error)
    return None


def are_available(target: str) -> bool:
    """Whether what is being traced would run the kernels of `target`."""
    return missing_reason(target, compat.platform_of()) is None


def check_target(problem: Problem, target: str) -> Rejection | None:
    reason = missing_reason(target, problem.platform)
    return unsupported(reason) if reason else None


def by_name(*kernels: Instance) -> dict[str, Instance]:
    """A plan's result, where each role is named as its template is."""
    return {kernel.name: kernel for kernel in kernels}


def call_templates(
    problem: Problem,
    target: str,
    plan: Plan,
    operands: Arrays,
    results: Types,
    options: Mapping[str, Attribute],
    aliases: Mapping[str, str] | None = None,
) -> Arrays:
    """`call_target`, with the instances that `plan` chooses for each card."""
    wanted = cards_of(problem)
    roles = {
        f"{role}.{i}": instance
        for i, card in enumerate(wanted)
        for role, instance in plan(card).items()
    }
    if rehearsal.request(roles.values()):
        return {name: jnp.zeros(x.shape, x.dtype) for name, x in results.items()}
    if not instances.start(roles.values()):
        for upcoming in rehearsal.upcoming_kernels(problem):
            instances.start([upcoming])

    attributes: dict[str, Attribute] = {
        "headers": _native.HEADERS_DIGEST,
        "cards": np.array([number for card in wanted for number in _numbers(card)], np.int64),
    }
    binaries = instances.finish(list(roles.values()))
    for (name, instance), compiled in zip(roles.items(), binaries, strict=True):
        attributes[name] = _settings(instance, compiled)
        attributes |= {f"{name}.image": compiled.image, f"{name}.ptx": compiled.ptx}
    return call_target(target, operands, results, {**options, **attributes}, aliases)


def _numbers(card: Card) -> tuple[int, ...]:
    newest = _ANY_LATER_CARD if card.is_portable else card.capability
    return card.capability, newest, card.shared_bytes, card.has_wgmma


def _settings(instance: Instance, compiled: Compiled) -> str:
    settings = {
        "symbol": instance.symbol,
        "digest": compiled.digest,
        "threads": compiled.threads,
        "shared_bytes": compiled.shared_bytes,
        **{name: int(x) if isinstance(x, bool) else x for name, x in instance.settings},
    }
    return "".join(f" {name}={value}" for name, value in settings.items())
