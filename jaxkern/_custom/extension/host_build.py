"""Compiles an extension's host code into a program, with the host's C++ compiler."""

import dataclasses
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxkern._custom.extension.host_source import INCLUDE_MARK, HostSource
from jaxkern._jit import cache, emulator, headers, missing_headers
from jaxkern._jit.compiler import INCLUDE_DIR, CompileError, headers_digest
from jaxkern._jit.cpp.source import Source, optional_includes

_FLAGS = "-x c++ -std=c++20 -w -Wno-narrowing -DJAXKERN_HOSTED -DJAXKERN_EXTENSION"
_OF_CUDA = "-DCUDA_VERSION=12080 -DCUDART_VERSION=12080"
_OF_NVCC = "-D__CUDACC__ -D__NVCC__ -D__CUDACC_VER_MAJOR__=12 -D__CUDACC_VER_MINOR__=8"
_UNDEFINED = re.compile(r"undefined (?:reference to|symbol:) `?(\w+)|\"_(\w+)\", referenced from")
_MAX_ROUNDS = 16  # Leaving a declaration out may break those that use it.


@dataclasses.dataclass(frozen=True)
class Unit:
    """One compiled file.

    Attributes:
      places: for each line that the compiler saw, the user's file and line.
      unbound: the compiler's message for each name whose binding does not compile.
    """

    key: str
    image: bytes
    places: Sequence[str] = ()
    unbound: Mapping[str, str] = dataclasses.field(default_factory=dict)


class HostProgram:
    """The executable lasts as long as this object does."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._command = emulator.local_compiler(is_hosted=True).command
        self._version = emulator.local_compiler(is_hosted=True).version(), _FLAGS, headers_digest()
        self.sources = {f"unit{i}.cc": source for i, source in enumerate(sources)}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            main = pool.submit(self._generated, "#include <jaxkern/extension/main.h>")
            self.units = dict(zip(self.sources, pool.map(self._unit, self.sources), strict=True))
        self._folder = tempfile.TemporaryDirectory()
        self.path = Path(self._folder.name, "extension")
        self.path.write_bytes(self._linked([main.result(), *self.units.values()]))
        self.path.chmod(0o700)

    def place(self, file: str, line: int) -> str | None:
        """The user's file and line, unless that is one of jaxkern's own."""
        return self.units[file].places[line - 1] if file in self.units else None

    def _run(self, files: Mapping[str, str | bytes], *arguments: str) -> tuple[bytes | None, str]:
        """The output, if there is one, and the log."""
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(
                    content.encode() if isinstance(content, str) else content
                )
            done = subprocess.run(
                [*self._command, *arguments, "-o", "output"],
                cwd=folder,
                env=os.environ | {"LC_ALL": "C"},
                capture_output=True,
            )
            output = None if done.returncode else Path(folder, "output").read_bytes()
        return output, done.stderr.decode(errors="replace")

    def _compile(self, name: str, text: str) -> tuple[bytes | None, str]:
        return self._run({name: text}, *_FLAGS.split(), f"-I{INCLUDE_DIR}", "-c", name)

    def _generated(self, text: str) -> Unit:
        if entry := cache.read(key := cache.digest(self._version, text)):
            return Unit(key, entry[1])
        image, log = self._compile("main.cc", text)
        if image is None:
            raise CompileError(f"jaxkern's stand-in for PyTorch does not compile:\n{log}")
        cache.write(key, {}, image)
        return Unit(key, image)

    def _preprocessed(self, source: Source) -> str:
        files = source.edited(missing_headers.checks(source)).copies(
            lambda header: f'{INCLUDE_MARK} "{header}"\n{missing_headers.note(header)}'
        )
        is_cuda = not source.files[0].path.endswith((".cpp", ".cc", ".cxx", ".c"))
        macros = [
            *f"{_OF_CUDA} {_OF_NVCC * is_cuda}".split(),
            *filter(emulator.is_macro, source.options),
        ]
        text, log = self._run(files, "-x", "c++", "-std=c++20", "-w", *macros, "-E", "0.cuh")
        if text is None:
            reason = missing_headers.explanation(source, log) or log
            raise CompileError(f"{source.files[0].path} does not compile:\n{reason}")
        return text.decode()

    def _unit(self, name: str) -> Unit:
        source = self.sources[name]
        if entry := cache.read(key := cache.digest(self._version, name, source.digest)):
            return Unit(key, entry[1], **entry[0])
        host = HostSource.of(name, self._preprocessed(source))
        # These go first, since they would define `assert` again.
        opening = optional_includes(
            h for header in host.headers for h in headers.for_a_wrapper(header)
        )
        opening += "#include <jaxkern/extension/host.h>\n#line 1\n"
        for _ in range(_MAX_ROUNDS):
            before = host.text
            image, log = self._compile(name, opening + host.text)
            if image is not None:
                metadata: dict[str, Any] = {"places": host.places, "unbound": host.unbound}
                cache.write(key, metadata, image)
                return Unit(key, image, **metadata)
            errors = _errors(host, log)
            host.leave_out(errors)
            if host.text == before:
                break
        reason = "\n".join(errors.values()) or log
        raise CompileError(f"{source.files[0].path} does not compile:\n{reason}")

    def _linked(self, units: list[Unit]) -> bytes:
        """A function that no file defines raises an error if it is called."""
        if entry := cache.read(key := cache.digest("program", [unit.key for unit in units])):
            return entry[1]
        spelling = [] if os.uname().sysname == "Darwin" else ["-Wl,--no-demangle"]
        for _ in range(2):
            files = {f"{i}.o": unit.image for i, unit in enumerate(units)}
            image, log = self._run(files, *files, *spelling)
            if image is not None:
                cache.write(key, {}, image)
                return image
            missing = sorted({a or b for a, b in _UNDEFINED.findall(log)})
            stubs = (
                f'extern "C" void {name}() {{ using namespace jaxkern::extension; '
                f'fail("undefined", Site(), {{demangled("{name}")}}); }}'
                for name in missing
            )
            units = [
                *units,
                self._generated("\n".join(["#include <jaxkern/extension/host.h>", *stubs])),
            ]
        raise CompileError(f"the extension does not link:\n{log}")


def _errors(host: HostSource, log: str) -> dict[int, str]:
    """The first message for each line. One in a header counts for the line that led there."""
    lines = re.findall(r"^([^\s:]+):(\d+):(?:\d+:)? *(.*)", log, re.MULTILINE)
    errors: dict[int, str] = {}
    left_out = ", ".join(filter(headers.may_be_the_users, host.headers))
    hint = f"\nHeaders that are not found are left out: see {left_out}." if left_out else ""
    for i, (_, _, text) in enumerate(lines):
        if not re.match(r"(fatal )?error: ", text):
            continue
        # GCC says what led there before an error, and Clang says it afterwards.
        before = [x for x in lines[:i] if re.match("(recursively )?required ", x[2])][-1:]
        is_in_macro = "in expansion of macro" in "".join(x[2] for x in lines[i + 1 : i + 2])
        nearby = [lines[i], *([] if is_in_macro else before), *lines[i + 1 :]]
        if own := next((int(line) for name, line, _ in nearby if name == host.name), None):
            own = min(own, len(host.places))
            errors.setdefault(own, f"{host.places[own - 1]}: {text}{hint}")
    return errors
