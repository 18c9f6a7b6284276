"""The routes from a user's kernel to its derivatives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import ON_GPU, needs_nvrtc

import jaxkern as jk
from jaxkern._custom import duals
from jaxkern._custom.instance import instantiate
from jaxkern._jit import nvrtc
from jaxkern._jit.compiler import Unsupported
from jaxkern.testing._compare import assert_close, in_float64
from jaxkern.testing._transforms import TRANSFORMS, pullback, pushforward

module = jk.Module("""
    // y = scale * x / |x|, and how many of x are positive.
    template <class T>
    __global__ void normalize(const T* x, T scale, T* y, int* positives, int n) {
      extern __shared__ unsigned char raw[];
      T* warp_sums = reinterpret_cast<T*>(raw);
      __shared__ T total;
      const T own = threadIdx.x < n ? x[threadIdx.x] : 0;
      T sum = own * own;
      for (int bits = 16; bits; bits /= 2) sum += __shfl_xor_sync(~0u, sum, bits);
      if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
      if (threadIdx.x == 0) total = 0;
      *positives = __syncthreads_count(own > 0);
      if (threadIdx.x < 2) atomicAdd(&total, warp_sums[threadIdx.x]);
      __syncthreads();
      if (threadIdx.x < n) y[threadIdx.x] = scale * own * rsqrt(total);
    }

    __global__ void product(const float* a, const float* b, float* c, int n) {
      if (threadIdx.x < n) c[threadIdx.x] = a[threadIdx.x] * b[threadIdx.x];
    }

    template <class T> __global__ void square(const T* x, T* y, int n) {
      if (threadIdx.x < n) y[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x];
    }

    template <class T> __global__ void through_float(const T* x, T* y, int n) {
      if (threadIdx.x < n) y[threadIdx.x] = 2 * float(x[threadIdx.x]);
    }

    template <class T> __device__ void copy4(const T* x, T* y) { *(float4*)y = *(const float4*)x; }
    template <class T> __global__ void through_float4(const T* x, T* y, int n) { copy4(x, y); }
