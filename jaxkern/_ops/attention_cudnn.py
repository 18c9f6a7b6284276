"""Attention's value and gradient by cuDNN, through `jax.nn`. Arrays have one batch axis."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from jaxkern._primitive.op import Named

_MOST_SEQUENCES, _MOST_ELEMENTS = 2**16 - 1, 2**31 - 1  # In one call.


def obstacle(
    queries: int, keys: int, heads: int, width: int, has_lengths: bool, options: Any
) -> str | None:
    left, right = _window(queries, keys, options)
    if right not in (0, None) or (left is not None and (right is None or left < 0)):
        return "cuDNN has only causal windows"
    if left is not None and (has_lengths or queries > keys):
        return "cuDNN's window needs a key for every query"
    if min(queries, keys) == 1:
        return "a sequence has one position"
    if (max(queries, keys) + 1) * heads * width > _MOST_ELEMENTS or heads > _MOST_SEQUENCES:
        return "a sequence is too large for cuDNN"
    try:
        jax.eval_shape(
            _fused(1.0, None, 0),
            *[jax.ShapeDtypeStruct((1, 2, 1, 8), jnp.float16)] * 3,
            None,
        )
    except (NotImplementedError, RuntimeError) as error:
        return f"JAX cannot use cuDNN: {error}"
    return None


def _window(queries: int, keys: int, options: Any) -> tuple[int | None, int | None]:
    """None for a side that hides nothing."""
    left, right = options["left"], options["right"]
    return None if left >= queries - 1 else left, None if right >= keys - 1 else right


def _fused(scale: float, left: int | None, right: int | None) -> Callable[..., jax.Array]:
    def attend(query: jax.Array, key: jax.Array, value: jax.Array, lengths: Any) -> jax.Array:
        return jax.nn.dot_product_attention(
            *(query, key, value),
            scale=scale,
            is_causal=right == 0,
            local_window_size=None if left is None else (left, 0),
            query_seq_lengths=lengths and lengths[0],
            key_value_seq_lengths=lengths and lengths[1],
            implementation="cudnn",
        )

    return attend


def _results_among_residuals(attend: Callable[..., jax.Array], *args: Any) -> list[int]:
    """The places of the output and the float32 logsumexp among the leaves of the pullback.

    `return_residual` would round the second to 16 bits.
    """

    def pullback(query: jax.Array, key: jax.Array, value: jax.Array, lengths: Any) -> Any:
        return jax.vjp(functools.partial(attend, lengths=lengths), query, key, value)[1]

    jaxpr: Any = jax.make_jaxpr(pullback)(*args).jaxpr
    places = range(len(jaxpr.outvars))
    found = [
        i for i in places if all(partial_eval.dce_jaxpr(jaxpr, [j == i for j in places])[1][:2])
    ]
    found.sort(key=lambda i: jaxpr.outvars[i].aval.dtype.itemsize)
    batch, queries, heads, _ = args[0].shape
    expected = [args[0].shape, (batch, heads, queries)]
    return found if [jaxpr.outvars[i].aval.shape for i in found] == expected else []


def run(arrays: Named, options: Any, saves: bool) -> Named:
    """The gradients if there is a `d_out`, and else `out`, with `logsumexp` if it `saves`."""
    given, (queries, keys) = arrays, (arrays[name].shape[1] for name in ("query", "key"))
    # JAX refuses the gradient at odd lengths. A key that is added must stay hidden.
    arrays = {
        name: _resized(name, x, queries + queries % 2, keys + keys % 2) for name, x in given.items()
    }
    if keys % 2 and not (options["right"] == 0 and queries <= keys):
        arrays["key_length"] = jnp.minimum(
            given.get("key_length", keys), jnp.full(len(given["key"]), keys, jnp.int32)
        )
    attend = _fused(options["scale"], *_window(queries, keys, options))

    size = max(arrays["query"][0].size, arrays["key"][0].size)
    each, count = min(_MOST_SEQUENCES, _MOST_ELEMENTS // size), len(arrays["query"])
    parts = [
        _run({name: x[i : i + each] for name, x in arrays.items()}, attend, saves)
        for i in range(0, count, each)
    ]
    found = jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
    return {name: _resized(name, x, queries, keys) for name, x in found.items()}


def _resized(name: str, x: jax.Array, queries: int, keys: int) -> jax.Array:
    if name.endswith("length"):
        return x
    axis, length = (
        2 if name == "logsumexp" else 1,
        keys if name.endswith(("key", "value")) else queries,
    )
    widths = [(0, (length - size) * (i == axis), 0) for i, size in enumerate(x.shape)]
    return x if x.shape[axis] == length else jax.lax.pad(x, x.dtype.type(0), widths)


def _run(arrays: Named, attend: Callable[..., jax.Array], saves: bool) -> Named:
    inputs = [arrays[name] for name in ("query", "key", "value")]
    (count, queries, heads, _), keys = inputs[0].shape, inputs[1].shape[1]
    lengths: Any = None
    if arrays.keys() & {"query_length", "key_length"}:
        given = [
            jnp.clip(arrays.get(name, jnp.full(count, most, jnp.int32)), 0, most)
            for name, most in (("query_length", queries), ("key_length", keys))
        ]
        visible = [jnp.where(jnp.minimum(*given) > 0, length, 0) for length in given]
        lengths = [jnp.maximum(length, 1) for length in given]

    def unpadded(x: jax.Array, side: int) -> jax.Array:
        """cuDNN may leave anything past a length, and a length of 0 may give it NaN."""
        if lengths is None:
            return x
        return jnp.where((jnp.arange(x.shape[1]) < visible[side][:, None])[..., None, None], x, 0)

    if not saves and "d_out" not in arrays:
        return {"out": unpadded(attend(*inputs, lengths), 0)}
    places = _results_among_residuals(attend, *inputs, lengths)

    out, pull = jax.vjp(functools.partial(attend, lengths=lengths), *inputs)
    leaves, tree = jax.tree.flatten(pull)
    if "d_out" not in arrays:
        logsumexp = leaves[places[1]] if places else jnp.zeros((count, heads, queries), jnp.float32)
        return {"out": unpadded(out, 0), "logsumexp": logsumexp}

    # With the saved results in their places, the forward pass above is dead code.
    for place, name in zip(places, ("out", "logsumexp"), strict=False):
        leaves[place] = arrays[name]
    d_query, d_key, d_value = jax.tree.unflatten(tree, leaves)(unpadded(arrays["d_out"], 0))
    return {
        "d_query": unpadded(d_query, 0),
        "d_key": unpadded(d_key, 1),
        "d_value": unpadded(d_value, 1),
    }
