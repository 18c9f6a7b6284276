"""Flax's norms, on jaxkern's kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn import dtypes

import jaxkern as jk


def _is_plain(layer: Any, x: jax.Array, mask: jax.Array | None) -> bool:
    """Whether it normalises all of the last axis and nothing else, as the kernels do."""
    # A layer that was pickled by jaxkern 0.2 or earlier has none of these attributes.
    options = vars(layer)
    axes = [np.ravel(options.get(name, -1)).tolist() for name in ("reduction_axes", "feature_axes")]
    return (
        all(own in ([-1], [x.ndim - 1]) for own in axes)
        and mask is None
        and options.get("axis_name") is None
        and options.get("promote_dtype", dtypes.promote_dtype) is dtypes.promote_dtype
        and not jnp.iscomplexobj(x)
    )


def _normalize(
    layer: Any, norm: Callable[..., jax.Array], x: jax.Array, *parameters: nnx.Param | None
) -> jax.Array:
    dtype = _result_dtype(layer, x)
    values = (None if parameter is None else parameter[...] for parameter in parameters)
    y = norm(x.astype(jnp.promote_types(x.dtype, dtype)), *values, eps=layer.epsilon)
    return y.astype(dtype)


def _result_dtype(layer: Any, x: jax.Array) -> np.dtype:
    return jnp.result_type(x, 1.0) if layer.dtype is None else jnp.dtype(layer.dtype)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm` on `jk.rms_norm`. It takes the same arguments, and checkpoints carry over.

    The result has `dtype` or, if that is None, the input's, whatever the parameter's is. Flax's own
    code runs for a `mask`, other axes than the last, an `axis_name` or another `promote_dtype`.
    """

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        if _is_plain(self, x, mask):
            return _normalize(self, jk.rms_norm, x, self.scale)
        return super().__call__(x, mask=mask).astype(_result_dtype(self, x))


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm` on `jk.layer_norm`, with the same differences as `RMSNorm` has."""

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        if _is_plain(self, x, mask):
            return _normalize(self, jk.layer_norm, x, self.scale, self.bias)
        return super().__call__(x, mask=mask).astype(_result_dtype(self, x))
