"""Attention that differentiates in both directions, to any order."""

import math
from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops.attention import declaration, functions
from jaxkern._ops.attention.problem import MAX_LENGTH, Options
from jaxkern._primitive import accum_dtype, arguments, with_standard_promotion

_OP = declaration.NAME

Window = ArrayLike | tuple[ArrayLike, ArrayLike]


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: Window | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | None = None,
    key_segment_ids: ArrayLike | None = None,
    query_offset: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
) -> Any:
    """`softmax(scale * query @ key.T + bias) @ value`, as `jax.nn.dot_product_attention` has it.

    Memory is linear in the length, for every derivative. A query that sees no key gives 0, and
    has gradient 0. A hidden pair changes no result, even if its query, key or value holds NaN.
    `explain` says whether a kernel, cuDNN or blockwise JAX runs.

    Args:
      query: `[..., queries, heads, width]` floats.
      key: `[..., keys, key_heads, width]`, in the query's dtype. `key_heads` divides `heads`.
      value: as `key`, but its width may differ.
      bias: numbers that broadcast to `[..., heads, queries, keys]`. `-inf` masks.
      mask: bools that broadcast to the same. True is visible.
      scale: a scalar. None is `1 / sqrt(width)`.
      is_causal: whether query `i` sees only the keys up to `i`.
      query_seq_lengths: `[...]` integers. Queries from there on see nothing.
      key_value_seq_lengths: `[...]` integers. Keys from there on are not seen.
      local_window_size: `(left, right)`, or one integer for both, which may be traced. Query `i`
        sees only the keys from `i - left` to `i + right`.
      implementation: None runs the fastest that can. `"cudnn"` prefers cuDNN, and `"xla"` runs
        blockwise JAX.
      return_residual: whether to return the logsumexp of each row of scores too.
      segment_ids: `[..., queries]` integers, in any order. A query sees only keys of its own id.
      key_segment_ids: `[..., keys]`, by default `segment_ids`.
      query_offset: a scalar or `[...]` integers. For the causal mask, the window, dropout and the
        two functions, query `i` is at position `i + query_offset`.
      softcap: scores become `softcap * tanh(scores / softcap)`, before the bias is added.
      sinks: `[heads]` floats. Each is one more score in its head's rows, with no value.
      dropout_rate: the chance that a probability becomes 0. The others are scaled up.
      dropout_key: the random key for that.
      mask_mod: `mask_mod(batch, head, query, key)` says whether a pair is visible. It is a JAX
        function of int32 scalars, and may index arrays that it closes over. `batch` counts through
        all leading axes.
      score_mod: `score_mod(score, batch, head, query, key)` replaces each score, after the bias is
        added and before the masks apply. The arrays that it closes over get derivatives.

    Returns:
      `[..., queries, heads, value width]` in the query's dtype. With `return_residual`, that and
      the logsumexp `[..., queries, heads]`, which is float32 or wider, and differentiable.

    >>> x = jnp.arange(3.0).reshape(3, 1, 1)
    >>> attend = lambda v: jk.dot_product_attention(0 * x, x, v, is_causal=True)
    >>> jax.jvp(attend, (x,), (2 * x,))[1].ravel().tolist()
    [0.0, 1.0, 2.0]
    """
    return attention(
        query,
        key,
        value,
        bias=bias,
        mask=mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        implementation=implementation,
        return_residual=return_residual,
        segment_ids=segment_ids,
        key_segment_ids=key_segment_ids,
        query_offset=query_offset,
        softcap=softcap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        mask_mod=mask_mod,
        score_mod=score_mod,
    )


