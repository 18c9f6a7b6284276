"""Trains two models in FP8 and with two seeds in bfloat16, and draws docs/fp8.png. Needs a GPU."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "examples"))
import train_lm  # noqa: E402

MODELS = "transformer", "hybrid"
RUNS = {"bfloat16": [], "bfloat16, second seed": ["--seed", "1"], "FP8": ["--precision", "fp8"]}


def held_out_losses(model: str, options: list[str]) -> list[float]:
    (run,) = train_lm.main(["--model", model, "--no-comparison", *options])
    return run.held_out_losses


def draw(losses: dict[str, dict[str, list[float]]]) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for index, (model, runs) in enumerate(losses.items(), 1):
        axes = figure.add_subplot(1, 2, index, title=model, xlabel="step", ylabel="held-out loss")
        steps = train_lm.report_steps(train_lm.ON_GPU[model].steps)
        for (name, curve), style in zip(runs.items(), ("-", ":", "--"), strict=True):
            # The first report comes before any learning.
            axes.plot(steps[1:], curve[1:], style, marker=".", label=f"{name}: {curve[-1]:.3f}")
        axes.legend()
    figure.savefig(ROOT / "docs/fp8.png", dpi=110)


if __name__ == "__main__":
    draw({model: {name: held_out_losses(model, x) for name, x in RUNS.items()} for model in MODELS})
