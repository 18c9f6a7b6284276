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

from jaxkern._authoring import checks
from jaxkern._authoring.declaration import Constant, Constants, Declaration, constant
from jaxkern._authoring.launch import MOST_BLOCKS, Shape
from jaxkern._primitive.signature import Slot

_MOST_THREADS, _DEEPEST_BLOCK = 1024, 64


@dataclasses.dataclass(frozen=True)
class Geometry:
    grid: Shape
    block: Shape
    shared_bytes: int


@dataclasses.dataclass(frozen=True)
class Instance:
    """
    Attributes:
      dtype: T.
      keywords: the sizes and constants that the call set.
      depth: how deep T is nested in dual numbers. Their parts lie along one more, last axis.
    """

    declaration: Declaration
    dtype: np.dtype
    sizes: tuple[tuple[str, int], ...]
    keywords: Constants
    depth: int = 0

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

    def parts_of(self, slot: Slot) -> int:
        return 1 if slot.dtype else 2**self.depth

    def type_of(self, slot: Slot) -> jax.ShapeDtypeStruct:
        """That of one item."""
        parts = (self.parts_of(slot),) if self.parts_of(slot) > 1 else ()
        return jax.ShapeDtypeStruct(slot.core_shape(dict(self.sizes)) + parts, self.dtype_of(slot))

    def values(self, constants: Constants) -> dict[str, Constant]:
        return {**dict(constants), **dict(self.sizes)}

    def geometry(self, constants: Constants) -> Geometry:
        """One item's launch. Raises `ValueError` if no GPU allows it."""
        who, values = self.declaration.function, self.values(constants)

        def evaluate(name: str, most_axes: int = 3) -> Shape:
            given = getattr(self.declaration, name)
            try:
                found = given(types.SimpleNamespace(**values)) if callable(given) else given
            except AttributeError as error:
                raise TypeError(f"{who}: {name} can use {list(values)}, but {error}") from error
            axes = tuple(found) if isinstance(found, Sequence) else (found,)
            if not 0 < len(axes) <= most_axes or not all(map(_is_count, axes)):
                expected = "an int" if most_axes == 1 else "one to three ints"
                raise ValueError(f"{who}: {name} must be {expected}, 0 or more, got {found!r}")
            return (*map(int, axes), 1, 1)[:3]

        grid, block = evaluate("grid"), evaluate("block")
        if math.prod(block) > _MOST_THREADS or block[2] > _DEEPEST_BLOCK:
            raise ValueError(
                f"{who}: block is {block}, but a block has at most {_MOST_THREADS} threads, and "
                f"{_DEEPEST_BLOCK} along z; use a smaller block and a larger grid"
            )
        if math.prod(grid) > MOST_BLOCKS:
            raise ValueError(
                f"{who}: grid is {grid}, but a launch has at most {MOST_BLOCKS} blocks"
            )
        if 0 in grid + block and all(size for _, size in self.sizes):
            raise ValueError(
                f"{who}: grid {grid} and block {block} give no threads; round up with jk.cdiv"
            )
        return Geometry(grid, block, evaluate("shared_bytes", 1)[0] << self.depth)


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def instantiate(
    declaration: Declaration, operands: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Instance, list[jax.Array]]:
    """Checks a call against the signature. Python scalars take the dtype of their slot."""
    who, inputs = declaration.function, declaration.inputs
    if len(operands) != len(inputs):
        names = ", ".join(slot.name for slot in inputs)
        raise TypeError(f"{who}: expected {len(inputs)} operands ({names}), got {len(operands)}")
    arrays = {
        slot: checks.operand(who, slot.name, x) for slot, x in zip(inputs, operands, strict=True)
    }
    sizes = _sizes(who, arrays)

    constants = dict(declaration.candidates[0])
    settable = [name for name in declaration.size_names if name not in sizes]
    if unknown := [name for name in keywords if name not in (*settable, *constants)]:
        allowed = list(dict.fromkeys([*settable, *constants]))
        raise TypeError(f"{who}: got the keywords {unknown}, but it takes {allowed or 'none'}")
    chosen = {name: constant(who, name, value) for name, value in sorted(keywords.items())}
    for name in settable:
        size = (constants | chosen).get(name)
        if size is None:
            raise TypeError(f"{who}: no input has the size {name}, so pass it as {name}=")
        if not _is_count(size):
            raise ValueError(f"{who}: the size {name} must be an int, 0 or more, got {size}")
        sizes[name] = int(size)

    instance = Instance(
        declaration, _shared_dtype(arrays), tuple(sizes.items()), tuple(chosen.items())
    )
    return instance, [_in_dtype(instance, slot, x) for slot, x in arrays.items()]


def _sizes(who: str, arrays: Mapping[Slot, jax.Array]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for slot, x in arrays.items():
        if any(map(jax.export.is_symbolic_dim, x.shape)):
            raise ValueError(f"{who}: {slot.name} must have a known shape, got {x.shape}")
        known = [f"{axis} = {sizes[axis]}" for axis in slot.core if axis in sizes]
        core = zip(slot.core[::-1], x.shape[::-1], strict=False)
        if x.ndim < len(slot.core) or any(
            size != (int(axis) if axis.isdigit() else sizes.setdefault(axis, size))
            for axis, size in core
        ):
            where = f" with {', '.join(known)}" if known else ""
            raise ValueError(
                f"{who}: {slot.name} must have shape (..., {', '.join(slot.core)}){where}, "
                f"got {x.shape}"
            )
    batches = {slot.name: slot.batch_shape(x) for slot, x in arrays.items()}
    try:
        jnp.broadcast_shapes(*batches.values())
    except (TypeError, ValueError):
        raise ValueError(
            f"{who}: the leading axes must broadcast together, got {batches}"
        ) from None
    return sizes


def _is_python_scalar(x: jax.Array) -> bool:
    return jax.typeof(x).weak_type


def _shared_dtype(arrays: Mapping[Slot, jax.Array]) -> np.dtype:
    generic = [x for slot, x in arrays.items() if not slot.dtype]
    strong = [x for x in generic if not _is_python_scalar(x)]
    return jnp.result_type(*(strong[:1] or generic)) if generic else jnp.result_type(float)


def _in_dtype(instance: Instance, slot: Slot, x: jax.Array) -> jax.Array:
    who, dtype = instance.declaration.function, instance.dtype_of(slot)
    if dtype != jax.dtypes.canonicalize_dtype(dtype):
        raise TypeError(f"{who}: {slot.name} is {dtype}, which needs jax_enable_x64")
    if x.dtype != dtype and not (_is_python_scalar(x) and jnp.result_type(x, dtype) == dtype):
        why = "as the signature says" if slot.dtype else "like the other operands that share T"
        raise TypeError(
            f"{who}: {slot.name} must be {dtype}, {why}, got {x.dtype}; convert it, or write "
            f"'{slot.name}({', '.join(slot.core)}):{x.dtype}' in the signature"
        )
    return x.astype(dtype)
