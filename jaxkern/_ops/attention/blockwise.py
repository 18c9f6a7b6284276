"""Attention's definition, computed for one block of queries at a time.

A block meets only the keys that its window can reach. Its scores are recomputed for each
derivative, so memory stays linear in the length at every order.

A matmul spreads a NaN across hidden pairs. The careful form keeps what is not finite out of the
matmuls, and the implementation runs it only if the plain form's results are not finite.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._ops.attention import dropout
from jaxkern._ops.attention.functions import PairFunction, modified
from jaxkern._ops.attention.problem import SCORE_AXES, Options
from jaxkern._primitive import (
    Arrays,
    Implementation,
    Problem,
    Split,
    accum_dtype,
    masking,
    reference,
    sharding,
)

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

EMPTY_LOGSUMEXP = -0.7 * float(np.finfo(np.float32).max)  # What `jax.nn` gives if nothing is seen.

_HIDING = (
    "bias",
    "mask",
    "query_length",
    "key_length",
    "query_ids",
    "offset",
    "window_left",
    "window_right",
)
_QUERY_AXES = {"query": 0, "query_ids": 0, "bias": 2, "mask": 2}
_KEY_AXES = {"key": 0, "value": 0, "key_ids": 0, "bias": 3, "mask": 3}

_Position = int | jax.Array
_Indices = tuple[jax.Array, jax.Array, jax.Array]  # Heads, queries and keys, which broadcast.
_Attended = tuple[jax.Array, jax.Array]  # The output [t, k, g, d], and its logsumexp [t, k, g].


@dataclasses.dataclass(frozen=True)
class _Plan:
    options: Options
    # Bounds on the window that are known while tracing. A traced offset leaves none.
    left: float
    right: float
    is_careful: bool


def _may_hide_pairs(options: Options, operands: Sequence[str]) -> bool:
    has_window = min(options.left, options.right) < _UNBOUNDED
    return has_window or bool(options.mask_mod or options.score_mod or set(operands) & set(_HIDING))


def attend(
    bias_axes: Sequence[str],
    mask_axes: Sequence[str],
    returns_logsumexp: bool,
    is_careful: bool = True,
    **inputs: Any,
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
    if min(left, right) == -math.inf:  # Nothing is visible, which the masks will find.
        left = right = math.inf
    plan = _Plan(options, left, right, is_careful and _may_hide_pairs(options, list(inputs)))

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
    dtype = accum_dtype(query.dtype)

    def einsum(spec: str, a: jax.Array, b: jax.Array, result: np.dtype = dtype) -> jax.Array:
        precision: Any = options.precision
        if query.dtype.itemsize == 2 and jax.default_backend() == "cpu":
            a, b, result = a.astype(dtype), b.astype(dtype), dtype  # It lacks most 16-bit matmuls.
        elif query.dtype == jnp.bfloat16 and precision == "default":
            precision = "BF16_BF16_F32"  # Otherwise the gradient's matmuls would be float32.
        return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=result)

    heads = jnp.arange(math.prod(query.shape[1:3]), dtype=jnp.int32).reshape(
        *query.shape[1:3], 1, 1
    )
    rows = first_query + lax.iota(jnp.int32, query.shape[0])[:, None]
    columns = first_key + lax.iota(jnp.int32, key.shape[0])
    is_visible = _visible_pairs(arrays, (heads, rows, columns), options)
    if plan.is_careful:
        (query, query_rest), (key, key_rest), (value, value_rest) = map(
            masking.split, (query, key, value)
        )

    scores = einsum("kgtd,skd->kgts", query.transpose(1, 2, 0, 3), key)
    if plan.is_careful:
        by_query = query_rest.sum(-1, dtype).transpose(1, 2, 0)[..., None]
        scores += 0 * (by_query + _by_key(key_rest, dtype))  # 0, or else NaN, in every pass.
    scores = _scores(arrays, scores, (heads, rows, columns), is_visible, plan)
    if plan.is_careful and options.score_mod:
        is_visible &= scores != -jnp.inf
    probabilities, logsumexp = _softmax(
        jnp.where(is_visible, scores, -jnp.inf), arrays.get("sinks")
    )
    if plan.is_careful:  # A row of NaN stays out of the gradients of the keys that it does not see.
        probabilities = jnp.where(is_visible, probabilities, 0)
    if "seeds" in arrays:
        positions = rows[:, 0] + arrays.get("offset", 0)
        probabilities = dropout.dropped(
            probabilities, arrays["seeds"], positions, columns, options.dropout_rate
        )

    # With the probabilities first in the result, XLA need not transpose them.
    out = einsum("kgts,skd->kgtd", probabilities.astype(value.dtype), value, value.dtype)
    out = out.transpose(2, 0, 1, 3)
    if plan.is_careful:
        spoiled = jnp.where(is_visible, probabilities * _by_key(value_rest, dtype), 0).sum(-1)
        out = masking.join(out, spoiled.transpose(2, 0, 1)[..., None])
    return out.astype(query.dtype), logsumexp.transpose(2, 0, 1)


def _scores(
    arrays: Arrays, products: jax.Array, indices: _Indices, is_visible: jax.Array, plan: _Plan
) -> jax.Array:
    """In the careful form, no derivative comes from a hidden pair, even if it is NaN there."""
    options, function = plan.options, plan.options.score_mod
    bias = arrays["bias"].astype(products.dtype) if "bias" in arrays else None
    if plan.is_careful and (function or options.softcap or "factor" in arrays):
        products = jnp.where(is_visible, products, 0)
    scores = options.scale * arrays.get("factor", 1) * products
    if not function:
        return modified(scores, options.softcap, bias, None)

    def score_mod(scores: jax.Array) -> jax.Array:
        inputs, operands = [arrays[name] for name in function.names], [*indices, scores]
        if plan.is_careful and scores.size:
            # The function may be singular at hidden pairs, as log(query - key) is. So each of those
            # takes the place of a visible pair, and passes no derivative on.
            shown = jnp.broadcast_to(is_visible, scores.shape)
            first = jnp.argmax(shown)
            stand_ins = (
                lax.stop_gradient(jnp.broadcast_to(x, shown.shape).ravel()[first]) for x in operands
            )
            operands = [jnp.where(shown, x, y) for x, y in zip(operands, stand_ins, strict=True)]
            inputs = [jnp.where(shown.any(), x, lax.stop_gradient(x)) for x in inputs]
        return _for_each_pair(function, inputs, *operands)

    return modified(scores, options.softcap, bias, score_mod)


def _for_each_pair(
    function: PairFunction, inputs: Sequence[jax.Array], *operands: jax.Array
) -> jax.Array:
    """The operands broadcast to the four `SCORE_AXES`. The result has those that it depends on."""
    uses = [*(name in function.uses for name in ("head", "query", "key")), True]
    expanded = [
        lax.expand_dims(x, range(4 - x.ndim)) if is_used else jnp.zeros((1,) * 4, x.dtype)
        for x, is_used in zip(operands, uses, strict=False)
    ]
    shapes = [x.shape for x in expanded]
    return reference.map_over_batch(lambda *x: [function(inputs, *x)], shapes, *expanded)[0]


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
    logsumexp = jnp.where(sees_nothing, EMPTY_LOGSUMEXP, shift + jnp.log(row_sum))
    return exponentials / row_sum, logsumexp[..., 0]


def _by_key(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """The sum of each row of `x [s, k, d]`, with the four `SCORE_AXES`."""
    return x.sum(-1, dtype).T[:, None, None]


def _visible_pairs(arrays: Arrays, indices: _Indices, options: Options) -> jax.Array:
    """Bools with the four `SCORE_AXES`, each of which may have size 1."""
    is_visible = arrays.get("mask", jnp.ones((1, 1, 1, 1), bool))
    _, rows, columns = indices
    if function := options.mask_mod:
        is_visible &= _for_each_pair(function, [arrays[name] for name in function.names], *indices)
    if "bias" in arrays:
        is_visible &= arrays["bias"] != -jnp.inf
    if "query_length" in arrays:
        is_visible &= rows < arrays["query_length"]
    if "key_length" in arrays:
        is_visible &= columns < arrays["key_length"]
    if "query_ids" in arrays:
        is_visible &= arrays["query_ids"][:, None] == arrays["key_ids"]
    behind = rows + arrays.get("offset", 0) - columns
    for distance, side, limit in (behind, "left", options.left), (-behind, "right", options.right):
        if limit < _UNBOUNDED:
            is_visible &= distance <= int(max(limit, -_UNBOUNDED))
        if f"window_{side}" in arrays:
            is_visible &= distance <= arrays[f"window_{side}"]
    return is_visible


def implementation(definition: Callable[..., Any]) -> Implementation:
    """For `attend`, with its first three arguments given."""
    twice = reference.as_implementation(
        "blockwise JAX", functools.partial(definition, is_careful=False)
    )

    def run(problem: Problem, split: Split, *operands: jax.Array) -> Sequence[jax.Array]:
        names = [slot.name for slot in problem.call.inputs]
        may_hide = _may_hide_pairs(Options(**problem.options), names)
        return (twice.run if may_hide else reference.run_on_shard)(problem, split, *operands)

    return dataclasses.replace(twice, run=run)
