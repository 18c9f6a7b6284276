"""The table of ops. An entry here puts an op through every transform and edge case."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._primitive.compat import platform_of
from support import oracles, weights


@dataclasses.dataclass(frozen=True)
class Entry:
    """An op with one choice of options. A `core` is whatever sizes one item has.

    Attributes:
      draw: `(rng, batch, core)` to float64 or integer NumPy arguments.
      batched: the arguments that have the batch axes. The other floats are parameters.
      ragged: cores off the tile, with one for each way that the kernels lay out an item.
      empty: cores with nothing to do.
      even: a core whose sizes four devices can divide.
      large: a core of which a few thousand fill a card.
      lean: a core to use instead where its states would take more memory than its sequences.
      stress: makes the first argument hard on rounding.
      plain_dtypes: the dtypes that have no kernel.
      has_loop: whether XLA runs its kernels a chunk at a time.
      calls: how many custom calls a pass takes at most, where that is not one.
      splits_rows: whether devices may divide an item, so that their shards are not whole items.
      promotes: whether it computes in the common dtype of its first two arguments.
      rounds_matmul_operands: whether its float32 results come from 16-bit matmuls.
      other_targets: for a pass, the targets of other ops that it calls.
      gpu_targets: the same, for a GPU alone.
      by_itemsize: the fields that are different for a dtype of that many bytes.
      emulated_handlers: the set of CUDA handlers that a CPU runs for it, in the emulator.
      target_name: the name in its targets, if that is not `name`.
      is_main: whether it gets all tests, or only those that options can affect.
    """

    name: str
    op: Callable
    oracle: Callable
    draw: Callable
    batched: Sequence[int]
    core: Any
    ragged: Sequence[Any]
    empty: Sequence[Any]
    even: Any
    large: Any
    lean: Any = None
    stress: Callable = lambda x: x
    plain_dtypes: Sequence[str] = ()
    has_loop: bool = False
    calls: Mapping[str, int] = dataclasses.field(default_factory=dict)
    splits_rows: bool = False
    promotes: bool = False
    rounds_matmul_operands: bool = False
    by_itemsize: Mapping[int, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    other_targets: Mapping[str, str] = dataclasses.field(default_factory=dict)
    gpu_targets: Mapping[str, str] = dataclasses.field(default_factory=dict)
    emulated_handlers: str = ""
    target_name: str = ""
    variant: str = ""
    is_main: bool = True

    @property
    def reference(self):
        return partial(self.oracle, jnp)

    def arguments(self, batch=(2, 3), core=None, dtype=jnp.float32, parameter_dtype=None, seed=0):
        drawn = self.draw(np.random.default_rng(seed), batch, self.core if core is None else core)
        dtypes = [
            dtype if i in self.batched else parameter_dtype or dtype for i in range(len(drawn))
        ]
        return [
            jnp.asarray(np.asarray(x, jnp.dtype(d) if x.dtype.kind in "fc" else np.int32))
            for x, d in zip(drawn, dtypes, strict=True)
        ]

    def target(self, kind):
        return f"{self.target_name or self.name}_{kind}"

    def targets(self, *passes):
        by_pass = {**(self.gpu_targets if platform_of() == "cuda" else {}), **self.other_targets}
        others = {target for p in passes for target in by_pass.get(p, "").split()}
        return {self.target(p) for p in passes if self.calls.get(p, 1)} | others

    def in_dtype(self, dtype):
        return dataclasses.replace(self, **self.by_itemsize.get(jnp.dtype(dtype).itemsize, {}))

    def items_for(self, elements):
        """The batch of `large` items that has about this many elements."""
        # The emulator is slow. But an item of a loss is one number, too few to measure an error.
        if self.emulated_handlers not in ("", "logits") and jax.default_backend() == "cpu":
            return (1,)
        return (elements // int(np.prod(np.ravel(self.large)[:2])),)

    def with_options(self, variant, *, draw=None, **options):
        return dataclasses.replace(
            self,
            op=partial(self.op, **options),
            oracle=partial(self.oracle, **options),
            draw=draw or self.draw,
            variant=variant,
            is_main=False,
        )


def _rows_and(parameters):
    def draw(rng, batch, n):
        return [rng.normal(0.5, 2, (*batch, n)), *rng.normal(1, 0.5, (parameters, n))]

    return draw


def _labels(rng, batch, n):
    labels = rng.integers(n, size=batch)
    labels.flat[:1], labels.flat[1:2], labels.flat[4::7] = 0, n - 1, -100
    return labels


def _logits_and_labels(rng, batch, n):
    labels = _labels(rng, batch, n)
    return [rng.normal(0, 2, (*batch, n)), labels]


# Part of a warp, a warp, a block, the widest held in registers, and streamed; packed or not.
_WIDTHS = [1, 8, 31, 128, 769, 1000, 4096, 8191, 16384, 40000, 65537]


def _norm(name, parameters):
    draw, op, oracle = _rows_and(parameters), getattr(jk, name), getattr(oracles, name)
    return Entry(name, op, oracle, draw, [0], 33, _WIDTHS, [0], 40, 1024, stress=lambda x: 1000 + x)


RMS_NORM, LAYER_NORM = _norm("rms_norm", 1), _norm("layer_norm", 2)


def _fused_norm(name):
    """Widths are whole packs. test_norm.py has those that the kernels do not take."""

    def draw(rng, batch, n):
        return [*rng.normal(0.5, 2, (2, *batch, n)), rng.normal(1, 0.5, n)]

    unfused = {p: f"rms_norm_{p}" for p in ("fwd", "jvp", "vjp")}
    return Entry(
        name,
        getattr(jk, name),
        getattr(oracles, name),
        draw,
        batched=[0, 1],
        core=24,
        ragged=[16, 8, 128, 776, 1000, 4096],
        empty=[0],
        even=40,
        large=1024,
        stress=lambda x: 100 + x,
        calls={"jvp": 0},
        other_targets={"jvp": "rms_norm_jvp" + " rms_norm_fwd" * (name == "gated_rms_norm")},
        by_itemsize={8: {"calls": dict.fromkeys(unfused, 0), "other_targets": unfused}},
        emulated_handlers="fused_norm",
    )


ADD_RMS_NORM, GATED_RMS_NORM = _fused_norm("add_rms_norm"), _fused_norm("gated_rms_norm")
CROSS_ENTROPY = Entry(
    "cross_entropy",
    jk.cross_entropy,
    oracles.cross_entropy,
    _logits_and_labels,
    batched=[0, 1],
    core=33,
    ragged=[1, 2, 31, 128, 769, 4096, 50257, 65537],
    empty=[],
    even=40,
    large=1031,
    stress=lambda x: 1e4 + 4 * x,
)


def _hidden_weight_and_labels(rng, batch, core):
    h, v = core
    return [rng.normal(size=(*batch, h)), rng.normal(0, h**-0.5, core), _labels(rng, batch, v)]


LINEAR_CROSS_ENTROPY = Entry(
    "linear_cross_entropy",
    jax.default_matmul_precision("highest")(jk.linear_cross_entropy),
    oracles.linear_cross_entropy,
    _hidden_weight_and_labels,
    batched=[0, 2],
    core=(8, 33),
    ragged=[(8, 31), (16, 2), (72, 769), (24, 4099)],
    empty=[],
    even=(12, 42),
    large=(40, 103),
    lean=(1024, 3),
    has_loop=True,
    by_itemsize={
        2: {
            "calls": {"fwd": 0, "vjp": 0},
            "other_targets": dict.fromkeys(["fwd", "vjp"], "logit_gemm"),
        }
    },
    emulated_handlers="logits",
    promotes=True,
)


def _biased_layer(rng, batch, core):
    hidden, weight, labels = _hidden_weight_and_labels(rng, batch, core)
    return [hidden, weight, rng.normal(size=core[1]), labels]


@jax.default_matmul_precision("highest")
def _log_probs(hidden, weight, bias, labels, **options):
    result = jk.linear_log_probs(hidden, weight, labels, bias=bias, **options)
    return result.log_probs, result.entropy, result.logsumexp


LINEAR_LOG_PROBS = dataclasses.replace(
    LINEAR_CROSS_ENTROPY,
    name="linear_log_probs",
    op=_log_probs,
    oracle=oracles.linear_log_probs,
    draw=_biased_layer,
    batched=[0, 3],
    even=(12, 44),
    calls={"fwd": 0, "jvp": 0, "vjp": 0},
    by_itemsize={2: {"other_targets": dict.fromkeys(["fwd", "vjp"], "logit_gemm")}},
)


def _with_teacher(xp, divergence, hidden, weight, **options):
    """The teacher is a constant, which every dtype holds exactly."""
    teacher_weight = xp.asarray(
        np.tile(np.arange(weight.shape[1]) ** 2 % 11 / 32, (8, 1)), weight.dtype
    )
    teacher = xp.ones_like(hidden.sum(-1, keepdims=True)) * xp.ones(8, hidden.dtype)
    return divergence(hidden, weight, teacher, teacher_weight, **options)


LINEAR_KL_DIVERGENCE = dataclasses.replace(
    LINEAR_LOG_PROBS,
    name="linear_kl_divergence",
    op=jax.default_matmul_precision("highest")(
        partial(_with_teacher, jnp, jk.linear_kl_divergence)
    ),
    oracle=lambda xp, *x, **options: _with_teacher(
        xp, partial(oracles.linear_kl_divergence, xp), *x, **options
    ),
    draw=lambda *args: _hidden_weight_and_labels(*args)[:2],
    batched=[0],
)
SOFTMAX = Entry(
    "softmax",
    jk.softmax,
    oracles.softmax,
    _rows_and(0),
    batched=[0],
    core=33,
    # Past the widths of one block come those of a cluster, and of two launches.
    ragged=[*_WIDTHS, 131072, 140_000, 270_001],
    empty=[0],
    even=40,
    large=1024,
    stress=lambda x: 100 + x,
)


def _some_ranks(top_k):
    """The values alone, with a k that grows with the width and so takes each of the paths."""
    return lambda *args: top_k(*args, -(-args[-1].shape[-1] // 16))[0]


TOP_K = Entry(
    "top_k",
    _some_ranks(jk.top_k),
    _some_ranks(oracles.top_k),
    _rows_and(0),
    batched=[0],
    core=33,
    ragged=[1, 8, 31, 250, 769, 4096, 8191, 20_001, 70_001],
    empty=[],
    even=40,
    large=1031,
    plain_dtypes=["float64"],
)


def _sequence_op(name, draw, keywords, **options):
    """The op and its oracle, taking the last of `draw`'s arguments as `keywords`."""

    def bound(function):
        def call(*args):
            split = len(args) - len(keywords)
            return function(
                *args[:split], **dict(zip(keywords, args[split:], strict=True)), **options
            )

        return call

    return {
        "name": name,
        "op": bound(getattr(jk, name)),
        "oracle": bound(getattr(oracles, name)),
        "draw": draw,
    }


