"""What is particular to the scans and to the convolution."""

import dataclasses
import itertools
import re

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from jax import lax
from support import oracles
from support.helpers import (
    assert_matches_oracle,
    compiled_text,
    exactly,
    expected_passes,
    kernel_calls,
    run_kernels,
    three_passes,
)
from support.table import CAUSAL_CONV1D, LINEAR_SCAN, OPS, SELECTIVE_SCAN

import jaxkern as jk
from jaxkern._ops.scan import selective_scan
from jaxkern.testing._compare import assert_close, widened
from jaxkern.testing._transforms import pullback

each_stateful_op = pytest.mark.parametrize(
    "entry", [SELECTIVE_SCAN, CAUSAL_CONV1D], ids=lambda e: e.name
)
CORES = {"selective_scan": (600, 33, 16), "causal_conv1d": (600, 36, 4)}
BARE = {e.name: e for e in OPS if e.variant == "bare"}


def steps(entry, args, part):
    """The arguments before `initial`, for some of the steps."""
    return [x[:, part] if i in entry.batched else x for i, x in enumerate(args)]


@hypothesis.given(
    entry=st.sampled_from([SELECTIVE_SCAN, CAUSAL_CONV1D, LINEAR_SCAN]),
    sizes=st.tuples(st.integers(1, 4), st.integers(2, 700), st.integers(2, 70), st.integers(1, 16)),
)
@hypothesis.settings(max_examples=6)
def test_any_shape(entry, sizes):
    core = sizes[1 : 1 + len(entry.core)]
    assert_matches_oracle(entry, *entry.arguments(sizes[:1], core))


@each_stateful_op
def test_one_long_unbroken_sequence(entry):
    bare = BARE[entry.name]
    assert_matches_oracle(bare, *bare.arguments((1,), (2100, *CORES[entry.name][1:])))


@each_stateful_op
@pytest.mark.parametrize("cut", [1, 301])
def test_two_pieces_through_the_state_equal_one_run(entry, cut):
    op, args = getattr(jk, entry.name), entry.arguments((2,), CORES[entry.name])[:-1]

    def in_pieces(*args):
        first, state = op(*steps(entry, args[:-1], slice(cut)), initial=args[-1])
        second, state = op(*steps(entry, args[:-1], slice(cut, None)), initial=state)
        return jnp.concatenate([first, second], 1), state

    def whole(*args):
        return getattr(oracles, entry.name)(jnp, *args[:-1], initial=args[-1])

    assert_close(run_kernels(entry, *args, op=in_pieces), exactly(three_passes(whole), *args), 3e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "core"), [(8, (601, 1050, 70)), (64, (2401, 280, 16))])
def test_a_gradient_that_runs_in_windows_of_time(batch, core):
    *floats, _ = SELECTIVE_SCAN.arguments((batch,), core)
    # In every second sequence, a segment starts where a window does.
    ids = np.int32(np.arange(core[0]) // (16 + 900 * (np.arange(batch)[:, None] % 2)))
    compiled = jax.jit(pullback(SELECTIVE_SCAN.op)).lower(*floats, ids).compile()
    assert "selective_scan_vjp" in kernel_calls(compiled.as_text())
    with jk.implementation("reference"):
        expected = jax.jit(pullback(SELECTIVE_SCAN.op))(*floats, ids)
    assert_close(compiled(*floats, ids), expected, 1e-4)


def test_linear_scan_in_two_pieces_equals_one_run():
    def in_pieces(a, b, initial):
        first = jk.linear_scan(a[:, :300], b[:, :300], axis=1, initial=initial)
        second = jk.linear_scan(a[:, 300:], b[:, 300:], axis=1, initial=first[:, -1])
        return jnp.concatenate([first, second], 1)

    args = LINEAR_SCAN.arguments((2,), (700, 33))
    actual = run_kernels(LINEAR_SCAN, *args, op=in_pieces)
    assert_close(actual, expected_passes(LINEAR_SCAN, *args), 3e-5)


@each_stateful_op
def test_packed_documents_equal_separate_runs(entry):
    op, args = getattr(jk, entry.name), entry.arguments((1,), CORES[entry.name])[:-1]
    edges = [0, 16, 17, 598, 600]
    ids = np.repeat([5, 0, 5, 0], np.diff(edges))[None]

    def packed(*args):
        return op(*args[:-1], initial=args[-1], segment_ids=ids)

    def separate(*args):
        runs = [
            op(*steps(entry, args[:-1], slice(start, stop)), initial=None if start else args[-1])
            for start, stop in itertools.pairwise(edges)
        ]
        return jnp.concatenate([y for y, _ in runs], 1), runs[-1][1]

    assert_close(run_kernels(entry, *args, op=packed), run_kernels(entry, *args, op=separate), 1e-5)


@each_stateful_op
@pytest.mark.parametrize("choice", ["kernel", "reference"])
def test_not_even_nan_crosses_between_documents(entry, choice):
    x, *rest, _ = entry.arguments((1,), CORES[entry.name])
    ids = jnp.array([[0] * 7 + [1] * 300 + [2] * 293])

    def outside_the_middle(x):
        (y, state), pull = jax.vjp(lambda x: entry.op(x, *rest, ids), x)
        (d_x,) = pull((y, state))
        return y[:, :7], y[:, 307:], state, d_x[:, :7], d_x[:, 307:]

    with jk.implementation(choice):
        run = jax.jit(outside_the_middle)
        assert_close(run(x.at[:, 7:307].set(jnp.nan)), run(x), 0)


def test_64_bit_segment_ids_do_not_wrap_around():
    with jax.enable_x64(True):
        ids = np.array([1, 1 + 2**32, 1 + 2**32])
        y, _ = jk.causal_conv1d(np.ones((3, 1)), np.ones((2, 1)), segment_ids=ids)
    np.testing.assert_array_equal(y, [[1], [1], [2]])


@pytest.mark.parametrize("decay", [0.0, 1.0, 1e-30])
def test_linear_scan_with_extreme_decays(decay):
    a, b, initial = LINEAR_SCAN.arguments((2,), (300, 33))
    a = a.at[0].set(decay).at[1, ::3].set(decay)
    passes = assert_matches_oracle(LINEAR_SCAN, a, b, initial)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(passes))


