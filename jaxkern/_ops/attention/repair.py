"""Calls the handlers in ffi/ops/attention/repair, which correct cuDNN's results in place.

Arrays have one batch axis.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _native
from jaxkern._ops import templates
from jaxkern._ops.attention import plan
from jaxkern._ops.attention.problem import handler_options
from jaxkern._primitive import Arrays, Problem, with_workspace

_MAX_LOGSUMEXP = _native.CONSTANTS["attention_max_logsumexp"]
_KEY_TILE = 128  # cuDNN's gradient can overflow on the keys that fill up its last tile.


def target_of(problem: Problem) -> str:
    return f"jaxkern_cudnn_repair_{problem.call.kind}"


def is_needed(problem: Problem) -> bool:
    """Whether any pair may be hidden, or a tile of keys is partial."""
    queries, keys, options = problem.sizes["t"], problem.sizes["s"], problem.options
    return (
        problem.has("query_length", "key_length")
        or options["left"] < queries - 1
        or options["right"] < keys - 1
        or (problem.call.kind == "vjp" and keys % _KEY_TILE != 0)
    )


def for_cudnn(logsumexp: jax.Array) -> jax.Array:
    """A row that sees nothing gets no probabilities. NaN sends an extreme one to the repair."""
    usable = jnp.where(jnp.abs(logsumexp) < _MAX_LOGSUMEXP, logsumexp, jnp.nan)
    return jnp.where(logsumexp == -jnp.inf, jnp.inf, usable)


def repaired(problem: Problem, operands: Arrays, results: Arrays) -> Arrays:
    arrays = {name: x[None] for name, x in {**operands, **results}.items()}
    types = {name: jax.ShapeDtypeStruct(arrays[name].shape, x.dtype) for name, x in results.items()}
    sequences, queries, heads, _ = operands["query"].shape
    sizes = {
        "groups": 1,
        "items": sequences,
        "k": heads,
        "g": 1,
        "t": queries,
        "s": operands["key"].shape[1],
    }
    target = target_of(problem)
    outputs = templates.call_templates(
        problem,
        target,
        functools.partial(plan.repair, problem, sizes),
        {"query": arrays.pop("query"), **arrays},
        with_workspace(types, target, problem.platform, sizes, np.dtype(np.int32)),
        handler_options(problem),
        aliases={name: name for name in results},
    )
    return {name: outputs[name][0] for name in results}
