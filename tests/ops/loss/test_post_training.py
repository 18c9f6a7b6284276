"""What is particular to `linear_log_probs` and `linear_kl_divergence`."""

import pickle
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import oracles
from support.helpers import collectives, compiled_text, exactly, three_passes
from support.table import LINEAR_LOG_PROBS

import jaxkern as jk
from jaxkern._ops.loss import chunked_logits, chunked_vocabulary
from jaxkern.testing._compare import assert_close, widened

each_path = pytest.mark.parametrize("path", ["kernel", "reference"], indirect=True)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_logits, "_MIN_CHUNK_TOKENS", 2)
    for name in "_CHUNK_BYTES", "_CHUNK_BYTES_ON_CPU":
        monkeypatch.setattr(chunked_vocabulary, name, 0)
    monkeypatch.setattr(chunked_vocabulary, "_MIN_CHUNK_COLUMNS", 50)
    jax.clear_caches()
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def path(request):
    """Chunks of the vocabulary, or the definition. test_logit_gemm.py has the kernels."""
    with jk.implementation(request.param):
        yield


def layer(classes=171, dtype="float32", tokens=(2, 5)):
    """hidden, weight, bias and labels, on the host."""
    return [np.array(x) for x in LINEAR_LOG_PROBS.arguments(tokens, (6, classes), dtype)]


def teacher(classes=171):
    rng = np.random.default_rng(1)
    return np.float32(rng.normal(size=(2, 5, 3))), np.float32(rng.normal(size=(3, classes)))


def divergences(classes=171, **options):
    fixed = teacher(classes)
    functions = jk.linear_kl_divergence, partial(oracles.linear_kl_divergence, jnp)
    return [
        lambda *x, f=f: f(*x, *(jnp.asarray(y, x[0].dtype) for y in fixed), **options)
        for f in functions
    ]


def test_the_oracles_agree_with_scipy():
    hidden, weight, bias, labels = map(widened, layer())
    p = scipy.special.softmax(hidden @ weight + bias, -1)
    entropy = np.where(labels == -100, 0, scipy.stats.entropy(p, axis=-1))
    assert_close(oracles.linear_log_probs(np, hidden, weight, bias, labels)[1], entropy, 1e-12)
    other = list(map(widened, teacher()))
    student, target = (scipy.special.softmax(x @ w, -1) for x, w in [(hidden, weight), other])
    assert_close(
        oracles.linear_kl_divergence(np, hidden, weight, *other),
        scipy.stats.entropy(target, student, axis=-1),
        1e-12,
    )


@pytest.mark.quick(3)
@each_path
@pytest.mark.parametrize("classes", [171, 100, 51])
def test_log_probs_over_several_chunks(path, classes):
    options, args = {"temperature": 0.6, "softcap": 2.0}, layer(classes)
    ours, oracle = (
        three_passes(partial(f, **options))
        for f in (LINEAR_LOG_PROBS.op, LINEAR_LOG_PROBS.reference)
    )
    assert_close(jax.jit(ours)(*args), exactly(oracle, *args), 3e-5)


@pytest.mark.quick(3)
@each_path
@pytest.mark.parametrize("reverse", [False, True])
def test_the_divergence_over_several_chunks(path, reverse):
    ours, oracle = map(three_passes, divergences(reverse=reverse, temperature=1.5))
    assert_close(jax.jit(ours)(*layer()[:2]), exactly(oracle, *layer()[:2]), 3e-5)


@each_path
def test_the_divergence_with_caps_padding_and_tied_weights(path):
    options, where = {"softcap": 2.0, "teacher_softcap": 1.0}, np.arange(5) < 3
    args = *layer()[:2], *teacher()

    def ours(x, w, teacher_x, teacher_w):
        x, teacher_x = (jnp.where(where[:, None], y, np.nan) for y in (x, teacher_x))
        layers = x, w.T, teacher_x, teacher_w.T
        return jk.linear_kl_divergence(*layers, where=where, transposed=True, **options)

    def oracle(x, w, *teacher):
        fixed = jax.lax.stop_gradient(teacher)
        return where * oracles.linear_kl_divergence(jnp, x, w, *fixed, **options)

    assert_close(jax.jit(three_passes(ours))(*args), exactly(three_passes(oracle), *args), 3e-5)


