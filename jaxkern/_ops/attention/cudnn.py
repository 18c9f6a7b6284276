"""Attention's value and gradient by cuDNN, through `jax.nn`.

Inside this file arrays are in cuDNN's layout, with one batch axis and one axis of heads.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import dot_product_attention  # Bound now, as users may replace it with jaxkern's.

from jaxkern import _gpu, _jaxpr
from jaxkern._ops import templates
from jaxkern._ops.attention import repair
from jaxkern._ops.attention.problem import (
    check_tensor_cores,
    has_mask,
    has_packed_halves,
    is_modified,
)
from jaxkern._primitive import Arrays, Implementation, Problem, Rejection, Split, unsupported
from jaxkern._primitive.signature import Slot

# cuDNN's limits for one call.
_MAX_SEQUENCES = 2**16 - 1
_MAX_ELEMENTS = 2**31 - 1
_LOW_PARTS = "out_low", "logsumexp_low"  # Only the attention kernels have these residuals.


def _check(problem: Problem) -> Rejection | None:
    target, sizes = repair.target_of(problem), problem.sizes
    if rejection := check_tensor_cores(problem, target):
        return rejection
    if not has_packed_halves(problem):
        return unsupported("cuDNN takes 16-bit heads, in multiples of 8 channels")
    if has_mask(problem) or is_modified(problem):
        return unsupported("cuDNN skips no tiles of a mask, and has no score function")
    others = "query_ids", "offset", "window_left", "window_right", "sinks", "seeds"
    if problem.has(*others) or problem.options["softcap"]:
        return unsupported("cuDNN has no documents, traced positions, sinks, dropout or softcap")
    is_differentiated = problem.call.kind == "vjp" or problem.wants("out_low")
    if is_differentiated and len(problem.call.op.signature.outputs) > 1:
        return unsupported("cuDNN has no derivative of the logsumexp")
    if sizes["d"] != sizes["v"]:
        return unsupported("cuDNN needs keys and values of one width")
    queries, keys, heads, width = sizes["t"], sizes["s"], sizes["k"] * sizes["g"], sizes["d"]
    left, right = _window(problem)
    if right not in (0, None) or (left is not None and (right is None or left < 0)):
        return unsupported("cuDNN has only causal windows")
    if left is not None and queries > keys:
        return unsupported("cuDNN's window needs a key for every query")
    if is_differentiated and width > 128 and set(_gpu.capabilities()) != {90}:
        return unsupported("cuDNN's gradient takes heads over 128 only on Hopper")
    if keys == 1:
        return unsupported("cuDNN does not take a single key")
    if (max(queries, keys) + 1) * heads * width > _MAX_ELEMENTS or heads > _MAX_SEQUENCES:
        return unsupported("a sequence is too large for cuDNN")
    try:
        tiny = jax.ShapeDtypeStruct((1, 2, 1, width), jnp.float16)
        attend = functools.partial(dot_product_attention, implementation="cudnn")
        jax.eval_shape(attend, tiny, tiny, tiny)
    except (NotImplementedError, RuntimeError) as error:
        return unsupported(f"JAX cannot use cuDNN: {error}")
    return templates.check_target(problem, target)


def _window(problem: Problem) -> tuple[int | None, int | None]:
    """The window's left and right sizes, with None for a side that hides nothing."""
    left, right = problem.options["left"], problem.options["right"]
    return (
        None if left >= problem.sizes["t"] - 1 else left,
        None if right >= problem.sizes["s"] - 1 else right,
    )


