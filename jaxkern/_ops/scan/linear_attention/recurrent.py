"""The kernels that take one step at a time: for decoding, and for exact float32.

They also repair the chunked kernels' results, in place, for the key heads in `needs_repair`.
"""

import math

import jax

from jaxkern._ops.scan.linear_attention import plan
from jaxkern._ops.scan.linear_attention.overflow import or_in_float32
from jaxkern._ops.scan.linear_attention.problem import (
    CHUNK_STEPS,
    Operands,
    Scans,
    Type,
    check_kernels,
    implementation,
)
from jaxkern._primitive import Arrays, Problem, Rejection, slower

# Elements. Up to here, the kernels' steps take less time than plain JAX's launches for a chunk.
_MAX_LATENCY_BOUND_STATE = 2**19


def _call(
    x: Operands,
    handler: str,
    operands: dict[str, jax.Array | None],
    types: dict[str, Type],
    needs_repair: jax.Array | None,
    chunked: Arrays,
    aliases: dict[str, str] | None = None,
) -> Arrays:
    """`chunked` has the results that stand wherever no repair is needed."""
    aliases = aliases or {}
    kept = {f"chunked_{name}": y for name, y in chunked.items() if name not in aliases.values()}
    aliases = aliases | {name: name.removeprefix("chunked_") for name in kept}
    operands = {**operands, **kept, "needs_repair": needs_repair}
    return x.call(f"recurrent_attention_{handler}", operands, types, aliases)


def value(
    x: Operands, needs_repair: jax.Array | None = None, chunked: Arrays | None = None
) -> Arrays:
    operands = {name: x.arrays.get(name) for name in ("query", "value", "initial")}
    types, initial = x.scan_types("out", "state"), x.arrays.get("initial")
    # A step of decoding is one pass over the state, so it updates a donated one in place.
    is_in_place = not chunked and initial is not None and initial.shape == types["state"].shape
    aliases = {"initial": "state"} if is_in_place else {}
    return _call(x, "fwd", operands, types, needs_repair, chunked or {}, aliases)


def scans(
    x: Operands, needs_repair: jax.Array | None = None, chunked: Scans | None = None
) -> Scans:
    chunked = chunked or Scans({}, {})
    operands = {name: x.arrays.get(name) for name in ("value", "initial")}
    types = x.scan_types("state", "checkpoints") | (x.scan_types("out") if x.is_delta else {})
    forward = _call(x, "fwd", operands, types, needs_repair, chunked.forward)
    operands = {
        "query": x.arrays["query"],
        "value": x.cotangent(),
        "initial": x.arrays.get("d_state"),
    }
    types = x.scan_types("state", "checkpoints", "out")
    return Scans(forward, _call(x, "reverse", operands, types, needs_repair, chunked.reverse))


def last_step(
    x: Operands,
    scanned: Scans,
    needs_repair: jax.Array | None = None,
    chunked: Arrays | None = None,
) -> Arrays:
    operands, chunked = scanned.operands(x), chunked or {}
    if "d_value" in chunked:  # The chunked kernel left `y` there for the heads that it skipped.
        operands["d_updates"] = chunked["d_value"]
    aliases = {"d_updates": "d_value"} if x.is_delta else {}
    return _call(x, "vjp", operands, x.gradient_types(), needs_repair, chunked, aliases)


def tangent(
    x: Operands, needs_repair: jax.Array | None = None, chunked: Arrays | None = None
) -> Arrays:
    return _call(
        x, "jvp", dict(x.arrays), x.scan_types("d_out", "d_state"), needs_repair, chunked or {}
    )


def gradient(x: Operands) -> Arrays:
    scanned = scans(x)
    return scanned.gradients(x, last_step(x, scanned))


def _check(problem: Problem) -> Rejection | None:
    sizes = problem.sizes
    state = math.prod(problem.batch_shape) * math.prod(sizes[axis] for axis in "kgdv")
    has_head_decay = all("d" not in x.core for x in problem.call.inputs if x.name == "log_decay")
    is_wide = sizes["d"] > plan.NARROW_KEY_WIDTH and state > _MAX_LATENCY_BOUND_STATE
    if is_wide and has_head_decay and sizes["t"] >= CHUNK_STEPS // 4:
        return check_kernels(problem) or slower("matmuls are faster than steps on a wide state")
    return check_kernels(problem)


_NAME = "the recurrent kernel"
VALUE = implementation(value, _check, _NAME)
TANGENT = implementation(tangent, _check, _NAME)
GRADIENT = implementation(or_in_float32(gradient, gradient), _check, f"{_NAME}s")
