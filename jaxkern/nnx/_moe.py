"""The mixture-of-experts layer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern._ops.experts.activation import Activation, count_arguments
from jaxkern._primitive import accum_dtype, arguments, with_standard_promotion
from jaxkern.nnx._common import LECUN_NORMAL, Metadata, check_sizes, linear, project


class MoE(nnx.Module):
    """A top-k router, its experts, and optionally a shared expert that every token uses.

    Args:
      features: the width of the input and the output.
      experts: how many experts there are.
      top: how many each token uses.
      hidden_size: the width of an expert.
      activation: as for `jk.moe`.
      scores: "softmax" or "sigmoid", which turns the router's logits into scores.
      use_selection_bias: whether `selection_bias [experts]` is added to the scores to choose the
        experts. It is no part of the gates, and is not an `nnx.Param`.
      groups: how many equal runs the experts are divided into.
      top_groups: how many groups a token may use, by default all. A group is ranked by its best
        score or, with a selection bias, by the sum of its best two, as in DeepSeek's models.
      normalize_gates: whether each token's gates are divided by their sum. By default they are
        unless `top` is 1, since one gate would always be 1 and the router could not learn.
      gate_scale: multiplies the gates, after that.
      shared_size: the width of the shared expert, if there is one.
      gate_shared: whether a learned sigmoid weighs the shared expert, as in Qwen's models.
      dtype: of the computation. None is the input's. The router's is float32 or wider.
      precision: that of the routed experts, as for `jk.moe`. It may be "fp8".
      kernel_init: initialises each matrix, one expert at a time.
      out_kernel_init: that of the matrices that give the output, by default the same.
      kernel_metadata: for `w_in [experts, features, 2 * hidden_size]`, such as its sharding.
      out_kernel_metadata: for `w_out [experts, hidden_size, features]`.

    >>> from flax import nnx
    >>> layer = MoE(8, experts=4, top=2, hidden_size=16, rngs=nnx.Rngs(0))
    >>> y, balance = layer(jnp.ones((3, 5, 8)), return_aux_loss=True)
    >>> y.shape, balance.shape
    ((3, 5, 8), ())
    """

    def __init__(
        self,
        features: int,
        *,
        experts: int,
        top: int,
        hidden_size: int,
        activation: str | Callable[..., jax.Array] = "swiglu",
        scores: str = "softmax",
        use_selection_bias: bool = False,
        groups: int = 1,
        top_groups: int | None = None,
        normalize_gates: bool | None = None,
        gate_scale: float = 1.0,
        shared_size: int | None = None,
        gate_shared: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = LECUN_NORMAL,
        out_kernel_init: nnx.Initializer | None = None,
        kernel_metadata: Metadata | None = None,
        out_kernel_metadata: Metadata | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_sizes("MoE", features=features, experts=experts, top=top, hidden_size=hidden_size)
        check_sizes("MoE", groups=groups)
        if experts % groups:
            raise ValueError(f"MoE: groups must divide the {experts} experts, got {groups}")
        top_groups = groups if top_groups is None else top_groups
        arguments.count("MoE", "top_groups", top_groups, minimum=1, maximum=groups)
        arguments.count("MoE", "top", top, minimum=1, maximum=experts // groups * top_groups)
        arguments.one_of("MoE", "scores", scores, "softmax", "sigmoid")
        if shared_size is not None:
            check_sizes("MoE", shared_size=shared_size)
        elif gate_shared:
            raise ValueError("MoE: gate_shared needs a shared_size")
        self.features, self.top, self.dtype = features, top, dtype
        self.activation, self.scores, self.gate_scale = activation, scores, gate_scale
        self.groups, self.top_groups, self.precision = groups, top_groups, precision
        self.normalize_gates = top > 1 if normalize_gates is None else normalize_gates
        halves, out_init = count_arguments("MoE", activation), out_kernel_init or kernel_init

        def stacked(
            init: nnx.Initializer, shape: tuple[int, int], metadata: Metadata | None
        ) -> nnx.Param:
            keys = jax.random.split(rngs.params(), experts)
            return nnx.Param(
                jax.vmap(lambda key: init(key, shape, param_dtype))(keys), **metadata or {}
            )

        def optional(is_used: object, inputs: int, outputs: int, init: nnx.Initializer) -> Any:
            return linear(inputs, outputs, param_dtype, rngs, init) if is_used else nnx.data(None)

        self.router = linear(features, experts, param_dtype, rngs, kernel_init)
        self.selection_bias: Any = (
            nnx.Variable(jnp.zeros(experts, jnp.float32)) if use_selection_bias else nnx.data(None)
        )
        self.w_in = stacked(kernel_init, (features, halves * hidden_size), kernel_metadata)
        self.w_out = stacked(out_init, (hidden_size, features), out_kernel_metadata)
        shared = shared_size or 0
        self.shared_in = optional(shared, features, halves * shared, kernel_init)
        self.shared_out = optional(shared, shared, features, out_init)
        self.shared_gate = optional(gate_shared, features, 1, kernel_init)

    @with_standard_promotion
    def __call__(
        self, x: jax.Array, *, mask: jax.Array | None = None, return_aux_loss: bool = False
    ) -> Any:
        """Maps `[..., features]` to the same.

        Args:
          mask: `[...]` bools. A token that is False is padding: it gives 0, takes no expert's time
            and does not count in the loss.
          return_aux_loss: whether to return the load-balancing loss too. It is `experts` times the
            sum, over the experts, of the fraction of tokens that chose one times its mean
            probability. Even routing gives `top`. Sigmoids are divided by their sum for this.
        """
        x, mask = self._masked(x, mask)
        probabilities, gates, ids = self._route(x, mask)
        weights = self.w_in[...], self.w_out[...]
        y = jk.moe(x, *weights, ids, gates, activation=self.activation, precision=self.precision)
        if self.shared_in is not None:
            y += self._shared(x)
        return (y, _balance_loss(probabilities, ids, mask)) if return_aux_loss else y

    def _masked(self, x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        if x.ndim < 1 or x.shape[-1] != self.features:
            raise ValueError(f"MoE: x must have shape (..., {self.features}), got {x.shape}")
        x = x.astype(self.dtype or x.dtype)
        if mask is None:
            mask = jnp.ones_like(x[..., 0], bool)
        mask = arguments.with_shape(
            "MoE", "mask", arguments.bools("MoE", "mask", mask), x.shape[:-1]
        )
        return jnp.where(mask[..., None], x, 0), mask

    def _route(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Every expert's probability, and the gates and ids of the chosen ones."""
        logits = project(self.router, x.astype(accum_dtype(x.dtype)))
        # Normalising logarithms is safe where every chosen score rounds to 0.
        log_scores = (jax.nn.log_sigmoid if self.scores == "sigmoid" else jax.nn.log_softmax)(
            logits
        )
        ids = self._choose(jax.lax.stop_gradient(log_scores))
        is_chosen = ids[..., None] == jnp.arange(logits.shape[-1])
        chosen = jnp.where(is_chosen, log_scores[..., None, :], 0).sum(-1)
        gates = jax.nn.softmax(chosen) if self.normalize_gates else jnp.exp(chosen)
        ids = jnp.where(mask[..., None], ids, -1)
        return jax.nn.softmax(log_scores), self.gate_scale * gates, ids

    def _choose(self, log_scores: jax.Array) -> jax.Array:
        has_bias = self.selection_bias is not None
        ranked = jnp.exp(log_scores) + self.selection_bias[...] if has_bias else log_scores
        if self.top_groups < self.groups:
            grouped = ranked.reshape(*ranked.shape[:-1], self.groups, -1)
            best, _ = jk.top_k(grouped, min(1 + has_bias, grouped.shape[-1]))
            _, kept = jk.top_k(best.sum(-1), self.top_groups)
            is_kept = jnp.any(kept[..., None] == jnp.arange(self.groups), -2)
            ranked = jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(ranked.shape)
        return jk.top_k(ranked, self.top)[1]

    def _shared(self, x: jax.Array) -> jax.Array:
        activation, consts = Activation.of("MoE", self.activation, False, x)
        activated = activation.of_columns(project(self.shared_in, x), consts).astype(x.dtype)
        y = project(self.shared_out, activated)
        return y if self.shared_gate is None else jax.nn.sigmoid(project(self.shared_gate, x)) * y


def _balance_loss(probabilities: jax.Array, ids: jax.Array, mask: jax.Array) -> jax.Array:
    experts, token_axes = probabilities.shape[-1], range(mask.ndim)
    tokens = jnp.maximum(mask.sum(), 1)
    fractions = jnp.any(ids[..., None] == jnp.arange(experts), -2).sum(token_axes) / tokens
    means = jnp.where(mask[..., None], probabilities, 0).sum(token_axes) / tokens
    return experts * jnp.sum(fractions * means).astype(probabilities.dtype)