""")
a, b = np.random.default_rng(0).normal(size=(2, 40)).astype(np.float32)


def make(name, signature="x(n) -> y(n)", **options):
    return module.kernel(name, signature, grid=1, block=64, **options)


def product(**options):
    return make("product", "a(n), b(n) -> c(n)", **options)


def normalize(**options):
    signature = "x(n), scale() -> y(n), positives():int32"
    return make("normalize<T>", signature, shared_bytes=8, **options)


def plain_normalize(x, scale):
    return scale * x / jnp.linalg.norm(x), jnp.sum(x > 0)


def route(transform, kernel, *args):
    lines = jk.explain(transform(kernel), *args).splitlines()
    return next(line.partition(": by ")[2] for line in lines if ": by " in line)


def test_a_template_has_forward_mode_of_any_order():
    kernel, args = normalize(), (a, np.float32(3))
    forward = ["jit", "jvp", "vmap_of_jvp"]
    jk.testing.check(kernel, *args, reference=plain_normalize, transforms=forward)
    assert route(pushforward, kernel, *args) == "dual numbers"

    def second(f):
        return pushforward(pushforward(f), seed=1)

    assert_close(second(kernel)(*args), in_float64(second(plain_normalize), *args), 1e-4)


@needs_nvrtc
@pytest.mark.quick(1)
@pytest.mark.parametrize("transform", ["grad", "grad_of_jvp"])
def test_the_reverse_mode_of_a_template_is_derived(transform):
    kernel, args = normalize(), (a, np.float32(3))
    jk.testing.check(kernel, *args, reference=plain_normalize, transforms=[transform])
    assert route(pullback, kernel, *args) == "a derived kernel"


def test_without_nvrtc_the_error_names_every_remedy(monkeypatch):
    def missing():
        raise Unsupported("NVRTC is missing")

    monkeypatch.setattr(nvrtc, "ptx_compiler", missing)
    with pytest.raises(TypeError, match=r"add @kernel\.def_vjp.*reference=.*NVRTC is missing"):
        pullback(product())(a, b)


def test_dual_numbers_for_16_bits_are_float32():
    x = a.astype(jnp.bfloat16)
    tangent = jax.jvp(make("square<T>"), (x,), (x,))[1]
    np.testing.assert_array_equal(tangent, (2 * x.astype("f") ** 2).astype(jnp.bfloat16))


@needs_nvrtc
@pytest.mark.skipif(ON_GPU, reason="they run")
def test_dual_numbers_compile_for_a_gpu():
    traced = jax.jit(pushforward(pushforward(normalize()))).trace(a, 3.0)
    assert "jaxkern_normalize_jvp_jvp" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_one_kernel_carries_both_rules(transform):
    kernel = product()
    kernel.def_jvp(lambda x, d_x: kernel(d_x[0], x[1]) + kernel(x[0], d_x[1]))
    kernel.def_vjp(lambda x, d_c: (kernel(d_c, x[1]), kernel(x[0], d_c)))
    jk.testing.check(kernel, a, b, reference=jnp.multiply, transforms=[transform])


def test_rules_come_before_the_other_routes():
    kernel = make("square<T>", reference=jnp.square)
    assert [route(f, kernel, a) for f in (pushforward, pullback)] == ["dual numbers", "reference"]

    kernel.def_jvp(lambda primals, tangents: 7 * tangents[0])
    assert jax.jvp(kernel, (a,), (b,))[1].tolist() == (7 * b).tolist()
    assert jax.vjp(kernel, a)[1](b)[0].tolist() == (7 * b).tolist()
    assert route(pullback, kernel, a) == "def_jvp, transposed"

    kernel.def_vjp(lambda primals, cotangent, n: n * cotangent)
    assert jax.vjp(kernel, a)[1](b)[0].tolist() == (40 * b).tolist()


def test_a_jvp_that_calls_a_kernel_is_not_transposed():
    kernel, helper = product(reference=jnp.multiply), product()
    kernel.def_jvp(lambda x, d_x: helper(d_x[0], x[1]) + helper(x[0], d_x[1]))
    assert route(pullback, kernel, a, b) == "reference"


def test_higher_orders_use_the_reference_if_the_rule_has_no_derivatives():
    helper, kernel = product(), make("square<T>", reference=jnp.square)
    kernel.def_vjp(lambda primals, cotangent: helper(2 * primals[0], cotangent))
    second = ["hessian", "grad_of_grad", "grad_of_jvp"]
    jk.testing.check(kernel, a, reference=jnp.square, transforms=second)


def test_a_reference_serves_several_outputs_and_sharded_batches():
    kernel = normalize(reference=plain_normalize)
    transforms = ["grad", "hessian", "shard_map", "sharded"]
    jk.testing.check(kernel, a, np.float32(3), reference=plain_normalize, transforms=transforms)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("through_float<T>", r"with them: .*test_kernel_derivatives\.py.*error"),
        ("through_float4<T>", r"casts to float4\*"),
        ("square<float>", "no template on a floating-point T"),
    ],
)
def test_dual_numbers_that_would_drop_a_tangent_are_not_used(name, reason):
    instance, _ = instantiate(make(name)._declaration, [a[:4]], {})
    assert re.search(reason, duals.unsupported_reason(instance, [0], "cpu"))
    assert route(pushforward, make(name, reference=lambda x: x), a[:4]) == "reference"


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda x, d_c: d_c, TypeError, "def_vjp must return arrays for a, b, got 1"),
        (lambda x, d_c: (d_c, d_c[:3]), ValueError, r"must give b shape \(40,\), got \(3,\)"),
    ],
)
def test_a_rule_with_the_wrong_results(rule, error, message):
    kernel = product()
    kernel.def_vjp(rule)
    with pytest.raises(error, match=message):
        pullback(kernel)(a, b)
