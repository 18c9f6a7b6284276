"""Stops a compilation whose result may depend on a macro from a header that was not found.

A missing header is left out, since most hold only host code. But one may have defined a macro that
the source tests. So a check goes before each conditional that the kernel depends on, and the real
preprocessor decides whether a header is missing by then, and whether the macro is undefined.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

from jaxkern._jit import headers
from jaxkern._jit.cpp import preprocessor
from jaxkern._jit.cpp.preprocessor import DIRECTIVE, IDENTIFIER, Conditional
from jaxkern._jit.cpp.source import COPY, Edit, Source

_IS_MISSING = "JAXKERN_MISSING_HEADER"
_MARK = "jaxkern_needs_macro"
_FAILED_CHECK = re.compile(rf"^(.*?): (?:[\w ]*error).*{_MARK} (\w+)", re.MULTILINE)
# The compiler defines these, or else nothing does.
_NOT_FROM_A_HEADER = re.compile(r"__\w+|_WIN(32|64)|_MSC_VER|_OPENMP|defined|true|false|and|or|not")


def note(header: str) -> str:
    """Directives to go where the source includes `header`."""
    if not headers.may_be_the_users(header):
        return ""
    return f"#if !__has_include(<{header}>)\n#define {_IS_MISSING}\n#endif\n"


def checks(source: Source) -> dict[int, list[Edit]]:
    """For each file, the edits that add the checks."""
    if not any(map(headers.may_be_the_users, source.headers)):
        return {}
    stated = {option[2:] for option in source.options if option.startswith("-U")}
    tests = _tests_that_matter(source)
    edits: dict[int, list[Edit]] = {}
    for index, file in enumerate(source.files):
        own = edits[index] = []
        for conditional in preprocessor.conditionals(file.code):
            start = conditional.directives[0].start()
            line = f"#line {file.line_at(start)}\n"
            for name in sorted(tests.get((index, start), set()) - stated):
                check = f"#if defined({_IS_MISSING}) && !defined({name})\n"
                own.append((start, start, f"{check}{line}#error {_MARK} {name}\n#endif\n{line}"))
            # The preprocessor ignores a #line in a branch that it skips.
            for end in (directive.end() for directive in conditional.directives[1:]):
                own.append((end, end, f"\n#line {file.line_at(end) + 1}"))
    return edits


def explanation(source: Source, log: str) -> str | None:
    """What to tell the user, if the compiler's log has a check that failed."""
    if not (failure := _FAILED_CHECK.search(log)):
        return None
    place, name = failure.groups()
    missing = " or ".join(filter(headers.may_be_the_users, source.headers))
    return (
        f"{place} tests {name}, which is undefined, and {missing} was not found and may define it. "
        f'Add its folder to include_dirs, or pass options=["-D{name}=..."] or ["-U{name}"].'
    )


def _tests_that_matter(source: Source) -> Mapping[tuple[int, int], set[str]]:
    """For the file and offset of each conditional that the code depends on, the macros it tests."""
    bodies: dict[str, set[str]] = {}
    for macro in source.macros:
        names = set(IDENTIFIER.findall(macro.body)).difference(macro.parameters or ())
        bodies.setdefault(macro.name, set()).update(names)
    used = set(_with_expansions(bodies, " ".join(DIRECTIVE.sub("", f.code) for f in source.files)))
    found: dict[tuple[int, int], set[str]] = {}
    conditionals = [
        (index, conditional)
        for index, file in enumerate(source.files)
        for conditional in preprocessor.conditionals(file.code)
    ]
    while True:
        known = len(used)
        for index, conditional in conditionals:
            file = source.files[index]
            start, end = conditional.directives[0].start(), conditional.directives[-1].end()
            if _affects(file.code[start:end], file.text[start:end], used):
                names = set(_with_expansions(bodies, _conditions(conditional, used)))
                found[index, start] = {n for n in names if not _NOT_FROM_A_HEADER.fullmatch(n)}
                used |= names
        if len(used) == known:
            return found


def _affects(code: str, text: str, used: set[str]) -> bool:
    """Whether it has code, includes a file of the user's, or sets a macro in `used`."""
    changed = re.findall(r"#\s*(?:define|undef)\s+(\w+)", code)
    return bool(DIRECTIVE.sub("", code).strip() or COPY.search(text) or used.intersection(changed))


def _conditions(conditional: Conditional, used: set[str]) -> str:
    """Their text. That of an include guard does not count."""
    first = conditional.directives[0]
    following = DIRECTIVE.search(first.string, first.end())
    tested = [name for name in IDENTIFIER.findall(first[2]) if name != "defined"]
    defined = IDENTIFIER.findall(following[2])[:1] if following and following[1] == "define" else []
    if len(conditional.directives) == 2 and tested == defined and used.isdisjoint(tested):
        return ""
    text = " ".join(d[2] for d in conditional.directives if d[1] not in ("else", "endif"))
    return re.sub(r"__has_\w+\s*\([^)]*\)", "", text)


def _with_expansions(bodies: Mapping[str, Iterable[str]], code: str) -> Iterator[str]:
    """The names in `code`, and those in the macros that it uses."""
    seen, pending = set[str](), list[str](IDENTIFIER.findall(code))
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            pending += bodies.get(name, ())
            yield name