def _run(problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
    call = problem.call
    batch, sizes = call.batch_shape(operands), call.sizes(operands)
    arrays = {
        slot.name: _to_cudnn_layout(slot, x, batch, sizes)
        for slot, x in zip(call.operands, operands, strict=True)
        if slot.name not in _LOW_PARTS
    }
    found = _in_parts(problem, arrays)
    shapes = {result.slot.name: (*batch, *result.slot.core_shape(sizes)) for result in call.results}
    return [
        jnp.zeros(shape) if name in _LOW_PARTS else found[name].reshape(shape)
        for name, shape in shapes.items()
    ]


def _to_cudnn_layout(slot: Slot, x: jax.Array, batch: tuple[int, ...], sizes: Any) -> jax.Array:
    core = slot.core_shape(sizes)
    x = jnp.broadcast_to(x, batch + core).reshape(-1, *core)
    if "g" in slot.core:
        axis = 1 + slot.core.index("k")
        return lax.collapse(x, axis, axis + 2)
    return x


def _in_parts(problem: Problem, arrays: Arrays) -> Arrays:
    """As many sequences at a time as cuDNN takes."""
    sequences, queries, heads, width = arrays["query"].shape
    keys, key_heads = arrays["key"].shape[1:3]
    sequence_size = max((queries + 1) * heads, (keys + 1) * key_heads) * width
    step = max(min(_MAX_SEQUENCES, _MAX_ELEMENTS // sequence_size), 1)
    parts = [
        _repaired(problem, {name: x[i : i + step] for name, x in arrays.items()})
        for i in range(0, sequences, step)
    ]
    return {name: jnp.concatenate([part[name] for part in parts]) for name in parts[0]}


def _repaired(problem: Problem, arrays: Arrays) -> Arrays:
    if not repair.is_needed(problem):
        return _call(problem, arrays)
    given = dict(arrays)
    if "logsumexp" in arrays:
        given["logsumexp"] = repair.for_cudnn(arrays["logsumexp"])
    return repair.repaired(problem, arrays, _call(problem, given))


def _call(problem: Problem, arrays: Arrays) -> Arrays:
    """cuDNN's own results: the gradients, or else `out` and perhaps `logsumexp`."""
    queries, keys = arrays["query"].shape[1], arrays["key"].shape[1]
    is_gradient = "d_out" in arrays
    if not is_gradient and not problem.wants("logsumexp"):
        return {"out": _attend(problem, _inputs(arrays, queries, keys))}

    # JAX refuses the gradient at odd lengths, so they are padded. An added key must stay hidden.
    padded_sizes = queries + queries % 2, keys + keys % 2
    padded = {name: _resize(name, x, *padded_sizes) for name, x in arrays.items()}
    if keys % 2 and not (problem.options["right"] == 0 and queries <= keys):
        full = jnp.full(len(arrays["key"]), keys, jnp.int32)
        padded["key_length"] = jnp.minimum(arrays.get("key_length", keys), full)
    inputs = _inputs(padded, *padded_sizes)
    primals = inputs.pop("query"), inputs.pop("key"), inputs.pop("value")

    def vjp(query: jax.Array, key: jax.Array, value: jax.Array, others: Arrays) -> Any:
        def attend(point: Arrays) -> jax.Array:
            return _attend(problem, {**others, **point})

        return jax.vjp(attend, {"query": query, "key": key, "value": value})

    positions = _residual_positions(lambda *args: vjp(*args)[1], *primals, inputs)
    out, pullback = vjp(*primals, inputs)
    leaves, tree = jax.tree.flatten(pullback)
    if is_gradient:
        # With the saved residuals in their places, the forward pass above is dead code.
        for name, position in positions.items():
            leaves[position] = padded[name]
        (gradients,) = jax.tree.unflatten(tree, leaves)(padded["d_out"])
        results = {f"d_{name}": x for name, x in gradients.items()}
    else:
        results = {"out": out, "logsumexp": leaves[positions["logsumexp"]]}
    return {name: _resize(name, x, queries, keys) for name, x in results.items()}


def _inputs(arrays: Arrays, queries: int, keys: int) -> dict[str, jax.Array]:
    """The array arguments of `jax.nn.dot_product_attention`."""
    inputs = {name: arrays[name] for name in ("query", "key", "value")}
    # A length of 0 may give cuDNN NaN. The repair zeroes what a length of 1 then gives.
    if "query_length" in arrays:
        inputs["query_seq_lengths"] = jnp.clip(arrays["query_length"], 1, queries)
    if "key_length" in arrays:
        inputs["key_value_seq_lengths"] = jnp.clip(arrays["key_length"], 1, keys)
    return inputs


def _attend(problem: Problem, inputs: Any) -> Any:
    left, right = _window(problem)
    return dot_product_attention(
        **inputs,
        scale=problem.options["scale"],
        is_causal=right == 0,
        local_window_size=None if left is None else (left, 0),
        implementation="cudnn",
    )


def _resize(name: str, x: jax.Array, queries: int, keys: int) -> jax.Array:
    """Pads or trims an array's axes of positions."""
    if name.endswith("length"):
        return x
    if name == "logsumexp":
        lengths = {2: queries}
    else:
        lengths = {1: keys if name.endswith(("key", "value")) else queries}
    widths = [(0, lengths.get(axis, size) - size, 0) for axis, size in enumerate(x.shape)]
    if not any(after for _, after, _ in widths):
        return x
    # An added query has a logsumexp of +inf, and so no probabilities.
    return lax.pad(x, x.dtype.type(jnp.inf if name == "logsumexp" else 0), widths)


def _residual_positions(pullback_of: Callable[..., Any], *args: Any) -> dict[str, int]:
    """Where the output and the float32 logsumexp are among the leaves of the pullback.

    `return_residual` would round the logsumexp to 16 bits.
    """
    residuals = _jaxpr.computed_residuals(pullback_of, *args)
    positions = sorted(residuals, key=lambda position: residuals[position].dtype.itemsize)
    sequences, queries, heads, _ = args[0].shape
    if [residuals[i].shape for i in positions] != [args[0].shape, (sequences, heads, queries)]:
        raise NotImplementedError(
            f"dot_product_attention: jax {jax.__version__} saves cuDNN's results in an unknown "
            "layout; upgrade jaxkern, or pass implementation='xla'"
        )
    return dict(zip(("out", "logsumexp"), positions, strict=True))


IMPLEMENTATION = Implementation(_run, _check, "cuDNN")
