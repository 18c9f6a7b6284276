"""Derivatives of kernels that have no rule. JAXKERN_TEST_PROGRAMS sets how many are tried."""

import inspect
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import random_kernels
from support.helpers import kernel_calls, needs_nvrtc

import jaxkern as jk
from jaxkern._custom.autodiff import arithmetic
from jaxkern._primitive import settings
from jaxkern.testing._compare import assert_close, in_float64
from jaxkern.testing._transforms import pullback, pushforward

pytestmark = needs_nvrtc
KERNELS = int(os.environ.get("JAXKERN_TEST_PROGRAMS", 2 * random_kernels.SEEDS_PER_ROUND))
x = np.float32(np.random.default_rng(0).uniform(0.2, 0.9, 64))


def kernel_of(body, signature="x(n) -> y(n)", element="float", prelude="", **options):
    parameters = f"const {element}* x, {element}* y, int n"
    source = f"{prelude}__global__ void k({parameters}) {{\nconst int i = threadIdx.x;\n{body}\n}}"
    return jk.Module(source).kernel("k", signature, **{"grid": 1, "block": 64} | options)


def both_modes(f):
    return jax.jit(lambda *args: (pushforward(f)(*args), pullback(f)(*args)))


def check(kernel, twin, *args, tolerance=1e-4):
    assert_close(both_modes(kernel)(*args), in_float64(both_modes(twin), *args), tolerance)


