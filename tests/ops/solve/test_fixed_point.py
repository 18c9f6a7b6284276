"""Fixed-point iteration, as a CUDA graph and as a plain loop."""

import glob
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.helpers import ON_GPU, collectives, kernel_calls

import jaxkern as jk
from jaxkern._primitive import compat
from jaxkern.testing._compare import assert_close

rng = np.random.default_rng
module = jk.Module("""
template <class T>
__global__ void relax(const T* x, const T* b, T* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = T(0.3f) * (sin(x[(i + 1) % n]) + x[(i + n - 1) % n]) + b[i];
}
__global__ void gather(const float* x, float* y, int n) {
  if (threadIdx.x < n) atomicAdd(y + threadIdx.x / 2, 0.25f * x[threadIdx.x] + 1);
}
__global__ void blend(const float* x, const float* b, float* y) {
  const float2 v = ((const float2*)x)[threadIdx.x], w = ((const float2*)b)[threadIdx.x];
  ((float2*)y)[threadIdx.x] = {v.y / 2 + w.x, v.x / 2 + w.y};
}
""")


def plain_relax(x, b):
    return 0.3 * (jnp.sin(jnp.roll(x, -1, -1)) + jnp.roll(x, 1, -1)) + b


relax = module.kernel(
    "relax<T>",
    "x(n), b(n) -> y(n)",
    grid=lambda d: jk.cdiv(d.n, 64),
    block=64,
    reference=plain_relax,
)
gather = module.kernel("gather", "x(n) -> y(n)", grid=1, block=64, zeroed=("y",))
blend = module.kernel("blend", "x(38), b(38) -> y(38)", grid=1, block=19)
damped = jk.elementwise("template <class T> __device__ T f(T x, T a) { return a * cos(x); }", "f")


def by_python(step, x, *params, steps):
    step = jax.jit(step)
    for _ in range(steps):
        before, x = jax.device_get((x, step(x, *params)))
    pairs = zip(jax.tree.leaves(before), jax.tree.leaves(x), strict=True)
    return x, max(np.abs(np.float64(old) - np.float64(new)).max() for old, new in pairs)


def assert_same_iteration(found, step, x, *params, tol, max_steps=1000):
    """It stops where the plain loop does, and has the value of that many steps."""

    def in_a_plain_loop(*args):
        return lax.optimization_barrier(step(*args))

    plain = jk.fixed_point(in_a_plain_loop, x, *params, tol=tol, max_steps=max_steps)
    assert (found.steps, found.converged) == (plain.steps, plain.converged)
    value, residual = by_python(step, x, *params, steps=int(found.steps))
    assert_close(found.residual, residual, 1e-2 * (found.residual > 0))
    assert_close(found.value, value, 1e-6)


