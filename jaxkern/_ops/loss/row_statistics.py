"""Statistics of a part of each row of logits, and how the parts' statistics combine.

ffi/ops/loss/row_statistics/kernels.cuh defines them. Arrays are `[groups, tokens, ...]`.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops.loss import common
from jaxkern._primitive import Problem, aligned, call_target, check_handler
from jaxkern._primitive.sharded_axis import Reduction

Reduce = Callable[[jax.Array, Reduction], jax.Array]


@dataclasses.dataclass(frozen=True)
class Scaling:
    """From logits to the softmax's input."""

    temperature: float
    softcap: float = 0.0  # 0 is none.

    def __call__(self, logits: jax.Array) -> jax.Array:
        capped = common.capped(logits, self.softcap) if self.softcap else logits
        return capped * (1 / self.temperature)

    def slope(self, logits: jax.Array) -> jax.Array | float:
        return (common.cap_slope(logits, self.softcap) if self.softcap else 1) / self.temperature


def weighted(weight: jax.Array, x: jax.Array) -> jax.Array:
    """`weight * x`, except that a weight of 0 also removes an infinity."""
    return weight * jnp.where(weight == 0, 0, x)


class Statistics(NamedTuple):
    row_max: jax.Array
    row_sum: jax.Array
    moment: jax.Array
    other_max: jax.Array
    other_sum: jax.Array
    argmax: jax.Array


def of_chunk(
    problem: Problem,
    scaling: Scaling,
    logits: jax.Array,
    bias: jax.Array | None,
    other: jax.Array | None,
) -> Statistics:
    """`logits` and `other` have every group, and the bias `[groups or 1, columns]`."""
    if logits.dtype == np.float32 and not check_handler(problem):
        operands = {"logits": logits, "other": other, "bias": bias}
        found = call_target(
            problem.call.target,
            {name: aligned(x) for name, x in operands.items() if x is not None},
            {
                "statistics": jax.ShapeDtypeStruct((*logits.shape[:2], 5), np.float32),
                "argmax": jax.ShapeDtypeStruct(logits.shape[:2], np.int32),
            },
            {"inverse_temperature": 1 / scaling.temperature, "softcap": scaling.softcap},
        )
        return Statistics._make([*jnp.unstack(found["statistics"], axis=-1), found["argmax"]])

    def shifted(z: jax.Array) -> tuple[jax.Array, jax.Array]:
        largest = z.max(-1, initial=jnp.finfo(z.dtype).min)
        return largest, z - largest[..., None]

    z = scaling(logits if bias is None else logits + bias[:, None])
    row_max, own = shifted(z)
    other_max, others = shifted(jnp.zeros_like(z[..., :1]) if other is None else scaling(other))
    # XLA's argmax is far slower on a CPU than its minimum.
    argmax = jnp.where(own == 0, jnp.arange(z.shape[-1], dtype=jnp.int32), z.shape[-1] - 1).min(-1)
    weights = jnp.exp(own)
    moment = weighted(weights, own - others).sum(-1)
    return Statistics(row_max, weights.sum(-1), moment, other_max, jnp.exp(others).sum(-1), argmax)


def combine(parts: Statistics, reduce: Reduce) -> Statistics:
    """`reduce` combines the parts, and its result broadcasts against them."""
    row_max, other_max = reduce(parts.row_max, "max"), reduce(parts.other_max, "max")
    fall, other_fall = parts.row_max - row_max, parts.other_max - other_max
    row_sum = parts.row_sum * jnp.exp(fall)
    moment = weighted(jnp.exp(fall), parts.moment) + weighted(row_sum, fall - other_fall)
    other_sum = parts.other_sum * jnp.exp(other_fall)
    argmax = jnp.where(fall < 0, np.iinfo(np.int32).max, parts.argmax)
    return Statistics(
        row_max,
        reduce(row_sum, "sum"),
        reduce(moment, "sum"),
        other_max,
        reduce(other_sum, "sum"),
        reduce(argmax, "min"),
    )


def over_first_axis(x: jax.Array, reduction: Reduction) -> jax.Array:
    return getattr(jnp, reduction)(x, 0)
