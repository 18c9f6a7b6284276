"""Rules for `jax.random`. A key is one 64-bit scalar, and JAX's own recipes give the bits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.random import threefry_prng_impl as threefry

from jaxkern._fuse.code import Array, Code, Index, Unfit, ravel
from jaxkern._fuse.translate import element_rule, expansion, result, rule


@element_rule("random_wrap")
def _wrap(eqn: Any, index: Index, words: Array) -> str:
    packed = f"uint64_t({words[*index, 0]}) << 32 | {words[*index, 1]}"
    return words.code.scalar(eqn.outvars[0].aval.dtype, packed)


@element_rule("random_unwrap")
def _unwrap(eqn: Any, index: Index, key: Array) -> str:
    return key.code.named("uint32_t", f"{key[index[:-1]]} >> ({index[-1]} ? 0 : 32)")


@rule("threefry2x32")
def _threefry(code: Code, eqn: Any, *operands: Array) -> list[Array]:
    def word(index: Index, shift: int) -> str:
        words = ", ".join(x[index if x.shape else ()] for x in operands)
        return code.named(
            "uint32_t", f"{code.named('uint64_t', f'lax::threefry({words})')} >> {shift}"
        )

    return [result(code, eqn, lambda i: word(i, 32)), result(code, eqn, lambda i: word(i, 0), 1)]


@rule("iota_2x32_shape")
def _counters(code: Code, eqn: Any) -> list[Array]:
    def low(index: Index) -> str:
        return f"uint32_t({ravel(index, eqn.params['shape'])})"

    return [result(code, eqn, lambda _: "0u"), result(code, eqn, low, 1)]


def _for_each(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    return jax.vmap(_for_each(function, rank - 1)) if rank else function


def _words(key: jax.Array) -> jax.Array:
    return jax.random.key_data(key)


def _key(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@expansion("random_seed")
def _seed(params: Any, seeds: jax.Array) -> jax.Array:
    if params["impl"] != threefry:
        raise Unfit("only Threefry keys are translated")
    return _key(_for_each(threefry.seed, seeds.ndim)(seeds))


@expansion("random_split")
def _split(params: Any, key: jax.Array) -> jax.Array:
    return _key(_for_each(lambda k: threefry.split(k, params["shape"]), key.ndim)(_words(key)))


@expansion("random_fold_in")
def _fold_in(params: Any, key: jax.Array, data: jax.Array) -> jax.Array:
    shape = jnp.broadcast_shapes(key.shape, data.shape)
    words, data = jnp.broadcast_to(_words(key), (*shape, 2)), jnp.broadcast_to(data, shape)
    return _key(_for_each(threefry.fold_in, len(shape))(words, data))


@expansion("random_bits")
def _bits(params: Any, key: jax.Array) -> Any:
    if params.get("num_streams", 1) != 1:
        raise Unfit("fuse has no rule for several streams of bits")
    draw = lambda words: threefry.random_bits(words, params["bit_width"], params["shape"])  # noqa: E731
    return _for_each(draw, key.ndim)(_words(key))
