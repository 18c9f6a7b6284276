"""The examples of graphs, clusters, attention, loops and other frameworks, and their files."""

import importlib.util
import re
from pathlib import Path

import accelerate_model
import files
import fit_kinetics
import fit_lorenz
import fit_splats
import graphsage
import jax
import kmeans
import meanflow
import numpy as np
import poisson
import ppo
import price_option
import pytest
import save_memory
from PIL import Image
from support.helpers import ON_GPU, needs_nvrtc, run_python

import jaxkern as jk


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    def print_times(label, ours, plain, *args):
        jax.eval_shape(ours, *args), jax.eval_shape(plain, *args)

    for example in fit_kinetics, fit_lorenz, graphsage, kmeans, meanflow, poisson, price_option:
        monkeypatch.setattr(example, "print_times", print_times)


@pytest.mark.slow
def test_an_unchanged_model_trains_alike_when_accelerated(capsys):
    with jk.implementation("auto"):
        ours, plain = accelerate_model.main(["--steps=3"])
    np.testing.assert_allclose(ours.losses, plain.losses, rtol=1e-2 if ON_GPU else 1e-4)
    assert ours.losses[-1] < ours.losses[0]
    found = set(re.findall(r"becomes (\w+)", capsys.readouterr().out))
    assert found >= {"dot_product_attention", "linear_cross_entropy"}


def test_kmeans_clusters_a_csv_and_overwrites_nothing(tmp_path, capsys):
    rows = [f"{1e9 + 50 * (i % 3) + i / 100},{i % 2},n{i}" for i in range(30)]
    (path := tmp_path / "points.csv").write_text("\n".join(["x,y,name", *rows]))
    arguments = [str(path), "-k", "3", "--output", str(tmp_path / "out.png")]
    assert (np.diff(kmeans.main(arguments).labels.reshape(10, 3), axis=0) == 0).all()
    assert "left out column 3" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        kmeans.main(arguments)
    assert "out.png exists" in capsys.readouterr().err


def test_kmeans_finds_an_images_colours(tmp_path):
    image = np.uint8([[0, 0, 255], [9, 200, 9], [250, 250, 0]])[np.arange(35).reshape(5, 7) % 3]
    Image.fromarray(image).save(tmp_path / "in.png")
    kmeans.main([str(tmp_path / "in.png"), "-k", "3", "--output", str(tmp_path / "out.png")])
    np.testing.assert_array_equal(Image.open(tmp_path / "out.png"), image)


def test_graphsage_learns_from_files(tmp_path, capsys):
    arguments = ["--steps", "30"]
    for name, table in zip(
        ("edges", "features", "labels"), graphsage.communities(600, 2), strict=True
    ):
        np.savetxt(tmp_path / name, table, "%g")
        arguments += [f"--{name}", str(tmp_path / name)]
    assert graphsage.main(arguments) > 0.9
    (tmp_path / "edges").write_text("1 600\n")
    with pytest.raises(SystemExit):
        graphsage.main(arguments)
    assert "has the node 600, not one of 0 to 599" in capsys.readouterr().err


@pytest.mark.slow
def test_meanflow_learns_circles(tmp_path):
    arguments = ["--steps", "300", "--points", "8", "--output", str(tmp_path / "out.png")]
    assert meanflow.main(arguments) < 0.25  # Noise gives about 0.5.


def test_the_lorenz_parameters_are_found(tmp_path):
    found = fit_lorenz.main(["--output", str(tmp_path / "out.png")])
    np.testing.assert_allclose(found, [10, 28, 8 / 3], rtol=0.02)


@pytest.mark.slow
def test_the_rate_constants_are_found(tmp_path):
    found = fit_kinetics.main(["--experiments", "64", "--output", str(tmp_path / "out.png")])
    np.testing.assert_allclose(found, [0.04, 3e7, 1e4], rtol=0.02)


@pytest.mark.slow
def test_a_policy_learns_from_fused_rollouts(tmp_path):
    fused, plain = ppo.main(["--episodes", "64", "--output", str(tmp_path / "out.png")]).values()
    assert fused[1, 0] == pytest.approx(plain[1, 0], 0.01) and fused[1, 0] < -600
    assert fused[1, -1] > -300


@needs_nvrtc
@pytest.mark.slow
def test_splats_come_closer_to_a_picture(tmp_path):
    arguments = ["--splats", "70", "--size", "21", "--steps", "30"]
    assert fit_splats.main([*arguments, "--output", str(tmp_path / "out.png")]) > 5
    assert Image.open(tmp_path / "out.png").size == (36, 21)


def test_the_option_agrees_with_black_and_scholes():
    found, exact = price_option.main()
    assert float(exact["price"]) == pytest.approx(9.4134, abs=1e-3)
    for name, value in exact.items():
        assert found[name][0] == pytest.approx(float(value), rel=0.03)


def test_poisson():
    error, slope = poisson.main()
    assert error < 5e-3 and slope == pytest.approx(1, abs=0.02)


def test_each_way_to_save_memory_takes_the_same_step():
    first, *others = save_memory.main()
    assert first > 0 and others == pytest.approx([first] * 3, rel=1e-2)


