"""Linear attention and the delta rule in plain JAX, a chunk of steps at a time.

With `<a_i, b_j>` for the dot product of two rows, decayed from step `j` to step `i`, a chunk is

    e_i   = v_i - <k_i, S> - sum over j < i of <k_i, k_j> beta_j e_j      (a triangular solve)
    out_i = scale * (<q_i, S> + sum over j <= i of <q_i, k_j> beta_j e_j)

Each decay is the exponential of a sum over its own steps, and never of a difference of cumulative
sums, which a large log decay would make inaccurate.

A matmul multiplies by 0 what a row must not see, and so would spread a NaN over its chunk and past
a reset. Each factor is therefore masked by `where`, and `masking` does the matmuls that mix rows.
That takes up to 1.7 times as long, so the implementation first tries without.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._primitive import accum_dtype, masking, reference, sharding, with_standard_promotion

# Shorter chunks make the inverse and the halvings cheaper, but the gradient saves a state for each.
_CHUNK_STEPS = 32
_CHANNEL_CHUNK_STEPS = 16
_MIN_LOG_DECAY = -1e4  # It decays to 0 as -inf does, but gives no NaN from inf * 0.

_exact_matmul = functools.partial(jnp.matmul, precision="highest")
_Mask = jax.Array | np.ndarray | None  # None keeps everything.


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
    allows_tf32: bool,
    confines_nan: bool = True,
) -> tuple[jax.Array, jax.Array]:
    log_decay = log_decay if log_decay.ndim == 4 else log_decay[..., None]
    steps = _Steps(query, key, value, log_decay, None if beta is None else beta[..., None])
    steps = jax.tree.map(lambda x: sharding.gather_along(x, 0), steps)
    if initial is None:  # Zeros that are made from the operands are sharded as the operands are.
        outer = key.sum(0)[:, None, :, None] * value.sum(0)[:, :, None]
        initial = jnp.zeros_like(outer, accum_dtype(value.dtype))

    length = value.shape[0]
    if isinstance(length, int) and length == 1:
        return _one_step(scale, initial, jax.tree.map(lambda x: x[0], steps))
    size = _CHUNK_STEPS if log_decay.shape[-1] == 1 else _CHANNEL_CHUNK_STEPS
    if isinstance(length, int):
        size = min(size, 1 << max(length - 1, 0).bit_length())
    chunks = -(-length // size)

    def in_chunks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, chunks * size - length)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(chunks, size, *x.shape[1:])

    precision = "default" if allows_tf32 or value.dtype.itemsize == 2 else "highest"
    advance = jax.checkpoint(
        functools.partial(_advance, scale, precision, confines_nan), prevent_cse=False
    )
    state, out = lax.scan(advance, initial, jax.tree.map(in_chunks, steps))
    return lax.collapse(out, 0, 2)[:length], state


@with_standard_promotion
def _one_step(scale: float, state: jax.Array, step: _Steps) -> tuple[jax.Array, jax.Array]:
    """With sums in place of matmuls, XLA fuses each pass over the state."""
    query, key = (x.astype(state.dtype)[:, None, :, None] for x in (step.query, step.key))
    log_decay = step.log_decay[..., None]
    resets = (log_decay <= reset_marker(log_decay.dtype)).all(-2, keepdims=True)
    decay = jnp.exp(jnp.where(log_decay < _MIN_LOG_DECAY, _MIN_LOG_DECAY, log_decay))
    state = decay * jnp.where(resets, 0, state)
    update = step.value.astype(state.dtype)
    if step.beta is not None:
        update = step.beta * (update - jnp.sum(key * state, -2))
    state += key * update[..., None, :]
    return (scale * jnp.sum(query * state, -2)).astype(step.value.dtype)[None], state


@with_standard_promotion
def _advance(
    scale: float, precision: str, confines_nan: bool, state: jax.Array, chunk: _Steps
) -> tuple[jax.Array, jax.Array]:
    dtype = chunk.value.dtype
    matmul = functools.partial(jnp.matmul, precision=precision)
    einsum = functools.partial(jnp.einsum, precision=precision)
    # Time moves next to the last axis, and the keys get an axis for their heads.
    query, key, value, log_decay, beta = jax.tree.map(
        lambda x: jnp.moveaxis(x.astype(state.dtype), 0, -2), chunk
    )
    query, key = query[:, None], key[:, None]
    size = value.shape[-2]
    up_to = np.tri(size, dtype=bool)

    resets = (log_decay <= reset_marker(log_decay.dtype)).all(-1, keepdims=True)
    log_decay = jnp.where(log_decay < _MIN_LOG_DECAY, _MIN_LOG_DECAY, log_decay)
    sees: jax.Array | np.ndarray = up_to
    is_same = is_first = is_last = None
    if confines_nan:  # Otherwise a reset is only a decay of 0.
        document = (resets.mT & up_to).sum(-1, jnp.int32, keepdims=True)
        is_same = document == document.mT
        sees, is_first, is_last = is_same & up_to, document == 0, document == document[..., -1:, :]
    has_head_decay = log_decay.shape[-1] == 1
    # With no mask for each head, such a decay moves out of the matmuls with the state too.
    shares_keys = has_head_decay and not confines_nan

    def mix(matrix: jax.Array, rows: jax.Array) -> jax.Array:
        if confines_nan:
            return masking.masked_matmul(jnp.asarray(sees), matrix, rows, matmul)
        return matmul(matrix, rows)

    def row_products(a: jax.Array, b: jax.Array) -> jax.Array:
        return masking.row_products(a, b, matmul) if confines_nan else matmul(a, b.mT)

    def decay(spans: np.ndarray, logs: jax.Array, is_used: _Mask) -> jax.Array:
        """Over the steps that each row of `spans` marks."""
        matrix = jnp.asarray(spans, logs.dtype)
        if is_same is None:
            return jnp.exp(_sum_steps(matrix, logs))
        mask = spans & is_same.reshape(*is_same.shape[:2], *[1] * (spans.ndim - 2), size, size)
        return jnp.exp(_only(is_used, masking.masked_matmul(mask, matrix, logs, _sum_steps)))

    from_start, to_end = decay(up_to, log_decay, is_first), decay(~up_to, log_decay, is_last)

    def read(rows: jax.Array) -> jax.Array:
        if shares_keys:
            return from_start * einsum("kid,kgdv->kgiv", rows[:, 0], state)
        return _only(is_first, matmul(_only(is_first, rows * from_start), state))

    def with_keys(rows: jax.Array) -> jax.Array:
        """`<rows_i, k_j>` where step `i` sees step `j`, and otherwise 0."""
        if has_head_decay:  # It moves out of a matmul that serves several heads.
            between = decay(up_to, _only(np.tril(up_to, -1), log_decay), sees)
            products = _only(sees, row_products(rows, key)) * between
            return _only(sees, products) if confines_nan else products
        spans, pairs = _halvings(size)
        factors = decay(spans, log_decay[:, :, None], None)
        left, right = (x[:, :, None] * factors for x in (rows, key))
        return _only(sees, _only(pairs, row_products(left, right)).sum(-3))

    update = value
    if beta is not None:
        lower = _only(sees & ~up_to.T, with_keys(key) * beta.mT)
        if confines_nan:
            lower, rest = masking.split(lower)
        inverse = _unit_lower_inverse(lower, is_same)
        if confines_nan:
            inverse = _only(sees, masking.join(inverse, rest.sum(-1, keepdims=True)))
        update = beta * mix(inverse, value - read(key))
    out = scale * (read(query) + mix(with_keys(query), update))
    if shares_keys:
        added = einsum("kid,kgiv->kgdv", key[:, 0], to_end * update)
    else:
        added = matmul(_only(is_last, key * to_end).mT, _only(is_last, update))
    kept = state if is_first is None else _only(is_first[..., -1:, :], state)
    state = from_start[..., -1, :, None] * kept + added
    return state, jnp.moveaxis(out, -2, 0).astype(dtype)


def _only(mask: _Mask, x: jax.Array) -> jax.Array:
    return x if mask is None else jnp.where(mask, x, 0)


def _sum_steps(spans: jax.Array, logs: jax.Array) -> jax.Array:
    """`spans @ logs`, as one matmul for all heads."""
    if spans.ndim == 2:
        return jnp.einsum("is,kgsd->kgid", spans, logs, precision="highest")
    return jnp.einsum("lis,kgsd->kglid", spans, logs[:, :, 0], precision="highest")


@jax.custom_jvp
def _unit_lower_inverse(lower: jax.Array, is_same: _Mask) -> jax.Array:
    """The inverse of `I + lower`, from those of its diagonal blocks, doubled in size each time.

    `triangular_solve` on a batch can deadlock a CPU's thread pool.
    """
    diagonal, *cuts = _halvings(lower.shape[-1])[1].astype(lower.dtype)[:, None, None]
    inverse = diagonal - lower * (cuts[0] if cuts else 0)
    for cut in cuts[1:]:
        inverse -= _sandwich(inverse, lower * cut, is_same)
    return inverse


@_unit_lower_inverse.defjvp
def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    inverse = _unit_lower_inverse(*primals)
    return inverse, -_sandwich(inverse, tangents[0], primals[1])


def _sandwich(outer: jax.Array, inner: jax.Array, is_same: _Mask) -> jax.Array:
    """`outer @ inner @ outer` within each document, so that one's overflow spoils no other."""
    half = _only(is_same, _exact_matmul(outer, inner))
    return _only(is_same, _exact_matmul(half, outer))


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


IMPLEMENTATION = reference.as_implementation(
    "chunked JAX", functools.partial(chunked, confines_nan=False)
)
