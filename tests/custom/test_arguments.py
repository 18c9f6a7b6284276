"""Expressions, structs, scratch and symbols; and state that must not leak between items."""

import fractions
import math

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import compiled_text, needs_nvrtc

import jaxkern as jk
from jaxkern._custom import expressions
from jaxkern._jit import nvrtc
from jaxkern._jit.compiler import Unsupported

module = jk.Module("""
    struct Options { int n; float gain; };
    struct View { const float* data; long long shape[2]; bool is_flipped; };
    enum class Mode { kAdd, kSubtract };
    namespace filter { __constant__ float taps[3]; }
    __constant__ Options options;
    __constant__ float unused_by_most[8], two = 2;
    __device__ int ticket, table[2] = {5, 7};
    #define TAP(i) filter::taps[i]

    __device__ float tap(int i) { return filter::taps[i]; }
    __global__ void blur(const float* x, const float* bias, Options o, int twice, float* y) {
      const int i = threadIdx.x;
      if (i >= twice / 2 - 2 || twice != 2 * o.n) return;
      y[i] = bias ? bias[i] : 0;
      for (int k = 0; k < 3; ++k) y[i] += o.gain * tap(k) * x[i + k];
    }
    __global__ void pick(View v, float2 shift, dim3 at, Mode mode, float scale, float* y) {
      const float value = v.data[at.x * v.shape[1] + (v.is_flipped ? v.shape[1] - 1 - at.y : at.y)];
      *y = scale * value + (mode == Mode::kAdd ? shift.x : -shift.y);
    }
    __global__ void scaled(float* y) { *y = options.n * options.gain * two + table[1]; }
    __global__ void count(const float* x, float* y) { y[atomicAdd(&ticket, 1) % 2] = *x + 1; }
    __global__ void remember(const float* x, float* y) { static float sum; *y = sum += *x; }
    __global__ void reversed(const float* x, float* y, float* copy, int n) {
      copy[threadIdx.x] += x[threadIdx.x];
      __syncthreads();
      y[threadIdx.x] = copy[n - 1 - threadIdx.x];
    }
    __device__ void add_to(float* to, float x) { *to += x; }
    __global__ void accumulate(float* w, float* x, float* y) { add_to(w, *x); *y = *w; }
""")
x = np.arange(1, 7, dtype=np.float32)


def make(name, signature, block=1, **options):
    return module.kernel(name, signature, grid=1, block=block, **options)


def blur(**options):
    defaults = {"arguments": "x, nullptr, {n, gain}, 2*n, y", "symbols": {"taps": "w"}}
    return make("blur", "x(n), w(k), gain() -> y(n-2)", 8, **defaults | options)


@pytest.fixture(params=[pytest.param("ptx", marks=needs_nvrtc), "no nvrtc"])
def evidence(request, monkeypatch):
    """On a CPU, what a kernel writes is read from its PTX only if NVRTC is installed."""

    def missing():
        raise Unsupported("NVRTC is missing")

    if request.param == "no nvrtc":
        monkeypatch.setattr(nvrtc, "local_compiler", missing)
    with jax.default_device(jax.devices("cpu")[0] if request.param == "no nvrtc" else None):
        yield


def test_each_item_has_its_own_symbols_and_structs():
    w, gains = np.float32([[1, 2, 3], [0, -1, 0]]), np.float32([2, 10])
    expected = [gain * np.correlate(x, own) for own, gain in zip(w, gains, strict=True)]
    np.testing.assert_array_equal(jax.jit(jax.vmap(blur(), (None, 0, 0)))(x, w, gains), expected)
    scaled = make("scaled", "gain() -> y()", arguments="y", symbols={"options": "{3, gain}"})
    assert scaled(gains).tolist() == [19, 67]


def test_nested_structs_vectors_enums_and_literals():
    arguments = "{a, {m, n}, true}, {0.5, 1.0 / n}, {m - 1, 0}, 1, 3, y"
    assert make("pick", "a(m,n) -> y()", arguments=arguments)(x[:4].reshape(2, 2)) == 11.5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"arguments": "x, nullptr, {n}, n, y"}, TypeError, "'Options o' gets {n}.*exactly those"),
        ({"arguments": "x, nullptr, {gain, n}, n, y"}, TypeError, "of types that suit them"),
        ({"arguments": "x, nullptr, gain, n, y"}, TypeError, "'Options o' gets gain"),
        ({"arguments": "x, x, {n, gain}, nullptr, y"}, TypeError, "gets nullptr.*be a pointer"),
        ({"arguments": "x, x, {n, 2 * gain}, n, y"}, ValueError, "only with the sizes"),
        ({"arguments": "x, x, {n, gain}, n / (k - 3), y"}, ValueError, "no value.*n = 6, k = 3"),
        ({"arguments": "x, x, {n, gain}, __import__('os'), y"}, ValueError, "expected a name"),
        ({"symbols": {"tapz": "w"}}, ValueError, "symbols has tapz, but .* are: taps"),
        ({"symbols": {"taps": "x"}}, TypeError, "must hold exactly 6 of float"),
        ({"scratch": "s(j)"}, ValueError, r"scratch has \['j'\]"),
    ],
)
def test_a_wrong_argument(options, error, message):
    with pytest.raises(error, match=message):
        blur(**options)(x, x[:3], 1.0)


