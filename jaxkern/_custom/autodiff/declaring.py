"""Declares a derived kernel as an ordinary one, with the variables that its body expects."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp

from jaxkern._custom.arguments import Buffer
from jaxkern._custom.autodiff import (
    ir,
    objects,
    sweep,
)
from jaxkern._custom.autodiff.accumulation import Accumulation
from jaxkern._custom.autodiff.activity import Activity
from jaxkern._custom.autodiff.ir import Item, Kind, NotDifferentiable
from jaxkern._custom.autodiff.objects import MemoryObject
from jaxkern._custom.autodiff.slicing import Slice
from jaxkern._custom.declaration import Constants, Declaration, Pool, declare
from jaxkern._custom.instance import Instance
from jaxkern._jit import emulator, launch
from jaxkern._jit.cpp.source import File, Source
from jaxkern._primitive import accum_dtype

Mode = Literal["jvp", "vjp"]
STACK_WORDS = "stack_words"  # The result of the kernel that counts them, for the gradient kernel.


@dataclasses.dataclass(frozen=True)
class Derived:
    """
    Attributes:
      declaration: None if every derivative is zero.
      operands: for each that it takes, the user's name, and whether it is that one's derivative.
      results: whose derivatives it gives. If there is one more, that says whether it failed.
      copies: for each result that has a first axis of copies, still to be summed, their number.
      counting: the kernel that gives the operand `STACK_WORDS`, if there is one.
    """

    declaration: Declaration | None
    text: str
    operands: Sequence[tuple[str, bool]]
    results: Sequence[str]
    copies: Mapping[str, int] = dataclasses.field(default_factory=dict)
    counting: "Derived | None" = None


@dataclasses.dataclass(frozen=True)
class ImportedKernel:
    """
    Attributes:
      arrays: for each operand's object, the input that it starts as, and its slot's name.
    """

    body: list[Item]
    constants: Constants
    numbers: Sequence[int]
    arrays: dict[MemoryObject, tuple[str | None, Buffer]]


class Wrapper:
    """The derived kernel's parameters, and the variables that its body expects."""

    def __init__(
        self,
        instance: Instance,
        kernel: ImportedKernel,
        activity: Activity,
        mode: Mode,
        inputs: frozenset[str],
        outputs: frozenset[str],
        kept: Slice,
        sums: Accumulation | None = None,
        has_derivatives: bool = True,
    ) -> None:
        granules = activity.granules if has_derivatives else {}
        copies = sums.copies if sums else {}
        self._sums = sums
        self._pool: Pool | None = None
        self._stack: list[str] = []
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
        self._shadowed = [x for x in dict.fromkeys(s.target for s in accesses) if x in granules]
        for x, (source, buffer) in kernel.arrays.items():
            name, own = buffer.slot.name, [s for s in accesses if s.target is x]
            item = instance.type_of(buffer.slot).update(dtype=instance.dtype_of(buffer.slot))
            if x in self._used:
                is_written = any(s.kind in ir.WRITES and s in kept for s in own)
                self._add(x.name, item, source, None, is_written or not source)
            if x in granules:
                ends = [source if source in inputs else None, name if name in outputs else None]
                given, result = ends if mode == "jvp" else ends[::-1]
                writing = ir.WRITES if mode == "jvp" else (Kind.LOAD, Kind.STORE)
                is_written = any(s.kind in writing and activity.is_active(s) for s in own)
                item = item.update(dtype=accum_dtype(item.dtype))
                shadow = sweep.shadow_of(x)
                if sums and x in sums.marked:
                    is_written, marks = False, (item.size // 32 + 1,)
                    self._add(
                        sweep.marks_of(x), jax.ShapeDtypeStruct(marks, jnp.uint32), None, None, True
                    )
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

    def add_stack(self, pool: Pool, words: int | None) -> None:
        """Each thread gets this many `words`, or as many as another kernel has counted."""
        self._pool = pool
        if words is None:
            self._add(STACK_WORDS, jax.ShapeDtypeStruct((), jnp.int32), STACK_WORDS, None, False)
        self._add(Pool.WORDS, jax.ShapeDtypeStruct((1,), jnp.uint32), None, None, True)
        self._zeroed.pop()
        self._add(Pool.COUNTERS, jax.ShapeDtypeStruct((1,), jnp.uint32), None, None, True)
        self._parameters[Pool.UNITS] = "long long"
        fields = f"{Pool.WORDS}, {Pool.COUNTERS}, u32({Pool.UNITS}), {pool.unit_words}"
        self._stack = [f"Stack stack({{{fields}}}, {words or f'*{STACK_WORDS}'}, of_stack);"]

    def declare_count(self, lines: Sequence[str]) -> Derived:
        self._add(STACK_WORDS, jax.ShapeDtypeStruct((), jnp.int32), None, STACK_WORDS, True)
        return self.declare(lines, "stack_size")

    def declare(self, lines: Sequence[str], suffix: str = "") -> Derived:
        instance, body = self._instance, "\n  ".join([*self._stack, *lines])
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
        function = f"{instance.declaration.function.replace('::', '_')}_{suffix or self._mode}"
        on_chip, shared_bytes = self._on_chip_memory()
        statements, grid = [*on_chip, sweep.renumbered(body)], geometry.grid
        # A thread that fails returns early, and would miss the barrier before the next turn.
        if (
            self._sums
            and "failed" not in self._parameters
            and (arrays := [x for x in self._sums.on_chip if x in self._shadowed])
        ):
            statements, shared_bytes = self._for_many_blocks(statements, arrays, shared_bytes)
            grid = self._sums.blocks, 1, 1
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
                        "extern __shared__ __align__(16) unsigned char shared[];",
                        *self._openings,
                        *statements,
                    ],
                ),
            ]
        )
        options = [emulator.USERS_SHARED_MEMORY] * any(x.space == "shared" for x in self._used)
        inputs, outputs, scratch = (", ".join(slots) for slots in self._slots.values())
        declaration = declare(
            Source(File(f"<{function}>", 1, text), None, (), options, is_generated=True),
            function,
            f"{inputs} -> {outputs}",
            scratch=scratch,
            constants={f"number{i}": self._kernel.numbers[i] for i in numbers}
            | ({Pool.UNITS: 1} if self._pool else {}),
            arguments=[*self._parameters, *(f"number{i}" for i in numbers)],
            zeroed=self._zeroed,
            in_place=self._in_place,
            grid=grid,
            block=geometry.block,
            shared_bytes=shared_bytes,
            stack_bytes=instance.extent("stack_bytes", self._kernel.constants, 1)[0],
            pool=self._pool,
        )
        return Derived(declaration, text, self._operands, self._results, self._copies)

    def _for_many_blocks(
        self, statements: Sequence[str], arrays: Sequence[MemoryObject], end: int
    ) -> tuple[list[str], int]:
        """Runs them for one block after another, with these arrays' derivatives in shared memory.

        That starts at the byte `end`, and the new end is returned too.
        """
        x, y, z = self._instance.geometry(self._kernel.constants).grid
        before, after = list[str](), list[str]()
        for array in arrays:
            item, shadow = (
                self._instance.type_of(self._kernel.arrays[array][1].slot),
                sweep.shadow_of(array),
            )
            before += [
                f"const auto own_{shadow} = decltype(+{shadow})(shared + {end});",
                f"clear(own_{shadow}, {item.size});",
            ]
            after.append(f"add_array({shadow}, own_{shadow}, {item.size});")
            end += objects.rounded_up(item.size * accum_dtype(item.dtype).itemsize, 16)
        turn = [
            f"const dim3 grid({x}, {y}, {z}), index(rank % {x}, rank / {x} % {y}, rank / {x * y});",
            *(f"const auto {sweep.shadow_of(a)} = own_{sweep.shadow_of(a)};" for a in arrays),
            "__syncthreads();",
            *(s.replace("blockIdx", "index").replace("gridDim", "grid") for s in statements),
        ]
        loop = sweep.block(
            f"for (u32 rank = blockIdx.x; rank < {x * y * z}; rank += gridDim.x)", turn
        )
        return [*before, *loop, "__syncthreads();", *after], end

    def _on_chip_memory(self) -> tuple[list[str], int]:
        """The declarations, and the bytes of shared memory, which is all dynamic."""
        lines, end = list[str](), 0
        if self._pool:
            lines.append("u32* const of_stack = (u32*)shared;")
            end += 16
        for x in self._used:
            if x.space == "shared":
                lines.append(f"unsigned char* const {x.name} = shared + {end};")
                end += objects.rounded_up(x.size, 16)
            elif x.space == "local":
                # The compiler may drop a push of what is undefined, and leave the pop to read it.
                size, zeros = objects.rounded_up(x.size, 4), " = {}" * bool(self._pool)
                lines.append(f"__align__(16) unsigned char {x.name}[{size}]{zeros};")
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
