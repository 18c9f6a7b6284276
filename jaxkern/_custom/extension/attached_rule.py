"""An extension's function as one op whose gradient is a rule. Other derivatives stay derived."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._custom.kernel import zero_tangent
from jaxkern._primitive import Arrays, Op, Problem, Rule, apply, reference
from jaxkern._primitive.signature import signature_for


@dataclasses.dataclass(frozen=True)
class AttachedRule:
    name: str
    rule: Callable[..., Any]
    takes_outputs: bool

    def __call__(
        self,
        function: Callable[..., Any],
        static: tuple[Any, ...],
        arguments: tuple[Any, ...],
        arrays: Sequence[jax.Array],
    ) -> Any:
        """`function(*static, *arrays)`. `arguments` has an ellipsis in the place of each array."""
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
        op, structure = _op(self, function, static, arguments, types)
        return jax.tree.unflatten(structure, apply(op, {f"x{i}": x for i, x in enumerate(arrays)}))

    def cotangents(self, problem: Problem, results: Any, arrays: Sequence[jax.Array]) -> Arrays:
        """What the rule returned, for the inputs that are differentiated."""
        listed = list(results) if isinstance(results, tuple | list) else [results]
        found = {}
        for name in (result.slot.primal_name for result in problem.call.results):
            i = int(name[1:])
            if i >= len(listed) or len(listed) > len(arrays):
                raise TypeError(
                    f"{self.name}: def_vjp must return a cotangent for array {i + 1} of "
                    f"{len(arrays)}, and for each before it, but it returned {len(listed)}"
                )
            x = jnp.zeros_like(arrays[i]) if listed[i] is None else jnp.asarray(listed[i])
            if x.shape != arrays[i].shape:
                raise ValueError(
                    f"{self.name}: def_vjp must give array {i + 1} shape {arrays[i].shape}, "
                    f"got {x.shape}"
                )
            found[name] = x.astype(arrays[i].dtype)
        return found


@functools.lru_cache(maxsize=256)
def _op(
    attached: AttachedRule,
    function: Callable[..., Any],
    static: tuple[Any, ...],
    arguments: tuple[Any, ...],
    types: tuple[jax.ShapeDtypeStruct, ...],
) -> tuple[Op, Any]:
    """With the structure of its results."""
    call = functools.partial(function, *static)
    outputs, structure = jax.tree.flatten(jax.eval_shape(call, *types))
    signature, sizes = signature_for(types, outputs)
    if attached.takes_outputs:
        signature.residuals = signature.outputs

    def definition(**inputs: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(call(*(inputs[f"x{i}"] for i in range(len(types)))))

    def by_rule(problem: Problem, inputs: Arrays, cotangents: Arrays) -> Arrays:
        arrays = [inputs[f"x{i}"] for i in range(len(types))]
        unused = iter(arrays)
        primals = jax.tree.map(lambda x: next(unused) if x is ... else x, arguments)
        given = [[cotangents.get(f"y{i}", zero_tangent(x)) for i, x in enumerate(outputs)]]
        if attached.takes_outputs:
            given.insert(0, [inputs[f"y{i}"] for i in range(len(outputs))])
        results = attached.rule(primals, *(jax.tree.unflatten(structure, x) for x in given))
        return attached.cotangents(problem, results, arrays)

    derived = [Rule(reference.run_as_rule, name="its kernels")]
    return Op(
        name=attached.name,
        signature=signature,
        definition=definition,
        implementations={"fwd": derived, "jvp": derived, "vjp": [Rule(by_rule, name="def_vjp")]},
        derived_sizes=lambda _: sizes,
    ), structure
