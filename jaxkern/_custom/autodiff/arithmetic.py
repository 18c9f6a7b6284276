"""PTX's arithmetic as statements: the C++ for each instruction, and its derivatives."""

import math
import re
from collections.abc import Callable, Sequence

from jaxkern._custom.autodiff.builder import ADD, SUBTRACT, Builder, bits_of, opaque_terms
from jaxkern._custom.autodiff.ir import Term, Value

_TYPE = re.compile(r"[bsuf](8|16|32|64)|bf16|b?f16x2|pred")
_LN2, _LN10, _ROOT_PI = math.log(2), math.log(10), math.sqrt(math.pi)
_SHARES = "share_of({r}, {0}, {1})", "share_of({r}, {1}, {0})"

# The value, and the partial derivative by each operand. `T` is the type that they are computed in.
_FLOAT = {
    "add": ("add({0}, {1})", None, None),
    "sub": ("add({0}, -{1})", None, "-1"),
    "mul": ("multiply({0}, {1})", "{1}", "{0}"),
    "fma": ("fma({0}, {1}, {2})", "{1}", "{0}", None),
    "mad": ("fma({0}, {1}, {2})", "{1}", "{0}", None),
    "div": ("{0} / {1}", "1 / {1}", "-{r} / {1}"),
    "rcp": ("1 / {0}", "-{r} * {r}"),
    "neg": ("-{0}", "-1"),
    "abs": ("fabs({0})", "{0} >= 0 ? 1 : -1"),
    "min": ("fmin({0}, {1})", *_SHARES),
    "max": ("fmax({0}, {1})", *_SHARES),
    "copysign": ("copysign({1}, {0})", "0", "signbit({0}) == signbit({1}) ? 1 : -1"),
    "sqrt": ("sqrt({0})", "T(0.5) / {r}"),
    "rsqrt": ("rsqrt({0})", "T(-0.5) * {r} * {r} * {r}"),
    "ex2": ("exp2({0})", f"T({_LN2}) * {{r}}"),
    "lg2": ("__log2f({0})", f"T({1 / _LN2}) / {{0}}"),
    "sin": ("__sinf({0})", "__cosf({0})"),
    "cos": ("__cosf({0})", "-__sinf({0})"),
    "tanh": ("tanh({0})", "1 - {r} * {r}"),
}
# The functions that include/jaxkern/autodiff/opaque_math.h keeps as calls.
FUNCTIONS = {
    "exp": ["{r}"],
    "exp2": [f"T({_LN2}) * {{r}}"],
    "exp10": [f"T({_LN10}) * {{r}}"],
    "expm1": ["{r} + 1"],
    "log": ["1 / {0}"],
    "log2": [f"T({1 / _LN2}) / {{0}}"],
    "log10": [f"T({1 / _LN10}) / {{0}}"],
    "log1p": ["1 / (1 + {0})"],
    "sin": ["cos({0})"],
    "cos": ["-sin({0})"],
    "tan": ["1 + {r} * {r}"],
    "sinpi": [f"T({math.pi}) * cospi({{0}})"],
    "cospi": [f"T({-math.pi}) * sinpi({{0}})"],
    "asin": ["rsqrt((1 - {0}) * (1 + {0}))"],
    "acos": ["-rsqrt((1 - {0}) * (1 + {0}))"],
    "atan": ["1 / (1 + {0} * {0})"],
    "sinh": ["cosh({0})"],
    "cosh": ["sinh({0})"],
    "tanh": ["(1 - {r}) * (1 + {r})"],
    "asinh": ["1 / hypot({0}, T(1))"],
    "acosh": ["rsqrt(({0} - 1) * ({0} + 1))"],
    "atanh": ["1 / ((1 - {0}) * (1 + {0}))"],
    "cbrt": ["1 / (3 * {r} * {r})"],
    "rcbrt": ["-{r} / (3 * {0})"],
    "erf": [f"T({2 / _ROOT_PI}) * exp(-{{0}} * {{0}})"],
    "erfc": [f"T({-2 / _ROOT_PI}) * exp(-{{0}} * {{0}})"],
    "erfcx": [f"2 * {{0}} * {{r}} - T({2 / _ROOT_PI})"],
    "erfinv": [f"T({_ROOT_PI / 2}) * exp({{r}} * {{r}})"],
    "erfcinv": [f"T({-_ROOT_PI / 2}) * exp({{r}} * {{r}})"],
    "normcdf": [f"T({math.tau**-0.5}) * exp(-{{0}} * {{0}} / 2)"],
    "normcdfinv": [f"T({math.tau**0.5}) * exp({{r}} * {{r}} / 2)"],
    "lgamma": ["digamma({0})"],
    "tgamma": ["{r} * digamma({0})"],
    "round": ["0"],
    "pow": ["{1} == 0 ? 0 : {1} * pow({0}, {1} - 1)", "{0} == 0 ? 0 : {r} * log({0})"],
    "atan2": ["{1} / ({0} * {0} + {1} * {1})", "-{0} / ({0} * {0} + {1} * {1})"],
    "hypot": ["{r} == 0 ? 0 : {0} / {r}", "{r} == 0 ? 0 : {1} / {r}"],
    "fmod": ["1", "round(({r} - {0}) / {1})"],
    "remainder": ["1", "round(({r} - {0}) / {1})"],
}
_INTEGER = {
    "add": ADD,
    "sub": SUBTRACT,
    "neg": "0 - {0}",
    "abs": "{0} < 0 ? 0 - U({0}) : U({0})",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} < {1} ? {1} : {0}",
    "not": "~{0}",
    "cnot": "!{0}",
    "brev": "bit_reverse({0})",
    "mul.lo": "U({0}) * 1u * U({1})",
    "mad.lo": "U({0}) * 1u * U({1}) + U({2})",
    "mul.hi": "high_product({0}, {1})",
    "mad.hi": "high_product({0}, {1}) + U({2})",
    "mul24.lo": "low_product24({0}, {1})",
    "mad24.lo": "low_product24({0}, {1}) + U({2})",
    "shf.l.wrap": "(u64({1}) << 32 | {0}) << ({2} & 31) >> 32",
    "shf.r.wrap": "(u64({1}) << 32 | {0}) >> ({2} & 31)",
}
_COUNTS = {"popc": "__popcll({0})", "clz": "__clzll({0}) - 64 + 8 * sizeof(U)"}
_COMPARISONS = {
    **{"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"lo": "<", "ls": "<=", "hi": ">", "hs": ">="},
}
_UNORDERED = "({0} != {0} || {1} != {1})"
_TESTS = {"finite": "isfinite({0})", "infinite": "isinf({0})", "notanumber": "isnan({0})"}
_LOGIC = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_DIRECTIONS = {"rz": "rz", "rm": "rd", "rp": "ru"}
_KNOWN_MODIFIERS = ("rn", *_DIRECTIONS, "ftz", "approx", "full", "sat", "relu", "NaN")
_IN_INTRINSICS = {"f16": "half", "bf16": "bfloat16", "f32": "float", "f64": "double"}

Read = Callable[[int, str], Value]  # The source operand at a position, as a type.


def is_float(type_name: str) -> bool:
    return type_name.startswith(("f", "bf"))


def types_of(modifiers: Sequence[str]) -> list[str]:
    """Untyped bits are unsigned."""
    return [re.sub(r"^b(?=\d)", "u", word) for word in modifiers if _TYPE.fullmatch(word)]


def call(builder: Builder, name: str, type_name: str, *operands: Value) -> Value:
    arguments = ", ".join(f"{{{i}}}" for i in range(len(operands)))
    return _float(builder, type_name, (f"{name}({arguments})", *FUNCTIONS[name]), *operands)


def translate(
    builder: Builder, op: str, modifiers: Sequence[str], read: Read, count: int
) -> Value | None:
    """The result of an instruction with `count` sources, or None if it is not known."""
    if not (types := types_of(modifiers)):
        return None
    own = types[-1]
    if op == "cvt":
        return _convert(builder, modifiers, types, read) if len(types) == 2 else None
    if own.endswith("x2"):
        scalar = [word.removesuffix("x2") for word in modifiers]

        def half(slot: int) -> Value | None:
            return translate(
                builder, op, scalar, lambda i, _: builder.slot_of(read(i, own), slot), count
            )

        low, high = half(0), half(1)
        return builder.pack([low, high]) if low and high and low.bits == 16 else None
    if op == "selp":
        return builder.select(read(2, "pred"), read(0, own), read(1, own))
    if op in ("setp", "set"):
        return _compare(builder, modifiers, types, read)
    if op == "testp" and modifiers[0] in _TESTS:
        return builder.integer(_TESTS[modifiers[0]], [own, "pred"], read(0, own))
    if is_float(own):
        return _of_floats(builder, op, modifiers, own, [read(i, own) for i in range(count)])
    return _of_integers(builder, op, modifiers, own, read, count)


def _float(
    builder: Builder, type_name: str, formula: Sequence[str | None], *operands: Value
) -> Value:
    template, *factors = formula
    slot, scalar = bits_of(type_name) // 16 - 1, "double" if type_name == "f64" else "float"
    terms = [
        Term(slot, i, slot, factor and factor.replace("T(", f"{scalar}("))
        for i, factor in enumerate(factors)
        if factor != "0"
    ]
    return builder.compute(str(template), [type_name] * (len(operands) + 1), *operands, terms=terms)


def _of_floats(
    builder: Builder, op: str, modifiers: Sequence[str], own: str, operands: Sequence[Value]
) -> Value | None:
    if op not in _FLOAT or len(operands) != len(_FLOAT[op]) - 1 or not _are_known(modifiers):
        return None
    value, *partials = _FLOAT[op]
    if op == "div" and "approx" in modifiers:
        value, *partials = "__fdividef({0}, {1})", "__fdividef(1, {1})", "__fdividef(-{r}, {1})"
    if "NaN" in modifiers:
        value = f"{_UNORDERED} ? {{0}} + {{1}} : {value}"
    if _directed(modifiers):
        return None
    return _clamped(builder, modifiers, own, _float(builder, own, (value, *partials), *operands))


def _are_known(modifiers: Sequence[str]) -> bool:
    """Any other modifier, such as `satfinite` or `xorsign`, changes what is computed."""
    return all(
        _TYPE.fullmatch(word) or word in (*_KNOWN_MODIFIERS, *_ROUNDINGS) for word in modifiers
    )


def _directed(modifiers: Sequence[str]) -> str | None:
    """The suffix of CUDA's intrinsics for a rounding that is not to the nearest."""
    return next((suffix for word, suffix in _DIRECTIONS.items() if word in modifiers), None)


def _clamped(builder: Builder, modifiers: Sequence[str], own: str, x: Value) -> Value:
    if "sat" in modifiers:
        slope = "{0} == 0 || {0} == 1 ? 0.5 : {0} == {r}"
        return _float(builder, own, ("{0} > 0 ? {0} < 1 ? {0} : 1 : 0", slope), x)
    if "relu" in modifiers:
        return _float(builder, own, ("{0} < 0 ? 0 : {0}", "{0} == 0 ? 0.5 : {0} > 0"), x)
    return x


def _compare(builder: Builder, modifiers: Sequence[str], types: Sequence[str], read: Read) -> Value:
    name, own = modifiers[0], types[-1]
    if name in ("nan", "num"):
        template = "!" * (name == "num") + _UNORDERED
    else:
        template = (
            f"{{0}} {_COMPARISONS[name[:2]]} {{1}}"
            if name[:2] != "ne"
            else "{0} < {1} || {0} > {1}"
        )
        template += f" || {_UNORDERED}" * name.endswith("u")
    result = builder.integer(template, [own, own, "pred"], read(0, own), read(1, own))
    if modifiers[1] in _LOGIC:
        result = builder.integer(_LOGIC[modifiers[1]], ["pred"] * 3, result, read(2, "pred"))
    if len(types) == 1:
        return result
    return builder.integer("{0}" if is_float(types[0]) else "-{0}", ["pred", types[0]], result)


def _convert(
    builder: Builder, modifiers: Sequence[str], types: Sequence[str], read: Read
) -> Value | None:
    to, source = types
    if not _are_known(modifiers) or source.endswith("x2"):
        return None
    if to.endswith("x2"):
        halves = [to.removesuffix("x2"), source]
        high = _convert(builder, modifiers, halves, read)
        low = _convert(builder, modifiers, halves, lambda _, type_name: read(1, type_name))
        return builder.pack([low, high]) if low and high else None
    x = read(0, source)
    rounding = next((_ROUNDINGS[word] for word in modifiers if word in _ROUNDINGS), None)
    if not is_float(source) and not is_float(to):
        if "sat" in modifiers:
            return None
        width = int(to[1:])
        if width >= int(source[1:]):
            return builder.resize(x, source, bits_of(to))
        return builder.resize(x, to, bits_of(to))
    if not is_float(to):
        return builder.compute(f"saturated<{to}>({rounding}({{0}}))", [source, to], x)
    template = f"{rounding}({{0}})" if rounding else "{0}"
    if suffix := _directed(modifiers):
        # Rounding twice in one direction is the same as rounding once.
        wide = "f64" if to == "f64" else "f32"
        if not is_float(source) or source == "f64" != to:
            name = _IN_INTRINSICS.get(source) or ("ull" if source[0] == "u" else "ll")
            template = f"__{name}2{_IN_INTRINSICS[wide]}_{suffix}({template})"
        if to != wide:
            template = f"__float2{_IN_INTRINSICS[to]}_{suffix}({template})"
    has_slope = is_float(source) and not rounding
    terms = [Term(bits_of(to) // 16 - 1, 0, bits_of(source) // 16 - 1)] * has_slope
    return _clamped(builder, modifiers, to, builder.compute(template, [source, to], x, terms=terms))


def _of_integers(
    builder: Builder, op: str, modifiers: Sequence[str], own: str, read: Read, count: int
) -> Value | None:
    if own == "pred":
        template = _LOGIC.get(op) or {"not": "!{0}"}.get(op)
        operands = [read(i, own) for i in range(count)]
        return builder.integer(template, ["pred"] * (count + 1), *operands) if template else None
    name, bits = ".".join([op, *modifiers[:-1]]), bits_of(own)
    unsigned = f"u{bits}"
    if name in ("mul.wide", "mad.wide"):
        wide = f"{own[0]}{2 * bits}"
        types = [own, own, wide][:count]
        template = f"{wide}({{0}}) * {{1}}" + " + {2}" * (op == "mad")
        return builder.integer(template, [*types, wide], *map(read, range(count), types))
    if name in ("shl", "shr"):
        return _shift(builder, name, own, read(0, own), read(1, "u32"))
    if name in ("bfe", "bfi"):
        types = [*[own] * (count - 2), "u32", "u32"]
        return _bit_field(builder, name, types, [read(i, t) for i, t in enumerate(types)])
    operands = [read(i, own) for i in range(count)]
    if name in _LOGIC:
        return _bitwise(builder, name, unsigned, *operands)
    if name == "prmt":
        return _permute(builder, *operands)
    if name in ("div", "rem"):
        template = f"{{1}} ? {{0}} {'/' if name == 'div' else '%'} {{1}} : 0"
        return builder.compute(template, [own] * 3, *operands, terms=opaque_terms(bits, operands))
    if name.startswith("bfind") and own == unsigned:
        position = f"__clzll({{0}}) - {64 - bits}" if "shiftamt" in name else "63 - __clzll({0})"
        return builder.integer(f"{{0}} ? {position} : -1", [own, "u32"], *operands)
    if template := _INTEGER.get(name) or _COUNTS.get(name):
        seen_as = unsigned if name in ("add", "sub", "neg") else own
        types = [*[seen_as] * count, "u32" if name in _COUNTS else unsigned]
        return builder.integer(template.replace("U", unsigned), types, *operands)
    return None


def _moved(
    builder: Builder,
    template: str,
    types: Sequence[str],
    operands: Sequence[Value],
    sources: Sequence[tuple[int, int] | None] | None,
) -> Value:
    """`sources` has the operand and slot that each slot copies, if whole slots move."""
    terms = None if sources is None else [Term(s, *at) for s, at in enumerate(sources) if at]
    return builder.integer(template, types, *operands, terms=terms)


def _shift(builder: Builder, name: str, own: str, x: Value, amount: Value) -> Value:
    types, sign = [own, "u32", own], 1 if name == "shr" else -1
    template = "shift_right({0}, {1})" if name == "shr" else "shift_left({0}, {1})"
    if amount.constant is None or amount.constant % 16:
        return builder.integer(template, types, x, amount)
    slots = (slot + sign * amount.constant // 16 for slot in x.slots)
    result = _moved(
        builder, template, types, [x, amount], [(0, s) if s in x.slots else None for s in slots]
    )
    if name == "shl":
        result.zeros = ~(~x.zeros << amount.constant)
    elif own[0] == "u":
        result.zeros = ~(~x.zeros % 2**x.bits >> amount.constant)
    return result


def _bit_field(
    builder: Builder, name: str, types: Sequence[str], operands: Sequence[Value]
) -> Value:
    start, length = (x.constant for x in operands[-2:])
    sources: list[tuple[int, int] | None] | None = None
    if start is not None and length is not None and start % 16 == length % 16 == 0:
        first, count, slots = start // 16, length // 16, operands[0].slots
        if name == "bfe":
            sources = [(0, first + s) if s < count and first + s in slots else None for s in slots]
        else:
            sources = [(0, s - first) if 0 <= s - first < count else (1, s) for s in slots]
    template = "extract({0}, {1}, {2})" if name == "bfe" else "insert({0}, {1}, {2}, {3})"
    return _moved(builder, template, [*types, types[0]], operands, sources)


def _permute(builder: Builder, a: Value, b: Value, selector: Value) -> Value:
    pairs = {0x10: (0, 0), 0x32: (0, 1), 0x54: (1, 0), 0x76: (1, 1)}
    terms = opaque_terms(32, [a, b])
    if selector.constant is not None:
        for slot in range(2):
            if source := pairs.get(selector.constant >> 8 * slot & 0xFF):
                terms = [term for term in terms if term.slot != slot] + [Term(slot, *source)]
    return builder.integer("permute({0}, {1}, {2})", ["u32"] * 4, a, b, selector, terms=terms)


def _bitwise(builder: Builder, name: str, own: str, a: Value, b: Value) -> Value:
    """Masks and merges of whole slots copy floats, and those of the sign alone negate them."""
    terms = []
    for slot in a.slots:
        for i, (x, other) in enumerate([(a, b), (b, a)]):
            own_bits, other_bits = (~y.zeros >> 16 * slot & 0xFFFF for y in (x, other))
            keeps_size = other_bits & 0x7FFF == 0
            if name == "and":
                keeps_size = other.constant is not None and other_bits & 0x7FFF == 0x7FFF
            if not own_bits & 0x7FFF or (name == "and" and not other_bits & 0x7FFF):
                continue
            factor = f"({{{i}}} ^ {{r}}) >> {16 * slot + 15} & 1 ? -1 : 1"
            is_copy = other_bits == (0xFFFF if name == "and" else 0)
            terms.append(Term(slot, i, slot, None if is_copy else factor, is_opaque=not keeps_size))
    result = builder.integer(_LOGIC[name], [own] * 3, a, b, terms=terms)
    result.zeros = a.zeros | b.zeros if name == "and" else a.zeros & b.zeros
    return result
