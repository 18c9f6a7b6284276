"""What is particular to `ragged_dot` and `moe`, on each of their paths."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import emulation, oracles
from support.emulation import each_card, each_path
from support.helpers import (
    ON_GPU,
    all_kernel_calls,
    collectives,
    compiled_text,
    exactly,
    three_passes,
)

import jaxkern as jk
from jaxkern._ops.experts.activation import Activation
from jaxkern._ops.experts.plain_layer import gathered_layer
from jaxkern.testing._compare import assert_close, tolerance_for
from jaxkern.testing._transforms import TRANSFORMS, pullback

HANDLERS = "experts"
ACTIVATIONS = "swiglu", "geglu", "gelu", "relu", "relu2", "silu"
path = emulation.path


def normal(shape, dtype, seed, scale=1.0):
    return np.asarray(np.random.default_rng(seed).normal(0, scale, shape), jnp.dtype(dtype))


def matmul_operands(m, k, n, sizes, dtype="float16"):
    return [normal((m, k), dtype, 0), normal((len(sizes), k, n), dtype, 1), np.int32(sizes)]


def layer_operands(tokens, d, f, experts, top, dtype="float16", activation="swiglu"):
    """x, w_in, w_out, gates and ids, of which some repeat and some are out of range."""
    w_in = normal((experts, d, f * (1 + activation.endswith("glu"))), dtype, 1, d**-0.5)
    ids = np.random.default_rng(4).integers(-1, experts + 1, (tokens, top), np.int32)
    w_out, gates = normal((experts, f, d), dtype, 2, f**-0.5), normal(ids.shape, dtype, 3)
    return [normal((tokens, d), dtype, 0), w_in, w_out, gates, ids]


def layers(activation="swiglu"):
    """`moe` and its oracle, on `layer_operands`."""
    return [
        lambda x, w_in, w_out, gates, ids, f=f: f(x, w_in, w_out, ids, gates, activation=activation)
        for f in (jk.moe, partial(oracles.moe, jnp))
    ]


def matmuls(**options):
    return partial(jk.ragged_dot, **options), partial(oracles.ragged_dot, jnp, **options)


def assert_right(path, functions, args, targets):
    ours, oracle = map(three_passes, functions)
    compiled = jax.jit(ours).lower(*args).compile()
    assert path == "jax" or set(targets.split()) <= set(all_kernel_calls(compiled.as_text()))
    assert_close(compiled(*args), exactly(oracle, *args), 2 * tolerance_for(args))


MATMUL_TARGETS = "grouped_gemm_out grouped_gemm_lhs grouped_gemm_rhs"
LAYER_TARGETS = f"{MATMUL_TARGETS} moe_combine moe_activation_gradient"
GROUPS = {
    "empty at both ends": [0, 0, 130, 1, 64, 5, 0],
    "one has every row": [0, 200, 0],
    "too few rows": [3, 0, 63],
    "no rows": [0, 0],
    "too many rows": [150, 70, 9],
    "negative": [-5, 129, -(2**31), 7],
    "overflowing": [100, 2**31 - 1, 2**31 - 1, 2**31 - 1],
}


@pytest.mark.quick(7)
@each_path
@pytest.mark.parametrize("groups", GROUPS)
def test_any_group_sizes(path, groups):
    args = matmul_operands(200, 24, 16, GROUPS[groups], "bfloat16")
    assert_right(path, matmuls(), args, MATMUL_TARGETS)


@pytest.mark.quick(2)
@each_card
@pytest.mark.parametrize("widths", [(136, 264), (584, 8), (8, 328), (3, 5), (65, 129)], ids=str)
def test_widths_off_the_tile(path, widths):
    assert_right(path, matmuls(), matmul_operands(90, *widths, [70, 20]), MATMUL_TARGETS)


@pytest.mark.quick(3)
@each_card
@pytest.mark.parametrize("groups", GROUPS)
def test_float32_has_the_error_of_tf32_and_all_of_its_range(path, groups):
    """Rows, columns and the inner axis each have scales that span most of float32."""
    lhs, rhs, sizes = matmul_operands(200, 76, 41, GROUPS[groups], "float32")
    rng = np.random.default_rng(0)
    by_row, by_inner, by_column = (
        np.float32(2.0 ** rng.integers(-40, 40, n)) for n in (200, 76, 41)
    )

    def rescaled(lhs, rhs, sizes):
        scaled = lhs * by_row[:, None] * by_inner, rhs / by_inner[:, None] * by_column
        return jk.ragged_dot(*scaled, sizes) / by_row[:, None] / by_column

    compiled = jax.jit(three_passes(rescaled)).lower(lhs, rhs, sizes).compile()
    assert {"grouped_gemm_lhs", "grouped_gemm_rhs"} <= set(all_kernel_calls(compiled.as_text()))
    expected = exactly(three_passes(matmuls()[1]), lhs, rhs, sizes)
    for ours, exact in zip(
        *map(jax.tree.leaves, (compiled(lhs, rhs, sizes), expected)), strict=True
    ):
        # Rounding both operands gives 3e-4, and truncating them would give 8e-4.
        assert np.linalg.norm(ours - exact) <= 5e-4 * np.linalg.norm(exact)


@pytest.mark.quick(1)
@each_card
def test_a_float32_layer_runs_on_tensor_cores_under_vmap(path):
    x, w_in, w_out, gates, ids = layer_operands(34, 24, 16, 3, 2, "float32")
    args = x.reshape(2, 17, -1), w_in, w_out, gates.reshape(2, 17, 2), ids.reshape(2, 17, 2)
    ours, oracle = (three_passes(jax.vmap(f, (0, None, None, 0, 0))) for f in layers())
    compiled = jax.jit(ours).lower(*args).compile()
    assert all_kernel_calls(compiled.as_text())["grouped_gemm_rhs"] == 2
    assert_close(compiled(*args), exactly(oracle, *args), 5e-3)


@pytest.mark.quick(2)
@each_card
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
@pytest.mark.parametrize("width", [136, 264])
def test_a_float32_layer_is_fused_and_rounds_its_operands(path, activation, width):
    args = layer_operands(50, 72, width, 2, 3, "float32", activation)
    ours, oracle = (lambda *x, f=f: (f(*x), pullback(f)(*x)) for f in layers(activation))
    compiled = jax.jit(ours).lower(*args).compile()
    assert all_kernel_calls(compiled.as_text())["moe_activation_gradient"] == 1
    found, expected = map(jax.tree.leaves, (compiled(*args), exactly(oracle, *args)))
    assert_close(found, expected, 5e-3)
    # Truncating one operand would shrink the result by 3e-4 or more.
    assert np.vdot(found[0], expected[0]) / np.vdot(*expected[:1] * 2) == pytest.approx(1, abs=1e-4)


def test_a_gpus_layer_for_few_float32_tokens_keeps_garbage_out():
    x, w_in, w_out, gates, ids = args = layer_operands(2, 8, 8, 9, 3, "float32")
    ids[:], gates[0, 1] = [[0, 1, -1], [9, 2, 2]], 0
    expected = exactly(layers()[1], *args)
    w_in[[1, 8]], w_out[3:], gates[1, 0] = np.nan, np.inf, np.nan
    weights = {"w_in": jnp.asarray(w_in).reshape(9, 8, 2, 8), "w_out": jnp.asarray(w_out)}
    options = {"activation": Activation("swiglu", 2, False), "transposed": False}
    found = gathered_layer(x, ids, gates, **weights, **options, precision="highest")
    assert_close(found, expected, 1e-5)


def test_a_higher_precision_keeps_float32_off_the_tensor_cores(monkeypatch):
    if not ON_GPU:
        emulation.emulate(monkeypatch, HANDLERS)
    args = matmul_operands(70, 72, 40, [5, 60], "float32")
    ours = partial(jk.ragged_dot, precision="highest")
    assert "TF32 is less exact" in jk.explain(ours, *args)
    assert_close(ours(*args), exactly(matmuls()[1], *args), 1e-5)


@pytest.mark.quick(1)
@each_card
def test_more_tiles_than_a_band_or_a_mailbox_holds(path):
    args = matmul_operands(700, 8, 8, [600] + [2, 0, 3] * 7)
    assert_right(path, matmuls(), args, MATMUL_TARGETS)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(9000, 2880, 520, 7), (3001, 264, 2312, 301)], ids=str)
def test_sizes_that_fill_a_card(shape):
    m, k, n, groups = shape
    sizes = np.random.default_rng(0).multinomial(
        m - 50, np.arange(groups) ** 3 / np.sum(np.arange(groups) ** 3)
    )
    lhs, rhs, _ = matmul_operands(m, k, n, sizes, "bfloat16")
    d_out = normal((m, n), "bfloat16", 2)
    expected = np.zeros((m, n)), np.zeros(lhs.shape), np.zeros(rhs.shape)
    for g, end in enumerate(sizes.cumsum()):
        rows = slice(end - sizes[g], end)
        a, b, c = map(np.float64, (lhs[rows], rhs[g], d_out[rows]))
        expected[0][rows], expected[1][rows], expected[2][g] = a @ b, c @ b.T, a.T @ c
    out, pull = jax.vjp(lambda *x: jk.ragged_dot(*x, np.int32(sizes)), lhs, rhs)
    assert_close((out, *pull(d_out)), expected, 2**-7)


@pytest.mark.quick(2)
@each_path
@pytest.mark.parametrize("offset", [0, 2, 3, -1, 2**31 - 1])
def test_a_group_offset(path, offset):
    lhs, rhs, _ = matmul_operands(40, 8, 8, [0, 0])
    functions = [lambda *x, f=f: f(*x[:3], group_offset=x[3]) for f in matmuls()]
    assert_right(
        path, functions, [lhs, rhs, np.int32([7, 0, 20, 9]), np.int32(offset)], MATMUL_TARGETS
    )


@pytest.mark.quick(2)
@each_path
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_float32_result_is_not_rounded(path, dtype):
    args = matmul_operands(70, 72, 40, [5, 60], dtype)
    ours = partial(jk.ragged_dot, preferred_element_type=jnp.float32)
    assert_close(jax.jit(ours)(*args), exactly(matmuls()[1], *args), 1e-5)
    assert_right(path, (ours, matmuls()[1]), args, "grouped_gemm_out")


@pytest.mark.parametrize(
    ("dtypes", "preferred"),
    [
        (("int8", "int8"), "int32"),
        (("complex64", "complex64"), None),
        (("bfloat16", "float32"), None),
        (("float32", "float32"), "bfloat16"),
    ],
    ids=str,
)
@pytest.mark.on_cpu
def test_other_dtypes_are_those_of_lax(dtypes, preferred):
    lhs, rhs, sizes = matmul_operands(9, 3, 4, [2, 0, 6], "float32")
    args = jnp.asarray(lhs * 9, dtypes[0]), jnp.asarray(rhs * 9, dtypes[1]), sizes
    found, expected = (f(*args, "highest", preferred) for f in (jk.ragged_dot, jax.lax.ragged_dot))
    assert found.dtype == expected.dtype
    assert_close(found, expected, tolerance_for([expected]))


@each_path
@pytest.mark.parametrize(
    "precision",
    ["default", (jax.lax.Precision.DEFAULT,) * 2, jax.lax.DotAlgorithmPreset.DEFAULT],
    ids=str,
)
def test_each_spelling_of_a_precision_takes_the_same_path(path, precision):
    def program(precision):
        lhs, rhs = jnp.ones((16, 8), jnp.bfloat16), jnp.ones((2, 8, 8), jnp.bfloat16)
        f = jax.jit(lambda lhs: jk.ragged_dot(lhs, rhs, np.int32([8, 8]), precision))
        return f.lower(lhs).as_text(), jk.explain(f, lhs)

    assert program(precision) == program(None)


def test_float32_follows_the_matmul_precision():
    args = matmul_operands(9, 3, 4, [2, 7], "float32")
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in jax.jit(pullback(jk.ragged_dot)).lower(*args).as_text()
    assert "HIGHEST" not in jax.jit(pullback(jk.ragged_dot)).lower(*args).as_text()


@pytest.mark.on_cpu
def test_blocked_work_does_not_grow_with_the_groups():
    def matmul_rows(groups):
        args = jax.eval_shape(lambda: layer_operands(2048, 8, 8, groups, 2, "float32"))
        with jk.implementation("reference"):
            text = jax.jit(layers()[0]).lower(*args).as_text()
        shapes = re.findall(r"dot_general.*-> tensor<(\d+)x(\d+)x", text)
        return max(int(blocks) * int(rows) for blocks, rows in shapes)

    assert all(matmul_rows(groups) <= 2 * 4096 for groups in (2, 128, 5000))


each_mapping = pytest.mark.parametrize(
    "axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, None, 0), (0, 0, 0)], ids=str
)


def stacked(args, axes):
    return [
        x if a is None else np.stack([x, np.roll(x, 1, 0)]) for x, a in zip(args, axes, strict=True)
    ]


@pytest.mark.on_cpu
@pytest.mark.quick(6)
@each_mapping
@pytest.mark.parametrize("groups", GROUPS)
def test_a_cpu_loops_over_the_groups(groups, axes, monkeypatch):
    monkeypatch.setattr("jaxkern._ops.experts.blocked._Blocks", None)
    args = stacked(matmul_operands(200, 8, 5, GROUPS[groups]), axes)
    ours, oracle = (three_passes(jax.vmap(f, axes)) for f in matmuls())
    assert_close(jax.jit(ours)(*args), exactly(oracle, *args), 2 * tolerance_for(args))


@pytest.mark.on_cpu
def test_a_cpus_loop_keeps_a_nan_in_its_group():
    lhs, rhs, sizes = args = matmul_operands(40, 8, 5, [13, 14, 12], "float32")
    ours, oracle = (lambda *x, f=f: [f(*x), *pullback(f)(*x)] for f in matmuls())
    expected = exactly(oracle, *args)
    lhs[13:27], lhs[39], rhs[1] = np.nan, np.nan, np.nan
    others = np.r_[:13, 27:40], np.r_[:13, 27:40], [0, 2]
    for found, wanted, kept in zip(ours(lhs, rhs, sizes), expected, others, strict=True):
        assert_close(np.asarray(found)[kept], np.asarray(wanted)[kept], 1e-5)


@pytest.mark.quick(2)
@each_card
@each_mapping
def test_vmap_over_any_operand_is_one_call(path, axes):
    args = stacked(matmul_operands(70, 8, 16, [0, 66, 3]), axes)
    ours, oracle = (jax.vmap(f, axes) for f in matmuls())
    assert_right(path, (ours, oracle), args, MATMUL_TARGETS)
    assert all_kernel_calls(compiled_text(pullback(ours), *args)) == {
        "grouped_gemm_lhs": 1,
        "grouped_gemm_rhs": 1,
    }


@pytest.mark.quick(4)
@each_card
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("op", ["ragged_dot", "moe"])
def test_every_transform_runs_on_kernels(path, transform, op, monkeypatch):
    monkeypatch.setattr("jaxkern._ops.experts.blocked._Blocks", None)
    monkeypatch.setattr("jaxkern._ops.experts.looped.contract", None)
    ours, oracle = matmuls() if op == "ragged_dot" else layers()
    args = (
        matmul_operands(12, 8, 8, [5, 6]) if op == "ragged_dot" else layer_operands(4, 8, 8, 2, 2)
    )
    args, tolerance = list(map(jnp.asarray, args)), 4 * tolerance_for(args)
    jk.testing.check(ours, *args, reference=oracle, transforms=[transform], tolerance=tolerance)


@pytest.mark.quick(5)
@each_path
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("sizes", [(50, 72, 136, 2, 3), (1, 8, 8, 5, 9)], ids=str)
def test_each_activation(path, activation, sizes):
    args = layer_operands(*sizes, activation=activation)
    assert_right(path, layers(activation), args, LAYER_TARGETS)


@pytest.mark.quick(1)
@each_path
def test_a_layer_with_widths_that_are_no_multiple_of_8(path):
    assert_right(path, layers(), layer_operands(17, 31, 9, 4, 2), MATMUL_TARGETS)


@pytest.mark.quick(1)
@each_card
@pytest.mark.parametrize("experts", [1, 300])
def test_a_sort_in_several_blocks(path, experts):
    """With one expert, its rows also outnumber those that the gather looks up at once."""
    args = layer_operands(1100, 8, 8, experts, 2)
    args[4] = np.where(np.isin(args[4] % 128, [0, 44]), args[4], -1)
    ours, oracle = map(pullback, layers())
    assert_close(jax.jit(ours)(*args), exactly(oracle, *args), 2 * tolerance_for(args))


@pytest.mark.gpu
@pytest.mark.parametrize("is_skewed", [False, True])
def test_a_large_layer_is_right_and_repeats_bit_for_bit(is_skewed):
    args = layer_operands(3001, 328, 200, 9, 4, "bfloat16")
    args[4][:, : 3 * is_skewed] = 4
    ours, oracle = (lambda *x, f=f: (f(*x), pullback(f)(*x)) for f in layers())
    run = jax.jit(ours)
    first = jax.device_get(run(*args))
    assert_close(first, exactly(oracle, *args), 2 * tolerance_for(args))
    for _ in range(20):
        assert_close(run(*args), first, 0)


@each_path
def test_garbage_in_what_does_not_count_changes_nothing(path):
    """Token 1 is padding by its ids and token 2 by its gates, and no token chooses expert 3."""
    x, w_in, w_out, gates, ids = args = layer_operands(6, 8, 8, 4, 2)
    ids[ids == 3], ids[1], ids[2], gates[2] = 0, (-(2**31), 2**31 - 1), (0, 1), 0
    expected = exactly(three_passes(layers()[1]), *args)
    x[1:3], w_in[3], w_out[3], gates[1] = np.nan, np.inf, np.nan, np.nan
    value, _, (*gradients, d_gates) = jax.jit(three_passes(layers()[0]))(*args)
    *expected_gradients, expected_d_gates = expected[2]
    expected_d_gates = np.where(np.arange(6)[:, None] == 2, 0, expected_d_gates)
    assert_close(
        (value, gradients, d_gates),
        (expected[0], expected_gradients, expected_d_gates),
        2 * tolerance_for(args),
    )


@each_path
def test_an_expert_with_a_gate_of_0_may_overflow(path):
    x, w_in, w_out, gates, ids = args = layer_operands(6, 8, 8, 4, 2)
    ids[:, 0], ids[:, 1], gates[:, 1] = np.arange(6) % 3, 3, 0

    def passes(layer):
        return three_passes(lambda x, w_in, w_out: layer(x, w_in, w_out, gates, ids))

    expected = exactly(passes(layers()[1]), x, w_in, w_out)
    w_in[3] = np.inf
    assert_close(jax.jit(passes(layers()[0]))(x, w_in, w_out), expected, 2 * tolerance_for(args))


@each_path
def test_a_nan_stays_in_its_group(path):
    lhs, rhs, sizes = matmul_operands(20, 8, 8, [5, 6, 4])
    lhs[[5, 19]] = np.nan
    out, pull = jax.vjp(lambda *x: jk.ragged_dot(*x, sizes), lhs, rhs)
    d_lhs, d_rhs = pull(jnp.ones_like(out).at[16].set(np.nan))
    assert np.flatnonzero(np.isnan(out).any(1)).tolist() == [5] and np.isfinite(d_lhs).all()
    assert np.isnan(d_rhs).any((1, 2)).tolist() == [False, True, False]


@each_card
def test_the_gradient_saves_one_array_and_skips_frozen_weights(path):
    x, w_in, w_out, gates, ids = layer_operands(10, 16, 8, 3, 2)

    def gemms(*varied):
        gradient = jax.grad(lambda *args: layers()[0](*args).sum(), varied)
        calls = all_kernel_calls(compiled_text(gradient, x, w_in, w_out, gates, ids))
        return calls["grouped_gemm_lhs"] + calls["grouped_gemm_rhs"]

    assert [gemms(0, 1, 2, 3), gemms(0, 3), gemms(3)] == [4, 2, 1]
    _, pull = jax.vjp(lambda x: layers()[0](x, w_in, w_out, gates, ids), x)
    given = sum(array.size for array in (x, w_in, w_out, gates, ids))
    assert sum(array.size for array in jax.tree.leaves(pull)) == given + ids.size * w_in.shape[2]


@pytest.mark.huge
def test_weights_and_rows_past_2_to_the_31():
    """Zeros, but for the first and last of both."""
    small = layer_operands(2, 2048, 1024, 2, 1, "bfloat16")
    small[4] = np.int32([[0], [1]])

    def spread(x, count, fill=0):
        return jax.lax.pad(x, x.dtype.type(fill), [(0, 0, count - 2)] + [(0, 0, 0)] * (x.ndim - 1))

    def huge(x, w_in, w_out, gates, ids):
        tokens, experts = 2**20 + 16, 1030
        weights = spread(w_in, experts), spread(w_out, experts)
        ids = spread(ids * (experts - 1), tokens, 5)
        return jk.moe(spread(x, tokens), *weights, ids, spread(gates, tokens))[:: tokens - 1]

    def passes(f):
        return lambda *args: (f(*args), pullback(f)(*args))

    assert_close(jax.jit(passes(huge))(*small), exactly(passes(layers()[1]), *small), 2**-4)


SHARDINGS = {  # Of x, w_in and w_out.
    "tokens": (P(("a", "b")), P(), P()),
    "width": (P(), P(None, None, ("a", "b")), P(None, ("a", "b"))),
    "experts": (P(), P(("a", "b")), P(("a", "b"))),
    "tokens and experts on one axis": (P("a"), P("a"), P("a")),
    "experts and width": (P(), P("a", None, "b"), P("a", "b")),
}


@pytest.mark.on_cpu
@pytest.mark.quick(5)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("sharded", SHARDINGS)
@pytest.mark.parametrize("op", ["ragged_dot", "swiglu", "relu"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_sharding_moves_no_weight(axis_type, sharded, op, dtype, monkeypatch):
    emulation.emulate(monkeypatch, HANDLERS)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    tokens, w_in, w_out = SHARDINGS[sharded]
    if op == "ragged_dot":
        functions, args = matmuls(), matmul_operands(400, 24, 32, [150, 0, 3, 190], dtype)
        specs = tokens, w_in, P()
    else:
        functions, args = layers(op), layer_operands(100, 24, 32, 4, 2, dtype, op)
        specs = tokens, w_in, w_out, tokens, tokens

    def passes(f, *args):
        floats = args[:-1]
        y, pull = jax.vjp(lambda *floats: f(*floats, args[-1]), *floats)
        return y, jax.jvp(lambda *floats: f(*floats, args[-1]), floats, floats)[1], pull(y / 16)

    ours, oracle = (partial(passes, f) for f in functions)
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(ours).lower(*placed).compile()
        found = compiled(*placed)
    assert_close(found, exactly(oracle, *args), 2 * tolerance_for([np.float16(0)]))
    text = compiled.as_text()
    assert all_kernel_calls(text)["grouped_gemm_lhs"]
    if sharded == "tokens":
        assert set(collectives(text)) == {"all-reduce"}  # Of the weights' gradients.
        return
    exchanged = " ".join(re.findall(r"= (.*) (?:all-[\w-]+|collective-permute)\(", text))
    sizes = {int(np.prod(eval(shape))) for shape in re.findall(r"f\d\d(\[[\d,]+\])", exchanged)}
    # Each size is a multiple of a quarter of the tokens, as no weights and no residual would be.
    assert sizes and all(size % 25 == 0 for size in sizes)
    assert max(sizes) <= (400 * 32 if op == "ragged_dot" else 200 * 16)


@pytest.mark.on_cpu
@pytest.mark.parametrize("kind", ["auto", "explicit", "mixed", "partly manual"])
def test_tokens_and_experts_on_one_axis_are_reduce_scattered(kind, monkeypatch):
    """The other axis divides only the tokens."""
    emulation.emulate(monkeypatch, HANDLERS)
    types = [
        AxisType.Explicit if kind in x else AxisType.Auto
        for x in (["explicit"], ["explicit", "mixed"])
    ]
    mesh = jax.make_mesh((2, 2), ("e", "b"), tuple(types), devices=jax.devices("cpu"))
    args, tokens = layer_operands(40, 24, 16, 4, 2), P(("b", "e"))
    ours, oracle = layers()
    if kind == "partly manual":
        in_specs = P("b"), P(), P(), P("b"), P("b")
        ours = jax.shard_map(ours, mesh=mesh, in_specs=in_specs, out_specs=P("b"), axis_names={"b"})
    specs = tokens, P("e"), P("e"), tokens, tokens
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(ours).lower(*placed).compile()
        found = compiled(*placed)
    assert_close(found, exactly(oracle, *args), 2 * tolerance_for(args))
    text = compiled.as_text()
    assert all_kernel_calls(text)["moe_combine"] and found.sharding.shard_shape((40, 24)) == (
        10,
        24,
    )
    assert collectives(text) == {"all-gather": 3, "reduce-scatter": 1}


@pytest.mark.parametrize(
    ("function", "change", "error", "message"),
    [
        ("ragged_dot", {0: np.ones(4)}, ValueError, r"lhs must have shape \(m, k\)"),
        (
            "ragged_dot",
            {1: np.ones((2, 5, 3))},
            ValueError,
            r"rhs must have shape \(groups, 4, n\)",
        ),
        ("ragged_dot", {2: np.int32([1])}, ValueError, r"group_sizes must have shape \(2,\)"),
        ("ragged_dot", {2: np.ones(2)}, TypeError, "group_sizes must be integers"),
        (
            "moe",
            {1: np.ones((2, 4, 3))},
            ValueError,
            r"w_in, for a gated activation, must have shape \(2, 4, 6\)",
        ),
        ("moe", {2: np.ones((2, 4, 3))}, ValueError, r"w_out must have shape \(experts, f, 4\)"),
        ("moe", {3: np.ones((5, 1))}, ValueError, r"gates must have shape \(5, 2\)"),
        ("moe", {4: np.int32([0] * 5)}, ValueError, r"expert_ids must have shape \(5, top\)"),
    ],
)
def test_mistakes_are_named(function, change, error, message):
    is_layer = function == "moe"
    args = layer_operands(5, 4, 3, 2, 2) if is_layer else matmul_operands(5, 4, 3, [2, 3])
    with pytest.raises(error, match=f"{function}: {message}"):
        (layers() if is_layer else matmuls())[0](*(dict(enumerate(args)) | change).values())
