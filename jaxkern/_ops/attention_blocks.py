"""Attention's definition, a block of queries at a time.

A block meets only the keys that its window can reach. Its scores are formed again for each
derivative, so memory stays linear in the length at every order.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._primitive import wide
from jaxkern._primitive.sharding import inferring

_MOST_SCORES, _MOST_ON_A_CPU = 2**24, 2**20  # Of one sequence's block. A CPU's stays in its cache.
_FEWEST_QUERIES, _MOST_QUERIES = 128, 1024  # Each block reads all of its keys again.
_BANDS = 4  # Runs of blocks that are compiled apart, each for the keys that it can see.


def attend(bias_axes: Sequence[str], mask_axes: Sequence[str], **given: Any) -> jax.Array:
    options = {name: given.pop(name) for name in ("scale", "left", "right", "precision")}

    def of(arrays: dict[str, jax.Array]) -> jax.Array:
        for name, axes in ("bias", bias_axes), ("mask", mask_axes):
            if name in arrays:
                missing = [i for i, axis in enumerate("kgts") if axis not in axes]
                arrays[name] = lax.expand_dims(arrays[name], missing)
        return _in_blocks(arrays, **options)

    return inferring(of, jax.typeof(given["query"]).sharding.spec)(given)


def _in_blocks(arrays: dict[str, jax.Array], *, left: float, right: float, **options: Any) -> Any:
    query, dtype = arrays["query"], arrays["query"].dtype
    queries, keys, heads = query.shape[0], arrays["key"].shape[0], math.prod(query.shape[1:3])
    if any(map(jax.export.is_symbolic_dim, (queries, keys, heads))):
        return _block(arrays, 0, 0, left=left, right=right, **options)
    left, right = (
        side if abs(side) < 2**30 else math.copysign(math.inf, side) for side in (left, right)
    )
    reach = min(keys, max(left + right + 1, 1))
    scores = _MOST_ON_A_CPU if jax.default_backend() == "cpu" else _MOST_SCORES
    each = scores // max(heads * reach, 1) if reach == keys else reach
    each = min(max(1 << int(each).bit_length() - 1 if each else 1, _FEWEST_QUERIES), _MOST_QUERIES)
    if queries <= each or keys == 0:
        return _block(arrays, 0, 0, left=left, right=right, **options)
    # Gradients of what the blocks share are summed over them, which 16 bits would not bear.
    shared = {
        n: x.astype(wide(x.dtype)) if n in ("key", "value", "bias") else x
        for n, x in arrays.items()
    }

    def band(first: int, blocks: int, rows: int) -> jax.Array:
        low = int(min(max(first - left, 0), keys - 1))
        high = int(max(min(first + blocks * rows + right, keys), low + 1))
        columns = int(max(min(high - low, rows + left + right), 1))
        within = _cut(shared, (first, blocks * rows), (low, high - low))
        per_query = {
            name: jnp.moveaxis(
                x.reshape(*x.shape[:axis], blocks, rows, *x.shape[axis + 1 :]), axis, 0
            )
            for name, x in within.items()
            if (axis := _QUERY_AXES.get(name)) is not None and x.shape[axis] == blocks * rows
        }

        def block(own: tuple[jax.Array, dict[str, jax.Array]]) -> jax.Array:
            start, part = first + own[0] * rows, within | own[1]
            skipped: Any = 0
            if columns < high - low:
                skipped = jnp.clip(start - int(left) - low, 0, high - low - columns)
                part = _cut(part, None, (skipped, columns))
            part |= {name: part[name].astype(dtype) for name in ("key", "value")}
            return _block(part, start, low + skipped, left=left, right=right, **options)

        found = lax.map(jax.checkpoint(block), (jnp.arange(blocks, dtype=jnp.int32), per_query))
        return lax.collapse(found, 0, 2)

    whole, rest = divmod(queries, each)
    is_triangular = (left < queries or right < keys) and each + left + right >= keys
    step = -(-whole // (_BANDS if is_triangular else 1))
    bands = [band(i * each, min(step, whole - i), each) for i in range(0, whole, step)]
    return jnp.concatenate(bands + ([band(whole * each, 1, rest)] if rest else []))


_QUERY_AXES = {"query": 0, "bias": 2, "mask": 2}
_KEY_AXES = {"key": 0, "value": 0, "bias": 3, "mask": 3}


def _cut(arrays: dict[str, jax.Array], queries: Any, keys: Any) -> dict[str, jax.Array]:
    """Each range is a start and a count."""
    arrays = dict(arrays)
    for axes, bounds in (_QUERY_AXES, queries), (_KEY_AXES, keys):
        for name, axis in axes.items():
            if bounds and name in arrays and arrays[name].shape[axis] > bounds[1]:
                arrays[name] = lax.dynamic_slice_in_dim(arrays[name], bounds[0], bounds[1], axis)
    return arrays


def _block(
    arrays: dict[str, jax.Array],
    first_query: Any,
    first_key: Any,
    *,
    scale: float,
    left: float,
    right: float,
    precision: str,
) -> jax.Array:
    query, key, value = (arrays[name] for name in ("query", "key", "value"))
    dtype = wide(query.dtype)

    def product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        if query.dtype.itemsize == 2 and jax.default_backend() == "cpu":
            a, b = a.astype(dtype), b.astype(dtype)  # It lacks most mixed products.
        return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=dtype)

    scores = scale * product("tkgd,skd->kgts", query, key)
    if "bias" in arrays:
        scores += arrays["bias"].astype(dtype)
    rows = first_query + lax.iota(jnp.int32, query.shape[0])[:, None]
    columns = first_key + lax.iota(jnp.int32, key.shape[0])
    conditions = [arrays["mask"]] if "mask" in arrays else []
    conditions += [rows < arrays["query_length"]] if "query_length" in arrays else []
    conditions += [columns < arrays["key_length"]] if "key_length" in arrays else []
    for distance, most in (rows - columns, left), (columns - rows, right):
        conditions += [distance <= int(max(most, -(2**30)))] if most < 2**30 else []
    for is_visible in conditions:
        scores = jnp.where(is_visible, scores, -jnp.inf)

    peak = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    weights = jnp.exp(scores - jnp.where(peak == -jnp.inf, 0, peak))
    weights /= jnp.where(peak == -jnp.inf, 1, weights.sum(-1, keepdims=True))
    return product("kgts,skd->tkgd", weights.astype(value.dtype), value).astype(query.dtype)
