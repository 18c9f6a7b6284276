"""Rules that work element by element."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._fuse import arrays, cpp
from jaxkern._fuse.arrays import Array
from jaxkern._fuse.builder import Builder, Indices
from jaxkern._fuse.cost import instructions_of
from jaxkern._fuse.graph import Node
from jaxkern._fuse.ir import BOOL, Constant, Scalar
from jaxkern._fuse.lowering import Lowering, element_rule, rule

_elementwise = functools.partial(element_rule, keeps_offsets=True, repeats_operands=True)
_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)


def _at(x: Array, indices: Indices) -> Scalar:
    return x[indices if x.shape else ()]


def _operand_dtype(node: Node) -> np.dtype:
    return node.outputs[0].dtype if node.params.get("out_dtype") else node.inputs[0].dtype


def _check_formula(node: Node) -> str | None:
    dtype = _operand_dtype(node)
    return None if cpp.formula(node.name, dtype) else f"fuse has no rule for it on {dtype}"


def _by_formula(builder: Builder, node: Node, indices: Indices, *operands: Array) -> Scalar:
    dtype = node.outputs[0].dtype
    scalars = [_at(x, indices) for x in operands]
    if node.params.get("out_dtype"):
        scalars = [builder.convert(x, dtype) for x in scalars]
    return builder.compute(node.name, dtype, *scalars)


for _name in cpp.PRIMITIVES:
    _elementwise(_name, cost=instructions_of(_name), check=_check_formula)(_by_formula)


@_elementwise("convert_element_type", cost=1)
def _convert(builder: Builder, node: Node, indices: Indices, x: Array) -> Scalar:
    return builder.convert(x[indices], node.outputs[0].dtype)


def _check_bitcast(node: Node) -> str | None:
    same_size = node.inputs[0].dtype.itemsize == node.outputs[0].dtype.itemsize
    return None if same_size else "fuse casts bits only between types of one size"


@_elementwise("bitcast_convert_type", check=_check_bitcast)
def _bitcast(builder: Builder, node: Node, indices: Indices, x: Array) -> Scalar:
    return builder.compute("bitcast", node.outputs[0].dtype, x[indices])


@_elementwise("select_n", cost=1)
def _select(builder: Builder, node: Node, indices: Indices, which: Array, *cases: Array) -> Scalar:
    number = _at(which, indices)
    if isinstance(number, Constant):
        return cases[min(max(int(number.value), 0), len(cases) - 1)][indices]
    chosen = cases[0][indices]
    for i, case in enumerate(cases[1:], 1):
        is_reached: Scalar = number
        if number.dtype != BOOL:
            is_reached = builder.compute("ge", BOOL, number, Constant.of(i, number.dtype))
        chosen = builder.select(is_reached, case[indices], chosen)
    return chosen


@_elementwise("round", cost=1)
def _round(builder: Builder, node: Node, indices: Indices, x: Array) -> Scalar:
    to_even = node.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return builder.compute("round_to_even" if to_even else "round_away", x.dtype, x[indices])


@_elementwise("integer_pow", cost=2)
def _integer_power(builder: Builder, node: Node, indices: Indices, x: Array) -> Scalar:
    power, one = node.params["y"], Constant.of(1, x.dtype)
    product: Scalar = one
    square = x[indices]
    for bit in range(abs(power).bit_length()):
        if bit:
            square = builder.compute("mul", x.dtype, square, square)
        if abs(power) >> bit & 1:
            product = builder.compute("mul", x.dtype, product, square)
    return builder.compute("div", x.dtype, one, product) if power < 0 else product


def _check_precision(node: Node) -> str | None:
    own = jnp.finfo(node.inputs[0].dtype)
    rounds = node.params["exponent_bits"] < own.nexp or node.params["mantissa_bits"] < own.nmant
    return "fuse does not round to fewer bits" if rounds else None


@rule("reduce_precision", check=_check_precision)
def _reduce_precision(lowering: Lowering, node: Node, x: Array) -> list[Array]:
    """`jax.checkpoint` asks for a type's own precision, to keep XLA from holding more."""
    return [x]


@element_rule("random_wrap", cost=2)
def _wrap_key(builder: Builder, node: Node, indices: Indices, words: Array) -> Scalar:
    return builder.compute("join_words", _UINT64, words[*indices, 0], words[*indices, 1])


@element_rule("random_unwrap", cost=1)
def _unwrap_key(builder: Builder, node: Node, indices: Indices, keys: Array) -> Scalar:
    high, low = _words(builder, keys[indices[:-1]])
    return builder.select(builder.in_range(indices[-1], 1), high, low)


@rule("threefry2x32")
def _threefry(lowering: Lowering, node: Node, *operands: Array) -> list[Array]:
    builder = lowering.builder

    def word(which: int, indices: Indices) -> Scalar:
        both = builder.compute("threefry", _UINT64, *(_at(x, indices) for x in operands))
        return _words(builder, both)[which]

    # Each word bears half of the cost, since they are nearly always used together.
    cost = instructions_of(node.name) // 2
    return [
        arrays.lazy(output, functools.partial(word, i), operands, cost, keeps_offsets=True)
        for i, output in enumerate(node.outputs)
    ]


def _words(builder: Builder, x: Scalar) -> tuple[Scalar, Scalar]:
    return builder.compute("high_word", _UINT32, x), builder.convert(x, _UINT32)
