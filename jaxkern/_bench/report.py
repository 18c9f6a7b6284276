"""Writes the bench's figures as text, as JSON or as a plot."""

import dataclasses
import importlib.util
import json
import statistics
from pathlib import Path
from typing import Any

from jaxkern._bench.figures import Figures, Row

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_WORST = 15  # Calls that a sweep lists.
_CLIFF = 0.9  # A speed-up under this is more than noise.


def check_destinations(json_path: Path | None, plot_path: Path | None) -> None:
    """Raises now what would otherwise be found out after minutes of measuring."""
    for path in filter(None, (json_path, plot_path)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: it is a folder, or its folder does not exist")
    if plot_path and plot_path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot needs a name that ends in one of {_PLOT_SUFFIXES}")
    if plot_path and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


def format_header(width: int) -> str:
    return f"{'':{width}}  jaxkern ms  plain ms  speed-up  of limit  scratch MiB  plain MiB"


def format_row(row: Row, width: int) -> str:
    """A peer's time and the speed-up over it stand under those of plain JAX."""
    share = f"{row.share_of_limit:.0%}" if row.share_of_limit else "-"
    lines = [
        f"{row.name:{width}}{row.seconds * 1e3:12.4f}{row.plain_seconds * 1e3:10.4f}"
        f"{row.speedup:9.2f}x{share:>10}{row.scratch_bytes / 2**20:13.0f}"
        f"{row.plain_scratch_bytes / 2**20:11.0f}"
    ]
    for name, seconds in row.peer_seconds.items():
        lines.append(f"    {name:{width + 8}}{seconds * 1e3:10.4f}{seconds / row.seconds:9.2f}x")
    lines += [f"    {name} was not timed. {reason}" for name, reason in row.peer_failures.items()]
    return "\n".join(lines)


def format_worst(figures: Figures) -> str:
    """A summary of a sweep, and the calls that gain least."""
    rows = sorted(figures.rows, key=lambda row: row.speedup)
    if not rows:
        return "\nNo call was timed."
    worst = rows[:_WORST]
    width = max(len(row.name) for row in worst)
    summary = (
        f"\nOf {len(rows)} calls, {sum(row.speedup < _CLIFF for row in rows)} are under {_CLIFF}x. "
        f"The median is {statistics.median(row.speedup for row in rows):.2f}x. The worst:\n"
    )
    return "\n".join([summary, format_header(width), *(format_row(row, width) for row in worst)])


def write_json(figures: Figures, path: Path) -> None:
    rows = [
        dataclasses.asdict(row) | {"speedup": row.speedup, "share_of_limit": row.share_of_limit}
        for row in figures.rows
    ]
    path.write_text(json.dumps(dataclasses.asdict(figures) | {"rows": rows}, indent=2) + "\n")


def plot(figures: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = figures.rows
    figure = Figure(figsize=(9, 0.9 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names, gains = [row.name for row in rows], [row.speedup - 1 for row in rows]
    axes.barh(names, gains, left=1, color="#2a7f62", log=True, label="jaxkern")
    axes.xaxis.set_major_formatter("{x:g}x")
    peers = {
        y: row.plain_seconds / min(row.peer_seconds.values())
        for y, row in enumerate(rows)
        if row.peer_seconds
    }
    if peers:
        style: dict[str, Any] = {"marker": "D", "color": "#e69f00", "edgecolor": "black", "s": 24}
        axes.scatter([*peers.values()], [*peers], label="the fastest other library", **style)
        figure.legend(loc="outside upper right", ncols=2, fontsize=8, frameon=False)
    for y, row in enumerate(rows):
        label = f"   {row.speedup:.1f}x  ({row.seconds * 1e3:.4g} ms)"
        axes.text(max(row.speedup, peers.get(y, 1), 1), y, label, fontsize=8, va="center")
    axes.axvline(1, color="#777777", linewidth=0.8)
    axes.set_xlabel(f"speed-up over plain JAX on {figures.device}")
    axes.margins(y=0.01)
    shown = [1, *(row.speedup for row in rows), *peers.values()]
    axes.set_xlim(0.8 * min(shown), 8 * max(shown))
    axes.invert_yaxis()
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
