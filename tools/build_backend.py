"""scikit-build-core, plus the CUDA compiler's wheels on a machine that needs them."""

from typing import Any

from cuda_toolchain import compiler_requirements
from scikit_build_core import build as _base
from scikit_build_core.build import *  # noqa: F403


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return _base.get_requires_for_build_wheel(config_settings) + compiler_requirements()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return _base.get_requires_for_build_editable(config_settings) + compiler_requirements()
