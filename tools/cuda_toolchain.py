"""Decides whether and how to compile CUDA on this machine, for pip, CMake and make alike.

Run as a script it prints one answer: `compiler`, `architectures` or `requirements`.
"""

import ctypes
import os
import shutil
import sys
from pathlib import Path

# The compiler's parts only work at one common version.
COMPILER_WHEELS = [
    f"nvidia-{part}==13.0.*"
    for part in ("cuda-nvcc", "cuda-runtime", "cuda-crt", "cuda-cccl", "nvtx", "nvvm")
]
OLDEST_ARCHITECTURE = 80
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def driver_major() -> int:
    """The newest major CUDA version that the driver runs, or 0 without a driver."""
    version = ctypes.c_int()
    if driver := _driver():
        driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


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


def mode() -> str:
    """`JAXKERN_CUDA` as ON, OFF or AUTO."""
    value = os.environ.get("JAXKERN_CUDA", "").upper() or "AUTO"
    value = {"1": "ON", "0": "OFF"}.get(value, value)
    if value not in ("ON", "OFF", "AUTO"):
        raise SystemExit(f"JAXKERN_CUDA must be ON, OFF or AUTO, got {value!r}")
    return value


def toolkit_compiler() -> str | None:
    """The nvcc of an installed toolkit."""
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    candidates = (os.environ.get("CUDACXX"), "nvcc", f"{home}/bin/nvcc")
    return next(filter(None, (shutil.which(name) for name in candidates if name)), None)


def wheel_compiler() -> str | None:
    """The nvcc that `COMPILER_WHEELS` installed."""
    roots = (Path(entry) / "nvidia/cu13" for entry in sys.path)
    # jax[cuda13] brings nvcc alone, which cannot compile without the C++ library.
    complete = (r for r in roots if (r / "bin/nvcc").exists() and (r / "include/cccl").exists())
    return next((str(root / "bin/nvcc") for root in complete), None)


def compiler_requirements() -> list[str]:
    """The wheels to fetch because kernels are wanted and no toolkit is installed."""
    wanted = mode() == "ON" or (mode() == "AUTO" and driver_major() >= 13)
    return COMPILER_WHEELS if wanted and not toolkit_compiler() else []


def architectures() -> str:
    """CMake's list for the GPUs present; empty if there is none that the kernels support."""
    return ";".join(str(a) for a in gpu_architectures() if a >= OLDEST_ARCHITECTURE)


def requirements() -> list[str]:
    """What a development environment needs to run on, and compile for, this machine's GPU."""
    jax = [f"jax[cuda{min(driver_major(), 13)}]"] if driver_major() >= 12 else []
    return jax + compiler_requirements()


if __name__ == "__main__":
    answers = {
        "compiler": lambda: toolkit_compiler() or wheel_compiler() or "",
        "architectures": architectures,
        "requirements": lambda: "\n".join(requirements()),
    }
    print(answers[sys.argv[1]]())
