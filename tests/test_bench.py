"""`python -m jaxkern bench`."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern.__main__ import _built_in_ops, main
from jaxkern._bench import experts, runner, sweep
from jaxkern._bench.figures import Figures
from jaxkern._bench.peers import torch_calls
from jaxkern._bench.peers.peer import Peer
from jaxkern._bench.programs import Programs
from jaxkern._bench.workload import Workload

x = np.linspace(-1, 2, 12, dtype=np.float32).reshape(3, 4)


def rms_norm(x):
    return x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def refusing(x):
    raise NotImplementedError("needs Hopper\nand more")


def workload(mode, plain=rms_norm, peers=()):
    return Workload("norm", mode, x.shape, x.dtype, jk.rms_norm, [plain], lambda: (x,), peers=peers)


@pytest.fixture
def bench_of(monkeypatch):
    for rate in ("copy_rate", "exponential_rate", "matmul_rate"):
        monkeypatch.setattr(runner, rate, lambda: 1e9)
    return lambda *workloads: monkeypatch.setattr(runner, "fixed_workloads", lambda: workloads)


def test_bench_reports_only_what_agrees(bench_of, tmp_path, capsys):
    bench_of(workload("wrong", jnp.sin), workload("right"))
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
        (["--sweep", "0"], "'0' is not a positive number of calls"),
        (["--seed", "1"], "--seed needs --sweep"),
        (["--plot", "plot.txt"], "--plot needs a name that ends in"),
    ],
)
def test_bench_refuses_before_it_measures(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


def test_each_workloads_baselines_give_the_same_shapes():
    for workload in {(w.op, w.mode): w for w in runner.fixed_workloads()}.values():
        with workload.precision():
            args = jax.eval_shape(workload.arguments)
            ours, plain = (jax.eval_shape(f, *args) for f in (workload.ours, workload.plain[0]))
        assert [x.shape for x in jax.tree.leaves(ours)] == [x.shape for x in jax.tree.leaves(plain)]


def test_an_interrupted_bench_keeps_its_finished_rows(bench_of, tmp_path, monkeypatch):
    measure = Programs.measure

    def interrupted(self, *args):
        if self.workload.mode == "second":
            raise KeyboardInterrupt
        return measure(self, *args)

    monkeypatch.setattr(Programs, "measure", interrupted)
    bench_of(workload("first"), workload("second"))
    with pytest.raises(KeyboardInterrupt):
        main(["bench", "--json", str(tmp_path / "figures.json")])
    (row,) = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert row["name"] == "norm first 3x4 f32"


def test_only_installed_peers_that_agree_are_timed(bench_of, tmp_path, capsys):
    peer = partial(Peer, uses_torch=False, needs_gpu=False)
    peers = [
        peer("right", "jax", rms_norm),
        peer("wrong", "jax", jnp.sin),
        peer("refusing", "jax", refusing),
        peer("absent", "no_such_package", rms_norm),
    ]
    bench_of(workload("fwd", peers=peers).vjp())
    figures, plot = tmp_path / "figures.json", tmp_path / "plot.svg"
    assert main(["bench", "--with-peers", "--json", str(figures), "--plot", str(plot)]) == 0
    assert "the fastest other library" in plot.read_text()
    (row,) = json.loads(figures.read_text())["rows"]
    assert list(row["peer_seconds"]) == ["right"] and row["peer_seconds"]["right"] > 0
    assert list(row["peer_failures"]) == ["wrong", "refusing"]
    assert "differs from wrong by" in row["peer_failures"]["wrong"]
    assert "refusing was not timed. NotImplementedError: needs Hopper\n" in capsys.readouterr().out

    assert main(["bench"]) == 0
    assert "refusing" not in capsys.readouterr().out


def test_a_jax_peer_is_compiled_with_the_other_programs(caplog):
    def other_library(x):
        return rms_norm(x)

    peer = Peer("peer", "jax", other_library, uses_torch=False, needs_gpu=False)
    programs = Programs(workload("fwd", peers=[peer]), with_peers=True)

    def compiles():
        return sum("XLA compilation of jit(other_library)" in line for line in caplog.messages)

    with jax.log_compiles():
        for lowered in programs.lower():
            lowered.compile()
        assert compiles() == 1
        row = programs.measure(Figures("", "", 1e9, 1e9, 1e9, [], []))
    assert compiles() == 1 and list(row.peer_seconds) == ["peer"]


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda value: value, {"forward"}),
        (Workload.vjp, {"backward"}),
        (Workload.with_gradients, {"forward", "backward"}),
    ],
)
def test_pytorch_is_timed_on_the_passes_of_the_workload(transform, expected, monkeypatch):
    torch = pytest.importorskip("torch")
    if jax.default_backend() == "gpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    passes = []

    def in_torch(x):
        passes.append("forward")
        y = torch.nn.functional.rms_norm(x, [4], eps=1e-6)
        if y.requires_grad:
            y.register_hook(lambda _: passes.append("backward"))
        return y

    seconds = torch_calls._seconds
    monkeypatch.setattr(torch_calls, "_seconds", lambda run: passes.clear() or seconds(run))
    weight = jnp.arange(1.0, 5)  # Without it, the gradient for the value as cotangent is zero.
    peer = Peer("PyTorch", "torch", lambda x: weight * torch_calls.call(in_torch, x))
    value = Workload(
        "norm",
        "fwd",
        x.shape,
        x.dtype,
        lambda x: jk.rms_norm(x, weight),
        [],
        lambda: (x,),
        peers=[peer],
    )
    programs = Programs(transform(value))
    assert programs.time_in_torch(programs.workload.peers[0], programs.arguments()) > 0
    assert set(passes) == expected


def test_a_peer_is_checked_in_its_own_layout(bench_of, tmp_path):
    peer = partial(Peer, package="jax", uses_torch=False, needs_gpu=False)
    by_column = {"function": lambda x: rms_norm(x.T).T, "to_layout": lambda x: (x.T,)}
    peers = [peer("right", **by_column, from_layout=jnp.transpose), peer("wrong", **by_column)]
    bench_of(workload("fwd", peers=peers))
    figures = tmp_path / "figures.json"
    assert main(["bench", "--with-peers", "--json", str(figures)]) == 0
    (row,) = json.loads(figures.read_text())["rows"]
    assert list(row["peer_seconds"]) == ["right"] and list(row["peer_failures"]) == ["wrong"]


def test_the_layer_around_a_peers_grouped_matmul_is_the_baselines():
    layer = experts._moe((24, 8, 4, 16, 2), jnp.float32, (4,))
    sorted_layer = partial(experts.sorted_layer, ragged_dot=jax.lax.ragged_dot)
    *floats, ids = jax.jit(layer.arguments)()

    def gradients(f):
        return jax.jit(jax.grad(lambda floats: jnp.sum(f(*floats, ids) ** 2)))(floats)

    with jax.default_matmul_precision("highest"):
        for got, wanted in zip(gradients(sorted_layer), gradients(layer.plain[0]), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def test_a_sweep_depends_only_on_its_seed():
    def names(count, seed):
        return [workload.name for workload in sweep.workloads(count, seed, on_gpu=False)]

    assert names(40, 3)[:10] == names(10, 3)
    assert not set(names(10, 3)) & set(names(10, 4))


def test_a_sweep_takes_every_op_in_turn():
    ops = {workload.op for workload in sweep.workloads(len(sweep.DRAWS), 0, on_gpu=False)}
    assert ops == set(_built_in_ops()) | {"solve"}


@pytest.mark.slow
def test_both_sides_of_a_gpus_sweep_give_the_same_types():
    for workload in sweep.workloads(3 * len(sweep.DRAWS), 0, on_gpu=True):
        with workload.precision(), jk.implementation("auto"):
            args = jax.eval_shape(workload.arguments)
            ours, *plain = (jax.eval_shape(f, *args) for f in (workload.ours, *workload.plain))
        for other in plain:
            shapes = ([x.shape for x in jax.tree.leaves(side)] for side in (ours, other))
            assert next(shapes) == next(shapes), workload.name


def test_a_sweep_lists_its_worst_calls(bench_of, monkeypatch, tmp_path, capsys):
    def draw_norm(draw):
        draw.elements = 2**12
        return sweep.norm.DRAWS[0](draw)

    monkeypatch.setattr(sweep, "DRAWS", [draw_norm])
    figures = tmp_path / "figures.json"
    assert main(["bench", "--sweep", "2", "--seed", "5", "--json", str(figures)]) == 0
    rows = sorted(json.loads(figures.read_text())["rows"], key=lambda row: row["speedup"])
    worst = capsys.readouterr().out.partition("Of 2 calls")[2]
    assert 0 < worst.index(rows[0]["name"]) < worst.index(rows[1]["name"])