@pytest.mark.quick(3)
@pytest.mark.parametrize("seed", range(KERNELS))
def test_a_random_kernel(seed):
    dtype, tolerance = ("float32", 2e-3) if seed % 3 == 2 else ("float64", 1e-9)
    kernel, twin, args = random_kernels.problem(seed, dtype)
    v, w = [np.cos(9 * a) for a in args], (np.sin(7 * args[0]), args[1][:3])

    def derivatives(f):
        return jax.jit(lambda *a: (jax.jvp(f, a, tuple(v)), jax.vjp(f, *a)[1](w)))

    with (
        jax.enable_x64(dtype == "float64"),
        settings.emulator_check(["forward", "reversed"][seed // 2 % 2]),
    ):
        compiled = derivatives(kernel).lower(*args).compile()
        (_, tangents), gradients = found = jax.device_get(compiled(*args))
        with jax.default_device(jax.devices("cpu")[0]):
            assert_close(found, derivatives(twin)(*args), tolerance)
    assert kernel_calls(compiled.as_text()) == {"kernel_fwd": 3}
    products = (sum(map(np.vdot, *pair)) for pair in [(tangents, w), (v, gradients)])
    assert next(products) == pytest.approx(next(products), rel=tolerance)


@pytest.mark.quick(4)
@pytest.mark.parametrize("seed", range(4))
def test_equalities_ties_and_conversions_against_finite_differences(seed):
    kernel, terms = random_kernels.exact_problem(seed)
    a, b = random_kernels.EXACT_POINTS
    step, ones = np.float32(1 / 16), np.ones_like(a)  # Wide enough for 16 bits.
    for direction in (ones, 0 * ones), (0 * ones, ones):
        after, before = (
            kernel(a + side * direction[0], b + side * direction[1]) for side in (step, -step)
        )
        tangent = jax.jvp(kernel, (a, b), direction)[1]
        rows = np.eye(len(terms), dtype=np.float32)[:, :, None] * ones
        gradients = jax.vmap(jax.vjp(kernel, a, b)[1])(rows)
        transposed = gradients[0] * direction[0] + gradients[1] * direction[1]
        for term, *found, expected in zip(
            terms, tangent, transposed, (after - before) / (2 * step), strict=True
        ):
            np.testing.assert_allclose(found, [expected] * 2, 0.04, 0.07, err_msg=term)


@pytest.mark.parametrize("comparison", [">", ">="])
def test_a_branch_at_a_tie_has_the_derivative_of_the_side_that_it_takes(comparison):
    kernel = kernel_of(f"y[i] = x[i] {comparison} 2 ? x[i] : 2.f;", block=1)
    assert jax.grad(lambda x: kernel(x)[0])(np.float32([2])) == (comparison == ">=")


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("index", "size"), [("i % 2", 2), ("i % 2", 2**22), ("0", 2**22), ("ids[i]", 2**22)]
)
def test_millions_of_terms_for_one_element(index, size):
    source = f"""__global__ void k(const float* w, const int* ids, float* y, int m, int n) {{
          const int i = blockIdx.x * 256 + threadIdx.x;
          y[i] = 0.1f * w[{index}];
        }}"""
    kernel = jk.Module(source).kernel(
        "k", "w(m), ids(n):int32 -> y(n)", grid=lambda d: d.n // 256, block=256
    )
    ids = np.arange(2**22, dtype=np.int32) % 2 * (index != "0")
    gradient = jax.jit(jax.grad(lambda w: kernel(w, ids).sum()))(np.ones(size, np.float32))
    np.testing.assert_allclose(gradient[:2], 0.1 * np.bincount(ids, minlength=2), 5e-4)


def test_millions_of_terms_for_one_element_of_shared_memory():
    body = """__shared__ float w[2];
        if (i < 2) w[i] = x[i];
        __syncthreads();
        float sum = 0;
        for (int k = 0; k < 1024 * n; ++k) sum += 0.1f * w[(i + k) % 2];
        y[i] = sum;"""
    gradient = jax.jit(jax.grad(lambda x: kernel_of(body)(x).sum()))(x)
    np.testing.assert_allclose(gradient[:2], 0.1 * 2**21, 5e-4)


@pytest.mark.quick(1)
@pytest.mark.parametrize("transform", ["vmap_of_grad", "hessian", "grad_of_grad"])
def test_a_small_array_has_copies_of_its_gradient(transform):
    source = """__global__ void k(const float* w, float* y) {
          y[blockIdx.x * 64 + threadIdx.x] = sinf(w[0] * blockIdx.x) * w[1] * w[1];
        }"""
    kernel = jk.Module(source).kernel("k", "w(2) -> y(8, 64)", grid=8, block=64)
    assert "block_rank() % 4" in kernel.inspect(x[:2]).gradient_source
    jk.testing.check(
        lambda w: kernel(w)[:, 0],
        x[:2],
        reference=lambda w: jnp.sin(w[0] * np.arange(8)) * w[1] ** 2,
        transforms=[transform],
        deterministic=False,
    )


@pytest.mark.slow
def test_every_math_function_against_finite_differences():
    calls = [
        f"{name}({'1 + ' * (name == 'acosh')}a{', b' * (len(partials) - 1)})"
        for name, partials in arithmetic.FUNCTIONS.items()
    ]
    calls += ["lgamma(-a)", "ldexp(a, 3)", "fdim(a, b)", "(sincos(a, &s, &c), s * c * c)"]
    body = "".join(f"y[{j}] = {call};" for j, call in enumerate(calls))
    source = f"__global__ void k(double a, double b, double* y) {{ double s, c; {body} }}"
    kernel = jk.Module(source).kernel("k", f"a(), b() -> y({len(calls)})", grid=1, block=1)
    with jax.enable_x64():
        point, steps = np.array([0.71, 0.3]), 1e-6 * np.eye(2)
        expected = [(kernel(*(point + step)) - kernel(*(point - step))) / 2e-6 for step in steps]
        for jacobian in jax.jacfwd, jax.jacrev:
            np.testing.assert_allclose(jacobian(kernel, (0, 1))(*point), expected, 1e-6, 1e-8)


SHORT = {
    "float16": ("__half", "__half2", "__half22float2", "__floats2half2_rn"),
    "bfloat16": ("__nv_bfloat16", "__nv_bfloat162", "__bfloat1622float2", "__floats2bfloat162_rn"),
}


@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", SHORT)
def test_16_bit_floats_alone_and_packed(dtype):
    element, pair, widen, narrow = SHORT[dtype]
    body = f"""__shared__ uint4 copy[8];
        if (i < 8) copy[i] = ((const uint4*)x)[i];
        __syncthreads();
        if (i >= 32) return;
        const {pair} p = (({pair}*)copy)[i];
        const float2 f = {widen}(__hmul2(p, p));
        (({pair}*)y)[i] = {narrow}(__expf(f.y), f.x * float(__hneg((({element}*)copy)[63 - i])));"""

    def twin(x):
        return jnp.stack([jnp.exp(x[1::2] ** 2), -(x[::2] ** 2) * x[:31:-1]], 1).ravel()

    check(kernel_of(body, element=element), twin, x.astype(jnp.dtype(dtype)), tolerance=2e-2)


def test_threads_that_return_before_a_barrier_or_a_shuffle():
    body = """__shared__ float s[64];
        s[i] = x[i] * x[i];
        __syncthreads();
        if (i >= n / 2) return;
        float v = s[63 - i];
        for (int k = 1; k < n / 16; ++k) v *= __shfl_xor_sync(~0u, v, k);
        y[i] = v;"""

    def twin(x):
        v = x[:31:-1] ** 2
        for k in range(1, 4):
            v *= v[np.arange(32) ^ k]
        return jnp.pad(v, (0, 32))

    check(kernel_of(body, zeroed="y"), twin, 1 + x / 9)


@pytest.mark.quick(1)
@pytest.mark.parametrize("unrolled", [1, 4])
@pytest.mark.parametrize("first", ["", "__syncthreads();"])
def test_threads_that_return_while_others_meet(first, unrolled):
    """The emulator refuses the kernel itself, which the gradient does not run."""
    body = """__shared__ float s[64];
        float v = x[i];
        #pragma unroll UNROLLED
        for (int k = 0; k < n / 16; ++k) {
          FIRST
          if (i >= n - 13 * k) break;
          s[i] = v; __syncthreads(); v *= s[i / 2]; __syncthreads();
        }
        y[i] = v;"""

    def twin(v):
        for k in range(4):
            v = jnp.where(np.arange(64) < 64 - 13 * k, v * v[np.arange(64) // 2], v)
        return v

    kernel = kernel_of(body.replace("UNROLLED", str(unrolled)).replace("FIRST", first))
    assert_close(jax.jit(pullback(kernel))(1 + x / 9), in_float64(pullback(twin), 1 + x / 9), 1e-4)


@pytest.mark.quick(1)
@pytest.mark.parametrize("order", ["forward", "reversed"])
def test_threads_that_return_before_nested_loops_over_tiles(order):
    body = """__shared__ float tile[8];
        if (i >= n - 21) return;
        float v = x[i];
        #pragma unroll 1
        for (int pass = 0; pass < n / 32; ++pass) {
          #pragma unroll 1
          for (int start = 0; start < n; start += 8) {
            if (i < 8) tile[i] = x[start + i];
            __syncthreads();
            v += sinf(v * tile[i % 8]) / __syncthreads_count(i % 2);
          }
        }
        y[i] = v;"""

    def twin(x):
        v = x[:43]
        for tile in jnp.tile(x, 2).reshape(-1, 8):
            v += jnp.sin(v * tile[np.arange(43) % 8]) / 21
        return jnp.pad(v, (0, 21))

    with settings.emulator_check(order):
        found = jax.jit(pullback(kernel_of(body, zeroed="y")))(x)
    assert_close(found, in_float64(pullback(twin), x), 1e-4)


def test_warps_that_meet_at_different_barriers_give_nan():
    body = """__shared__ float s[64];
        s[i] = x[i];
        #pragma unroll 1
        for (int k = 0; k < n / 32; ++k) {
          if (k != i / 32) continue;
          s[i] *= s[i];
          __syncthreads();
          y[i] = s[63 - i];
        }"""
    assert np.isnan(pullback(kernel_of(body))(x)).all()


def test_what_is_not_used_may_be_nan_and_equal_stores_count_once():
    body = """const float root = sqrtf(x[i] - 0.5f);
        __shared__ float first;
        first = x[0] * x[0];
        __syncthreads();
        y[i / 2] = x[i / 2] > 0.5f ? sqrtf(x[i / 2] - 0.5f) : first;
        if (root > 0 && i >= 32) y[i] = root;"""

    def twin(x):
        root = jnp.sqrt(jnp.abs(x - 0.5))
        return jnp.where(x > 0.5, root, (np.arange(64) < 32) * x[0] ** 2)

    check(kernel_of(body, zeroed="y"), twin, x)


def test_symbols_structs_scratch_and_tables():
    source = """struct Options { long4 shape; float gain; };
        __constant__ float taps[3], table[2] = {2, 3};
        __global__ void k(float* x, Options o, float* y, float* squares) {
          const int i = threadIdx.x;
          squares[i] = x[i] *= x[i];
          __syncthreads();
          for (int k = 0; k < 3 && i < o.shape.x - o.shape.w; ++k)
            y[i] += o.gain * taps[k] * squares[i + k] * table[i % 2];
        }"""
    options = {
        "arguments": "x, {{n, 0, 0, 2}, gain}, y, squares",
        "symbols": {"taps": "w"},
        "scratch": "squares(n)",
    }
    kernel = jk.Module(source).kernel(
        "k", "x(n), w(3), gain() -> y(n-2)", grid=1, block=64, zeroed="y", **options
    )
    check(
        kernel,
        lambda x, w, gain: (
            gain * jnp.correlate(x * x, w, precision="highest") * (2 + np.arange(62) % 2)
        ),
        x,
        x[:3],
        x[9],
    )


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "transform", ["vmap_of_grad", "hessian", "grad_of_grad", "grad_of_jvp", "sharded"]
)
def test_batches_shards_and_second_derivatives(transform):
    body = "float v = 1; for (int k = 0; k < n; ++k) v = sinf(v * x[k]) + x[i]; y[i] = v;"

    def twin(x):
        return jax.lax.scan(lambda v, own: (jnp.sin(v * own) + x, None), jnp.ones_like(x), x)[0]

    jk.testing.check(kernel_of(body, block=5), x[:5], reference=twin, transforms=[transform])


def test_a_copy_by_bytes():
    body = "float v[2]; memcpy(v, x + i / 2 * 2, sizeof v); v[0] *= v[1]; memcpy(y + i, v, 4);"
    check(kernel_of(body), lambda x: jnp.repeat(x[::2] * x[1::2], 2), x)


def test_tiles_need_no_stack_and_unwanted_gradients_are_left_out():
    source = """__global__ void k(const float* a, const float* b, float* c, int n) {
          __shared__ float tile[64];
          float sum = 0;
          for (int start = 0; start < n; start += 64) {
            tile[threadIdx.x] = start + threadIdx.x < n ? b[start + threadIdx.x] : 0;
            __syncthreads();
            for (int j = 0; j < min(64, n - start); ++j) sum += __sinf(a[threadIdx.x] * tile[j]);
            __syncthreads();
          }
          c[threadIdx.x] = sum;
        }"""
    kernel = jk.Module(source).kernel("k", "a(64), b(n) -> c(64)", grid=1, block=64, stack_bytes=0)
    b = np.tile(x, 3)[:150]
    check(kernel, lambda a, b: jnp.sin(a[:, None] * b).sum(1), x, b)
    assert "by a derived kernel" in jk.explain(pullback(kernel), x, b)
    assert "add_across_warp" in kernel.inspect(x, b).gradient_source
    only_a = jax.jit(pullback(kernel, [0])).lower(x, b).as_text()
    assert 'results = "d_array0' in only_a and "d_array1" not in only_a


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[i] = __int_as_float(0x5f3759df - (__float_as_int(x[i]) >> 1));", "bits of a float"),
        ("y[i] = 1e-7f * __float_as_int(x[i]);", "bits of a float"),
        ("atomicMax((int*)y, __float_as_int(x[i]));", r"\(atom.*max.*\) has no derivative"),
        ("atomicCAS((int*)y, 0, __float_as_int(x[i]));", "atomicCAS"),
        (
            "__shared__ int at; at = 0; __syncthreads(); y[atomicAdd(&at, 1)] = x[i];",
            "the result of",
        ),
        ("y[i] = x[i] * clock();", "cannot be repeated"),
        ("((char*)y)[i] = ((const char*)x)[i];", "a part of a float"),
        (
            """float c; asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32" \
            "{%0,%1,%2,%3}, {%4,%4}, {%4}, {%5,%5,%5,%5};" : "=f"(y[i]), "=f"(c), "=f"(c), \
            "=f"(c) : "r"(i), "f"(x[i]));""",
            "tensor-core",
        ),
    ],
)
def test_what_is_not_understood_is_refused_at_its_line(body, message):
    kernel = kernel_of(body)
    for mode, rule in (pushforward, "def_jvp"), (pullback, "def_vjp"):
        with pytest.raises(TypeError, match=f"add @kernel.{rule}.*<source>:3, .*{message}"):
            jk.explain(mode(kernel), x)


