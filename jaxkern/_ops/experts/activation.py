"""The activation of a layer: a name, or a user's function of one scalar or two."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _jaxpr
from jaxkern._fuse import scalar
from jaxkern._jit.instances import Code
from jaxkern._primitive import accum_dtype, compat, reference, with_standard_promotion
from jaxkern._primitive.scalar_function import ScalarFunction, checked_scalar


def _gelu(x: jax.Array) -> jax.Array:
    """The tanh approximation, with 1 + tanh(u) = 2 sigmoid(2 u), which takes fewer instructions."""
    return x * jax.nn.sigmoid(x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi))


_NAMED: dict[str, Callable[..., jax.Array]] = {
    "swiglu": lambda gate, up: jax.nn.silu(gate) * up,
    "geglu": lambda gate, up: _gelu(gate) * up,
    "gelu": _gelu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "silu": jax.nn.silu,
}


def count_arguments(op: str, activation: object) -> int:
    """2 for a gated activation, and otherwise 1."""
    if isinstance(activation, str) and activation in _NAMED:
        return 2 if activation.endswith("glu") else 1
    if not callable(activation):
        raise ValueError(
            f"{op}: activation must be one of {tuple(_NAMED)} or a function, got {activation!r}"
        )
    count = sum(
        x.default is x.empty and x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
        for x in inspect.signature(activation).parameters.values()
    )
    if count not in (1, 2):
        raise TypeError(
            f"{op}: activation must have one required parameter, or two if it is gated, got {count}"
        )
    return count


@dataclasses.dataclass(frozen=True)
class Activation:
    """An option of an op, which also takes the arrays that the function closes over.

    Attributes:
      is_interleaved: whether a gated function takes neighbouring columns, and not the two halves.
    """

    function: str | ScalarFunction
    arguments: int
    is_interleaved: bool

    @classmethod
    def of(
        cls, op: str, activation: Any, interleaved: bool, x: jax.Array, *others: jax.Array
    ) -> tuple[Self, list[jax.Array]]:
        """For a layer with these operands. It gives those arrays too."""
        count, dtype = count_arguments(op, activation), accum_dtype(x.dtype)
        if interleaved and count == 1:
            raise ValueError(f"{op}: interleaved=True needs a gated activation")
        if isinstance(activation, str):
            return cls(activation, count, interleaved), []
        name, scalars = f"{op}: activation", [jnp.zeros((), dtype)] * count
        function, consts = ScalarFunction.trace(
            name,
            lambda *args: checked_scalar(name, activation(*args), dtype),
            scalars,
            [x, *others],
            _with_known_scalars_inside,
        )
        return cls(function, count, interleaved), consts

    def of_columns(self, hidden: jax.Array, consts: Sequence[jax.Array] = ()) -> jax.Array:
        """The activation of `[..., arguments * width]`, in float32 or wider."""
        if self.is_interleaved:
            pairs = hidden.reshape(*hidden.shape[:-1], hidden.shape[-1] // 2, 2)
            return self(jnp.unstack(pairs, axis=-1), consts)
        return self(jnp.split(hidden, self.arguments, -1), consts)

    def __call__(self, arrays: Iterable[jax.Array], consts: Sequence[jax.Array] = ()) -> jax.Array:
        """The function of each element of one array or two, in float32 or wider."""
        arrays, function = [x.astype(accum_dtype(x.dtype)) for x in arrays], self.function
        if isinstance(function, str):
            return _NAMED[function](*arrays)
        shapes = [x.shape for x in arrays]
        return reference.map_over_batch(lambda *x: [function(consts, *x)], shapes, *arrays)[0]

    @property
    def gating(self) -> str:
        """As ffi/ops/experts/activation.cuh names it."""
        return "none" if self.arguments == 1 else "interleaved" if self.is_interleaved else "halves"


def _with_known_scalars_inside(
    closed: _jaxpr.ClosedJaxpr, scalars: Sequence[jax.Array]
) -> Callable[..., jax.Array]:
    """They become literals, which a kernel can have."""
    consts = [
        np.asarray(x) if compat.is_concrete(x) and _is_number(x) else x for x in closed.consts
    ]
    return lambda *args: _jaxpr.eval_jaxpr(_jaxpr.open_jaxpr(closed), consts, *args)[0]


def _is_number(x: jax.Array) -> bool:
    return x.ndim == 0 and jnp.issubdtype(x.dtype, jnp.number)


@functools.lru_cache(maxsize=64)
@with_standard_promotion
def code_of(activation: Activation) -> Code:
    """C++ for its value and its two slopes, if it closes over no array."""

    def value_and_slopes(_: object, __: object, *scalars: jax.Array) -> list[jax.Array]:
        value, slopes = jax.value_and_grad(lambda x: activation(x[: activation.arguments]))(scalars)
        return [value, *slopes]

    scalars = [jax.ShapeDtypeStruct((), np.float32)] * 2
    return Code(scalar.translate("Activation", value_and_slopes, (), (), scalars))
