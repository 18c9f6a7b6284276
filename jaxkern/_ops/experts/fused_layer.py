"""An expert layer's value and gradient on kernels. ffi/ops/experts/moe/problem.h has the steps.

The handlers' arrays are `[groups, 1, ...]`, since all tokens that share weights are one item.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._ops.experts import plan
from jaxkern._ops.experts.grouped_gemm import GATED_ACTIVATIONS, grouped_gemm
from jaxkern._ops.templates import call_templates
from jaxkern._primitive import Arrays, Problem, aligned, with_workspace

Type = jax.ShapeDtypeStruct


def run(problem: Problem, arrays: Arrays, has_residual: bool) -> list[jax.Array]:
    """The pass's results, from operands with one batch axis."""
    layer = _Layer(problem, arrays)
    results: Arrays
    if problem.call.kind == "fwd":
        saves = problem.wants("hidden") and has_residual
        results = {
            "hidden": jnp.zeros(layer.hidden_type.shape, problem.dtype),
            **layer.value(saves),
        }
    else:
        hidden = arrays["hidden"] if has_residual else layer.hidden_again()
        results = layer.gradients(hidden.reshape(layer.hidden_type.shape), arrays["d_y"][:, None])
    return [results[result.slot.name] for result in problem.call.results]


class _Layer:
    def __init__(self, problem: Problem, arrays: Arrays) -> None:
        self.problem, self.activation = problem, problem.options["activation"]
        self.x, self.ids, self.gates = (arrays[name][:, None] for name in ("x", "ids", "gates"))
        self.w_in, self.w_out = lax.collapse(arrays["w_in"], 3), arrays["w_out"]
        self.groups, _, tokens, top = self.ids.shape
        _, self.experts, self.width, self.features = self.w_out.shape
        self.slots = tokens * top
        self.hidden_type = self._rows(self.w_in.shape[-1])
        self.routing = self._sort()

    def value(self, saves_hidden: bool) -> Arrays:
        types = {"activated": self._rows(self.width)}
        if saves_hidden:
            types["result"] = self.hidden_type
        up = self._up(types, self.activation)
        y = self._sum_over_choices("out", up["activated"], self.w_out, apply_gates=True)
        return {"y": y, "hidden": up["result"]} if saves_hidden else {"y": y}

    def hidden_again(self) -> jax.Array:
        return self._up({"result": self.hidden_type}, "none")["result"]

    def gradients(self, hidden: jax.Array, d_y: jax.Array) -> Arrays:
        wants, routing = self.problem.wants, self.routing
        u = self._gemm("lhs", d_y, self.w_out, self._rows(self.width), sources=routing["tokens"])
        types = {"d_gates": Type(self.gates.shape, np.float32), "tokens": self._indices(self.slots)}
        if wants("d_x") or wants("d_w_in"):
            types["d_hidden"] = self.hidden_type
        if wants("d_w_out"):
            types["weighted"] = self._rows(self.width)
        between = call_templates(
            self.problem,
            "jaxkern_moe_activation_gradient",
            functools.partial(plan.activation_gradient, u.dtype, self.activation),
            {
                "u": u,
                "hidden": aligned(hidden),
                "order": routing["order"],
                "ids": self.ids,
                "gates": self.gates,
            },
            types,
            {"experts": self.experts, "is_gated": self.activation in GATED_ACTIVATIONS},
            {"u": "weighted"} if wants("d_w_out") else None,
        )

        def weight_gradient(weights: jax.Array, a: jax.Array, b: str, transpose: bool) -> jax.Array:
            result = Type((self.groups, *weights.shape[1:]), weights.dtype)
            return self._gemm("rhs", a, between[b], result, transpose, sources=between["tokens"])

        results = {"d_gates": between["d_gates"]}
        if wants("d_w_out"):  # Only the left operand can be gathered, so this one is transposed.
            results["d_w_out"] = weight_gradient(self.w_out, d_y, "weighted", True)
        if wants("d_w_in"):
            results["d_w_in"] = weight_gradient(self.w_in, self.x, "d_hidden", False)
        if wants("d_x"):
            results["d_x"] = self._sum_over_choices(
                "lhs", between["d_hidden"], self.w_in, apply_gates=False
            )
        return results

    def _rows(self, width: int) -> Type:
        return Type((self.groups, 1, self.slots, width), self.x.dtype)

    def _indices(self, *core: int) -> Type:
        return Type((self.groups, 1, *core), np.int32)

    def _sort(self) -> Arrays:
        target, by_row = "jaxkern_moe_sort", self._indices(self.slots)
        types = {"order": by_row, "tokens": by_row, "bounds": self._indices(self.experts, 2)}
        sizes = {"groups": self.groups, "items": 1, "m": self.slots, "g": self.experts}
        results = with_workspace(types, target, self.problem.platform, sizes, np.dtype(np.int32))
        return call_templates(
            self.problem, target, plan.sort, {"ids": self.ids}, results, {"experts": self.experts}
        )

    def _up(self, types: dict[str, Type], activation: str) -> Arrays:
        """The residual is by slot, so it stays valid however the tokens are batched or sharded."""
        operands = {"a": self.x, "b": self.w_in, "bounds": self.routing["bounds"]}
        operands |= {"sources": self.routing["tokens"], "destinations": self.routing["order"]}
        return grouped_gemm(
            self.problem, "out", operands, types, activation, fill_gaps=activation != "none"
        )

    def _gemm(
        self,
        form: str,
        a: jax.Array,
        b: jax.Array,
        result: Type,
        transpose: bool = False,
        **indices: jax.Array,
    ) -> jax.Array:
        operands = {"a": a, "b": b, "bounds": self.routing["bounds"], **indices}
        return grouped_gemm(
            self.problem, form, operands, {"result": result}, transpose_result=transpose
        )["result"]

    def _sum_over_choices(
        self, form: str, rows: jax.Array, weights: jax.Array, apply_gates: bool
    ) -> jax.Array:
        terms = self._gemm(
            form, rows, weights, self._rows(self.features), destinations=self.routing["order"]
        )
        summed = call_templates(
            self.problem,
            "jaxkern_moe_combine",
            functools.partial(plan.combine, terms.dtype),
            {"terms": terms, "ids": self.ids, "gates": self.gates},
            {"result": Type(self.x.shape, self.x.dtype)},
            {"experts": self.experts, "apply_gates": apply_gates},
        )
        return aligned(summed["result"])
