"""Decides whether and how to compile CUDA on this machine, for pip, CMake and make alike.

Run as a script it prints one answer: `compiler`, `reason`, `architectures`, `requirements` or
`extra`.
"""

import ctypes
import functools
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

Version = tuple[int, ...]

OLDEST_ARCHITECTURE = 80
OLDEST_NVCC = (12, 4)  # The first with C++20 and conditional graph nodes that works throughout.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
_WHEEL_PARTS = ("cuda-nvcc", "cuda-runtime", "cuda-crt", "cuda-cccl", "nvtx", "nvvm")
_TEST_SOURCE = "#include <cmath>\n#include <span>\n__global__ void kernel() {}\n"


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def driver_version() -> Version:
    """The newest CUDA version that the driver runs, or (0, 0) without a driver."""
    version = ctypes.c_int()
    if driver := _driver():
        driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def gpu_architectures() -> list[int]:
    """The compute capabilities of this machine's GPUs, 90 for an H100."""
    driver, count = _driver(), ctypes.c_int()
    if not driver or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = set()
    for device in range(count.value):
        major, minor = ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        found.add(10 * major.value + minor.value)
    return sorted(found)


def glibc_version() -> Version:
    return tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1])))


def mode() -> str:
    """`JAXKERN_CUDA` as ON, OFF or AUTO."""
    value = os.environ.get("JAXKERN_CUDA", "").upper() or "AUTO"
    value = {"1": "ON", "0": "OFF"}.get(value, value)
    if value not in ("ON", "OFF", "AUTO"):
        raise SystemExit(f"JAXKERN_CUDA must be ON, OFF or AUTO, got {value!r}")
    return value


def architectures() -> list[int]:
    """Those of the GPUs present that the kernels support."""
    return [a for a in gpu_architectures() if a >= OLDEST_ARCHITECTURE]


def _targets() -> list[int]:
    requested = re.findall(r"\d+", os.environ.get("JAXKERN_CUDA_ARCHITECTURES", ""))
    return list(map(int, requested)) or architectures() or [OLDEST_ARCHITECTURE, 90]


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


@functools.cache
def unusable_reason(nvcc: str) -> str | None:
    """Why this nvcc cannot build kernels that run here, or None if it can."""
    release = re.search(r"release (\d+)\.(\d+)", _run(nvcc, "--version").stdout)
    if not release:
        return f"{nvcc} does not run"
    version = int(release[1]), int(release[2])
    name = f"{nvcc} is CUDA {_dotted(version)}"
    if version < OLDEST_NVCC:
        return f"{name}, and the kernels need {_dotted(OLDEST_NVCC)}"
    if 0 < driver_version()[0] < version[0]:
        return f"{name}, which the driver for CUDA {_dotted(driver_version())} cannot run"
    known = set(map(int, re.findall(r"compute_(\d+)", _run(nvcc, "--list-gpu-arch").stdout)))
    if unknown := [target for target in _targets() if target not in known]:
        return f"{name}, which does not know sm_{unknown[0]}"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "test.cu")
        source.write_text(_TEST_SOURCE)
        options = "-std=c++20", f"-arch=sm_{_targets()[0]}", "-c"
        if _run(nvcc, *options, source, "-o", source.with_suffix(".o")).returncode:
            system = f"glibc {_dotted(glibc_version())}"
            return f"{name}, which does not work with this system's C++ compiler or {system}"
    return None


def toolkit_compilers() -> list[str]:
    """The nvccs of installed toolkits, in order of preference."""
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    names = (os.environ.get("CUDACXX"), "nvcc", f"{home}/bin/nvcc")
    return list(dict.fromkeys(filter(None, (shutil.which(name) for name in names if name))))


def wheel_compilers() -> list[str]:
    """The nvccs that `compiler_requirements` installed."""
    roots = (Path(entry) / "nvidia/cu13" for entry in sys.path)
    # jax[cuda13] brings nvcc alone, which cannot compile without the C++ library.
    complete = (r for r in roots if (r / "bin/nvcc").exists() and (r / "include/cccl").exists())
    return [str(root / "bin/nvcc") for root in complete]


def _first_usable(compilers: list[str]) -> str | None:
    return next((nvcc for nvcc in compilers if not unusable_reason(nvcc)), None)


def _has_only_old_gpus() -> bool:
    return mode() == "AUTO" and bool(gpu_architectures()) and not architectures()


def compiler() -> str | None:
    if mode() == "OFF" or _has_only_old_gpus():
        return None
    return _first_usable(toolkit_compilers() + wheel_compilers())


def no_compiler_reason() -> str:
    """Why the build has no CUDA kernels, and what to do. Empty if it only needs a GPU's driver."""
    if mode() == "OFF":
        return ""
    if _has_only_old_gpus():
        return f"the kernels need a card of sm_{OLDEST_ARCHITECTURE} or later"
    found = filter(None, map(unusable_reason, toolkit_compilers() + wheel_compilers()))
    causes = ", and ".join(found)
    major = driver_version()[0]
    if not causes and not major and mode() == "AUTO":
        return ""
    if 0 < major < OLDEST_NVCC[0]:
        remedy = f"upgrade the NVIDIA driver to one for CUDA {OLDEST_NVCC[0]} or later"
    elif major == 12:
        remedy = (
            f"install a CUDA 12 toolkit from {_dotted(OLDEST_NVCC)} on, such as conda-forge's "
            "cuda-nvcc, as PyPI has none, and set CUDACXX to its nvcc"
        )
    elif wheel_compilers():
        remedy = "set CUDACXX to an nvcc that suits this system, or NVCC_CCBIN to an older g++"
    else:
        remedy = "let pip fetch a compiler by leaving out --no-build-isolation, or set CUDACXX"
    return f"{causes or 'no nvcc was found'}; {remedy}, and install jaxkern again"


def compiler_requirements() -> list[str]:
    """The wheels to fetch because kernels are wanted and no installed toolkit can build them."""
    major = driver_version()[0]
    is_wanted = major >= 13 if mode() == "AUTO" else mode() == "ON" and (major >= 13 or not major)
    if not is_wanted or _has_only_old_gpus() or _first_usable(toolkit_compilers()):
        return []
    # 13.0 makes PTX that every CUDA 13 driver reads, but its headers clash with glibc 2.42. The
    # machine code from 13.2 runs on those drivers too, and the build has that for the GPUs present.
    version = "13.2" if glibc_version() >= (2, 42) else "13.0"
    return [f"nvidia-{part}=={version}.*" for part in _WHEEL_PARTS]  # They must match.


def extra() -> str:
    """jaxkern's extra with an NVRTC that this driver can load."""
    return "cuda12" if driver_version()[0] == 12 else "cuda13"


def requirements() -> list[str]:
    """What a development environment needs to run on, and compile for, this machine's GPU."""
    return [f"jax[{extra()}]"] * (driver_version()[0] >= 12) + compiler_requirements()


if __name__ == "__main__":
    answers = {
        "compiler": lambda: compiler() or "",
        "reason": no_compiler_reason,
        "architectures": lambda: ";".join(map(str, architectures())),
        "requirements": lambda: "\n".join(requirements()),
        "extra": extra,
    }
    print(answers[sys.argv[1]]())
