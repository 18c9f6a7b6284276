"""PyTorch's operations that give another view of the same memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxkern._custom.extension.tensors import Tensor


def _outline(x: Tensor) -> np.ndarray:
    """An array of bytes with its shape and strides. No element of it may be read."""
    return as_strided(np.empty(1, np.int8), x.shape, x.strides, writeable=False)


def _by_numpy(x: Tensor, change: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    before = _outline(x)
    after = change(before)
    return x.view(
        after.shape, after.strides, after.ctypes.data - before.ctypes.data if after.size else 0
    )


def sizes(*given: Any) -> tuple[int, ...]:
    """From a list, or from numbers. C++'s `{}` arrives as nothing."""
    return tuple(given[0] if given and isinstance(given[0], list) else given)


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor | None:
    """None if no view has that shape."""
    if not isinstance(shape, tuple) or not all(isinstance(size, int) for size in shape):
        raise TypeError("a view cannot change the dtype")
    shape = np.broadcast_to(np.int8(0), x.shape).reshape(shape).shape  # It checks, and fills in -1.
    try:
        return _by_numpy(x, lambda a: a.reshape(shape, copy=False))  # type: ignore[call-overload]
    except ValueError:
        return None


def flattened_shape(x: Tensor, first: int = 0, last: int = -1) -> tuple[int, ...]:
    shape = x.shape or (1,)
    first, last = (range(len(shape))[axis] for axis in (first, last))
    return *shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]


def _view(x: Tensor, *shape: Any) -> Tensor:
    if (found := reshaped(x, sizes(*shape))) is None:
        raise ValueError("the view's size does not suit the tensor's strides; use reshape")
    return found


def _expand(x: Tensor, shape: Sequence[int] = (), _is_implicit: bool = False) -> Tensor:
    own = (1,) * (len(shape) - len(x.shape)) + x.shape
    whole = [old if new == -1 else new for old, new in zip(own, shape, strict=True)]
    return _by_numpy(x, lambda a: np.broadcast_to(a, whole))


def _along(x: Tensor, axis: int, index: Any) -> Tensor:
    return indexed(x, [*[slice(None)] * range(len(x.shape))[axis], index])


def _narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    start += x.shape[axis] * (start < 0)
    if not 0 <= start <= start + length <= x.shape[axis]:
        raise IndexError(f"{length} elements from {start} on are not within {x.shape[axis]}")
    return _along(x, axis, slice(start, start + length))


def _squeeze(x: Tensor, axis: int | None = None) -> Tensor:
    is_one = axis is None or x.shape[axis] == 1
    return _by_numpy(x, lambda a: a.squeeze(axis)) if is_one else x


def _as_strided(
    x: Tensor, shape: Sequence[int], strides: Sequence[int], start: Any = None
) -> Tensor:
    found = x.view(shape, strides, 0 if start is None else start - x.offset)
    last = found.offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if found.size and not (min(found.offset, *strides, 0) >= 0 and last < x.storage.size):
        raise IndexError("the strides reach outside the tensor's memory")
    return found


def _split(x: Tensor, size: int | list[int], axis: int = 0) -> list[Tensor]:
    whole = x.shape[axis]
    lengths = (
        size if isinstance(size, list) else [min(size, whole - i) for i in range(0, whole, size)]
    )
    return [_narrow(x, axis, sum(lengths[:i]), length) for i, length in enumerate(lengths)]


def indexed(x: Tensor, index: Sequence[Any]) -> Tensor:
    """By integers, slices, None and an ellipsis."""
    return _by_numpy(x, lambda a: a[(*index, *[...] * (... not in index))])


VIEWS: dict[str, Callable[..., Any]] = {
    "view": _view,
    "view_as": lambda x, other: _view(x, *other.shape),
    "permute": lambda x, order: _by_numpy(x, lambda a: a.transpose(order)),
    "transpose": lambda x, i, j: _by_numpy(x, lambda a: a.swapaxes(i, j)),
    "t": lambda x: _by_numpy(x, np.transpose),
    "squeeze": _squeeze,
    "unsqueeze": lambda x, axis: _by_numpy(x, lambda a: np.expand_dims(a, axis)),
    "expand": _expand,
    "expand_as": lambda x, other: _expand(x, other.shape),
    "select": _along,
    "narrow": _narrow,
    "slice": lambda x, axis=0, *bounds: _along(
        x, axis, slice(*(*bounds, None, None)[: max(len(bounds), 2)])
    ),
    "as_strided": _as_strided,
    "split": _split,
    "chunk": lambda x, count, axis=0: _split(x, -(-x.shape[axis] // count), axis),
    "unbind": lambda x, axis=0: [_along(x, axis, i) for i in range(x.shape[axis])],
    "detach": lambda x: x,
    "cuda": lambda x: x,
}
