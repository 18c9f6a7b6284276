"""A dense matmul in FP8, with any activation after it.

On a GPU the value rounds `x` once for both orientations, and saves the transposed one in FP8. The
gradient goes through the activation while it rounds, so that is never stored in 16 bits.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._ops import templates
from jaxkern._ops.experts import fp8_kernels
from jaxkern._ops.experts.activation import Activation
from jaxkern._ops.experts.fp8_kernels import Rounded, Type
from jaxkern._ops.experts.fp8_rounding import BLOCK, FP8
from jaxkern._ops.experts.plan import Epilogue
from jaxkern._ops.experts.ragged_dot import grouped_matmul
from jaxkern._ops.linear.weights import is_compiled
from jaxkern._primitive import (
    Arrays,
    Implementation,
    Op,
    Problem,
    Rejection,
    Rule,
    Signature,
    Split,
    apply,
    reference,
    sharding,
    unsupported,
)
from jaxkern._primitive.shortcut import may_take_shortcut

# A weight of fewer elements than this has too few tiles for a card, so its gradient is summed in
# parts. Each part should be long enough to pay for its float32 result.
_WAVE_ELEMENTS, _MIN_PART_ROWS = 128 * 128 * 256, 1024


def product(x: jax.Array, weight: jax.Array, transposed: bool) -> jax.Array:
    """`x @ weight` or `x @ weight.mT`, for arrays of one dtype."""
    if _has_kernels(x, weight):
        return _layer(x, jnp.expand_dims(weight, 0 if transposed else 1), transposed, None)
    return _as_one_group(x, weight, transposed)


def activated(
    x: jax.Array, parts: Sequence[jax.Array], transposed: bool, activation: Activation
) -> jax.Array | None:
    """The activation of the product with these parts, or None if one op cannot give it."""
    axis, count = 0 if transposed else 1, activation.arguments
    widths = [w.shape[axis] for w in parts]
    if not (
        _has_kernels(x, *parts)
        and x.dtype.itemsize == 2
        and not activation.is_interleaved
        and (widths == widths[:1] * count or (len(parts) == 1 and widths[0] % (2 * BLOCK) == 0))
        and is_compiled(activation)
    ):
        return None
    shape = (count, -1, x.shape[-1]) if transposed else (x.shape[-1], count, -1)
    weight = parts[0].reshape(shape) if len(parts) == 1 else jnp.stack(parts, axis)
    return _layer(x, weight, transposed, activation)


def _has_kernels(*arrays: jax.Array) -> bool:
    return may_take_shortcut(*arrays) and templates.are_available(fp8_kernels.TARGET)


def _as_one_group(x: jax.Array, weight: jax.Array, transposed: bool) -> jax.Array:
    is_sharded = x.ndim > 1 and sharding.explicit_sharding(x)
    rows = x if is_sharded else lax.collapse(x[None], 0, -1)
    bounds = jnp.array([[0, rows.shape[-2]]], jnp.int32)
    y = grouped_matmul(rows, weight[None], bounds, FP8, transposed)
    return y.reshape(*x.shape[:-1], y.shape[-1])


def _layer(
    x: jax.Array, weight: jax.Array, transposed: bool, activation: Activation | None
) -> jax.Array:
    rows = lax.collapse(x[None], 0, -1)
    tiles = _padded(rows, 0).reshape(-1, BLOCK, x.shape[-1])
    (y,) = apply(_op(transposed, activation), {"x": tiles, "weight": weight})
    return lax.collapse(y, 0, 2)[: len(rows)].reshape(*x.shape[:-1], -1)


def _padded(x: jax.Array, *axes: int) -> jax.Array:
    widths = [(0, -size % BLOCK * (i in axes)) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths) if any(after for _, after in widths) else x


class _Pass:
    """The value or the gradient on one device. Widths are padded to whole blocks."""

    def __init__(
        self, problem: Problem, arrays: Arrays, transposed: bool, activation: Activation | None
    ) -> None:
        self.problem, self.transposed, self.activation = problem, transposed, activation
        self.x = self._matrix(_padded(arrays["x"], 2), 2)
        self.weight = _padded(arrays["weight"], 2, 1 if transposed else 0)
        self.rows, self.inner = self.x.shape[2:]
        self.parts = self.weight.shape[0 if transposed else 1]
        self.columns = self.weight.size // self.inner

    def value(self) -> Arrays:
        saves, name = self.problem.wants("codes"), "activated" if self.activation else "result"
        x, saved = fp8_kernels.round_tiles(self.problem, self.x, keeps_rows=True, transposes=saves)
        types = {name: self._type(self.rows, self.columns // self.parts)}
        if self.problem.wants("hidden"):
            types["result"] = self._type(self.rows, self.columns)
        found = self._multiply(x, self._weight(self.transposed), types, self.activation)
        results = {"y": found[name].reshape(-1, BLOCK, self.columns // self.parts)}
        if saves:
            results |= {
                "codes": saved.codes.reshape(self.inner, -1, BLOCK),
                "scales": saved.scales[0, 0],
            }
        if self.problem.wants("hidden"):
            results["hidden"] = found["result"].reshape(*results["y"].shape[:2], self.parts, -1)
        return results

    def gradients(self, arrays: Arrays, has_saved: bool) -> Arrays:
        wants, d_y = self.problem.wants, self._matrix(_padded(arrays["d_y"], 2), 2)
        by_row, by_column = fp8_kernels.round_tiles(
            self.problem,
            self._matrix(_padded(arrays["hidden"], 3), 2) if self.activation else d_y,
            keeps_rows=wants("d_x"),
            transposes=wants("d_weight"),
            pullback=(self.activation, d_y) if self.activation else None,
        )
        results = {}
        if by_row:
            types = {"result": self._type(self.rows, self.inner)}
            d_x = self._multiply(by_row, self._weight(not self.transposed), types)
            results["d_x"] = d_x["result"].reshape(-1, BLOCK, self.inner)
        if by_column:
            if has_saved:
                codes, scales = _padded(arrays["codes"], 0), _padded(arrays["scales"], 1)
                x = Rounded(self._matrix(codes, 1), scales[None, None])
            else:
                _, x = fp8_kernels.round_tiles(self.problem, self.x, transposes=True)
            a, b = (by_column, x) if self.transposed else (x, by_column)
            results["d_weight"] = self._sum_over_rows(a, b).reshape(self.weight.shape)
        return results

    @staticmethod
    def _matrix(x: jax.Array, row_axes: int) -> jax.Array:
        return x.reshape(1, 1, np.prod(x.shape[:row_axes]), -1)

    def _type(self, rows: int, columns: int) -> Type:
        return Type((1, 1, rows, columns), self.x.dtype)

    def _weight(self, has_inner_axis_last: bool) -> Rounded:
        matrix = self._matrix(self.weight, 2 if self.transposed else 1)
        return fp8_kernels.round_weights(self.problem, matrix, has_inner_axis_last)

    def _multiply(
        self, a: Rounded, b: Rounded, types: dict[str, Type], activation: Activation | None = None
    ) -> Arrays:
        bounds = {"bounds": jnp.array([[[[0, self.rows]]]], jnp.int32)}
        epilogue = Epilogue(activation, activation.gating if activation else "none")
        return fp8_kernels.multiply(self.problem, "lhs", a, b, bounds, types, epilogue)

    def _sum_over_rows(self, a: Rounded, b: Rounded) -> jax.Array:
        parts = max(1, min(_WAVE_ELEMENTS // self.weight.size, self.rows // _MIN_PART_ROWS))
        edges = self.rows // BLOCK * np.arange(parts + 1) // parts * BLOCK
        bounds = {"bounds": jnp.array(np.stack([edges[:-1], edges[1:]], 1)[None, None], jnp.int32)}
        shape = 1, parts, a.codes.shape[2], b.codes.shape[2]
        types = {"result": Type(shape, np.float32 if parts > 1 else self.x.dtype)}
        found = fp8_kernels.multiply(self.problem, "rhs", a, b, bounds, types, Epilogue())
        return found["result"].sum(1).astype(self.x.dtype)


def _check(problem: Problem) -> Rejection | None:
    if np.prod(problem.batch_shape) > 1:
        return unsupported("it is mapped")
    return fp8_kernels.check(problem)


@functools.lru_cache(maxsize=256)
def _op(transposed: bool, activation: Activation | None) -> Op:
    """`h` counts the activation's arguments. Devices keep each block of `r` rows whole."""

    def definition(x: jax.Array, weight: jax.Array, **_residuals: jax.Array) -> jax.Array:
        parts = jnp.unstack(weight.astype(x.dtype), axis=0 if transposed else 1)
        products = [_as_one_group(x, w, transposed) for w in parts]
        return (activation(products) if activation else products[0]).astype(x.dtype)

    def run(problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
        call = problem.call
        arrays = {
            slot.name: x.reshape(x.shape[x.ndim - len(slot.core) :])
            for slot, x in zip(call.operands, operands, strict=True)
        }
        own = _Pass(problem, arrays, transposed, activation)
        # Devices that divide the outputs would have to agree on the saved x, so they redo it.
        found = (
            own.value() if call.kind == "fwd" else own.gradients(arrays, not split["f"].is_split)
        )
        return [
            found[result.slot.name][*map(slice, shape[-len(result.slot.core) :])].reshape(shape)
            for result, shape in zip(call.results, call.result_shapes(operands), strict=True)
        ]

    kernels: list[Implementation | Rule] = [
        Implementation(run, _check, "the FP8 layer"),
        Rule(reference.run_as_rule, name="ragged_dot in FP8"),
    ]
    return Op(
        name="linear",
        signature=Signature(
            f"x(t r k), weight({'h f k' if transposed else 'k h f'}) -> y(t r f)",
            residuals="codes(k t r):uint8, scales(t k):float32"
            + ", hidden(t r h f)" * bool(activation),
            parameters=["weight"],
            splittable=["t", "f"] if activation else ["t", "f", "k"],
            reductions={"codes": "max", "scales": "max"},
        ),
        definition=definition,
        implementations={"fwd": kernels, "jvp": kernels[1:], "vjp": kernels},
        linear_inputs=lambda _: [] if activation else [{"x"}, {"weight"}],
        has_templates=True,
        digest=repr((FP8, transposed, activation)),
    )
