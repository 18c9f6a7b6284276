"""An expert layer's value and gradient on kernels. ffi/ops/experts/moe/problem.h has the steps.

The handlers' arrays are `[groups, 1, ...]`, since all tokens that share weights are one item.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops.experts import fp8_kernels, plan
from jaxkern._ops.experts.fp8_rounding import FP8, of_products
from jaxkern._ops.experts.grouped_gemm import grouped_gemm
from jaxkern._ops.experts.plain_layer import Experts
from jaxkern._ops.experts.plan import Epilogue
from jaxkern._ops.matmul import wide_matmul
from jaxkern._ops.sparse.scatter import Scatter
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
        self.problem, self.layer = problem, Experts.of({**arrays, **problem.options}, problem.dtype)
        self.x, self.ids, self.gates = (arrays[name][:, None] for name in ("x", "ids", "gates"))
        self.groups, _, tokens, top = self.ids.shape
        self.experts, self.features = self.layer.w_out.shape[1], self.x.shape[-1]
        self.width = self.layer.w_out.shape[3 if self.layer.transposed else 2]
        # The forms of the GEMM that go through the weights as the value does, and the other way.
        self.forward, self.backward = ("lhs", "out") if self.layer.transposed else ("out", "lhs")
        self.slots = tokens * top
        self.hidden_type = self._rows(self.layer.activation.arguments * self.width)
        self.routing = self._sort()
        self.read_twice: jax.Array | None = None  # By GEMMs of both orientations.

    def value(self, saves_hidden: bool) -> Arrays:
        types = {"activated": self._rows(self.width)}
        if saves_hidden:
            types["result"] = self.hidden_type
        up = self._up(types)
        operands = {"a": up["activated"], "b": self.layer.w_out, "bias": self.layer.bias_out}
        y = self._sum_over_choices(self.forward, operands, apply_gates=True)
        return {"y": y, "hidden": up["result"]} if saves_hidden else {"y": y}

    def hidden_again(self) -> jax.Array:
        return self._up({"result": self.hidden_type})["result"]

    def gradients(self, hidden: jax.Array, d_y: jax.Array) -> Arrays:
        wants, layer = self.problem.wants, self.layer
        wants_w_in = wants("d_w_in") or wants("d_w_second")
        types = {"d_gates": Type(self.gates.shape, np.float32), "tokens": self._indices(self.slots)}
        if wants("d_x") or wants_w_in or wants("d_bias_in"):
            types["d_hidden"] = self.hidden_type
        if wants("d_w_out"):
            types["weighted"] = self._rows(self.width)
        between = self._through_activation(hidden, d_y, types)
        tokens = between["tokens"]
        self.read_twice = between["d_hidden"] if wants("d_x") and wants_w_in else None

        results = {"d_gates": between["d_gates"]}
        if wants("d_w_out"):
            (results["d_w_out"],) = self._weight_gradients(
                [layer.w_out], d_y, tokens, between["weighted"], not layer.transposed
            )
        if wants_w_in:
            parts = self._weight_gradients(
                layer.w_in, self.x, tokens, between["d_hidden"], layer.transposed
            )
            results |= zip(("d_w_in", "d_w_second"), parts, strict=False)
        if wants("d_x"):
            operands = {"a": between["d_hidden"], **self._w_in()}
            results["d_x"] = self._sum_over_choices(self.backward, operands, apply_gates=False)
        if wants("d_bias_in"):
            sums = self._sum_by_expert({"values": between["d_hidden"]})
            is_interleaved = layer.activation.is_interleaved
            results["d_bias_in"] = sums.reshape(-1, self.width, 2).mT if is_interleaved else sums
        if wants("d_bias_out"):
            operands = {"values": d_y, "weights": self._sorted(self.gates)}
            results["d_bias_out"] = self._sum_by_expert(operands, tokens)
        if layer.bias_out is not None and wants("d_gates"):
            results["d_gates"] += self._gate_gradient_of(layer.bias_out, d_y)
        return results

    def _through_activation(
        self, hidden: jax.Array, d_y: jax.Array, types: dict[str, Type]
    ) -> Arrays:
        operands = {"a": d_y, "b": self.layer.w_out, "sources": self.routing["tokens"]}
        u = self._gemm(self.backward, operands, {"result": self._rows(self.width)})["result"]
        routing = {"order": self.routing["order"], "ids": self.ids, "gates": self.gates}
        return call_templates(
            self.problem,
            "jaxkern_moe_activation_gradient",
            functools.partial(plan.activation_gradient, u.dtype, self.layer.activation),
            {"u": u, "hidden": aligned(hidden), **routing},
            types,
            {"experts": self.experts, "is_gated": self.layer.activation.arguments == 2},
            {"u": "weighted"} if "weighted" in types else None,
        )

    def _weight_gradients(
        self,
        weights: list[jax.Array],
        by_token: jax.Array,
        tokens: jax.Array,
        by_row: jax.Array,
        has_features_last: bool,
    ) -> list[jax.Array]:
        """Only the left operand can be gathered, so the result may have to be transposed."""
        part = Type((self.groups, *weights[0].shape[1:]), weights[0].dtype)
        types = dict.fromkeys(("result", "second_part")[: len(weights)], part)
        parted = "along_rows" if has_features_last else "along_columns"
        epilogue = Epilogue(
            transposes_result=has_features_last, parted=parted if len(weights) == 2 else "no"
        )
        operands = {"a": by_token, "b": by_row, "sources": tokens}
        return list(self._gemm("rhs", operands, types, epilogue).values())

    def _sorted(self, by_slot: jax.Array) -> jax.Array:
        flat = by_slot.reshape(self.groups, 1, self.slots)
        return jnp.take_along_axis(flat, self.routing["order"], 2, mode="promise_in_bounds")

    def _sum_by_expert(self, operands: Arrays, rows: jax.Array | None = None) -> jax.Array:
        target, platform = "jaxkern_aggregate_fwd", self.problem.platform
        ids = self._sorted(self.ids)
        scatter = Scatter(target, platform, self.experts, ids, rows, is_sorted=True)
        return scatter.reduce(np.float32, operands)

    def _gate_gradient_of(self, bias_out: jax.Array, d_y: jax.Array) -> jax.Array:
        products = wide_matmul(d_y, bias_out[:, None].mT, of_products(self.layer.precision))
        terms = jnp.take_along_axis(products, self.ids, -1, mode="clip")
        is_kept = (self.ids >= 0) & (self.ids < self.experts)
        return jnp.where(is_kept & ((self.gates != 0) | jnp.isfinite(terms)), terms, 0)

    def _w_in(self) -> Arrays:
        return dict(zip(("b", "second_b"), self.layer.w_in, strict=False))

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

    def _up(self, types: dict[str, Type]) -> Arrays:
        """The residual is by slot, so it stays valid however the tokens are batched or sharded."""
        activation, activates = self.layer.activation, "activated" in types
        operands = {"a": self.x, **self._w_in(), "bias": self.layer.bias_in}
        operands |= {"sources": self.routing["tokens"], "destinations": self.routing["order"]}
        epilogue = Epilogue(
            activation if activates else None, activation.gating, fills_gaps=activates
        )
        return self._gemm(self.forward, operands, types, epilogue)

    def _gemm(
        self,
        form: str,
        operands: Mapping[str, jax.Array | None],
        types: dict[str, Type],
        epilogue: Epilogue | None = None,
    ) -> Arrays:
        operands = {**operands, "bounds": self.routing["bounds"]}
        if self.layer.precision == FP8:
            shared = [name for name, x in operands.items() if x is self.read_twice is not None]
            epilogue = epilogue or Epilogue()
            return fp8_kernels.grouped_gemm(self.problem, form, operands, types, epilogue, shared)
        return grouped_gemm(self.problem, form, operands, types, epilogue or Epilogue())

    def _sum_over_choices(
        self, form: str, operands: Mapping[str, jax.Array | None], apply_gates: bool
    ) -> jax.Array:
        operands = {**operands, "destinations": self.routing["order"]}
        terms = self._gemm(form, operands, {"result": self._rows(self.features)})["result"]
        summed = call_templates(
            self.problem,
            "jaxkern_moe_combine",
            functools.partial(plan.combine, terms.dtype),
            {"terms": terms, "ids": self.ids, "gates": self.gates},
            {"result": Type(self.x.shape, self.x.dtype)},
            {"experts": self.experts, "apply_gates": apply_gates},
        )
        return aligned(summed["result"])
