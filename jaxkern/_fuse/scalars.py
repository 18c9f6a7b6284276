"""Rules that work element by element. `lax::` is in the header fusion.h."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxkern._fuse.code import (
    Array,
    Code,
    Index,
    Unfit,
    kind_of,
    literal,
    scalar_type,
    stored_type,
)
from jaxkern._fuse.translate import element_rule, expansion

_SAME_IN_CUDA = (
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp2 expm1 log2 log1p cbrt rsqrt"
    " erf erfc lgamma floor ceil sinpi cospi"
)
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# For each primitive, its formula for each kind of first operand: bool, int, float or complex.
FORMULAS: dict[str, dict[str, str]] = {
    **{name: {"f": f"{name}({{0}})"} for name in _SAME_IN_CUDA.split()},
    **{name: {"bif": f"{{0}} {sign} {{1}}"} for name, sign in _COMPARISONS.items()},
    **{
        f"{name}_to": {"bif": f"lax::order({{0}}) {sign} lax::order({{1}})"}
        for name, sign in (("lt", "<"), ("le", "<="), ("eq", "=="))
    },
    "eq": {"bifck": "{0} == {1}"},
    "ne": {"bifck": "!({0} == {1})"},
    "add": {"fc": "{0} + {1}", "i": "lax::wrap({0}) + lax::wrap({1})"},
    "sub": {"fc": "{0} - {1}", "i": "lax::wrap({0}) - lax::wrap({1})"},
    "mul": {"fc": "{0} * {1}", "i": "lax::wrap({0}) * lax::wrap({1})"},
    "neg": {"fc": "-{0}", "i": "0 - lax::wrap({0})"},
    "div": {"fc": "{0} / {1}", "i": "lax::divide({0}, {1})"},
    "rem": {"f": "fmod({0}, {1})", "i": "lax::remainder({0}, {1})"},
    "square": {"fc": "{0} * {0}", "i": "lax::wrap({0}) * lax::wrap({0})"},
    "one_minus_square": {"f": "(1 - {0}) * (1 + {0})"},
    "abs": {
        "f": "fabs({0})",
        "i": "{0} < 0 ? 0 - lax::wrap({0}) : {0}",
        "c": "hypot({0}.x, {0}.y)",
    },
    "sign": {"if": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}"},
    "max": {"bif": "lax::maximum({0}, {1})"},
    "min": {"bif": "lax::minimum({0}, {1})"},
    "clamp": {"bif": "lax::minimum(lax::maximum({0}, {1}), {2})"},
    "and": {"bi": "{0} & {1}"},
    "or": {"bi": "{0} | {1}"},
    "xor": {"bi": "{0} ^ {1}"},
    "not": {"b": "!{0}", "i": "~{0}"},
    **{
        name: {"i": f"lax::{name}({{0}}, {{1}})"}
        for name in ("shift_left", "shift_right_logical", "shift_right_arithmetic")
    },
    "population_count": {"i": "__popcll(lax::bits({0}))"},
    "clz": {"i": "__clzll(lax::bits({0})) - (64 - 8 * sizeof({0}))"},
    "exp": {"f": "exp({0})", "c": "lax::exponential({0})"},
    "log": {"f": "log({0})", "c": "lax::logarithm({0})"},
    "sqrt": {"f": "sqrt({0})"},
    "pow": {"f": "pow({0}, decltype({0})({1}))"},
    "atan2": {"f": "atan2({0}, {1})"},
    "tanpi": {"f": "sinpi({0}) / cospi({0})"},
    "logistic": {"f": "1 / (1 + exp(-{0}))"},
    "erf_inv": {"f": "erfinv({0})"},
    "digamma": {"f": "lax::digamma({0})"},
    "is_finite": {"f": "isfinite({0})"},
    "real": {"c": "{0}.x"},
    "imag": {"c": "{0}.y"},
    "conj": {"c": "{{{0}.x, -{0}.y}}"},
    "complex": {"f": "{{{0}, {1}}}"},
}
FORMULAS["add_any"] = FORMULAS["add"]


def apply(code: Code, name: str, given: Any, dtype: Any, *scalars: str) -> str:
    """The primitive `name` on scalars, of which the first has the dtype `given`."""
    for kinds, formula in FORMULAS[name].items():
        if kind_of(given) in kinds:
            return code.scalar(dtype, formula.format(*scalars))
    raise Unfit(f"fuse has no rule for it on {given}")


def _at(x: Array, index: Index) -> str:
    return x[index if x.shape else ()]


@element_rule(*FORMULAS)
def _by_formula(eqn: Any, index: Index, *operands: Array) -> str:
    code, dtype, given = operands[0].code, eqn.outvars[0].aval.dtype, operands[0].dtype
    scalars = [_at(x, index) for x in operands]
    if eqn.params.get("out_dtype"):
        scalars = [convert(code, s, x.dtype, dtype) for s, x in zip(scalars, operands, strict=True)]
        given = dtype
    return apply(code, eqn.primitive.name, given, dtype, *scalars)


def convert(code: Code, scalar: str, given: Any, dtype: Any) -> str:
    kinds, cpp = kind_of(given) + kind_of(dtype), scalar_type(dtype)
    if given == dtype:
        return scalar
    if kinds == "cc":
        return code.scalar(dtype, f"{cpp}({scalar}.x, {scalar}.y)")
    if kinds == "cb":
        return code.scalar(dtype, f"{scalar}.x != 0 || {scalar}.y != 0")
    real = f"{scalar}.x" if kinds[0] == "c" else scalar
    saturates = kinds in ("fi", "ci")
    return code.scalar(dtype, f"lax::saturate<{cpp}>({real})" if saturates else f"{cpp}({real})")


@element_rule("convert_element_type")
def _convert(eqn: Any, index: Index, x: Array) -> str:
    return convert(x.code, x[index], x.dtype, eqn.outvars[0].aval.dtype)


@element_rule("bitcast_convert_type")
def _bitcast(eqn: Any, index: Index, x: Array) -> str:
    dtype = eqn.outvars[0].aval.dtype
    if dtype.itemsize != x.dtype.itemsize:
        raise Unfit("fuse casts bits only between types of one size")
    cast = f"lax::bit_cast<{stored_type(dtype)}>({stored_type(x.dtype)}({x[index]}))"
    return x.code.named(scalar_type(dtype), f"{scalar_type(dtype)}({cast})")


@element_rule("select_n")
def _select(eqn: Any, index: Index, which: Array, *cases: Array) -> str:
    choices = "".join(
        f"{_at(which, index)} <= {i} ? {x[index]} : " for i, x in enumerate(cases[:-1])
    )
    return which.code.named(scalar_type(cases[0].dtype), choices + cases[-1][index])


@element_rule("round")
def _round(eqn: Any, index: Index, x: Array) -> str:
    to_even = eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return x.code.scalar(x.dtype, f"{'rint' if to_even else 'round'}({x[index]})")


@element_rule("integer_pow")
def _integer_power(eqn: Any, index: Index, x: Array) -> str:
    def combine(name: str, a: str, b: str) -> str:
        return apply(x.code, name, x.dtype, x.dtype, a, b)

    power, one = eqn.params["y"], literal(1, x.dtype)
    squares = [x[index]]
    while 1 << len(squares) <= abs(power):
        squares.append(combine("mul", squares[-1], squares[-1]))
    factors = [square for bit, square in enumerate(squares) if abs(power) >> bit & 1]
    product = functools.reduce(functools.partial(combine, "mul"), factors or [one])
    return combine("div", one, product) if power < 0 else product


@element_rule("reduce_precision")
def _reduce_precision(eqn: Any, index: Index, x: Array) -> str:
    """`jax.checkpoint` asks for a type's own precision, to keep XLA from holding more."""
    own = jnp.finfo(x.dtype)
    if eqn.params["exponent_bits"] < own.nexp or eqn.params["mantissa_bits"] < own.nmant:
        raise Unfit("fuse has no rule for this primitive")
    return x[index]


