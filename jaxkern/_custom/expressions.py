"""The small language of signatures and arguments. It is parsed here, and never run as Python.

    sum     = product {("+" | "-") product}
    product = factor {("*" | "/" | "%") factor}
    factor  = number | name | name "(" list ")" | "(" sum ")" | "-" factor | "{" list "}"

Integers divide as in C.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxkern._primitive.signature import Slot

Value = bool | int | float

# The heads of what only an extension's launches have: a parameter's size and its 64-bit words, and
# as such a word an operand with an offset in bytes.
WORDS, ADDRESS = "#", "@"

_MAX_TOKENS = 4096
_MAX_DEPTH = 64
_TOKEN = re.compile(r"(?:\d+\.\d*|\.\d+|\d+(?=e[-+]?\d))(?:e[-+]?\d+)?f?|\w+|//|\S", re.ASCII)
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def _quotient(a: Any, b: Any) -> Any:
    if isinstance(a, float) or isinstance(b, float):
        return a / b
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATORS: Mapping[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _quotient,
    "%": lambda a, b: a - b * math.trunc(_quotient(a, b)),
}
_FUNCTIONS: Mapping[str, tuple[int, Callable[..., Any]]] = {
    "cdiv": (2, lambda a, b: int(-(-a // b))),
    "min": (2, min),
    "max": (2, max),
    "sqrt": (1, math.sqrt),
}


class Expression(NamedTuple):
    """`head` is a name, a number, an operator, a function, or "{" for a struct's fields."""

    head: str | int | float
    operands: tuple["Expression", ...] = ()

    @property
    def name(self) -> str | None:
        """If it is only a name."""
        return (
            self.head
            if isinstance(self.head, str) and self.head != "{" and not self.operands
            else None
        )

    @property
    def is_struct(self) -> bool:
        return self.head == "{"

    def names(self) -> list[str]:
        return [self.name] if self.name else [name for x in self.operands for name in x.names()]

    def fields(self) -> Iterator["Expression"]:
        """Itself, or the fields of a struct and of those inside it."""
        if not self.is_struct:
            yield self
        for field in self.operands if self.is_struct else ():
            yield from field.fields()

    def __str__(self) -> str:
        if self.head in _OPERATORS:
            terms = (f"({x})" if x.head in _OPERATORS else str(x) for x in self.operands)
            return str(self.head).join(terms)
        listed = ", ".join(map(str, self.operands))
        if self.is_struct:
            return f"{{{listed}}}"
        return f"{self.head}({listed})" if self.operands else str(self.head)

    def evaluate(self, values: Mapping[str, Value]) -> Value:
        if not self.operands:
            return values[self.head] if isinstance(self.head, str) else self.head
        head = str(self.head)
        function = _OPERATORS.get(head) or _FUNCTIONS[head][1]
        operands = [x.evaluate(values) for x in self.operands]
        try:
            result = function(*operands)
        except (ArithmeticError, ValueError):
            result = math.nan
        if not (math.isfinite(result) if isinstance(result, float) else abs(result) < 2**63):
            given = ", ".join(f"{name} = {values[name]}" for name in dict.fromkeys(self.names()))
            raise ValueError(
                f"{self} has no value that fits 64 bits" + f" for {given}" * bool(given)
            )
        return result


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._tokens = text, list(_TOKEN.finditer(text[: 16 * _MAX_TOKENS]))[::-1]
        if len(self._tokens) > _MAX_TOKENS or len(text) > 16 * _MAX_TOKENS:
            raise ValueError(f"there are more than {_MAX_TOKENS} words and signs")

    @property
    def rest(self) -> str:
        return self._text[self._tokens[-1].start() :].strip() if self._tokens else ""

    def peek(self, ahead: int = 0) -> str:
        return self._tokens[-1 - ahead][0] if ahead < len(self._tokens) else ""

    def take(self, *expected: str) -> str | None:
        """The next token, if it is one of these or none is listed."""
        return self._tokens.pop()[0] if self.peek() in (expected or [self.peek() or None]) else None

    def list_until(self, end: str, depth: int = 0) -> tuple[Expression, ...]:
        """Spaces may stand for the commas."""
        items = []
        while self.peek() != end:
            if not self.take(","):
                items.append(self._sum(depth + 1))
        self.take()
        return tuple(items)

    def _sum(self, depth: int) -> Expression:
        total = self._product(depth)
        while sign := self.take("+", "-"):
            total = Expression(sign, (total, self._product(depth := depth + 1)))
        return total

    def _product(self, depth: int) -> Expression:
        total = self._factor(depth)
        while sign := self.take("*", "/", "//", "%"):
            total = Expression(sign[0], (total, self._factor(depth := depth + 1)))
        return total

    def _factor(self, depth: int) -> Expression:
        if depth > _MAX_DEPTH:
            raise ValueError(f"an expression is more than {_MAX_DEPTH} levels deep")
        rest, token = self.rest, self.take() or ""
        if token == "-":
            return Expression("-", (Expression(0), self._factor(depth + 1)))
        if token == "{":
            return Expression("{", self.list_until("}", depth))
        if token == "(" and len(inner := self.list_until(")", depth)) == 1:
            return inner[0]
        if token in _FUNCTIONS and self.take("("):
            if len(operands := self.list_until(")", depth)) == _FUNCTIONS[token][0]:
                return Expression(token, operands)
        elif _NAME.fullmatch(token) and self.peek() != "(":
            return Expression(token)
        elif re.fullmatch(r"[0-9]{1,18}", token):
            return Expression(int(token))
        elif (
            re.fullmatch(r"(?=.*[.e])[0-9]*\.?[0-9]*(e[-+]?[0-9]{1,2})?f?", token) and token != "."
        ):
            return Expression(float(token.removesuffix("f")))
        raise ValueError(f"expected a name, a number or an expression at {rest or 'the end'!r}")


@functools.lru_cache(maxsize=1024)
def parse_list(text: str) -> tuple[Expression, ...]:
    expressions = _Parser(text).list_until("")
    for field in (field for expression in expressions for field in expression.fields()):
        if "{" in str(field):
            raise ValueError(f"{field} computes with a struct")
    return expressions


def parse(text: str) -> Expression:
    expressions = parse_list(text)
    if len(expressions) != 1:
        raise ValueError(f"expected one expression, got {text!r}")
    return expressions[0]


def parse_slots(text: str) -> tuple[Slot, ...]:
    """As in `x(n, 3), y(n - 2):int32`. Each size is kept as the text of its expression."""
    parser, slots = _Parser(text), []
    while parser.peek():
        if not _NAME.fullmatch(parser.peek()) or parser.peek(1) != "(":
            raise ValueError(f"expected name(size, ...) at {parser.rest!r}")
        name, _ = parser.take() or "", parser.take()
        core = tuple(map(str, parser.list_until(")")))
        if any("{" in size for size in core):
            raise ValueError(f"a size of {name} is a struct")
        slots.append(Slot(name, core, parser.take(":") and (parser.take() or ":")))
        if parser.peek() and not parser.take(","):
            raise ValueError(f"expected a comma at {parser.rest!r}")
    return tuple(slots)
