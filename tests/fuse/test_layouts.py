"""How items are spread over threads, what that costs in memory, and how the code grows."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.fused import laid_out, run_fused
from support.helpers import ON_GPU, needs_nvrtc

import jaxkern as jk
from jaxkern._fuse import cost, importer, ir, kernel
from jaxkern._fuse.kernel import Kernel
from jaxkern._fuse.layout import Layout
from jaxkern._jit import nvrtc
from jaxkern.testing._compare import assert_close
from jaxkern.testing._transforms import pullback


def normal(*shape):
    return np.float32(np.random.default_rng(len(shape)).normal(size=shape))


def graph_of(f, *shapes):
    types = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return importer.graph_of(jax.make_jaxpr(f)(*types))[0]


def recurrence(inputs, weights):
    def step(state, x):
        state = jnp.tanh(state @ weights / len(weights) ** 0.5 + x)
        return state, state

    return lax.scan(step, inputs[0], inputs)[1]


def with_gradients(f, in_axes):
    batched = jax.vmap(f, in_axes)
    return lambda *args: (batched(*args), pullback(batched)(*args))


@pytest.mark.quick(3)
@pytest.mark.parametrize("order", ["forward", "reversed"])
@pytest.mark.parametrize(
    ("lanes", "width"), [(1, 13), (2, 9), (8, 24), (32, 12), (32, 70), (96, 20), (128, 64)]
)
def test_shared_weights_over_several_rounds(lanes, width, order, monkeypatch):
    monkeypatch.setattr(kernel, "_PERSISTENT_THREADS", 2 * max(lanes, 32))
    args = normal(5 + 128 // lanes, 19, width), normal(width, width)
    with laid_out(Layout.of(lanes), order):
        found = run_fused(with_gradients(jk.fuse(recurrence), (0, None)), *args)
        assert_close(found, jax.jit(with_gradients(recurrence, (0, None)))(*args), 1e-4)


@pytest.mark.quick(2)
@pytest.mark.parametrize("order", ["forward", "reversed"])
@pytest.mark.parametrize("items", [5, 64, 171])
def test_a_warp_writes_its_threads_outputs_together(items, order):
    def several(x):
        return jnp.sin(x), x[:3] > 0, x[:4].astype(jnp.bfloat16), jnp.outer(x, x), x.sum()

    x = normal(items, 8)
    with laid_out("thread", order):
        found = run_fused(jax.vmap(jk.fuse(several)), x)
    assert_close(found, jax.jit(jax.vmap(several))(x), 1e-5)


@pytest.mark.quick(1)
@pytest.mark.parametrize("layout", ["chosen", "warp", Layout.of(256)], ids=str)
def test_a_state_of_8192_numbers(layout):
    def diffuse(field, rate):
        def step(_, u):
            u += rate * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 1) - 2 * u)
            return u / jnp.sqrt(jnp.mean(u * u))

        return lax.fori_loop(0, 3, step, field)

    args = normal(2, 64, 128), np.float32(0.1)
    with laid_out(layout):
        found = run_fused(with_gradients(jk.fuse(diffuse), (0, None)), *args)
    assert_close(found, jax.jit(with_gradients(diffuse, (0, None)))(*args), 1e-4)


@pytest.mark.parametrize("choice", ["kernel", "auto"])
def test_the_gradient_of_shared_weights_takes_no_memory_for_each_item(choice):
    def loss(inputs, weights):
        return jax.vmap(jk.fuse(recurrence), (0, None))(inputs, weights).sum()

    types = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(10**5, 2, 48), (48, 48)]]
    with jk.implementation(choice):
        text = jax.jit(jax.grad(loss, 1)).lower(*types).as_text()
    sizes = [
        np.prod(list(map(int, x.split("x")))) for x in re.findall(r"tensor<([\dx]+)xf32", text)
    ]
    assert max(sizes) <= types[0].size


@pytest.mark.quick(1)
@pytest.mark.parametrize("choice", ["kernel", "auto"])
def test_weights_that_only_some_items_share(choice):
    def nested(f):
        inner = jax.vmap(f, (0, None))
        each = jax.vmap(jax.grad(lambda x, w: inner(x, w).sum(), 1), (0, None))
        both = with_gradients(inner, 0)
        return lambda x, w: (each(x, w[0]), both(x, w))

    args = normal(2, 3, 4, 48), normal(2, 48, 48)
    with laid_out("chosen"), jk.implementation(choice):
        found = jax.jit(nested(jk.fuse(recurrence)))(*args)
        assert_close(found, jax.jit(nested(recurrence))(*args), 1e-4)


@needs_nvrtc
def test_a_gpu_keeps_what_a_reversed_scan_stores_in_a_threads_own_memory():
    """NVRTC drops these stores if it can see the constant in their index."""

    def backward(x):
        return lax.scan(lambda total, row: (total * row + 1,) * 2, x[0], x, reverse=True)[1].T

    program = Kernel.of("backward", graph_of(backward, (33, 2)), Layout.of(1)).plan([(4,)]).program
    assert nvrtc.ptx_compiler().compile(program).ptx.count("st.global") == 66


def test_the_layout_follows_the_size_and_the_number_of_items():
    def lanes(width, items):
        return cost.choose_layout(
            graph_of(recurrence, (500, width), (width, width)), items
        ).layout.lanes

    assert lanes(3, 10**5) == 1 < lanes(24, 4096) <= 32 < lanes(96, 200)


def test_one_large_matmul_is_left_to_xla():
    function = graph_of(jnp.matmul, (512, 512), (512, 512))
    fused = cost.fused_cycles(function, cost.choose_layout(function, 2).layout, 2)
    assert fused > cost.xla_cycles(function, 2)
    with jk.implementation("auto"):
        assert "plain JAX, because" in jk.explain(jk.fuse(jnp.matmul), *normal(2, 512, 512))


@pytest.mark.on_cpu
@pytest.mark.parametrize(
    ("f", "shape", "expected"),
    [
        (jnp.linalg.inv, (99, 4, 4), "jaxkern_fuse_fwd on cpu"),
        (jnp.linalg.cholesky, (2, 24, 24), "because on a CPU, LAPACK is faster"),
        (jnp.sin, (99, 4, 4), "because on a CPU, XLA runs many items at once"),
    ],
)
def test_a_cpu_fuses_only_small_linear_algebra(f, shape, expected):
    with jk.implementation("auto"):
        assert expected in jk.explain(jax.vmap(jk.fuse(f)), jnp.asarray(normal(*shape)))


def test_explain_names_the_layout():
    text = jk.explain(jax.vmap(jk.fuse(recurrence), (0, None)), normal(99, 50, 96), normal(96, 96))
    expected = r"a block of \d+ threads" if ON_GPU else "a thread"
    assert re.search(f"jaxkern_fuse_fwd on \\w+ with {expected} for each item, because", text)


CHAINS = {
    "matmuls": lambda x: x @ x.T,
    "squares": lambda x: x * x + x,
    "views": lambda x: x.T.reshape(20, 20)[::-1].reshape(40, 10).T.reshape(20, 20),
    "stencils": lambda x: jnp.roll(x, 1, 0) + jnp.roll(x, 1, 1),
}


@pytest.mark.quick(4)
@pytest.mark.parametrize("lanes", [1, 32])
@pytest.mark.parametrize("name", CHAINS)
def test_code_and_work_grow_with_the_length_of_a_chain(name, lanes):
    def work(block):
        loops = [s for s in block if isinstance(s, ir.Nested)]
        return len(block) + sum(getattr(s, "count", 1) * work(s.body) for s in loops)

    def work_of(length):
        chain = functools.partial(functools.reduce, lambda x, _: CHAINS[name](x), range(length))
        layout = Layout(lanes, max_replicated=8, max_unrolled=16)
        return work(Kernel.of("chain", graph_of(chain, (20, 20)), layout).code.body)

    assert work_of(64) < 6 * work_of(16)


def test_a_long_chain_does_not_recurse():
    def chain(x):
        for _ in range(1100):
            x = lax.rev(x, [0]) + 1
        return x

    np.testing.assert_array_equal(run_fused(jk.fuse(chain), jnp.arange(99)), np.arange(99) + 1100)


def test_an_update_of_a_large_carry_copies_nothing():
    def fill(table):
        def step(i, table):
            return lax.cond(i % 3 > 0, lambda t: t.at[i].set(t[i - 1] + 1), lambda t: t, table)

        return lax.fori_loop(1, 999, step, table)

    body = Kernel.of("fill", graph_of(fill, (1000, 50)), Layout.of(1)).code.body
    (steps,) = (statement for statement in body if getattr(statement, "count", 0) == 998)
    assert not any(isinstance(statement, ir.Loop) for statement in ir.walk(steps.body))
