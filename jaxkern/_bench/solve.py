"""Workloads for `fixed_point` and `solve`."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

import jaxkern as jk
from jaxkern._bench.workload import Workload, f32, f64, normal, with_command_buffer_loops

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

_State = tuple[jax.Array, jax.Array, jax.Array | int]  # The iterate, its last change and the steps.


def _jacobi(n: int, steps: int) -> Workload:
    grid = jk.cdiv(n, 128), jk.cdiv(n, 8)
    kernel = jk.Module(_JACOBI).kernel(
        "jacobi", "x(n,n), b(n,n) -> y(n,n)", grid=grid, block=(128, 8)
    )

    def ours(b: jax.Array) -> jax.Array:
        return jk.fixed_point(kernel, b, b, tol=0, max_steps=steps).value

    def plain(b: jax.Array) -> jax.Array:
        def step(state: _State) -> _State:
            previous, _, count = state
            x = (b + sum(jnp.roll(previous, k, axis) for k in (1, -1) for axis in (0, 1))) / 4.001
            return x, jnp.abs(x - previous).max(), count + 1

        initial: _State = b, f32(1), 0
        return lax.while_loop(lambda s: (s[1] > 0) & (s[2] < steps), step, initial)[0]

    return Workload(
        op="fixed_point",
        mode="jacobi",
        shape=(n, n, steps),
        dtype=f32,
        ours=ours,
        plain=[plain, with_command_buffer_loops(plain)],
        arguments=lambda: (normal((n, n), f32),),
        tolerance=1e-3,
        has_floor=False,
    )


def _solve(n: int, mode: str) -> Workload:
    def arguments() -> tuple[jax.Array, ...]:
        if mode == "gaussian":
            return normal((n, n), f64), normal((n,), f64)
        left, right = (jnp.linalg.qr(normal((n, n), f32))[0] for _ in range(2))
        matrix = (left * jnp.geomspace(1, 1e-2, n, dtype=f32)) @ right.T
        return matrix.astype(f64), normal((n,), f64)

    return Workload(
        op="solve",
        mode=mode,
        shape=(n, n),
        dtype=f64,
        ours=lambda a, b: jk.solve(a, b).value,
        plain=[jnp.linalg.solve],
        arguments=arguments,
        tolerance=1e-7,
        has_floor=False,
    )


def workloads(on_gpu: bool) -> Iterator[Workload]:
    if on_gpu:
        yield _jacobi(512, 2000)
        yield from (_solve(n, "condition 1e2") for n in (4096, 12288, 16384, 32768))
        yield _solve(16384, "gaussian")