@pytest.mark.parametrize("choice", ["kernel", "reference"])
def test_selective_scan_with_decays_of_0_and_1_and_that_underflow(choice):
    entry = BARE["selective_scan"]
    x, dt, A, B, C = entry.arguments((2,), (300, 6, 5))
    dt = dt.at[:, :, 0].set(0).at[:, ::5, 1].set(0).at[:, ::7, 2].set(200)
    A = A.at[1, 0].set(0).at[3].set(0).at[4].set(-1e4)
    expected = expected_passes(entry, x, dt, A.at[5].set(-1e6), B, C)
    with jk.implementation(choice):
        actual = jax.jit(three_passes(entry.op))(x, dt, A.at[5].set(-jnp.inf), B, C)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(actual))
    assert_close(actual, expected, 1e-4)


def test_steps_of_size_0_keep_the_state_bit_for_bit():
    x, dt, A, B, C, initial, _ = SELECTIVE_SCAN.arguments((2,), (3000, 6, 5))
    _, state = jk.selective_scan(x, 0 * dt, A, B, C, initial=initial)
    np.testing.assert_array_equal(state, initial)


def tree_scan(a, b):
    return lax.associative_scan(lambda f, g: (f[0] * g[0], g[0] * f[1] + g[1]), (a, b))[1]


def assert_errors_are_within_three_times(ours, plain, expected):
    """For each channel, since each has a memory of its own length."""
    ours, plain = (np.linalg.norm(widened(x) - expected, axis=0) for x in (ours, plain))
    assert (ours <= 3 * plain).all(), ours / plain


def test_error_over_a_million_steps():
    rng = np.random.default_rng(0)
    dt, x = np.float32(rng.uniform(0.5, 1, (2**20, 4))), np.float32(rng.normal(size=(2**20, 4)))
    A, ones = -np.float32([[1], [1e-2], [1e-4], [1e-6]]), np.ones((2**20, 1), np.float32)
    plain = jax.jit(tree_scan)

    a = np.exp(dt * A.T)
    a[:, 3] = 1
    exact = exactly(lambda a, b: oracles.linear_scan(jnp, a, b, axis=0), a, x)
    assert_errors_are_within_three_times(jk.linear_scan(a, x, axis=0), plain(a, x), exact)

    exact, _ = exactly(lambda *args: oracles.selective_scan(jnp, *args), x, dt, A, ones, ones)
    ours, _ = jk.selective_scan(x, dt, A, ones, ones)
    assert_errors_are_within_three_times(ours, plain(jnp.exp(dt * A.T), dt * x), exact)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "axis", "reverse"),
    [
        ((), (300,), 0, True),
        ((5,), (2, 300, 5), 1, False),
        ((2, 300, 1), (2, 300, 5), -2, True),
        ((1, 3, 150), (2, 3, 150), -1, False),
        ((150, 1, 5), (150, 2, 5), 0, False),
        ((2, 1, 3, 1), (2, 150, 3, 12), 1, True),
    ],
)
def test_linear_scan_on_any_axis_with_broadcast_decays(a_shape, b_shape, axis, reverse):
    rng = np.random.default_rng(0)
    a, b = np.float32(rng.uniform(0.8, 1, a_shape)), np.float32(rng.normal(size=b_shape))
    entry = dataclasses.replace(
        LINEAR_SCAN,
        op=lambda a, b: jk.linear_scan(a, b, axis=axis, reverse=reverse),
        oracle=lambda xp, a, b: oracles.linear_scan(xp, a, b, axis=axis, reverse=reverse),
    )
    assert_matches_oracle(entry, jnp.asarray(a), jnp.asarray(b))


