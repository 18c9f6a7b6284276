"""Runs linear_cross_entropy on one device, a chunk of tokens at a time.

Each pass has finished with one chunk's logits before it forms the next. Here XLA does the matmuls,
and a kernel turns logits into losses and their derivatives. exponentials.py has a faster step for
the gradient on a GPU.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.loss import common, vocabulary_parallel
from jaxkern._ops.matmul import wide_matmul
from jaxkern._ops.quantized.matmul import matmul
from jaxkern._ops.quantized.quantized import Quantized, Weight
from jaxkern._primitive import Arrays, FlatCall, accum_dtype, call_target, sharding

# Each chunk reads and writes the weight's whole gradient, which fewer tokens would not amortise.
_MIN_CHUNK_TOKENS = 512
_MAX_CHUNK_TOKENS = 4096
_MIN_CHUNKS = 4
_MAX_CHUNK_BYTES = 2**30
_MAX_CHUNK_BYTES_ON_CPU = 2**27
_TILE_TOKENS = 128  # Chunks are whole matmul tiles.
_MIN_PEELED_ELEMENTS = 2**26  # Of a gradient. A smaller one is not worth compiling a step twice.

# From logits, labels and a tangent or cotangent, to "loss" and "d_loss" or "d_logits".
_LossPass = Callable[[jax.Array, jax.Array, jax.Array | None], Arrays]
# From the parameters, their gradients so far and a chunk, to those gradients and its results.
Step = Callable[[Arrays, Arrays, Arrays], tuple[Arrays, Arrays]]


def count_chunks(tokens: int, row_bytes: int, platform: str, least: int = 0) -> int:
    max_bytes = _MAX_CHUNK_BYTES_ON_CPU if platform == "cpu" else _MAX_CHUNK_BYTES
    fitting = max(max_bytes // row_bytes, 1)
    if fitting >= _TILE_TOKENS:
        fitting -= fitting % _TILE_TOKENS
    preferred = min(max(-(-tokens // _MIN_CHUNKS), _MIN_CHUNK_TOKENS, least), _MAX_CHUNK_TOKENS)
    return max(-(-tokens // min(preferred, fitting)), 1)


def map_token_chunks(
    function: Callable[..., list[jax.Array]],
    weight: jax.Array,
    hidden: jax.Array,
    *others: jax.Array,
) -> list[jax.Array]:
    """For the definitions: `function(hidden, *others)`, which gives numbers for each token."""
    tokens, chunks = hidden.shape[:-1], 1
    if not any(map(jax.export.is_symbolic_dim, hidden.shape + weight.shape)):
        row_bytes = weight.shape[1] * accum_dtype(hidden.dtype).itemsize
        chunks = count_chunks(math.prod(tokens), row_bytes, jax.default_backend())
    if chunks == 1:
        return function(hidden, *others)

    # Chunks interleave along the longest axis, so that each is spread over the same devices.
    axis = max(range(len(tokens)), key=lambda i: tokens[i])
    length = tokens[axis]
    shards = sharding.num_shards(hidden, axis)
    chunks = min(chunks, length // shards)
    padding = -length % (chunks * shards)

    def to_chunks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, padding if i == axis else 0) for i in range(x.ndim)])
        x = x.reshape(*x.shape[:axis], -1, chunks, *x.shape[axis + 1 :])
        return jnp.moveaxis(x, axis + 1, 0)

    def from_chunks(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, 0, axis + 1).reshape(
            *tokens[:axis], length + padding, *tokens[axis + 1 :]
        )
        return lax.slice_in_dim(x, 0, length, axis=axis)

    results = lax.map(
        jax.checkpoint(lambda chunk: function(*chunk)), [*map(to_chunks, (hidden, *others))]
    )
    return [*map(from_chunks, results)]


def logits_of(
    op: str,
    hidden: jax.Array,
    weight: Weight,
    bias: jax.Array | None,
    precision: str,
    is_wide: bool,
) -> jax.Array:
    """In the dtype of `hidden`, unless `is_wide`. The bias broadcasts against them."""
    if isinstance(weight, Quantized):
        logits = matmul(op, hidden, weight, False, precision, is_wide=is_wide)
    elif is_wide:
        logits = wide_matmul(hidden, weight.astype(hidden.dtype), precision)
    else:
        logits = jnp.matmul(hidden, weight.astype(hidden.dtype), precision=precision)
    return logits if bias is None else (logits + bias).astype(logits.dtype)


def run(flat: FlatCall) -> Arrays:
    dtype, is_wide = flat.problem.dtype, flat.problem.options["is_wide"]
    logit_bytes = (accum_dtype(dtype) if is_wide else dtype).itemsize
    found = scan_chunks(flat, functools.partial(_run_chunk, flat), parameters_of(flat), logit_bytes)
    if unread := flat.results.get("statistics"):  # These passes form what they need again.
        return {**found, "statistics": jnp.zeros(unread.shape, unread.dtype)}
    return found


def parameters_of(flat: FlatCall) -> dict[str, jax.Array]:
    """A bias may have widened the weights."""
    return {
        name: x.astype(flat.problem.dtype) if name.endswith("weight") else x
        for name, x in flat.operands.items()
        if name.endswith(("weight", "bias"))
    }


def scan_chunks(
    flat: FlatCall, step: Step, weights: Arrays, logit_bytes: int, least_tokens: int = 0
) -> dict[str, jax.Array]:
    """The gradient of a parameter has the shape that it has in `weights`."""
    # [groups or 1, tokens], with one more axis for the hidden states.
    per_token = {
        name: lax.collapse(x, 1, x.ndim - 1 if name.endswith("hidden") else x.ndim)
        for name, x in flat.operands.items()
        if name not in weights and name != "statistics"
    }
    tokens, groups = per_token["labels"].shape[1], flat.sizes["groups"]
    row_bytes = groups * flat.sizes["v"] * logit_bytes
    chunks = count_chunks(tokens, row_bytes, flat.problem.platform, least_tokens)
    chunk_size = -(-tokens // chunks)
    if chunks > 1 and chunk_size > _TILE_TOKENS:
        chunk_size += -chunk_size % _TILE_TOKENS

    def to_chunks(name: str, x: jax.Array) -> jax.Array:
        widths = [(0, 0), (0, chunks * chunk_size - tokens), (0, 0)][: x.ndim]
        x = jnp.pad(x, widths, constant_values=common.IGNORED if name == "labels" else 0)
        return x.reshape(len(x), chunks, chunk_size, *x.shape[2:]).swapaxes(0, 1)

    def from_chunks(x: jax.Array) -> jax.Array:
        return lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :tokens]

    zeros = {
        result.slot.name: jnp.zeros(
            (groups, *weights[result.slot.primal_name].shape[1:]),
            result.dtype if chunks == groups == 1 else accum_dtype(flat.problem.dtype),
        )
        for result in flat.problem.call.results
        if result.slot.is_parameter
    }
    chunked = {name: to_chunks(name, x) for name, x in per_token.items()}
    peels = chunks > 1 and sum(x.size for x in zeros.values()) >= _MIN_PEELED_ELEMENTS
    scan: Callable[..., Any] = _peeled_scan if peels else lax.scan
    sums, per_chunk = scan(functools.partial(step, weights), zeros, chunked)
    return {name: from_chunks(x) for name, x in per_chunk.items()} | dict(sums)


def _peeled_scan(step: Callable[..., Any], zeros: Arrays, chunks: Arrays) -> tuple[Arrays, Arrays]:
    """With the first step outside the loop, XLA neither writes the zeros nor reads them."""
    sums, first = step(zeros, {name: x[0] for name, x in chunks.items()})
    sums, rest = lax.scan(step, sums, {name: x[1:] for name, x in chunks.items()})
    return sums, {name: jnp.concatenate([x[None], rest[name]]) for name, x in first.items()}


def _run_chunk(
    flat: FlatCall, weights: Arrays, sums: Arrays, chunk: Arrays
) -> tuple[Arrays, Arrays]:
    options = flat.problem.options
    precision, is_wide = options.pop("precision"), options.pop("is_wide")
    transposed = options.pop("transposed")
    matmul = functools.partial(jnp.matmul, precision=precision)
    linear = functools.partial(
        logits_of, flat.problem.call.op.name, precision=precision, is_wide=is_wide
    )
    vocabulary = flat.split["v"]
    loss_pass: _LossPass
    if vocabulary.is_split:
        loss_pass = functools.partial(
            vocabulary_parallel.loss_pass, flat.kind, vocabulary, **options
        )
    else:
        loss_pass = functools.partial(_kernel_pass, flat, options)

    hidden, labels, token_weights = chunk["hidden"], chunk["labels"], chunk["token_weights"]
    weight = common.as_matrix(weights["weight"], transposed)
    logits = linear(hidden, weight, weights["bias"][:, None] if "bias" in weights else None)
    if flat.kind == "fwd":
        return sums, {"loss": token_weights * loss_pass(logits, labels, None)["loss"]}

    if flat.kind == "jvp":
        terms = []
        if "d_hidden" in chunk:
            terms.append(linear(chunk["d_hidden"], weight, None))
        if "d_weight" in weights:
            terms.append(linear(hidden, common.as_matrix(weights["d_weight"], transposed), None))
        if "d_bias" in weights:
            terms.append(weights["d_bias"][:, None].astype(logits.dtype))
        unweighted = loss_pass(logits, labels, sum(terms, jnp.zeros_like(logits)))
        d_loss = token_weights * unweighted["d_loss"]
        if "d_token_weights" in chunk:
            d_loss += chunk["d_token_weights"] * unweighted["loss"]
        return sums, {"d_loss": d_loss}

    unweighted = loss_pass(logits, labels, chunk["d_loss"] * token_weights)
    d_logits, sums = unweighted["d_logits"].astype(hidden.dtype), dict(sums)
    if "d_bias" in sums:
        sums["d_bias"] += (
            unweighted["d_logits"].sum(1, accum_dtype(logits.dtype)).astype(sums["d_bias"].dtype)
        )
    gradients = {"d_token_weights": chunk["d_loss"] * unweighted["loss"]}
    if "d_hidden" in flat.results:
        # A partial sum over a shard of the vocabulary is not rounded yet.
        dtype = accum_dtype(hidden.dtype) if vocabulary.is_split else hidden.dtype
        gradients["d_hidden"] = matmul(d_logits, weight.mT, preferred_element_type=dtype)
    if "d_weight" in sums:
        hidden = common.without_ignored(hidden, labels)
        sums["d_weight"] += common.weight_gradient(
            hidden, d_logits, transposed, precision, sums["d_weight"].dtype
        )
    return sums, gradients


def _kernel_pass(
    flat: FlatCall,
    options: Mapping[str, float],
    logits: jax.Array,
    labels: jax.Array,
    tangent: jax.Array | None,
) -> Arrays:
    rows = flat.sizes["groups"], labels.shape[1]
    dtype = accum_dtype(logits.dtype)
    operands = {"logits": logits, "labels": jnp.broadcast_to(labels, rows)}
    results = {"loss": jax.ShapeDtypeStruct(rows, dtype)}
    if tangent is None:
        return call_target(flat.target, operands, results, options)
    results["logsumexp"] = jax.ShapeDtypeStruct((*rows, 2), dtype)
    if flat.kind == "jvp":
        operands["d_logits"] = tangent
        results["d_loss"] = results["loss"]
        return call_target(flat.target, operands, results, options)
    operands["logits"] = jnp.broadcast_to(logits, (*rows, logits.shape[-1]))
    operands["d_loss"] = tangent
    results["d_logits"] = jax.ShapeDtypeStruct(operands["logits"].shape, logits.dtype)
    return call_target(flat.target, operands, results, options, aliases={"logits": "d_logits"})
