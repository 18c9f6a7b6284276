"""Rules that move elements. Each maps an index of its result to one of an operand."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxkern._fuse import scalars
from jaxkern._fuse.code import (
    Array,
    Code,
    Condition,
    Dynamic,
    Index,
    Unfit,
    clip,
    equal,
    every,
    literal,
    ravel,
    scalar_type,
)
from jaxkern._fuse.translate import element_rule, result, rule

_UNCHANGED = (
    "copy copy_p stop_gradient optimization_barrier name device_put pvary"
    " stage sharding_constraint random_clone reshard"
)
rule(*_UNCHANGED.split())(lambda code, eqn, *operands: operands)


def _replaced(index: Index, axis: int, *entries: Any) -> Index:
    return *index[:axis], *entries, *index[axis + 1 :]


@rule("iota")
def _iota(code: Code, eqn: Any) -> list[Array]:
    dtype, axis = eqn.outvars[0].aval.dtype, eqn.params["dimension"]
    return [result(code, eqn, lambda i: code.scalar(dtype, f"{scalar_type(dtype)}({i[axis]})"))]


@rule("empty", "empty2")
def _empty(code: Code, eqn: Any) -> list[Array]:
    return [result(code, eqn, lambda i: f"{scalar_type(eqn.outvars[0].aval.dtype)}(0)")]


@element_rule("broadcast_in_dim")
def _broadcast(eqn: Any, index: Index, x: Array) -> str:
    return x[[index[axis] for axis in eqn.params["broadcast_dimensions"]]]


@element_rule("reshape", "squeeze")
def _reshape(eqn: Any, index: Index, x: Array) -> str:
    order = eqn.params.get("new_sizes") is not None and eqn.params["dimensions"]
    axes, shape = (
        [a for a in order or range(len(x.shape)) if x.shape[a] != 1],
        eqn.outvars[0].aval.shape,
    )
    sizes, found = (
        [x.shape[a] for a in axes],
        [i for i, n in zip(index, shape, strict=True) if n != 1],
    )
    if sizes != [n for n in shape if n != 1]:
        place = ravel(index, shape)
        found = [place // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes)]
    by_axis = dict(zip(axes, found, strict=True))
    return x[[by_axis.get(axis, 0) for axis in range(len(x.shape))]]


@element_rule("transpose")
def _transpose(eqn: Any, index: Index, x: Array) -> str:
    return x[[index[axis] for axis in np.argsort(eqn.params["permutation"])]]


@element_rule("rev")
def _reverse(eqn: Any, index: Index, x: Array) -> str:
    axes = eqn.params["dimensions"]
    return x[[x.shape[axis] - 1 - i if axis in axes else i for axis, i in enumerate(index)]]


@element_rule("tile")
def _tile(eqn: Any, index: Index, x: Array) -> str:
    return x[[i % size for i, size in zip(index, x.shape, strict=True)]]


@element_rule("slice")
def _slice(eqn: Any, index: Index, x: Array) -> str:
    starts, strides = eqn.params["start_indices"], eqn.params["strides"] or itertools.repeat(1)
    return x[
        [i * int(step) + int(start) for i, start, step in zip(index, starts, strides, strict=False)]
    ]


@rule("split", "unstack")
def _split(code: Code, eqn: Any, x: Array) -> list[Array]:
    axis, sizes = eqn.params["axis"], eqn.params.get("sizes")

    def part(which: int) -> Array:
        if sizes is None:
            return result(code, eqn, lambda i: x[*i[:axis], which, *i[axis:]], which)
        start = int(sum(sizes[:which]))
        return result(code, eqn, lambda i: x[_replaced(i, axis, i[axis] + start)], which)

    return list(map(part, range(len(eqn.outvars))))


def _within(x: Array, index: Sequence[Any], otherwise: Any, condition: Condition = True) -> str:
    """`x[index]` if that exists and `condition` holds, and else `otherwise()`."""
    if x.size == 0:
        return otherwise()
    clipped = [clip(i, size - 1) for i, size in zip(index, x.shape, strict=True)]
    exists = every([condition, *map(equal, index, clipped)])
    return x.code.choose(x.dtype, exists, lambda: x[clipped], otherwise)


@element_rule("concatenate", "stack")
def _concatenate(eqn: Any, index: Index, *parts: Array) -> str:
    is_stack = eqn.primitive.name == "stack"
    axis, start = eqn.params["axis" if is_stack else "dimension"], 0
    found = f"{scalar_type(parts[0].dtype)}(0)"
    for x in parts:
        earlier = functools.partial(str, found)
        if is_stack:
            found = _within(x, _replaced(index, axis), earlier, equal(index[axis], start))
        else:
            found = _within(x, _replaced(index, axis, index[axis] - start), earlier)
        start += 1 if is_stack else x.shape[axis]
    return found


@element_rule("pad")
def _pad(eqn: Any, index: Index, x: Array, padding: Array) -> str:
    config = [(int(low), int(interior) + 1) for low, _, interior in eqn.params["padding_config"]]
    shifted = [(i - low, step) for i, (low, step) in zip(index, config, strict=True)]
    on_element = every([equal(i % step, 0) for i, step in shifted])
    return _within(x, [i // step for i, step in shifted], lambda: padding[()], on_element)


def _start(code: Code, scalar: str, last: int) -> tuple[Any, Condition]:
    """A window's start, moved into range, and whether it was there already."""
    start = code.named("int", f"lax::clip({scalar}, {last})")
    return Dynamic(code, start) if last else 0, f"(long long){scalar} == {start}"


