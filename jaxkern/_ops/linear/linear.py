"""A linear layer, with the norm before it and the activation and the residual after it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._ops.experts.activation import Activation
from jaxkern._ops.experts.fp8_rounding import FP8, as_operand, or_precision
from jaxkern._ops.experts.moe import Parts, WeightParts
from jaxkern._ops.linear import few_rows, fp8_layer, weights
from jaxkern._ops.norm.norm import rms_norm
from jaxkern._ops.quantized.matmul import matmul
from jaxkern._ops.quantized.quantized import (
    Quantized,
    Weight,
    checked_weight,
    has_quantized,
)
from jaxkern._primitive import Problem, accum_dtype, arguments, named, with_standard_promotion
from jaxkern._primitive.explain import note
from jaxkern._primitive.shortcut import Shortcut, may_take_shortcut

_OP = "linear"
MAX_ROWS, _MAX_QUANTIZED_ROWS = 64, 128  # With more, a layer gains little from being one launch.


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
      precision: of a float32 matmul, as for `lax.dot`. Or "fp8", which rounds both operands to
        E4M3 in every pass.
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
    norm = arguments.optional_floats(_OP, "norm", norm, x.shape[-1:])
    eps = 0.0 if norm is None else arguments.number(_OP, "eps", eps)
    options = Options(eps, function, transposed, or_precision(_OP, precision), out_sharding)
    rows = {"x": x} if residual is None else {"x": x, "y": residual}
    return _linear(rows, Weights(parts, biases, norm, consts), options)


@dataclasses.dataclass(frozen=True)
class Options:
    eps: float
    activation: Activation | None
    transposed: bool
    precision: lax.PrecisionLike
    out_sharding: jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None


class Weights(NamedTuple):
    parts: list[Weight]
    biases: list[jax.Array]
    norm: jax.Array | None
    consts: list[jax.Array]  # The arrays that the activation closes over.


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _linear(rows: dict[str, jax.Array], given: Weights, options: Options) -> jax.Array:
    """`rows` has x, and as "y" any residual."""
    x, parts = rows["x"], given.parts
    biases = weights.matching_biases(given.biases, parts, options.transposed)
    given = given._replace(biases=[b.astype(x.dtype) for b in biases])
    max_rows = _MAX_QUANTIZED_ROWS if has_quantized(*parts) else MAX_ROWS
    if not (
        options.precision != FP8
        and may_take_shortcut(rows, given)
        and math.prod(x.shape[:-1]) <= max_rows
        and not (given.consts or options.out_sharding)
        and jnp.result_type(*rows.values()).itemsize <= 4
        and weights.suit(parts, options.transposed, options.activation, x.dtype)
    ):
        return _general(rows, given, options)
    width = sum(w.shape[not options.transposed] for w in parts)
    width //= options.activation.arguments if options.activation else 1
    result = jax.ShapeDtypeStruct((*x.shape[:-1], width), jnp.result_type(*rows.values()))
    return _FEW_ROWS(rows, given, (options,), result, max_rows)


def _general(rows: dict[str, jax.Array], given: Weights, options: Options) -> jax.Array:
    x = rows["x"] if given.norm is None else rms_norm(rows["x"], given.norm, eps=options.eps)
    y, activation = None, options.activation
    if options.precision == FP8:
        given = given._replace(parts=list(map(as_operand, given.parts)))
        parts = [w.astype(x.dtype) for w in given.parts if not isinstance(w, Quantized)]
        has_extras = given.biases or given.consts or options.out_sharding
        if activation and not (has_extras or has_quantized(*given.parts)):
            y = fp8_layer.activated(x, parts, options.transposed, activation)
    y = _activated(x, given, options) if y is None else y
    if "y" not in rows:
        return named(_OP, y.astype(x.dtype))
    dtype = jnp.result_type(x, rows["y"])
    return named(_OP, (y.astype(accum_dtype(dtype)) + rows["y"]).astype(dtype))


def _activated(x: jax.Array, given: Weights, options: Options) -> jax.Array:
    activation, out_sharding = options.activation, options.out_sharding
    axes = ((x.ndim - 1,), (int(options.transposed),)), ((), ())

    def product(w: Weight) -> jax.Array:
        if isinstance(w, Quantized):
            y = matmul(_OP, x, w, options.transposed, options.precision)
        elif options.precision == FP8:
            y = fp8_layer.product(x, w.astype(x.dtype), options.transposed)
        else:
            w = w.astype(x.dtype)
            y = lax.dot_general(x, w, axes, options.precision, out_sharding=out_sharding)
            return note(_OP, x, "XLA's matmul", y)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)

    products = list(map(product, given.parts))
    for i, bias in enumerate(given.biases):
        products[i] += lax.broadcast_to_rank(bias, x.ndim)
    is_pair = len(products) == 2 and products[0].shape == products[1].shape
    if activation and activation.gating == "halves" and is_pair:
        return activation(products, given.consts)
    y = jnp.concatenate(products, -1)
    return activation.of_columns(y, given.consts) if activation else y


def _in_one_launch(
    problem: Problem, rows: dict[str, jax.Array], given: Weights, options: Options
) -> list[jax.Array]:
    x, norm, residual = rows["x"], given.norm, rows.get("y")
    dtype = jnp.result_type(*rows.values())
    if norm is not None and x.dtype != jnp.bfloat16:  # Before it is scaled, float16 may overflow.
        x, norm = rms_norm(x, norm, eps=options.eps), None
    if norm is not None and norm.dtype != x.dtype:
        norm = norm.astype(jnp.float32)
    parts = weights.as_parts(given.parts, given.biases, options.transposed)
    extras = few_rows.Extras(norm, options.eps, options.activation)
    has_halves = options.activation and options.activation.gating == "halves"
    if residual is not None and (len(parts) == 1 or has_halves):
        extras = dataclasses.replace(extras, residual=residual.astype(dtype)[None, None])
    results = few_rows.multiply(problem, x[None, None], parts, extras, dtype)
    blocks = [y.reshape(len(x), -1).astype(dtype) for y in results]
    if residual is not None and extras.residual is None:
        return [jnp.hstack(blocks) + residual]
    return blocks


_FEW_ROWS = Shortcut(_OP, _general, _in_one_launch, weights.check)
