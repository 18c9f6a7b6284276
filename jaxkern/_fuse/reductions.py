"""Rules that combine elements: reductions, running ones and products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkern._fuse import scalars
from jaxkern._fuse.code import (
    SMALL,
    Array,
    Code,
    Index,
    Storage,
    kind_of,
    literal,
    scalar_type,
    stored_type,
)
from jaxkern._fuse.translate import element_rule, rule
from jaxkern._primitive import accum_dtype

_MOST_UNROLLED = 4096  # Terms of one equation.
_COMBINERS = {"sum": "add", "prod": "mul", **{n: n for n in ("max", "min", "and", "or", "xor")}}


def _identity(name: str, dtype: Any) -> str:
    if name not in ("max", "min", "and"):
        return literal(name == "mul", dtype)
    if kind_of(dtype) == "b":
        return literal(name != "max", dtype)
    if name == "and":
        return literal(~np.zeros((), dtype), dtype)
    ends = (
        (-np.inf, np.inf) if kind_of(dtype) != "i" else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    )
    return literal(ends[name == "min"], dtype)


def _kept(dtype: Any) -> Any:
    return accum_dtype(dtype) if kind_of(dtype) == "f" else dtype


def _fold(
    code: Code, name: str, out: Any, shape: Sequence[int], term: Callable[[Index], str]
) -> str:
    """Combines `term` over `shape`, for an element of `out`, and rounds once."""
    dtype, count = _kept(out.dtype), math.prod(shape)
    name = {"add": "or", "mul": "and"}.get(name, name) if kind_of(dtype) == "b" else name
    if 0 < count <= SMALL and count * min(out.size, SMALL) <= _MOST_UNROLLED:
        total, *others = map(term, np.ndindex(*shape))
        for other in others:
            total = scalars.apply(code, name, dtype, dtype, total, other)
        return code.scalar(out.dtype, total)
    if name == "add" and dtype == np.float32 and count > SMALL:
        dtype = np.dtype(np.float64)
    total = code.fresh("total")
    code.emit(f"{scalar_type(dtype)} {total} = {_identity(name, dtype)};")
    for index in code.each(shape, 0):
        # A fresh name, since an expression of the variable must not be remembered.
        before = code.named(scalar_type(dtype), f"{total} /* {code.fresh('')} */")
        code.emit(f"{total} = {scalars.apply(code, name, dtype, dtype, before, term(index))};")
    return code.scalar(out.dtype, f"{scalar_type(out.dtype)}({total})")


def _merged(rank: int, *parts: tuple[Sequence[int], Sequence[Any]]) -> list[Any]:
    """An index from entries for some axes. The last part's axes are those that are left."""
    at = {axis: i for axes, entries in parts[:-1] for axis, i in zip(axes, entries, strict=True)}
    rest = iter(parts[-1][1])
    return [at[axis] if axis in at else next(rest) for axis in range(rank)]


@element_rule(*(f"reduce_{name}" for name in _COMBINERS))
def _reduce(eqn: Any, index: Index, x: Array) -> str:
    axes, name = eqn.params["axes"], _COMBINERS[eqn.primitive.name.removeprefix("reduce_")]

    def term(inner: Index) -> str:
        return x[_merged(len(x.shape), (axes, inner), ((), index))]

    return _fold(x.code, name, eqn.outvars[0].aval, [x.shape[axis] for axis in axes], term)


@element_rule("dot_general")
def _dot(eqn: Any, index: Index, a: Array, b: Array) -> str:
    (summed, batch), out, code = eqn.params["dimension_numbers"], eqn.outvars[0].aval, a.code
    dtype, shared, end = _kept(out.dtype), len(batch[0]), len(a.shape) - len(summed[0])

    def term(inner: Index) -> str:
        factors = [
            scalars.convert(
                code,
                x[
                    _merged(
                        len(x.shape),
                        (summed[side], inner),
                        (batch[side], index[:shared]),
                        ((), own),
                    )
                ],
                x.dtype,
                dtype,
            )
            for side, (x, own) in enumerate([(a, index[shared:end]), (b, index[end:])])
        ]
        return scalars.apply(code, "and" if dtype.kind == "b" else "mul", dtype, dtype, *factors)

    return _fold(code, "add", out, [a.shape[axis] for axis in summed[0]], term)


@element_rule("argmax", "argmin")
def _best_index(eqn: Any, index: Index, x: Array) -> str:
    """The first NaN, or else the first of the best."""
    code, (axis,), dtype = x.code, eqn.params["axes"], eqn.outvars[0].aval.dtype
    best, found, sign = (
        code.fresh("best"),
        code.fresh("found"),
        "<>"[eqn.primitive.name == "argmax"],
    )
    first = x[*index[:axis], 0, *index[axis:]]
    code.emit(f"{scalar_type(x.dtype)} {best} = {first}; int {found} = 0;")
    for (i,) in code.each([x.shape[axis]]):
        own = x[*index[:axis], i, *index[axis:]]
        code.emit(
            f"if ({best} == {best} && !({best} {sign}= {own})) {best} = {own}, {found} = {i};"
        )
    return code.scalar(dtype, found)


@rule("cumsum", "cumprod", "cummax", "cummin")
def _running(code: Code, eqn: Any, x: Array) -> list[Array]:
    axis, name = eqn.params["axis"], _COMBINERS[eqn.primitive.name.removeprefix("cum")]
    out, dtype, length = Storage.new(code, x), _kept(x.dtype), x.shape[axis]
    for rest in code.each(x.shape[:axis] + x.shape[axis + 1 :]):
        total = code.fresh("total")
        code.emit(f"{scalar_type(dtype)} {total} = {_identity(name, dtype)};")
        for (i,) in code.each([length]):
            at = *rest[:axis], length - 1 - i if eqn.params["reverse"] else i, *rest[axis:]
            before = code.named(scalar_type(dtype), f"{total} /* {code.fresh('')} */")
            after = scalars.apply(code, name, dtype, dtype, before, x[at])
            code.emit(f"{out.place(at)} = {stored_type(x.dtype)}({total} = {after});")
    return [out.read()]
