"""Raises the errors of a fused function's callbacks.

A kernel cannot call Python. So an item records which callback it reached and with what, and the
first such call is made after the kernel.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern import _jaxpr
from jaxkern._primitive import compat


def record_types(callbacks: Sequence[_jaxpr.JaxprEqn]) -> list[jax.ShapeDtypeStruct]:
    """Of the callback's number, counted from 1, and then of the operands of each."""
    avals = [aval for eqn in callbacks for aval in _jaxpr.equation_types(eqn)[0]]
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    return [jax.ShapeDtypeStruct((), jnp.int32), *types] if callbacks else []


def raise_first(
    callbacks: Sequence[_jaxpr.JaxprEqn], records: Sequence[jax.Array], results: Sequence[jax.Array]
) -> list[jax.Array]:
    """`results`, which become ready only if no item failed."""
    records = list(map(lax.stop_gradient, records))
    while records[0].ndim:
        records = _first_failed(records)
    number, *operands = _first_failure_p.bind(*records)
    remaining = iter(operands)
    branches = [
        functools.partial(_replay, eqn, [next(remaining) for _ in eqn.invars]) for eqn in callbacks
    ]
    has_failed = lax.switch(number, [lambda: jnp.bool_(False), *branches])
    return [_after(has_failed, x) for x in results]


def _replay(eqn: _jaxpr.JaxprEqn, operands: Sequence[jax.Array]) -> jax.Array:
    def refuse(*_: Any) -> None:
        raise ValueError(
            "fuse: a callback returned. In a fused function it can only raise an error"
        )

    returned = _jaxpr.bind_equation(eqn, operands)
    return jax.pure_callback(refuse, jax.ShapeDtypeStruct((), bool), *returned)


@jax.custom_jvp
def _after(has_failed: jax.Array, x: jax.Array) -> jax.Array:
    """XLA drops a callback unless a result depends on it."""
    return jnp.where(has_failed, jnp.zeros_like(x), x)


# A derivative's kernel checks for itself, and must not keep the value's kernel alive.
_after.defjvp(lambda primals, tangents: (_after(*primals), tangents[1]))


def _first_failed(records: Sequence[jax.Array]) -> list[jax.Array]:
    """Along the leading axis, the records of the first item that failed, or else zeros."""
    numbers = records[0]
    index = lax.broadcasted_iota(jnp.int32, numbers.shape, 0)
    is_first = index == jnp.min(index, 0, keepdims=True, where=numbers > 0, initial=len(numbers))
    masks = (lax.expand_dims(is_first, range(numbers.ndim, x.ndim)) for x in records)
    return [x.sum(0, where=mask).astype(x.dtype) for x, mask in zip(records, masks, strict=True)]


def _batching_rule(records: Sequence[jax.Array], dims: Sequence[int | None]) -> tuple[Any, ...]:
    """Under `vmap` the records are those of one item, so that the switch remains a switch."""
    leading = [jnp.moveaxis(x, dim or 0, 0) for x, dim in zip(records, dims, strict=True)]
    return _first_failure_p.bind(*_first_failed(leading)), [None] * len(records)


_first_failure_p: compat.Primitive = compat.define_primitive(
    "jaxkern_first_failure",
    eager=lambda *records: list(records),
    abstract_eval=lambda *avals: list(avals),
    batch=_batching_rule,
    jvp=lambda records, _: (
        _first_failure_p.bind(*records),
        list(map(compat.zero_tangent, records)),
    ),
    lower=lambda target, in_avals, out_avals: lambda *records: list(records),
    keeps_varying_axes=True,
)
