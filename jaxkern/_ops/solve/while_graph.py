"""Runs a fixed-point iteration as one CUDA graph with a WHILE node.

The step is followed down to its custom calls, which ffi/ops/solve/fixed_point records into the
node's body. Whatever does not depend on the state is left to XLA, to run once before the loop.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _gpu, _jaxpr, _native
from jaxkern._jaxpr import ClosedJaxpr, JaxprEqn
from jaxkern._primitive import (
    Implementation,
    Problem,
    Rejection,
    Split,
    call_target,
    check_handler,
    compat,
    reference,
    rehearsal,
    rules,
    selection,
    unsupported,
)
from jaxkern._primitive.compat import Shaped
from jaxkern._primitive.handler import Attribute
from jaxkern._primitive.op import Call

Step = Callable[[list[jax.Array], list[jax.Array]], list[jax.Array]]  # (consts, state) -> state

_PROGRESS_WORDS = _native.CONSTANTS["fixed_point_progress_words"]
_MAX_UNROLL = _native.CONSTANTS["fixed_point_max_unroll"]
# Unrolled steps past the last one are wasted, so large steps are unrolled less.
_MAX_UNROLLED_BYTES = 2**26
_WHILE_NODE_DRIVER = (12, 3)


class _NotRecordable(Exception):
    """The message completes a sentence after "because"."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Buffer:
    """An array that depends on the state, and so lives inside the loop."""

    type: jax.ShapeDtypeStruct


_Value = _Buffer | jax.Array


@dataclasses.dataclass(frozen=True)
class _RecordedCall:
    eqn: JaxprEqn
    operands: list[_Value]
    results: list[_Buffer]


class _Recording:
    """One step, as a list of custom calls. With no `loop` it stops at jaxkern's primitives."""

    def __init__(
        self, step: Step, loop: Problem | None, consts: list[jax.Array], state: list[jax.Array]
    ) -> None:
        self._loop = loop
        self.calls: list[_RecordedCall] = []
        self.state = [_Buffer(_type_of(x)) for x in state]
        jaxpr = jax.make_jaxpr(step)(*jax.tree.map(_type_of, (consts, state)))
        self.next_state: list[_Value] = self._follow(jaxpr, [*consts, *self.state])

    def _follow(self, jaxpr: ClosedJaxpr, operands: Sequence[_Value]) -> list[_Value]:
        return _jaxpr.interpret(jaxpr, operands, self._evaluate)

    def _evaluate(self, eqn: JaxprEqn, operands: list[_Value]) -> Sequence[_Value]:
        if not any(isinstance(x, _Buffer) for x in operands):
            return _jaxpr.bind_equation(eqn, operands)
        if body := _jaxpr.inlined_jaxpr(eqn):
            return self._follow(body, operands)
        operand_types, result_types = _jaxpr.equation_types(eqn)
        if _jaxpr.is_view(eqn):
            return operands[: len(result_types)]
        call = rules.call_of(eqn)
        if call and call.target == _native.HOST_FUNCTION_TARGET:
            raise _NotRecordable(f"the step calls the host function {call.op.name}")
        if call and call.kind == "fwd":
            if self._loop:
                return self._follow(_lower(call, operand_types, self._loop), operands)
        elif not (self._loop and _jaxpr.ffi_call_of(eqn)):
            raise _NotRecordable(f"the step needs XLA for {eqn.primitive.name}")
        results = [_Buffer(_type_of(aval)) for aval in result_types]
        self.calls.append(_RecordedCall(eqn, operands, results))
        return results


def _type_of(x: Shaped) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _lower(call: Call, avals: Sequence[Shaped], loop: Problem) -> ClosedJaxpr:
    """What a jaxkern call runs on one device."""
    types = [_type_of(aval) for aval in avals]
    if call.op.name == "fixed_point" or any(x.size == 0 for x in types):
        raise _NotRecordable(f"the step's call of {call.op.name} cannot be recorded")
    # A kernel that loses to XLA on a small array still wins inside the graph.
    problem = dataclasses.replace(
        loop, call=dataclasses.replace(call, choice="kernel"), avals=types
    )
    selected = selection.select(problem)
    implementation = selected.implementation
    if not isinstance(implementation, Implementation):
        raise _NotRecordable(f"{call.op.name} has no kernel here: {selected.reason}")
    return rehearsal.on_one_device(problem, implementation)


def unsupported_reason(
    step: Step, consts: Sequence[Shaped], state: Sequence[Shaped], loop: Problem | None = None
) -> str | None:
    """Why the step cannot be recorded. With no `loop`, only what is known while tracing."""
    if any(x.dtype.kind == "c" for x in state):
        return "the state is complex"
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x in consts):
        return "the step has a random key; pass its key_data"

    def record(consts: list[jax.Array], state: list[jax.Array]) -> None:
        if not _Recording(step, loop, consts, state).calls:
            raise _NotRecordable("the step calls no kernel")

    try:
        jax.eval_shape(record, list(map(_type_of, consts)), list(map(_type_of, state)))
    except _NotRecordable as reason:
        return str(reason)
    return None


