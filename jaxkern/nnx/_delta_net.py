"""The Gated DeltaNet layer."""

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


class GatedDeltaNet(RecurrentLayer):
    """The layer of Yang, Kautz and Hatamizadeh (2024), as Qwen3-Next and Qwen3.5 have it.

    Its parameters are laid out as Qwen3.5's. The arguments that are not listed here are those of
    `Mamba`, where `kernel_metadata` applies to the two wide input projections.

    Args:
      heads: how many heads of values there are.
      key_heads: how many of queries and keys, by default `heads`. It divides `heads`.
      key_size: the width of a query or a key.
      value_size: the width of a value.
      epsilon: of the norm of each head's output.

    >>> from flax import nnx
    >>> layer = GatedDeltaNet(8, heads=2, key_size=4, value_size=6, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((5, 8)), segment_ids=jnp.array([0, 0, 1, 1, 1])).shape
    (5, 8)
    """

    def __init__(
        self,
        features: int,
        *,
        heads: int,
        key_heads: int | None = None,
        key_size: int = 128,
        value_size: int = 128,
        conv_size: int = 4,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = LECUN_NORMAL,
        out_kernel_init: nnx.Initializer | None = None,
        kernel_metadata: Metadata | None = None,
        out_kernel_metadata: Metadata | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        key_heads = heads if key_heads is None else key_heads
        sizes = {"heads": heads, "key_heads": key_heads, "key_size": key_size}
        sizes |= {"value_size": value_size, "conv_size": conv_size}
        _common.check_sizes("GatedDeltaNet", features=features, **sizes)
        _common.check_divides("GatedDeltaNet", "key_heads", key_heads, "the heads", heads)
        self.features, self.dtype, self.state_shape = features, dtype, (heads, key_size, value_size)
        values = heads * value_size
        convolved = 2 * key_heads * key_size + values
        self.in_proj_qkv = linear(
            features, convolved, param_dtype, rngs, kernel_init, kernel_metadata
        )
        self.in_proj_z = linear(features, values, param_dtype, rngs, kernel_init, kernel_metadata)
        self.in_proj_b = linear(features, heads, param_dtype, rngs, kernel_init)
        self.in_proj_a = linear(features, heads, param_dtype, rngs, kernel_init)
        self.conv_kernel = _recurrent.conv_kernel(conv_size, convolved, param_dtype, rngs)
        self.dt_bias = _recurrent.step_size_bias(heads, param_dtype, rngs)
        self.A_log = _recurrent.log_rates(heads, param_dtype, rngs)
        self.norm_scale, self.epsilon = nnx.Param(jnp.ones(value_size, param_dtype)), epsilon
        out_init = out_kernel_init or kernel_init
        self.out_proj = linear(values, features, param_dtype, rngs, out_init, out_kernel_metadata)

    def _mix(self, x: jax.Array, context: Context) -> tuple[jax.Array, MambaCache]:
        heads, key_size, value_size = self.state_shape
        qkv, conv = context.convolve(project(self.in_proj_qkv, x), self.conv_kernel[...], None)
        keys = (qkv.shape[-1] - heads * value_size) // 2
        q, k, v = jnp.split(qkv, [keys, 2 * keys], -1)
        dt = _recurrent.step_sizes(project(self.in_proj_a, x), self.dt_bias, context)
        y, state = jk.gated_delta_rule(
            split_heads(q, key_size),
            split_heads(k, key_size),
            split_heads(v, value_size),
            -dt * jnp.exp(self.A_log[...].astype(dt.dtype)),
            context.masked(jax.nn.sigmoid(project(self.in_proj_b, x).astype(dt.dtype))),
            normalize_qk=True,
            initial=context.initial,
            segment_ids=context.segment_ids,
        )
        gate = split_heads(project(self.in_proj_z, x), value_size)
        y = jk.gated_rms_norm(y, gate, self.norm_scale[...], eps=self.epsilon)
        return lax.collapse(y, -2), MambaCache(conv, state)
