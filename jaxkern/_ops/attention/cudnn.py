"""Attention's value and gradient by cuDNN, through `jax.nn`.

Inside this file arrays are in cuDNN's layout, with one batch axis and one axis of heads.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import dot_product_attention  # Bound now, as users may replace it with jaxkern's.

from jaxkern import _gpu, _jaxpr, _native
from jaxkern._ops.attention import repair
from jaxkern._ops.attention.blockwise import SCORE_AXES
from jaxkern._ops.attention.problem import MAX_HEAD_SIZE, check_tensor_cores
from jaxkern._primitive import (
    Arrays,
    Implementation,
    Problem,
    Rejection,
    Split,
    slower,
    unsupported,
)
from jaxkern._primitive.signature import Slot

# cuDNN's limits for one call.
_MAX_SEQUENCES = 2**16 - 1
_MAX_ELEMENTS = 2**31 - 1
# cuDNN needs a bias or a mask as a matrix of queries by keys. Expanding one stops here.
_MAX_EXPANDED_ELEMENTS = 2**30

_SCORE_OPERANDS = ("bias", "mask", "d_bias")


def _check(problem: Problem) -> Rejection | None:
    """The gradient needs the value's logsumexp, so it is rejected whenever the value is."""
    widening = 2 if problem.has("factor") else 1
    target = repair.target_of(problem)
    if rejection := check_tensor_cores(problem, MAX_HEAD_SIZE // widening, target):
        return rejection
    if reason := _native.missing_reason(target, problem.platform):
        return unsupported(reason)
    sizes = problem.sizes
    if problem.has("query_ids", "offset", "sinks", "seeds") or problem.options["softcap"]:
        return unsupported("cuDNN has no documents, traced offset, sinks, dropout or softcap")
    if sizes["d"] != sizes["v"]:
        return unsupported("cuDNN needs keys and values of one width")
    queries, keys, heads = sizes["t"], sizes["s"], sizes["k"] * sizes["g"]
    width = sizes["d"] * widening
    left, right = _window(problem)
    if right not in (0, None) or (left is not None and (right is None or left < 0)):
        return unsupported("cuDNN has only causal windows")
    if left is not None and queries > keys:
        return unsupported("cuDNN's window needs a key for every query")
    if problem.wants("d_factor"):
        return unsupported("cuDNN's rounding would swamp the gradient of the scale")
    if problem.call.kind == "vjp" and width > 128 and set(_gpu.capabilities()) != {90}:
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
    return _check_bias_and_mask(problem)


def _check_bias_and_mask(problem: Problem) -> Rejection | None:
    pairs = zip(problem.call.inputs, problem.avals, strict=False)
    given = {slot: x for slot, x in pairs if slot.name in _SCORE_OPERANDS}
    if not given:
        return None
    sizes = problem.sizes
    has_heads = any({"k", "g"} & set(slot.core) for slot in given)
    per_sequence = sizes["t"] * sizes["s"] * (sizes["k"] * sizes["g"] if has_heads else 1)
    if per_sequence > _MAX_ELEMENTS // 2:
        return unsupported("a sequence's bias or mask is too large for cuDNN")
    is_batched = any(math.prod(slot.batch_shape(x)) > 1 for slot, x in given.items())
    expanded = per_sequence * (math.prod(problem.batch_shape) if is_batched else 1)
    if expanded > max(_MAX_EXPANDED_ELEMENTS, *(x.size for x in given.values())):
        return slower("cuDNN would expand the bias or the mask to over 2^30 elements")
    bias = next((x for slot, x in given.items() if slot.name == "bias"), None)
    if bias is not None and problem.wants("d_bias") and bias.dtype != problem.dtype:
        return unsupported("cuDNN's gradient of a bias is wrong unless it has the query's dtype")
    return None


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
    # If the bias's gradient is summed over the whole batch, cuDNN does that sum.
    result_shapes = dict(zip(call.results, call.result_shapes(operands), strict=True))
    sums_d_bias = all(
        math.prod(shape[: len(batch)]) == 1
        for result, shape in result_shapes.items()
        if result.slot.name == "d_bias"
    )
    arrays = {}
    for slot, x in zip(call.operands, operands, strict=True):
        may_broadcast = slot.name == "mask" or (slot.name == "bias" and sums_d_bias)
        arrays[slot.name] = _to_cudnn_layout(slot, x, batch, sizes, may_broadcast)

    run = _with_traced_scale if "factor" in arrays else _in_parts
    results = run(problem, arrays)
    return [_from_cudnn_layout(r.slot, results[r.slot.name], batch, sizes) for r in call.results]


def _to_cudnn_layout(
    slot: Slot, x: jax.Array, batch: tuple[int, ...], sizes: Any, may_broadcast: bool
) -> jax.Array:
    core = slot.core_shape(sizes)
    if not (may_broadcast and math.prod(slot.batch_shape(x)) == 1):
        x = jnp.broadcast_to(x, batch + core)
    x = x.reshape(-1, *core)
    if slot.name in _SCORE_OPERANDS:
        x = x.reshape(len(x), *(sizes[axis] if axis in slot.core else 1 for axis in SCORE_AXES))
        if math.prod(x.shape[1:3]) > 1:
            x = jnp.broadcast_to(x, (len(x), sizes["k"], sizes["g"], *x.shape[3:]))
        return lax.collapse(x, 1, 3)
    if "g" in slot.core:
        axis = 1 + slot.core.index("k")
        return lax.collapse(x, axis, axis + 2)
    return x


def _from_cudnn_layout(slot: Slot, x: jax.Array, batch: tuple[int, ...], sizes: Any) -> jax.Array:
    if slot.name == "d_bias":
        heads = (sizes["k"], sizes["g"]) if x.shape[1] > 1 else (1, 1)
        x = x.reshape(len(x), *heads, *x.shape[2:])
        summed = [i for i, axis in enumerate(SCORE_AXES, 1) if axis not in slot.core]
        if any(x.shape[i] > 1 for i in summed):
            x = x.sum(summed, jnp.float32)
    leading = batch if len(x) == math.prod(batch) else (1,) * len(batch)
    return x.reshape(*leading, *slot.core_shape(sizes))


def _with_traced_scale(problem: Problem, arrays: Arrays) -> Arrays:
    """cuDNN's scale is a constant, and `factor * query` would be rounded to 16 bits.

    So that product is split into a high and a low part, side by side in a head of twice the size.
    """
    query, width = arrays["query"], arrays["query"].shape[-1]
    factor = arrays["factor"][:, None, None, None]
    scaled = query.astype(factor.dtype) * factor
    # XLA may skip a conversion to 16 bits and back, but not this.
    bits = jnp.finfo(query.dtype)
    high = lax.reduce_precision(scaled, bits.nexp, bits.nmant)
    wide = {name: x for name, x in arrays.items() if name != "factor"}
    wide["query"] = jnp.concatenate([high, scaled - high], -1).astype(query.dtype)
    wide["key"] = jnp.concatenate([arrays["key"]] * 2, -1)
    for name in sorted(arrays.keys() & {"value", "out", "d_out"}):
        wide[name] = jnp.pad(arrays[name], [(0, 0)] * 3 + [(0, width)])

    results = dict(_in_parts(problem, wide))
    for name in sorted(results.keys() & {"out", "d_value"}):
        results[name] = results[name][..., :width]
    if "d_query" in results:
        results["d_query"] = results["d_query"][..., :width].astype(factor.dtype) * factor
        results["d_key"] = jnp.add(*jnp.split(results["d_key"].astype(factor.dtype), 2, -1))
    return results


def _in_parts(problem: Problem, arrays: Arrays) -> Arrays:
    """As many sequences at a time as cuDNN takes."""
    sequences, queries, heads, width = arrays["query"].shape
    keys, key_heads = arrays["key"].shape[1:3]
    sequence_size = max((queries + 1) * heads, (keys + 1) * key_heads) * width
    scores = [x for name, x in arrays.items() if name in _SCORE_OPERANDS]
    if any(len(x) > 1 for x in scores):
        score_heads = max(x.shape[1] for x in scores)
        sequence_size = max(sequence_size, score_heads * (queries + 1) * (keys + 1))
    step = max(min(_MAX_SEQUENCES, _MAX_ELEMENTS // sequence_size), 1)
    parts = [
        _repaired(problem, {n: x if len(x) == 1 else x[i : i + step] for n, x in arrays.items()})
        for i in range(0, sequences, step)
    ]

    def join(name: str, pieces: Sequence[jax.Array]) -> jax.Array:
        if name == "d_bias" and len(arrays["bias"]) == 1 < len(pieces):
            return jnp.stack(pieces).sum(0, jnp.float32)
        return jnp.concatenate(pieces)

    return {name: join(name, [part[name] for part in parts]) for name in parts[0]}


def _repaired(problem: Problem, arrays: Arrays) -> Arrays:
    arrays = dict(arrays)
    if "bias" in arrays and arrays["bias"].dtype != problem.dtype:
        arrays["bias"] = arrays["bias"].astype(jnp.float32)
    if not repair.is_needed(problem):
        return _call(problem, arrays)
    for_cudnn = dict(arrays)
    if "logsumexp" in arrays:
        for_cudnn["logsumexp"] = repair.without_extreme_rows(arrays["logsumexp"])
    if "mask" in arrays and problem.dtype == jnp.float16:
        # JAX masks float16 by adding only -32768, which a large hidden key could outweigh.
        is_seen = arrays["mask"].any((1, 2))[:, :, None, None]
        for_cudnn["key"] = jnp.where(is_seen, arrays["key"], 0)
    return repair.repaired(problem, arrays, _call(problem, for_cudnn))


def _call(problem: Problem, arrays: Arrays) -> Arrays:
    """cuDNN's own results: the gradients, or else `out` and perhaps `logsumexp`."""
    queries, keys = arrays["query"].shape[1], arrays["key"].shape[1]
    is_gradient = "d_out" in arrays
    if not is_gradient and not problem.wants("logsumexp"):
        inputs = _inputs(arrays, queries, keys)
        if not problem.has("bias", "mask"):
            return {"out": _attend(problem, inputs)}
        # A rounded logsumexp is enough for the repair to find the extreme rows.
        out, logsumexp = _attend(problem, inputs, return_residual=True)
        return {"out": out, "logsumexp": logsumexp.mT.astype(jnp.float32)}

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

        point = {"query": query, "key": key, "value": value}
        return jax.vjp(
            attend, point | ({"bias": others["bias"]} if problem.wants("d_bias") else {})
        )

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
    for name in sorted(arrays.keys() & {"bias", "mask"}):
        inputs[name] = jnp.broadcast_to(arrays[name], (*arrays[name].shape[:2], queries, keys))
    # A length of 0 may give cuDNN NaN. The repair zeroes what a length of 1 then gives.
    if "query_length" in arrays:
        inputs["query_seq_lengths"] = jnp.clip(arrays["query_length"], 1, queries)
    if "key_length" in arrays:
        inputs["key_value_seq_lengths"] = jnp.clip(arrays["key_length"], 1, keys)
    return inputs


def _attend(problem: Problem, inputs: Any, return_residual: Any = False) -> Any:
    left, right = _window(problem)
    return dot_product_attention(
        **inputs,
        scale=problem.options["scale"],
        is_causal=right == 0,
        local_window_size=None if left is None else (left, 0),
        implementation="cudnn",
        return_residual=return_residual,
    )


def _resize(name: str, x: jax.Array, queries: int, keys: int) -> jax.Array:
    """Pads or trims an array's axes of positions."""
    if name.endswith("length"):
        return x
    if name in _SCORE_OPERANDS:
        lengths = {2: queries, 3: keys}
        if name != "d_bias":
            lengths = {axis: length for axis, length in lengths.items() if x.shape[axis] > 1}
    elif name == "logsumexp":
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
