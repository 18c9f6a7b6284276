"""Runs built-in CUDA code in the emulator.

Single kernels run through the wrappers in a family's kernels.cu. An op that is a sequence of calls
has its CUDA handlers compiled for the CPU instead, so that its Python code runs too.
"""

import ctypes
import functools
import os
import subprocess
from functools import partial
from pathlib import Path

import filelock
import jax
import pytest

import jaxkern as jk
from jaxkern import _native
from jaxkern._jit import emulator
from jaxkern._jit.compiler import INCLUDE_DIR
from support.helpers import ON_GPU, ROOT

# The first folder's headers replace those of the same name in the second.
FOLDERS = Path(__file__).parent / "emulated", ROOT / "ffi"
# Multiprocessors, shared memory, a pipeline's threads, and whether threads run in reverse order.
CARDS = {"hopper": (3, 227 << 10, 384, False), "consumer": (2, 99 << 10, 256, True)}

# For each family, the files of its handlers that can run here.
HANDLERS = {
    "attention": "attention/flash/*.cu",
    "experts": "experts/*/*.cu",
    "loss": "loss/row_statistics/*.cu",
    "norm": "norm/norm/fused.cu",
    "scan": "scan/linear_attention/*.cu",
}

check = partial(jk.testing.check, transforms=["jit"])


def load_kernels(test_file):
    return jk.Module.from_file(
        Path(test_file).with_name("kernels.cu"), FOLDERS, ["-U__CUDA_ARCH__"]
    )


@functools.cache
def _handlers(family):
    """Registers the family's CUDA handlers for the CPU. Workers share one build."""
    path = Path(os.environ["JAXKERN_CACHE_DIR"], f"{family}.so")
    sources = [FOLDERS[0] / "handlers.cc", *sorted((ROOT / "ffi/ops").glob(HANDLERS[family]))]
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            command = [
                *emulator.local_compiler().command,
                "-x",
                "c++",
                "-",
                "-o",
                path,
                "-w",
                "-Wno-psabi",
            ]
            command += [
                "-std=c++20",
                "-O1",
                "-shared",
                "-fPIC",
                "-fvisibility=hidden",
                "-fno-strict-aliasing",
            ]
            command += [f"-I{folder}" for folder in (*FOLDERS, INCLUDE_DIR, jax.ffi.include_dir())]
            text = "".join(f'#include "{source}"\n' for source in sources)
            subprocess.run(command, input=text, text=True, check=True)
    library = ctypes.CDLL(str(path))
    library.target_name.restype = ctypes.c_char_p
    library.target_workspace.restype = ctypes.c_int64
    library.target_entry.restype = ctypes.CFUNCTYPE(None)
    for i in range(library.target_count()):
        entry = jax.ffi.pycapsule(library.target_entry(i))
        jax.ffi.register_ffi_target(library.target_name(i).decode(), entry, "cpu")
    return library


def _workspace(library, index, sizes):
    names = (ctypes.c_char_p * len(sizes))(*map(str.encode, sizes))
    values = (ctypes.c_int64 * len(sizes))(*sizes.values())
    return library.target_workspace(index, len(sizes), names, values)


def emulate(monkeypatch, family, card="hopper"):
    """Until the test ends, a CPU runs the family's CUDA handlers as one of `CARDS` would."""
    library = _handlers(family)
    library.set_card(*CARDS[card])
    for i in range(library.target_count()):
        target = "cpu", library.target_name(i).decode()
        monkeypatch.setitem(_native.TARGETS, target, partial(_workspace, library, i))


_CARD_NAMES = ("gpu",) if ON_GPU else tuple(CARDS)
each_card = pytest.mark.parametrize("path", _CARD_NAMES, indirect=True)
each_path = pytest.mark.parametrize("path", [*_CARD_NAMES, "jax"], indirect=True)


@pytest.fixture
def path(request, monkeypatch, lowered_targets):
    """Chooses what runs the ops of the test module's FAMILY, and checks afterwards that it did."""
    jax.clear_caches()
    if request.param in CARDS:
        emulate(monkeypatch, request.module.FAMILY, request.param)
    with jk.implementation("reference" if request.param == "jax" else "kernel"):
        yield request.param
    assert bool(lowered_targets) == (request.param != "jax")


def each_thread_order(test):
    """Runs a test with guarded buffers, and threads in both orders, to expose missing barriers."""
    parametrize = pytest.mark.parametrize("thread_order", ["forward", "reversed"], indirect=True)
    return parametrize(pytest.mark.usefixtures("thread_order")(test))
