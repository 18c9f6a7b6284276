"""When the build fetches a CUDA compiler."""

import cuda_toolchain
import pytest


@pytest.mark.parametrize(
    ("mode", "driver", "toolkit", "fetches"),
    [
        ("", 0, None, False),
        ("", 13, None, True),
        ("", 12, None, False),
        ("", 13, "nvcc", False),
        ("off", 13, None, False),
        ("ON", 0, None, True),
        ("1", 0, "nvcc", False),
    ],
)
def test_the_compilers_wheels_are_fetched_only_if_needed(
    monkeypatch, mode, driver, toolkit, fetches
):
    monkeypatch.setenv("JAXKERN_CUDA", mode)
    monkeypatch.setattr(cuda_toolchain, "driver_major", lambda: driver)
    monkeypatch.setattr(cuda_toolchain, "toolkit_compiler", lambda: toolkit)
    assert ("nvidia-cuda-nvcc==13.0.*" in cuda_toolchain.compiler_requirements()) == fetches


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("JAXKERN_CUDA", "maybe")
    with pytest.raises(SystemExit, match="ON, OFF or AUTO"):
        cuda_toolchain.compiler_requirements()
