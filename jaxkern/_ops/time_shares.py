"""Sequence ops on a time axis that devices divide. They exchange only what a share hands on.

Each op says in JAX how its own kernels make one share's part, and JAX differentiates that.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._primitive import Handlers, plain, setting
from jaxkern._primitive.op import Call, OnDevice, Split


@dataclasses.dataclass(frozen=True)
class Shares:
    """The mesh axes that divide time, as one device sees them."""

    axes: tuple[str, ...]
    reverse: bool = False

    @property
    def count(self) -> int:
        return lax.axis_size(self.axes)

    @property
    def own(self) -> jax.Array:
        """This share's place, in the order that the op runs."""
        index = lax.axis_index(self.axes)
        return self.count - 1 - index if self.reverse else index

    def of_all(self, x: jax.Array) -> jax.Array:
        """Every share's `x`, stacked in that order."""
        is_own = lax.expand_dims(jnp.arange(self.count) == self.own, range(1, x.ndim + 1))
        return lax.psum(jnp.where(is_own, x, 0), self.axes)

    def entering(
        self, initial: Any, decay: jax.Array, added: jax.Array, restarts: Any = None
    ) -> Any:
        """The state before this share, if each maps `h` to `decay * h + added`."""

        def step(h: jax.Array, share: Any) -> tuple[jax.Array, jax.Array]:
            decay, added, restarts = share
            return decay * (h if restarts is None else jnp.where(restarts, 0, h)) + added, h

        first = jnp.zeros_like(added) if initial is None else initial
        return lax.scan(step, first, (self.of_all(decay), self.of_all(added), restarts))[1][
            self.own
        ]


class AlongTime(Handlers):
    """Args:
    of_share: takes the `Shares`, and then what the definition does. Of a result that has no time
      axis it gives a part, and the factory adds those up.
    """

    def __init__(self, of_share: Callable[..., Any], merged: Any = None) -> None:
        super().__init__(merged)
        self._of_share = of_share

    def divided(self, call: Call) -> frozenset[str]:
        return super().divided(call) - {"t"}

    def runner(self, call: Call, platform: str, avals: Sequence[Any]) -> OnDevice:
        whole, sizes = super().runner(call, platform, avals), call.sizes(avals)

        def run(split: Split, *operands: jax.Array) -> Sequence[jax.Array]:
            if not split["t"]:
                return whole(split, *operands)
            shares = Shares(split["t"], bool(dict(call.options).get("reverse")))
            op = dataclasses.replace(
                call.op,
                definition=functools.partial(self._of_share, shares),
                # What is saved is then zeros that nothing reads, but it keeps its shape.
                derived_sizes=lambda _: call.op.derived_sizes(sizes),
            )
            with setting.chosen("kernel"):
                return plain.run(dataclasses.replace(call, op=op, choice="kernel"), *operands)

        return run
