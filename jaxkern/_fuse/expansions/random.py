"""`jax.random`, by JAX's own recipes for Threefry, so that the bits are the same."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry_prng_impl as threefry

from jaxkern._fuse.expansions.registry import Params, UnsupportedOperation, expansion, for_each


def _key(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@expansion("iota_2x32_shape")
def _counters(params: Params) -> list[jax.Array]:
    shape = params["shape"]
    return [jnp.zeros(shape, jnp.uint32), lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)]


@expansion("random_seed")
def _seed(params: Params, seeds: jax.Array) -> jax.Array:
    return _key(for_each(threefry.seed, seeds.ndim)(seeds))


@expansion("random_split")
def _split(params: Params, key: jax.Array) -> jax.Array:
    split = for_each(lambda words: threefry.split(words, params["shape"]), key.ndim)
    return _key(split(jax.random.key_data(key)))


@expansion("random_fold_in")
def _fold_in(params: Params, key: jax.Array, data: jax.Array) -> jax.Array:
    shape = jnp.broadcast_shapes(key.shape, data.shape)
    words = jnp.broadcast_to(jax.random.key_data(key), (*shape, 2))
    return _key(for_each(threefry.fold_in, len(shape))(words, jnp.broadcast_to(data, shape)))


@expansion("random_bits")
def _bits(params: Params, key: jax.Array) -> jax.Array:
    if params.get("num_streams", 1) != 1:
        raise UnsupportedOperation("fuse has no rule for several streams of bits")

    def draw(words: jax.Array) -> jax.Array:
        return threefry.random_bits(words, params["bit_width"], params["shape"])

    return for_each(draw, key.ndim)(jax.random.key_data(key))
