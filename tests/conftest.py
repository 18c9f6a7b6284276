import atexit
import os
import shutil
import tempfile

# Set before JAX starts: four CPU devices for the sharding tests, and a GPU that workers can share.
os.environ["XLA_FLAGS"] = " ".join(
    [
        "--xla_force_host_platform_device_count=4",
        # Most of the suite's time is XLA's compiler. None of these changes what a kernel gets.
        "--xla_backend_optimization_level=0",
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
        "--xla_cpu_parallel_codegen_split_count=1",
        os.environ.get("XLA_FLAGS", ""),
    ]
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("JAXKERN_IMPLEMENTATION", None)
if "PYTEST_XDIST_WORKER" not in os.environ:  # Workers share one fresh cache of kernels.
    os.environ["JAXKERN_CACHE_DIR"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, os.environ["JAXKERN_CACHE_DIR"])

import hypothesis
import jax
import pytest

import jaxkern as jk

pytest.register_assert_rewrite("support.helpers", "support.attention", "support.emulation")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=12, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def kernels_only():
    """Makes a silent fallback to plain JAX an error."""
    with jk.implementation("kernel"):
        yield


@pytest.fixture(autouse=True)
def default_device(request):
    on_cpu = request.node.get_closest_marker("on_cpu")
    with jax.default_device(jax.devices("cpu")[0] if on_cpu else None):
        yield


@pytest.fixture(autouse=True)
def emulated_handlers(request, monkeypatch):
    """An op that has only CUDA kernels runs them on the CPU too, in the table's tests."""
    entry = getattr(request.node, "callspec", None) and request.node.callspec.params.get("entry")
    on_cpu = request.node.get_closest_marker("on_cpu") or jax.default_backend() == "cpu"
    if entry and entry.emulated_handlers and on_cpu:
        from support import emulation

        emulation.emulate(monkeypatch, entry.emulated_handlers)


@pytest.fixture(autouse=True, scope="module")
def release_executables():
    yield
    jax.clear_caches()


@pytest.fixture
def lowered_targets(monkeypatch):
    """The jaxkern targets that the test lowers, so that it need not lower a program twice."""
    targets, ffi_call = set(), jax.ffi.ffi_call

    def recording(target, *args, **kwargs):
        targets.add(target.removeprefix("jaxkern_").removesuffix(".emulated"))
        return ffi_call(target, *args, **kwargs)

    monkeypatch.setattr(jax.ffi, "ffi_call", recording)
    return targets


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("huge"):
        memory = jax.devices()[0].memory_stats() or {}
        if memory.get("bytes_limit", 0) < 52 * 2**30 or "PYTEST_XDIST_WORKER" in os.environ:
            pytest.skip("needs a GPU with 52 GiB to itself")
