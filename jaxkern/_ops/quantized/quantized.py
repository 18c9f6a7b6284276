"""`Quantized`, a weight that is stored in 4 or 8 bits."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxkern._ops.quantized import packing, parts
from jaxkern._ops.quantized.arrangement import Arrangement
from jaxkern._ops.quantized.formats import Scheme
from jaxkern._ops.quantized.packing import TILE_INPUTS, TILE_OUTPUTS, Leaves
from jaxkern._primitive import arguments, sharding, with_standard_promotion
from jaxkern._primitive.partitioning import mesh_axes


@dataclasses.dataclass(frozen=True)
class _Static:
    scheme: Scheme
    dtype: np.dtype
    padding: tuple[int, int]  # What is added to the inputs and to the outputs.
    arrangement: Arrangement

    def to_plain(self) -> tuple[Any, ...]:
        """As numbers and text, which pickles and exports can hold."""
        scheme, arrangement = (
            dataclasses.astuple(self.scheme),
            dataclasses.astuple(self.arrangement),
        )
        return packing.VERSION, scheme, self.dtype.name, self.padding, arrangement

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> Self:
        if plain[0] != packing.VERSION:
            raise ValueError(
                f"this Quantized has version {plain[0]} of the layout, and this release of jaxkern "
                f"reads version {packing.VERSION}; upgrade jaxkern"
            )
        _, scheme, dtype, padding, arrangement = plain
        return cls(
            Scheme(*scheme), jnp.dtype(dtype), tuple(padding), Arrangement(*map(tuple, arrangement))
        )


@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """A weight of 4 or 8 bits, from `quantize` or `from_parts`. It means what `dequantize()` gives.

    `linear`, `ragged_dot`, `moe` and the linear losses take one in place of a weight. It is a
    pytree, which can be stacked for `scan` and saved by Orbax. It is a constant, so keep it out of
    the argument of `grad`.

    >>> w = jk.Quantized.from_parts("int4", jnp.array([[7, -8], [1, 2]]), jnp.array([[0.5, 2.0]]))
    >>> w.dequantize().tolist()
    [[3.5, -16.0], [0.5, 4.0]]
    """

    _leaves: Leaves
    _static: _Static

    def __init__(self) -> None:
        raise TypeError("a Quantized comes from jaxkern.quantize or Quantized.from_parts")

    @classmethod
    def from_parts(
        cls,
        format: str,
        values: ArrayLike,
        scales: ArrayLike,
        zero_points: ArrayLike | None = None,
        *,
        dtype: DTypeLike = jnp.bfloat16,
        group_size: int | None = None,
    ) -> "Quantized":
        """The weight `(values - zero_points) * scales`, from another library's arrays.

        Args:
          format: as for `quantize`.
          values: `[..., inputs, outputs]`, unpacked. They are integers for "int4" and "int8", codes
            from 0 to 15 for "nf4" and "mxfp4", and float8_e4m3fn for "fp8".
          scales: `[..., groups, outputs]` floats, or for "fp8" one for each block of 128 x 128.
            Those of "mxfp4" are powers of two.
          zero_points: for "int4", integers from -8 to 7 in the shape of `scales`.
          dtype: that of the weight.
          group_size: for "int4". The default is the largest that fits `scales`.
        """
        scheme, unpacked, dtype = parts.checked(
            format, values, scales, zero_points, dtype, group_size
        )
        return from_codes(scheme, unpacked, dtype, Arrangement())

    @property
    def format(self) -> str:
        return self._static.scheme.format

    @property
    def group_size(self) -> int | None:
        """How many inputs share a scale, or None if all do."""
        return self._static.scheme.group_size

    @property
    def dtype(self) -> np.dtype:
        return self._static.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        core = self._static.arrangement.core_shape(*matrix_shape(self))
        return self._leaves.codes.shape[:-2] + core

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))

    def dequantize(self) -> jax.Array:
        """The weight, with the shape and the dtype that it had."""
        return _dequantize(self)

    def shardings(self, sharding: NamedSharding | PartitionSpec) -> "Quantized":
        """A sharding for each leaf, as `jax.device_put` takes them, from that of the weight."""
        return _shardings(self, sharding)

    def __repr__(self) -> str:
        shown = list(self.shape) if hasattr(self._leaves.codes, "shape") else self._leaves
        return f"Quantized({self.format}, {self.dtype}{shown})"

    def __getstate__(self) -> dict[str, Any]:
        return {"static": self._static.to_plain(), "leaves": tuple(self._leaves)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._static, self._leaves = _Static.from_plain(state["static"]), Leaves(*state["leaves"])

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Static]:
        # A checkpoint stores only leaves and their keys, so a key says how to read the codes.
        names = f"{self.format}_v{packing.VERSION}", "scales", "zero_points"
        pairs = zip(map(jax.tree_util.DictKey, names), self._leaves, strict=True)
        return list(pairs)[: 2 + (self._leaves.zero_points is not None)], self._static

    @classmethod
    def tree_unflatten(cls, static: _Static, leaves: Sequence[Any]) -> Self:
        own = object.__new__(cls)
        own._static, own._leaves = static, Leaves(*leaves)
        return own


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jaxkern.Quantized",
    serialize_auxdata=lambda static: json.dumps(static.to_plain()).encode(),
    deserialize_auxdata=lambda text: _Static.from_plain(json.loads(text)),
)

Weight = jax.Array | Quantized


def scheme_of(weight: Quantized) -> Scheme:
    return weight._static.scheme


def leaves_of(weight: Quantized) -> Leaves:
    return Leaves(*jax.tree.map(lambda x: lax.stop_gradient(jnp.asarray(x)), weight._leaves))


def arrangement_of(weight: Quantized) -> Arrangement:
    return weight._static.arrangement


def matrix_shape(weight: Quantized) -> tuple[int, int]:
    """The numbers of inputs and outputs."""
    (rows, words), static = weight._leaves.codes.shape[-2:], weight._static
    outputs = words // packing.tile_words(static.scheme) * TILE_OUTPUTS
    return rows * TILE_INPUTS - static.padding[0], outputs - static.padding[1]


def rearranged(weight: Quantized, arrangement: Arrangement) -> Quantized:
    """The same matrices in another shape. The default arrangement is `[..., inputs, outputs]`."""
    static = dataclasses.replace(weight._static, arrangement=arrangement)
    return Quantized.tree_unflatten(static, weight._leaves)


def retyped(weight: Quantized, dtype: np.dtype) -> Quantized:
    return Quantized.tree_unflatten(
        dataclasses.replace(weight._static, dtype=dtype), weight._leaves
    )


def swapped(weight: Weight) -> Weight:
    """`weight.mT`, for a `Quantized` whose matrices have two axes too."""
    if not isinstance(weight, Quantized):
        return weight.mT
    return rearranged(weight, Arrangement(arrangement_of(weight).is_input[::-1]))


def checked_weight(op: str, name: str, value: object) -> Weight:
    """An op's argument. The ops read the last two axes as a matrix."""
    if not isinstance(value, Quantized):
        return arguments.floats(op, name, value)
    return value if len(arrangement_of(value).is_input) == 2 else value.dequantize()


