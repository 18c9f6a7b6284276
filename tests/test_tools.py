"""`jk.testing.check`, `jk.benchmark` and the command line."""

import dataclasses
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import ON_GPU, compiled_text, kernel_calls

import jaxkern as jk
from jaxkern import _measure
from jaxkern.__main__ import main
from jaxkern._bench import runner
from jaxkern._bench.workload import Workload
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


def test_info_says_what_will_run(capsys):
    assert main(["info"]) == 0
    platform = "cpu" if jax.default_backend() == "cpu" else "cuda"
    assert f"{'selective_scan':22}{platform} kernels" in capsys.readouterr().out


@pytest.fixture
def tiny_bench(monkeypatch):
    def workload(mode, plain):
        return Workload("norm", mode, x.shape, x.dtype, jk.rms_norm, [plain], lambda: (x,))

    right = workload("right", lambda x: x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6))
    monkeypatch.setattr(runner, "select", lambda names: [workload("wrong", jnp.sin), right])
    for rate in ("copy_rate", "exponential_rate", "matmul_rate"):
        monkeypatch.setattr(runner, rate, lambda: 1e9)


def test_bench_reports_only_what_agrees(tiny_bench, tmp_path, capsys):
    figures, plot = tmp_path / "figures.json", tmp_path / "plot.png"
    assert main(["bench", "--json", str(figures), "--plot", str(plot)]) == 1
    assert "FAILED norm wrong 3x4 f32: differs from plain JAX" in capsys.readouterr().out
    (row,) = json.loads(figures.read_text())["rows"]
    assert row["name"] == "norm right 3x4 f32"
    assert row["floor_seconds"] == pytest.approx(2 * x.nbytes / 1e9)
    assert row["speedup"] == pytest.approx(row["plain_seconds"] / row["seconds"])
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["softmax2"], "no workload starts with 'softmax2'; the ops are"),
        (["--json", "missing/figures.json"], "its folder does not exist"),
        (["--plot", "plot.txt"], "--plot needs a name that ends in"),
    ],
)
def test_bench_refuses_before_it_measures(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


def test_each_workloads_baselines_give_the_same_shapes():
    for workload in {(w.op, w.mode): w for w in runner.select([])}.values():
        with workload.precision():
            args = jax.eval_shape(workload.arguments)
            ours, plain = (jax.eval_shape(f, *args) for f in (workload.ours, workload.plain[0]))
        assert [x.shape for x in jax.tree.leaves(ours)] == [x.shape for x in jax.tree.leaves(plain)]
