"""Mamba's selective scan."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops import documents
from jaxkern._ops.time_shares import AlongTime, Shares
from jaxkern._primitive import Op, Signature, apply, arguments, wide
from jaxkern._primitive.op import Sizes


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
    # Where the dtypes differ, none loses precision.
    dtype = x.dtype if all(s.dtype == x.dtype for s in series.values()) else wide(x.dtype)
    initial = arguments.optional_floats(op, "initial", initial, (*batch, *A.shape))
    y, state = apply(
        _SELECTIVE_SCAN,
        {
            **{name: s.astype(dtype) for name, s in series.items()},
            "A": A,
            "initial": None if initial is None else initial.astype(wide(dtype)),
            "segment_ids": documents.checked_ids(op, segment_ids, x.shape[:-1]),
        },
    )
    return y.astype(x.dtype), state


# The plain definition holds h for this many steps at a time.
_CHUNK_STEPS = 256
# The fastest rate. It decays to 0 as -inf does, but gives no NaN from inf * 0.
_LEAST_RATE = -1e30


def _definition(
    x: jax.Array,
    dt: jax.Array,
    A: jax.Array,
    B: jax.Array,
    C: jax.Array,
    initial: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    dtype = wide(x.dtype)
    A = jnp.where(A < _LEAST_RATE, _LEAST_RATE, A.astype(dtype))
    # Made from the operands, the state is sharded as they are.
    h = jnp.zeros_like(A) + jnp.zeros_like(x.sum(0), dtype)[:, None] if initial is None else initial
    series = x, dt, B, C, None if segment_ids is None else documents.starts(segment_ids)
    scan_chunk = jax.checkpoint(partial(_chunk_scanner(), A))

    chunks, rest = divmod(len(x), _CHUNK_STEPS)
    whole, ys = len(x) - rest, [x[:0]]
    if chunks:
        split = jax.tree.map(
            lambda s: s[:whole].reshape(chunks, _CHUNK_STEPS, *s.shape[1:]), series
        )
        h, y = lax.scan(scan_chunk, h, split)
        ys.append(y.reshape(whole, x.shape[1]))
    if rest:
        h, y = scan_chunk(h, jax.tree.map(lambda s: s[whole:], series))
        ys.append(y)
    return jnp.concatenate(ys), h


def _chunk_scanner() -> Callable[..., tuple[jax.Array, jax.Array]]:
    """Both are right anywhere; this is the faster."""
    return _step_by_step if jax.default_backend() == "cpu" else _in_parallel


def _discretize(
    A: jax.Array, x: jax.Array, dt: jax.Array, B: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, dt, B = (s.astype(A.dtype) for s in (x, dt, B))
    return jnp.exp(dt[..., None] * A), (dt * x)[..., None] * B[..., None, :]


def _dropped(h: jax.Array, starts: jax.Array | None) -> jax.Array:
    return h if starts is None else jnp.where(starts[..., None, None], 0, h)


def _step_by_step(A: jax.Array, h: jax.Array, series: Any) -> tuple[jax.Array, jax.Array]:
    def step(h: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        x, dt, B, C, starts = inputs
        decay, added = _discretize(A, x, dt, B)
        h = decay * _dropped(h, starts) + added
        return h, (h * C.astype(h.dtype)).sum(-1).astype(x.dtype)

    return lax.scan(jax.checkpoint(step, prevent_cse=False), h, series)


def _in_parallel(A: jax.Array, h: jax.Array, series: Any) -> tuple[jax.Array, jax.Array]:
    def compose(f: Any, g: Any) -> Any:
        starts = None if f[2] is None else f[2] | g[2]
        return f[0] * g[0], g[0] * _dropped(f[1], g[2]) + g[1], starts

    x, dt, B, C, starts = series
    decay, added, started = lax.associative_scan(compose, (*_discretize(A, x, dt, B), starts))
    hs = _dropped(decay * h, started) + added
    return hs[-1], (hs * C[:, None].astype(h.dtype)).sum(-1).astype(x.dtype)


def _of_share(
    shares: Shares, initial: jax.Array | None = None, **inputs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    _, added = apply(_SELECTIVE_SCAN, inputs)
    A, ids = inputs["A"].astype(added.dtype), inputs.get("segment_ids")
    decay = jnp.exp(
        inputs["dt"].sum(0, A.dtype)[:, None] * jnp.where(A < _LEAST_RATE, _LEAST_RATE, A)
    )
    if ids is None:
        entering = shares.entering(initial, decay, added)
    else:
        own = jnp.stack([ids[0], ids[-1], documents.starts(ids).any().astype(ids.dtype)])
        first, last, changes = shares.of_all(own).T
        is_new = first != jnp.append(first[0], last[:-1])
        entering = shares.entering(initial, decay, added, is_new | (changes != 0))
        entering = jnp.where(is_new[shares.own], 0, entering)
    y, state = apply(_SELECTIVE_SCAN, {**inputs, "initial": entering})
    return y, jnp.where(shares.own == shares.count - 1, state, 0)


_TILE_STEPS = 16  # The kernels save the state this often.


def _unsupported(dtype: np.dtype, sizes: Sizes) -> str | None:
    return "there is no kernel for float64" if dtype == np.float64 else None


def _slow(sizes: Sizes) -> str | None:
    return "XLA fuses a single step with its neighbours" if sizes["t"] == 1 else None


_SELECTIVE_SCAN = Op(
    "selective_scan",
    Signature(
        "x(t, d), dt(t, d), A(d, n), B(t, n), C(t, n), initial(d, n):wide, segment_ids(t):int32"
        " -> y(t, d), state(d, n):wide",
        saved="checkpoints(tiles, n, d):wide",
        shared=["A"],
        splittable="d t",
    ),
    _definition,
    AlongTime(_of_share),
    derived_sizes=lambda sizes: {"tiles": -(-sizes["t"] // _TILE_STEPS)},
    unsupported=_unsupported,
    slow=_slow,
)
