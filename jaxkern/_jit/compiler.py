"""What the two compilers share: a program, its binary, and the cache in between."""

import abc
import dataclasses
import functools
import re
import tempfile
from pathlib import Path

from jaxkern._jit import cache
from jaxkern._jit.source import File, Source

INCLUDE_DIR = Path(__file__).parent / "include"
_ENTRY_ASSERTION = re.compile(r'static.assert.*?jaxkern: (.*?)"?$')
_HEADERS_FOR = {
    "cuda_fp16.h": r"\b(__half2?|__float2half|__half2float)\b",
    "cuda_bf16.h": r"\b(__nv_bfloat162?|__float2bfloat16|__bfloat162float)\b",
}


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
    def run(self, folder: Path, options: tuple[str, ...]) -> tuple[bytes, str, str]:
        """Compiles main.cu, and returns the image, the log and any PTX."""

    def portable_ptx(self, folder: Path, options: tuple[str, ...], ptx: str) -> str:
        """PTX for as many cards as can run main.cu, which compiled to `ptx` for this one."""
        return ptx

    def rewrite(self, file: File, program: Program) -> str:
        return file.text

    def epilogue(self, program: Program) -> str:
        return ""

    def compile(self, program: Program) -> Binary:
        """Raises `TypeError` if the entry rejects the operands, or else `CompileError`."""
        binary = _cached(self, program)
        if binary.image:
            return binary
        first_error = re.search(r"^.*: (fatal |catastrophic )?error\b.*$", binary.log, re.MULTILINE)
        if assertion := first_error and _ENTRY_ASSERTION.search(first_error[0]):
            raise TypeError(f"{program.function}: {assertion[1]}")
        raise CompileError(f"{program.function} does not compile:\n{binary.log}{program.hint}")


@functools.cache
def _headers_digest() -> str:
    return cache.digest([path.read_bytes() for path in sorted(INCLUDE_DIR.rglob("*.h"))])


@functools.lru_cache(maxsize=512)
def _cached(compiler: Compiler, program: Program) -> Binary:
    files = program.source.copies(lambda file: compiler.rewrite(file, program))
    files["main.cu"] = "\n".join(
        [
            program.prologue,
            "#include <jaxkern/prelude.h>",
            "#include <jaxkern/constants.h>",
            *(
                f"#include <{header}>"
                for header, types in _HEADERS_FOR.items()
                if re.search(types, program.entry) or program.source.mentions(types)
            ),
            program.entry,
            compiler.epilogue(program),
        ]
    )
    key = cache.digest(compiler.version(), _headers_digest(), files, program.source.options)
    if entry := cache.read(key):
        return Binary(key, entry[1], **entry[0])
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, "utf-8")
        image, log, ptx = compiler.run(Path(folder), program.source.options)
        log = log.replace(f"{folder}/", "")
        portable_ptx = ptx and compiler.portable_ptx(Path(folder), program.source.options, ptx)
    # A failure is cached too, if the code caused it and not the machine.
    if image or re.search(r"\d[):]+ error|too much shared", log):
        cache.write(key, {"log": log, "ptx": ptx, "portable_ptx": portable_ptx}, image)
    return Binary(key, image, log, ptx, portable_ptx)
