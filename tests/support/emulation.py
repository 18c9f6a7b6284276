"""Runs the real CUDA handlers, and their kernels, on the CPU in the emulator.

The handlers are compiled for XLA's CPU backend, and kernel templates are instantiated by the host's
compiler in place of NVRTC. So an op's Python code, its plan, its handlers and its kernels all run.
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
from jaxkern._jit import cache, cards, emulator, instances
from jaxkern._jit.compiler import INCLUDE_DIR
from jaxkern._primitive import rehearsal
from support.helpers import ON_GPU, ROOT

# The first folder's headers replace those of the same name in the second.
FOLDERS = Path(__file__).parent / "emulated", ROOT / "ffi"
# Each card's multiprocessors, what its plans see, and whether its threads run in reverse order.
CARDS = {
    "hopper": (3, cards.Card(0, 227 << 10, consumers=2), False),
    "consumer": (2, cards.Card(0, 99 << 10), True),
}

# The files of each set of handlers, under ffi/ops.
HANDLERS = {
    "attention": "attention/[dfm]*/*.cc",
    "cached_attention": "attention/cached/*.cc",
    "causal_conv1d": "scan/causal_conv1d/*.cu",
    "cross_entropy": "loss/cross_entropy/*.cu",
    "cudnn_repair": "attention/repair/*.cc",
    "experts": "experts/[gm]*/*.cc",
    "few_rows": "linear/few_rows/*.cc",
    "fp8": "experts/fp8/*.cc",
    "fused_norm": "norm/norm/fused.cu",
    "linear_attention": "scan/linear_attention/*.cc",
    "linear_scan": "scan/linear_scan/*.cu",
    "logits": "loss/logits/*.cc",
    "narrow_search": "cluster/nearest_centroid/narrow.cu",
    "norm": "norm/norm/cuda.cu",
    "quantized": "quantized/matmul/*.cc",
    "sample": "sampling/sample/*.cu",
    "scatter": "sparse/scatter/*.cu",
    "selective_scan": "scan/selective_scan/*.cu",
    "softmax": "norm/softmax/*.cu",
    "top_k": "sampling/top_k/*.cu",
    "wide_search": "cluster/nearest_centroid/wide.cc",
}
SUFFIX = ".emulated"  # Many targets have a CPU handler under the plain name.

_FLAGS = "-std=c++20 -O1 -fPIC -fvisibility=hidden -fno-strict-aliasing -w -Wno-psabi -pipe"
_INSTANCE_ENTRY = """
#pragma GCC visibility push(default)
extern "C" const int threads = instance::kBlock.threads;
extern "C" const int shared_bytes = instance::kBlock.shared_bytes;
extern "C" void jaxkern_emulate_1(jaxkern::abi::Block* block) {
  if (block->numbers[0] != sizeof(instance::Parameters)) block->fail({"", 0}, "wrong parameters");
  jaxkern::run_threads(block, [&] { instance::run(*(instance::Parameters*)block->arrays[0]); });
}
"""


def _built(name, text, *arguments):
    """The path of what `text` compiles to. Workers share one build."""
    folder = Path(os.environ["JAXKERN_CACHE_DIR"], "emulated")
    folder.mkdir(exist_ok=True)
    with filelock.FileLock(folder / f"{name}.lock"):
        if not (folder / name).exists():
            source = name.removesuffix(".gch") if name.endswith(".gch") else f"{name}.cc"
            (folder / source).write_text(text)
            includes = folder, *FOLDERS, INCLUDE_DIR, jax.ffi.include_dir()
            command = [*emulator.local_compiler().command, *_FLAGS.split()]
            command += [*(f"-I{path}" for path in includes), *arguments, source, "-o", name]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
    return folder / name


@functools.cache
def _runtime():
    digest = f'#define JAXKERN_HEADERS_DIGEST "{_native.HEADERS_DIGEST}"\n'
    return _built("runtime.o", digest + '#include "runtime.cc"', "-c")


@functools.cache
def _handlers(name):
    """Registers a set of CUDA handlers for the CPU."""
    sources = sorted((ROOT / "ffi/ops").glob(HANDLERS[name]))
    first = "emulation.h" if sources[0].suffix == ".cu" else "handlers.h"
    text = "".join(f'#include "{source}"\n' for source in (first, *sources))
    library = ctypes.CDLL(str(_built(f"{name}.so", text, "-shared", _runtime())))
    library.target_name.restype = ctypes.c_char_p
    library.target_workspace.restype = ctypes.c_int64
    library.target_entry.restype = ctypes.CFUNCTYPE(None)
    for i in range(library.target_count()):
        entry = jax.ffi.pycapsule(library.target_entry(i))
        jax.ffi.register_ffi_target(library.target_name(i).decode() + SUFFIX, entry, "cpu")
    return library


def _workspace(library, index, sizes):
    names = (ctypes.c_char_p * len(sizes))(*map(str.encode, sizes))
    values = (ctypes.c_int64 * len(sizes))(*sizes.values())
    return library.target_workspace(index, len(sizes), names, values)


def _build_instance(instance, digest):
    # Parsing these takes longer than most instances do, so it is done once.
    text = '#define JAXKERN_INSTANCE\n#include "emulation.h"\n#include "cuda/mma/pipeline.cuh"\n'
    _built("instance.cc.gch", text, "-x", "c++-header")
    text = instance.declarations() + _INSTANCE_ENTRY
    path = _built(f"{digest}.so", text, "-include", "instance.cc", "-shared", "-s")
    library = ctypes.CDLL(str(path))
    block = [ctypes.c_int.in_dll(library, name).value for name in ("threads", "shared_bytes")]
    return instances.Compiled(digest, path.read_bytes(), *block)


def emulate(monkeypatch, handlers, card="hopper"):
    """Until the test ends, a CPU runs these sets of CUDA handlers as one of `CARDS` would."""
    multiprocessors, planned, reverses_threads = CARDS[card]
    emulated, ffi_call = set(), jax.ffi.ffi_call
    for library in map(_handlers, handlers.split()):
        library.set_card(multiprocessors, planned.shared_bytes, reverses_threads)
        for i in range(library.target_count()):
            target, workspace = library.target_name(i).decode(), partial(_workspace, library, i)
            monkeypatch.setitem(_native.TARGETS, ("cpu", target), workspace)
            emulated.add(target)

    def redirected(target, *args, **kwargs):
        return ffi_call(target + SUFFIX * (target in emulated), *args, **kwargs)

    monkeypatch.setattr(jax.ffi, "ffi_call", redirected)
    monkeypatch.setattr(cards, "wanted", lambda is_export=False: [planned])
    monkeypatch.setattr(instances, "digest_of", cache.digest)
    monkeypatch.setattr(instances, "build", _build_instance)
    # The next test may not emulate, and a compile that nothing waits for is wasted time here.
    monkeypatch.setattr(rehearsal, "upcoming_kernels", lambda problem: ())


def has_large_memory(path):
    """Whether a block on this path's card has Hopper's shared memory."""
    return path != "jax" and cards.wanted()[0].shared_bytes > 200 << 10


CARD_NAMES = ("gpu",) if ON_GPU else tuple(CARDS)
each_card = pytest.mark.parametrize("path", CARD_NAMES, indirect=True)
each_path = pytest.mark.parametrize("path", [*CARD_NAMES, "jax"], indirect=True)


@pytest.fixture
def path(request, monkeypatch, lowered_targets):
    """Chooses what runs the ops of the test module's HANDLERS, and checks later that it did."""
    jax.clear_caches()
    if request.param in CARDS:
        emulate(monkeypatch, request.module.HANDLERS, request.param)
    with jk.implementation("reference" if request.param == "jax" else "kernel"):
        yield request.param
    # On a GPU, plain JAX's sum over a token's experts may be a segment sum's kernel.
    assert bool(set(lowered_targets) - {"segment_sum_fwd"}) == (request.param != "jax")