@expansion("nextafter")
def _next_after(params: Any, x: Any, toward: Any) -> Any:
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    moved = lax.bitcast_convert_type(
        jnp.where((toward > x) == (x > 0), bits + 1, bits - 1), x.dtype
    )
    least = jnp.finfo(x.dtype).smallest_subnormal
    moved = jnp.where(x == 0, jnp.where(toward > 0, least, -least), moved)
    return jnp.where(
        jnp.isnan(x) | jnp.isnan(toward), jnp.nan, jnp.where(x == toward, toward, moved)
    )


@expansion("polynomial")
def _by_horners_rule(params: Any, x: Any, *coefficients: Any) -> Any:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


expansion("fma", "fmuladd")(lambda params, a, b, c: a * b + c)
expansion("asinpi")(lambda params, x: lax.asin(x) / math.pi)
expansion("acospi")(lambda params, x: lax.acos(x) / math.pi)
expansion("atanpi")(lambda params, x: lax.atan(x) / math.pi)
expansion("atan2pi")(lambda params, y, x: lax.atan2(y, x) / math.pi)
expansion("exp2m1")(
    lambda params, x: jnp.where(abs(x) < 1, lax.expm1(x * math.log(2)), lax.exp2(x) - 1)
)
expansion("log2p1")(lambda params, x: lax.log1p(x) / math.log(2))
