"""The tangent kernel, run by the emulator so that it is tested with no GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracles
from support.emulation import each_thread_order, load_kernels
from support.helpers import exactly
from support.table import ATTENTION

import jaxkern as jk
from jaxkern.testing._compare import assert_close

module = load_kernels(__file__)
pytestmark = pytest.mark.on_cpu


@pytest.mark.parametrize(
    ("sizes", "window", "lengths"),
    [((150, 131, 2, 1, 40), (999, 0), (140, 131)), ((70, 200, 1, 1, 72), (9, 70), (70, 129))],
)
@each_thread_order
def test_tangent(sizes, window, lengths):
    queries, _, heads, _, width = sizes
    tiles = jk.cdiv(width, 64)
    kernel = module.kernel(
        "tangent<TILES>",
        "queries(3,t,n,d):uint16, keys(4,s,k,d):uint16, lengths(2):int32 -> d_out(t,n,d):uint16",
        grid=heads * jk.cdiv(queries, 64),
        block=128,
        shared_bytes=6 * tiles * 64 * 128,
        constants={"TILES": tiles, "left": window[0], "right": window[1]},
        arguments="queries, keys, lengths, d_out, t, n, d, s, k, left, right",
    )
    q, k, v = ATTENTION.arguments((), sizes, "bfloat16")
    primals, tangents = (q, k + 9, v), (q[::-1], v, k)
    attend = partial(
        oracles.dot_product_attention,
        jnp,
        local_window_size=window,
        query_seq_lengths=lengths[0],
        key_value_seq_lengths=lengths[1],
    )
    out, expected = exactly(lambda *a: jax.jvp(attend, a[:3], a[3:]), *primals, *tangents)
    by_query = jnp.stack([q, tangents[0], jnp.asarray(out, q.dtype)])
    by_key = jnp.stack([*primals[1:], *tangents[1:]])
    d_out = kernel(by_query.view(jnp.uint16), by_key.view(jnp.uint16), np.int32(lengths))
    assert_close(d_out.view(q.dtype), expected, 0.01)
