"""Compiles for a GPU. It needs no driver, so kernels can be compiled and inspected anywhere."""

import dataclasses
import functools
import importlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxkern import _gpu
from jaxkern._jit import headers
from jaxkern._jit.compiler import INCLUDE_DIR, Compiler, Unsupported
from jaxkern._jit.cpp import guards
from jaxkern._jit.cpp.source import Source


@dataclasses.dataclass(frozen=True)
class Nvrtc(Compiler):
    """If it `is_virtual` it stops at PTX, with line numbers, which is for reading."""

    capability: int
    is_virtual: bool = False

    def version(self) -> object:
        return _version(), self.capability, self.is_virtual, _gpu.OLDEST_CAPABILITY, header_dirs()

    def headers_for(self, header: str, code: str) -> list[str]:
        return headers.for_nvrtc(header, code)

    @property
    def guarded_operators(self) -> Sequence[str]:
        return guards.PRODUCTS + guards.COMPARISONS * self.is_virtual

    def portable_ptx(self, folder: Path, options: tuple[str, ...], ptx: str) -> str:
        if self.capability <= _gpu.OLDEST_CAPABILITY or names_architecture(options):
            return ptx
        # Code that only this card has instructions for does not compile, and keeps its own PTX.
        oldest = f"-arch=compute_{_gpu.OLDEST_CAPABILITY}"
        return self.run_with(folder, (*options, oldest))[2] or ptx

    def run(self, folder: Path, source: Source) -> tuple[bytes, str, str]:
        return self.run_with(folder, source.options)

    def run_with(self, folder: Path, options: tuple[str, ...]) -> tuple[bytes, str, str]:
        nvrtc = _bindings()
        flags = ["-std=c++20", "-default-device", "-w", "--ptxas-options=-v"]
        flags += [f"-I{path}" for path in (folder, INCLUDE_DIR, *header_dirs())]
        if self.is_virtual:
            options = tuple(option for option in options if not names_architecture((option,)))
            flags += [f"-arch=compute_{self.capability}", "-lineinfo"]
        elif not names_architecture(options):
            # The suffix adds the instructions that only this generation has, such as wgmma.
            suffix = "a" if self.capability >= 90 else ""
            flags.append(f"-arch=sm_{self.capability}{suffix}")
        if _version() >= (12, 9):
            flags.append("--no-cache")  # On a hit, NVRTC's own cache omits ptxas's report.
        encoded = [flag.encode() for flag in (*flags, *options)]

        _, program = nvrtc.nvrtcCreateProgram(
            (folder / "main.cu").read_bytes(), b"main.cu", 0, [], []
        )

        def fetch(what: str) -> bytes:
            data = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
            getattr(nvrtc, f"nvrtcGet{what}")(program, data)
            return bytes(data)

        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            if int(status):
                return b"", log or status.name, ""
            ptx = fetch("PTX").rstrip(b"\0")
            return ptx if self.is_virtual else fetch("CUBIN"), log, ptx.decode(errors="replace")
        finally:
            nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def local_compiler() -> Nvrtc:
    """For the first GPU, or else for the oldest kind that jaxkern supports."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        _version()
        return Nvrtc("sm_80", 163 << 10, 80)
    capability = int(device.compute_capability.replace(".", ""))
    try:
        check_usable(capability)
    except Unsupported as reason:  # Otherwise a reference would replace the kernel unnoticed.
        warnings.warn(f"your own kernels cannot run, because {reason}", RuntimeWarning, 1)
        raise
    driver = importlib.import_module("cuda.bindings.driver")
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    driver.cuInit(0)
    _, handle = driver.cuDeviceGet(device.local_hardware_id)
    _, max_shared_bytes = driver.cuDeviceGetAttribute(attribute, handle)
    return Nvrtc(device.device_kind, max_shared_bytes, capability)


def has_mixed_cards() -> bool:
    return len({device.device_kind for device in jax.local_devices()}) > 1


def ptx_compiler() -> Nvrtc:
    """For the oldest card, so that what is read does not depend on the machine."""
    _version()
    return Nvrtc("PTX", 163 << 10, _gpu.OLDEST_CAPABILITY, is_virtual=True)


def check_usable(capability: int) -> None:
    """Raises `Unsupported` unless the installed NVRTC suits the driver and this card."""
    name = f"NVRTC {_gpu.dotted(_version())}"
    driver = _gpu.driver_version()
    if driver and driver[0] < _version()[0]:
        raise Unsupported(
            f"the driver for CUDA {_gpu.dotted(driver)} cannot load code from {name}; "
            f"{_install(driver[0])}"
        )
    if not any(Path(folder, "cuda_bf16.h").exists() for folder in header_dirs()):
        raise Unsupported(f"CUDA's headers are missing; {_install(_version()[0])}")
    supported = _bindings().nvrtcGetSupportedArchs()[1]
    if capability not in supported:
        remedy = _install(12) if capability < min(supported) else "upgrade nvidia-cuda-nvrtc"
        raise Unsupported(f"{name} does not know this sm_{capability} card; {remedy}")


def _install(major: int) -> str:
    extra = "cuda12" if major <= 12 else "cuda13"
    return f'install the extra "{extra}", with `pip install ".[{extra}]"` in the source folder'


def names_architecture(options: tuple[str, ...]) -> bool:
    return any(option.startswith(("-arch", "--gpu-architecture")) for option in options)


def _bindings() -> Any:
    return importlib.import_module("cuda.bindings.nvrtc")


@functools.cache
def _version() -> tuple[int, ...]:
    try:
        importlib.import_module("cuda.pathfinder")
        return tuple(_bindings().nvrtcVersion()[1:])
    except (ImportError, RuntimeError) as error:
        major, _ = _gpu.driver_version() or (13, 0)
        raise Unsupported(f"NVRTC is missing; {_install(major)}") from error


@functools.cache
def header_dirs() -> tuple[str, ...]:
    """Where CUDA's own headers are: in wheels, or in a toolkit."""
    from cuda.pathfinder import find_nvidia_header_directory

    folders = [find_nvidia_header_directory(part) for part in ("cudart", "cccl", "nvcc")]
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    folders += [f"{toolkit}/include", f"{toolkit}/include/cccl"]
    return tuple(dict.fromkeys(path for path in folders if path and os.path.isdir(path)))
