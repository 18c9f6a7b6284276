"""Linear attention and the delta rule in plain JAX, a chunk of steps at a time.

With `<a_i, b_j>` for the dot product of two rows, decayed from step `j` to step `i`, a chunk is

    e_i   = v_i - <k_i, S> - sum over j < i of <k_i, k_j> beta_j e_j      (a triangular solve)
    out_i = scale * (<q_i, S> + sum over j <= i of <q_i, k_j> beta_j e_j)

Each decay is the exponential of a sum over its own steps, and never of a difference of cumulative
sums, which a large log decay would make inaccurate.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._primitive import (
    accum_dtype,
    reference,
    sharding,
)

# Shorter chunks make the inverse and the halvings cheaper, but the gradient saves a state for each.
_CHUNK_STEPS = 32
_CHANNEL_CHUNK_STEPS = 16
_MIN_LOG_DECAY = -1e4  # It decays to 0 as -inf does, but gives no NaN from inf * 0.

_exact_einsum = functools.partial(jnp.einsum, precision="highest")


class _Steps(NamedTuple):
    query: jax.Array  # [t, k, d]
    key: jax.Array
    value: jax.Array  # [t, k, g, v]
    log_decay: jax.Array  # [t, k, g, 1 or d]
    beta: jax.Array | None  # [t, k, g, 1]


def reset_marker(dtype: np.dtype) -> np.floating:
    """A log decay that resets the state as -inf does, but that `jax_debug_infs` lets pass."""
    return np.finfo(dtype).min


def chunked(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array | None = None,
    initial: jax.Array | None = None,
    *,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    log_decay = log_decay if log_decay.ndim == 4 else log_decay[..., None]
    steps = _Steps(query, key, value, log_decay, None if beta is None else beta[..., None])
    steps = jax.tree.map(lambda x: sharding.gather_along(x, 0), steps)
    if initial is None:  # Zeros that are made from the operands are sharded as the operands are.
        outer = key.sum(0)[:, None, :, None] * value.sum(0)[:, :, None]
        initial = jnp.zeros_like(outer, accum_dtype(value.dtype))

    # A matmul would spread a NaN over its whole chunk, so NaNs are taken out and put back after.
    is_out_lost, is_state_lost = _reached_by_non_finite(steps, initial)
    steps = steps._replace(
        log_decay=jnp.where(steps.log_decay < _MIN_LOG_DECAY, _MIN_LOG_DECAY, steps.log_decay)
    )
    steps, state = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), (steps, initial))

    length = value.shape[0]
    size = _CHUNK_STEPS if log_decay.shape[-1] == 1 else _CHANNEL_CHUNK_STEPS
    if isinstance(length, int):
        size = min(size, 1 << max(length - 1, 0).bit_length())
    chunks = -(-length // size)

    def in_chunks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, chunks * size - length)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(chunks, size, *x.shape[1:])

    advance = jax.checkpoint(functools.partial(_advance, scale), prevent_cse=False)
    state, out = lax.scan(advance, state, jax.tree.map(in_chunks, steps))
    out = lax.collapse(out, 0, 2)[:length]
    return _with_nan(is_out_lost[..., None], out), _with_nan(is_state_lost[..., None, None], state)


def _reached_by_non_finite(steps: _Steps, initial: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each head's outputs and last state, whether such an input came since the last reset."""

    def has_any(x: jax.Array) -> jax.Array:
        return ~jnp.isfinite(x).all(-1)

    spoils = has_any(steps.key)[..., None] | has_any(steps.value)
    spoils |= ~(steps.log_decay < jnp.inf).all(-1)
    if steps.beta is not None:
        spoils |= has_any(steps.beta)
    resets = (steps.log_decay <= reset_marker(steps.log_decay.dtype)).all(-1)
    # The latest event decides. It is odd if it spoils the state.
    time = 2 + 2 * lax.iota(jnp.int32, spoils.shape[0])[:, None, None]
    events = jnp.where(spoils | resets, time + spoils, 0)
    first = jnp.zeros_like(events.sum(0)) + has_any(initial).any(-1)
    is_spoiled = lax.cummax(jnp.concatenate([first[None], events])) % 2 == 1
    return is_spoiled[1:] | has_any(steps.query)[..., None], is_spoiled[-1]


def _with_nan(where: jax.Array, x: jax.Array) -> jax.Array:
    return x + jnp.where(where, jnp.nan, 0).astype(x.dtype)


