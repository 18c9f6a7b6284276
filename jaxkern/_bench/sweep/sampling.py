"""Random calls of `top_k` and `sample`."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._bench.sampling import nucleus_threshold
from jaxkern._bench.sweep.call import Call
from jaxkern._bench.sweep.draw import Draw
from jaxkern._bench.sweep.loss import VOCABULARIES
from jaxkern._bench.workload import normal, widened


def _top_k(draw: Draw) -> Call:
    width, dtype = draw.width(8, 32, 128, 256, 2048, 32000, 128256, 2**20), draw.dtype()
    shape = draw.count(draw.elements / 4 / width), width
    return Call(
        op="top_k",
        shape=shape,
        dtype=dtype,
        arrays=lambda: (normal(shape, dtype),),
        plain=[lambda x, k: tuple(lax.top_k(x, k))],
        options={"k": draw.width(1, 2, 4, 8, 50, 256, 2048, most=width / 2)},
        is_differentiable=False,  # Its gradient is XLA's scatter on both sides.
    )


def _filtered(
    logits: jax.Array,
    temperature: float = 1,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The logits of the candidates, which are -inf where a filter drops one, and their tokens."""
    z = widened(logits) / temperature
    z, tokens = lax.top_k(z, top_k) if top_k else (z, lax.broadcasted_iota(jnp.int32, z.shape, 1))
    if top_p:
        z = jnp.where(z >= nucleus_threshold(z, top_p), z, -jnp.inf)
    if min_p:
        z = jnp.where(z >= z.max(-1, keepdims=True) + jnp.log(min_p), z, -jnp.inf)
    return z, tokens


def _sample(draw: Draw) -> Call:
    width, dtype = draw.width(256, *VOCABULARIES), draw.dtype()
    shape = draw.count(min(1024, draw.elements / 8 / width)), width
    options = draw.some(temperature=0.7, top_k=50, top_p=0.9, min_p=0.05)

    def plain(key: jax.Array, logits: jax.Array, **filters: float) -> jax.Array:
        z, tokens = _filtered(logits, **options)  # type: ignore[arg-type]
        return jnp.take_along_axis(tokens, jax.random.categorical(key, z)[:, None], -1)[:, 0]

    def is_allowed(drawn: jax.Array, key: jax.Array, logits: jax.Array) -> jax.Array:
        """The two sides draw differently, so each is checked against the filters."""
        z, _ = _filtered(logits, **options)  # type: ignore[arg-type]
        least = jnp.where(jnp.isfinite(z), z, jnp.inf).min(-1, keepdims=True)
        chosen = jnp.take_along_axis(widened(logits), drawn[:, None], -1)
        return chosen / options.get("temperature", 1) >= least - 0.05

    return Call(
        op="sample",
        shape=shape,
        dtype=dtype,
        arrays=lambda: (jax.random.key(1), 3 * normal(shape, dtype)),
        plain=[plain],
        options=options,
        is_differentiable=False,
        view=is_allowed,
    )


DRAWS = [_top_k, _sample]
