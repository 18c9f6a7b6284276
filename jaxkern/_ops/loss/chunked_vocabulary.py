"""Runs a linear loss with a result for each token on one device, in chunks of the vocabulary.

The value saves a few statistics of each row, and the derivatives form the logits again. A chunk of
the vocabulary then gives its part of the weight's gradient whole, where a chunk of tokens would
have to add to all of it in float32.

Arrays are `[groups or 1, tokens, ...]`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._ops.loss import common, logit_gemm, objectives
from jaxkern._ops.loss.logits import Logits, combine, over_first_axis
from jaxkern._ops.matmul import wide_matmul
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Implementation,
    Problem,
    Rejection,
    accum_dtype,
    aligned,
    flattened,
    unsupported,
)

_CHUNK_BYTES = 2**29  # The limit on any array that has an element for each logit.
_CHUNK_BYTES_ON_CPU = 2**24
_MIN_CHUNK_COLUMNS = 2048  # Each chunk reads and writes the hidden states' whole gradient.
_MAX_UNROLLED_CHUNKS = 6
_STATISTICS_BYTES = 24  # At most, for each row of a tile.


@dataclasses.dataclass(frozen=True)
class _Pass:
    flat: FlatCall
    arrays: Arrays
    uses_kernel: bool

    @functools.cached_property
    def objective(self) -> objectives.Objective:
        if "token_weights" in self.arrays:
            return objectives.CrossEntropy(self.flat, self.arrays)
        if "labels" in self.arrays:
            return objectives.LogProbs()
        return objectives.Divergence(self.flat.problem.options["reverse"])

    def value(self) -> Arrays:
        find = logit_gemm.statistics if self.uses_kernel else Logits.statistics
        optional = self.objective.optional_statistics
        _, parts = self._scan(lambda _, chunk, start: (None, find(chunk, optional)), None, False)
        total = combine(combine(parts, over_first_axis), self.flat.split["v"].all_reduce)
        results, saved = self.objective.results(total)
        return {**results, "statistics": jnp.stack(saved, -1)}

    def tangent(self) -> Arrays:
        problem, statistics = self.flat.problem, self.arrays["statistics"]
        # XLA rounds to TF32 in its own way, and its probabilities would not add up to 1.
        if problem.dtype == np.float32 and not logit_gemm.check(problem):
            statistics = self.value()["statistics"]
        one = jnp.ones_like(statistics[..., 0])
        coefficients = {
            name: self._coefficients(statistics, {name.removeprefix("d_"): one})
            for name in self.flat.results
        }

        def step(_: None, chunk: Logits, start: jax.Array | int) -> tuple[None, Arrays]:
            x, pairs = chunk.arrays, [("d_hidden", "weight"), ("hidden", "d_weight")]
            terms = [chunk.product(*pair) for pair in pairs if x.keys() >= set(pair)]
            terms += [x["d_bias"][:, None]] if "d_bias" in x else []
            d_logits = functools.reduce(jnp.add, terms)
            return None, {
                name: jnp.sum(chunk.gradient(c) * d_logits, -1) for name, c in coefficients.items()
            }

        return {name: x.sum(0) for name, x in self._scan(step, None)[1].items()}

    def gradient(self) -> Arrays:
        flat, arrays, options = self.flat, self.arrays, self.flat.problem.options
        hidden, statistics, transposed = (
            arrays["hidden"],
            arrays["statistics"],
            options["transposed"],
        )
        cotangents = {slot.primal_name: arrays[slot.name] for slot in flat.problem.call.tangents}
        coefficients = self._coefficients(statistics, cotangents)

        def step(sums: Arrays, chunk: Logits, start: jax.Array | int) -> tuple[Arrays, None]:
            chunk = logit_gemm.padded(chunk) if self.uses_kernel else chunk
            find = logit_gemm.gradient if self.uses_kernel else Logits.gradient
            d_logits, sums = find(chunk, coefficients), dict(sums)
            rounded, parts = d_logits.astype(hidden.dtype), {}
            if "d_hidden" in sums:
                matrix = common.as_matrix(chunk.arrays["weight"], transposed)
                sums["d_hidden"] += wide_matmul(rounded, matrix.mT, options["precision"])
            if "d_weight" in sums:
                parts["d_weight"] = common.weight_gradient(
                    hidden, rounded, transposed, options["precision"], sums["d_weight"].dtype
                )
            if "d_bias" in sums:
                parts["d_bias"] = d_logits.sum(1, sums["d_bias"].dtype)
            for name, part in parts.items():
                axis = self._class_axis(name)
                part = lax.slice_in_dim(part, 0, chunk.classes, axis=axis)
                sums[name] = lax.dynamic_update_slice_in_dim(sums[name], part, start, axis)
            return sums, None

        sums, groups = {}, flat.sizes["groups"]
        for result in flat.problem.call.results:
            name, shape = result.slot.name, (groups, *arrays[result.slot.primal_name].shape[1:])
            # A weight's gradient is rounded at once, unless it is still to be summed over groups.
            dtype = result.dtype if name == "d_weight" and groups == 1 else statistics.dtype
            if name != "d_token_weights":
                sums[name] = (jnp.zeros if name == "d_hidden" else lax.empty)(shape, dtype)
        sums = self._scan(step, sums)[0] if sums else {}
        if isinstance(self.objective, objectives.CrossEntropy):
            loss = self.objective.unweighted_loss(list(jnp.unstack(statistics, axis=-1)))
            sums["d_token_weights"] = cotangents["loss"] * loss
        return sums

    def _coefficients(self, statistics: jax.Array, cotangents: Arrays) -> Arrays:
        if (inverse := self.arrays.get("inverse_temperature")) is not None:
            cotangents = {name: x * inverse[:, None] for name, x in cotangents.items()}
        return self.objective.coefficients(list(jnp.unstack(statistics, axis=-1)), cotangents)

    def _class_axis(self, name: str) -> int:
        """0 for an array that has no classes."""
        if name.endswith("weight"):
            return 1 if self.flat.problem.options["transposed"] else 2
        return int(name.endswith("bias"))

    def _chunk_size(self, stores_result: bool) -> int:
        flat, width = self.flat, self.flat.sizes["v"]
        logit_bytes: float = accum_dtype(flat.problem.dtype).itemsize
        if self.uses_kernel and "teacher_hidden" not in self.arrays:
            tile_share = _STATISTICS_BYTES / logit_gemm.TILE_CLASSES
            logit_bytes = flat.problem.dtype.itemsize if stores_result else tile_share
        budget = _CHUNK_BYTES_ON_CPU if flat.problem.platform == "cpu" else _CHUNK_BYTES
        fitting = int(
            budget / (logit_bytes * flat.sizes["groups"] * self.arrays["hidden"].shape[1])
        )
        if width <= max(fitting, _MIN_CHUNK_COLUMNS):
            return width
        # The chunks are whole tiles, and as equal as that allows.
        size = math.ceil(width / math.ceil(width / max(fitting, 1)))
        return max(size + -size % logit_gemm.TILE_CLASSES if fitting else 0, _MIN_CHUNK_COLUMNS)

    def _scan(
        self,
        step: Callable[[Any, Logits, jax.Array | int], tuple[Any, Any]],
        carry: Any,
        stores_result: bool = True,
    ) -> tuple[Any, Any]:
        """`lax.scan` over the chunks, of which the last may be narrower. `step` gets its start."""
        width, vocabulary = self.flat.sizes["v"], self.flat.split["v"]
        size = self._chunk_size(stores_result)
        chunks = width // size
        first_of_shard = vocabulary.index * width if vocabulary.is_split else 0

        def at(arrays: Arrays, columns: int, carry: Any, start: jax.Array | int) -> tuple[Any, Any]:
            own = {
                name: lax.dynamic_slice_in_dim(x, start, columns, axis)
                if (axis := self._class_axis(name))
                else x
                for name, x in arrays.items()
            }
            return step(carry, Logits(self.flat, own, first_of_shard + start, columns), start)

        # XLA copies the weight's chunks and their gradients in a loop, but not at fixed places.
        looped = (
            0 if chunks <= _MAX_UNROLLED_CHUNKS and self.uses_kernel else chunks - (width == size)
        )
        stacks = []
        if looped:
            starts = size * jnp.arange(looped, dtype=jnp.int32)
            carry, results = lax.scan(lambda c, i: at(self.arrays, size, c, i), carry, starts)
            stacks.append(results)
        arrays = dict(self.arrays)
        for start in range(looped * size, width, size):
            # Otherwise XLA may start on a chunk while the last one's logits still take memory.
            if stacks:
                states = {name: x for name, x in arrays.items() if name.endswith("hidden")}
                carry, stacks[-1], states = lax.optimization_barrier((carry, stacks[-1], states))
                arrays |= states
            carry, result = at(arrays, min(size, width - start), carry, start)
            stacks.append(jax.tree.map(lambda x: x[None], result))
        return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), *stacks)


def run(uses_kernel: bool, flat: FlatCall) -> Arrays:
    call, dtype = flat.problem.call, flat.problem.dtype
    token_axes = len(call.inputs[0].core) - 1
    arrays = {}
    for slot in call.operands:
        x = flat.operands[slot.name]
        if not slot.is_parameter:
            x = lax.collapse(x, 1, 2 + token_axes)
        elif slot.name.endswith("weight"):  # It may come widened.
            x = x.astype(flat.operands[slot.primal_name.replace("weight", "hidden")].dtype)
        else:
            x = x.astype(accum_dtype(dtype))
        arrays[slot.name] = x
    if "token_weights" in arrays:
        arrays["hidden"] = common.without_ignored(arrays["hidden"], arrays["labels"])
    if uses_kernel:  # Then each chunk of a weight is aligned too.
        arrays |= {name: aligned(x) for name, x in arrays.items() if name.endswith("weight")}
    own = _Pass(flat, arrays, uses_kernel)
    return {"fwd": own.value, "jvp": own.tangent, "vjp": own.gradient}[flat.kind]()


def _check(problem: Problem) -> Rejection | None:
    if problem.has("d_inverse_temperature") or problem.wants("d_inverse_temperature"):
        return unsupported("the temperature has a derivative")
    return None


BY_KERNEL = Implementation(
    flattened(functools.partial(run, True)),
    lambda problem: _check(problem) or logit_gemm.check(problem),
    logit_gemm.NAME,
)
BY_XLA = Implementation(
    flattened(functools.partial(run, False)), _check, "chunks of the vocabulary"
)
