"""Reads the PTX that NVRTC writes."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxkern._jit.compiler import INCLUDE_DIR
from jaxkern._jit.cpp.preprocessor import end_of_brackets, split_at_commas

_FUNCTION = re.compile(
    r"^[ \t]*(?:\.\w+ )*\.(entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)[^;{]*\{", re.M
)
_VARIABLE = re.compile(
    r"^[ \t]*(\.extern )?(?:\.\w+ )*?\.(global|const|shared|local) (?:\.attribute\S* )?"
    r"\.align (\d+) (?:\.v(\d) )?\.([a-z]+)(\d+)\s+([\w$]+)(?:\[(\d*)\])?(?:\s*=\s*([^;]*))?;",
    re.M,
)
_STATEMENT = re.compile(r"\s*(?:([{}])|\.loc\b(.*)|([\w$]+)\s*:(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?[%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_NAME = re.compile(r"(?<![\w.])[%$A-Za-z_][\w$]*")


class Address(NamedTuple):
    base: str
    offset: int


# A register, a number or a symbol; an address; or several, as in a vector or a call's arguments.
Operand = str | Address | tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """
    Attributes:
      modifiers: the rest of the opcode, as in `("global", "f32")` for `ld.global.f32`.
      guard: its predicate, which may start with `!`.
      location: the innermost line of the user's that it comes from, as `file:line`.
    """

    op: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: str | None
    location: str

    @property
    def opcode(self) -> str:
        return ".".join([self.op, *self.modifiers])


@dataclasses.dataclass(frozen=True)
class Variable:
    """`size` is in bytes, and None for dynamic shared memory."""

    name: str
    space: str
    alignment: int
    size: int | None
    element_bytes: int
    initializer: str | None


@dataclasses.dataclass(frozen=True)
class Module:
    """
    Attributes:
      body: of the entry. A string is a label.
      others: the instructions of the functions that were not inlined.
      branch_targets: the labels that each table of a `brx` lists.
    """

    parameters: list[str]
    body: list[Instruction | str]
    others: list[Instruction]
    variables: dict[str, Variable]
    branch_targets: dict[str, list[str]]
    register_bits: dict[str, int]

    def bits_of(self, register: str) -> int:
        """0 if it was not declared in a numbered series, as the compiler's own registers are."""
        return self.register_bits.get(register.rstrip("0123456789"), 0)

    @property
    def instructions(self) -> list[Instruction]:
        return [statement for statement in self.body if isinstance(statement, Instruction)]


def parse(text: str, entry: str) -> Module:
    files = dict(re.findall(r'^\s*\.file\s+(\d+)\s+"(.*?)"', text, re.M))
    text = re.sub(r"//.*", "", re.sub(r"^\s*\.file\b.*", "", text, flags=re.M))
    variables = {v.name: v for v in map(_variable, _VARIABLE.finditer(text))}
    tables = re.findall(r"([\w$]+)\s*:\s*\.branchtargets([^;]*);", text)
    targets = {name: _NAME.findall(rest) for name, rest in tables}
    series = re.findall(r"\.reg\s+\.(?:pred|[a-z](\d+))\s+([%\w]+)<", text)
    module = Module([], [], [], variables, targets, {name: int(bits or 1) for bits, name in series})
    for function in _FUNCTION.finditer(text):
        body = text[function.end() : end_of_brackets(text, function.end() - 1)]
        statements = _statements(body, files)
        if function[2] == entry:
            module.parameters.extend(re.findall(rf"\b{re.escape(entry)}_param_\d+", function[0]))
            module.body.extend(statements)
        else:
            module.others.extend(s for s in statements if isinstance(s, Instruction))
    return module


def names_in(operand: Operand) -> list[str]:
    """Its registers and symbols."""
    parts = [operand.base] if isinstance(operand, Address) else operand
    return _NAME.findall(parts if isinstance(parts, str) else " ".join(parts))


def _variable(match: re.Match[str]) -> Variable:
    is_extern, space, alignment, lanes, _, bits, name, length, initializer = match.groups()
    element_bytes = int(bits) // 8
    size = None if is_extern else element_bytes * int(lanes or 1) * int(length or 1)
    return Variable(name, space, int(alignment), size, element_bytes, initializer)


def _statements(body: str, files: dict[str, str]) -> Iterator[Instruction | str]:
    location = ""
    users_lines: dict[str, str] = {}
    # Inline PTX has registers of its own, which may hide the compiler's.
    scopes = collections.ChainMap[str, str]()
    for match in _STATEMENT.finditer(body):
        brace, loc, label, statement = match.groups()
        if statement and len(scopes.maps) > 1:
            if statement.startswith(".reg"):
                for name, count in re.findall(r"(?<![\w.])([%\w$]+)(?:<(\d+)>)?", statement):
                    own = [f"{name}{i}" for i in range(int(count))] if count else [name]
                    scopes.update({x: f"{x.lstrip('%')}$scope{match.start()}" for x in own})
            else:
                statement = _renamed(statement, scopes)
        if brace:
            scopes = scopes.new_child() if brace == "{" else scopes.parents
        elif loc:
            place, *callers = re.findall(r"\d+ \d+ \d+", loc)
            path, line = files.get(place.split()[0], ""), place.split()[1]
            path = re.sub(r".*/(?=<\w+>$)", "", path)  # NVRTC takes <source> for a relative path.
            if line != "0" and not _is_a_library(path):
                users_lines[place] = f"{path}:{line}"
            elif callers and callers[0] in users_lines:
                users_lines[place] = users_lines[callers[0]]
            location = users_lines.get(place, location)
        elif label:
            yield label
        elif statement and statement[0] != "." and (parts := _INSTRUCTION.match(statement)):
            op, *modifiers = parts[2].split(".")
            operands = tuple(_operand(text) for text in split_at_commas(parts[3]) if text)
            yield Instruction(op, tuple(modifiers), operands, parts[1], location)


def _renamed(statement: str, names: Mapping[str, str]) -> str:
    """All but the opcode."""
    pieces = re.split(r"(\s+)", statement, maxsplit=2)
    opcode = 2 * statement.startswith("@")
    renamed = [_NAME.sub(lambda name: names.get(name[0], name[0]), piece) for piece in pieces]
    return "".join([*renamed[:opcode], pieces[opcode], *renamed[opcode + 1 :]])


def _is_a_library(path: str) -> bool:
    is_of_cuda = re.search(r"main\.cu$|nvrtc_builtin|/(nvidia|cuda[-.\d]*)/.*include/", path)
    return not path or path.startswith(str(INCLUDE_DIR)) or bool(is_of_cuda)


def _operand(text: str) -> Operand:
    if address := re.fullmatch(r"\[\s*([%\w$]+)\s*(?:\+\s*(-?\w+))?\s*\]", text):
        return Address(address[1], int(address[2] or "0", 0))
    if text[0] in "{([" or "|" in text:
        return tuple(
            part.strip() for part in re.split("[,|]", text.strip("{}()[]")) if part.strip()
        )
    return text
