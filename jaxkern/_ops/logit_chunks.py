"""Runs linear_cross_entropy on one device. XLA does the products, and a kernel what lies between.

Each pass forms a chunk's logits, scores them, and uses the result before it forms the next.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops import losses
from jaxkern._primitive import Handlers, wide
from jaxkern._primitive.handlers import call_target
from jaxkern._primitive.op import Call, Named, Split

# From logits, labels and a direction, if the pass has one, to the losses and the derivative.
_Score = Callable[[jax.Array, jax.Array, jax.Array | None], tuple[jax.Array, Any]]

# Each chunk reads and writes the weight's whole gradient, which fewer tokens would not repay.
_FEWEST_TOKENS, _ENOUGH_TOKENS = 512, 4096
_MOST_BYTES = {"cpu": 2**27}
_MOST_BYTES_ELSEWHERE = 2**30
_TILE_TOKENS = 128


def count_chunks(tokens: int, row_bytes: int, platform: str) -> int:
    fitting = max(_MOST_BYTES.get(platform, _MOST_BYTES_ELSEWHERE) // row_bytes, 1)
    wanted = min(max(-(-tokens // 4), _FEWEST_TOKENS), _ENOUGH_TOKENS)
    return max(-(-tokens // min(wanted, fitting - fitting % _TILE_TOKENS or fitting)), 1)


class LogitChunks(Handlers):
    def invoke(
        self,
        call: Call,
        platform: str,
        split: Split,
        arrays: Named,
        types: Mapping[str, jax.ShapeDtypeStruct],
        sizes: Mapping[str, int],
    ) -> Named:
        weights = {name: x for name, x in arrays.items() if name.endswith("weight")}
        # [groups or 1, tokens] or, for the hidden states, [groups or 1, tokens, h]
        series = {
            name: x.reshape(len(x), -1, *x.shape[-1:] * name.endswith("hidden"))
            for name, x in arrays.items()
            if name not in weights
        }
        tokens, dtype = series["labels"].shape[1], series["hidden"].dtype
        chunks = count_chunks(tokens, sizes["groups"] * sizes["v"] * dtype.itemsize, platform)
        each = -(-tokens // chunks)
        each += -each % _TILE_TOKENS if chunks > 1 and each > _TILE_TOKENS else 0

        def cut(name: str, x: jax.Array) -> jax.Array:
            widths = [(0, 0), (0, chunks * each - tokens), (0, 0)][: x.ndim]
            x = jnp.pad(x, widths, constant_values=losses.IGNORED if name == "labels" else 0)
            return x.reshape(len(x), chunks, each, *x.shape[2:]).swapaxes(0, 1)

        options = dict(call.options)
        product = functools.partial(jnp.matmul, precision=options.pop("precision"))
        if axes := split.get("v"):
            score: _Score = functools.partial(_score_share, call.kind, axes, **options)
        else:
            score = functools.partial(_score, call, sizes["groups"], options)
        # Sums over a share of the vocabulary are not rounded yet.
        hidden_dtype = wide(dtype) if axes else dtype

        def step(d_weight: Any, chunk: Named) -> tuple[Any, Named]:
            hidden, labels, factors = chunk["hidden"], chunk["labels"], chunk["factors"]
            logits = product(hidden, weights["weight"])
            if call.kind == "fwd":
                return None, {"loss": factors * score(logits, labels, None)[0]}
            if call.kind == "jvp":
                pairs = (
                    (chunk.get("d_hidden"), weights["weight"]),
                    (hidden, weights.get("d_weight")),
                )
                moved = [product(a, b) for a, b in pairs if a is not None and b is not None]
                loss, slope = score(logits, labels, sum(moved, jnp.zeros_like(logits)))
                if "d_factors" in chunk:
                    return None, {"d_loss": factors * slope + chunk["d_factors"] * loss}
                return None, {"d_loss": factors * slope}
            loss, d_logits = score(logits, labels, chunk["d_loss"] * factors)
            found = {"d_factors": chunk["d_loss"] * loss}
            if "d_hidden" in types:
                found["d_hidden"] = product(
                    d_logits, weights["weight"].mT, preferred_element_type=hidden_dtype
                )
            if d_weight is not None:
                d_weight += product(hidden.mT, d_logits, preferred_element_type=d_weight.dtype)
            return d_weight, found

        zeros: Any = None
        if wanted := types.get("d_weight"):
            zeros = jnp.zeros_like(weights["weight"], wanted.dtype, wanted.shape)
        d_weight, found = lax.scan(step, zeros, {n: cut(n, x) for n, x in series.items()})
        joined = {
            name: lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :tokens] for name, x in found.items()
        }
        return joined if d_weight is None else joined | {"d_weight": d_weight}


def _score(
    call: Call,
    groups: int,
    options: Mapping[str, float],
    logits: jax.Array,
    labels: jax.Array,
    direction: jax.Array | None,
) -> tuple[jax.Array, Any]:
    rows, dtype = (groups, labels.shape[1]), wide(logits.dtype)
    operands = {"logits": logits, "labels": jnp.broadcast_to(labels, rows)}
    types = {"loss": jax.ShapeDtypeStruct(rows, dtype)}
    if direction is None:
        return call_target(call.target, operands, types, options)["loss"], None
    types["logsumexp"] = jax.ShapeDtypeStruct((*rows, 2), dtype)
    if call.kind == "jvp":
        operands["d_logits"], types["d_loss"] = direction, types["loss"]
        found = call_target(call.target, operands, types, options)
        return found["loss"], found["d_loss"]
    operands["logits"] = logits = jnp.broadcast_to(logits, (*rows, logits.shape[-1]))
    operands["d_loss"], types["d_logits"] = (
        direction,
        jax.ShapeDtypeStruct(logits.shape, logits.dtype),
    )
    found = call_target(call.target, operands, types, options, in_place={"logits": "d_logits"})
    return found["loss"], found["d_logits"]


def _score_share(
    kind: str,
    axes: tuple[str, ...],
    logits: jax.Array,
    labels: jax.Array,
    direction: jax.Array | None,
    *,
    label_smoothing: float,
    z_loss: float,
    softcap: float,
) -> tuple[jax.Array, Any]:
    """For a share of the vocabulary. Devices exchange a few numbers a token, so XLA does it all.

    The losses and their tangents are parts, which add up over devices.
    """
    width, share = logits.shape[-1], lax.axis_index(axes)
    classes, labels = width * lax.axis_size(axes), labels[..., None]
    is_ignored = labels == losses.IGNORED
    z, cap_slope = jnp.where(is_ignored, 0, logits).astype(wide(logits.dtype)), 1.0
    if softcap:
        z = softcap * jnp.tanh(z / softcap)
        cap_slope = 1 - (z / softcap) ** 2  # type: ignore[assignment]
    peak = lax.pmax(z.max(-1, keepdims=True), axes)
    z -= peak
    remainder = jnp.log(lax.psum(jnp.exp(z).sum(-1, keepdims=True), axes))
    is_label = share * width + jnp.arange(width, dtype=jnp.int32) == labels
    target = ((1 - label_smoothing) * is_label + label_smoothing / classes).astype(z.dtype)

    common = jnp.where(share == 0, remainder + z_loss * (peak + remainder) ** 2, 0)
    loss = common - jnp.where(target > 0, target * z, 0).sum(-1, keepdims=True)
    slope = (jnp.exp(z - remainder) * (1 + 2 * z_loss * (peak + remainder)) - target) * cap_slope
    scale = jnp.where(is_ignored, 0, jnp.where((labels < 0) | (labels >= classes), jnp.nan, 1))
    loss, slope = (scale * loss)[..., 0], scale * slope
    if direction is None:
        return loss, None
    if kind == "jvp":
        return loss, jnp.where(is_ignored, 0, slope * direction).sum(-1)
    return loss, (slope * direction[..., None]).astype(logits.dtype)
