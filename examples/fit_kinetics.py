"""Finds the rate constants of a stiff reaction from many experiments, with diffrax in `jk.fuse`.

The reactions are Robertson's, whose rates span nine orders of magnitude:

    A -> B        B + B -> B + C        B + C -> A + C
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import diffrax
import files
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from timing import ON_GPU, print_times

import jaxkern as jk

TRUTH, GUESS = np.array([0.04, 3e7, 1e4]), np.array([0.3, 4e6, 5e4])
TIMES = np.logspace(-4, 4, 17)
NOISE = 0.05  # Of a measurement's logarithm.
ITERATIONS = 5

Model = Callable[[jax.Array, jax.Array], jax.Array]


def simulate(start: jax.Array, rates: jax.Array) -> jax.Array:
    """The concentrations of one experiment at TIMES. It is an ordinary call of diffrax."""

    def slope(time: object, state: jax.Array, _: object) -> jax.Array:
        a, b, c = state
        first, second, third = rates * jnp.stack([a, b * b, b * c])
        return jnp.stack([third - first, first - second - third, second])

    return diffrax.diffeqsolve(
        diffrax.ODETerm(slope),
        diffrax.Kvaerno5(),
        t0=0.0,
        t1=TIMES[-1],
        dt0=1e-6,
        y0=start,
        saveat=diffrax.SaveAt(ts=jnp.asarray(TIMES)),
        stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-11),
        adjoint=diffrax.ForwardMode(),  # There are few parameters, and many measurements.
    ).ys


def gauss_newton_step(
    model: Model, log_rates: jax.Array, starts: jax.Array, measured: jax.Array
) -> jax.Array:
    def residuals(log_rates: jax.Array) -> tuple[jax.Array, jax.Array]:
        predicted = jax.vmap(model, (0, None))(starts, jnp.exp(log_rates))
        errors = jnp.log(predicted / measured).ravel()
        return errors, errors

    jacobian, errors = jax.jacfwd(residuals, has_aux=True)(log_rates)
    return log_rates - jnp.linalg.solve(jacobian.T @ jacobian, jacobian.T @ errors)


def draw(path: Path, measured: np.ndarray, fitted: np.ndarray, history: np.ndarray) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    curves, estimates = figure.subplots(1, 2)
    for i, species in enumerate("ABC"):
        curves.loglog(TIMES, measured[:, i], f"C{i}.")
        curves.loglog(TIMES, fitted[:, i], f"C{i}", label=species)
    curves.set(xlabel="time", ylabel="concentration", title="one experiment, and the fit")
    estimates.semilogy(history / TRUTH, label=["k1", "k2", "k3"])
    estimates.set(xlabel="iteration", title="estimates over the truth")
    curves.legend()
    estimates.legend()
    figure.savefig(path)


@jax.enable_x64()
def main(argv: Sequence[str] | None = None) -> np.ndarray:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--experiments", type=int, default=4096 if ON_GPU else 256)
    parser.add_argument("--output", type=Path, default=Path("kinetics.png"), help="a new file")
    args = parser.parse_args(argv)
    if args.experiments < 1:
        parser.error(f"--experiments must be at least 1, got {args.experiments}")
    try:
        files.check_new_picture(args.output)
    except ValueError as error:
        parser.error(str(error))

    rng, fused = np.random.default_rng(0), jk.fuse(simulate)
    starts = rng.uniform([0.5, 0, 0.001], [2, 0, 0.1], (args.experiments, 3))
    simulate_all = jax.jit(jax.vmap(fused, (0, None)))
    exact = np.asarray(simulate_all(starts, TRUTH))
    measured = exact * rng.lognormal(0, NOISE, exact.shape)

    ours, plain = (jax.jit(functools.partial(gauss_newton_step, f)) for f in (fused, simulate))
    log_rates = [np.log(GUESS)]
    for _ in range(ITERATIONS):
        log_rates.append(np.asarray(ours(log_rates[-1], starts, measured)))
    history = np.exp(log_rates)

    draw(args.output, measured[0], np.asarray(simulate_all(starts, history[-1]))[0], history)
    with np.printoptions(precision=3):
        print(f"found {history[-1]}, truly {TRUTH}; saved {args.output}")
    label = f"an iteration over {len(starts)} experiments"
    print_times(label, ours, plain, log_rates[-1], starts, measured)
    return history[-1]


if __name__ == "__main__":
    main()
