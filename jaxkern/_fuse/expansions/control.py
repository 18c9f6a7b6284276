"""Control flow that a `vmap` inside the function has changed."""

from collections.abc import Sequence

import jax
from jax import lax

from jaxkern._fuse.expansions.registry import Params
from jaxkern._jaxpr import jaxpr_as_fun


def batched_while(params: Params, *operands: jax.Array) -> Sequence[jax.Array]:
    """A loop with a condition for each element of its carries' leading axes."""
    first = params["cond_nconsts"]
    second = first + params["body_nconsts"]

    def goes_on(state: Sequence[jax.Array]) -> jax.Array:
        return jaxpr_as_fun(params["cond_jaxpr"])(*operands[:first], *state)[0]

    def step(state: Sequence[jax.Array]) -> Sequence[jax.Array]:
        mask = goes_on(state)
        moved = jaxpr_as_fun(params["body_jaxpr"])(*operands[first:second], *state)
        return [
            lax.select(lax.broadcast_in_dim(mask, old.shape, range(mask.ndim)), new, old)
            for new, old in zip(moved, state, strict=True)
        ]

    return lax.while_loop(lambda state: goes_on(state).any(), step, list(operands[second:]))
