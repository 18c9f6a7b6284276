"""What the ops accept, and what they say about the rest."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk

x, labels = np.ones((3, 4), np.float32), np.zeros(3, np.int32)
A, B = np.ones((4, 2), np.float32), np.ones((3, 2), np.float32)
key = partial(jax.random.key, 0)
q, attend = np.stack([x, x]), jk.dot_product_attention
graph = partial(jk.Graph.from_edges, labels, labels, 3)

MISTAKES = [
    (lambda: jk.rms_norm(labels), TypeError, "rms_norm: x must be float16.*got int32"),
    (lambda: jk.rms_norm([1.0]), TypeError, "rms_norm: x must be an array, got list"),
    (lambda: jk.rms_norm(1.0), ValueError, r"rms_norm: x must have 1 or more axes, got shape \(\)"),
    (lambda: jk.rms_norm(x, x), ValueError, r"weight must have shape \(4,\), got \(3, 4\)"),
    (lambda: jk.rms_norm(x, eps=-1), ValueError, r"eps must be in \[0, inf\), got -1"),
    (lambda: jk.rms_norm(x, eps=np.nan), ValueError, "eps must be in"),
    (lambda: jax.jit(lambda e: jk.rms_norm(x, eps=e))(1.0), TypeError, "known while tracing"),
    (
        lambda: jk.layer_norm(x, None, x[:, 0]),
        ValueError,
        r"layer_norm: bias must have shape \(4,\)",
    ),
    (lambda: jk.layer_norm(x.astype(jnp.float8_e4m3fn)), TypeError, "got float8_e4m3fn"),
    (lambda: jk.cross_entropy(x, x[:, 0]), TypeError, "labels must be integers, got float32"),
    (lambda: jk.cross_entropy(x, labels[:, None]), ValueError, r"labels must have shape \(3,\)"),
    (lambda: jk.cross_entropy(x[:, :0], labels), ValueError, "1 or more classes"),
    (lambda: jk.cross_entropy(x, labels, reduction="avg"), ValueError, "reduction.*'mean'.*'avg'"),
    (lambda: jk.cross_entropy(x, labels, label_smoothing=2), ValueError, r"in \[0, 1\], got 2"),
    (lambda: jk.cross_entropy(x, labels, softcap=0), ValueError, r"softcap must be in \(0, inf\)"),
    (
        lambda: jk.cross_entropy(x, labels, ignore_index=0.5),
        TypeError,
        "ignore_index must be an int",
    ),
    (
        lambda: jk.linear_cross_entropy(x, A.T, labels),
        ValueError,
        r"\(4, vocabulary\).*got \(2, 4\)",
    ),
    (
        lambda: jk.linear_cross_entropy(x, A, labels, token_weights=x),
        ValueError,
        "token_weights must",
    ),
    (
        lambda: jk.linear_cross_entropy(x, A, labels, recompute=1),
        TypeError,
        "recompute must be True",
    ),
    (lambda: jk.softmax(x, axis=(0, -2)), ValueError, "softmax: axis must not repeat"),
    (lambda: jk.top_k(x, 5), ValueError, r"top_k: k must be in \[0, 4\], got 5"),
    (lambda: jax.jit(jk.top_k)(x, 2), TypeError, "k must be an int that is known while tracing"),
    (lambda: jk.top_k(x * 1j, 1), TypeError, "integers or bools, got complex64"),
    (lambda: jk.sample(0, x), TypeError, "sample: key must come from jax.random.key, got int32"),
    (lambda: jk.sample(jax.random.split(key(), 3), x), ValueError, "use vmap for several"),
    (lambda: jk.sample(key(), x[:, :0]), ValueError, "1 or more tokens"),
    (lambda: jk.sample(key(), x, temperature=-1), ValueError, r"in \[0, inf\], got -1"),
    (lambda: jk.sample(key(), x, top_k=0.5), TypeError, "top_k must be integers"),
    (lambda: jk.sample(key(), x, top_p=np.array([1, 90, 1])), ValueError, "top_p.*got 90"),
    (lambda: jk.sample(key(), x, min_p=x[0]), ValueError, r"min_p must broadcast to shape \(3,\)"),
    (lambda: jk.linear_scan(x, x, axis=2), ValueError, r"linear_scan: axis must be in \[-2, 2\)"),
    (lambda: jk.linear_scan(x, x[:1], axis=0), ValueError, r"a must broadcast to shape \(1, 4\)"),
    (
        lambda: jk.linear_scan(x, x, axis=1, initial=x[0]),
        ValueError,
        r"initial must have shape \(3,\)",
    ),
    (
        lambda: jk.linear_scan(x, x, axis=0, reverse="no"),
        TypeError,
        "reverse must be True or False",
    ),
    (lambda: jk.selective_scan(x, x, A.T, B, B), ValueError, r"A must have shape \(4, N\)"),
    (
        lambda: jk.selective_scan(x, x, A, B, x),
        ValueError,
        r"selective_scan: C must have shape \(3, 2\)",
    ),
    (
        lambda: jk.selective_scan(x, x, A, B, B, initial=B),
        ValueError,
        r"initial must have shape \(4, 2\)",
    ),
    (lambda: jk.selective_scan(x, x, A, B, B, segment_ids=x[:, 0]), TypeError, "must be integers"),
    (lambda: jk.causal_conv1d(x, A), ValueError, r"causal_conv1d: weight must have shape \(K, 4\)"),
    (lambda: jk.causal_conv1d(x, x, activation="relu"), ValueError, "activation.*'silu'.*'relu'"),
    (lambda: jk.causal_conv1d(x, x, initial=x), ValueError, r"initial must have shape \(2, 4\)"),
    (lambda: jk.causal_conv1d(x, np.ones((17, 4))), ValueError, "over 16 taps"),
    (lambda: jk.segment_sum(x, labels[:2], 2), ValueError, r"segment_ids must have shape \(3,\)"),
    (
        lambda: jk.segment_mean(x, x[:, 0], 2),
        TypeError,
        "segment_mean: segment_ids must be integers",
    ),
    (lambda: jk.segment_max(x * 1j, labels, 2), TypeError, "segment_max: data must be.*complex64"),
    (lambda: jk.segment_min(x, labels, 2.0), TypeError, "num_segments must be an int"),
    (lambda: jk.Graph.from_edges(labels, labels[:2], 2), ValueError, r"receivers must have shape"),
    (lambda: jk.aggregate((labels, labels), x), TypeError, "graph must come from Graph.from_edges"),
    (
        lambda: jk.aggregate(graph(), x.T),
        ValueError,
        r"features must have shape \(\.\.\., 3, width",
    ),
    (lambda: jk.aggregate(graph(), x, reduce="min"), ValueError, "reduce must be one of"),
    (lambda: jk.aggregate(graph(), x, edge_weights=x), ValueError, "edge_weights must have shape"),
    (lambda: jk.nearest_centroid(x, A), ValueError, r"centroids must have shape \(k, 4\)"),
    (lambda: jk.kmeans(key(), x, 4), ValueError, r"kmeans: k must be in \[1, 3\], got 4"),
    (lambda: jk.kmeans(key(), x, 2, init="random"), ValueError, "init must be one of"),
    (lambda: jk.kmeans(key(), x, 2, init=x), ValueError, r"init must have shape \(2, 4\)"),
    (lambda: attend(q, q, q, implementation="flash"), ValueError, "implementation must be one of"),
    (lambda: attend(q, q[..., :2], q), ValueError, r"key must have shape \(2, 3, 4\)"),
    (lambda: attend(q, q[:, :2], q[:, :2]), ValueError, "heads must divide the query's 3, got 2"),
    (lambda: attend(q, q, np.float16(q)), TypeError, "one dtype, got float32, float32 and float16"),
    (lambda: attend(q, q, q, x), ValueError, r"bias must broadcast to shape \(3, 2, 2\)"),
    (lambda: attend(q, q, q, mask=x), TypeError, "mask must be bools"),
    (lambda: attend(q, q, q, local_window_size=0.5), TypeError, "must be an int or two"),
    (lambda: attend(q, q, q, query_seq_lengths=labels), ValueError, "query_seq_lengths must"),
    (lambda: jk.fuse(x), TypeError, "fuse: fn must be a function, got ndarray"),
    (lambda: jk.fixed_point(jnp.cos, labels), TypeError, "fixed_point: initial must be.*int32"),
    (lambda: jk.fixed_point(jnp.sum, x), TypeError, r"step must give float32\[3, 4\].*float32\[\]"),
    (lambda: jk.fixed_point(jnp.cos, x, tol=-1), ValueError, "tol must be in"),
    (lambda: jk.solve(x, x), ValueError, "solve: it needs float64"),
    (lambda: jax.enable_x64()(jk.solve)(x, x), ValueError, r"a must have shape \(3, 3\)"),
    (lambda: jax.enable_x64()(jk.solve)(B[:2], x), ValueError, r"b must have shape \(2,\)"),
    (lambda: jk.implementation("fast"), ValueError, "'auto', 'kernel' or 'reference', got 'fast'"),
]


@pytest.mark.parametrize(("call", "error", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [np.array, np.asfortranarray, lambda x: Foreign(np.array(x))])
def test_numpy_and_dlpack_arrays_are_accepted(wrap):
    y = jk.rms_norm(wrap(np.float32([[1, 7], [-7, 1]])), wrap(np.float32([10, 5])), eps=0)
    np.testing.assert_allclose(y, [[2, 7], [-14, 1]], rtol=1e-6)
