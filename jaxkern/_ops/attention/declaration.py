"""Attention's op, and the layout of its operands."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.attention import blockwise, cudnn, decode, flash
from jaxkern._ops.attention.problem import SCORE_AXES, Options
from jaxkern._primitive import (
    Arrays,
    Op,
    Problem,
    Rejection,
    Signature,
    accum_dtype,
    apply,
    sharding,
    unsupported,
)

NAME = "dot_product_attention"
_LARGEST_SINK = 1e37  # It stands in for +inf, and stays finite in base 2.


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def attend(
    arrays: Arrays, options: Options, returns_logsumexp: bool, implementation: str | None
) -> tuple[jax.Array, jax.Array | None]:
    """The output and perhaps the logsumexp, from checked operands with one axis of heads."""
    query, key_heads = arrays["query"], arrays["key"].shape[-2]
    inputs = dict(arrays)
    if "sinks" in inputs:
        inputs["sinks"] = jnp.where(inputs["sinks"] == jnp.inf, _LARGEST_SINK, inputs["sinks"])
    for name, axis in ("query", -2), ("sinks", -1), ("seeds", -2):
        if name in inputs:
            inputs[name] = sharding.group_heads(inputs[name], inputs[name].ndim + axis, key_heads)
    if "bias" in inputs and not jnp.issubdtype(inputs["bias"].dtype, jnp.floating):
        inputs["bias"] = inputs["bias"].astype(accum_dtype(query.dtype))
    core_axes = {"bias": "", "mask": ""}
    for name in sorted(core_axes.keys() & inputs.keys()):
        x = lax.expand_dims(inputs[name], range(3 - inputs[name].ndim))
        x = sharding.group_heads(x, -3, 1 if x.shape[-3] == 1 else key_heads)
        broadcast = [axis for axis in range(-4, 0) if x.shape[axis] == 1]
        inputs[name] = lax.squeeze(x, broadcast)
        varying = [SCORE_AXES[axis] for axis in range(-4, 0) if axis not in broadcast]
        core_axes[name] = " ".join(varying)

    for function in filter(None, (options.mask_mod, options.score_mod)):
        core_axes |= function.core_axes(inputs)

    op = _op(tuple(core_axes.items()), returns_logsumexp, implementation)
    results = apply(op, inputs, **vars(options))
    shape = *query.shape[:-1], arrays["value"].shape[-1]
    out = lax.reshape(results[0], shape, out_sharding=sharding.explicit_sharding(query))
    if not returns_logsumexp:
        return out, None
    like = query.sum(-1)  # Only for its type.
    logsumexp = jnp.moveaxis(results[1], -1, -3)
    logsumexp = lax.reshape(logsumexp, like.shape, out_sharding=sharding.explicit_sharding(like))
    if "sinks" in arrays:
        logsumexp = jnp.where(arrays["sinks"] == jnp.inf, arrays["sinks"], logsumexp)
    return out, jnp.where(logsumexp == -jnp.inf, blockwise.EMPTY_LOGSUMEXP, logsumexp)


def _check_cudnn_is_fastest(problem: Problem) -> Rejection | None:
    if flash.is_faster_than_cudnn(problem):
        return cudnn.IMPLEMENTATION.check(problem) or unsupported("cuDNN is slower for this shape")
    return cudnn.IMPLEMENTATION.check(problem) or flash.check_queries(problem)


@functools.lru_cache(maxsize=256)
def _op(
    core_axes: tuple[tuple[str, str], ...], returns_logsumexp: bool, implementation: str | None
) -> Op:
    """`core_axes` has those of the bias and the mask, and of the functions' inputs.

    A bias or a mask has only the axes along which it varies.
    """
    axes = dict(core_axes)
    definition = functools.partial(
        blockwise.attend, axes["bias"].split(), axes["mask"].split(), returns_logsumexp
    )
    in_blocks = blockwise.implementation(definition)
    by_kernels = flash.implementation(fallback=in_blocks)
    by_cudnn = cudnn.IMPLEMENTATION
    if implementation != "cudnn":
        by_cudnn = dataclasses.replace(by_cudnn, check=_check_cudnn_is_fastest)
    on_gpu = {
        "fwd": [decode.IMPLEMENTATION, by_cudnn, by_kernels],
        "jvp": [by_kernels],
        "vjp": [by_cudnn, by_kernels],
    }
    slots = ", ".join(f"{name}({own})" for name, own in core_axes)
    out, logsumexp = "out(t k g v)", "logsumexp(k g t):accum"
    return Op(
        name=NAME,
        signature=Signature(
            f"query(t k g d), key(s k d), value(s k v), {slots},"
            " query_length():int32, key_length():int32, query_ids(t):int32, key_ids(s):int32,"
            " offset():int32, window_left():int32, window_right():int32, sinks(k g):accum,"
            " seeds(k g 2):uint32, factor():accum"
            f" -> {out}, {logsumexp if returns_logsumexp else ''}",
            # ffi/ops/attention/problem.h says what the low parts are for.
            residuals=f"{out}, {logsumexp}, out_low(t k g v), logsumexp_low(k g t):accum",
            splittable=["k", "g"],
        ),
        definition=definition,
        implementations={
            kind: [*([] if implementation == "xla" else on_gpu[kind]), in_blocks]
            for kind in ("fwd", "jvp", "vjp")
        },
        linear_inputs=lambda options: [{"value"}],
        has_templates=True,
        digest=f"{implementation=}",
    )
