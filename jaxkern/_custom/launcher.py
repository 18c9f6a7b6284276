"""Runs the value of a user's kernel: lays out its arrays, and picks its constants."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from jaxkern._custom import entry, tuning
from jaxkern._custom.declaration import Constants
from jaxkern._custom.instance import Geometry, Instance
from jaxkern._jit import cache, launch
from jaxkern._jit.compiler import Binary, CompileError
from jaxkern._jit.launch import Launch, Shape
from jaxkern._primitive.signature import Slot

# A kernel with vector loads or stores assumes that arrays are aligned as allocations are.
_USES_VECTOR_ACCESS = re.compile(
    r"reinterpret_cast|\b(wmma|cub|asm|memcpy_async|alignas|__align__)\b"
    r"|(char|short|int|long|float|double|half|bfloat16)[24]\b"
)
_ALIGNMENT = 32  # What WMMA needs.


@dataclasses.dataclass(frozen=True)
class Launcher:
    """All operands have the same number of batch axes."""

    instance: Instance
    platform: str
    emulator_check: str = ""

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
        candidates, compiler = self.instance.candidates, launch.compiler_for(self.platform)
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
        compiler = launch.compiler_for(self.platform)
        if self._is_empty(batches):  # Compile for one item, so that mistakes still show.
            batches = [()] * len(batches)
        plan = entry.plan(self.instance, constants, self.platform, self._buffers(batches))
        binary = compiler.compile(plan.program)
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
            item, source = instance.type_of(slot), declaration.in_place.get(slot.name)
            values = inputs[source] if source else jnp.zeros((), item.dtype)
            return jnp.broadcast_to(values, batch + item.shape)

        if self._is_empty(batches) or 0 in geometry.grid + geometry.block:
            return [initial(slot) for slot in declaration.outputs]

        buffers = self._buffers(batches)
        sources = [buffer for buffer in buffers if not buffer.is_result]
        results = [buffer for buffer in buffers if buffer.is_result]
        values = inputs | {
            b.slot.name: initial(b.slot) for b in sources if b.slot.name not in inputs
        }
        arrays = [
            (b.slot.name, self._unaliased(self._padded(b, values[b.slot.name]))) for b in sources
        ]
        outputs = [slot.name for slot in declaration.outputs]
        flat = self.compile(constants, batches)[0](
            "jaxkern_kernel_fwd",
            launch.compiler_for(self.platform),
            arrays,
            [(buffer.slot.name, self._stored(buffer)) for buffer in results],
            aliases={
                i: outputs.index(name) for i, (name, _) in enumerate(arrays) if name in outputs
            },
            check=self.emulator_check,
            is_timed=is_timed,
        )
        items = map(instance.type_of, declaration.outputs)
        return [
            self._unaliased(x)[..., : item.size].reshape(batch + item.shape)
            for x, item in zip(flat, items, strict=True)
        ]

    @property
    def _needs_alignment(self) -> bool:
        return bool(_USES_VECTOR_ACCESS.search(self.instance.declaration.code))

    def _unaliased(self, x: jax.Array) -> jax.Array:
        """XLA would otherwise hand the kernel a slice of a larger array, at any offset."""
        return jax.lax.optimization_barrier(x) if self._needs_alignment else x

    def _buffers(self, batches: Sequence[Shape]) -> list[entry.Buffer]:
        """The inputs that stay intact, the outputs' initial values, and the outputs."""
        declaration, full_batch = self.instance.declaration, jnp.broadcast_shapes(*batches)

        def buffer(slot: Slot, batch: Shape, is_result: bool = False) -> entry.Buffer:
            pitch = math.prod(slot.core_shape(dict(self.instance.sizes)))
            if self._needs_alignment and slot.core and math.prod(batch) > 1:
                element_bytes = self.instance.dtype_of(slot).itemsize * self.instance.parts_of(slot)
                pitch += -pitch % max(_ALIGNMENT // element_bytes, 1)
            return entry.Buffer(slot, batch, pitch, is_result)

        initialized = declaration.zeroed | declaration.in_place.keys()
        buffers = [
            buffer(slot, batch)
            for slot, batch in zip(declaration.inputs, batches, strict=False)
            if slot.name not in declaration.in_place.values()
        ]
        buffers += [
            buffer(slot, full_batch) for slot in declaration.outputs if slot.name in initialized
        ]
        return buffers + [buffer(slot, full_batch, is_result=True) for slot in declaration.outputs]

    def _stored(self, buffer: entry.Buffer) -> jax.ShapeDtypeStruct:
        length = buffer.pitch * self.instance.parts_of(buffer.slot)
        return jax.ShapeDtypeStruct((*buffer.batch, length), self.instance.dtype_of(buffer.slot))

    def _padded(self, buffer: entry.Buffer, x: jax.Array) -> jax.Array:
        size = self.instance.type_of(buffer.slot).size
        padding = self._stored(buffer).shape[-1] - size
        x = x.reshape(*buffer.batch, size)
        return jnp.pad(x, [*[(0, 0)] * len(buffer.batch), (0, padding)]) if padding else x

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


def ptxas_figure(binary: Binary, pattern: str) -> int:
    """The largest such figure in ptxas's report, or 0."""
    return max(map(int, re.findall(pattern, binary.log)), default=0)
