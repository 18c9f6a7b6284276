"""The loss and gradients of a model laid out as Qwen3-Next, on packed documents.

Three layers of the gated delta rule alternate with one of attention, and each is followed by
experts. Every layer is checkpointed. Both sides are the same code, with other ops.
"""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern._bench.experts import padded_layer, sorted_layer
from jaxkern._bench.linear_attention import chunked_delta_rule
from jaxkern._bench.peers import jax_libraries
from jaxkern._bench.workload import Function, Workload, bf16, f32, integers, normal

Weights = dict[str, Any]
_LINEAR_LAYERS = 3  # In each period.
_TAPS = 4
_RESET = -60.0  # A log decay that forgets the state, and that the baseline's sums can hold.


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The delta rule has twice as many heads of values as of keys."""

    batch: int = 2
    length: int = 8192
    periods: int = 2
    width: int = 2048
    vocabulary: int = 151936
    delta_key_heads: int = 16
    delta_size: int = 128
    heads: int = 16
    key_heads: int = 2
    head_size: int = 256
    experts: int = 64
    expert_width: int = 512
    top: int = 8
    dtype: DTypeLike = bf16


@dataclasses.dataclass(frozen=True)
class Ops:
    norm: Function
    gated_norm: Function
    add_norm: Function
    convolve: Function
    delta_rule: Function
    attend: Function
    top_k: Function
    experts: Function
    loss: Function
    splits_weights: bool  # Whether each part of a projection is its own matmul.


def _norm(x: jax.Array) -> jax.Array:
    wide = x.astype(f32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def _convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    padded = jnp.pad(x, [(0, 0), (_TAPS - 1, 0), (0, 0)])
    terms = (padded[:, i : i + x.shape[1]].astype(f32) * kernel[i] for i in range(_TAPS))
    return jax.nn.silu(sum(terms)).astype(x.dtype)


def _delta_rule(rule: Function, q: jax.Array, k: jax.Array, *others: jax.Array) -> jax.Array:
    def unit(x: jax.Array) -> jax.Array:
        wide = x.astype(f32)
        return (wide * lax.rsqrt(jnp.sum(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype)

    return rule(unit(q).repeat(2, 2), unit(k).repeat(2, 2), *others)


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array) -> jax.Array:
    mask = ids[:, None, :, None] == ids[:, None, None]
    implementation: Any = "cudnn" if q.dtype == bf16 else "xla"
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=True, implementation=implementation
    )


def _padded_layer(x: jax.Array, w_in: jax.Array, *others: jax.Array) -> jax.Array:
    return padded_layer(x, w_in, *others, size=min(512, others[-1].size // len(w_in)))


def _experts(
    layer: Function,
    x: jax.Array,
    w_in: jax.Array,
    w_out: jax.Array,
    ids: jax.Array,
    gates: jax.Array,
) -> jax.Array:
    ids, gates = lax.collapse(ids, 0, 2), lax.collapse(gates, 0, 2).astype(x.dtype)
    return layer(lax.collapse(x, 0, 2), w_in, w_out, gates, ids).reshape(x.shape)


def _loss(x: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (x @ weight).astype(f32)
    return jnp.mean(
        jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    )


PLAIN = Ops(
    norm=_norm,
    gated_norm=lambda x, gate: _norm(x) * jax.nn.silu(gate),
    add_norm=lambda x, residual: (_norm(x + residual), x + residual),
    convolve=_convolve,
    delta_rule=partial(_delta_rule, partial(chunked_delta_rule, by_series=False)),
    attend=_attend,
    top_k=lax.top_k,
    experts=partial(_experts, _padded_layer),
    loss=_loss,
    splits_weights=False,
)
_PEER = dataclasses.replace(  # Its attention has no heads of 256.
    PLAIN,
    delta_rule=partial(_delta_rule, jax_libraries.delta_rule),
    experts=partial(_experts, sorted_layer),
)
OURS = Ops(
    norm=jk.rms_norm,
    gated_norm=jk.gated_rms_norm,
    add_norm=jk.add_rms_norm,
    convolve=lambda x, kernel: jk.causal_conv1d(x, kernel, activation="silu")[0],
    delta_rule=lambda *x: jk.gated_delta_rule(*x, scale=1, normalize_qk=True)[0],
    attend=lambda q, k, v, ids: jk.dot_product_attention(q, k, v, segment_ids=ids, is_causal=True),
    top_k=jk.top_k,
    experts=jk.moe,
    loss=partial(jk.linear_cross_entropy, reduction="mean"),
    splits_weights=True,
)


def _project(ops: Ops, x: jax.Array, weight: jax.Array, sizes: list[int]) -> list[jax.Array]:
    """XLA reads a slice in place in its own kernels, but copies it for a custom call."""
    if ops.splits_weights:
        return [x @ part for part in lax.split(weight, sizes, 1)]
    return list(lax.split(x @ weight, sizes, 2))


def _heads(x: jax.Array, size: int) -> jax.Array:
    return x.reshape(*x.shape[:2], -1, size)


def _linear_mixer(ops: Ops, n: Sizes, ids: jax.Array, x: jax.Array, w: Weights) -> jax.Array:
    keys, heads = n.delta_key_heads * n.delta_size, 2 * n.delta_key_heads
    *qkv, z, gates = _project(ops, x, w["in"], [keys, keys, 2 * keys, 2 * keys, 2 * heads])
    kernels = lax.split(w["conv"], [keys, keys, 2 * keys], 1)
    q, k, v = (_heads(ops.convolve(*pair), n.delta_size) for pair in zip(qkv, kernels, strict=True))
    a, b = jnp.split(gates.astype(f32), 2, -1)
    log_decay = jnp.where(
        jnp.diff(ids, prepend=0)[..., None] > 0, _RESET, jax.nn.log_sigmoid(a + 3)
    )
    out = ops.delta_rule(q, k, v, log_decay, jax.nn.sigmoid(b))
    return lax.collapse(ops.gated_norm(out, _heads(z, n.delta_size)), 2) @ w["out"]


def _attention_mixer(ops: Ops, n: Sizes, ids: jax.Array, x: jax.Array, w: Weights) -> jax.Array:
    queries, keys = n.heads * n.head_size, n.key_heads * n.head_size
    q, z, k, v = (
        _heads(y, n.head_size) for y in _project(ops, x, w["in"], [queries, queries, keys, keys])
    )
    return (
        lax.collapse(ops.attend(ops.norm(q), ops.norm(k), v, ids) * jax.nn.sigmoid(z), 2) @ w["out"]
    )


def loss(ops: Ops, n: Sizes, weights: Weights, tokens: jax.Array, ids: jax.Array) -> jax.Array:
    def layer(mixer: Function, x: jax.Array, w: Weights) -> tuple[jax.Array, None]:
        normed, x = ops.add_norm(mixer(ops, n, ids, ops.norm(x), w), x)
        scores, chosen = ops.top_k(
            jnp.matmul(normed, w["router"], preferred_element_type=f32), n.top
        )
        return x + ops.experts(normed, w["up"], w["down"], chosen, jax.nn.softmax(scores)), None

    def period(x: jax.Array, w: Weights) -> tuple[jax.Array, None]:
        x, _ = lax.scan(jax.checkpoint(partial(layer, _linear_mixer)), x, w["linear"])
        return jax.checkpoint(partial(layer, _attention_mixer))(x, w["attention"])

    x, _ = lax.scan(period, weights["embedding"][tokens], weights["layers"])
    return ops.loss(ops.norm(x), weights["embedding"].T, jnp.roll(tokens, -1, 1))


def _arguments(n: Sizes) -> tuple[Any, ...]:
    def stacked(leading: tuple[int, ...], mixed: int, **shapes: tuple[int, ...]) -> Weights:
        shapes |= {"out": (mixed, n.width), "router": (n.width, n.experts)}
        shapes |= {
            "up": (n.experts, n.width, 2 * n.expert_width),
            "down": (n.experts, n.expert_width, n.width),
        }
        return {name: 0.02 * normal(leading + shape, n.dtype) for name, shape in shapes.items()}

    keys, queries = n.delta_key_heads * n.delta_size, n.heads * n.head_size
    linear = {"in": (n.width, 6 * keys + 4 * n.delta_key_heads), "conv": (_TAPS, 4 * keys)}
    attention = {"in": (n.width, 2 * queries + 2 * n.key_heads * n.head_size)}
    layers = {
        "linear": stacked((n.periods, _LINEAR_LAYERS), 2 * keys, **linear),
        "attention": stacked((n.periods,), queries, **attention),
    }
    weights = {"embedding": 0.02 * normal((n.vocabulary, n.width), n.dtype), "layers": layers}
    shape = n.batch, n.length
    starts = jax.random.randint(jax.random.key(0), shape, 0, n.length // 8) == 0
    return weights, integers(shape, n.vocabulary), starts.cumsum(1)


def workloads(on_gpu: bool) -> Iterator[Workload]:
    n = Sizes() if on_gpu else Sizes(1, 256, 1, 64, 512, 1, 32, 2, 1, 32, 8, 32, 2, f32)
    yield Workload(
        op="hybrid",
        mode="value_and_grad",
        shape=(n.batch, n.length, n.width),
        dtype=n.dtype,
        ours=jax.value_and_grad(partial(loss, OURS, n)),
        plain=[jax.value_and_grad(partial(loss, PLAIN, n))],
        arguments=partial(_arguments, n),
        # Rounding sends some tokens to other experts, so only the gradients' sizes agree.
        view=lambda result, *args: jax.tree.map(
            lambda x: jnp.linalg.norm(x.astype(f32).ravel()), result
        ),
        is_model=True,
        peers=[jax_libraries.peer(jax.value_and_grad(partial(loss, _PEER, n)))],
    )
