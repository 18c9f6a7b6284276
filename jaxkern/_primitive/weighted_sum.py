"""A weighted sum whose derivative computes the gradients and the value in one pass.

It is a primitive only so that `vmap` can undo it. Otherwise an operand that is not mapped would
get a separate gradient for each item.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import _jaxpr
from jaxkern._jaxpr import ClosedJaxpr
from jaxkern._primitive import compat, settings, sharding
from jaxkern._primitive.op import named


def weighted_sum(
    name: str, terms: Callable[..., jax.Array], weights: jax.Array, *operands: jax.Array
) -> jax.Array:
    """`terms(weights, *operands).sum()`, where each term is its weight times an unweighted term.

    The gradient for `weights` is the unweighted terms, so one gradient pass gives the value too.
    The gradients are the residuals of the public function `name`.
    """
    arguments = sharding.vary_together([weights, *operands])
    jaxpr = jax.make_jaxpr(lambda *arguments: terms(*arguments).sum())(*arguments)
    return named(name, _weighted_sum_p.bind(*arguments, jaxpr=jaxpr, name=name)[0])


def _evaluate(*operands: jax.Array, jaxpr: ClosedJaxpr) -> list[jax.Array]:
    return _jaxpr.eval_jaxpr(_jaxpr.open_jaxpr(jaxpr), jaxpr.consts, *operands)


@settings.with_standard_promotion
def _jvp_rule(
    operands: Sequence[jax.Array], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, name: str
) -> tuple[list[jax.Array], list[jax.Array]]:
    def value_at(point: dict[int, jax.Array]) -> jax.Array:
        return _evaluate(*(point.get(i, x) for i, x in enumerate(operands)), jaxpr=jaxpr)[0]

    nonzero_tangents = {i: t for i, t in enumerate(tangents) if not compat.is_zero(t)}
    gradients = named(name, jax.grad(value_at)({i: operands[i] for i in (0, *nonzero_tangents)}))
    value = jnp.sum(gradients[0] * operands[0])
    terms = [
        jnp.sum(jnp.asarray(gradients[i], value.dtype) * jnp.asarray(tangent, value.dtype))
        for i, tangent in nonzero_tangents.items()
    ]
    return [value], [sum(terms[1:], terms[0])]


def _batching_rule(
    operands: Sequence[jax.Array], dims: Sequence[int | None], *, jaxpr: ClosedJaxpr, name: str
) -> tuple[list[jax.Array], list[int]]:
    return jax.vmap(functools.partial(_evaluate, jaxpr=jaxpr), tuple(dims))(*operands), [0]


def _eager_rule(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    return compat.compile_and_run(_weighted_sum_p, *operands, **params)


_weighted_sum_p: compat.Primitive = compat.define_primitive(
    "jaxkern_weighted_sum",
    eager=_eager_rule,
    abstract_eval=lambda *avals, jaxpr, name: jaxpr.out_avals,
    batch=_batching_rule,
    jvp=_jvp_rule,
    lower=lambda *_, jaxpr, name: functools.partial(_evaluate, jaxpr=jaxpr),
    keeps_varying_axes=True,
)
