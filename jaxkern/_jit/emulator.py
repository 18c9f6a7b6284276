"""Compiles CUDA source with the host's compiler, for the scheduler in ffi/runtime to run."""

import contextlib
import dataclasses
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from jaxkern import _native
from jaxkern._jit import headers, nvrtc
from jaxkern._jit.compiler import (
    INCLUDE_DIR,
    Binary,
    CompileError,
    Compiler,
    Program,
    Unsupported,
)
from jaxkern._jit.cpp import preprocessor, syntax
from jaxkern._jit.cpp.source import Edit, Source

_FLAGS = shlex.split(
    "-x c++ -std=c++20 -O2 -fPIC -fvisibility=hidden"
    " -fno-strict-aliasing -fwrapv -fno-math-errno"
    # What CUDA rejects, or runs harmlessly, must not become a crash here.
    " -Werror=return-type -Werror=frame-larger-than=524288 -Wno-narrowing"
)
# An option of generated source that uses shared memory as a user's kernel does.
USERS_SHARED_MEMORY = "-DJAXKERN_USERS_SHARED_MEMORY"
_EXPORT = 'extern "C" __attribute__((visibility("default")))'
_KERNEL_FLAGS = ("-fno-exceptions", "-fno-rtti", "-D__CUDA_ARCH__=800")
# include/jaxkern/emulator/undefined.h has their handlers, so the sanitizer's library is not linked.
_CHECKS = (
    "-fsanitize=float-cast-overflow,integer-divide-by-zero,signed-integer-overflow,shift-exponent"
)
_LOCKSTEP_CHECK = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
_FLUSHES_SUBNORMALS = re.compile(r"--?(use_fast_math|ftz=true)")
# These change a result by rounding at most.
_IGNORED_OPTION = re.compile(
    r"-[Gw]|-O\d|--?(std|arch|gpu-architecture|maxrregcount|fmad|ftz|prec-div|prec-sqrt|dopt"
    r"|Xptxas|ptxas-options|Ofc|Ofast-compile|split-compile|diag-\w+)=.*"
    r"|--?(use_fast_math|lineinfo|generate-line-info|device-debug|restrict|disable-warnings"
    r"|extra-device-vectorization|device-int128|default-device|device-as-default-execution-space"
    r"|no-cache|minimal)"
)
_GPU_ONLY = {
    r"\b(asm|__asm__)\b": "inline PTX",
    r"\bcub\b|\b(Block|Warp)(Reduce|Scan|Load|Store|RadixSort)\s*<": "CUB",
    r"\bwmma\b|mma_sync|_matrix_sync": "WMMA",
    r"\bthrust\b": "Thrust",
    r"\bcurand": "cuRAND",
    r"\b(cublas|cudnn|cufft|cusolver|cusparse)[A-Z]": "CUDA's libraries",
    r"memcpy_async|__pipeline_": "asynchronous copies",
    r"\bcuda::(?!std\b)": "libcu++",
    r"\b(tex|surf)[123]D": "textures",
}
# As in `volatile float* s = ...; s[i] += s[i + 16];`. It would compile here, and be wrong.
_LOCKSTEP = re.compile(r"\bvolatile\b[\w\s*]*\b(\w+)\s*[\[=,);](?s:.*)\b\1\[[^;]*=[^;]*\b\1\[")
_SHARED = re.compile(r"\b(extern\s+(?:\w+\s+)*?)?__shared__\b([^;{}#]*);")
_ALIGNMENT = re.compile(r"\b(__align__|alignas|__attribute__)\s*\((?:[^()]|\([^()]*\))*\)")