@dataclasses.dataclass(frozen=True)
class WhileGraph:
    """The call's operands are the `num_leaves` leaves of the state, and then the step's consts."""

    step: Step
    num_leaves: int
    tol: float
    max_steps: int

    def check(self, problem: Problem) -> Rejection | None:
        if problem.platform != "cuda":
            return unsupported("a CUDA graph needs a GPU")
        if rejection := check_handler(problem):
            return rejection
        if (_gpu.driver_version() or _WHILE_NODE_DRIVER) < _WHILE_NODE_DRIVER:
            return unsupported(
                f"a WHILE node needs a driver for CUDA {_gpu.dotted(_WHILE_NODE_DRIVER)}"
            )
        batch = problem.batch_shape
        state = [
            jax.ShapeDtypeStruct(batch + x.shape[len(batch) :], x.dtype)
            for x in problem.avals[: self.num_leaves]
        ]
        step = self._batched_step(problem.call, problem.avals)
        reason = unsupported_reason(step, problem.avals[self.num_leaves :], state, problem)
        return unsupported(reason) if reason else None

    def run(self, problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
        call = problem.call
        batch = call.batch_shape(operands)
        initial = [
            jnp.broadcast_to(x, batch + x.shape[len(batch) :]) for x in operands[: self.num_leaves]
        ]
        consts = list(operands[self.num_leaves :])
        recording = _Recording(self._batched_step(call, operands), problem, consts, initial)

        # Leaves are updated one at a time, so one that is another's next value is copied first.
        copies = {
            i: _Buffer(x.type)
            for i, x in enumerate(recording.next_state)
            if isinstance(x, _Buffer) and x in recording.state
        }
        next_state = [copies.get(i, x) for i, x in enumerate(recording.next_state)]
        anchors = [_Buffer(x.type) for x in recording.state]
        buffers = [
            *recording.state,
            *(buffer for recorded in recording.calls for buffer in recorded.results),
            *copies.values(),
            *anchors,
        ]
        used = [*initial, *(x for recorded in recording.calls for x in recorded.operands)]
        outside = {id(x): x for x in (*used, *next_state) if not isinstance(x, _Buffer)}

        inputs = {f"x{i}": jnp.asarray(x) for i, x in enumerate(outside.values())}
        outcome = {
            "residual": jax.ShapeDtypeStruct(batch, call.results[self.num_leaves].dtype),
            "steps": jax.ShapeDtypeStruct(batch, jnp.int32),
            "converged": jax.ShapeDtypeStruct(batch, jnp.int32),
            "progress": jax.ShapeDtypeStruct(
                (math.prod(batch), self.num_leaves, _PROGRESS_WORDS), jnp.int32
            ),
        }
        types = outcome | {f"y{i}": buffer.type for i, buffer in enumerate(buffers)}
        # The handler numbers its arrays: first the operands, and then the results.
        numbers = {key: i for i, key in enumerate(outside)}
        numbers |= {id(b): i for i, b in enumerate(buffers, len(inputs) + len(outcome))}

        def numbered(*columns: Sequence[_Value]) -> np.ndarray:
            rows = zip(*columns, strict=True)
            return np.array([numbers[id(x)] for row in rows for x in row], np.int64)

        steps = [_call_attributes(recorded, numbers) for recorded in recording.calls]
        copied = [recording.next_state[i] for i in copies]
        steps.append({"target": "", "copies": numbered(copied, list(copies.values()))})
        arrays_used: list[compat.Shaped] = [*inputs.values(), *types.values()]
        step_bytes = sum(x.size * x.dtype.itemsize for x in arrays_used)
        unroll = min(max(_MAX_UNROLLED_BYTES // step_bytes, 1), _MAX_UNROLL, self.max_steps)
        attributes: dict[str, Attribute] = {
            "calls": len(steps),
            "unroll": unroll,
            "tol": self.tol,
            "max_steps": self.max_steps,
            "leaves": numbered(initial, recording.state, next_state, anchors),
            **{f"{i}.{name}": x for i, step in enumerate(steps) for name, x in step.items()},
        }
        results = call_target(call.target, inputs, types, attributes)
        residual = jnp.nan_to_num(results["residual"], nan=jnp.inf, posinf=jnp.inf)
        state = [results[f"y{i}"] for i in range(self.num_leaves)]
        return [*state, residual, results["steps"], results["converged"] != 0]

    def _batched_step(self, call: Call, operands: Sequence[Shaped]) -> Step:
        """The step for a state that has the whole batch shape."""
        batch_shapes = call.batch_shapes(operands)
        batch_shapes[: self.num_leaves] = [call.batch_shape(operands)] * self.num_leaves

        def one_item(*arrays: jax.Array) -> list[jax.Array]:
            return self.step(list(arrays[self.num_leaves :]), list(arrays[: self.num_leaves]))

        def step(consts: list[jax.Array], state: list[jax.Array]) -> list[jax.Array]:
            return reference.map_over_batch(one_item, batch_shapes, *state, *consts)

        return step


def _call_attributes(recorded: _RecordedCall, numbers: dict[int, int]) -> dict[str, Any]:
    """The attributes that plan.h reads for one custom call."""
    ffi_call = _jaxpr.ffi_call_of(recorded.eqn)
    assert ffi_call
    target, attributes, aliases = ffi_call
    operands = list(recorded.operands)
    copies = []
    for operand, result in aliases.items():
        copies += [numbers[id(operands[operand])], numbers[id(recorded.results[result])]]
        operands[operand] = recorded.results[result]
    operand_types, result_types = _jaxpr.equation_types(recorded.eqn)
    arrays = []
    for x, aval in zip([*operands, *recorded.results], operand_types + result_types, strict=True):
        arrays += [numbers[id(x)], aval.ndim, *aval.shape]
    return {
        **attributes,
        "target": _native.JIT_HANDLER if target in _native.JIT_TARGETS else target,
        "copies": np.array(copies, np.int64),
        "arrays": np.array(arrays, np.int64),
    }
