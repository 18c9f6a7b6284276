"""Loads the compiled extension and registers its handlers with XLA."""

import functools
import importlib
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jaxlib.version

REBUILD_WITH_CUDA = (
    "reinstall from the source folder with "
    "`JAXKERN_CUDA=ON pip install --force-reinstall --no-deps .`"
)

try:
    _ffi = importlib.import_module("jaxkern._ffi")
except ModuleNotFoundError as error:
    raise ImportError(
        f"jaxkern was imported from {__file__.rpartition('/')[0]}, which has no compiled "
        "extension. In a source folder, Python finds the sources before any installed copy: "
        "start it elsewhere, or run `pip install -e .` there."
    ) from error

BUILT_AGAINST: str = _ffi.jaxlib_version
CUDA_ARCHITECTURES: str = _ffi.cuda_architectures


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


# An older jaxlib would refuse the handlers with "Unable to initialize backend".
if _release(jaxlib.version.__version__) < _release(BUILT_AGAINST):
    raise ImportError(
        f"jaxkern was built against jaxlib {BUILT_AGAINST}, but {jaxlib.version.__version__} is "
        "installed. Upgrade jax, or reinstall jaxkern."
    )

# One handler launches whatever was compiled at run time.
RUN_TIME_TARGETS = [
    "jaxkern_kernel_fwd",
    "jaxkern_fuse_fwd",
    *(f"jaxkern_elementwise_{p}" for p in ("fwd", "jvp", "vjp")),
]
# For each platform and built-in target, the function that says how much scratch a call needs.
TARGETS: dict[tuple[str, str], Callable[[dict[str, int]], int]] = {}
for _platform, _target, _handler, _workspace in _ffi.handlers():
    for _name in RUN_TIME_TARGETS if _target == "jaxkern_launch" else [_target]:
        jax.ffi.register_ffi_target(_name, _handler, {"cuda": "CUDA"}.get(_platform, _platform))
    if _target != "jaxkern_launch":
        TARGETS[_platform, _target] = _workspace
OPS = sorted({target[len("jaxkern_") : -len("_fwd")] for _, target in TARGETS})


@functools.cache
def _warn_of_missing_cuda() -> None:
    warnings.warn(
        f"jaxkern was built without CUDA, so it runs plain JAX on this GPU. To use the kernels, "
        f"{REBUILD_WITH_CUDA}",
        RuntimeWarning,
        stacklevel=1,
    )


def obstacle(target: str, platform: str) -> str | None:
    """Why this build cannot run `target` on `platform`, if it cannot."""
    if (platform, target) in TARGETS:
        return None
    if platform == "cuda" and not CUDA_ARCHITECTURES:
        _warn_of_missing_cuda()
        return f"this build has no CUDA kernels; {REBUILD_WITH_CUDA}"
    return "there is no kernel for this platform"


def platform_of(arrays: Iterable[Any] = ()) -> str:
    """Where a computation on `arrays` runs: "cpu", "cuda" or another of JAX's platforms."""
    concrete = (
        x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    )
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    if default is None or isinstance(default, str):
        default = jax.local_devices(backend=default)[0]
    device = next((next(iter(x.devices())) for x in concrete), default)
    return "cuda" if "cuda" in device.client.platform_version else device.platform
