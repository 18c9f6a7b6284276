"""The linear losses on the kernels that reduce the logits in their GEMM's epilogue."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import emulation, oracles
from support.emulation import each_card, each_path
from support.helpers import all_kernel_calls, collectives, exactly, three_passes

import jaxkern as jk
from jaxkern._ops.loss import chunked_logits, chunked_vocabulary, exponentials
from jaxkern.testing._compare import assert_close, tolerance_for
from jaxkern.testing._transforms import TRANSFORMS, pullback

HANDLERS = "logits"
path = emulation.path

MEAN = {"reduction": "mean", "recompute": False}
LOSSES = {
    "mean": ("cross_entropy", MEAN),
    "capped mean": ("cross_entropy", {**MEAN, "softcap": 3.0, "z_loss": 0.01}),
    "smoothed mean": ("cross_entropy", {**MEAN, "label_smoothing": 0.2}),
    "each": ("cross_entropy", {}),
    "each with options": (
        "cross_entropy",
        {"softcap": 3.0, "label_smoothing": 0.2, "z_loss": 0.01},
    ),
    "log_probs": ("log_probs", {}),
    "capped log_probs": ("log_probs", {"softcap": 3.0, "temperature": 0.7}),
    "divergence": ("divergence", {"teacher_softcap": 2.0}),
    "reverse divergence": ("divergence", {"reverse": True, "softcap": 3.0, "temperature": 2.0}),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_logits, "_MIN_CHUNK_TOKENS", 70)
    monkeypatch.setattr(exponentials, "_MIN_CHUNK_TOKENS", 70)
    for name in "_CHUNK_BYTES", "_CHUNK_BYTES_ON_CPU":
        monkeypatch.setattr(chunked_vocabulary, name, 0)
    monkeypatch.setattr(chunked_vocabulary, "_MIN_CHUNK_COLUMNS", 512)


def operands(tokens=75, width=24, classes=555, dtype="bfloat16"):
    """hidden, weight, bias and labels."""
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=tokens, dtype=np.int32)
    labels[:3] = 0, classes - 1, -100
    scales = [((tokens, width), 1), ((width, classes), 2 * width**-0.5), (classes, 1)]
    return [*(np.asarray(rng.normal(0, s, n), jnp.dtype(dtype)) for n, s in scales), labels]


def functions(name, transposed=False):
    """A loss and its oracle. The teacher is a narrower model, made from the student's arrays."""
    op, options = LOSSES[name]

    def teacher(hidden, weight):
        return jax.lax.stop_gradient((-hidden[:, :8], weight[-8:] / 2))

    def ours(hidden, weight, bias, labels):
        stored = (lambda w: w.T) if transposed else (lambda w: w)
        given = {"transposed": transposed, **options}
        if op == "divergence":
            x, w = teacher(hidden, weight)
            return jk.linear_kl_divergence(hidden, stored(weight), x, stored(w), **given)
        if op == "cross_entropy":
            return jk.linear_cross_entropy(hidden, stored(weight), labels, bias=bias, **given)
        found = jk.linear_log_probs(hidden, stored(weight), labels, bias=bias, **given)
        return found.log_probs, found.entropy, found.logsumexp

    def oracle(hidden, weight, bias, labels):
        if op == "divergence":
            layers = hidden, weight, *teacher(hidden, weight)
            return oracles.linear_kl_divergence(jnp, *layers, **options)
        if op == "log_probs":
            return oracles.linear_log_probs(jnp, hidden, weight, bias, labels, **options)
        others = {name: x for name, x in options.items() if name not in MEAN}
        each = oracles.linear_cross_entropy(jnp, hidden, weight, labels, bias, **others)
        return each.sum() / jnp.sum(labels != -100) if "reduction" in options else each

    return ours, oracle


def value_and_gradients(f):
    return lambda *args: (f(*args), pullback(f)(*args))


def assert_right(ours, oracle, args, exact_args=None, tolerance=3e-5):
    compiled = jax.jit(value_and_gradients(ours)).lower(*args).compile()
    calls = all_kernel_calls(compiled.as_text())
    assert calls["logit_gemm"] >= 2 and not any(name.endswith("_vjp") for name in calls)
    found, expected = compiled(*args), exactly(value_and_gradients(oracle), *exact_args or args)
    assert_close(found[0], expected[0], tolerance)
    assert_close(found[1], expected[1], max(tolerance_for(args), tolerance))


@pytest.mark.quick(9)
@each_card
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("dtype", "transposed"), [("bfloat16", True), ("float16", False)])
def test_each_loss_over_several_tiles_and_chunks(path, name, dtype, transposed):
    assert_right(*functions(name, transposed), operands(dtype=dtype))