def has_quantized(*weights: object) -> bool:
    return any(isinstance(x, Quantized) for x in weights)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
@with_standard_promotion
def from_codes(
    scheme: Scheme, unpacked: Leaves, dtype: np.dtype, arrangement: Arrangement
) -> Quantized:
    """From uint8 codes, with a stored scale for each group and output. None of them is padded."""
    inputs, outputs = unpacked.codes.shape[-2:]
    padding = -inputs % packing.unit_size(scheme), -outputs % TILE_OUTPUTS
    groups = (inputs + padding[0]) // scheme.group_size if scheme.group_size else 1

    def padded(x: jax.Array, rows: int) -> jax.Array:
        return jnp.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, rows - x.shape[-2]), (0, padding[1])])

    def packed(unpacked: Leaves) -> Leaves:
        codes = packing.pack(scheme, padded(unpacked.codes, inputs + padding[0]))
        scales, zero_points = jax.tree.map(lambda x: padded(x, groups), unpacked[1:])
        return Leaves(
            codes, scales[..., :: TILE_OUTPUTS // packing.tile_scales(scheme)], zero_points
        )

    leaves = sharding.auto_sharded(packed, ())(unpacked)
    return Quantized.tree_unflatten(_Static(scheme, dtype, padding, arrangement), leaves)


@jax.jit
@with_standard_promotion
def _dequantize(weight: Quantized) -> jax.Array:
    inputs, outputs = matrix_shape(weight)

    def widened(leaves: Leaves) -> jax.Array:
        x = packing.widened(scheme_of(weight), leaves, weight.dtype)[..., :inputs, :outputs]
        return arrangement_of(weight).from_matrices(x)

    return sharding.auto_sharded(widened, ())(leaves_of(weight))


def _shardings(weight: Quantized, given: NamedSharding | PartitionSpec) -> Quantized:
    op, scheme, is_input = "Quantized.shardings", scheme_of(weight), arrangement_of(weight).is_input
    if not isinstance(given, NamedSharding | PartitionSpec):
        kind = type(given).__name__
        raise TypeError(f"{op}: sharding must be a NamedSharding or a PartitionSpec, got {kind}")
    spec = given.spec if isinstance(given, NamedSharding) else given
    mesh = given.mesh if isinstance(given, NamedSharding) else jax.sharding.get_abstract_mesh()
    if len(spec) > weight.ndim:
        raise ValueError(f"{op}: {spec} has more axes than a weight of shape {weight.shape}")
    names = [*spec, *[None] * (weight.ndim - len(spec))]
    leading, core = names[: -len(is_input)], names[-len(is_input) :]
    matrix = [core[is_input.index(kind)] for kind in (True, False)]
    if sum(x is not None for x in core) != sum(x is not None for x in matrix):
        raise ValueError(f"{op}: only the first input axis and the first output axis can be split")
    units = packing.unit_size(scheme), TILE_OUTPUTS
    for name, size, unit in zip(matrix, matrix_shape(weight), units, strict=True):
        shards = math.prod(mesh.shape.get(axis, 1) for axis in mesh_axes(name))
        if shards > 1 and size % (shards * unit):
            raise ValueError(
                f"{op}: each shard of {weight.format} must be a multiple of {unit} long, but "
                f"{spec} splits {size} into {shards}"
            )
    by_group = matrix if scheme.group_size else [None, matrix[1]]
    specs = [PartitionSpec(*leading, *x) for x in (matrix, by_group, by_group)]
    leaves = [given.update(spec=x) if isinstance(given, NamedSharding) else x for x in specs]
    return Quantized.tree_unflatten(weight._static, leaves[: len(jax.tree.leaves(weight))])
