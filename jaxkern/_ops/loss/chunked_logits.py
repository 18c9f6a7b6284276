"""Runs linear_cross_entropy on one device, a chunk of tokens at a time.

XLA does the matmuls, and a kernel turns logits into losses and their derivatives. Each pass has
finished with one chunk's logits before it forms the next.
"""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.loss import common, vocabulary_parallel
from jaxkern._primitive import Arrays, FlatCall, accum_dtype, call_target

# Each chunk reads and writes the weight's whole gradient, which fewer tokens would not amortise.
_MIN_CHUNK_TOKENS = 512
_MAX_CHUNK_TOKENS = 4096
_MIN_CHUNKS = 4
_MAX_CHUNK_BYTES = 2**30
_MAX_CHUNK_BYTES_ON_CPU = 2**27
_TILE_TOKENS = 128  # Chunks are whole matmul tiles.

# From logits, labels and a tangent or cotangent, to "loss" and "d_loss" or "d_logits".
_LossPass = Callable[[jax.Array, jax.Array, jax.Array | None], Arrays]


def count_chunks(tokens: int, row_bytes: int, platform: str) -> int:
    max_bytes = _MAX_CHUNK_BYTES_ON_CPU if platform == "cpu" else _MAX_CHUNK_BYTES
    fitting = max(max_bytes // row_bytes, 1)
    if fitting >= _TILE_TOKENS:
        fitting -= fitting % _TILE_TOKENS
    preferred = min(max(-(-tokens // _MIN_CHUNKS), _MIN_CHUNK_TOKENS), _MAX_CHUNK_TOKENS)
    return max(-(-tokens // min(preferred, fitting)), 1)


def run(flat: FlatCall) -> Arrays:
    weights = {name: x for name, x in flat.operands.items() if name.endswith("weight")}
    # [groups or 1, tokens], with one more axis for the hidden states.
    per_token = {
        name: lax.collapse(x, 1, x.ndim - 1 if name.endswith("hidden") else x.ndim)
        for name, x in flat.operands.items()
        if name not in weights
    }
    tokens = per_token["labels"].shape[1]
    row_bytes = flat.sizes["groups"] * flat.sizes["v"] * per_token["hidden"].dtype.itemsize
    chunks = count_chunks(tokens, row_bytes, flat.problem.platform)
    chunk_size = -(-tokens // chunks)
    if chunks > 1 and chunk_size > _TILE_TOKENS:
        chunk_size += -chunk_size % _TILE_TOKENS

    def to_chunks(name: str, x: jax.Array) -> jax.Array:
        widths = [(0, 0), (0, chunks * chunk_size - tokens), (0, 0)][: x.ndim]
        x = jnp.pad(x, widths, constant_values=common.IGNORED if name == "labels" else 0)
        return x.reshape(len(x), chunks, chunk_size, *x.shape[2:]).swapaxes(0, 1)

    def from_chunks(x: jax.Array) -> jax.Array:
        return lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :tokens]

    d_weight = None
    if wanted := flat.results.get("d_weight"):
        d_weight = jnp.zeros_like(weights["weight"], wanted.dtype, wanted.shape)
    d_weight, per_chunk = lax.scan(
        functools.partial(_run_chunk, flat, weights),
        d_weight,
        {name: to_chunks(name, x) for name, x in per_token.items()},
    )
    results = {name: from_chunks(x) for name, x in per_chunk.items()}
    return results if d_weight is None else results | {"d_weight": d_weight}


def _run_chunk(
    flat: FlatCall, weights: Arrays, d_weight: jax.Array | None, chunk: Arrays
) -> tuple[jax.Array | None, Arrays]:
    """One step of the scan: the weight's gradient so far, and this chunk's results."""
    options = flat.problem.options
    matmul = functools.partial(jnp.matmul, precision=options.pop("precision"))
    vocabulary = flat.split["v"]
    loss_pass: _LossPass
    if vocabulary.is_split:
        loss_pass = functools.partial(
            vocabulary_parallel.loss_pass, flat.kind, vocabulary, **options
        )
    else:
        loss_pass = functools.partial(_kernel_pass, flat, options)

    hidden, labels, token_weights = chunk["hidden"], chunk["labels"], chunk["token_weights"]
    weight = weights["weight"]
    logits = matmul(hidden, weight)
    if flat.kind == "fwd":
        return None, {"loss": token_weights * loss_pass(logits, labels, None)["loss"]}

    if flat.kind == "jvp":
        terms = []
        if "d_hidden" in chunk:
            terms.append(matmul(chunk["d_hidden"], weight))
        if "d_weight" in weights:
            terms.append(matmul(hidden, weights["d_weight"]))
        unweighted = loss_pass(logits, labels, sum(terms, jnp.zeros_like(logits)))
        d_loss = token_weights * unweighted["d_loss"]
        if "d_token_weights" in chunk:
            d_loss += chunk["d_token_weights"] * unweighted["loss"]
        return None, {"d_loss": d_loss}

    unweighted = loss_pass(logits, labels, chunk["d_loss"] * token_weights)
    d_logits = unweighted["d_logits"]
    gradients = {"d_token_weights": chunk["d_loss"] * unweighted["loss"]}
    if "d_hidden" in flat.results:
        # A partial sum over a shard of the vocabulary is not rounded yet.
        dtype = accum_dtype(hidden.dtype) if vocabulary.is_split else hidden.dtype
        gradients["d_hidden"] = matmul(d_logits, weight.mT, preferred_element_type=dtype)
    if d_weight is not None:
        hidden = jnp.where((labels == common.IGNORED)[..., None], 0, hidden)  # It may be NaN.
        d_weight += matmul(hidden.mT, d_logits, preferred_element_type=d_weight.dtype)
    return d_weight, gradients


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
