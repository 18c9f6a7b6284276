"""Runs built-in CUDA kernels in the emulator, through the wrappers in a family's kernels.cu."""

from functools import partial
from pathlib import Path

import pytest

import jaxkern as jk
from support.helpers import ROOT

check = partial(jk.testing.check, transforms=["jit"])


def load_kernels(test_file):
    # The first folder's headers replace those of the same name in the second.
    folders = Path(__file__).parent / "emulated", ROOT / "ffi"
    return jk.Module.from_file(
        Path(test_file).with_name("kernels.cu"), folders, ["-U__CUDA_ARCH__"]
    )


def each_thread_order(test):
    """Runs a test with guarded buffers, and threads in both orders, to expose missing barriers."""
    parametrize = pytest.mark.parametrize("thread_order", ["forward", "reversed"], indirect=True)
    return parametrize(pytest.mark.usefixtures("thread_order")(test))
