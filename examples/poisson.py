"""Solves -laplace(u) = f on the unit square with a stencil kernel inside `jk.fixed_point`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from timing import ON_GPU, print_times

import jaxkern as jk

# u is 0 outside the grid. `load` is f times the squared spacing.
SOURCE = """
template <class T>
__global__ void jacobi(const T* u, const T* load, T* next, int n) {
  const int i = blockIdx.y * blockDim.y + threadIdx.y, j = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n || j >= n) return;
  const auto at = [&](int i, int j) { return min(i, j) < 0 || max(i, j) == n ? 0 : u[i * n + j]; };
  const T around = at(i - 1, j) + at(i + 1, j) + at(i, j - 1) + at(i, j + 1);
  next[i * n + j] = (load[i * n + j] + around) / 4;
}
"""


def plain_jacobi(u: jax.Array, load: jax.Array) -> jax.Array:
    u = jnp.pad(u, 1)
    return (load + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4


jacobi = jk.Module(SOURCE).kernel(
    "jacobi<T>",
    "u(n,n), load(n,n) -> next(n,n)",
    grid=lambda d: (jk.cdiv(d.n, 32), jk.cdiv(d.n, 8)),
    block=(32, 8),
    reference=plain_jacobi,
)


def solve(step: Callable[..., jax.Array], f: jax.Array) -> Any:
    load = f / (len(f) + 1) ** 2
    return jk.fixed_point(step, jnp.zeros_like(f), load, tol=2e-7, max_steps=50_000)


def main() -> tuple[float, float]:
    n = 96 if ON_GPU else 24
    wave = jnp.sin(jnp.pi * jnp.arange(1, n + 1) / (n + 1))
    exact = jnp.outer(wave, wave)
    f = 2 * jnp.pi**2 * exact
    ours, plain = (jax.jit(functools.partial(solve, step)) for step in (jacobi, plain_jacobi))
    print(jk.explain(ours, f))
    solution = ours(f)
    error = float(jnp.abs(solution.value - exact).max())
    print(f"{n} x {n}: {solution.steps} steps, converged: {solution.converged}, error {error:.1e}")

    # u is linear in f, so its maximum, which is 1, has derivative 1 in a factor that scales f.
    slope = float(jax.jit(jax.grad(lambda factor: ours(factor * f).value.max()))(1.0))
    print(f"the peak's derivative in the load's strength is {slope:.3f}")
    print_times("the solve", ours, plain, f)
    return error, slope


if __name__ == "__main__":
    main()
