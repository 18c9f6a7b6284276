"""A function that replaces one of JAX's or optax's accepts its calls, and gives its results."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxkern as jk

rng = np.random.default_rng
x = np.float32(rng(0).normal(size=(4, 5, 6)))
where = rng(1).random((4, 5, 6)) < 0.7
where[1] = False
ids = np.int32([2, -1, 0, 2])
q, k = np.float32(rng(2).normal(size=(2, 2, 5, 4, 8)))
optax_loss = optax.losses.softmax_cross_entropy_with_integer_labels

CALLS = [
    (jk.segment_sum, jax.ops.segment_sum, (x, ids), {}),
    (jk.segment_sum, jax.ops.segment_sum, (x, ids, jnp.int32(2), False, False, 3, "clip"), {}),
    (jk.segment_sum, jax.ops.segment_sum, (np.float32(2), ids.reshape(2, 2), 3), {}),
    (
        jk.segment_max,
        jax.ops.segment_max,
        (x, ids, 4),
        {"mode": lax.GatherScatterMode.FILL_OR_DROP},
    ),
    (jk.segment_min, jax.ops.segment_min, (x, np.arange(4), 4, True, True), {}),
    (jk.softmax, jax.nn.softmax, (x, 1), {}),
    (jk.softmax, jax.nn.softmax, (x, (2, 0)), {}),
    (jk.softmax, jax.nn.softmax, (x, None), {}),
    (jk.softmax, jax.nn.softmax, (x, (1, 2), where), {}),
    (jk.softmax, jax.nn.softmax, (x,), {"where": where[0, 0]}),
    (jk.softmax, jax.nn.softmax, (ids,), {}),
    (jk.top_k, lax.top_k, (x, 2), {"axis": 1}),
    (jk.top_k, lax.top_k, (where, 3), {}),
    (jk.cross_entropy, optax_loss, (x, np.ones((4, 6), int), 1), {}),
    (jk.cross_entropy, optax_loss, (x, np.arange(5) * 4, (2, 0)), {}),
    (jk.cross_entropy, optax_loss, (x, np.ones((4, 5), int), -1, where), {}),
    (jk.cross_entropy, optax_loss, (x, np.ones((4, 5), int)), {"where": where[..., 0]}),
    *(
        (jk.dot_product_attention, jax.nn.dot_product_attention, args, options)
        for args, options in [
            ((q, k, k), {"return_residual": True, "query_seq_lengths": np.int32([5, 2])}),
            ((q[0], k[:1], k[:1]), {"return_residual": True, "is_causal": True}),
            ((q, k, k, where[:, :, :5]), {"implementation": "xla"}),
            ((q[0, 0], k[0, 0], k[0, 1]), {}),
        ]
    ),
]


@pytest.mark.parametrize(
    ("ours", "theirs", "args", "options"), CALLS, ids=lambda f: getattr(f, "__name__", "")
)
def test_same_call_same_result(ours, theirs, args, options):
    def results(f):
        def of(first):
            return jax.tree.leaves(f(first, *args[1:], **options))

        with jax.default_matmul_precision("highest"):
            if args[0].dtype.kind != "f":
                return of(args[0])
            return [*of(args[0]), jax.grad(lambda y: jnp.tanh(of(y)[0]).sum())(args[0])]

    for found, expected in zip(results(ours), results(theirs), strict=True):
        # JAX's own gradient is NaN in a row that `where` leaves empty.
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(found, np.where(np.isnan(expected), 0, expected), 1e-4, 1e-5)


def test_traced_ids_need_a_number_of_segments():
    with pytest.raises(TypeError, match="num_segments must be given"):
        jax.jit(jk.segment_sum)(x, ids)
