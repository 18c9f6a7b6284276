"""Decides whether the kernel for few rows can read a layer's weights, and hands them to it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern import _native
from jaxkern._fuse.scalar import Untranslatable
from jaxkern._ops import templates
from jaxkern._ops.experts.activation import Activation, code_of
from jaxkern._ops.linear import few_rows, plan
from jaxkern._ops.quantized import kernels, units
from jaxkern._ops.quantized.quantized import Quantized, Weight, arrangement_of, scheme_of
from jaxkern._primitive import Problem, Rejection, slower

MAX_PARTS = _native.CONSTANTS["linear_max_parts"]
_PACK = 8  # The kernel copies 16 bytes at a time.


def check(problem: Problem) -> Rejection | None:
    if rejection := templates.check_target(problem, few_rows.TARGET):
        return rejection
    if not templates.cards_of(problem)[0].has_clusters:
        return slower("on this card, blocks cannot add up their sums in one launch")
    return None


def _kind(weight: Weight) -> Any:
    if not isinstance(weight, Quantized):
        return weight.dtype
    dtypes = tuple(x.dtype for x in jax.tree.leaves(weight))
    return scheme_of(weight), arrangement_of(weight).is_input, dtypes


def suit(
    weights: Sequence[Weight], transposed: bool, activation: Activation | None, dtype: np.dtype
) -> bool:
    """Whether one launch can multiply rows of `dtype` by these parts, and apply `activation`."""
    first, gating = weights[0], activation.gating if activation else "none"
    is_quantized = isinstance(first, Quantized)
    widths = [w.shape[-2 if transposed else -1] for w in weights]
    if gating == "halves" and len(weights) == 1:
        is_whole = widths[0] % (2 * (plan.TILE if is_quantized else _PACK)) == 0
    else:
        is_whole = gating != "halves" or widths == widths[:1] * 2
    return (
        dtype.itemsize == 2
        and (is_quantized or first.dtype == dtype)
        and len(weights) <= MAX_PARTS
        and len(set(map(_kind, weights))) == 1
        and is_whole
        and not any(n % _PACK for w in weights for n in w.shape[-2:])
        and templates.are_available(few_rows.TARGET)
        and (activation is None or is_compiled(activation))
    )


def is_compiled(activation: Activation) -> bool:
    try:
        code_of(activation)
    except Untranslatable:
        return False
    return True


def as_parts(
    weights: Sequence[Weight], biases: Sequence[jax.Array], transposed: bool
) -> list[few_rows.Part]:
    """The weights are matrices or stacks of them, and there is a bias for each or for none."""

    def as_part(weight: Weight) -> few_rows.Part:
        if not isinstance(weight, Quantized):
            return few_rows.Part.dense(weight.reshape(-1, *weight.shape[-2:]), transposed)
        leaves = units.as_one_set(weight)
        reads_outputs = transposed == arrangement_of(weight).is_input[0]
        features = weight.shape[-2 if transposed else -1]
        return kernels.as_part(scheme_of(weight), leaves, reads_outputs, features)

    parts = list(map(as_part, weights))
    for i, bias in enumerate(biases):
        parts[i] = dataclasses.replace(parts[i], bias=bias.reshape(-1, bias.shape[-1]))
    return parts


def matching_biases(
    biases: Sequence[jax.Array], weights: Sequence[Weight], transposed: bool
) -> list[jax.Array]:
    """The biases, divided as the weights are."""
    widths = [w.shape[-2 if transposed else -1] for w in weights]
    if not biases or [b.shape[-1] for b in biases] == widths:
        return list(biases)
    joined = jnp.concatenate(biases, -1)
    return list(lax.split(joined, widths, joined.ndim - 1))
