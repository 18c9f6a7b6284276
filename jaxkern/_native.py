"""Loads the compiled extension and registers its handlers with XLA."""

import functools
import importlib
import re
import warnings
from collections.abc import Callable, Mapping

import jax
import jaxlib.version

_REBUILD_WITH_CUDA = (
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
            built_in[platform, target] = workspace_size
    return built_in


# For each platform and built-in target, the function that says how much scratch a call needs.
TARGETS = _register_handlers()
OPS = sorted({target.removeprefix("jaxkern_").rpartition("_")[0] for _, target in TARGETS})


def missing_reason(target: str, platform: str) -> str | None:
    """Why this build has no handler for `target` on `platform`, or None if it has one."""
    if (platform, target) in TARGETS:
        return None
    if platform == "cuda" and not CUDA_ARCHITECTURES:
        _warn_of_missing_cuda()
        return f"this build has no CUDA kernels; {_REBUILD_WITH_CUDA}"
    return "there is no kernel for this platform"


@functools.cache
def _warn_of_missing_cuda() -> None:
    warnings.warn(
        f"jaxkern was built without CUDA, so it runs plain JAX on this GPU. To use the kernels, "
        f"{_REBUILD_WITH_CUDA}",
        RuntimeWarning,
        stacklevel=1,
    )
