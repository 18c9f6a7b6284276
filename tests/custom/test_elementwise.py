"""`jk.elementwise`: broadcasting, dtypes, and derivatives of every order."""

import re

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np
import pytest
from support.helpers import ON_GPU, compiled_text, kernel_calls, needs_nvrtc, three_passes

import jaxkern as jk
from jaxkern._jit.compiler import INCLUDE_DIR
from jaxkern.testing._compare import assert_close, in_float64, tolerance_for

SOFTSIGN = (
    "template <class T> __device__ T softsign(T x, T scale) { return x / (scale + fabs(x)); }"
)
softsign = jk.elementwise(SOFTSIGN, "softsign")


def plain_softsign(x, scale):
    return x / (scale + jnp.abs(x))


def operands(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    x, scale = rng.normal(size=shapes[0]), rng.uniform(1, 2, shapes[1])
    return np.asarray(x, jnp.dtype(dtype)), np.asarray(scale, jnp.dtype(dtype))


@pytest.mark.parametrize(
    "transforms",
    [
        ["eager", "vmap", "jvp", "grad"],
        ["hessian", "grad_of_jvp", "grad_of_grad"],
        ["vmap_of_grad", "checkpoint", "scan", "shard_map", "sharded"],
    ],
    ids="-".join,
)
def test_transforms(transforms):
    args = operands((3, 5), (3, 5))
    jk.testing.check(softsign, *args, reference=plain_softsign, transforms=transforms)


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        ([(1031,), ()], "bfloat16"),
        ([(5, 24), (24,)], "float16"),
        ([(5, 24), (5, 1)], "float32"),
        ([(3, 1, 7), (2, 1, 5, 7)], "float64"),
    ],
)
def test_each_pass_is_one_kernel_in_every_layout(shapes, dtype):
    with jax.enable_x64(dtype == "float64"):
        args = operands(*shapes, dtype=dtype)
        compiled = jax.jit(three_passes(softsign)).lower(*args).compile()
        found = jax.device_get(compiled(*args))
    assert kernel_calls(compiled.as_text()) == {
        f"elementwise_{p}": 1 for p in ("fwd", "jvp", "vjp")
    }
    assert {x.dtype.name for x in jax.tree.leaves(found)} == {dtype}
    assert_close(found, in_float64(three_passes(plain_softsign), *args), tolerance_for(args))


def test_hessian_with_a_python_scalar():
    x = jnp.array([-2.0, 0.0, 0.5])
    expected = jax.hessian(lambda x: plain_softsign(x, 2.0).sum())(x)
    assert_close(jax.hessian(lambda x: softsign(x, 2.0).sum())(x), expected, 1e-6)


def test_operands_promote_as_in_jax_and_are_not_expanded():
    x = jnp.ones((4, 8), jnp.bfloat16)
    assert softsign(x, 2).dtype == jnp.bfloat16
    assert jax.eval_shape(softsign, x, np.float32(2)).dtype == jnp.float32
    assert softsign(x[:0], 2.0).shape == (0, 8)
    assert "operand_layout_constraints={f32[4,8]{1,0}, f32[1,8]" in compiled_text(
        softsign, *operands((4, 8), (8,))
    )


# Where each is tried, the CUDA, and the same in JAX. y is 1.7.
FUNCTIONS = [
    *(
        (0.4, f"{name}(x)", lambda x, y, name=name: getattr(jnp, name)(x))
        for name in [
            "sin",
            "cos",
            "tan",
            "asin",
            "acos",
            "atan",
            "sinh",
            "cosh",
            "tanh",
            "asinh",
            "atanh",
            "exp",
            "exp2",
            "expm1",
            "log",
            "log2",
            "log10",
            "log1p",
            "sqrt",
            "cbrt",
            "floor",
            "ceil",
            "trunc",
            "rint",
        ]
    ),
    (1.4, "acosh(x) + rsqrt(x) + rcbrt(x)", lambda x, y: jnp.acosh(x) + x**-0.5 + x ** (-1 / 3)),
    (0.3, "sinpi(x) * cospi(3 * x)", lambda x, y: jnp.sin(np.pi * x) * jnp.cos(3 * np.pi * x)),
    (0.3, "erf(x) * erfc(x) + exp10(x)", lambda x, y: special.erf(x) * special.erfc(x) + 10**x),
    (0.3, "erfinv(x) * erfcinv(x)", lambda x, y: special.erfinv(x) * special.erfinv(1 - x)),
    (0.99, "erfinv(-x)", lambda x, y: special.erfinv(-x)),
    (
        12.0,
        "erfcx(x) + erfcx(1 / x)",
        lambda x, y: sum(jnp.exp(z * z) * special.erfc(z) for z in (x, 1 / x)),
    ),
    (0.01, "normcdf(x) * normcdfinv(x)", lambda x, y: special.ndtr(x) * special.ndtri(x)),
    (
        0.7,
        "lgamma(x) + tgamma(x + 20) / 1e18",
        lambda x, y: special.gammaln(x) + special.gamma(x + 20) / 1e18,
    ),
    (-1.3, "lgamma(x)", lambda x, y: jnp.log(np.pi / jnp.sin(np.pi * x)) - special.gammaln(1 - x)),
    (0.4, "pow(x, y) + pow(y, x) + pow(2, x)", lambda x, y: x**y + y**x + 2**x),
    (-0.4, "pow(x, 3)", lambda x, y: x**3),
    (0.0, "pow(x, 2)", lambda x, y: x**2),
    (-0.4, "atan2(x, y) + hypot(y, x)", lambda x, y: jnp.atan2(x, y) + jnp.hypot(x, y)),
    (0.4, "fmod(y, x) * remainder(y, x)", lambda x, y: (y - 4 * x) ** 2),
    (0.4, "fdim(y, x) * copysign(x, -y)", lambda x, y: (y - x) * -x),
    (0.4, "fma(x, x, y) * ldexp(x, 3)", lambda x, y: (x * x + y) * 8 * x),
    (0.0, "fabs(x) + abs(x - 1)", lambda x, y: jnp.abs(x) + jnp.abs(x - 1)),
    (0.0, "fmax(x, T(0)) + 3 * min(x, y)", lambda x, y: jnp.maximum(x, 0) + 3 * jnp.minimum(x, y)),
    (0.4, "x > 0 && y != x ? x * x : -x", lambda x, y: x * x),
    (-1.0, "x < 0 || isnan(x) ? T(2) : sqrt(x)", lambda x, y: 2 + 0 * x),
    (0.4, "x * int(y) + round(y) + exp(-T(INFINITY) * y)", lambda x, y: x + 2),
]


