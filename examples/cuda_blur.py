"""Blurs an image, recovers the blur's width by gradient descent, and saves the picture."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import files
import jax
import jax.numpy as jnp
import numpy as np
from timing import ON_GPU, compare, normal

import jaxkern as jk

RADIUS = 8


def by_shifts(image: jax.Array, taps: jax.Array) -> jax.Array:
    for axis in (0, 1):
        padded = jnp.pad(image, [(RADIUS, RADIUS) if i == axis else (0, 0) for i in range(3)])
        length = image.shape[axis]
        shifts = [jax.lax.slice_in_dim(padded, i, i + length, axis=axis) for i in range(len(taps))]
        # Fused with the first pass, the second would repeat it for every tap.
        image = jax.lax.optimization_barrier(
            functools.reduce(jnp.add, map(jnp.multiply, shifts, taps))
        )
    return image


def by_convolution(images: jax.Array, taps: jax.Array) -> jax.Array:
    for shape in ((-1, 1, 1, 1), (1, -1, 1, 1)):
        images = jax.lax.conv_general_dilated(
            images,
            jnp.tile(taps.reshape(shape), 3),
            (1, 1),
            "SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=3,
            precision="highest",
        )
    return images


def _grid(d: Any) -> tuple[int, int]:
    warps = d.THREADS // 32
    width = (d.THREADS - (d.k - 1) * d.c) // warps * warps
    return jk.cdiv(d.w * d.c, width), jk.cdiv(d.h, 32)


blur = jk.Module.from_file(Path(__file__).parent / "kernels/blur.cu").kernel(
    "blur<k, c, THREADS>",
    "image(h,w,c), taps(k) -> blurred(h,w,c)",
    grid=_grid,
    block=lambda d: d.THREADS,
    tune=[{"THREADS": threads} for threads in (128, 192, 256, 352)],
    arguments="image, taps, blurred, h, w",
    reference=by_shifts,
)


@blur.def_vjp
def _(primals: Any, cotangent: Any) -> Any:
    image, taps = primals
    _, pullback = jax.vjp(lambda taps: by_shifts(image, taps), taps)
    return blur(cotangent, taps[::-1]), *pullback(cotangent)


def gaussian(sigma: Any) -> jax.Array:
    return jax.nn.softmax(-0.5 * (jnp.arange(-RADIUS, RADIUS + 1) / sigma) ** 2)


@jax.jit
def find_sigma(image: jax.Array, blurred: jax.Array) -> jax.Array:
    """Steps against the gradient's sign, by half as much each time."""
    slope = jax.grad(lambda sigma: jnp.sum((blur(image, gaussian(sigma)) - blurred) ** 2))
    return jax.lax.fori_loop(0, 12, lambda i, s: s - 0.5**i * jnp.sign(slope(s)), 2.0)


def read(path: Path | None) -> jax.Array:
    if path is None:  # Rings that get closer outwards, a little differently in each colour.
        y, x = np.mgrid[-128:128, -192:192]
        return jnp.asarray(0.5 + 0.5 * np.cos((x**2 + y**2)[..., None] / [200, 220, 240]))
    return jnp.asarray(files.read_image(path))


def main(argv: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="default: a test pattern")
    parser.add_argument("--sigma", type=float, default=2.5, help="in pixels, from 0.5 to 3.5")
    parser.add_argument("--output", type=Path, default=Path("blurred.png"), help="a new file")
    args = parser.parse_args(argv)
    if not 0.5 <= args.sigma <= 3.5:
        parser.error(f"--sigma must be from 0.5 to 3.5, to fit {2 * RADIUS + 1} taps")
    try:
        files.check_new_picture(args.output)
        image = read(args.image)
        blurred = blur(image, gaussian(args.sigma))
        files.save_image(blurred, args.output)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    sigma = float(find_sigma(image, blurred))
    print(f"saved {args.output}; its gradient leads back to sigma = {sigma:.3f}")

    shape = (8, 2048, 2048, 3) if ON_GPU else (2, 128, 128, 3)
    plain = [jax.vmap(by_shifts, (0, None)), by_convolution]
    compare(f"blur {'x'.join(map(str, shape))}", blur, plain, normal(*shape), gaussian(args.sigma))
    return sigma


if __name__ == "__main__":
    main()
