"""This family's CUDA kernels, run by the emulator so that they are tested with no GPU."""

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
from jaxkern.testing._compare import assert_close, widened

module = load_kernels(__file__)
pytestmark = pytest.mark.on_cpu


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("heads", "width", "chunk"), [((6, 2), 40, 64), ((8, 1), 72, 192), ((2, 2), 128, 64)]
)
@each_thread_order
def test_decode(heads, width, chunk):
    b, s, splits = 3, 150, jk.cdiv(150, chunk)
    kernel = module.kernel(
        "decode<TILES>",
        "query(b,n,d):uint16, keys(2,b,s,k,d):uint16, lengths(b):int32, offsets(b):int32,"
        " sinks(n):float32, before(w):float32 -> out(b,n,d):uint16, scratch(w):float32",
        grid=lambda size: b * (heads[0] if size.merges else heads[1] * splits),
        block=128,
        constants={"TILES": jk.cdiv(width, 64), "chunk": chunk, "merges": 0},
        arguments="query, keys, lengths, offsets, sinks, out, scratch,"
        " b, n, d, s, k, chunk, merges",
        in_place={"scratch": "before"},
    )
    q, k, v = ATTENTION.arguments((b,), (1, s, *heads, width), "bfloat16")
    lengths, offsets = np.int32([999, 2, 77]), np.int32([140, 73, 75])
    sinks = np.linspace(-2, 3, heads[0], dtype=np.float32)
    options = {"local_window_size": (70, s), "softcap": 2, "sinks": sinks, "query_offset": offsets}
    expected = oracles.dot_product_attention(
        np, *map(widened, (q, k, v)), key_value_seq_lengths=lengths, **options
    )
    keys = jnp.stack([k, v]).at[:, :, :3].set(jnp.nan).at[:, 2, 77:].set(jnp.nan)
    operands = q[:, 0].view(jnp.uint16), keys.view(jnp.uint16), lengths, offsets, sinks
    out, scratch = kernel(*operands, jnp.full(b * heads[0] * splits * (width + 2), jnp.nan))
    if splits > 1:
        out, _ = kernel(*operands, scratch, merges=1)
    assert_close(out.view(q.dtype), expected[:, 0], 0.01)


def test_repair_of_results_that_are_all_nan():
    b, t, s, n, k, d = 2, 19, 45, 4, 2, 40
    kernel = module.kernel(
        "repair",
        "queries(2,b,t,n,d):uint16, keys(2,b,s,k,d):uint16, bias(t,s):float32, mask(b,t,s):bool,"
        " by_query(2,b,t,n,d):uint16, by_key(2,b,s,k,d):uint16, d_bias(t,s):uint16,"
        " scratch(w):float32 -> o1(2,b,t,n,d):uint16, o2(2,b,s,k,d):uint16,"
        " o3(t,s):uint16, o4(w):float32",
        grid=jk.cdiv(b * s * k, 32),
        block=(32, 8),
        constants={"phase": 0},
        arguments="queries, keys, bias, mask, o1, o2, o3, o4, b, t, n, d, s, k, phase",
        in_place={"o1": "by_query", "o2": "by_key", "o3": "d_bias", "o4": "scratch"},
    )
    query, key, value = ATTENTION.arguments((b,), (t, s, n, k, d), "bfloat16")
    d_out = query[::-1]
    rng = np.random.default_rng(0)
    bias = np.float32(rng.normal(size=(t, s)))
    bias[4] -= 2e4
    bias[:, 7] = -np.inf
    mask = rng.random((b, t, s)) < 0.8
    mask[:, 2] = False

    def passes(d_out, *args):
        attend = partial(
            oracles.dot_product_attention, jnp, mask=mask[:, None], local_window_size=(999, 20)
        )
        out, pull = jax.vjp(attend, *args)
        return out, *pull(d_out)

    expected = exactly(passes, d_out, query, key, value, bias)
    queries = jnp.stack([query, d_out]).at[:, :, 2].set(jnp.nan).view(jnp.uint16)
    keys = (
        jnp.stack([key, value]).at[:, :, 7].set(jnp.inf).at[:, :, 40:].set(jnp.nan).view(jnp.uint16)
    )
    state = [
        jnp.full(x.shape, jnp.nan, jnp.bfloat16).view(jnp.uint16) for x in (queries, keys, bias)
    ]
    state.append(jnp.zeros(3 * b * n * t + 2 * (b * k + 1)))
    for phase in range(4):
        state = kernel(queries, keys, bias, mask, *state, phase=phase)
    by_query, by_key, d_bias = (x.view(jnp.bfloat16) for x in state[:3])
    assert_close((*by_query, *by_key, d_bias), expected, 0.02)
