"""Random calls of `dot_product_attention`."""

import dataclasses
import math
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxkern._bench.sweep.call import Call, documents
from jaxkern._bench.sweep.draw import Draw
from jaxkern._bench.workload import Function, f64, integers, normal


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
        plain=[] if dtype == f64 else [partial(_jax_nn, "xla")],  # Its softmax is float32.
        optional=optional,
        options=options,
        flops=4 * batch * heads * queries * keys * width,
    )
    if not draw.on_gpu or jnp.dtype(dtype).itemsize != 2:
        return call
    return dataclasses.replace(call, plain_if_supported=[partial(_jax_nn, "cudnn")])


DRAWS = [_attention]