def test_a_torch_model_gets_the_gradient_and_no_copy():
    torch = pytest.importorskip("torch")
    import torch_layer

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    a, b = torch.rand(2, 3, 16, 16, device=device).unbind()
    assert torch_layer.in_jax(lambda x: x, a).data_ptr() == a.data_ptr()
    a, b, h, hs = a.requires_grad_(), b.requires_grad_(), 0, []
    for t in range(16):
        hs.append(h := a[:, t] * h + b[:, t])
    ours, expected = torch_layer.LinearScan.apply(a, b), torch.stack(hs, 1)
    torch.testing.assert_close(
        *(torch.autograd.grad((y**2).sum(), (a, b)) for y in (ours, expected)), rtol=1e-4, atol=1e-4
    )
    losses = torch_layer.main()
    assert losses[-1] < losses[0] / 3


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax2onnx"), reason="needs jax2onnx")
def test_onnx_runtime_gives_the_same_logits(tmp_path):
    # In a process of its own, since jax2onnx leaves parts of jax.numpy replaced.
    script = Path(files.__file__).with_name("export_onnx.py")
    result = run_python(str(script), "--output", str(tmp_path / "model.onnx"))
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"within (\S+)", result.stdout)[1]) < 1e-5


@pytest.mark.parametrize(
    "content",
    [
        "1.5,-2\n3e2,.25\n",
        "x;y\r\n1.5;\u22122\r\n\r\n300;0.25\r\n;\r\n",
        "island,x,y\nJava,1.5,-2\nSumatra,300,0.25\n",
        " island , x , y \n Java , 1.5 , -2 \n Bali , 300 , 0.25 \n",
        '"id, long"\tx\ty\n"a, b"\t+1.5\t-2\nc\t300.\t0.25',
        "# a comment\n  1.5   -2\n 300  0.25 \n",
        ",x,y\n0,1.5,-2\n1,300,0.25\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(content, tmp_path):
    (path := tmp_path / "table.csv").write_bytes(content.encode("utf-16"))
    assert files.read_table(path).tolist() == [[1.5, -2], [300, 0.25]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n", "has no numbers"),
        ("1.5,2\n3,\n4,5", "line 2, column 2: it is empty"),
        (",2.25\n3.5,4.75\n1200.5,6.5", "line 1, column 1: it is empty"),
        ("1.5,2\n3\n4,5", "pass --"),
        ("1.5,2\n3\n4", "pass --"),
        ('"x" "y"\n"1" 0.1 0.2\n"2" 0.3 0.4', "line 1: it has fewer cells"),
        ("height\n1,5\n2,25", "pass --delimiter, --decimal"),
        ("1,2\n3,n/a", "line 2, column 2: 'n/a' is not a finite number"),
        ("x,y\n#DIV/0!,2\n3,4", "line 2, column 1: '#DIV/0!' is not a finite"),
        ("x\nnan\n3", "line 2, column 1: 'nan' is not a finite"),
        ("1;1,234\n2;5,000", "'1,234' is not a finite number.*--decimal"),
        ("country,2019,2020\nPeru,1.5,2", "may be names or data; pass --header"),
        ("1,5\n2,25\n3,0", "or one with decimal commas; pass --delimiter , or --decimal ,"),
        ("", "is empty"),
        ("1.5,5%\n2,6%", "'5%' is not a finite"),
        ("a,1.5\nb,2\nTotal,3", "line 3: this sums up the others"),
        ("1,1e999", "line 1, column 2: 'inf' is not a finite"),
    ],
)
def test_an_unclear_table_is_refused(content, message, tmp_path):
    (path := tmp_path / "table.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        files.read_table(path)


@pytest.mark.parametrize(
    ("content", "saved_as", "expected", "report"),
    [
        ("country,2019,2020\nPeru,1,2", {"header": "yes"}, [[1, 2]], "header country, 2019"),
        (",0,1\n0,1.5,-2\n1,3,4", {"header": "yes"}, [[1.5, -2], [3, 4]], "left out column 1"),
        ("x;y\n1,5;2\n3;0,25", {"decimal": ","}, [[1.5, 2], [3, 0.25]], "header x, y"),
        ("height\n1,5\n2,25", {"decimal": ","}, [[1.5], [2.25]], "header height"),
        ("id,x\n#1,2.5\n#2,3", {}, [[2.5], [3]], "header id, x; left out column 1"),
        ("#1,2.5\n#2,3", {}, [[2.5], [3]], "2 rows, 1 columns; no header"),
        ("1,5\n2,25", {"decimal": ","}, [[1.5], [2.25]], "2 rows, 1 columns"),
        ("1,5\n2,25", {"delimiter": ","}, [[1, 5], [2, 25]], "2 rows, 2 columns"),
    ],
)
def test_flags_settle_a_table_and_it_is_reported(
    content, saved_as, expected, report, tmp_path, capsys
):
    (path := tmp_path / "table.csv").write_text(content)
    assert files.read_table(path, files.TableFormat(**saved_as)).tolist() == expected
    assert report in capsys.readouterr().out
