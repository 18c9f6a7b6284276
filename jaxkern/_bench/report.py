"""Writes the bench's figures as JSON or as a plot."""

import dataclasses
import importlib.util
import json
from pathlib import Path

from jaxkern._bench.runner import Figures

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def check_destinations(json_path: Path | None, plot_path: Path | None) -> None:
    """Raises now what would otherwise be found out after minutes of measuring."""
    for path in filter(None, (json_path, plot_path)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: it is a folder, or its folder does not exist")
    if plot_path and plot_path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot needs a name that ends in one of {_PLOT_SUFFIXES}")
    if plot_path and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


def write_json(figures: Figures, path: Path) -> None:
    rows = [
        dataclasses.asdict(row) | {"speedup": row.speedup, "share_of_limit": row.share_of_limit}
        for row in figures.rows
    ]
    path.write_text(json.dumps(dataclasses.asdict(figures) | {"rows": rows}, indent=2) + "\n")


def plot(figures: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = figures.rows
    figure = Figure(figsize=(9, 1.2 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = [row.name for row in rows]
    ours = axes.barh(names, [100 * row.share_of_limit for row in rows], 0.8, color="#2a7f62")
    plain = [100 * row.floor_seconds / row.plain_seconds for row in rows]
    theirs = axes.barh(names, plain, 0.36, color="#c9ccd1")
    axes.bar_label(ours, [f"{row.speedup:.1f}x" for row in rows], padding=3, fontsize=8)
    axes.set(xlabel="% of the hardware limit (labels: speed-up)", title=figures.device)
    axes.margins(x=0.08, y=0.01)
    axes.invert_yaxis()
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend([ours, theirs], ["jaxkern", "plain JAX"], loc="outside upper right", ncols=2)
    figure.savefig(path, dpi=130)
