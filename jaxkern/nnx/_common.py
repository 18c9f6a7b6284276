"""Projections and argument checks, for all layers."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

Metadata = Mapping[str, Any]
LECUN_NORMAL = jax.nn.initializers.lecun_normal()


def check_sizes(layer: str, **sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{layer}: {name} must be a positive int, got {size!r}")


def check_divides(layer: str, name: str, divisor: int, what: str, size: int) -> None:
    if size % divisor:
        raise ValueError(f"{layer}: {name} must divide {what}, {size}, got {divisor}")


def project(layer: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return layer(x).astype(x.dtype)


def linear(
    inputs: int,
    outputs: int,
    param_dtype: DTypeLike,
    rngs: nnx.Rngs,
    kernel_init: nnx.Initializer = LECUN_NORMAL,
    kernel_metadata: Metadata | None = None,
) -> nnx.Linear:
    """A projection with no bias, which computes in its input's dtype."""
    metadata: dict[str, Any] = {"kernel_metadata": kernel_metadata} if kernel_metadata else {}
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=False,
        param_dtype=param_dtype,
        kernel_init=kernel_init,
        promote_dtype=_to_input_dtype,
        rngs=rngs,
        **metadata,
    )


def _to_input_dtype(arrays: Any, /, **options: Any) -> Any:
    return tuple(None if x is None else jnp.asarray(x, arrays[0].dtype) for x in arrays)
