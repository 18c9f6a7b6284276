"""A user's kernel at one call's dtype, sizes and constants."""

import dataclasses
import math
import numbers
import types
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _native
from jaxkern._custom import checks, expressions, wide_integers
from jaxkern._custom.declaration import Constant, Constants, Declaration, constant
from jaxkern._jit.launch import MAX_BLOCKS, Shape
from jaxkern._primitive.signature import Slot

_MAX_THREADS = _native.CONSTANTS["max_block_threads"]
_MAX_BLOCK_Z = 64


@dataclasses.dataclass(frozen=True)
class Geometry:
    grid: Shape
    block: Shape
    shared_bytes: int


@dataclasses.dataclass(frozen=True)
class Instance:
    """A declaration with everything that one call fixes.

    Attributes:
      dtype: the template's T.
      sizes: by name, and by their text for those that are expressions.
      keywords: the sizes and constants that the call set.
      depth: how deep T is nested in dual numbers. Their parts lie along one more, last axis.
      has_x64: whether JAX had 64-bit types when it was called.
    """

    declaration: Declaration
    dtype: np.dtype
    sizes: tuple[tuple[str, int], ...]
    keywords: Constants
    depth: int = 0
    has_x64: bool = dataclasses.field(default_factory=lambda: jnp.result_type(int) == np.int64)

    @property
    def candidates(self) -> list[Constants]:
        chosen = dict(self.keywords)
        return list(
            dict.fromkeys(
                tuple((name, chosen.get(name, value)) for name, value in candidate)
                for candidate in self.declaration.candidates
            )
        )

    def dtype_of(self, slot: Slot) -> np.dtype:
        return jnp.dtype(slot.dtype or self.dtype)

    def is_split(self, slot: Slot) -> bool:
        """Whether the kernel has 64-bit integers where JAX has 32."""
        return not self.has_x64 and self.dtype_of(slot).name in ("int64", "uint64")

    def parts_of(self, slot: Slot) -> int:
        return 1 if slot.dtype else 2**self.depth

    def type_of(self, slot: Slot) -> jax.ShapeDtypeStruct:
        """The type of one item's array."""
        parts = (self.parts_of(slot),) if self.parts_of(slot) > 1 else ()
        dtype = (
            wide_integers.narrow(self.dtype_of(slot))
            if self.is_split(slot)
            else self.dtype_of(slot)
        )
        return jax.ShapeDtypeStruct(slot.core_shape(dict(self.sizes)) + parts, dtype)

    def input_types(self) -> list[jax.ShapeDtypeStruct]:
        """One item's. A kernel with no inputs gets a placeholder, which carries the batch axes."""
        types = [self.type_of(slot) for slot in self.declaration.inputs]
        return types or [jax.ShapeDtypeStruct((), jnp.bool)]

    def values(self, constants: Constants) -> dict[str, Constant]:
        return {name: size for name, size in self.sizes if name.isidentifier()} | dict(constants)

    def extent(self, name: str, constants: Constants, max_axes: int = 3) -> Shape:
        """The declaration's option of this name, as three ints."""
        caller, values = self.declaration.function, self.values(constants)
        extent = getattr(self.declaration, name)
        try:
            value = extent(types.SimpleNamespace(**values)) if callable(extent) else extent
        except AttributeError as error:
            raise TypeError(f"{caller}: {name} can use {list(values)}, but {error}") from error
        axes = tuple(value) if isinstance(value, Sequence) else (value,)
        if not 0 < len(axes) <= max_axes or not all(map(_is_count, axes)):
            expected = "an int" if max_axes == 1 else "one to three ints"
            raise ValueError(f"{caller}: {name} must be {expected}, 0 or more, got {value!r}")
        return (*map(int, axes), 1, 1)[:3]

    def geometry(self, constants: Constants) -> Geometry:
        """One item's launch. Raises `ValueError` if no GPU allows it."""
        caller = self.declaration.function
        grid, block = self.extent("grid", constants), self.extent("block", constants)
        if math.prod(block) > _MAX_THREADS or block[2] > _MAX_BLOCK_Z:
            raise ValueError(
                f"{caller}: block is {block}, but a block has at most {_MAX_THREADS} threads, and "
                f"{_MAX_BLOCK_Z} along z; use a smaller block and a larger grid"
            )
        if math.prod(grid) > MAX_BLOCKS:
            raise ValueError(
                f"{caller}: grid is {grid}, but a launch has at most {MAX_BLOCKS} blocks"
            )
        if 0 in grid + block and all(size for _, size in self.sizes):
            raise ValueError(
                f"{caller}: grid {grid} and block {block} give no threads; round up with jk.cdiv"
            )
        # Each level of dual numbers doubles the size of T.
        return Geometry(grid, block, self.extent("shared_bytes", constants, 1)[0] * 2**self.depth)


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def instantiate(
    declaration: Declaration, operands: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Instance, list[jax.Array]]:
    """Checks a call against the signature. Python scalars take the dtype of their slot."""
    caller, inputs = declaration.function, declaration.inputs
    if len(operands) != len(inputs):
        names = ", ".join(slot.name for slot in inputs)
        raise TypeError(f"{caller}: expected {len(inputs)} operands ({names}), got {len(operands)}")
    arrays = {
        slot: checks.operand(caller, slot.name, x) for slot, x in zip(inputs, operands, strict=True)
    }
    sizes = _sizes(caller, arrays)

    constants = dict(declaration.candidates[0])
    settable = [name for name in declaration.size_names if name not in sizes]
    if unknown := [name for name in keywords if name not in (*settable, *constants)]:
        allowed = list(dict.fromkeys([*settable, *constants]))
        raise TypeError(f"{caller}: got the keywords {unknown}, but it takes {allowed or 'none'}")
    chosen = {name: constant(caller, name, value) for name, value in sorted(keywords.items())}
    for name in settable:
        size = (constants | chosen).get(name)
        if size is None:
            raise TypeError(f"{caller}: no input has the size {name}, so pass it as {name}=")
        if not _is_count(size):
            raise ValueError(f"{caller}: the size {name} must be an int, 0 or more, got {size}")
        sizes[name] = int(size)

    instance = Instance(
        declaration, _generic_dtype(arrays), tuple(sizes.items()), tuple(chosen.items())
    )
    instance = dataclasses.replace(instance, sizes=(*instance.sizes, *_computed_sizes(instance)))
    for slot, x in arrays.items():
        if x.shape[x.ndim - len(slot.core) :] != (shape := instance.type_of(slot).shape):
            raise ValueError(
                f"{caller}: {slot.name} must have shape (..., {', '.join(slot.core)}), which ends "
                f"in {shape}, got {x.shape}"
            )
    return instance, [_cast_to_slot(instance, slot, x) for slot, x in arrays.items()]


