"""The largest elements of each row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import top_k as xla_top_k  # Bound now, as users may replace it with jaxkern's.
from jax.typing import ArrayLike

from jaxkern import _native
from jaxkern._primitive import (
    Op,
    Rejection,
    Signature,
    Sizes,
    apply,
    arguments,
    compat,
    every_pass,
    handler,
    slower,
    unsupported,
    with_standard_promotion,
)


@with_standard_promotion
def top_k(
    x: ArrayLike, k: int, *, axis: int = -1, is_stable: bool = True
) -> tuple[jax.Array, jax.Array]:
    """The `k` largest elements along `axis`, as `lax.top_k` gives them.

    They are sorted, and the lower index wins a tie. Floats are in their total order, in which
    `-0.0 < 0.0` and NaN is the largest, or the smallest if its sign bit is set.

    Args:
      x: floats, integers or bools.
      k: from 0 to the length of the axis.
      axis: the one to search.
      is_stable: accepted as in `lax.top_k`. The result is stable either way.

    Returns:
      The values, which are differentiable, and their int32 indices. Both have `k` along `axis`.

    >>> values, indices = jk.top_k(jnp.array([1.0, 5.0, 3.0, 5.0]), 3)
    >>> values.tolist(), indices.tolist()
    ([5.0, 5.0, 3.0], [1, 3, 2])
    """
    x = arguments.floats("top_k", "x", x, min_rank=1, also=["integers", "bools"])
    axis = arguments.axis("top_k", axis, x.ndim)
    k = arguments.count("top_k", "k", k, maximum=x.shape[axis])
    arguments.flag("top_k", "is_stable", is_stable)
    return _top_k(x, k, axis)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _top_k(x: jax.Array, k: int, axis: int) -> tuple[jax.Array, jax.Array]:
    rows = jnp.moveaxis(x, axis, -1)
    if k == 0:
        values, indices = rows[..., :0], jnp.zeros_like(rows[..., :0], jnp.int32)
    else:
        is_small_integer = x.dtype.kind in "iub" and x.dtype.itemsize < 4
        values, indices = apply(
            _op(k), {"x": rows.astype(jnp.int32) if is_small_integer else rows}, k=k
        )
    values = compat.with_weak_type(values.astype(x.dtype), x.weak_type)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis)


def _definition(x: jax.Array, *, k: int) -> tuple[jax.Array, jax.Array]:
    return xla_top_k(x, k)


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
