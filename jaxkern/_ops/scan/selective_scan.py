"""Mamba's selective scan."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern import _native
from jaxkern._ops.scan import packing
from jaxkern._ops.scan.sequence_parallel import TimeShards
from jaxkern._primitive import (
    Op,
    Rejection,
    ShardedAxis,
    Signature,
    Sizes,
    accum_dtype,
    apply,
    arguments,
    every_pass,
    handler,
    slower,
    unsupported,
    with_standard_promotion,
)


@with_standard_promotion
def selective_scan(
    x: ArrayLike,
    dt: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    *,
    initial: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`h[t] = exp(dt[t] * A) * h[t-1] + dt[t] * x[t] * B[t]` and `y[t] = sum_n h[t] * C[t]`.

    `h` is float32 or wider, and no pass stores it for every step. The caller applies softplus to
    `dt`, the skip connection and the gate, all of which XLA fuses.

    Args:
      x: `[..., T, D]` floats.
      dt: `[..., T, D]` step sizes.
      A: `[D, N]` rates, usually negative.
      B: `[..., T, N]`.
      C: `[..., T, N]`.
      initial: `[..., D, N]`, the state before the first step, or None for zeros.
      segment_ids: `[..., T]` integers. Nothing crosses a step where the id changes. `initial`
        belongs to the first segment, and the state to the last.

    Returns:
      `y`, like `x`, and the last state `[..., D, N]` in float32 or wider. Both are differentiable.

    >>> ones = jnp.ones((3, 1))
    >>> y, state = jk.selective_scan(4 * ones, ones, jnp.log(jnp.array([[0.5]])), ones, ones)
    >>> y.round().tolist(), state.round().tolist()
    ([[4.0], [6.0], [7.0]], [[7.0]])
    """
    op = "selective_scan"
    x, A = arguments.floats(op, "x", x, min_rank=2), arguments.floats(op, "A", A)
    *batch, steps, channels = x.shape
    if A.ndim != 2 or len(A) != channels:
        raise ValueError(f"{op}: A must have shape ({channels}, N), got {A.shape}")

    def checked(name: str, value: ArrayLike, width: int) -> jax.Array:
        shape = (*batch, steps, width)
        return arguments.with_shape(op, name, arguments.floats(op, name, value), shape)

    series = {
        "x": x,
        "dt": checked("dt", dt, channels),
        "B": checked("B", B, A.shape[1]),
        "C": checked("C", C, A.shape[1]),
    }
    # If the dtypes differ, all are widened so that none loses precision.
    dtype = x.dtype if all(s.dtype == x.dtype for s in series.values()) else accum_dtype(x.dtype)
    initial = arguments.optional_floats(op, "initial", initial, (*batch, *A.shape))
    y, state = apply(
        _SELECTIVE_SCAN,
        {
            **{name: s.astype(dtype) for name, s in series.items()},
            "A": A,
            "initial": None if initial is None else initial.astype(accum_dtype(dtype)),
            "segment_ids": packing.checked_ids(op, segment_ids, x.shape[:-1]),
        },
    )
    return y.astype(x.dtype), state


_CHUNK_STEPS = 256  # The definition holds h for this many steps at a time.
_MIN_RATE = -1e30  # It decays to 0 as -inf does, but gives no NaN from inf * 0.


class _Steps(NamedTuple):
    x: jax.Array
    dt: jax.Array
    B: jax.Array
    C: jax.Array
    starts: jax.Array | None  # Whether a segment starts at the step.


