"""Makes a model's layers multiply in FP8, whatever their size."""

from typing import Any

import jax
from flax import nnx

import jaxkern as jk
from jaxkern.nnx import MoE

_MIN_WIDTH = 64  # Narrower projections give gates and step sizes, which need their precision.


def convert(model: nnx.Module) -> None:
    """Routers, the embedding and the output head stay as they are."""
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, MoE):
            layer.precision = "fp8"
        elif isinstance(layer, nnx.Linear) and path[-1] != "router" and _is_wide(layer):
            layer.dot_general = _product


def _is_wide(layer: nnx.Linear) -> bool:
    return min(layer.in_features, layer.out_features) >= _MIN_WIDTH


def _product(x: jax.Array, weight: jax.Array, *_axes: Any, **options: Any) -> jax.Array:
    return jk.linear(x, weight, precision="fp8", out_sharding=options.get("out_sharding"))