def test_cudas_functions_and_their_first_three_derivatives():
    cases = "".join(f"case {i}: return {code};\n" for i, (_, code, _) in enumerate(FUNCTIONS))
    source = f"template <class T> T f(T x, T y, int i) {{ switch (i) {{ {cases} }} return 0; }}"
    ours = jk.elementwise(source, "f")

    def orders(f, x):
        found = [f]
        for _ in range(3):
            found.append(lambda x, g=found[-1]: jax.jvp(g, (x,), (jnp.ones_like(x),))[1])
        return jnp.stack([g(x) for g in found], -1)

    with jax.enable_x64(True):
        at = np.array([x for x, _, _ in FUNCTIONS])
        found = jax.jit(lambda x: orders(lambda x: ours(x, 1.7, jnp.arange(len(at))), x))(at)
    expected = in_float64(
        lambda x: orders(
            lambda x: jnp.stack([f(x[i], 1.7) for i, (*_, f) in enumerate(FUNCTIONS)]), x
        ),
        at,
    )
    for (_, code, _), got, wanted in zip(FUNCTIONS, np.asarray(found), expected, strict=True):
        assert_close(got, wanted, 1e-9, code)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=needs_nvrtc)])
def test_every_constant_of_the_c_headers_is_a_constant_expression(platform):
    names = re.findall(r"#define (\w+)", (INCLUDE_DIR / "jaxkern/constants.h").read_text())
    source = f"constexpr double each[] = {{{', '.join(f'double({n})' for n in names)}}};"
    source += "float f(float x) { constexpr float a = each[0], b = each[1]; return x > 0 ? a : b; }"
    f = jk.elementwise(source, "f")
    jax.jit(f).trace(1.0).lower(lowering_platforms=(platform,))
    np.testing.assert_array_equal(f(np.float32([1, 0])), [np.inf, np.nan])


def test_float_functions_and_intrinsics_have_derivatives_too():
    source = """
        #include <cmath>
        template <typename T> __device__ T f(T x, float scale) {
          constexpr T half = 0.5;
          T y = fmaxf(x, 0.f) + __fdividef(__expf(x), logf(2 + x * x)) + std::tanh(x);
          y *= half * scale;
          return y + powf(__saturatef(x), 2);
        }"""

    def plain(x):
        y = jnp.maximum(x, 0) + jnp.exp(x) / jnp.log(2 + x * x) + jnp.tanh(x)
        return 1.5 * y + jnp.clip(x, 0, 1) ** 2

    f, x = jk.elementwise(source, "f"), np.linspace(-1, 2, 6, dtype=np.float32)
    jk.testing.check(lambda x: f(x, 3.0), x, reference=plain, transforms=["jit", "grad"])


def test_integers_stay_exact():
    mix = jk.elementwise("template <class T> __device__ T f(T a, T b) { return a % b ^ 1; }", "f")
    assert mix(jnp.array([2**31 - 1, 8]), 2**30 + 3).tolist() == [(2**31 - 1) % (2**30 + 3) ^ 1, 9]


TEMPLATE = "template <class T> __device__ T "
# Each is x * x * y for floats, and something else for dual numbers.
TELLING = {
    "trait": f"""#include <type_traits>
        {TEMPLATE}f(T x, T y) {{
          if constexpr (std::is_floating_point_v<T>) return x * x * y; else return x;
        }}""",
    "size": f"{TEMPLATE}f(T x, T y) {{ return sizeof(T) == 4 ? x * x * y : x; }}",
    "overload": f"""__device__ float g(float x) {{ return x * x; }}
        {TEMPLATE}g(T x) {{ return x; }}
        {TEMPLATE}f(T x, T y) {{ return g(x) * y; }}""",
    "specialisation": f"""template <class T> constexpr bool kSquares = false;
        template <> constexpr bool kSquares<float> = true;
        {TEMPLATE}f(T x, T y) {{ return kSquares<T> ? x * x * y : x; }}""",
    "cast": f"{TEMPLATE}f(T x, T y) {{ T z = x * y; *(float*)&z *= *(float*)&x; return z; }}",
}


