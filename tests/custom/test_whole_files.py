"""Only what a kernel reaches is compiled, whatever else its file holds."""

import re
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import needs_nvrtc

import jaxkern as jk
from jaxkern._jit.cpp import source
from jaxkern._jit.cpp.source import Source
from jaxkern.testing._compare import assert_close

extension = jk.Module.from_file(Path(__file__).parent / "kernels/extension.cu")
x = np.arange(12, dtype=np.float32)
BINS = np.arange(12) % 3


def one_value(text, name="k", **options):
    return jk.Module(text).kernel(name, "-> y()", grid=1, block=1, **options)


def pool():
    signature = "x(n), w(n), bins(n):int64 -> y(3)"
    return extension.kernel("pool_kernel<T>", signature, grid=2, block=4, zeroed="y")


@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_a_kernel_of_an_extension(dtype):
    values = np.stack([x, -x]).astype(jnp.dtype(dtype))
    with jax.enable_x64():
        found = jax.vmap(pool(), (0, None, None))(values, np.full(12, 2, values.dtype), BINS)
    np.testing.assert_array_equal(np.float32(found), [[18, 22, 26], [-18, -22, -26]])


@needs_nvrtc
def test_an_extension_compiles_for_a_gpu():
    with jax.enable_x64():
        ptx = pool().inspect(*[x.astype("e")] * 2, BINS).ptx
    assert "atom" in ptx and "laneid" not in ptx


def test_accessors_get_their_operands_shapes():
    options = {"grid": lambda d: d.m, "block": 32, "arguments": "a, b"}
    transpose = extension.kernel("transpose_kernel<T>", "a(m,n) -> b(n,m)", **options)
    np.testing.assert_array_equal(transpose(x.reshape(2, 2, 3)), x.reshape(2, 2, 3).swapaxes(1, 2))
    with pytest.raises(TypeError, match="or an accessor of 1 axes"):
        extension.kernel("transpose_kernel<T>", "a(m) -> b(m)", **options)(x)


def test_complex_numbers():
    text = """#include <cuComplex.h>
        __global__ void k(const cuComplex* a, const cuComplex* b, cuComplex* c) {
          *c = cuCdivf(cuCmulf(*a, cuConjf(*a)), *b);
        }"""
    kernel = jk.Module(text).kernel("k", "a(), b() -> c()", grid=1, block=1)
    assert_close(kernel(np.complex64(3 + 4j), np.complex64(2e30j)), np.complex64(-12.5e-30j), 1e-6)


HOST_CODE = """
    #include <map>
    static std::map<int, int> table, value;
    struct Timer { void start(); std::string name; };
    void Timer::start() { std::cout << name; }
    std::ostream& operator<<(std::ostream& out, const Timer& timer) { return out << timer.name; }
    using namespace cv;
    REGISTER_OP("k").Input("x: float");
    """
NEEDED = {
    "operator": """struct V { float x; };
        __device__ V operator+(V a, V b) { return {a.x + b.x}; }
        __global__ void k(float* y) { *y = (V{3} + V{4}).x; }""",
    "specialisation": """template <class T> struct Seven { static constexpr int value = 0; };
        #define SPECIALISE(T, n) template <> struct Seven<T> { static constexpr int value = n; };
        SPECIALISE(char, 7) SPECIALISE(int, 8)
        __global__ void k(float* y) { *y = Seven<char>::value; }""",
    "made by a macro": """#define DEFINE(name, op) __global__ void name(float* y) { *y = 3 op 4; }
        DEFINE(k, +)
        DEFINE(other, *)""",
    "pasted name": """__device__ int get_seven() { return 7; }
        #define GET(what) get_##what()
        __global__ void k(float* y) { *y = GET(seven); }""",
    "methods": """#define BOTH __host__ __device__ inline
        struct __align__(8) S {
          BOTH int start() const;
          void print() { std::cout << start(); }
          void unused() { missing(); }
        };
        BOTH int S::start() const { return 7; }
        __global__ void k(float* y) { *y = S().start(); }""",
    "shadowed in one scope": """constexpr int n = 4;
        __global__ void k(float* y) { { int n = 3; *y = n; } *y += n; }""",
    "two heads": """#ifdef WIDE
        __global__ void k(double* y) {
        #else
        __global__ void k(float* y) {
        #endif
          enum { kSeven = 7 }; *y = kSeven; /* } */ (void)"}";
        }
        #if 0
        this is { not code
        #endif
        #if defined(__linux__) && defined(NEVER)
        #else
        #error unsupported system
        #endif""",
    "namespaces": """namespace a::b { extern "C" { enum Kind { kThree = 3 }; } typedef float F; }
        namespace c = a::b;
        using namespace c;
        int four() { return 4; }  // A function with no qualifier.
        __global__ void k(F* y) { *y = kThree + four(); }""",
}


