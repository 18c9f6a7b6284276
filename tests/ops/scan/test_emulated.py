"""This family's CUDA kernels, run by the emulator so that they are tested with no GPU."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracles
from support.emulation import check, each_thread_order, load_kernels
from support.helpers import exactly
from support.table import (
    CAUSAL_CONV1D,
    LINEAR_SCAN,
    SELECTIVE_SCAN,
)

import jaxkern as jk
from jaxkern._primitive import settings
from jaxkern.testing._compare import assert_close

module = load_kernels(__file__)
pytestmark = pytest.mark.on_cpu


def test_linear_scan():
    kernel = module.kernel("linear_scan", "a(t,c), b(t,c) -> h(t,c)", grid=2, block=(32, 8))
    a, b, _ = LINEAR_SCAN.arguments((), (119, 35))
    check(kernel, a, b, reference=partial(oracles.linear_scan, jnp, axis=0))


@each_thread_order
def test_linear_scan_gradient_with_a_reset_at_each_step():
    kernel = module.kernel(
        "linear_scan_gradient",
        "a(t,c), h(t,c), initial(c), d_h(t,c) -> d_a(t,c), d_b(t,c), d_initial(c)",
        grid=2,
        block=(32, 8),
    )
    a, b, initial = LINEAR_SCAN.arguments((), (37, 37))
    a, d_h = a * (1 - np.eye(37)), b[::-1]

    def passes(d_h, a, b, initial):
        h, pull = jax.vjp(LINEAR_SCAN.reference, a, b, initial)
        return h, pull(d_h)

    h, (d_a, d_b, d_initial) = exactly(passes, d_h, a, b, initial)
    h = np.float32(np.where(np.eye(37, k=1), np.nan, h))
    found = kernel(a, h, initial.at[0].set(np.inf), d_h)
    assert_close(found, (d_a * (1 - np.eye(37)), d_b, d_initial), 3e-5)


def oracle_passes(entry, floats, ids, cotangents):
    """The value, the tangent along the inputs themselves, and the gradients."""

    def passes(floats, cotangents):
        def f(*floats):
            return entry.reference(*floats, ids)

        return *jax.jvp(f, floats, floats), jax.vjp(f, *floats)[1](cotangents)

    return exactly(passes, floats, cotangents)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("d", "n", "chunks", "slices"),
    [(35, 19, 3, 1), (36, 52, 2, 4), (35, 3, 2, 1), (40, 16, 1, 1), (3, 65, 1, 3)],
)
@each_thread_order
def test_selective_scan(d, n, chunks, slices):
    t, per_thread = 91, 1 if n <= 4 else 4
    channel_blocks, state_blocks = jk.cdiv(d, 32), jk.cdiv(n, 4 * per_thread)
    *floats, _ = SELECTIVE_SCAN.arguments((), (t, d, n))
    ids = np.repeat(np.int32([0, 1, 0]), [5, 59, t - 64])  # Inside a tile, and at a chunk's edge.
    inputs = "x(t,d), dt(t,d), A(d,n), B(t,n), C(t,n), initial(d,n), ids(t):int32"
    saved, parts = f"checkpoints({jk.cdiv(t, 16)},n,d)", f"({state_blocks},t,d)"

    def launch(name, more_inputs, outputs, *operands, per_thread=per_thread):
        state_blocks = summary_blocks = jk.cdiv(n, 4 * per_thread)
        if name == "scan_gradient":
            summary_blocks = jk.cdiv(n, 16)
        signature = f"{inputs}, {more_inputs} summaries(c,d,n,2) -> after(c,d,n,2), {outputs}"
        names = [name for name in re.findall(r"(\w+)\(", signature) if name != "after"]
        kernel = module.kernel(
            f"{name}<STATES>",
            signature,
            grid=lambda s: (
                channel_blocks
                * (summary_blocks * (chunks - 1) if s.summary else state_blocks * chunks)
            ),
            block=128,
            shared_bytes=75 << 10,
            constants={"STATES": per_thread, "summary": 0},
            arguments=[*names, "t, d, n, c, summary"],
            in_place={"after": "summaries"},
        )
        summaries = jnp.zeros((chunks, d, n, 2))
        if chunks > 1:
            summaries = kernel(*floats, ids, *operands, summaries, summary=1)[0]
        return kernel(*floats, ids, *operands, summaries)[1:]

    y, state, checkpoints = launch("scan_value", "", f"y{parts}, state(d,n), {saved}")
    if n == 52:
        y, state, checkpoints = launch(
            "scan_value", "", f"y(1,t,d), state(d,n), {saved}", per_thread=16
        )
    d_y, d_state = launch(
        "scan_tangent",
        f"{saved}, d_x(t,d), d_dt(t,d), d_A(d,n), d_B(t,n), d_C(t,n), d_initial(d,n),",
        f"d_y{parts}, d_state(d,n)",
        checkpoints,
        *floats,
    )
    cotangents = floats[0][::-1], floats[5][::-1]
    parts = f"({jk.cdiv(n, 16 * slices)},t,d)"
    *partial_sums, d_initial = launch(
        "scan_gradient",
        f"{saved}, d_y(t,d), d_state(d,n),",
        f"d_x{parts}, d_dt{parts}, d_A(c,d,n), d_B({channel_blocks},t,n),"
        f" d_C({channel_blocks},t,n), d_initial(d,n)",
        checkpoints,
        *cotangents,
        per_thread=per_thread * slices,
    )
    gradients = *(x.sum(0) for x in partial_sums), d_initial
    actual = (y.sum(0), state), (d_y.sum(0), d_state), gradients
    assert_close(actual, oracle_passes(SELECTIVE_SCAN, floats, ids, cotangents), 3e-5)


@pytest.mark.parametrize(
    ("taps", "channels", "window"),
    [(4, 12, (4, 4, 0, 1)), (3, 12, (4, 4, 1, 1)), (7, 5, (16, 1, 1, 1)), (4, 71, (4, 4, 0, 32))],
    ids=["packed", "masked", "long", "strided"],
)
def test_causal_conv1d(taps, channels, window):
    t, chunks, is_masked = 45, 3, window[2]
    *floats, _ = CAUSAL_CONV1D.arguments((), (t, channels, taps))
    starts = np.array([0, 2, 15, 31] if is_masked else [0])
    ids = np.int32(np.searchsorted(starts, np.arange(t), "right"))
    max_lag = np.int32(np.where(ids == 1, taps, np.arange(t) - starts[ids - 1]))
    kernel = module.kernel(
        "convolution<TAPS, CHANNELS, MASKED, STRIDE>",
        "x(t,c), weight(k,c), bias(c), initial(h,c), max_lag(t):int32, d_y(t,c)"
        " -> y(t,c), tangent(t,c), d_x(t,c), d_weight(3,k,c), d_bias(3,c), d_initial(h,c)",
        grid=1,
        block=128,
        constants=dict(
            zip(("TAPS", "CHANNELS", "MASKED", "STRIDE"), window, strict=True), chunks=chunks
        ),
        arguments="x, weight, bias, initial, max_lag, d_y, y, tangent, d_x, d_weight, d_bias,"
        " d_initial, t, c, k, chunks",
    )
    d_y = floats[0][::-1]
    with settings.emulator_check("forward"):
        y, tangent, d_x, d_weight, d_bias, d_initial = kernel(*floats, max_lag, d_y)
    value, d_value, gradients = oracle_passes(CAUSAL_CONV1D, floats, ids, (d_y, 0 * floats[3]))
    actual = y, tangent, (d_x, d_weight.sum(0), d_bias.sum(0), d_initial)
    assert_close(actual, (value[0], d_value[0], gradients), 3e-5)
