"""Reads and changes the shardings in arrays' types, on Explicit and manual mesh axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxkern._primitive import compat, reference
from jaxkern._primitive.compat import ShapedArray
from jaxkern._primitive.op import Call
from jaxkern._primitive.partitioning import Assignment, FactorLayout, mesh_axes

_T = TypeVar("_T")


def result_shardings(call: Call, avals: Sequence[ShapedArray]) -> list[NamedSharding]:
    layout = FactorLayout.of(call, avals)
    mesh, assignment = explicit_assignment(layout, avals)
    specs = layout.result_specs(assignment)
    # A parameter's gradient is sharded as the parameter is, even if the other operands disagree.
    parameters = {slot.derivative: x for slot, x in zip(call.inputs, avals, strict=False)}
    for i, (result, shape) in enumerate(zip(call.results, call.result_shapes(avals), strict=True)):
        if result.slot.is_parameter and parameters[result.slot].shape == shape:
            specs[i] = parameters[result.slot].sharding.spec
    return [NamedSharding(mesh, spec) for spec in specs]


def conform(x: jax.Array, aval: ShapedArray) -> jax.Array:
    """`x` with the shape and the sharding of `aval`."""
    if x.shape != aval.shape:
        x = jnp.broadcast_to(x, aval.shape)
    return _reshard(x, aval.sharding.mesh, aval.sharding.spec)


def vary_together(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The operands, cast so that they all vary over the same manual axes.

    Without the cast, a replicated weight's gradient would lack its sum over devices.
    """
    all_axes = frozenset().union(*map(compat.varying_axes, operands))
    cast = []
    for x in operands:
        missing = tuple(sorted(all_axes - compat.varying_axes(x), key=str))
        cast.append(lax.pcast(x, missing, to="varying") if missing else x)
    return cast


def vary_as(x: jax.Array, aval: ShapedArray) -> jax.Array:
    """`x`, cast so that it varies over the manual axes that `aval` does."""
    missing = tuple(sorted(aval.manual_axis_type.varying - compat.varying_axes(x), key=str))
    return lax.pcast(x, missing, to="varying") if missing else x


def num_shards(x: jax.Array, axis: int) -> int:
    """Into how many shards the Explicit mesh axes split `axis`."""
    sharding = jax.typeof(x).sharding
    return math.prod(sharding.mesh.shape[name] for name in mesh_axes(sharding.spec[axis]))


def replicated_along(x: jax.Array, axis: int) -> NamedSharding | None:
    """The sharding of `x` with `axis` left whole, or None if no Explicit mesh axis splits it."""
    sharding = jax.typeof(x).sharding
    spec = list(sharding.spec)
    if spec[axis] is None:
        return None
    spec[axis] = None
    return NamedSharding(sharding.mesh, PartitionSpec(*spec))


def gather_along(x: jax.Array, axis: int) -> jax.Array:
    """`x`, resharded so that no Explicit mesh axis splits `axis`."""
    sharding = replicated_along(x, axis)
    return jax.sharding.reshard(x, sharding) if sharding else x


def explicit_sharding(x: jax.Array) -> NamedSharding | None:
    """The sharding of `x` as an `out_sharding` argument: None unless the mesh is Explicit."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def group_heads(x: jax.Array, axis: int, key_heads: int) -> jax.Array:
    """Splits an axis of heads into key heads and the query heads of each.

    Whichever of the two the shards divide takes over the sharding.
    """
    group_size = x.shape[axis] // key_heads
    shape = *x.shape[:axis], key_heads, group_size, *x.shape[axis + 1 :]
    current = explicit_sharding(x)
    if current is None:
        return x.reshape(shape)
    spec = list(current.spec)
    shards = num_shards(x, axis)
    if key_heads % shards == 0:
        spec[axis : axis + 1] = spec[axis], None
    else:
        spec[axis : axis + 1] = None, spec[axis] if group_size % shards == 0 else None
    return lax.reshape(x, shape, out_sharding=NamedSharding(current.mesh, PartitionSpec(*spec)))


def ungroup_heads(x: jax.Array, axis: int) -> jax.Array:
    """The inverse of `group_heads`."""
    shape = *x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]
    current = explicit_sharding(x)
    if current is None:
        return x.reshape(shape)
    spec = list(current.spec)
    spec[axis : axis + 2] = [spec[axis] or spec[axis + 1]]
    return lax.reshape(x, shape, out_sharding=NamedSharding(current.mesh, PartitionSpec(*spec)))


def split_axis(x: jax.Array, axis: int, size: int) -> jax.Array:
    """`x` with `axis` as `[-1, size]`, where the first of the two takes over the sharding."""
    shape = *x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :]
    current = explicit_sharding(x)
    if current is None:
        return x.reshape(shape)
    spec = PartitionSpec(*current.spec[: axis + 1], None, *current.spec[axis + 1 :])
    return lax.reshape(x, shape, out_sharding=NamedSharding(current.mesh, spec))


def auto_sharded(function: Callable[..., _T], out_spec: Sequence[Any]) -> Callable[..., _T]:
    """`function`, with XLA choosing the shardings inside it even on an Explicit mesh.

    JAX cannot infer how a gather or a scatter is sharded.
    """
    return _auto_sharded(function, PartitionSpec(*out_spec))


def auto_sharded_like(function: Callable[..., _T], like: Any) -> Callable[..., _T]:
    """`auto_sharded`, for results that are sharded as the arrays of `like` are."""
    return _auto_sharded(function, jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like))


def _auto_sharded(function: Callable[..., _T], specs: Any) -> Callable[..., _T]:
    def wrapped(*args: Any) -> _T:
        meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args))
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return function(*args)
        sharding = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
        with jax.sharding.use_abstract_mesh(mesh):
            auto = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)
            return auto(*args)

    return wrapped


def run_in_plain_jax(
    call: Call, operands: Sequence[jax.Array], derivative: reference.Derivative | None = None
) -> list[jax.Array]:
    """The results of `call` from `derivative` or from the definition, partitioned by XLA."""
    avals = [jax.typeof(x) for x in operands]
    layout = FactorLayout.of(call, avals)
    mesh, inferred = explicit_assignment(layout, avals)
    specs = layout.operand_specs(layout.legalize(inferred, mesh))
    results = reference.evaluate(call, *reshard_all(operands, mesh, specs), derivative=derivative)
    return reshard_all(results, mesh, layout.result_specs(inferred))


def explicit_assignment(
    layout: FactorLayout, avals: Sequence[ShapedArray]
) -> tuple[AbstractMesh, Assignment]:
    """The mesh and the assignment that the operands' types state."""
    meshes = [aval.sharding.mesh for aval in avals]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    return mesh, layout.infer([aval.sharding.spec for aval in avals])


def _reshard(x: jax.Array, mesh: AbstractMesh, spec: PartitionSpec) -> jax.Array:
    if not mesh.explicit_axes or jax.typeof(x).sharding.spec == spec:
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def reshard_all(
    arrays: Sequence[jax.Array], mesh: AbstractMesh, specs: Sequence[PartitionSpec]
) -> list[jax.Array]:
    return [_reshard(x, mesh, spec) for x, spec in zip(arrays, specs, strict=True)]