@element_rule("dynamic_slice")
def _dynamic_slice(eqn: Any, index: Index, x: Array, *starts: Array) -> str:
    lasts = np.subtract(x.shape, eqn.params["slice_sizes"]).tolist()
    return x[
        [
            i + _start(x.code, s[()], last)[0]
            for i, s, last in zip(index, starts, lasts, strict=True)
        ]
    ]


@element_rule("dynamic_update_slice")
def _dynamic_update(eqn: Any, index: Index, x: Array, update: Array, *starts: Array) -> str:
    lasts = np.subtract(x.shape, update.shape).tolist()
    inside = [
        i - _start(x.code, s[()], last)[0] for i, s, last in zip(index, starts, lasts, strict=True)
    ]
    return _within(update, inside, lambda: x[index])


def _window_element(
    shape: Sequence[int], indices: Array, index: Index, sizes: Sequence[int], numbers: Sequence[Any]
) -> tuple[Index, Condition]:
    """Where an element of a gather's result, or of a scatter's updates, is in the operand."""
    window_axes, collapsed, start_axes, batch_axes, index_batch_axes = numbers
    which = [i for axis, i in enumerate(index) if axis not in window_axes]
    spanned = [axis for axis in range(len(shape)) if axis not in (*collapsed, *batch_axes)]
    at = dict(zip(spanned, (index[axis] for axis in window_axes), strict=True))
    at |= {axis: which[other] for axis, other in zip(batch_axes, index_batch_axes, strict=True)}
    conditions = []
    for i, axis in enumerate(start_axes):
        start, fits = _start(indices.code, indices[*which, i], shape[axis] - sizes[axis])
        at[axis] = at.get(axis, 0) + start
        conditions.append(fits)
    return tuple(at.get(axis, 0) for axis in range(len(shape))), every(conditions)


@element_rule("gather")
def _gather(eqn: Any, index: Index, x: Array, indices: Array) -> str:
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    at, fits = _window_element(x.shape, indices, index, sizes, numbers)
    if eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return x[at]
    fill = eqn.params["fill_value"]
    return x.code.choose(
        x.dtype, fits, lambda: x[at], lambda: "0" if fill is None else literal(fill, x.dtype)
    )


_SCATTERS = {
    f"scatter{dash}{name}": name for dash in "-_" for name in ("add", "sub", "mul", "min", "max")
}


@element_rule("scatter", *_SCATTERS)
def _scatter(eqn: Any, index: Index, x: Array, indices: Array, updates: Array) -> str:
    numbers, code, name = eqn.params["dimension_numbers"], x.code, _SCATTERS.get(eqn.primitive.name)
    if not name and eqn.params["update_jaxpr"] is not None:
        raise Unfit("fuse has no rule for .at[].apply")
    if updates.size * min(x.size, 256) > 2**14:
        raise Unfit(f"{updates.size} updates of {x.size} elements are too many for a thread")
    windows = iter(updates.shape[axis] for axis in numbers[0])
    sizes = [1 if a in (*numbers[1], *numbers[3]) else next(windows) for a in range(len(x.shape))]
    found = x[index]
    for source in np.ndindex(*updates.shape):
        at, fits = _window_element(x.shape, indices, source, sizes, numbers)
        clips = eqn.params["mode"] == lax.GatherScatterMode.CLIP
        if hits := every([clips or fits, *map(equal, at, index)]):
            new = updates[source]
            new = scalars.apply(code, name, x.dtype, x.dtype, found, new) if name else new
            found = (
                new
                if hits is True
                else code.named(scalar_type(x.dtype), f"{hits} ? {new} : {found}")
            )
    return found
