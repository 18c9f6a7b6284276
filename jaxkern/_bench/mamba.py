"""One training step of a Mamba-130M-shaped model: loss, gradients and Adam."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

import jaxkern as jk
from jaxkern._bench import scan as scans
from jaxkern._bench.loss import cross_entropy
from jaxkern._bench.norm import rms_norm
from jaxkern._bench.workload import Function, Workload, integers, normal

_STATES = 16


@dataclasses.dataclass(frozen=True)
class _Ops:
    norm: Function
    convolution: Function
    scan: Function
    loss: Function


_JAXKERN = _Ops(
    jk.rms_norm,
    lambda x, weight: jk.causal_conv1d(x, weight, activation="silu")[0],
    lambda x, dt, *rest: jk.selective_scan(x, _softplus(dt).astype(x.dtype), *rest)[0],
    jk.cross_entropy,
)


def _softplus(dt: jax.Array) -> jax.Array:
    return jax.nn.softplus(dt.astype(jnp.float32))


def _plain(scan: Function) -> _Ops:
    # Without the checkpoint, every layer's states for every step would have to fit in memory.
    recomputed = jax.checkpoint(lambda x, dt, *rest: scan(x, _softplus(dt), *rest))
    return _Ops(rms_norm, scans.shifted_convolution, recomputed, cross_entropy)


def _loss(ops: _Ops, params: Any, tokens: jax.Array) -> jax.Array:
    def layer(x: jax.Array, p: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        u, gate = jnp.split(ops.norm(x, p["norm"]) @ p["in"], 2, -1)
        u = ops.convolution(u, p["conv"])
        dt, B, C = jnp.split(u @ p["x"], [len(p["dt"]), len(p["dt"]) + _STATES], -1)
        y = ops.scan(u, dt @ p["dt"], -jnp.exp(p["A_log"]), B, C)
        return x + ((y + u) * jax.nn.silu(gate)) @ p["out"], None

    x, _ = lax.scan(layer, params["embed"][tokens], params["layers"])
    logits = ops.norm(x, params["norm"]) @ params["embed"].T
    return ops.loss(logits.reshape(tokens.size, -1), jnp.roll(tokens, -1, 1).ravel()).mean()


def _step(ops: _Ops, params: Any, mean: Any, square: Any, tokens: jax.Array) -> tuple[Any, ...]:
    loss, gradients = jax.value_and_grad(partial(_loss, ops))(params, tokens)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradients)
    square = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, square, gradients)
    params = jax.tree.map(lambda p, m, v: p - 1e-6 * m / (jnp.sqrt(v) + 1e-8), params, mean, square)
    return params, mean, square, loss


def _arguments(
    shape: tuple[int, int], width: int, layers: int, vocabulary: int, dtype: DTypeLike
) -> tuple[Any, ...]:
    def weight(*shape: int) -> jax.Array:
        return 0.02 * normal(shape, dtype)

    channels, rank = 2 * width, width // 16
    params = {
        "embed": weight(vocabulary, width),
        "norm": 1 + weight(width),
        "layers": {
            "norm": 1 + weight(layers, width),
            "in": weight(layers, width, 2 * channels),
            "conv": weight(layers, 4, channels),
            "x": weight(layers, channels, rank + 2 * _STATES),
            "dt": weight(layers, rank, channels),
            "A_log": weight(layers, channels, _STATES).astype(jnp.float32),
            "out": weight(layers, channels, width),
        },
    }
    zeros = jax.tree.map(jnp.zeros_like, params)
    return params, zeros, zeros, integers(shape, vocabulary)


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if on_gpu:
        name, shape, sizes, dtype = "mamba_130m", (8, 2048), (768, 24, 50280), jnp.bfloat16
        plain_scans = [scans.tree_selective_scan]
    else:
        name, shape, sizes, dtype = "mamba_small", (4, 128), (128, 2, 4096), jnp.float32
        plain_scans = scans.ON_CPU
    yield Workload(
        name,
        "step",
        shape,
        dtype,
        partial(_step, _JAXKERN),
        [partial(_step, _plain(scan)) for scan in plain_scans],
        partial(_arguments, shape, *sizes, dtype),
        is_model=True,
    )
