"""Writes to a cache of keys and values, and attends to it by `dot_product_attention`."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.attention.dot_product_attention import attention
from jaxkern._primitive import accum_dtype

_PIECE_ELEMENTS = 2**24  # So many elements of the keys are gathered or converted at a time.
MIN_PIECE_SLOTS = 128


@dataclasses.dataclass(frozen=True)
class Cache:
    """Without a `page_table`, sequence i has the one page i. A scale is a scalar or `[heads]`."""

    keys: jax.Array
    values: jax.Array | None
    page_table: jax.Array | None
    key_scale: jax.Array | None
    value_scale: jax.Array | None

    @property
    def room(self) -> int:
        """The most tokens that a sequence can have."""
        return self.keys.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    def holds(self, dtype: jnp.dtype) -> bool:
        """Whether its keys and values are plain arrays of this dtype."""
        is_scaled = self.key_scale is not None or self.value_scale is not None
        return (
            not is_scaled
            and self.values is not None
            and dtype == self.keys.dtype == self.values.dtype
        )

    def locate(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The page and the slot of each of `[B, n]` positions."""
        if self.page_table is None:
            return lax.broadcasted_iota(jnp.int32, positions.shape, 0), positions
        index, slot = jnp.divmod(positions, self.keys.shape[1])
        return jnp.take_along_axis(self.page_table, index, 1, mode="clip"), slot

    def with_tokens(self, k: jax.Array, v: jax.Array | None, spans: "Spans") -> Self:
        steps = jnp.arange(k.shape[1], dtype=jnp.int32)
        pages, slots = self.locate(spans.lengths[:, None] + steps)
        is_written = steps < (spans.ends - spans.lengths)[:, None]
        pages = jnp.where(is_written, pages, len(self.keys))

        def written(stored: jax.Array, x: jax.Array, scale: jax.Array | None) -> jax.Array:
            x = x if scale is None else x.astype(accum_dtype(x.dtype)) / scale.reshape(-1, 1)
            if stored.dtype.itemsize == 1:  # It saturates, where a conversion would give NaN.
                largest = float(jnp.finfo(stored.dtype).max)
                x = x.clip(-largest, largest)
            return stored.at[pages, slots].set(x.astype(stored.dtype), mode="drop")

        keys = written(self.keys, k, self.key_scale)
        values = (
            None if v is None or self.values is None else written(self.values, v, self.value_scale)
        )
        return dataclasses.replace(self, keys=keys, values=values)


@dataclasses.dataclass(frozen=True)
class Spans:
    """For each sequence: the first key that it reads, its first new token, and the end of those.

    A sequence that has no new token, or that has `failed`, reads and writes nothing.
    """

    firsts: jax.Array
    lengths: jax.Array
    ends: jax.Array
    counts: jax.Array
    failed: jax.Array
    has_starts: bool

    @classmethod
    def of(
        cls,
        cache: Cache,
        lengths: jax.Array,
        counts: jax.Array,
        starts: jax.Array | None,
        window: int | None,
    ) -> Self:
        failed = (lengths < 0) | (lengths > cache.room - counts)
        lengths = jnp.where(failed, 0, lengths)
        firsts = jnp.zeros_like(lengths) if window is None else lengths - window
        firsts = jnp.maximum(firsts, 0 if starts is None else starts.clip(0))
        if (table := cache.page_table) is not None:
            size = cache.keys.shape[1]
            edges = jnp.arange(table.shape[1], dtype=jnp.int32) * size
            is_needed = edges + size > jnp.minimum(firsts, lengths)[:, None]
            is_needed &= edges < (lengths + counts)[:, None]
            failed |= (is_needed & ((table < 0) | (table >= len(cache.keys)))).any(1)
        is_idle = failed | (counts == 0)
        lengths, ends = jnp.where(is_idle, 0, lengths), jnp.where(is_idle, 0, lengths + counts)
        return cls(firsts, lengths, ends, counts, failed, starts is not None)

    def visibility(self, first: jax.Array | int, size: int) -> dict[str, Any]:
        """Attention's options for this many keys, from the position `first` on."""
        options = {"is_causal": True, "query_offset": self.lengths - first}
        options |= {"key_value_seq_lengths": (self.ends - first).clip(0, size)}
        options |= {"query_seq_lengths": self.ends - self.lengths}
        if self.has_starts:
            is_shown = first + jnp.arange(size, dtype=jnp.int32) >= self.firsts[:, None]
            options["mask"] = is_shown[:, None, None]
        return options


