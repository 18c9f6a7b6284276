"""The largest elements of each row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._primitive import Handlers, Op, Signature, apply, arguments
from jaxkern._primitive.op import Sizes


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
    k = arguments.count("top_k", "k", k, most=x.shape[-1])
    if k == 0:
        return x[..., :0], jnp.zeros_like(x[..., :0], jnp.int32)
    is_narrow = jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize < 4
    values, indices = apply(_top_k(k), {"x": x.astype(jnp.int32) if is_narrow else x}, k=k)
    return values.astype(x.dtype), indices


def _definition(x: jax.Array, *, k: int) -> tuple[jax.Array, jax.Array]:
    return lax.top_k(x, k)


_MOST_SORTED = 4096  # By one block. More are merged through memory.


def _unsupported(dtype: np.dtype, sizes: Sizes) -> str | None:
    return f"there is no kernel for {dtype}" if dtype.itemsize > 4 or dtype.kind == "u" else None


def _slow(sizes: Sizes) -> str | None:
    is_a_sort = sizes["k"] > max(_MOST_SORTED, sizes["n"] // 8)
    return "so much of the row is wanted that a sort is faster" if is_a_sort else None


@functools.lru_cache(maxsize=1024)
def _top_k(k: int) -> Op:
    return Op(
        "top_k",
        Signature("x(n) -> values(k), indices(k):int32", saved="indices(k):int32"),
        _definition,
        Handlers(),
        derived_sizes=lambda _: {"k": k},
        unsupported=_unsupported,
        slow=_slow,
    )