@pytest.mark.parametrize("op", ["log_probs", "divergence"])
def test_a_traced_temperature_may_be_mapped_and_learned(op):
    hidden, weight, bias, labels = layer()

    def of(xp_function, temperature, hidden):
        if op == "log_probs":
            return xp_function(hidden, weight, bias, labels, temperature=temperature)
        return xp_function(hidden, weight, *teacher(), temperature=temperature)

    ours = LINEAR_LOG_PROBS.op if op == "log_probs" else jk.linear_kl_divergence
    oracle = partial(getattr(oracles, f"linear_{op.replace('div', 'kl_div')}"), jnp)
    temperatures, hiddens = np.float32([0.5, 3]), np.stack([hidden, -hidden])

    def mapped(f):
        return jax.vmap(lambda t, x: three_passes(partial(of, f, t))(x))

    expected = exactly(mapped(oracle), temperatures, hiddens)
    assert_close(jax.jit(mapped(ours))(temperatures, hiddens), expected, 3e-5)
    with jk.implementation("auto"):
        found = jax.jit(three_passes(partial(of, ours)))(temperatures[0], hidden)
    assert_close(found, exactly(three_passes(partial(of, oracle)), temperatures[0], hidden), 3e-5)
    assert np.isnan(jax.tree.leaves(jax.jit(partial(of, ours))(-1.0, hidden))[0][0, 0])


@each_path
def test_a_cap_keeps_a_class_of_logit_minus_infinity_out(path):
    hidden, weight, bias, labels = layer()
    labels, bias[60:] = labels % 60, -np.inf

    def passes(classes, hidden):
        op = partial(LINEAR_LOG_PROBS.op, softcap=2.0)
        return three_passes(lambda x: op(x, weight[:, :classes], bias[:classes], labels))(hidden)

    assert_close(*(jax.jit(partial(passes, n))(hidden) for n in (171, 60)), 3e-5)


@each_path
def test_argmax_is_the_first_of_the_likeliest(path):
    hidden, weight, _, labels = layer()
    hidden, weight = hidden.round(), (3 * weight).round()
    expected = np.where(labels == -100, 0, np.argmax(hidden @ weight, -1))
    result = jax.jit(jk.linear_log_probs)(hidden, weight, labels)
    assert result.argmax.dtype == np.int32 and (result.argmax == expected).all()
    assert (pickle.loads(pickle.dumps(result)).argmax == expected).all()


@each_path
def test_large_16_bit_logits_are_not_rounded(path):
    hidden, weight, bias, labels = layer(dtype="bfloat16")
    args = 16 * hidden, weight, bias, labels
    assert_close(
        jax.jit(LINEAR_LOG_PROBS.op)(*args), exactly(LINEAR_LOG_PROBS.reference, *args), 3e-5
    )


@each_path
def test_masked_classes_ignored_tokens_and_bad_labels(path):
    """Whole chunks of classes are masked."""
    hidden, weight, bias, labels = layer()
    labels = np.where(labels < 0, labels, 110 + labels % 60)
    expected = exactly(
        three_passes(LINEAR_LOG_PROBS.reference),
        hidden,
        weight,
        np.where(np.arange(171) < 110, -1e4, bias),
        labels,
    )
    bias[:110], hidden[labels == -100] = -np.inf, np.nan
    value, tangents, gradients = jax.jit(three_passes(LINEAR_LOG_PROBS.op))(
        hidden, weight, bias, labels
    )
    assert_close((value, tangents, gradients), expected, 1e-4)
    labels[0, 0] = 171
    log_probs, entropy, _ = jax.jit(LINEAR_LOG_PROBS.op)(hidden, weight, bias, labels)
    assert np.argwhere(np.isnan(log_probs)).tolist() == [[0, 0]] and np.isfinite(entropy).all()


