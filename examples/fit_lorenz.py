"""Finds the Lorenz system's three parameters from noisy paths, by gradients through `jk.fuse`."""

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
from matplotlib.figure import Figure
from timing import ON_GPU, print_times

import jaxkern as jk

TRUTH, GUESS = np.array([10, 28, 8 / 3]), np.array([5.0, 15.0, 1.0])
STEP, STEPS, OBSERVE_EVERY, NOISE = 2e-3, 200, 20, 0.5


def simulate(start: jax.Array, parameters: jax.Array) -> jax.Array:
    """The state after every OBSERVE_EVERY steps of Runge-Kutta. It is plain JAX, for one system."""
    sigma, rho, beta = parameters

    def slope(state: jax.Array) -> jax.Array:
        x, y, z = state
        return jnp.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z])

    def step(_: Any, state: jax.Array) -> jax.Array:
        a = slope(state)
        b = slope(state + STEP / 2 * a)
        c = slope(state + STEP / 2 * b)
        return state + STEP / 6 * (a + 2 * b + 2 * c + slope(state + STEP * c))

    def observe(state: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        state = jax.lax.fori_loop(0, OBSERVE_EVERY, step, state)
        return state, state

    return jax.lax.scan(observe, start, length=STEPS // OBSERVE_EVERY)[1]


def squared_error(
    model: Callable[..., jax.Array], logs: jax.Array, starts: Any, seen: Any
) -> jax.Array:
    return jnp.mean((jax.vmap(model, (0, None))(starts, jnp.exp(logs)) - seen) ** 2)


def main(argv: Sequence[str] | None = None) -> np.ndarray:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("lorenz.png"), help="a new file")
    args = parser.parse_args(argv)
    try:
        files.check_new_picture(args.output)
    except ValueError as error:
        parser.error(str(error))
    rng, fused = np.random.default_rng(0), jk.fuse(simulate)
    starts = jnp.asarray(rng.normal([0, 0, 25], 8, (4096 if ON_GPU else 64, 3)))
    paths = jax.vmap(fused, (0, None))(starts, TRUTH)
    seen = paths + rng.normal(0, NOISE, paths.shape)

    ours, plain = (jax.grad(functools.partial(squared_error, model)) for model in (fused, simulate))
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 200), b2=0.9)

    def improve(state: Any, _: None) -> tuple[Any, jax.Array]:
        updates, moments = optimizer.update(ours(state[0], starts, seen), state[1])
        return (state[0] + updates, moments), jnp.exp(state[0] + updates)

    logs = jnp.log(GUESS)
    history = np.asarray(jax.lax.scan(improve, (logs, optimizer.init(logs)), length=200)[1])
    figure = Figure(layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "title": "estimates, and the truth"})
    axes.plot(history, label=["sigma", "rho", "beta"])
    axes.hlines(TRUTH, 0, len(history), "grey", "dotted")
    axes.legend()
    figure.savefig(args.output)
    print(f"found {history[-1].round(3)}, truly {TRUTH.round(3)}; saved {args.output}")
    print_times(f"the gradient for {len(starts)} paths", ours, plain, logs, starts, seen)
    return history[-1]


if __name__ == "__main__":
    main()
