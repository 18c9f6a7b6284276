"""A user's kernel as an op, and the routes to its derivatives, in order of preference.

forward mode   def_jvp, dual numbers, reference, a derived kernel
reverse mode   def_vjp, def_jvp transposed, reference, a derived kernel
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._custom import duals
from jaxkern._custom.autodiff.declaring import Mode
from jaxkern._custom.autodiff.rules import DerivedRules, NoDerivative
from jaxkern._custom.declaration import Declaration
from jaxkern._custom.instance import Instance, instantiate
from jaxkern._custom.launcher import Launcher
from jaxkern._jit import cache
from jaxkern._jit.compiler import Unsupported
from jaxkern._primitive import (
    Arrays,
    Implementation,
    Op,
    Problem,
    Rejection,
    Rule,
    Split,
    apply,
    reference,
    selection,
    unsupported,
)
from jaxkern._primitive.compat import Shaped
from jaxkern._primitive.explain import describe
from jaxkern._primitive.op import Call
from jaxkern._primitive.signature import Slot, signature_for

Function = Callable[..., Any]
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class BoundKernel:
    """An instance with the user's functions. The op names its operands x0, x1... and y0, y1..."""

    instance: Instance
    reference: Function | None = None
    jvp: Function | None = None
    vjp: Function | None = None
    vjp_takes_outputs: bool = False
    emulator_check: str = ""

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        # An op needs an input, which carries the batch axes, even if the kernel has none.
        return apply(_op(self), _named("x", operands or [jnp.zeros((), bool)]))

    def declare(self) -> Op:
        instance, declaration = self.instance, self.instance.declaration
        outputs = map(instance.type_of, declaration.outputs)
        signature, sizes = signature_for(instance.input_types(), outputs)
        if self.vjp_takes_outputs:
            signature.residuals = signature.outputs
        last = Rule(reference.run_as_rule, name="reference")
        if not self.reference:
            last = Rule(self._by_derived_kernel, self._check_derived_kernel, "a derived kernel")
        if self.jvp:
            tangent = [Rule(self._by_jvp, name="def_jvp")]
        else:
            tangent = [Rule(self._by_duals, self._check_duals, "dual numbers"), last]
        if self.vjp:
            gradient = [Rule(self._by_vjp, name="def_vjp")]
        else:
            transposed = Rule(self._by_transpose, self._check_transpose, "def_jvp, transposed")
            gradient = [transposed, last]
        return Op(
            name=declaration.function,
            signature=signature,
            definition=self._definition if self.reference else None,
            implementations={
                "fwd": [Implementation(self._launch, self._check_launch, accepts_empty=True)],
                "jvp": tangent,
                "vjp": gradient,
            },
            higher_order=[Rule(self._to_differentiate, self._check_higher_order)],
            derived_sizes=lambda _: sizes,
            target_name=declaration.kind,
            digest=cache.digest(declaration.source.digest, instance.candidates, instance.depth),
        )

    def _check_launch(self, problem: Problem) -> Rejection | None:
        launcher = Launcher(self.instance, problem.platform)
        try:
            # Only compiling shows what the emulator cannot run, or which libraries are missing.
            if problem.platform != "cuda" or self.instance.declaration.is_host_function:
                next(launcher.viable(problem.call.batch_shapes(problem.avals)))
            else:
                assert launcher.compiler
        except Unsupported as reason:
            return unsupported(str(reason))
        return None

    def _launch(self, problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
        launcher = Launcher(self.instance, problem.platform, self.emulator_check)
        # Constants are chosen for the unsharded shapes, so that every device gets the same.
        return launcher.run(launcher.choose(problem.call.batch_shapes(problem.avals)), *operands)

    def _definition(self, **inputs: jax.Array) -> list[jax.Array]:
        assert self.reference
        outputs = self._invoke(self.reference, *self._primals(inputs))
        return self._checked("reference", outputs, self.instance.declaration.outputs)

    def _by_jvp(self, problem: Problem, inputs: Arrays, tangents: Arrays) -> Arrays:
        assert self.jvp
        primals = self._primals(inputs)
        filled = tuple(tangents.get(f"x{i}", zero_tangent(x)) for i, x in enumerate(primals))
        results = self._invoke(self.jvp, primals, filled)
        return _named("y", self._checked("def_jvp", results, self.instance.declaration.outputs))

    def _by_vjp(self, problem: Problem, inputs: Arrays, cotangents: Arrays) -> Arrays:
        assert self.vjp
        declaration = self.instance.declaration
        filled = tuple(
            cotangents.get(f"y{i}", zero_tangent(self.instance.type_of(slot)))
            for i, slot in enumerate(declaration.outputs)
        )
        primals, given = self._primals(inputs), [filled]
        if self.vjp_takes_outputs:
            # A higher order is not given the saved outputs, since it needs their derivatives too.
            saved = tuple(inputs[f"y{i}"] for i in range(len(filled)) if f"y{i}" in inputs)
            given.insert(0, saved or tuple(self(*primals)))
        results = self._invoke(self.vjp, primals, *(x if len(x) > 1 else x[0] for x in given))
        return _named("x", self._checked("def_vjp", results, declaration.inputs))

    def _check_duals(self, problem: Problem) -> Rejection | None:
        differentiated = [int(slot.primal_name[1:]) for slot in problem.call.tangents]
        reason = duals.unsupported_reason(self.instance, differentiated, problem.platform)
        return unsupported(f"it has no def_jvp, and for dual numbers, {reason}") if reason else None

    def _by_duals(self, problem: Problem, inputs: Arrays, tangents: Arrays) -> Arrays:
        primals = self._primals(inputs)
        optional = [tangents.get(f"x{i}") for i in range(len(primals))]
        dual_kernel = BoundKernel(duals.nested(self.instance), emulator_check=self.emulator_check)
        return _named("y", duals.output_tangents(self.instance, dual_kernel, primals, optional))

    def _check_transpose(self, problem: Problem) -> Rejection | None:
        if not self.jvp:
            return unsupported("it has no def_vjp or def_jvp")
        inputs, cotangents = self._item_types(problem.call)
        floats = {name: x for name, x in inputs.items() if _is_inexact(x)}
        # Outside the `try`, so that a mistake in the rule itself is reported.
        jax.eval_shape(functools.partial(self._by_jvp, problem), inputs, floats)
        try:
            jax.eval_shape(functools.partial(self._by_transpose, problem), inputs, cotangents)
        except (AssertionError, NotImplementedError, TypeError, ValueError):
            return unsupported("its def_jvp passes tangents to a kernel, or is not linear in them")
        return None

    def _by_transpose(self, problem: Problem, inputs: Arrays, cotangents: Arrays) -> Arrays:
        def linear_map(tangents: Arrays) -> Arrays:
            outputs = self._by_jvp(problem, inputs, tangents)
            return {name: outputs[name] for name in cotangents}

        wanted = [result.slot.primal_name for result in problem.call.results]
        transposed = jax.linear_transpose(linear_map, {name: inputs[name] for name in wanted})
        return transposed(dict(cotangents))[0]

    def _derived_rules(self, problem: Problem) -> tuple[DerivedRules, Mode, dict[str, str]]:
        """With the pass, and the user's name for each of the op's."""

        def launch(
            declaration: Declaration, operands: list[jax.Array], **rules: Any
        ) -> list[jax.Array]:
            instance, arrays = instantiate(declaration, operands, {})
            return BoundKernel(instance, emulator_check=self.emulator_check, **rules)(*arrays)

        declaration, mode = self.instance.declaration, problem.call.kind
        assert mode != "fwd"
        slots = _named("x", declaration.inputs) | _named("y", declaration.outputs)
        names = {name: slot.name for name, slot in slots.items()}
        return DerivedRules(self.instance, problem.platform, launch), mode, names

    def _check_derived_kernel(self, problem: Problem) -> None:
        rules, mode, names = self._derived_rules(problem)
        given = [names[slot.primal_name] for slot in problem.call.tangents]
        rules.derive(
            mode, given, [names[result.slot.primal_name] for result in problem.call.results]
        )

    def _by_derived_kernel(
        self, problem: Problem, inputs: Arrays, tangents: Arrays, is_differentiated: bool = False
    ) -> Arrays:
        rules, mode, names = self._derived_rules(problem)
        wanted = [result.slot.primal_name for result in problem.call.results]
        inputs, given = ({names[k]: x for k, x in own.items()} for own in (inputs, tangents))
        results = rules.apply(mode, inputs, given, [names[k] for k in wanted], is_differentiated)
        return {name: results[names[name]] for name in wanted}

    def _to_differentiate(self, problem: Problem, inputs: Arrays, tangents: Arrays) -> Arrays:
        """The rule that was selected, for a higher order."""
        rule = selection.select(problem).implementation
        assert isinstance(rule, Rule)
        inputs = {name: x for name, x in inputs.items() if name.startswith("x")}
        if rule.run == self._by_derived_kernel:
            return self._by_derived_kernel(problem, inputs, tangents, is_differentiated=True)
        return rule.run(problem, inputs, tangents)

    def _check_higher_order(self, problem: Problem) -> Rejection | None:
        """With a reference to fall back on, a rule must itself have both modes of derivative."""
        if not self.reference:
            return None

        def both_modes(inputs: Arrays, tangents: Arrays) -> object:
            def results_at(point: Arrays) -> Arrays:
                return self._to_differentiate(problem, {**inputs, **point}, tangents)

            floats = {name: x for name, x in inputs.items() if _is_inexact(x)}
            results, pullback = jax.vjp(results_at, floats)
            return jax.jvp(results_at, (floats,), (floats,)), pullback(results)

        try:
            list(describe(both_modes, self._item_types(problem.call), problem.platform))
        except NoDerivative as error:
            return unsupported(str(error))
        return None

    def _primals(self, inputs: Arrays) -> tuple[jax.Array, ...]:
        return tuple(inputs[f"x{i}"] for i in range(len(self.instance.declaration.inputs)))

    def _item_types(self, call: Call) -> list[dict[str, jax.ShapeDtypeStruct]]:
        """The types of one item's inputs, and of its tangents or cotangents."""
        declaration = self.instance.declaration
        inputs = _named("x", [self.instance.type_of(slot) for slot in declaration.inputs])
        types = inputs | _named("y", [self.instance.type_of(slot) for slot in declaration.outputs])
        return [inputs, {slot.primal_name: types[slot.primal_name] for slot in call.tangents}]

    def _invoke(self, function: Function, *args: object) -> Any:
        """Calls a user's function, with whichever sizes and untuned constants it asks for."""
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        names = [
            parameter.name
            for i, parameter in enumerate(parameters)
            if i >= len(args) or parameter.kind == parameter.KEYWORD_ONLY
        ]
        first, *others = self.instance.candidates
        untuned = tuple(item for item in first if all(item in other for other in others))
        values = self.instance.values(untuned)
        keywords = {name: values[name] for name in names if name in values}
        if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            keywords |= dict(self.instance.keywords)
        return function(*args, **keywords)

    def _checked(self, source: str, returned: Any, slots: Sequence[Slot]) -> list[Any]:
        """One array for each slot, in its dtype. In a derivative, None is zero."""
        name = self.instance.declaration.function
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(results) != len(slots):
            names = ", ".join(slot.name for slot in slots)
            raise TypeError(f"{name}: {source} must return arrays for {names}, got {len(results)}")
        for i, (slot, x) in enumerate(zip(slots, results, strict=True)):
            item = self.instance.type_of(slot)
            if source != "reference" and (x is None or not _is_inexact(item)):
                results[i] = zero_tangent(item)
            elif x is None or jnp.shape(x) != item.shape:
                actual = None if x is None else jnp.shape(x)
                raise ValueError(
                    f"{name}: {source} must give {slot.name} shape {item.shape}, got {actual}"
                )
            else:
                results[i] = jnp.asarray(x).astype(item.dtype)
        return results


_op = functools.lru_cache(maxsize=1024)(BoundKernel.declare)


def _is_inexact(x: Shaped) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def zero_tangent(item: Shaped) -> jax.Array | np.ndarray:
    if not _is_inexact(item):
        return np.zeros(item.shape, jax.dtypes.float0)
    return jnp.zeros(item.shape, item.dtype)


def _named(prefix: str, arrays: Sequence[_T]) -> dict[str, _T]:
    return {f"{prefix}{i}": x for i, x in enumerate(arrays)}
