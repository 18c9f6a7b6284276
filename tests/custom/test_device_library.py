"""What real kernels take from C++'s library, libcu++ and CUDA's math."""

import jax
import numpy as np
import pytest
import scipy.special
from support.helpers import needs_nvrtc

import jaxkern as jk

x = np.float32([0.75, 2.5, 1.25])
HEADERS = "cmath algorithm functional numeric array limits cuda/std/cmath cuda/std/limits"
CASES = {
    "std::plus<float>()(std::fmaxf(x[0], 1.f), std::lround(x[1]))": 4,
    "std::accumulate(x, x + 3, 1.f, std::multiplies<>())": x.prod(),
    "std::inner_product(x, x + 3, x, 0.f)": x @ x,
    "std::max_element(x, x + 3) - x + std::min(x[0], x[1])": 1.75,
    "(std::copy_n(x, 3, own.begin()), std::sort(own.begin(), own.end()), own[1])": 1.25,
    "std::upper_bound(x, x + 2, 1.f) - x": 1,
    "std::frexp(x[1], &exponent)": 0.625,
    "cuda::std::sqrt(x[1]) + cuda::std::numeric_limits<short>::digits": np.sqrt(2.5) + 15,
    "sqrt(9) + std::pow(2, 3) + fmax(x[0], 1.0)": 12,
    "norm3df(x[0], x[1], x[2])": np.linalg.norm(x),
    "rhypotf(x[0], x[1])": 1 / np.hypot(0.75, 2.5),
    "j0f(x[0]) + y1f(x[1])": scipy.special.j0(0.75) + scipy.special.y1(2.5),
    "cyl_bessel_i1f(x[1])": scipy.special.i1(2.5),
    "erfcxf(x[1])": scipy.special.erfcx(2.5),
    "erfcinvf(x[0])": scipy.special.erfcinv(0.75),
    "normcdfinvf(x[0])": scipy.special.ndtri(0.75),
    "sinpif(x[0])": np.sin(0.75 * np.pi),
    "(__fadd_ru(x[2], 1e-9f) - __fadd_rd(x[2], 1e-9f)) * (1 << 23)": 1,
}


def kernel_of_all():
    includes = "".join(f"#include <{name}>\n" for name in HEADERS.split())
    body = "\n".join(f"y[{i}] = {code};" for i, code in enumerate(CASES))
    source = f"""{includes}__global__ void k(const float* x, float* y) {{
        int exponent; std::array<float, 3> own;\n{body}\n}}"""
    return jk.Module(source).kernel("k", f"x(3) -> y({len(CASES)})", grid=1, block=1)


@needs_nvrtc
def test_each_function_compiles_for_a_gpu():
    assert "sqrt" in kernel_of_all().inspect(x).ptx


def test_each_function_gives_its_value():
    found = kernel_of_all()(x)
    assert dict(zip(CASES, found.tolist(), strict=True)) == pytest.approx(CASES, 1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is the emulator's refusal")
def test_lanes_that_pass_values_with_no_barrier_are_refused():
    source = """__global__ void k(float* y) {
          __shared__ float s[32];
          s[threadIdx.x] = threadIdx.x;
          BARRIER;
          y[threadIdx.x] = s[31 - threadIdx.x];
        }"""

    def run(barrier):
        module = jk.Module(source, options=[f"-DBARRIER={barrier}"])
        return module.kernel("k", "-> y(32)", grid=1, block=32)().tolist()

    assert run("__syncwarp()") == list(range(31, -1, -1))
    with pytest.raises(jax.errors.JaxRuntimeError, match="lockstep; add __syncwarp"):
        run("")
