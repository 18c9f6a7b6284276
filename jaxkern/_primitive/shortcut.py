"""A faster way to the value of a function that is made of other ops."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxkern._primitive import compat, reference, settings, sharding
from jaxkern._primitive.apply import apply
from jaxkern._primitive.op import Check, Implementation, Op, Problem, Rejection, Rule, unsupported
from jaxkern._primitive.sharded_axis import Split
from jaxkern._primitive.signature import signature_for

_T = TypeVar("_T")


def with_derivatives_of(general: Callable[[Any], _T], fast: Callable[[Any], _T], args: Any) -> _T:
    """`fast(args)`, which equals `general(args)`. Only the second is ever differentiated.

    The results of `fast` are those of one op on all of `args`.
    """
    choice = settings.choice.value

    def rule(primals: Any, tangents: Any) -> Any:
        leaves, tree = jax.tree.flatten(primals[0])
        d_leaves = dict(enumerate(jax.tree.leaves(tangents[0])))
        moving = {i: x for i, x in d_leaves.items() if not isinstance(x, SymbolicZero)}

        def at(point: dict[int, jax.Array]) -> _T:
            return general(
                jax.tree.unflatten(tree, [point.get(i, x) for i, x in enumerate(leaves)])
            )

        with settings.choice(choice):
            out, d_out = jax.jvp(at, ({i: leaves[i] for i in moving},), (moving,))
        return jax.tree.map(lambda x: _mapped_with_p.bind(x, *leaves)[0], out), d_out

    function = jax.custom_jvp(fast)
    function.defjvp(settings.with_standard_promotion(rule), symbolic_zeros=True)
    return function(args)


def _mapped_first(operands: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
    size = next(x.shape[d] for x, d in zip(operands, dims, strict=True) if d is not None)
    x, *others = operands
    x = lax.broadcast(x, (size,)) if dims[0] is None else jnp.moveaxis(x, dims[0], 0)
    return _mapped_with_p.bind(x, *others), [0]


# The first operand. Under `vmap` it is mapped along its first axis if any operand is mapped, as an
# op's results are. JAX assumes, and does not check, that a custom JVP agrees with its function so.
_mapped_with_p: compat.Primitive = compat.define_primitive(
    "jaxkern_mapped_with",
    eager=lambda x, *_: [x],
    abstract_eval=lambda aval, *_: [aval],
    batch=_mapped_first,
    jvp=lambda operands, tangents: (_mapped_with_p.bind(*operands), tangents[:1]),
    lower=lambda *_: lambda x, *_: [x],
)


@dataclasses.dataclass(frozen=True)
class Shortcut:
    """`general(rows, weights, *options)`, whose value on one device comes from `kernel`.

    The arrays of `rows` and the result differ only in their last axis. On several devices `general`
    runs, since XLA can divide its matmuls.

    Attributes:
      kernel: it takes the problem and the same arguments, with the rows as matrices, and gives the
        result in blocks of columns. They are joined last, so that XLA can undo that for a split.
    """

    name: str
    general: Callable[..., jax.Array]
    kernel: Callable[..., list[jax.Array]]
    check: Check

    def __call__(
        self,
        rows: dict[str, jax.Array],
        weights: Any,
        options: tuple[Any, ...],
        result: jax.ShapeDtypeStruct,
        max_rows: int,
    ) -> jax.Array:
        def general(args: Any) -> jax.Array:
            return self.general(*args, *options)

        def fast(args: Any) -> jax.Array:
            leaves, tree = jax.tree.flatten(args)
            types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
            op = _op(self, options, tree, types, result, max_rows)
            return apply(op, {f"x{i}": x for i, x in enumerate(leaves)})[0]

        return with_derivatives_of(general, fast, (rows, weights))


def may_update(states: Sequence[jax.Array], arrays: Any) -> bool:
    """Whether one op on `arrays` can give new `states` of the same types, also in a `shard_map`."""
    leaves = jax.tree.leaves(arrays)
    return all(isinstance(x.size, int) and x.size for x in leaves) and all(
        compat.varying_axes(x) <= compat.varying_axes(state) for state in states for x in leaves
    )


def may_take_shortcut(*arrays: Any) -> bool:
    """Whether these have known shapes, are not empty, and are not sharded by their types."""
    return settings.choice.value != "reference" and all(
        isinstance(x.size, int) and x.size and not sharding.explicit_sharding(x)
        for x in jax.tree.leaves(arrays)
    )


@functools.lru_cache(maxsize=256)
def _op(
    shortcut: Shortcut,
    options: tuple[Any, ...],
    tree: Any,
    types: Sequence[jax.ShapeDtypeStruct],
    result: jax.ShapeDtypeStruct,
    max_rows: int,
) -> Op:
    def definition(**inputs: jax.Array) -> jax.Array:
        return shortcut.general(
            *tree.unflatten(inputs[f"x{i}"] for i in range(len(types))), *options
        )

    signature, sizes = signature_for(types, [result])
    count = tree.children()[0].num_leaves

    def check(problem: Problem) -> Rejection | None:
        if problem.is_partitioned:
            return unsupported("XLA divides it among devices")
        pairs = zip(problem.avals[count:], types[count:], strict=True)
        if any(x.size != one.size for x, one in pairs):
            return unsupported("its weights are mapped")
        if math.prod(problem.batch_shape + result.shape[:-1]) > max_rows:
            return unsupported(f"it has over {max_rows} rows")
        return shortcut.check(problem)

    def run(problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
        batch = problem.call.batch_shape(operands)
        flat = [
            jnp.broadcast_to(x, batch + one.shape).reshape(-1, one.shape[-1])
            if i < count
            else x.reshape(one.shape)
            for i, (x, one) in enumerate(zip(operands, types, strict=True))
        ]
        blocks = shortcut.kernel(problem, *tree.unflatten(flat), *options)
        return [jnp.concatenate([x.reshape(*batch, *result.shape[:-1], -1) for x in blocks], -1)]

    return Op(
        name=shortcut.name,
        signature=signature,
        definition=definition,
        implementations={
            "fwd": [
                Implementation(run, check, "the kernel for few rows"),
                Rule(reference.run_as_rule, name="its general path"),
            ]
        },
        derived_sizes=lambda _: sizes,
        has_templates=True,
        digest=repr(([x for x in options if not callable(x) or dataclasses.is_dataclass(x)], tree)),
    )
