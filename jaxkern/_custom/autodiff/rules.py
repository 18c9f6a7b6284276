"""One item's derivatives by derived kernels, to any order.

A tangent kernel is derived again like any other. A gradient kernel is not, since it exchanges
floats atomically. The Hessian is symmetric, so its derivatives come from the tangent kernel's.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._custom.autodiff.declaring import STACK_WORDS, Derived, Mode
from jaxkern._custom.autodiff.derived import derive
from jaxkern._custom.autodiff.ir import NotDifferentiable
from jaxkern._custom.declaration import Declaration
from jaxkern._custom.instance import Instance
from jaxkern._primitive import Arrays
from jaxkern._primitive.signature import Slot


class NoDerivative(TypeError):
    """No route gives a derivative that was asked for."""


@dataclasses.dataclass(frozen=True)
class DerivedRules:
    """Arrays and their derivatives are keyed by the names in the user's signature.

    Attributes:
      launch: `launch(declaration, operands, jvp=..., vjp=...)` runs a kernel with these rules.
    """

    instance: Instance
    platform: str
    launch: Callable[..., list[jax.Array]]

    def derive(self, mode: Mode, given: Collection[str], wanted: Collection[str]) -> Derived:
        inputs, outputs = (given, wanted) if mode == "jvp" else (wanted, given)
        try:
            return derive(self.instance, self.platform, mode, frozenset(inputs), frozenset(outputs))
        except NotDifferentiable as reason:
            kind = "forward" if mode == "jvp" else "reverse"
            raise NoDerivative(
                f"{self.instance.declaration.function} has no {kind} mode: add @kernel.def_{mode}, "
                f"or pass reference=. None can be derived from its code, because {reason}"
            ) from None

    def apply(
        self,
        mode: Mode,
        inputs: Arrays,
        given: Arrays,
        wanted: Sequence[str],
        is_differentiated: bool = True,
    ) -> dict[str, jax.Array]:
        """The derivatives in `wanted`, from the tangents or cotangents in `given`."""
        derived, results = self.derive(mode, given, wanted), {}
        if declaration := derived.declaration:
            arrays = {(name, False): x for name, x in inputs.items()}
            arrays |= {(name, True): x for name, x in given.items()}
            if (counting := derived.counting) and counting.declaration:
                read = [jax.lax.stop_gradient(arrays[key]) for key in counting.operands]
                (arrays[STACK_WORDS, False],) = self.launch(counting.declaration, read)
            keys, rules = list(derived.operands), {}
            if mode == "vjp" and is_differentiated:  # Its rules need the operands that it does not.
                unread = [key for key in arrays if key not in keys]
                declaration, keys = (
                    _with_inputs(declaration, [arrays[key] for key in unread]),
                    keys + unread,
                )
                rules = self._second_order_rules(keys, derived, len(declaration.outputs))
            operands = (
                arrays[k].astype(s.dtype) if k[1] else arrays[k]
                for k, s in zip(keys, declaration.inputs, strict=True)
            )
            outputs = self.launch(declaration, list(operands), **rules)
            if len(outputs) > len(derived.results):
                outputs = [jnp.where(outputs[-1], jnp.nan, x) for x in outputs[:-1]]
            results = {
                name: x.sum(0) if name in derived.copies else x
                for name, x in zip(derived.results, outputs, strict=True)
            }
        declared = self.instance.declaration.inputs + self.instance.declaration.outputs
        types = {slot.name: self.instance.type_of(slot) for slot in declared if slot.name in wanted}
        return {
            name: results.get(name, jnp.zeros(t.shape)).astype(t.dtype) for name, t in types.items()
        }

    def _second_order_rules(
        self, keys: Sequence[tuple[str, bool]], derived: Derived, outputs: int
    ) -> dict[str, Callable[..., Any]]:
        """For a gradient kernel whose operands have these keys. Only its copies' sums count."""
        wanted, copies = derived.results, derived.copies

        def split(operands: Sequence[jax.Array]) -> tuple[Arrays, Arrays]:
            pairs = list(zip(keys, operands, strict=True))
            inputs = {name: x for (name, is_cotangent), x in pairs if not is_cotangent}
            return inputs, {name: x for (name, is_cotangent), x in pairs if is_cotangent}

        def products(
            primals: Sequence[jax.Array], directions: Arrays, by: Collection[str]
        ) -> tuple[Arrays, Arrays]:
            """The Jacobian and the Hessian, each times `directions`."""
            inputs, cotangents = split(primals)

            def tangents_at(point: Arrays) -> Arrays:
                return self.apply("jvp", {**inputs, **point}, directions, list(cotangents))

            tangents, pullback = jax.vjp(tangents_at, {name: inputs[name] for name in by})
            return tangents, pullback(
                {k: cotangents[k].astype(x.dtype) for k, x in tangents.items()}
            )[0]

        def jvp(primals: Sequence[jax.Array], changes: Sequence[jax.Array]) -> list[Any]:
            d_inputs, d_cotangents = split(changes)
            second = products(primals, _floats(d_inputs), wanted)[1]
            first = self.apply("vjp", split(primals)[0], d_cotangents, wanted)
            totals = {name: first[name] + second[name] for name in wanted}
            for name, count in copies.items():
                widths = [(0, count - 1)] + [(0, 0)] * totals[name].ndim
                totals[name] = jnp.pad(totals[name][None], widths)
            return [*totals.values(), *[None] * (outputs - len(wanted))]

        def vjp(primals: Sequence[jax.Array], cotangent: Any) -> list[Any]:
            directions = dict(zip(wanted, cotangent if outputs > 1 else [cotangent], strict=False))
            directions |= {name: directions[name][0] for name in copies}
            first, second = products(primals, directions, _floats(split(primals)[0]))
            return [(first if is_cotangent else second).get(name) for name, is_cotangent in keys]

        return {"jvp": jvp, "vjp": vjp}


def _floats(arrays: Arrays) -> Arrays:
    return {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}


def _with_inputs(declaration: Declaration, arrays: Sequence[jax.Array]) -> Declaration:
    slots = (
        Slot(f"unread{i}", tuple(map(str, x.shape)), x.dtype.name) for i, x in enumerate(arrays)
    )
    return dataclasses.replace(declaration, inputs=(*declaration.inputs, *slots))