def _variant(entry, variant, batched, **fields):
    return dataclasses.replace(entry, variant=variant, is_main=False, batched=batched, **fields)


def _first(count, draw):
    return lambda *args: draw(*args)[:count]


def _segment_ids(rng, batch, steps):
    """Runs of many lengths, with ids that come back."""
    chances = rng.choice([0.3, min(0.05, 3 / max(steps, 1))], (*batch, 1))
    return np.cumsum(rng.random((*batch, steps)) < chances, -1) % 2


def _recurrence(rng, batch, core):
    slowness = 10 ** rng.uniform(-3, 0, core[1])
    a = 1 - slowness * rng.random((*batch, *core))
    return [a, rng.normal(size=(*batch, *core)), rng.normal(size=(*batch, core[1]))]


def _constant_decay(rng, batch, core):
    _, b, initial = _recurrence(rng, batch, core)
    return [rng.uniform(-0.99, 0.99, core[1]), b, initial]


def _mamba(rng, batch, core):
    t, d, n = core
    x, B, C = (rng.normal(size=(*batch, t, width)) for width in (d, n, n))
    dt, A = rng.uniform(0.01, 0.5, x.shape), -(10 ** rng.uniform(-2.5, 0.5, (d, n)))
    return [x, dt, A, B, C, rng.normal(size=(*batch, d, n)), _segment_ids(rng, batch, t)]


