"""Derived gradients at sizes that need checkpoints, a counted stack, or sums on the chip."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.helpers import needs_nvrtc

import jaxkern as jk
from jaxkern._custom.autodiff import accumulation
from jaxkern.testing._compare import assert_close, in_float64
from jaxkern.testing._transforms import pullback

pytestmark = needs_nvrtc
LANES = 32


def kernel_of(body, **options):
    head = "__global__ void k(const float* x, float* y, int n)"
    module = jk.Module(f"{head} {{\nconst int i = threadIdx.x;\n{body}\n}}")
    return module.kernel("k", f"x(n, {LANES}) -> y(n, {LANES})", grid=1, block=LANES, **options)


def steps(count):
    return np.float32(np.random.default_rng(0).normal(size=(count, LANES)))


def recurrence(step):
    return lambda x: lax.scan(lambda s, v: (step(s, v),) * 2, jnp.zeros_like(x[0]), x)[1]


def check(kernel, twin, *args):
    assert_close(pullback(kernel)(*args), in_float64(pullback(twin), *args), 1e-4)
    return kernel.inspect(*args).gradient_source


IN_A_REGISTER = """float s = 0;
    for (int t = 0; t < n; ++t) y[t * 32 + i] = s = tanhf(0.9f * s + x[t * 32 + i]);"""
IN_SHARED_MEMORY = """__shared__ float s[32];
    s[i] = 0;
    for (int t = 0; t < n; ++t) {
      __syncthreads();
      const float next = tanhf(0.5f * s[i] + 0.4f * s[(i + 1) % 32] + x[t * 32 + i]);
      __syncthreads();
      y[t * 32 + i] = s[i] = next;
    }"""


@pytest.mark.quick(2)
@pytest.mark.parametrize("count", [20_000, 257, 1, 256])
def test_a_recurrence_of_any_length(count):
    twin = recurrence(lambda s, v: jnp.tanh(0.9 * s + v))
    assert "until_checkpoint" in check(kernel_of(IN_A_REGISTER), twin, steps(count))


def test_a_state_in_shared_memory():
    twin = recurrence(lambda s, v: jnp.tanh(0.5 * s + 0.4 * jnp.roll(s, -1) + v))
    assert "push_array" in check(kernel_of(IN_SHARED_MEMORY), twin, steps(1500))


def test_nested_loops_whose_lengths_differ_by_thread():
    body = """float s = 0;
        for (int t = 0; t < n; ++t) {
          for (int k = 0; k <= (t + i) % 3; ++k) s = sinf(0.8f * s + x[t * 32 + i]);
          y[t * 32 + i] = s;
        }"""

    def twin(x):
        def step(s, item):
            for k in range(3):
                s = jnp.where(k <= (item[0] + np.arange(LANES)) % 3, jnp.sin(0.8 * s + item[1]), s)
            return s, s

        return lax.scan(step, jnp.zeros_like(x[0]), (np.arange(len(x)), x))[1]

    check(kernel_of(body), twin, steps(700))


THROUGH_GLOBAL_MEMORY = """float* own = y + i;
    own[0] = x[i];
    for (int t = 1; t < n; ++t) own[t * 32] = tanhf(0.9f * own[(t - 1) * 32] + x[t * 32 + i]);"""


def test_a_loop_that_cannot_run_again_has_its_stack_counted():
    def twin(x):
        later = lax.scan(lambda s, v: (jnp.tanh(0.9 * s + v),) * 2, x[0], x[1:])[1]
        return jnp.concatenate([x[:1], later])

    kernel = kernel_of(THROUGH_GLOBAL_MEMORY)
    assert "stack_words" in check(kernel, twin, steps(5000))


@pytest.mark.parametrize("blocks", [16, 21])
def test_a_weight_that_every_block_reads_is_summed_on_the_chip(blocks, monkeypatch):
    monkeypatch.setattr(accumulation, "_RESIDENT_THREADS", 4 * 64)
    monkeypatch.setattr(accumulation, "_LAUNCH_PER_COPY", 8)
    source = """__global__ void k(const float* x, const float* w, float* y, int b, int n) {
          __shared__ float row[64];
          const int i = threadIdx.x, at = (blockIdx.y * gridDim.x + blockIdx.x) * n + i;
          if (i < n) row[i] = x[at] * w[i];
          __syncthreads();
          if (i < n) y[at] = row[i] * row[n - 1 - i];
        }"""
    kernel = jk.Module(source).kernel(
        "k", "x(2, b, n), w(n) -> y(2, b, n)", grid=lambda d: (d.b, 2), block=64
    )
    x = steps(2 * blocks).reshape(2, blocks, LANES)
    assert "add_array" in check(kernel, lambda x, w: x * w * (x * w)[..., ::-1], x, x[0, 0])
    batch = jax.vmap(lambda x: pullback(kernel)(x, x[0, 0]))(np.stack([x, 2 * x]))
    assert_close(jax.tree.map(lambda g: g[1], batch), pullback(kernel)(2 * x, 2 * x[0, 0]), 1e-5)
