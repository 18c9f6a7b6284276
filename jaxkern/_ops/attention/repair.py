"""Calls the handlers in ffi/ops/attention/repair, which correct cuDNN's results in place.

Arrays have one batch axis, which may have size 1 in a bias or a mask.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _native
from jaxkern._ops.attention.problem import integer_window
from jaxkern._primitive import Arrays, Problem, call_target, with_workspace

_MAX_LOGSUMEXP = _native.CONSTANTS["attention_max_logsumexp"]
_KEY_TILE = 128  # cuDNN's gradient can overflow on the keys that fill up its last tile.


def target_of(problem: Problem) -> str:
    return f"jaxkern_cudnn_repair_{problem.call.kind}"


def is_needed(problem: Problem) -> bool:
    """Whether anything may be hidden from every partner, or a tile of keys is partial."""
    queries, keys = problem.sizes["t"], problem.sizes["s"]
    return (
        problem.has("bias", "mask", "query_length", "key_length")
        or keys > queries + problem.options["right"]
        or (problem.call.kind == "vjp" and keys % _KEY_TILE != 0)
    )


def without_extreme_rows(logsumexp: jax.Array) -> jax.Array:
    """The logsumexp for cuDNN's gradient. The repair adds the rows that this leaves out."""
    return jnp.where(jnp.abs(logsumexp) < _MAX_LOGSUMEXP, logsumexp, jnp.inf)


def repaired(problem: Problem, operands: Arrays, results: Arrays) -> Arrays:
    # Each sequence is a group of one item, so that a bias or a mask can broadcast over them.
    arrays = {
        name: x if name == "bias" else x[:, None] for name, x in {**operands, **results}.items()
    }
    types = {name: jax.ShapeDtypeStruct(arrays[name].shape, x.dtype) for name, x in results.items()}
    sequences, queries, heads, _ = operands["query"].shape
    sizes = {"groups": sequences, "t": queries, "n": heads, "k": operands["key"].shape[2]}
    target = target_of(problem)
    outputs = call_target(
        target,
        {"query": arrays.pop("query"), **arrays},
        with_workspace(types, target, problem.platform, sizes, np.dtype(np.float32)),
        {"scale": problem.options["scale"], **integer_window(problem)},
        aliases={name: name for name in results},
    )
    return {name: outputs[name][:, 0] for name in results}
