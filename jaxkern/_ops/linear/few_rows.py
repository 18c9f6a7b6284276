"""Calls the handler in ffi/ops/linear/few_rows."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._jit.instances import Setting
from jaxkern._ops import templates
from jaxkern._ops.experts.activation import Activation, code_of
from jaxkern._ops.linear import plan
from jaxkern._primitive import Arrays, Problem, aligned

TARGET = "jaxkern_few_rows"


@dataclasses.dataclass(frozen=True)
class Part:
    """Some of a layer's outputs.

    Attributes:
      arrays: those of the weight, as `[sets, matrices, ...]` under the handler's names.
      settings: what the kernel must know of it, which all parts must have in common.
      features: how many of its outputs are wanted, from `first` on.
      bias: `[matrices, outputs]`.
    """

    arrays: Arrays
    settings: dict[str, Any]
    bits: int
    square_bytes: int
    features: int
    first: int = 0
    bias: jax.Array | None = None

    @classmethod
    def dense(cls, weight: jax.Array, transposed: bool) -> "Part":
        """From `[matrices, inputs, outputs]`, or its transpose."""
        settings = {"is_dense": True, "transposed": transposed, "terms": 1}
        features = weight.shape[1 if transposed else 2]
        return cls({"weight": weight[None]}, settings, 16, 2 * plan.TILE**2, features)


@dataclasses.dataclass(frozen=True)
class Extras:
    """What goes with the matmul. The arrays are `[groups, items, ...]`, but for `norm`.

    Attributes:
      bounds: `[..., matrices, 2]`, the rows that each matrix has.
      ids: `[..., rows, top]`, the matrices of each row. The result has a row for each.
    """

    norm: jax.Array | None = None
    eps: float = 0.0
    activation: Activation | None = None
    residual: jax.Array | None = None
    bounds: jax.Array | None = None
    ids: jax.Array | None = None


def multiply(
    problem: Problem, x: jax.Array, parts: Sequence[Part], extras: Extras, dtype: np.dtype
) -> list[jax.Array]:
    """The results for `[groups or 1, items, rows, inner]`. They have `dtype`, or are float32."""
    activation, bounds, ids = extras.activation, extras.bounds, extras.ids
    gating = activation.gating if activation else "none"
    if gating == "halves" and len(parts) == 1:
        half = parts[0].features // 2
        parts = [dataclasses.replace(parts[0], features=half, first=n) for n in (0, half)]
    operands = {"x": aligned(x), "bounds": bounds, "ids": ids}
    if extras.norm is not None:
        operands["norm"] = aligned(extras.norm)[None]
    if extras.residual is not None:
        operands["residual"] = aligned(extras.residual)[:, :, None]
    for i, part in enumerate(parts):
        operands |= {f"{name}{i}": y for name, y in part.arrays.items()}
        operands[f"bias{i}"] = None if part.bias is None else part.bias[None]
    present = {name: y for name, y in operands.items() if y is not None}

    groups, (_, items, rows, inner) = max(map(len, present.values())), x.shape
    rows *= 1 if ids is None else ids.shape[3]
    shape = plan.Shape(
        groups * items,
        rows,
        rows if ids is not None else 0 if bounds is None else bounds.shape[2],
        inner,
        tuple(part.features for part in parts),
        parts[0].bits,
        parts[0].square_bytes,
        gating == "halves",
    )
    card = templates.cards_of(problem)[0]
    is_linear = not (activation or present.keys() & {"norm", "residual", "bias0"})
    partials = plan.Tiling.of(shape, card).splits if is_linear and not card.has_clusters else 1
    dtype = np.dtype(dtype if partials == 1 else np.float32)
    widths = [n // (1 + (gating == "interleaved")) for n in shape.features]
    results = templates.call_templates(
        problem,
        TARGET,
        functools.partial(plan.few_rows, shape, partials, _settings(x, parts[0], extras, dtype)),
        present,
        {
            f"y{i}": jax.ShapeDtypeStruct((groups, items, partials, rows, width), dtype)
            for i, width in enumerate(widths[:1] if shape.has_halves else widths)
        },
        {
            "firsts": np.array([x.first for x in parts], np.int64),
            "eps": extras.eps,
        },
    )
    return [functools.reduce(jnp.add, jnp.unstack(aligned(y), axis=2)) for y in results.values()]


def _settings(x: jax.Array, part: Part, extras: Extras, result: np.dtype) -> dict[str, Setting]:
    """The settings that are numbers tell the handler what the kernel expects."""
    activation, norm = extras.activation, extras.norm
    gating = activation.gating if activation else "none"
    has_bounds, has_ids = extras.bounds is not None, extras.ids is not None
    return {
        "t": x.dtype,
        **part.settings,
        **({} if norm is None else {"norm": norm.dtype}),
        "norm_bytes": 0 if norm is None else norm.dtype.itemsize,
        "has_bias": part.bias is not None,
        **({"activation": code_of(activation)} if activation else {}),
        "gating": gating,
        "has_halves": gating == "halves",
        "is_interleaved": gating == "interleaved",
        "has_residual": extras.residual is not None,
        "result": result,
        "result_bytes": result.itemsize,
        "routing": "by_bounds" if has_bounds else "by_ids" if has_ids else "none",
        "has_bounds": has_bounds,
        "has_ids": has_ids,
    }
