"""The largest elements of each row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern import _native
from jaxkern._primitive import (
    Op,
    Rejection,
    Signature,
    Sizes,
    apply,
    arguments,
    every_pass,
    handler,
    slower,
    unsupported,
)


def top_k(x: ArrayLike, k: int) -> tuple[jax.Array, jax.Array]:
    """The `k` largest elements along the last axis, as `lax.top_k` gives them.

    They are sorted, and the lower index wins a tie. Floats are in their total order, in which
    `-0.0 < 0.0` and NaN is the largest, or the smallest if its sign bit is set.

    Args:
      x: `[..., n]` floats or integers.
      k: from 0 to `n`.

    Returns:
      The values `[..., k]`, which are differentiable, and their int32 indices.

    >>> values, indices = jk.top_k(jnp.array([1.0, 5.0, 3.0, 5.0]), 3)
    >>> values.tolist(), indices.tolist()
    ([5.0, 5.0, 3.0], [1, 3, 2])
    """
    x = arguments.floats("top_k", "x", x, min_rank=1, also=["integers"])
    k = arguments.count("top_k", "k", k, maximum=x.shape[-1])
    if k == 0:
        return x[..., :0], jnp.zeros_like(x[..., :0], jnp.int32)
    is_small_integer = jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize < 4
    values, indices = apply(_op(k), {"x": x.astype(jnp.int32) if is_small_integer else x}, k=k)
    return values.astype(x.dtype), indices


def _definition(x: jax.Array, *, k: int) -> tuple[jax.Array, jax.Array]:
    return lax.top_k(x, k)


# One block sorts up to this many in shared memory. More are merged through global memory.
_MAX_BLOCK_SORT = _native.CONSTANTS["top_k_max_block_sort"]


def _limits(dtype: np.dtype, sizes: Sizes) -> Rejection | None:
    if dtype.itemsize > 4 or dtype.kind == "u":
        return unsupported(f"there is no kernel for {dtype}")
    if sizes["k"] > max(_MAX_BLOCK_SORT, sizes["n"] // 8):
        return slower("so much of the row is wanted that a sort is faster")
    return None


@functools.lru_cache(maxsize=1024)
def _op(k: int) -> Op:
    return Op(
        name="top_k",
        signature=Signature("x(n) -> values(k), indices(k):int32", residuals="indices(k):int32"),
        definition=_definition,
        implementations=every_pass(handler()),
        limits=_limits,
        derived_sizes=lambda _: {"k": k},
    )
