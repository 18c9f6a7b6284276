"""What is particular to linear attention and the delta rule, on each of their paths.

With no GPU, "hopper" and "consumer" run the CUDA handlers in the emulator as such a card would.
"""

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
from jaxkern._bench.linear_attention import chunked_delta_rule, chunked_mamba2
from jaxkern.testing._compare import assert_close, tolerance_for, widened
from jaxkern.testing._transforms import TRANSFORMS

KINDS = "attention", "attention by channel", "delta", "delta by channel"
HANDLERS = "linear_attention"
each_kind = pytest.mark.parametrize("kind", KINDS)
path = emulation.path


def operands(kind, sizes, dtype="float32", batch=(), seed=0):
    """q, k, v, log_decay, beta for the delta rule, and the initial state."""
    steps, key_heads, heads, key_width, value_width = sizes
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.normal(size=(*batch, *shape))

    q, k = (normal(steps, key_heads, key_width) for _ in range(2))
    series = q, k / np.linalg.norm(k, axis=-1, keepdims=True), normal(steps, heads, value_width)
    log_decay = -np.logaddexp(0, normal(steps, heads, *[key_width] * ("channel" in kind)) - 4)
    beta = [1 + np.tanh(normal(steps, heads) - 0.5)] * ("delta" in kind)
    wide = log_decay, *beta, normal(heads, key_width, value_width)
    return [*(np.asarray(x, jnp.dtype(dtype)) for x in series), *map(np.float32, wide)]


def both(kind, precision="highest", **options):
    """The op and its oracle, on `operands`."""
    name = "gated_delta_rule" if "delta" in kind else "linear_attention"
    ours = jax.default_matmul_precision(precision)(getattr(jk, name))
    functions = ours, partial(getattr(oracles, name), jnp)
    return [lambda *x, f=f: f(*x[:-1], initial=x[-1], **options) for f in functions]


def documents(steps, *starts):
    return np.int32(np.searchsorted(starts, np.arange(steps), "right") % 2)


def assert_right(kind, args, handler=None, **options):
    ours, oracle = both(kind, **options)
    compiled = jax.jit(three_passes(ours)).lower(*args).compile()
    calls = all_kernel_calls(compiled.as_text())
    assert any(name.endswith(f"attention_{handler}") for name in calls) if handler else not calls
    assert_close(compiled(*args), exactly(three_passes(oracle), *args), 2 * tolerance_for(args))
    return calls


@pytest.mark.quick(6)
@each_card
@each_kind
@pytest.mark.parametrize(
    "sizes",
    [(130, 1, 1, 128, 128), (64, 1, 3, 128, 64), (17, 2, 4, 8, 8), (150, 1, 2, 72, 136)],
    ids=str,
)
def test_chunked_kernels(path, kind, sizes):
    dtype = ("bfloat16", "float16")[(KINDS.index(kind) + sizes[2]) % 2]
    calls = assert_right(kind, operands(kind, sizes, dtype), "gradient")
    assert calls["chunked_attention_tangent"] == ("channel" not in kind)


@pytest.mark.quick(4)
@each_card
@each_kind
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((67, 1, 2, 70, 131), "float32"),
        ((9, 1, 1, 256, 256), "bfloat16"),
        ((13, 2, 2, 3, 1), "float16"),
        ((5, 1, 1, 300, 512), "float32"),
        ((1, 2, 4, 128, 128), "bfloat16"),
    ],
    ids=str,
)
def test_recurrent_kernels(path, kind, sizes, dtype):
    calls = assert_right(kind, operands(kind, sizes, dtype), "reverse")
    assert not calls["chunked_attention_scan"]


@pytest.mark.slow
@pytest.mark.quick(4)
@each_card
@each_kind
@pytest.mark.parametrize(
    "sizes",
    [
        (70, 1, 2, 3, 1),
        (70, 1, 1, 256, 72),
        (70, 1, 2, 190, 20),
        (70, 1, 1, 8, 512),
        (66, 1, 1, 512, 8),
    ],
    ids=str,
)
def test_any_width(path, kind, sizes):
    calls = assert_right(kind, operands(kind, sizes, "bfloat16"), "vjp")
    is_hopper = jax.devices()[0].compute_capability == "9.0" if path == "gpu" else path == "hopper"
    limit = 512 if "delta" not in kind else 256 if is_hopper and "channel" not in kind else 128
    assert bool(calls["chunked_attention_scan"]) == (sizes[3] <= limit)


