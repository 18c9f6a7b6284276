"""Workloads for `fuse` on code that was not written for it: filters, networks and solvers."""

import importlib.util
from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

import jaxkern as jk
from jaxkern._bench.workload import Function, Workload, f32, normal

_Pair = tuple[jax.Array, jax.Array]


def _row(
    mode: str,
    shape: tuple[int, ...],
    function: Function,
    arguments: Function,
    in_axes: int | Sequence[int | None] = 0,
    plain: Sequence[Function] = (),
    view: Function = lambda result, *args: result,
    has_floor: bool = False,
) -> Workload:
    return Workload(
        op="fuse",
        mode=f"{mode} fwd",
        shape=shape,
        dtype=f32,
        ours=jax.vmap(jk.fuse(function), in_axes),
        plain=[jax.vmap(f, in_axes) for f in plain or [function]],
        arguments=arguments,
        view=view,
        tolerance=0.02,  # XLA's matmuls round to TF32.
        has_floor=has_floor,
    )


def _both(workload: Workload) -> list[Workload]:
    return [workload, workload.with_gradients()]


def _kalman(filters: int, steps: int, is_written_out: bool) -> list[Workload]:
    def solve(s: jax.Array, b: jax.Array) -> jax.Array:
        if not is_written_out:
            return jnp.linalg.solve(s, b)
        adjugate = jnp.array([[s[1, 1], -s[0, 1]], [-s[1, 0], s[0, 0]]])
        return adjugate @ b / (s[0, 0] * s[1, 1] - s[0, 1] * s[1, 0])

    def log_determinant(s: jax.Array) -> jax.Array:
        if is_written_out:
            return jnp.log(s[0, 0] * s[1, 1] - s[0, 1] * s[1, 0])
        return jnp.linalg.slogdet(s)[1]

    def deviance(observations: jax.Array, transition: jax.Array) -> jax.Array:
        def step(state: _Pair, observed: jax.Array) -> tuple[_Pair, jax.Array]:
            mean = transition @ state[0]
            covariance = transition @ state[1] @ transition.T + 0.1 * jnp.eye(4)
            innovation, spread = observed - mean[:2], covariance[:2, :2] + jnp.eye(2)
            gain = solve(spread, covariance[:2]).T
            updated = mean + gain @ innovation, covariance - gain @ spread @ gain.T
            return updated, innovation @ solve(spread, innovation) + log_determinant(spread)

        return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), observations)[1].sum()

    def arguments() -> _Pair:
        transitions = normal((filters, 4, 4), f32)
        sizes = jnp.linalg.norm(transitions, axis=(1, 2), keepdims=True)  # So that they are stable.
        return normal((filters, steps, 2), f32), transitions / sizes

    name = "kalman by hand" if is_written_out else "kalman"
    return _both(_row(name, (filters, steps), deviance, arguments))


def _neural_ode(systems: int, steps: int, width: int, hidden: int) -> list[Workload]:
    def solve(y: jax.Array, first: jax.Array, second: jax.Array, unroll: int = 1) -> jax.Array:
        def euler_step(y: jax.Array, _: None) -> tuple[jax.Array, None]:
            return y + jnp.tanh(y @ first) @ second / steps, None

        return lax.scan(euler_step, y, length=steps, unroll=unroll)[0]

    def arguments() -> tuple[jax.Array, ...]:
        weights = (
            normal(shape, f32) / shape[0] ** 0.5 for shape in [(width, hidden), (hidden, width)]
        )
        return normal((systems, width), f32), *weights

    shape = systems, steps, width, hidden
    plain: list[Function] = [partial(solve, unroll=8), solve]
    return _both(_row("neural ode", shape, solve, arguments, (0, None, None), plain))