def _definition(
    x: jax.Array,
    dt: jax.Array,
    A: jax.Array,
    B: jax.Array,
    C: jax.Array,
    initial: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    dtype = accum_dtype(x.dtype)
    A = _finite_rates(A.astype(dtype))
    # Zeros that are made from the operands are sharded as the operands are.
    h = jnp.zeros_like(A) + jnp.zeros_like(x.sum(0), dtype)[:, None] if initial is None else initial
    starts = None if segment_ids is None else packing.segment_starts(segment_ids)
    steps = _Steps(x, dt, B, C, starts)
    scan_chunk = jax.checkpoint(functools.partial(_chunk_scanner(), A))

    chunks, remainder = divmod(len(x), _CHUNK_STEPS)
    chunked_steps = len(x) - remainder
    ys = [x[:0]]
    if chunks:
        chunked = jax.tree.map(
            lambda s: s[:chunked_steps].reshape(chunks, _CHUNK_STEPS, *s.shape[1:]), steps
        )
        h, y = lax.scan(scan_chunk, h, chunked)
        ys.append(y.reshape(chunked_steps, x.shape[1]))
    if remainder:
        h, y = scan_chunk(h, jax.tree.map(lambda s: s[chunked_steps:], steps))
        ys.append(y)
    return jnp.concatenate(ys), h


def _finite_rates(A: jax.Array) -> jax.Array:
    return jnp.where(A < _MIN_RATE, _MIN_RATE, A)


def _chunk_scanner() -> Callable[..., tuple[jax.Array, jax.Array]]:
    """Both are correct on any platform. This picks the faster."""
    return _sequential_scan if jax.default_backend() == "cpu" else _parallel_scan


def _discretize(A: jax.Array, steps: _Steps) -> tuple[jax.Array, jax.Array]:
    """The decay and the increment of `h`."""
    x, dt, B = (s.astype(A.dtype) for s in (steps.x, steps.dt, steps.B))
    return jnp.exp(dt[..., None] * A), (dt * x)[..., None] * B[..., None, :]


def _reset(h: jax.Array, starts: jax.Array | None) -> jax.Array:
    return h if starts is None else jnp.where(starts[..., None, None], 0, h)


def _sequential_scan(A: jax.Array, h: jax.Array, steps: _Steps) -> tuple[jax.Array, jax.Array]:
    def advance(h: jax.Array, step: _Steps) -> tuple[jax.Array, jax.Array]:
        decay, increment = _discretize(A, step)
        h = decay * _reset(h, step.starts) + increment
        return h, (h * step.C.astype(h.dtype)).sum(-1).astype(step.x.dtype)

    return lax.scan(jax.checkpoint(advance, prevent_cse=False), h, steps)


class _Transition(NamedTuple):
    """h -> decay * h + increment, with h first set to 0 if it `resets`."""

    decay: jax.Array
    increment: jax.Array
    resets: jax.Array | None


def _parallel_scan(A: jax.Array, h: jax.Array, steps: _Steps) -> tuple[jax.Array, jax.Array]:
    def compose(first: _Transition, second: _Transition) -> _Transition:
        return _Transition(
            second.decay * _reset(first.decay, second.resets),
            second.decay * _reset(first.increment, second.resets) + second.increment,
            jax.tree.map(jnp.logical_or, first.resets, second.resets),
        )

    prefix = lax.associative_scan(compose, _Transition(*_discretize(A, steps), steps.starts))
    states = prefix.decay * _reset(h, prefix.resets) + prefix.increment
    return states[-1], (states * steps.C[:, None].astype(h.dtype)).sum(-1).astype(steps.x.dtype)


def _time_shard(
    time: ShardedAxis, initial: jax.Array | None = None, **inputs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Scans the shard from a zero state, exchanges the result, and scans it again."""
    shards = TimeShards(time)
    _, increment = apply(_SELECTIVE_SCAN, inputs)
    A = _finite_rates(inputs["A"].astype(increment.dtype))
    duration = inputs["dt"].sum(0, A.dtype)[:, None]
    if (ids := inputs.get("segment_ids")) is None:
        incoming = shards.incoming_state(initial, jnp.exp(duration * A), increment)
    else:
        has_start = packing.segment_starts(ids).any().astype(ids.dtype)
        first_ids, last_ids, has_starts = shards.all_gather(
            jnp.stack([ids[0], ids[-1], has_start])
        ).T
        begins_segment = first_ids != jnp.append(first_ids[0], last_ids[:-1])
        resets = begins_segment | (has_starts != 0)
        has_reset = resets[shards.index]
        decay = jnp.where(has_reset, 0, jnp.exp(jnp.where(has_reset, 0, duration) * A))
        incoming = shards.incoming_state(initial, decay, increment, resets)
        incoming = jnp.where(begins_segment[shards.index], 0, incoming)
    y, state = apply(_SELECTIVE_SCAN, {**inputs, "initial": incoming})
    # The state has no time axis, so the factory sums it over the shards.
    return y, jnp.where(shards.index == shards.count - 1, state, 0)


_TILE_STEPS = _native.CONSTANTS["selective_scan_tile_steps"]  # The state is saved this often.


def _limits(dtype: np.dtype, sizes: Sizes) -> Rejection | None:
    if dtype == np.float64:
        return unsupported("there is no kernel for float64")
    if sizes["t"] == 1:
        return slower("XLA fuses a single step with its neighbours")
    return None


_SELECTIVE_SCAN = Op(
    name="selective_scan",
    signature=Signature(
        "x(t, d), dt(t, d), A(d, n), B(t, n), C(t, n), initial(d, n):accum, segment_ids(t):int32"
        " -> y(t, d), state(d, n):accum",
        residuals="checkpoints(tiles, n, d):accum",
        parameters=["A"],
        splittable=["d", "t"],
    ),
    definition=_definition,
    implementations=every_pass(handler()),
    limits=_limits,
    derived_sizes=lambda sizes: {"tiles": -(-sizes["t"] // _TILE_STEPS)},
    shard_definitions={"t": _time_shard},
    linear_inputs=lambda options: [{"x", "initial"}, {"B", "initial"}, {"C"}],
)
