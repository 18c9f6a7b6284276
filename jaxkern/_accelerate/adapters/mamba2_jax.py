"""mamba2-jax: the scan of Mamba-2."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._accelerate.adapters import trials
from jaxkern._accelerate.standing_in import Adapter, Normal
from jaxkern._ops.scan.linear_attention.ops import linear_attention


def _scan(
    x: jax.Array,
    dt: jax.Array,
    A: jax.Array,
    B_mat: jax.Array,
    C_mat: jax.Array,
    chunk_size: int,
    D: jax.Array,
    dt_bias: jax.Array,
    dt_min: float,
    dt_max: float,
    initial_states: jax.Array | None = None,
    return_final_states: bool = False,
) -> tuple[jax.Array, jax.Array | None]:
    """The library's states are the transposes of ours."""
    dt = jnp.clip(jax.nn.softplus(dt + dt_bias), dt_min, dt_max)
    given = [] if initial_states is None else [initial_states]
    dtype = jnp.result_type(x, dt, B_mat, C_mat, *given)
    initial = None if initial_states is None else initial_states[:, 0].mT
    y, state = linear_attention(C_mat, B_mat, x * dt[..., None], A * dt, scale=1, initial=initial)
    return y.astype(dtype) + D[:, None] * x, state.mT.astype(dtype) if return_final_states else None


def _try_scan(function: Callable[..., Any], normal: Normal) -> Any:
    c, b, x, _, dt = trials.delta_rule_arrays(normal)
    arguments = x, dt, -abs(normal(2)), b, c, 4, normal(2), normal(2), 0.5, 1.5
    return function(*arguments, normal(2, 1, 2, 5, 4), True)


ADAPTERS = [
    Adapter("scan", "linear_attention", "mamba2_jax.modeling", "ssd_forward", _scan, _try_scan)
]
