"""The GPU compilers misread an index with a negative multiplier. Users' code is kept from that."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import needs_nvrtc

import jaxkern as jk

pytestmark = needs_nvrtc
x = np.arange(1, 34, dtype=np.float32)

# Each fills the even elements of `a` from its end. They differ in where the product hides.
FILLS = {
    "subscript": "a[-2 * i + 64] = x[i];",
    "pointer": "(a + 64)[i * -2] = x[i];",
    "variable": "{ const int at = step * i; a[at + 64] = x[i]; }",
    "assignment": "{ int at = i; at *= kStep; a[at + 64] = x[i]; }",
    "macro": "AT(a, i) = x[i];",
    "macro's argument": "DO(a[-2 * i + 64] = x[i]);",
    "helper": "put<short>(a, i, -2, x[i]);",
}
HELPERS = """
    enum { kStep = -2 };
    #define AT(a, i) a[-2 * i + 64]
    #define DO(statement) do { statement; } while (0)
    template <class I> __device__ void put(float* a, int i, I step, float x) {
      a[i * step + 64] = x;
    }"""


def reversal(fill):
    return jk.Module(f"""{HELPERS}
        __global__ void k(const float* x, float* y, int n) {{
          float a[66];
          const int step = -2;
          for (int i = 0; i < n; ++i) {FILLS[fill]}
          for (int j = 0; j < 33; ++j) y[j] = 3 * a[2 * j];
        }}
        void launch(const float* x, float* y, int n) {{ k<<<1, 1>>>(x, y, n); }}""")


@pytest.mark.parametrize("fill", FILLS)
def test_no_store_is_dropped(fill):
    kernel = reversal(fill).kernel("k", "x(n) -> y(n)", grid=1, block=1)
    assert len(re.findall(r"st\.global", kernel.inspect(x).ptx)) == 33
    y, gradient = jax.jit(lambda x: (kernel(x), jax.vjp(kernel, x)[1](x)[0]))(x)
    assert y.tolist() == gradient.tolist() == (3 * x[::-1]).tolist()


@pytest.mark.gpu
def test_no_store_of_a_host_functions_kernel_is_dropped():
    assert reversal("helper").function("launch", "x(n) -> y(n)")(x).tolist() == [*3 * x[::-1]]


def test_a_load_from_global_memory_sees_the_store():
    kernel = jk.Module("""__global__ void k(const float* x, float* y, int n) {
          y[0] = 1;
          for (int i = 0; i < n; ++i) y[-2 * i + 64] = 2;
          y[1] = y[0];
        }""").kernel("k", "x(n) -> y(65)", grid=1, block=1)
    assert "ld.global" in kernel.inspect(x).ptx and kernel(x)[1] == 2


def test_a_fused_function_reverses_an_array_of_its_own():
    def flipped(x, i):
        return jnp.cumsum(x[::-1]).at[i].add(1)[::-2]

    rows = np.float32(np.random.default_rng(0).integers(9, size=(4096, 66)))
    found = jax.vmap(jk.fuse(flipped), (0, None))(rows, 3)
    np.testing.assert_array_equal(found, jax.vmap(flipped, (0, None))(rows, 3))


def test_unrolled_arrays_stay_in_registers():
    kernel = jk.Module("""__global__ void k(const float* x, float* y, int n) {
          float a[66];
          #pragma unroll
          for (int i = 0; i < 33; ++i) a[-2 * i + 64] = x[i];
          #pragma unroll
          for (int j = 0; j < 33; ++j) y[j] = a[2 * j];
        }""").kernel("k", "x(n) -> y(n)", grid=1, block=1)
    assert ".local" not in kernel.inspect(x).ptx


def test_code_that_takes_no_guard_keeps_its_meaning_and_the_rest_its_guards():
    kernel = jk.Module("""
        #define SUM 1 + n
        #define VERSION (MAJOR * MINOR)
        #define MAJOR 2
        #define MINOR MAJOR
        struct Greedy {
          float value;
          unsigned bits : 3;
          template <class T> __device__ Greedy operator*(T by) const { return {value * by.value}; }
          template <class T> __device__ bool operator==(T) const { return true; }
        };
        __device__ float2 operator*(int n, float2 p) { return {n * p.x, n * p.y}; }
        template <int N> constexpr int kTwice = 2 * N;
        __global__ void k(const float* x, float* y, int n) {
          float a[66];
          for (int i = 0; i < n; ++i) a[-2 * i + 64] = x[i];
          for (int j = 0; j < 33; ++j) y[j] = a[2 * j];
          Greedy g{x[1], 5};
          const float* none = 0;
        #if VERSION == 4
          y[0] += (g * g).value + g.bits * n + SUM * n + (n * float2{1, 2}).y + kTwice<2> * n;
        #endif
          y[1] += (g == 1) + (0 == none);
        }""").kernel("k", "x(n) -> y(n)", grid=1, block=1)
    assert "ld.local" in kernel.inspect(x).ptx
    expected = x[::-1] + np.pad([4 + 5 * 33 + 1 + 33 * 33 + 66 + 4 * 33, 2], (0, 31))
    assert kernel(x).tolist() == expected.tolist()
    assert jax.grad(lambda x: kernel(x).sum())(x).tolist() == [1, 5, *[1] * 31]
