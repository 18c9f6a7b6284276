"""`mask_mod` and `score_mod`: compiled into the kernels, and in plain JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import emulation
from support.attention import KERNELS, assert_passes, documents, normal, operands, oracle
from support.emulation import each_card, each_path
from support.helpers import all_kernel_calls, collectives, exactly, three_passes

import jaxkern as jk
from jaxkern._ops.attention import functions
from jaxkern.testing._compare import assert_close, tolerance_for
from jaxkern.testing._transforms import TRANSFORMS

HANDLERS = "attention"
path = emulation.path

PREFIXES, IDS = np.int32([70, 3]), documents(200, 64, 99)
MASKS = {
    "prefix of each item": lambda b, h, q, k: (q >= k) | (k < jnp.asarray(PREFIXES)[b]),
    "grid": lambda b, h, q, k: (abs(q // 20 - k // 20) <= 1) & (abs(q % 20 - k % 20) <= 2),
    "stride of each head": lambda b, h, q, k: (q - k) % (h + 2) == 0,
    "documents": lambda b, h, q, k: jnp.asarray(IDS)[q] == jnp.asarray(IDS)[k],
    "keys alone": lambda b, h, q, k: k > 130,
    "nothing": lambda b, h, q, k: False,
}


@pytest.mark.quick(2)
@each_path
@pytest.mark.parametrize("name", MASKS)
def test_each_mask(path, name):
    args = operands(130, 200, 2, 1, 8, 8, batch=(2,))[:3]
    options = {"mask_mod": MASKS[name], "query_offset": np.int32([50, 0])}
    assert_passes(path, lambda f, *x: f(*x, **options), args)


# Each is the shape of the array that it reads, and the function.
SCORES = {
    "slopes": ((2,), lambda w, x, b, h, q, k: x - 0.02 * w[h] * abs(q - k)),
    "relative table": ((2, 17), lambda w, x, b, h, q, k: x + w[h, jnp.clip(k - q, -8, 8) + 8]),
    "learned cap": ((), lambda w, x, b, h, q, k: jnp.exp(w) * jnp.tanh(x * jnp.exp(-w))),
    "two reads": ((2, 150), lambda w, x, b, h, q, k: x * jax.nn.sigmoid(w[b, q] - w[b, k])),
    "power of the head": ((), lambda w, x, b, h, q, k: x + (k - q) * 2.0 ** (w - 5 - h)),
    "summed first": ((150,), lambda w, x, b, h, q, k: x + 0.1 * jnp.cumsum(w)[k]),
}


@pytest.mark.quick(2)
@each_path
@pytest.mark.parametrize("name", SCORES)
def test_each_score_function_with_the_derivatives_of_what_it_reads(path, name):
    shape, score_mod = SCORES[name]
    args = *operands(140, 150, 2, 1, 8, 8, batch=(2,))[:3], normal(*shape)

    def call(f, q, k, v, w):
        return f(q, k, v, score_mod=partial(score_mod, w), is_causal=True)

    assert_passes(path, call, args)


def test_a_costly_function_of_the_head_is_not_computed_for_each_pair():
    def alibi(x, b, h, i, j):
        return x + (j - i) * 2.0 ** (-0.5 * (h + 1))

    arrays = dict(zip(["query", "key"], map(jnp.asarray, operands(9, 9, 4, 2, 8, 8)), strict=False))
    function, inputs = functions.trace("attention", "score", alibi, arrays, None)
    assert "pow" not in str(function.function.programs)
    np.testing.assert_allclose(inputs[function.names[-1]], 0.5 ** np.arange(0.5, 2.5, 0.5), 1e-6)


@pytest.mark.quick(2)
@each_path
def test_a_score_function_that_is_singular_at_hidden_pairs(path):
    def call(f, q, k, v, w):
        distance = (lambda x: x) if f is jk.dot_product_attention else partial(jnp.maximum, 1)
        return f(
            q,
            k,
            v,
            score_mod=lambda x, b, h, i, j: x - w * jnp.log(distance(i - j + 1.0)),
            is_causal=True,
        )

    assert_passes(path, call, [*operands(70, 70, 1, 1, 8, 8)[:3], np.float32(0.7)])


@pytest.mark.slow
@pytest.mark.quick(2)
@each_path
def test_all_options_at_once(path):
    q, k, v, sinks = operands(140, 140, 2, 1, 12, 20, batch=(2,))

    def call(f, q, k, v, sinks, bias, scale, slopes):
        return f(
            q,
            k,
            v,
            bias,
            np.arange(140) % 9 != 4,
            scale=scale,
            softcap=4.0,
            sinks=sinks,
            segment_ids=documents(140, 30),
            local_window_size=(jnp.int32(90), 40),
            query_offset=7,
            key_value_seq_lengths=np.int32([140, 101]),
            mask_mod=lambda b, h, i, j: (i + j + b) % 4 != 0,
            score_mod=lambda x, b, h, i, j: x * (1 + 0.002 * slopes[h] * (i - j)),
            return_residual=True,
        )

    assert_passes(path, call, [q, k, v, sinks, normal(2, 140, 140), np.float32(0.4), normal(2)])


def with_functions(f, q, k, v, table, reach):
    return f(
        q,
        k,
        v,
        mask_mod=lambda b, h, i, j: abs(i - j) <= reach + h,
        score_mod=lambda x, b, h, i, j: jax.nn.softplus(x) + table[h, abs(i - j)] * (b + 1),
    )


@pytest.mark.quick(2)
@each_path
@pytest.mark.parametrize("transform", [name for name in TRANSFORMS if TRANSFORMS[name].order < 2])
def test_transforms(path, transform):
    args = *map(jnp.asarray, [*operands(9, 9, 2, 1, 8, 8)[:3], normal(2, 9)]), jnp.int32(2)
    ours, exact = (partial(with_functions, f) for f in (jk.dot_product_attention, oracle))
    tolerance = 3 * tolerance_for(args)
    # The table's gradient is summed by atomics, in XLA too.
    options = {"tolerance": tolerance, "deterministic": False}
    jk.testing.check(ours, *args, reference=exact, transforms=[transform], **options)


@pytest.mark.on_cpu
@pytest.mark.quick(1)
@pytest.mark.parametrize("transform", [name for name in TRANSFORMS if TRANSFORMS[name].order > 1])
def test_higher_orders(transform):
    args = *operands(9, 9, 2, 1, 3, 2, "float32")[:3], normal(2, 9), np.int32(2)
    ours, exact = (partial(with_functions, f) for f in (jk.dot_product_attention, oracle))
    jk.testing.check(ours, *map(jnp.asarray, args), reference=exact, transforms=[transform])


@pytest.mark.slow
@pytest.mark.on_cpu
@pytest.mark.quick(2)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("on_kernels", [True, False])
def test_a_sharded_item_or_head_keeps_its_index(axis_type, on_kernels, monkeypatch):
    jax.clear_caches()
    if on_kernels:
        emulation.emulate(monkeypatch, HANDLERS)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    args = *operands(9, 9, 4, 2, 8, 8, batch=(2,))[:3], normal(4, 9)

    def passes(f, *args):
        attend = partial(with_functions, f, reach=2)
        out, pull = jax.vjp(attend, *args)
        return out, pull(out), jax.jvp(attend, args, args)[1]

    specs = *[P("a", None, "b")] * 3, P()
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(partial(passes, jk.dot_product_attention)).lower(*placed).compile()
        found = compiled(*placed)
    assert_close(found, exactly(partial(passes, oracle), *args), 3 * tolerance_for(args))
    assert set(collectives(compiled.as_text())) == {"all-reduce"}  # Of the table's gradient.
    assert (set(all_kernel_calls(compiled.as_text())) > KERNELS) == on_kernels


@pytest.mark.on_cpu
def test_inside_shard_map_a_function_counts_the_shards_own_items():
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    args = *operands(9, 9, 2, 1, 3, 2, "float32", (4,))[:3], normal(2, 9)

    def passes(f):
        attend, specs = partial(with_functions, f, reach=2), (*[P("a")] * 3, P())
        sharded = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=P("a"))
        return jax.jit(three_passes(sharded))(*args)

    assert_close(passes(jk.dot_product_attention), passes(oracle), 1e-4)


@pytest.mark.quick(1)
@each_card
def test_a_new_lambda_compiles_nothing_unless_it_differs(path, lowered_targets):
    args = operands(20, 20, 1, 1, 8, 8)[:3]
    for reach, is_new in (3, True), (3, False), (4, True):
        lowered_targets.clear()
        found = jk.dot_product_attention(*args, mask_mod=lambda b, h, q, k, n=reach: q - k < n)
        assert bool(lowered_targets) == is_new
        expected = exactly(partial(oracle, local_window_size=(reach - 1, 20)), *args)
        assert_close(found, expected, tolerance_for(args))


@pytest.mark.on_cpu
def test_a_function_that_cannot_be_compiled_runs_blockwise_and_explain_says_why(monkeypatch):
    emulation.emulate(monkeypatch, HANDLERS)
    args = operands(20, 20, 1, 1, 8, 8)[:3]

    def score_mod(x, b, h, q, k):
        return jax.lax.fori_loop(0, 99, lambda _, y: 0.99 * y, x)

    attend = partial(jk.dot_product_attention, score_mod=score_mod)
    with jk.implementation("auto"):
        report, found = jk.explain(attend, *args), jax.jit(three_passes(attend))(*args)
    assert "blockwise JAX, because score_mod cannot be compiled: it has a loop" in report
    expected = exactly(three_passes(partial(oracle, scale=0.99**99 / 8**0.5)), *args)
    assert_close(found, expected, 3 * tolerance_for(args))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_mod": np.ones((5, 6), bool)}, "mask_mod must be a function, got ndarray"),
        ({"mask_mod": lambda b, h, q, k: q - k}, r"mask_mod must return one bool, got int32\[\]"),
        (
            {"score_mod": lambda x, b, h, q, k: x + jnp.ones(2)},
            r"score_mod must return one real number, got float32\[2\]",
        ),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(TypeError, match=f"dot_product_attention: {message}"):
        jk.dot_product_attention(*operands(5, 6, 2, 1, 4, 4)[:3], **options)