def errors_on_tensor_cores(kind, args, axes=None, scales=(1, 1, 1)):
    """The relative error of each result at the default precision, by head if `axes` say so.

    The op gets q, k and v times `scales`, and its results are scaled back.
    """
    (op, oracle), (q, k, v), is_delta = both(kind, "default"), scales, "delta" in kind
    state = v / k if is_delta else v * k
    factors = [q, k, v, 1, *[k**-2] * is_delta, state]

    def rescaled(*args):
        out, last = op(*(x * factor for x, factor in zip(args, factors, strict=True)))
        return out / (q * state), last / state

    ours, oracle = three_passes(rescaled), three_passes(oracle)
    compiled = jax.jit(ours).lower(*args).compile()
    assert all_kernel_calls(compiled.as_text())["chunked_attention_gradient"]
    pairs = zip(*map(jax.tree.leaves, (compiled(*args), exactly(oracle, *args))), strict=True)

    def error(ours, exact):
        over = axes if axes and ours.shape[:2] == args[2].shape[:2] and ours.ndim == 3 else None
        norms = (np.sqrt(np.sum(x * x, over)) for x in (np.float64(ours) - exact, exact))
        return np.max(next(norms) / next(norms))

    return [error(*pair) for pair in pairs]


TF32_ERROR = 2e-3  # A few roundings to 11 bits. The float32 kernels give under 1e-5.


@pytest.mark.slow
@pytest.mark.quick(3)
@each_card
@each_kind
@pytest.mark.parametrize(("q", "k", "v"), [(1, 1, 1), (1e-15, 1e10, 1e20), (1e15, 1e-10, 1e-20)])
def test_float32_runs_on_tensor_cores_at_any_scale(path, kind, q, k, v):
    errors = errors_on_tensor_cores(kind, operands(kind, (130, 1, 2, 24, 16)), scales=(q, k, v))
    # The value and the last gradient show that no pass ran again in float32.
    assert min(errors[0], errors[-1]) > 1e-5 and max(errors) < TF32_ERROR, errors


@pytest.mark.quick(1)
@each_card
@each_kind
def test_float32_heads_of_one_group_have_their_own_scales(path, kind):
    args = operands(kind, (70, 1, 2, 24, 16))
    args[2][:, 1] *= 1e-20
    args[-1][1] *= 1e-20
    errors = errors_on_tensor_cores(kind, args, (0, 2))
    assert errors[0] > 1e-5 and max(errors) < TF32_ERROR, errors


@pytest.mark.quick(1)
@each_card
@each_kind
def test_no_float32_tangent_or_cotangent_drowns_another(path, kind):
    args = operands(kind, (70, 1, 2, 24, 16))
    args[0] *= 1e-12
    assert max(errors_on_tensor_cores(kind, args)) < TF32_ERROR


@pytest.mark.quick(2)
@each_card
@each_kind
@pytest.mark.parametrize("small", ["q", "v"])
def test_float32_steps_that_float16_cannot_span_are_exact(path, kind, small):
    args = operands(kind, (70, 1, 1, 24, 16))
    args["qkv".index(small)][66:] *= 1e-12
    args[3][66] = -np.inf
    ours, oracle = both(kind, "default")
    assert_close(ours(*args)[0][66:] * 1e12, exactly(oracle, *args)[0][66:] * 1e12, 1e-5)


@pytest.mark.quick(1)
@each_card
@pytest.mark.parametrize("kind", ["attention", "delta"])
def test_a_float32_state_that_only_grows_stays_on_tensor_cores(path, kind):
    args = [np.abs(x) for x in operands(kind, (900, 1, 1, 64, 8))]
    args[3][:] = 0
    errors = errors_on_tensor_cores(kind, args)
    assert 1e-5 < errors[0] < TF32_ERROR and max(errors) < 10 * TF32_ERROR, errors