@dataclasses.dataclass(frozen=True)
class Rules:
    """The scale is `factor`, if there is one. A latent cache has a `value_size`."""

    scale: float
    factor: jax.Array | None
    softcap: float | None
    window: int | None
    sinks: jax.Array | None
    value_size: int | None = None

    def options(self) -> dict[str, Any]:
        """The options of attention, apart from the sinks."""
        return {
            "scale": self.scale if self.factor is None else self.factor,
            "softcap": self.softcap,
            "local_window_size": None if self.window is None else (self.window, 0),
        }


def attend(q: jax.Array, cache: Cache, spans: Spans, rules: Rules) -> jax.Array:
    if cache.page_table is None and cache.holds(q.dtype):
        assert cache.values is not None
        options = rules.options() | spans.visibility(0, cache.room)
        return attention(q, cache.keys, cache.values, sinks=rules.sinks, **options)
    slots = _PIECE_ELEMENTS // max(len(q) * math.prod(cache.keys.shape[2:]), 1)
    return attend_in_pieces(q, cache, spans, rules, max(slots, MIN_PIECE_SLOTS))


def attend_in_pieces(
    q: jax.Array, cache: Cache, spans: Spans, rules: Rules, slots: int
) -> jax.Array:
    """Copies these many slots of each sequence at a time, and merges the results."""
    batch, dtype, size = len(q), accum_dtype(q.dtype), min(cache.room, slots)
    options, value_size, sinks = rules.options(), rules.value_size, rules.sinks

    def merge_piece(state: tuple[jax.Array, jax.Array], first: jax.Array) -> Any:
        positions = jnp.broadcast_to(first + jnp.arange(size, dtype=jnp.int32), (batch, size))
        pages, slots = cache.locate(positions)
        is_used = (positions >= spans.firsts[:, None]) & (positions < spans.ends[:, None])
        pages = jnp.where(is_used, pages, len(cache.keys))

        def read(stored: jax.Array, scale: jax.Array | None) -> jax.Array:
            x = stored.at[pages, slots].get(mode="fill", fill_value=0)
            return (x if scale is None else x.astype(dtype) * scale.reshape(-1, 1)).astype(q.dtype)

        k = read(cache.keys, cache.key_scale)
        v = k[..., :value_size] if cache.values is None else read(cache.values, cache.value_scale)
        piece = attention(q, k, v, return_residual=True, **options, **spans.visibility(first, size))
        return _merged(state, piece)

    @jax.checkpoint
    def step(state: tuple[jax.Array, jax.Array], first: jax.Array) -> Any:
        is_needed = ((first < spans.ends) & (first + size > spans.firsts)).any()
        return lax.cond(is_needed, merge_piece, lambda state, _: state, state, first), None

    width = value_size if cache.values is None else cache.values.shape[-1]
    zeros = jnp.zeros_like(q, dtype, shape=(*q.shape[:3], width))
    logsumexp = zeros[..., 0] + (-jnp.inf if sinks is None else sinks.astype(dtype))
    (out, _), _ = lax.scan(step, (zeros, logsumexp), jnp.arange(0, cache.room, size, jnp.int32))
    return out.astype(q.dtype)


def _merged(*parts: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """From two results and their logsumexps. A part that has no key has -inf."""
    limits = jnp.finfo(parts[0][1].dtype)
    first, second = (x.clip(limits.min, limits.max) / 2 for _, x in parts)
    share = jax.nn.sigmoid(2 * (second - first))[..., None]
    out = (1 - share) * parts[0][0] + share * parts[1][0]
    return out, jnp.logaddexp(2 * first, 2 * second)
