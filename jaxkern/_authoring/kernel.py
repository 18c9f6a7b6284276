"""A user's kernel as an op of the factory, and the routes to its derivatives.

forward mode   def_jvp, dual numbers, reference
reverse mode   def_vjp, def_jvp transposed, reference
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._authoring import cache, duals, launch
from jaxkern._authoring.compiler import Unsupported
from jaxkern._authoring.instance import Instance
from jaxkern._authoring.launcher import Launcher
from jaxkern._primitive import Op, apply, plain
from jaxkern._primitive.explain import describe
from jaxkern._primitive.op import Call, Kernels, Named, OnDevice, Rule
from jaxkern._primitive.signature import Slot, for_arrays

Function = Callable[..., Any]


class NoDerivative(TypeError):
    pass


@dataclasses.dataclass(frozen=True)
class BoundKernel(Kernels):
    """An instance with the user's functions. The factory knows its operands as x0.. and y0.."""

    instance: Instance
    reference: Function | None = None
    jvp: Function | None = None
    vjp: Function | None = None
    check: str = ""

    takes_empty_operands = True

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        return apply(_op(self), _named("x", operands or [jnp.zeros((), bool)]))

    def obstacle(self, call: Call, platform: str, avals: Sequence[Any]) -> str | None:
        launcher = Launcher(self.instance, platform)
        try:
            launch.compiler_for(platform)
            if platform == "cpu":  # Only compiling shows what the emulator cannot run.
                next(launcher.viable(_batches(call, avals)))
        except Unsupported as reason:
            return str(reason)
        return None

    def runner(self, call: Call, platform: str, avals: Sequence[Any]) -> OnDevice:
        launcher = Launcher(self.instance, platform, self.check)
        constants = launcher.choose(_batches(call, avals))
        return lambda split, *operands: launcher.run(constants, *operands)

    def rule(self, call: Call, platform: str) -> Rule:
        if call.kind == "jvp":
            if self.jvp:
                return Rule("def_jvp", self._by_jvp)
            moving = [int(slot.primal_name[1:]) for slot in call.directions]
            if not (lack := duals.obstacle(self.instance, moving, platform)):
                return Rule("dual numbers", self._by_duals)
            advice = f"add @kernel.def_jvp, or pass reference=. Dual numbers would do, but {lack}"
        else:
            if self.vjp:
                return Rule("def_vjp", self._by_vjp)
            transposed = Rule("def_jvp, transposed", functools.partial(self._by_transpose, call))
            if self.jvp and self._can_transpose(call, transposed):
                return transposed
            advice = "add @kernel.def_vjp, or a def_jvp that JAX can transpose, or pass reference="
            if self.jvp:
                advice += ". Its def_jvp passes tangents to a kernel, or is not linear in them"
        if self.reference:
            return dataclasses.replace(plain.from_definition(call), name="reference")
        mode = "forward" if call.kind == "jvp" else "reverse"
        raise NoDerivative(f"{call.op.name} has no {mode} mode: {advice}")

    def higher_rule(self, call: Call, platform: str, avals: Sequence[Any]) -> Rule | None:
        rule = self.rule(call, platform)
        if not self.reference:
            return rule

        def both_modes(inputs: Named, directions: Named) -> Any:
            floats = {name: x for name, x in inputs.items() if _is_inexact(x)}

            def at(point: Named) -> Named:
                return rule.apply({**inputs, **point}, directions)

            results, pullback = jax.vjp(at, floats)
            return jax.jvp(at, (floats,), (floats,)), pullback(results)

        try:
            list(describe(both_modes, self._item_types(call), platform))
        except NoDerivative:
            return None
        return rule

    def by_reference(self, **inputs: jax.Array) -> list[jax.Array]:
        assert self.reference
        outputs = self._invoke(self.reference, *self._primals(inputs))
        return self._checked("reference", outputs, self.instance.declaration.outputs)

    def _by_jvp(self, inputs: Named, directions: Named) -> Named:
        assert self.jvp
        primals = self._primals(inputs)
        tangents = [directions.get(f"x{i}", _zero_tangent(x)) for i, x in enumerate(primals)]
        found = self._invoke(self.jvp, primals, tuple(tangents))
        return _named("y", self._checked("def_jvp", found, self.instance.declaration.outputs))

    def _by_vjp(self, inputs: Named, directions: Named) -> Named:
        assert self.vjp
        declaration = self.instance.declaration
        cotangents = tuple(
            directions.get(f"y{i}", _zero_tangent(self.instance.type_of(slot)))
            for i, slot in enumerate(declaration.outputs)
        )
        primals = self._primals(inputs)
        found = self._invoke(self.vjp, primals, cotangents if cotangents[1:] else cotangents[0])
        return _named("x", self._checked("def_vjp", found, declaration.inputs))

    def _by_transpose(self, call: Call, inputs: Named, directions: Named) -> Named:
        def linear(tangents: Named) -> Named:
            outputs = self._by_jvp(inputs, tangents)
            return {name: outputs[name] for name in directions}

        point = {r.slot.primal_name: inputs[r.slot.primal_name] for r in call.results}
        return jax.linear_transpose(linear, point)(dict(directions))[0]

    def _can_transpose(self, call: Call, transposed: Rule) -> bool:
        inputs, directions = self._item_types(call)
        floats = {name: x for name, x in inputs.items() if _is_inexact(x)}
        jax.eval_shape(self._by_jvp, inputs, floats)  # A mistake in the rule itself must show.
        try:
            jax.eval_shape(transposed.apply, inputs, directions)
        except (AssertionError, NotImplementedError, TypeError, ValueError):
            return False
        return True

    def _by_duals(self, inputs: Named, directions: Named) -> Named:
        primals = self._primals(inputs)
        tangents = [directions.get(f"x{i}") for i in range(len(primals))]
        dual = BoundKernel(duals.deeper(self.instance), check=self.check)
        return _named("y", duals.tangents(self.instance, dual, primals, tangents))

    def _primals(self, inputs: Named) -> tuple[jax.Array, ...]:
        return tuple(inputs[f"x{i}"] for i in range(len(self.instance.declaration.inputs)))

    def _item_types(self, call: Call) -> list[dict[str, Any]]:
        """Those of the inputs, and of the directions."""
        declaration = self.instance.declaration
        inputs = _named("x", [self.instance.type_of(slot) for slot in declaration.inputs])
        types = inputs | _named("y", [self.instance.type_of(slot) for slot in declaration.outputs])
        return [inputs, {slot.primal_name: types[slot.primal_name] for slot in call.directions}]

    def _invoke(self, function: Function, *args: Any) -> Any:
        """Calls a user's function, with those of the sizes and fixed constants that it asks for."""
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        names = [
            p.name for i, p in enumerate(parameters) if i >= len(args) or p.kind == p.KEYWORD_ONLY
        ]
        first, *others = self.instance.candidates
        fixed = tuple(item for item in first if all(item in other for other in others))
        values = self.instance.values(fixed)
        wanted = {name: values[name] for name in names if name in values}
        if any(p.kind == p.VAR_KEYWORD for p in parameters):
            wanted |= dict(self.instance.keywords)
        return function(*args, **wanted)

    def _checked(self, what: str, results: Any, slots: Sequence[Slot]) -> list[Any]:
        """One array for each slot, in its dtype. In a derivative, None is zero."""
        who = self.instance.declaration.function
        results = list(results) if isinstance(results, tuple | list) else [results]
        if len(results) != len(slots):
            names = ", ".join(slot.name for slot in slots)
            raise TypeError(f"{who}: {what} must return arrays for {names}, got {len(results)}")
        for i, (slot, x) in enumerate(zip(slots, results, strict=True)):
            item = self.instance.type_of(slot)
            if what != "reference" and (x is None or not _is_inexact(item)):
                results[i] = _zero_tangent(item)
            elif x is None or jnp.shape(x) != item.shape:
                got = None if x is None else jnp.shape(x)
                raise ValueError(
                    f"{who}: {what} must give {slot.name} shape {item.shape}, got {got}"
                )
            else:
                results[i] = jnp.asarray(x).astype(item.dtype)
        return results


def _is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _zero_tangent(item: Any) -> Any:
    if not _is_inexact(item):
        return np.zeros(item.shape, jax.dtypes.float0)
    return jnp.zeros(item.shape, item.dtype)


def _named(prefix: str, arrays: Sequence[Any]) -> dict[str, Any]:
    return {f"{prefix}{i}": x for i, x in enumerate(arrays)}


def _batches(call: Call, avals: Sequence[Any]) -> list[tuple[int, ...]]:
    return [slot.batch_shape(aval) for slot, aval in zip(call.inputs, avals, strict=True)]


@functools.lru_cache(maxsize=1024)
def _op(kernel: BoundKernel) -> Op:
    instance, declaration = kernel.instance, kernel.instance.declaration
    outputs = map(instance.type_of, declaration.outputs)
    signature, sizes = for_arrays(Launcher(instance, "").input_types(), outputs)
    return Op(
        declaration.function,
        signature,
        kernel.by_reference if kernel.reference else None,
        kernel,
        derived_sizes=lambda _: sizes,
        family="kernel",
        source_digest=cache.digest(declaration.source.digest, instance.candidates, instance.depth),
    )
