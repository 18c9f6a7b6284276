"""Compiles a host function and its kernels into a shared library, with nvcc."""

import dataclasses
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxkern import _gpu
from jaxkern._jit import headers, nvrtc
from jaxkern._jit.compiler import INCLUDE_DIR, Compiler, Unsupported
from jaxkern._jit.cpp import guards
from jaxkern._jit.cpp.source import Source

_FLAGS = (
    "-std=c++20 -O3 -w -shared --expt-relaxed-constexpr --extended-lambda -DJAXKERN_HOSTED"
    # Its kernels may still be running when the library is closed, so it is never unloaded.
    " -Xcompiler=-fPIC,-fvisibility=hidden -Xlinker=-s,-z,nodelete,--exclude-libs,ALL"
)
# nvcc passes its arguments through a shell, so only these reach it. Macros go in a file.
_SAFE_OPTION = re.compile(
    r"-O[0-3]|--?(use_fast_math|lineinfo|generate-line-info|restrict|extra-device-vectorization)"
    r"|--?(std|fmad|ftz|prec-div|prec-sqrt|maxrregcount|arch|gpu-architecture)=[\w+]+",
    re.ASCII,
)
_MACRO = re.compile(r"-([DU]) *(\w+(?:\([\w, .]*\))?)(?:=(.*))?", re.ASCII)
_LIBRARIES = ("cublas", "cublasLt", "cufft", "curand", "cusolver", "cusparse")


def check_options(options: tuple[str, ...]) -> None:
    if refused := [o for o in options if not _SAFE_OPTION.fullmatch(o) and not _MACRO.fullmatch(o)]:
        raise ValueError(
            f"a host function cannot take the options {refused}. It takes -D, -U, -I, -O, -std, "
            "-arch, -lineinfo, -maxrregcount, and those of fast math"
        )


@dataclasses.dataclass(frozen=True)
class Nvcc(Compiler):
    path: str
    capability: int

    def version(self) -> object:
        return self.path, os.stat(self.path).st_mtime, self.capability, _FLAGS, nvrtc.header_dirs()

    def headers_for(self, header: str, code: str) -> list[str]:
        return headers.for_nvcc(header, code)

    @property
    def guarded_operators(self) -> Sequence[str]:
        return guards.PRODUCTS

    def prelude(self) -> str:
        return '#include "options.h"'

    def run(self, folder: Path, source: Source) -> tuple[bytes, str, str]:
        options = source.options
        check_options(options)
        (folder / "options.h").write_text("".join(_directives(options)), "utf-8")
        flags = [option for option in options if _SAFE_OPTION.fullmatch(option)]
        if not nvrtc.names_architecture(options):
            flags.append(f"-arch=sm_{self.capability}{'a' * (self.capability >= 90)}")
        # Links with plain names keep every path of this machine out of the shell too.
        (folder / "ours").symlink_to(INCLUDE_DIR)
        (folder / "lib").symlink_to(Path(self.path).parent.parent / "lib")
        flags += ["-I.", "-Iours", "-Llib", *_linked(folder)]
        done = subprocess.run(
            [self.path, *_FLAGS.split(), *flags, "main.cu", "-o", "function.so"],
            cwd=folder,
            env=os.environ | {"LC_ALL": "C"},
            capture_output=True,
        )
        image = b"" if done.returncode else (folder / "function.so").read_bytes()
        return image, (done.stdout + done.stderr).decode(errors="replace"), ""


def _directives(options: tuple[str, ...]) -> Iterator[str]:
    for macro in filter(None, map(_MACRO.fullmatch, options)):
        kind, name, value = macro.groups("1")
        yield f"#define {name} {value}\n" if kind == "D" else f"#undef {name}\n"


def _linked(folder: Path) -> Iterator[str]:
    """The flags for those of CUDA's libraries that the code calls."""
    from cuda import pathfinder

    code = "".join(path.read_text("utf-8") for path in folder.glob("*.cuh"))
    included = "".join(path.read_text("utf-8") for path in folder.glob("header*.h"))
    for name in _LIBRARIES:
        if f"<{name}" in included and re.search(rf"\b{name}[A-Z]\w*\s*\(", code):
            try:
                path = Path(pathfinder.load_nvidia_dynamic_lib(name).abs_path or "")
            except pathfinder.DynamicLibNotFoundError:
                raise Unsupported(f"it calls {name}, which is not installed") from None
            (folder / f"lib{name}.so").symlink_to(path)
            (folder / name).symlink_to(pathfinder.find_nvidia_header_directory(name) or path.parent)
            (folder / f"{name}.flags").write_text(f'-rpath "{path.parent}"', "utf-8")
            yield from (f"-I{name}", "-L.", f"-l{name}", f"-Xlinker=@{name}.flags")


@functools.cache
def local_compiler() -> Nvcc:
    """For the first GPU, or else for the oldest kind that jaxkern supports."""
    card = nvrtc.local_compiler()
    wheels = [str(Path(folder).parent / "bin") for folder in nvrtc.header_dirs()]
    driver = _gpu.driver_version()
    for folder in [*wheels, *os.get_exec_path()]:
        if path := shutil.which("nvcc", path=folder):
            banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            release = re.search(r"release (\d+)", banner)
            if release and 12 <= int(release[1]) <= (driver[0] if driver else int(release[1])):
                return Nvcc(card.device, card.max_shared_bytes, path, card.capability)
    raise Unsupported(
        "a host function needs an nvcc that the driver supports; `pip install nvidia-cuda-nvcc` "
        "for CUDA 13, or put a toolkit's on PATH"
    )
