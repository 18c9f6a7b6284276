"""Workloads for `fuse`."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

import jaxkern as jk
from jaxkern._bench.workload import Function, Workload, f32, normal, with_command_buffer_loops


def _lorenz(systems: int, steps: int, on_gpu: bool) -> Iterator[Workload]:
    def simulate(y: jax.Array, rho: jax.Array, unroll: int = 1) -> jax.Array:
        def velocity(y: jax.Array) -> jax.Array:
            return jnp.stack(
                [10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]
            )

        def runge_kutta_step(y: jax.Array, _: None) -> tuple[jax.Array, None]:
            k1 = velocity(y)
            k2 = velocity(y + 5e-4 * k1)
            k3 = velocity(y + 5e-4 * k2)
            return y + 1e-3 / 6 * (k1 + 2 * k2 + 2 * k3 + velocity(y + 1e-3 * k3)), None

        return lax.scan(runge_kutta_step, y, length=steps, unroll=unroll)[0]

    def arguments() -> tuple[jax.Array, ...]:
        return normal((systems, 3), f32), 20 + normal((systems,), f32)

    def gradient(f: Function) -> Function:
        return jax.grad(lambda *args: f(*args).sum(), (0, 1))

    def saturated(result: object, *args: jax.Array) -> object:
        """A few paths pass so near the saddle that rounding decides their gradient."""
        return jax.tree.map(jnp.tanh, result)

    ours, plain = jax.vmap(jk.fuse(simulate)), jax.vmap(simulate)
    plains: list[Function] = [jax.vmap(partial(simulate, unroll=8)), plain]
    if on_gpu:
        plains.append(with_command_buffer_loops(plain))
    row = partial(
        Workload, "fuse", arguments=arguments, view=saturated, tolerance=0.02, has_floor=False
    )
    yield row("lorenz", (systems, steps), f32, ours, plains)
    yield row("lorenz grad", (systems, steps), f32, gradient(ours), [gradient(plain)])


_Orbit = tuple[jax.Array, jax.Array, jax.Array | int]  # A complex number's parts, and the steps.


def _mandelbrot(points: int, steps: int) -> Workload:
    def escape_time(c: jax.Array) -> jax.Array | int:
        def should_continue(orbit: _Orbit) -> jax.Array:
            x, y, count = orbit
            return (x**2 + y**2 < 4) & (count < steps)

        def step(orbit: _Orbit) -> _Orbit:
            x, y, count = orbit
            return x**2 - y**2 + c[0], 2 * x * y + c[1], count + 1

        initial: _Orbit = c[0], c[1], 0
        return lax.while_loop(should_continue, step, initial)[2]

    return Workload(
        op="fuse",
        mode="mandelbrot",
        shape=(points, steps),
        dtype=f32,
        ours=jax.vmap(jk.fuse(escape_time)),
        plain=[jax.vmap(escape_time)],
        arguments=lambda: (normal((points, 2), f32),),
        tolerance=0.02,
        has_floor=False,
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if on_gpu:
        yield from _lorenz(4096, 2000, on_gpu)
        yield _mandelbrot(2**22, 500)
    else:
        for systems in 8, 1024:
            yield from _lorenz(systems, 500, on_gpu)
        yield _mandelbrot(2**15, 500)
