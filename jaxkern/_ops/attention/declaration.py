"""Attention's op, and the layout of its operands."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._ops.attention import blockwise, cudnn, decode, flash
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
_EMPTY_LOGSUMEXP = -0.7 * float(np.finfo(np.float32).max)  # What `jax.nn` gives if nothing is seen.


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def attend(
    arrays: Arrays, options: blockwise.Options, returns_logsumexp: bool, implementation: str | None
) -> tuple[jax.Array, jax.Array | None]:
    """The output and perhaps the logsumexp, from checked operands with one axis of heads."""
    query, key_heads = arrays["query"], arrays["key"].shape[-2]
    inputs = dict(arrays)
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
        varying = [blockwise.SCORE_AXES[axis] for axis in range(-4, 0) if axis not in broadcast]
        core_axes[name] = " ".join(varying)

    op = _op(core_axes["bias"], core_axes["mask"], returns_logsumexp, implementation)
    results = apply(op, inputs, **dataclasses.asdict(options))
    shape = *query.shape[:-1], arrays["value"].shape[-1]
    out = lax.reshape(results[0], shape, out_sharding=sharding.explicit_sharding(query))
    if not returns_logsumexp:
        return out, None
    like = query.sum(-1)  # Only for its type.
    logsumexp = jnp.moveaxis(results[1], -1, -3)
    logsumexp = lax.reshape(logsumexp, like.shape, out_sharding=sharding.explicit_sharding(like))
    return out, jnp.where(logsumexp == -jnp.inf, _EMPTY_LOGSUMEXP, logsumexp).astype(query.dtype)


def _check_cudnn_is_fastest(problem: Problem) -> Rejection | None:
    if flash.is_faster_than_cudnn(problem):
        return unsupported("cuDNN is slower for this shape")
    return cudnn.IMPLEMENTATION.check(problem)


def _check_kernels_after_cudnn(problem: Problem) -> Rejection | None:
    """Only cuDNN takes these operands, so its reason is the one to report."""
    if problem.has("bias", "mask", "factor"):
        return cudnn.IMPLEMENTATION.check(problem)
    return flash.IMPLEMENTATION.check(problem)


@functools.cache
def _op(bias_axes: str, mask_axes: str, returns_logsumexp: bool, implementation: str | None) -> Op:
    """A bias or a mask has only the axes along which it varies."""
    residuals = "out(t k g v), logsumexp(k g t):accum"
    by_cudnn = cudnn.IMPLEMENTATION
    if implementation != "cudnn":
        by_cudnn = dataclasses.replace(by_cudnn, check=_check_cudnn_is_fastest)
    by_kernels = dataclasses.replace(flash.IMPLEMENTATION, check=_check_kernels_after_cudnn)
    on_gpu = {
        "fwd": [decode.IMPLEMENTATION, by_cudnn, by_kernels],
        "jvp": [flash.IMPLEMENTATION],
        "vjp": [by_cudnn, by_kernels],
    }
    return Op(
        name=NAME,
        signature=Signature(
            f"query(t k g d), key(s k d), value(s k v), bias({bias_axes}), mask({mask_axes}):bool,"
            " query_length():int32, key_length():int32, query_ids(t):int32, key_ids(s):int32,"
            " offset():int32, sinks(k g):accum, seeds(k g 2):uint32, factor():accum"
            f" -> {residuals if returns_logsumexp else 'out(t k g v)'}",
            residuals=residuals,
            splittable=["k", "g"],
            nondifferentiable=["logsumexp"],
        ),
        definition=functools.partial(
            blockwise.attend, bias_axes.split(), mask_axes.split(), returns_logsumexp
        ),
        implementations={
            kind: [*([] if implementation == "xla" else on_gpu[kind]), blockwise.IMPLEMENTATION]
            for kind in ("fwd", "jvp", "vjp")
        },
        linear_inputs=lambda options: [{"value"}],
        has_templates=True,
        digest=f"{implementation=}",
    )
