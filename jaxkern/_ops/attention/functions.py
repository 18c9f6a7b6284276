"""A user's `mask_mod` or `score_mod`, traced once, with the arrays that it reads as operands."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern import _jaxpr
from jaxkern._primitive import Arrays, accum_dtype, compat, sharding
from jaxkern._primitive.closure import TracedFunction

Kind = Literal["mask", "score"]
_INDICES = "batch", "head", "query", "key"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PairFunction:
    """Two are equal if they run the same program, so a new lambda causes no new compile.

    Attributes:
      roles: what each input is: "batch", "head" and "offset" give the indices, and the others are
        the "array"s that it closes over.
      uses: which of the four indices it depends on.
      programs: what is compared. They include any custom derivative.
    """

    kind: Kind
    traced: TracedFunction
    roles: tuple[str, ...]
    uses: frozenset[str]
    programs: tuple[_jaxpr.Jaxpr, ...]

    @functools.cached_property
    def _digest(self) -> str:
        described = repr((self.kind, self.roles, list(map(str, self.programs))))
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        return f"{self.kind}_mod:{self._digest}"

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PairFunction) or self._digest != other._digest:
            return False
        return self is other or all(map(_jaxpr.is_same_program, self.programs, other.programs))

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
        scalars = [*score, given.get("batch", jnp.int32(0)), head, query, key]
        everything = sharding.vary_together([*consts, *scalars])
        traced = self.traced if compat.varying_axes(everything[-1]) else self.traced.for_lowering()
        traced = dataclasses.replace(traced, jaxpr=_jaxpr.on_current_mesh(traced.jaxpr))
        return traced(everything[: len(consts)], *everything[len(consts) :])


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

    def checked(*args: jax.Array) -> jax.Array:
        return _checked_result(op, kind, function(*args), score_dtype)

    closed = jax.make_jaxpr(checked)(*scalars)
    if jax.sharding.get_abstract_mesh().manual_axes:  # All of an op's operands vary together.
        others = [*operands.values(), *map(jnp.asarray, closed.consts)]
        scalars = sharding.vary_together([*scalars, *others])[: len(scalars)]
        closed = jax.make_jaxpr(checked)(*scalars)
    *batch, _, heads, _ = operands["query"].shape
    if not closed.effects and not jax.export.is_symbolic_dim(heads):
        head = len(scores) + _INDICES.index("head")
        all_heads = sharding.vary_together([lax.iota(jnp.int32, heads), scalars[head]])[0]
        closed = jax.make_jaxpr(_jaxpr.with_tables(closed, head, all_heads))(*scalars)
    traced, consts = TracedFunction.of(_jaxpr.with_invariants_hoisted(closed), *scalars)
    consts = list(map(jnp.asarray, consts))
    if any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in consts):
        raise TypeError(
            f"{op}: {kind}_mod cannot close over a random key; close over its key_data instead"
        )

    used = _jaxpr.inputs_used_by(traced.jaxpr, 0)[-len(_INDICES) :]
    uses = frozenset(name for name, is_used in zip(_INDICES, used, strict=True) if is_used)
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
    result = PairFunction(kind, traced, roles, uses, _programs(kind, traced, consts, scalars))
    return result, {name: x for name, (_, x) in zip(result.names, inputs, strict=True)}


def _checked_result(op: str, kind: Kind, result: Any, score_dtype: jnp.dtype) -> jax.Array:
    is_scalar = jax.tree_util.all_leaves([result]) and jnp.shape(result) == ()
    if kind == "mask" and is_scalar and jnp.result_type(result) == jnp.bool:
        return jnp.asarray(result)
    if kind == "score" and is_scalar and jnp.result_type(result).kind not in "bc":
        return lax.convert_element_type(result, score_dtype)
    wanted = "bool" if kind == "mask" else "real number"
    found = jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", result)
    raise TypeError(f"{op}: {kind}_mod must return one {wanted}, got {found}")


def _programs(
    kind: Kind, traced: TracedFunction, consts: Sequence[jax.Array], scalars: Sequence[jax.Array]
) -> tuple[_jaxpr.Jaxpr, ...]:
    """A custom rule is not printed with its function, so only a gradient shows it."""
    names = [eqn.primitive.name for eqn in _jaxpr.equations(traced.jaxpr)]
    if kind == "mask" or not any(name.startswith("custom_") for name in names):
        return (traced.jaxpr,)
    gradient = jax.make_jaxpr(jax.grad(traced, (0, 1), allow_int=True))(consts, *scalars)
    return traced.jaxpr, _jaxpr.open_jaxpr(gradient)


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
