"""Pooling, and its derivatives."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._fuse.expansions.registry import Params, UnsupportedOperation, expansion

_MAX_WINDOW = 256  # Elements. The code has a slice for each.


def _taps(params: Params, x: jax.Array, fill: Any) -> list[jax.Array]:
    """For each position in a window, the element there of every window."""
    window, strides = params["window_dimensions"], params["window_strides"]
    if math.prod(window) > _MAX_WINDOW:
        raise UnsupportedOperation(f"a window can have {_MAX_WINDOW} elements")
    spread, gaps = (params.get(f"{name}_dilation", (1,) * x.ndim) for name in ("base", "window"))
    config = [(*ends, step - 1) for ends, step in zip(params["padding"], spread, strict=True)]
    padded = lax.pad(x, jnp.asarray(fill, x.dtype), config)
    extents = np.subtract(padded.shape, np.subtract(window, 1) * gaps)
    corners = (np.multiply(position, gaps) for position in np.ndindex(*window))
    return [lax.slice(padded, at.tolist(), (at + extents).tolist(), strides) for at in corners]


def _extreme(dtype: np.dtype, is_least: bool) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return -np.inf if is_least else np.inf
    if dtype.kind == "b":
        return not is_least
    return jnp.iinfo(dtype).min if is_least else jnp.iinfo(dtype).max


def _pooled(combine: Callable[..., jax.Array], params: Params, x: jax.Array) -> jax.Array:
    fill = 0 if combine is lax.add else _extreme(x.dtype, combine is lax.max)
    return functools.reduce(combine, _taps(params, x, fill))


for _name, _combine in ("sum", lax.add), ("max", lax.max), ("min", lax.min):
    expansion(f"reduce_window_{_name}")(functools.partial(_pooled, _combine))


@expansion("select_and_gather_add")
def _at_the_best(params: Params, tangent: jax.Array, x: jax.Array) -> jax.Array:
    """The tangent at the first of each window's greatest or least elements."""
    keeps = params["select_prim"]
    taps = _taps(params, x, _extreme(x.dtype, keeps is lax.ge_p))
    (best, chosen), *others = zip(taps, _taps(params, tangent, 0), strict=True)
    for other, its_tangent in others:
        stays = keeps.bind(best, other)
        best, chosen = lax.select(stays, best, other), lax.select(stays, chosen, its_tangent)
    return chosen


@expansion("select_and_scatter_add")
def _to_the_best(params: Params, cotangent: jax.Array, x: jax.Array) -> jax.Array:
    return jax.vjp(lambda tangent: _at_the_best(params, tangent, x), x)[1](cotangent)[0]
