"""A step of decoding from a given state, as one launch that also normalises q and k."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._jit.cards import MULTIPROCESSORS, Card
from jaxkern._jit.instances import Instance
from jaxkern._ops import templates
from jaxkern._ops.norm.common import normalized
from jaxkern._ops.scan.linear_attention import definition
from jaxkern._ops.scan.linear_attention.problem import Operands, check_kernels
from jaxkern._primitive import Arrays, FlatCall, Implementation, Op, Signature, flattened
from jaxkern._primitive.shortcut import may_update

_TARGET = "jaxkern_attention_step"
_MAX_WIDTH = 512
_THREADS, _MAX_ROWS = 256, 16  # A thread's rows of the state are in its registers.


def suits(arrays: Arrays) -> bool:
    """For the arrays that the public functions have checked."""
    query, value = arrays["query"], arrays["value"]
    return (
        "initial" in arrays
        and may_update([arrays["initial"]], arrays)
        and value.shape[-3] == 1
        and ("log_decay" not in arrays or arrays["log_decay"].ndim < value.ndim)
        and all(arrays[name].dtype.itemsize <= 4 for name in ("query", "key", "value"))
        and value.shape[-1] % 4 == 0
        and max(query.shape[-1], value.shape[-1]) <= _MAX_WIDTH
        and templates.are_available(_TARGET)
    )


def _plan(x: Operands, card: Card) -> dict[str, Instance]:
    """Narrow blocks fill the card at a small batch, and wide ones read whole rows."""
    heads, lanes = math.prod(x.batch) * x.heads, 32
    while lanes > 8 and (
        x.key_width * lanes > _THREADS * _MAX_ROWS
        or 2 * lanes >= x.value_width
        or heads * x.value_width < 4 * lanes * 2 * MULTIPROCESSORS
    ):
        lanes //= 2
    kernel = Instance.of(
        "scan/linear_attention/step.cuh",
        "one_step",
        dataclasses.replace(card, has_wgmma=False),
        t=x.problem.dtype,
        heads=x.heads,
        group=x.heads // x.key_heads,
        key_width=x.key_width,
        value_width=x.value_width,
        lanes=lanes,
        is_delta=x.is_delta,
        normalizes=x.problem.options["normalizes"],
    )
    return templates.by_name(kernel)


def _run(flat: FlatCall) -> Arrays:
    x = Operands.of(flat)
    types = x.scan_types("out", "state")
    initial = jnp.broadcast_to(x.arrays["initial"], types["state"].shape)
    plan, operands = functools.partial(_plan, x), {**x.arrays, "initial": initial}
    options = {"scale": x.scale}
    return templates.call_templates(
        x.problem, _TARGET, plan, operands, types, options, {"initial": "state"}
    )


def _definition(*, normalizes: bool, **inputs: Any) -> tuple[jax.Array, jax.Array]:
    for name in ("query", "key") if normalizes else ():
        inputs[name] = normalized(inputs[name], 1e-6, jnp.sum)
    return definition.chunked(**inputs, allows_tf32=False)


@functools.cache
def op(name: str) -> Op:
    return Op(
        name=name,
        signature=Signature(
            "query(t k d), key(t k d), value(t k g v), log_decay(t k g):accum, beta(t k g):accum,"
            " initial(k g d v):accum -> out(t k g v), state(k g d v):accum",
            splittable=["k", "g"],
        ),
        definition=_definition,
        implementations={
            "fwd": [Implementation(flattened(_run), check_kernels, "the kernel for one step")]
        },
        has_templates=True,
        digest="one step",
    )
