"""Declares a kernel's tangent or gradient as an ordinary kernel, with generated source."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp

from jaxkern._custom import ptx
from jaxkern._custom.arguments import Buffer
from jaxkern._custom.autodiff import (
    arithmetic,
    convergence,
    gradient,
    importer,
    ir,
    objects,
    sweep,
    tangent,
)
from jaxkern._custom.autodiff.accumulation import Accumulation
from jaxkern._custom.autodiff.activity import Activity
from jaxkern._custom.autodiff.ir import Item, Kind, NotDifferentiable
from jaxkern._custom.autodiff.objects import MemoryObject
from jaxkern._custom.autodiff.recomputation import Plan
from jaxkern._custom.autodiff.slicing import Slice
from jaxkern._custom.declaration import Constants, Declaration, declare
from jaxkern._custom.instance import Instance
from jaxkern._custom.launcher import Launcher, unbatched_plan
from jaxkern._custom.provenance import Provenance
from jaxkern._jit import emulator, launch, nvrtc
from jaxkern._jit.compiler import CompileError, Unsupported
from jaxkern._jit.cpp.source import File, Source
from jaxkern._primitive import accum_dtype

Mode = Literal["jvp", "vjp"]

_MAX_STACK_BYTES = 480 << 10  # A thread has 512 KiB.


@dataclasses.dataclass(frozen=True)
class Derived:
    """
    Attributes:
      declaration: None if every derivative is zero.
      operands: for each that it takes, the user's name, and whether it is that one's derivative.
      results: whose derivatives it gives. If there is one more, that says whether it failed.
      copies: for each result that has a first axis of copies, still to be summed, their number.
    """

    declaration: Declaration | None
    text: str
    operands: Sequence[tuple[str, bool]]
    results: Sequence[str]
    copies: Mapping[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """
    Attributes:
      arrays: for each operand's object, the input that it starts as, and its slot's name.
    """

    body: list[Item]
    constants: Constants
    numbers: Sequence[int]
    arrays: dict[MemoryObject, tuple[str | None, Buffer]]


@functools.lru_cache(maxsize=64)
def _read(instance: Instance, platform: str, mode: Mode) -> _Kernel:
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
    return _Kernel(body, constants, plan.numbers, arrays)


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
    copies: Mapping[MemoryObject, int] = {}
    if mode == "jvp":
        lines, kept = tangent.lines_of(kernel.body, activity)
    else:
        stack_bytes = instance.extent("stack_bytes", kernel.constants, 1)[0]
        if stack_bytes > _MAX_STACK_BYTES:
            raise ValueError(f"stack_bytes may be {_MAX_STACK_BYTES} at most, got {stack_bytes}")
        sizes = {x: instance.type_of(buffer.slot).size for x, (_, buffer) in kernel.arrays.items()}
        plan, geometry = Plan(kernel.body, activity), instance.geometry(kernel.constants)
        sums = Accumulation.plan(kernel.body, geometry, sizes, sinks, plan.refilled)
        lines, kept = gradient.lines_of(kernel.body, activity, stack_bytes, plan, sums)
        copies = sums.copies
    return _Wrapper(instance, kernel, activity, mode, kept, inputs, outputs, copies).declare(lines)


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


class _Wrapper:
    """The derived kernel's parameters, and the variables that its body expects."""

    def __init__(
        self,
        instance: Instance,
        kernel: _Kernel,
        activity: Activity,
        mode: Mode,
        kept: Slice,
        inputs: frozenset[str],
        outputs: frozenset[str],
        copies: Mapping[MemoryObject, int],
    ) -> None:
        self._instance, self._kernel, self._activity, self._mode = instance, kernel, activity, mode
        self._slots: dict[str, list[str]] = {"inputs": [], "outputs": [], "scratch": []}
        self._parameters: dict[str, str] = {}
        self._operands: list[tuple[str, bool]] = []
        self._results: list[str] = []
        self._zeroed: list[str] = []
        self._in_place: dict[str, str] = {}
        self._copies: dict[str, int] = {}
        self._openings: list[str] = []
        accesses = [s for s in ir.statements(kernel.body) if s.access]
        self._used = list(dict.fromkeys(s.target for s in accesses if s in kept))
        self._shadowed = [
            x for x in dict.fromkeys(s.target for s in accesses) if x in activity.granules
        ]
        for x, (source, buffer) in kernel.arrays.items():
            name, own = buffer.slot.name, [s for s in accesses if s.target is x]
            item = instance.type_of(buffer.slot).update(dtype=instance.dtype_of(buffer.slot))
            if x in self._used:
                is_written = any(s.kind in ir.WRITES and s in kept for s in own)
                self._add(x.name, item, source, None, is_written or not source)
            if x in activity.granules:
                ends = [source if source in inputs else None, name if name in outputs else None]
                given, result = ends if mode == "jvp" else ends[::-1]
                writing = ir.WRITES if mode == "jvp" else (Kind.LOAD, Kind.STORE)
                is_written = any(s.kind in writing and activity.is_active(s) for s in own)
                item = item.update(dtype=accum_dtype(item.dtype))
                shadow = sweep.shadow_of(x)
                if result and x in copies:
                    self._copies[result] = copies[x]
                    self._openings.append(
                        f"{shadow} += block_rank() % {copies[x]} * {item.size}ll;"
                    )
                    item = item.update(shape=(copies[x], *item.shape))
                self._add(shadow, item, given, result, is_written or bool(result) or not given)

    def _add(
        self,
        name: str,
        item: jax.ShapeDtypeStruct,
        given: str | None,
        result: str | None,
        is_written: bool,
    ) -> None:
        """An array that starts as `given`, or else as zeros, and ends as `result`."""
        slot = f"({', '.join(map(str, item.shape))}):{item.dtype.name}"
        self._parameters[name] = f"{'const ' * (not is_written)}{launch.cpp_type(item.dtype)}*"
        if given:
            self._operands.append((given, name.startswith("d_")))
            self._slots["inputs"].append(f"{name}_start{slot}" if is_written else name + slot)
        if is_written:
            self._slots["outputs" if result else "scratch"].append(name + slot)
            self._results += filter(None, [result])
            self._in_place |= {name: f"{name}_start"} if given else {}
            self._zeroed += [] if given else [name]

    def declare(self, lines: Sequence[str]) -> Derived:
        instance, body = self._instance, "\n  ".join(lines)
        geometry = instance.geometry(self._kernel.constants)
        if "failed" in re.sub(r'".*?"', "", body):
            self._add("failed", jax.ShapeDtypeStruct((), jnp.int32), None, "failed", True)
            self._results.pop()
        numbers = sorted(set(map(int, re.findall(r"\bnumber(\d+)", body))))
        parameters = [
            f"{kind} __restrict__ {name}" if "const" in kind else f"{kind} {name}"
            for name, kind in self._parameters.items()
        ]
        parameters += [f"long long number{i}" for i in numbers]
        function = f"{instance.declaration.function.replace('::', '_')}_{self._mode}"
        on_chip, shared_bytes = self._on_chip_memory()
        head = f"__global__ void {function}({', '.join(parameters)})"
        text = "\n".join(
            [
                "#include <jaxkern/autodiff/reverse.h>"
                if self._mode == "vjp"
                else "#include <jaxkern/autodiff/values.h>",
                *(_table(x) for x in self._used if x.space == "table"),
                *sweep.block(
                    head,
                    [
                        "using namespace jaxkern::autodiff;",
                        f"using Real = {self._activity.real};",
                        *self._openings,
                        *on_chip,
                        sweep.renumbered(body),
                    ],
                ),
            ]
        )
        inputs, outputs, scratch = (", ".join(slots) for slots in self._slots.values())
        declaration = declare(
            Source(File(f"<{function}>", 1, text), None, (), (), is_generated=True),
            function,
            f"{inputs} -> {outputs}",
            scratch=scratch,
            constants={f"number{i}": self._kernel.numbers[i] for i in numbers},
            arguments=[*self._parameters, *(f"number{i}" for i in numbers)],
            zeroed=self._zeroed,
            in_place=self._in_place,
            grid=geometry.grid,
            block=geometry.block,
            shared_bytes=shared_bytes,
            stack_bytes=instance.extent("stack_bytes", self._kernel.constants, 1)[0],
        )
        return Derived(declaration, text, self._operands, self._results, self._copies)

    def _on_chip_memory(self) -> tuple[list[str], int]:
        """The declarations, and the bytes of shared memory, which is all dynamic."""
        lines, end = ["extern __shared__ __align__(16) unsigned char shared[];"], 0
        for x in self._used:
            if x.space == "shared":
                lines.append(f"unsigned char* const {x.name} = shared + {end};")
                end += objects.rounded_up(x.size, 16)
            elif x.space == "local":
                lines.append(f"__align__(16) unsigned char {x.name}[{x.size}];")
        for x in self._shadowed:
            count, name = -(-x.size // self._activity.granules[x]), sweep.shadow_of(x)
            if x.space == "shared":
                lines.append(f"Real* const {name} = (Real*)(shared + {end});")
                lines += [f"clear({name}, {count});"] * (self._mode == "vjp")
                end += objects.rounded_up(count * self._activity.real_bytes, 16)
            elif x.space == "local":
                lines.append(f"Real {name}[{count}] = {{}};")
        if any(line.startswith("clear") for line in lines):
            lines.append("__syncthreads();")
        return lines, end


def _table(x: MemoryObject) -> str:
    assert x.variable
    width, listed = x.variable.element_bytes, re.findall(r"[^\s,{}]+", x.variable.initializer or "")
    if not all(re.fullmatch(r"-?\d+|0[fdx][0-9a-f]+", word, re.IGNORECASE) for word in listed):
        raise NotDifferentiable(f"the variable {x.variable.name} holds an address")
    words = [int(word[2:], 16) if word[1:2].isalpha() else int(word) for word in listed]
    data = b"".join((word % 256**width).to_bytes(width, "little") for word in words)
    declarator = f"__device__ __align__(16) const unsigned char {x.name}[{x.size}]"
    return f"{declarator} = {{{', '.join(map(str, data))}}};"
