"""A quantised weight in 16 bits, for ops whose rows are so many that widening it costs little."""

import functools
from typing import Any

import jax
import numpy as np

from jaxkern._ops import templates
from jaxkern._ops.experts.batching import Batching
from jaxkern._ops.quantized import blocked, kernels, packing, units
from jaxkern._ops.quantized.formats import Scheme
from jaxkern._ops.quantized.matmul import MAX_FEW_ROWS
from jaxkern._ops.quantized.packing import TILE_OUTPUTS
from jaxkern._ops.quantized.quantized import (
    Quantized,
    Weight,
    arrangement_of,
    matrix_shape,
    scheme_of,
)
from jaxkern._primitive import (
    Implementation,
    Op,
    Problem,
    Signature,
    Split,
    apply,
    compat,
    reference,
    sharding,
)


def pays(x: jax.Array, rows: int) -> bool:
    """Whether to widen a weight that has this many rows of `x` for each matrix."""
    has_kernels = not templates.missing_reason("jaxkern_quantized_widen", compat.platform_of([x]))
    return has_kernels and (jax.export.is_symbolic_dim(rows) or rows > MAX_FEW_ROWS)


def transposed_weight(
    function: str, weight: Weight, transposed: bool, dtype: np.dtype
) -> jax.Array:
    """The weight as `[..., outputs, inputs]`, for a call that says whether it is so already."""
    if not isinstance(weight, Quantized):
        return (weight if transposed else weight.mT).astype(dtype)
    options: dict[str, Any] = {"weight_dtype": weight.dtype}
    op = _op(function, scheme_of(weight), np.dtype(dtype))
    (out,), (inputs, outputs) = (
        apply(op, units.in_units(weight)._asdict(), **options),
        matrix_shape(weight),
    )
    out = units.joined(units.joined(out, out.ndim - 2, inputs), out.ndim - 4, outputs)
    return out.mT if transposed == arrangement_of(weight).is_input[0] else out


def _run(scheme: Scheme, problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
    call = problem.call
    arrays = {slot.name: x for slot, x in zip(call.operands, operands, strict=True)}
    batching = Batching.of(call.batch_shape(operands), [x.shape for x in operands])
    leaves = units.flattened(batching, units.from_slots(scheme, arrays), is_grouped=False)
    out = kernels.widen(problem, scheme, leaves, call.results[0].dtype)
    return [out.reshape(call.result_shapes(operands)[0])]


@functools.cache
def _op(function: str, scheme: Scheme, dtype: np.dtype) -> Op:
    unit = packing.unit_size(scheme)

    def definition(*, weight_dtype: np.dtype, **inputs: jax.Array) -> jax.Array:
        def widened(leaves: packing.Leaves) -> jax.Array:
            out = blocked.widened(scheme, leaves, weight_dtype).T.astype(dtype)
            return out.reshape(len(out) // TILE_OUTPUTS, TILE_OUTPUTS, -1, unit)

        return sharding.auto_sharded(widened, ())(units.from_slots(scheme, inputs))

    kernel = Implementation(
        functools.partial(_run, scheme),
        lambda problem: kernels.check(problem, dtype),
        f"the kernel that widens {scheme.format}",
    )
    signature = f"{units.slots(scheme, '')} -> out(o {TILE_OUTPUTS} i {unit}):{dtype.name}"
    return Op(
        name=function,
        signature=Signature(signature, splittable=["i", "o"]),
        definition=definition,
        implementations={"fwd": [kernel, Implementation(_in_jax, name="plain JAX")]},
        has_templates=True,
        function_name="widened_weight",
        digest=f"widen {scheme}",
    )


def _in_jax(problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
    return reference.per_item(problem.call, *operands)
