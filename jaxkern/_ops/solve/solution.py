"""What the two solvers return."""

import dataclasses
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution:
    """The result of `fixed_point` or `solve`. Only `value` has derivatives.

    Attributes:
      value: the last iterate.
      residual: the last step's `max|Δx|`, or a linear system's backward error.
      steps: how many were taken.
      converged: whether `value` can be trusted.

    >>> bool(jk.fixed_point(jnp.cos, 1.0, max_steps=3).converged)
    False
    """

    value: Any
    residual: jax.Array
    steps: jax.Array
    converged: jax.Array
