"""The part of C++ that a grammar cannot see: comments, directives and macros.

Conditions are not evaluated, so every branch counts. Functions that rewrite text keep its offsets.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping

IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*", re.ASCII)
DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)((?:\\\n|[^\n])*)", re.MULTILINE)
_COMMENT_OR_LITERAL = re.compile(
    r"//(?:\\\n|[^\n])*|/\*.*?(?:\*/|\Z)"
    r'|\bR"([^\s()\\]{0,16})\(.*?(?:\)\1"|\Z)'
    r'|"(?:\\.|[^"\\\n])*"'
    r"|(?<![0-9A-Fa-f])'(?:\\.|[^'\\\n]){1,8}'",
    re.DOTALL,
)
_DEFINITION = re.compile(r"\s+(\w+)(?:\(([^)]*)\))?(.*)", re.DOTALL)
_BRACKET = re.compile(r"[][(){}]")
_MAX_EXPANSIONS = 256  # Of one invocation, since macros can double at each level.


def blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def without_comments(text: str) -> str:
    """`text` in ASCII, with blanks for comments and for the insides of literals."""

    def replace(match: re.Match[str]) -> str:
        if match[0][0] != "/":
            return '""' + blank(match[0][2:])
        # A comment's line breaks do not end a directive.
        return blank(match[0]).replace(" \n", "\\\n") if match[0][1] == "*" else blank(match[0])

    return _COMMENT_OR_LITERAL.sub(replace, text).encode("ascii", "replace").decode()


def edited(text: str, edits: Iterable[tuple[int, int, str]]) -> str:
    """`text`, with each range replaced. One that starts inside another is ignored."""
    pieces, done = [], 0
    for start, end, replacement in sorted(edits):
        if start >= done:
            pieces += [text[done:start], replacement]
            done = end
    return "".join([*pieces, text[done:]])


def is_balanced(code: str) -> bool:
    return all(code.count(opening) == code.count(closing) for opening, closing in ("()", "{}"))


def end_of_brackets(code: str, start: int) -> int:
    """The offset after the bracket that closes the first one from `start` on."""
    depth = 0
    for bracket in _BRACKET.finditer(code, start):
        depth += 1 if bracket[0] in "([{" else -1
        if depth <= 0:
            return bracket.end()
    return len(code)


def start_of_brackets(code: str, end: int, pair: str) -> int:
    """The offset of the bracket that the one before `end` closes."""
    depth = 0
    for position in range(end - 1, -1, -1):
        depth += (code[position] == pair[1]) - (code[position] == pair[0])
        if depth == 0:
            return position
    return 0


def split_at_commas(text: str, brackets: str = "<([{>)]}") -> list[str]:
    """The items of a list, whose own `brackets` may hold commas."""
    items, depth, half = [""], 0, len(brackets) // 2
    for character in text:
        depth += (character in brackets[:half]) - (character in brackets[half:])
        if character == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items]


@dataclasses.dataclass(frozen=True)
class Macro:
    """`body` starts at the offset `start`. An object-like macro has no `parameters`."""

    name: str
    parameters: tuple[str, ...] | None
    body: str
    start: int


def macros_in(code: str) -> Iterator[Macro]:
    for directive in DIRECTIVE.finditer(code):
        if directive[1] == "define" and (parts := _DEFINITION.match(directive[2])):
            name, listed, body = parts.groups()
            names = IDENTIFIER.findall((listed or "").replace("...", " __VA_ARGS__"))
            parameters = None if listed is None else tuple(names)
            start = directive.start(2) + parts.start(3)
            yield Macro(name, parameters, body.replace("\\\n", " \n"), start)


def end_of_invocation(code: str, name: re.Match[str], macro: Macro) -> int | None:
    """None if the name of a function-like macro has no arguments."""
    if macro.parameters is None:
        return name.end()
    has_arguments = re.compile(r"\s*\(").match(code, name.end())
    return end_of_brackets(code, name.end()) if has_arguments else None


def expand(code: str, macros: Mapping[str, Macro]) -> str:
    """`code` with its macros replaced, closely enough to tell what it declares."""
    position = 0
    for _ in range(_MAX_EXPANSIONS):
        name = next((m for m in IDENTIFIER.finditer(code, position) if m[0] in macros), None)
        if not name:
            break
        macro = macros[name[0]]
        end = end_of_invocation(code, name, macro)
        if end is None or macro.name in IDENTIFIER.findall(macro.body):
            position = name.end()
        else:
            position = name.start()
            code = f"{code[:position]} {_substituted(macro, code[name.end() : end])} {code[end:]}"
    return code


def _substituted(macro: Macro, invocation: str) -> str:
    parameters, given = macro.parameters or (), split_at_commas(invocation.strip()[1:-1], "()")
    given[max(len(parameters) - 1, 0) :] = [", ".join(given[max(len(parameters) - 1, 0) :])]
    arguments = dict(zip(parameters, given, strict=False))
    body = re.sub(r"(?<!#)#\s*\w+", '""', macro.body)
    body = IDENTIFIER.sub(lambda word: arguments.get(word[0], word[0]), body)
    return re.sub(r"\s*##\s*", "", body)


@dataclasses.dataclass(frozen=True)
class Conditional:
    """From an `#if` to its `#endif`. `directives` has those two, and the branches' in between."""

    directives: tuple[re.Match[str], ...]


def conditionals(code: str) -> Iterator[Conditional]:
    opened: list[list[re.Match[str]]] = []
    for directive in DIRECTIVE.finditer(code):
        if directive[1].startswith("if"):
            opened.append([directive])
        elif opened and directive[1].startswith(("el", "endif")):
            opened[-1].append(directive)
            if directive[1] == "endif":
                yield Conditional(tuple(opened.pop()))


def hidden_branches(code: str) -> Iterator[tuple[int, int]]:
    """The ranges of `#if 0`, and of the later branches after one that leaves a bracket open."""
    for conditional in conditionals(code):
        is_hidden = conditional.directives[0][2].strip() == "0"
        for first, following in itertools.pairwise(conditional.directives):
            if is_hidden:
                yield first.end(), following.start()
            seen = "" if is_hidden else DIRECTIVE.sub("", code[first.end() : following.start()])
            is_hidden = not is_balanced(seen)


def without_directives(code: str) -> str:
    """Also blanks the hidden branches."""
    spans = [*(directive.span() for directive in DIRECTIVE.finditer(code)), *hidden_branches(code)]
    blanks = [(start, end, blank(code[start:end])) for start, end in spans]
    return edited(code, blanks).replace("\\\n", " \n")
