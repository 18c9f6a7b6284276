"""MeanFlow: a transformer learns to turn noise into circles in one step. Saves its samples.

The model is the mean velocity from time t back to r. Its target holds its own derivative along the
flow, so each training step takes a `jvp` through attention, which cuDNN alone cannot give.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import files
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from models.transformer import Block
from progress import progress, report
from timing import ON_GPU, print_times

import jaxkern as jk

Attend = Callable[..., jax.Array]


def circles(key: jax.Array, count: int, points: int) -> jax.Array:
    """`[count, points, 2]`. Each point is a token."""
    shape = jax.random.uniform(key, (count, 1, 3), minval=-1, maxval=1)
    angles = jnp.linspace(0, 2 * jnp.pi, points, endpoint=False)
    return shape[..., :2] + (1 + shape[..., 2:] / 2) * jnp.stack(
        [jnp.cos(angles), jnp.sin(angles)], 1
    )


class Velocity(nnx.Module):
    def __init__(self, width: int, layers: int, dtype: Any, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(10, width, dtype=dtype, rngs=rngs)
        self.blocks = nnx.List(Block(width, dtype, rngs) for _ in range(layers))
        self.out = nnx.Linear(width, 2, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, z: jax.Array, r: jax.Array, t: jax.Array, attend: Attend) -> jax.Array:
        """It predicts a clean circle, and the velocity follows from that."""
        angles = jnp.linspace(0, 2 * jnp.pi, z.shape[1], endpoint=False)[:, None]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        parts = z, z * cos, z * sin, cos, sin, t, t - r
        x = self.embed(
            jnp.concatenate([jnp.broadcast_to(p, (*z.shape[:2], p.shape[-1])) for p in parts], -1)
        )
        for block in self.blocks:
            x = block(x, attend)
        return (z - self.out(x)) / jnp.maximum(t, 0.1)


def loss_of(model: Velocity, key: jax.Array, batch: int, points: int, attend: Attend) -> jax.Array:
    keys = jax.random.split(key, 3)
    data, noise = circles(keys[0], batch, points), jax.random.normal(keys[1], (batch, points, 2))
    r, t = jnp.sort(
        jax.random.uniform(keys[2], (2, batch, 1, 1), minval=-0.1, maxval=1.1).clip(0, 1), 0
    )
    r = r.at[::2].set(t[::2])  # Half of the batch learns the instantaneous velocity.
    z, velocity = (1 - t) * data + t * noise, noise - data
    direction = velocity, jnp.zeros_like(r), jnp.ones_like(t)
    mean, change = jax.jvp(functools.partial(model, attend=attend), (z, r, t), direction)
    errors = jnp.mean((mean - jax.lax.stop_gradient(velocity - (t - r) * change)) ** 2, (1, 2))
    return jnp.mean(jnp.log(errors + 0.1))  # The logarithm limits the weight of large errors.


def main(argv: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--points", type=int, default=1024 if ON_GPU else 24, help="on a circle")
    parser.add_argument("--output", type=Path, default=Path("meanflow.png"), help="a new file")
    args = parser.parse_args(argv)
    if args.steps < 1 or args.points < 3:
        parser.error("--steps must be 1 or more, and --points 3 or more")
    try:
        files.check_new_picture(args.output)
    except ValueError as error:
        parser.error(str(error))
    width, layers, dtype = (256, 4, jnp.bfloat16) if ON_GPU else (64, 2, jnp.float32)
    graph, params = nnx.split(Velocity(width, layers, dtype, nnx.Rngs(0)))
    schedule = optax.warmup_cosine_decay_schedule(0, 0.2 / width, args.steps // 10, args.steps + 1)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.95))

    def update(state: Any, key: jax.Array, attend: Attend = jk.dot_product_attention) -> Any:
        loss, gradients = jax.value_and_grad(
            lambda params: loss_of(nnx.merge(graph, params), key, 32, args.points, attend)
        )(state[0])
        updates, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    state, step = (params, optimizer.init(params)), jax.jit(update)
    for done in progress(range(1, args.steps + 1)):
        state, loss = step(state, jax.random.key(done))
        if done % jk.cdiv(args.steps, 5) == 0:
            report(f"step {done:5}  loss {loss:7.3f}")

    noise, ones = jax.random.normal(jax.random.key(0), (12, args.points, 2)), jnp.ones((12, 1, 1))
    model = jax.jit(functools.partial(nnx.merge(graph, state[0]), attend=jk.dot_product_attention))
    samples = np.asarray(noise - model(noise, 0 * ones, ones))
    radii = np.linalg.norm(samples - samples.mean(1, keepdims=True), axis=-1)
    wobble = float(np.mean(radii.std(1) / radii.mean(1)))
    figure = Figure(figsize=(6, 6), layout="constrained")
    axes = figure.subplots(subplot_kw={"aspect": "equal"})
    axes.plot(*np.append(samples, samples[:, :1], 1).T)
    figure.savefig(args.output)
    print(f"saved {args.output}; the radius along a sample varies by {wobble:.1%}")
    with_xla = functools.partial(update, attend=jax.nn.dot_product_attention)
    print_times("a training step", update, with_xla, state, jax.random.key(0))
    return wobble


if __name__ == "__main__":
    main()
