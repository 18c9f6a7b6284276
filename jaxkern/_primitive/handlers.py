"""Calls the handlers that were compiled ahead of time.

They take two batch axes. An array of items is `[groups, items, core...]` and a parameter is
`[groups, core...]`; an operand with 1 for `groups` is repeated by a stride of 0. Arrays are named
in attributes, so one that is absent, zero or unwanted is simply left out.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _native
from jaxkern._primitive.op import Call, Kernels, OnDevice, Result
from jaxkern._primitive.signature import Slot, wide


class Handlers(Kernels):
    """The kernels of a built-in op.

    Args:
      merged: a name, and the last core axes of every array, which handlers take as that one axis.
      least_on_gpu: under so many elements XLA's own kernels start sooner. Each pass then chooses
        for itself, so the op may save nothing but outputs.
    """

    def __init__(
        self, merged: tuple[str, Sequence[str]] | None = None, least_on_gpu: int = 0
    ) -> None:
        self._merged, self._least_on_gpu = merged, least_on_gpu

    def obstacle(self, call: Call, platform: str, avals: Sequence[Any]) -> str | None:
        if reason := _native.obstacle(call.target, platform):
            return reason
        elements = math.prod(call.batch_shape(avals) + call.inputs[0].core_shape(call.sizes(avals)))
        if platform == "cuda" and elements < self._least_on_gpu and not call.needs_kernel:
            return f"XLA is faster under {self._least_on_gpu} elements"
        return None

    def runner(self, call: Call, platform: str, avals: Sequence[Any]) -> OnDevice:
        return partial(self._run, call, platform)

    def _run(self, call: Call, platform: str, *operands: jax.Array) -> Sequence[jax.Array]:
        batch, sizes = call.batch_shape(operands), call.sizes(operands)
        split = _first_item_axis(call, operands)
        groups, items = batch[:split], batch[split:]
        counts = {"groups": math.prod(groups), "items": math.prod(items)}
        if self._merged:
            counts[self._merged[0]] = math.prod(sizes[axis] for axis in self._merged[1])
        dtype = operands[0].dtype
        # Handlers take parameters that are all of the operands' dtype, or all wide.
        stored = {x.dtype for slot, x in zip(call.operands, operands, strict=True) if slot.shared}

        def group_shape(slot: Slot) -> tuple[int, ...]:
            core = slot.core_shape(sizes)
            if self._merged:
                name, axes = self._merged
                core = (*core[: len(core) - len(axes)], counts[name])
            return core if slot.shared else (counts["items"], *core)

        def flatten(slot: Slot, x: jax.Array) -> jax.Array:
            if slot.shared and stored != {dtype}:
                x = x.astype(wide(dtype))
            if math.prod(x.shape[:split]) != 1:
                x = jnp.broadcast_to(x, groups + x.shape[split:])
            return x.reshape(-1, *group_shape(slot))

        def allocate(result: Result) -> jax.ShapeDtypeStruct:
            slot = result.slot
            shape = (counts["groups"], *group_shape(slot))
            # What may still be summed over groups or devices is not rounded yet.
            is_partial = slot.shared or not call.op.signature.splittable <= set(slot.core)
            return jax.ShapeDtypeStruct(shape, wide(dtype) if is_partial else result.dtype)

        def restore(slot: Slot, x: jax.Array) -> jax.Array:
            leading = groups + (1,) * len(items) if slot.shared else batch
            return x.reshape(*leading, *slot.core_shape(sizes))

        types = {result.slot.name: allocate(result) for result in call.results}
        workspace_size = _native.TARGETS[platform, call.target]
        facts = {**sizes, **counts, "wide_bytes": wide(dtype).itemsize, **dict.fromkeys(types, 1)}
        if scratch := workspace_size(facts):
            types["workspace"] = jax.ShapeDtypeStruct((scratch,), wide(dtype))
        flat = jax.ffi.ffi_call(call.target, list(types.values()))(
            *map(flatten, call.operands, operands),
            operands=" ".join(slot.name for slot in call.operands),
            results=" ".join(types),
            **{name: np.float64(value) for name, value in call.options},
        )
        return [restore(result.slot, x) for result, x in zip(call.results, flat, strict=False)]


def _first_item_axis(call: Call, operands: Sequence[jax.Array]) -> int:
    """Items are the last batch axes along which parameters stay fixed and nothing else does."""
    batch = call.batch_shape(operands)
    arrays = [(slot, x.shape) for slot, x in zip(call.operands, operands, strict=True)]
    for result, shape in zip(call.results, call.result_shapes(operands), strict=True):
        if result.slot.shared:
            arrays.append((result.slot, shape))
    for axis in reversed(range(len(batch))):
        if any(shape[axis] != (1 if slot.shared else batch[axis]) for slot, shape in arrays):
            return axis + 1
    return 0
