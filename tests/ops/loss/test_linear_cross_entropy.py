"""What is particular to linear_cross_entropy: chunks, reductions, work, memory and meshes."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import oracles
from support.helpers import collectives, compiled_text, exactly, kernel_calls, three_passes
from support.table import LINEAR_CROSS_ENTROPY

import jaxkern as jk
from jaxkern._ops.loss import chunked_logits
from jaxkern.testing._compare import assert_close, tolerance_for
from jaxkern.testing._transforms import TRANSFORMS

OPTIONS = {"softcap": 3.0, "label_smoothing": 0.1, "z_loss": 0.01}
on_both_paths = pytest.mark.parametrize("choice", ["kernel", "reference"])


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_logits, "_MIN_CHUNK_TOKENS", 2)
    jax.clear_caches()
    with jax.default_matmul_precision("highest"):
        yield


def arguments(batch=(2, 7), core=(6, 12), dtype=jnp.float32):
    hidden, weight, labels = LINEAR_CROSS_ENTROPY.arguments(batch, core, dtype)
    return hidden, weight, np.random.default_rng(1).random(batch, np.float32), labels


def ours(hidden, weight, token_weights, labels, **options):
    return jk.linear_cross_entropy(hidden, weight, labels, token_weights=token_weights, **options)


def oracle(hidden, weight, token_weights, labels, reduction="none", recompute=None, **options):
    each = token_weights * oracles.linear_cross_entropy(jnp, hidden, weight, labels, **options)
    count = jnp.sum(token_weights * (labels != -100))
    return {"none": each, "sum": each.sum(), "mean": each.sum() / count}[reduction]


def matmuls(fn, *args):
    """The shapes of the matrix products that are left once dead code is gone."""
    dots = re.findall(r"dot_general.*-> tensor<(\w+)xf\d+>", jax.jit(fn).lower(*args).as_text())
    return sorted(tuple(int(n) for n in dot.split("x") if n != "1") for dot in dots)


@pytest.mark.quick(6)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_reduced_loss_under_a_transform(transform):
    f, reference = (partial(loss, reduction="mean", **OPTIONS) for loss in (ours, oracle))
    jk.testing.check(f, *arguments(), reference=reference, transforms=[transform])


@pytest.mark.quick(4)
@on_both_paths
@pytest.mark.parametrize(
    ("reduction", "recompute"), [("none", None), ("sum", False), ("mean", True)]
)
@pytest.mark.parametrize("batch", [(3, 1), (1001,)])
def test_chunks_that_do_not_divide_the_tokens(choice, reduction, recompute, batch):
    args, options = arguments(batch), {"reduction": reduction, "recompute": recompute}
    with jk.implementation(choice):
        actual = jax.jit(three_passes(partial(ours, **options)))(*args)
    assert_close(actual, exactly(three_passes(partial(oracle, **options)), *args), 3e-5)


def test_the_first_chunk_of_a_large_gradient_runs_outside_the_loop(monkeypatch):
    monkeypatch.setattr(chunked_logits, "_MIN_PEELED_ELEMENTS", 1)
    args = arguments((15,))
    gradient, expected = (jax.grad(partial(f, reduction="sum"), (0, 1, 2)) for f in (ours, oracle))
    assert len(matmuls(gradient, *args)) == 6
    assert_close(jax.jit(gradient)(*args), exactly(expected, *args), 3e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize(
    ("vocabulary", "dtype"),
    [(65_537, "bfloat16"), (256_000, "bfloat16"), (128_257, "float32"), (262_145, "float16")],
)
def test_rows_that_a_cluster_holds_and_one_that_is_wider(vocabulary, dtype, options):
    """Eighths of small integers give logits that need no rounding."""
    rng = np.random.default_rng(0)
    hidden, weight = (rng.integers(-8, 9, shape) / 8 for shape in [(9, 3), (3, vocabulary)])
    labels = np.int32([0, 1, vocabulary - 1, vocabulary - 2, -100, *rng.integers(0, vocabulary, 4)])
    args = jnp.asarray(hidden, dtype), jnp.asarray(weight, dtype), np.ones(9, np.float32), labels
    found, expected = (
        jax.value_and_grad(partial(f, reduction="sum", recompute=False, **options), (0, 1))
        for f in (ours, oracle)
    )
    compiled = jax.jit(found).lower(*args).compile()
    assert kernel_calls(compiled.as_text())
    (loss, gradients), (exact_loss, exact) = compiled(*args), exactly(expected, *args)
    assert_close(loss, exact_loss, 1e-5)
    assert_close(gradients, exact, 2 * tolerance_for(args[:2]))


def test_no_matmul_is_repeated_or_done_for_a_frozen_weight():
    args, logits, d_hidden, d_weight = arguments((16,)), (4, 12), (4, 6), (6, 12)

    def of(argnums, **options):
        loss = partial(ours, reduction="mean", **options)
        return matmuls(jax.value_and_grad(loss, argnums), *args)

    assert of((0, 1)) == sorted([logits, d_hidden, d_weight])
    assert of(0) == sorted([logits, d_hidden])
    assert of(1) == sorted([logits, d_weight])
    assert of(0, recompute=True) == sorted([logits, logits, d_hidden])


def test_no_array_holds_all_logits_or_a_gradient_for_each_row():
    tokens, h, v, rows = 8192, 64, 4099, 64
    hidden, weight = (jax.ShapeDtypeStruct(s, "f") for s in ((rows, tokens // rows, h), (h, v)))
    labels = jax.ShapeDtypeStruct(hidden.shape[:-1], "i")
    loss = partial(jk.linear_cross_entropy, reduction="sum")

    def mapped(*args):
        return jax.vmap(loss, (0, None, 0))(*args).sum()

    for function in (loss, mapped):
        lowered = jax.jit(jax.grad(function, (0, 1))).lower(hidden, weight, labels).as_text()
        shapes = re.findall(rf"tensor<([\dx]*){v}xf32>", lowered)
        assert max(np.prod([int(n) for n in s.split("x")[:-1]]) for s in shapes) == tokens // 4


@pytest.mark.parametrize("recompute", [False, True])
def test_recompute_saves_nothing_of_the_weights_size_in_a_scan(recompute):
    hidden, weight, _, labels = arguments((5, 8))

    def loss(weight):
        each = partial(jk.linear_cross_entropy, reduction="sum", recompute=recompute)
        return jax.lax.map(lambda x: each(x[0], weight, x[1]), (hidden, labels)).sum()

    assert ("<5x6x12xf32>" in jax.jit(jax.grad(loss)).lower(weight).as_text()) != recompute


def test_a_loss_scale_comes_before_float16_rounds():
    hidden, weight, token_weights, labels = arguments((64,), dtype=jnp.float16)

    def gradient(f):
        return jax.grad(
            lambda w, h: 2.0**20 * f(h, w, token_weights * 1e-7, labels, reduction="sum")
        )

    assert_close(gradient(ours)(weight, hidden), exactly(gradient(oracle), weight, hidden), 2**-8)


@on_both_paths
def test_ignored_weightless_and_invalid_tokens(choice):
    hidden, weight, _, _ = arguments((3,))
    with jk.implementation(choice):
        mean = jax.value_and_grad(partial(ours, reduction="mean", ignore_index=2), (0, 1))
        for token_weights, labels in (np.ones(3, int), [2, 2, 2]), (np.zeros(3, bool), [0, 1, 2]):
            found = mean(hidden, weight, token_weights, np.array(labels))
            assert not any(x.any() for x in jax.tree.leaves(found))
        losses = ours(hidden, weight, None, np.array([12, 11, -1]))
    assert np.isnan(losses).tolist() == [True, False, True]


def test_derivatives_keep_the_precision_of_the_call():
    hidden, weight, _, labels = arguments()
    _, pullback = jax.vjp(lambda h: jk.linear_cross_entropy(h, weight, labels), hidden)
    with jax.default_matmul_precision("default"):
        text = jax.jit(lambda g: pullback(g)).lower(jnp.ones(labels.shape)).as_text()
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") == 2


@pytest.mark.quick(4)
@pytest.mark.parametrize(
    ("kind", "tokens", "vocabulary", "choice"),
    [
        *[(kind, "a", None, "kernel") for kind in ("auto", "explicit", "manual")],
        *[(kind, t, "b", "kernel") for kind in ("auto", "explicit") for t in (None, "a")],
        *[(kind, "a", "b", "reference") for kind in ("auto", "explicit")],
    ],
)
def test_sharded_tokens_and_vocabulary(kind, tokens, vocabulary, choice):
    axis_types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * 2
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types, devices=jax.devices("cpu"))
    args, specs = arguments((32,), (6, 20)), (P(tokens), P(None, vocabulary), P(tokens), P(tokens))
    loss = partial(ours, reduction="sum", **OPTIONS)
    if kind == "manual":
        loss = jax.shard_map(
            lambda *a, local=loss: jax.lax.psum(local(*a), "a"),
            mesh=mesh,
            in_specs=specs,
            out_specs=P(),
        )

    def passes(f, each):
        def of(*args):
            floats, labels = args[:3], args[3]
            tangent = jax.jvp(lambda *x: each(*x, labels, **OPTIONS), floats, floats)
            return jax.value_and_grad(f, (0, 1, 2))(*args), tangent

        return of

    expected = exactly(passes(partial(oracle, reduction="sum", **OPTIONS), oracle), *args)
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
    with jk.implementation(choice), jax.set_mesh(mesh):
        assert_close(jax.jit(passes(loss, ours))(*placed), expected, 3e-5)
        hlo = compiled_text(jax.grad(loss, (0, 1)), *placed)
    assert set(collectives(hlo)) == {"all-reduce"}
    if not vocabulary:
        assert kernel_calls(hlo) == {"linear_cross_entropy_vjp": 1}
        (line,) = (line for line in hlo.splitlines() if re.search(r"6,20\].* all-reduce\(", line))
        assert "while/body" not in line


@pytest.mark.parametrize("choice", ["kernel", "reference"])
def test_a_cap_keeps_a_class_of_logit_minus_infinity_out(choice):
    def loss(bias):
        args = jnp.ones((2, 1)), jnp.zeros((1, 3)), np.int32([0, 0])
        return jk.linear_cross_entropy(*args, bias=bias, softcap=2.0, reduction="mean")

    with jk.implementation(choice):
        found = jax.value_and_grad(loss)(np.float32([0, 0, -np.inf]))
    assert_close(found, (np.log(2), np.array([-0.5, 0.5, 0])), 1e-6)
