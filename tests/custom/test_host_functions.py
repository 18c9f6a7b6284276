"""`module.function`: launchers, calls of CUDA's libraries, and plain C++."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import ON_GPU, kernel_calls, needs_nvrtc

import jaxkern as jk
from jaxkern.testing._compare import assert_close

KERNELS = Path(__file__).parent / "kernels"
module = jk.Module.from_file(KERNELS / "launchers.cu")
x = np.float32(np.random.default_rng(0).uniform(1, 2, (3, 41)))


def normalize():
    return module.function("normalize", "x(n), gain() -> y(n)", scratch="total()")


def test_several_launches_with_rules_and_sharding():
    function = normalize()

    @function.def_vjp(with_outputs=True)
    def _(primals, y, d_y):
        x, gain = primals
        return (gain * d_y - d_y @ y) / x.sum(), d_y @ y / gain

    transforms = ["jit", "vmap", "grad", "grad_of_grad", "sharded"]
    plain = lambda x, gain: gain * x / x.sum()  # noqa: E731
    options = {"reference": plain, "transforms": transforms, "deterministic": False}
    jk.testing.check(function, x[0], np.float32(3), **options)
    both = jax.jit(jax.value_and_grad(lambda x: function(x, 2.0)[0])).lower(x[0])
    assert both.as_text().count("call @jaxkern_function_fwd") <= 1
    assert kernel_calls(both.compile().as_text()) == {"function_fwd": 1}


def test_the_default_stream_a_symbol_and_a_written_input():
    shift = module.function("shift", "x(n), by() -> y(n)")
    row, amounts = jnp.asarray(x[0]), np.arange(300, dtype=np.float32)
    found = jax.jit(lambda row: 2 * jax.vmap(shift, (None, 0))(row + 1, amounts))(row)
    assert_close(found, 2 * (x[0] + 1 + amounts[:, None]), 1e-6)
    assert_close((shift(row, 1.0), row), (x[0] + 1, x[0]), 1e-6)
    with pytest.raises(ValueError, match="reads offset, which nothing sets"):
        module.function("forgets_the_offset", "-> y(n)")(n=3)


def test_a_failure_is_an_error_and_the_next_call_works():
    fail = module.function("fail", "how():int32 -> y()")
    messages = "on purpose", "CUDA error: invalid", r"exit\(7\)", "how != 4", "invalid argument"
    for how, message in enumerate(messages, 1):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            fail(how).block_until_ready()
        assert fail(0) == 0


@pytest.mark.slow
def test_the_launcher_of_an_extension():
    extension = jk.Module.from_file(KERNELS / "extension.cu")
    pool = extension.function("launch_pool", "x(n), bins(n):int64 -> y(2)", zeroed="y")
    with jax.enable_x64():
        assert_close(pool(x, np.arange(41) % 2), np.c_[x[:, ::2].sum(1), x[:, 1::2].sum(1)], 1e-6)
    with pytest.raises(ValueError, match="takes PyTorch's tensors"):
        extension.function("pool", "x(n) -> y(n)")


LIBRARIES = {
    "sort": (
        jnp.sort,
        {"scratch": "temp(65536):uint8", "arguments": "x, temp, 65536, y, n, stream"},
    ),
    "cumulative_sum": (jnp.cumsum, {}),
    "dot": (lambda x: jnp.sum(x * x), {}),
}


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", LIBRARIES)
def test_cudas_libraries_run_on_a_gpu_and_use_the_reference_elsewhere(name):
    plain, options = LIBRARIES[name]
    signature = "x(n) -> y()" if name == "dot" else "x(n) -> y(n)"
    function = module.function(name, signature, reference=plain, **options)
    with jk.implementation("kernel" if ON_GPU else "auto"):
        assert_close(jax.jit(jax.vmap(function))(x), jax.vmap(plain)(x), 1e-5)
        assert ON_GPU or "the CPU emulator cannot run" in jk.explain(function, x)


@needs_nvrtc
@pytest.mark.slow
@pytest.mark.skipif(ON_GPU or not shutil.which("nvcc"), reason="it runs, or there is no nvcc")
def test_a_launcher_compiles_for_a_gpu():
    text = jax.jit(normalize()).trace(x, 1.0).lower(lowering_platforms=("cuda",)).as_text()
    assert "cudaLaunchKernel" in text or "nv_fatbin" in text


def test_plain_cpp_is_an_op_for_the_cpu():
    median = module.function("median", "x(n) -> y()")
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(jax.vmap(median)(x), np.median(x, 1))
    with pytest.raises(ValueError, match="it is plain C\\+\\+"):
        jax.jit(median).trace(x).lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize(
    "option", ["-ccbin=sh", "-Xcompiler=-B.", "-std=c++20;true", "-O2 $(true)"]
)
def test_no_option_reaches_a_shell(option):
    with pytest.raises(ValueError, match="a host function cannot take the options"):
        jk.Module("void f(float* y) {}", options=[option]).function("f", "-> y()")


@pytest.mark.slow
def test_a_macros_text_stays_text(tmp_path):
    text = """void f(float* y) { const float n = sizeof(TEXT);
      cudaMemcpy(y, &n, 4, cudaMemcpyDefault); }"""
    command = f"$(touch {tmp_path}/made)"
    function = jk.Module(text, options=[f'-DTEXT="{command}"']).function("f", "-> y()")
    assert function() == len(command) + 1 and not (tmp_path / "made").exists()
