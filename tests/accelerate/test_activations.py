"""Activations between matmuls, which the gradient recomputes."""

import jax
import jax.numpy as jnp
import pytest
from support.accelerated import assert_same, rewrites
from support.spellings import Draw

import jaxkern as jk

ARGS = Draw(0).normal(5, 4), Draw(1).normal(4, 7), Draw(2).normal(7)
LAYERS = {
    "with a bias": lambda x, w, b: jax.nn.gelu(x @ w + b) @ w.T,
    "exact": lambda x, w, b: jax.nn.gelu(x @ w, approximate=False) @ w.T,
    "gated": lambda x, w, b: (jax.nn.gelu(x @ w) * (x @ w[::-1])) @ w.T,
    "gated and stacked": lambda x, w, b: (
        (jax.nn.gelu((h := jnp.einsum("td,ndh->tnh", x, jnp.stack([w, w[::-1]])))[:, 0]) * h[:, 1])
        @ w.T
    ),
}
OTHERS = {
    "plain tanh": lambda x, w, b: jnp.tanh(x @ w) @ w.T,
    "no matmul after": lambda x, w, b: jax.nn.gelu(x @ w).sum(0),
    "no matmul before": lambda x, w, b: jax.nn.gelu(jnp.sin(x @ w)) @ w.T,
    "exact, of halves": lambda x, w, b: (
        (jax.nn.gelu((h := x @ w)[:, :3], False) * h[:, 4:]) @ w.T[:3]
    ),
    "in a checkpoint": jax.checkpoint(LAYERS["exact"]),
}


def saved_activations(fn):
    _, pull = jax.vjp(fn, *ARGS)
    return sum(x.size // 35 * (x.shape[:1] == (5,)) for x in jax.tree.leaves(pull))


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
