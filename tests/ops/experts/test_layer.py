"""`jaxkern.nnx.MoE`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from support import oracles

from jaxkern.nnx import MoE
from jaxkern.testing._compare import assert_close, widened

X = np.float32(np.random.default_rng(0).normal(size=(2, 6, 8)))


def layer_of(**options):
    return MoE(8, **{"experts": 4, "top": 2, "hidden_size": 5, "rngs": nnx.Rngs(0), **options})


@jax.default_matmul_precision("highest")
def run(layer, x, **options):
    return nnx.jit(lambda layer, x: layer(x, return_aux_loss=True, **options))(layer, x)


@pytest.mark.parametrize(
    "options", [{}, {"normalize_gates": False, "shared_size": 3, "gate_shared": True}], ids=str
)
def test_the_layer_and_its_loss_follow_their_formulas(options):
    layer, x = layer_of(**options), widened(X)
    p = oracles.softmax(np, x @ widened(layer.router.kernel[...]))
    ids = np.argsort(-p)[..., :2]
    gates = np.take_along_axis(p, ids, -1)
    gates /= 1 if options else gates.sum(-1, keepdims=True)
    y = oracles.moe(np, x, widened(layer.w_in[...]), widened(layer.w_out[...]), ids, gates)
    if options:
        w_in, w_out, w_gate = (
            widened(part.kernel[...])
            for part in (layer.shared_in, layer.shared_out, layer.shared_gate)
        )
        y += oracles.moe(
            np, x, w_in[None], w_out[None], 0 * ids[..., :1], 1 / (1 + np.exp(-x @ w_gate))
        )
    loss = 4 * np.bincount(ids.ravel(), minlength=4) @ p.mean((0, 1)) / 12
    assert_close(run(layer, X), (y, loss), 1e-5)


@pytest.mark.parametrize(("scores", "has_bias"), [("sigmoid", True), ("softmax", False)])
def test_a_token_chooses_within_its_best_groups(scores, has_bias):
    options = {"groups": 4, "top_groups": 2, "gate_scale": 2.5, "use_selection_bias": has_bias}
    layer, x = layer_of(experts=12, top=3, scores=scores, **options), widened(X)
    logits = x @ widened(layer.router.kernel[...])
    p = ranked = 1 / (1 + np.exp(-logits)) if scores == "sigmoid" else oracles.softmax(np, logits)
    if has_bias:
        layer.selection_bias[...] = bias = np.float32(np.cos(np.arange(12)) / 2 - 3)
        ranked = p + bias
    by_group = np.sort(ranked.reshape(2, 6, 4, 3))[..., -1 - has_bias :].sum(-1)
    is_kept = np.repeat(by_group >= np.sort(by_group)[..., -2:-1], 3, -1)
    ids = np.argsort(np.where(is_kept, -ranked, np.inf))[..., :3]
    assert (ids != np.argsort(-ranked)[..., :3]).any()
    gates = np.take_along_axis(p, ids, -1)
    gates *= 2.5 / gates.sum(-1, keepdims=True)
    y = oracles.moe(np, x, widened(layer.w_in[...]), widened(layer.w_out[...]), ids, gates)
    means = (p / p.sum(-1, keepdims=True)).mean((0, 1))
    assert_close(run(layer, X), (y, np.bincount(ids.ravel(), minlength=12) @ means), 1e-5)


def test_the_selection_bias_is_state_but_no_parameter():
    layer = layer_of(use_selection_bias=True)
    assert "selection_bias" in nnx.state(layer)
    assert "selection_bias" not in nnx.state(layer, nnx.Param)


def test_sigmoids_that_round_to_0_still_give_gates():
    layer = layer_of(scores="sigmoid")
    layer.router.kernel[...] = np.full((8, 4), -500, np.float32)
    x, ids = abs(widened(X)), np.broadcast_to([0, 1], (2, 6, 2))
    y = oracles.moe(np, x, widened(layer.w_in[...]), widened(layer.w_out[...]), ids, 0 * ids + 0.5)
    assert_close(run(layer, abs(X))[0], y, 1e-5)


@pytest.mark.parametrize(("options", "learns"), [({}, True), ({"normalize_gates": True}, False)])
def test_a_router_with_one_choice_learns(options, learns):
    gradient = nnx.grad(lambda layer: jnp.sum(run(layer, X)[0] ** 2))(layer_of(top=1, **options))
    assert (abs(gradient.router.kernel[...]).max() > 1e-3) == learns


def test_padding_changes_no_result_and_no_gradient():
    def results(x, mask):
        def loss(layer):
            y, balance = run(layer, x, mask=mask)
            return jnp.sum(y**2) + balance

        return nnx.value_and_grad(loss)(layer_of(shared_size=3))

    mask = np.broadcast_to(np.arange(6) < 4, (2, 6))
    padded = results(np.where(mask[..., None], X, np.nan), mask)
    assert_close(padded, results(X[:, :4], None), 2e-3)


@pytest.mark.on_cpu
def test_a_masked_batch_on_an_explicit_mesh():
    mask = np.arange(6) < np.int32([[6], [2]])
    options = {"shared_size": 3, "groups": 2, "top_groups": 1, "use_selection_bias": True}
    expected = run(layer_of(**options), X, mask=mask)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), devices=jax.devices("cpu"))):
        x, mask = jax.device_put((X, mask), P("a"))
        call = nnx.jit(lambda layer, x, mask: layer(x, mask=mask, return_aux_loss=True))
        assert_close(call(layer_of(**options), x, mask), expected, 1e-5)


@pytest.mark.on_cpu
def test_metadata_shards_the_experts():
    expected = run(layer_of(), X)
    with jax.set_mesh(jax.make_mesh((4,), ("e",), devices=jax.devices("cpu"))):
        metadata = {"out_sharding": ("e", None, None)}
        layer = layer_of(kernel_metadata=metadata, out_kernel_metadata=metadata)
        assert layer.w_in[...].sharding.spec == P("e", None, None)
        assert_close(run(layer, jax.device_put(X, P())), expected, 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": 5}, r"top must be in \[1, 4\]"),
        ({"groups": 3}, "groups must divide the 4 experts"),
        ({"groups": 4, "top_groups": 1}, r"top must be in \[1, 1\]"),
        ({"scores": "tanh"}, "scores must be one of"),
        ({"activation": "tanh"}, "activation must be one of"),
        ({"gate_shared": True}, "gate_shared needs a shared_size"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=f"MoE: {message}"):
        layer_of(**options)
