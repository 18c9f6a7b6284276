"""Flax NNX layers on jaxkern's ops. Flax is needed only by this module."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern import _pickling
from jaxkern._primitive import with_standard_promotion

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("jaxkern.nnx needs Flax: pip install flax", name="flax") from error

__all__ = ["LayerNorm", "Mamba", "RMSNorm"]

_Initializer = Callable[..., jax.Array]


def _vector(
    is_used: bool, init: _Initializer, size: int, dtype: DTypeLike, rngs: nnx.Rngs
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
        scale_init: _Initializer = jax.nn.initializers.ones,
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
        bias_init: _Initializer = jax.nn.initializers.zeros,
        scale_init: _Initializer = jax.nn.initializers.ones,
        rngs: nnx.Rngs,
    ) -> None:
        self.epsilon, self.dtype = epsilon, dtype
        self.scale = _vector(use_scale, scale_init, num_features, param_dtype, rngs)
        self.bias = _vector(use_bias, bias_init, num_features, param_dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        scale, bias = _value(self.scale), _value(self.bias)
        return _in_dtype(lambda x: jk.layer_norm(x, scale, bias, eps=self.epsilon), x, self.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MambaCache:
    """The state that a `Mamba` block carries from one call of `decode` to the next."""

    conv: jax.Array
    state: jax.Array


_pickling.make_exportable(MambaCache)


def _to_input_dtype(arrays: Any, /, **options: Any) -> Any:
    """For `nnx.Linear`, which would otherwise promote its input to the parameters' dtype."""
    return tuple(None if x is None else jnp.asarray(x, arrays[0].dtype) for x in arrays)


def _step_size_bias(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """The inverse softplus of step sizes that are log-uniform from 0.001 to 0.1."""
    dt = jnp.exp(jax.random.uniform(key, shape, minval=math.log(1e-3), maxval=math.log(0.1)))
    return jnp.log(jnp.expm1(dt)).astype(dtype)


class Mamba(nnx.Module):
    """The Mamba block of Gu and Dao (2023), without its norm and residual connection.

    Args:
      features: the width of inputs and outputs.
      state_size: the states of each channel.
      conv_size: the taps of the convolution.
      expand: the channels for each feature.
      dt_rank: the rank of the step sizes' projection; by default `features / 16`, rounded up.
      dtype: the dtype of activations; by default the input's. The state is float32 or wider.
      param_dtype: the dtype of parameters.

    >>> from flax import nnx
    >>> block = Mamba(8, rngs=nnx.Rngs(0))
    >>> y, cache = block.decode(jnp.ones((2, 5, 8)), block.init_cache((2,)))  # a prompt
    >>> y, cache = block.decode(jnp.ones((2, 1, 8)), cache)  # then a step at a time
    >>> y.shape
    (2, 1, 8)
    """

    def __init__(
        self,
        features: int,
        *,
        state_size: int = 16,
        conv_size: int = 4,
        expand: int = 2,
        dt_rank: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        dt_rank = -(-features // 16) if dt_rank is None else dt_rank
        sizes = {"features": features, "state_size": state_size, "conv_size": conv_size}
        for name, size in (sizes | {"expand": expand, "dt_rank": dt_rank}).items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"Mamba: {name} must be a positive int, got {size!r}")
        channels = expand * features
        self.dtype = dtype

        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(
                inputs,
                outputs,
                use_bias=False,
                param_dtype=param_dtype,
                promote_dtype=_to_input_dtype,
                rngs=rngs,
            )

        self.in_proj = linear(features, 2 * channels)
        taps = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        self.conv_kernel = nnx.Param(taps(rngs.params(), (conv_size, channels), param_dtype))
        self.conv_bias = nnx.Param(jnp.zeros(channels, param_dtype))
        self.x_proj = linear(channels, dt_rank + 2 * state_size)
        self.dt_proj = linear(dt_rank, channels)
        self.dt_bias = nnx.Param(_step_size_bias(rngs.params(), (channels,), param_dtype))
        rates = jnp.arange(1, state_size + 1, dtype=param_dtype)
        self.A_log = nnx.Param(jnp.tile(jnp.log(rates), (channels, 1)))
        self.D = nnx.Param(jnp.ones(channels, param_dtype))
        self.out_proj = linear(channels, features)

    def __call__(self, x: jax.Array, *, segment_ids: jax.Array | None = None) -> jax.Array:
        """Maps `[..., T, features]` to the same. `segment_ids [..., T]` packs documents."""
        return self._run(x, None, segment_ids)[0]

    def init_cache(
        self, batch_shape: tuple[int, ...] = (), dtype: DTypeLike | None = None
    ) -> MambaCache:
        """The cache before the first step. `decode` keeps its dtypes, so it can be a loop's carry.

        `dtype` is that of the activations; by default the block's, or float32.
        """
        dtype = jnp.dtype(dtype or self.dtype or jnp.float32)
        (taps, channels), states = self.conv_kernel.shape, self.A_log.shape[1]
        return MambaCache(
            jnp.zeros((*batch_shape, taps - 1, channels), dtype),
            jnp.zeros((*batch_shape, channels, states), jnp.promote_types(dtype, jnp.float32)),
        )

    def decode(self, x: jax.Array, cache: MambaCache) -> tuple[jax.Array, MambaCache]:
        """Continues from `cache` with steps `[..., T, features]`; returns outputs and a cache."""
        y, new = self._run(x, cache, None)
        return y, jax.tree.map(lambda a, old: a.astype(old.dtype), new, cache)

    @with_standard_promotion
    def _run(
        self, x: jax.Array, cache: MambaCache | None, segment_ids: jax.Array | None
    ) -> tuple[jax.Array, MambaCache]:
        features = getattr(self.in_proj, "in_features", None)  # A wrapper may not have it.
        if x.ndim < 2 or features not in (None, x.shape[-1]):
            raise ValueError(f"Mamba: x must have shape (..., T, {features}), got {x.shape}")
        x = x.astype(self.dtype or x.dtype)
        accum_dtype = jnp.promote_types(x.dtype, jnp.float32)

        def project(layer: Callable[[jax.Array], jax.Array], h: jax.Array) -> jax.Array:
            return layer(h).astype(h.dtype)

        u, gate = jnp.split(project(self.in_proj, x), 2, -1)
        u, conv = jk.causal_conv1d(
            u,
            self.conv_kernel[...],
            self.conv_bias[...],
            activation="silu",
            initial=None if cache is None else cache.conv,
            segment_ids=segment_ids,
        )
        states = self.A_log.shape[1]
        projected = project(self.x_proj, u)
        rank = projected.shape[-1] - 2 * states
        low_rank, B, C = jnp.split(projected, [rank, rank + states], -1)
        dt = project(self.dt_proj, low_rank).astype(accum_dtype) + self.dt_bias[...]
        y, state = jk.selective_scan(
            u,
            jax.nn.softplus(dt).astype(u.dtype),
            -jnp.exp(self.A_log[...].astype(accum_dtype)),
            B,
            C,
            initial=None if cache is None else cache.state,
            segment_ids=segment_ids,
        )
        y = (y + u * self.D[...].astype(u.dtype)) * jax.nn.silu(gate)
        return project(self.out_proj, y), MambaCache(conv, state)