@pytest.mark.quick(2)
@each_card
@pytest.mark.parametrize("name", ["mean", "log_probs", "divergence"])
@pytest.mark.parametrize("transposed", [False, True])
def test_float32_has_the_error_of_tf32(path, name, transposed):
    args = operands(9, 40, 300, "float32")
    ours, oracle = functions(name, transposed)
    assert_right(ours, oracle, args, tolerance=5e-3)
    assert_close(jax.jit(three_passes(ours))(*args), exactly(three_passes(oracle), *args), 5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_size_that_fills_a_card(name, transposed, monkeypatch):
    monkeypatch.setattr(chunked_vocabulary, "_MIN_CHUNK_COLUMNS", 20_480)
    args = operands(1100, 328, 50_257)
    ours, oracle = map(value_and_gradients, functions(name, transposed))
    compiled = jax.jit(ours).lower(*args).compile()
    assert all_kernel_calls(compiled.as_text())["logit_gemm"]
    (value, gradients), (exact_value, exact) = compiled(*args), exactly(oracle, *args)
    assert_close(value, exact_value, 3e-5)
    # Of millions of sums of rounded terms, a few cancel. So the error is that of each column.
    for x, y in zip(gradients[:2], map(np.asarray, exact), strict=False):
        assert np.all(
            np.linalg.norm(np.float64(x) - y, axis=0) <= 2**-6 * np.linalg.norm(y, axis=0)
        )


@pytest.mark.quick(3)
@each_card
@pytest.mark.parametrize("name", ["mean", "each", "log_probs"])
@pytest.mark.parametrize("offsets", [(0, 45, 50), (-120, -100, -1e4), (300, -np.inf, 295)], ids=str)
def test_tiles_whose_logits_are_far_from_0_or_ruled_out(path, name, offsets):
    hidden, weight, bias, labels = operands(9)
    bias = np.float32(bias) + np.repeat(np.float32(offsets), 256)[: len(bias)]
    labels = np.where(bias[labels] < -1000, labels % 256, labels)
    exact = hidden, weight, np.maximum(bias, -1e4), labels
    assert_right(*functions(name), (hidden, weight, bias, labels), exact, 1e-4)


@pytest.mark.quick(2)
@each_card
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_tokens_weights_of_any_size(path, scale):
    hidden, weight, bias, labels = operands(9)
    args = hidden, weight, np.float32(bias) + 40, np.full(9, scale, np.float32), labels

    def ours(hidden, weight, bias, factors, labels):
        options = {"bias": bias, "token_weights": factors, "reduction": "sum"}
        return jk.linear_cross_entropy(hidden, weight, labels, **options)

    def oracle(hidden, weight, bias, factors, labels):
        return factors @ oracles.linear_cross_entropy(jnp, hidden, weight, labels, bias)

    found, expected = jax.jit(pullback(ours))(*args), exactly(pullback(oracle), *args)
    for x, exact in zip(found, expected, strict=True):
        size = np.abs(np.asarray(exact)).max()
        assert_close(np.float64(x) / size, np.asarray(exact) / size, 2**-6)


@pytest.mark.quick(2)
@each_card
@pytest.mark.parametrize("name", ["mean", "each", "log_probs"])
def test_an_ignored_token_may_be_nan_and_a_bad_label_gives_nan(path, name):
    hidden, weight, bias, labels = args = operands(9, classes=300)
    ours, oracle = functions(name)
    assert_right(
        ours,
        oracle,
        [np.where(labels[:, None] < 0, np.nan, hidden).astype(hidden.dtype), *args[1:]],
        args,
    )
    labels[4] = 300
    value, (d_hidden, *_) = jax.jit(value_and_gradients(ours))(hidden, weight, bias, labels)
    assert np.isnan(jax.tree.leaves(value)[0]).sum() == 1
    assert np.flatnonzero(np.isnan(np.float32(d_hidden)).any(1)).tolist() == [4]


@pytest.mark.quick(1)
@each_card
def test_argmax_is_the_first_of_the_likeliest(path):
    hidden, weight, _, labels = operands(40, 8)
    hidden, weight = np.sign(hidden), np.sign(weight)
    expected = np.where(labels == -100, 0, np.argmax(np.float32(hidden) @ np.float32(weight), -1))
    assert (jax.jit(jk.linear_log_probs)(hidden, weight, labels).argmax == expected).all()


@each_path
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_no_logit_is_rounded_by_default(path, reduction):
    """They are 32.125 and 32."""
    weight = jnp.zeros((8, 2), jnp.bfloat16).at[0].set(32).at[1, 0].set(0.125)
    loss = partial(jk.linear_cross_entropy, labels=np.int32([0]), reduction=reduction)
    for f in loss, lambda *x: jax.vjp(loss, *x)[0]:
        assert_close(
            f(jnp.ones((1, 8), jnp.bfloat16), weight).sum(), np.log1p(np.exp(-0.125)), 1e-5
        )
    rounded = loss(jnp.ones((1, 8), jnp.bfloat16), weight, logits_dtype=jnp.bfloat16)
    assert_close(rounded.sum(), np.log(2), 1e-5)


@pytest.mark.quick(3)
@each_card
@pytest.mark.parametrize("transform", [name for name in TRANSFORMS if TRANSFORMS[name].order < 2])
@pytest.mark.parametrize("name", ["mean", "capped log_probs", "divergence"])
def test_transforms(path, transform, name):
    args = list(map(jnp.asarray, operands(5, 8, 33, "float16")))
    ours, oracle = functions(name, transposed=True)
    tolerance = 2 * tolerance_for(args)
    jk.testing.check(ours, *args, reference=oracle, transforms=[transform], tolerance=tolerance)


@pytest.mark.on_cpu
@pytest.mark.quick(3)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("name", ["smoothed mean", "mean", "each", "log_probs", "divergence"])
def test_a_sharded_vocabulary_runs_on_the_kernel(axis_type, name, monkeypatch):
    emulation.emulate(monkeypatch, HANDLERS)
    jax.clear_caches()
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    args, specs = operands(12, 8, 602), (P("a"), P(None, "b"), P("b"), P("a"))

    def passes(f, *args):
        results, pull = jax.vjp(lambda *floats: f(*floats, args[3]), *args[:3])
        return results, pull(results)

    ours, oracle = (partial(passes, f) for f in functions(name, transposed=True))
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(ours).lower(*placed).compile()
        found = compiled(*placed)
    expected = exactly(oracle, *args)
    assert_close(found[0], expected[0], 3e-5)
    assert_close(found[1], expected[1], tolerance_for(args))
    text = compiled.as_text()
    assert all_kernel_calls(text)["logit_gemm"] and set(collectives(text)) == {"all-reduce"}
