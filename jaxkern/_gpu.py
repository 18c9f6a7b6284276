"""What this machine's NVIDIA driver and cards can run."""

import ctypes
import functools
import re

import jax

Version = tuple[int, int]
OLDEST_CAPABILITY = 80


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def split_version(number: int) -> Version:
    """(13, 2) for CUDA's 13020."""
    return number // 1000, number % 1000 // 10


@functools.cache
def driver_version() -> Version | None:
    """The newest CUDA version that the driver runs, or None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return split_version(version.value)


@functools.cache
def capabilities() -> list[int]:
    """The compute capabilities of JAX's GPUs, 90 for an H100."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return []
    return sorted({int(device.compute_capability.replace(".", "")) for device in devices})


def unusable_reason(architectures: str, toolkit: Version) -> str | None:
    """Why the GPUs cannot run a build for CMake's `architectures`, and what to do about it."""
    driver = driver_version()
    if driver is None:  # The program is being lowered for another machine.
        return None
    versions = f"it was built with CUDA {dotted(toolkit)}, and the driver has {dotted(driver)}"
    rebuild = "install jaxkern again on this machine"
    if driver[0] < toolkit[0]:
        return f"{versions}; upgrade the driver, or {rebuild}"
    built = [(int(n), kind) for n, kind in re.findall(r"(\d+)\w*-?(\w*)", architectures)]
    for card in capabilities():
        # Machine code runs on later cards of its generation, and PTX on all later cards.
        if any(n // 10 == card // 10 and n <= card and kind != "virtual" for n, kind in built):
            continue
        if not any(n <= card and kind != "real" for n, kind in built):
            return f"it has no code for this sm_{card} card; {rebuild}"
        if driver < toolkit:
            return f"this sm_{card} card needs its PTX, but {versions}; {rebuild}"
    return None
