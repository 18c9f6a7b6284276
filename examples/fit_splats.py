"""Fits 2-D Gaussian splats to a picture, through a CUDA kernel that has no backward kernel."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import files
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib import cbook
from progress import progress
from timing import ON_GPU

import jaxkern as jk

MAX_SPLATS = 8192
# For the position, the two log sizes, the angle, the opacity and the colour.
LEARNING_RATES = np.repeat([0.002, 0.04, 0.05, 0.1, 0.03], [2, 2, 1, 1, 3])

paint = jk.Module.from_file(Path(__file__).parent / "kernels/splats.cu").kernel(
    "paint",
    "splats(n,9) -> picture(h,w,3)",
    grid=lambda d: (jk.cdiv(d.w, 8), jk.cdiv(d.h, 8)),
    block=(8, 8),
)


def initial_splats(target: np.ndarray, count: int) -> np.ndarray:
    """Round ones at random pixels, with those pixels' colours."""
    rng, (height, width, _) = np.random.default_rng(0), target.shape
    rows, columns, side = (
        rng.integers(height, size=count),
        rng.integers(width, size=count),
        max(height, width),
    )
    log_size = np.full(count, np.log(0.6 * (height * width / count) ** 0.5 / side))
    shape = [
        (columns + 0.5) / side,
        (rows + 0.5) / side,
        log_size,
        log_size,
        rng.uniform(0, np.pi, count),
    ]
    return np.column_stack([*shape, np.ones(count), target[rows, columns]]).astype(np.float32)


def main(argv: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "picture", nargs="?", type=Path, help="by default, a sample of Matplotlib's"
    )
    parser.add_argument("--splats", type=int, default=2048 if ON_GPU else 128)
    parser.add_argument(
        "--size", type=int, default=256 if ON_GPU else 48, help="of the longer side"
    )
    parser.add_argument("--steps", type=int, default=400 if ON_GPU else 60)
    parser.add_argument("--output", type=Path, default=Path("splats.png"), help="a new file")
    args = parser.parse_args(argv)
    if not 0 < args.splats <= MAX_SPLATS or args.size < 1 or args.steps < 1:
        parser.error(f"--splats must be 1 to {MAX_SPLATS}, and --size and --steps at least 1")
    try:
        files.check_new_picture(args.output)
        picture = files.read_image(
            args.picture or Path(str(cbook.get_sample_data("grace_hopper.jpg", False)))
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    scale = min(args.size / max(picture.shape[:2]), 1)
    height, width = (max(round(side * scale), 1) for side in picture.shape[:2])
    target = np.asarray(jax.image.resize(picture, (height, width, 3), "linear"))

    def loss(splats: jax.Array) -> jax.Array:
        return jnp.mean((paint(splats, h=height, w=width) - target) ** 2)

    optimizer = optax.adam(optax.cosine_decay_schedule(1.0, args.steps, 0.1))

    @jax.jit
    def step(splats: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        updates, state = optimizer.update(jax.grad(loss)(splats), state)
        return splats + LEARNING_RATES * updates, state

    splats = jnp.asarray(initial_splats(target, args.splats))
    before, state = -10 * np.log10(loss(splats)), optimizer.init(splats)
    for _ in progress(range(args.steps)):
        splats, state = jax.block_until_ready(step(splats, state))
    after = -10 * np.log10(loss(splats))
    both = np.concatenate([target, paint(splats, h=height, w=width)], axis=1)
    files.save_image(both, args.output)
    print(f"PSNR {before:.1f} dB at first, and {after:.1f} dB now; saved {args.output}")
    return float(after - before)


if __name__ == "__main__":
    main()
