"""Compiling and tuning happen once, and nothing on disk can make a result wrong."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from support.helpers import ON_GPU, run_python

import jaxkern as jk
from jaxkern._custom import tuning
from jaxkern._jit import cache, compiler, emulator, nvrtc
from jaxkern._jit.tuning import _winners

COMPILER = nvrtc.Nvrtc if ON_GPU else emulator.Emulator


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXKERN_CACHE_DIR", str(tmp_path / "cache"))
    cache._warn.cache_clear()
    return tmp_path / "cache/v1"


@pytest.fixture
def compiles(monkeypatch):
    found, ptx_of, run = [], COMPILER.portable_ptx, COMPILER.run

    def counted(*args):
        found.append(1)
        return run(*args)

    def uncounted(*args):
        """On a new card, each kernel is compiled a second time for the older ones."""
        count, ptx = len(found), ptx_of(*args)
        del found[count:]
        return ptx

    monkeypatch.setattr(COMPILER, "run", counted)
    monkeypatch.setattr(COMPILER, "portable_ptx", uncounted)
    return found


def forget():
    """All that a new process would not know."""
    compiler._cached.cache_clear()
    _winners.clear()


def answer(*include_dirs, source="#define ANSWER 42"):
    forget()
    module = jk.Module(f"{source}\n__global__ void k(int* y) {{ *y = ANSWER; }}", include_dirs)
    return module.kernel("k", "-> y():int32", grid=1, block=1)()


def test_an_edited_header_recompiles(folder, compiles, tmp_path):
    (tmp_path / "outer.h").write_text('#include "inner.h"')
    for value, count in (1, 1), (1, 1), (2, 2), (1, 2):
        (tmp_path / "inner.h").write_text(f"#define ANSWER {value}")
        assert answer(tmp_path, source="#include <outer.h>") == value
        assert len(compiles) == count
    assert {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.iterdir()]} == {
        0o700,
        0o600,
    }


def test_a_damaged_entry_is_rebuilt(folder, compiles):
    answer()
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-100], whole[:-100] + bytes(99) + b"!"):
        entry.write_bytes(damaged)
        assert answer() == 42
    assert answer() == 42
    assert len(compiles) == 4


def test_a_read_only_cache_is_read_and_not_written(folder, compiles, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError

    answer()
    monkeypatch.setattr(cache.Path, "touch", refuse)  # File modes would not stop root.
    assert (answer(), answer(source="#define ANSWER 7")) == (42, 7)
    assert (len(compiles), len(list(folder.iterdir()))) == (2, 1)


def test_a_cache_that_cannot_be_made_or_trusted_is_not_used(folder, compiles):
    folder.parent.write_text("a file")
    with pytest.warns(RuntimeWarning, match="cannot be made"):
        assert answer() == 42
    folder.parent.unlink()
    answer()
    folder.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert answer() == 42
    assert len(compiles) == 3


def test_the_oldest_entries_go_first(folder, monkeypatch):
    for age in range(6):
        cache.write(f"key{age}", age)
        os.utime(folder / f"key{age}", (0, 100 - age))
    monkeypatch.setattr(cache, "_MAX_ENTRIES", 4)
    cache._prune.__wrapped__(folder)
    assert sorted(os.listdir(folder)) == ["key0", "key1"]


SCRIPT = """
import sys, jax, jaxkern as jk
from jaxkern._jit import emulator, nvrtc
if sys.argv[1] == "cached":
    emulator.Emulator.run = nvrtc.Nvrtc.run = None
    jax.monitoring.register_event_listener(lambda name, **_: "cache_hits" in name and print("hit"))
f, g = (jk.elementwise(f"template <class T> T f(T x) {{ return {n} * x; }}", "f") for n in (2, 3))
print(jax.jit(f)(7.0), jax.jit(g)(7.0))
"""


def test_processes_share_this_cache_and_jaxs(folder, tmp_path):
    def run(mode):
        done = run_python(
            *("-c", SCRIPT, mode),
            JAX_COMPILATION_CACHE_DIR=str(tmp_path / "jax"),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES="0",
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run, ["fresh"] * 2)) == [["14.0", "21.0"]] * 2
    assert run("cached") == ["hit", "hit", "14.0", "21.0"]


def test_an_exported_program_holds_its_kernel():
    f = jk.elementwise("template <class T> __device__ T f(T x) { return x + 1; }", "f")
    unsafe = [jax.export.DisabledSafetyCheck.custom_call("jaxkern_elementwise_fwd")]
    exported = jax.export.export(jax.jit(f), disabled_checks=unsafe)(1.0)
    assert exported.call(2.0) == 3


def test_tuning_skips_what_cannot_launch_and_remembers_the_winner(folder, monkeypatch):
    timed = []

    def seconds_per_call(function, operands):
        (result,) = function(*operands)
        timed.append((result.shape, int(result[0, 0]) - 1))
        return abs(timed[-1][1] - 64)

    monkeypatch.setattr(tuning, "is_worthwhile", lambda platform: True)
    monkeypatch.setattr(tuning, "seconds_per_call", seconds_per_call)
    source = """template <int THREADS, int WORDS> __global__ void add(float* x, int n) {
      __shared__ float words[WORDS];
      words[threadIdx.x] = THREADS;
      __syncthreads();
      if (threadIdx.x < n) x[threadIdx.x] += words[THREADS - 1 - threadIdx.x];
    }"""
    choices = [(2048, 2048), (32, 32), (32, 2**16), (64, 64), (128, 128)]

    def tuned(x):
        forget()
        return jk.Module(source).kernel(
            "add<THREADS, WORDS>",
            "x(n) -> y(n)",
            grid=1,
            block=lambda d: d.THREADS,
            tune=[{"THREADS": threads, "WORDS": words} for threads, words in choices],
            in_place={"y": "x"},
        )(x)

    x = jax.numpy.zeros((3, 5))
    for _ in range(2):
        np.testing.assert_array_equal(tuned(x), 64)
        assert timed == [((3, 5), 32), ((3, 5), 64), ((3, 5), 128)]
    np.testing.assert_array_equal(x, 0)
    tuned(x[:, :4])
    assert len(timed) == 6
