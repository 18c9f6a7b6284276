"""Runs the value of a user's kernel: lays out its arrays, and picks its constants."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._authoring import cache, entry, launch, tuning
from jaxkern._authoring.compiler import Binary, CompileError
from jaxkern._authoring.declaration import Constants
from jaxkern._authoring.instance import Instance
from jaxkern._authoring.launch import Launch, Shape
from jaxkern._primitive.signature import Slot

# A kernel that moves vectors counts on arrays that start where an allocation would.
_MOVES_VECTORS = re.compile(
    r"reinterpret_cast|\b(wmma|cub|asm|memcpy_async|alignas|__align__)\b"
    r"|(char|short|int|long|float|double|half|bfloat16)[24]\b"
)
_ALIGNMENT = 32  # What WMMA needs.


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Operands have the same number of batch axes, and there is one even if the kernel has none."""

    instance: Instance
    platform: str
    check: str = ""

    def viable(self, batches: Sequence[Shape]) -> Iterator[Constants]:
        """The candidates that can launch. If none can, raises what stopped the first."""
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
            or self._is_idle(batches)
        ):
            return next(self.viable(batches))
        batches = tuning.affordable(batches, self._item_bytes())
        geometries = [tuning.or_none(self.instance.geometry, c) for c in candidates]
        declaration = self.instance.declaration
        key = cache.digest(
            *(compiler.device, compiler.version(), declaration.source.digest, declaration.function),
            *(declaration.template_arguments, declaration.arguments, candidates, geometries),
            [self.instance.type_of(slot) for slot in declaration.inputs + declaration.outputs],
            batches,
        )
        types = [
            jax.ShapeDtypeStruct(batch + item.shape, item.dtype)
            for batch, item in zip(batches, self.input_types(), strict=True)
        ]
        return tuning.fastest(key, candidates, lambda: self.viable(batches), self.run, types)

    def input_types(self) -> list[jax.ShapeDtypeStruct]:
        types = [self.instance.type_of(slot) for slot in self.instance.declaration.inputs]
        return types or [jax.ShapeDtypeStruct((), jnp.bool)]

    def compile(self, constants: Constants, batches: Sequence[Shape]) -> tuple[Launch, Binary]:
        compiler = launch.compiler_for(self.platform)
        if self._is_idle(batches):  # A mistake should show even so.
            batches = [()] * len(batches)
        planned = entry.plan(self.instance, constants, self.platform, self._buffers(batches))
        binary = compiler.compile(planned.program)
        needed = planned.shared_bytes + reported(binary, r"(\d+) bytes smem")
        if needed > compiler.most_shared_bytes:
            raise ValueError(
                f"{self.instance.declaration.function}: a block needs {needed} bytes of shared "
                f"memory, but {compiler.device} has {compiler.most_shared_bytes}; "
                "lower shared_bytes"
            )
        return planned, binary

    def run(self, constants: Constants, *operands: jax.Array, is_timed: bool = False) -> list[Any]:
        instance, declaration = self.instance, self.instance.declaration
        types = self.input_types()
        batches = [x.shape[: x.ndim - t.ndim] for x, t in zip(operands, types, strict=True)]
        batch, geometry = jnp.broadcast_shapes(*batches), instance.geometry(constants)
        given = dict(zip((slot.name for slot in declaration.inputs), operands, strict=False))

        def initial(slot: Slot) -> jax.Array:
            item, source = instance.type_of(slot), declaration.in_place.get(slot.name)
            values = given[source] if source else jnp.zeros((), item.dtype)
            return jnp.broadcast_to(values, batch + item.shape)

        if self._is_idle(batches) or 0 in geometry.grid + geometry.block:
            return [initial(slot) for slot in declaration.outputs]

        buffers = self._buffers(batches)
        sources = [buffer for buffer in buffers if not buffer.is_result]
        results = [buffer for buffer in buffers if buffer.is_result]
        values = given | {b.slot.name: initial(b.slot) for b in sources if b.slot.name not in given}
        arrays = [
            (b.slot.name, self._own_buffer(self._padded(b, values[b.slot.name]))) for b in sources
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
            check=self.check,
            is_timed=is_timed,
        )
        items = map(instance.type_of, declaration.outputs)
        return [
            self._own_buffer(x)[..., : item.size].reshape(batch + item.shape)
            for x, item in zip(flat, items, strict=True)
        ]

    @property
    def _needs_alignment(self) -> bool:
        return bool(_MOVES_VECTORS.search(self.instance.declaration.code))

    def _own_buffer(self, x: jax.Array) -> jax.Array:
        """XLA would otherwise hand the kernel a slice of a larger array, at any offset."""
        return jax.lax.optimization_barrier(x) if self._needs_alignment else x

    def _buffers(self, batches: Sequence[Shape]) -> list[entry.Buffer]:
        """The inputs that stay intact, the outputs' initial values, and the outputs."""
        declaration, whole = self.instance.declaration, jnp.broadcast_shapes(*batches)

        def buffer(slot: Slot, batch: Shape, is_result: bool = False) -> entry.Buffer:
            pitch = math.prod(slot.core_shape(dict(self.instance.sizes)))
            if self._needs_alignment and slot.core and math.prod(batch) > 1:
                element_bytes = self.instance.dtype_of(slot).itemsize * self.instance.parts_of(slot)
                pitch += -pitch % max(_ALIGNMENT // element_bytes, 1)
            return entry.Buffer(slot, batch, pitch, is_result)

        started = declaration.zeroed | declaration.in_place.keys()
        found = [
            buffer(slot, batch)
            for slot, batch in zip(declaration.inputs, batches, strict=False)
            if slot.name not in declaration.in_place.values()
        ]
        found += [buffer(slot, whole) for slot in declaration.outputs if slot.name in started]
        return found + [buffer(slot, whole, is_result=True) for slot in declaration.outputs]

    def _stored(self, buffer: entry.Buffer) -> jax.ShapeDtypeStruct:
        length = buffer.pitch * self.instance.parts_of(buffer.slot)
        return jax.ShapeDtypeStruct((*buffer.batch, length), self.instance.dtype_of(buffer.slot))

    def _padded(self, buffer: entry.Buffer, x: jax.Array) -> jax.Array:
        size = self.instance.type_of(buffer.slot).size
        padding = self._stored(buffer).shape[-1] - size
        x = x.reshape(*buffer.batch, size)
        return jnp.pad(x, [*[(0, 0)] * len(buffer.batch), (0, padding)]) if padding else x

    def _item_bytes(self) -> int:
        declaration = self.instance.declaration
        items = map(self.instance.type_of, declaration.inputs + declaration.outputs)
        return sum(item.size * item.dtype.itemsize for item in items)

    def _is_idle(self, batches: Sequence[Shape]) -> bool:
        outputs = map(self.instance.type_of, self.instance.declaration.outputs)
        return any(0 in batch for batch in batches) or not any(item.size for item in outputs)


def reported(binary: Binary, pattern: str) -> int:
    """The largest such figure in ptxas's report, or 0."""
    return max(map(int, re.findall(pattern, binary.log)), default=0)
