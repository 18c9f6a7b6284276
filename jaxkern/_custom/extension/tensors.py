"""PyTorch's tensors as strided views of flat JAX arrays, which are replaced when written."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._custom import wide_integers

# In the order of c10::ScalarType in include/jaxkern/extension/types.h.
_NAMES = (
    "uint8 int8 int16 int32 int64 float16 float32 float64 bool bfloat16 uint16 uint32 uint64 "
    "complex64 complex128"
)
DTYPES = [jnp.dtype(name) for name in _NAMES.split()]
Shape = tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Storage:
    """
    Attributes:
      data: flat. Without x64, a 64-bit integer is two words of it.
      origin: the argument that it is, or is a copy of.
    """

    data: jax.Array
    dtype: np.dtype
    origin: int | None = None
    is_written: bool = False

    @classmethod
    def of(cls, values: jax.Array, dtype: np.dtype, origin: int | None = None) -> "Storage":
        if dtype.kind in "fc" and dtype != jax.dtypes.canonicalize_dtype(dtype):
            raise TypeError(f"a tensor of {dtype} needs jax_enable_x64")
        return cls(_stored(values.ravel(), dtype), dtype, origin)

    @property
    def words(self) -> int:
        """For each element."""
        return self.dtype.itemsize // self.data.dtype.itemsize

    @property
    def size(self) -> int:
        return self.data.size // self.words

    def replace(self, data: jax.Array) -> None:
        self.data, self.is_written = data, True


def _stored(values: jax.Array, dtype: np.dtype) -> jax.Array:
    if wide_integers.is_split(dtype):
        return wide_integers.to_words(values, dtype)
    return values.astype(dtype)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """`order` has the axes from the outermost."""
    strides, product = [1] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], product = product, product * max(shape[axis], 1)
    return tuple(strides)


@dataclasses.dataclass(frozen=True)
class Tensor:
    storage: Storage
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(
        cls,
        values: jax.Array,
        dtype: np.dtype,
        order: Sequence[int] | None = None,
        origin: int | None = None,
    ) -> "Tensor":
        """A new one, whose axes lie in memory in this `order`."""
        laid_out = values if order is None else values.transpose(order)
        return cls(
            Storage.of(laid_out, dtype, origin), values.shape, dense_strides(values.shape, order)
        )

    @property
    def dtype(self) -> np.dtype:
        return self.storage.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """Its axes, from the one with the largest stride."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Whether it has no gaps and no overlaps with its axes in this order, by default theirs."""
        triples = zip(self.shape, self.strides, dense_strides(self.shape, order), strict=True)
        return not self.size or all(size == 1 or own == dense for size, own, dense in triples)

    def view(self, shape: Sequence[int], strides: Sequence[int], skipped: int = 0) -> "Tensor":
        return Tensor(self.storage, tuple(shape), tuple(strides), self.offset + skipped)

    def read(self) -> jax.Array:
        storage, order = self.storage, self.order
        values = storage.data
        if storage.words > 1:
            values = wide_integers.from_words(values, storage.dtype)
        if not self.is_dense(order):
            return values.at[self._positions()].get(mode="promise_in_bounds")
        flat = values[self.offset : self.offset + self.size]
        return flat.reshape([self.shape[axis] for axis in order]).transpose(
            np.argsort(order).tolist()
        )

    def write(self, values: jax.Array) -> None:
        storage, order, words = self.storage, self.order, self.storage.words
        values = jnp.broadcast_to(values, self.shape)
        if not self.size:
            return
        if self.is_dense(order):
            flat = _stored(values.transpose(order).ravel(), self.dtype)
            storage.replace(lax.dynamic_update_slice(storage.data, flat, [self.offset * words]))
        else:
            elements = _stored(values.ravel(), self.dtype).reshape(-1, words)
            places = storage.data.reshape(-1, words).at[self._positions().ravel()]
            storage.replace(places.set(elements, mode="promise_in_bounds").ravel())

    def _positions(self) -> jax.Array:
        dtype = np.int32 if self.storage.size < 2**31 else np.int64
        if dtype != jax.dtypes.canonicalize_dtype(dtype):
            raise ValueError("a strided view of 2^31 elements or more needs jax_enable_x64")
        steps = (lax.broadcasted_iota(dtype, self.shape, i) * n for i, n in enumerate(self.strides))
        return sum(steps, jnp.full(self.shape, self.offset, dtype))
