"""Keeps NaN and infinity out of products with zero, in every pass and at every order.

`split` takes an array apart into its finite elements and the rest, and `join` adds such parts. Each
is its own derivative, and the other's transpose. So in `join(f(finite), g(rest))`, a value, a
tangent or a cotangent that is not finite always goes through `g`, which can select where `f`
multiplies.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._primitive import compat

Matmul = Callable[[jax.Array, jax.Array], jax.Array]


def finite_if(condition: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, with 0 for each element that is not finite where `condition` holds.

    For a factor of a product with 0. Replacing finite elements too would change the derivative in
    the other factor.
    """
    finite, rest = split(x)
    return join(finite, jnp.where(condition, 0, rest))


def masked_matmul(mask: jax.Array, matrix: jax.Array, rows: jax.Array, matmul: Matmul) -> jax.Array:
    """`matrix @ rows`, for a matrix that is 0 outside `mask`. No NaN crosses those zeros."""
    finite, rest = split(rows)
    spoiled = jnp.where(mask, matrix * rest.sum(-1)[..., None, :], 0).sum(-1, keepdims=True)
    return join(matmul(matrix, finite), spoiled)


def row_products(a: jax.Array, b: jax.Array, matmul: Matmul) -> jax.Array:
    """`a @ b.mT`, for a result that `where` masks. A NaN reaches no gradient by a masked pair."""
    (a, a_rest), (b, b_rest) = split(a), split(b)
    # The factor of 0 lets only NaN and infinity through, also on the way back.
    return matmul(a, b.mT) + 0 * (a_rest.sum(-1)[..., None] + b_rest.sum(-1)[..., None, :])


def join(finite: jax.Array, rest: jax.Array) -> jax.Array:
    """`finite + rest`. A cotangent's finite elements go to the first, and the others to `rest`."""
    zeros = jnp.zeros_like(finite + rest)  # The primitive's operands have one type and sharding.
    return _join(finite + zeros, rest + zeros)


# The values stay plain JAX, which converters such as jax2onnx can read.
@jax.custom_jvp
def split(x: jax.Array) -> list[jax.Array]:
    """The finite elements of `x`, and the rest. Each has zeros in place of the other's."""
    return _split_plainly(x)


@jax.custom_jvp
def _join(finite: jax.Array, rest: jax.Array) -> jax.Array:
    return finite + rest


split.defjvp(lambda primals, tangents: (_split_p.bind(*primals), _split_p.bind(*tangents)))
_join.defjvp(lambda primals, tangents: (_join_p.bind(*primals)[0], _join_p.bind(*tangents)[0]))


def _split_plainly(x: jax.Array) -> list[jax.Array]:
    is_finite = jnp.isfinite(x)
    return [jnp.where(is_finite, x, 0), jnp.where(is_finite, 0, x)]


def _define(
    name: str, function: Callable[..., list[jax.Array]], results: int, transpose: Callable[..., Any]
) -> compat.Primitive:
    """A linear, elementwise primitive whose operands and results all have one type."""

    def jvp(operands: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        return primitive.bind(*operands), primitive.bind(*map(compat.instantiated, tangents))

    def batch(operands: Sequence[jax.Array], dims: Sequence[int | None]) -> tuple[Any, list[int]]:
        moved = [
            x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(operands, dims, strict=True)
        ]
        zeros = jnp.zeros_like(functools.reduce(jnp.add, moved))
        return primitive.bind(*(x + zeros if moved[1:] else x for x in moved)), [0] * results

    def transpose_rule(cotangents: Sequence[Any], *operands: Any) -> list[jax.Array | None]:
        found = transpose(*map(compat.instantiated, cotangents))
        return [
            x if compat.is_linear(own) else None for x, own in zip(found, operands, strict=True)
        ]

    primitive: compat.Primitive = compat.define_primitive(
        f"jaxkern_{name}",
        eager=function,
        abstract_eval=lambda aval, *_: [aval] * results,
        batch=batch,
        jvp=jvp,
        transpose=transpose_rule,
        lower=lambda *_: function,
    )
    return primitive


_split_p: compat.Primitive = _define(
    "split", _split_plainly, 2, lambda *parts: _join_p.bind(*parts)
)
_join_p: compat.Primitive = _define("join", lambda a, b: [a + b], 1, lambda x: _split_p.bind(x))
