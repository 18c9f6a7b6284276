"""The linear losses on a `Quantized`. For many tokens it is widened, and the op runs as ever.

Otherwise the op's definition runs, and takes its logits from the quantised matmul.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._ops.quantized import units, widen
from jaxkern._ops.quantized.quantized import Weight, has_quantized
from jaxkern._primitive import Op, apply, sharding


def widened_if_faster(
    op: str, transposed: bool, *layers: tuple[jax.Array, Weight]
) -> tuple[bool, list[Any]]:
    """Whether the weights are transposed now, and each layer's hidden states and weight."""
    first = layers[0][0]
    if not (
        has_quantized(*(w for _, w in layers)) and widen.pays(first, math.prod(first.shape[:-1]))
    ):
        return transposed, list(layers)
    return True, [
        (x, widen.transposed_weight(op, w, transposed, jnp.promote_types(x.dtype, w.dtype)))
        for x, w in (units.not_before(*layer) for layer in layers)
    ]


def apply_loss(op: Op, inputs: Mapping[str, Any], **options: Any) -> list[jax.Array]:
    if not has_quantized(*inputs.values()):
        return apply(op, inputs, **options)

    def definition(inputs: Mapping[str, Any]) -> list[jax.Array]:
        assert op.definition
        return jax.tree.leaves(op.definition(**inputs, **options))

    spec = jax.typeof(inputs["hidden"]).sharding.spec[:-1]
    return op.named(sharding.auto_sharded(definition, spec)(inputs))