def test_a_float_that_passes_through_bytes_is_refused():
    source = """__global__ void k(const float* x, float* y, void* bytes) {
          ((float*)bytes)[threadIdx.x] = x[threadIdx.x];
          __syncthreads();
          y[threadIdx.x] = ((float*)bytes)[63 - threadIdx.x];
        }"""
    kernel = jk.Module(source).kernel(
        "k", "x(64) -> y(64)", grid=1, block=64, scratch="b(256):uint8"
    )
    with pytest.raises(TypeError, match="in an array of another dtype"):
        pullback(kernel)(x)


def test_a_reduction_by_cub():
    """The emulator cannot run the kernel, but it can run what is derived from its PTX."""
    body = """using Reduce = cub::BlockReduce<float, 64>;
        __shared__ Reduce::TempStorage storage;
        const float total = Reduce(storage).Sum(x[i] * x[i]);
        if (i == 0) *y = total;"""
    kernel = kernel_of(body, "x(n) -> y()", prelude="#include <cub/cub.cuh>\n")
    assert_close(jax.jit(jax.grad(kernel))(x), 2 * x, 1e-6)


def test_a_refusal_names_the_line_inside_a_helper():
    line = inspect.currentframe().f_lineno + 2
    module = jk.Module("""
        __device__ float halved(float x) { return __int_as_float(__float_as_int(x) - (1 << 23)); }
        __global__ void k(const float* x, const float* z, float* y) { *y = halved(*x) * *z; }""")
    kernel = module.kernel("k", "x(), z() -> y()", grid=1, block=1)
    with pytest.raises(TypeError, match=rf"test_derived_kernels\.py:{line}, "):
        jax.grad(kernel)(3.0, 5.0)
    assert jax.grad(kernel, 1)(3.0, 5.0) == 1.5


def test_a_bit_trick_on_memory_that_also_holds_integers_gives_nan():
    body = """__shared__ int s[128];
        s[i] = __float_as_int(x[i]); s[64 + i] = i * n;
        __syncthreads();
        y[i] = __int_as_float(s[(i + n) % 64] - (1 << 23)) + (s[127 - i] < 0);"""
    assert all(np.isnan(d).all() for d in jax.tree.leaves(both_modes(kernel_of(body))(x)))


def test_lanes_that_meet_from_different_lines_give_nan():
    body = """if (i % 2) y[i] = 2 * __shfl_xor_sync(~0u, x[i], 1);
      else y[i] = __shfl_sync(~0u, 3 * x[i], i + 1);"""
    assert all(np.isnan(d).all() for d in jax.tree.leaves(both_modes(kernel_of(body))(x)))


def test_lanes_that_end_before_a_shuffle_give_nan():
    kernel = kernel_of("if (i >= n - 9) return; y[i] = __shfl_sync(~0u, x[i], 0);", zeroed="y")
    assert np.isnan(pullback(kernel)(x)).all()
