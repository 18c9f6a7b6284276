"""Compiles CUDA source with the host's compiler, for the scheduler in ffi/runtime to run."""

import dataclasses
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from jaxkern import _native
from jaxkern._jit import nvrtc, outline
from jaxkern._jit.compiler import (
    INCLUDE_DIR,
    Binary,
    CompileError,
    Compiler,
    Program,
    Unsupported,
)
from jaxkern._jit.source import File, replace_includes

_FLAGS = shlex.split(
    "-x c++ -std=c++20 -O2 -shared -fPIC -s -fvisibility=hidden"
    " -fno-strict-aliasing -fwrapv -fno-math-errno -fno-exceptions -fno-rtti"
    # What CUDA rejects, or runs harmlessly, must not become a crash here.
    " -Werror=return-type -Werror=frame-larger-than=524288 -Wno-narrowing"
    " -D__CUDA_ARCH__=800"
)
_REPLACED_HEADERS = {
    r"cuda_(fp16|bf16)\.h": "<jaxkern/emulator/half.h>",
    r"cooperative_groups(\.h|/.*)": "<jaxkern/emulator/cooperative_groups.h>",
    r"(cub|cuda|thrust)/.*|mma\.h|cuda_(pipeline|fp8)\.h|curand_kernel\.h": "<jaxkern/constants.h>",
}
_GPU_ONLY = {
    r"\b(asm|__asm__)\b": "inline PTX",
    r"\bcub\b|\b(Block|Warp)(Reduce|Scan|Load|Store|RadixSort)\s*<": "CUB",
    r"\bwmma\b|mma_sync|_matrix_sync": "WMMA",
    r"\bthrust\b": "Thrust",
    r"\bcurand": "cuRAND",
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
    command: tuple[str, ...]

    def version(self) -> object:
        status = os.stat(self.command[0])
        return self.command, status.st_size, status.st_mtime, platform.platform(), _FLAGS

    def rewrite(self, file: File, program: Program) -> str:
        text = file.text
        stubbed, named = _stubbed_functions(program)
        # Another kernel in the file may need a GPU. That must not keep this one from running.
        for other in reversed(file.declarations):
            if other in stubbed:
                # Its types may need a GPU too, so it stays declared only if other code names it.
                start, body = other.start, ""
                if other.name in named:
                    start, body = other.start + other.body_offset, "{ __builtin_trap(); }"
                end = other.start + len(other.code)
                text = text[:start] + body + "\n" * text.count("\n", start, end) + text[end:]
        return replace_includes(_with_shared_memory(text), _replacement_header)

    def epilogue(self, program: Program) -> str:
        arrays = "".join(f"jaxkern::Untyped{{b->arrays[{i}]}}, " for i in range(program.arrays))
        return f"""
extern "C" __attribute__((visibility("default"))) void jaxkern_emulate_1(jaxkern::abi::Block* b) {{
  const auto& numbers = *(const jaxkern::Numbers<{program.numbers}>*)b->numbers;
  jaxkern::run_threads(b, [&] {{ {program.symbol}({arrays}numbers); }});
}}"""

    def run(self, folder: Path, options: tuple[str, ...]) -> tuple[bytes, str, str]:
        main = folder / "main.cu"
        main.write_text(replace_includes(main.read_text("utf-8"), _replacement_header), "utf-8")
        macros = [option for option in options if option.startswith(("-D", "-U"))]
        done = subprocess.run(
            [*self.command, *_FLAGS, *macros, f"-I{INCLUDE_DIR}", "main.cu", "-o", "kernel.so"],
            cwd=folder,
            env=os.environ | {"LC_ALL": "C"},
            capture_output=True,
        )
        image = b"" if done.returncode else (folder / "kernel.so").read_bytes()
        return image, done.stderr.decode(errors="replace"), ""

    def compile(self, program: Program) -> Binary:
        code = program.source.code_of(program.function)
        if _LOCKSTEP.search(code) and "__syncwarp" not in code:
            raise _cannot_run("warps in lockstep (volatile shared memory and no __syncwarp)")
        try:
            return super().compile(program)
        except CompileError as error:
            if construct := _gpu_only(code):
                raise _cannot_run(construct) from error
            if _compiles_for_a_gpu(program):
                lines = (line for line in str(error).splitlines() if "error" in line)
                raise _cannot_run(f"this: {next(lines, error)}") from error
            raise


@functools.cache
def local_compiler() -> Emulator:
    name, *arguments = shlex.split(os.environ.get("CXX") or "c++")
    if not (path := shutil.which(name)):
        raise Unsupported(f"the emulator needs a C++ compiler, and {name} is not on PATH; set CXX")
    return Emulator("the emulator", _native.CONSTANTS["emulator_shared_bytes"], (path, *arguments))


@functools.lru_cache(maxsize=1)  # Each of a program's files asks.
def _stubbed_functions(program: Program) -> tuple[set[outline.Declaration], set[str]]:
    """The unused functions that need a GPU, and the names in all other declarations."""
    source, used = program.source, _reachable(program)
    stubbed = {
        d
        for d in source.declarations
        if d.name and d.parameters is not None and d.code.endswith("}") and d not in used
        if _gpu_only(source.code_of(d.name))
    }
    rest = " ".join(d.code for d in source.declarations if d not in stubbed)
    return stubbed, set(outline.IDENTIFIER.findall(rest))


def _reachable(program: Program) -> set[outline.Declaration]:
    """What the kernel uses, and what the methods of plain classes do, which are always compiled."""
    declarations = program.source.declarations
    classes = [
        d.name
        for d in declarations
        if d.name and d.parameters is None and not d.is_template and "#" not in d.head
    ]
    return {
        used
        for name in (program.function, *classes)
        for used in outline.used_by(name, declarations)
    }


def _cannot_run(construct: str) -> Unsupported:
    return Unsupported(f"the CPU emulator cannot run {construct}")


def _gpu_only(code: str) -> str | None:
    # File-wide `using namespace` says nothing of one function.
    code = re.sub(r"using\s+namespace[^;]*;", "", code)
    return next((name for pattern, name in _GPU_ONLY.items() if re.search(pattern, code)), None)


def _compiles_for_a_gpu(program: Program) -> bool:
    try:
        return bool(nvrtc.local_compiler().compile(program))
    except (Unsupported, CompileError, TypeError):
        return False


def _replacement_header(header: str, is_quoted: bool) -> str | None:
    return next(
        (
            replacement
            for pattern, replacement in _REPLACED_HEADERS.items()
            if re.fullmatch(pattern, header)
        ),
        None,
    )


def _with_shared_memory(text: str) -> str:
    """Binds dynamic shared arrays to the block's memory, and registers static ones."""
    pieces, done = [], 0
    for match in _SHARED.finditer(outline.without_comments(text)):
        declaration = match[0]
        variables = _ALIGNMENT.sub("", match[2])
        if match[1]:
            qualifiers = _ALIGNMENT.sub("", match[1].removeprefix("extern"))
            reference = re.sub(r"(\w+)\s*\[\s*\]", r"(&\1)[]", variables)
            declaration = f"thread_local {qualifiers}{reference} = jaxkern::DynamicShared();"
        else:
            declarators = (
                re.sub(r"\[.*", "", v, flags=re.DOTALL) for v in outline.split_at_commas(variables)
            )
            names = [outline.IDENTIFIER.findall(declarator)[-1] for declarator in declarators]
            declaration += (
                f" [[maybe_unused]] static thread_local bool jaxkern_has_{names[0]} ="
                f" jaxkern::declare_shared({', '.join(names)});"
            )
        pieces += [text[done : match.start()], declaration]
        done = match.end()
    return "".join([*pieces, text[done:]])
