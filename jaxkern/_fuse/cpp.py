"""How types, constants and scalar operations are spelled. The functions are in jaxkern/fuse/*.h."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkern._jit.launch import cpp_type

_SAME_IN_CUDA = (
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp2 expm1 log2 log1p cbrt rsqrt"
    " erf erfc lgamma floor ceil sinpi cospi"
)
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# Each has a loop, and takes this many operands.
SPECIAL_FUNCTIONS = {
    "digamma": 1,
    "bessel_i0e": 1,
    "bessel_i1e": 1,
    "igamma": 2,
    "igammac": 2,
    "igamma_grad_a": 2,
    "random_gamma_grad": 2,
    "polygamma": 2,
    "zeta": 2,
    "regularized_incomplete_beta": 3,
}

# For each of JAX's elementwise primitives, its formula for each kind of first operand.
PRIMITIVES: dict[str, dict[str, str]] = {
    **{name: {"f": f"{name}({{0}})"} for name in _SAME_IN_CUDA.split()},
    **{
        name: {"f": f"lax::{name}({', '.join(['{}'] * count)})"}
        for name, count in SPECIAL_FUNCTIONS.items()
    },
    **{name: {"bif": f"{{0}} {sign} {{1}}"} for name, sign in _COMPARISONS.items()},
    **{
        f"{name}_to": {"bif": f"lax::order({{0}}) {sign} lax::order({{1}})"}
        for name, sign in (("lt", "<"), ("le", "<="), ("eq", "=="))
    },
    "eq": {"bifc": "{0} == {1}"},
    "ne": {"bifc": "!({0} == {1})"},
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
    "pow": {"f": "pow({0}, {type}({1}))", "c": "lax::power({0}, {type}({1}))"},
    "atan2": {"f": "atan2({0}, {1})"},
    "tanpi": {"f": "sinpi({0}) / cospi({0})"},
    "logistic": {"f": "1 / (1 + exp(-{0}))"},
    "erf_inv": {"f": "erfinv({0})"},
    "is_finite": {"f": "isfinite({0})"},
    "real": {"c": "{0}.x"},
    "imag": {"c": "{0}.y"},
    "conj": {"c": "{{{0}.x, -{0}.y}}"},
    "complex": {"f": "{{{0}, {1}}}"},
}

# The operations of the IR. `convert` and `bitcast` depend on two types, and have functions below.
FORMULAS = PRIMITIVES | {
    "select": {"b": "{0} ? {1} : {2}"},
    "round_to_even": {"f": "rint({0})"},
    "round_away": {"f": "round({0})"},
    "logaddexp": {"f": "lax::logaddexp({0}, {1})"},
    "add_unfused": {"fc": "lax::add_unfused({0}, {1})", "i": PRIMITIVES["add"]["i"]},
    "threefry": {"i": "lax::threefry({0}, {1}, {2}, {3})"},
    "join_words": {"i": "uint64_t({0}) << 32 | {1}"},
    "high_word": {"i": "{0} >> 32"},
    "shuffle_xor": {"bifc": "fuse::shuffle_xor({mask}, {0}, {1})"},
    "index": {"i": "{0}"},
    "index_of": {"i": "{0}"},
    "narrow": {"i": "{0}"},
    "clamp_index_of": {"i": "lax::clip({0}, {1})"},
    "in_range": {"i": "lax::in_range({0}, {1})"},
    "quotient": {"i": "unsigned({0}) / {1}"},
    "remainder": {"i": "unsigned({0}) % {1}"},
}


@functools.cache
def kind_of(dtype: np.dtype) -> str:
    """b, i, f or c."""
    if jnp.issubdtype(dtype, jnp.floating):
        return "f"
    return dtype.kind.replace("u", "i")


def formula(op: str, operand_dtype: np.dtype) -> str | None:
    kind = kind_of(operand_dtype)
    return next((text for kinds, text in FORMULAS[op].items() if kind in kinds), None)


@functools.cache
def stored_type(dtype: np.dtype) -> str:
    """Raises TypeError if a kernel has no such type."""
    if dtype.kind == "c":
        return f"lax::Complex<{cpp_type(jnp.finfo(dtype).dtype)}>"
    return cpp_type(dtype)


def is_half(dtype: np.dtype) -> bool:
    return kind_of(dtype) == "f" and dtype.itemsize == 2


def scalar_type(dtype: np.dtype) -> str:
    """16-bit floats are held as floats, and rounded after each operation."""
    return "float" if is_half(dtype) else stored_type(dtype)


def literal(value: Any, dtype: np.dtype) -> str:
    if kind_of(dtype) == "c":
        parts = (literal(part, part.dtype) for part in (value.real, value.imag))
        return f"{scalar_type(dtype)}({', '.join(parts)})"
    if kind_of(dtype) != "f":
        digits = int(value) if abs(int(value)) < 2**31 else f"{int(value) % 2**64}ull"
        return f"{scalar_type(dtype)}({digits})"
    number = float(value)
    if math.isfinite(number):
        return f"({number.hex()}{'f' * (dtype.itemsize < 8)})"
    name = "NAN" if math.isnan(number) else "INFINITY"
    return f"{scalar_type(dtype)}({'-' * (number < 0)}{name})"


def table(name: str, contents: Any, dtype: np.dtype) -> str:
    values = ", ".join(literal(x, dtype) for x in contents.flat)
    return f"__device__ const {scalar_type(dtype)} {name}[] = {{{values}}};"


def convert(x: str, source: np.dtype, target: np.dtype) -> str:
    kinds = kind_of(source) + kind_of(target)
    if kinds == "cc":
        return f"{scalar_type(target)}({x}.x, {x}.y)"
    if kinds == "cb":
        return f"{x}.x != 0 || {x}.y != 0"
    real = f"{x}.x" if kind_of(source) == "c" else x
    if kinds in ("fi", "ci"):
        return f"lax::saturate<{scalar_type(target)}>({real})"
    return f"{scalar_type(target)}({real})"


def bitcast(x: str, source: np.dtype, target: np.dtype) -> str:
    bits = f"lax::bit_cast<{stored_type(target)}>({stored_type(source)}({x}))"
    return f"{scalar_type(target)}({bits})"