@pytest.mark.parametrize("case", NEEDED)
def test_what_is_needed_stays_and_host_code_goes(case):
    assert one_value(HOST_CODE + NEEDED[case] + HOST_CODE.replace("Timer", "Clock"))() == 7


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=needs_nvrtc)])
def test_an_error_comes_first_and_names_what_was_left_out(platform, tmp_path):
    (path := tmp_path / "k.cu").write_text(
        '#include "helper.h"\n#define A 1\n#define A 2\nint main() {\n}\n'
        "__global__ void k(float* y) { *y = helper(); }"
    )
    kernel = jk.Module.from_file(path).kernel("k", "-> y()", grid=1, block=1)
    with pytest.raises(jk.CompileError) as raised:
        jax.jit(kernel).trace().lower(lowering_platforms=(platform,))
    assert re.search(r"k\.cu[:(]6\b.*error.*helper", str(raised.value).splitlines()[1])
    assert "warning" not in str(raised.value) and "see helper.h" in str(raised.value)


def test_one_of_500_kernels_is_compiled():
    text = "\n".join(f"__global__ void k{i}(float* y) {{ *y = {i}; }}" for i in range(500))
    kernel = one_value(text, "k123")
    assert kernel() == 123 and kernel._declaration.code.count("__global__") == 1


def test_a_source_that_is_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 100)
    for name in "ab":
        (tmp_path / f"{name}.h").write_text(" " * 60)
    for text in " " * 101, "#include <a.h>\n#include <b.h>":
        with pytest.raises(ValueError, match="is too large"):
            jk.Module(text, [tmp_path])


FORMS = [
    "__device__ int {name}() {{ return {uses}; }}",
    "template <class T = int, int N = (1 > 0)>\nstatic inline T {name}() {{ return {uses}; }}",
    "#define {name}() \\\n ({uses}) /* ; */\n",
    "namespace {{ __device__ auto {name}() -> int {{ if (1) {{ return {uses}; }} }} }}",
    "struct __align__(4) {name} {{ __device__ operator int() {{ return {uses}; }} }};",
    "extern \"C\" __device__ int {name}() {{ // }} é\n char c = '{{'; return {uses}; }}",
]


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    st.lists(st.tuples(st.sampled_from(FORMS), st.sets(st.integers(0, 7))), min_size=1)
)
def test_exactly_the_reached_declarations_stay_on_their_lines(items):
    calls = [{j for j in uses if j < i} for i, (_, uses) in enumerate(items)]
    text = "\n".join(
        form.format(name=f"f{i}", uses=" + ".join([f"900{i}", *(f"f{j}()" for j in calls[i])]))
        for i, (form, _) in enumerate(items)
    )
    reached = {len(items) - 1}
    for i in reversed(range(len(items))):
        reached |= calls[i] if i in reached else set()
    pruned = Source.of_text(text, [], []).needed_by(f"f{len(items) - 1}")
    assert {int(i) for i in re.findall(r"\b900(\d+)", pruned.code)} == reached
    for kept, line in zip(pruned.files[0].text.split("\n"), text.split("\n"), strict=True):
        assert "900" not in kept or kept == line


TOKENS = "{ } ( ) ; < > :: , = * \" ' /* // \\ é k M ## int struct namespace template operator"


@hypothesis.settings(max_examples=300)
@hypothesis.given(
    st.lists(
        st.sampled_from(
            [*TOKENS.split(), "\n", "\n#if 0\n", "\n#else\n", "\n#endif\n", "\n#define M "]
        )
    )
)
def test_any_text_can_be_pruned(tokens):
    text = " ".join(tokens)
    pruned = Source.of_text(text, [], []).needed_by("k").files[0].text
    assert pruned.count("\n") == text.count("\n")
