"""Forward mode from a template: the same kernel, with dual numbers for T."""

import dataclasses
import re
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxkern._custom.instance import Instance
from jaxkern._custom.launcher import Launcher
from jaxkern._jit.compiler import CompileError, Unsupported
from jaxkern._jit.preprocessor import IDENTIFIER
from jaxkern._primitive import accum_dtype

# Code that compiles for dual numbers, but may take one for a float.
_POINTER_CAST = re.compile(r"reinterpret_cast\s*<([^;(]*)>|\(([\w\s:<>,]+[*&][\s*]*)\)\s*[\w(&*]")
_RAW_MEMORY = re.compile(r"\b(union|memcpy|memset|bit_cast|memcpy_async|asm)\b|\bvoid\s*\*")


def nested(instance: Instance) -> Instance:
    """The instance with one more level of dual numbers."""
    return dataclasses.replace(
        instance, dtype=accum_dtype(instance.dtype), depth=instance.depth + 1
    )


def unsupported_reason(
    instance: Instance, differentiated: Sequence[int], platform: str
) -> str | None:
    """Why dual numbers cannot give the tangent for the inputs at these positions, if so."""
    declaration = instance.declaration
    code = declaration.code
    if declaration.is_host_function:
        return "it is a host function"
    if not declaration.is_generic or not jnp.issubdtype(instance.dtype, jnp.floating):
        return "the kernel is no template on a floating-point T"
    for i in differentiated:
        if declaration.inputs[i].dtype:
            return f"the signature fixes the dtype of {declaration.inputs[i].name}"
    if raw := _RAW_MEMORY.search(code):
        return f"the kernel uses {raw[0]}, which may split a dual number"
    type_parameters = set(re.findall(r"\b(?:class|typename)\s+(\w+)", code))
    for cast in _POINTER_CAST.finditer(code):
        target = (cast[1] or cast[2]).strip()
        if type_parameters.isdisjoint(IDENTIFIER.findall(target)):
            return f"the kernel casts to {target}, which would split a dual number"
    dual = nested(instance)
    try:
        next(Launcher(dual, platform).viable([()] * len(dual.input_types())))
    except (CompileError, TypeError, ValueError, Unsupported) as error:
        lines = str(error).splitlines()
        return f"with them: {next((line for line in lines if ' error' in line), lines[0])}"
    return None


def output_tangents(
    instance: Instance,
    dual_kernel: Callable[..., list[jax.Array]],
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
) -> list[jax.Array]:
    """The tangents of one item's outputs. An input tangent that is None is zero."""
    declaration = instance.declaration
    is_nested = instance.depth > 0  # Then the operands already have an axis of dual parts.
    operands = []
    for slot, x, tangent in zip(declaration.inputs, primals, tangents, strict=True):
        if not slot.dtype:
            parts = [x, jnp.zeros_like(x) if tangent is None else tangent]
            join = jnp.concatenate if is_nested else jnp.stack
            x = join(parts, -1).astype(accum_dtype(x.dtype))
        operands.append(x)

    results = []
    for slot, y in zip(declaration.outputs, dual_kernel(*operands), strict=True):
        if slot.dtype:  # No dual number converts to a fixed dtype, so it has no tangent.
            results.append(jnp.zeros_like(y))
        else:
            results.append(y[..., y.shape[-1] // 2 :] if is_nested else y[..., 1])
    return results