def _convolution(rng, batch, core):
    t, c, k = core
    x, initial = (rng.normal(size=(*batch, steps, c)) for steps in (t, k - 1))
    return [x, rng.normal(0, 0.5, (k, c)), rng.normal(size=c), initial, _segment_ids(rng, batch, t)]


LINEAR_SCAN = Entry(
    **_sequence_op("linear_scan", _recurrence, ["initial"], axis=-2),
    batched=[0, 1, 2],
    core=(5, 4),
    ragged=[(1, 300), (16, 1), (63, 3), (65, 33), (257, 64), (4099, 1), (9000, 33), (70_000, 2)],
    empty=[(0, 3), (3, 0)],
    even=(12, 20),
    large=(140, 36),
    stress=lambda a: 1 - (1 - a) / 8,
)
SELECTIVE_SCAN = Entry(
    **_sequence_op("selective_scan", _mamba, ["initial", "segment_ids"]),
    batched=[0, 1, 3, 4, 5, 6],
    core=(19, 4, 5),
    ragged=[
        (1, 70, 16),
        (16, 2, 1),
        (63, 33, 4),
        (65, 31, 17),
        (257, 8, 256),
        (4099, 5, 16),
        (70, 35, 50),
    ],
    empty=[(0, 3, 2), (3, 0, 2), (3, 2, 0)],
    even=(12, 20, 8),
    large=(34, 36, 6),
    lean=(127, 250, 2),
    stress=lambda x: 100 + x,
    plain_dtypes=["float64"],
)
CAUSAL_CONV1D = Entry(
    **_sequence_op("causal_conv1d", _convolution, ["initial", "segment_ids"], activation="silu"),
    batched=[0, 3, 4],
    core=(7, 4, 4),
    ragged=[
        (1, 8, 4),
        (16, 1, 2),
        (2, 5, 4),
        (63, 33, 1),
        (65, 12, 3),
        (257, 7, 16),
        (4099, 8, 5),
        (70, 167, 4),
        (19, 129, 2),
    ],
    empty=[(0, 3, 4), (3, 0, 4)],
    even=(12, 20, 4),
    large=(70, 36, 4),
    stress=lambda x: 30 + x,
)


