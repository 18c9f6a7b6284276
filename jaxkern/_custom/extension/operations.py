"""PyTorch's operations, for an extension's wrappers. Those that compute become JAX operations."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._custom.extension import views
from jaxkern._custom.extension.tensors import Storage, Tensor, dense_strides

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_CONTIGUOUS, _PRESERVE = 0, 1  # Values of c10::MemoryFormat. The others are channels-last.


class NeedsValues(Exception):
    """The host would have to know what is in an array. The message names the operation."""


@dataclasses.dataclass(frozen=True)
class Options:
    """The dtype, the device and the memory format, wherever among the arguments they were."""

    dtype: np.dtype | None = None
    on_gpu: bool | None = None
    format: int | None = None

    def merged(self, other: "Options") -> "Options":
        given = {name: x for name, x in vars(other).items() if x is not None}
        return dataclasses.replace(self, **given)


def order_of(format: int | None, rank: int) -> list[int]:
    has_channels_last = format not in (None, _CONTIGUOUS, _PRESERVE) and rank > 2
    return [0, *range(2, rank), 1] if has_channels_last else list(range(rank))


def _reduction(reduce: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def run(x: jax.Array, axes: Any = None, keeps: bool = False) -> jax.Array:
        return reduce(x, tuple(axes) or None if isinstance(axes, list) else axes, keepdims=keeps)

    return run


def _quotient(a: Any, b: Any, rounding: str | None = None) -> jax.Array:
    if rounding == "trunc":
        return jnp.sign(a) * jnp.sign(b) * (abs(a) // abs(b))
    return jnp.floor_divide(a, b) if rounding else jnp.true_divide(a, b)


def _padded(x: jax.Array, widths: Sequence[int], value: Any = 0) -> jax.Array:
    pairs = [(*widths[i : i + 2], 0) for i in range(0, len(widths), 2)]
    whole: Any = [*pairs, *[(0, 0, 0)] * (x.ndim - len(pairs))][::-1]
    return lax.pad(x, jnp.asarray(value, x.dtype), whole)


def _gather(x: jax.Array, axis: int, index: jax.Array) -> jax.Array:
    used = [slice(None if i == axis % x.ndim else n) for i, n in enumerate(index.shape)]
    return jnp.take_along_axis(x[*used], index, axis)


# PyTorch multiplies float32 in full precision unless it is told otherwise.
_matmul = functools.partial(jnp.matmul, precision="highest")
_SAME_IN_JAX = (
    "abs exp log sqrt square reciprocal sin cos tanh floor ceil maximum minimum where roll"
)
_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    **{
        name: getattr(jnp, name) for name in f"{_SAME_IN_JAX} logical_not flip stack cumsum".split()
    },
    **{
        name: _reduction(getattr(jnp, name))
        for name in ["sum", "mean", "prod", "amax", "amin", "all", "any"]
    },
    **{name: _reduction(getattr(jnp, name)) for name in ("argmax", "argmin")},
    **dict.fromkeys(("matmul", "mm", "bmm"), _matmul),
    "add": lambda a, b, alpha=None: a + (b if alpha is None else alpha * b),
    "sub": lambda a, b, alpha=None: a - (b if alpha is None else alpha * b),
    "mul": jnp.multiply,
    "div": _quotient,
    "neg": jnp.negative,
    "pow": jnp.power,
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "softmax": jax.nn.softmax,
    "clamp": jnp.clip,
    "clamp_min": jnp.maximum,
    "clamp_max": jnp.minimum,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "addmm": lambda x, a, b, beta=1, alpha=1: (beta * x if beta else 0) + alpha * _matmul(a, b),
    "masked_fill": lambda x, mask, value: jnp.where(mask, value, x).astype(x.dtype),
    "argsort": lambda x, axis=-1, descending=False: jnp.argsort(x, axis, descending=descending),
    "index_select": lambda x, axis, index: jnp.take(x, index, axis),
    "gather": _gather,
    "index": lambda x, index: x[*index],
    "index_put": lambda x, index, value, adds=False: getattr(
        x.at[*index], "add" if adds else "set"
    )(value),
    "repeat": jnp.tile,
    "cat": jnp.concatenate,
    "constant_pad_nd": _padded,
    "copy": lambda x, source, _is_asynchronous=False: jnp.broadcast_to(source, x.shape),
    "fill": lambda x, value: jnp.full_like(x, value),
    "zero": jnp.zeros_like,
    "arange": jnp.arange,
    "linspace": jnp.linspace,
    "eye": jnp.eye,
    "tensor": jnp.asarray,
    "scalar_tensor": lambda x: jnp.asarray(float(x)),
}
_GIVE_INT64 = {"sum", "prod", "cumsum", "argmax", "argmin", "argsort", "arange", "tensor"}
_HAVE_INDICES = {"index_select", "gather", "index", "index_put"}
_FILLS = {"empty": 0, "zeros": 0, "ones": 1, "full": None}  # No memory is left undefined.


def run(name: str, arguments: Sequence[Any], options: Options) -> Any:
    """A tensor, or a list of them. A name that ends in an underscore changes its first argument."""
    if name in ("cpu", "nonzero", "masked_select") or options.on_gpu is False:
        raise NeedsValues(f"{name}(), on the CPU," if options.on_gpu is False else f"{name}()")
    plain = name.removesuffix("_")
    if plain in views.VIEWS:
        if options.dtype is not None:
            raise TypeError("a view cannot change the dtype")
        return views.VIEWS[plain](*arguments)
    if plain == "index" and not _tensors(arguments[1]):
        return views.indexed(*arguments)
    if plain.removeprefix("new_").removesuffix("_like") in _FILLS:
        return _filled(plain, arguments, options)
    if plain in _LAYOUTS:
        return _LAYOUTS[plain](options, *arguments)
    result = _computed(plain, arguments, options)
    if plain == name:
        return result
    arguments[0].write(result.read())
    return arguments[0]


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, Tensor)]


def _computed(name: str, arguments: Sequence[Any], options: Options) -> Tensor:
    tensors = _tensors(arguments)
    if name == "index" and any(x.dtype == bool for x in tensors[1:]):
        raise NeedsValues("indexing by a mask")
    given = jax.tree.map(lambda x: x.read() if isinstance(x, Tensor) else x, list(arguments))
    if options.dtype is not None and tensors:
        given[0] = given[0].astype(jax.dtypes.canonicalize_dtype(options.dtype))
    values = _FUNCTIONS[name](*given)
    dtype, sources = values.dtype, tensors[:1] if name in _HAVE_INDICES else tensors
    if jnp.issubdtype(dtype, jnp.integer):
        dtype = _INT64 if name in _GIVE_INT64 or any(x.dtype == _INT64 for x in sources) else dtype
    elif dtype.kind == "f" and not any(jnp.issubdtype(x.dtype, jnp.inexact) for x in sources):
        dtype = _FLOAT32
    return Tensor.of(values, dtype if options.dtype is None else options.dtype)


def _filled(name: str, arguments: Sequence[Any], options: Options) -> Tensor:
    value = _FILLS[name.removeprefix("new_").removesuffix("_like")]
    if value is None:
        *arguments, value = arguments
    if name in _FILLS:
        default = np.dtype(type(value)) if name == "full" and isinstance(value, int) else _FLOAT32
        shape = views.sizes(*filter(lambda x: x is not None, arguments))
    else:
        default = arguments[0].dtype
        shape = arguments[0].shape if name.endswith("_like") else views.sizes(*arguments[1:])
    dtype = default if options.dtype is None else options.dtype
    order = (
        _kept_order(arguments[0], options)
        if name.endswith("_like")
        else order_of(options.format, len(shape))
    )
    narrow = jax.dtypes.canonicalize_dtype(dtype)
    return Tensor.of(jnp.full(shape, np.asarray(value).astype(narrow)), dtype, order)


def _kept_order(x: Tensor, options: Options) -> list[int]:
    keeps = options.format in (None, _PRESERVE) and not x.is_dense() and x.is_dense(x.order)
    return x.order if keeps else order_of(options.format, len(x.shape))


def _copy(options: Options, x: Tensor) -> Tensor:
    dtype = x.dtype if options.dtype is None else options.dtype
    return Tensor.of(
        x.read(), dtype, _kept_order(x, options), x.storage.origin if dtype == x.dtype else None
    )


def _contiguous(options: Options, x: Tensor) -> Tensor:
    is_already = x.is_dense(order_of(options.format, len(x.shape)))
    return x if is_already else _copy(Options(format=options.format or _CONTIGUOUS), x)


def _to(options: Options, x: Tensor, *rest: Any) -> Tensor:
    """`rest` may have a tensor to match, and then the flags `non_blocking` and `copy`."""
    options = options.merged(Options(next((other.dtype for other in _tensors(rest)), None)))
    is_same = (options.dtype is None or options.dtype == x.dtype) and options.format is None
    copies = [flag for flag in rest if isinstance(flag, bool)][1:] == [True]
    return x if is_same and not copies else _copy(options, x)


def _reshape(x: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    return views.reshaped(x, shape) or views.reshaped(_contiguous(Options(), x), shape)


def _resize(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    storage = x.storage
    if (missing := x.offset + math.prod(shape) - storage.size) > 0:
        storage.replace(jnp.pad(storage.data, (0, missing * storage.words)))
    return x if shape == x.shape else x.view(shape, dense_strides(shape))


def _empty_strided(options: Options, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    size = (
        1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) if all(shape) else 0
    )
    dtype = _FLOAT32 if options.dtype is None else options.dtype
    return Tensor(Storage.of(jnp.zeros(size, bool), dtype), tuple(shape), tuple(strides))


# These give a view where they can.
_LAYOUTS: dict[str, Callable[..., Any]] = {
    "clone": _copy,
    "contiguous": _contiguous,
    **dict.fromkeys(("to", "toType", "type_as"), _to),
    "reshape": lambda _, x, *shape: _reshape(x, views.sizes(*shape)),
    "reshape_as": lambda _, x, other: _reshape(x, other.shape),
    "flatten": lambda _, x, *axes: _reshape(x, views.flattened_shape(x, *axes)),
    "resize": lambda _, x, *shape: _resize(x, views.sizes(*shape)),
    "resize_as": lambda _, x, other: _resize(x, other.shape),
    "empty_strided": _empty_strided,
}
