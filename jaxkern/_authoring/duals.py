"""Forward mode from a template: the same kernel, with dual numbers for T."""

import dataclasses
import re
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxkern._authoring import outline
from jaxkern._authoring.compiler import CompileError, Unsupported
from jaxkern._authoring.instance import Instance
from jaxkern._authoring.launcher import Launcher
from jaxkern._primitive import wide

# Code that compiles for dual numbers, but may take one for a float.
_POINTER_CAST = re.compile(r"reinterpret_cast\s*<([^;(]*)>|\(([\w\s:<>,]+[*&][\s*]*)\)\s*[\w(&*]")
_RAW_MEMORY = re.compile(r"\b(union|memcpy|memset|bit_cast|memcpy_async|asm)\b|\bvoid\s*\*")


def deeper(instance: Instance) -> Instance:
    return dataclasses.replace(instance, dtype=wide(instance.dtype), depth=instance.depth + 1)


def obstacle(instance: Instance, moving: Sequence[int], platform: str) -> str | None:
    """Why dual numbers cannot give the tangent for the inputs `moving`, if they cannot."""
    declaration, code = instance.declaration, instance.declaration.code
    if not declaration.is_generic or not jnp.issubdtype(instance.dtype, jnp.floating):
        return "the kernel is no template on a floating-point T"
    if fixed := [declaration.inputs[i].name for i in moving if declaration.inputs[i].dtype]:
        return f"the signature fixes the dtype of {fixed[0]}"
    if raw := _RAW_MEMORY.search(code):
        return f"the kernel uses {raw[0]}, which may split a dual number"
    generic = set(re.findall(r"\b(?:class|typename)\s+(\w+)", code))
    for cast in _POINTER_CAST.finditer(code):
        target = (cast[1] or cast[2]).strip()
        if generic.isdisjoint(outline.IDENTIFIER.findall(target)):
            return f"the kernel casts to {target}, which would split a dual number"
    launcher = Launcher(deeper(instance), platform)
    try:
        next(launcher.viable([()] * len(launcher.input_types())))
    except (CompileError, TypeError, ValueError, Unsupported) as error:
        lines = str(error).splitlines()
        return f"with them: {next((line for line in lines if ' error' in line), lines[0])}"
    return None


def tangents(
    instance: Instance,
    dual_kernel: Callable[..., list[jax.Array]],
    primals: Sequence[jax.Array],
    directions: Sequence[jax.Array | None],
) -> list[jax.Array]:
    """Those of one item's outputs. A direction that is None is zero."""
    declaration, is_nested = instance.declaration, instance.depth > 0
    operands = []
    for slot, x, direction in zip(declaration.inputs, primals, directions, strict=True):
        if not slot.dtype:
            parts = [x, jnp.zeros_like(x) if direction is None else direction]
            x = (jnp.concatenate if is_nested else jnp.stack)(parts, -1).astype(wide(x.dtype))
        operands.append(x)

    found = []
    for slot, y in zip(declaration.outputs, dual_kernel(*operands), strict=True):
        if slot.dtype:  # No dual number converts to it.
            found.append(jnp.zeros_like(y))
        else:
            found.append(y[..., y.shape[-1] // 2 :] if is_nested else y[..., 1])
    return found
