"""What the compilers share: a program, its binary, and the cache in between."""

import abc
import collections
import dataclasses
import functools
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from jaxkern._jit import cache, headers, missing_headers
from jaxkern._jit.cpp import guards
from jaxkern._jit.cpp.guards import Guard
from jaxkern._jit.cpp.source import Edit, Source, optional_includes

INCLUDE_DIR = Path(__file__).parent / "include"
_ENTRY_ASSERTION = re.compile(r'static.assert.*?jaxkern: (.*?)"?$')
_ERROR = re.compile(r"^.*: (fatal |catastrophic )?error\b.*$", re.MULTILINE)
_WARNING = re.compile(r"^.*: warning\b.*\n(?:[ \t].*\n|\n)*", re.MULTILINE)


class CompileError(Exception):
    """CUDA source did not compile. The message is the compiler's, at the user's own line.

    >>> try:
    ...     jk.elementwise("__device__ float f(float x) { return y; }", "f")(1.0)
    ... except jk.CompileError as error:
    ...     print("error" in str(error))
    True
    """


class Unsupported(Exception):
    """This platform cannot run the code. The message completes a sentence after "because"."""


@dataclasses.dataclass(frozen=True)
class Program:
    """A user's source, and a generated entry that calls `function` in it.

    Attributes:
      prologue: what comes before the prelude.
      arrays: how many pointers the entry takes, before its `numbers` numbers.
    """

    source: Source
    function: str
    prologue: str
    entry: str
    symbol: str
    arrays: int
    numbers: int
    hint: str = ""  # For a compile error.
    keeps_subnormals: bool = True  # As a GPU does. XLA on a CPU flushes them to 0.
    is_portable: bool = True  # Whether it is compiled a second time, to PTX for other cards.


@dataclasses.dataclass(frozen=True)
class Binary:
    digest: str
    image: bytes  # Empty if compiling failed.
    log: str
    ptx: str = ""
    portable_ptx: str = ""  # For cards other than the one that `image` is for.


@dataclasses.dataclass(frozen=True)
class Compiler(abc.ABC):
    """Compiles for one device, which gives a block `max_shared_bytes`."""

    device: str
    max_shared_bytes: int

    @abc.abstractmethod
    def version(self) -> object:
        """Changes when the same input may give another binary."""

    @abc.abstractmethod
    def run(self, folder: Path, source: Source) -> tuple[bytes, str, str]:
        """Compiles main.cu, and returns the image, the log and any PTX."""

    def portable_ptx(self, folder: Path, options: tuple[str, ...], ptx: str) -> str:
        """PTX for as many cards as can run main.cu, which compiled to `ptx` for this one."""
        return ptx

    @abc.abstractmethod
    def headers_for(self, header: str, code: str) -> list[str]:
        """What to include in place of a header that is not the user's, for this code."""

    @property
    def guarded_operators(self) -> Sequence[str]:
        return ()

    def rewrite(self, source: Source) -> Source:
        return source

    def prelude(self) -> str:
        return "#include <jaxkern/prelude.h>\n#include <jaxkern/constants.h>"

    def epilogue(self, program: Program) -> str:
        return ""

    def compile(self, program: Program) -> Binary:
        """Raises `TypeError` if the entry rejects the operands, or else `CompileError`."""
        binary = _cached(self, program)
        if binary.image:
            return binary
        if explanation := missing_headers.explanation(program.source, binary.log):
            raise CompileError(f"{program.function} does not compile:\n{explanation}")
        first_error = _ERROR.search(binary.log)
        if assertion := first_error and _ENTRY_ASSERTION.search(first_error[0]):
            raise TypeError(f"{program.function}: {assertion[1]}")
        # What leads up to the first error, such as a chain of templates, goes after it.
        start, source = first_error.start() if first_error else 0, program.source
        log = _WARNING.sub("", binary.log[start:] + binary.log[:start])
        unusual = filter(headers.may_be_missing, source.headers)
        unknown = [h for h in unusual if self.headers_for(h, source.code) in ([], [h])]
        if unknown and re.search(r"undefined|undeclared|not declared|not name a type", log):
            log += f"Headers for the host, or not found, are left out: see {', '.join(unknown)}.\n"
        raise CompileError(f"{program.function} does not compile:\n{log}{program.hint}")


@functools.cache
def headers_digest() -> str:
    return cache.digest([path.read_bytes() for path in sorted(INCLUDE_DIR.rglob("*.h"))])


@functools.lru_cache(maxsize=512)
def _cached(compiler: Compiler, program: Program) -> Binary:
    source = program.source
    wanted = [] if source.is_generated else guards.find(source, compiler.guarded_operators)
    build = functools.partial(_build, compiler, program)
    if (binary := build(wanted)).image or not wanted:
        return binary
    # The user's own mistakes are reported in the user's own text.
    if not (binary := build([])).image:
        return binary
    return build(guards.accepted(wanted, lambda tried: bool(build(tried).image)))


def _build(compiler: Compiler, program: Program, chosen: Sequence[Guard]) -> Binary:
    code = f"{program.source.code}\n{program.entry}"
    edits = collections.defaultdict[int, list[Edit]](list)
    for guard in chosen:
        edits[guard.file].append(guard.edit)
    source = compiler.rewrite(program.source.edited(edits) if edits else program.source)
    files = source.edited(missing_headers.checks(source)).copies(
        lambda h: optional_includes(compiler.headers_for(h, code)) + missing_headers.note(h)
    )
    implied = [h for header in headers.implied_by(code) for h in compiler.headers_for(header, code)]
    files["main.cu"] = "\n".join(
        [
            program.prologue,
            compiler.prelude(),
            optional_includes(implied + ["jaxkern/guards.h"] * bool(chosen)),
            program.entry,
            compiler.epilogue(program),
        ]
    )
    key = cache.digest(
        compiler.version(), headers_digest(), files, source.options, program.is_portable
    )
    if entry := cache.read(key):
        return Binary(key, entry[1], **entry[0])
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, "utf-8")
        image, log, ptx = compiler.run(Path(folder), source)
        log = log.replace(f"{folder}/", "")
        is_wanted = ptx and program.is_portable
        portable_ptx = compiler.portable_ptx(Path(folder), source.options, ptx) if is_wanted else ""
    # A failure is cached too, if the code caused it and not the machine.
    if image or re.search(r"\d[):]+ error|too much shared", log):
        cache.write(key, {"log": log, "ptx": ptx, "portable_ptx": portable_ptx}, image)
    return Binary(key, image, log, ptx, portable_ptx)
