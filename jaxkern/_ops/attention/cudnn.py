"""Attention's value and gradient by cuDNN, through `jax.nn`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.attention.problem import check_tensor_cores, merge_heads
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Implementation,
    Problem,
    Rejection,
    compat,
    flattened,
    unsupported,
)

# cuDNN's limits for one call.
_MAX_SEQUENCES = 2**16 - 1
_MAX_ELEMENTS = 2**31 - 1

_Lengths = list[jax.Array] | None  # Of the queries, and of the keys.
_Attend = Callable[[jax.Array, jax.Array, jax.Array, _Lengths], jax.Array]


def _check(problem: Problem) -> Rejection | None:
    if rejection := check_tensor_cores(problem):
        return rejection
    sizes = problem.sizes
    queries, keys, heads = sizes["t"], sizes["s"], sizes["k"] * sizes["g"]
    left, right = _window(problem)
    if right not in (0, None) or (left is not None and (right is None or left < 0)):
        return unsupported("cuDNN has only causal windows")
    if left is not None and (problem.has("query_length", "key_length") or queries > keys):
        return unsupported("cuDNN's window needs a key for every query")
    if min(queries, keys) == 1:
        return unsupported("a sequence has one position")
    if (max(queries, keys) + 1) * heads * sizes["d"] > _MAX_ELEMENTS or heads > _MAX_SEQUENCES:
        return unsupported("a sequence is too large for cuDNN")
    try:
        tiny = jax.ShapeDtypeStruct((1, 2, 1, 8), jnp.float16)
        jax.eval_shape(_attention(1.0, None, 0), tiny, tiny, tiny, None)
    except (NotImplementedError, RuntimeError) as error:
        return unsupported(f"JAX cannot use cuDNN: {error}")
    return None


def _window(problem: Problem) -> tuple[int | None, int | None]:
    """The window's left and right sizes, with None for a side that hides nothing."""
    left, right = problem.options["left"], problem.options["right"]
    return (
        None if left >= problem.sizes["t"] - 1 else left,
        None if right >= problem.sizes["s"] - 1 else right,
    )


def _attention(scale: float, left: int | None, right: int | None) -> _Attend:
    def attend(query: jax.Array, key: jax.Array, value: jax.Array, lengths: _Lengths) -> jax.Array:
        return jax.nn.dot_product_attention(
            query,
            key,
            value,
            scale=scale,
            is_causal=right == 0,
            local_window_size=None if left is None else (left, 0),
            query_seq_lengths=lengths[0] if lengths else None,
            key_value_seq_lengths=lengths[1] if lengths else None,
            implementation="cudnn",
        )

    return attend


