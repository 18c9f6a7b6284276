"""Follows the state through a step, down to its custom calls, for ffi/fixed_point to replay.

Whatever does not depend on the state is left to XLA, once, before the loop.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxkern import _native
from jaxkern._primitive import plain, rules
from jaxkern._primitive.op import Call, Kernels, OnDevice, Split

_VIEWS = {
    "reshape",
    "squeeze",
    "broadcast_in_dim",
    "slice",
    "convert_element_type",
    "pvary",
    "transpose",
    "stop_gradient",
}
_PROGRESS_WORDS = 66  # The size of Progress in kernels.cuh.
# Steps in one turn of the WHILE node. Those past the last are wasted, so large ones go singly.
_ROUND, _ROUND_BYTES = 16, 2**26


class _Unfit(Exception):
    pass


@dataclasses.dataclass(frozen=True, eq=False)
class _Buffer:
    """An array inside the loop."""

    type: jax.ShapeDtypeStruct


@dataclasses.dataclass
class _Trace:
    platform: str | None  # None stops at the jaxkern calls.
    calls: list[tuple[Any, list[Any], list[_Buffer]]] = dataclasses.field(default_factory=list)

    def follow(self, closed: Any, operands: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True)
        )

        def read(var: Any) -> Any:
            return var.val if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            values.update(
                zip(eqn.outvars, self._apply(eqn, list(map(read, eqn.invars))), strict=True)
            )
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if not any(isinstance(x, _Buffer) for x in operands):
            bound = eqn.primitive.get_bind_params(eqn.params)
            functions, params = bound if isinstance(bound, tuple) else ((), bound)
            found = eqn.primitive.bind(*functions, *operands, **params)
            return found if eqn.primitive.multiple_results else [found]
        if name == "jit":
            return self.follow(eqn.params["jaxpr"], operands)
        if name == "optimization_barrier":
            return operands
        if name in _VIEWS and _moves_nothing(eqn):
            return operands[:1]
        is_kernel = eqn.primitive is rules.PRIMITIVES["fwd"]
        if is_kernel and self.platform:
            return self.follow(self._lowered(eqn), operands)
        if not is_kernel and not (name == "ffi_call" and self.platform):
            raise _Unfit(f"the step needs XLA for {name}")
        results = [_Buffer(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype)) for v in eqn.outvars]
        self.calls.append((eqn, operands, results))
        return results

    def _lowered(self, eqn: Any) -> Any:
        call, platform = eqn.params["call"], self.platform
        avals = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.invars]
        if call.op.name == "fixed_point" or any(aval.size == 0 for aval in avals):
            raise _Unfit(f"the step's call of {call.op.name} cannot be recorded")
        # A kernel that loses to XLA on a small array still wins here.
        call = dataclasses.replace(call, choice="kernel")
        if reason := call.obstacle(platform, avals):
            raise _Unfit(f"{call.op.name} has no kernel here: {reason}")
        run = call.op.kernels.runner(call, platform, avals)
        split = dict.fromkeys(call.op.signature.splittable, ())
        return jax.make_jaxpr(lambda *operands: plain.finish(call, run(split, *operands)))(*avals)


def _moves_nothing(eqn: Any) -> bool:
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    order = eqn.params.get("permutation") or (
        eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    )
    long_axes = [axis for axis in order or () if before.shape[axis] != 1]
    return (before.size, before.dtype) == (after.size, after.dtype) and long_axes == sorted(
        long_axes
    )


def _types(arrays: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)


def _follow(
    step: Any, platform: str | None, consts: Any, leaves: Any
) -> tuple[_Trace, list[_Buffer], list[Any]]:
    """The calls, the state, and its next value."""
    trace, state = (
        _Trace(platform),
        [_Buffer(jax.ShapeDtypeStruct(x.shape, x.dtype)) for x in leaves],
    )
    return (
        trace,
        state,
        trace.follow(jax.make_jaxpr(step)(*_types((consts, leaves))), [*consts, *state]),
    )


def obstacle(step: Any, consts: Any, leaves: Any, platform: str | None = None) -> str | None:
    if any(x.dtype.kind == "c" for x in leaves):
        return "the state is complex"
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x in consts):
        return "the step has a random key; pass its key_data"

    def follow(consts: Any, leaves: Any) -> None:
        if not _follow(step, platform, consts, leaves)[0].calls:
            raise _Unfit("the step calls no kernel")

    try:
        jax.eval_shape(follow, *_types((consts, leaves)))
    except _Unfit as reason:
        return str(reason)
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class LoopGraph(Kernels):
    """Operands are the state's `count` leaves, and then the step's consts."""

    step: Callable[..., Any]
    count: int
    tol: float
    max_steps: int

    def obstacle(self, call: Call, platform: str, avals: Sequence[Any]) -> str | None:
        return None

    def path(self, call: Call, platform: str, avals: Sequence[Any]) -> str:
        reason = self._reason_for_while_loop(call, platform, avals)
        return f"lax.while_loop, because {reason}" if reason else "one CUDA graph with a WHILE node"

    def runner(self, call: Call, platform: str, avals: Sequence[Any]) -> OnDevice:
        def run(split: Split, *operands: jax.Array) -> Sequence[jax.Array]:
            if self._reason_for_while_loop(call, platform, operands):
                return plain.run(call, *operands)
            return self._run(call, *self._batched(call, operands))

        return run

    def _batched(self, call: Call, operands: Sequence[Any]) -> tuple[Any, list[Any], list[Any]]:
        batch = call.batch_shape(operands)
        batches = [slot.batch_shape(x) for slot, x in zip(call.operands, operands, strict=True)]
        leaves = [
            jnp.broadcast_to(x, batch + x.shape[len(batch) :]) for x in operands[: self.count]
        ]

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            return self.step(list(arrays[self.count :]), list(arrays[: self.count]))

        def step(consts: Any, leaves: Any) -> list[jax.Array]:
            return plain.over_batch(
                flat, [batch] * self.count + batches[self.count :], *leaves, *consts
            )

        return step, list(operands[self.count :]), leaves

    def _reason_for_while_loop(self, call: Call, platform: str, avals: Sequence[Any]) -> str | None:
        if platform != "cuda":
            return "this is no GPU"
        found: list[str | None] = []
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]
        jax.eval_shape(lambda *x: found.append(obstacle(*self._batched(call, x), platform)), *types)
        return _native.obstacle(call.target, platform) or found[0]

    def _run(self, call: Call, step: Any, consts: list[Any], leaves: list[Any]) -> list[jax.Array]:
        trace, state, following = _follow(step, "cuda", consts, leaves)
        # A leaf that becomes another is copied first, since the leaves move on one at a time.
        saved = {i: _Buffer(x.type) for i, x in enumerate(following) if any(x is s for s in state)}
        buffers = [*state, *(b for _, _, results in trace.calls for b in results), *saved.values()]
        used = [*leaves, *(x for _, operands, _ in trace.calls for x in operands), *following]
        outside = {id(x): x for x in used if not isinstance(x, _Buffer)}
        numbers = {key: i for i, key in enumerate(outside)}
        numbers |= {id(b): len(outside) + 4 + i for i, b in enumerate(buffers)}

        def listed(arrays: Any) -> np.ndarray:
            return np.array([numbers[id(x)] for x in arrays], np.int64)

        steps = [_described(*own, numbers) for own in trace.calls]
        copies = listed(x for i, copy in saved.items() for x in (following[i], copy))
        steps.append({"target": "", "copies": copies})
        attributes = {f"{i}.{name}": x for i, own in enumerate(steps) for name, x in own.items()}
        triples = zip(
            leaves, state, (saved.get(i, x) for i, x in enumerate(following)), strict=True
        )

        batch = call.operands[0].batch_shape(leaves[0])
        types = [
            jax.ShapeDtypeStruct(batch, t)
            for t in (call.results[self.count].dtype, jnp.int32, jnp.int32)
        ]
        types += [
            jax.ShapeDtypeStruct((math.prod(batch), _PROGRESS_WORDS), jnp.int32),
            *(b.type for b in buffers),
        ]
        operands: list[Any] = list(map(jnp.asarray, outside.values()))
        moved = sum(x.size * x.dtype.itemsize for x in [*operands, *types])
        count = min(max(_ROUND_BYTES // moved, 1), _ROUND, self.max_steps)
        options = {
            "calls": len(steps),
            "round": count,
            "tol": self.tol,
            "max_steps": self.max_steps,
        }
        residual, taken, converged, _, *found = jax.ffi.ffi_call(call.target, types)(
            *operands,
            operands=" ".join(f"x{i}" for i in range(len(operands))),
            results=" ".join(f"y{i}" for i in range(len(types))),
            leaves=listed(x for triple in triples for x in triple),
            **{name: np.float64(x) for name, x in options.items()},
            **attributes,
        )
        residual = jnp.nan_to_num(residual, nan=jnp.inf, posinf=jnp.inf)
        return [*found[: self.count], residual, taken, converged != 0]


def _described(
    eqn: Any, operands: list[Any], results: list[_Buffer], numbers: dict[int, int]
) -> dict[str, Any]:
    """The attributes that plan.h reads for one custom call."""
    aliases = dict(eqn.params["input_output_aliases"])
    copies = [numbers[id(x)] for i, j in aliases.items() for x in (operands[i], results[j])]
    arrays = [results[aliases[i]] if i in aliases else x for i, x in enumerate(operands)] + results
    shapes = [var.aval.shape for var in (*eqn.invars, *eqn.outvars)]
    target = eqn.params["target_name"]
    return dict(eqn.params["attributes"]) | {
        "target": "jaxkern_launch" if target in _native.RUN_TIME_TARGETS else target,
        "copies": np.array(copies, np.int64),
        "arrays": np.array(
            [n for x, s in zip(arrays, shapes, strict=True) for n in (numbers[id(x)], len(s), *s)],
            np.int64,
        ),
    }