@dataclasses.dataclass(frozen=True)
class Emulator(Compiler):
    """One that `is_hosted` compiles a host function, with the standard library and its launches."""

    command: tuple[str, ...]
    is_hosted: bool = False

    def version(self) -> object:
        status = os.stat(self.command[0])
        return (
            self.command,
            status.st_size,
            status.st_mtime,
            platform.platform(),
            self._flags,
            _CHECKS,
        )

    @property
    def _flags(self) -> list[str]:
        return [*_FLAGS, *(["-DJAXKERN_HOSTED"] if self.is_hosted else _KERNEL_FLAGS)]

    def headers_for(self, header: str, code: str) -> list[str]:
        return (headers.for_the_host if self.is_hosted else headers.for_the_emulator)(header, code)

    def prelude(self) -> str:
        return "" if self.is_hosted else super().prelude()

    def rewrite(self, source: Source) -> Source:
        edits = {i: list(_shared_memory_edits(file.code)) for i, file in enumerate(source.files)}
        for i, file in enumerate(source.files):
            if "<<<" in file.code:
                edits[i] += _launch_edits(source.outlines[i].tree, 0)
                for macro in preprocessor.macros_in(file.code):
                    if "<<<" in macro.body:
                        statement = macro.body.replace("##", "__") + ";"
                        edits[i] += _launch_edits(syntax.Tree(statement, {}), macro.start)
        return source.edited(edits)

    def epilogue(self, program: Program) -> str:
        source, lines = program.source, []
        if not source.is_generated:
            lines.append("#include <jaxkern/emulator/undefined.h>")
        if self._checks_lockstep(source):
            lines.append("#include <jaxkern/emulator/lockstep.h>")
        if program.keeps_subnormals and not any(map(_FLUSHES_SUBNORMALS.fullmatch, source.options)):
            lines.append(f"{_EXPORT} const bool jaxkern_keeps_subnormals = true;")
        if not self.is_hosted:
            arrays = "".join(f"jaxkern::Untyped{{b->arrays[{i}]}}, " for i in range(program.arrays))
            lines += [
                f"{_EXPORT} void jaxkern_emulate_1(jaxkern::abi::Block* b) {{",
                f"  const auto& numbers = *(const jaxkern::Numbers<{program.numbers}>*)b->numbers;",
                f"  jaxkern::run_threads(b, [&] {{ {program.symbol}({arrays}numbers); }});",
                "}",
            ]
        return "\n".join(lines)

    def _checks_lockstep(self, source: Source) -> bool:
        """Code with `__syncwarp` was written for lanes that run apart."""
        has_shared = (
            USERS_SHARED_MEMORY in source.options
            if source.is_generated
            else "__shared__" in source.code
        )
        may_rely = has_shared and "__syncwarp" not in source.code
        return may_rely and not self.is_hosted and _is_gcc(self.command)

    def run(self, folder: Path, source: Source) -> tuple[bytes, str, str]:
        flags = [*self._flags, *filter(is_macro, source.options), f"-I{INCLUDE_DIR}"]
        flags += [] if source.is_generated else [_CHECKS]
        flags += ["-fsanitize=alignment"] * ("-DJAXKERN_EXTENSION" in source.options)
        flags += _LOCKSTEP_CHECK * self._checks_lockstep(source)
        for step in [*flags, "-c", "main.cu"], ["-shared", "-s", "main.o", "-o", "kernel.so"]:
            done = subprocess.run(
                [*self.command, *step],
                cwd=folder,
                env=os.environ | {"LC_ALL": "C"},
                capture_output=True,
            )
            if done.returncode:
                return b"", done.stderr.decode(errors="replace"), ""
        return (folder / "kernel.so").read_bytes(), "", ""

    def compile(self, program: Program) -> Binary:
        if relies_on_lockstep(program.source.code):
            raise _cannot_run("warps in lockstep (volatile shared memory and no __syncwarp)")
        for option in program.source.options:
            if not is_macro(option) and not _IGNORED_OPTION.fullmatch(option):
                raise _cannot_run(f"code with the option {option}")
        try:
            return super().compile(program)
        except CompileError as error:
            if construct := self._unsupported_construct(program, str(error)):
                raise _cannot_run(construct) from error
            raise

    def _unsupported_construct(self, program: Program, log: str) -> str | None:
        """What the emulator lacks, or None if the error may be the user's own mistake."""
        lines = log.splitlines()
        first = next((i for i, line in enumerate(lines) if "error" in line.lower()), 0)
        if not self.is_hosted:
            with contextlib.suppress(Unsupported):  # Then there is only the log to go by.
                _compile_for_any_gpu(program)
                return _gpu_only(program.source.code) or f"this: {lines[first]}"
        # The compiler quotes the source under its message. Only inline PTX reaches the assembler.
        return _gpu_only("asm" if ": Error:" in lines[first] else " ".join(lines[first:][:2]))


