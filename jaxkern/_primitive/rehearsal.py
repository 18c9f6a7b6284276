"""Traces an implementation only to learn which kernels it would compile.

JAX lowers one call at a time, and each must wait for its kernels. So calls are noted while they
are traced. When one has to wait, the others are rehearsed, and all their kernels compile at once.
"""

import contextlib
import contextvars
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxkern._jaxpr import ClosedJaxpr
from jaxkern._primitive import reference, selection, settings
from jaxkern._primitive.compat import Shaped
from jaxkern._primitive.op import Call, Implementation, Problem
from jaxkern._primitive.sharded_axis import ShardedAxis

_MAX_NOTED = 64  # Calls that are traced and never lowered must not pile up.

_Noted = tuple[Call, tuple[jax.ShapeDtypeStruct, ...]]
_noted: dict[_Noted, None] = {}
_lock = threading.Lock()
_requests = contextvars.ContextVar[list[Any] | None]("requests", default=None)


def _key(call: Call, avals: Sequence[Shaped]) -> _Noted:
    return call, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals)


def note(call: Call, avals: Sequence[Shaped]) -> None:
    """This call may be lowered soon."""
    if call.op.has_templates:
        with _lock:
            _noted[_key(call, avals)] = None
            if len(_noted) > _MAX_NOTED:
                del _noted[next(iter(_noted))]


def forget(call: Call, avals: Sequence[Shaped]) -> None:
    """This call has been lowered, or never will be."""
    if call.op.has_templates:
        with _lock:
            _noted.pop(_key(call, avals), None)


def on_one_device(problem: Problem, implementation: Implementation) -> ClosedJaxpr:
    """What `implementation` runs if nothing is sharded."""
    call, types = _key(problem.call, problem.avals)
    split = dict.fromkeys(call.op.signature.splittable, ShardedAxis())

    @settings.with_standard_promotion
    def run(*operands: jax.Array) -> list[jax.Array]:
        return reference.finalize(call, implementation.run(problem, split, *operands))

    return jax.make_jaxpr(run)(*types)


def request(kernels: Iterable[Any]) -> bool:
    """In a rehearsal, records that these kernels are needed, and returns True."""
    if (requests := _requests.get()) is not None:
        requests += kernels
    return requests is not None


def kernels_of(problem: Problem) -> list[Any]:
    """The kernels that a call requests."""
    if not problem.call.op.has_templates or 0 in problem.batch_shape:
        return []
    implementation = selection.select(problem).implementation
    if not isinstance(implementation, Implementation):
        return []
    requests: list[Any] = []
    token = _requests.set(requests)
    try:
        on_one_device(problem, implementation)
    finally:
        _requests.reset(token)
    return list(dict.fromkeys(requests))


def upcoming_kernels(current: Problem) -> Iterator[Any]:
    """The kernels of this call, and then of the other calls that were noted."""
    noted: _Noted | None = _key(current.call, current.avals)
    while noted:
        # A call that cannot be traced reports that when it is lowered.
        with contextlib.suppress(Exception):
            yield from kernels_of(Problem(*noted, current.platform, current.is_export))
        with _lock:
            if noted := next(iter(_noted), None):
                del _noted[noted]