def _gru(sequences: int, steps: int, width: int) -> list[Workload]:
    def states(inputs: jax.Array, weights: jax.Array) -> jax.Array:
        def step(state: jax.Array, x: jax.Array) -> _Pair:
            given, own = jnp.split(x, 3), jnp.split(state @ weights, 3)
            reset, keep = (jax.nn.sigmoid(given[i] + own[i]) for i in range(2))
            state = keep * state + (1 - keep) * jnp.tanh(given[2] + reset * own[2])
            return state, state

        return lax.scan(step, jnp.zeros(width), inputs, unroll=8)[1]

    def arguments() -> _Pair:
        weights = normal((width, 3 * width), f32) / width**0.5
        return normal((sequences, steps, 3 * width), f32), weights

    return _both(_row("gru", (sequences, steps, width), states, arguments, (0, None)))


def _hidden_markov(sequences: int, steps: int, states: int) -> list[Workload]:
    def log_likelihood(emissions: jax.Array, transitions: jax.Array) -> jax.Array:
        def step(forward: jax.Array, emission: jax.Array) -> tuple[jax.Array, None]:
            return jax.nn.logsumexp(forward[:, None] + transitions, 0) + emission, None

        return jax.nn.logsumexp(lax.scan(step, emissions[0], emissions[1:], unroll=8)[0])

    def arguments() -> _Pair:
        return normal((sequences, steps, states), f32), normal((states, states), f32)

    return _both(_row("hmm", (sequences, steps, states), log_likelihood, arguments, (0, None)))


def _matrices(count: int, size: int) -> Iterator[Workload]:
    def definite() -> tuple[jax.Array]:
        x = normal((count, size, size), f32)
        return ((x[:, :, None] * x[:, None]).sum(-1) + jnp.eye(size),)

    def without_signs(result: object, *args: jax.Array) -> object:
        return jax.tree.map(jnp.abs, tuple(jax.tree.leaves(result)))

    row = partial(_row, view=without_signs, has_floor=True)
    shape = count, size, size
    yield row("solve", shape, lambda a: jnp.linalg.solve(a, a[:, :1]), definite)
    yield row("cholesky", shape, jnp.linalg.cholesky, definite)
    yield row("eigh", shape, jnp.linalg.eigh, definite)
    few = count // 16, size, size
    yield row("svd", few, jnp.linalg.svd, lambda: (normal(few, f32),))


def _ensembles(systems: int) -> Iterator[Workload]:
    import diffrax

    def solve(solver: object, field: Function, end: float, y: jax.Array, p: jax.Array) -> jax.Array:
        controller = diffrax.PIDController(1e-5, 1e-5)
        term = diffrax.ODETerm(field)
        return diffrax.diffeqsolve(
            term, solver, 0.0, end, 1e-3, y, p, stepsize_controller=controller, throw=False
        ).ys

    def lorenz(t: jax.Array, y: jax.Array, rho: jax.Array) -> jax.Array:
        return jnp.stack(
            [10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]
        )

    def van_der_pol(t: jax.Array, y: jax.Array, mu: jax.Array) -> jax.Array:
        return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    def quantiles(result: jax.Array, *args: jax.Array) -> jax.Array:
        """Rounding decides where one chaotic or stiff path ends, but not their distribution."""
        return jnp.quantile(result, jnp.linspace(0.1, 0.9, 8), axis=0)

    def arguments(width: int, mean: float) -> _Pair:
        return normal((systems, width), f32), mean + normal((systems,), f32)

    explicit = partial(solve, diffrax.Tsit5(), lorenz, 10.0)
    stiff = partial(solve, diffrax.Kvaerno5(), van_der_pol, 20.0)
    yield _row("diffrax tsit5", (systems,), explicit, partial(arguments, 3, 24), view=quantiles)
    yield _row("diffrax kvaerno5", (systems,), stiff, partial(arguments, 2, 50), view=quantiles)


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if on_gpu:
        yield from _kalman(4096, 1000, is_written_out=False)
        yield from _kalman(4096, 1000, is_written_out=True)
        yield from _neural_ode(4096, 500, 4, 32)
        yield from _neural_ode(4096, 500, 16, 64)
        yield from _gru(256, 2000, 64)
        yield from _hidden_markov(256, 2000, 64)
    else:
        yield from _kalman(256, 200, is_written_out=False)
    yield from _matrices(2**20 if on_gpu else 2**16, 3)
    if importlib.util.find_spec("diffrax"):
        yield from _ensembles(65536 if on_gpu else 512)
