"""Records a release's public interface, and the files that its users may have stored.

Run it on the release's own code: `PYTHONPATH=examples python tests/release/record.py FOLDER`.
"""

import contextlib
import importlib
import inspect
import io
import json
import pickle
import re
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import train_lm
from models.llama import checkpoint, model

import jaxkern as jk
import jaxkern.nnx

EXAMPLES = Path(train_lm.__file__).parent
SAVED_STEP = 4
LLAMA = model.Config(12, 8, 12, 2, 2, 1, 4, 1e-6, (1.0, 0.1))


def signatures():
    """The parameters of every public function, class and method."""
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (jk, jk.testing, jaxkern.nnx)
        for name in module.__all__
    }
    public["Kernel"] = public.pop("jaxkern.Kernel")
    for prefix, cls in [item for item in public.items() if inspect.isclass(item[1])]:
        bases = [base for base in cls.__mro__ if base.__module__.startswith("jaxkern")]
        defined = [name for base in bases for name in vars(base)]
        names = [name for name in defined if name == "__call__" or not name.startswith("_")]
        public |= {f"{prefix}.{name}": getattr(cls, name) for name in names}
    public["Kernel"] = None  # Users do not construct it.
    return {name: _parameters(value) for name, value in public.items()}


def _parameters(value):
    if inspect.isclass(value):
        value = value.__init__
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return []
    return [
        {
            "name": p.name,
            "kind": p.kind.name,
            "default": None
            if p.default is p.empty
            else getattr(p.default, "__name__", repr(p.default)),
        }
        for p in inspect.signature(value).parameters.values()
    ]


def flags():
    """The flags in each script's help."""

    def in_help(main, *arguments):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([*arguments, "--help"])
        return sorted(
            set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text.getvalue().split("\n\n")[0]))
        )

    command = importlib.import_module("jaxkern.__main__").main
    found = {f"jaxkern {name}": in_help(command, name) for name in ("info", "bench")}
    for path in sorted(EXAMPLES.glob("*.py")):
        text = path.read_text()
        if "__main__" not in text:
            continue
        if re.search(r"^import (torch|jax2onnx|onnx)|^from jax2onnx", text, re.M):
            found[path.name] = sorted(set(re.findall(r'"(--[a-z][\w-]*)"', text)))
        elif "argparse" in text:
            found[path.name] = in_help(importlib.import_module(path.stem).main)
        else:
            found[path.name] = []
    return found


def tokens():
    logits = np.float32(np.random.default_rng(0).normal(0, 2, (16, 3000)))
    options = [{}, {"temperature": 0.7, "top_k": 50}, {"top_p": 0.5, "min_p": 0.01}]
    return [jk.sample(jax.random.key(7), logits, **chosen).tolist() for chosen in options]


def results():
    graph = jk.Graph.from_edges(jnp.array([0, 1, 2]), jnp.array([2, 2, 0]), 3)
    clustering = jk.kmeans(jax.random.key(0), jnp.array([[0.0], [1.0], [10.0], [11.0]]), 2)
    kernel = jk.Module("__global__ void f(float* y) {}").kernel(
        "f", "-> y()", grid=(1, 2, 3), block=1
    )
    return {
        "graph": graph,
        "solution": jk.fixed_point(lambda s: {"x": jnp.cos(s["x"])}, {"x": 1.0}),
        "clustering": clustering,
        "tree": jax.tree.structure([graph, clustering]),
        "measurement": jk.benchmark(jnp.sin, 1.0),
        "inspection": kernel.inspect(),
        "error": jk.CompileError("message"),
        "cache": jaxkern.nnx.MambaCache(jnp.zeros((3, 1)), jnp.zeros((1, 2))),
    }


def adapter():
    def counting(*shape):
        return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)

    factors = {
        name: (counting(LLAMA.layers, 2, inputs), -counting(LLAMA.layers, outputs, 2))
        for name, (outputs, inputs) in LLAMA.projections.items()
    }
    return model.Adapter(factors, 1.5)


def fix_the_recipe(name, set_attribute):
    """The defaults may change, but a recorded run must go on as it began."""
    rate = 5e-3 if name.startswith("mamba") else 3e-3
    configs = train_lm.ON_CPU | {name: replace(train_lm.ON_CPU[name], learning_rate=rate)}
    for setting, value in ("ON_CPU", configs), ("ON_GPU", configs), ("WARM_UP", 0.1):
        set_attribute(train_lm, setting, value)


def training_arguments(name, folder):
    (folder / "text.txt").write_text("The quick brown fox, 12345!\n" * 100)
    sizes = "--steps=8 --length=16 --width=64 --layers=1 --vocabulary=264 --no-comparison"
    return [
        *sizes.split(),
        f"--model={name}",
        f"--batch={4 // jax.device_count()}",
        f"--text={folder / 'text.txt'}",
        f"--checkpoints={folder / 'saved'}",
        f"--save-every={SAVED_STEP}",
    ]


def main(folder):
    folder.mkdir()
    (folder / "results.pickle").write_bytes(pickle.dumps(results()))
    checkpoint.save_adapter(adapter(), folder / "adapter", "base")
    losses = {}
    for name in train_lm.ON_CPU:
        fix_the_recipe(name, setattr)
        with tempfile.TemporaryDirectory() as scratch:
            (run,) = train_lm.main(training_arguments(name, Path(scratch)))
            losses[name] = run.held_out_losses
            shutil.make_archive(folder / name, "zip", Path(scratch, "saved"), str(SAVED_STEP))
    facts = {"signatures": signatures(), "flags": flags(), "tokens": tokens(), "losses": losses}
    (folder / "record.json").write_text(json.dumps(facts) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
