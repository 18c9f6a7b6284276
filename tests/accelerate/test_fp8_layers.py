"""Which matmuls `accelerate(fn, precision="fp8")` converts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import fp8
from support.attention import normal

import jaxkern as jk


def model(p, x):
    q, k, v = jnp.split(x @ p["qkv"], 3, -1)
    x += jax.nn.softmax(q @ k.T) @ v @ p["out"].astype(x.dtype)
    gate, up = jnp.split(x @ p["up"], 2, -1)
    x += (jax.nn.silu(gate) * up) @ p["down"][0]
    x *= jax.lax.top_k(x @ p["router"], 1)[0]
    return x @ p["head"]


def lines(rows, width):
    sizes = {"qkv": 3, "out": 1, "up": 8, "router": 1, "head": 16}
    p = {name: jax.ShapeDtypeStruct((width, n * width), "bfloat16") for name, n in sizes.items()}
    p["down"] = jax.ShapeDtypeStruct((2, 4 * width, width), "bfloat16")
    p["out"] = p["out"].update(dtype="float32")
    fn = jk.accelerate(model, precision="fp8", skip=["attention"])
    with jk.implementation("auto"):
        return jk.explain(fn, p, jax.ShapeDtypeStruct((rows, width), "bfloat16"))


def test_layers_are_converted_and_the_rest_is_listed_with_its_reason():
    text = lines(4096, 4096)
    assert text.count("becomes linear in FP8") == 4
    for reason in "as in a router", "may be the output head", "does not multiply rows by one":
        assert reason in text


@pytest.mark.parametrize(("rows", "width"), [(256, 4096), (4096, 512)])
def test_small_layers_are_left_alone(rows, width):
    text = lines(rows, width)
    assert "in FP8" not in text and text.count("too small to gain") == 4


@pytest.mark.parametrize(("groups", "line"), [(2, "ragged_dot in FP8"), (64, "too small to gain")])
def test_experts_are_converted_if_each_has_enough_rows(groups, line):
    types = ((8192, 4096), "bfloat16"), ((groups, 4096, 4096), "bfloat16"), ((groups,), "int32")
    fn = jk.accelerate(jax.lax.ragged_dot, precision="fp8")
    with jk.implementation("auto"):
        assert line in jk.explain(fn, *(jax.ShapeDtypeStruct(*x) for x in types))


def test_a_weight_that_is_stored_as_fp8_is_not_rounded_again():
    x, codes = normal(5, 16, dtype="float32"), normal(16, 16, dtype="float8_e4m3fn")
    weight = jk.Quantized.from_parts("fp8", codes, np.float32([[3]]), dtype="float32")
    found = jk.accelerate(lambda x, w: x @ w, precision="fp8")(x, weight)
    fp8.assert_same_rounding([found], [fp8.rounded(x, 1, 128) @ np.float64(codes) * 3])


def test_a_gated_block_has_the_values_of_its_rounded_matmuls():
    shapes = (2, 5, 16), (16, 256), (128, 16)
    x, up, down = (normal(*shape, dtype="float32", seed=i) for i, shape in enumerate(shapes))

    def block(x, up, down):
        a, b = jnp.split(x @ up, 2, -1)
        return x + (jax.nn.silu(a) * b) @ down

    found = jk.accelerate(block, precision="fp8")(x, up, down)
    a, b = np.split(fp8.times_weight(x.reshape(-1, 16), up), 2, -1)
    expected = x + fp8.times_weight(a / (1 + np.exp(-a)) * b, down).reshape(x.shape)
    fp8.assert_same_rounding([found], [expected])
