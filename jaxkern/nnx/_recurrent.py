"""What the layers with a short convolution and a recurrent state have in common."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern._primitive import arguments, sharding, with_standard_promotion
from jaxkern.nnx._common import project


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MambaCache:
    """What a layer carries from one call of `decode` to the next."""

    conv: jax.Array
    state: jax.Array


@dataclasses.dataclass(frozen=True)
class Context:
    """Where a call's steps are in their sequences."""

    cache: MambaCache | None = None
    segment_ids: jax.Array | None = None
    lengths: jax.Array | None = None

    @property
    def initial(self) -> jax.Array | None:
        return None if self.cache is None else self.cache.state

    def masked(self, x: jax.Array) -> jax.Array:
        """`x [..., T, width]` with zeros past the lengths."""
        if self.lengths is None:
            return x
        return jnp.where(jnp.arange(x.shape[-2])[:, None] < self.lengths[..., None, None], x, 0)

    def convolve(
        self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The convolution with SiLU, and the last inputs before each length."""
        initial = None if self.cache is None else self.cache.conv
        y, last = jk.causal_conv1d(
            x, kernel, bias, activation="silu", initial=initial, segment_ids=self.segment_ids
        )
        if self.lengths is not None and initial is not None:
            last = _last_steps(initial.astype(x.dtype), x, self.lengths)
        return y, last


def _last_steps(initial: jax.Array, x: jax.Array, lengths: jax.Array) -> jax.Array:
    """As many steps as `initial` has, which end at each length. `x` continues `initial`."""

    def gather(initial: jax.Array, x: jax.Array, lengths: jax.Array) -> jax.Array:
        steps = lengths[..., None, None] + jnp.arange(initial.shape[-2])[:, None]
        return jnp.take_along_axis(jnp.concatenate([initial, x], -2), steps, -2)

    *batch, _, channels = jax.typeof(x).sharding.spec
    return sharding.auto_sharded(gather, (*batch, None, channels))(initial, x, lengths)


class RecurrentLayer(nnx.Module):
    """A subclass sets these attributes, and defines `_mix`."""

    features: int
    dtype: DTypeLike | None
    state_shape: tuple[int, ...]
    conv_kernel: nnx.Param
    out_proj: Any

    def _mix(self, x: jax.Array, context: Context) -> tuple[jax.Array, MambaCache]:
        """All of the layer but `out_proj`."""
        raise NotImplementedError

    def __call__(
        self, x: jax.Array, *, segment_ids: jax.Array | None = None, out_sharding: Any = None
    ) -> jax.Array:
        """Maps `[..., T, features]` to the same. `segment_ids [..., T]` packs documents."""
        return self._run(x, Context(segment_ids=segment_ids), out_sharding)[0]

    def init_cache(
        self, batch_shape: tuple[int, ...] = (), dtype: DTypeLike | None = None
    ) -> MambaCache:
        """The cache before the first step. `decode` keeps its dtypes, so it can be a loop's carry.

        `dtype` is that of the activations; by default the layer's, or float32.
        """
        dtype = jnp.dtype(dtype or self.dtype or jnp.float32)
        taps, channels = self.conv_kernel.shape
        return MambaCache(
            jnp.zeros((*batch_shape, taps - 1, channels), dtype),
            jnp.zeros((*batch_shape, *self.state_shape), jnp.promote_types(dtype, jnp.float32)),
        )

    def decode(
        self,
        x: jax.Array,
        cache: MambaCache,
        *,
        lengths: jax.Array | None = None,
        out_sharding: Any = None,
    ) -> tuple[jax.Array, MambaCache]:
        """Continues from `cache` with steps `[..., T, features]`; returns outputs and a cache.

        `lengths [...]` says how many steps of each sequence are real. The padding after them does
        not reach the cache, and its outputs mean nothing.
        """
        if lengths is not None:
            name = type(self).__name__
            lengths = arguments.indices(name, "lengths", lengths)
            lengths = arguments.with_shape(name, "lengths", lengths, x.shape[:-2])
            lengths = lengths.clip(0, x.shape[-2])
        y, new = self._run(x, Context(cache, lengths=lengths), out_sharding)
        return y, jax.tree.map(lambda a, old: a.astype(old.dtype), new, cache)

    @with_standard_promotion
    def _run(
        self, x: jax.Array, context: Context, out_sharding: Any
    ) -> tuple[jax.Array, MambaCache]:
        if x.ndim < 2 or x.shape[-1] != self.features:
            raise ValueError(
                f"{type(self).__name__}: x must have shape (..., T, {self.features}), got {x.shape}"
            )
        y, cache = self._mix(context.masked(x.astype(self.dtype or x.dtype)), context)
        # A wrapper of the sublayer may not take this argument.
        options = {} if out_sharding is None else {"out_sharding": out_sharding}
        return project(functools.partial(self.out_proj, **options), y), cache


def split_heads(x: jax.Array, width: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // width, width)


def conv_kernel(taps: int, channels: int, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Param:
    init = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    return nnx.Param(init(rngs.params(), (taps, channels), dtype))


def step_size_bias(size: int, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Param:
    """The inverse softplus of step sizes that are log-uniform from 0.001 to 0.1."""
    logs = jax.random.uniform(rngs.params(), (size,), minval=math.log(1e-3), maxval=math.log(0.1))
    return nnx.Param(jnp.log(jnp.expm1(jnp.exp(logs))).astype(dtype))


def log_rates(heads: int, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Param:
    """The logarithms of decay rates that are uniform from 1 to 16."""
    rates = jax.random.uniform(rngs.params(), (heads,), minval=1, maxval=16)
    return nnx.Param(jnp.log(rates).astype(dtype))


def step_sizes(x: jax.Array, bias: nnx.Param, context: Context) -> jax.Array:
    """In float32 or wider. Padding gets 0, so it neither decays the state nor adds to it."""
    dtype = jnp.promote_types(x.dtype, jnp.float32)
    return context.masked(jax.nn.softplus(x.astype(dtype) + bias[...].astype(dtype)))