@pytest.mark.quick(1)
@each_card
def test_mixed_dtypes_run_on_tensor_cores(path):
    args = operands("delta", (70, 1, 1, 24, 16))
    args[2] = np.asarray(args[2], jnp.bfloat16)
    assert_right("delta", args, "gradient", precision="default")


@pytest.mark.quick(1)
@each_card
@each_kind
def test_one_long_sequence_is_split_exactly(path, kind):
    args = operands(kind, (1570, 1, 1, 16, 8), "float16")
    args[3] /= 30  # The state then lasts through several segments.
    args[1] /= 4
    assert assert_right(kind, args, "gradient")["chunked_attention_scan"] >= 5


@pytest.mark.slow
@pytest.mark.quick(1)
@each_card
@pytest.mark.parametrize("sizes", [(3, 16, 8), (1, 8, 136)], ids=["by head", "by columns"])
def test_each_heads_solves_are_saved_however_blocks_divide_the_work(path, sizes):
    args = operands("delta", (1570, 1, *sizes), "float16")
    args[3] /= 30
    args[1] /= 4
    assert assert_right("delta", args, "join")["chunked_attention_scan"] >= 5


@pytest.mark.quick(1)
@each_card
def test_a_block_of_the_gradient_sums_over_its_heads(path, monkeypatch):
    monkeypatch.setattr("jaxkern._ops.scan.linear_attention.problem._WANTED_TASKS", 4)
    for dtype in "bfloat16", "float32":
        assert_right("delta", operands("delta", (70, 1, 6, 16, 8), dtype), "vjp")


@pytest.mark.quick(3)
@each_path
@each_kind
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_extreme_decays_and_documents_at_the_edges_of_chunks(path, kind, dtype):
    args = operands(kind, (260, 1, 2, 16, 8), dtype)
    args[3][:40], args[3][[50, 51, 200]], args[3][[70, 259], 0, ...] = 0, -200, -np.inf
    args[3][100:110, 1, ...] = -30
    if "channel" in kind:
        args[3][90, :, ::3] = -np.inf
    handler = None if path == "jax" else "vjp"
    assert_right(kind, args, handler, segment_ids=documents(260, 63, 128, 193))


def relative_errors(results, expected):
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True)
    return np.array([np.linalg.norm(widened(a) - b) / np.linalg.norm(b) for a, b in pairs])


