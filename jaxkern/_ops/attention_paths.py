"""Chooses what runs each of attention's passes: cuDNN, the tangent kernel or the definition."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern import _native
from jaxkern._ops import attention_cudnn
from jaxkern._primitive import Handlers, plain
from jaxkern._primitive.handlers import call_target
from jaxkern._primitive.op import Call, Named, OnDevice, Split

_WIDEST_HEAD, _LONGEST = 128, 2**29


class Paths(Handlers):
    def obstacle(self, call: Call, platform: str, avals: Sequence[Any]) -> str | None:
        return None if platform in ("cpu", "cuda") else "there is no kernel for this platform"

    def path(self, call: Call, platform: str, avals: Sequence[Any]) -> str:
        if reason := _reason_for_blocks(call, platform, avals):
            return f"blockwise JAX, because {reason}"
        return super().path(call, platform, avals) if call.kind == "jvp" else "cuDNN"

    def runner(self, call: Call, platform: str, avals: Sequence[Any]) -> OnDevice:
        if _reason_for_blocks(call, platform, avals):
            return lambda split, *operands: plain.run(call, *operands)
        return super().runner(call, platform, avals)

    def invoke(
        self,
        call: Call,
        platform: str,
        split: Split,
        arrays: Named,
        types: Mapping[str, jax.ShapeDtypeStruct],
        sizes: Mapping[str, int],
    ) -> Named:
        options, batch = dict(call.options), (sizes["groups"], sizes["items"])
        del options["precision"]

        def with_heads_merged(name: str, x: jax.Array) -> jax.Array:
            if name == "logsumexp":
                return jax.lax.collapse(x, 2, 4)
            return jax.lax.collapse(x, 3, 5) if name.endswith(("query", "out")) else x

        merged = {name: with_heads_merged(name, x) for name, x in arrays.items()}
        if call.kind == "jvp":
            del merged["logsumexp"]
            like = merged["query"]
            d_out = jax.ShapeDtypeStruct(batch + like.shape[2:], like.dtype)
            return call_target(call.target, merged, {"d_out": d_out}, options)
        sequences = jax.tree.map(functools.partial(_one_batch_axis, batch), merged)
        return attention_cudnn.run(sequences, options, "logsumexp" in types)


def _one_batch_axis(batch: tuple[int, int], x: jax.Array) -> jax.Array:
    return jax.lax.collapse(jnp.broadcast_to(x, batch + x.shape[2:]), 0, 2)


def _reason_for_blocks(call: Call, platform: str, avals: Sequence[Any]) -> str | None:
    sizes, dtype, given = call.sizes(avals), avals[0].dtype, {slot.name for slot in call.inputs}
    if platform != "cuda":
        return "this is no GPU"
    if dtype.itemsize != 2:
        return f"the dtype is {dtype}"
    if given & {"bias", "mask"}:
        return "there is a bias or a mask"
    if sizes["d"] % 8 or sizes["d"] > _WIDEST_HEAD:
        return f"the head size is no multiple of 8 up to {_WIDEST_HEAD}"
    if max(sizes["t"], sizes["s"]) > _LONGEST:
        return f"a sequence is longer than {_LONGEST}"
    if call.kind == "jvp":
        return _native.obstacle(call.target, platform)
    return attention_cudnn.obstacle(
        *(sizes["t"], sizes["s"], sizes["k"] * sizes["g"], sizes["d"]),
        bool(given & {"query_length", "key_length"}),
        dict(call.options),
    )