STEPS = {
    "a kernel": (relax, lambda b: b),
    "three kinds of kernel": (
        lambda x, b: damped(jk.rms_norm(relax(x, 2 * b).reshape(1, -1), eps=9.0)[0], 0.8),
        lambda b: b,
    ),
    "a zeroed output": (lambda x, b: gather(x), lambda b: b),
    "vectors from a slice": (lambda x, b: blend(x, b[1:39]), lambda b: b[:38]),
    "leaves that swap": (lambda s, b: (relax(s[1], b), s[0], b), lambda b: (b, -b, 0 * b)),
    "a fused function": (
        jk.fuse(lambda s, b: {"x": jnp.tanh(s["x"] @ b / 99 * b + 1)}),
        lambda b: {"x": b},
    ),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("limits", [{"tol": 1e-3}, {"tol": 0, "max_steps": 3}], ids=str)
def test_kernels_iterate_as_a_python_loop_does(name, limits):
    (step, start), b = STEPS[name], jnp.asarray(rng(0).normal(size=40), jnp.float32)

    def solve(b):
        return jk.fixed_point(step, start(b), b, **limits)

    compiled = jax.jit(solve).lower(b).compile()
    assert ("fixed_point_fwd" in kernel_calls(compiled.as_text())) == ON_GPU
    assert (
        "one CUDA graph" if ON_GPU else "lax.while_loop, because a CUDA graph needs a GPU"
    ) in jk.explain(solve, b)
    for _ in range(2):
        assert_same_iteration(compiled(b), step, start(b), b, **limits)


@pytest.mark.parametrize(("dtype", "n"), [("bfloat16", 3), ("float32", 70_001), ("float64", 2049)])
def test_each_item_stops_on_its_own(dtype, n):
    with jax.enable_x64(dtype == "float64"):
        x, strengths = (
            jnp.asarray(rng(0).random(n), dtype),
            jnp.asarray([0, 0.5, 0.9, 1.5, np.nan], dtype),
        )
        solve = partial(jk.fixed_point, damped, x, tol=4e-3 if n == 3 else 1e-5, max_steps=50)
        found = jax.device_get(jax.jit(jax.vmap(solve))(strengths))
        for i in range(4):
            own = jax.tree.map(lambda leaf, i=i: leaf[i], found)
            assert_same_iteration(own, damped, x, strengths[i], **solve.keywords)
    assert found.converged.tolist() == [True, True, True, False, False]
    assert (found.steps[3:].tolist(), found.residual[4]) == ([50, 1], np.inf)


@pytest.mark.parametrize("by_kernels", [False, True])
def test_converged_means_near_the_solution(by_kernels):
    affine = jk.elementwise(
        "__device__ float f(float x, float a, float b) { return a*x + b; }", "f"
    )
    step = affine if by_kernels else lambda x, a, b: a * x + b
    rates = np.float32([0, 0.5, -0.9, 0.9, 0.99, 0.999, 0.9999])

    def solve(rate, solution):
        return jk.fixed_point(step, 0.0, rate, solution * (1 - rate), tol=1e-4, max_steps=5000)

    for solution in 0.005, 1, 300:
        found = jax.jit(jax.vmap(solve, (0, None)))(rates, solution)
        is_near = np.abs(found.value - solution) <= 2e-4 * (1 + solution)
        assert found.converged[:5].all() and (is_near | ~found.converged).all()


def test_a_repeated_eager_call_sees_a_changed_constant():
    offset = [1.0]

    def step(x):
        return x / 2 + offset[0]

    for offset[0] in 1.0, 3.0:
        assert_close(jk.fixed_point(step, 0.0).value, 2 * offset[0], 1e-5)


def test_any_other_step_is_a_while_loop():
    def solve(b):
        return jk.fixed_point(lambda x, b: relax(x, b) / 2, b, b)

    assert "lax.while_loop, because the step needs XLA for div" in jk.explain(solve, jnp.ones(4))
    assert solve(jnp.ones(4)).converged
    assert_close(jk.fixed_point(lambda z: z / 2 + 1j, 0j).value, 2j, 1e-5)
    assert not jk.fixed_point(lambda x: x * x, 2.0).converged
    assert jk.fixed_point(damped, 2.0, 0.5, max_steps=0).value == 2


@pytest.mark.parametrize("step", [relax, plain_relax], ids=["a kernel", "plain JAX"])
def test_derivatives_are_those_of_the_unrolled_iteration(step):
    def ours(b, scale):
        return jk.fixed_point(lambda x, b: step(x, b * scale), jnp.zeros(6), b).value

    def unrolled(b, scale):
        return lax.fori_loop(0, 60, lambda _, x: plain_relax(x, b * scale), jnp.zeros_like(b))

    transforms = ["jvp", "grad", "vmap_of_grad", "hessian", "grad_of_grad", "shard_map"]
    jk.testing.check(
        ours,
        np.float32(rng(0).normal(size=6)),
        np.float32(0.7),
        reference=unrolled,
        transforms=transforms,
    )


def test_a_tiny_cotangent_and_a_derivative_that_does_not_converge():
    def solve(b, start, rate):
        return jk.fixed_point(lambda x: rate * x + b, start, max_steps=300).value

    assert_close(jax.grad(lambda b: 1e-20 * solve(b, 0.0, 0.9))(1.0), 1e-19, 1e-4)
    assert jax.grad(solve, 1)(1.0, 0.0, 0.9) == 0
    assert np.isnan(jax.grad(solve)(1.0, -1.0, 2.0))


def test_the_gradients_memory_does_not_grow_with_the_steps():
    def shapes(max_steps):
        loss = lambda b: jk.fixed_point(relax, b, b, max_steps=max_steps).value.sum()  # noqa: E731
        return (
            jax.jit(jax.grad(loss))
            .lower(jnp.ones(999))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert shapes(100) == shapes(100_000)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    "step", [damped, lambda x, a: a * jnp.cos(x)], ids=["a kernel", "plain JAX"]
)
def test_a_sharded_state_is_not_gathered(kind, step):
    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu"))
    x = jax.device_put(np.zeros(8, np.float32), NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda x: jk.fixed_point(step, x, 1.0).value).lower(x).compile()
        assert_close(compiled(x), np.full(8, 0.739085), 1e-5)
    assert set(collectives(compiled.as_text())) == {"all-reduce"}


@pytest.mark.gpu
def test_a_profile_shows_no_return_to_the_host(tmp_path):
    b = jnp.ones(64)
    run = jax.jit(lambda b: jk.fixed_point(damped, b, 1.5 * b, max_steps=500)).lower(b).compile()
    jax.block_until_ready(run(b))
    with jax.profiler.trace(str(tmp_path)):
        found = jax.block_until_ready(run(b))
    (path,) = glob.glob(f"{tmp_path}/**/*.xplane.pb", recursive=True)
    planes = jax.profiler.ProfileData.from_file(path).planes
    names = [event.name for plane in planes for line in plane.lines for event in line.events]
    assert found.steps == 500
    assert any("GraphLaunch" in name or "fixed_point" in name for name in names)
    assert not [name for name in names if "MemcpyD2H" in name or "DtoH" in name]


@pytest.mark.on_cpu
@pytest.mark.parametrize("max_steps", [3, 16, 1000])
def test_a_cheap_step_is_unrolled_on_a_gpu_and_stops_where_the_loop_does(max_steps, monkeypatch):
    def solve_on(platform, step):
        monkeypatch.setattr(compat, "platform_of", lambda *_: platform)
        solve = jax.jit(lambda b: jk.fixed_point(lambda *x: step(*x), b, b, max_steps=max_steps))
        b = np.float32(rng(0).normal(size=9))
        return solve(b), solve.lower(b).as_text().count("stablehlo.while")

    (unrolled, loops), (looped, more_loops) = (solve_on(x, plain_relax) for x in ("cuda", "cpu"))
    assert loops < more_loops and unrolled.steps == looped.steps
    assert_close(unrolled.value, looped.value, 1e-6)
    assert solve_on("cuda", lambda x, b: plain_relax(jnp.sort(x), b))[1] == more_loops
