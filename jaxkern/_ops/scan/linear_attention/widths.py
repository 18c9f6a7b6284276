"""Brings keys and values of any width to widths that the chunked kernels take."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops import templates
from jaxkern._ops.scan.linear_attention import plan
from jaxkern._ops.scan.linear_attention.problem import Operands, Pass
from jaxkern._primitive import Arrays, Problem

_PACK_SIZE = 8  # The kernels copy 16 bytes at a time.


def max_key_width(problem: Problem, has_channel_decay: bool) -> int:
    return min(plan.max_key_width(has_channel_decay, card) for card in templates.cards_of(problem))


def _key_axis(x: Operands, name: str) -> int | None:
    axes = {"query": -1, "key": -1, "initial": -2, "state": -2}
    return (axes | {"log_decay": -1} if x.has_channel_decay else axes).get(name.removeprefix("d_"))


def _value_axis(name: str) -> int | None:
    return -1 if name.removeprefix("d_") in ("value", "out", "initial", "state") else None


def _resized(y: jax.Array, axis: int | None, width: int) -> jax.Array:
    """Cuts `axis` to `width`, or fills it up with zeros."""
    if axis is None or y.shape[axis] == width:
        return y
    padding = [(0, 0, 0)] * y.ndim
    padding[axis] = 0, width - y.shape[axis], 0
    return lax.pad(y, jnp.zeros((), y.dtype), padding)


def at_any_width(run: Pass) -> Pass:
    """Zeros fill up a width. Wide keys are cut into blocks, which the delta rule does not allow."""

    def fitted(x: Operands) -> Arrays:
        def resized(arrays: Arrays, key_width: int, value_width: int) -> Arrays:
            return {
                name: _resized(
                    _resized(y, _key_axis(x, name), key_width), _value_axis(name), value_width
                )
                for name, y in arrays.items()
            }

        blocks = math.ceil(x.key_width / max_key_width(x.problem, x.has_channel_decay))
        key_width = x.key_width + -x.key_width % (blocks * _PACK_SIZE)
        padded = resized(x.arrays, key_width, x.value_width + -x.value_width % _PACK_SIZE)
        results = _in_key_blocks(run, x.with_arrays(padded), blocks)
        return resized(results, x.key_width, x.value_width)

    return fitted


def _in_key_blocks(run: Pass, x: Operands, count: int) -> Arrays:
    """Each block has its own rows of the state, and gives a term of the output."""
    if count == 1:
        return run(x)

    def block(name: str, y: jax.Array, index: int) -> jax.Array:
        axis = _key_axis(x, name)
        return y if axis is None else jnp.split(y, count, axis)[index]

    def joined(name: str, parts: list[jax.Array]) -> jax.Array:
        if (axis := _key_axis(x, name)) is not None:
            return jnp.concatenate(parts, axis)
        return functools.reduce(jnp.add, (part.astype(jnp.float32) for part in parts))

    found = [
        run(x.with_arrays({name: block(name, y, i) for name, y in x.arrays.items()}))
        for i in range(count)
    ]
    return {name: joined(name, [results[name] for results in found]) for name in found[0]}
