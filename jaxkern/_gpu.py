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


def too_old_reason() -> str | None:
    if (oldest := min(capabilities(), default=OLDEST_CAPABILITY)) < OLDEST_CAPABILITY:
        return f"its kernels need sm_{OLDEST_CAPABILITY} or later, and this card is sm_{oldest}"
    return None


def unusable_reason(architectures: str, toolkit: Version) -> str | None:
    """Why the GPUs cannot run a build for CMake's `architectures`, and what to do about it."""
    driver = driver_version()
    if driver is None:  # The program is being lowered for another machine.
        return None
    versions = f"it was built with CUDA {dotted(toolkit)}, and the driver has {dotted(driver)}"
    rebuild = "install jaxkern again on this machine"
    if driver[0] < toolkit[0]:
        return f"{versions}; upgrade the driver, or {rebuild}"
    built = re.findall(r"(\d+)([af]?)-?(\w*)", architectures)
    for card in capabilities():
        kinds = [
            (int(number) // 10 == card // 10, kind)
            for number, suffix, kind in built
            if _is_for(card, int(number), suffix)
        ]
        # Machine code runs only within its generation.
        if any(is_same_generation and kind != "virtual" for is_same_generation, kind in kinds):
            continue
        if all(kind == "real" for _, kind in kinds):
            return f"it has no code for this sm_{card} card; {rebuild}"
        if driver < toolkit:
            return f"this sm_{card} card needs its PTX, but {versions}; {rebuild}"
    return None


def _is_for(card: int, target: int, suffix: str) -> bool:
    """A target such as 90a is for that card alone, and one such as 100f for its family."""
    if suffix == "a":
        return card == target
    return card >= target and (suffix != "f" or card // 10 == target // 10)