def _run(flat: FlatCall) -> Arrays:
    batch = flat.sizes["groups"], flat.sizes["items"]
    queries, keys = flat.sizes["t"], flat.sizes["s"]
    options = flat.problem.options
    operands = {
        name: lax.collapse(jnp.broadcast_to(x, batch + x.shape[2:]), 0, 2)
        for name, x in merge_heads(flat.operands).items()
    }
    sequences = len(operands["query"])

    # JAX refuses the gradient at odd lengths, so they are padded. An added key must stay hidden.
    padded = {
        name: _resize(name, x, queries + queries % 2, keys + keys % 2)
        for name, x in operands.items()
    }
    if keys % 2 and not (options["right"] == 0 and queries <= keys):
        full = jnp.full(sequences, keys, jnp.int32)
        padded["key_length"] = jnp.minimum(operands.get("key_length", keys), full)

    attend = _attention(options["scale"], *_window(flat.problem))
    saves_residuals = "logsumexp" in flat.results
    sequence_size = max(padded["query"][0].size, padded["key"][0].size)
    step = min(_MAX_SEQUENCES, _MAX_ELEMENTS // sequence_size)
    parts = [
        _call({name: x[i : i + step] for name, x in padded.items()}, attend, saves_residuals)
        for i in range(0, sequences, step)
    ]
    results = jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
    return {name: _resize(name, x, queries, keys) for name, x in results.items()}


def _resize(name: str, x: jax.Array, queries: int, keys: int) -> jax.Array:
    """Pads or trims an array's axis of positions."""
    if name.endswith("length"):
        return x
    axis = 2 if name == "logsumexp" else 1
    length = keys if name.endswith(("key", "value")) else queries
    if x.shape[axis] == length:
        return x
    widths = [(0, length - size if i == axis else 0, 0) for i, size in enumerate(x.shape)]
    return lax.pad(x, x.dtype.type(0), widths)


def _call(operands: Arrays, attend: _Attend, saves_residuals: bool) -> Arrays:
    """The gradients if there is a `d_out`. Otherwise `out`, with `logsumexp` if that is saved."""
    query, key, value = operands["query"], operands["key"], operands["value"]
    sequences, queries, heads, _ = query.shape
    lengths: _Lengths = None
    if operands.keys() & {"query_length", "key_length"}:
        clipped = [
            jnp.clip(operands.get(name, jnp.full(sequences, size, jnp.int32)), 0, size)
            for name, size in (("query_length", queries), ("key_length", key.shape[1]))
        ]
        valid = [jnp.where(jnp.minimum(*clipped) > 0, length, 0) for length in clipped]
        lengths = [jnp.maximum(length, 1) for length in clipped]  # 0 may give cuDNN NaN.

    def zero_padding(x: jax.Array, is_key: bool = False) -> jax.Array:
        """cuDNN may leave anything past a sequence's length."""
        if lengths is None:
            return x
        is_valid = jnp.arange(x.shape[1]) < valid[is_key][:, None]
        return jnp.where(is_valid[..., None, None], x, 0)

    if not saves_residuals and "d_out" not in operands:
        return {"out": zero_padding(attend(query, key, value, lengths))}

    positions = _residual_positions(attend, query, key, value, lengths)
    out, pullback = jax.vjp(lambda q, k, v: attend(q, k, v, lengths), query, key, value)
    leaves, tree = jax.tree.flatten(pullback)
    if "d_out" not in operands:
        if positions:
            logsumexp = leaves[positions["logsumexp"]]
        else:
            logsumexp = jnp.zeros((sequences, heads, queries), jnp.float32)
        return {"out": zero_padding(out), "logsumexp": logsumexp}

    # With the saved residuals in their places, the forward pass above is dead code.
    for name, position in positions.items():
        leaves[position] = operands[name]
    d_query, d_key, d_value = jax.tree.unflatten(tree, leaves)(zero_padding(operands["d_out"]))
    return {
        "d_query": zero_padding(d_query),
        "d_key": zero_padding(d_key, is_key=True),
        "d_value": zero_padding(d_value, is_key=True),
    }


def _residual_positions(
    attend: _Attend, query: jax.Array, key: jax.Array, value: jax.Array, lengths: _Lengths
) -> dict[str, int]:
    """Where the output and the float32 logsumexp are among the leaves of the pullback.

    `return_residual` would round the logsumexp to 16 bits. If JAX lays them out in an unknown way,
    the result is empty, and the gradient runs the forward pass again.
    """

    def pullback_of(query: jax.Array, key: jax.Array, value: jax.Array, lengths: _Lengths) -> Any:
        return jax.vjp(lambda q, k, v: attend(q, k, v, lengths), query, key, value)[1]

    residuals = compat.computed_residuals(pullback_of, query, key, value, lengths)
    positions = sorted(residuals, key=lambda position: residuals[position].dtype.itemsize)
    sequences, queries, heads, _ = query.shape
    if [residuals[i].shape for i in positions] != [query.shape, (sequences, heads, queries)]:
        return {}
    return dict(zip(("out", "logsumexp"), positions, strict=True))


IMPLEMENTATION = Implementation(flattened(_run), _check, "cuDNN")
