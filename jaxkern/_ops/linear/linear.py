"""A linear layer, with the norm before it and the activation and the residual after it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops.experts.activation import Activation
from jaxkern._ops.experts.moe import Parts, WeightParts
from jaxkern._ops.norm.norm import rms_norm
from jaxkern._ops.quantized.matmul import matmul
from jaxkern._ops.quantized.quantized import Quantized, Weight, checked_weight, has_quantized
from jaxkern._primitive import accum_dtype, arguments, named, with_standard_promotion
from jaxkern._primitive.explain import note

_OP = "linear"


@with_standard_promotion
def linear(
    x: ArrayLike,
    weight: WeightParts,
    bias: Parts | None = None,
    *,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    activation: str | Callable[..., ArrayLike] | None = None,
    residual: ArrayLike | None = None,
    transposed: bool = False,
    interleaved: bool = False,
    precision: lax.PrecisionLike = None,
    out_sharding: jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None = None,
) -> jax.Array:
    """`activation(rms_norm(x, norm) @ weight + bias) + residual`, where each part is optional.

    The weight and the bias are rounded to the dtype of `x`.

    Args:
      x: `[..., inputs]` floats.
      weight: `[inputs, outputs]`. A tuple, such as `(gate, up)` or `(q, k, v)`, is read as if it
        were joined along the outputs, and is not copied. Any part may be a `Quantized`.
      bias: `[outputs]`, or a tuple of its parts.
      norm: the `[inputs]` weight of an RMS norm. With None, `x` is not normalised.
      eps: that of the norm.
      activation: as for `moe`. A gated one halves the outputs.
      residual: floats with the result's shape.
      transposed: whether the weight is `[outputs, inputs]`.
      interleaved: whether a gated activation gets the even columns and the odd ones.
      precision: of a float32 matmul, as for `lax.dot`.
      out_sharding: that of each product on an Explicit mesh, if the inputs are sharded.

    Returns:
      `[..., outputs]` in the dtype of `x`, or of the residual if that is wider.

    >>> gate, up = jnp.array([[1.0, -1.0]]), jnp.array([[3.0, 4.0]])
    >>> jk.linear(jnp.ones(1), (gate, up), activation=lambda g, u: jax.nn.relu(g) * u).tolist()
    [3.0, 0.0]
    """
    x = arguments.floats(_OP, "x", x, min_rank=1)
    transposed = arguments.flag(_OP, "transposed", transposed)
    axis = 0 if transposed else 1
    parts = arguments.float_parts(_OP, "weight", weight, 2, axis, checked_weight)
    shape = arguments.joined_shape(parts, axis)
    if shape[1 - axis] != x.shape[-1]:
        sizes = f"outputs, {x.shape[-1]}" if transposed else f"{x.shape[-1]}, outputs"
        raise ValueError(f"{_OP}: weight must have shape ({sizes}), got {shape}")
    outputs = shape[axis]
    biases = [] if bias is None else arguments.float_parts(_OP, "bias", bias, 1, 0)
    if biases and (found := arguments.joined_shape(biases, 0)) != (outputs,):
        raise ValueError(f"{_OP}: bias must have shape {(outputs,)}, got {found}")

    interleaved = arguments.flag(_OP, "interleaved", interleaved)
    function, consts = None, list[jax.Array]()
    if activation is not None:
        function, consts = Activation.of(
            _OP, activation, interleaved, x, *jax.tree.leaves(parts), *biases
        )
        outputs, rest = divmod(outputs, function.arguments)
        if rest:
            raise ValueError(f"{_OP}: a gated activation needs an even number of outputs")
    elif interleaved:
        raise ValueError(f"{_OP}: interleaved=True needs a gated activation")
    residual = arguments.optional_floats(_OP, "residual", residual, (*x.shape[:-1], outputs))
    if norm is not None:
        norm = arguments.optional_floats(_OP, "norm", norm, x.shape[-1:])
        x = rms_norm(x, norm, eps=arguments.number(_OP, "eps", eps))
    options = function, transposed, arguments.precision(_OP, precision), out_sharding
    y = _linear(x, parts, biases, residual, consts, *options)
    return named(_OP, y) if has_quantized(*parts) else note(_OP, x, "XLA's matmul", named(_OP, y))


@functools.partial(jax.jit, static_argnums=(5, 6, 7, 8), inline=True)
def _linear(
    x: jax.Array,
    parts: list[Weight],
    biases: list[jax.Array],
    residual: jax.Array | None,
    consts: list[jax.Array],
    activation: Activation | None,
    transposed: bool,
    precision: lax.PrecisionLike,
    out_sharding: jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None,
) -> jax.Array:
    axes = ((x.ndim - 1,), (int(transposed),)), ((), ())

    def product(w: Weight) -> jax.Array:
        if not isinstance(w, Quantized):
            return lax.dot_general(x, w.astype(x.dtype), axes, precision, out_sharding=out_sharding)
        y = matmul(_OP, x, w, transposed, precision)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)

    products = list(map(product, parts))
    if biases:
        widths = [y.shape[-1] for y in products]
        if [b.size for b in biases] != widths:
            biases = list(lax.split(jnp.concatenate(biases), widths))
        products = [
            y + lax.broadcast_to_rank(b.astype(x.dtype), x.ndim)
            for y, b in zip(products, biases, strict=True)
        ]
    is_pair = len(products) == 2 and products[0].shape == products[1].shape
    if activation and activation.gating == "halves" and is_pair:
        y = activation(products, consts)
    else:
        y = jnp.concatenate(products, -1)
        y = activation.of_columns(y, consts) if activation else y
    if residual is None:
        return y.astype(x.dtype)
    dtype = jnp.result_type(x, residual)
    return (y.astype(accum_dtype(dtype)) + residual).astype(dtype)
