"""Implementations that call the handlers in ffi/ops.

Handlers take two batch axes. An ordinary array is `[groups, items, core...]` and a parameter is
`[groups, core...]`, so the items of a group have their parameters in common. An operand with 1
for `groups` is broadcast by a stride of 0. Arrays are named in attributes, so one that is absent,
zero or unwanted is simply left out.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern import _native
from jaxkern._primitive.op import (
    Arrays,
    Call,
    Check,
    Implementation,
    Option,
    Problem,
    Rejection,
    Result,
    Sizes,
    unsupported,
)
from jaxkern._primitive.sharded_axis import Split
from jaxkern._primitive.signature import Slot, accum_dtype

Types = Mapping[str, jax.ShapeDtypeStruct]
Attribute = Option | bytes | np.ndarray
# A name, and the last core axes of every array, which the handler takes as one axis of that name.
MergedAxes = tuple[str, Sequence[str]]


@dataclasses.dataclass(frozen=True)
class FlatCall:
    """One device's part of a problem, in the handlers' layout.

    Attributes:
      results: the types of the results that are wanted.
      sizes: this device's core sizes, with "groups" and "items".
      batch: this device's batch shape.
    """

    problem: Problem
    split: Split
    operands: Arrays
    results: Types
    sizes: Sizes
    batch: tuple[int, ...]

    @property
    def kind(self) -> str:
        return self.problem.call.kind

    @property
    def target(self) -> str:
        return self.problem.call.target


def check_handler(problem: Problem) -> Rejection | None:
    """Rejects a pass for which this build has no handler."""
    reason = _native.missing_reason(problem.call.target, problem.platform)
    return unsupported(reason) if reason else None


def handler(
    run: Callable[[FlatCall], Arrays] | None = None,
    *,
    check: Check | None = None,
    merged_axes: MergedAxes | None = None,
) -> Implementation:
    """The implementation of a pass by the handler `jaxkern_<op>_<pass>`.

    Args:
      run: for a pass that is more than one call of the handler with the op's own operands.
      check: further reasons not to run it.
    """

    def both_checks(problem: Problem) -> Rejection | None:
        return check_handler(problem) or (check(problem) if check else None)

    return Implementation(flattened(run or call_handler, merged_axes), both_checks)


def flattened(
    run: Callable[[FlatCall], Arrays],
    merged_axes: MergedAxes | None = None,
    keeps_batch: Callable[[Slot], bool] = lambda slot: False,
) -> Callable[..., list[jax.Array]]:
    """An `Implementation.run` from a function that takes the handlers' layout.

    Its results may have any shape with the same elements in the same order. The operands and
    results for which `keeps_batch` holds keep their own batch axes.
    """
    return functools.partial(_run_flattened, run, merged_axes, keeps_batch)


def call_target(
    target: str,
    operands: Arrays,
    results: Types,
    options: Mapping[str, Attribute],
    aliases: Mapping[str, str] | None = None,
) -> Arrays:
    """One custom call. `aliases` maps an operand to the result that reuses its buffer."""
    positions = {
        list(operands).index(operand): list(results).index(result)
        for operand, result in (aliases or {}).items()
    }
    call = jax.ffi.ffi_call(target, list(results.values()), input_output_aliases=positions)
    # XLA fuses a custom call with the slices around it, as in a scan, and then forgets its aliases.
    isolate = lax.optimization_barrier if aliases else lambda x: x
    arrays = call(
        *(isolate(x) if name in (aliases or ()) else x for name, x in operands.items()),
        operands=" ".join(operands),
        results=" ".join(results),
        **{name: _typed_attribute(value) for name, value in options.items()},
    )
    return dict(zip(results, isolate(arrays), strict=True))


def aligned(x: jax.Array) -> jax.Array:
    """XLA may pass a slice of a buffer to a handler, at any alignment, but not past a barrier."""
    return lax.optimization_barrier(x)


def with_workspace(
    results: Types, target: str, platform: str, sizes: Sizes, dtype: np.dtype
) -> Types:
    """`results`, plus the scratch of `dtype` that the handler needs at these sizes, if any."""
    sizes = {**sizes, "accum_bytes": dtype.itemsize, **dict.fromkeys(results, 1)}
    if elements := _native.TARGETS[platform, target](sizes):
        return {**results, "workspace": jax.ShapeDtypeStruct((elements,), dtype)}
    return results


def _typed_attribute(value: Attribute) -> object:
    """Handlers read numbers as bool, int64_t or double, whatever `jax_enable_x64` is."""
    for python_type, numpy_type in (bool, np.bool_), (int, np.int64), (float, np.float64):
        if isinstance(value, python_type):
            return numpy_type(value)
    return value


def call_handler(flat: FlatCall) -> Arrays:
    """One call of the handler, with the op's own operands and options."""
    problem = flat.problem
    dtype = accum_dtype(problem.dtype)
    results = with_workspace(flat.results, flat.target, problem.platform, flat.sizes, dtype)
    return call_target(flat.target, flat.operands, results, problem.options)


