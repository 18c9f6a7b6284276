"""Derives a kernel's tangent or gradient, as an ordinary kernel with generated source."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator

import jax.numpy as jnp

from jaxkern._custom import ptx
from jaxkern._custom.autodiff import (
    arithmetic,
    convergence,
    gradient,
    importer,
    objects,
    tangent,
)
from jaxkern._custom.autodiff.accumulation import Accumulation
from jaxkern._custom.autodiff.activity import Activity
from jaxkern._custom.autodiff.declaring import Derived, ImportedKernel, Mode, Wrapper
from jaxkern._custom.autodiff.ir import NotDifferentiable
from jaxkern._custom.autodiff.recomputation import Plan
from jaxkern._custom.autodiff.saving import Saver
from jaxkern._custom.declaration import Pool
from jaxkern._custom.instance import Instance
from jaxkern._custom.launcher import Launcher, unbatched_plan
from jaxkern._custom.provenance import Provenance
from jaxkern._jit import emulator, nvrtc
from jaxkern._jit.compiler import CompileError, Unsupported

# A pool holds the stacks of all threads that may run at once, if these bytes are enough.
_POOL_THREADS, _POOL_BYTES = {"cuda": 2**19, "cpu": 2**12}, {"cuda": 2**28, "cpu": 2**26}
# Where a stack's size is not known yet: the pool's units, and its words for each operand's element.
_POOL_UNITS, _POOL_PER_OPERAND = 4096, 8


@functools.lru_cache(maxsize=64)
def _read(instance: Instance, platform: str, mode: Mode) -> ImportedKernel:
    declaration = instance.declaration
    if declaration.is_host_function:
        raise NotDifferentiable("it is a host function")
    if emulator.relies_on_lockstep(declaration.code):
        raise NotDifferentiable("it relies on a warp running in lockstep; add __syncwarp()")
    constants = instance.candidates[0]
    try:
        if instance.candidates[1:]:
            constants = next(
                Launcher(instance, platform).viable([()] * len(instance.input_types()))
            )
        plan, buffers = unbatched_plan(instance, constants)
        prologue = "\n".join([plan.program.prologue, *_opaque_math(declaration.code)])
        text = (
            nvrtc.ptx_compiler().compile(dataclasses.replace(plan.program, prologue=prologue)).ptx
        )
    except Unsupported as reason:
        raise NotDifferentiable(str(reason)) from None
    except CompileError as error:
        raise NotDifferentiable(f"for sm_80, {' '.join(str(error).splitlines()[:2])}") from None
    module = ptx.parse(text, plan.program.symbol)
    dtypes = [instance.dtype_of(buffer.slot) for buffer in buffers]
    by_name = objects.lay_out(module, dtypes, plan.shared_bytes)
    inputs = {slot.name for slot in declaration.inputs}
    arrays = {}
    for parameter, buffer in zip(module.parameters, buffers, strict=False):
        name = buffer.slot.name
        if buffer.is_result or name in inputs:  # The others are the results' initial values.
            arrays[by_name[parameter]] = (
                name if name in inputs else declaration.in_place.get(name),
                buffer,
            )
    body = importer.body_of(module, by_name, Provenance(module, len(buffers)))
    if mode == "vjp":
        body = convergence.with_uniform_barriers(body)
    return ImportedKernel(body, constants, plan.numbers, arrays)


def _opaque_math(code: str) -> Iterator[str]:
    functions = arithmetic.FUNCTIONS
    listed = (
        f"JAXKERN_OPAQUE({name}, {', '.join('ab'[: len(own)])})" for name, own in functions.items()
    )
    yield f"#define JAXKERN_OPAQUE_FUNCTIONS {' '.join(listed)}"
    yield "#include <jaxkern/autodiff/opaque_math.h>"
    for name in functions:
        yield f"#define {name} jaxkern_{name}\n#define {name}f jaxkern_f32_{name}"
    if re.search(
        r"\bh2?(sin|cos|exp|log|tanh)\d*\b", code
    ):  # Its headers take a second to compile.
        yield "#include <jaxkern/autodiff/opaque_half.h>"


@functools.lru_cache(maxsize=256)
def derive(
    instance: Instance, platform: str, mode: Mode, inputs: frozenset[str], outputs: frozenset[str]
) -> Derived:
    """The derivatives between these inputs and outputs. Raises `NotDifferentiable`."""
    kernel = _read(instance, platform, mode)
    sources = [x for x, (source, _) in kernel.arrays.items() if source in inputs]
    sinks = [x for x, (_, buffer) in kernel.arrays.items() if buffer.slot.name in outputs]
    if any(x.dtype and x.dtype.kind == "c" for x in sources + sinks):
        raise NotDifferentiable("an operand is complex; pass its parts as floats")
    activity = Activity(kernel.body, sources, sinks)
    if not activity.granules:
        return Derived(None, "// Every derivative is zero.", (), ())
    wrapper = functools.partial(Wrapper, instance, kernel, activity, mode, inputs, outputs)
    if mode == "jvp":
        lines, kept = tangent.lines_of(kernel.body, activity)
        return wrapper(kept).declare(lines)
    sizes = {x: instance.type_of(buffer.slot).size for x, (_, buffer) in kernel.arrays.items()}
    geometry = instance.geometry(kernel.constants)
    threads = math.prod(geometry.block)
    plan = Plan(kernel.body, activity, threads)
    sums = Accumulation.plan(kernel.body, geometry, sizes, sources, sinks, plan.refilled)
    saver = Saver(plan, threads)
    lines, kept = gradient.lines_of(kernel.body, activity, plan, saver, sums)
    own, words = wrapper(kept, sums), saver.sizes.of_kernel(kernel.body)
    if words == 0:
        return own.declare(lines)
    if words:
        most = min(
            _POOL_THREADS[platform] // threads, _POOL_BYTES[platform] // (4 * words * threads)
        )
        own.add_stack(Pool(words * threads, 1, 1 << max(most.bit_length() - 1, 0)), words)
        return own.declare(lines)
    asked = instance.extent("stack_bytes", kernel.constants, 1)[0] * threads
    total = max(_POOL_BYTES[platform], 4 * _POOL_PER_OPERAND * sum(sizes.values()), asked)
    own.add_stack(Pool(math.ceil(total / 4 / _POOL_UNITS), _POOL_UNITS, _POOL_UNITS), None)
    counting = wrapper(plan.forward, has_derivatives=False).declare_count(
        list(saver.count(kernel.body))
    )
    return dataclasses.replace(own.declare(lines), counting=counting)


def source_of(instance: Instance, mode: Mode) -> str:
    """For all floats, or a comment that says why there is none."""
    inputs, outputs = (
        frozenset(slot.name for slot in own if jnp.issubdtype(instance.dtype_of(slot), jnp.inexact))
        for own in (instance.declaration.inputs, instance.declaration.outputs)
    )
    try:
        return derive(instance, "cuda", mode, inputs, outputs).text
    except NotDifferentiable as reason:
        return f"// None can be derived, because {reason}."
