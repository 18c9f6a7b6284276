"""Each mistake in a user's kernel gets an error that says what to change."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import ON_GPU, needs_nvrtc

import jaxkern as jk

x = np.arange(64, dtype=np.float32)
module = jk.Module("""
    __global__ void copy(const float* x, float* y, int n) { y[threadIdx.x] = x[threadIdx.x]; }
    template <class T, int N> __global__ void fill(T* y) { y[threadIdx.x] = N; }
    __global__ void scale(const float* x, int by, float* y, short n) {}
    __device__ float helper(float x) { return x; }
""")
on_the_emulator = pytest.mark.skipif(ON_GPU, reason="only the emulator can tell")


def declare(name="copy", signature="x(n) -> y(n)", **options):
    return module.kernel(name, signature, **{"grid": 1, "block": 64} | options)


def kernel_of(body, **options):
    source = (
        f"__global__ void k(const float* x, float* y, int n) {{\nint i = threadIdx.x;\n{body}\n}}"
    )
    return jk.Module(source).kernel("k", "x(n) -> y(n)", **{"grid": 1, "block": 64} | options)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=needs_nvrtc)])
def test_a_compile_error_is_at_the_users_own_line(platform, tmp_path):
    def lower(module):
        kernel = module.kernel("k", "-> y()", grid=1, block=1)
        jax.jit(kernel).trace().lower(lowering_platforms=(platform,))

    line = inspect.currentframe().f_lineno + 3
    in_python = jk.Module("""
        __global__ void k(float* y) {
          *y = undeclared;
        }""")
    with pytest.raises(jk.CompileError, match=rf"test_kernel_mistakes\.py[:(]{line}\b.*undeclared"):
        lower(in_python)

    (tmp_path / "main.cu").write_text(
        '#include "broken.cuh"\n__global__ void k(float* y) { *y = broken; }'
    )
    (tmp_path / "broken.cuh").write_text("\n\n\nint broken = ;\n")
    with pytest.raises(jk.CompileError, match=r"broken\.cuh[:(]4\b"):
        lower(jk.Module.from_file(tmp_path / "main.cu"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"name": "kopy"}, ValueError, "no __global__ kernel named kopy; it has copy, fill, scale"),
        ({"name": "helper"}, ValueError, "not a __global__ kernel; jk.elementwise may be"),
        ({"name": "fill"}, ValueError, "write it as in 'fill<T>'"),
        ({"name": "copy<T>"}, ValueError, "write it just 'copy'"),
        ({"signature": "x(n)"}, ValueError, "expected '->' and one or more outputs"),
        ({"signature": "x[n] -> y(n)"}, ValueError, r"expected name\(size, ...\) at 'x\[n\]'"),
        ({"signature": "x(2n) -> y(n)"}, ValueError, r"expected a name, a number .* at '2n\)"),
        ({"signature": "x(n):real -> y(n)"}, ValueError, "in the signature.*real"),
        ({"signature": "x(n) -> x(n)"}, ValueError, r"share the names \['x'\]"),
        ({"signature": "x(m,n) -> y(m,n)"}, TypeError, r"\(x, y, m, n\), but it is declared as"),
        ({"arguments": "x, z, n"}, ValueError, r"arguments has \['z'\]"),
        ({"arguments": "x, x, n"}, ValueError, r"lacks the outputs \['y'\]"),
        ({"zeroed": ["x"]}, ValueError, r"name outputs, and \['x'\] are not any"),
        ({"in_place": {"y": "y"}}, ValueError, "in_place maps outputs to inputs"),
        ({"signature": "x(n) -> y(2)", "in_place": {"y": "x"}}, ValueError, "the same sizes"),
        ({"tune": []}, ValueError, "one or more dicts"),
        ({"tune": [{"A": 1}, {"B": 1}]}, ValueError, "must set the same constants"),
        ({"constants": {"A": "1"}}, TypeError, "A must be an int, a float or a bool"),
        ({"reference": 3}, TypeError, "reference must be a function"),
    ],
)
def test_a_wrong_declaration(options, error, message):
    with pytest.raises(error, match=message):
        declare(**options)


@pytest.mark.parametrize(
    ("options", "args", "error", "message"),
    [
        ({}, [x, x], TypeError, r"expected 1 operands \(x\), got 2"),
        ({}, [x[0]], ValueError, r"x must have shape \(\.\.\., n\), got \(\)"),
        ({}, [x.astype("i")], TypeError, r"'const float\* x' gets x, so .* pointer to int32_t"),
        ({"arguments": "y, x, n"}, [x], TypeError, r"'const float\* x' gets y.*not const"),
        ({"arguments": "n, y, x"}, [x], TypeError, "gets n, so it must be int or a wider"),
        ({"signature": "x(n):float16 -> y(n)"}, [x], TypeError, "x must be float16, as the"),
        ({"signature": "x(3) -> y(n)"}, [x[:3]], TypeError, "pass it as n="),
        ({"block": (32, 33)}, [x], ValueError, "at most 1024 threads"),
        ({"grid": lambda d: d.n // 65}, [x], ValueError, "no threads; round up with jk.cdiv"),
        ({"grid": lambda d: d.n / 64}, [x], ValueError, "grid must be one to three ints"),
        ({"grid": lambda d: d.m}, [x], TypeError, r"grid can use \['n'\]"),
        ({"shared_bytes": 2**18}, [x], ValueError, "needs 262144 bytes of shared memory, but"),
    ],
)
def test_a_wrong_call(options, args, error, message):
    with pytest.raises(error, match=message):
        declare(**options)(*args)


def test_operands_that_disagree():
    scale = declare("scale", "x(n), by() -> y(n)")
    with pytest.raises(TypeError, match=r"by must be float32, like the other.*'by\(\):int32'"):
        scale(x, np.int32(2))
    with pytest.raises(TypeError, match="'int by' gets by, so it must be a pointer to float"):
        scale(x, 2.5)
    with pytest.raises(TypeError, match="'short n' gets n"):
        declare("scale", "x(n), by():int32 -> y(n)")(x, 2)
    with pytest.raises(ValueError, match="leading axes must broadcast"):
        scale(x.reshape(2, -1), x[:3])
    with pytest.raises(
        ValueError, match=r"by must have shape \(\.\.\., n\) with n = 64, got \(3,\)"
    ):
        declare("scale", "x(n), by(n) -> y(n)")(x, x[:3])
    with pytest.raises(TypeError, match=r"got the keywords \['n'\], but it takes none"):
        scale(x, 2.0, n=3)


def test_a_constant_that_the_source_fixes_too():
    source = "#define N 8\n__global__ void k(float* y) { *y = N; }"
    with pytest.raises(TypeError, match="the source defines N too"):
        jk.Module(source).kernel("k", "-> y()", grid=1, block=1, constants={"N": 16})()


@needs_nvrtc
def test_inline_ptx_may_not_read_a_batched_grid():
    kernel = kernel_of('asm("mov.u32 %0, %ctaid.x;" : "=r"(i)); y[i] = 0;')
    assert "ctaid" in kernel.inspect(x).ptx
    with pytest.raises(ValueError, match="use blockIdx and gridDim"):
        kernel.inspect(np.stack([x, x]))


def test_a_barrier_for_the_whole_grid_is_refused():
    with pytest.raises(ValueError, match="split it into two kernels"):
        kernel_of("auto grid = cg::this_grid(); y[i] = 0; grid.sync();")


@on_the_emulator
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (i < 16) __syncthreads();", r"<source>:3: only 16 of 64 threads reach this barrier"),
        ("if (i < 40) __syncthreads();\nelse __syncthreads();", "only 40 of 64 threads"),
        ("if (i % 2) __syncwarp(); __syncthreads();", "only some of the lanes in the mask"),
        ("extern __shared__ float s[]; s[i] = 0;", "past the 0 bytes.*raise shared_bytes="),
        ("assert(i < 63);", "<source>:3: assertion failed: i < 63"),
        ("__shared__ volatile float s[64]; s[i] += s[i ^ 1];", "cannot run warps in lockstep"),
        # Only NVRTC can tell a function that the emulator lacks from a misspelled one.
        pytest.param("y[i] = __isGlobal(x);", "cannot run this: .*__isGlobal", marks=needs_nvrtc),
    ],
)
def test_the_emulator_stops_and_can_go_on(body, message):
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        kernel_of(body)(x).block_until_ready()
    np.testing.assert_array_equal(declare()(x), x)


@on_the_emulator
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[i] = x[i]; y[i + 1] = x[i];", "wrote past the end of y"),
        ("y[i - 1] = y[i] = x[i];", "wrote before the start of y"),
        ("float* p; memcpy(&p, &x, sizeof p); y[i] = p[i]++;", "wrote to its input x"),
        ("if (i) y[i] = x[i];", r"result is nan at \(0,\)"),
        ("y[i] = x[i] + 0 * x[i + 1];", r"result is nan at \(63,\)"),
        ("__shared__ float s; if (i == 0) s = 1; y[i] = s * x[i];", "a barrier may be missing"),
        ("__shared__ float s; if (i == 63) s = 1; y[i] = s * x[i];", "a barrier may be missing"),
    ],
)
def test_check_finds_what_a_gpu_may_get_away_with(body, message):
    with pytest.raises(AssertionError, match=message):
        jk.testing.check(kernel_of(body), x, reference=jnp.asarray, transforms=["jit"])
