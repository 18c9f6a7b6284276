"""Random calls of `dot_product_attention` and `cached_attention`."""

import dataclasses
import math
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._bench.sweep.call import Call, documents
from jaxkern._bench.sweep.draw import Draw
from jaxkern._bench.workload import Function, bf16, f16, f32, f64, integers, normal


def _jax_nn(
    implementation: Literal["xla", "cudnn"],
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
    mask_mod: Function | None = None,
    score_mod: Function | None = None,
    **options: Any,
) -> jax.Array:
    """The score function must only add to a score."""
    indices = jnp.ix_(*map(jnp.arange, (1, q.shape[2], q.shape[1], k.shape[1])))
    if mask_mod:
        mask = mask_mod(*indices)
    if score_mod:
        options["bias"] = score_mod(options.get("bias", 0), *indices).astype(q.dtype)
    if segment_ids is not None:
        is_same = segment_ids[:, None, :, None] == segment_ids[:, None, None]
        mask = is_same if mask is None else mask & is_same
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, implementation=implementation, **options
    )


def _suits_jax_nn(draw: Draw, dtype: DTypeLike) -> bool:
    """Its softmax is float32, and on a CPU it refuses float16."""
    return dtype != f64 and (draw.on_gpu or dtype != f16)


def _in_blocks(b: Any, head: Any, i: Any, j: Any) -> Any:
    return (i // 96 >= j // 96) | (j % 64 == 0)


def _by_distance(score: Any, b: Any, head: Any, i: Any, j: Any) -> Any:
    return score - jnp.minimum(abs(i - j), 32) * (head % 4) / 16


def _attention(draw: Draw) -> Call:
    width, dtype = draw.width(32, 64, 64, 80, 96, 128, 128, 128, 256), draw.dtype()
    key_heads, group = draw.one_of(1, 2, 4, 8, 12, 16), draw.one_of(1, 1, 2, 4, 8)
    heads, scores = key_heads * group, 4 * draw.elements
    is_decoding = draw.chance(0.25)
    longest = draw.elements / heads / width if is_decoding else math.sqrt(scores / heads)
    keys = draw.width(77, 197, 512, 1024, 2048, 4096, 8192, most=longest)
    queries = 1 if is_decoding else keys
    batch = draw.count(
        min(256, scores / heads / queries / keys, draw.elements / heads / keys / width)
    )

    def arrays() -> tuple[jax.Array, ...]:
        key, value = (normal((batch, keys, key_heads, width), dtype) for _ in range(2))
        return normal((batch, queries, heads, width), dtype), key, value

    def mask() -> jax.Array:
        """A prefix that all queries see, and causal after it."""
        is_visible = jnp.tri(queries, keys, keys - queries, bool) | (jnp.arange(keys) < keys // 8)
        return jnp.broadcast_to(is_visible, (batch, 1, queries, keys))

    # No two of these are drawn together, so every query sees a key.
    masks: dict[str, Function] = {
        "mask": mask,
        "key_value_seq_lengths": lambda: keys - integers((batch,), keys // 2 + 1).astype(jnp.int32),
    }
    if not is_decoding:
        masks["segment_ids"] = partial(documents, (batch, keys))
    optional = dict([draw.one_of(*masks.items())] if draw.chance(0.5) else [])
    options: dict[str, Any] = {}
    if not is_decoding and draw.chance(0.6):
        window = {} if optional else draw.some(local_window_size=(keys // 4, 0))
        options = {"is_causal": True} | window
    elif not optional:
        options |= draw.some(mask_mod=_in_blocks)
    options |= draw.some(score_mod=_by_distance)
    optional |= draw.some(bias=partial(normal, (1, heads, queries, keys), dtype))

    call = Call(
        op="dot_product_attention",
        shape=(batch, queries, keys, heads, key_heads, width),
        dtype=dtype,
        arrays=arrays,
        plain=[partial(_jax_nn, "xla")] * _suits_jax_nn(draw, dtype),
        optional=optional,
        options=options,
        flops=4 * batch * heads * queries * keys * width,
    )
    if not draw.on_gpu or jnp.dtype(dtype).itemsize != 2:
        return call
    return dataclasses.replace(call, plain_if_supported=[partial(_jax_nn, "cudnn")])


def _append_and_attend(
    implementation: Literal["xla", "cudnn"],
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: tuple[jax.Array, jax.Array],
    lengths: jax.Array,
    page_table: jax.Array | None = None,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    pages, slots = jnp.arange(len(q)), lengths
    if page_table is not None:
        index, slots = jnp.divmod(lengths, cache[0].shape[1])
        pages = page_table[pages, index]
    new = tuple(x.at[pages, slots].set(y[:, 0]) for x, y in zip(cache, (k, v), strict=True))
    k, v = (x if page_table is None else jax.lax.collapse(x[page_table], 1, 3) for x in new)
    return _jax_nn(implementation, q, k, v, key_value_seq_lengths=lengths + 1), new


def _cached_attention(draw: Draw) -> Call:
    """The bench donates nothing, so every side also copies the cache."""
    width, dtype = draw.width(64, 96, 128, 128, 256), draw.one_of(bf16, bf16, f16, f32)
    key_heads, group = draw.one_of(1, 2, 4, 8), draw.one_of(1, 2, 4, 8)
    page, slots = draw.one_of(16, 64), draw.elements / key_heads / width
    most = draw.count(min(16384, slots) / page)
    batch, is_paged = draw.count(min(256, slots / most / page)), draw.chance(0.6)
    stored = (batch * most, page) if is_paged else (batch, most * page)

    def arrays() -> tuple[Any, ...]:
        new = (normal((batch, 1, n * key_heads, width), dtype) for n in (group, 1, 1))
        cache = tuple(normal((*stored, key_heads, width), dtype) for _ in range(2))
        return *new, cache, integers((batch,), most * page).astype(jnp.int32)

    def table() -> jax.Array:
        return jax.random.permutation(jax.random.key(0), batch * most).reshape(batch, most)

    has_cudnn = draw.on_gpu and dtype != f32
    return Call(
        op="cached_attention",
        shape=(batch, most * page, key_heads * group, key_heads, width),
        dtype=dtype,
        arrays=arrays,
        plain=[partial(_append_and_attend, "xla")] * _suits_jax_nn(draw, dtype),
        plain_if_supported=[partial(_append_and_attend, "cudnn")] * has_cudnn,
        optional={"page_table": table} if is_paged else {},
        is_differentiable=False,
        flops=2 * batch * key_heads * group * most * page * width,
    )


DRAWS = [_attention, _cached_attention]
