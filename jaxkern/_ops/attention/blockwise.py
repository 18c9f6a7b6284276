"""Attention's definition, computed for one block of queries at a time.

A block meets only the keys that its window can reach. Its scores are recomputed for each
derivative, so memory stays linear in the length at every order.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._primitive import Arrays, accum_dtype, compat, masking, reference, sharding

# The scores of one block of one sequence. On a CPU they should stay in the cache.
_MAX_BLOCK_SCORES = 2**24
_MAX_BLOCK_SCORES_ON_CPU = 2**20
# Each block reads all of its keys again, so it should not have too few queries.
_MIN_BLOCK_QUERIES = 128
_MAX_BLOCK_QUERIES = 1024
_MIN_BLOCKS = 4  # So that the scores of a short sequence are not all in memory either.
# Under a causal mask, a band is a run of blocks that skips the keys after it. Each is a loop to
# compile, which pays only for several blocks.
_MAX_BANDS, _MIN_BAND_BLOCKS = 4, 4
_UNBOUNDED = 2**30  # A window of this size hides nothing.

SCORE_AXES = "kgts"  # Key heads, the query heads of each, queries and keys.
_QUERY_AXES = {"query": 0, "query_ids": 0, "bias": 2, "mask": 2}
_KEY_AXES = {"key": 0, "value": 0, "key_ids": 0, "bias": 3, "mask": 3}

_Position = int | jax.Array
_Attended = tuple[jax.Array, jax.Array]  # The output [t, k, g, d], and its logsumexp [t, k, g].


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float
    left: float  # Query i sees the keys from i - left to i + right.
    right: float
    softcap: float  # 0 is none.
    dropout_rate: float
    precision: str | lax.DotAlgorithm


@dataclasses.dataclass(frozen=True)
class _Plan:
    options: Options
    # Bounds on the window that are known while tracing. A traced offset leaves none.
    left: float
    right: float
    may_hide_positions: bool  # Whether a query may see no key, or a key be seen by no query.


def attend(
    bias_axes: Sequence[str], mask_axes: Sequence[str], returns_logsumexp: bool, **inputs: Any
) -> list[jax.Array]:
    """One sequence, from its arrays and `Options`. A bias or a mask has only the listed axes."""
    options = Options(
        **{field.name: inputs.pop(field.name) for field in dataclasses.fields(Options)}
    )
    left, right = (
        math.inf
        if "offset" in inputs
        else side
        if abs(side) < _UNBOUNDED
        else math.copysign(math.inf, side)
        for side in (options.left, options.right)
    )
    excess_keys = inputs["key"].shape[0] - inputs["query"].shape[0]
    may_hide_positions = (
        bool(inputs.keys() & {"bias", "mask", "query_length", "key_length", "query_ids", "offset"})
        or jax.export.is_symbolic_dim(excess_keys)
        or not -left <= excess_keys <= right
        or min(left, right) < 0
    )
    if min(left, right) == -math.inf:  # Nothing is visible, which the masks will find.
        left = right = math.inf
    plan = _Plan(options, left, right, may_hide_positions)

    def in_blocks(arrays: dict[str, jax.Array]) -> _Attended:
        for name, axes in ("bias", bias_axes), ("mask", mask_axes):
            if name in arrays:
                missing = [i for i, axis in enumerate(SCORE_AXES) if axis not in axes]
                arrays[name] = lax.expand_dims(arrays[name], missing)
        return _attend_in_blocks(arrays, plan)

    spec = jax.typeof(inputs["query"]).sharding.spec
    out, logsumexp = sharding.auto_sharded(in_blocks, spec[:3])(inputs)
    return [out, jnp.moveaxis(logsumexp, 0, -1)] if returns_logsumexp else [out]


def _attend_in_blocks(arrays: Arrays, plan: _Plan) -> _Attended:
    query = arrays["query"]
    queries, keys, heads = query.shape[0], arrays["key"].shape[0], math.prod(query.shape[1:3])
    if any(map(jax.export.is_symbolic_dim, (queries, keys, heads))):
        return _attend_block(arrays, 0, 0, plan)
    block_size = _block_size(queries, keys, heads, plan)
    if queries <= block_size or keys == 0:
        return _attend_block(arrays, 0, 0, plan)

    # The gradients of these are summed over the blocks, which needs more than 16 bits.
    widened = {
        name: x.astype(accum_dtype(x.dtype)) if name in ("key", "value", "bias") else x
        for name, x in arrays.items()
    }
    blocks, remainder = divmod(queries, block_size)
    hides_keys = plan.left < queries or plan.right < keys
    is_triangular = hides_keys and block_size + plan.left + plan.right >= keys
    band_count = min(max(blocks // _MIN_BAND_BLOCKS, 1), _MAX_BANDS) if is_triangular else 1
    band_blocks = math.ceil(blocks / band_count)
    bands = [
        _attend_band(widened, i * block_size, min(band_blocks, blocks - i), block_size, plan)
        for i in range(0, blocks, band_blocks)
    ]
    if remainder:
        bands.append(_attend_band(widened, blocks * block_size, 1, remainder, plan))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *bands)


def _block_size(queries: int, keys: int, heads: int, plan: _Plan) -> int:
    """A power of two: about the window's size, or else as many queries as have room for scores."""
    visible = min(keys, max(plan.left + plan.right + 1, 1))
    max_scores = _MAX_BLOCK_SCORES_ON_CPU if jax.default_backend() == "cpu" else _MAX_BLOCK_SCORES
    size = int(max_scores // max(heads * visible, 1) if visible == keys else visible)
    size = min(size, max(queries // _MIN_BLOCKS, 2 * _MIN_BLOCK_QUERIES))
    power_of_two = 1 << max(size.bit_length() - 1, 0)
    return min(max(power_of_two, _MIN_BLOCK_QUERIES), _MAX_BLOCK_QUERIES)


def _attend_band(
    arrays: Arrays, first_query: int, blocks: int, block_size: int, plan: _Plan
) -> _Attended:
    """A run of blocks of queries, against the range of keys that any of them can see."""
    dtype, keys = arrays["query"].dtype, arrays["key"].shape[0]
    queries = blocks * block_size
    first_key = int(min(max(first_query - plan.left, 0), keys - 1))
    band_keys = int(max(min(first_query + queries + plan.right, keys) - first_key, 1))
    block_keys = int(max(min(band_keys, block_size + plan.left + plan.right), 1))
    band = _slice(arrays, _QUERY_AXES, first_query, queries)
    band = _slice(band, _KEY_AXES, first_key, band_keys)

    def split_into_blocks(x: jax.Array, axis: int) -> jax.Array:
        shape = *x.shape[:axis], blocks, block_size, *x.shape[axis + 1 :]
        return jnp.moveaxis(x.reshape(shape), axis, 0)

    per_block = {
        name: split_into_blocks(band[name], axis)
        for name, axis in _QUERY_AXES.items()
        if name in band and band[name].shape[axis] == queries
    }

    def attend_block(inputs: tuple[jax.Array, dict[str, jax.Array]]) -> _Attended:
        index, own_arrays = inputs
        start = first_query + index * block_size
        block = band | own_arrays
        skipped: _Position = 0
        if block_keys < band_keys:
            skipped = jnp.clip(start - int(plan.left) - first_key, 0, band_keys - block_keys)
            block = _slice(block, _KEY_AXES, skipped, block_keys)
        block |= {name: block[name].astype(dtype) for name in ("key", "value")}
        return _attend_block(block, start, first_key + skipped, plan)

    indices = jnp.arange(blocks, dtype=jnp.int32)
    results = lax.map(jax.checkpoint(attend_block), (indices, per_block))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), results)


def _slice(
    arrays: Arrays, axes: dict[str, int], start: _Position, size: int
) -> dict[str, jax.Array]:
    """Slices the arrays named in `axes`, except along an axis that broadcasts."""
    sliced = dict(arrays)
    for name, axis in axes.items():
        if name in arrays and arrays[name].shape[axis] > size:
            sliced[name] = lax.dynamic_slice_in_dim(arrays[name], start, size, axis)
    return sliced


def _attend_block(
    arrays: Arrays, first_query: _Position, first_key: _Position, plan: _Plan
) -> _Attended:
    query, key, value, options = arrays["query"], arrays["key"], arrays["value"], plan.options
    dtype, has_documents = accum_dtype(query.dtype), "query_ids" in arrays

    def einsum(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        # XLA's CPU backend lacks most matmuls from 16 bits to float32.
        if query.dtype.itemsize == 2 and jax.default_backend() == "cpu":
            a, b = a.astype(dtype), b.astype(dtype)
        return jnp.einsum(spec, a, b, precision=options.precision, preferred_element_type=dtype)

    rows = first_query + lax.iota(jnp.int32, query.shape[0])[:, None]
    columns = first_key + lax.iota(jnp.int32, key.shape[0])
    is_visible = _visible_pairs(arrays, rows, columns, options)
    if plan.may_hide_positions:
        # A probability of 0 does not stop a NaN, so what is hidden throughout is replaced.
        sees_a_key = is_visible.any(3).transpose(2, 0, 1)[..., None]
        is_seen = is_visible.any((1, 2)).T[..., None]
        query = jnp.where(sees_a_key, query, 0)
        key, value = jnp.where(is_seen, key, 0), jnp.where(is_seen, value, 0)
    if has_documents:
        # A matmul would spread what is not finite to other documents, so that goes around them.
        (query, query_rest), (key, key_rest), (value, value_rest) = map(
            masking.split, (query, key, value)
        )

    scores = options.scale * arrays.get("factor", 1) * einsum("tkgd,skd->kgts", query, key)
    if options.softcap:
        scores = options.softcap * jnp.tanh(scores / options.softcap)
    if "bias" in arrays:
        scores += arrays["bias"].astype(dtype)
    if has_documents:
        by_query = query_rest.sum(-1, dtype).transpose(1, 2, 0)[..., None]
        scores += 0 * (by_query + _by_key(key_rest, dtype))  # 0, or else NaN, in every pass.
    probabilities, logsumexp = _softmax(
        jnp.where(is_visible, scores, -jnp.inf), arrays.get("sinks")
    )
    if has_documents:  # A row of NaN stays out of the other documents' gradients.
        probabilities = jnp.where(is_visible, probabilities, 0)
    if "seeds" in arrays:
        positions = rows + arrays.get("offset", 0)
        probabilities = _dropout(
            probabilities, arrays["seeds"], positions, columns, options.dropout_rate
        )

    out = einsum("kgts,skd->tkgd", probabilities.astype(value.dtype), value)
    logsumexp = logsumexp.transpose(2, 0, 1)
    if has_documents:
        spoiled = jnp.where(is_visible, probabilities * _by_key(value_rest, dtype), 0).sum(-1)
        out = masking.join(out, spoiled.transpose(2, 0, 1)[..., None])
    if plan.may_hide_positions:
        out = jnp.where(sees_a_key, out, 0)  # This keeps a NaN cotangent out.
    return out.astype(query.dtype), logsumexp


def _softmax(scores: jax.Array, sinks: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The probabilities, which are 0 in a row of -inf, and the logsumexp."""
    row_max = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    if sinks is not None:
        row_max = jnp.maximum(row_max, lax.stop_gradient(sinks)[..., None, None])
    sees_nothing = row_max == -jnp.inf
    shift = jnp.where(sees_nothing, 0, row_max)
    exponentials = jnp.exp(scores - shift)
    row_sum = exponentials.sum(-1, keepdims=True)
    if sinks is not None:
        row_sum += jnp.exp(sinks[..., None, None] - shift)
    row_sum = jnp.where(sees_nothing, 1, row_sum)
    return exponentials / row_sum, lax.stop_gradient(row_max + jnp.log(row_sum))[..., 0]


def _dropout(
    probabilities: jax.Array, seeds: jax.Array, rows: jax.Array, columns: jax.Array, rate: float
) -> jax.Array:
    """A pair's fate depends only on its head's seed and its two positions."""
    words = seeds[..., 0, None, None], seeds[..., 1, None, None], rows, columns
    bits, _ = compat.threefry(*(x.astype(jnp.uint32) for x in words))
    is_kept = bits >= np.uint32(min(rate * 2**32, 2**32 - 1))
    return jnp.where(is_kept, probabilities, 0) * (1 / (1 - rate) if rate < 1 else 0)


def _by_key(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """The sum of each row of `x [s, k, d]`, with the four `SCORE_AXES`."""
    return x.sum(-1, dtype).T[:, None, None]


def _visible_pairs(
    arrays: Arrays, rows: jax.Array, columns: jax.Array, options: Options
) -> jax.Array:
    """Bools with the four `SCORE_AXES`, each of which may have size 1."""
    is_visible = arrays.get("mask", jnp.ones((1, 1, 1, 1), bool))
    if "bias" in arrays:
        is_visible &= arrays["bias"] != -jnp.inf
    if "query_length" in arrays:
        is_visible &= rows < arrays["query_length"]
    if "key_length" in arrays:
        is_visible &= columns < arrays["key_length"]
    if "query_ids" in arrays:
        is_visible &= arrays["query_ids"][:, None] == arrays["key_ids"]
    behind = rows + arrays.get("offset", 0) - columns
    for distance, limit in (behind, options.left), (-behind, options.right):
        if limit < _UNBOUNDED:
            is_visible &= distance <= int(max(limit, -_UNBOUNDED))
    return is_visible


IMPLEMENTATION = reference.as_implementation("blockwise JAX")
