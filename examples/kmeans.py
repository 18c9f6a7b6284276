"""Clusters the rows of a CSV or .npy file, or the colours of an image, and saves a picture."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import files
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from timing import print_times

import jaxkern as jk

TIMED_STEPS = 10
DRAWN_POINTS = 20_000


def pattern() -> np.ndarray:
    y, x = np.mgrid[-1:1:256j, -1.5:1.5:384j]
    return 0.5 + 0.5 * np.cos(np.stack([3 * np.hypot(x, y), 2 * x + y, 4 * x * y + 2], -1))


def plain_fit(steps: int, points: jax.Array, centroids: jax.Array) -> Any:
    def labels_for(centroids: jax.Array) -> jax.Array:
        return jnp.argmin(jnp.sum(centroids**2, 1) - 2 * points @ centroids.T, 1)

    def step(_: Any, centroids: jax.Array) -> jax.Array:
        labels, k = labels_for(centroids), len(centroids)
        counts = jax.ops.segment_sum(jnp.ones((len(points), 1)), labels, k)
        return jnp.where(counts > 0, jax.ops.segment_sum(points, labels, k) / counts, centroids)

    centroids = jax.lax.fori_loop(0, steps, step, centroids)
    return centroids, labels_for(centroids)


def draw(points: np.ndarray, labels: np.ndarray, path: Path) -> None:
    """Projects onto the first two principal components."""
    every = jk.cdiv(len(points), DRAWN_POINTS)
    centred = np.pad(points[::every] - points.mean(0), [(0, 0), (0, 1)])
    plane = centred @ np.linalg.eigh(centred.T @ centred)[1][:, :-3:-1]
    figure = Figure(layout="constrained")
    figure.subplots().scatter(
        plane[:, 0], plane[:, 1], c=labels[::every] % 20, s=6, cmap="tab20", vmin=0, vmax=19
    )
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> Any:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="default: a test pattern")
    parser.add_argument("-k", type=int, default=8, help="clusters or colours")
    parser.add_argument("--restarts", type=int, default=4, help="which run together")
    files.TableFormat.add_options(parser)
    parser.add_argument("--output", type=Path, default=Path("clusters.png"), help="a new file")
    args = parser.parse_args(argv)
    if args.restarts < 1:
        parser.error("--restarts must be 1 or more")
    is_image = not args.file or args.file.suffix.lower() in Image.registered_extensions()
    try:
        files.check_new_picture(args.output)
        if is_image:
            data = files.read_image(args.file) if args.file else pattern()
        else:
            data = files.read_table(args.file, files.TableFormat.of(args))
        rows = data.reshape(-1, data.shape[-1])
        mean = rows.mean(0)  # Subtracted in float64, before float32 could lose the differences.
        points, keys = jnp.asarray(rows - mean), jax.random.split(jax.random.key(0), args.restarts)
        fits = jax.vmap(lambda key: jk.kmeans(key, points, args.k))(keys)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    best = jax.device_get(jax.tree.map(lambda x: x[fits.inertia.argmin()], fits))
    if not np.isfinite(best.inertia):
        parser.error("the values are too large to square in float32; scale them")
    sizes = sorted(np.bincount(best.labels, minlength=args.k).tolist(), reverse=True)
    print(f"{len(rows)} points of {rows.shape[1]}: inertia {best.inertia:.6g}, sizes {sizes}")
    print(f"{'converged' if best.converged else 'stopped'} after {best.steps} steps")

    if is_image:
        files.save_image((best.centroids + mean)[best.labels].reshape(data.shape), args.output)
    else:
        draw(rows, best.labels, args.output)
    print(f"saved {args.output}")

    def ours(points: jax.Array, start: jax.Array) -> Any:
        return jk.kmeans(keys[0], points, args.k, init=start, max_steps=TIMED_STEPS)

    start = points[:: len(points) // args.k][: args.k]
    steps = int(ours(points, start).steps)
    print_times(f"{steps} steps", ours, functools.partial(plain_fit, steps), points, start)
    return best


if __name__ == "__main__":
    main()
