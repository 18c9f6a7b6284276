"""Calls the handlers that were compiled ahead of time.

They take two batch axes. An array of items is `[groups, items, core...]` and a parameter is
`[groups, core...]`; an operand with 1 for `groups` is repeated by a stride of 0. Arrays are named
in attributes, so one that is absent, zero or unwanted is simply left out.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _native
from jaxkern._primitive.op import Call, Kernels, Named, OnDevice, Result, Split
from jaxkern._primitive.signature import Slot, wide

_SMALL = 2**23  # Elements. About what stays in L2, which XLA's kernels make better use of.


class Handlers(Kernels):
    """The kernels of a built-in op.

    Args:
      merged: a name, and the last core axes of every array, which handlers take as that one axis.
      leaves_small_to_xla: on a GPU, where XLA is faster on them. Each pass then chooses
        for itself, so the op may save nothing but outputs.
    """

    def __init__(
        self, merged: tuple[str, Sequence[str]] | None = None, leaves_small_to_xla: bool = False
    ) -> None:
        self._merged, self._least_on_gpu = merged, _SMALL * leaves_small_to_xla

    def obstacle(self, call: Call, platform: str, avals: Sequence[Any]) -> str | None:
        if reason := _native.obstacle(call.target, platform):
            return reason
        elements = math.prod(call.batch_shape(avals) + call.inputs[0].core_shape(call.sizes(avals)))
        if platform == "cuda" and elements < self._least_on_gpu and not call.needs_kernel:
            return f"XLA is faster under {self._least_on_gpu} elements"
        return None

    def runner(self, call: Call, platform: str, avals: Sequence[Any]) -> OnDevice:
        return partial(self._run, call, platform)

    def divided(self, call: Call) -> frozenset[str]:
        """The sizes of which a handler may get only a share."""
        return call.op.signature.splittable

    def invoke(
        self,
        call: Call,
        platform: str,
        split: Split,
        arrays: Named,
        types: Mapping[str, jax.ShapeDtypeStruct],
        sizes: Mapping[str, int],
    ) -> Named:
        """The results `types`, from `arrays`. Both are in the handlers' layout."""
        dtype, wanted = wide(arrays[call.inputs[0].name].dtype), dict(types)
        facts = {**sizes, "wide_bytes": dtype.itemsize, **dict.fromkeys(types, 1)}
        if scratch := _native.TARGETS[platform, call.target](facts):
            wanted["workspace"] = jax.ShapeDtypeStruct((scratch,), dtype)
        return call_target(call.target, arrays, wanted, dict(call.options))

    def _run(
        self, call: Call, platform: str, split: Split, *operands: jax.Array
    ) -> Sequence[jax.Array]:
        batch, sizes = call.batch_shape(operands), call.sizes(operands)
        rank = _first_item_axis(call, operands)
        groups, items = batch[:rank], batch[rank:]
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
            if math.prod(x.shape[:rank]) != 1:
                x = jnp.broadcast_to(x, groups + x.shape[rank:])
            return x.reshape(-1, *group_shape(slot))

        def allocate(result: Result) -> jax.ShapeDtypeStruct:
            slot = result.slot
            shape = (counts["groups"], *group_shape(slot))
            # What may still be summed over groups or devices is not rounded yet.
            is_partial = slot.shared or not self.divided(call) <= set(slot.core)
            return jax.ShapeDtypeStruct(shape, wide(dtype) if is_partial else result.dtype)

        def restore(slot: Slot, x: jax.Array) -> jax.Array:
            leading = groups + (1,) * len(items) if slot.shared else batch
            return x.reshape(*leading, *slot.core_shape(sizes))

        types = {result.slot.name: allocate(result) for result in call.results}
        arrays = {s.name: flatten(s, x) for s, x in zip(call.operands, operands, strict=True)}
        found = self.invoke(call, platform, split, arrays, types, {**sizes, **counts})
        return [restore(result.slot, found[result.slot.name]) for result in call.results]


def call_target(
    target: str,
    operands: Named,
    results: Mapping[str, jax.ShapeDtypeStruct],
    options: Mapping[str, float],
    in_place: Mapping[str, str] | None = None,
) -> Named:
    """`in_place` names, for an operand, the result that takes over its memory."""
    aliases = {[*operands].index(a): [*results].index(b) for a, b in (in_place or {}).items()}
    found = jax.ffi.ffi_call(target, list(results.values()), input_output_aliases=aliases)(
        *operands.values(),
        operands=" ".join(operands),
        results=" ".join(results),
        **{name: np.float64(value) for name, value in options.items()},
    )
    return dict(zip(results, found, strict=True))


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
