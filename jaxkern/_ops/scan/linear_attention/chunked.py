"""All three passes, by the chunked kernels on tensor cores.

Their matmuls spread a NaN over a chunk and past resets, and it then shows in the last state. The
recurrent kernels run again any key head where it does, and otherwise return at once.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp

from jaxkern import _native
from jaxkern._ops.scan.linear_attention import float32, plan, recurrent, widths
from jaxkern._ops.scan.linear_attention.overflow import or_in_float32
from jaxkern._ops.scan.linear_attention.problem import (
    CHUNK_STEPS,
    Operands,
    Pass,
    Scans,
    check_kernels,
    implementation,
)
from jaxkern._primitive import (
    Arrays,
    Implementation,
    Problem,
    Rejection,
    aligned,
    unsupported,
)
from jaxkern._primitive.op import Check

_GATE_WORDS = _native.CONSTANTS["linear_attention_gate_words"]
_MIN_LOG_DECAY = _native.CONSTANTS["linear_attention_min_log_decay"]
_MIN_STEPS = 16  # Below this, the recurrent kernel's one launch is faster.
# How many columns of state fill a large card. It is no query of the card, so that results do not
# depend on it.
_COLUMNS_PER_CARD = 128 * 128
_MIN_SEGMENTS = 3  # Splitting time about doubles a scan's work.
_MIN_SEGMENT_CHUNKS = 8


def _check(problem: Problem) -> Rejection | None:
    sizes = problem.sizes
    if rejection := check_kernels(problem):
        return rejection
    if problem.dtype == jnp.float32 and not problem.options["allows_tf32"]:
        return unsupported("tensor cores are less exact than the matmul precision asks")
    limit = widths.max_key_width(problem, _has_channel_decay(problem))
    if problem.has("beta") and sizes["d"] > limit:
        return unsupported(f"the chunked delta rule takes keys of up to {limit} here")
    if sizes["t"] < _MIN_STEPS:
        return unsupported(f"there are fewer than {_MIN_STEPS} steps")
    return None


def _has_channel_decay(problem: Problem) -> bool:
    return any(slot.name == "log_decay" and "d" in slot.core for slot in problem.call.inputs)


def _check_tangent(problem: Problem) -> Rejection | None:
    if _has_channel_decay(problem):
        return _check(problem) or unsupported("the chunked tangent takes one decay for each head")
    return _check(problem)


def _aligned(x: Operands) -> Operands:
    names = "query", "key", "value", "d_query", "d_key", "d_value", "d_out", "log_decay"
    return x.with_arrays({name: aligned(y) if name in names else y for name, y in x.arrays.items()})


def _prepare(x: Operands) -> Arrays:
    types = {"gates": x.wide(x.heads, x.chunks, _GATE_WORDS)}
    if not x.has_channel_decay:  # The scans find the matrices themselves.
        return x.call("chunked_attention_prepare", {}, types)
    types["matrices"] = x.narrow(x.heads, x.chunks, 1 + x.is_delta, CHUNK_STEPS, CHUNK_STEPS)
    types["decayed"] = x.narrow(x.steps, x.heads * (2 + x.is_delta), x.key_width)
    return x.call("chunked_attention_prepare", {"query": x.arrays["query"]}, types)


def _segments(x: Operands) -> int:
    """Into how many segments time is split, so that a few heads still fill the card."""
    if x.is_delta and x.key_width > plan.NARROW_KEY_WIDTH:  # Its transitions would be too large.
        return 1
    columns = math.prod(x.batch) * x.heads * 64 * math.ceil(x.value_width / 64)
    # The segments' states are joined one after another, at about the cost of a chunk each.
    wanted = min(
        _COLUMNS_PER_CARD // columns, x.chunks // _MIN_SEGMENT_CHUNKS, math.isqrt(x.chunks)
    )
    return math.ceil(x.chunks / math.ceil(x.chunks / wanted)) if wanted >= _MIN_SEGMENTS else 1


@dataclasses.dataclass(frozen=True)
class _Scanner:
    """Scans all segments of time at once. Each takes `S` to `transition @ S + increment`."""

    x: Operands
    prepared: Arrays
    segments: int
    transitions: jax.Array | None = None  # Where they are matrices.

    @classmethod
    def of(cls, x: Operands) -> Self:
        scanner = cls(x, _prepare(x), _segments(x))
        if scanner.segments == 1 or not x.is_delta:
            return scanner
        # With no values, the identity becomes the transition.
        shape = 1, x.batch[1], scanner.segments, x.heads, x.key_width, x.key_width
        identity = jnp.broadcast_to(jnp.eye(x.key_width, dtype=jnp.float32), shape)
        saved = () if x.has_channel_decay else ("saved_solves",)
        found = scanner._call({"initial": identity}, x.key_width, saved, False)
        solves = {"solves": found["saved_solves"]} if saved else {}
        return cls(x, {**scanner.prepared, **solves}, scanner.segments, found["state"])

    def run(
        self,
        value: jax.Array,
        initial: jax.Array | None,
        query: jax.Array | None,
        results: tuple[str, ...],
        reverse: bool = False,
        added_outputs: jax.Array | None = None,
        added_states: jax.Array | None = None,
    ) -> Arrays:
        """Gives the last state and `results`. The reverse scan always needs `query`."""
        summary = {
            "value": value,
            "added_states": added_states,
            "query": query if reverse else None,
        }
        operands = {**summary, "query": query, "added_outputs": added_outputs}
        if self.segments == 1:
            incoming = None if initial is None else initial[:, :, None]
        else:
            increments = self._call(summary, self.x.value_width, (), reverse)["state"]
            incoming = self._incoming(initial, increments, reverse)
        found = self._call({**operands, "initial": incoming}, self.x.value_width, results, reverse)
        return {**found, "state": found["state"][:, :, 0 if reverse else -1]}

    def saved_for_derivatives(self) -> Arrays:
        """The state before each chunk, and for the delta rule its errors as "out"."""
        x = self.x
        saved = ("checkpoints", "out") if x.is_delta else ("checkpoints",)
        return self.run(x.arrays["value"], x.arrays.get("initial"), None, saved)

    def _call(
        self,
        operands: Mapping[str, jax.Array | None],
        width: int,
        results: tuple[str, ...],
        reverse: bool,
    ) -> Arrays:
        x = self.x
        types = x.scan_types(*results) | {
            "state": x.wide(self.segments, x.heads, x.key_width, width)
        }
        return x.call(
            "chunked_attention_scan", {**self.prepared, **operands}, types, reverse=reverse
        )

    def _incoming(
        self, initial: jax.Array | None, increments: jax.Array, reverse: bool
    ) -> jax.Array:
        x = self.x
        if self.transitions is None:
            return self._incoming_by_decays(initial, increments, reverse)
        operands = {"transitions": self.transitions, "increments": increments, "initial": initial}
        types = {"incoming": x.wide(*increments.shape[2:])}
        return x.call("chunked_attention_join", operands, types, reverse=reverse)["incoming"]

    def _incoming_by_decays(
        self, initial: jax.Array | None, increments: jax.Array, reverse: bool
    ) -> jax.Array:
        """Diagonal transitions are elementwise work, which XLA fuses."""
        x = self.x
        log_decay = x.arrays["log_decay"]
        steps = self.segments * math.ceil(x.chunks / self.segments) * CHUNK_STEPS
        padded = jnp.pad(log_decay, [(0, 0), (0, 0), (0, steps - x.steps), (0, 0), (0, 0)])
        by_segment = padded.reshape(*log_decay.shape[:2], self.segments, -1, *log_decay.shape[3:])
        decays = jnp.exp(by_segment.sum(3))[..., None]
        zeros = jnp.zeros_like(increments[:, :, 0])
        states = [zeros if initial is None else zeros + initial]
        for segment in sorted(range(self.segments), reverse=reverse)[:-1]:
            states.append(decays[:, :, segment] * states[-1] + increments[:, :, segment])
        return jnp.stack(states[::-1] if reverse else states, 2)


def _needs_repair(x: Operands, *states: jax.Array) -> jax.Array:
    by_key_head = jnp.stack(states, 3).reshape(*x.batch, x.key_heads, -1)
    return jnp.any(~jnp.isfinite(by_key_head), -1).astype(jnp.int32)


def _value(x: Operands) -> Arrays:
    scanner = _Scanner.of(x)
    results = scanner.run(x.arrays["value"], x.arrays.get("initial"), x.arrays["query"], ("out",))
    return recurrent.value(x, _needs_repair(x, results["state"]), results)


def _tangent(x: Operands) -> Arrays:
    scanner = _Scanner.of(x)
    forward = scanner.saved_for_derivatives()
    varied = x.arrays.keys() & {"query", "key", "value", "log_decay", "beta"}
    operands = {
        "query": x.arrays["query"],
        "errors": forward.get("out", x.arrays["value"]),
        "checkpoints": forward["checkpoints"],
        "gates": scanner.prepared["gates"],
        **{f"d_{n}": x.arrays.get(f"d_{n}", jnp.zeros_like(x.arrays[n])) for n in sorted(varied)},
    }
    rows, states = x.scan_types("out", "checkpoints").values()
    types = {"added_outputs": rows, "added_states": states} | (
        {"value": rows} if x.is_delta else {}
    )
    added = x.call("chunked_attention_tangent", operands, types, {"checkpoints": "added_states"})
    results = scanner.run(
        added.get("value", operands["d_value"]),
        x.arrays.get("d_initial"),
        x.arrays["query"],
        ("out",),
        added_outputs=added["added_outputs"],
        added_states=added["added_states"],
    )
    needs_repair = _needs_repair(x, forward["state"], results["state"])
    return recurrent.tangent(x, needs_repair, {f"d_{name}": y for name, y in results.items()})


def _gradient(x: Operands) -> Arrays:
    scanner = _Scanner.of(x)
    saved = "checkpoints", "out"
    scans = Scans(
        scanner.saved_for_derivatives(),
        scanner.run(x.cotangent(), x.arrays.get("d_state"), x.arrays["query"], saved, reverse=True),
    )
    needs_repair = _needs_repair(x, scans.forward["state"], scans.reverse["state"])
    scans = recurrent.scans(x, needs_repair, scans)

    operands = {
        **scans.operands(x),
        "gates": scanner.prepared["gates"],
        "needs_repair": needs_repair,
    }
    aliases = {"d_updates": "d_value"} if x.is_delta else {}
    results = x.call("chunked_attention_gradient", operands, x.gradient_types(), aliases)
    gradients = scans.gradients(x, recurrent.last_step(x, scans, needs_repair, results))
    if x.has_channel_decay:  # That kernel does the following itself, which saves a large pass.
        return gradients
    # Where the kernels raised a log decay to the minimum, its gradient is only rounding error.
    is_raised = x.arrays["log_decay"] < _MIN_LOG_DECAY
    return gradients | {"d_log_decay": jnp.where(is_raised, 0, gradients["d_log_decay"])}


def _implementation(run: Pass, in_steps: Pass, check: Check) -> Implementation:
    """`in_steps` is the same pass by the recurrent kernels, which have float32's range."""
    fitted = widths.at_any_width(lambda x: run(_aligned(x)))
    guarded = or_in_float32(float32.in_float16(fitted, in_steps), in_steps)
    return implementation(guarded, check, "the chunked kernels")


VALUE = _implementation(_value, recurrent.value, _check)
TANGENT = _implementation(_tangent, recurrent.tangent, _check_tangent)
GRADIENT = _implementation(_gradient, recurrent.gradient, _check)
