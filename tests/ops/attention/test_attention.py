"""Attention's masks, its three paths and its memory."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import emulation, oracles
from support.helpers import (
    ON_GPU,
    all_kernel_calls,
    collectives,
    compiled_text,
    exactly,
    kernel_calls,
    three_passes,
)

import jaxkern as jk
from jaxkern.testing._compare import assert_close, tolerance_for, widened
from jaxkern.testing._transforms import TRANSFORMS, pullback, pushforward

rng = np.random.default_rng

reference = partial(oracles.dot_product_attention, jnp)


def operands(queries, keys, heads, key_heads, width, dtype, batch=(2,)):
    shapes = (queries, heads), (keys, key_heads), (keys, key_heads)
    return [
        jnp.asarray(np.asarray(rng(i).normal(size=(*batch, *shape, width)), jnp.dtype(dtype)))
        for i, shape in enumerate(shapes)
    ]


def lengths(queries, keys):
    return {"query_seq_lengths": np.int32(queries), "key_value_seq_lengths": np.int32(keys)}


def cudnn_calls(hlo):
    return re.findall(r'custom_call_target="__cudnn\$fmha\w*?(Backward|)"', hlo)


# Queries, keys, heads, key heads and head size; the options; and whether cuDNN takes them.
CASES = [
    ((300, 300, 4, 2, 64), {}, True),
    ((257, 257, 2, 2, 128), {"is_causal": True}, True),
    ((65, 391, 3, 1, 32), {"is_causal": True, "scale": 0.3}, True),
    ((391, 63, 2, 2, 72), {"is_causal": True}, True),
    ((701, 701, 2, 1, 96), {"is_causal": True, "local_window_size": 130}, True),
    ((333, 500, 2, 2, 40), {"local_window_size": (7, 150)}, False),
    ((500, 130, 2, 2, 8), {"local_window_size": (31, 0)}, False),
    ((300, 300, 1, 1, 64), {"local_window_size": (200, -1)}, False),
    ((270, 300, 2, 1, 128), lengths([131, 999], [300, 0]), True),
    ((270, 300, 2, 2, 64), lengths([0, 270], [300, 129]) | {"is_causal": True}, True),
    ((270, 300, 2, 2, 64), lengths([270, 260], [1, 129]) | {"local_window_size": (9, 0)}, True),
    ((1, 4099, 8, 2, 128), {}, True),
]


@pytest.mark.quick(3)
@pytest.mark.parametrize("case", range(0, len(CASES), 1 if ON_GPU else 2))
def test_masks_heads_and_ragged_lengths(case):
    sizes, options, by_cudnn = CASES[case]
    args = operands(*sizes, ("float16", "bfloat16")[case % 3 == 0] if ON_GPU else "float32")
    passes = three_passes(partial(jk.dot_product_attention, **options))
    compiled = jax.jit(passes).lower(*args).compile()
    assert bool(kernel_calls(compiled.as_text())) == ON_GPU
    assert bool(all_kernel_calls(compiled.as_text())["flash_attention_vjp"]) == (
        ON_GPU and not by_cudnn
    )
    assert bool(cudnn_calls(compiled.as_text())) == (by_cudnn and ON_GPU)
    expected = exactly(three_passes(partial(reference, **options)), *args)
    # The gradient of a query with few keys cancels, after the output was rounded.
    assert_close(compiled(*args), expected, 2 * tolerance_for(args))


def test_the_oracle_is_jaxs_attention():
    args = operands(9, 11, 4, 2, 3, "float32")
    options = {
        "is_causal": True,
        "local_window_size": (4, 2),
        "scale": 0.7,
        **lengths([9, 5], [7, 11]),
    }
    bias, mask = (
        np.float32(rng(0).normal(size=(4, 9, 11))),
        (rng(1).random((2, 1, 9, 11)) < 0.7) | np.eye(9, 11, -2, bool) | np.eye(9, 11, 0, bool),
    )
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(*args, bias, mask, **options)
    assert_close(
        oracles.dot_product_attention(np, *map(widened, args), bias, mask, **options),
        expected,
        1e-5,
    )


@pytest.mark.slow
@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("bias_shape", "mask_shape", "options"),
    [
        ((2, 1, 1100, 1200), (1100, 1), {"is_causal": True}),
        ((4, 1, 1200), (2, 1, 1100, 1200), {"local_window_size": (50, 3)}),
    ],
)
def test_a_bias_and_a_mask_over_several_blocks(bias_shape, mask_shape, options):
    bias, mask = np.float32(rng(0).normal(size=bias_shape)), rng(1).random(mask_shape) < 0.8
    bias[..., :3] = -np.inf
    args = *operands(1100, 1200, 4, 2, 4, "float32"), jnp.asarray(bias)
    with jax.default_matmul_precision("highest"):
        found = jax.jit(three_passes(partial(jk.dot_product_attention, mask=mask, **options)))(
            *args
        )
    assert_close(
        found, exactly(three_passes(partial(reference, mask=mask, **options)), *args), 3e-5
    )


@pytest.mark.parametrize("scale", [-0.5, 0, jnp.float32(2)], ids=["negative", "zero", "an array"])
def test_any_scale(scale):
    args = operands(5, 6, 2, 2, 8, "bfloat16", ())
    expected = oracles.dot_product_attention(np, *map(widened, args), scale=float(scale))
    assert_close(jk.dot_product_attention(*args, scale=scale), expected, tolerance_for(args))


@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "stress",
    [
        lambda q, k, v: (q, k, v),
        lambda q, k, v: (q, k + 12, v),
        lambda q, k, v: (q, k, v + 30),
        lambda q, k, v: (6 * q, 2 * k, v),
    ],
    ids=["plain", "keys off centre", "values off centre", "sharp"],
)
def test_error_is_within_three_times_that_of_xla(dtype, stress):
    args = stress(*operands(*[1024 if ON_GPU else 200] * 2, 2, 1, 64, dtype))
    expected = jax.tree.leaves(exactly(three_passes(partial(reference, is_causal=True)), *args))

    def errors(attend):
        found = jax.tree.leaves(jax.jit(three_passes(partial(attend, is_causal=True)))(*args))
        return np.array(
            [np.linalg.norm(widened(a) - b) for a, b in zip(found, expected, strict=True)]
        )

    if dtype == "float16" and not ON_GPU:
        pytest.skip("XLA's own attention has no float16 on a CPU")
    ours, xla = errors(jk.dot_product_attention), errors(jax.nn.dot_product_attention)
    assert (ours <= 3 * xla).all(), ours / xla


@pytest.mark.gpu
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_of_cudnn_and_the_kernel(transform):
    ours, theirs = (partial(f, is_causal=True) for f in (jk.dot_product_attention, reference))
    args = operands(130, 140, 4, 2, 32, "float16")
    assert "cuDNN" in jk.explain(ours, *args)
    # cuDNN's gradient adds in no fixed order, but eager and jit check only the value.
    jk.testing.check(ours, *args, reference=theirs, transforms=[transform])


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        ((4099, 8, 2, 128), "bfloat16", {}),
        ((70_001, 8, 1, 64), "float16", lengths([1, 1, 0], [70_001, 33, 9])),
        ((1000, 3, 3, 40), "bfloat16", lengths([1, 1, 1], [-5, 0, 2000])),
        ((700, 10, 2, 72), "float16", {"local_window_size": (-70, 500), "scale": 3.0}),
        ((33, 4, 2, 8), "bfloat16", {"is_causal": True}),
        (
            (5000, 8, 2, 64),
            "bfloat16",
            {"is_causal": True, "query_offset": np.int32([4999, -1, 300])},
        ),
        (
            (5000, 4, 2, 128),
            "float16",
            {
                "local_window_size": (600, 0),
                "query_offset": np.int32([4999, 9000, 3]),
                "softcap": 2.0,
                "sinks": np.float32([-np.inf, 0, 3, 9]),
            },
        ),
        (
            (700, 20, 1, 256),
            "bfloat16",
            {"mask": np.arange(700) >= np.c_[[0, 333, 700]][:, None, None]},
        ),
    ],
)
def test_decoding(sizes, dtype, options, monkeypatch):
    if not ON_GPU:
        emulation.emulate(monkeypatch, "attention")
    q, k, v = operands(1, *sizes, dtype, (3,))
    expected = oracles.dot_product_attention(np, *map(widened, (q, k, v)), **options)
    cache_lengths = options.get("key_value_seq_lengths", np.full(3, sizes[0]))
    is_unused = (np.arange(sizes[0]) >= cache_lengths[:, None])[..., None, None]
    k, v = (jnp.where(is_unused, jnp.nan, x) for x in (k, v))

    def attend(q, k, buffer):
        shifted = buffer[1:].reshape(v.shape)
        return [jk.dot_product_attention(q, k, x, **options) for x in (v, shifted)]

    args = q, k, jnp.pad(v.ravel(), (1, 0))
    assert set(all_kernel_calls(compiled_text(attend, *args))) == {"decode_attention_fwd"}
    assert_close(jax.jit(attend)(*args), [expected] * 2, tolerance_for([q]))


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "query_offset": 497},
        {
            "mask": rng(0).random((2, 6, 3, 600)) < 0.5,
            "bias": np.float32(rng(1).random((6, 1, 600))),
        },
        {
            "mask_mod": lambda b, h, q, k: (k + q + h) % 3 != b,
            "score_mod": lambda x, b, h, q, k: x - 0.01 * h * abs(q - k),
            "query_offset": np.int32([400, 9]),
            "scale": jnp.float32(0.2),
        },
        {"segment_ids": np.int32([0, 0, 1]), "key_segment_ids": np.int32(np.arange(600) // 290)},
    ],
    ids=["causal", "arrays", "functions", "documents"],
)
def test_decoding_a_few_queries_with_their_logsumexp(options, monkeypatch):
    if not ON_GPU:
        emulation.emulate(monkeypatch, "attention")
    args = operands(3, 600, 6, 2, 40, "float16")
    attend = partial(jk.dot_product_attention, return_residual=True, **options)
    compiled = jax.jit(attend).lower(*args).compile()
    assert set(all_kernel_calls(compiled.as_text())) == {"decode_attention_fwd"}
    expected = exactly(partial(reference, return_residual=True, **options), *args)
    assert_close(compiled(*args), expected, tolerance_for(args))


@pytest.mark.gpu
def test_value_and_grad_runs_one_forward_pass():
    loss = jax.value_and_grad(lambda *a: jnp.sum(jk.dot_product_attention(*a) ** 2), (0, 1, 2))
    assert sorted(cudnn_calls(compiled_text(loss, *operands(256, 256, 2, 2, 64, "bfloat16")))) == [
        "",
        "Backward",
    ]


@pytest.mark.gpu
def test_more_sequences_than_a_grid_axis_holds():
    args = operands(4, 5, 1, 1, 8, "bfloat16", (80_000,))
    found = jax.jit(three_passes(jk.dot_product_attention))(*args)
    assert_close(found, exactly(three_passes(reference), *args), 3 * tolerance_for(args))


@pytest.mark.gpu
def test_operands_that_start_one_element_into_a_buffer():
    args = operands(130, 150, 2, 1, 40, "bfloat16")

    def tangent(*arrays):
        return jax.jvp(jk.dot_product_attention, arrays[:3], arrays[3:])[1]

    def from_buffers(*buffers):
        return tangent(*args, *(b[1:].reshape(x.shape) for b, x in zip(buffers, args, strict=True)))

    found = jax.jit(from_buffers)(*(jnp.pad(x.ravel(), (1, 0)) for x in args))
    assert_close(found, jax.jit(tangent)(*args, *args), 0)


@pytest.mark.gpu
def test_twenty_tangents_have_the_same_bits():
    args = operands(2000, 2000, 8, 8, 128, "bfloat16", (3,))
    run = jax.jit(pushforward(partial(jk.dot_product_attention, is_causal=True)))
    (first,) = run(*args)
    assert all(jnp.array_equal(run(*args)[0], first) for _ in range(20))


def test_explain_names_each_path():
    args = operands(16, 16, 2, 2, 64, "bfloat16")
    text = jk.explain(three_passes(jk.dot_product_attention), *args)
    if not ON_GPU:
        assert text.count("blockwise JAX, because the attention kernels need a GPU") == 3
        return
    assert text.count("cuDNN") == 2 and "the attention kernels" in text
    text = jk.explain(jk.dot_product_attention, *args, local_window_size=3)
    assert "the attention kernels, because cuDNN has only causal windows" in text


@pytest.mark.parametrize("options", [{"is_causal": True}, {"local_window_size": 100}], ids=str)
def test_no_derivative_holds_queries_by_keys(options):
    def all_orders(q, k, v):
        def tangent(*args):
            return jax.jvp(partial(jk.dot_product_attention, **options), args, args)[1]

        gradient = jax.grad(lambda *a: jnp.sum(tangent(*a) ** 2), (0, 1, 2))
        return gradient(q, k, v)

    length = 2**15
    hlo = compiled_text(all_orders, *[jax.ShapeDtypeStruct((length, 4, 8), jnp.float32)] * 3)
    shapes = {shape for shape in re.findall(r"\w\[([\d,]+)\]", hlo)}
    assert max(np.prod(np.int64(shape.split(","))) for shape in shapes) <= 8 * 128 * length


@pytest.mark.huge
def test_grad_of_jvp_at_length_65536():
    shape = 65536, 16, 128
    args = [jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i in range(6)]

    def last_rows(attend, keep):
        def loss(q, k, v, *tangents):
            d_out = jax.jvp(attend, (keep(q), k, v), (keep(tangents[0]), *tangents[1:]))[1][-4:]
            return jnp.sum(d_out.astype(jnp.float32) ** 2), d_out

        return jax.jit(jax.grad(loss, (1, 2), has_aux=True))

    found = last_rows(partial(jk.dot_product_attention, is_causal=True), lambda q: q)(*args)
    mask = np.arange(shape[0]) <= np.arange(shape[0])[-4:, None]
    with jax.default_matmul_precision("highest"):
        theirs = last_rows(partial(jax.nn.dot_product_attention, mask=mask), lambda q: q[-4:])
        expected = theirs(*(x.astype(jnp.float32) for x in args))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert jnp.linalg.norm((a - b).ravel()) < 0.02 * jnp.linalg.norm(b.ravel())


@pytest.mark.huge
def test_offsets_past_2_to_the_32():
    ends, count = operands(128, 128, 8, 1, 128, "bfloat16"), 2**15 + 16
    window = {"local_window_size": (90, 70)}  # cuDNN does not take it.

    def through_huge_arrays(*args):
        spread = (
            jax.lax.pad(x, x.dtype.type(0), [(0, 0, count - 2)] + [(0, 0, 0)] * 3) for x in args
        )
        return jk.dot_product_attention(*spread, **window)[:: count - 1]

    for transform in pushforward, pullback:
        expected = exactly(transform(partial(reference, **window)), *ends)
        assert_close(
            jax.jit(transform(through_huge_arrays))(*ends), expected, 2 * tolerance_for(ends)
        )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("key_heads", [1, 2])
def test_sharded_batch_and_heads_need_no_gather(kind, key_heads):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu"))
    args = *operands(9, 7, 4, key_heads, 4, "float32"), np.float32(rng(0).normal(size=(4, 1, 7)))
    specs = P("a", None, "b"), *[P("a", None, "b" if key_heads > 1 else None)] * 2, P("b")

    def passes(attend):
        def of(*args):
            out, pull = jax.vjp(partial(attend, is_causal=True), *args)
            return out, pull(out), jax.jvp(partial(attend, is_causal=True), args, args)[1]

        return of

    expected = exactly(passes(reference), *args)
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(passes(jk.dot_product_attention)).lower(*placed).compile()
        assert_close(compiled(*placed), expected, 3e-5)
    assert set(collectives(compiled.as_text())) <= {"all-reduce"}


def test_several_blocks_inside_shard_map():
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    args = jax.device_put(operands(2100, 9, 1, 1, 2, "float32"), NamedSharding(mesh, P("a")))
    attend = jax.shard_map(jk.dot_product_attention, mesh=mesh, in_specs=P("a"), out_specs=P("a"))

    def second_order(f):
        return pullback(pushforward(f))

    expected = exactly(second_order(reference), *jax.device_get(args))
    assert_close(jax.jit(second_order(attend))(*args), expected, 1e-4)