@with_standard_promotion
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: Window | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike | None = None,
    softcap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    broadcast_dropout: bool = False,
    precision: lax.PrecisionLike = None,
    **optional_arrays: Any,
) -> Any:
    """`dot_product_attention`, with two more options for Flax's layers."""
    arguments.one_of(_OP, "implementation", implementation, None, "xla", "cudnn")
    return_residual = arguments.flag(_OP, "return_residual", return_residual)
    given = {"query": query, "key": key, "value": value}
    arrays = [arguments.floats(_OP, name, x, min_rank=1) for name, x in given.items()]
    out_shape = arrays[0].shape
    rank = max(3, *(x.ndim for x in arrays))
    query, key, value = (lax.expand_dims(x, range(rank - x.ndim)) for x in arrays)
    *batch, queries, heads, width = query.shape
    keys, key_heads = key.shape[-3:-1]
    arguments.with_shape(_OP, "key", key, (*batch, keys, key_heads, width))
    arguments.with_shape(_OP, "value", value, (*key.shape[:-1], value.shape[-1]))
    if not query.dtype == key.dtype == value.dtype:
        dtypes = f"{query.dtype}, {key.dtype} and {value.dtype}"
        raise TypeError(f"{_OP}: query, key and value must have one dtype, got {dtypes}")
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"{_OP}: the key's heads must divide the query's {heads}, got {key_heads}")

    inputs = {"query": query, "key": key, "value": value}
    inputs |= _optional_inputs((*batch, heads, queries, keys), query.dtype, **optional_arrays)
    dropout_rate = arguments.number(_OP, "dropout_rate", dropout_rate, maximum=1)
    if dropout_rate and dropout_key is None:
        raise ValueError(f"{_OP}: a dropout_rate needs a dropout_key")
    if dropout_rate == 1:
        inputs["value"], dropout_rate = jnp.zeros_like(value), 0.0
    if dropout_rate:
        shape = (2,) if broadcast_dropout else (*batch, heads, 2)
        seeds = jax.random.bits(arguments.random_key(_OP, dropout_key), shape, jnp.uint32)
        inputs["seeds"] = jnp.broadcast_to(seeds, (*shape[:-2], heads, 2))

    left, right = _window(local_window_size, inputs)
    if arguments.flag(_OP, "is_causal", is_causal):
        right = min(right, 0)
    if query_offset is not None:
        left, right = _apply_offset(query_offset, left, right, inputs)
    static_scale, factor = arguments.scale(_OP, max(width, 1) ** -0.5 if scale is None else scale)
    if factor is not None:
        inputs["factor"] = factor.astype(accum_dtype(query.dtype))
    elif static_scale <= 0:  # The kernels take a positive scale. Neither product is rounded.
        inputs["query"] = query * (-1 if static_scale else 0)
        static_scale = -static_scale or 1.0
    offset = None if query_offset is None else _offset_array(query_offset, (*batch,))
    given_functions: dict[functions.Kind, Any] = {"mask": mask_mod, "score": score_mod}
    traced: dict[str, Any] = {"mask_mod": None, "score_mod": None}
    for kind, function in given_functions.items():
        if function is not None:
            traced[f"{kind}_mod"], captured = functions.trace(_OP, kind, function, inputs, offset)
            inputs |= captured
    options = Options(
        **traced,
        scale=static_scale,
        left=left,
        right=right,
        softcap=0.0
        if softcap is None
        else arguments.number(_OP, "softcap", softcap, allow_zero=False),
        dropout_rate=dropout_rate,
        precision=arguments.precision(_OP, precision),
    )
    out, logsumexp = declaration.attend(inputs, options, return_residual, implementation)
    if rank > len(out_shape):
        out, logsumexp = jax.tree.map(
            lambda x: lax.squeeze(x, range(rank - len(out_shape))) if x.ndim else x,
            (out, logsumexp),
        )
    return (out, logsumexp) if return_residual else out


def _optional_inputs(
    scores_shape: tuple[int, ...],
    dtype: np.dtype,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    key_segment_ids: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
) -> dict[str, jax.Array]:
    *batch, heads, queries, keys = scores_shape
    inputs = {}
    if bias is not None:
        bias = arguments.floats(_OP, "bias", bias, also=["integers", "bools"])
        inputs["bias"] = _broadcastable("bias", bias, scores_shape)
    if mask is not None:
        inputs["mask"] = _broadcastable("mask", arguments.bools(_OP, "mask", mask), scores_shape)
    for slot, name, lengths in (
        ("query_length", "query_seq_lengths", query_seq_lengths),
        ("key_length", "key_value_seq_lengths", key_value_seq_lengths),
    ):
        if lengths is not None:
            inputs[slot] = _broadcastable(name, arguments.indices(_OP, name, lengths), (*batch,))
    if sinks is not None:
        sinks = arguments.with_shape(_OP, "sinks", arguments.floats(_OP, "sinks", sinks), (heads,))
        inputs["sinks"] = sinks.astype(accum_dtype(dtype))

    if segment_ids is None:
        if key_segment_ids is not None:
            raise ValueError(f"{_OP}: key_segment_ids needs segment_ids")
        return inputs
    if key_segment_ids is None and queries != keys:
        raise ValueError(
            f"{_OP}: with {queries} queries and {keys} keys, segment_ids needs key_segment_ids"
        )
    query_ids = _ids("segment_ids", segment_ids, (*batch, queries))
    key_ids = (
        query_ids
        if key_segment_ids is None
        else _ids("key_segment_ids", key_segment_ids, (*batch, keys))
    )
    inputs["query_ids"], inputs["key_ids"] = _as_int32(query_ids, key_ids)
    return inputs


