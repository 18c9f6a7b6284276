"""A rough outline of C++ source: its top-level declarations, and which of them a function uses.

It serves error messages, and errs towards "used". The compiler has the last word on the code.
"""

import dataclasses
import re
from collections.abc import Iterable, Iterator

_COMMENT_OR_LITERAL = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|(?<!\w)'(?:\\.|[^'\\\n])+'""", re.DOTALL
)
_TOKEN = re.compile(r"^[ \t]*#(?:\\\n|[^\n])*|[{};]", re.MULTILINE)
_SCOPE = re.compile(r"\s*(?:(?:inline\s+)?namespace[\w\s:]*|extern\s*\"[^\"]*\"\s*)")
_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_ATTRIBUTE = re.compile(
    rf"\b(?:__\w+__|alignas|decltype|requires)\s*{_PARENTHESES}|\[\[.*?\]\]", re.DOTALL
)
IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*")


def without_comments(text: str) -> str:
    """`text` with blanks for comments and for the insides of literals, so offsets still hold."""

    def blank(match: re.Match[str]) -> str:
        spaces = re.sub(r"[^\n]", " ", match[0])
        return spaces if match[0][0] == "/" else f'"{spaces[2:]}"'

    return _COMMENT_OR_LITERAL.sub(blank, text)


def split_at_commas(text: str) -> list[str]:
    """The items of a list, whose own brackets may hold commas."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "<([{") - (character in ">)]}")
        if character == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items if item.strip()]


@dataclasses.dataclass(frozen=True)
class Declaration:
    """A function, a type or a macro. Anything else has no `name`."""

    start: int
    code: str
    name: str | None = None
    parameters: tuple[str, ...] | None = None  # Only a function has them.
    is_template: bool = False

    @property
    def head(self) -> str:
        return " ".join(re.split("[{;]", self.code)[0].split())

    @property
    def body_offset(self) -> int:
        """Of the brace that the last one closes."""
        depth = 0
        for offset in reversed(range(len(self.code))):
            depth += (self.code[offset] == "}") - (self.code[offset] == "{")
            if depth == 0:
                break
        return offset

    @property
    def is_kernel(self) -> bool:
        return self.parameters is not None and "__global__" in self.head


def declarations(text: str) -> Iterator[Declaration]:
    code, start, depth = without_comments(text), 0, 0
    for token in _TOKEN.finditer(code):
        if token[0].lstrip()[0] == "#":
            if macro := re.match(r"\s*#\s*define\s+(\w+)", token[0]):
                yield Declaration(token.start(), token[0], macro[1])
            if depth == 0 and not code[start : token.start()].strip():
                start = token.end()
        elif depth == 0 and (token[0] == "}" or _SCOPE.fullmatch(code, start, token.start())):
            start = token.end()  # A namespace opens or closes.
        else:
            depth += (token[0] == "{") - (token[0] == "}")
            if depth == 0:
                yield _classified(start, code[start : token.end()])
                start = token.end()
    yield Declaration(start, code[start:])


def _classified(start: int, code: str) -> Declaration:
    head = _ATTRIBUTE.sub(" ", re.split("[{;]", code)[0])
    if template := re.match(r"\s*template\s*<(?:[^<>]|<[^<>]*>)*>", head):
        head = head[template.end() :]
    if kind := re.match(r"\s*(?:struct|class|union)\s+(\w+)[^(]*$", head):
        return Declaration(start, code, kind[1], None, bool(template))
    function = re.match(rf"[^=(]*?\b(\w+)\s*(?:<[^()]*>\s*)?({_PARENTHESES})", head)
    if not function or re.search(r"\b(?:operator|typedef|static_assert)\b", head):
        return Declaration(start, code)
    if not head[: function.start(1)].strip():  # A macro that declares something.
        return Declaration(start, code)
    parameters = tuple(p for p in split_at_commas(function[2][1:-1]) if p != "void")
    return Declaration(start, code, function[1], parameters, bool(template))


def used_by(name: str, declared: Iterable[Declaration]) -> list[Declaration]:
    """The declarations of `name`, and of all that they mention."""
    by_name: dict[str | None, list[Declaration]] = {}
    for declaration in declared:
        by_name.setdefault(declaration.name, []).append(declaration)
    if name not in by_name:
        return [declaration for overloads in by_name.values() for declaration in overloads]
    used = by_name.pop(name) + by_name.pop(None, [])
    for declaration in used:
        for word in IDENTIFIER.findall(declaration.code):
            used += by_name.pop(word, [])
    return used