def _run_flattened(
    run: Callable[[FlatCall], Arrays],
    merged_axes: MergedAxes | None,
    keeps_batch: Callable[[Slot], bool],
    problem: Problem,
    split: Split,
    *operands: jax.Array,
) -> list[jax.Array]:
    flat, unflatten = flat_call(problem, split, operands, keeps_batch, merged_axes)
    results = run(flat)
    return [unflatten(result.slot, results[result.slot.name]) for result in problem.call.results]


def flat_call(
    problem: Problem,
    split: Split,
    operands: Sequence[jax.Array],
    keeps_batch: Callable[[Slot], bool],
    merged_axes: MergedAxes | None = None,
) -> tuple[FlatCall, Callable[[Slot, jax.Array], jax.Array]]:
    """The call in the handlers' layout, and what brings a result back from it."""
    call, dtype = problem.call, problem.dtype
    batch = call.batch_shape(operands)
    group_rank = _first_item_axis(call, operands, keeps_batch)
    groups, items = batch[:group_rank], batch[group_rank:]
    core_sizes = call.sizes(operands)
    sizes = {**core_sizes, "groups": math.prod(groups), "items": math.prod(items)}
    if merged_axes:
        sizes[merged_axes[0]] = math.prod(core_sizes[axis] for axis in merged_axes[1])

    slots = dict(zip(call.operands, operands, strict=True))
    result_slots = (result.slot for result in call.results)
    own_shapes = dict(zip(result_slots, call.result_shapes(operands), strict=True))
    # A handler takes parameters that all have the first operand's dtype, or all its accum_dtype.
    widens_parameters = any(slot.is_parameter and x.dtype != dtype for slot, x in slots.items())
    maybe_split = call.op.signature.splittable - call.op.shard_definitions.keys()

    def group_shape(slot: Slot) -> tuple[int, ...]:
        core = slot.core_shape(core_sizes)
        if merged_axes:
            name, axes = merged_axes
            core = (*core[: len(core) - len(axes)], sizes[name])
        return core if slot.is_parameter else (sizes["items"], *core)

    def flatten(slot: Slot, x: jax.Array) -> jax.Array:
        if keeps_batch(slot):
            return x
        if slot.is_parameter and widens_parameters:
            x = x.astype(accum_dtype(dtype))
        if math.prod(x.shape[:group_rank]) != 1:
            x = jnp.broadcast_to(x, groups + x.shape[group_rank:])
        return x.reshape(-1, *group_shape(slot))

    def result_type(result: Result) -> jax.ShapeDtypeStruct:
        slot = result.slot
        # A result that may still be summed over groups or devices is not rounded yet.
        is_partial = slot.is_parameter or not maybe_split <= set(slot.core)
        shape = own_shapes[slot] if keeps_batch(slot) else (sizes["groups"], *group_shape(slot))
        return jax.ShapeDtypeStruct(shape, accum_dtype(dtype) if is_partial else result.dtype)

    def unflatten(slot: Slot, x: jax.Array) -> jax.Array:
        if keeps_batch(slot):
            return x.reshape(own_shapes[slot])
        leading = groups + (1,) * len(items) if slot.is_parameter else batch
        return x.reshape(*leading, *slot.core_shape(core_sizes))

    flat_operands = {slot.name: flatten(slot, x) for slot, x in slots.items()}
    result_types = {result.slot.name: result_type(result) for result in call.results}
    return FlatCall(problem, split, flat_operands, result_types, sizes, batch), unflatten


def _first_item_axis(
    call: Call, operands: Sequence[jax.Array], is_exempt: Callable[[Slot], bool]
) -> int:
    """Items are the last batch axes along which the parameters, and nothing else, stay fixed."""
    batch = call.batch_shape(operands)
    pairs = zip(call.operands, operands, strict=True)
    shapes = [(slot, x.shape) for slot, x in pairs if not is_exempt(slot)]
    for result, shape in zip(call.results, call.result_shapes(operands), strict=True):
        if result.slot.is_parameter:
            shapes.append((result.slot, shape))
    for axis in reversed(range(len(batch))):
        if any(shape[axis] != (1 if slot.is_parameter else batch[axis]) for slot, shape in shapes):
            return axis + 1
    return 0
