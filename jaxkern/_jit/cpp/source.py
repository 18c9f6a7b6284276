"""A user's CUDA source with the headers that it includes, read once.

Compilers get this snapshot and never the files, so what is compiled is what the cache key covers.
"""

import codecs
import copy
import dataclasses
import functools
import inspect
import linecache
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from jaxkern._jit import cache
from jaxkern._jit.cpp import preprocessor
from jaxkern._jit.cpp.outline import Declaration, Outline
from jaxkern._jit.cpp.preprocessor import IDENTIFIER, Macro
from jaxkern._jit.cpp.reachability import Reach

MAX_BYTES = 16 << 20  # Of a source with its headers. Parsing that much takes about a minute.
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*([<"])([^>"\n]+)[>"]', re.MULTILINE)
# NVRTC names no operating system.
_SYSTEM_CHECK = re.compile(
    r"#\s*(?:el)?if.*(?:linux|WIN32)(?:(?!#\s*endif)(?s:.)){,2000}?(#\s*error.*)"
)
COPY = re.compile(r"\d+\.cuh")  # The name of a user's file, as it is compiled.
_PRE_INCLUDE = "--pre-include="

Edit = tuple[int, int, str]  # A range of a file's text, and what replaces it.


@dataclasses.dataclass(frozen=True)
class File:
    """`text` starts at `line` of `path`. Its includes of a user's files name their copies.

    One that `is_library` is compiled whole and as it is, so it shows no code to be read or edited.
    """

    path: str
    line: int
    text: str
    is_library: bool = False

    @functools.cached_property
    def code(self) -> str:
        return "" if self.is_library else preprocessor.without_comments(self.text)

    def line_at(self, offset: int) -> int:
        return self.line + self.text.count("\n", 0, offset)


class Source:
    """One that `is_generated` is jaxkern's own, and needs no guards and no checks."""

    def __init__(
        self,
        main: File,
        folder: Path | None,
        include_dirs: Sequence[Path],
        options: Sequence[str],
        is_generated: bool = False,
    ) -> None:
        self.options = tuple(option for option in options if not option.startswith(_PRE_INCLUDE))
        self.files, self.is_generated = [main], is_generated
        self._include_dirs = include_dirs
        self._indices: dict[Path, int] = {}
        self._used_macros: Sequence[Macro] | None = None
        self._check_size(main.path, len(main.text))
        self.files[0] = self._resolved(main, folder)
        first = (
            option.removeprefix(_PRE_INCLUDE) for option in options if option not in self.options
        )
        self._first_includes = "".join(
            f'#include "{self._index_of(self._find(h))}.cuh"\n' for h in first
        )
        self.digest = cache.digest(self.files, self.options)

    @classmethod
    def of_text(cls, text: str, include_dirs: Sequence[Path], options: Sequence[str]) -> "Source":
        origin = _origin(text) if len(text) <= MAX_BYTES else ("the source", 1)
        return cls(File(*origin, text), None, include_dirs, options)

    @classmethod
    def of_file(cls, path: Path, include_dirs: Sequence[Path], options: Sequence[str]) -> "Source":
        return cls(File(str(path), 1, _read(path)), path.parent, include_dirs, options)

    def _check_size(self, path: str, size: int) -> None:
        if size + sum(len(file.text) for file in self.files[1:]) > MAX_BYTES:
            raise _too_large(path)

    def _find(self, header: str) -> Path:
        for folder in Path(), *self._include_dirs:
            if (folder / header).is_file():
                return (folder / header).resolve()
        raise ValueError(f"{_PRE_INCLUDE}{header} names no file, here or in include_dirs")

    def _resolved(self, file: File, folder: Path | None) -> File:
        def include(header: str, is_quoted: bool) -> str | None:
            folders = [folder, *self._include_dirs] if folder and is_quoted else self._include_dirs
            path = next((f / header for f in folders if (f / header).is_file()), None)
            return f'"{self._index_of(path.resolve())}.cuh"' if path else None

        return dataclasses.replace(file, text=replace_includes(file.text, include))

    def _index_of(self, path: Path) -> int:
        if path not in self._indices:
            self._check_size(str(path), len(self.files[0].text) + path.stat().st_size)
            index = self._indices[path] = len(self.files)
            self.files.append(File(str(path), 1, _read(path), _is_of_glm(path)))
            self.files[index] = self._resolved(self.files[index], path.parent)
        return self._indices[path]

    @functools.cached_property
    def macros(self) -> list[Macro]:
        return [macro for file in self.files for macro in preprocessor.macros_in(file.code)]

    @functools.cached_property
    def outlines(self) -> list[Outline]:
        """One for each file."""
        by_name: dict[str, Macro] = {}
        for macro in self.macros:  # Of several definitions, that for a GPU tends to be the longest.
            if len(macro.body) >= len(by_name.get(macro.name, macro).body):
                by_name[macro.name] = macro
        return [Outline(file.code, by_name) for file in self.files]

    @property
    def declarations(self) -> list[Declaration]:
        return [declaration for outline in self.outlines for declaration in outline.declarations]

    @functools.cached_property
    def headers(self) -> list[str]:
        """What it includes, apart from the user's own files."""
        found: dict[str, None] = {}
        for file in self.files:
            replace_includes(file.text, lambda header, _: found.setdefault(header))
        return [header for header in found if not COPY.fullmatch(header)]

    @functools.cached_property
    def code(self) -> str:
        """The declarations and the macros that they use, without comments."""
        macros = self.macros if self._used_macros is None else self._used_macros
        texts = [_INCLUDE.sub("", _without_definitions(file.code)) for file in self.files]
        return "\n".join([*texts, *(macro.body for macro in macros)])

    def needed_by(self, names: str, includes_host: bool = False) -> "Source":
        """Only what the functions and types in `names` reach. Lines keep their numbers."""
        directives = (preprocessor.DIRECTIVE.findall(file.code) for file in self.files)
        conditions = [rest for own in directives for kind, rest in own if "if" in kind]
        roots = IDENTIFIER.findall(" ".join([names, *self.options]).replace("-D", " "))
        namespaces = {name for outline in self.outlines for name in outline.namespaces}
        reach = Reach(roots, self.declarations, self.macros, namespaces, includes_host)
        edits = [list(_removals(outline, reach)) for outline in self.outlines]
        pruned = self.edited(dict(enumerate(edits)))
        tested = set(IDENTIFIER.findall(" ".join(conditions)))
        pruned._used_macros = reach.macros + [m for m in self.macros if m.name in tested]
        return pruned

    def edited(self, edits: Mapping[int, Iterable[Edit]]) -> "Source":
        """With these edits to the files at these positions."""
        changed = copy.copy(self)
        for name in "macros", "outlines", "headers", "code":
            vars(changed).pop(name, None)
        changed.files = [
            dataclasses.replace(file, text=preprocessor.edited(file.text, edits.get(i, ())))
            for i, file in enumerate(self.files)
        ]
        changed.digest = cache.digest(changed.files, self.options)
        return changed

    def copies(self, text_for: Callable[[str], str]) -> dict[str, str]:
        """Files to compile, from "0.cuh" on, which report errors at the originals' lines.

        `text_for(header)` takes the place of each header that is not one of them.
        """
        names = {header: f"header{i}.h" for i, header in enumerate(self.headers)}
        copies = {name: text_for(header) for header, name in names.items()}
        for i, file in enumerate(self.files):
            text = replace_includes(file.text, lambda h, _: names.get(h) and f'"{names[h]}"')
            copies[f"{i}.cuh"] = f'#line {file.line} "{_escaped(file.path)}"\n{text}\n'
        copies["0.cuh"] = self._first_includes + copies["0.cuh"]
        return copies


def optional_includes(headers: Iterable[str]) -> str:
    return "".join(f"#if __has_include(<{h}>)\n#include <{h}>\n#endif\n" for h in headers)


def _without_definitions(code: str) -> str:
    return preprocessor.DIRECTIVE.sub(lambda found: "" if found[1] == "define" else found[0], code)


def _removals(outline: Outline, reach: Reach) -> Iterator[Edit]:
    """Directives stay, since they reach past the declaration that they are in."""
    for check in _SYSTEM_CHECK.finditer(outline.tree.code):
        yield *check.span(1), ""
    kept = [d for d in outline.declarations if d in reach.declarations]
    starts = {declaration.start for declaration in kept}  # One macro may make several.
    unused = [d for d in outline.declarations if d.start not in starts]
    for declaration in unused + [method for d in kept for method in reach.unused_methods(d)]:
        code, start = outline.tree.code, declaration.start
        for directive in preprocessor.DIRECTIVE.finditer(code, start, declaration.end):
            if directive[1] != "pragma":
                yield start, directive.start(), "\n" * code.count("\n", start, directive.start())
                start = directive.end()
        yield start, declaration.end, "\n" * code.count("\n", start, declaration.end)


def _is_of_glm(path: Path) -> bool:
    """Its hundreds of headers suit a GPU already, and would take seconds to read."""
    return any(folder.name == "glm" and (folder / "glm.hpp").is_file() for folder in path.parents)


def _too_large(path: str) -> ValueError:
    return ValueError(
        f"{path} is too large: a source and its headers may have {MAX_BYTES >> 20} MiB"
    )


def replace_includes(text: str, replacement: Callable[[str, bool], str | None]) -> str:
    """Calls `replacement(header, is_quoted)` for each include, which stays if that gives None."""
    code = preprocessor.without_comments(text)

    def replace(match: re.Match[str]) -> str:
        is_live = "#" in code[match.start() : match.end()]
        header = replacement(match[2], match[1] == '"') if is_live else None
        return f"#include {header}" if header else match[0]

    return _INCLUDE.sub(replace, text)


def _escaped(path: str) -> str:
    return re.sub(r'["\\]', r"\\\g<0>", path)


def _read(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise _too_large(str(path))
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:  # Only comments hold anything but ASCII.
        text = data.decode("utf-8-sig", "replace")
    if "\0" in text:
        raise ValueError(f"{path} is not text in UTF-8, or in UTF-16 with a byte-order mark")
    return re.sub(r"\r\n?", "\n", text)


def _origin(text: str) -> tuple[str, int]:
    """The Python file and line where `text` was written, if a caller's file holds it."""
    wanted = [line.strip() for line in text.split("\n")]
    first = next((i for i, line in enumerate(wanted) if line), 0)
    for path, caller_line in _callers():
        lines = linecache.getlines(path)
        starts = [
            start
            for start in range(len(lines) - len(wanted) + 1)
            if wanted[first] in lines[start + first]
            # A line with a backslash was spelled differently.
            and all(
                w in line or "\\" in line for w, line in zip(wanted, lines[start:], strict=False)
            )
        ]
        if starts:
            return path, 1 + min(starts, key=lambda start: abs(start - caller_line))
    return "<source>", 1


def _callers() -> Iterator[tuple[str, int]]:
    """The files and lines of the three innermost frames outside jaxkern."""
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frame = inspect.currentframe()
    seen = 0
    while frame and seen < 3:
        if not frame.f_code.co_filename.startswith(package):
            seen += 1
            yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
