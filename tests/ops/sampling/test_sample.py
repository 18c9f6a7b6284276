"""sample draws from the exact distribution, and the same token on every path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import oracles
from support.helpers import collectives, compiled_text, kernel_calls
from support.rankings import hard_rows

import jaxkern as jk

KEY = jax.random.key(0)
FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 9},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"top_k": 12, "top_p": 0.8},
    {"top_k": 30, "min_p": 0.05, "temperature": 2.0},
    {"top_p": 0.3, "min_p": 0.01, "temperature": 3.0},
    {"top_k": 25, "top_p": 0.95, "min_p": 0.1, "temperature": 1.5},
]
each_filter = pytest.mark.parametrize("options", FILTERS, ids=lambda o: "-".join(o) or "none")
on_both_paths = pytest.mark.parametrize("choice", ["kernel", "reference"])


def draws(logits, count, **options):
    over_keys = jax.jit(jax.vmap(lambda key: jk.sample(key, logits, **options)))
    return np.asarray(over_keys(jax.random.split(KEY, count)))


@pytest.mark.quick(9)
@each_filter
@pytest.mark.parametrize("n", [40, 2500])
def test_chi_square(options, n):
    """Halves make ties, and the likely tokens of the long row share groups."""
    logits = np.round(np.random.default_rng(n).normal(0, 3, n)) / 2
    logits[[3, *range(1027, n, 1024)]] += 3
    exact, count = oracles.token_probabilities(logits, **options), 20_000
    seen = np.bincount(draws(np.float32(logits), count, **options), minlength=n)
    assert not seen[exact == 0].any()
    # Rare tokens are pooled, in order, until each pool expects enough.
    pools = np.unique(np.cumsum(exact * count)[exact > 0] // 20, return_inverse=True)[1]
    pooled = (np.bincount(pools, x[exact > 0]) for x in (seen, exact * count))
    assert scipy.stats.chisquare(*pooled).pvalue > 1e-4


@pytest.mark.quick(3)
@each_filter
def test_a_key_gives_one_token_on_every_path(options):
    n = (7, 1025, 50_257)[FILTERS.index(options) % 3]
    logits = np.random.default_rng(0).normal(0, 3, (2, 20, n)).astype(jnp.bfloat16)
    program = jax.jit(lambda z: jk.sample(KEY, z, **options))
    assert kernel_calls(program.lower(logits).compile().as_text()) == {"sample_fwd": 1}
    tokens = program(logits)
    assert (tokens.shape, tokens.dtype) == ((2, 20), np.int32)
    np.testing.assert_array_equal(program(jax.device_put(logits, jax.devices("cpu")[0])), tokens)
    with jk.implementation("reference"):
        assert "jaxkern_" not in program.lower(logits).as_text()
        np.testing.assert_array_equal(program(logits), tokens)


@on_both_paths
@pytest.mark.quick(12)
@each_filter
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_log_probs_are_those_after_the_filters(dtype, options, choice):
    # Most values are tied with others, and some are negative or masked.
    logits = (np.random.default_rng(0).normal(0, 2, (6, 2500)) * 3).round() / 3 - np.arange(6)[
        :, None
    ] * 2
    logits = np.where(np.arange(2500) % 7, logits, -np.inf).astype(jnp.dtype(dtype))
    with jk.implementation(choice):
        tokens, log_probs = jk.sample(KEY, logits, return_log_probs=True, **options)
        np.testing.assert_array_equal(tokens, jk.sample(KEY, logits, **options))
    expected = [
        oracles.token_probabilities(np.float64(row), **options)[i]
        for row, i in zip(logits, tokens, strict=True)
    ]
    np.testing.assert_allclose(log_probs, np.log(expected), atol=1e-5)


@on_both_paths
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_the_only_choice_has_log_prob_0(options, choice):
    logits = jnp.array([[-1.0, -3.0, -2.0], [-jnp.inf] * 3, [0.0, jnp.inf, jnp.nan]])
    with jk.implementation(choice):
        assert not jk.sample(KEY, logits, return_log_probs=True, **options)[1].any()


@pytest.mark.parametrize("k", [2, 50, 1500, 5000])
def test_hard_rows_end_with_a_token_that_top_k_keeps(k):
    logits = hard_rows(20_001)
    tokens = draws(logits, 20, top_k=k, top_p=0.99)
    order = np.argsort(-np.nan_to_num(logits, nan=-np.inf, neginf=-np.inf), stable=True)
    assert (order[:, :k, None] == tokens.T[:, None]).any(1).all()
    assert (np.take_along_axis(logits, tokens.T, 1) > -np.inf).all()
    with jk.implementation("reference"):
        plain = jk.sample(jax.random.split(KEY, 20)[0], logits, top_k=k, top_p=0.99)
    np.testing.assert_array_equal(plain, tokens[0])


@on_both_paths
def test_each_row_has_its_own_traced_options(choice):
    inf, nan = np.inf, np.nan
    rows = [  # Logits, temperature, top_k, top_p, min_p, and the tokens that can come.
        ([1, 3, 3, 2], 0, 4, 1, 0, {1}),
        ([1, 3, 3, 2], 1e-30, 4, 1, 0, {1, 2}),
        ([1, 3, 3, -inf], inf, 9, 1, 0, {0, 1, 2}),
        ([5, 5, 5, 5], 1, 3, 1, 0, {0, 1, 2}),
        ([5, 5, 5, 5], 1, 4, 0.5, 0, {0, 1}),
        ([5, 5, 5, 5], 1, 2, 0.5, 0, {0}),
        ([1, 3, 3, 2], 1, 4, 0, 0, {1}),
        ([1, 3, 3, 2], 1, 4, 1, 1, {1, 2}),
        ([-0.0, 0.0, 0.0, -1], 1, 2, 1, 0, {0, 1}),
        ([nan, 0, inf, inf], 1, 4, 1, 0, {2, 3}),
        ([3e38, -3e38, nan, 3e38], 1, 4, 0.9, 0, {0, 3}),
        ([nan, -inf, nan, -inf], 1, 2, 0.9, 0.1, {0}),
        ([1, 3, 3, 2], -1, 4, 1, 0, {1}),
        ([3, 3, 3, 3], 1, -5, 7, -1, {0, 1, 2, 3}),
        ([3, 3, 3, 3], 1, 0, 1, 0, {0, 1, 2, 3}),
        ([1, 3, 3, 2], 1, 4, 1, 2, {1, 2}),
    ]
    logits, *options, allowed = zip(*rows, strict=True)
    names = "temperature", "top_k", "top_p", "min_p"
    with jk.implementation(choice):
        given = dict(zip(names, map(jnp.array, options), strict=True))
        tokens = draws(np.float32(logits), 100, **given)
    assert [set(column.tolist()) for column in tokens.T] == list(allowed)


@pytest.mark.parametrize("k", [0, -1, np.int64(-(2**40))])
def test_a_top_k_below_1_is_no_filter(k):
    logits = np.zeros(5, np.float32)
    np.testing.assert_array_equal(draws(logits, 50, top_k=k), draws(logits, 50))


def test_rows_are_independent_and_a_vmap_over_keys_is_one_launch():
    logits = np.zeros((2, 4), np.float32)
    tokens = draws(logits, 4000)
    assert scipy.stats.chisquare(np.bincount(tokens @ [4, 1])).pvalue > 1e-4
    keys = jax.random.split(KEY, 4000)
    assert jk.sample(keys[17], logits).tolist() == tokens[17].tolist()
    hlo = compiled_text(
        jax.vmap(lambda key, z: jk.sample(key, z, top_p=0.5), (0, None)), keys, logits
    )
    assert kernel_calls(hlo) == {"sample_fwd": 1}
    assert "operand_layout_constraints={f32[1,2,4]" in hlo


def test_any_kind_of_key_and_dtype_and_no_rows():
    logits = np.random.default_rng(0).normal(size=(50, 30)).astype(np.float16)
    tokens = jk.sample(KEY, logits)
    np.testing.assert_array_equal(jk.sample(jax.random.PRNGKey(0), logits), tokens)
    assert (jk.sample(jax.random.key(0, impl="rbg"), logits) != tokens).any()
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jk.sample(KEY, logits, top_k=np.int64(2**32 + 1)), tokens)
        with jk.implementation("auto"):
            np.testing.assert_array_equal(jk.sample(KEY, np.float64(logits)), tokens)
    assert jk.sample(KEY, logits[:0], top_k=2**40).shape == (0,)
    assert jk.sample(KEY, logits[0, :1], top_p=0.5) == 0


def test_inside_a_gradient_and_a_loop():
    def chosen(logits):
        def step(_, key):
            return None, logits[jk.sample(key, logits, top_k=1)]

        return jax.lax.scan(step, None, jax.random.split(KEY, 3))[1].sum()

    assert jax.grad(jax.checkpoint(chosen))(jnp.array([0.0, 2.0, 1.0])).tolist() == [0, 3, 0]


@pytest.mark.gpu
def test_more_rows_than_a_grid_axis_holds():
    best = np.arange(80_000) % 5
    np.testing.assert_array_equal(jk.sample(KEY, np.eye(5, dtype="f")[best], top_p=0.3), best)


@on_both_paths
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_sharded_rows(kind, choice):
    logits = np.random.default_rng(0).normal(size=(8, 50)).astype(np.float32)
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("a",), (axis_type,), devices=jax.devices("cpu"))

    def draw(z):
        return jk.sample(jax.random.key(0), z, top_k=20, top_p=0.8)

    if kind == "manual":
        expected = np.concatenate([draw(z) for z in np.split(logits, 4)])
        draw = jax.shard_map(draw, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    else:
        expected = draw(logits)
    placed = jax.device_put(logits, NamedSharding(mesh, P("a")))
    with jk.implementation(choice), jax.set_mesh(mesh):
        compiled = jax.jit(draw).lower(placed).compile()
    np.testing.assert_array_equal(compiled(placed), expected)
    assert choice == "reference" or not collectives(compiled.as_text())


@pytest.mark.huge
def test_offsets_past_2_to_the_32():
    @jax.jit
    def last_tokens():
        logits = jnp.zeros((2**15 + 16, 2**17), jnp.bfloat16).at[-1, 12345].set(60).at[0, 7].set(60)
        return jk.sample(KEY, logits, top_k=5, top_p=0.9)[:: 2**15 + 15]

    assert last_tokens().tolist() == [7, 12345]