def test_sizes_that_are_expressions_are_checked():
    with pytest.raises(ValueError, match="a size of y, n-2, must be an int, 0 or more, got -1"):
        blur()(x[:1], x[:3], 1.0)
    with pytest.raises(
        ValueError, match=r"x must have shape \(\.\.\., 2\*n\), which ends in \(4,\)"
    ):
        make("accumulate", "w(n), x(2*n) -> y()", arguments="w, x, y")(x[:2], x[:3])


def test_scratch_is_each_items_own_and_has_no_result():
    kernel = make("reversed", "x(n) -> y(n)", 6, scratch="copy(cdiv(n, 4) * 4)", zeroed="copy")
    np.testing.assert_array_equal(kernel(np.stack([x, -x])), [x[::-1], -x[::-1]])


def test_a_constant_that_nothing_sets_is_refused(evidence):
    with pytest.raises(ValueError, match=r'reads taps, which nothing sets.*symbols={"taps"'):
        blur(symbols={})(x, x[:3], 1.0)


def test_a_variable_declared_beside_a_used_one_needs_no_value(evidence):
    scaled = make("scaled", "gain() -> y()", arguments="y", symbols={"options": "{3, gain}"})
    assert scaled(np.float32(2)) == 19


def test_items_do_not_share_a_device_variable(evidence):
    for name, variable in ("count", "ticket"), ("remember", "sum"):
        with pytest.raises(ValueError, match=f"writes {variable}, which all items .* would share"):
            jax.vmap(make(name, "x() -> y(2)"))(x)
    options = {"scratch": "s():int32", "zeroed": ["s", "y"], "symbols": {"ticket": "s"}}
    assert jax.vmap(make("count", "x() -> y(2)", **options))(x[:2]).tolist() == [[2, 0], [3, 0]]


def test_a_kernel_that_writes_an_input_gets_a_copy(evidence):
    accumulate, w = make("accumulate", "w(1), x(1) -> y()"), jnp.full(1, 10.0)
    assert accumulate(w, x[:1]) == 11
    assert jax.vmap(accumulate, (None, 0))(w, x[:3, None]).tolist() == [11, 12, 13]
    assert w == 10


@needs_nvrtc
def test_an_input_that_is_only_read_is_not_copied():
    accumulate = jax.vmap(make("accumulate", "w(1), x(5) -> y()"), (0, None))
    assert "constraints={f32[1,5]" in compiled_text(accumulate, x[:, None], x[:5])


def trees():
    """A text, with the value of the mathematics for n = 7 and m = 3."""
    leaves = st.sampled_from([("n", 7), ("m", 3), ("0", 0), ("12", 12)])

    def joined(a, b, form):
        quotient = fractions.Fraction(a[1], b[1] or 1)
        value = {
            "({} + {})": a[1] + b[1],
            "({}-{})": a[1] - b[1],
            "(-{} * {} + 1)": 1 - a[1] * b[1],
            "({} / {})": math.trunc(quotient),
            "({} % {})": a[1] - b[1] * math.trunc(quotient),
            "cdiv({}, {})": math.ceil(quotient),
            "max({},{})": max(a[1], b[1]),
        }
        form = list(value)[form if b[1] else form % 3]
        return form.format(a[0], b[0]), value[form]

    return st.recursive(leaves, lambda x: st.builds(joined, x, x, st.integers(0, 6)), max_leaves=12)


@hypothesis.settings(max_examples=100)
@hypothesis.given(trees())
def test_an_expression_and_its_text_have_the_right_value(tree):
    parsed = expressions.parse(tree[0])
    assert parsed.evaluate({"n": 7, "m": 3}) == tree[1]
    assert expressions.parse(str(parsed)) == parsed


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.text("n1.e+-*/%(){},:;'\"$` \nf_é", max_size=12))
def test_any_text_parses_or_is_refused(text):
    for parse in expressions.parse_list, expressions.parse_slots:
        try:
            parsed = parse(text)
        except ValueError as error:
            assert any(word in str(error) for word in ("expected", "struct"))
        else:
            assert parse is expressions.parse_slots or not set(";'\"$`é") & set(
                str(list(map(str, parsed)))[1:-1].replace("'", "")
            )


@pytest.mark.parametrize("text", ["(" * 999 + "n" + ")" * 999, "n" + "+n" * 999, "n," * 10**5])
def test_a_huge_expression_is_refused(text):
    with pytest.raises(ValueError, match="more than"):
        expressions.parse_list(text)