@pytest.mark.slow
@pytest.mark.quick(3)
@each_card
@pytest.mark.parametrize("kind", ["attention", "delta", "delta by channel"])
@pytest.mark.parametrize("stress", ["none", "beta near 1", "beta near 2", "strong decay"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_error_is_within_three_times_that_of_chunked_jax(path, kind, stress, dtype):
    *args, _ = operands(kind, (256, 1, 1, 64, 64), dtype, (1,))
    if stress == "strong decay":
        args[3] *= 300
    elif stress != "none":
        args[1][:, 30:] = args[1][:, 30:31]
        args[3] /= 20
        args[4:] = [int(stress[-1]) - beta / 100 for beta in args[4:]]
    ours, oracle = (lambda *x, f=f: f(*x, None)[0] for f in both(kind, scale=1))
    plain = partial(chunked_delta_rule, by_series=False) if "delta" in kind else chunked_mamba2

    expected = exactly(three_passes(oracle), *args)
    errors = [relative_errors(jax.jit(three_passes(f))(*args), expected) for f in (ours, plain)]
    assert (errors[0] <= 3 * errors[1]).all(), errors[0] / errors[1]


@pytest.mark.quick(3)
@each_path
@each_kind
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_garbage_in_other_documents_changes_nothing(path, kind, dtype):
    """Key head 1 has none, so the chunked kernels' results stand for it."""
    args, kept = operands(kind, (150, 2, 2, 16, 8), dtype), slice(40, 100)
    ours, oracle = both(kind, segment_ids=documents(150, 40, 100))

    def passes(f, *args):
        results = three_passes(lambda *x: f(*x)[0][kept])(*args)
        return results[:2], [gradient[kept] for gradient in results[2][:-1]]

    expected, run = exactly(partial(passes, oracle), *args), jax.jit(partial(passes, ours))
    for i in range(len(args) - 1):
        spoiled = [x.copy() for x in args]
        spoiled[i][[3, 39, 100, 149], 0, ...] = np.nan if i % 2 else np.inf
        spoiled[-1][0] = np.nan if i == 2 else 0
        assert_close(run(*spoiled), expected, 2 * tolerance_for(args), f"operand {i}")


@each_path
def test_a_nan_reaches_the_rest_of_its_document_and_nothing_else(path):
    args = operands("delta", (100, 1, 2, 8, 8), "bfloat16")
    args[2][20, 1], args[3][30] = np.nan, -200
    out, state = jax.jit(both("delta", segment_ids=documents(100, 70))[0])(*args)
    is_nan = np.isnan(np.float32(out)).any(-1)
    assert np.flatnonzero(is_nan[:, 1]).tolist() == list(range(20, 70))
    assert not is_nan[:, 0].any() and np.isfinite(state).all()


@pytest.mark.quick(2)
@each_path
@each_kind
def test_pieces_decoding_and_separate_documents_agree_with_one_pass(path, kind):
    args = operands(kind, (90, 1, 2, 16, 8), "float16")
    (op, _), (packed, _) = both(kind), both(kind, segment_ids=documents(90, 70))

    def in_pieces(*args):
        *series, state = args
        first, state = op(*(x[:67] for x in series), state)
        steps = [x[67:70, None] for x in series]
        _, decoded = jax.lax.scan(lambda state, step: op(*step, state)[::-1], state, steps)
        last, state = op(*(x[70:] for x in series), None)
        return jnp.concatenate([first, decoded[:, 0], last]), state

    found, expected = (jax.jit(three_passes(f))(*args) for f in (in_pieces, packed))
    assert_close(found, expected, 2 * tolerance_for(args))


@pytest.mark.quick(2)
@each_kind
def test_a_single_step_is_plain_jax_and_can_forget_a_nan(kind):
    args = operands(kind, (1, 2, 4, 5, 3))
    with jk.implementation("auto"):
        assert_right(kind, args)
        args[3][:] = -np.inf
        expected = exactly(both(kind)[1], *args)
        assert_close(both(kind)[0](*args[:-1], args[-1] * np.nan), expected, 1e-5)


@each_card
@pytest.mark.quick(3)
@pytest.mark.parametrize("kind", ["attention", "delta"])
@pytest.mark.parametrize(
    ("sizes", "batch"),
    [((1, 2, 4, 128, 128), 1), ((1, 1, 3, 37, 44), 2), ((1, 2, 2, 20, 132), 140)],
    ids=str,
)
def test_a_step_of_decoding_is_one_launch(path, kind, sizes, batch):
    args = operands(kind, sizes, "bfloat16" if batch == 1 else "float32", (batch,))
    ours, oracle = both(kind, **({"normalize_qk": True} if kind == "delta" else {}))
    args[3][0, 0, 0] = -np.inf
    expected = exactly(oracle, *args)
    args[-1][0, 0] = np.nan  # That head's state is reset.
    if kind == "delta":
        args[0][0] *= 2.0**100
    compiled = jax.jit(ours).lower(*args).compile()
    assert all_kernel_calls(compiled.as_text()) == {"attention_step": 1}
    assert_close(compiled(*args), expected, tolerance_for(args))


@pytest.mark.gpu
def test_a_step_of_decoding_updates_a_donated_state_in_place():
    *series, state = operands("delta", (1, 2, 2, 64, 64), "bfloat16", (3,))
    ours, oracle = both("delta")
    expected, state = exactly(oracle, *series, state), jnp.array(state) + 0
    step = jax.jit(ours, donate_argnums=5).lower(*series, state).compile()
    assert step.memory_analysis().temp_size_in_bytes < state.nbytes // 2
    address = state.unsafe_buffer_pointer()
    found = step(*series, state)
    assert found[1].unsafe_buffer_pointer() == address
    assert_close(found, expected, tolerance_for(series))


@pytest.mark.quick(1)
@each_card
@pytest.mark.parametrize("transform", [name for name in TRANSFORMS if TRANSFORMS[name].order < 2])
def test_transforms_of_the_chunked_kernels(path, transform):
    """The second derivatives have constant tangents, and so would run only the definition."""
    ours, oracle = both("delta")
    args = list(map(jnp.asarray, operands("delta", (18, 1, 2, 8, 8), "float16", (2,))))
    assert "the chunked kernels" in jk.explain(ours, *args)
    tolerance = 2 * tolerance_for(args)  # What passes between the kernels has 16 bits.
    jk.testing.check(ours, *args, reference=oracle, transforms=[transform], tolerance=tolerance)


@pytest.mark.on_cpu
@pytest.mark.quick(2)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_on_a_cpu(transform):
    ours, oracle = both("delta by channel")
    args = list(map(jnp.asarray, operands("delta by channel", (6, 1, 2, 3, 2), batch=(2,))))
    assert "chunked JAX" in jk.explain(ours, *args)
    jk.testing.check(ours, *args, reference=oracle, transforms=[transform])


@pytest.mark.parametrize("scale", [None, -0.5, np.float64(3), jnp.float32(2), "traced"], ids=str)
def test_any_scale_and_no_decay(scale):
    q, k, v, *_ = operands("attention", (5, 1, 2, 4, 3))
    known = 0.7 if isinstance(scale, str) else scale
    expected = oracles.linear_attention(np, *map(widened, (q, k, v)), scale=known and float(known))

    def attend(scale):
        return jk.linear_attention(q, k, v, scale=scale)

    assert_close((jax.jit(attend) if isinstance(scale, str) else attend)(known), expected, 1e-5)


def test_no_pass_holds_a_state_for_every_step():
    def all_orders(*args):
        def tangent(*args):
            return jax.jvp(both("delta")[0], args, args)[1][0]

        return jax.grad(lambda *x: jnp.sum(tangent(*x) ** 2), range(6))(*args)

    steps, width = 2**13, 128
    args = jax.eval_shape(lambda: operands("delta", (steps, 1, 1, width, width)))
    scratch = jax.jit(all_orders).lower(*args).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 4 * steps * width**2 / 2


@pytest.mark.slow
@pytest.mark.on_cpu
@pytest.mark.quick(3)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("axis", ["heads", "heads of one key", "time"])
@each_kind
def test_sharding(axis_type, axis, kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    args = operands(kind, (400 if axis == "time" else 10, 2 - ("one" in axis), 4, 3, 2), batch=(2,))
    args[3] /= 10
    specs = [P("a", "b") if axis == "time" else P("a", None, "b")] * (len(args) - 1)
    specs.append(P("a") if axis == "time" else P("a", "b"))
    if axis == "heads of one key":
        specs[:2] = P("a"), P("a")
    ids = np.stack([documents(args[0].shape[1], *starts) for starts in ([3], [200])])

    def passes(f, *args):
        results, pull = jax.vjp(f, *args)
        return results, jax.jvp(f, args, args)[1], pull(results)

    ours, oracle = (partial(passes, f) for f in both(kind, segment_ids=ids))
    expected = exactly(oracle, *args)
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(ours).lower(*placed).compile()
        assert_close(compiled(*placed), expected, 1e-4)
    text = compiled.as_text()
    assert set(collectives(text)) == (set() if axis == "heads" else {"all-reduce"})
    # Only states are exchanged, and no axis of time.
    assert axis != "time" or not any(
        ",200," in line for line in text.splitlines() if "all-reduce(" in line
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({1: np.ones((5, 2, 3))}, ValueError, r"k must have shape \(5, 2, 4\), got \(5, 2, 3\)"),
        ({2: np.ones((5, 3, 6))}, ValueError, "the heads of q and k must divide v's 3, got 2"),
        ({2: np.ones((4, 4, 6))}, ValueError, r"v must have shape \(5, 4, 6\)"),
        ({3: np.ones((5, 2))}, ValueError, r"log_decay must have shape \(5, 4\) or \(5, 4, 4\)"),
        ({4: np.ones((5, 4), np.int32)}, TypeError, "beta must be float16"),
        ({5: np.ones((4, 6, 4))}, ValueError, r"initial must have shape \(4, 4, 6\)"),
    ],
)
def test_mistakes_are_named(change, error, message):
    args = dict(enumerate(operands("delta", (5, 2, 4, 4, 6)))) | change
    with pytest.raises(error, match=f"gated_delta_rule: {message}"):
        both("delta")[0](*args.values())
