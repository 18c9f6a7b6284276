"""This family's CUDA kernels, run by the emulator so that they are tested with no GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.emulation import each_thread_order, load_kernels
from support.rankings import KINDS, assert_ranks_as_lax, hard_rows

import jaxkern as jk

module = load_kernels(__file__)
pytestmark = pytest.mark.on_cpu


RANKED, ROWS = "values(r,k), indices(r,k):int32", len(KINDS)


@pytest.mark.parametrize(("n", "block"), [(61, (8, 16)), (700, (96, 1))])
@each_thread_order
def test_top_k_of_short_rows(n, block):
    grid = jk.cdiv(ROWS, block[1])
    kernel, x = (
        module.kernel("top_k_short", f"x(r,n) -> {RANKED}", grid=grid, block=block),
        hard_rows(n),
    )
    assert_ranks_as_lax(x, *kernel(x, k=8))


@pytest.mark.parametrize(("k", "pieces"), [(50, 2), (100, 3), (4100, 1)])
@each_thread_order
def test_top_k_in_rounds(k, pieces):
    x, keys = hard_rows(150_001 if k == 50 else 14_001), "keys(r,p,k,2):uint32"
    first = module.kernel("top_k_first", f"x(r,n) -> {keys}", grid=ROWS * pieces, block=64)
    winners = first(x, k=k, p=pieces)
    if pieces > 1:
        last = module.kernel("top_k_last", f"x(r,n), {keys} -> {RANKED}", grid=ROWS, block=128)
        return assert_ranks_as_lax(x, *last(x, winners))
    merge = module.kernel(
        "top_k_merge",
        f"x(r,n), {keys}, run():int32 -> to(r,p,k,2):uint32, {RANKED}",
        grid=jk.cdiv(ROWS * k, 256),
        block=256,
        arguments="x, keys, run, to, values, indices, r, n, k",
    )
    for level in range((k - 1).bit_length()):
        winners, *ranked = merge(x, winners, 2**level)
    assert_ranks_as_lax(x, *ranked)


@pytest.mark.parametrize(("n", "block"), [(7, 32), (20_001, 1024)])
@each_thread_order
def test_sample(n, block):
    signature = "z(r,n), seed(r,2):int32, top_k():int32, top_p() -> token(r):int32"
    kernel, key = module.kernel("sample", signature, grid=ROWS, block=block), jax.random.key(0)
    seed, x = jax.random.bits(key, (ROWS, 2)).view(jnp.int32), hard_rows(n)
    for top_k, top_p in (n, 0.2), (5, 1.0), (5000, 0.9):
        with jk.implementation("reference"):
            expected = jk.sample(key, x, top_k=top_k, top_p=top_p)
        np.testing.assert_array_equal(kernel(x, seed, top_k, top_p), expected)
