"""Norms with the parameters of Flax's."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxkern as jk


def _vector(
    is_used: bool, init: nnx.Initializer, size: int, dtype: DTypeLike, rngs: nnx.Rngs
) -> nnx.Param | None:
    return nnx.Param(init(rngs.params(), (size,), dtype)) if is_used else nnx.data(None)


def _value(parameter: nnx.Param | None) -> jax.Array | None:
    return None if parameter is None else parameter[...]


def _in_dtype(
    norm: Callable[[jax.Array], jax.Array], x: jax.Array, dtype: DTypeLike | None
) -> jax.Array:
    if dtype is None:
        return norm(x)
    return norm(x.astype(jnp.promote_types(x.dtype, dtype))).astype(dtype)


class RMSNorm(nnx.Module):
    """`jk.rms_norm` with the parameter of `flax.nnx.RMSNorm`, so checkpoints carry over.

    The result has `dtype` or, if that is None, the input's, whatever the parameter's is.
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_scale: bool = True,
        scale_init: nnx.Initializer = jax.nn.initializers.ones,
        rngs: nnx.Rngs,
    ) -> None:
        self.epsilon, self.dtype = epsilon, dtype
        self.scale = _vector(use_scale, scale_init, num_features, param_dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        scale = _value(self.scale)
        return _in_dtype(lambda x: jk.rms_norm(x, scale, eps=self.epsilon), x, self.dtype)


class LayerNorm(nnx.Module):
    """`jk.layer_norm` with the parameters of `flax.nnx.LayerNorm`, so checkpoints carry over.

    The result has `dtype` or, if that is None, the input's, whatever the parameters' is.
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: nnx.Initializer = jax.nn.initializers.zeros,
        scale_init: nnx.Initializer = jax.nn.initializers.ones,
        rngs: nnx.Rngs,
    ) -> None:
        self.epsilon, self.dtype = epsilon, dtype
        self.scale = _vector(use_scale, scale_init, num_features, param_dtype, rngs)
        self.bias = _vector(use_bias, bias_init, num_features, param_dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        scale, bias = _value(self.scale), _value(self.bias)
        return _in_dtype(lambda x: jk.layer_norm(x, scale, bias, eps=self.epsilon), x, self.dtype)
