import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.accelerated import assert_same, rewrites, with_gradients
from support.helpers import all_kernel_calls, collectives, compiled_text
from support.spellings import Draw

import jaxkern as jk
from jaxkern.testing._compare import assert_close

X = Draw(0).normal(4, 6, 8)
ATTENTION = ["dot_product_attention"]


def attend(x):
    return jax.nn.softmax(x @ x.mT / 4) @ x


def head_loss(hidden, table):
    labels = np.arange(hidden[..., 0].size).reshape(hidden.shape[:-1]) % len(table)
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, labels).mean()


NESTINGS = {
    "jit": jax.jit(attend),
    "vmap": jax.vmap(attend),
    "scan": lambda x: lax.scan(lambda x, _: (attend(x), None), x, length=2)[0],
    "cond": lambda x: lax.cond(x.sum() != 0, attend, jnp.sin, x),
    "checkpoint": jax.checkpoint(attend),
    "jax.nn": lambda x: jax.nn.dot_product_attention(x, x[:, :2], x[:, :2], is_causal=True),
}


@pytest.mark.on_cpu
@pytest.mark.parametrize("name", NESTINGS)
def test_a_pattern_is_found_inside(name):
    assert rewrites(NESTINGS[name], X) == ATTENTION
    assert_same(NESTINGS[name], X)


@pytest.mark.on_cpu
@pytest.mark.parametrize(
    "transform",
    [
        jax.vmap,
        lambda f: lambda x: jax.jvp(f, [x], [x]),
        lambda f: jax.grad(lambda x: (jax.grad(lambda y: (f(y) ** 2).sum())(x) ** 2).sum()),
    ],
)
def test_transforms(transform):
    found, expected = (jax.jit(transform(f))(X) for f in (jk.accelerate(attend), attend))
    assert_close(found, expected, 1e-4)


@pytest.mark.on_cpu
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "manual"])
def test_shardings_are_kept(kind):
    types = (getattr(AxisType, kind, AxisType.Auto),)
    mesh = jax.make_mesh((4,), ("a",), types, devices=jax.devices("cpu"))
    fn = jax.shard_map(attend, in_specs=P("a"), out_specs=P("a")) if kind == "manual" else attend
    x, expected = jax.device_put(X, NamedSharding(mesh, P("a"))), attend(X)
    with jax.set_mesh(mesh):
        assert rewrites(fn, x) == ATTENTION
        assert not collectives(compiled_text(jk.accelerate(fn), x))
        found = jk.accelerate(fn)(x)
    assert found.sharding.is_equivalent_to(x.sharding, 3)
    assert_close(found, expected, 1e-5)


def test_a_checkpoints_policy_is_kept():
    def saved(wrap, policy):
        def layer(x):
            return jnp.sin(jax.ad_checkpoint.checkpoint_name(attend(x), "attended"))

        fn = wrap(jax.checkpoint(layer, policy=policy))
        return len(jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(fn, x)[1], X)))

    by_name = jax.checkpoint_policies.save_only_these_names("attended")
    assert [saved(jk.accelerate, policy) for policy in (None, by_name)] == [1, 2]


def test_a_custom_derivative_is_kept():
    fn = jax.custom_vjp(attend)
    fn.defvjp(lambda x: (attend(x), None), lambda _, g: (7 * g,))
    np.testing.assert_array_equal(jax.grad(lambda x: jk.accelerate(fn)(x).sum())(X), 7)


def test_effects_happen_once():
    seen = []

    def fn(x):
        jax.debug.callback(seen.append, x.size)
        return attend(x)

    jk.accelerate(fn)(X)
    jax.effects_barrier()
    assert seen == [X.size]


@pytest.mark.on_cpu
@pytest.mark.parametrize("fill", [-np.inf, -1e9])
@pytest.mark.parametrize("masks_again", [False, True])
def test_a_query_that_sees_no_key(fill, masks_again):
    mask = np.tril(np.ones((6, 6), bool), -1)

    def fn(x):
        weights = jax.nn.softmax(jnp.where(mask, x @ x.mT, fill))
        return (jnp.where(mask, weights, 0) if masks_again else weights) @ x

    assert rewrites(fn, X) == ATTENTION
    assert_close(jk.accelerate(fn)(X), fn(X), 1e-5)


@pytest.mark.on_cpu
def test_a_fill_above_the_scores_hides_nothing():
    def fn(x):
        return jax.nn.softmax(jnp.where(np.eye(6), x @ x.mT - 2e4, -1e4)) @ x

    assert_same(fn, X)


@pytest.mark.on_cpu
def test_dropout_keeps_its_rate_and_its_mean():
    def fn(x, key):
        weights = jax.nn.softmax(jnp.zeros_like(x) @ x.mT)
        return nnx.Dropout(0.25)(weights, rngs=key) @ jnp.eye(64)

    args = np.ones((8, 64, 4), np.float32), jax.random.key(0)
    assert rewrites(fn, *args) == ATTENTION
    weights = np.asarray(jk.accelerate(fn)(*args))
    assert (weights == 0).mean() == pytest.approx(0.25, abs=0.01)
    np.testing.assert_allclose(weights[weights != 0], 1 / 48, rtol=1e-3)


@pytest.mark.on_cpu
def test_ragged_dot_and_top_k():
    def fn(x, weights):
        return lax.top_k(lax.ragged_dot(x, weights, np.int32([2, 0, 3])), 3)[0]

    args = X[0], Draw(1).normal(3, 8, 5)
    assert rewrites(fn, *args) == ["ragged_dot", "top_k"]
    assert_same(fn, *args)


