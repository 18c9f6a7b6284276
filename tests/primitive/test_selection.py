"""Choosing between kernels and plain JAX, and being told which runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import (
    ON_GPU,
    compiled_text,
    expected_passes,
    kernel_calls,
    run_python,
    three_passes,
)
from support.table import each_main_op

import jaxkern as jk
from jaxkern import _native
from jaxkern.testing._compare import assert_close

PLATFORM = "cuda" if ON_GPU else "cpu"
x = np.ones((2, 8), np.float32)


def lowered_for(platform, fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@pytest.fixture
def without_handlers(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(_native, "TARGETS", {})
    yield
    jax.clear_caches()


def test_the_choice_is_part_of_jits_cache_key():
    f, large = jax.jit(jk.rms_norm), jax.ShapeDtypeStruct((8192, 1024), jnp.float32)
    for choice, calls in ("auto", 1), ("reference", 0), ("kernel", 1):
        with jk.implementation(choice):
            assert len(kernel_calls(f.lower(large).compile().as_text())) == calls


def test_a_gpu_leaves_small_norms_to_xla(monkeypatch):
    monkeypatch.setitem(_native.TARGETS, ("cuda", "jaxkern_rms_norm_fwd"), lambda sizes: 0)
    assert "jaxkern" in lowered_for("cuda", jk.rms_norm, x)
    with jk.implementation("auto"):
        for platform, rows, has_kernel in ("cuda", 8191, 0), ("cuda", 8192, 1), ("cpu", 1, 1):
            text = lowered_for(platform, jk.rms_norm, jax.ShapeDtypeStruct((rows, 1024), "f"))
            assert ("custom_call" in text) == has_kernel


@pytest.mark.parametrize(("platform", "rows", "segments"), [("cuda", 2**16 - 1, 128)])
def test_xla_keeps_the_segment_sums_that_it_wins(monkeypatch, platform, rows, segments):
    monkeypatch.setitem(_native.TARGETS, ("cuda", "jaxkern_segment_sum_fwd"), lambda sizes: 0)

    def has_kernel(rows, **options):
        types = [jax.ShapeDtypeStruct((rows,), dtype) for dtype in (np.float32, np.int32)]
        text = lowered_for(platform, lambda *a: jk.segment_sum(*a, segments, **options), *types)
        return "jaxkern_segment_sum" in text

    with jk.implementation("auto"):
        assert not has_kernel(rows)
        assert has_kernel(16 * rows) and has_kernel(rows, deterministic=True)
        assert not has_kernel(rows // 16, deterministic=True)


def test_a_pullback_keeps_the_choice_that_it_was_made_under():
    _, pull = jax.vjp(jk.rms_norm, jnp.asarray(x))
    with jk.implementation("reference"):
        assert kernel_calls(compiled_text(lambda g: pull(g), x)) == {"rms_norm_vjp": 1}


def test_the_environment_sets_the_default():
    script = "import jaxkern as jk, numpy; print(jk.explain(jk.rms_norm, numpy.ones(3)))"
    assert "is 'reference'" in run_python("-c", script, JAXKERN_IMPLEMENTATION="reference").stdout
    refused = run_python("-c", script, JAXKERN_IMPLEMENTATION="cuda").stderr
    assert "JAXKERN_IMPLEMENTATION must be 'auto', 'kernel' or 'reference', got 'cuda'" in refused


def test_another_platform_gets_plain_jax_or_a_reason():
    with pytest.raises(ValueError, match=r"rms_norm.*no kernel for this platform"):
        lowered_for("tpu", jk.rms_norm, x)
    with jk.implementation("auto"):
        assert "custom_call" not in lowered_for("tpu", three_passes(jk.rms_norm), x)


@pytest.mark.quick(4)
@each_main_op
def test_the_fallback_that_lowering_chooses_is_right(entry, without_handlers):
    args = entry.arguments()
    with jk.implementation("auto"):
        compiled = jax.jit(three_passes(entry.op)).lower(*args).compile()
    assert not kernel_calls(compiled.as_text())
    assert_close(compiled(*args), expected_passes(entry, *args), 3e-5)


def test_a_build_without_cuda_warns_once_on_a_gpu(monkeypatch, without_handlers):
    monkeypatch.setattr(_native, "CUDA_ARCHITECTURES", "")
    _native.warn_once.cache_clear()
    with (
        jk.implementation("auto"),
        pytest.warns(RuntimeWarning, match="has no CUDA kernels") as caught,
    ):
        for op in (jk.rms_norm, jk.layer_norm):
            assert "custom_call" not in lowered_for("cuda", op, x)
    assert len(caught) == 1


def test_symbolic_shapes_export_as_plain_jax():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8"), jnp.float32)
    with jk.implementation("auto"):
        exported = jax.export.export(jax.jit(jk.rms_norm))(spec)
    assert_close(exported.call(3 * x), x, 1e-6)


def test_explain_lists_the_calls_that_run():
    def loss(x, scale):
        jk.layer_norm(x)  # Unused, so XLA drops it.
        y = jax.lax.scan(lambda y, _: (jk.rms_norm(jk.rms_norm(y)), None), x, length=2)[0]
        return jk.cross_entropy(y * len(scale), jnp.zeros(2, int), reduction="sum")

    assert sorted(jk.explain(jax.grad(loss), x, "text").splitlines()) == [
        f"cross_entropy gradient float32[2,8]: jaxkern_cross_entropy_vjp on {PLATFORM}",
        f"cross_entropy value float32[2,8]: jaxkern_cross_entropy_fwd on {PLATFORM}",
        f"rms_norm gradient float32[2,8]: jaxkern_rms_norm_vjp on {PLATFORM} (2 calls)",
        f"rms_norm value float32[2,8]: jaxkern_rms_norm_fwd on {PLATFORM} (2 calls)",
    ]
    assert jk.explain(jnp.sin, x) == "no jaxkern calls"


def test_explain_says_why_no_kernel_runs():
    wide = jax.ShapeDtypeStruct((2, 20_000), jnp.float32)
    assert "plain JAX, because an operand is empty" in jk.explain(jk.rms_norm, x[:0])
    assert "raises, because the weight has over 16" in jk.explain(
        jk.causal_conv1d, x, np.ones((17, 8))
    )
    with jk.implementation("auto"):
        assert "plain JAX, because rows are wider than 16384" in jk.explain(jk.rms_norm, wide)
        assert not kernel_calls(compiled_text(jk.rms_norm, wide))


def test_a_source_folder_without_the_extension_says_so():
    script = "import sys; sys.modules['jaxkern._ffi'] = None; import jaxkern"
    assert "pip install -e ." in run_python("-c", script).stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"weight": np.ones((1, 7), np.float32)},
            r"weight is float32\[1,7\], expected float32\[1,8\]",
        ),
        (
            {"x": np.ones((1, 3, 8), np.float32)},
            r"y is float32\[1,2,8\], expected float32\[1,3,8\]",
        ),
        ({"x": np.ones((1, 2, 8), np.int32)}, "no kernel for the first operand's dtype"),
        ({"operands": "x"}, "got 2 operands for the names 'x'"),
        ({"results": "z"}, "y is missing"),
        ({"eps": 1}, "attribute eps is missing"),
    ],
)
def test_a_wrong_raw_call_is_an_error(change, message):
    call = {"x": x[None], "weight": x[:1], "operands": "x weight", "results": "y"}
    call |= {"eps": np.float64(0)} | change
    raw = jax.ffi.ffi_call("jaxkern_rms_norm_fwd", jax.ShapeDtypeStruct((1, 2, 8), jnp.float32))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        raw(call.pop("x"), call.pop("weight"), **call).block_until_ready()
