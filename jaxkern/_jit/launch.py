"""From a compiled program to the XLA call that launches it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkern._jit import emulator, nvcc, nvrtc
from jaxkern._jit.compiler import Compiler, Program, Unsupported

Shape = tuple[int, ...]
MAX_BLOCKS = 2**31 - 1

_CPP_TYPES = {
    "bool": "bool",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "float2",
    "complex128": "double2",
    **{f"{u}int{bits}": f"{u}int{bits}_t" for u in ("", "u") for bits in (8, 16, 32, 64)},
}


def cpp_type(dtype: DTypeLike) -> str:
    name = jnp.dtype(dtype).name
    if name not in _CPP_TYPES:
        raise TypeError(f"kernels cannot take {name}; they take {', '.join(_CPP_TYPES)}")
    return _CPP_TYPES[name]


def compiler_for(platform: str, is_host_function: bool = False) -> Compiler:
    if platform not in ("cpu", "cuda"):
        raise Unsupported("there is no kernel for this platform")
    if platform == "cpu":
        return emulator.local_compiler(is_host_function)
    return nvcc.local_compiler() if is_host_function else nvrtc.local_compiler()


def collapse(shape: Shape, arrays: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Merges the axes of `shape` as far as the broadcasting `arrays` allow.

    Returns the merged extents, and each array's strides along them.
    """
    extents: list[int] = []
    patterns: list[list[bool]] = []
    for axis, length in enumerate(shape):
        pattern = [array[axis] != 1 for array in arrays]
        if length != 1 and patterns[-1:] == [pattern]:
            extents[-1] *= length
        elif length != 1:
            extents.append(length)
            patterns.append(pattern)

    def strides(is_present: Sequence[bool]) -> Shape:
        lengths = [
            extent if present else 1 for extent, present in zip(extents, is_present, strict=True)
        ]
        return tuple(
            math.prod(lengths[axis + 1 :]) * present for axis, present in enumerate(is_present)
        )

    return tuple(extents), [strides([p[i] for p in patterns]) for i in range(len(arrays))]


@dataclasses.dataclass(frozen=True)
class Launch:
    """A program with everything that its launch needs, apart from the arrays.

    The emulator repeats the grid for each of `items`, and a host function is called for each. A
    GPU's grid includes them already.
    """

    program: Program
    grid: Shape
    block: Shape
    numbers: Sequence[int]
    items: int = 1
    shared_bytes: int = 0

    def __call__(
        self,
        target: str,
        compiler: Compiler,
        operands: Sequence[tuple[str, jax.Array]],
        results: Sequence[tuple[str, jax.ShapeDtypeStruct]],
        *,
        aliases: Mapping[int, int] | None = None,
        check: str = "",
        is_timed: bool = False,
    ) -> list[jax.Array]:
        binary = compiler.compile(self.program)
        call = jax.ffi.ffi_call(
            target,
            [result for _, result in results],
            input_output_aliases=dict(aliases or {}),
            has_side_effect=is_timed,
        )
        # XLA fuses a custom call with the slices around it, as in a scan, and forgets its aliases.
        isolate = jax.lax.optimization_barrier if aliases else lambda x: x
        outputs = call(
            *(isolate(x) if i in (aliases or ()) else x for i, (_, x) in enumerate(operands)),
            operands=" ".join(name for name, _ in operands),
            results=" ".join(name for name, _ in results),
            symbol=self.program.symbol,
            digest=binary.digest,
            image=binary.image,
            ptx=binary.portable_ptx,
            shape=np.array([*self.grid, *self.block, self.items, self.shared_bytes], np.int64),
            numbers=np.array(self.numbers, np.int64),
            check=check,
        )
        return [isolate(x) for x in outputs]