@functools.cache
def local_compiler(is_hosted: bool = False) -> Emulator:
    name, *arguments = shlex.split(os.environ.get("CXX") or "c++")
    if not (path := shutil.which(name)):
        raise Unsupported(f"the emulator needs a C++ compiler, and {name} is not on PATH; set CXX")
    max_shared_bytes = _native.CONSTANTS["emulator_shared_bytes"]
    return Emulator("the emulator", max_shared_bytes, (path, *arguments), is_hosted)


@functools.cache
def _is_gcc(command: tuple[str, ...]) -> bool:
    return b"Free Software" in subprocess.run([*command, "--version"], capture_output=True).stdout


def relies_on_lockstep(code: str) -> bool:
    return bool(_LOCKSTEP.search(code)) and "__syncwarp" not in code


def _cannot_run(construct: str) -> Unsupported:
    return Unsupported(f"the CPU emulator cannot run {construct}")


def _gpu_only(code: str) -> str | None:
    # File-wide `using namespace` says nothing of one function.
    code = re.sub(r"using\s+namespace[^;]*;", "", code)
    return next((name for pattern, name in _GPU_ONLY.items() if re.search(pattern, code)), None)


def is_macro(option: str) -> bool:
    return option.startswith(("-D", "-U"))


def _compile_for_any_gpu(program: Program) -> None:
    """Raises NVRTC's error, unless the program suits this machine's card or Hopper."""
    compiler = nvrtc.local_compiler()
    try:
        compiler.compile(program)
    except CompileError:
        dataclasses.replace(compiler, capability=90).compile(program)


def _launch_edits(tree: syntax.Tree, offset: int) -> Iterator[Edit]:
    """`f<<<a, b>>>(x)` becomes `jaxkern::launcher([&](auto... x) { f(x...); }, a, b)(x)`."""
    for node in syntax.descendants(tree.root):
        if node.type == "kernel_call_syntax" and node.parent:
            call, start, end = (offset + at for at in (node.parent.start_byte, *node.byte_range))
            yield call, call, "jaxkern::launcher([&](auto... jaxkern_x) { "
            yield start, start + len("<<<"), "(jaxkern_x...); }, "
            yield end - len(">>>"), end, ")"
            for argument in node.parent.children[-1].children:
                if argument.type == "null":  # NULL would be deduced as an integer.
                    yield offset + argument.start_byte, offset + argument.end_byte, "nullptr"


def _shared_memory_edits(code: str) -> Iterator[Edit]:
    """Binds dynamic shared arrays to the block's memory, and registers static ones."""
    for match in _SHARED.finditer(code):
        declaration = match[0]
        variables = _ALIGNMENT.sub("", match[2])
        if match[1]:
            qualifiers = _ALIGNMENT.sub("", match[1].removeprefix("extern"))
            reference = re.sub(r"(\w+)\s*\[\s*\]", r"(&\1)[]", variables)
            declaration = f"thread_local {qualifiers}{reference} = jaxkern::DynamicShared();"
        else:
            declarators = (
                re.sub(r"\[.*", "", v, flags=re.DOTALL)
                for v in preprocessor.split_at_commas(variables)
            )
            names = [preprocessor.IDENTIFIER.findall(declarator)[-1] for declarator in declarators]
            declaration += (
                f" [[maybe_unused]] static thread_local bool jaxkern_has_{names[0]} ="
                f" jaxkern::declare_shared({', '.join(names)});"
            )
        yield *match.span(), declaration