def _linear_attention(is_delta, has_channel_decay):
    def draw(rng, batch, core):
        t, d, key_heads, heads, v = core
        q, k = rng.normal(0, max(d, 1) ** -0.5, (2, *batch, t, key_heads, d))
        log_decay = -rng.exponential(0.1, (*batch, t, heads, *[d] * has_channel_decay))
        beta = [rng.uniform(0, 0.8, (*batch, t, heads))] * is_delta
        value, initial = (
            rng.normal(size=(*batch, t, heads, v)),
            rng.normal(size=(*batch, heads, d, v)),
        )
        return [q, k, value, log_decay, *beta, initial, _segment_ids(rng, batch, t)]

    name = "gated_delta_rule" if is_delta else "linear_attention"
    fields = _sequence_op(name, draw, ["initial", "segment_ids"])
    exact_op = jax.default_matmul_precision("highest")(fields["op"])
    return {**fields, "op": exact_op, "batched": range(6 + is_delta)}


GATED_DELTA_RULE = Entry(
    **_linear_attention(True, False),
    core=(5, 4, 1, 2, 4),
    ragged=[
        (1, 70, 2, 2, 5),
        (3, 2, 1, 1, 3),
        (63, 8, 1, 2, 72),
        (65, 31, 1, 1, 9),
        (257, 16, 1, 1, 8),
    ],
    empty=[(0, 3, 1, 2, 2), (3, 0, 1, 2, 2), (3, 2, 1, 2, 0)],
    even=(12, 20, 4, 4, 8),
    large=(70, 128, 1, 1, 64),
    lean=(256, 128, 1, 1, 8),
    stress=lambda q: 30 + q,
    has_loop=True,
    plain_dtypes=["float64"],
    rounds_matmul_operands=True,
    calls={"fwd": 2},
    splits_rows=True,
    emulated_handlers="linear_attention",
    target_name="recurrent_attention",
)


