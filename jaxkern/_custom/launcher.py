"""Runs a user's kernel or host function: lays out its arrays, and picks its constants."""

import dataclasses
import functools
import math
import re
from collections.abc import Collection, Iterator, Sequence

import jax
import jax.numpy as jnp

from jaxkern._custom import entry, tuning, variables, wide_integers
from jaxkern._custom.arguments import Buffer, batch_of
from jaxkern._custom.declaration import Constants
from jaxkern._custom.instance import Geometry, Instance
from jaxkern._jit import cache, launch
from jaxkern._jit.compiler import Binary, CompileError, Compiler, Program, Unsupported
from jaxkern._jit.launch import Launch, Shape
from jaxkern._primitive.signature import Slot

# A kernel with vector loads or stores assumes that arrays are aligned as allocations are.
_USES_VECTOR_ACCESS = re.compile(
    r"reinterpret_cast|\b(wmma|cub|asm|memcpy_async|alignas|__align__|aligned)\b"
    r"|(char|short|int|long|float|double|half|bfloat16)[24]\b"
)
_ALIGNMENT = 32  # What WMMA needs.


@dataclasses.dataclass(frozen=True)
class Launcher:
    """All operands have the same number of batch axes."""

    instance: Instance
    platform: str
    emulator_check: str = ""

    @property
    def compiler(self) -> Compiler:
        declaration = self.instance.declaration
        if self.platform == "cuda" and not declaration.runs_on_a_gpu:
            raise Unsupported("it is plain C++, which runs on arrays that are on a CPU")
        return launch.compiler_for(self.platform, declaration.is_host_function)

    def viable(self, batches: Sequence[Shape]) -> Iterator[Constants]:
        """The candidates that can launch. If none can, raises the first one's error."""
        errors = []
        for constants in self.instance.candidates:
            try:
                self.compile(constants, batches)
            except (CompileError, TypeError, ValueError) as error:
                errors.append(error)
            else:
                yield constants
        if len(errors) == len(self.instance.candidates):
            raise errors[0]

    def choose(self, batches: Sequence[Shape]) -> Constants:
        candidates, compiler = self.instance.candidates, self.compiler
        if (
            len(candidates) == 1
            or not tuning.is_worthwhile(self.platform)
            or self._is_empty(batches)
        ):
            return next(self.viable(batches))
        batches = tuning.shrink_to_fit(batches, self._item_bytes())
        geometries = [self._geometry_or_none(constants) for constants in candidates]
        declaration = self.instance.declaration
        slots = declaration.inputs + declaration.outputs
        key = cache.digest(
            compiler.device,
            compiler.version(),
            declaration.source.digest,
            declaration.function,
            declaration.template_arguments,
            declaration.arguments,
            candidates,
            geometries,
            [self.instance.type_of(slot) for slot in slots],
            batches,
        )
        types = [
            jax.ShapeDtypeStruct(batch + item.shape, item.dtype)
            for batch, item in zip(batches, self.instance.input_types(), strict=True)
        ]
        return tuning.fastest(key, candidates, lambda: self.viable(batches), self.run, types)

    def compile(self, constants: Constants, batches: Sequence[Shape]) -> tuple[Launch, Binary]:
        compiler, effects = self.compiler, _effects(self.instance, constants)
        if self._is_empty(batches):  # Compile for one item, so that mistakes still show.
            batches = [()] * len(batches)
        buffers = self.buffers(batches, effects.written_inputs)
        plan = entry.plan(self.instance, constants, self.platform, buffers)
        binary = compiler.compile(plan.program)
        effects.check(self.instance.declaration.function, math.prod(batch_of(buffers)))
        needed = plan.shared_bytes + ptxas_figure(binary, r"(\d+) bytes smem")
        if needed > compiler.max_shared_bytes:
            raise ValueError(
                f"{self.instance.declaration.function}: a block needs {needed} bytes of shared "
                f"memory, but {compiler.device} has {compiler.max_shared_bytes}; "
                "lower shared_bytes"
            )
        return plan, binary

    def run(
        self, constants: Constants, *operands: jax.Array, is_timed: bool = False
    ) -> list[jax.Array]:
        instance, declaration = self.instance, self.instance.declaration
        types = self.instance.input_types()
        batches = [x.shape[: x.ndim - t.ndim] for x, t in zip(operands, types, strict=True)]
        batch, geometry = jnp.broadcast_shapes(*batches), instance.geometry(constants)
        inputs = dict(zip((slot.name for slot in declaration.inputs), operands, strict=False))

        def initial(slot: Slot) -> jax.Array:
            item, source = instance.type_of(slot), declaration.in_place.get(slot.name, slot.name)
            values = inputs[source] if source in inputs else jnp.zeros((), item.dtype)
            return jnp.broadcast_to(values, batch + item.shape)

        if self._is_empty(batches) or 0 in geometry.grid + geometry.block:
            return [initial(slot) for slot in declaration.outputs]

        buffers = self.buffers(batches, _effects(instance, constants).written_inputs)
        results = [buffer for buffer in buffers if buffer.is_result]
        outputs = [buffer.slot.name for buffer in results]
        arrays = []
        for buffer in buffers[: -len(results)]:
            name = buffer.slot.name
            if name in outputs and name in declaration.zeroed:
                values = jnp.zeros_like(self._stored(buffer))
            else:
                values = self._padded(
                    buffer, initial(buffer.slot) if name in outputs else inputs[name]
                )
            arrays.append((name, self._unaliased(values)))
        flat = self.compile(constants, batches)[0](
            f"jaxkern_{declaration.kind}_fwd",
            self.compiler,
            arrays,
            [(buffer.slot.name, self._stored(buffer)) for buffer in results],
            aliases={
                i: outputs.index(name) for i, (name, _) in enumerate(arrays) if name in outputs
            },
            check=self.emulator_check,
            is_timed=is_timed,
        )
        return [
            self._unpadded(slot, self._unaliased(x))
            for slot, x in zip(declaration.outputs, flat, strict=False)
        ]

    @property
    def _needs_alignment(self) -> bool:
        return bool(_USES_VECTOR_ACCESS.search(self.instance.declaration.code))

    def _unaliased(self, x: jax.Array) -> jax.Array:
        """XLA would otherwise hand the kernel a slice of a larger array, at any offset."""
        return jax.lax.optimization_barrier(x) if self._needs_alignment else x

    def buffers(self, batches: Sequence[Shape], copied: Collection[str] = ()) -> list[Buffer]:
        """The inputs that stay intact, the results' initial values, and the results.

        The results are the outputs, the scratch, and each item's copy of the inputs in `copied`.
        """
        declaration, full_batch = self.instance.declaration, jnp.broadcast_shapes(*batches)

        pooled = {}
        if declaration.pool:
            grid = self.instance.geometry(self.instance.candidates[0]).grid
            pooled = declaration.pool.lengths(math.prod(grid) * math.prod(full_batch))

        def buffer(slot: Slot, batch: Shape, is_result: bool = False) -> Buffer:
            if slot.name in pooled:
                return Buffer(slot, (1,) * len(batch), pooled[slot.name], is_result)
            pitch = math.prod(slot.core_shape(dict(self.instance.sizes)))
            is_aligned = self._needs_alignment or slot in declaration.scratch
            if is_aligned and slot.core and math.prod(batch) > 1:
                element_bytes = self.instance.dtype_of(slot).itemsize * self.instance.parts_of(slot)
                pitch += -pitch % max(_ALIGNMENT // element_bytes, 1)
            return Buffer(slot, batch, pitch, is_result)

        results = [*declaration.results, *(s for s in declaration.inputs if s.name in copied)]
        initialized = {*declaration.zeroed, *declaration.in_place, *copied}
        buffers = [
            buffer(slot, batch)
            for slot, batch in zip(declaration.inputs, batches, strict=False)
            if slot.name not in (*declaration.in_place.values(), *copied)
        ]
        buffers += [buffer(slot, full_batch) for slot in results if slot.name in initialized]
        return buffers + [buffer(slot, full_batch, is_result=True) for slot in results]

    def _stored(self, buffer: Buffer) -> jax.ShapeDtypeStruct:
        instance, slot = self.instance, buffer.slot
        length = buffer.pitch * instance.parts_of(slot) * (1 + instance.is_split(slot))
        return jax.ShapeDtypeStruct((*buffer.batch, length), instance.type_of(slot).dtype)

    def _padded(self, buffer: Buffer, x: jax.Array) -> jax.Array:
        x = x.reshape(*buffer.batch, self.instance.type_of(buffer.slot).size)
        if self.instance.is_split(buffer.slot):
            x = wide_integers.to_words(x, self.instance.dtype_of(buffer.slot))
        padding = self._stored(buffer).shape[-1] - x.shape[-1]
        return jnp.pad(x, [*[(0, 0)] * len(buffer.batch), (0, padding)]) if padding else x

    def _unpadded(self, slot: Slot, x: jax.Array) -> jax.Array:
        item = self.instance.type_of(slot)
        if self.instance.is_split(slot):
            x = wide_integers.from_words(x, self.instance.dtype_of(slot))
        return x[..., : item.size].reshape(x.shape[:-1] + item.shape)

    def _geometry_or_none(self, constants: Constants) -> Geometry | None:
        try:
            return self.instance.geometry(constants)
        except ValueError:
            return None

    def _item_bytes(self) -> int:
        declaration = self.instance.declaration
        items = map(self.instance.type_of, declaration.inputs + declaration.outputs)
        return sum(item.size * item.dtype.itemsize for item in items)

    def _is_empty(self, batches: Sequence[Shape]) -> bool:
        outputs = map(self.instance.type_of, self.instance.declaration.outputs)
        return any(0 in batch for batch in batches) or not any(item.size for item in outputs)


def unbatched_plan(instance: Instance, constants: Constants) -> tuple[Launch, list[Buffer]]:
    """One item's launch on a GPU, in which no input is copied."""
    buffers = Launcher(instance, "cuda").buffers([()] * len(instance.input_types()))
    return entry.plan(instance, constants, "cuda", buffers), buffers


def written_inputs(instance: Instance) -> frozenset[str]:
    return _effects(instance, instance.candidates[0]).written_inputs


@functools.lru_cache(maxsize=256)
def _effects(instance: Instance, constants: Constants) -> variables.Effects:
    def unbatched() -> tuple[Program, list[str]]:
        plan, buffers = unbatched_plan(instance, constants)
        return plan.program, [buffer.slot.name for buffer in buffers]

    return variables.effects_of(instance.declaration, unbatched)


def ptxas_figure(binary: Binary, pattern: str) -> int:
    """The largest such figure in ptxas's report, or 0."""
    return max(map(int, re.findall(pattern, binary.log)), default=0)
