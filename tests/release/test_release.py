"""Programs and files from earlier releases keep working.

Each folder here was written by record.py, run on one release. Never edit them.
"""

import json
import pickle
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
import train_lm
from models.llama import checkpoint
from release import record
from support.helpers import ON_GPU, run_python

import jaxkern as jk

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/record.json"))
# The breaks that CHANGELOG.md has upgrade steps for.
NEW_DEFAULTS = {("jaxkern.nnx.MoE", "normalize_gates")}
REMOVED_SCRIPTS = {"bench_torch_peers.py"}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def recorded(folder):
    return json.loads((folder / "record.json").read_text())


def test_every_public_name_accepts_the_calls_that_it_did(recorded):
    current = record.signatures()
    assert recorded["signatures"].keys() <= current.keys()
    for name, before in recorded["signatures"].items():
        now = {parameter["name"]: parameter for parameter in current[name]}
        for position, old in enumerate(before):
            new = now.pop(old["name"])
            if (name, old["name"]) not in NEW_DEFAULTS:
                assert old["default"] in (None, new["default"]), (name, old)
            if old["kind"] in POSITIONAL:
                assert current[name][position] is new and new["kind"] in POSITIONAL, (name, old)
            assert new["kind"] in (old["kind"], "POSITIONAL_OR_KEYWORD"), (name, old)
        assert all(new["default"] or "VAR" in new["kind"] for new in now.values()), name


def test_scripts_keep_their_paths_and_flags(recorded):
    current = record.flags()
    for script, flags in recorded["flags"].items():
        assert script in REMOVED_SCRIPTS or set(flags) <= set(current[script]), script


@pytest.mark.parametrize("choice", ["kernel", "reference"])
def test_a_key_gives_the_same_tokens(recorded, choice):
    with jk.implementation(choice):
        assert record.tokens() == recorded["tokens"]


def test_pickles_load(folder):
    stored = pickle.loads((folder / "results.pickle").read_bytes())
    assert jk.aggregate(stored["graph"], np.float32([1, 2, 4])).tolist() == [4, 0, 3]
    assert isinstance(stored["solution"], jk.Solution) and stored["solution"].converged
    np.testing.assert_allclose(stored["solution"].value["x"], 0.739085, 1e-5)
    fit = stored["clustering"]
    assert sorted(fit.centroids.ravel().tolist()) == [0.5, 10.5] and fit.inertia == 1
    assert stored["tree"] == jax.tree.structure([stored["graph"], fit])
    assert isinstance(stored["measurement"], jk.Measurement)
    assert stored["inspection"].grid == (1, 2, 3) and isinstance(stored["error"], jk.CompileError)
    assert stored["cache"].state.shape == (1, 2)
    assert b"jaxkern._" not in pickle.dumps(stored)


def test_pickles_load_before_jaxkern_is_imported(folder):
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))['graph'])"
    result = run_python("-c", script, str(folder / "results.pickle"))
    assert result.stdout.strip() == "Graph(num_nodes=3, num_edges=3)", result.stderr


def test_an_adapter_loads(folder):
    adapter = checkpoint.load_adapter(folder / "adapter", record.LLAMA)
    expected = record.adapter()
    assert adapter.scale == expected.scale
    jax.tree.map(np.testing.assert_array_equal, adapter, expected)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("folder", "model"),
    [(path.parent, path.stem) for folder in RELEASES for path in sorted(folder.glob("*.zip"))],
    ids=lambda x: getattr(x, "name", x),
)
def test_a_training_run_resumes(folder, recorded, model, tmp_path, capsys, monkeypatch):
    record.fix_the_recipe(model, monkeypatch.setattr)
    zipfile.ZipFile(folder / f"{model}.zip").extractall(tmp_path / "saved")
    (run,) = train_lm.main(record.training_arguments(model, tmp_path))
    assert f"resumed after step {record.SAVED_STEP}" in capsys.readouterr().out
    expected = recorded["losses"][model]
    np.testing.assert_allclose(run.held_out_losses, expected, 0.02 if ON_GPU else 1e-4)


def test_a_checkpoint_still_knows_a_text_whose_blank_lines_have_spaces(tmp_path, monkeypatch):
    def stop(folder, every, run):
        raise SystemExit(run["text"])

    arguments = record.training_arguments("hybrid", tmp_path)
    (tmp_path / "text.txt").write_text("One.\n \n \nTwo.\n\n\n" * 100)
    monkeypatch.setattr(train_lm, "Checkpoints", stop)
    with pytest.raises(SystemExit) as stopped:
        train_lm.main(arguments)
    assert stopped.value.code == 1993761987  # As 0.2.0 saved it.
