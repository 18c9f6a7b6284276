"""The gradient of linear_cross_entropy in three GEMMs, with no pass over the logits between them.

The first stores the logits' exponentials. Times a factor for each row, those are the logits'
gradient, so the other two take them as they are, and the factor goes to the small operands. Only
the label's element has to change, and any tile that was stored with another base than its row's.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._ops.loss import chunked_logits, common, logit_gemm, objectives
from jaxkern._ops.loss.logits import Logits, combine
from jaxkern._ops.matmul import wide_matmul
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Implementation,
    Problem,
    Rejection,
    aligned,
    flattened,
    unsupported,
)

# With fewer, adding to the weight's float32 gradient takes longer than the GEMM of the term.
_MIN_CHUNK_TOKENS = 2048
_MAX_FACTOR = 2.0**80  # A factor that is further from 1 might take a hidden state out of range.


def _check(problem: Problem) -> Rejection | None:
    if problem.options["softcap"] and problem.options["label_smoothing"]:
        return unsupported("with a cap and smoothing, the gradient needs the logits themselves")
    return logit_gemm.check(problem)


def _run(flat: FlatCall) -> Arrays:
    transposed, weights = flat.problem.options["transposed"], chunked_logits.parameters_of(flat)
    weights["weight"] = aligned(logit_gemm.in_whole_packs(weights["weight"], transposed))
    step, logit_bytes = functools.partial(_step, flat), flat.problem.dtype.itemsize
    found = chunked_logits.scan_chunks(flat, step, weights, logit_bytes, _MIN_CHUNK_TOKENS)
    if "d_weight" in found:
        found["d_weight"] = lax.slice(found["d_weight"], (0, 0, 0), flat.results["d_weight"].shape)
    return found


def _step(flat: FlatCall, weights: Arrays, sums: Arrays, chunk: Arrays) -> tuple[Arrays, Arrays]:
    options, vocabulary, classes = flat.problem.options, flat.split["v"], flat.sizes["v"]
    hidden = common.without_ignored(chunk["hidden"], chunk["labels"])
    arrays = {**chunk, **weights, "hidden": hidden}
    arrays |= {name: weights[name].astype(np.float32) for name in weights.keys() & {"bias"}}
    logits = Logits(flat, arrays, vocabulary.index * classes if vocabulary.is_split else 0, classes)
    objective = objectives.CrossEntropy(flat, chunk)
    found = dict(logit_gemm.exponentials(logits, objective.optional_statistics))
    bases = found.pop("base")
    statistics = combine(logit_gemm.over_tiles(found, logits), vocabulary.all_reduce)
    _, saved = objective.results(statistics)
    factor, changes = _factorized(logits, saved, bases, statistics["target"])
    d_logits = logit_gemm.rescaled(flat.problem, found["result"], **changes)

    transposed, precision, sums = options["transposed"], options["precision"], dict(sums)
    results = {"d_token_weights": chunk["d_loss"] * objective.unweighted_loss(saved)}
    if "d_hidden" in flat.results:
        matrix = common.as_matrix(weights["weight"], transposed)
        d_hidden = factor * wide_matmul(d_logits, matrix.mT, precision)
        # A partial sum over a shard of the vocabulary is not rounded yet.
        results["d_hidden"] = d_hidden if vocabulary.is_split else d_hidden.astype(d_logits.dtype)
    if "d_weight" in sums:
        scaled = (factor * hidden).astype(d_logits.dtype)
        sums["d_weight"] += common.weight_gradient(
            scaled, d_logits, transposed, precision, sums["d_weight"].dtype
        )
    if "d_bias" in sums:
        sums["d_bias"] += jnp.sum(factor * d_logits, 1)[:, :classes].astype(sums["d_bias"].dtype)
    return sums, results


def _factorized(
    logits: Logits, saved: objectives.Saved, bases: jax.Array, target: jax.Array
) -> tuple[jax.Array, Arrays]:
    """Each row's factor, and the `Rescale` that leaves the rest of its gradient."""
    problem, arrays = logits.flat.problem, logits.arrays
    outer = arrays["d_loss"] * arrays["token_weights"]
    inner = jnp.ones_like(outer)
    if problem.dtype == np.float16:  # A hidden state has no range to spare for a factor.
        inner, outer = outer, inner
    objective = objectives.CrossEntropy(logits.flat, {**arrays, "token_weights": inner})
    c = objective.coefficients(saved, {"loss": jnp.ones_like(inner)})
    offsets = c.get("offset", jnp.zeros_like(inner))
    on_label = c["scale"] * jnp.exp(target - c["shift"]) + offsets + c["on_label"]
    if softcap := problem.options["softcap"]:
        on_label *= jnp.maximum(1 - (target / softcap) ** 2, 0)

    # The factor of the tiles with the largest base can move out of the row, unless it is extreme.
    top = bases.max(1)
    moved = c["scale"] * jnp.exp(top - c["shift"])
    moves = _is_moderate(moved) & _is_moderate(moved * outer)
    moves &= not (problem.options["label_smoothing"] or problem.dtype == np.float16)
    stays = moves | (outer == 0)
    scale, shift = jnp.where(stays, 1, c["scale"]), jnp.where(stays, top, c["shift"])
    moved = jnp.where(moves, moved, 1)
    changes = {
        "factors": (scale[:, None] * jnp.exp(bases - shift[:, None])).mT,
        "offsets": offsets,
        "on_label": on_label / moved,
        "labels": jnp.where(logits.labels < logits.classes, logits.labels, -1),
    }
    return (moved * outer)[..., None], changes


def _is_moderate(factor: jax.Array) -> jax.Array:
    return (abs(factor) < _MAX_FACTOR) & (abs(factor) > 1 / _MAX_FACTOR)


IMPLEMENTATION = Implementation(flattened(_run), _check, logit_gemm.NAME)
