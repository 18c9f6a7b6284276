"""A sum whose gradients are found along with its value, where that repeats no work.

It is a primitive only so that `vmap` can undo it: an operand that the items share would otherwise
get a gradient for each of them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla

from jaxkern._primitive import sharding

_TOTAL = Primitive("jaxkern_total")


def total(terms: Callable[..., jax.Array], factors: jax.Array, *operands: jax.Array) -> jax.Array:
    """`terms(factors, *operands).sum()`, where each term is its factor times something else.

    The gradient for `factors` is that something, so one gradient pass gives the value too.
    """
    aligned = sharding.align([factors, *operands])
    return _TOTAL.bind(*aligned, jaxpr=jax.make_jaxpr(lambda *a: terms(*a).sum())(*aligned))


def _evaluate(*operands: jax.Array, jaxpr: Any) -> jax.Array:
    return jaxpr_as_fun(jaxpr)(*operands)[0]


def _jvp_rule(
    operands: Sequence[jax.Array], tangents: Sequence[Any], *, jaxpr: Any
) -> tuple[jax.Array, jax.Array]:
    def at(point: dict[int, jax.Array]) -> jax.Array:
        return _evaluate(*(point.get(i, x) for i, x in enumerate(operands)), jaxpr=jaxpr)

    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    gradients = jax.grad(at)({i: operands[i] for i in (0, *moving)})
    value = jnp.sum(gradients[0] * operands[0])
    slopes = [
        jnp.sum(jnp.asarray(gradients[i], value.dtype) * jnp.asarray(tangent, value.dtype))
        for i, tangent in moving.items()
    ]
    return value, sum(slopes[1:], slopes[0])


def _batching_rule(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, jaxpr: Any
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return _TOTAL.bind(*operands, jaxpr=jaxpr), None
    return jax.vmap(partial(_evaluate, jaxpr=jaxpr), tuple(dims))(*operands), 0


_TOTAL.def_impl(partial(xla.apply_primitive, _TOTAL))
_TOTAL.def_abstract_eval(lambda *avals, jaxpr: jaxpr.out_avals[0])
ad.primitive_jvps[_TOTAL] = _jvp_rule
batching.fancy_primitive_batchers[_TOTAL] = _batching_rule
mlir.register_lowering(_TOTAL, mlir.lower_fun(_evaluate, multiple_results=False))
