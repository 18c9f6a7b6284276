import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from support.accelerated import rewrites
from support.spellings import Draw

import jaxkern as jk
from jaxkern._accelerate import quantize_weights
from jaxkern.testing._compare import assert_close

pytestmark = pytest.mark.on_cpu

X = Draw(0).normal(3, 20)
IDS = np.int32([[0, 2], [1, 0], [2, 1]])


@pytest.fixture(autouse=True)
def small_weights(monkeypatch):
    monkeypatch.setattr(quantize_weights, "_MIN_ELEMENTS", 200)


def is_quantized(x):
    return isinstance(x, jk.Quantized)


def dequantized(params):
    return jax.tree.map(
        lambda x: x.dequantize() if is_quantized(x) else x, params, is_leaf=is_quantized
    )


def assert_same_as_dequantized(fn, params, x, *, differentiates=True, tolerance=1e-4):
    def run(fn, params):
        if not differentiates:
            return fn(params, x)
        y, pull = jax.vjp(lambda x: fn(params, x), x)
        return y, pull(jnp.cos(y))

    assert "written out" not in jk.explain(jk.accelerate(fn), params, x)
    assert_close(run(jk.accelerate(fn), params), run(fn, dequantized(params)), tolerance)


def dense_experts(w, x):
    gates = (jax.nn.one_hot(IDS, 3) * x[:, :2, None]).sum(1)
    hidden = jax.nn.silu(jnp.einsum("td,edf->etf", x, w[0]))
    return jnp.einsum("etd,te->td", jnp.einsum("etf,edf->etd", hidden, w[1]), gates)


def head_loss(w, x):
    return optax.softmax_cross_entropy_with_integer_labels(x @ w.T, IDS[:, 0]).mean()


USES = {
    "matmul": ((20, 30), lambda w, x: x @ w, "linear"),
    "transposed": ((30, 20), lambda w, x: x @ w.T, "linear"),
    "on the left": ((30, 20), lambda w, x: w @ x.T, "linear"),
    "heads": ((4, 20, 6), lambda w, x: jnp.einsum("td,ndh->tnh", x, w), "linear"),
    "two inputs": (
        (4, 5, 12),
        lambda w, x: jnp.einsum("tnh,nhd->dt", x.reshape(3, 4, 5), w),
        "linear",
    ),
    "reshaped": ((20, 5, 6), lambda w, x: x @ lax.stop_gradient(w).reshape(20, 30), "linear"),
    "batch": ((3, 20, 9), jax.vmap(lambda w, x: x @ w), "linear"),
    "jit": ((20, 30), jax.jit(lambda w, x: jnp.tanh(x @ w)), "linear"),
    "checkpoint": ((20, 30), jax.checkpoint(lambda w, x: jnp.tanh(x @ w)), "linear"),
    "scan": ((2, 20, 20), lambda w, x: lax.scan(lambda x, w: (x @ w, x), x, w)[0], "linear"),
    "loop": ((20, 20), lambda w, x: lax.fori_loop(0, 2, lambda _, x: x @ w, x), "linear"),
    "cond": ((20, 20), lambda w, x: lax.cond(x.sum() != 0, lambda: x @ w, lambda: x), "linear"),
    "ragged": ((2, 20, 9), lambda w, x: lax.ragged_dot(x, w, np.int32([1, 2])), "ragged_dot"),
    "loss": ((30, 20), head_loss, "linear_cross_entropy"),
    "experts": ([(3, 20, 8), (3, 20, 8)], dense_experts, "moe"),
}


@pytest.mark.parametrize("name", USES)
def test_a_weight_is_read_as_it_is_stored(name):
    shapes, fn, op = USES[name]
    draw = Draw(1)
    params = (
        [draw.normal(*x) / 4 for x in shapes] if name == "experts" else draw.normal(*shapes) / 4
    )
    small = jk.quantize_weights(fn, params, X, format="int8")
    assert all(map(is_quantized, jax.tree.leaves(small, is_leaf=is_quantized)))
    np.testing.assert_allclose(dequantized(small), params, atol=0.01)
    assert rewrites(fn, small, X) == [op]
    assert_same_as_dequantized(fn, small, X)


def test_a_decoding_loop_in_bfloat16():
    def decode(w, x):
        step = lambda x: jnp.tanh(x @ w.astype(jnp.bfloat16)).at[0, 0].set(x[0, 0] + 1)  # noqa: E731
        return lax.while_loop(lambda x: x[0, 0] < 2, step, jnp.bfloat16(x).at[0, 0].set(0))

    small = jk.quantize_weights(decode, Draw(1).normal(20, 20) / 4, X)
    assert small.format == "int4"
    assert_same_as_dequantized(decode, small, X, differentiates=False, tolerance=2**-5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: w[IDS] @ w,
        lambda w, x: x @ w @ w.T,
        lambda w, x: (x @ w).sum() + (w**2).sum(),
        lambda w, x: x @ w[:, :10],
        lambda w, x: (x @ w, w)[1],
        lambda w, x: lax.scan(lambda w, _: (w * 2, x @ w), w, length=2)[1],
    ],
    ids=["looked up", "both ways", "penalised", "sliced", "returned", "carried"],
)
def test_a_weight_with_another_use_stays_and_may_still_be_quantised_by_hand(fn):
    weight = Draw(1).normal(20, 20)
    assert jk.quantize_weights(fn, weight, X) is weight
    small = jk.quantize(weight, "nf4")
    assert_close(dequantized(jk.accelerate(fn)(small, X)), fn(small.dequantize(), X), 1e-5)


def test_explain_says_where_a_weight_is_written_out():
    small = jk.quantize(Draw(1).normal(20, 20), "nf4")
    assert "written out for gather at" in jk.explain(jk.accelerate(lambda w: w[IDS]), small)


def test_small_leaves_and_the_other_arguments_stay():
    params = {"large": Draw(1).normal(20, 20), "small": Draw(2).normal(20, 2), "name": "text"}
    small = jk.quantize_weights(lambda p, x: x @ p["large"] @ p["small"], params, np.ones((20, 20)))
    assert [name for name, x in small.items() if is_quantized(x)] == ["large"]


def test_a_weight_that_is_not_finite_is_named():
    with pytest.raises(ValueError, match=r"params\['w'\] must be finite"):
        jk.quantize_weights(lambda p, x: x @ p["w"], {"w": np.full((20, 20), np.nan)}, X)


def test_lora_trains_beside_the_quantised_weights_of_an_nnx_model():
    model = nnx.LoRALinear(20, 30, lora_rank=2, rngs=nnx.Rngs(0))

    def loss(model, x):
        return (model(x) ** 2).mean()

    small = jk.quantize_weights(loss, model, X)
    assert is_quantized(small.kernel.get_value()) and not is_quantized(model.kernel.get_value())
    wanted = nnx.DiffState(0, nnx.LoRAParam)
    found = nnx.grad(jk.accelerate(loss), argnums=wanted)(small, X)
    assert_close(found, nnx.grad(loss, argnums=wanted)(dequantized(small), X), 1e-5)
