"""Where jaxkern cannot be sure what a user's code does on a GPU, it copies, or says so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import needs_nvrtc

import jaxkern as jk
from jaxkern._jit import nvrtc
from jaxkern._jit.compiler import Unsupported

one = np.ones(1, np.float32)
SCALE = "#ifndef SCALE\n#define SCALE 1\n#endif"


def kernel_of(body, before="", pointer="const float*", block=1, options=(), **more):
    source = f"{before}\n__global__ void k({pointer} x, float* y, int n) {{\n{body}\n}}"
    return jk.Module(source, options=options).kernel(
        "k", "x(n) -> y(n)", grid=1, block=block, **more
    )


@pytest.fixture
def without_nvrtc(monkeypatch):
    def missing():
        raise Unsupported("NVRTC is missing")

    monkeypatch.setattr(nvrtc, "local_compiler", missing)


SHUFFLED = "(float*)__shfl_sync(~0u, (unsigned long long)(x + threadIdx.x), 0)"
VOTED = """[&] {
    unsigned long long bits = 0;
    for (int b = 0; b < 64; ++b) bits |= (1ull & __any_sync(~0u, (size_t)x >> b & 1)) << b;
    return (float*)bits; }()"""


@pytest.mark.parametrize(
    ("pointer", "row"),
    [
        ("float*", SHUFFLED),
        ("float*", f"n > 99 ? y : {SHUFFLED}"),
        ("float*", VOTED),
        ("const float*", "const_cast<float*>(x)"),
        ("const float*", "(float*)x"),
    ],
    ids=["shuffle", "shuffle or output", "votes", "const_cast", "cast"],
)
def test_an_input_stays_intact_however_it_is_written(pointer, row):
    body = f"float* row = {row}; y[threadIdx.x] = row[threadIdx.x] *= 2;"
    x = jnp.ones(32) + 0
    assert (kernel_of(body, pointer=pointer, block=32)(x) == 2).all() and (x + 0 == 1).all()


@pytest.mark.on_cpu
def test_without_nvrtc_a_variable_that_becomes_a_pointer_counts_as_written(without_nvrtc):
    kernel = kernel_of("float* p = s; *y = p[0] += *x;", "__device__ float s[1] = {0};")
    with pytest.raises(ValueError, match="writes s, which all items of a batch would share"):
        kernel(np.ones((2, 1), np.float32))


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    "options",
    [
        ["--define-macro=SCALE=5"],
        ["--define-macro", "SCALE=5"],
        ["-D", "SCALE=5"],
        ["-D SCALE=5"],
    ],
    ids=" ".join,
)
def test_each_spelling_of_a_macro_counts(options):
    assert kernel_of("*y = SCALE * *x;", SCALE, options=options)(one) == 5


def test_a_header_that_an_option_includes_is_read_again(tmp_path):
    for scale in 2, 3:
        (tmp_path / "first.h").write_text(f"#define SCALE {scale}")
        options = [f"--pre-include={tmp_path / 'first.h'}"]
        assert kernel_of("*y = SCALE * *x;", SCALE, options=options)(one) == scale


@pytest.mark.on_cpu
def test_the_emulator_names_an_option_that_it_cannot_follow():
    with pytest.raises(ValueError, match="cannot run code with the option --device-c"):
        kernel_of("*y = *x;", options=["--device-c"])(one)


@pytest.mark.on_cpu
@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("(int)(1e20f * *x)", "a cast to an integer type"),
        ("unsigned(-*x)", "a cast to an integer type"),
        ("5 / (n - 1)", "divided by zero"),
        ("(INT_MIN + n - 1) / -n", "the smallest one by -1"),
        ("1u << 32 * n", "a shift"),
    ],
)
def test_the_emulator_names_arithmetic_that_a_cpu_does_otherwise(expression, message):
    with pytest.raises(Exception, match=f"<source>:3: .*{message}"):
        np.asarray(kernel_of(f"*y = {expression};")(one))


@pytest.mark.on_cpu
def test_a_host_function_that_divides_by_zero_raises():
    source = "void f(const float* x, float* y, int n) { *y = 5 / (n - 1); }"
    with pytest.raises(Exception, match="divided by zero"):
        np.asarray(jk.Module(source).function("f", "x(n) -> y(n)")(one))


@pytest.mark.parametrize(("options", "expected"), [([], 2.0**-40), (["--ftz=true"], 0)])
def test_subnormal_floats_are_kept_as_on_a_gpu(options, expected):
    body = "volatile float tiny = *x * 0x1p-70f * (*x * 0x1p-70f); *y = tiny * 0x1p100f;"
    assert kernel_of(body, options=options)(one) == expected


def test_conversions_round_and_saturate_as_on_a_gpu():
    body = """y[0] = __float2uint_rz(-x[0]); y[1] = __float2ll_rd(x[1]); y[2] = __float2int_rn(NAN);
        y[3] = __float2half_rz(x[2]); y[4] = __float2half_ru(x[3]);
        y[5] = __float2bfloat16_rd(x[1]); y[6] = __int2float_rd(n / 8 * -16777217);
        y[7] = __double2float_ru(1 + 1e-12 * x[0]);"""
    found = kernel_of(body)(np.float32([1, -2.001, 1e6, 1.0001, 0, 0, 0, 0]))
    assert found.tolist() == [0, -3, 0, 65504, 1 + 2**-10, -2 - 2**-6, -16777218, 1 + 2**-23]


MISSING = '#include "config.h"\n'


@pytest.mark.parametrize(
    ("before", "body", "place"),
    [
        (MISSING + SCALE, "*y = SCALE * *x;", "2.* SCALE"),
        ("#include <lib/config.h>", "#if FAST > 1\n*y = 0;\n#endif", "3.* FAST"),
        (MISSING + "#define WIDE BITS == 64", "#if 0\n#elif WIDE\n*y = 0;\n#endif", "4.* BITS"),
    ],
    ids=["default", "condition", "through a macro"],
)
def test_a_test_of_a_macro_that_a_missing_header_may_define(before, body, place):
    with pytest.raises(jk.CompileError, match=rf"<source>.{place}, .*config\.h was not found"):
        kernel_of(body, before)(one)


@pytest.mark.parametrize(
    ("before", "options"),
    [
        (MISSING + SCALE, ["-DSCALE=1"]),
        (MISSING + SCALE, ["-USCALE"]),
        (f"{SCALE}\n{MISSING}", []),
        (f"#ifdef _WIN32\n{MISSING}#endif\n{SCALE}", []),
        (f"#include <torch/extension.h>\n#include <unistd.h>\n{SCALE}", []),
        (f"{MISSING}#ifndef G_H\n#define G_H\nconst int SCALE = 1;\n#endif", []),
        (f"{MISSING}#ifdef DEBUG\nvoid log_it() {{}}\n#endif\nconst int SCALE = 1;", []),
    ],
    ids=["-D", "-U", "later", "skipped", "libraries", "include guard", "other code"],
)
def test_a_missing_header_that_cannot_matter(before, options):
    assert kernel_of("*y = SCALE * *x;", before, options=options)(one) == 1


def test_lines_keep_their_numbers_after_the_checks_for_missing_headers():
    before = f"#if 0\n#ifdef A\n#define SCALE 2\n#endif\n#endif\n{SCALE}\n{MISSING}"
    with pytest.raises(jk.CompileError, match=r"<source>.12\b.*typo"):
        kernel_of("*y = SCALE * typo;", before)(one)


@pytest.mark.parametrize("has_nvrtc", [True, False])
@pytest.mark.on_cpu
def test_a_mistake_is_not_blamed_on_inline_ptx(has_nvrtc, request):
    if not has_nvrtc:
        request.getfixturevalue("without_nvrtc")
    kernel = kernel_of('#if 0\nasm("nop");\n#endif\n*y = typo;', reference=jnp.sin)
    with jk.implementation("auto"), pytest.raises(jk.CompileError, match="typo"):
        jk.testing.check(kernel, one, reference=jnp.sin, transforms=["jit"])


@needs_nvrtc
@pytest.mark.on_cpu
def test_a_check_does_not_compare_a_reference_with_itself():
    kernel = kernel_of('asm("neg.f32 %0, %1;" : "=f"(*y) : "f"(*x));', reference=jnp.sin)
    with jk.implementation("auto"):
        assert jax.jit(kernel)(one) == jnp.sin(one)
        with pytest.raises(AssertionError, match=r"reference would run in its place.*inline PTX"):
            jk.testing.check(kernel, one, reference=jnp.sin, transforms=["jit"])
