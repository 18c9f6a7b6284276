"""A user's CUDA source with the headers that it includes, read once.

Compilers get this snapshot and never the files, so what is compiled is what the cache key covers.
"""

import codecs
import dataclasses
import functools
import inspect
import linecache
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxkern._jit import cache, outline

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*([<"])([^>"\n]+)[>"]', re.MULTILINE)
# NVRTC has no standard library, so the prelude stands in for these on both platforms.
_IN_PRELUDE = re.compile(
    r"algorithm|c(assert|float|limits|math|stddef|stdint|stdio|stdlib|string)"
    r"|(assert|float|limits|math|stddef|stdint|stdio|stdlib|string)\.h"
    r"|cuda\.h|cuda_runtime(_api)?\.h|device_launch_parameters\.h|cuda/std/c(math|stdint|float)"
)
_TYPE_HEADERS = re.compile(r"(cuda/std/)?(bit|limits|type_traits|utility)")


@dataclasses.dataclass(frozen=True)
class File:
    """`text` starts at `line` of `path`. Its includes of a user's files name their copies."""

    path: str
    line: int
    text: str

    @functools.cached_property
    def declarations(self) -> list[outline.Declaration]:
        return list(outline.declarations(self.text))


class Source:
    def __init__(
        self, main: File, folder: Path | None, include_dirs: Sequence[Path], options: Sequence[str]
    ) -> None:
        self.options, self.files = tuple(options), [main]
        self._include_dirs = include_dirs
        self._indices: dict[Path, int] = {}
        self.files[0] = self._resolved(main, folder)
        self.digest = cache.digest(self.files, self.options)

    @classmethod
    def of_text(cls, text: str, include_dirs: Sequence[Path], options: Sequence[str]) -> "Source":
        return cls(File(*_origin(text), text), None, include_dirs, options)

    @classmethod
    def of_file(cls, path: Path, include_dirs: Sequence[Path], options: Sequence[str]) -> "Source":
        return cls(File(str(path), 1, _read(path)), path.parent, include_dirs, options)

    def _resolved(self, file: File, folder: Path | None) -> File:
        def include(header: str, is_quoted: bool) -> str | None:
            folders = [folder, *self._include_dirs] if folder and is_quoted else self._include_dirs
            if path := next((f / header for f in folders if (f / header).is_file()), None):
                return f'"{self._index_of(path.resolve())}.cuh"'
            if _TYPE_HEADERS.fullmatch(header):
                return "<jaxkern/type_headers.h>"
            return "<jaxkern/constants.h>" if _IN_PRELUDE.fullmatch(header) else None

        return dataclasses.replace(file, text=replace_includes(file.text, include))

    def _index_of(self, path: Path) -> int:
        if path not in self._indices:
            index = self._indices[path] = len(self.files)
            self.files.append(File(str(path), 1, _read(path)))
            self.files[index] = self._resolved(self.files[index], path.parent)
        return self._indices[path]

    def copies(self, rewrite: Callable[[File], str]) -> dict[str, str]:
        """Files to compile, from "0.cuh" on, which report errors at the originals' lines."""
        return {
            f"{i}.cuh": f'#line {file.line} "{_escaped(file.path)}"\n{rewrite(file)}\n'
            for i, file in enumerate(self.files)
        }

    @property
    def declarations(self) -> list[outline.Declaration]:
        return [declaration for file in self.files for declaration in file.declarations]

    def code_of(self, function: str) -> str:
        """The code that `function` may use, without comments."""
        return "\n".join(used.code for used in outline.used_by(function, self.declarations))

    def mentions(self, pattern: str) -> bool:
        return any(re.search(pattern, declaration.code) for declaration in self.declarations)


def replace_includes(text: str, replacement: Callable[[str, bool], str | None]) -> str:
    """Calls `replacement(header, is_quoted)` for each include, which stays if that gives None."""
    code = outline.without_comments(text)

    def replace(match: re.Match[str]) -> str:
        is_live = "#" in code[match.start() : match.end()]
        header = replacement(match[2], match[1] == '"') if is_live else None
        return f"#include {header}" if header else match[0]

    return _INCLUDE.sub(replace, text)


def _escaped(path: str) -> str:
    return re.sub(r'["\\]', r"\\\g<0>", path)


def _read(path: Path) -> str:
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
