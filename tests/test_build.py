"""Which CUDA compiler the build takes, with a mock driver and mock compilers."""

import os
import subprocess
import sys

import cuda_toolchain
import pytest
from support.helpers import ROOT

NVCC = """#!/bin/sh
case "$1" in
  --version) echo "Cuda compilation tools, release {version}, V{version}.0";;
  --list-gpu-arch) echo compute_75 compute_80 compute_90 {newer};;
  *) echo "error: exception specification is incompatible" >&2; exit {status};;
esac
"""


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(driver=(13, 0), cards=(90,), glibc=(2, 39), mode="", nvcc=None, works=True):
        monkeypatch.setenv("JAXKERN_CUDA", mode)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        for name in "CUDACXX", "JAXKERN_CUDA_ARCHITECTURES":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(cuda_toolchain, "driver_version", lambda: driver)
        monkeypatch.setattr(cuda_toolchain, "gpu_architectures", lambda: list(cards))
        monkeypatch.setattr(cuda_toolchain, "glibc_version", lambda: glibc)
        monkeypatch.setattr(cuda_toolchain, "wheel_compilers", list)
        if nvcc:
            newer = "compute_120" if float(nvcc) >= 12.8 else ""
            script = NVCC.format(version=nvcc, newer=newer, status=int(not works))
            (tmp_path / "nvcc").write_text(script)
            (tmp_path / "nvcc").chmod(0o755)

    return set_up


@pytest.mark.parametrize(
    ("settings", "fetched"),
    [
        ({}, "13.0"),
        ({"glibc": (2, 42)}, "13.2"),
        ({"glibc": (2, 42), "nvcc": "13.0", "works": False}, "13.2"),
        ({"nvcc": "11.8"}, "13.0"),
        ({"nvcc": "12.6", "cards": [120]}, "13.0"),
        ({"driver": (0, 0), "cards": [], "mode": "ON"}, "13.0"),
        ({"driver": (0, 0), "cards": []}, None),
        ({"nvcc": "12.6"}, None),
        ({"mode": "off"}, None),
        ({"cards": [75]}, None),
        ({"driver": (12, 8)}, None),
        ({"driver": (12, 8), "mode": "1"}, None),
    ],
    ids=str,
)
def test_the_wheels_that_are_fetched(machine, settings, fetched):
    machine(**settings)
    versions = {name.partition("==")[2] for name in cuda_toolchain.compiler_requirements()}
    assert versions == ({f"{fetched}.*"} if fetched else set())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nvcc": "11.8"}, "is CUDA 11.8, and the kernels need 12.4; let pip fetch"),
        ({"nvcc": "12.6", "cards": [120]}, "does not know sm_120"),
        ({"nvcc": "13.0", "works": False, "glibc": (2, 42)}, "or glibc 2.42"),
        ({"nvcc": "13.0", "driver": (12, 8)}, "CUDA 12.8 cannot run; install a CUDA 12 toolkit"),
        ({"driver": (12, 2)}, "no nvcc was found; install a CUDA 12 toolkit"),
        ({"driver": (11, 8)}, "upgrade the NVIDIA driver"),
        ({"nvcc": "13.0", "cards": [75]}, "need a card of sm_80"),
    ],
    ids=str,
)
def test_an_unsuitable_compiler_is_passed_over_with_a_reason(machine, settings, message):
    machine(**settings)
    assert cuda_toolchain.compiler() is None
    reason = cuda_toolchain.no_compiler_reason()
    assert message in reason and "error:" not in reason


def test_a_cuda_12_machine_gets_cuda_12_throughout(machine, tmp_path):
    machine(driver=(12, 2), nvcc="12.6")
    assert cuda_toolchain.compiler() == str(tmp_path / "nvcc")
    assert cuda_toolchain.requirements() == ["jax[cuda12]"] and cuda_toolchain.extra() == "cuda12"


def test_an_unknown_mode_is_refused(machine):
    machine(mode="maybe")
    with pytest.raises(SystemExit, match="ON, OFF or AUTO"):
        cuda_toolchain.compiler_requirements()


def test_progress_reaches_the_terminal_and_the_log_stays_whole(tmp_path):
    pytest.importorskip("scikit_build_core")
    log = "-- jaxkern: building\nnoise\n[2/9] Building CUDA object CMakeFiles/_ffi.dir/ffi/a.cu.o\n"
    script = (
        "import build_backend, sys\n"
        "with build_backend._copying_progress(open(sys.argv[1], 'wb', buffering=0)):\n"
        f"    print({log!r}, end='')"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tools")}
    command = [sys.executable, "-c", script, tmp_path / "tty"]
    assert subprocess.check_output(command, env=environment, text=True) == log
    assert (tmp_path / "tty").read_text().split() == [
        "jaxkern:",
        "building",
        "jaxkern:",
        "[2/9]",
        "ffi/a.cu",
    ]
