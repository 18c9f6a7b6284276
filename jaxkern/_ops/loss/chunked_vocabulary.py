"""Runs linear_log_probs and linear_kl_divergence on one device, in chunks of the vocabulary.

Their results are for each token, so the value saves a few statistics of each row, and the
derivatives form the logits again. A chunk of the vocabulary then gives its part of the weight's
gradient whole, where a chunk of tokens would have to add to all of it in float32.

Arrays are `[groups or 1, tokens, ...]`. XLA does the matmuls.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.loss import common, row_statistics
from jaxkern._ops.loss.row_statistics import Scaling, Statistics, weighted
from jaxkern._primitive import Arrays, FlatCall, accum_dtype

_CHUNK_BYTES = 2**29  # Of one model's logits.
_CHUNK_BYTES_ON_CPU = 2**24
_MIN_CHUNK_COLUMNS = 2048  # Each chunk reads and writes the hidden states' whole gradient.
_TILE_COLUMNS = 256  # Chunks are whole matmul tiles.
_BY_COLUMN = ("weight", "bias", "teacher_weight", "d_weight", "d_bias")


@dataclasses.dataclass(frozen=True)
class _Chunk:
    """`arrays` has this chunk's part of the weights and the bias. `first` is its first class."""

    flat: FlatCall
    arrays: Arrays
    first: jax.Array | int

    @property
    def scaling(self) -> Scaling:
        options = self.flat.problem.options
        return Scaling(options["temperature"], options.get("softcap", 0.0))

    @property
    def label_columns(self) -> jax.Array:
        return self.arrays["labels"][..., None] - self.first

    def matmul(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return common.wide_matmul(a, b, self.flat.problem.options["precision"])

    def logits(self, model: str = "") -> jax.Array:
        """With every group, and no bias."""
        product = self.matmul(self.arrays[f"{model}hidden"], self.arrays[f"{model}weight"])
        product = product.astype(accum_dtype(self.flat.problem.dtype))
        return jnp.broadcast_to(product, (self.flat.sizes["groups"], *product.shape[1:]))

    def pair(self, logits: jax.Array) -> list[jax.Array]:
        """The logits of the distribution that the divergence averages over, and the other's."""
        both = [logits, self.logits("teacher_")]
        return both if self.flat.problem.options["reverse"] else both[::-1]

    def statistics(self) -> tuple[Statistics, jax.Array | None]:
        """Those of the rows, and the labels' scaled logits, which are 0 outside this chunk."""
        logits, bias, problem = self.logits(), self.arrays.get("bias"), self.flat.problem
        if "labels" not in self.arrays:
            own, other = self.pair(logits)
            return row_statistics.of_chunk(problem, self.scaling, own, None, other), None
        found = row_statistics.of_chunk(problem, self.scaling, logits, bias, None)
        columns = self.label_columns.clip(0, logits.shape[-1] - 1)
        target = jnp.take_along_axis(logits, columns, -1)
        if bias is not None:
            target += jnp.take_along_axis(bias[:, None], columns, -1)
        target = jnp.where(columns == self.label_columns, self.scaling(target), 0)
        return found._replace(argmax=found.argmax + self.first), target[..., 0]

    def jacobians(self) -> Arrays:
        """The derivative of each of a token's results in each of its logits."""
        logits, scaling = self.logits(), self.scaling
        row_max, log_sum, mean, other_max, other_log_sum = jnp.split(
            self.arrays["statistics"], 5, -1
        )
        if "labels" not in self.arrays:
            own, other = map(scaling, self.pair(logits))
            log_p, other_log_p = own - row_max - log_sum, other - other_max - other_log_sum
            if self.flat.problem.options["reverse"]:
                divergence = mean - log_sum + other_log_sum
                by_z = {"divergence": weighted(jnp.exp(log_p), log_p - other_log_p - divergence)}
            else:
                by_z = {"divergence": jnp.exp(other_log_p) - jnp.exp(log_p)}
        else:
            logits += self.arrays["bias"][:, None] if "bias" in self.arrays else 0
            shifted = scaling(logits) - row_max
            p = jnp.exp(shifted - log_sum)
            is_label = jnp.arange(p.shape[-1], dtype=jnp.int32) == self.label_columns
            by_z = {
                "log_probs": is_label - p,
                "entropy": weighted(p, mean - shifted),
                "logsumexp": p,
            }
        return {name: x * scaling.slope(logits) for name, x in by_z.items()}


def run(flat: FlatCall) -> Arrays:
    token_axes = len(flat.problem.call.inputs[0].core) - 1
    arrays = {
        name: x if name in _BY_COLUMN else lax.collapse(x, 1, 2 + token_axes)
        for name, x in flat.operands.items()
    }
    for name in sorted(
        arrays.keys() & {"weight", "teacher_weight", "d_weight"}
    ):  # They may come widened.
        arrays[name] = arrays[name].astype(
            arrays[name.replace("weight", "hidden").removeprefix("d_")].dtype
        )
    for name in sorted(arrays.keys() & {"bias", "d_bias"}):
        arrays[name] = arrays[name].astype(accum_dtype(flat.problem.dtype))
    return {"fwd": _value, "jvp": _tangent, "vjp": _gradient}[flat.kind](flat, arrays)


def _scan(
    flat: FlatCall,
    arrays: Arrays,
    step: Callable[[Any, _Chunk, jax.Array | int], tuple[Any, Any]],
    carry: Any,
) -> tuple[Any, Any]:
    """`lax.scan` over the chunks, of which the last may be narrower. `step` gets its start too."""
    width, vocabulary = flat.sizes["v"], flat.split["v"]
    budget = _CHUNK_BYTES_ON_CPU if flat.problem.platform == "cpu" else _CHUNK_BYTES
    fitting = budget // (4 * flat.sizes["groups"] * arrays["hidden"].shape[1])
    size = min(max(fitting - fitting % _TILE_COLUMNS, _MIN_CHUNK_COLUMNS), width)
    chunks, remainder = divmod(width, size)
    first_of_shard = vocabulary.index * width if vocabulary.is_split else 0

    def at(columns: int, carry: Any, start: jax.Array | int) -> tuple[Any, Any]:
        own = {
            name: lax.dynamic_slice_in_dim(x, start, columns, -1) if name in _BY_COLUMN else x
            for name, x in arrays.items()
        }
        return step(carry, _Chunk(flat, own, first_of_shard + start), start)

    stacks = []
    if last := size if chunks == 1 and not remainder else remainder:
        carry, result = at(last, carry, width - last)
        stacks.append(jax.tree.map(lambda x: x[None], result))
    if last < width:
        carry, results = lax.scan(
            functools.partial(at, size), carry, size * jnp.arange(chunks, dtype=jnp.int32)
        )
        stacks.append(results)
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), *stacks)


