"""A user's function of scalars, traced so that it can be one of an op's options."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxkern import _jaxpr
from jaxkern._primitive import compat, sharding
from jaxkern._primitive.closure import TracedFunction

# From a jaxpr and its arguments to an equivalent function, which is traced in its place.
Rewrite = Callable[[_jaxpr.ClosedJaxpr, Sequence[jax.Array]], Callable[..., Any]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ScalarFunction:
    """Two are equal if they run the same program, so a new lambda causes no new compile.

    Attributes:
      programs: what is compared. They include any custom derivative.
    """

    traced: TracedFunction
    programs: tuple[_jaxpr.Jaxpr, ...]

    @classmethod
    def trace(
        cls,
        name: str,
        function: Callable[..., jax.Array],
        scalars: Sequence[jax.Array],
        operands: Iterable[jax.Array],
        rewrite: Rewrite,
    ) -> tuple[Self, list[jax.Array]]:
        """The function, and the arrays that it closes over, which must join the op's `operands`."""
        closed = jax.make_jaxpr(function)(*scalars)
        if jax.sharding.get_abstract_mesh().manual_axes:  # All of an op's operands vary together.
            others = [*operands, *map(jnp.asarray, closed.consts)]
            scalars = sharding.vary_together([*scalars, *others])[: len(scalars)]
            closed = jax.make_jaxpr(function)(*scalars)
        traced, consts = TracedFunction.of(rewrite(closed, scalars), *scalars)
        consts = list(map(jnp.asarray, consts))
        if any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in consts):
            raise TypeError(
                f"{name} cannot close over a random key; close over its key_data instead"
            )
        return cls(traced, _programs(traced, consts, scalars)), consts

    @functools.cached_property
    def _digest(self) -> str:
        return hashlib.sha256(repr(list(map(str, self.programs))).encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        return self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ScalarFunction) or self._digest != other._digest:
            return False
        return self is other or all(map(_jaxpr.is_same_program, self.programs, other.programs))

    def __call__(self, consts: Sequence[jax.Array], *scalars: Any) -> jax.Array:
        types: list[Any] = [x.aval for x in self.traced.jaxpr.constvars]
        # An op's parameters may come widened.
        consts = [x.astype(own.dtype) for x, own in zip(consts, types, strict=True)]
        everything = sharding.vary_together([*consts, *scalars])
        traced = self.traced if compat.varying_axes(everything[-1]) else self.traced.for_lowering()
        traced = dataclasses.replace(traced, jaxpr=_jaxpr.on_current_mesh(traced.jaxpr))
        return traced(everything[: len(consts)], *everything[len(consts) :])


def _programs(
    traced: TracedFunction, consts: Sequence[jax.Array], scalars: Sequence[jax.Array]
) -> tuple[_jaxpr.Jaxpr, ...]:
    """A custom rule is not printed with its function, so only a gradient shows it."""
    names = [eqn.primitive.name for eqn in _jaxpr.equations(traced.jaxpr)]
    is_float = jnp.issubdtype(jax.eval_shape(traced, consts, *scalars).dtype, jnp.floating)
    if not is_float or not any(name.startswith("custom_") for name in names):
        return (traced.jaxpr,)
    gradient = jax.grad(traced, range(1 + len(scalars)), allow_int=True)
    return traced.jaxpr, _jaxpr.open_jaxpr(jax.make_jaxpr(gradient)(consts, *scalars))


def checked_scalar(name: str, result: Any, dtype: jnp.dtype) -> jax.Array:
    """What the function `name` returned, as one bool or one float of `dtype`."""
    if jax.tree_util.all_leaves([result]) and jnp.shape(result) == ():
        kind = jnp.result_type(result).kind
        if kind == "b" if dtype == jnp.bool else kind not in "bc":
            return jax.lax.convert_element_type(result, dtype)
    wanted = "bool" if dtype == jnp.bool else "real number"
    found = jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", result)
    raise TypeError(f"{name} must return one {wanted}, got {found}")
