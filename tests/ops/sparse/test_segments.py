"""The segment ops and `aggregate`, beyond what every op is tested for."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import oracles
from support.helpers import ON_GPU, collectives, compiled_text, kernel_calls

import jaxkern as jk
from jaxkern.testing._compare import assert_close, in_float64, tolerance_for, widened
from jaxkern.testing._transforms import pullback, pushforward

rng = np.random.default_rng
REDUCTIONS = ["sum", "mean", "max", "min"]


def ours(reduction):
    return getattr(jk, f"segment_{reduction}")


def skewed_ids(n, segments):
    """One segment has half, a few have many, a fifth have none, and some ids are out of range."""
    ids = (segments * 0.8 * rng(0).random(n) ** 3).astype(np.int32)
    ids[rng(1).random(n) < 0.5], ids[::101], ids[7::103] = segments // 3, -1, segments
    return ids


# Each way of adding, with rows of one element, odd ones and whole packs.
SHAPES = [
    (200_003, 1, 5000),
    (70_001, 1, 100),
    (30_001, 3, 256),
    (9001, 127, 50),
    (20_000, 24, 777),
]
if ON_GPU:
    SHAPES += [(5_000_001, 1, 300_000), (70_000, 136, 65536), (300_000, 33, 256), (40, 300_001, 7)]


@pytest.mark.parametrize(("n", "width", "segments"), SHAPES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "int32"])
def test_skewed_segments_by_every_route(n, width, segments, dtype):
    ids = skewed_ids(n, segments)
    order = np.argsort(ids, stable=True)
    data = np.asarray(rng(2).normal(3, 50, (n, width)), jnp.dtype(dtype))
    reductions = ["sum", "min"] if dtype == "int32" else ["mean", "max"]

    def routes(data, ids, order):
        return [
            [
                reduce(data, ids, segments),
                reduce(data, ids, segments, deterministic=True),
                reduce(data[order], ids[order], segments, indices_are_sorted=True),
            ]
            for reduce in map(ours, reductions)
        ]

    with jax.enable_x64(dtype == "float64"):
        compiled = jax.jit(routes).lower(data, ids, order).compile()
        found = jax.device_get(compiled(data, ids, order))
    assert set(kernel_calls(compiled.as_text())) == {f"segment_{r}_fwd" for r in reductions}
    for reduction, results in zip(reductions, found, strict=True):
        expected = oracles.segment(np, np.float64(data), ids, segments, reduction)
        if dtype == "int32":
            expected = np.int32(np.minimum(expected, 2**31 - 1))
        tolerance = tolerance_for([data]) if reduction == "mean" else 0
        assert_close(results, [expected] * 3, tolerance, reduction)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32", "bool", "complex64", "float16"])
def test_other_dtypes_and_axes_as_in_jax_ops(dtype):
    ids = rng(0).integers(-1, 9, 30).astype(np.int8)
    ids[ids == 4] = 0
    whole = rng(1).integers(-(2**31), 2**31, (30, 2, 3))
    data = {"bool": whole % 2, "complex64": whole % 7 * (1 + 2j), "float16": whole % 7}.get(
        dtype, whole
    )
    data = data.astype(dtype)
    for reduction in {"bool": ["max", "min"], "complex64": ["sum"]}.get(
        dtype, ["sum", "max", "min"]
    ):
        expected = getattr(jax.ops, f"segment_{reduction}")(data, ids, 8)
        np.testing.assert_array_equal(ours(reduction)(data, ids, 8), expected, strict=True)


def test_ids_too_large_for_32_bits_are_dropped():
    ids = np.array([0, 2**32, -(2**32), 2**32 + 1])
    assert jk.segment_sum(np.ones(4), ids, 2).tolist() == [1, 0]
    assert jk.segment_sum(np.ones(4), ids.view(np.uint64), 2).tolist() == [1, 0]
    with jax.enable_x64():
        assert jk.segment_sum(np.ones(4), jnp.asarray(ids), 2).tolist() == [1, 0]
        with jk.implementation("auto"):
            assert jk.segment_max(ids, np.zeros(4, int), 1).tolist() == [2**32 + 1]


def test_no_segments():
    assert jk.segment_max(np.ones((4, 3)), np.zeros(4, int), 0).shape == (0, 3)


@pytest.mark.parametrize("segments", [3, 1000])
@pytest.mark.parametrize("options", [{}, {"deterministic": True}, {"indices_are_sorted": True}])
def test_infinities_and_nan_stay_in_their_segments(segments, options):
    ids = np.repeat([0, 1, 2], 3000)
    data = -1 - rng(0).random((9000, 1), np.float32)
    data[10], data[3500], data[5900] = np.inf, -np.inf, -np.nan
    for reduction in REDUCTIONS:
        with np.errstate(invalid="ignore"):
            expected = oracles.segment(np, np.float64(data), ids, segments, reduction)
        assert_close(ours(reduction)(data, ids, segments, **options), expected, 1e-6, reduction)


def test_a_long_16_bit_sum_and_count_are_exact():
    n = 2**25 + 2**18 if ON_GPU else 2**20
    ones, ids = jnp.ones(n, jnp.bfloat16), jnp.zeros(n, jnp.int32)
    for segments in 1, 1000:
        assert jk.segment_sum(ones, ids, segments)[0] == n
        assert jk.segment_mean(ones, ids, segments)[0] == 1


@pytest.mark.parametrize(("width", "segments"), [(1, 50), (1, 5000), (5, 300), (64, 300)])
def test_deterministic_sums_repeat_and_are_exact_at_every_scale(width, segments):
    n = (2**22 if ON_GPU else 2**16) // width
    ids = skewed_ids(n, segments)
    scales = 10.0 ** (np.arange(segments + 1) % 50 - 25)[:, None]
    data = np.float32(rng(0).normal(1, 1, (n, width)) * scales[ids])
    run = jax.jit(partial(jk.segment_sum, num_segments=segments, deterministic=True))
    first = np.asarray(run(data, ids))
    error = np.abs(first - oracles.segment(np, np.float64(data), ids, segments))
    assert (error <= 1e-6 * oracles.segment(np, np.abs(np.float64(data)), ids, segments)).all()
    assert all(np.array_equal(run(data, ids), first) for _ in range(20))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_small_deterministic_sum_in_plain_jax_has_no_scatter(reduction):
    ids, data = skewed_ids(500, 20), rng(0).normal(size=(500, 3)).astype(np.float32)
    data[ids == -1] = np.nan
    with jk.implementation("reference"):
        run = partial(ours(reduction), num_segments=20, deterministic=True)
        assert "scatter" not in str(jax.make_jaxpr(run)(data, ids))
        expected = oracles.segment(np, np.float64(data), ids, 20, reduction)
        assert_close(run(data, ids), expected, 1e-6, reduction)


def test_a_broken_promise_of_order_is_never_silent():
    ids, data = np.arange(5000) % 40, np.ones((5000, 2), np.float32)
    found = jk.segment_sum(data, ids, 40, indices_are_sorted=True)
    assert np.isnan(found).all() if ON_GPU else (found == 125).all()
    assert (jk.segment_sum(np.int32(data), ids, 40, indices_are_sorted=True) == 125).all()
    padded = np.concatenate([np.sort(ids[:4000]), np.full(1000, -1)])
    assert (jk.segment_sum(data, padded, 40, indices_are_sorted=True) == 100).all()


@pytest.mark.parametrize("reduction", ["max", "min"])
@pytest.mark.parametrize(("width", "segments"), [(1, 7), (3, 300), (128, 300)])
def test_ties_share_the_gradient(reduction, width, segments):
    n = 70_000 if ON_GPU else 2000
    data, ids = np.float32(rng(0).integers(3, size=(n, width))), skewed_ids(n, segments)

    def derivatives(module):
        reduce = getattr(module, f"segment_{reduction}")
        reduce = partial(reduce, deterministic=True) if module is jk and width > 3 else reduce
        f = lambda data, ids: jnp.nan_to_num(reduce(data, ids, segments))  # noqa: E731
        return lambda *args: (pushforward(f)(*args), pullback(f)(*args))

    assert_close(
        jax.jit(derivatives(jk))(data, ids), in_float64(derivatives(jax.ops), data, ids), 1e-5
    )


def test_a_batch_of_wide_rows_is_sorted_as_one():
    data = np.float32(rng(0).normal(size=(3, 50_000 if ON_GPU else 500, 64)))
    ids = rng(1).integers(-1, 257, data.shape[:2])
    found = jax.vmap(partial(jk.segment_sum, num_segments=256, deterministic=True))(data, ids)
    assert_close(found, oracles.segment(np, np.float64(data), ids, 256), 1e-5)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_rows_and_columns_exchange_only_totals(reduction, kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu"))
    data, ids = np.float32(rng(0).integers(-3, 3, (40, 6))), np.arange(40, dtype=np.int32) % 3

    def passes(f):
        def of(data, ids):
            value, pull = jax.vjp(lambda x: f(x, ids), data)
            return value, pull(value), jax.jvp(lambda x: f(x, ids), (data,), (data + 1,))[1]

        return of

    expected = in_float64(passes(lambda x, i: oracles.segment(jnp, x, i, 3, reduction)), data, ids)
    placed = jax.device_put(
        (data, ids), (NamedSharding(mesh, P("a", "b")), NamedSharding(mesh, P("a")))
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(passes(lambda x, i: ours(reduction)(x, i, 3))).lower(*placed).compile()
        assert_close(compiled(*placed), expected, 1e-6)
    assert len(kernel_calls(compiled.as_text())) == 3
    assert set(collectives(compiled.as_text())) == {"all-reduce"}


@pytest.mark.parametrize(("width", "dtype"), [(1, "float32"), (40, "bfloat16"), (130, "float32")])
def test_a_power_law_graph_agrees_with_scipy(width, dtype):
    nodes = 30_000 if ON_GPU else 3000
    senders, receivers = (nodes * rng(0).random((2, 16 * nodes)) ** 5).astype(np.int32)
    x, d_out = jnp.asarray(rng(1).normal(size=(2, nodes, width)), dtype)
    weights = rng(2).random(len(senders), np.float32)
    matrix = scipy.sparse.csr_array((np.float64(weights), (receivers, senders)), (nodes, nodes))

    @jax.jit
    def both(senders, receivers, x, weights, d_out):
        graph = jk.Graph.from_edges(senders, receivers, nodes)
        out, pull = jax.vjp(lambda x, w: jk.aggregate(graph, x, edge_weights=w), x, weights)
        return out, *pull(d_out)

    wide_x, wide_d = widened(x), widened(d_out)
    expected = matrix @ wide_x, matrix.T @ wide_d, (wide_x[senders] * wide_d[receivers]).sum(1)
    assert_close(both(senders, receivers, x, weights, d_out), expected, tolerance_for([x]))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_no_pass_holds_edges_by_features(reduce):
    graph = jax.eval_shape(partial(jk.Graph.from_edges, num_nodes=50), *[jnp.zeros(7777, int)] * 2)

    def passes(graph, x, weights):
        f = lambda x, w: jk.aggregate(graph, x, reduce=reduce, edge_weights=w)  # noqa: E731
        return pushforward(f)(x, weights), pullback(f)(x, weights)

    hlo = compiled_text(passes, graph, jnp.ones((50, 24)), jnp.ones(7777))
    assert {"aggregate_jvp", "aggregate_vjp"} <= set(kernel_calls(hlo))
    assert "7777,24" not in hlo


def test_a_negative_maximum_repeated_edges_and_lonely_nodes():
    graph = jk.Graph.from_edges(np.array([0, 1, 1, 5]), np.array([2, 2, 2, 0]), 3)
    out, pull = jax.vjp(partial(jk.aggregate, graph, reduce="max"), jnp.array([-2.0, -2.0, 7.0]))
    assert out.tolist() == [0, 0, -2]
    assert pull(jnp.full(3, 3.0))[0].tolist() == [1, 2, 0]


@pytest.mark.parametrize(("nodes", "edges"), [(3, 0), (0, 0), (0, 2)])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_a_graph_with_nothing_in_it(nodes, edges, reduce):
    graph = jk.Graph.from_edges(np.zeros(edges, int), np.zeros(edges, int), nodes)
    f = lambda x, w: jk.aggregate(graph, x, reduce=reduce, edge_weights=w)  # noqa: E731
    out, pull = jax.vjp(f, jnp.ones((nodes, 2)), jnp.ones(edges))
    assert out.shape == (nodes, 2)
    assert not any(x.any() for x in (out, *pull(out + 1)))


def test_vmap_over_graphs():
    senders, receivers = rng(0).integers(-1, 9, (2, 3, 40))
    x = np.float32(rng(1).normal(size=(9, 5)))

    def loss(x, senders, receivers):
        return jnp.sum(
            jk.aggregate(jk.Graph.from_edges(senders, receivers, 9), x, reduce="mean") ** 2
        )

    def expected(x, *edges):
        return jnp.sum(oracles.aggregate(jnp, x, jnp.ones(40), *edges, reduce="mean") ** 2)

    each = lambda f: jax.vmap(jax.value_and_grad(f), (None, 0, 0))  # noqa: E731
    assert_close(
        each(loss)(x, senders, receivers), in_float64(each(expected), x, senders, receivers), 1e-5
    )
