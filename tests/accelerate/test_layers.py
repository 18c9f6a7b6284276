"""Layers for few rows, each of which becomes one call of `linear`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support import emulation
from support.accelerated import assert_same, rewrites, with_gradients
from support.attention import normal
from support.helpers import all_kernel_calls, exactly

import jaxkern as jk
from jaxkern.testing._compare import assert_close

HANDLERS = "few_rows"
path = emulation.path
SHAPES = {"x": (2, 3, 16), "norm": 16, "a": (16, 24), "b": (16, 24), "out": (24, 16), "bias": 24}
SHAPES |= {"heads": (16, 2, 8), "from_heads": (2, 8, 16), "by_head": (2, 16, 8), "square": (16, 16)}


def norm(x, w):
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (w * (wide / jnp.sqrt((wide**2).mean(-1, keepdims=True) + 0.1))).astype(x.dtype)


def mlp(p, activation):
    h = norm(p["x"], p["norm"])
    return p["x"] + activation(h @ p["a"], h @ p["b"]) @ p["out"]


def projections(p):
    h = nn.RMSNorm().apply({"params": {"scale": p["norm"]}}, p["x"])
    return jnp.einsum("btd,dnh->btnh", h, p["heads"]), h @ p["a"], h @ p["b"]


# Each function, its launches, and whether any arithmetic is left beside them.
LAYERS = {
    "SwiGLU": (lambda p: mlp(p, lambda a, b: jax.nn.silu(a) * b), 2, False),
    "GeGLU, the other way round": (lambda p: mlp(p, lambda a, b: a * jax.nn.gelu(b)), 2, False),
    "projections": (projections, 1, False),
    "a bias": (lambda p: jax.nn.gelu(p["x"] @ p["a"] + p["bias"], False), 1, False),
    "transposed": (lambda p: jnp.einsum("od,btd->obt", p["out"], p["x"]), 1, False),
    "from heads": (
        lambda p: jnp.einsum("btnh,nhd->btd", p["x"].reshape(2, 3, 2, 8), p["from_heads"]) + p["x"],
        1,
        False,
    ),
    "a gate that is used again": (
        lambda p: mlp(p, lambda a, b: jnp.tanh(a) * b + a.sum()),
        2,
        True,
    ),
    "a norm that is used again": (
        lambda p: (h := norm(p["x"], p["norm"])) @ p["square"] + h,
        1,
        True,
    ),
    "a norm along another axis": (
        lambda p: jnp.einsum("dn,do->no", norm(p["square"] + 1, p["norm"]), p["a"]),
        1,
        True,
    ),
    "doubled": (lambda p: (h := p["x"] @ p["a"]) + h, 1, False),
    "four matmuls": (lambda p: [p["x"] @ p[name] for name in ("a", "b", "square", "a")], 2, False),
}
OTHERS = {
    "a weight that is computed": lambda p: (p["x"] + 1) @ (2 * p["a"]),
    "a weight that must be reordered": lambda p: jnp.einsum(
        "btd,ndh->btnh", p["x"] + 1, p["by_head"]
    ),
    "a wide result": lambda p: jnp.matmul(p["x"], p["a"], preferred_element_type=jnp.float32),
    "many rows": lambda p: jnp.tile(p["x"], (20, 1, 1)) @ p["a"],
    "a batch of weights": lambda p: jnp.einsum("btd,bdh->bth", p["x"], p["by_head"]),
}


def parameters():
    shapes = {name: (n,) if isinstance(n, int) else n for name, n in SHAPES.items()}
    return {
        name: jnp.bfloat16(normal(*n, seed=i) / 2) for i, (name, n) in enumerate(shapes.items())
    }


@pytest.mark.quick(4)
@pytest.mark.parametrize("path", emulation.CARD_NAMES[:1], indirect=True)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_in_its_neighbours(name, path):
    (fn, launches, has_rest), p = LAYERS[name], parameters()
    compiled = jax.jit(jk.accelerate(fn)).lower(p).compile()
    assert all_kernel_calls(compiled.as_text())["few_rows"] == launches
    text = jax.jit(jk.accelerate(fn, skip=["norm"])).lower(p).as_text()
    assert has_rest == any(f"stablehlo.{op} " in text for op in ("add", "multiply", "divide"))
    assert_close(compiled(p), exactly(fn, p), 2**-5)


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", LAYERS)
def test_the_gradient_is_the_same(name):
    fn, p = LAYERS[name][0], parameters()
    assert "linear" in rewrites(fn, p)
    assert_close(with_gradients(jk.accelerate(fn))(p), with_gradients(fn)(p), 2**-3)


@pytest.mark.parametrize("name", OTHERS)
def test_what_the_kernel_cannot_read_in_place_is_left_alone(name):
    assert not rewrites(OTHERS[name], parameters())


def test_a_sum_between_two_norms_joins_the_second():
    def block(x, y, w):
        total = x + norm(y, w)
        return nn.RMSNorm().apply({"params": {"scale": w}}, total) * total

    args = normal(3, 16), normal(3, 16, seed=1), normal(16, seed=2)
    assert rewrites(block, *args) == ["rms_norm", "add_rms_norm"]
    assert_same(block, *args)
