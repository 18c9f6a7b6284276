"""Loads the compiled extension and registers its handlers with XLA."""

import functools
import importlib
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import jaxlib.version

from jaxkern import _gpu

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
CUDA_VERSION = _gpu.split_version(_ffi.cuda_version)
NO_CUDA_REASON: str = _ffi.no_cuda_reason  # What the build found, which pip did not show.
# The headers that kernel templates are compiled from. They are installed with their handlers.
HEADERS = Path(_ffi.__file__ or "").with_name("headers")
HEADERS_DIGEST: str = _ffi.headers_digest
# Tile sizes and limits that both languages need. ffi/module.cc lists them.
CONSTANTS: Mapping[str, int] = _ffi.constants


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


# An older jaxlib would refuse the handlers with "Unable to initialize backend".
if _version_numbers(jaxlib.version.__version__) < _version_numbers(BUILT_AGAINST):
    raise ImportError(
        f"jaxkern was built against jaxlib {BUILT_AGAINST}, but {jaxlib.version.__version__} is "
        "installed. Upgrade jax, or reinstall jaxkern."
    )

# One handler launches every kernel that is compiled at run time, under each of these names.
JIT_HANDLER = "jaxkern_launch"
JIT_TARGETS = (
    "jaxkern_kernel_fwd",
    "jaxkern_fuse_fwd",
    "jaxkern_elementwise_fwd",
    "jaxkern_elementwise_jvp",
    "jaxkern_elementwise_vjp",
)

HOST_FUNCTION_TARGET = "jaxkern_function_fwd"

WorkspaceSize = Callable[[Mapping[str, int]], int]


def _register_handlers() -> dict[tuple[str, str], WorkspaceSize]:
    built_in = {}
    for platform, target, handler, workspace_size in _ffi.handlers():
        xla_platform = "CUDA" if platform == "cuda" else platform
        if target == JIT_HANDLER:
            for name in JIT_TARGETS:
                jax.ffi.register_ffi_target(name, handler, xla_platform)
        else:
            jax.ffi.register_ffi_target(target, handler, xla_platform)
            if target != HOST_FUNCTION_TARGET:
                built_in[platform, target] = workspace_size
    return built_in


# For each platform and built-in target, the function that says how much scratch a call needs.
TARGETS = _register_handlers()


def missing_reason(target: str, platform: str) -> str | None:
    """Why this build cannot run `target` on `platform`, or None if it can.

    This is for the targets whose kernels are compiled ahead of time.
    """
    is_built = (platform, target) in TARGETS
    if platform == "cuda" and (reason := _gpu.too_old_reason() or _build_problem(is_built)):
        warn_once(f"jaxkern runs plain JAX on this GPU, because {reason}")
        return reason
    return None if is_built else "there is no kernel for this platform"


def _build_problem(is_built: bool) -> str | None:
    """Why none of the build's CUDA kernels can run, and what to do about it."""
    if CUDA_ARCHITECTURES:
        return _gpu.unusable_reason(CUDA_ARCHITECTURES, CUDA_VERSION)
    if is_built:
        return None
    # AUTO fetches only a compiler that suits the driver, and says why if it finds none.
    rebuild = (
        "run `pip install --force-reinstall --no-deps .` in the source folder, on this machine"
    )
    return f"this build has no CUDA kernels: {NO_CUDA_REASON or rebuild}"


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, 1)
