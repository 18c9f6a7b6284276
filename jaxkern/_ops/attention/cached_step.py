"""A step of generation as other ops define it, and as one op whose value a kernel computes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._ops import templates
from jaxkern._ops.attention import cached_kernel, caches
from jaxkern._ops.attention.caches import Cache
from jaxkern._ops.norm.norm import rms_norm
from jaxkern._primitive import (
    Arrays,
    Op,
    Rule,
    Signature,
    accum_dtype,
    apply,
    named,
    reference,
    sharding,
)
from jaxkern._primitive.shortcut import may_update, with_derivatives_of

_OP = "cached_attention"
_INPUTS = (
    "query(b t k g d), key(b t k d), value(b t k v), keys({pages} s k d), values({pages} s k v),"
    " lengths(b), counts(b), starts(b), page_table(b m), query_norm(d), key_norm(d), cos(b t r),"
    " sin(b t r), sinks(k g), factor(), key_scale({0}), value_scale({1})"
)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def step(arrays: Arrays, options: tuple[tuple[str, Any], ...]) -> list[jax.Array]:
    """The result, the keys and any values. The arrays are named as in `_INPUTS`."""
    key_heads = arrays["key"].shape[2]
    cache = [arrays[name] for name in ("keys", "values") if name in arrays]

    def general(arrays: Arrays) -> list[jax.Array]:
        out, *stored = _composed(arrays, **dict(options))
        return [named(_OP, out), *stored]

    def fast(arrays: Arrays) -> list[jax.Array]:
        inputs = {**arrays, "query": sharding.group_heads(arrays["query"], 2, key_heads)}
        if "sinks" in arrays:
            inputs["sinks"] = sharding.group_heads(arrays["sinks"], 0, key_heads)
        stored = tuple(x.dtype.name for x in cache)
        ranks = tuple(jnp.ndim(arrays.get(name, 0)) for name in ("key_scale", "value_scale"))
        op = _op(stored, "page_table" in arrays, ranks, dict(options)["value_size"])
        out, *updated = apply(op, inputs, **dict(options))
        return [sharding.ungroup_heads(out, 2), *updated]

    if (
        arrays["query"].dtype.itemsize == 2
        and may_update(cache, arrays)
        and templates.are_available(cached_kernel.TARGET)
    ):
        return with_derivatives_of(general, fast, arrays)
    return general(arrays)


def _rotated(x: jax.Array, cos: jax.Array, sin: jax.Array, first: int) -> jax.Array:
    half, wide = cos.shape[-1], x.astype(accum_dtype(x.dtype))
    before, a, b, after = jnp.split(wide, [first, first + half, first + 2 * half], -1)
    cos, sin = cos[:, :, None], sin[:, :, None]
    rotated = jnp.concatenate([before, a * cos - b * sin, b * cos + a * sin, after], -1)
    return rotated.astype(x.dtype)


def _composed(
    arrays: Arrays,
    *,
    eps: float,
    scale: float,
    softcap: float | None,
    window: int | None,
    value_size: int | None,
) -> list[jax.Array]:
    def step(given: Arrays) -> list[jax.Array]:
        def prepared(name: str) -> jax.Array:
            x, norm = given[name], given.get(f"{name}_norm")
            x = x if norm is None else rms_norm(x, norm, eps=eps)
            return _rotated(x, given["cos"], given["sin"], value_size or 0) if "cos" in given else x

        q, lengths = prepared("query"), given["lengths"]
        optional = map(given.get, ("values", "page_table", "key_scale", "value_scale"))
        cache = Cache(given["keys"], *optional)
        counts = given.get("counts", jnp.full_like(lengths, q.shape[1])).clip(0, q.shape[1])
        spans = caches.Spans.of(cache, lengths, counts, given.get("starts"), window)
        cache = cache.with_tokens(prepared("key"), given.get("value"), spans)
        rules = caches.Rules(
            scale, given.get("factor"), softcap, window, given.get("sinks"), value_size
        )
        out = caches.attend(q, cache, spans, rules)
        is_real = jnp.arange(q.shape[1], dtype=jnp.int32) < counts[:, None]
        out = jnp.where((is_real & spans.failed[:, None])[..., None, None], jnp.nan, out)
        return jax.tree.leaves([out, cache.keys, cache.values])

    like = [arrays[name] for name in ("query", "keys", "values") if name in arrays]
    return sharding.auto_sharded_like(step, like)(arrays)


def _definition(**inputs: Any) -> list[jax.Array]:
    options = {
        name: inputs.pop(name) for name in ("eps", "scale", "softcap", "window", "value_size")
    }
    key_heads = inputs["key"].shape[2]
    inputs["query"] = sharding.ungroup_heads(inputs["query"], 2)
    if "sinks" in inputs:
        inputs["sinks"] = sharding.ungroup_heads(inputs["sinks"], 0)
    out, *cache = _composed(inputs, **options)
    return [sharding.group_heads(out, 2, key_heads), *cache]


@functools.cache
def _op(
    stored: tuple[str, ...], is_paged: bool, scale_ranks: tuple[int, ...], value_size: int | None
) -> Op:
    """Every sequence may write to any page, so devices divide only the heads of a paged cache."""
    pages = "p" if is_paged else "b"
    inputs = _INPUTS.format(*("k" * rank for rank in scale_ranks), pages=pages)
    results = f"new_keys({pages} s k d)", f"new_values({pages} s k v)"
    outputs = ", ".join(f"{slot}:{dtype}" for slot, dtype in zip(results, stored, strict=False))
    general = Rule(reference.run_as_rule, name="a scatter and attention")
    return Op(
        name=_OP,
        signature=Signature(
            f"{inputs} -> out(b t k g v), {outputs}", splittable=["k"] if is_paged else ["k", "b"]
        ),
        definition=_definition,
        implementations={"fwd": [cached_kernel.IMPLEMENTATION, general]},
        derived_sizes=lambda _: {"v": value_size} if value_size else {},
        has_templates=True,
    )
