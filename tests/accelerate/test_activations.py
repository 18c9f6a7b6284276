"""Activations between matmuls, which the gradient recomputes."""

import jax
import jax.numpy as jnp
import pytest
from support import emulation
from support.accelerated import assert_same, rewrites
from support.helpers import all_kernel_calls, compiled_text
from support.spellings import Draw

import jaxkern as jk

HANDLERS = "experts"
path = emulation.path
ARGS = Draw(0).normal(5, 4), Draw(1).normal(4, 7), Draw(2).normal(7)
LAYERS = {
    "with a bias": lambda x, w, b: jax.nn.gelu(x @ w + b) @ w.T,
    "exact": lambda x, w, b: jax.nn.gelu(x @ w, approximate=False) @ w.T,
    "gated": lambda x, w, b: (jax.nn.gelu(x @ w) * (x @ w[::-1])) @ w.T,
}
OTHERS = {
    "plain tanh": lambda x, w, b: jnp.tanh(x @ w) @ w.T,
    "no matmul after": lambda x, w, b: jax.nn.gelu(x @ w).sum(0),
    "no matmul before": lambda x, w, b: jax.nn.gelu(jnp.sin(x @ w)) @ w.T,
    "not halves": lambda x, w, b: (jax.nn.gelu((h := x @ w)[:, :3]) * h[:, 4:]) @ w.T[:3],
    "in a checkpoint": jax.checkpoint(LAYERS["exact"]),
}


def saved_activations(fn):
    _, pull = jax.vjp(fn, *ARGS)
    return sum(x.shape == (5, 7) for x in jax.tree.leaves(pull))


@pytest.mark.parametrize("name", LAYERS)
def test_only_the_matmuls_inputs_and_results_are_saved(name):
    fn = LAYERS[name]
    assert rewrites(fn, *ARGS) == ["checkpoint"]
    assert saved_activations(jk.accelerate(fn)) == 2 + ("gated" in name) < saved_activations(fn)
    assert_same(fn, *ARGS)
    assert not rewrites(fn, *ARGS, skip=["activation"])


@pytest.mark.parametrize("name", OTHERS)
def test_what_would_gain_nothing_is_left_alone(name):
    assert not rewrites(OTHERS[name], *ARGS)


HALVES = {
    "stacked": lambda x, w: jax.nn.gelu((h := jnp.einsum("td,dnh->tnh", x, w))[:, 1]) * h[:, 0],
    "sliced": lambda x, w: jax.nn.gelu((h := x @ w.reshape(4, 32))[:, :16], False) * h[:, 16:],
    "split": lambda x, w: jnp.tanh((h := jnp.split(x @ w.reshape(4, 32), 2, 1))[0]) - h[1] ** 2,
}


@emulation.each_card
@pytest.mark.quick(3)
@pytest.mark.parametrize("name", HALVES)
def test_the_gradient_of_gate_and_up_in_one_array_is_one_kernel(name, path):
    fn, args = HALVES[name], (ARGS[0], Draw(1).normal(4, 2, 16))
    with jax.default_matmul_precision("highest"):
        assert rewrites(fn, *args) == ["gated"]
        assert_same(fn, *args)
    gradient = jax.grad(lambda *args: jk.accelerate(fn)(*args).sum())
    assert all_kernel_calls(compiled_text(gradient, *args)) == {"moe_activation_gradient": 1}
