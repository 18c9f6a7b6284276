"""Appends statements to a kernel's IR."""

import functools
from collections.abc import Sequence

from jaxkern._custom.autodiff import ir
from jaxkern._custom.autodiff.ir import (
    FALSE,
    TRUE,
    Access,
    Item,
    Kind,
    Loop,
    Statement,
    Term,
    Value,
)

ADD, SUBTRACT, SELECT = "{0} + {1}", "{0} - {1}", "{0} ? {1} : {2}"


def bits_of(type_name: str) -> int:
    """Of a PTX type. A byte takes a whole slot."""
    if type_name == "pred":
        return 1
    return 32 if type_name.endswith("x2") else max(int(type_name.lstrip("bsuft")), 16)


def raw(x: Value) -> str:
    """The type that leaves its bits as they are."""
    return "pred" if x.bits == 1 else f"u{x.bits}"


def opaque_terms(bits: int, operands: Sequence[Value]) -> list[Term]:
    return [
        Term(slot, i, own, is_opaque=True)
        for slot in range(bits // 16)
        for i, x in enumerate(operands)
        for own in x.slots
        if x.constant is None
    ]


class Builder:
    """New statements go to the end of `loop`, under `guard`, and come from `what` at `location`."""

    def __init__(self) -> None:
        self.body: list[Item] = []
        self.loop: Loop | None = None
        self.guard = TRUE
        self.what = self.location = ""

    def append(self, item: Item) -> None:
        (item.loop.body if item.loop else self.body).append(item)

    def add(
        self,
        kind: Kind,
        operands: Sequence[Value],
        template: str = "",
        types: Sequence[str] = (),
        terms: Sequence[Term] = (),
        access: Access | None = None,
        bits: int = 0,
    ) -> Value:
        """A statement with a result of this many `bits`, if any."""
        result = Value(bits, loop=self.loop)
        result.source = Statement(
            *(kind, result if bits else None, operands, self.guard, template),
            *(types or [*map(raw, operands), raw(result)], terms, access),
            *(self.loop, self.what, self.location),
        )
        self.append(result.source)
        return result

    def compute(
        self, template: str, types: Sequence[str], *operands: Value, terms: Sequence[Term] = ()
    ) -> Value:
        return self.add(Kind.PURE, operands, template, types, terms, bits=bits_of(types[-1]))

    def integer(
        self,
        template: str,
        types: Sequence[str],
        *operands: Value,
        terms: Sequence[Term] | None = None,
    ) -> Value:
        """Arithmetic that cannot fail, so it needs no guard, and leaves the loops that it can."""
        saved = self.loop, self.guard
        self.loop = max((x.loop for x in operands), key=lambda loop: len(ir.enclosing(loop)))
        self.guard = TRUE
        terms = opaque_terms(bits_of(types[-1]), operands) if terms is None else terms
        result = self.compute(template, types, *operands, terms=terms)
        self.loop, self.guard = saved
        return result

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        if a is b or condition.constant is not None or a.constant == b.constant is not None:
            return b if condition.constant == 0 else a
        terms = [Term(s, 1, s, condition="{0}") for s in a.slots]
        terms += [Term(s, 2, s, condition="!{0}") for s in b.slots]
        types = ["pred", *[raw(a)] * 3]
        result = self.integer(SELECT, types, condition, a, b, terms=terms)
        result.zeros = a.zeros & b.zeros
        return result

    def negation(self, x: Value) -> Value:
        return self.integer("!{0}", ["pred"] * 2, x)

    def both(self, a: Value, b: Value) -> Value:
        return b if a is TRUE else self.integer("{0} & {1}", ["pred"] * 3, a, b)

    def any(self, conditions: Sequence[Value]) -> Value:
        either = functools.partial(self.integer, "{0} | {1}", ["pred"] * 3)
        return functools.reduce(either, conditions) if conditions else FALSE

    def slot_of(self, x: Value, first: int, bits: int = 16) -> Value:
        """`bits` of `x`, from that slot on."""
        terms = [Term(slot, 0, first + slot) for slot in range(bits // 16)]
        return self.integer(f"{{0}} >> {16 * first}", [raw(x), f"u{bits}"], x, terms=terms)

    def pack(self, parts: Sequence[Value]) -> Value:
        """From the lowest part up."""
        width, whole = parts[0].bits, f"u{parts[0].bits * len(parts)}"
        template = " | ".join(f"{whole}({{{i}}}) << {i * width}" for i in range(len(parts)))
        terms = [Term(i * len(x.slots) + s, i, s) for i, x in enumerate(parts) for s in x.slots]
        result = self.integer(template, [*map(raw, parts), whole], *parts, terms=terms)
        result.zeros = sum(x.zeros % 2**width << i * width for i, x in enumerate(parts))
        return result

    def resize(self, x: Value, type_name: str, bits: int) -> Value:
        """The low bits of `x` as this integer type, extended or cut to `bits`."""
        width = int(type_name[1:])
        if width >= bits == x.bits:
            return x
        slots = range(min(bits, width) // 16)
        terms = [Term(s, 0, s) for s in slots] or [Term(0, 0, 0, is_opaque=True)]
        result = self.integer("{0}", [type_name, f"u{bits}"], x, terms=terms)
        result.zeros = 0 if type_name[0] == "s" else -1 << width
        return result