@pytest.mark.on_cpu
def test_nnx_state_is_updated_as_by_nnx_jit():
    def step(layers, x):
        for layer in layers:
            x = layer(x)
        layers[0].peak = nnx.Intermediate(x.max())
        return x

    def run(wrap):
        rngs = nnx.Rngs(0)
        shared = nnx.Dropout(0.5, rngs=rngs)
        layers = nnx.BatchNorm(8, rngs=rngs), shared, nnx.RMSNorm(8, rngs=rngs), shared
        fn = wrap(step)
        return [fn(layers, X), fn(layers, X), layers[0].mean[...], layers[0].peak.get_value()]

    assert_close(run(jk.accelerate), run(nnx.jit), 1e-5)


def test_leaves_that_are_not_arrays_are_static():
    traces = []

    @jk.accelerate
    def fn(x, *, how):
        traces.append(how)
        return {"name": how["name"], "y": x[: how["rows"]]}

    results = [fn(X, how={"name": "a", "rows": rows}) for rows in (1, 2, 1)]
    assert [(x["name"], len(x["y"])) for x in results] == [("a", 1), ("a", 2), ("a", 1)]
    assert len(traces) == 2


def test_skip():
    def fn(x):
        return head_loss(attend(x), x[0])

    assert rewrites(fn, X) == [*ATTENTION, "linear_cross_entropy"]
    assert rewrites(fn, X, skip=["loss"]) == ATTENTION
    with pytest.raises(ValueError, match=r"a name in skip.*'losses'"):
        jk.accelerate(fn, skip=["losses"])
    with pytest.raises(TypeError, match=r"such as \['loss'\]"):
        jk.accelerate(fn, skip="loss")


def test_explain_names_lines_and_reasons():
    def with_weights(x):
        weights = jax.nn.softmax(x @ x.mT)
        return weights @ x, weights

    assert f"test_accelerate.py:{attend.__code__.co_firstlineno + 1}:" in jk.explain(
        jk.accelerate(attend), X
    )
    report = jk.explain(jk.accelerate(with_weights), X)
    assert "left alone, because the function returns the probabilities" in report
    inside = jk.accelerate(jax.grad(lambda x: attend(x).sum()))
    assert "Wrap the loss" in jk.explain(inside, X)


def test_by_default_only_large_calls_are_rewritten():
    large = jax.ShapeDtypeStruct((4, 2048, 64), jnp.bfloat16)
    with jk.implementation("auto"):
        assert [rewrites(attend, x) for x in (X, large)] == [[], ATTENTION]


def test_the_scores_and_the_logits_leave_memory():
    def fn(x, table):
        return head_loss(attend(x), table)

    def scratch(f):
        lowered = jax.jit(jax.grad(f, (0, 1))).lower(*args)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(2, 8192, 16), (65536, 16)]]
    with jk.implementation("auto"):
        assert scratch(jk.accelerate(fn)) < scratch(fn) / 4


@pytest.mark.gpu
def test_kernels_run_in_16_bits():
    def fn(x, table):
        attended = jax.nn.softmax(jnp.where(jnp.tri(1024, dtype=bool), x @ x.mT / 4, -1e30)) @ x
        return head_loss(attended.astype(jnp.float32), table.astype(jnp.float32))

    args = [Draw(0).normal(*shape) / 2 for shape in [(4, 1024, 64), (4096, 64)]]
    halves = [jnp.asarray(x, jnp.bfloat16) for x in args]
    fast = jax.value_and_grad(jk.accelerate(fn), (0, 1))
    calls = " ".join(all_kernel_calls(compiled_text(fast, *halves)))
    assert "attention" in calls and "logit" in calls
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.value_and_grad(fn, (0, 1)))(*(x.astype("float32") for x in halves))
    assert_close(jax.jit(fast)(*halves), expected, 4e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"is_causal": True, "local_window_size": (40, 0)}],
    ids=["full", "causal", "window"],
)
@pytest.mark.parametrize("sides", ["", "mask", "bias", "mask bias"])
def test_attention_on_cudnn(sides, options):
    draw = Draw(0)
    arrays = [jnp.bfloat16(draw.normal(2, 128, heads, 64)) for heads in (4, 2, 2)]
    arrays.append(jnp.bfloat16(draw.normal(1, 4, 128, 128)))
    mask = (draw.normal(2, 1, 128, 128) > 0) | np.eye(128, dtype=bool) if "mask" in sides else None

    def attend(q, k, v, bias, implementation="cudnn"):
        bias = bias if "bias" in sides else None
        return jax.nn.dot_product_attention(
            q, k, v, bias, mask, implementation=implementation, **options
        )

    assert rewrites(attend, *arrays) == ATTENTION
    found = with_gradients(jk.accelerate(attend))(*arrays)
    with jax.default_matmul_precision("highest"):
        expected = with_gradients(lambda *x: attend(*x, "xla"))(*map(jnp.float32, arrays))
    assert_close(jax.tree.map(jnp.float32, found), expected, 2**-4)


@pytest.mark.gpu
def test_a_query_that_sees_no_key_on_cudnn():
    x, mask = jnp.bfloat16(Draw(0).normal(1, 128, 2, 64)), np.tile(np.arange(128) > 9, (128, 1))

    def attend(x):
        return jax.nn.dot_product_attention(
            x, x, x, mask=mask, is_causal=True, implementation="cudnn"
        )

    assert rewrites(attend, x) == ATTENTION
    assert_close(jk.accelerate(attend)(x), attend(x), 2**-6)