@needs_nvrtc
@pytest.mark.quick(len(TELLING))
@pytest.mark.parametrize("kind", TELLING)
@pytest.mark.parametrize("transform", ["jvp", "vmap_of_grad", "hessian"])
def test_code_that_can_tell_a_dual_number_from_a_float(kind, transform):
    f, x = jk.elementwise(TELLING[kind], "f"), np.float32([[1, 2, 3], [4, 5, -1]])
    jk.testing.check(f, x, x[0], reference=lambda x, y: x * x * y, transforms=[transform])


@needs_nvrtc
def test_a_kernel_that_can_tell_a_dual_number_from_a_float():
    source = TELLING["size"] + "template <class T> __global__ void k(T x, T* y) { *y = f(x, x); }"
    kernel = jk.Module(source).kernel("k<T>", "x() -> y()", grid=1, block=1)
    assert jax.jvp(kernel, (2.0,), (1.0,)) == (8, 12)


def test_the_standard_minimum_and_maximum_share_a_tie():
    elu = f"{TEMPLATE}f(T x) {{ return std::max(x, T(0)) + expm1(std::min(x, T(0))); }}"
    assert jax.grad(jk.elementwise(elu, "f"))(0.0) == 1


@needs_nvrtc
def test_the_standard_minimum_and_maximum_compile_for_a_gpu():
    source = "__global__ void k(float* y) { *y = std::clamp(*y, 0.f, 1.f); }"
    assert jk.Module(source).kernel("k", "-> y()", grid=1, block=1).inspect().ptx


def test_a_function_that_is_no_template_needs_a_reference_for_derivatives():
    source = "__device__ float f(float x) { return x * x; }"
    assert jk.elementwise(source, "f")(3.0) == 9
    with pytest.raises(TypeError, match=r"(?s)make it a template.*pass reference="):
        jax.grad(jk.elementwise(source, "f"))(3.0)
    with jk.implementation("auto"):
        f = jk.elementwise(source, "f", reference=jnp.square)
        assert (jax.grad(f)(3.0), jax.grad(jax.grad(f))(3.0)) == (6, 2)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ([np.ones(2), np.ones(3)], ValueError, r"f: operands must broadcast.*\(2,\), \(3,\)"),
        ([np.ones(2, np.complex64)], TypeError, "f: operands must be real"),
        ([[1.0]], TypeError, "f: operand 0 must be an array, got list"),
        ([1.0, 2.0], TypeError, "f: the function cannot be called with these operands"),
        ([np.arange(2)], TypeError, "returns a float, but the operands are integers"),
        ([np.ones(2)], TypeError, "returns float, but the operands are float64"),
    ],
)
def test_operands_that_do_not_suit(args, error, message):
    f = jk.elementwise("__device__ float f(float x) { return x / 2; }", "f")
    with jax.enable_x64(True), pytest.raises(error, match=message):
        f(*args)


@needs_nvrtc
@pytest.mark.skipif(ON_GPU, reason="they run")
def test_compiles_for_a_gpu():
    traced = jax.jit(three_passes(softsign)).trace(*operands((5, 24), (24,), dtype="bfloat16"))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("ELF") >= 3


@pytest.mark.huge
def test_offsets_past_2_to_the_32():
    @jax.jit
    def ends(scale):
        x = jnp.zeros((2**24 + 16, 256), jnp.bfloat16).at[jnp.array([0, -1])].set(1)
        return softsign(x, scale)[:: len(x) - 1]

    scale = np.arange(256).astype(jnp.bfloat16)
    assert_close(ends(scale), np.tile(1 / (1 + np.arange(256.0)), (2, 1)), 2**-7)


SEVERAL_RESULTS = {
    "parameters": "void f(T r, T a, T* x, T& y) { *x = r * cos(a), y = r * sin(a); }",
    "both": "T f(T r, T a, T* y) { *y = r * sin(a); return r * cos(a); }",
    "pair": "std::pair<T, T> f(T r, T a) { return {r * cos(a), r * sin(a)}; }",
    "struct": "Point<T> f(T r, T a) { return {r * cos(a), r * sin(a)}; }",
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("form", SEVERAL_RESULTS)
def test_several_results(form):
    prelude = "#include <utility>\ntemplate <class T> struct Point { T x, y; };\n"
    f = jk.elementwise(f"{prelude}template <class T> __device__ {SEVERAL_RESULTS[form]}", "f")
    jk.testing.check(
        f,
        *np.float32([[1, 2, 3], [0.5, -1, 2]]),
        reference=lambda r, a: (r * jnp.cos(a), r * jnp.sin(a)),
        transforms=["jit", "jvp", "grad", "grad_of_grad"],
    )