def test_the_teacher_gets_no_gradient_and_a_frozen_weight_costs_no_matmul():
    args = *layer(100)[:2], *teacher(100)

    def gradient(*varied):
        return jax.jit(jax.grad(lambda *x: jk.linear_kl_divergence(*x).sum(), varied))

    assert not any(x.any() for x in gradient(2, 3)(*args))
    matmuls = [
        gradient(*varied).lower(*args).as_text().count("dot_general") for varied in ([0], [0, 1])
    ]
    assert matmuls[1] == matmuls[0] + 1


def test_no_pass_holds_all_logits():
    args = layer(1000, tokens=(64,))
    shapes = re.findall(r"f32\[([\d,]+)\]", compiled_text(three_passes(LINEAR_LOG_PROBS.op), *args))
    assert max(np.prod(np.int64(shape.split(","))) for shape in shapes) < 64 * 1000 / 4


@pytest.mark.on_cpu
@pytest.mark.quick(2)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("op", ["log_probs", "divergence"])
def test_a_sharded_vocabulary_stays_sharded(axis_type, op):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    args, specs = layer(172), (P("a"), P(None, "b"), P("b"), P("a"))
    functions, varied = (LINEAR_LOG_PROBS.op, LINEAR_LOG_PROBS.reference), 3
    if op == "divergence":
        args[2:], specs, varied = teacher(172), specs[:2] * 2, 2
        functions = jk.linear_kl_divergence, partial(oracles.linear_kl_divergence, jnp)

    def passes(f, *args):
        point, of_point = args[:varied], lambda *x: f(*x, *args[varied:])
        results, pull = jax.vjp(of_point, *point)
        return results, jax.jvp(of_point, point, point)[1], pull(results)

    ours, oracle = (partial(passes, f) for f in functions)
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(ours).lower(*placed).compile()
        found = compiled(*placed)
    assert_close(found, exactly(oracle, *args), 1e-4)
    assert set(collectives(compiled.as_text())) == {"all-reduce"}
    assert not re.search(r"f32\[[\d,]*172", compiled.as_text())


@pytest.mark.quick(2)
@pytest.mark.parametrize("choice", ["kernel", "reference"])
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_cross_entropy_with_a_bias_and_float32_logits(choice, reduction):
    hidden, weight, bias, labels = layer(dtype="bfloat16")
    args, total = (
        (16 * hidden, weight, np.float32(bias)),
        jnp.sum if reduction == "sum" else jnp.asarray,
    )

    def ours(hidden, weight, bias):
        return jk.linear_cross_entropy(
            hidden, weight, labels, bias=bias, logits_dtype=jnp.float32, reduction=reduction
        )

    def oracle(hidden, weight, bias):
        return total(oracles.linear_cross_entropy(jnp, hidden, weight, labels, bias))

    with jk.implementation(choice):
        found, expected = jax.jit(three_passes(ours))(*args), exactly(three_passes(oracle), *args)
    assert_close(found[0], expected[0], 3e-5)
    assert_close(found, expected, 2**-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x, w, y: jk.linear_log_probs(x, w, y, temperature=0),
            r"temperature must be in \(0",
        ),
        (lambda x, w, y: jk.linear_log_probs(x, w, y, bias=x), r"bias must have shape \(171,\)"),
        (
            lambda x, w, y: jk.linear_kl_divergence(x, w, x, w[:, 1:]),
            r"teacher_weight must have shape \(6, 171\)",
        ),
        (
            lambda x, w, y: jk.linear_kl_divergence(x, w, x[0], w),
            r"teacher_hidden must have shape \(2, 5, 6\)",
        ),
        (
            lambda x, w, y: jk.linear_cross_entropy(x, w, y, logits_dtype="float16"),
            "logits_dtype must be",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    hidden, weight, _, labels = layer()
    with pytest.raises(ValueError, match=message):
        call(hidden, weight, labels)