def _over_batch(function, *ranks):
    """Maps over the leading axes of the first argument, as the other ops do by themselves."""

    def mapped(*args):
        lifted = function
        for _ in range(args[0].ndim - ranks[0]):
            lifted = jax.vmap(lifted)
        return lifted(*args)

    return mapped


def _segments_for(rows):
    """Few and many, so that both ways of adding are taken."""
    return 1 + rows // 5


def _segment_op(reduction, is_sorted=False, **options):
    def draw(rng, batch, core):
        # Each segment has a row, since an empty maximum is infinite, and some are dropped.
        ids = rng.integers(-1, _segments_for(core[0]) + 1, (*batch, core[0]))
        ids[..., ::5] = np.arange(-(-core[0] // 5))
        ids[..., -1:], ids[..., 3:4] = _segments_for(core[0]) - 1, 0
        return [rng.normal(0.5, 2, (*batch, *core)), np.sort(ids) if is_sorted else ids]

    def op(data, ids):
        if is_sorted:  # The transforms roll their arguments.
            ids = jnp.sort(ids)
        reduce = getattr(jk, f"segment_{reduction}")
        return reduce(data, ids, _segments_for(len(ids)), indices_are_sorted=is_sorted, **options)

    def oracle(xp, data, ids):
        ids = xp.sort(ids) if is_sorted else ids
        totals = oracles.segment(xp, data, ids, _segments_for(ids.shape[-1]), reduction)
        return xp.where(xp.isinf(totals), 0.0, totals)

    def finite(data, ids):
        totals = op(data, ids)
        return jnp.where(jnp.isinf(totals), 0, totals)

    return {
        "name": f"segment_{reduction}",
        "op": _over_batch(finite, 2),
        "oracle": oracle,
        "draw": draw,
    }


SEGMENT_SUM = Entry(
    **_segment_op("sum", deterministic=True),
    batched=[0, 1],
    core=(11, 4),
    ragged=[(1, 300), (16, 1), (63, 3), (257, 40), (4099, 1), (9000, 5), (1001, 33)],
    empty=[(0, 3), (3, 0)],
    even=(12, 20),
    large=(700, 12),
    stress=lambda x: 1000 + x,
    splits_rows=True,
)
SEGMENT_MAX = dataclasses.replace(
    SEGMENT_SUM,
    **_segment_op("max", is_sorted=True),
    stress=lambda x: x,
    calls={"jvp": 2, "vjp": 2},
    is_main=False,
)


def _edges_for(nodes):
    """A fixed graph, with nodes that receive nothing, a hub, and edges to drop."""
    senders, receivers = np.random.default_rng(nodes).integers(-1, nodes + 1, (2, 3 * nodes))
    receivers[::3], senders[3:4], receivers[3:4] = nodes // 2, 3, 0
    return senders, receivers


def _graph_op(reduce, is_weighted=True):
    def draw(rng, batch, core):
        # Powers of two, so that no message is rounded into a tie.
        edges = np.arange(3 * core[0])
        weights = (-1) ** edges * 2.0 ** (edges // 2 % 11 - 8)
        return [rng.normal(size=(*batch, *core)), weights][: 1 + is_weighted]

    def op(features, weights=None):
        with (
            jax.ensure_compile_time_eval(),
            # The layout is XLA's code alone, in which initcheck finds reads that it cannot explain.
            jax.default_device(jax.devices("cpu")[0]),
            jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        ):
            nodes = features.shape[-2]
            graph = jax.device_get(jk.Graph.from_edges(*_edges_for(nodes), nodes))
        return jk.aggregate(graph, features, reduce=reduce, edge_weights=weights)

    def oracle(xp, features, weights=None):
        edges = _edges_for(features.shape[-2])
        weights = xp.ones(len(edges[0])) if weights is None else weights
        return oracles.aggregate(xp, features, weights, *edges, reduce=reduce)

    return {"name": "aggregate", "op": op, "oracle": oracle, "draw": draw}


AGGREGATE = Entry(
    **_graph_op("sum"),
    batched=[0],
    core=(7, 4),
    ragged=[(1, 300), (16, 1), (63, 3), (257, 40), (4099, 1), (1001, 128), (300, 33)],
    empty=[(3, 0)],
    even=(12, 20),
    large=(140, 40),
    lean=(64, 256),
    stress=lambda x: 1000 + x,
    calls={"jvp": 2, "vjp": 2},
    splits_rows=True,
)


def _points_and_centroids(rng, batch, core):
    n, d, k = core
    return [rng.normal(size=(*batch, n, d)), rng.normal(size=(k, d))]


NEAREST_CENTROID = Entry(
    "nearest_centroid",
    lambda points, centroids: jk.nearest_centroid(points, centroids)[1],
    lambda xp, points, centroids: oracles.nearest_centroid(xp, points, centroids)[1],
    _points_and_centroids,
    batched=[0],
    core=(5, 4, 3),
    ragged=[(1, 8, 300), (16, 1, 1), (63, 3, 9), (513, 5, 17)],
    empty=[(0, 3, 2)],
    even=(12, 8, 20),
    large=(140, 8, 10),
    calls={"jvp": 0},
    splits_rows=True,
)


def _queries_keys_and_values(rng, batch, core):
    t, s, heads, key_heads, width = core
    return [
        rng.normal(size=(*batch, *sizes, width)) for sizes in [(t, heads), *[(s, key_heads)] * 2]
    ]


# The blockwise form. tests/ops/attention has cuDNN and the kernels.
ATTENTION = Entry(
    "dot_product_attention",
    jax.default_matmul_precision("highest")(
        partial(jk.dot_product_attention, is_causal=True, implementation="xla")
    ),
    partial(oracles.dot_product_attention, is_causal=True),
    _queries_keys_and_values,
    batched=[0, 1, 2],
    core=(5, 6, 4, 2, 4),
    ragged=[(1, 300, 1, 1, 3), (4, 2, 1, 1, 2), (1100, 33, 2, 1, 5)],
    empty=[(0, 3, 2, 1, 4), (3, 0, 2, 1, 4), (3, 3, 2, 1, 0)],
    even=(12, 20, 4, 4, 4),
    large=(40, 36, 2, 1, 12),
    has_loop=True,
    calls={"fwd": 0, "jvp": 0, "vjp": 0},
    splits_rows=True,
)


def _grouped_rows(rng, batch, core):
    """The groups leave the last row out."""
    m, k, n, groups = core
    sizes = rng.multinomial(max(m - 1, 0), np.ones(groups) / groups, batch)
    return [rng.normal(size=(*batch, m, k)), rng.normal(size=(groups, k, n)), sizes]


def _ragged_dot(lhs, rhs, sizes):
    def one_item(lhs, sizes):
        return jk.ragged_dot(lhs, rhs.astype(lhs.dtype), sizes, "highest")

    return _over_batch(one_item, 2)(lhs, sizes)


_GROUPED_GEMMS = {
    "fwd": "grouped_gemm_out",
    "jvp": "grouped_gemm_out",
    "vjp": "grouped_gemm_lhs grouped_gemm_rhs",
}
RAGGED_DOT = Entry(
    "ragged_dot",
    _ragged_dot,
    oracles.ragged_dot,
    _grouped_rows,
    batched=[0, 2],
    core=(7, 4, 5, 3),
    ragged=[(2, 70, 3, 5), (3, 8, 8, 1), (131, 24, 40, 2), (65, 31, 9, 4), (67, 72, 8, 3)],
    empty=[(0, 3, 2, 2), (3, 0, 2, 2), (3, 2, 0, 2)],
    even=(12, 20, 8, 4),
    large=(70, 40, 24, 3),
    lean=(128, 256, 8, 2),
    has_loop=True,
    calls={"fwd": 0, "jvp": 0, "vjp": 0},
    by_itemsize={2: {"other_targets": _GROUPED_GEMMS}},
    gpu_targets={"vjp": "segment_sum_fwd"},
    splits_rows=True,
    emulated_handlers="experts",
)


def _quantized(format):
    """The rows' width picks the weight, which is a constant."""

    def draw(rng, batch, core):
        return [rng.normal(size=(*batch, *core))]

    def weight(x):
        return weights.drawn(format, (x.shape[-1], x.shape[-1] // 2 + 5))

    return Entry(
        "linear",
        lambda x: jk.linear(x, weight(x).quantized, precision="highest"),
        lambda xp, x: x @ weight(x).values.astype(x.dtype),
        draw,
        batched=[0],
        core=(3, 70),
        ragged=[(1, 1), (9, 129), (33, 64), (70, 300)],
        empty=[(0, 3)],
        even=(4, 512),
        large=(64, 256),
        has_loop=True,
        calls={"fwd": 0, "jvp": 0, "vjp": 0},
        by_itemsize={2: {"other_targets": dict.fromkeys(("fwd", "jvp", "vjp"), "few_rows")}},
        splits_rows=True,
        emulated_handlers="few_rows quantized",
        variant=format,
        is_main=format == "int4",
    )


QUANTIZED = list(map(_quantized, weights.FORMATS))


def _routed_tokens(rng, batch, core):
    t, d, f, experts, top = core
    w_in, w_out = (
        rng.normal(0, max(d, 1) ** -0.5, (experts, d, 2 * f)),
        rng.normal(size=(experts, f, d)),
    )
    ids = rng.integers(-1, experts + 1, (*batch, t, top))
    ids[..., :1] %= experts
    return [rng.normal(size=(*batch, t, d)), w_in, w_out, rng.uniform(0.1, 1, ids.shape), ids]


MOE = dataclasses.replace(
    RAGGED_DOT,
    name="moe",
    op=jax.default_matmul_precision("highest")(lambda *x: jk.moe(*x[:3], x[4], x[3])),
    oracle=lambda xp, *x: oracles.moe(xp, *x[:3], x[4], x[3]),
    draw=_routed_tokens,
    batched=[0, 3, 4],
    core=(5, 8, 8, 3, 2),
    ragged=[
        (1, 72, 8, 5, 1),
        (2, 8, 8, 2, 1),
        (33, 24, 40, 2, 3),
        (17, 32, 16, 4, 2),
        (3, 8, 136, 1, 5),
    ],
    empty=[(0, 3, 2, 2, 1), (3, 0, 2, 2, 1), (3, 2, 0, 2, 1), (3, 2, 2, 2, 0)],
    even=(12, 20, 8, 4, 2),
    large=(70, 40, 24, 3, 2),
    lean=(128, 256, 8, 2, 1),
)


def _as_stored(rng, batch, core):
    x, w_in, w_out, gates, ids = _routed_tokens(rng, batch, core)
    biases = (rng.normal(size=(len(w), w.shape[2])) for w in (w_in, w_out))
    return [x, *np.split(w_in.mT, 2, 1), w_out.mT, *biases, gates, ids]


@jax.default_matmul_precision("highest")
def _stored_moe(x, gate, up, w_out, bias_in, bias_out, gates, ids):
    options = {"bias_in": bias_in, "bias_out": bias_out, "transposed": True}
    return jk.moe(
        x, (gate, up), w_out, ids, gates, activation=lambda g, u: jnp.tanh(g) * (u + 1), **options
    )


def _stored_moe_oracle(xp, x, gate, up, w_out, bias_in, bias_out, gates, ids):
    options = {"bias_in": bias_in, "bias_out": bias_out}
    w_in = xp.concatenate([gate, up], 1).mT
    return oracles.moe(
        xp, x, w_in, w_out.mT, ids, gates, activation=lambda g, u: xp.tanh(g) * (u + 1), **options
    )


STORED_MOE = _variant(
    MOE,
    "as-stored",
    [0, 6, 7],
    op=_stored_moe,
    oracle=_stored_moe_oracle,
    draw=_as_stored,
    by_itemsize={
        2: {
            "other_targets": {
                "fwd": "grouped_gemm_lhs",
                "jvp": "grouped_gemm_lhs grouped_gemm_out",
                "vjp": "grouped_gemm_out grouped_gemm_rhs aggregate_fwd",
            }
        }
    },
)

OPS = [
    ATTENTION,
    RAGGED_DOT,
    MOE,
    STORED_MOE,
    SEGMENT_SUM,
    _variant(SEGMENT_SUM, "unordered", [0, 1], **_segment_op("sum")),
    _variant(
        SEGMENT_SUM,
        "sorted",
        [0, 1],
        **_segment_op("mean", is_sorted=True),
        calls=dict.fromkeys(("fwd", "jvp", "vjp"), 2),
    ),
    SEGMENT_MAX,
    _variant(SEGMENT_MAX, "unsorted", [0, 1], **_segment_op("min")),
    AGGREGATE,
    _variant(AGGREGATE, "mean", [0], **_graph_op("mean", is_weighted=False), calls={}),
    _variant(
        AGGREGATE, "max", [0], **_graph_op("max"), calls={"jvp": 3, "vjp": 3}, stress=lambda x: x
    ),
    NEAREST_CENTROID,
    *QUANTIZED,
    RMS_NORM,
    RMS_NORM.with_options("bare", draw=_rows_and(0), eps=0.25),
    ADD_RMS_NORM,
    GATED_RMS_NORM,
    dataclasses.replace(
        GATED_RMS_NORM.with_options("gate-first", gate_first=True),
        other_targets={"jvp": "rms_norm_jvp"},
    ),
    LAYER_NORM,
    LAYER_NORM.with_options("bare", draw=_rows_and(0), eps=0.25),
    CROSS_ENTROPY,
    CROSS_ENTROPY.with_options("smoothed", label_smoothing=0.2, z_loss=0.01),
    CROSS_ENTROPY.with_options("capped", softcap=3.0, label_smoothing=0.1),
    LINEAR_CROSS_ENTROPY,
    LINEAR_CROSS_ENTROPY.with_options("all-options", softcap=3.0, label_smoothing=0.1, z_loss=0.01),
    LINEAR_LOG_PROBS,
    LINEAR_LOG_PROBS.with_options("capped", softcap=3.0, temperature=0.7),
    LINEAR_KL_DIVERGENCE,
    LINEAR_KL_DIVERGENCE.with_options("reverse", reverse=True, temperature=2.0),
    SOFTMAX,
    TOP_K,
    LINEAR_SCAN,
    _variant(
        LINEAR_SCAN,
        "constant-reversed",
        [1, 2],
        **_sequence_op("linear_scan", _constant_decay, ["initial"], axis=-2, reverse=True),
    ),
    SELECTIVE_SCAN,
    _variant(
        SELECTIVE_SCAN,
        "bare",
        [0, 1, 3, 4],
        **_sequence_op("selective_scan", _first(5, _mamba), []),
    ),
    GATED_DELTA_RULE,
    dataclasses.replace(GATED_DELTA_RULE, **_linear_attention(False, True), is_main=False),
    CAUSAL_CONV1D,
    _variant(
        CAUSAL_CONV1D, "bare", [0], **_sequence_op("causal_conv1d", _first(2, _convolution), [])
    ),
]
MAIN_OPS = [entry for entry in OPS if entry.is_main]


def _label(entry):
    return "-".join(filter(None, (entry.name, entry.variant)))


each_op = pytest.mark.parametrize("entry", OPS, ids=_label)
each_main_op = pytest.mark.parametrize("entry", MAIN_OPS, ids=_label)


def each_core(field):
    cases = [
        pytest.param(entry, core, id=f"{entry.name}-{core}".replace(" ", ""))
        for entry in MAIN_OPS
        for core in getattr(entry, field)
    ]
    return pytest.mark.parametrize(("entry", "core"), cases)