def test_a_constant_decay_is_not_expanded():
    a, b = jnp.full(8, 0.5), jnp.ones((2, 999, 8))
    hlo = compiled_text(pullback(lambda a, b: jk.linear_scan(a, b, axis=1)), a, b)
    calls = [line for line in hlo.splitlines() if "custom-call(" in line]
    assert len(calls) == 2
    assert all('operands = "b decay' in line for line in calls)


@pytest.mark.parametrize("a_shape", [(2, 300, 33), (33,)])
def test_complex_linear_scan(a_shape):
    rng = np.random.default_rng(0)
    a = np.complex64(rng.uniform(0.8, 1, a_shape) * np.exp(1j * rng.uniform(0, 3, a_shape)))
    b, initial = (np.complex64(rng.normal(size=(*s, 2)) @ [1, 1j]) for s in [(2, 300, 33), (2, 33)])
    assert_matches_oracle(LINEAR_SCAN, *map(jnp.asarray, (a, b, initial)))


def test_a_complex_decay_on_real_inputs_is_scipys_filter():
    b = np.float32(np.random.default_rng(0).normal(size=500))
    expected = scipy.signal.lfilter([1], [1, -0.5 - 0.75j], widened(b))
    assert_close(jk.linear_scan(0.5 + 0.75j, b, axis=0), expected, 1e-5)
    with jax.enable_x64(True), jk.implementation("auto"):
        assert_close(jk.linear_scan(0.5 + 0.75j, widened(b), axis=0), expected, 1e-13)


def test_float32_decays_and_step_sizes_keep_their_precision_beside_bfloat16():
    a, b = jnp.full(500, 0.999), jnp.ones(500, jnp.bfloat16)
    h = jk.linear_scan(a, b, axis=0)
    y, _ = jk.selective_scan(
        b[:, None], a[:, None], -1e-3 * jnp.ones((1, 1)), b[:, None], b[:, None]
    )
    assert h.dtype == y.dtype == jnp.bfloat16
    assert_close(h, (1 - 0.999 ** np.arange(1, 501)) / 0.001, 2**-8)
    decay = np.exp(-0.999e-3)
    assert_close(y[:, 0], 0.999 * (1 - decay ** np.arange(1, 501)) / (1 - decay), 2**-8)


@pytest.mark.parametrize("scanner", ["_sequential_scan", "_parallel_scan"])
def test_each_plain_selective_scan_over_several_chunks(monkeypatch, scanner):
    monkeypatch.setattr(selective_scan, "_CHUNK_STEPS", 4)
    monkeypatch.setattr(selective_scan, "_chunk_scanner", lambda: getattr(selective_scan, scanner))
    args = SELECTIVE_SCAN.arguments((2,), (9, 3, 2))
    jax.clear_caches()
    with jk.implementation("reference"):
        actual = jax.jit(three_passes(SELECTIVE_SCAN.op))(*args)
    assert_close(actual, expected_passes(SELECTIVE_SCAN, *args), 3e-5)


@pytest.mark.parametrize("choice", ["kernel", "reference"])
@pytest.mark.parametrize("states", [16, 256])
def test_no_pass_holds_every_steps_state(choice, states):
    shapes = [(2, 8192, 128)] * 2 + [(128, states)] + [(2, 8192, states)] * 2
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]

    def passes(*args):
        outputs, pull = jax.vjp(jk.selective_scan, *args)
        return pull(outputs), jax.jvp(jk.selective_scan, args, args)

    with jk.implementation(choice):
        compiled = jax.jit(passes).lower(*args).compile()
    assert bool(kernel_calls(compiled.as_text())) == (choice == "kernel")
    sizes = [
        np.prod([int(n) for n in shape.split(",")]) for shape in array_shapes(compiled.as_text())
    ]
    assert max(sizes) < 2 * 8192 * 128 * states / 3


def array_shapes(hlo):
    return set(re.findall(r"f32\[([\d,]+)\]", hlo))