def _advance(scale: float, state: jax.Array, chunk: _Steps) -> tuple[jax.Array, jax.Array]:
    dtype = chunk.value.dtype
    einsum = _exact_einsum if dtype == state.dtype else jnp.einsum
    # Time moves next to the last axis, and the keys get an axis for their heads.
    query, key, value, log_decay, beta = jax.tree.map(
        lambda x: jnp.moveaxis(x.astype(state.dtype), 0, -2), chunk
    )
    size = value.shape[-2]
    up_to = np.tri(size, dtype=state.dtype)
    from_start = jnp.exp(_exact_einsum("is,kgsd->kgid", up_to, log_decay))
    to_end = jnp.exp(_exact_einsum("is,kgsd->kgid", 1 - up_to, log_decay))

    # One decay a head moves out of the matmuls, which then serve a whole group of heads.
    has_head_decay = log_decay.shape[-1] == 1

    def read(rows: jax.Array) -> jax.Array:
        if has_head_decay:
            return from_start * einsum("kid,kgdv->kgiv", rows, state)
        return einsum("kgid,kgdv->kgiv", rows[:, None] * from_start, state)

    def with_keys(rows: jax.Array) -> jax.Array:
        """`<rows_i, k_j>` for j <= i."""
        if has_head_decay:
            between = _exact_einsum(
                "is,kgsj->kgij", up_to, log_decay * np.tril(up_to, -1)[None, None]
            )
            return einsum("kid,kjd->kij", rows, key)[:, None] * (jnp.exp(between) * up_to)
        spans, pairs = (x.astype(state.dtype) for x in _halvings(size))
        factors = jnp.exp(_exact_einsum("lis,kgsd->kglid", spans, log_decay))
        left, right = (x[:, None, None] * factors for x in (rows, key))
        return (einsum("kglid,kgljd->kglij", left, right) * pairs).sum(-3)

    update = value
    if beta is not None:
        inverse = _unit_lower_inverse(with_keys(key) * beta.mT * np.tril(up_to, -1)[None, None])
        update = beta * einsum("kgij,kgjv->kgiv", inverse, value - read(key))
    out = scale * (read(query) + einsum("kgij,kgjv->kgiv", with_keys(query), update))
    if has_head_decay:
        added = einsum("kid,kgiv->kgdv", key, to_end * update)
    else:
        added = einsum("kgid,kgiv->kgdv", key[:, None] * to_end, update)
    return from_start[..., -1, :, None] * state + added, jnp.moveaxis(out, -2, 0).astype(dtype)


@jax.custom_jvp
def _unit_lower_inverse(lower: jax.Array) -> jax.Array:
    """The inverse of `I + lower`, from those of its diagonal blocks, doubled in size each time.

    `triangular_solve` on a batch can deadlock a CPU's thread pool.
    """
    diagonal, *cuts = _halvings(lower.shape[-1])[1].astype(lower.dtype)[:, None, None]
    inverse = diagonal - lower * (cuts[0] if cuts else 0)
    for cut in cuts[1:]:
        inverse -= _exact_einsum("kgis,kgsr,kgrj->kgij", inverse, lower * cut, inverse)
    return inverse


@_unit_lower_inverse.defjvp
def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    inverse = _unit_lower_inverse(*primals)
    return inverse, -_exact_einsum("kgis,kgsr,kgrj->kgij", inverse, *tangents, inverse)


def _halvings(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorts a chunk's pairs of steps by the cut, in repeated halving, that comes between them.

    A pair's decay is then a product of two factors, each from a step to that cut, and at most 1.
    The first level is the diagonal.

    Returns:
      `spans[level, i, s]`, whether step `s` counts in step `i`'s factor, and `pairs[level, i, j]`.
    """
    rows, columns = np.ogrid[:size, :size]
    spans, pairs = [np.zeros((size, size), bool)], [rows == columns]
    for level in range(size.bit_length() - 1):
        cut = (rows >> level | 1) << level
        spans.append(
            np.where(
                rows >= cut,
                (cut <= columns) & (columns <= rows),
                (rows < columns) & (columns < cut),
            )
        )
        pairs.append((rows > columns) & ((rows ^ columns) >> level == 1))
    return np.stack(spans), np.stack(pairs)


IMPLEMENTATION = reference.as_implementation("chunked JAX")
