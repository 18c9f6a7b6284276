"""RMS norm with a residual connection or a gate, which XLA cannot fuse into a custom call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern import _native
from jaxkern._ops.norm.common import check_fills_gpu
from jaxkern._ops.norm.norm import rms_norm
from jaxkern._primitive import (
    Arrays,
    FlatCall,
    Implementation,
    Op,
    Problem,
    Rejection,
    Signature,
    accum_dtype,
    aligned,
    apply,
    arguments,
    call_target,
    flattened,
    handler,
    reference,
    settings,
    slower,
    unsupported,
    with_standard_promotion,
    with_workspace,
)

_MAX_ROW_BYTES = _native.CONSTANTS["fused_norm_max_row_bytes"]
_PACK_BYTES = 16


@with_standard_promotion
def add_rms_norm(
    x: ArrayLike, residual: ArrayLike, weight: ArrayLike | None = None, *, eps: float = 1e-6
) -> tuple[jax.Array, jax.Array]:
    """`total = x + residual` and `y = rms_norm(total, weight)`, in one pass.

    Args:
      x: `[..., n]` floats.
      residual: floats of the same shape.
      weight: `[n]` floats of any precision, or None for ones.
      eps: a number, at least 0.

    Returns:
      `y` in the dtype of `x`, and `total` in that of the sum.

    >>> y, total = jk.add_rms_norm(jnp.array([1.0, 3.0]), jnp.array([0.0, 4.0]))
    >>> (5 * y).round().tolist(), total.tolist()
    ([1.0, 7.0], [1.0, 7.0])
    """
    y, total = _apply(_ADD, x, residual, weight, eps, "add")
    return y, total


@with_standard_promotion
def gated_rms_norm(
    x: ArrayLike,
    gate: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    gate_first: bool = False,
) -> jax.Array:
    """`rms_norm(x, weight) * silu(gate)`, in one pass, rounded once.

    Args:
      x: `[..., n]` floats.
      gate: floats of the same shape.
      weight: `[n]` floats of any precision, or None for ones.
      eps: a number, at least 0.
      gate_first: whether it is `rms_norm(x * silu(gate), weight)`, as in Mamba-2.

    Returns:
      An array with the shape and dtype of `x`.

    >>> jk.gated_rms_norm(jnp.array([3.0, 3.0]), jnp.array([0.0, 20.0])).round().tolist()
    [0.0, 20.0]
    """
    is_first = arguments.flag(_GATED.name, "gate_first", gate_first)
    return _apply(_GATED, x, gate, weight, eps, "gate_first" if is_first else "gate_after")[0]


def _apply(
    op: Op, x: ArrayLike, other: ArrayLike, weight: ArrayLike | None, eps: float, fusion: str
) -> list[jax.Array]:
    name = "residual" if fusion == "add" else "gate"
    x = arguments.floats(op.name, "x", x, min_rank=1)
    other = arguments.with_shape(op.name, name, arguments.floats(op.name, name, other), x.shape)
    dtype = jnp.result_type(x, other)
    inputs = {
        "x": x.astype(dtype),
        "other": other.astype(dtype),
        "weight": arguments.optional_floats(op.name, "weight", weight, x.shape[-1:]),
    }
    y, *rest = apply(op, inputs, eps=arguments.number(op.name, "eps", eps), fusion=fusion)
    return [y.astype(x.dtype), *rest]


def _definition(
    x: jax.Array, other: jax.Array, weight: jax.Array | None = None, *, eps: float, fusion: str
) -> list[jax.Array]:
    """It takes any number of rows."""
    norm = functools.partial(rms_norm, weight=weight, eps=eps)
    if fusion == "add":
        total = x + other
        return [norm(total), total]
    wide = x.astype(accum_dtype(x.dtype))
    gate = jax.nn.silu(other.astype(wide.dtype))
    return [(norm(wide * gate) if fusion == "gate_first" else norm(wide) * gate).astype(x.dtype)]


def _plain_definition(**inputs: Any) -> list[jax.Array]:
    """With no custom call in it, XLA fuses all of it."""
    with settings.choice("reference"):
        return _definition(**inputs)


def _check_kernel(problem: Problem) -> Rejection | None:
    row_bytes = problem.sizes["n"] * problem.dtype.itemsize
    if problem.dtype == np.float64:
        return unsupported("there is no kernel for float64")
    if row_bytes % _PACK_BYTES or row_bytes > _MAX_ROW_BYTES:
        return unsupported(
            f"the kernel takes rows of up to {_MAX_ROW_BYTES} bytes, in multiples of {_PACK_BYTES}"
        )
    return check_fills_gpu(problem)


def _run_kernel(flat: FlatCall) -> Arrays:
    """The handlers' names are those of rms_norm's, with "other" and "second" besides."""
    operands, wanted = dict(flat.operands), flat.results
    names = {"total": "second", "d_other": "second"}
    if "total" in operands:  # The sum has all that the gradient needs, and both terms get the same.
        operands["x"] = operands.pop("total")
        del operands["other"]
        operands.setdefault("d_y", jnp.zeros_like(operands["x"]))
        operands |= {"other": operands.pop("d_total")} if "d_total" in operands else {}
        names = {"d_other": "d_x"}
    # A handler counts the groups by its operands.
    if max(map(len, operands.values())) < flat.sizes["groups"]:
        operands["x"] = jnp.broadcast_to(
            operands["x"], (flat.sizes["groups"], *operands["x"].shape[1:])
        )
    types = {names.get(name, name): x for name, x in wanted.items()}
    found = call_target(
        flat.target,
        {name: aligned(x) for name, x in operands.items()},
        with_workspace(types, flat.target, flat.problem.platform, flat.sizes, np.dtype(np.float32)),
        flat.problem.options,
    )
    return {name: aligned(found[names.get(name, name)]) for name in wanted}


def _run_unfused(flat: FlatCall) -> Arrays:
    """Each group's items are the rows of one call of `rms_norm`, which sums their `d_weight`."""
    call, groups = flat.problem.call, flat.sizes["groups"]
    inputs = {slot.name: flat.operands[slot.name] for slot in call.inputs}
    tangents = {slot.primal_name: flat.operands[slot.name] for slot in call.tangents}
    inputs, tangents = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (groups, *x.shape[1:])), (inputs, tangents)
    )
    outputs = [slot.name for slot in call.op.signature.outputs]

    def one_group(inputs: dict[str, Any], tangents: Arrays) -> Arrays:
        if flat.kind == "fwd":
            return dict(zip(outputs, _definition(**inputs, **flat.problem.options), strict=True))
        found = reference.differentiate_definition(call, inputs, tangents, _definition)
        return {f"d_{name}": x for name, x in found.items()}

    with settings.choice(call.choice):
        return jax.vmap(one_group)(inputs, tangents)


def _check_unfused(problem: Problem) -> Rejection | None:
    if problem.platform == "cuda" and problem.call.kind == "fwd":
        return slower("XLA fuses the whole value where the kernel does not take the rows")
    return check_fills_gpu(problem)


def _op(name: str, signature: Callable[..., Signature]) -> Op:
    kernel = handler(_run_kernel, check=_check_kernel)
    unfused = Implementation(flattened(_run_unfused), _check_unfused, "rms_norm and JAX")
    return Op(
        name=name,
        signature=signature(parameters=["weight"]),
        definition=_plain_definition,
        implementations={"fwd": [kernel, unfused], "jvp": [unfused], "vjp": [kernel, unfused]},
        linear_inputs=lambda options: [{"weight"}] if name == "gated_rms_norm" else [],
    )


_INPUTS = "x(n), other(n), weight(n)"
_ADD = _op(
    "add_rms_norm",
    functools.partial(Signature, f"{_INPUTS} -> y(n), total(n)", residuals="total(n)"),
)
_GATED = _op("gated_rms_norm", functools.partial(Signature, f"{_INPUTS} -> y(n)"))
