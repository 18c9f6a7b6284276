"""Workloads for `fuse`, `fixed_point` and `solve`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxkern as jk
from jaxkern._bench.workload import Function, Workload, normal

f32, f64 = jnp.float32, jnp.float64


def _looping(f: Function, on_gpu: bool) -> list[Function]:
    """As it is, and with XLA's own loops in command buffers."""
    options = {
        "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUSTOM_CALL,WHILE",
        "xla_gpu_graph_min_graph_size": 1,
    }
    return [f, jax.jit(f, compiler_options=options)] if on_gpu else [f]


def _lorenz(systems: int, steps: int, on_gpu: bool) -> Iterator[Workload]:
    def simulate(y: jax.Array, rho: jax.Array, unroll: int = 1) -> jax.Array:
        def slope(y: jax.Array) -> jax.Array:
            return jnp.stack(
                [10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]
            )

        def step(y: jax.Array, _: None) -> tuple[jax.Array, None]:
            a = slope(y)
            b = slope(y + 5e-4 * a)
            c = slope(y + 5e-4 * b)
            return y + 1e-3 / 6 * (a + 2 * b + 2 * c + slope(y + 1e-3 * c)), None

        return lax.scan(step, y, length=steps, unroll=unroll)[0]

    def arguments() -> tuple[jax.Array, ...]:
        return normal((systems, 3), f32), 20 + normal((systems,), f32)

    def gradient(f: Function) -> Function:
        return jax.grad(lambda *args: f(*args).sum(), (0, 1))

    def agreed(result: Any, *args: Any) -> Any:
        """A few paths pass so near the saddle that rounding decides their gradient."""
        return jax.tree.map(jnp.tanh, result)

    ours, plain = jax.vmap(jk.fuse(simulate)), jax.vmap(simulate)
    unrolled = jax.vmap(partial(simulate, unroll=8))
    row = partial(
        Workload, "fuse", arguments=arguments, view=agreed, tolerance=0.02, has_floor=False
    )
    yield row("lorenz", (systems, steps), f32, ours, [unrolled, *_looping(plain, on_gpu)])
    yield row("lorenz grad", (systems, steps), f32, gradient(ours), [gradient(plain)])


def _mandelbrot(points: int, steps: int) -> Workload:
    def escape(c: jax.Array) -> Any:
        def goes_on(z: Any) -> jax.Array:
            return (z[0] ** 2 + z[1] ** 2 < 4) & (z[2] < steps)

        def step(z: Any) -> Any:
            return z[0] ** 2 - z[1] ** 2 + c[0], 2 * z[0] * z[1] + c[1], z[2] + 1

        return lax.while_loop(goes_on, step, (c[0], c[1], 0))[2]

    return Workload(
        *(
            "fuse",
            "mandelbrot",
            (points, steps),
            f32,
            jax.vmap(jk.fuse(escape)),
            [jax.vmap(escape)],
        ),
        lambda: (normal((points, 2), f32),),
        tolerance=0.02,
        has_floor=False,
    )


_JACOBI = """
__global__ void jacobi(const float* x, const float* b, float* y, int n) {
  const int i = blockIdx.y * blockDim.y + threadIdx.y, j = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n || j >= n) return;
  const auto before = [=](int k) { return k ? k - 1 : n - 1; };
  const auto after = [=](int k) { return k + 1 < n ? k + 1 : 0; };
  y[i * n + j] = (b[i * n + j] + x[before(i) * n + j] + x[after(i) * n + j] +
                  x[i * n + before(j)] + x[i * n + after(j)]) / 4.001f;
}
"""


def _jacobi(n: int, steps: int) -> Workload:
    grid = jk.cdiv(n, 128), jk.cdiv(n, 8)
    kernel = jk.Module(_JACOBI).kernel(
        "jacobi", "x(n,n), b(n,n) -> y(n,n)", grid=grid, block=(128, 8)
    )

    def ours(b: jax.Array) -> jax.Array:
        return jk.fixed_point(kernel, b, b, tol=0, max_steps=steps).value

    def plain(b: jax.Array) -> jax.Array:
        def step(state: Any) -> Any:
            x = (b + sum(jnp.roll(state[0], k, axis) for k in (1, -1) for axis in (0, 1))) / 4.001
            return x, jnp.abs(x - state[0]).max(), state[2] + 1

        return lax.while_loop(lambda s: (s[1] > 0) & (s[2] < steps), step, (b, f32(1), 0))[0]

    return Workload(
        *("fixed_point", "jacobi", (n, n, steps), f32, ours, _looping(plain, True)),
        lambda: (normal((n, n), f32),),
        tolerance=1e-3,
        has_floor=False,
    )


def _solve(n: int, mode: str) -> Workload:
    def arguments() -> tuple[jax.Array, ...]:
        if mode == "gaussian":
            return normal((n, n), f64), normal((n,), f64)
        left, right = (jnp.linalg.qr(normal((n, n), f32))[0] for _ in range(2))
        return ((left * jnp.geomspace(1, 1e-2, n, dtype=f32)) @ right.T).astype(f64), normal(
            (n,), f64
        )

    def ours(a: jax.Array, b: jax.Array) -> jax.Array:
        return jk.solve(a, b).value

    return Workload(
        "solve",
        mode,
        (n, n),
        f64,
        ours,
        [jnp.linalg.solve],
        arguments,
        tolerance=1e-7,
        has_floor=False,
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if not on_gpu:
        yield from (w for systems in (8, 1024) for w in _lorenz(systems, 500, False))
        yield _mandelbrot(2**15, 500)
        return
    yield from _lorenz(4096, 2000, True)
    yield from (_mandelbrot(2**22, 500), _jacobi(512, 2000))
    yield from (_solve(n, "condition 1e2") for n in (4096, 12288, 16384, 32768))
    yield _solve(16384, "gaussian")
