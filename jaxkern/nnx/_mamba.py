"""The Mamba and Mamba-2 blocks."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern.nnx import _common, _recurrent
from jaxkern.nnx._common import LECUN_NORMAL, Metadata, linear, project
from jaxkern.nnx._recurrent import (
    Context,
    MambaCache,
    RecurrentLayer,
    split_heads,
)


class Mamba(RecurrentLayer):
    """The Mamba block of Gu and Dao (2023), without its norm and residual connection.

    Args:
      features: the width of inputs and outputs.
      state_size: the states of each channel.
      conv_size: the taps of the convolution.
      expand: the channels for each feature.
      dt_rank: the rank of the step sizes' projection; by default `features / 16`, rounded up.
      dtype: the dtype of activations; by default the input's. The state is float32 or wider.
      param_dtype: the dtype of parameters.
      kernel_init: of `in_proj`, and of `out_proj` unless `out_kernel_init` is given.
      kernel_metadata: of `in_proj`'s kernel, such as its sharding, as `nnx.Linear` takes it.
      out_kernel_metadata: the same of `out_proj`.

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
        kernel_init: nnx.Initializer = LECUN_NORMAL,
        out_kernel_init: nnx.Initializer | None = None,
        kernel_metadata: Metadata | None = None,
        out_kernel_metadata: Metadata | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        dt_rank = -(-features // 16) if dt_rank is None else dt_rank
        sizes = {"state_size": state_size, "conv_size": conv_size, "expand": expand}
        _common.check_sizes("Mamba", features=features, dt_rank=dt_rank, **sizes)
        channels = expand * features
        self.features, self.dtype, self.state_shape = features, dtype, (channels, state_size)
        self.in_proj = linear(
            features, 2 * channels, param_dtype, rngs, kernel_init, kernel_metadata
        )
        self.conv_kernel = _recurrent.conv_kernel(conv_size, channels, param_dtype, rngs)
        self.conv_bias = nnx.Param(jnp.zeros(channels, param_dtype))
        self.x_proj = linear(channels, dt_rank + 2 * state_size, param_dtype, rngs)
        self.dt_proj = linear(dt_rank, channels, param_dtype, rngs)
        self.dt_bias = _recurrent.step_size_bias(channels, param_dtype, rngs)
        rates = jnp.arange(1, state_size + 1, dtype=param_dtype)
        self.A_log = nnx.Param(jnp.tile(jnp.log(rates), (channels, 1)))
        self.D = nnx.Param(jnp.ones(channels, param_dtype))
        out_init = out_kernel_init or kernel_init
        self.out_proj = linear(channels, features, param_dtype, rngs, out_init, out_kernel_metadata)

    def _mix(self, x: jax.Array, context: Context) -> tuple[jax.Array, MambaCache]:
        u, gate = jnp.split(project(self.in_proj, x), 2, -1)
        u, conv = context.convolve(u, self.conv_kernel[...], self.conv_bias[...])
        states = self.A_log.shape[1]
        projected = project(self.x_proj, u)
        rank = projected.shape[-1] - 2 * states
        low_rank, B, C = jnp.split(projected, [rank, rank + states], -1)
        dt = _recurrent.step_sizes(project(self.dt_proj, low_rank), self.dt_bias, context)
        A = -jnp.exp(self.A_log[...].astype(dt.dtype))
        y, state = jk.selective_scan(
            u, dt.astype(u.dtype), A, B, C, initial=context.initial, segment_ids=context.segment_ids
        )
        y = (y + u * self.D[...].astype(u.dtype)) * jax.nn.silu(gate)
        return y, MambaCache(conv, state)


class Mamba2(RecurrentLayer):
    """The Mamba-2 block of Dao and Gu (2024), without its norm and residual connection.

    Its parameters are laid out as those of `transformers`' `Mamba2Mixer`. The arguments that are
    not listed here are those of `Mamba`.

    Args:
      state_size: the states of each channel.
      head_size: the channels of each head, which have one decay.
      groups: how many groups of heads there are, each with its own `B` and `C`.
      norm_groups: how many groups of channels the gated norm treats apart; by default `groups`.
      epsilon: of that norm.

    >>> from flax import nnx
    >>> block = Mamba2(8, state_size=4, head_size=4, rngs=nnx.Rngs(0))
    >>> prompts, lengths = jnp.ones((2, 5, 8)), jnp.array([5, 3])
    >>> y, cache = block.decode(prompts, block.init_cache((2,)), lengths=lengths)
    >>> cache.state.shape
    (2, 4, 4, 4)
    """

    def __init__(
        self,
        features: int,
        *,
        state_size: int = 128,
        head_size: int = 64,
        groups: int = 1,
        conv_size: int = 4,
        expand: int = 2,
        norm_groups: int | None = None,
        epsilon: float = 1e-5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = LECUN_NORMAL,
        out_kernel_init: nnx.Initializer | None = None,
        kernel_metadata: Metadata | None = None,
        out_kernel_metadata: Metadata | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        norm_groups = groups if norm_groups is None else norm_groups
        sizes = {"state_size": state_size, "head_size": head_size, "groups": groups}
        sizes |= {"conv_size": conv_size, "expand": expand, "norm_groups": norm_groups}
        _common.check_sizes("Mamba2", features=features, **sizes)
        channels = expand * features
        heads, convolved = channels // head_size, channels + 2 * groups * state_size
        _common.check_divides("Mamba2", "head_size", head_size, "the channels", channels)
        _common.check_divides("Mamba2", "norm_groups", norm_groups, "the channels", channels)
        _common.check_divides("Mamba2", "groups", groups, "the heads", heads)
        self.features, self.dtype, self.state_shape = (
            features,
            dtype,
            (heads, state_size, head_size),
        )
        self.norm_groups, self.epsilon = norm_groups, epsilon
        projected = channels + convolved + heads
        self.in_proj = linear(features, projected, param_dtype, rngs, kernel_init, kernel_metadata)
        self.conv_kernel = _recurrent.conv_kernel(conv_size, convolved, param_dtype, rngs)
        self.conv_bias = nnx.Param(jnp.zeros(convolved, param_dtype))
        self.dt_bias = _recurrent.step_size_bias(heads, param_dtype, rngs)
        self.A_log = _recurrent.log_rates(heads, param_dtype, rngs)
        self.D = nnx.Param(jnp.ones(heads, param_dtype))
        self.norm_scale = nnx.Param(jnp.ones(channels, param_dtype))
        out_init = out_kernel_init or kernel_init
        self.out_proj = linear(channels, features, param_dtype, rngs, out_init, out_kernel_metadata)

    def _mix(self, x: jax.Array, context: Context) -> tuple[jax.Array, MambaCache]:
        heads, state_size, head_size = self.state_shape
        channels, convolved = heads * head_size, self.conv_kernel.shape[1]
        gate, u, dt = jnp.split(project(self.in_proj, x), [channels, channels + convolved], -1)
        u, conv = context.convolve(u, self.conv_kernel[...], self.conv_bias[...])
        u, B, C = jnp.split(u, [channels, (channels + convolved) // 2], -1)
        u, dt = split_heads(u, head_size), _recurrent.step_sizes(dt, self.dt_bias, context)
        y, state = jk.linear_attention(
            split_heads(C, state_size),
            split_heads(B, state_size),
            (dt[..., None] * u).astype(u.dtype),
            -dt * jnp.exp(self.A_log[...].astype(dt.dtype)),
            scale=1,
            initial=context.initial,
            segment_ids=context.segment_ids,
        )
        y = lax.collapse(y + self.D[...].astype(dt.dtype)[:, None] * u, -2)
        y = (y * jax.nn.silu(gate.astype(y.dtype))).astype(x.dtype)
        scale = self.norm_scale[...]
        if self.norm_groups == 1:
            return jk.rms_norm(y, scale, eps=self.epsilon), MambaCache(conv, state)
        y = jk.rms_norm(split_heads(y, channels // self.norm_groups), eps=self.epsilon)
        return (lax.collapse(y, -2) * scale).astype(x.dtype), MambaCache(conv, state)
