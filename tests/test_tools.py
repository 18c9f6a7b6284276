"""`jk.testing.check`, `jk.benchmark` and `python -m jaxkern info`."""

import dataclasses
import itertools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import ON_GPU, compiled_text, kernel_calls

import jaxkern as jk
from jaxkern import _measure, _native
from jaxkern.__main__ import main
from jaxkern._ops import templates
from jaxkern.testing._compare import assert_close

x = np.linspace(-1, 2, 12, dtype=np.float32).reshape(3, 4)


@jax.custom_jvp
def sine_with_a_wrong_slope(x):
    return jnp.sin(x)


sine_with_a_wrong_slope.defjvps(lambda d_x, _, x: 1.001 * jnp.cos(x) * d_x)


@jax.custom_vjp
def sine_with_no_forward_mode(x):
    return jnp.sin(x)


sine_with_no_forward_mode.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (lambda x: jnp.sin(x).at[2, 1].mul(1.001), r"eager: result is .* at \(2, 1\)"),
        (lambda x: jnp.sin(x).at[0, 0].set(jnp.nan), "eager: result is nan"),
        (lambda x: jnp.sin(x)[:2], r"has shape \(2, 4\)"),
        (sine_with_a_wrong_slope, "jvp: result"),
        (sine_with_no_forward_mode, "jvp: TypeError"),
    ],
)
def test_check_finds_a_fault(op, message):
    with pytest.raises(AssertionError, match=message):
        jk.testing.check(op, x, reference=jnp.sin, transforms=["eager", "jvp"])


def test_check_finds_results_that_do_not_repeat():
    errors = itertools.cycle([0, 0, 1e-6])
    with pytest.raises(AssertionError, match="different bits"):
        jk.testing.check(lambda x: x + next(errors), x, reference=lambda x: x, transforms=["eager"])


def test_check_rejects_an_unknown_transform():
    with pytest.raises(ValueError, match=r"unknown transforms \['pmap'\]"):
        jk.testing.check(jnp.sin, x, reference=jnp.sin, transforms=["pmap"])


def test_the_tolerance_follows_the_size_of_the_result():
    with pytest.raises(AssertionError):
        assert_close(np.zeros(4), np.full(4, 1e-20), 1e-2)


def test_a_timer_compiles_its_repeating_programs_once(monkeypatch):
    monkeypatch.setattr(_measure, "_is_accelerated", lambda args: True)
    monkeypatch.setattr(_measure, "_SHORT_SECONDS", np.inf)
    traces = []
    measure = _measure.timer(lambda x: traces.append(x) or x + 1, 1.0)
    measure()
    after_first = len(traces)
    assert after_first > _measure._CHAIN
    assert measure().seconds > 0 and len(traces) == after_first


class SimulatedDevice:
    """Runs calls in order, on a clock of its own. A result is the time at which it is ready."""

    def __init__(self, call, dispatch, wake):
        self.call, self.dispatch, self.wake = call, dispatch, wake
        self.now = self.idle_at = 0.0

    def __call__(self):
        self.now += self.dispatch
        self.idle_at = max(self.idle_at, self.now) + self.call
        return self.idle_at

    def wait(self, ready_at):
        if ready_at > self.now:
            self.now = ready_at + self.wake

    def perf_counter(self):
        return self.now


@pytest.mark.parametrize("call", [1e-6, 3e-4, 0.017, 0.1])
def test_a_slow_wake_from_a_wait_is_not_timed(call, monkeypatch):
    device = SimulatedDevice(call, dispatch=5e-5, wake=1.4e-3)
    monkeypatch.setattr(_measure, "_is_accelerated", lambda args: True)
    monkeypatch.setattr(_measure, "_after", lambda result: result)
    monkeypatch.setattr(_measure, "time", device)
    monkeypatch.setattr(jax, "block_until_ready", device.wait)
    assert _measure.seconds_per_call(device, ()) == pytest.approx(max(call, device.dispatch))
    assert device.now >= device.idle_at  # Nothing is left running.


def test_a_sample_ends_only_once_its_last_call_has():
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, x: jnp.tanh(x @ x), x))
    for _ in range(2):  # The first round compiles, which would hide a missing wait.
        result = slow(jnp.ones((256, 256)))
        jax.block_until_ready(_measure._after(result))
        assert result.is_ready()


def test_benchmark_takes_any_result(monkeypatch):
    monkeypatch.setattr(_measure, "_is_accelerated", lambda args: True)
    monkeypatch.setattr(_measure, "_SHORT_SECONDS", 0)
    found = jk.benchmark(lambda key: (jax.random.split(key), None, jnp.ones(0)), jax.random.key(0))
    assert found.seconds * found.bytes_per_second == pytest.approx(3 * 8)


def test_benchmark_counts_arguments_results_and_scratch():
    def f(x):
        return (x @ x.T) @ x

    big = jnp.ones((256, 8))
    seconds, scratch_bytes, bytes_per_second = dataclasses.astuple(jk.benchmark(f, big))
    assert seconds * bytes_per_second == pytest.approx(2 * big.nbytes)
    assert scratch_bytes >= 256 * 256 * 4


@pytest.mark.skipif(
    jax.__version__.startswith("0.10.") and not ON_GPU,
    reason="this XLA ignores barriers on a CPU, where calls are never chained",
)
def test_a_repeated_call_is_neither_merged_nor_dropped():
    hlo = compiled_text(_measure._repeated(jk.rms_norm, 3), x)
    assert kernel_calls(hlo) == {"rms_norm_fwd": 2 * _measure._CHAIN}  # Before the loop, and in it.


def test_info_asks_only_about_targets_that_exist(monkeypatch):
    asked = set()
    for module in _native, templates:
        monkeypatch.setattr(module, "missing_reason", lambda target, _: asked.add(target))
    assert main(["info"]) == 0
    files = (Path(__file__).parents[1] / "ffi").rglob("*.[ch]*")
    registered = {x for file in files for x in re.findall(r'"(jaxkern_\w+)"', file.read_text())}
    assert "jaxkern_logit_gemm" in asked
    assert asked <= registered


def test_info_says_what_will_run(capsys):
    assert main(["info"]) == 0
    platform = "cpu" if jax.default_backend() == "cpu" else "cuda"
    ops = dict(
        line.split(None, 1) for line in capsys.readouterr().out.split("\n\n")[1].splitlines()
    )
    assert ops["selective_scan"] == ops["kmeans"] == ops["fuse"] == f"{platform} kernels"
    for op in "gated_delta_rule", "moe", "dot_product_attention", "linear_kl_divergence":
        assert ops[op].startswith("cuda kernels" if ON_GPU else "plain JAX, because there is no")