def _ids(name: str, value: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    ids = _broadcastable(name, arguments.integers(_OP, name, value), shape)
    return arguments.with_shape(_OP, name, ids, (*ids.shape[:-1], shape[-1]))


def _as_int32(query_ids: jax.Array, key_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Ids that are equal exactly where the given ones are."""
    if jnp.result_type(query_ids, key_ids).itemsize <= 4:
        return query_ids.astype(jnp.int32), key_ids.astype(jnp.int32)

    def ranks(*ids: jax.Array) -> tuple[jax.Array, ...]:
        ordered = jnp.sort(jnp.concatenate(ids))
        return tuple(jnp.searchsorted(ordered, x).astype(jnp.int32) for x in ids)

    return jnp.vectorize(ranks, signature="(t),(s)->(t),(s)")(query_ids, key_ids)


def _is_integer(x: object) -> TypeGuard[int | np.integer]:
    return isinstance(x, int | np.integer) and not isinstance(x, bool)


def _positions(name: str, value: Any, limit: int) -> jax.Array:
    """int32, clipped to where it makes no difference."""
    x = arguments.integers(
        _OP, name, min(max(int(value), -limit), limit) if _is_integer(value) else value
    )
    limits = jnp.iinfo(x.dtype)
    return x.clip(max(limits.min, -limit), min(limits.max, limit)).astype(jnp.int32)


def _offset_array(offset: ArrayLike, batch: tuple[int, ...]) -> jax.Array:
    return _broadcastable("query_offset", _positions("query_offset", offset, MAX_LENGTH), batch)


def _apply_offset(
    offset: ArrayLike, left: float, right: float, inputs: dict[str, jax.Array]
) -> tuple[float, float]:
    """Returns the window. Where it can, the offset becomes something that cuDNN takes too."""
    *batch, queries, _, _ = inputs["query"].shape
    # Dropout and a traced window need the positions themselves.
    needs_array = bool(inputs.keys() & {"seeds", "window_left", "window_right"})
    if _is_integer(offset) and queries != 1 and not needs_array:
        return left - int(offset), right + int(offset)
    offset = _offset_array(offset, (*batch,))
    if (
        needs_array
        or left < math.inf
        or (right < math.inf and (queries != 1 or abs(right) > MAX_LENGTH))
    ):
        inputs["offset"] = offset
        return left, right
    if right < math.inf:  # One query's last key is a length.
        end = offset + int(right) + 1
        inputs["key_length"] = jnp.minimum(inputs.get("key_length", end), end)
    return left, math.inf


def _broadcastable(name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    # `jax.nn` adds a batch axis to unbatched queries, so it accepts one of size 1 here.
    if x.ndim == len(shape) + 1 and x.shape[0] == 1:
        x = x[0]
    return arguments.broadcastable(_OP, name, x, shape)


def _window(size: Window | None, inputs: dict[str, jax.Array]) -> tuple[float, float]:
    """The sides that are known now. One that is an array joins `inputs`."""
    if size is None:
        return math.inf, math.inf
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or any(np.ndim(x) or jnp.result_type(x).kind not in "iu" for x in sides):
        raise TypeError(f"{_OP}: local_window_size must be an int or two, got {size!r}")
    for name, side in zip(("window_left", "window_right"), sides, strict=True):
        if not _is_integer(side):
            inputs[name] = _positions("local_window_size", side, 2 * MAX_LENGTH)
    left, right = (int(side) if _is_integer(side) else math.inf for side in sides)
    return left, right