def _computed_sizes(instance: Instance) -> list[tuple[str, int]]:
    """Scratch is as large as any candidate needs."""
    declaration, computed = instance.declaration, {}
    for slot in declaration.inputs + declaration.results:
        where = f"{declaration.function}: a size of {slot.name}"
        for axis in slot.core:
            if axis.isdigit() or axis in dict(instance.sizes):
                continue
            try:
                found = {
                    expressions.parse(axis).evaluate(instance.values(c))
                    for c in instance.candidates
                }
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
            if not all(map(_is_count, found)):
                raise ValueError(f"{where}, {axis}, must be an int, 0 or more, got {min(found)}")
            if len(found) > 1 and slot not in declaration.scratch:
                raise ValueError(f"{where}, {axis}, may not depend on what is tuned")
            computed[axis] = int(max(found))
    return list(computed.items())


def _sizes(caller: str, arrays: Mapping[Slot, jax.Array]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for slot, x in arrays.items():
        if any(map(jax.export.is_symbolic_dim, x.shape)):
            raise ValueError(f"{caller}: {slot.name} must have a known shape, got {x.shape}")
        known = [f"{axis} = {sizes[axis]}" for axis in slot.core if axis in sizes]
        core = zip(slot.core[::-1], x.shape[::-1], strict=False)
        if x.ndim < len(slot.core) or any(
            size != (int(axis) if axis.isdigit() else sizes.setdefault(axis, size))
            for axis, size in core
            if axis.isalnum() or axis.isidentifier()
        ):
            where = f" with {', '.join(known)}" if known else ""
            raise ValueError(
                f"{caller}: {slot.name} must have shape (..., {', '.join(slot.core)}){where}, "
                f"got {x.shape}"
            )
    batches = {slot.name: slot.batch_shape(x) for slot, x in arrays.items()}
    try:
        jnp.broadcast_shapes(*batches.values())
    except (TypeError, ValueError):
        raise ValueError(
            f"{caller}: the leading axes must broadcast together, got {batches}"
        ) from None
    return sizes


def _is_python_scalar(x: jax.Array) -> bool:
    return jax.typeof(x).weak_type


def _generic_dtype(arrays: Mapping[Slot, jax.Array]) -> np.dtype:
    generic = [x for slot, x in arrays.items() if not slot.dtype]
    strong = [x for x in generic if not _is_python_scalar(x)]
    return jnp.result_type(*(strong[:1] or generic)) if generic else jnp.result_type(float)


def _cast_to_slot(instance: Instance, slot: Slot, x: jax.Array) -> jax.Array:
    caller, dtype = instance.declaration.function, instance.dtype_of(slot)
    if slot.dtype in ("int64", "uint64") and x.dtype.kind in "iu":
        return x.astype(instance.type_of(slot).dtype)
    if dtype != jax.dtypes.canonicalize_dtype(dtype):
        raise TypeError(f"{caller}: {slot.name} is {dtype}, which needs jax_enable_x64")
    if x.dtype != dtype and not (_is_python_scalar(x) and jnp.result_type(x, dtype) == dtype):
        why = "as the signature says" if slot.dtype else "like the other operands that share T"
        raise TypeError(
            f"{caller}: {slot.name} must be {dtype}, {why}, got {x.dtype}; convert it, or write "
            f"'{slot.name}({', '.join(slot.core)}):{x.dtype}' in the signature"
        )
    return x.astype(dtype)
