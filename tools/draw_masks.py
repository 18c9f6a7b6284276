"""Draws docs/masks.png, from the gallery in docs/api/attention.md."""

import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
LENGTH = 128


def main() -> None:
    page = (DOCS / "api/attention.md").read_text("utf-8")
    names: dict[str, Any] = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    masks, positions = names["masks"], jnp.arange(LENGTH)

    figure = Figure(figsize=(2 * len(masks), 2.3), layout="constrained")
    for index, (name, mask_mod) in enumerate(masks.items(), 1):
        axes = figure.add_subplot(1, len(masks), index, title=name, xticks=[], yticks=[])
        axes.imshow(mask_mod(0, 0, positions[:, None], positions), "Blues", vmax=1.2)
    figure.savefig(DOCS / "masks.png", dpi=140)


if __name__ == "__main__":
    main()
