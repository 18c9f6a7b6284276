"""A user's `mask_mod` or `score_mod`, traced once, with the arrays that it reads as operands."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern import _jaxpr
from jaxkern._primitive import Arrays, accum_dtype, sharding
from jaxkern._primitive.scalar_function import ScalarFunction, checked_scalar

Kind = Literal["mask", "score"]
_INDICES = "batch", "head", "query", "key"


@dataclasses.dataclass(frozen=True)
class PairFunction:
    """A function of a query and a key.

    Attributes:
      roles: what each input is: "batch", "head" and "offset" give the indices, and the others are
        the "array"s that it closes over.
      uses: which of the four indices it depends on.
    """

    kind: Kind
    function: ScalarFunction
    roles: tuple[str, ...]
    uses: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        """Those of its inputs among the op's."""
        return [f"{self.kind}_input{i}" for i in range(len(self.roles))]

    def core_axes(self, inputs: Arrays) -> dict[str, str]:
        """Each input's axes in the op's signature."""
        axes = {"batch": "", "offset": "", "head": "k g"}
        return {
            name: axes.get(role, " ".join(f"{name}_{i}" for i in range(inputs[name].ndim)))
            for name, role in zip(self.names, self.roles, strict=True)
        }

    def __call__(
        self, inputs: Sequence[jax.Array], head: Any, query: Any, key: Any, *score: jax.Array
    ) -> jax.Array:
        """For one item's inputs. `head` counts this device's heads, and `query` has no offset."""
        given = dict(zip(self.roles, inputs, strict=True))
        if "head" in given:
            head = given["head"].ravel().at[head].get(mode="clip", wrap_negative_indices=False)
        if "offset" in given:
            query += given["offset"]
        consts = [x for role, x in zip(self.roles, inputs, strict=True) if role == "array"]
        return self.function(consts, *score, given.get("batch", jnp.int32(0)), head, query, key)


def trace(
    op: str,
    kind: Kind,
    function: Callable[..., Any],
    operands: Arrays,
    offset: jax.Array | None,
) -> tuple[PairFunction, dict[str, jax.Array]]:
    """The function and its inputs. `operands` are the op's others, with one axis of heads."""
    if not callable(function):
        raise TypeError(f"{op}: {kind}_mod must be a function, got {type(function).__name__}")
    score_dtype = accum_dtype(operands["query"].dtype)
    scores = [jnp.zeros((), score_dtype)] * (kind == "score")
    scalars = [*scores, *[jnp.int32(0)] * len(_INDICES)]
    *batch, _, heads, _ = operands["query"].shape
    name, dtype = f"{op}: {kind}_mod", score_dtype if kind == "score" else jnp.dtype(bool)

    def checked(*args: jax.Array) -> jax.Array:
        return checked_scalar(name, function(*args), dtype)

    def hoisted(closed: _jaxpr.ClosedJaxpr, scalars: Sequence[jax.Array]) -> Callable[..., Any]:
        if not closed.effects and not jax.export.is_symbolic_dim(heads):
            head = len(scores) + _INDICES.index("head")
            all_heads = sharding.vary_together([lax.iota(jnp.int32, heads), scalars[head]])[0]
            closed = jax.make_jaxpr(_jaxpr.with_tables(closed, head, all_heads))(*scalars)
        return _jaxpr.with_invariants_hoisted(closed)

    traced, consts = ScalarFunction.trace(name, checked, scalars, operands.values(), hoisted)
    used = _jaxpr.inputs_used_by(traced.traced.jaxpr, 0)[-len(_INDICES) :]
    uses = tuple(index for index, is_used in zip(_INDICES, used, strict=True) if is_used)
    inputs = []
    if "batch" in uses:
        inputs.append(("batch", jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(batch)))
    if "head" in uses:
        key_heads = operands["key"].shape[-2]
        inputs.append(("head", jnp.arange(heads, dtype=jnp.int32).reshape(key_heads, -1)))
    if "query" in uses and offset is not None:
        inputs.append(("offset", offset))
    inputs += [("array", lax.stop_gradient(x) if kind == "mask" else x) for x in consts]
    roles = tuple(role for role, _ in inputs)
    result = PairFunction(kind, traced, roles, uses)
    return result, {name: x for name, (_, x) in zip(result.names, inputs, strict=True)}


def modified(
    scores: jax.Array,
    softcap: float,
    bias: jax.Array | None,
    score_mod: Callable[[jax.Array], jax.Array] | None,
) -> jax.Array:
    """What becomes of scaled products before they are masked, in blockwise JAX and in a kernel."""
    if softcap:
        scores = softcap * jnp.tanh(scores * (1 / softcap))
    if bias is not None:
        scores += bias
    if score_mod:
        scores = score_mod(scores)
    # It hides its pair even if the product is not finite.
    return scores if bias is None else jnp.where(bias == -jnp.inf, bias, scores)
