"""top_k gives the bits that `lax.top_k` gives on a CPU."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import kernel_calls
from support.rankings import KINDS, assert_ranks_as_lax, hard_rows

import jaxkern as jk


def assert_kernel_ranks_as_lax(x, k):
    compiled = jax.jit(jk.top_k, static_argnums=1).lower(x, k).compile()
    assert kernel_calls(compiled.as_text()) == {"top_k_fwd": 1}
    assert_ranks_as_lax(x, *compiled(x))


# On a GPU: part of a block, one block, a k over its threads, two rounds, three, and merges.
@pytest.mark.parametrize(
    ("n", "k"),
    [
        *[(1, 1), (64, 8), (1023, 16), (100, 100), (5000, 50), (9001, 700), (50_257, 50)],
        *[(300_001, 3000), (4097, 4097), (90_001, 5001)],
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ties_zeros_infinities_and_nan(n, k, dtype):
    assert_kernel_ranks_as_lax(hard_rows(n, dtype), k)


@hypothesis.given(
    n=st.integers(1, 30_000),
    fraction=st.floats(0, 1),
    kind=st.integers(0, len(KINDS) - 1),
    dtype=st.sampled_from(["float16", "float32"]),
)
def test_any_shape(n, fraction, kind, dtype):
    assert_kernel_ranks_as_lax(hard_rows(n, dtype)[kind], max(int(n**fraction), 1))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32"])
def test_integers(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (3, 3000), dtype, endpoint=True)
    x[:, :2] = limits.min, limits.max
    assert_kernel_ranks_as_lax(x, 3000)


def test_what_has_no_kernel_is_right_too():
    x = np.uint32([1, 2**32 - 1, 2**31, 7])
    with jk.implementation("auto"):
        assert jk.top_k(x, 2)[1].tolist() == [1, 2]
        assert "no kernel for uint32" in jk.explain(jk.top_k, x, 2)
    assert [y.shape for y in jk.top_k(np.ones((3, 4)), 0)] == [(3, 0), (3, 0)]


def test_the_gradient_of_a_tie_goes_to_the_lower_index():
    gradient = jax.grad(lambda x: jk.top_k(x, 2)[0] @ jnp.array([10.0, 1.0]))(jnp.ones(4))
    assert gradient.tolist() == [10, 1, 0, 0]


@pytest.mark.huge
def test_one_row_of_a_billion():
    n, places = 10**9, np.arange(50) * 20_000_003 + 7

    @jax.jit
    def planted():
        noise = jnp.sin(jnp.arange(n, dtype=jnp.float32))
        return jk.top_k(noise.at[places].set(100.0 - np.arange(50)), 50)

    values, indices = planted()
    assert (values.tolist(), indices.tolist()) == (list(range(100, 50, -1)), places.tolist())