def _value(flat: FlatCall, arrays: Arrays) -> Arrays:
    vocabulary = flat.split["v"]
    _, (parts, targets) = _scan(
        flat, arrays, lambda _, chunk, start: (None, chunk.statistics()), None
    )
    total = row_statistics.combine(parts, row_statistics.over_first_axis)
    total = row_statistics.combine(total, vocabulary.all_reduce)
    log_sum, mean, other_log_sum = (
        jnp.log(total.row_sum),
        total.moment / total.row_sum,
        jnp.log(total.other_sum),
    )
    saved = {
        "statistics": jnp.stack([total.row_max, log_sum, mean, total.other_max, other_log_sum], -1)
    }
    if targets is None:
        return saved | {"divergence": mean - log_sum + other_log_sum}
    return saved | {
        "log_probs": vocabulary.all_reduce(targets.sum(0)) - total.row_max - log_sum,
        "entropy": log_sum - mean,
        "logsumexp": total.row_max + log_sum,
        "argmax": total.argmax,
    }


def _tangent(flat: FlatCall, arrays: Arrays) -> Arrays:
    def step(_: None, chunk: _Chunk, start: jax.Array | int) -> tuple[None, Arrays]:
        x = chunk.arrays
        pairs = ("d_hidden", "weight"), ("hidden", "d_weight")
        terms = [chunk.matmul(x[a], x[b]) for a, b in pairs if a in x and b in x]
        d_logits = functools.reduce(
            jnp.add, terms + ([x["d_bias"][:, None]] if "d_bias" in x else [])
        )
        return None, {
            f"d_{name}": jnp.sum(j * d_logits, -1) for name, j in chunk.jacobians().items()
        }

    return {name: x.sum(0) for name, x in _scan(flat, arrays, step, None)[1].items()}


def _gradient(flat: FlatCall, arrays: Arrays) -> Arrays:
    hidden, groups = arrays["hidden"], flat.sizes["groups"]
    wide = accum_dtype(hidden.dtype)

    def step(sums: Arrays, chunk: _Chunk, start: jax.Array | int) -> tuple[Arrays, None]:
        jacobians = chunk.jacobians().items()
        terms = [
            j * arrays[f"d_{name}"][..., None] for name, j in jacobians if f"d_{name}" in arrays
        ]
        d_logits = functools.reduce(jnp.add, terms)
        rounded, sums = d_logits.astype(hidden.dtype), dict(sums)
        if "d_hidden" in sums:
            sums["d_hidden"] += chunk.matmul(rounded, chunk.arrays["weight"].mT)
        for name in sorted(sums.keys() - {"d_hidden"}):
            part = chunk.matmul(hidden.mT, rounded) if name == "d_weight" else d_logits.sum(1)
            sums[name] = lax.dynamic_update_slice_in_dim(
                sums[name], part.astype(sums[name].dtype), start, -1
            )
        return sums, None

    zeros = {}
    for result in flat.problem.call.results:
        name = result.slot.name
        # A weight's gradient is rounded at once, unless it is still to be summed over groups.
        dtype = result.dtype if name == "d_weight" and groups == 1 else wide
        zeros[name] = jnp.zeros_like(
            hidden, dtype, (groups, *arrays[result.slot.primal_name].shape[1:])
        )
    return _scan(flat, arrays, step, zeros)[0]
