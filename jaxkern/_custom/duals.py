"""Forward mode from a template: the same kernel, with dual numbers for T."""

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxkern._custom.instance import Instance
from jaxkern._custom.launcher import Launcher
from jaxkern._jit.compiler import CompileError, Unsupported
from jaxkern._jit.cpp.preprocessor import IDENTIFIER
from jaxkern._jit.cpp.source import Source
from jaxkern._primitive import accum_dtype

# Code that compiles for dual numbers, but may take one for a float.
_POINTER_CAST = re.compile(r"reinterpret_cast\s*<([^;(]*)>|\(([\w\s:<>,]+[*&][\s*]*)\)\s*[\w(&*]")
_RAW_MEMORY = re.compile(r"\b(union|memcpy|memset|bit_cast|memcpy_async|asm)\b|\bvoid\s*\*")
# With these a template can tell a dual number from a float, and run other code for it.
_ASKS_ABOUT_TYPES = re.compile(
    r"\b(sizeof(?!\s*\.\.\.)|alignof|typeid|requires|enable_if\w*|void_t|same_as|floating_point|__is_\w+)\b"
    r"|\b(is|has)_\w+(?=\s*<)|\btemplate\s*<\s*>|\b(struct|class)\s+\w+\s*<"
)


def why_unsafe(source: Source) -> str | None:
    """Why the code may compute something else for dual numbers than for floats, if it may."""
    code = source.code
    if raw := _RAW_MEMORY.search(code):
        return f"the code uses {raw[0]}, which may split a dual number"
    type_parameters = set(re.findall(r"\b(?:class|typename)\s+(\w+)", code))
    for cast in _POINTER_CAST.finditer(code):
        target = (cast[1] or cast[2]).strip()
        if type_parameters.isdisjoint(IDENTIFIER.findall(target)):
            return f"the code casts to {target}, which would split a dual number"
    if question := _ASKS_ABOUT_TYPES.search(code):
        return f"the code uses {question[0]}, which may tell a dual number from a float"
    functions = (f for d in source.declarations for f in (d, *d.methods) if f.parameters)
    defined = collections.Counter(
        (f.names[0], len(f.parameters or ())) for f in functions if f.body or not f.node
    )
    if overloaded := [name for (name, _), count in defined.items() if count > 1]:
        return f"{overloaded[0]} has overloads, which may tell a dual number from a float"
    return None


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
    if declaration.is_host_function:
        return "it is a host function"
    if not declaration.is_generic or not jnp.issubdtype(instance.dtype, jnp.floating):
        return "the kernel is no template on a floating-point T"
    for i in differentiated:
        if declaration.inputs[i].dtype:
            return f"the signature fixes the dtype of {declaration.inputs[i].name}"
    if reason := why_unsafe(declaration.source):
        return reason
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
