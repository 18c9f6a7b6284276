"""Tunix: Qwen3.5's delta rule, Qwen3's loop over its experts, and top-p sampling."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._accelerate.adapters import trials
from jaxkern._accelerate.findings import Mismatch
from jaxkern._accelerate.standing_in import Adapter, Normal
from jaxkern._ops.experts.moe import moe
from jaxkern._ops.loss.cross_entropy import cross_entropy
from jaxkern._ops.sampling.sample import sample
from jaxkern._ops.scan.linear_attention.ops import gated_delta_rule

_QWEN3 = "tunix.models.qwen3.model"


def _delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    initial_state: jax.Array,
    valid_seg: jax.Array | None = None,
    chunk_size: int = 64,
) -> tuple[jax.Array, jax.Array]:
    """With segments, the state is dropped at the first step, and at each step of padding."""
    options: dict[str, Any] = {"initial": initial_state}
    if valid_seg is not None:
        is_start = (jnp.diff(valid_seg, prepend=0) != 0) | (valid_seg == 0)
        options = {"segment_ids": is_start.cumsum(-1)}
    out, state = gated_delta_rule(q, k, v, g, beta, scale=1, **options)
    return state, out


def _try_delta_rule(function: Callable[..., Any], normal: Normal) -> Any:
    arrays = *trials.delta_rule_arrays(normal), normal(2, 2, 4, 5)
    return [function(*arrays, ids, 4) for ids in (None, trials.SEGMENT_IDS)]


def _experts(self: Any, x: jax.Array, use_megablox: bool = True) -> jax.Array:
    has_mesh = not sys.modules[_QWEN3].pxla.thread_resources.env.physical_mesh.empty
    if use_megablox and has_mesh and jax.default_backend() != "cpu":
        raise Mismatch("it already sends each token to its own experts")
    probabilities = jax.nn.softmax(self.router(x).astype(jnp.float32))
    gates, ids = jax.lax.top_k(probabilities, self.experts_per_tok)
    gate, up, down = (
        weight[...].astype(self.dtype) for weight in (self.gate_proj, self.up_proj, self.down_proj)
    )
    return moe(x.astype(self.dtype), (gate, up), down, ids, gates / gates.sum(-1, keepdims=True))


def _try_experts(function: Callable[..., Any], normal: Normal) -> Any:
    library = sys.modules[_QWEN3]
    sizes = {"embed_dim": 8, "hidden_dim": 6, "num_experts": 4, "num_experts_per_tok": 2}
    dtypes = {"dtype": jnp.float32, "param_dtype": jnp.float32}
    config = dataclasses.replace(library.ModelConfig.qwen3_0p6b(), **sizes, **dtypes)
    layer = library.MoELayer(config, rngs=library.nnx.Rngs(0))
    return function(jax.tree.map(lambda x: normal(*x.shape) / 2, layer), normal(2, 3, 8))


def _sample(
    logits: jax.Array,
    key: jax.Array,
    temperature: float,
    top_p: float,
    top_k: int | None,
    return_logprobs: bool = False,
) -> tuple[jax.Array, jax.Array | None]:
    """The log-probabilities are those before the filters."""
    if temperature <= 0:
        raise Mismatch("its temperature is not positive")
    last, top_p = logits[:, -1], np.clip(top_p, 0, 1)
    tokens = sample(key, last, temperature=temperature, top_k=top_k, top_p=top_p)
    if not return_logprobs:
        return tokens, None
    return tokens, -cross_entropy(last.astype(jnp.float32) / temperature, tokens)


def _try_sample(function: Callable[..., Any], normal: Normal) -> Any:
    kept = [
        trials.kept_tokens(lambda logits, key: function(logits[:, None], key, 0.5, 0.55, None)[0]),
        trials.kept_tokens(lambda logits, key: function(logits[:, None], key, 1.0, 0.55, 4)[0]),
    ]
    return kept, function(normal(3, 2, 7), jax.random.key(0), 0.5, 0.9, 1, True)


ADAPTERS = [
    Adapter(
        "scan",
        "gated_delta_rule",
        "tunix.models.qwen3p5.model",
        "_chunk_gated_delta_rule",
        _delta_rule,
        _try_delta_rule,
    ),
    Adapter("experts", "moe", _QWEN3, "MoELayer.__call__", _experts, _try_experts),
    Adapter("sampling", "sample", "tunix.generate.sampler", "sample_top_p", _sample, _try_sample),
]
