"""Documents, offsets, caps, sinks, other widths and the logsumexp, on every path."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import emulation, oracles
from support.attention import assert_passes, documents, normal, operands
from support.emulation import each_card, each_path
from support.helpers import ON_GPU, all_kernel_calls, collectives, exactly, three_passes

import jaxkern as jk
from jaxkern.testing._compare import assert_close, tolerance_for, widened
from jaxkern.testing._transforms import TRANSFORMS, pullback

HANDLERS = "attention"
path = emulation.path
rng = np.random.default_rng


def both(**options):
    """The op and its oracle. A fourth argument is the sinks."""
    return [
        lambda q, k, v, sinks=None, f=f: f(q, k, v, sinks=sinks, **options)
        for f in (jk.dot_product_attention, partial(oracles.dot_product_attention, jnp))
    ]


def assert_right(path, args, **options):
    assert_passes(path, lambda f, q, k, v, sinks=None: f(q, k, v, sinks=sinks, **options), args)


def padded_at_the_end(length):
    return (documents(length, 100, 256, length - 9) + 1) % 4


OPTIONS = {
    "documents": {"segment_ids": documents(400, 1, 127, 128, 385), "is_causal": True},
    "documents both ways": {"segment_ids": padded_at_the_end(400)},
    "unsorted ids": {
        "segment_ids": np.int32([-(2**31), 7, 39, 2**31 - 1])[
            np.arange(400) // 130 % 2 * 2 + rng(0).integers(2, size=400)
        ]
    },
    "ids that come back": {"segment_ids": np.int32(np.arange(400) // 128 % 2), "is_causal": True},
    "key ids": {"segment_ids": documents(400, 9, 300), "key_segment_ids": documents(400, 260) * 2},
    "offset": {"query_offset": np.int32([-150]).reshape(()), "is_causal": True},
    "known offset": {"query_offset": 130, "local_window_size": (200, 0)},
    "softcap": {"softcap": 1.5, "is_causal": True},
    "two-sided window": {"local_window_size": (3, 270)},
    "everything": {
        "segment_ids": documents(400, 70),
        "query_offset": np.array(20, np.int32),
        "local_window_size": (290, 5),
        "softcap": 3.0,
        "query_seq_lengths": np.int32(390),
        "key_value_seq_lengths": np.int32(333),
        "scale": 0.7,
    },
}


@pytest.mark.quick(7)
@each_path
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(path, name):
    index = list(OPTIONS).index(name)
    args = operands(400, 400, 1, 1, 8, 8, ("float16", "bfloat16")[index % 3 == 1])
    assert_right(path, args[: 3 + index % 2], **OPTIONS[name])


@pytest.mark.slow
@pytest.mark.quick(4)
@each_card
@pytest.mark.parametrize(
    "widths",
    [(64, 64), (128, 128), (72, 40), (16, 96), (192, 128), (136, 8), (256, 256), (8, 200)],
    ids=str,
)
def test_each_width(path, widths):
    ids = {"segment_ids": documents(70, 30), "key_segment_ids": documents(140, 7)}
    assert_right(
        path, operands(70, 140, 1, 1, *widths), softcap=4.0 if widths[1] % 64 else None, **ids
    )


@pytest.mark.quick(2)
@each_card
@pytest.mark.parametrize(
    "wanted_tasks", [1, 8, 999], ids=["one part", "two parts", "a part for each head"]
)
def test_grouped_heads_and_a_batch(path, wanted_tasks, monkeypatch):
    monkeypatch.setattr("jaxkern._ops.attention.flash._WANTED_TASKS", wanted_tasks)
    options = {
        "query_offset": np.int32([3, 30]),
        "key_value_seq_lengths": np.int32([99, 20]),
        "is_causal": True,
    }
    assert_right(path, operands(20, 33, 8, 2, 8, 16, batch=(2,)), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_many_tiles_are_right_and_repeat_bit_for_bit(widths, softcap):
    args = operands(1100, 1100, 8, 2, *widths, "bfloat16", (3,))
    ids = np.stack([documents(1100), documents(1100, 300, 301, 900), padded_at_the_end(1100)])
    ours, oracle = (
        jax.jit(three_passes(f)) for f in both(segment_ids=ids, is_causal=True, softcap=softcap)
    )
    first = jax.device_get(ours(*args))
    with jax.enable_x64(True):  # On the GPU, where it takes a moment.
        exact = jax.device_get(oracle(*map(widened, args)))
    assert_close(first, exact, 3 * tolerance_for(args))
    for _ in range(20):
        assert all(map(np.array_equal, jax.tree.leaves(ours(*args)), jax.tree.leaves(first)))


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1024, 8200])
def test_whatever_runs_agrees_with_cudnn(length):
    """On Hopper the value is the kernels', and at the greater length cuDNN's gradient takes it."""
    args = operands(length, length, 32, 8, 128, 128, "bfloat16")[:3]
    chosen, cudnn = (
        jax.jit(pullback(both(is_causal=True, implementation=name)[0])) for name in (None, "cudnn")
    )
    assert_close(chosen(*args), cudnn(*args), 3 * tolerance_for(args))
    is_hopper = jax.devices()[0].compute_capability == "9.0"
    assert all_kernel_calls(chosen.lower(*args).as_text())["flash_attention_fwd"] == is_hopper


@pytest.mark.gpu
def test_more_tiles_than_one_block_plans():
    """The documents are alike, so each has the first one's results."""
    args = operands(100, 100, 1, 1, 8, 8)[:3]
    packed, _ = both(segment_ids=np.arange(40_000) // 100, is_causal=True)

    def passes(f, *args):
        out, pull = jax.vjp(f, *args)
        return out, jax.jvp(f, args, args)[1], pull(out)

    expected = exactly(partial(passes, both(is_causal=True)[1]), *args)
    args, expected = jax.tree.map(lambda x: np.tile(x, (400, 1, 1)), (args, expected))
    assert_close(jax.jit(partial(passes, packed))(*args), expected, 3 * tolerance_for(args))


def test_documents_in_several_blocks():
    options = {
        "segment_ids": documents(1100, 500, 1024),
        "softcap": 2.0,
        "local_window_size": (300, 9),
    }
    for offset in 7, np.array(7):
        with jax.default_matmul_precision("highest"):
            assert_right(
                "jax", operands(1100, 1100, 2, 1, 3, 2, "float32"), query_offset=offset, **options
            )


@pytest.mark.slow
@pytest.mark.quick(2)
@each_card
@pytest.mark.parametrize("softcap", [None, 50.0, 2.0])
# On a CPU, XLA has no float16, and does not round the scores' gradient, which keys off centre test.
@pytest.mark.parametrize("dtype", ["bfloat16", *["float16"] * ON_GPU])
@pytest.mark.parametrize(
    "stress", ["none", *["keys off centre"] * ON_GPU, "values off centre", "sharp"]
)
def test_error_is_within_three_times_that_of_xla(path, dtype, softcap, stress):
    length = 1024 if ON_GPU else 140
    q, k, v, sinks = operands(length, length, 2, 1, 32, 32, dtype)
    args = (
        q * (1 + 7 * (stress == "sharp")),
        k + 12 * (stress == "keys off centre"),
        v + 30 * (stress == "values off centre"),
    )
    args, ids = [x.astype(dtype) for x in args], documents(length, 50)
    ours, oracle = (
        lambda *x, f=f: f(*x, sinks) for f in both(segment_ids=ids, is_causal=True, softcap=softcap)
    )

    def xla(q, k, v):
        """`jax.nn`'s formula and roundings, with the options."""
        einsum = partial(
            jnp.einsum, precision={"bfloat16": "BF16_BF16_F32", "float16": "F16_F16_F32"}[dtype]
        )
        scores = einsum("thd,sd->hts", q, k[:, 0], preferred_element_type=jnp.float32) * 32**-0.5
        scores = softcap * jnp.tanh(scores / softcap) if softcap else scores
        scores = jnp.where((ids[:, None] == ids) & np.tri(length, dtype=bool), scores, -jnp.inf)
        scores = jnp.concatenate(
            [scores, jnp.broadcast_to(sinks[:, None, None], (2, length, 1))], -1
        )
        return jnp.einsum("hts,sd->thd", jax.nn.softmax(scores)[..., :-1].astype(dtype), v[:, 0])

    expected = jax.tree.leaves(exactly(three_passes(oracle), *args))

    def errors(f):
        found = jax.tree.leaves(jax.jit(three_passes(f))(*args))
        return np.array(
            [np.linalg.norm(widened(a) - b) for a, b in zip(found, expected, strict=True)]
        )

    ratios = errors(ours) / errors(xla)
    assert (ratios <= 3).all(), ratios


@each_path
def test_huge_scores(path):
    """Each row has one key that outweighs the rest, and a logsumexp that float32 cannot hold."""
    q, k, v, _ = operands(40, 40, 1, 1, 8, 8, "bfloat16")
    q[::3] *= 2**20
    ours, oracle = (lambda v, f=f: f(q, k, v) for f in both(local_window_size=9))
    assert_close(
        jax.jit(three_passes(ours))(v), exactly(three_passes(oracle), v), 2 * tolerance_for([v])
    )


def garbage_cases(attend, oracle):
    args, kept = operands(150, 150, 2, 1, 8, 8), slice(40, 100)
    args = [*args[:3], *(np.roll(x, 1, -1) for x in args[:3]), args[0][::-1].copy()]

    def passes(f, *x):
        out, pull = jax.vjp(f, *x[:3])
        return [y[kept] for y in (out, jax.jvp(f, x[:3], x[3:6])[1], *pull(x[6]))], out

    expected, run = exactly(partial(passes, oracle), *args)[0], jax.jit(partial(passes, attend))
    for i in range(len(args)):
        spoiled = [x.copy() for x in args]
        spoiled[i][[39, 100, 149], 0] = np.nan if i % 2 else np.inf
        found, out = run(*spoiled)
        assert_close(found, expected, 3 * tolerance_for(args), f"operand {i}")
        assert np.isfinite(out[39]).all() == (i >= 3) and np.isfinite(out[:39]).all()


@pytest.mark.slow
@each_card
def test_garbage_in_other_documents_and_past_the_lengths(path):
    lengths = dict.fromkeys(["query_seq_lengths", "key_value_seq_lengths"], np.int32(100))
    garbage_cases(*both(segment_ids=documents(150, 40), is_causal=True, **lengths))


def test_garbage_in_other_documents_blockwise():
    options = {"segment_ids": documents(150, 40, 100), "is_causal": True}
    garbage_cases(both(implementation="xla", **options)[0], both(**options)[1])


@pytest.mark.slow
@pytest.mark.quick(2)
@each_path
def test_documents_and_decoding_agree_with_separate_runs(path):
    args = operands(90, 90, 2, 1, 8, 16)
    options = {"is_causal": True, "local_window_size": 30, "softcap": 3.0}

    def in_pieces(q, k, v, sinks):
        attend = partial(jk.dot_product_attention, sinks=sinks, **options)
        prompt = attend(q[:50], k[:50], v[:50])
        steps = jax.lax.map(
            lambda t: attend(q[t][None], k[:70], v[:70], query_offset=t)[0], jnp.arange(50, 53)
        )
        rest = attend(q[53:70], k[:70], v[:70], query_offset=53)
        return jnp.concatenate([prompt, steps, rest, attend(q[70:], k[70:], v[70:])])

    packed, _ = both(segment_ids=documents(90, 70), **options)
    found, expected = (jax.jit(three_passes(f))(*args) for f in (in_pieces, packed))
    assert_close(found, expected, 3 * tolerance_for(args))


@pytest.mark.quick(1)
@each_card
@pytest.mark.parametrize("transform", [name for name in TRANSFORMS if TRANSFORMS[name].order < 2])
def test_transforms_of_the_kernels(path, transform):
    args = *map(jnp.asarray, operands(9, 9, 2, 1, 8, 16)), jnp.asarray(documents(9, 4))
    ours, oracle = (
        lambda *x, i=i: both(segment_ids=x[4], softcap=2.0)[i](*x[:4]) for i in range(2)
    )
    jk.testing.check(
        ours, *args, reference=oracle, transforms=[transform], tolerance=3 * tolerance_for(args)
    )


@pytest.mark.on_cpu
@pytest.mark.quick(2)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_blockwise(transform):
    args = (
        *map(jnp.asarray, operands(9, 9, 2, 1, 3, 2, "float32")),
        jnp.asarray(documents(9, 4)),
        jnp.int32(1),
    )
    options = {"softcap": 2.0, "is_causal": True}
    ours, oracle = (
        lambda *x, i=i: both(segment_ids=x[4], query_offset=x[5], **options)[i](*x[:4])
        for i in range(2)
    )
    with jax.default_matmul_precision("highest"):  # A mesh is made of GPUs, if there are any.
        jk.testing.check(ours, *args, reference=oracle, transforms=[transform])


@pytest.mark.on_cpu
@pytest.mark.quick(2)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_sharded_batch_and_heads_need_no_gather(axis_type, dtype, monkeypatch):
    if dtype == "float16":
        emulation.emulate(monkeypatch, HANDLERS)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    args = *operands(9, 9, 4, 2, 8, 8, dtype, (2,)), np.stack([documents(9, 4), documents(9, 1)])
    specs = *[P("a", None, "b")] * 3, P("b"), P("a")

    def passes(which, *args):
        attend = both(segment_ids=args[4])[which]
        out, pull = jax.vjp(attend, *args[:4])
        return out, pull(out), jax.jvp(attend, args[:4], args[:4])[1]

    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(partial(passes, 0)).lower(*placed).compile()
        found = compiled(*placed)
    assert_close(found, exactly(partial(passes, 1), *args), 3 * tolerance_for(args))
    assert set(collectives(compiled.as_text())) == {"all-reduce"}  # Of the sinks' gradient.
    assert bool(all_kernel_calls(compiled.as_text())) == (dtype == "float16")


@pytest.mark.on_cpu
def test_the_logsumexp_has_the_sink_and_wide_ids_stay_distinct():
    q, k, v, sinks = operands(3, 3, 2, 1, 4, 4, "float32")
    with jax.enable_x64(True):
        ids = np.int64([1, 2**32 + 1, -(2**40)])
        _, found = jk.dot_product_attention(
            q, k, v, sinks=sinks, segment_ids=ids, return_residual=True
        )
    assert_close(found, np.logaddexp(np.sum(q * k, -1) / 2, sinks), 1e-6)


@pytest.mark.slow
@pytest.mark.quick(2)
@each_path
def test_a_traced_scale_and_window(path):
    def call(f, q, k, v, scale, left):
        return f(q, k, v, scale=scale, local_window_size=(left, 3), query_offset=5)

    args = operands(150, 150, 2, 1, 8, 8)[:3]
    for scale in -0.6, 0:
        assert_passes(path, call, [*args, np.float32(scale), np.int32(70)])


@pytest.mark.quick(2)
@each_path
def test_attention_merged_from_parts_has_the_derivatives_of_the_whole(path):
    def call(f, q, k, v):
        if f is not jk.dot_product_attention:
            return f(q, k, v, is_causal=True)
        (a, x), (b, y) = (
            f(
                q,
                k[i : i + 70],
                v[i : i + 70],
                is_causal=True,
                query_offset=-i,
                return_residual=True,
            )
            for i in (0, 70)
        )
        assert x.dtype == jnp.float32
        return (b + jax.nn.sigmoid(x - y)[..., None] * (a - b.astype(x.dtype))).astype(a.dtype)

    assert_passes(path, call, operands(140, 140, 2, 1, 8, 8)[:3])


@pytest.mark.quick(2)
@each_path
def test_an_infinite_sink_takes_all_the_weight(path):
    q, k, v, _ = operands(9, 9, 2, 1, 8, 8)
    infinite, finite = (np.float32([sink, 0]) for sink in (np.inf, 1e4))
    found = jax.jit(three_passes(both()[0]))(q, k, v, infinite)
    assert_close(found, exactly(three_passes(both()[1]), q, k, v, finite), 3 * tolerance_for([q]))
    assert not found[0][:, 0].any()


@pytest.mark.quick(1)
@each_card
def test_the_gradient_keeps_its_digits_if_keys_and_values_are_both_off_centre(path):
    """With each row's sum of `d_out * out` taken from the rounded output, it is far off."""
    q, k, v, _ = operands(140, 140, 2, 2, 64, 64, "float32")
    shifted = q, k + 10 * normal(64, seed=5), v + 2 * normal(64, seed=6)
    args = [x.astype(jnp.bfloat16) for x in shifted]
    ours, exact = (pullback(f, (0,)) for f in both(segment_ids=documents(140), is_causal=True))
    (found,), (expected,) = jax.jit(ours)(*args), exactly(exact, *args)
    assert np.linalg.norm(widened(found) - expected) < 0.04 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"segment_ids": np.zeros(5, int)},
            ValueError,
            "with 5 queries and 6 keys, segment_ids needs key_segment_ids",
        ),
        ({"key_segment_ids": np.zeros(6, int)}, ValueError, "key_segment_ids needs segment_ids"),
        (
            {"segment_ids": np.zeros(1, int), "key_segment_ids": np.zeros(6, int)},
            ValueError,
            r"segment_ids must have shape \(5,\)",
        ),
        ({"query_offset": 1.0}, TypeError, "query_offset must be integers"),
        ({"softcap": 0}, ValueError, r"softcap must be in \(0, inf\)"),
        ({"sinks": np.zeros(1)}, ValueError, r"sinks must have shape \(2,\)"),
        ({"dropout_rate": 0.1}, ValueError, "a dropout_rate needs a dropout_key"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=f"dot_product_attention: {message}"):
        jk.dot_product_attention(*operands(5, 6, 2, 1, 4, 4)[:3], **options)
