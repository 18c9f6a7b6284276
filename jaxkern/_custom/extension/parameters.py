"""Checks a call's arguments against a bound function's parameters, and writes them as words."""

import ast
import dataclasses
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkern._custom.extension.tensors import DTYPES
from jaxkern._jit.cpp import preprocessor
from jaxkern._primitive import arguments
from jaxkern._primitive.compat import is_traced


@dataclasses.dataclass(frozen=True)
class Overload:
    """One C++ function.

    Attributes:
      index: its number in the host program.
      kinds: for each parameter, what `kind_of` in channel.h says of its type.
      keywords: for each parameter, its name and any default, if the binding gives them.
    """

    index: int
    kinds: Sequence[Any]
    keywords: Sequence[Sequence[Any]]

    def bind(self, caller: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """An argument for each parameter."""
        given = list(args)
        named = dict(kwargs)
        for name, *default in self.keywords[len(args) :]:
            if name not in named and not default:
                raise TypeError(f"{caller}: the argument {name} is missing")
            given.append(named.pop(name) if name in named else default[0])
        if named:
            names = ", ".join(name for name, *_ in self.keywords[len(args) :]) or "none"
            raise TypeError(f"{caller}: got the keywords {list(named)}, but it takes {names}")
        if len(given) != len(self.kinds):
            raise TypeError(f"{caller}: expected {len(self.kinds)} arguments, got {len(given)}")
        return given

    def with_holes(self, given: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments in a form that can be hashed, with an ellipsis for each tensor."""
        return tuple(map(_with_holes, self.kinds, given))

    def words(self, caller: str, given: Sequence[Any]) -> Iterator[Any]:
        """What channel.h's `receive` reads, but with an array in the place of each tensor."""
        for i, (kind, x) in enumerate(zip(self.kinds, given, strict=True)):
            name = self.keywords[i][0] if i < len(self.keywords) else f"argument {i + 1}"
            yield from _words(caller, name, kind, x)


def _with_holes(kind: Any, x: Any) -> Any:
    if x is None or isinstance(kind, str):
        return ... if kind == "tensor" else x
    head, *rest = kind
    if head in ("list", "tuple"):
        return tuple(_with_holes(rest[i % len(rest)], item) for i, item in enumerate(x))
    return _with_holes(rest[0], x) if head == "optional" else x


def _words(caller: str, name: str, kind: Any, x: Any) -> Iterator[Any]:
    def wrong(expected: str) -> TypeError:
        found = "a traced array; only tensors may be traced" if is_traced(x) else repr(x)[:80]
        return TypeError(f"{caller}: {name} must be {expected}, got {found}")

    head, *rest = [kind] if isinstance(kind, str) else kind
    number = x.item() if isinstance(x, np.generic) else x
    match head:
        case "tensor":
            yield arguments.array(caller, name, x)
        case "optional":
            yield int(x is not None)
            yield from () if x is None else _words(caller, name, rest[0], x)
        case "list" | "tuple":
            if not isinstance(x, list | tuple) or (head == "tuple" and len(x) != len(rest)):
                raise wrong(f"a sequence of {len(rest)}" if head == "tuple" else "a sequence")
            yield from [len(x)] * (head == "list")
            for i, item in enumerate(x):
                yield from _words(caller, f"{name}[{i}]", rest[i % len(rest)], item)
        case "signed" | "unsigned" | "bool":
            limits = np.iinfo(f"{'u' * (head == 'unsigned')}int{rest[0]}") if rest else None
            low, high = (limits.min, limits.max) if limits else (0, 1)
            if not (isinstance(number, numbers.Integral) and low <= int(number) <= high):
                raise wrong(f"an int from {low} to {high}" if limits else "a bool")
            yield int(number)
        case "float" | "scalar":
            if not isinstance(number, int | float):
                raise wrong("a number")
            is_whole = head == "scalar" and isinstance(number, int)
            yield from [int(is_whole)] * (head == "scalar")
            yield int(number) if is_whole else float(number).hex()
        case "str":
            if not isinstance(x, str):
                raise wrong("a string")
            yield from (len(x.encode()), *x.encode())
        case "dtype":
            if x is None or jnp.dtype(x) not in DTYPES:
                raise wrong("a dtype that PyTorch has")
            yield DTYPES.index(jnp.dtype(x))
        case _:
            raise TypeError(f"{caller}: {name} has a C++ type that jaxkern cannot pass")


def constant(value: Any) -> Any:
    """A default or an attribute, from its JSON."""
    if isinstance(value, dict):
        return float.fromhex(value["float"]) if "float" in value else None
    return list(map(constant, value)) if isinstance(value, list) else value


def name_in(schema: str) -> str:
    """Without the library's name and the overload's."""
    return re.split(r"[(.]", schema)[0].rpartition(":")[2].strip()


def keywords_in(schema: str) -> list[list[Any]]:
    """The name and any default of each parameter in a schema of torch.library."""
    listed = schema[schema.find("(") + 1 : preprocessor.end_of_brackets(schema, 0) - 1]
    keywords = []
    for parameter in preprocessor.split_at_commas(listed, "([)]") if "(" in schema else ():
        declared, _, text = parameter.partition("=")
        try:
            default = [ast.literal_eval(text.strip())]
        except (SyntaxError, ValueError):  # There is none, or it is one of PyTorch's own names.
            default = []
        keywords += [[declared.split()[-1], *default]] if declared.strip("* ") else []
    return keywords
